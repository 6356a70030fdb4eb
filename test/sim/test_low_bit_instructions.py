"""Integer, sparse and scaled products, and conversions to and from 8 bits and fewer, against the manuals' rules."""

import ml_dtypes
import numpy as np
import pytest
from kernels import ARCHES, RADEONS, run, run_planted
from simulator import HipError, wave_size
from test_instructions import F8F6F4, FP8, accumulator_registers, factor_registers, words

SATURATE = "s_setreg_imm32_b32 hwreg(HW_REG_MODE, 23, 1), 1; s_nop 2"
SMALL = {"fp8": F8F6F4[0], "bf8": F8F6F4[1], "fp4": F8F6F4[4]}
WIDE = {"f32": np.float32, "f16": np.float16, "bf16": ml_dtypes.bfloat16}
OLD = 0xA5C3E17B


def run_product(arch, text, *operands):
    """The text names each operand's registers as {0}, {1} and so on. Returns the first operand's."""
    starts = np.cumsum([10, *map(len, operands)])
    names = [f"v[{start}:{start + len(each) - 1}]" for start, each in zip(starts, operands, strict=False)]
    return run(arch, text.format(*names), *operands)[: len(operands[0])]


def integer_sums(matrix):
    return accumulator_registers(matrix, np.int32)


@pytest.mark.parametrize("side", [16, 32])
@pytest.mark.parametrize(
    ("arch", "size", "suffix"), [("gfx90a", 256, "i8"), ("gfx942", 512, "_i8"), ("gfx950", 1024, "_i8")]
)
def test_integer_mfma_is_exact_and_wraps(arch, size, suffix, side):
    random = np.random.default_rng(0)
    a, b = random.integers(-128, 128, (2, side, size // side), np.int8)
    c = random.integers(-(2**31), 2**31, (side, side))
    a[0] = b[0] = -128
    c[0, 0] = 2**31 - 1
    text = f"v_mfma_i32_{side}x{side}x{size // side}{suffix} {{0}}, {{1}}, {{2}}, {{0}}"
    operands, exact = (integer_sums(c), factor_registers(a), factor_registers(b)), a.astype(int) @ b.T + c
    np.testing.assert_array_equal(run_product(arch, text, *operands).view(np.int32), integer_sums(exact))
    bounded = exact if arch == "gfx90a" else exact.clip(-(2**31), 2**31 - 1)
    result = run_product(arch, f"{SATURATE}; {text}", *operands)
    np.testing.assert_array_equal(result.view(np.int32), integer_sums(bounded))


@pytest.mark.parametrize("side", [16, 32])
@pytest.mark.parametrize(
    ("arch", "name", "size", "dtype", "index_set"),
    [
        ("gfx942", "f32_{}_f16", 512, np.float16, 3),
        ("gfx942", "i32_{}_i8", 1024, np.int8, 1),
        ("gfx950", "f32_{}_bf16", 1024, ml_dtypes.bfloat16, 1),
        ("gfx950", "f32_{}_fp8_fp8", 2048, FP8["gfx950"][0], 0),
    ],
)
def test_sparse_mfma(arch, name, size, dtype, index_set, side):
    random, depth = np.random.default_rng(0), size // side
    kept, b, c = (random.integers(-3, 4, (side, width)) for width in (depth // 2, depth, side))
    places = np.sort(random.random((side, depth // 4, 4)).argsort()[..., :2])
    a = np.zeros((side, depth // 4, 4))
    np.put_along_axis(a, places, kept.reshape(places.shape), 2)
    by_lane = places.reshape(side, 64 // side, -1).swapaxes(0, 1).reshape(64, -1)
    indices = (by_lane << 2 * np.arange(by_lane.shape[1])).sum(1) << index_set * size // 64
    sums = np.int32 if dtype == np.int8 else np.float32
    text = f"v_smfmac_{name.format(f'{side}x{side}x{depth}')} {{0}}, {{1}}, {{2}}, {{3}} abid:{index_set}"
    factors = (factor_registers(each.astype(dtype)) for each in (kept, b))
    result = run_product(arch, text, accumulator_registers(c, sums), *factors, words([indices]))
    np.testing.assert_array_equal(result.view(sums), accumulator_registers(a.reshape(side, -1) @ b.T + c, sums))


def test_sparse_indices_must_rise():
    zeros = "; ".join(f"v_mov_b32 v{i}, 0" for i in range(8, 18))
    text = f"{zeros}; v_mov_b32 v3, <0x44/0x41>; s_nop 1; v_smfmac_f32_16x16x32_f16 v[8:11], v[12:13], v[14:17], v3"
    with pytest.raises(HipError, match="sparse indices 1 and 0 do not rise"):
        run_planted("gfx942", text, True, 64)
    assert run_planted("gfx942", text, False, 64) == ""


@pytest.mark.parametrize(
    ("arch", "product", "passes"),
    [
        ("gfx90a", "v_mfma_i32_32x32x8i8 v[32:47], v8, v16, 0", 16),
        ("gfx942", "v_mfma_i32_32x32x16_i8 v[32:47], v[8:9], v[16:17], 0", 8),
        ("gfx950", "v_mfma_i32_16x16x64_i8 v[44:47], v[8:11], v[16:19], 0", 4),
        ("gfx950", "v_mfma_f32_32x32x64_f8f6f4 v[32:47], v[8:11], v[16:21], 0 cbsz:4 blgp:2", 8),
        ("gfx950", "v_mfma_scale_f32_32x32x64_f8f6f4 v[32:47], v[8:11], v[16:23], 0, v3, v3 cbsz:4", 16),
        ("gfx950", "v_smfmac_f32_16x16x128_fp8_fp8 v[44:47], v[8:11], v[16:23], v3", 4),
    ],
)
def test_passes(arch, product, passes):
    start = "; ".join(f"v_mov_b32 v{i}, 0x44444444" for i in (3, *range(8, 48)))
    with pytest.raises(HipError, match=f"v47 needs {passes + (4 if arch == 'gfx950' else 3)} "):
        run_planted(arch, f"{start}; s_nop 1; {product}; v_mov_b32 v3, v47", True, 64)


def packed_pairs(values):
    """Two rows of small floats, as one integer for each column."""
    codes = words(values.view(np.uint8))
    return codes[0] | codes[1] << ml_dtypes.finfo(values.dtype).bits


def pair_registers(values):
    return values.T.copy().view(np.uint32).T.copy()


@pytest.mark.parametrize("wide", WIDE)
@pytest.mark.parametrize(("small", "place"), [("fp8", 0), ("bf8", 1), *(("fp4", byte) for byte in range(4))])
def test_scaled_conversions(small, place, wide):
    random, bits = np.random.default_rng(place), 8 if small == "fp4" else 16
    powers = 2.0 ** random.integers(-3, 4, 64)
    scales = (powers * random.uniform(1, 2, 64) * random.choice([-1, 1], 64)).astype(np.float32)  # only the exponent
    quotients = (np.arange(128).reshape(2, 64) - 64) / 8  # every tie of FP4, and values beyond it
    registers = pair_registers((quotients * powers).astype(WIDE[wide]))
    op_sel = f"{place & 1},{place >> 1}"
    into = f"0,0,{op_sel}" if small == "fp4" else f"{'0,' * (len(registers) + 1)}{place}"
    operands = "v12, v13" if wide == "f32" else "v12"
    text = f"""v_cvt_scalef32_pk_{small}_{wide} v10, {operands}, v11 op_sel:[{into}]; s_nop 0
        v_cvt_scalef32_pk_{wide}_{small} {"v[12:13]" if wide == "f32" else "v12"}, v10, v11 op_sel:[{op_sel},0]"""
    result = run("gfx950", text, words([OLD] * 64), scales, registers)
    rounded = quotients.astype(SMALL[small])
    others = OLD & ~(2**bits - 1 << bits * place)
    np.testing.assert_array_equal(result[0], others | packed_pairs(rounded) << bits * place)
    np.testing.assert_array_equal(result[2:], pair_registers((rounded.astype(float) * powers).astype(WIDE[wide])))


@pytest.mark.parametrize("small", ["fp8", "bf8"])
def test_scaled_conversions_of_one_byte(small):
    values = np.random.default_rng(0).normal(size=(64, 4)).astype(SMALL[small])
    text = f"""v_cvt_scalef32_f32_{small} v11, v10, 4.0 op_sel:[0,1,0]
        v_cvt_scalef32_f16_{small} v12, v10, 0.5 op_sel:[1,0,1]"""
    _, single, half = run("gfx950", text, values.view(np.uint32), words([OLD] * 128))
    np.testing.assert_array_equal(single.view(np.float32), values[:, 2].astype(float) * 4)
    np.testing.assert_array_equal(half.view(np.float16)[1::2], values[:, 1].astype(float) / 2)
    np.testing.assert_array_equal(half & 0xFFFF, OLD & 0xFFFF)


def real(value):
    return int(np.float32(value).view(np.uint32))


# An instruction, then the sources in v11 and v12 and the result in v10 for each case.
EVERYWHERE = {
    "v_cvt_pk_u8_f32 v10, v11, v12, v10": [
        (real(value), 5, OLD & ~0xFF00 | byte << 8)
        for value, byte in [(0.5, 0), (1.5, 2), (2.5, 2), (2.6, 3), (255.5, 255), (np.inf, 255), (-3, 0), (np.nan, 0)]
    ],
    "v_cvt_u32_f32 v10, v11": [(real(2.9), 0, 2), (real(-1), 0, 0), (real(5e9), 0, 2**32 - 1), (real(np.nan), 0, 0)],
    "v_cvt_pknorm_i16_f32 v10, v11, v12": [(real(0.5), real(-2), 0x80014000), (real(np.nan), real(1), 0x7FFF0000)],
    "v_cvt_pknorm_u16_f32 v10, v11, v12": [(real(0.25), real(-2), 0x4000), (real(np.nan), real(3), 0xFFFF0000)],
    "v_cvt_pknorm_i16_f16 v10, v11, v12": [(0x3800, 0xC000, 0x80014000)],
    "v_cvt_pknorm_u16_f16 v10, v11, v12": [(0x3400, 0x4000, 0xFFFF4000)],
    "v_cvt_pk_i16_i32 v10, v11, v12": [(-40000, 40000, 0x7FFF8000), (-2, 3, 0x3FFFE)],
    "v_cvt_pk_u16_u32 v10, v11, v12": [(70000, 3, 0x3FFFF)],
    "v_max3_i32 v10, v11, v12, 2": [(-1, 1, 2), (-1, 7, 7)],
    "v_max3_u32 v10, v11, v12, 2": [(-1, 1, -1), (0, 1, 2)],
    "v_pk_max_i16 v10, v11, v12": [(0xFFFF0002, 0x18000, 0x10002)],
    "v_pk_min_u16 v10, v11, v12": [(0xFFFF0002, 0x18000, 0x10002)],
    "v_pk_max_f16 v10, v11, v12": [(0x7E003C00, 0xC0004000, 0xC0004000)],
}
GFX950 = {
    "v_sat_pk_u8_i16 v10, v11": [(0xFFFF0123, 0, 0xFF), (0x70009, 0, 0x709)],
    "v_ashr_pk_i8_i32 v10, v11, v12, 4": [(-17, 4096, 0xA5C37FFE), (-4096, 31, 0xA5C30180)],
    "v_ashr_pk_u8_i32 v10, v11, v12, 36 op_sel:[0,0,0,1]": [(-17, 4096, 0xFF00E17B), (3200, 31, 0x01C8E17B)],
    "v_maximum3_f32 v10, v11, v12, 1.0": [(real(3), real(-1), real(3)), (real(np.nan), 0, real(np.nan))],
    "v_pk_maximum3_f16 v10, v11, v12, 0": [(0xBC003C00, 0xC0004000, 0x4000)],
    "v_cvt_f32_i32_sdwa v10, sext(v11) src0_sel:BYTE_2": [(0x12FE3456, 0, real(-2))],
    "v_cvt_f32_u32_sdwa v10, v11 src0_sel:WORD_1": [(0xFFFE3456, 0, real(65534))],
    "v_cvt_f16_i16_sdwa v10, sext(v11) dst_sel:WORD_1 src0_sel:BYTE_1": [(0xFE00, 0, 0xC000E17B)],
    "v_cvt_f32_bf8_sdwa v10, v11 src0_sel:BYTE_3": [(0xC0000000, 0, real(-2))],
}


@pytest.mark.parametrize(
    ("arch", "assembly"),
    [*((arch, text) for arch in (ARCHES[0], *RADEONS) for text in EVERYWHERE), *(("gfx950", text) for text in GFX950)],
)
def test_packing_and_comparing(arch, assembly):
    a, b, expected = words(np.resize((EVERYWHERE | GFX950)[assembly], (wave_size(arch), 3)).T).copy()
    result = run(arch, assembly, np.full_like(a, OLD), a, b)
    np.testing.assert_array_equal(result[0], expected)
