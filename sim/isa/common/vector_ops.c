// What each vector ALU opcode computes for one lane. To add an opcode, add a line to VECTOR_OPS.
// v_pk_NAME runs v_NAME on each half, and v_cmp_CONDITION_TYPE is v_cmp_TYPE, so those need no lines of their own.
#include "sim/core/text.h"
#include "sim/isa/common/vector.h"

#include <float.h>
#include <stdlib.h>

// v_max and v_min pass over a NaN, where v_maximum and v_minimum keep it. All put -0 below +0.
static inline float maximum(float a, float b) {
  return isunordered(a, b) ? NAN : a == b ? as_float(float_bits(a) & float_bits(b)) : a > b ? a : b;
}
static inline float minimum(float a, float b) { return -maximum(-a, -b); }
static inline float max_number(float a, float b) { return isnan(a) ? b : isnan(b) ? a : maximum(a, b); }
static inline float min_number(float a, float b) { return -max_number(-a, -b); }
static inline double max_double(double a, double b) { return isnan(a) || b > a || (a == b && signbit(a)) ? b : a; }
static inline double min_double(double a, double b) { return -max_double(-a, -b); }

static inline float median(float a, float b, float c) { return maximum(minimum(a, b), minimum(maximum(a, b), c)); }

static inline int64_t bounded(int64_t value, int64_t low, int64_t high) { return MIN(MAX(value, low), high); }
static inline int64_t integer_median(int64_t a, int64_t b, int64_t c) { return bounded(c, MIN(a, b), MAX(a, b)); }

static inline int64_t to_integer(double value, double low, double high) {
  return isnan(value) ? 0 : (int64_t)(value < low ? low : value > high ? high : value);
}

static inline float normal(float value) { return as_float(flush_denormal(float_bits(value))); }
static inline float fraction(float value, float below_one) { return MIN(below_one, value - floorf(value)); }
static inline float turns(float value) { return (value - rintf(value)) * (float)(2 * M_PI); }
static inline int exponent_of(float value) { return bit_field(float_bits(value), 23, 8); }
static inline float power_of(float scale) {
  return exponent_of(scale) == 255 ? NAN : ldexpf(1, exponent_of(scale) - 127);
}
static inline double mantissa(double value) { return frexp(value, &(int){0}); }
static inline int binary_exponent(double value) { return isfinite(value) && value != 0 ? ilogb(value) + 1 : 0; }

static inline uint32_t halves(uint32_t low, uint32_t high) { return (low & 0xffff) | high << 16; }
static inline uint64_t floats(float low, float high) { return float_bits(low) | (uint64_t)float_bits(high) << 32; }

// Rounds to odd, so that a second rounding to f16 gives what one rounding would.
static inline float narrow(double value) {
  float nearest = (float)value;
  if (nearest == value || !isfinite(nearest))
    return nearest;
  return as_float((float_bits(nearest) - (fabsf(nearest) > fabs(value))) | 1);
}

// An f16 operation that overflows even f32 must not pass for a true infinity.
static inline float finite_like(float source, float result) {
  return isfinite(source) && isinf(result) ? copysignf(FLT_MAX, result) : result;
}

// The f64 transcendentals are good to 2^29 units in the last place.
static inline double approximate(double value) { return as_double(double_bits(value) & ~low_bits(29)); }

static inline uint32_t half_toward_zero(float value) {
  uint32_t nearest = half_bits(value);
  return nearest - (fabsf(from_half(nearest)) > fabsf(value));
}

static inline double maximum_double(double a, double b) { return isunordered(a, b) ? NAN : max_double(a, b); }

// The pair that the low bits of a dot product's immediate make of a factor.
static inline uint32_t arranged(uint32_t pair, uint32_t choice) {
  return halves(choice & LOW_FROM_HIGH ? pair >> 16 : pair, choice & HIGH_FROM_LOW ? pair : pair >> 16) ^
         halves(choice & NEGATES_LOW ? 0x8000 : 0, choice & NEGATES_HIGH ? 0x8000 : 0);
}

static inline float dot_small(const SmallFloat *of_a, const SmallFloat *of_b, uint32_t a, uint32_t b, float c) {
  double sum = c;
  for (unsigned shift = 0; shift < 32; shift += 8)
    sum += (double)of_a->values[a >> shift & 0xff] * of_b->values[b >> shift & 0xff];
  return (float)sum;
}

static inline int64_t element(uint32_t bits, unsigned width, bool is_signed) {
  return is_signed ? sign_extend(bits, width) : bit_field(bits, 0, width);
}

static inline int64_t absolute_differences(uint32_t a, uint32_t b, unsigned width) {
  int64_t sum = 0;
  for (unsigned shift = 0; shift < 32; shift += width)
    sum += llabs(element(a >> shift, width, false) - element(b >> shift, width, false));
  return sum;
}

static inline float legacy_fma(float a, float b, float c) {
  return normal(normal(a) == 0 || normal(b) == 0 ? c : fmaf(normal(a), normal(b), normal(c)));
}

static inline float dot_f16(uint32_t a, uint32_t b, float c) {
  return (float)((double)from_half(a) * from_half(b) + (double)from_half(a >> 16) * from_half(b >> 16) + c);
}

static inline float dot_bf16(uint32_t a, uint32_t b, float c) {
  a = flush_halves(a, BFLOAT_EXPONENT);
  b = flush_halves(b, BFLOAT_EXPONENT);
  return (float)((double)from_bfloat(a) * from_bfloat(b) + (double)from_bfloat(a >> 16) * from_bfloat(b >> 16) + c);
}

static inline int64_t dot_integer(uint32_t a, uint32_t b, unsigned width, uint32_t signs) {
  int64_t sum = 0;
  for (unsigned shift = 0; shift < 32; shift += width)
    sum += element(a >> shift, width, signs & NEGATES_LOW) *
           element(b >> shift, width, signs >> FACTOR_BITS & NEGATES_LOW);
  return sum;
}

static inline uint32_t permuted_byte(uint32_t high, uint32_t low, uint32_t selector) {
  uint32_t byte = (selector & 4 ? high : low) >> 8 * (selector & 3) & 0xff;
  uint32_t sign = (selector & 2 ? high : low) >> (selector & 1 ? 31 : 15) & 1;
  return selector < 8 ? byte : selector < 12 ? sign * 0xff : selector == 12 ? 0 : 0xff;
}

static inline uint32_t permute(uint32_t high, uint32_t low, uint32_t selectors) {
  return permuted_byte(high, low, selectors & 0xff) | permuted_byte(high, low, selectors >> 8 & 0xff) << 8 |
         permuted_byte(high, low, selectors >> 16 & 0xff) << 16 | permuted_byte(high, low, selectors >> 24) << 24;
}

static inline uint32_t truth_table(uint32_t table, uint32_t a, uint32_t b, uint32_t c) {
  uint32_t result = 0;
  for (unsigned row = 0; row < 8; row++)
    result |= (row & 4 ? a : ~a) & (row & 2 ? b : ~b) & (row & 1 ? c : ~c) & -(table >> row & 1);
  return result;
}

// The bit that v_cmp_class tests for a value with these field widths.
static inline unsigned class_of(uint64_t bits, unsigned exponent_bits, unsigned mantissa_bits) {
  uint64_t fraction_part = bits & low_bits(mantissa_bits), exponent = bit_field(bits, mantissa_bits, exponent_bits);
  bool largest = exponent == low_bits(exponent_bits), negative = bits >> (exponent_bits + mantissa_bits) & 1;
  if (largest && fraction_part)
    return fraction_part >> (mantissa_bits - 1);
  unsigned size = largest ? 3 : exponent ? 2 : fraction_part != 0;
  return negative ? 5 - size : 6 + size;
}

// Moves a numerator or denominator by 2^64 so that no step of a division meets a denormal. `*rescale` is set where
// only one of the two moves, and the quotient must move back.
static inline float divide_scale(float value, float denominator, float numerator, bool *rescale) {
  bool tiny_reciprocal = fabsf(denominator) > 0x1p126f, tiny_quotient = fabs((double)numerator / denominator) < FLT_MIN;
  if (numerator == 0 || denominator == 0)
    return NAN;
  if (exponent_of(numerator) - exponent_of(denominator) >= 96) {
    *rescale = true;
    return value == denominator ? value * 0x1p64f : value;
  }
  if (exponent_of(denominator) == 0)
    return value * 0x1p64f;
  *rescale = tiny_quotient;
  if (tiny_reciprocal)
    return !tiny_quotient || value == denominator ? value * 0x1p-64f : value;
  if (tiny_quotient)
    return value == numerator ? value * 0x1p64f : value;
  return exponent_of(numerator) <= 23 ? value * 0x1p64f : value;
}

static inline float divide_fmas(float a, float b, float c, bool rescale) {
  return rescale ? (float)(((double)a * b + c) * (fabsf(c) >= 1 ? 0x1p64 : 0x1p-64)) : fmaf(a, b, c);
}

static inline float divide_fixup(float quotient, float denominator, float numerator) {
  bool special = !isfinite(numerator) || !isfinite(denominator) || numerator == 0 || denominator == 0;
  float exact = numerator / denominator;
  return special || exact == 0 || isinf(exact) ? exact : copysignf(quotient, exact);
}

static inline uint32_t pack_small(const SmallFloat *format, float low, float high, uint32_t mode) {
  return small_float_bits(format, low, mode & MODE_SATURATE_NARROW) |
         small_float_bits(format, high, mode & MODE_SATURATE_NARROW) << 8;
}

static inline uint32_t pack_fp4(float low, float high, float scale) {
  return small_float_bits(&small_floats[E2M1], low / power_of(scale), true) |
         small_float_bits(&small_floats[E2M1], high / power_of(scale), true) << 4;
}
static inline float from_fp4(uint32_t bits, float scale) {
  return small_floats[E2M1].values[bits & 15] * power_of(scale);
}

// Two values as fractions of `largest`, which go down to its negative if `lowest` is -1, and to zero if it is 0.
static inline uint32_t normalised(double low, double high, double lowest, double largest) {
  return halves(to_integer(rint(low * largest), lowest * largest, largest),
                to_integer(rint(high * largest), lowest * largest, largest));
}

static inline uint32_t bounded_bytes(int32_t low, int32_t high, int64_t smallest, int64_t largest) {
  return (bounded(low, smallest, largest) & 0xff) | (bounded(high, smallest, largest) & 0xff) << 8;
}

#define RELATION(a, b) ((a) < (b) ? LESS : (a) == (b) ? EQUAL : (a) > (b) ? GREATER : UNORDERED)
#define FACTORS arranged(a, immediate), arranged(b, immediate >> FACTOR_BITS)
#define SIGNED (NEGATES_LOW | NEGATES_LOW << FACTOR_BITS)
#define I24(value) sign_extend(value, 24)
#define U24(value) ((int64_t)((value) & 0xffffff))

#define COMPARE(OP, suffix, T) OP(v_cmp_##suffix, 0, MASK, T, T, NONE, (RELATION(a, b) & immediate) != 0)

// In IEEE mode v_max and v_min answer a signalling NaN with a quiet one. The three-input forms are two steps.
#define SIGNALS_F16(i) is_signalling(low##i[lane], 5, 10)
#define SIGNALS_F32(i) is_signalling(low##i[lane], 8, 23)
#define SIGNALS_F64(i) is_signalling(WIDE(i), 11, 52)
#define OF_TWO(T, pick) (mode & MODE_IEEE && (SIGNALS_##T(0) || SIGNALS_##T(1)) ? NAN : pick(a, b))
#define IN_TURN(T, first, second) (mode & MODE_IEEE && SIGNALS_##T(2) ? NAN : second(OF_TWO(T, first), c))
#define OF_THREE(T, pick) IN_TURN(T, pick, pick)

// clang-format off
#define FLOAT_OPS(OP, suffix, T, keeps) \
  COMPARE(OP, suffix, T) \
  OP(v_add_##suffix, (T) == F32 ? SIMPLE_F32 : 0, T, T, T, NONE, a + b) \
  OP(v_sub_##suffix, (T) == F32 ? SIMPLE_F32 : 0, T, T, T, NONE, a - b) \
  OP(v_subrev_##suffix, (T) == F32 ? SIMPLE_F32 : 0, T, T, T, NONE, b - a) \
  OP(v_mul_##suffix, (T) == F32 ? SIMPLE_F32 : 0, T, T, T, NONE, a * b) \
  OP(v_max_##suffix, 0, T, T, T, NONE, OF_TWO(T, max_number)) \
  OP(v_min_##suffix, 0, T, T, T, NONE, OF_TWO(T, min_number)) \
  OP(v_max3_##suffix, keeps, T, T, T, T, OF_THREE(T, max_number)) \
  OP(v_min3_##suffix, keeps, T, T, T, T, OF_THREE(T, min_number)) \
  OP(v_med3_##suffix, keeps, T, T, T, T, isunordered(a, b) || isnan(c) ? OF_THREE(T, min_number) : median(a, b, c)) \
  OP(v_minmax_##suffix, keeps, T, T, T, T, IN_TURN(T, min_number, max_number)) \
  OP(v_maxmin_##suffix, keeps, T, T, T, T, IN_TURN(T, max_number, min_number)) \
  OP(v_maximum_##suffix, keeps, T, T, T, NONE, maximum(a, b)) \
  OP(v_minimum_##suffix, keeps, T, T, T, NONE, minimum(a, b)) \
  OP(v_minimummaximum_##suffix, keeps, T, T, T, T, maximum(minimum(a, b), c)) \
  OP(v_maximumminimum_##suffix, keeps, T, T, T, T, minimum(maximum(a, b), c)) \
  OP(v_maximum3_##suffix, keeps, T, T, T, T, maximum(maximum(a, b), c)) \
  OP(v_minimum3_##suffix, keeps, T, T, T, T, minimum(minimum(a, b), c)) \
  OP(v_div_fixup_##suffix, keeps, T, T, T, T, divide_fixup(a, b, c)) \
  OP(v_floor_##suffix, 0, T, T, NONE, NONE, floorf(a)) \
  OP(v_ceil_##suffix, 0, T, T, NONE, NONE, ceilf(a)) \
  OP(v_trunc_##suffix, 0, T, T, NONE, NONE, truncf(a)) \
  OP(v_rndne_##suffix, 0, T, T, NONE, NONE, rintf(a)) \
  OP(v_frexp_mant_##suffix, 0, T, T, NONE, NONE, mantissa(a)) \
  OP(v_log_##suffix, TRANSCENDENTAL, T, T, NONE, NONE, log2f(normal(a))) \
  OP(v_rcp_##suffix, TRANSCENDENTAL, T, T, NONE, NONE, normal(1 / normal(a))) \
  OP(v_rsq_##suffix, TRANSCENDENTAL, T, T, NONE, NONE, 1 / sqrt((double)normal(a))) \
  OP(v_sqrt_##suffix, TRANSCENDENTAL, T, T, NONE, NONE, sqrtf(normal(a))) \
  OP(v_sin_##suffix, TRANSCENDENTAL, T, T, NONE, NONE, sinf(turns(a))) \
  OP(v_cos_##suffix, TRANSCENDENTAL, T, T, NONE, NONE, cosf(turns(a)))

#define INTEGER_OPS(OP, suffix, T, keeps) \
  COMPARE(OP, suffix, T) \
  OP(v_max_##suffix, 0, T, T, T, NONE, MAX(a, b)) \
  OP(v_min_##suffix, 0, T, T, T, NONE, MIN(a, b)) \
  OP(v_max3_##suffix, keeps, T, T, T, T, MAX(MAX(a, b), c)) \
  OP(v_min3_##suffix, keeps, T, T, T, T, MIN(MIN(a, b), c)) \
  OP(v_med3_##suffix, keeps, T, T, T, T, integer_median(a, b, c))

#define EIGHT_BIT_OPS(OP, f8) \
  OP(v_cvt_f32_##f8, 0, F32, U32, NONE, NONE, (f8)->values[a & 0xff]) \
  OP(v_dot4_f32_##f8##_fp8, DOT, F32, U32, U32, F32, dot_small(f8, fp8, a, b, c)) \
  OP(v_dot4_f32_##f8##_bf8, DOT, F32, U32, U32, F32, dot_small(f8, bf8, a, b, c)) \
  OP(v_cvt_pk_f32_##f8, 0, U64, U16, NONE, NONE, floats((f8)->values[a & 0xff], (f8)->values[a >> 8])) \
  OP(v_cvt_pk_##f8##_f32, KEEPS_HALF, U16, F32, F32, NONE, pack_small(f8, a, b, mode)) \
  OP(v_cvt_scalef32_pk_##f8##_f32, KEEPS_HALF, U16, F32, F32, F32, pack_small(f8, a / power_of(c), b / power_of(c), mode)) \
  OP(v_cvt_scalef32_pk_##f8##_f16, KEEPS_HALF, U16, H2, F32, NONE, \
     pack_small(f8, from_half(a) / power_of(b), from_half(a >> 16) / power_of(b), mode)) \
  OP(v_cvt_scalef32_pk_##f8##_bf16, KEEPS_HALF, U16, B2, F32, NONE, \
     pack_small(f8, from_bfloat(a) / power_of(b), from_bfloat(a >> 16) / power_of(b), mode)) \
  OP(v_cvt_scalef32_f32_##f8, 0, F32, U8, F32, NONE, (f8)->values[a] * power_of(b)) \
  OP(v_cvt_scalef32_f16_##f8, KEEPS_HALF, F16, U8, F32, NONE, (f8)->values[a] * power_of(b)) \
  OP(v_cvt_scalef32_pk_f32_##f8, 0, U64, U16, F32, NONE, \
     floats((f8)->values[a & 0xff] * power_of(b), (f8)->values[a >> 8] * power_of(b))) \
  OP(v_cvt_scalef32_pk_f16_##f8, 0, H2, U16, F32, NONE, \
     halves(half_result((f8)->values[a & 0xff] * power_of(b), mode), \
            half_result((f8)->values[a >> 8] * power_of(b), mode))) \
  OP(v_cvt_scalef32_pk_bf16_##f8, 0, U32, U16, F32, NONE, \
     halves(bfloat_bits((f8)->values[a & 0xff] * power_of(b)), bfloat_bits((f8)->values[a >> 8] * power_of(b))))

// Name, traits, the types of the result and of the sources `a`, `b` and `c`, and the result.
// An opcode with WRITES_MASK also assigns `flag`.
#define VECTOR_OPS(OP) \
  OP(v_mov_b32, 0, U32, U32, NONE, NONE, a) \
  OP(v_mov_b64, 0, U64, U64, NONE, NONE, a) \
  OP(v_accvgpr_read_b32, 0, U32, U32, NONE, NONE, a) \
  OP(v_accvgpr_write_b32, 0, U32, U32, NONE, NONE, a) \
  OP(v_accvgpr_mov_b32, 0, U32, U32, NONE, NONE, a) \
  OP(v_cndmask_b32, SELECTS, U32, U32, U32, MASK, c ? b : a) \
  \
  FLOAT_OPS(OP, f32, F32, 0) \
  OP(v_fma_f32, SIMPLE_F32, F32, F32, F32, F32, fmaf(a, b, c)) \
  OP(v_fmac_f32, SIMPLE_F32 | ACCUMULATES, F32, F32, F32, F32, fmaf(a, b, c)) \
  OP(v_fmamk_f32, SIMPLE_F32, F32, F32, F32, F32, fmaf(a, b, c)) \
  OP(v_fmaak_f32, SIMPLE_F32, F32, F32, F32, F32, fmaf(a, b, c)) \
  OP(v_mad_f32, 0, F32, F32, F32, F32, normal(normal(normal(a) * normal(b)) + normal(c))) \
  OP(v_mac_f32, ACCUMULATES, F32, F32, F32, F32, normal(normal(normal(a) * normal(b)) + normal(c))) \
  OP(v_madmk_f32, 0, F32, F32, F32, F32, normal(normal(normal(a) * normal(b)) + normal(c))) \
  OP(v_madak_f32, 0, F32, F32, F32, F32, normal(normal(normal(a) * normal(b)) + normal(c))) \
  OP(v_mul_legacy_f32, 0, F32, F32, F32, NONE, a == 0 || b == 0 ? 0 : a * b) \
  OP(v_fma_legacy_f32, 0, F32, F32, F32, F32, legacy_fma(a, b, c)) \
  OP(v_fmac_legacy_f32, ACCUMULATES, F32, F32, F32, F32, legacy_fma(a, b, c)) \
  OP(v_exp_f32, TRANSCENDENTAL, F32, F32, NONE, NONE, a < -126 ? 0 : exp2f(a)) \
  OP(v_ldexp_f32, 0, F32, F32, I32, NONE, ldexpf(a, b)) \
  OP(v_fract_f32, 0, F32, F32, NONE, NONE, fraction(a, 0x1.fffffep-1f)) \
  OP(v_frexp_exp_i32_f32, 0, I32, F32, NONE, NONE, binary_exponent(a)) \
  OP(v_rcp_iflag_f32, TRANSCENDENTAL, F32, F32, NONE, NONE, normal(1 / normal(a))) \
  OP(v_div_scale_f32, WRITES_MASK, F32, F32, F32, F32, divide_scale(a, b, c, &flag)) \
  OP(v_div_fmas_f32, DIVIDE_FMAS, F32, F32, F32, F32, divide_fmas(a, b, c, values->low[3][lane])) \
  OP(v_cmp_class_f32, 0, MASK, U32, U32, NONE, b >> class_of(a, 8, 23) & 1) \
  \
  FLOAT_OPS(OP, f16, F16, KEEPS_HALF) \
  OP(v_fma_f16, KEEPS_HALF, F16, F16, F16, F16, narrow((double)a * b + c)) \
  OP(v_fmac_f16, ACCUMULATES, F16, F16, F16, F16, narrow((double)a * b + c)) \
  OP(v_fmamk_f16, 0, F16, F16, F16, F16, narrow((double)a * b + c)) \
  OP(v_fmaak_f16, 0, F16, F16, F16, F16, narrow((double)a * b + c)) \
  OP(v_exp_f16, TRANSCENDENTAL, F16, F16, NONE, NONE, finite_like(a, exp2f(a))) \
  OP(v_ldexp_f16, 0, F16, F16, I16, NONE, finite_like(a, ldexpf(a, b))) \
  OP(v_fract_f16, 0, F16, F16, NONE, NONE, fraction(a, 0x1.ffcp-1f)) \
  OP(v_frexp_exp_i16_f16, 0, I16, F16, NONE, NONE, binary_exponent(a)) \
  OP(v_cmp_class_f16, 0, MASK, U16, U32, NONE, b >> class_of(a, 5, 10) & 1) \
  OP(v_pack_b32_f16, 0, U32, F16, F16, NONE, halves(values->low[0][lane], values->low[1][lane])) \
  OP(v_fma_mix_f32, MIXED, F32, F32, F32, F32, fmaf(a, b, c)) \
  OP(v_fma_mixlo_f16, MIXED | KEEPS_HALF, F16, F32, F32, F32, fmaf(a, b, c)) \
  OP(v_fma_mixhi_f16, MIXED | KEEPS_HALF | SHIFTS_RESULT, F16, F32, F32, F32, fmaf(a, b, c)) \
  \
  COMPARE(OP, f64, F64) \
  OP(v_add_f64, 0, F64, F64, F64, NONE, a + b) \
  OP(v_mul_f64, 0, F64, F64, F64, NONE, a * b) \
  OP(v_fma_f64, 0, F64, F64, F64, F64, fma(a, b, c)) \
  OP(v_fmac_f64, ACCUMULATES, F64, F64, F64, F64, fma(a, b, c)) \
  OP(v_max_f64, 0, F64, F64, F64, NONE, OF_TWO(F64, max_double)) \
  OP(v_min_f64, 0, F64, F64, F64, NONE, OF_TWO(F64, min_double)) \
  OP(v_maximum_f64, 0, F64, F64, F64, NONE, maximum_double(a, b)) \
  OP(v_minimum_f64, 0, F64, F64, F64, NONE, -maximum_double(-a, -b)) \
  OP(v_fract_f64, 0, F64, F64, NONE, NONE, MIN(0x1.fffffffffffffp-1, a - floor(a))) \
  OP(v_frexp_mant_f64, 0, F64, F64, NONE, NONE, mantissa(a)) \
  OP(v_frexp_exp_i32_f64, 0, I32, F64, NONE, NONE, binary_exponent(a)) \
  OP(v_ldexp_f64, 0, F64, F64, I32, NONE, ldexp(a, b)) \
  OP(v_floor_f64, 0, F64, F64, NONE, NONE, floor(a)) \
  OP(v_ceil_f64, 0, F64, F64, NONE, NONE, ceil(a)) \
  OP(v_trunc_f64, 0, F64, F64, NONE, NONE, trunc(a)) \
  OP(v_rndne_f64, 0, F64, F64, NONE, NONE, rint(a)) \
  OP(v_rcp_f64, TRANSCENDENTAL, F64, F64, NONE, NONE, approximate(1 / a)) \
  OP(v_rsq_f64, TRANSCENDENTAL, F64, F64, NONE, NONE, approximate(1 / sqrt(a))) \
  OP(v_sqrt_f64, TRANSCENDENTAL, F64, F64, NONE, NONE, approximate(sqrt(a))) \
  OP(v_cmp_class_f64, 0, MASK, U64, U32, NONE, b >> class_of(a, 11, 52) & 1) \
  \
  OP(v_cvt_f32_i32, 0, F32, I32, NONE, NONE, a) \
  OP(v_cvt_f32_u32, 0, F32, U32, NONE, NONE, a) \
  OP(v_cvt_f32_f16, 0, F32, F16, NONE, NONE, a) \
  OP(v_cvt_f32_bf16, 0, F32, BF16, NONE, NONE, a) \
  OP(v_cvt_f32_f64, 0, F32, F64, NONE, NONE, a) \
  OP(v_cvt_f32_ubyte0, 0, F32, U32, NONE, NONE, a & 0xff) \
  OP(v_cvt_f32_ubyte1, 0, F32, U32, NONE, NONE, a >> 8 & 0xff) \
  OP(v_cvt_f32_ubyte2, 0, F32, U32, NONE, NONE, a >> 16 & 0xff) \
  OP(v_cvt_f32_ubyte3, 0, F32, U32, NONE, NONE, a >> 24) \
  OP(v_cvt_f16_f32, 0, F16, F32, NONE, NONE, a) \
  OP(v_cvt_f16_i16, 0, F16, I16, NONE, NONE, a) \
  OP(v_cvt_f16_u16, 0, F16, U16, NONE, NONE, a) \
  OP(v_cvt_f64_f32, 0, F64, F32, NONE, NONE, a) \
  OP(v_cvt_f64_i32, 0, F64, I32, NONE, NONE, a) \
  OP(v_cvt_f64_u32, 0, F64, U32, NONE, NONE, a) \
  OP(v_cvt_i32_f32, 0, I32, F32, NONE, NONE, to_integer(a, INT32_MIN, INT32_MAX)) \
  OP(v_cvt_u32_f32, 0, U32, F32, NONE, NONE, to_integer(a, 0, UINT32_MAX)) \
  OP(v_cvt_i32_f64, 0, I32, F64, NONE, NONE, to_integer(a, INT32_MIN, INT32_MAX)) \
  OP(v_cvt_u32_f64, 0, U32, F64, NONE, NONE, to_integer(a, 0, UINT32_MAX)) \
  OP(v_cvt_i16_f16, 0, I16, F16, NONE, NONE, to_integer(a, INT16_MIN, INT16_MAX)) \
  OP(v_cvt_u16_f16, 0, U16, F16, NONE, NONE, to_integer(a, 0, UINT16_MAX)) \
  OP(v_cvt_i32_i16, 0, I32, I16, NONE, NONE, a) \
  OP(v_cvt_u32_u16, 0, U32, U16, NONE, NONE, a) \
  OP(v_cvt_off_f32_i4, 0, F32, U32, NONE, NONE, (float)sign_extend(a, 4) / 16) \
  OP(v_cvt_pk_i16_f32, 0, U32, F32, F32, NONE, \
     halves(to_integer(a, INT16_MIN, INT16_MAX), to_integer(b, INT16_MIN, INT16_MAX))) \
  OP(v_cvt_pk_u16_f32, 0, U32, F32, F32, NONE, halves(to_integer(a, 0, UINT16_MAX), to_integer(b, 0, UINT16_MAX))) \
  OP(v_sat_pk_u8_i16, 0, U16, U32, NONE, NONE, bounded_bytes((int16_t)a, (int32_t)a >> 16, 0, UINT8_MAX)) \
  OP(v_ashr_pk_u8_i32, KEEPS_HALF, U16, I32, I32, U32, bounded_bytes(a >> (c & 31), b >> (c & 31), 0, UINT8_MAX)) \
  OP(v_ashr_pk_i8_i32, KEEPS_HALF, U16, I32, I32, U32, bounded_bytes(a >> (c & 31), b >> (c & 31), INT8_MIN, INT8_MAX)) \
  OP(v_cvt_pknorm_i16_f32, 0, U32, F32, F32, NONE, normalised(a, b, -1, INT16_MAX)) \
  OP(v_cvt_pknorm_u16_f32, 0, U32, F32, F32, NONE, normalised(a, b, 0, UINT16_MAX)) \
  OP(v_cvt_pknorm_i16_f16, 0, U32, F16, F16, NONE, normalised(a, b, -1, INT16_MAX)) \
  OP(v_cvt_pknorm_u16_f16, 0, U32, F16, F16, NONE, normalised(a, b, 0, UINT16_MAX)) \
  OP(v_cvt_flr_i32_f32, 0, I32, F32, NONE, NONE, to_integer(floorf(a), INT32_MIN, INT32_MAX)) \
  OP(v_cvt_rpi_i32_f32, 0, I32, F32, NONE, NONE, to_integer(floor(a + 0.5), INT32_MIN, INT32_MAX)) \
  OP(v_cvt_pk_u8_f32, 0, U32, F32, U32, U32, (c & ~(0xffu << b % 4 * 8)) | to_integer(rintf(a), 0, UINT8_MAX) << b % 4 * 8) \
  OP(v_cvt_pk_bf16_f32, 0, U32, F32, F32, NONE, halves(bfloat_bits(a), bfloat_bits(b))) \
  OP(v_cvt_pk_f16_f32, 0, H2, F32, F32, NONE, halves(half_result(a, mode), half_result(b, mode))) \
  OP(v_cvt_pkrtz_f16_f32, 0, H2, F32, F32, NONE, halves(half_toward_zero(a), half_toward_zero(b))) \
  OP(v_cvt_pk_u16_u32, 0, U32, U32, U32, NONE, halves(MIN(a, UINT16_MAX), MIN(b, UINT16_MAX))) \
  OP(v_cvt_pk_i16_i32, 0, U32, I32, I32, NONE, \
     halves(bounded(a, INT16_MIN, INT16_MAX), bounded(b, INT16_MIN, INT16_MAX))) \
  EIGHT_BIT_OPS(OP, fp8) \
  EIGHT_BIT_OPS(OP, bf8) \
  OP(v_cvt_scalef32_pk_fp4_f32, 0, U8, F32, F32, F32, pack_fp4(a, b, c)) \
  OP(v_cvt_scalef32_pk_fp4_f16, 0, U8, H2, F32, NONE, pack_fp4(from_half(a), from_half(a >> 16), b)) \
  OP(v_cvt_scalef32_pk_fp4_bf16, 0, U8, B2, F32, NONE, pack_fp4(from_bfloat(a), from_bfloat(a >> 16), b)) \
  OP(v_cvt_scalef32_pk_f32_fp4, 0, U64, U8, F32, NONE, floats(from_fp4(a, b), from_fp4(a >> 4, b))) \
  OP(v_cvt_scalef32_pk_f16_fp4, 0, H2, U8, F32, NONE, \
     halves(half_result(from_fp4(a, b), mode), half_result(from_fp4(a >> 4, b), mode))) \
  OP(v_cvt_scalef32_pk_bf16_fp4, 0, U32, U8, F32, NONE, halves(bfloat_bits(from_fp4(a, b)), bfloat_bits(from_fp4(a >> 4, b)))) \
  \
  OP(v_dot2_f32_f16, DOT, F32, H2, H2, F32, dot_f16(FACTORS, c)) \
  OP(v_dot2c_f32_f16, DOT | ACCUMULATES, F32, H2, H2, F32, dot_f16(FACTORS, c)) \
  OP(v_dot2_f32_bf16, DOT, F32, B2, B2, F32, dot_bf16(FACTORS, c)) \
  OP(v_dot2c_f32_bf16, DOT | ACCUMULATES, F32, B2, B2, F32, dot_bf16(FACTORS, c)) \
  OP(v_dot2_f16_f16, DOT, F16, H2, H2, F16, dot_f16(a, b, c)) \
  OP(v_dot2_bf16_bf16, DOT, U16, B2, B2, BF16, bfloat_bits(normal(dot_bf16(a, b, normal(c))))) \
  OP(v_dot4_i32_iu8, DOT, SI32, U32, U32, I32, dot_integer(a, b, 8, immediate) + c) \
  OP(v_dot8_i32_iu4, DOT, SI32, U32, U32, I32, dot_integer(a, b, 4, immediate) + c) \
  OP(v_dot8_u32_u4, DOT, SU32, U32, U32, U32, dot_integer(a, b, 4, 0) + c) \
  OP(v_dot2_i32_i16, DOT, SI32, U32, U32, I32, dot_integer(a, b, 16, SIGNED) + c) \
  OP(v_dot2c_i32_i16, DOT | ACCUMULATES, SI32, U32, U32, I32, dot_integer(a, b, 16, SIGNED) + c) \
  OP(v_dot2_u32_u16, DOT, SU32, U32, U32, U32, dot_integer(a, b, 16, 0) + c) \
  OP(v_dot4_i32_i8, DOT, SI32, U32, U32, I32, dot_integer(a, b, 8, SIGNED) + c) \
  OP(v_dot4c_i32_i8, DOT | ACCUMULATES, SI32, U32, U32, I32, dot_integer(a, b, 8, SIGNED) + c) \
  OP(v_dot4_u32_u8, DOT, SU32, U32, U32, U32, dot_integer(a, b, 8, 0) + c) \
  \
  INTEGER_OPS(OP, i32, I32, 0) \
  INTEGER_OPS(OP, u32, U32, 0) \
  OP(v_add_u32, 0, SU32, U32, U32, NONE, (int64_t)a + b) \
  OP(v_sub_u32, 0, SU32, U32, U32, NONE, (int64_t)a - b) \
  OP(v_subrev_u32, 0, SU32, U32, U32, NONE, (int64_t)b - a) \
  OP(v_add_i32, 0, SI32, I32, I32, NONE, (int64_t)a + b) \
  OP(v_sub_i32, 0, SI32, I32, I32, NONE, (int64_t)a - b) \
  OP(v_add_co_u32, WRITES_MASK, SU32, U32, U32, NONE, (flag = a + b < a, (int64_t)a + b)) \
  OP(v_sub_co_u32, WRITES_MASK, SU32, U32, U32, NONE, (flag = a < b, (int64_t)a - b)) \
  OP(v_subrev_co_u32, WRITES_MASK, SU32, U32, U32, NONE, (flag = b < a, (int64_t)b - a)) \
  OP(v_addc_co_u32, WRITES_MASK | READS_CARRY, SU32, U32, U32, MASK, \
     (flag = ((int64_t)a + b + c) >> 32, (int64_t)a + b + c)) \
  OP(v_subb_co_u32, WRITES_MASK | READS_CARRY, SU32, U32, U32, MASK, (flag = a < (int64_t)b + c, (int64_t)a - b - c)) \
  OP(v_subbrev_co_u32, WRITES_MASK | READS_CARRY, SU32, U32, U32, MASK, (flag = b < (int64_t)a + c, (int64_t)b - a - c)) \
  OP(v_add3_u32, 0, U32, U32, U32, U32, a + b + c) \
  OP(v_xad_u32, 0, U32, U32, U32, U32, (a ^ b) + c) \
  OP(v_sad_u32, 0, SU32, U32, U32, U32, (int64_t)MAX(a, b) - MIN(a, b) + c) \
  OP(v_sad_u16, 0, SU32, U32, U32, U32, absolute_differences(a, b, 16) + c) \
  OP(v_sad_u8, 0, SU32, U32, U32, U32, absolute_differences(a, b, 8) + c) \
  OP(v_minmax_i32, 0, I32, I32, I32, I32, MAX(MIN(a, b), c)) \
  OP(v_minmax_u32, 0, U32, U32, U32, U32, MAX(MIN(a, b), c)) \
  OP(v_maxmin_i32, 0, I32, I32, I32, I32, MIN(MAX(a, b), c)) \
  OP(v_maxmin_u32, 0, U32, U32, U32, U32, MIN(MAX(a, b), c)) \
  OP(v_lshl_add_u32, 0, U32, U32, U32, U32, (a << (b & 31)) + c) \
  OP(v_add_lshl_u32, 0, U32, U32, U32, U32, (a + b) << (c & 31)) \
  OP(v_mul_lo_u32, 0, U32, U32, U32, NONE, a * b) \
  OP(v_mul_hi_u32, 0, U32, U32, U32, NONE, (uint64_t)a * b >> 32) \
  OP(v_mul_hi_i32, 0, I32, I32, I32, NONE, (int64_t)a * b >> 32) \
  OP(v_mul_i32_i24, 0, SI32, U32, U32, NONE, I24(a) * I24(b)) \
  OP(v_mul_u32_u24, 0, SU32, U32, U32, NONE, U24(a) * U24(b)) \
  OP(v_mul_hi_i32_i24, 0, I32, U32, U32, NONE, I24(a) * I24(b) >> 32) \
  OP(v_mul_hi_u32_u24, 0, U32, U32, U32, NONE, U24(a) * U24(b) >> 32) \
  OP(v_mad_i32_i24, 0, SI32, U32, U32, I32, I24(a) * I24(b) + c) \
  OP(v_mad_u32_u24, 0, SU32, U32, U32, U32, U24(a) * U24(b) + c) \
  OP(v_mad_i32_i16, 0, SI32, I16, I16, I32, (int64_t)a * b + c) \
  OP(v_mad_u32_u16, 0, SU32, U16, U16, U32, (int64_t)a * b + c) \
  \
  OP(v_not_b32, 0, U32, U32, NONE, NONE, ~a) \
  OP(v_and_b32, 0, U32, U32, U32, NONE, a & b) \
  OP(v_or_b32, 0, U32, U32, U32, NONE, a | b) \
  OP(v_xor_b32, 0, U32, U32, U32, NONE, a ^ b) \
  OP(v_xnor_b32, 0, U32, U32, U32, NONE, ~(a ^ b)) \
  OP(v_or3_b32, 0, U32, U32, U32, U32, a | b | c) \
  OP(v_xor3_b32, 0, U32, U32, U32, U32, a ^ b ^ c) \
  OP(v_and_or_b32, 0, U32, U32, U32, U32, (a & b) | c) \
  OP(v_lshl_or_b32, 0, U32, U32, U32, U32, a << (b & 31) | c) \
  OP(v_bitop3_b32, 0, U32, U32, U32, U32, truth_table(immediate, a, b, c)) \
  OP(v_lshlrev_b32, 0, U32, U32, U32, NONE, b << (a & 31)) \
  OP(v_lshrrev_b32, 0, U32, U32, U32, NONE, b >> (a & 31)) \
  OP(v_ashrrev_i32, 0, I32, U32, I32, NONE, b >> (a & 31)) \
  OP(v_bfe_u32, 0, U32, U32, U32, U32, a >> (b & 31) & ((1u << (c & 31)) - 1)) \
  OP(v_bfe_i32, 0, I32, I32, U32, U32, sign_extend(a >> (b & 31), c & 31)) \
  OP(v_bfi_b32, 0, U32, U32, U32, U32, (a & b) | (~a & c)) \
  OP(v_bfm_b32, 0, U32, U32, U32, NONE, low_bits(a & 31) << (b & 31)) \
  OP(v_bfrev_b32, 0, U32, U32, NONE, NONE, __builtin_bitreverse32(a)) \
  OP(v_alignbit_b32, 0, U32, U32, U32, U32, ((uint64_t)a << 32 | b) >> (c & 31)) \
  OP(v_alignbyte_b32, 0, U32, U32, U32, U32, ((uint64_t)a << 32 | b) >> 8 * (c & 3)) \
  OP(v_perm_b32, 0, U32, U32, U32, U32, permute(a, b, c)) \
  OP(v_ffbh_u32, 0, I32, U32, NONE, NONE, leading_zeros(a, 32)) \
  OP(v_ffbh_i32, 0, I32, I32, NONE, NONE, leading_signs(a, 32)) \
  OP(v_ffbl_b32, 0, I32, U32, NONE, NONE, lowest_set(a)) \
  OP(v_bcnt_u32_b32, 0, U32, U32, U32, NONE, __builtin_popcount(a) + b) \
  OP(v_mbcnt_lo_u32_b32, 0, U32, U32, U32, NONE, __builtin_popcount(a & low_bits(lane)) + b) \
  OP(v_mbcnt_hi_u32_b32, 0, U32, U32, U32, NONE, __builtin_popcount(a & low_bits(lane) >> 32) + b) \
  \
  INTEGER_OPS(OP, i16, I16, KEEPS_HALF) \
  INTEGER_OPS(OP, u16, U16, KEEPS_HALF) \
  OP(v_add_u16, 0, SU16, U16, U16, NONE, a + b) \
  OP(v_sub_u16, 0, SU16, U16, U16, NONE, a - b) \
  OP(v_subrev_u16, 0, SU16, U16, U16, NONE, b - a) \
  OP(v_add_i16, KEEPS_HALF, SI16, I16, I16, NONE, a + b) \
  OP(v_sub_i16, KEEPS_HALF, SI16, I16, I16, NONE, a - b) \
  OP(v_mul_lo_u16, 0, U16, U16, U16, NONE, (uint32_t)a * b) \
  OP(v_mad_u16, KEEPS_HALF, SU16, U16, U16, U16, (int64_t)a * b + c) \
  OP(v_mad_i16, KEEPS_HALF, SI16, I16, I16, I16, (int64_t)a * b + c) \
  OP(v_mad_legacy_u16, 0, SU16, U16, U16, U16, (int64_t)a * b + c) \
  OP(v_mad_legacy_i16, 0, SI16, I16, I16, I16, (int64_t)a * b + c) \
  OP(v_mov_b16, 0, U16, U16, NONE, NONE, a) \
  OP(v_cndmask_b16, SELECTS, U16, U16, U16, MASK, c ? b : a) \
  OP(v_not_b16, 0, U16, U16, NONE, NONE, ~a) \
  OP(v_and_b16, 0, U16, U16, U16, NONE, a & b) \
  OP(v_or_b16, 0, U16, U16, U16, NONE, a | b) \
  OP(v_xor_b16, 0, U16, U16, U16, NONE, a ^ b) \
  OP(v_lshlrev_b16, 0, U16, U16, U16, NONE, b << (a & 15)) \
  OP(v_lshrrev_b16, 0, U16, U16, U16, NONE, b >> (a & 15)) \
  OP(v_ashrrev_i16, 0, I16, U16, I16, NONE, b >> (a & 15)) \
  OP(v_bitop3_b16, KEEPS_HALF, U16, U16, U16, U16, truth_table(immediate, a, b, c)) \
  \
  COMPARE(OP, i64, I64) \
  COMPARE(OP, u64, U64) \
  OP(v_lshlrev_b64, 0, U64, U32, U64, NONE, b << (a & 63)) \
  OP(v_lshrrev_b64, 0, U64, U32, U64, NONE, b >> (a & 63)) \
  OP(v_ashrrev_i64, 0, I64, U32, I64, NONE, b >> (a & 63)) \
  OP(v_lshl_add_u64, 0, U64, U64, U32, U64, (a << (b & 7)) + c) \
  OP(v_mad_u64_u32, WRITES_MASK | WIDE_ADDEND, U64, U32, U32, U64, (flag = (uint64_t)a * b + c < c, (uint64_t)a * b + c)) \
  OP(v_mad_i64_i32, WRITES_MASK, U64, I32, I32, I64, (flag = (__int128)a * b + c < 0, (uint64_t)((int64_t)a * b) + c))

#define WIDE(i) (low##i[lane] | (uint64_t)high##i[lane] << 32)
#define READ_NONE(name, i) const int name = 0
#define READ_MASK(name, i) const uint32_t name = low##i[lane]
#define READ_U8(name, i) const uint8_t name = low##i[lane]
#define READ_U16(name, i) const uint16_t name = low##i[lane]
#define READ_I16(name, i) const int16_t name = low##i[lane]
#define READ_F16(name, i) const float name = from_half(low##i[lane])
#define READ_BF16(name, i) const float name = from_bfloat(low##i[lane])
#define READ_U32 READ_MASK
#define READ_H2 READ_MASK
#define READ_B2 READ_MASK
#define READ_I32(name, i) const int32_t name = low##i[lane]
#define READ_F32(name, i) const float name = as_float(low##i[lane])
#define READ_U64(name, i) const uint64_t name = WIDE(i)
#define READ_I64(name, i) const int64_t name = WIDE(i)
#define READ_F64(name, i) const double name = as_double(WIDE(i))

#define SATURATED(value, low, high) const int64_t exact = (value); uint64_t bits = clamp ? bounded(exact, low, high) : exact
#define BITS_U64(value) uint64_t bits = (value)
#define BITS_I64 BITS_U64
#define BITS_MASK BITS_U64
#define BITS_U32 BITS_U64
#define BITS_H2 BITS_U64
#define BITS_I32 BITS_U64
#define BITS_U8 BITS_U64
#define BITS_U16 BITS_U64
#define BITS_I16 BITS_U64
#define BITS_SU32(value) SATURATED(value, 0, UINT32_MAX)
#define BITS_SI32(value) SATURATED(value, INT32_MIN, INT32_MAX)
#define BITS_SU16(value) SATURATED(value, 0, UINT16_MAX)
#define BITS_SI16(value) SATURATED(value, INT16_MIN, INT16_MAX)
#define BITS_F16(value) uint64_t bits = half_result(value, mode)
#define BITS_F32(value) uint64_t bits = float_bits(value)
#define BITS_F64(value) uint64_t bits = double_bits(value)

#define DEFINE(name, traits, Result, A, B, C, expression) \
  static void name(LaneValues *restrict values) { \
    const uint32_t *low0 = values->low[0], *low1 = values->low[1], *low2 = values->low[2]; \
    const uint32_t *high0 = values->high[0], *high1 = values->high[1], *high2 = values->high[2]; \
    const uint32_t immediate = values->immediate, mode = values->mode; \
    const SmallFloat *fp8 = values->fp8, *bf8 = values->bf8; \
    const bool clamp = values->clamp; \
    EACH_LANE(lane, values->lanes) { \
      READ_##A(a, 0); READ_##B(b, 1); READ_##C(c, 2); \
      bool flag = false; \
      BITS_##Result((expression)); \
      values->result_low[lane] = is_16_bit(Result) ? (uint16_t)bits : (uint32_t)bits; \
      if (is_64_bit(Result)) values->result_high[lane] = bits >> 32; \
      if ((traits) & WRITES_MASK) values->result_flag[lane] = flag; \
    } \
  }
// clang-format on

// Each opcode uses only some of the names that DEFINE offers.
#pragma GCC diagnostic ignored "-Wunused-variable"
VECTOR_OPS(DEFINE) // NOLINT(clang-analyzer-deadcode.DeadStores)

#define ROW(name, traits, Result, A, B, C, expression) {#name, name, traits, Result, {A, B, C, MASK}},
static const VectorOp vector_ops[] = {VECTOR_OPS(ROW)};

const VectorOp *vector_op_named(const char *name) { return FIND_ROW(vector_ops, name); }
