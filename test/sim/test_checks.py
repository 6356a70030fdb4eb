"""Each check fires on a kernel with its fault planted, and is silent once the fault is mended.

In a kernel's text, `<...>` is the mend: it is left out to plant the fault, or replaced by what follows a `/`.
"""

import re

import pytest
from kernels import run_planted
from simulator import HipError

THREADS = 128
LOAD = "global_load_dword v3, v2, s[20:21]"
STORE = "global_store_dword v2, v3, s[20:21]"
RESOURCE = "s_mov_b64 s[24:25], s[20:21]; s_mov_b32 s26, 512; s_mov_b32 s27, 0x20000"
OTHER_WAVE = "v_xor_b32 v4, 256, v2"
WAIT = "s_waitcnt vmcnt(0) lgkmcnt(0)"
FILLED = f"{OTHER_WAVE}; ds_write_b32 v2, v1; {WAIT}; s_barrier"
TO_LDS = (
    f"{RESOURCE}; v_readfirstlane_b32 s28, v2; s_mov_b32 m0, s28; s_nop 0; buffer_load_dword v2, s[24:27], 0 offen lds"
)
ZEROS = "; ".join(f"v_mov_b32 v{i}, 0" for i in range(8, 36)) + "; s_nop 1"
MFMA = "v_mfma_f32_32x32x8f16 v[16:31], v[8:9], v[10:11]"

FAULTS = {
    "unknown instruction": (
        "<s_nop 0/v_cubeid_f32 v3, v1, v1, v1>",
        "`v_cubeid_f32 v3, v1, v1, v1`: unknown instruction",
    ),
    "invalid encoding": ("<s_nop 0/.long 0xffffffff>", "`.long 0xffffffff`: unknown instruction"),
    "unallocated register": ("v_mov_b32 <v63/v200>, 0", "beyond the 64"),
    "trap": ("<s_nop 0/s_trap 2>", "trapped"),
    "load past the end": (
        f"{LOAD} offset:<0/4>",
        r"wave 1, .*out of bounds: .* offset 512 from an allocation of 512 bytes",
    ),
    "store before the start": (f"v_mov_b32 v3, 0; {STORE} offset:<0/-4>", "wave 0, .*out of bounds"),
    "scalar load past the end": ("s_load_dword s24, s[20:21], <508/512>", "out of bounds"),
    "LDS past the end": ("ds_write_b32 v2, v1 offset:<3584/3588>", "lane 63 touches 4 bytes at LDS address 0x1000"),
    "unbound buffer": (
        f"{RESOURCE}; <s_nop 0/s_mov_b32 s27, 0>; buffer_load_dword v3, v2, s[24:27], 0 offen",
        "data format",
    ),
    "a full count waits for nothing": (
        f"{LOAD}; .rept 62; global_load_dword v4, v2, s[20:21]; .endr; s_waitcnt vmcnt(<62/63>); v_mov_b32 v5, v3",
        r"missing wait: v3 .* vmcnt\(62\)",
    ),
    "a full counter holds the next load back": (
        f"{LOAD}; .rept <63/62>; global_load_dword v4, v2, s[20:21]; .endr; v_mov_b32 v5, v3",
        "missing wait: v3",
    ),
    "load not awaited": (
        f"{LOAD}; <s_waitcnt vmcnt(0)>; v_add_u32 v4, v3, v3",
        r"v3 is read while .*global_load.*vmcnt\(0\)",
    ),
    "count too high": (
        f"{LOAD}; global_load_dword v4, v2, s[20:21]; s_waitcnt vmcnt(<1/2>); v_mov_b32 v5, v3",
        r"missing wait: .*vmcnt\(1\)",
    ),
    "load overwritten": (f"{LOAD}; <s_waitcnt vmcnt(0)>; v_mov_b32 v3, 0", "v3 is overwritten while"),
    "LDS read not awaited": (
        f"{FILLED}; ds_read_b32 v3, v2; <{WAIT}>; v_mov_b32 v5, v3",
        r"missing wait: .*lgkmcnt\(0\)",
    ),
    "scalar loads out of order": (
        "s_load_dword s24, s[20:21], 0; s_load_dword s25, s[20:21], 4; s_waitcnt lgkmcnt(<0/1>); s_mov_b32 s26, s24",
        "missing wait: s24",
    ),
    "load to LDS not awaited": (f"{TO_LDS}; <{WAIT}>; ds_read_b32 v3, v2", "missing wait: LDS address 0 .*vmcnt"),
    "load to LDS not awaited at a barrier": (
        f"{OTHER_WAVE}; {TO_LDS}; <{WAIT}>; s_barrier; ds_read_b32 v3, v4",
        "LDS race .* write by wave 1 .*vmcnt",
    ),
    "read without a barrier": (
        f"{OTHER_WAVE}; ds_write_b32 v2, v1; {WAIT}; <s_barrier>; ds_read_b32 v3, v4",
        "LDS race",
    ),
    "write not awaited at a barrier": (
        f"{OTHER_WAVE}; ds_write_b32 v2, v1; <{WAIT}>; s_barrier; ds_read_b32 v3, v4",
        "LDS race .* write by wave 1 .*lgkmcnt",
    ),
    "overwrite without a barrier": (
        f"{FILLED}; ds_read_b32 v3, v4; {WAIT}; <s_barrier>; ds_write_b32 v2, v2",
        "LDS race",
    ),
    "two writers": (
        f"{OTHER_WAVE}; ds_write_b32 v2, v1; {WAIT}; <s_barrier>; ds_write_b32 v4, v1",
        "LDS race .* write by wave 0",
    ),
    "two writers of one half": (f"{OTHER_WAVE}; ds_write_b16 v2, v1; ds_write_b16 v4, v1 offset:<2/0>", "LDS race"),
    "write beside atomics": (f"{FILLED}; ds_add_u32 v2, v1; <ds_add_u32/ds_write_b32> v4, v1", "LDS race"),
    "MFMA result read early": (
        f"{ZEROS}; {MFMA}, 0; s_nop <10/9>; v_mov_b32 v3, v31",
        "v31 needs 11 after .*v_mfma.*has 10",
    ),
    "MFMA input written late": (f"{ZEROS}; v_mov_b32 v8, 1; s_nop <1/0>; {MFMA}, 0", "v8 needs 2"),
    "MFMA addend overwritten": (
        f"{ZEROS}; v_mfma_f32_32x32x8f16 v[40:55], v[8:9], v[10:11], v[16:31]; s_nop <6/5>; v_mov_b32 v16, 1",
        "v16 needs 7",
    ),
    "MFMA addends overlap": (
        f"{ZEROS}; {MFMA}, 0; s_nop <8/7>; v_mfma_f32_16x16x16f16 v[32:35], v[8:9], v[10:11], v[16:19]",
        "needs 9",
    ),
    "MFMA result read far too early after a barrier": (
        f"{ZEROS}; {MFMA}, 0; s_barrier; s_nop <9/3>; v_mov_b32 v3, v31",
        "v31 needs 11 after .*has 5",
    ),
    "MFMA result read too early after another MFMA": (
        f"{ZEROS}; {MFMA}, 0; {MFMA.replace('16:31', '40:55')}, 0; s_nop <9/1>; v_mov_b32 v3, v31",
        "v31 needs 11 after .*has 3",
    ),
    "exp result read early": ("v_exp_f32 v3, v1; <s_nop 0>; v_add_f32 v4, v3, v3", "v3 needs 1"),
    "half written after the upper half": (
        "v_mov_b32 v3, 0; v_cvt_pk_fp8_f32 v3, v1, v1 op_sel:[0,0,1]; <s_nop 0>; v_cvt_pk_fp8_f32 v3, v1, v1",
        "v3 needs 1",
    ),
    "DPP source written late": ("v_mov_b32 v3, v1; s_nop <1/0>; v_mov_b32_dpp v3, v3 row_mirror", "v3 needs 2"),
    "address from the vector unit": (
        f"{RESOURCE}; v_readfirstlane_b32 s28, v2; s_nop <4/3>; buffer_load_dword v3, off, s[24:27], s28",
        "s28 needs 5",
    ),
    "wide store's data overwritten": (
        f"{ZEROS}; global_store_dwordx4 v12, v[8:11], s[20:21]; s_nop <1/0>; v_mov_b32 v9, 1",
        "v9 needs 2",
    ),
    "wide store with soffset": (
        f"{RESOURCE}; {ZEROS}; buffer_store_dwordx4 v[8:11], off, s[24:27], s22; <s_nop 0>; v_mov_b32 v9, 1",
        "v9 needs 1",
    ),
    "unwritten register stored": (f"<v_mov_b32 v3, 0>; {STORE}", "the stored value comes from v3, which nothing wrote"),
    "unwritten register times zero": (
        f"<v_mov_b32 v9, 0>; v_mul_f32 v3, 0, v9; {STORE}",
        "nothing wrote before .*v_mul_f32",
    ),
    "unwritten lanes": (f"s_mov_b64 exec, <-1/1>; v_mov_b32 v3, 0; s_mov_b64 exec, -1; {STORE}", "uninitialised"),
    "unwritten half": (f"v_<and_b32 v9, 0xffff,/mov_b32 v9,> v10; v_lshrrev_b32 v3, 16, v9; {STORE}", "uninitialised"),
    "unwritten LDS": (
        f"<ds_write_b32 v2, v1>; ds_read_b32 v3, v2; {WAIT}; {STORE}",
        "nothing wrote before .*ds_read_b32",
    ),
    "unwritten value through LDS": (f"ds_write_b32 v2, <v1/v9>; ds_read_b32 v3, v2; {WAIT}; {STORE}", "uninitialised"),
    "unwritten address": ("ds_read_b32 v3, <v2/v9>", "the address comes from v9"),
    "unwritten index": (
        "s_set_gpr_idx_on <0/s30>, gpr_idx(SRC0); v_mov_b32 v3, v1",
        "the register index comes from m0",
    ),
    "index past the registers": (
        "s_set_gpr_idx_on <60/61>, gpr_idx(DST); v_mov_b32 v3, v1",
        "index 61 takes v3 beyond",
    ),
    "indexed load not awaited": (
        f"{LOAD}; s_set_gpr_idx_on <1/2>, gpr_idx(SRC0); v_mov_b32 v5, v1",
        "missing wait: v3",
    ),
    "index on an odd instruction": (
        "s_set_gpr_idx_on 0, gpr_idx(SRC0); <s_set_gpr_idx_off>; v_lshlrev_b32 v3, 1, v1",
        "does not apply a register index",
    ),
    "unwritten condition": (
        "<s_mov_b32 s30, 0>; s_cmp_lt_i32 s30, 0; s_cbranch_scc1 1; s_nop 0",
        "the branch comes from scc",
    ),
}

LONG = "s_nop 15; s_nop 15; s_nop 15; s_nop 15"
WARNINGS = {
    "soffset": (f"{RESOURCE}; buffer_load_dword v3, v2, s[24:27], <0/4> offen", "soffset"),
    "m0": (TO_LDS.replace("s_nop 0", "<s_nop 0>"), "write of m0"),
    "select": ("v_cmp_eq_u32 vcc, v1, v2; s_nop <1/0>; v_cndmask_b32 v3, v1, v2, vcc", "compare and the select"),
    "early MFMA register": (f"{ZEROS}; {MFMA}, 0; s_nop <10/4>; v_mov_b32 v3, v16", "early register"),
    "old LDS read": (f"{FILLED}; ds_read_b32 v3, v2; <{WAIT}>; {LONG}; v_mov_b32 v5, v3", "time to land"),
    "read before a barrier": (
        f"{FILLED}; ds_read_b32 v3, v4; <{WAIT}>; s_barrier; ds_write_b32 v2, v2",
        "without waiting",
    ),
    "read long before": (
        f"{FILLED}; ds_read_b32 v3, v4; {WAIT}; <s_barrier>; {LONG}; ds_write_b32 v2, v2",
        "long before",
    ),
    "load long before": (
        f"""{RESOURCE}; v_readfirstlane_b32 s28, v2; s_mov_b32 m0, s28; s_xor_b32 s28, s28, 256; s_nop 4
        v_add_u32 v5, 1, v1; global_store_dword v2, v5, s[20:21]; {WAIT}; buffer_load_dword v2, s[24:27], 0 offen lds
        {WAIT}; <s_barrier>; s_mov_b32 m0, s28; {LONG}; buffer_load_dword v2, s[24:27], 0 offen lds""",
        "began to load",
    ),
    "old load": (f"{LOAD}; <{WAIT}>; .rept 4; {LONG}; .endr; v_mov_b32 v5, v3", "load from memory that has had time"),
    "write over an old load": (f"{TO_LDS}; <{WAIT}>; .rept 4; {LONG}; .endr; ds_write_b32 v2, v2", "began to load"),
    "write before a barrier": (
        f"""{OTHER_WAVE}; ds_write_b32 v2, v1; ds_write_b32 v2, v1 offset:512; ds_write_b32 v2, v1 offset:1024
        <{WAIT}>; s_barrier; ds_read_b32 v3, v4""",
        "without waiting for the write",
    ),
    "count one too high for an MFMA": (
        f"{ZEROS}; {FILLED}; ds_read_b32 v8, v2; ds_read_b32 v9, v2; s_waitcnt lgkmcnt(<0/1>); s_nop 7; {MFMA}, 0",
        "among the first few",
    ),
    "barrier after an MFMA": (f"{ZEROS}; {MFMA}, 0; s_barrier; s_nop <9/4>; v_mov_b32 v3, v31", "unless the barrier"),
    "MFMA after an MFMA": (
        f"{ZEROS}; {MFMA}, 0; {MFMA.replace('16:31', '40:55')}, 0; s_nop <9/2>; v_mov_b32 v3, v31",
        "wait for the matrix pipe",
    ),
    "MFMA addend written late": (f"{ZEROS}; v_mov_b32 v31, 1; s_nop <1/0>; {MFMA}, v[16:31]", "reads its addend"),
    "write before a lane swap": ("v_mov_b32 v3, v1; s_nop <1/0>; v_permlane32_swap_b32 v3, v2", "before or after"),
    "lane swap": (
        "v_mov_b32 v3, v1; s_nop 1; v_permlane32_swap_b32 v3, v2; s_nop <1/0>; v_permlane16_swap_b32 v3, v1",
        "after a lane swap",
    ),
}


def run(text, planted, arch="gfx942"):
    return run_planted(arch, text, planted, THREADS)


@pytest.mark.parametrize("name", FAULTS)
def test_fault(name):
    text, message = FAULTS[name]
    with pytest.raises(HipError, match=message) as caught:
        run(text, planted=True)
    assert re.match(r"gfx942 kernel test, workgroup \(0, 0, 0\), wave \d, at \+0x[0-9a-f]+ `", str(caught.value))
    assert run(text, planted=False) == ""


@pytest.mark.parametrize("name", WARNINGS)
def test_warning(name, monkeypatch):
    text, message = WARNINGS[name]
    arch = "gfx950" if "_swap" in text else "gfx942"
    with pytest.raises(HipError, match=f"{message}.*ATTNC_SIM_STRICT"):
        run(text, planted=True, arch=arch)
    monkeypatch.setenv("ATTNC_SIM_STRICT", "0")
    (warning,) = run(text, planted=True, arch=arch).splitlines()
    assert message in warning
    assert run(text, planted=False, arch=arch) == ""


@pytest.mark.parametrize(("arch", "needed"), [("gfx90a", 19), ("gfx942", 11), ("gfx950", 12)])
def test_each_chip_has_its_own_wait_states(arch, needed):
    text = f"{ZEROS}; {MFMA}, 0; s_nop 7; s_nop <{needed - 9}/{needed - 10}>; ds_write_b32 v2, v16"
    with pytest.raises(HipError, match=f"needs {needed} "):
        run(text, True, arch)
    assert run(text, False, arch) == ""


def test_undefined_values_may_be_copied_and_selected_away():
    text = f"""v_mov_b32 v10, v9; ds_read_b32 v11, v2; {WAIT}; v_add_f32 v10, v10, v11
        v_cmp_eq_u32 vcc, v1, v1; s_nop 1; v_cndmask_b32 v3, v10, v1, vcc; {STORE}"""
    assert run(text, planted=False) == ""
