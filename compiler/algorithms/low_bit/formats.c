/* Rounding rows to int8, FP8 or MXFP4. */
#include "compiler/algorithms/low_bit/low_bit.h"

#include "compiler/ir/functions.h"
#include "compiler/targets/target.h"

#include <float.h>

enum { MX_BLOCK = 32, MANTISSA_BITS = 23, EXPONENT_BIAS = 127 };

Type factor_type(Builder *b, Op module, Op op) {
  const char *compute = text_attribute(op, "compute");
  if (!strcmp(compute, "mxfp4"))
    return b->i8;
  return dtype_type(b, strcmp(compute, "int8") ? target_of(b, module)->chip->fp8 : ATTNC_I8);
}

/* It is never so small that its inverse overflows. */
Val unit_for(Builder *b, Type element, Val peak) {
  Val unit = ir_scaled(b, peak, 1 / dtype_info(dtype_of(b, element))->largest);
  return ir_max(b, unit, ir_f32(b, FLT_MIN));
}

static Val bits_of_float(Builder *b, Val x) { return VAL(b, "arith.bitcast", b->i32, IN(x)); }
static Val shifted_left(Builder *b, Val x, Val count) { return VAL(b, "arith.shli", b->i32, IN(x, count)); }

/* The biased exponent of the scale that takes a peak to between 3.5 and 7. The largest value is 6, and clipping a
 * little beyond it loses less than leaving the top of the range unused. */
static Val block_exponent(Builder *b, Val peak) {
  Val exponent = ir_shift_right(b, bits_of_float(b, ir_scaled(b, peak, 1 / 3.5)), MANTISSA_BITS);
  return ir_min(b, exponent, ir_i32(b, 2 * EXPONENT_BIAS - 1));
}

static Val inverse_scale(Builder *b, Val exponent) {
  Val negated = ir_sub(b, ir_i32(b, 2 * EXPONENT_BIAS), exponent);
  return VAL(b, "arith.bitcast", b->f32, IN(ir_times(b, negated, 1 << MANTISSA_BITS)));
}

/* The codes stand for 0, 0.5, 1, 1.5, 2, 3, 4 and 6, which three straight lines join. */
static Val e2m1_bits(Builder *b, Val x) {
  enum { SIGN = 8 };
  Val size = ir_abs(b, x), code = ir_add(b, size, size);
  code = ir_min(b, code, ir_add(b, size, ir_f32(b, 2)));
  Val half = ir_f32(b, 0.5), line = ir_fma(b, size, half, ir_f32(b, 4));
  code = ir_min(b, code, line);
  code = ir_min(b, code, ir_f32(b, 7));
  code = bits_of_float(b, ir_add(b, code, ir_f32(b, 0x1p23)));
  code = ir_and(b, code, ir_i32(b, SIGN - 1));
  Val sign = ir_shift_right(b, bits_of_float(b, x), 28);
  return ir_or(b, code, ir_and(b, sign, ir_i32(b, SIGN)));
}

static Val in_pairs(Builder *b, Val codes, int columns) {
  Val nibbles = t_reshape(b, codes, 2), place = t_iota(b, 1, 2);
  nibbles = MAP(b, shifted_left(b, x[0], ir_times(b, x[1], 4)), nibbles, place);
  Val bytes = t_reshape(b, t_reduce(b, "sum", nibbles, 1, NO_TILE), columns / 2);
  return MAP(b, ir_resize(b, x[0], b->i8), bytes);
}

static Val in_word(Builder *b, Val exponent, Val block, int parity) {
  Val shifted = shifted_left(b, exponent, ir_times(b, ir_shift_right(b, block, 1), 8));
  Val is_own = ir_compare(b, ir_and(b, block, ir_i32(b, 1)), CMP_EQ, ir_i32(b, parity));
  return ir_select(b, is_own, shifted, ir_i32(b, 0));
}

static Val in_words(Builder *b, Val exponents) {
  Val block = t_iota(b, 1, columns_of(exponents)), words[2];
  for (int i = 0; i < 2; i++)
    words[i] = t_reduce(b, "sum", MAP(b, in_word(b, x[0], x[1], i), exponents, block), 1, NO_TILE);
  Val is_second = MAP(b, ir_resize(b, x[0], b->i1), t_iota(b, 1, 2));
  return MAP(b, ir_select(b, x[2], x[1], x[0]), words[0], words[1], is_second);
}

static Quantised to_mxfp4(Builder *b, Val rows) {
  Val blocks = t_reshape(b, rows, MX_BLOCK);
  Val peaks = t_reduce(b, "max", MAP(b, ir_abs(b, x[0]), blocks), 1, NO_TILE);
  Val exponents = MAP(b, block_exponent(b, x[0]), peaks), inverses = MAP(b, inverse_scale(b, x[0]), exponents);
  Val codes = MAP(b, e2m1_bits(b, ir_mul(b, x[0], x[1])), blocks, inverses);
  Quantised found = {in_pairs(b, codes, columns_of(rows))};
  found.scales = in_words(b, t_reshape(b, exponents, columns_of(rows) / MX_BLOCK));
  return found;
}

Quantised quantise_rows(Builder *b, Type factor, Val rows, Val peaks) {
  peaks = t_as_tile(b, peaks, 1, 1);
  if (is_mxfp4(factor)) {
    Quantised found = to_mxfp4(b, rows);
    found.units = t_fill(b, ir_f32(b, 1), rows_of(peaks), 1);
    return found;
  }
  Quantised found = {.units = MAP(b, unit_for(b, factor, x[0]), peaks)};
  Val inverses = MAP(b, ir_div(b, ir_f32(b, 1), x[0]), found.units);
  found.factor = t_cast(b, MAP(b, ir_mul(b, x[0], x[1]), rows, inverses), factor, "nearest-even", true);
  return found;
}
