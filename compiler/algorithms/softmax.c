#include "compiler/algorithms/softmax.h"

#include "compiler/ir/functions.h"

#include <float.h>
#include <math.h>

/* The log2 of a block's largest FP8 weight stays between these, and starts from the third when `top` moves. The largest
 * finite e4m3fnuz is 2^7.9, and weights under 2^-10 are lost. */
#define FP8_LOWEST 1.0
#define FP8_HIGHEST 7.5
#define FP8_FRESH 4.0

/* A difference of scores in log2 units. */
static Val doublings(const Softmax *s, Val x, Val y) {
  Val difference = ir_sub(s->b, x, y);
  return s->factor.ptr ? difference : ir_mul(s->b, difference, ir_f32(s->b, M_LOG2E));
}

static Val halved(const Softmax *s, Val score, Val times) {
  return s->factor.ptr ? ir_sub(s->b, score, times) : ir_fma(s->b, times, ir_f32(s->b, -M_LN2), score);
}

void softmax_fold_scale(Softmax *softmax, Val scale) {
  Builder *b = softmax->b;
  Val zero = ir_f32(b, 0), one = ir_f32(b, 1), factor = ir_mul(b, scale, ir_f32(b, M_LOG2E));
  Val is_zero = ir_compare(b, factor, CMP_EQ, zero);
  softmax->factor = ir_select(b, is_zero, one, ir_abs(b, factor));
  softmax->sign = ir_select(b, is_zero, zero, ir_select(b, ir_compare(b, factor, CMP_GT, zero), one, ir_f32(b, -1)));
}

Partial softmax_start(const Softmax *softmax, int rows, int columns) {
  Builder *b = softmax->b;
  Val lowest = ir_f32(b, -FLT_MAX), zero = ir_f32(b, 0); /* finite, so that a row without keys gives no NaN */
  return (Partial){t_fill(b, lowest, rows, 1), t_fill(b, zero, rows, softmax->row_lanes),
                   t_fill(b, zero, rows, columns), t_fill(b, lowest, rows, 1)};
}

static Val is_outside(Builder *b, Val gap, double lowest, double highest) {
  Val is_high = ir_compare(b, gap, CMP_GT, ir_f32(b, highest));
  return lowest == -INFINITY ? is_high : ir_or(b, is_high, ir_compare(b, gap, CMP_LT, ir_f32(b, lowest)));
}

/* Any `top` near the true maximum gives the same result, so a lazy schedule lets it lag and seldom rescales.
 *
 * FP8's range is so short that many weak keys behind a strong one would vanish. So there `top` also comes down to
 * each block's own level, as far as blocks of that level could together still matter. */
Move softmax_follow(const Softmax *softmax, Partial *partial, Val scores) {
  Builder *b = softmax->b;
  bool is_fp8 = softmax->fp8_depth.ptr != NULL;
  Val level = t_reduce(b, "max", scores, is_fp8 ? 1 : softmax->row_lanes, NO_TILE);
  if (softmax->factor.ptr)
    level = MAP(b, ir_mul(b, x[0], softmax->factor), level);
  if (is_fp8) {
    partial->best = MAP(b, ir_max(b, x[0], x[1]), partial->best, level);
    level = MAP(b, ir_max(b, x[0], halved(softmax, x[1], softmax->fp8_depth)), level, partial->best);
  }
  Move move = {ir_bool(b, true), t_fill(b, ir_f32(b, 1), rows_of(scores), 1)};
  double lowest = is_fp8 ? FP8_LOWEST : -INFINITY, highest = is_fp8 ? FP8_HIGHEST : softmax->lazy;
  if (softmax->lazy)
    move.moved = t_any(b, MAP(b, is_outside(b, doublings(softmax, x[0], x[1]), lowest, highest), level, partial->top));
  WHEN(b, move.moved, &partial->top, &move.fade, &partial->sum) {
    Val top = is_fp8 ? MAP(b, halved(softmax, x[0], ir_f32(b, FP8_FRESH)), level)
                     : t_reduce(b, "max", level, 1, partial->top);
    move.fade = MAP(b, ir_exp2(b, doublings(softmax, x[0], x[1])), partial->top, top);
    partial->top = top;
    partial->sum = MAP(b, ir_mul(b, x[0], x[1]), partial->sum, move.fade);
  }
  return move;
}

Val softmax_exponents(const Softmax *softmax, Val scores, Val top) {
  Builder *b = softmax->b;
  Val factor = softmax->factor;
  return MAP(b, factor.ptr ? ir_fma(b, x[0], factor, ir_negate(b, x[1])) : doublings(softmax, x[0], x[1]), scores, top);
}

/* `top` is a rounded product and the exponents use exact ones, so the largest weight is off by 2 to the power of half
 * of `top`'s last bit. These bounds keep that within what the weights' type has to spare. */
void softmax_spoil_overflows(const Softmax *softmax, Partial *partial, Type weights) {
  Builder *b = softmax->b;
  if (!softmax->factor.ptr)
    return;
  Val bound = ir_f32(b, bits_of(weights) == 8 ? 0x1p23 : mlirTypeIsAF16(weights) ? 0x1p27 : 0x1p30);
  Val is_huge =
      MAP(b, ir_and(b, ir_compare(b, ir_abs(b, x[0]), CMP_GE, bound), ir_compare(b, x[0], CMP_NE, ir_f32(b, -FLT_MAX))),
          partial->top);
  partial->sum = MAP(b, ir_select(b, x[1], ir_f32(b, NAN), x[0]), partial->sum, is_huge);
}

Val softmax_add_logits(const Softmax *softmax, Partial *partial, Val logits) {
  Builder *b = softmax->b;
  if (softmax->factor.ptr)
    logits = MAP(b, ir_mul(b, x[0], ir_f32(b, M_LOG2E)), logits);
  Val top = MAP(b, ir_max(b, x[0], x[1]), partial->top, logits);
  Val fade = MAP(b, ir_exp2(b, doublings(softmax, x[0], x[1])), partial->top, top);
  partial->sum =
      MAP(b, ir_fma(b, x[0], x[1], ir_exp2(b, doublings(softmax, x[2], x[3]))), partial->sum, fade, logits, top);
  partial->top = top;
  return fade;
}

Val softmax_lse(const Softmax *softmax, const Partial *partial) {
  Builder *b = softmax->b;
  Val ln2 = ir_f32(b, M_LN2), log_sum = MAP(b, ir_log2(b, x[0]), partial->sum);
  return MAP(b, softmax->factor.ptr ? ir_mul(b, ir_add(b, x[0], x[1]), ln2) : ir_fma(b, x[1], ln2, x[0]), partial->top,
             log_sum);
}
