"""Instructions that plain C does not reach, against NumPy statements of the manuals' rules."""

import ml_dtypes
import numpy as np
import pytest
from kernels import ARCHES, RADEONS, build, run
from simulator import Device

LANE = np.arange(64)
FP8 = {
    "gfx942": (ml_dtypes.float8_e4m3fnuz, ml_dtypes.float8_e5m2fnuz),
    "gfx950": (ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2),
    "gfx1201": (ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2),
}
F8F6F4 = [*FP8["gfx950"], ml_dtypes.float6_e2m3fn, ml_dtypes.float6_e3m2fn, ml_dtypes.float4_e2m1fn]


def words(values):
    return np.asarray(values).astype(np.uint32)


def factor_registers(matrix):
    """A row of the matrix is split among the lanes that are congruent to it, each packing its items low to high."""
    side, depth = matrix.shape
    bits, items = 8 if matrix.dtype == np.int8 else ml_dtypes.finfo(matrix.dtype).bits, depth * side // 64
    runs = 2 if bits * items == 256 else 1
    by_lane = matrix.reshape(side, runs, 64 // side, -1).transpose(2, 0, 1, 3).reshape(64, items, 1).copy()
    stream = np.unpackbits(by_lane.view(np.uint8), axis=2, count=bits, bitorder="little").reshape(64, -1)
    return np.packbits(stream, axis=1, bitorder="little").view(np.uint32).T.copy()


def accumulator_registers(matrix, dtype=np.float32):
    side = len(matrix)
    register = np.arange(side * side // 64)[:, None]
    return matrix[register // 4 * 8 + LANE // side * 4 + register % 4, LANE % side].astype(dtype, order="C")


def check_mfma(arch, name, side, depth, types, modifiers="", scaled=False):
    random = np.random.default_rng(0)
    a, b = (random.integers(-3, 4, (side, depth)).astype(np.float32).astype(dtype) for dtype in types)
    c, exponents = random.integers(-99, 99, (side, side)), random.integers(125, 130, (2, side, depth // 32))
    scales = (
        [words(e.T.reshape(-1) << shift | 0x7F) for e, shift in zip(exponents, (8, 16), strict=True)] if scaled else []
    )
    registers = [accumulator_registers(c), *(np.resize(factor_registers(m), (8, 64)) for m in (a, b)), *scales]
    count = len(registers[0])
    d, first, second = (
        f"v[{start}:{start + size - 1}]"
        for start, size in zip(
            (10, 10 + count, 18 + count), (count, len(factor_registers(a)), len(factor_registers(b))), strict=True
        )
    )
    extra = f", v{26 + count}, v{27 + count} op_sel:[1,0,0] op_sel_hi:[0,1,0]" * scaled
    result = run(arch, f"{name} {d}, {first}, {second}, {d}{extra} {modifiers}", *registers)[:count]
    a, b = (
        m.astype(float) * (np.repeat(2.0 ** (e - 127), 32, 1) if scaled else 1)
        for m, e in zip((a, b), exponents, strict=True)
    )
    np.testing.assert_array_equal(result.view(np.float32), accumulator_registers(a @ b.T + c))


@pytest.mark.parametrize("side", [16, 32])
@pytest.mark.parametrize(
    ("arch", "suffix", "size", "types"),
    [
        ("gfx90a", "f16", 256, [np.float16] * 2),
        ("gfx90a", "bf16_1k", 256, [ml_dtypes.bfloat16] * 2),
        ("gfx90a", "bf16", 128, [ml_dtypes.bfloat16] * 2),
        ("gfx90a", "f32", 64, [np.float32] * 2),
        ("gfx942", "_f16", 256, [np.float16] * 2),
        ("gfx942", "_bf16", 256, [ml_dtypes.bfloat16] * 2),
        ("gfx942", "_xf32", 128, [np.float32] * 2),
        ("gfx942", "_fp8_bf8", 512, FP8["gfx942"]),
        ("gfx950", "_bf8_fp8", 512, FP8["gfx950"][::-1]),
        ("gfx950", "_f16", 512, [np.float16] * 2),
        ("gfx950", "_bf16", 512, [ml_dtypes.bfloat16] * 2),
    ],
)
def test_mfma(arch, suffix, size, types, side):
    check_mfma(arch, f"v_mfma_f32_{side}x{side}x{size // side}{suffix}", side, size // side, types)


@pytest.mark.parametrize("side", [16, 32])
@pytest.mark.parametrize(("a", "b", "scaled"), [(0, 0, False), (0, 1, True), (2, 3, False), (4, 0, True), (4, 4, True)])
def test_mixed_format_mfma(a, b, scaled, side):
    name = f"v_mfma{'_scale' * scaled}_f32_{side}x{side}x{2048 // side}_f8f6f4"
    check_mfma("gfx950", name, side, 2048 // side, (F8F6F4[a], F8F6F4[b]), f"cbsz:{a} blgp:{b}", scaled)


OLD = -1
MOVES = {
    "v_mov_b32_dpp v10, v11 quad_perm:[1,0,3,3]": LANE // 4 * 4 + np.array([1, 0, 3, 3] * 16),
    "v_mov_b32_dpp v10, v11 row_shl:3": np.where(LANE % 16 < 13, LANE + 3, OLD),
    "v_mov_b32_dpp v10, v11 row_shr:2 bound_ctrl:1": np.where(LANE % 16 >= 2, LANE - 2, 0),
    "v_mov_b32_dpp v10, v11 row_ror:4": LANE // 16 * 16 + (LANE - 4) % 16,
    "v_mov_b32_dpp v10, v11 row_half_mirror bank_mask:0x3": np.where(LANE % 16 < 8, LANE // 8 * 8 + 7 - LANE % 8, OLD),
    "v_mov_b32_dpp v10, v11 row_bcast:15 row_mask:0xa": np.where(LANE // 16 % 2, LANE // 16 * 16 - 1, OLD),
    "v_mov_b32_dpp v10, v11 row_bcast:31 row_mask:0xc": np.where(LANE >= 32, 31, OLD),
    "v_mov_b32_dpp v10, v11 row_newbcast:5": LANE // 16 * 16 + 5,
    "v_mov_b32_dpp v10, v11 wave_shr:1": np.where(LANE, LANE - 1, OLD),
    "ds_swizzle_b32 v10, v11 offset:swizzle(SWAP,16)": LANE ^ 16,
    "ds_swizzle_b32 v10, v11 offset:swizzle(QUAD_PERM,2,2,0,1)": LANE // 4 * 4 + np.array([2, 2, 0, 1] * 16),
    "ds_bpermute_b32 v10, v2, v11 offset:12": (LANE + 3) % 64,
    "ds_permute_b32 v10, v2, v11 offset:12": (LANE - 3) % 64,
    "v_readlane_b32 s30, v11, 41; s_nop 3; v_writelane_b32 v10, s30, 2": np.where(LANE == 2, 41, OLD),
    "s_mov_b64 exec, 48; v_readfirstlane_b32 s30, v11; s_nop 3; v_mov_b32 v10, s30": np.where(LANE // 2 == 2, 4, OLD),
    "v_mbcnt_lo_u32_b32 v10, -1, 0; v_mbcnt_hi_u32_b32 v10, -1, v10": LANE,
    "v_permlane32_swap_b32 v10, v11": np.where(LANE >= 32, LANE - 32, OLD),
    "v_permlane16_swap_b32 v11, v10": np.where(LANE & 16, OLD, LANE + 16),
    "v_swap_b32 v10, v11": LANE,
}


@pytest.mark.parametrize("assembly", MOVES)
def test_moves_between_lanes(assembly):
    result = run("gfx950", assembly, words([OLD] * 64), words(LANE))
    np.testing.assert_array_equal(result[0], words(MOVES[assembly]))


@pytest.mark.parametrize(("size", "bits"), [(64, 16), (64, 8), (64, 4), (96, 6)])
def test_transposing_read(size, bits):
    def registers(elements):
        return np.packbits(elements.reshape(64, size), axis=1, bitorder="little").view(np.uint32).T.copy()

    elements, data = np.random.default_rng(0).integers(0, 2, (4, size // bits, 16, bits)), f"v[10:{9 + size // 32}]"
    assembly = f"v_lshlrev_b32 v4, 4, v1; ds_write_b{size} v4, {data}; ds_read_b{size}_tr_b{bits} {data}, v4"
    np.testing.assert_array_equal(run("gfx950", assembly, registers(elements)), registers(elements.swapaxes(1, 2)))


@pytest.mark.parametrize(("kind", "name"), [(0, "fp8"), (1, "bf8")])
@pytest.mark.parametrize("arch", FP8)
def test_eight_bit_conversions(arch, kind, name):
    source = f"""KERNEL test(GLOBAL f32 *values, GLOBAL u32 *codes) {{
        u32 n = GROUP * 64 + THREAD, low = __builtin_amdgcn_cvt_pk_{name}_f32(values[n], 0, 0, 0);
        codes[n] = __builtin_amdgcn_cvt_pk_{name}_f32(0, -values[n], low, 1);
        values[n] = __builtin_amdgcn_cvt_f32_{name}(codes[n], 3);
    }}"""
    every_half = np.arange(1 << 16, dtype=np.uint16).view(np.float16).astype(np.float32)
    with Device(arch) as device, np.errstate(invalid="ignore"):
        values, codes = device.upload(every_half), device.empty([1 << 16], np.uint32)
        device.launch(build(arch, source), "test", [1024], 64, [values, codes])
        np.testing.assert_array_equal(
            codes.view(FP8[arch][kind])[::4].astype(np.float32), every_half.astype(FP8[arch][kind]).astype(np.float32)
        )
        np.testing.assert_array_equal(values, (-every_half).astype(FP8[arch][kind]).astype(np.float32))


def test_bf16_conversion_and_dot():
    x, y = np.random.default_rng(0).normal(size=(2, 64)).astype(np.float32)
    x[:3] = np.array([0x3F808000, 0x3F818000, 0x3F808001], np.uint32).view(np.float32)  # ties go to even
    packed, dot = run("gfx950", "v_cvt_pk_bf16_f32 v10, v10, v11; v_dot2_f32_bf16 v11, v10, v10, 1.0", x, y)
    rounded = np.stack([x, y], 1).astype(ml_dtypes.bfloat16)
    np.testing.assert_array_equal(packed, rounded.view(np.uint32)[:, 0])
    np.testing.assert_allclose(dot.view(np.float32), (rounded.astype(float) ** 2).sum(1) + 1, rtol=2e-7)


@pytest.mark.parametrize(("flags", "expected"), [((), 2.0**-127), (("-fdenormal-fp-math-f32=preserve-sign",), 0)])
def test_descriptor_sets_the_denormal_mode(flags, expected):
    with Device("gfx942") as device:
        value = device.upload(np.array([2.0**-126], np.float32))
        flags = [part for flag in flags for part in ("-Xclang", flag)]
        device.launch(build("gfx942", "KERNEL test(GLOBAL f32 *x) { *x *= 0.5f; }", *flags), "test", [1], 1, [value])
        assert value[0] == expected


RESOURCE = "s_mov_b64 s[28:29], s[20:21]; s_mov_b32 s30, 24; s_mov_b32 s31, 0x20000; v_lshlrev_b32 v4, 4, v1"


def test_buffer_load_is_cut_at_the_bound_dword_by_dword():
    result = run("gfx942", f"{RESOURCE}; buffer_load_dwordx4 v[10:13], v4, s[28:31], 0 offen", words(np.arange(1, 257)))
    np.testing.assert_array_equal(result.T.reshape(-1), [1, 2, 3, 4, 5, 6] + [0] * 250)


def test_a_constant_table_is_read_from_the_code_object():
    source = """static const GLOBAL u32 table[5] = {2, 3, 5, 7, 11};
        KERNEL test(GLOBAL u32 *out) { out[THREAD] = table[THREAD % 5]; }"""
    with Device("gfx942") as device:
        out = device.empty([64], np.uint32)
        device.launch(build("gfx942", source), "test", [1], 64, [out])
        np.testing.assert_array_equal(out, np.array([2, 3, 5, 7, 11])[LANE % 5])


def test_load_to_lds_writes_zero_beyond_the_bound():
    assembly = f"""{RESOURCE}; s_mov_b32 m0, 64; s_nop 0; buffer_load_dwordx4 v4, s[28:31], 0 offen lds
        s_waitcnt vmcnt(0); ds_read_b32 v10, v2 offset:64"""
    np.testing.assert_array_equal(run("gfx950", assembly, words(LANE + 1))[0], np.where(LANE < 6, LANE + 1, 0))


@pytest.mark.parametrize(
    ("load", "expected"),
    [
        ("ds_read_i8 v10, v2", 0xFFFFFF81),
        ("ds_read_u16 v10, v2 offset:2", 0x8483),
        ("ds_read_i8_d16_hi v10, v2 offset:1", 0xFF820000),
        ("global_load_short_d16 v10, v2, s[20:21]", 0x8281),
        ("global_load_sshort v10, v2, s[20:21] offset:1", 0xFFFF8382),
        ("ds_write_b16_d16_hi v2, v10; ds_read_b32 v10, v2", 0x84838483),
        (
            "ds_write2st64_b32 v2, v1, v10 offset0:1 offset1:3; ds_read2_b32 v[10:11], v2 offset0:192 offset1:64",
            0x84838281,
        ),
    ],
)
def test_narrow_and_paired_accesses(load, expected):
    assert (run("gfx942", f"ds_write_b32 v2, v10; {load}", words([0x84838281] * 128))[0] == expected).all()


@pytest.mark.parametrize("arch", ARCHES + RADEONS)
def test_workgroups_reduce_through_lds_scratch_and_atomics(arch):
    source = """
    SHARED f32 total; SHARED i32 largest;
    KERNEL test(GLOBAL f32 *sums, GLOBAL i64 *counts, GLOBAL VECTOR(f16, 2) *pair, i32 stride) {
      u32 x = THREAD, y = __builtin_amdgcn_workitem_id_y(), n = y * __builtin_amdgcn_workgroup_size_x() + x;
      i32 table[400];
      for (i32 i = 0; i < 400; i++) table[i] = i * n;
      if (n == 0) total = 0, largest = -1;
      SYNC();
      for (u32 i = 0; i < n % 5; i++) __builtin_amdgcn_ds_faddf(&total, table[i * stride], 0, 0, 0);
      __atomic_fetch_max(&largest, n, __ATOMIC_RELAXED);
      SYNC();
      if (n) return;
      __builtin_amdgcn_global_atomic_fadd_f32(sums, total);
    #ifdef __GFX11__
      for (u32 i = 0; i < 2; i++) __atomic_fetch_add((GLOBAL f16 *)pair + i, (f16)1 - 3 * (f16)i, __ATOMIC_RELAXED);
    #else
      __builtin_amdgcn_global_atomic_fadd_v2f16(pair, (VECTOR(f16, 2)){1, -2});
    #endif
      __atomic_fetch_add(counts, (i64)largest << 30, __ATOMIC_RELAXED);
      for (i64 old = counts[1]; !__atomic_compare_exchange_n(counts + 1, &old, old * 3, 0, __ATOMIC_SEQ_CST, 0);) {}
    }"""
    with Device(arch) as device:
        sums, counts = device.upload(np.zeros(1, np.float32)), device.upload(np.array([0, 1]))
        pair = device.upload(np.zeros(2, np.float16))
        device.launch(build(arch, source), "test", [5, 3, 2], [50, 3], [sums, counts, pair, np.int32(7)])
        assert sums[0] == 30 * sum(7 * i * n for n in range(150) for i in range(n % 5))
        assert counts.tolist() == [30 * 149 << 30, 3**30]
        assert pair.tolist() == [30, -60]


@pytest.mark.parametrize("arch", ARCHES + RADEONS)
def test_kernels_share_functions_that_call_others(arch):
    source = """
        __attribute__((noinline)) static u32 square(u32 x) { return x * x; }
        __attribute__((noinline)) static u32 twice_squared(u32 x) { return square(square(x) + 1) + x; }
        KERNEL other(GLOBAL u32 *buffer) { buffer[THREAD] = square(buffer[THREAD]); }
        KERNEL test(GLOBAL u32 *buffer) { if (THREAD % 3) buffer[THREAD] = twice_squared(buffer[THREAD]); }"""
    with Device(arch) as device:
        buffer = device.upload(words(LANE))
        device.launch(build(arch, source), "test", [1], 64, [buffer])
        assert (buffer == np.where(LANE % 3, (LANE**2 + 1) ** 2 + LANE, LANE)).all()


@pytest.mark.parametrize("arch", ARCHES)
@pytest.mark.parametrize("indexed", ["SRC0", "SRC1", "SRC2", "DST", "SRC0,SRC2,DST"])
def test_register_indexing(arch, indexed):
    rows = words(np.random.default_rng(0).integers(0, 1000, (9, 64)))
    text = f"""s_mov_b32 m0, 0x12345678; s_mov_b32 s24, 0x304; s_set_gpr_idx_on s24, gpr_idx({indexed})
        v_mad_u32_u24 v13, v10, v11, v12; s_set_gpr_idx_off; v_mov_b32 v18, m0; v_add_u32 v10, v10, v11"""
    used = [name in indexed for name in ("SRC0", "SRC1", "SRC2", "DST")]
    a, b, c, result = np.arange(4) + 4 * np.array(used)
    expected = rows.copy()
    expected[result] = rows[a] * rows[b] + rows[c]
    expected[8] = 0x12340604 | sum(bit << 12 + i for i, bit in enumerate(used))
    expected[0] += rows[1]
    np.testing.assert_array_equal(run(arch, text, rows), expected)


def test_a_register_index_leaves_other_operands_alone():
    text = (
        "s_mov_b32 s24, 7; s_set_gpr_idx_on 1, gpr_idx(SRC0,SRC1,SRC2); v_add3_u32 v10, s24, 5, v10; s_set_gpr_idx_off"
    )
    np.testing.assert_array_equal(run("gfx942", text, words([LANE, 3 * LANE]))[0], 3 * LANE + 12)
