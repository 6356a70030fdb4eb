#include "compiler/algorithms/common/softmax.h"

#include "compiler/algorithms/common/rough.h"
#include "compiler/ir/functions.h"
#include "compiler/ir/regions.h"

#include <float.h>
#include <math.h>

/* The log2 of the largest weight stays between `lowest` and `highest`, and starts from `fresh` when `top` moves. */
typedef struct {
  double lowest, fresh, highest;
} Window;

/* Bytes below those of 2^-6 fall to zero sooner than true weights, so they stay nearer to the top of the range. */
static Window fp8_window(const Softmax *s) {
  double largest = largest_exact_weight(s);
  if (makes_bytes(s))
    return (Window){largest - 7, largest - 3, largest - 0.125};
  return s->leans_to_best ? (Window){largest - 7.75, largest - 4, largest - 0.25} : (Window){1, 4, 7.5};
}

/* The largest finite e4m3fnuz is 2^7.9, and weights under 2^-10 are lost. fp16's weights keep to the top of its range,
 * which leaves room below for a long tail of weak keys. */
static Window window_of(const Softmax *s) {
  enum { FP16_HIGHEST = 15, FP16_LAZIEST = 4 };
  if (is_fp8_type(s->weights))
    return fp8_window(s);
  if (mlirTypeIsAF16(s->weights))
    return (Window){-INFINITY, FP16_HIGHEST - fmin(s->lazy, FP16_LAZIEST), FP16_HIGHEST};
  return (Window){-INFINITY, 0, s->lazy};
}

/* A difference of scores in log2 units. */
static Val doublings(const Softmax *s, Val x, Val y) {
  Val difference = ir_sub(s->b, x, y);
  return s->factor.ptr ? difference : ir_mul(s->b, difference, ir_f32(s->b, M_LOG2E));
}

/* The log2 of a score's weight. `factor` is what the score has yet to be multiplied by, or null. */
static Val exponent(const Softmax *s, Val score, Val factor, Val top) {
  return factor.ptr ? ir_fma(s->b, score, factor, ir_negate(s->b, top)) : doublings(s, score, top);
}

static Val halved(const Softmax *s, Val score, Val times) {
  return s->factor.ptr ? ir_sub(s->b, score, times) : ir_fma(s->b, times, ir_f32(s->b, -M_LN2), score);
}

void softmax_fold_scale(Softmax *softmax, Val scale) {
  Builder *b = softmax->b;
  Val zero = ir_f32(b, 0), one = ir_f32(b, 1), factor = ir_mul(b, scale, ir_f32(b, M_LOG2E));
  Val is_zero = ir_compare(b, factor, CMP_EQ, zero);
  factor = ir_select(b, is_zero, one, factor);
  softmax->factor = VAL(b, "tile.uniform", b->f32, IN(ir_abs(b, factor)));
  softmax->sign = ir_select(b, is_zero, zero, ir_select(b, ir_compare(b, factor, CMP_GT, zero), one, ir_f32(b, -1)));
}

Partial softmax_start(const Softmax *softmax, int rows, int columns, bool sums_rounded) {
  Builder *b = softmax->b;
  Val lowest = ir_f32(b, -FLT_MAX), zero = ir_f32(b, 0); /* finite, so that a row without keys gives no NaN */
  Partial partial = {.top = t_fill(b, lowest, rows, 1)};
  partial.sum = makes_bytes(softmax) ? NO_TILE : t_fill(b, zero, rows, softmax->row_lanes);
  partial.out = t_fill(b, zero, rows, columns);
  if (sums_rounded)
    partial.rounded_sum = t_fill(b, zero, rows, is_fp8_type(softmax->weights) ? 1 : softmax->row_lanes);
  partial.seed = softmax->is_seeded ? t_fill(b, zero, rows, 1) : NO_TILE;
  if (is_fp8_type(softmax->weights) || softmax->finds_largest)
    partial.best = t_fill(b, lowest, rows, is_fp8_type(softmax->weights) ? 1 : softmax->row_lanes);
  return partial;
}

static Val is_huge(Builder *b, Val top) {
  Val has_keys = ir_compare(b, top, CMP_NE, ir_f32(b, -FLT_MAX));
  return ir_and(b, has_keys, ir_compare(b, ir_abs(b, top), CMP_GE, ir_f32(b, HUGE_SCORE)));
}

/* With a folded scale `top` is a rounded product and the exponents use exact ones. The margin covers that rounding, and
 * sends every block that comes near a huge `top` through the move. */
static Val must_move(const Softmax *s, Val gap, Val top) {
  Builder *b = s->b;
  Window window = window_of(s);
  Val most = s->factor.ptr ? ir_fma(b, ir_abs(b, top), ir_f32(b, 8 / HUGE_SCORE), gap) : gap;
  Val is_high = ir_compare(b, most, CMP_GT, ir_f32(b, window.highest));
  return isinf(window.lowest) ? is_high : ir_or(b, is_high, ir_compare(b, gap, CMP_LT, ir_f32(b, window.lowest)));
}

static Val fresh_top(const Softmax *s, Val levels) {
  Builder *b = s->b;
  double fresh = window_of(s).fresh;
  if (fresh == 0)
    return levels;
  Val lowered = MAP(b, halved(s, x[0], ir_f32(b, fresh)), levels);
  return MAP(b, ir_select(b, is_huge(b, x[0]), x[0], x[1]), levels, lowered);
}

static void fade_sums(Builder *b, Partial *partial, Val fade) {
  if (partial->sum.ptr)
    partial->sum = MAP(b, ir_mul(b, x[0], x[1]), partial->sum, fade);
  if (partial->rounded_sum.ptr)
    partial->rounded_sum = MAP(b, ir_mul(b, x[0], x[1]), partial->rounded_sum, fade);
}

void softmax_expect_blocks(Softmax *softmax, Val first, Val last) {
  Builder *b = softmax->b;
  if (!is_fp8_type(softmax->weights))
    return;
  enum { MANY_BLOCKS = 4096 };
  Val count = softmax->keeps_rows_apart ? ir_i32(b, MANY_BLOCKS) : ir_max(b, ir_sub(b, last, first), ir_i32(b, 1));
  softmax->fp8_depth = ir_log2(b, ir_to_f32(b, count));
}

/* When `moved`, `top` has changed, and `out` is still to be multiplied by `fade`. */
typedef struct {
  Val moved, fade;
  Val scores, factor; /* the block's, which may have traded the softmax's factor; that may be a column */
  Val base;           /* null, or what to subtract from their product in place of `top` */
} Move;

static bool has_base(const Softmax *s) { return s->factor.ptr && (is_tile(s->factor) || s->roughness); }

static Val from_origin(const Softmax *s, Val score, Val factor) {
  return ir_mul(s->b, s->origin != 0 ? ir_sub(s->b, score, ir_f32(s->b, s->origin)) : score, factor);
}

/* In log2 units, if there is a factor. */
static Val with_factor(const Softmax *s, Val scores) {
  if (!s->factor.ptr || !is_tile(s->factor))
    return t_scaled(s->b, scores, s->factor);
  return MAP(s->b, from_origin(s, x[0], x[1]), scores, s->factor);
}

static Val base_of(const Softmax *s, Val top) {
  Builder *b = s->b;
  return s->origin != 0 ? MAP(b, ir_fma(b, x[0], ir_f32(b, s->origin), x[1]), s->factor, top) : top;
}

/* Flags for the rows in which the origin's part of the base would drown the rest. */
static Val drowns(const Softmax *s) {
  return MAP(s->b, ir_compare(s->b, x[0], CMP_GE, ir_f32(s->b, HUGE_SCORE / 16 / s->origin)), s->factor);
}

/* Beside a huge base, the exponents are worked out just as the level was, and the largest is then exact. */
static void rebase(const Softmax *s, Val top, Move *move) {
  Builder *b = s->b;
  Val is_coarse = MAP(b, is_huge(b, x[0]), top), zero = ir_f32(b, 0), one = ir_f32(b, 1);
  if (s->origin != 0)
    is_coarse = MAP(b, ir_or(b, x[0], x[1]), is_coarse, drowns(s));
  move->base = base_of(s, top);
  WHEN(b, t_any(b, is_coarse), &move->scores, &move->factor, &move->base) {
    move->scores = MAP(b, ir_sub(b, x[0], x[1]), with_factor(s, move->scores), top);
    move->factor = is_tile(move->factor) ? t_fill(b, one, rows_of(top), 1) : one;
    move->base = t_fill(b, zero, rows_of(top), 1);
  }
}

/* Such a reference would cost the products their precision, so each block then moves, and starts from zero. */
static Val is_far(Builder *b, Val top) { return ir_compare(b, ir_abs(b, top), CMP_GE, ir_f32(b, HUGE_SCORE / 256)); }

static Val without_seed(const Softmax *s, Val scores, Val seed) {
  return MAP(s->b, ir_mul(s->b, ir_sub(s->b, x[0], x[1]), s->factor), scores, seed);
}

static void reseed(const Softmax *s, Partial *partial, Move *move) {
  Builder *b = s->b;
  Bits bits = rough_bits(s);
  Val scores = without_seed(s, move->scores, partial->seed), slope = ir_f32(b, bits.slope), one = ir_f32(b, bits.one);
  move->scores = MAP(b, ir_fma(b, ir_sub(b, x[0], x[1]), slope, one), scores, partial->top);
  Val seeds = MAP(b, bits_of_base(b, bits, x[0]), partial->top);
  partial->seed = MAP(b, ir_select(b, is_far(b, x[0]), ir_f32(b, 0), x[1]), partial->top, seeds);
}

/* Rounded as a huge `top` was, the largest score equals it. `moves` is null, or says which rows may change. */
static void round_huge_scores(const Softmax *softmax, Val top, Val moves, Move *move) {
  Builder *b = softmax->b;
  Val rounds = MAP(b, is_huge(b, x[0]), top), one = ir_f32(b, 1);
  if (moves.ptr)
    rounds = MAP(b, ir_and(b, x[0], x[1]), rounds, moves);
  WHEN(b, t_any(b, rounds), &move->scores, &move->factor) {
    if (moves.ptr) {
      move->scores = MAP(b, ir_mul(b, x[0], ir_select(b, x[1], softmax->factor, one)), move->scores, rounds);
      move->factor = MAP(b, ir_select(b, x[0], one, softmax->factor), rounds);
    } else {
      move->scores = t_scaled(b, move->scores, softmax->factor);
      move->factor = one;
    }
  }
}

/* `pending` is a factor that the levels still lack, or null. */
static Val rows_to_move(const Softmax *softmax, Val levels, Val pending, Val top) {
  return MAP(softmax->b, must_move(softmax, exponent(softmax, x[0], pending, x[1]), x[1]), levels, top);
}

/* A later block seldom passes a row's best score, so a reference near that seldom has to move again. The block's own
 * level still starts two doublings above the window's floor. */
static Val towards_best(const Softmax *s, Val level, Val best) {
  Builder *b = s->b;
  Window window = window_of(s);
  Val most = ir_f32(b, window.lowest + 2 - window.fresh),
      aim = MAP(b, ir_min(b, halved(s, x[0], most), x[1]), level, best);
  return MAP(b, ir_select(b, is_huge(b, x[0]), x[0], x[1]), level, aim);
}

/* Any `top` near the true maximum gives the same result, so a lazy schedule lets it lag and seldom rescales.
 *
 * FP8's range is so short that many weak keys behind a strong one would vanish. So there `top` also comes down to
 * each block's own level, as far as blocks of that level could together still matter. */
static Move follow_scores(const Softmax *softmax, Partial *partial, Val scores) {
  Builder *b = softmax->b;
  bool is_fp8 = is_fp8_type(softmax->weights), is_apart = softmax->keeps_rows_apart;
  Val level = t_reduce(b, "max", scores, is_fp8 ? 1 : softmax->row_lanes, NO_TILE), largest = level;
  Val pending = is_fp8 || has_base(softmax) ? NO_TILE : softmax->factor; /* the level still lacks this factor */
  if (!pending.ptr)
    level = softmax->is_seeded ? without_seed(softmax, level, partial->seed) : with_factor(softmax, level);
  if (softmax->roughness) /* whose weights would lose a NaN */
    level = MAP(b, ir_select(b, ir_compare(b, x[0], CMP_EQ, x[0]), x[0], ir_f32(b, INFINITY)), level);
  if (is_fp8) {
    partial->best = MAP(b, ir_max(b, x[0], x[1]), partial->best, level);
    level = MAP(b, ir_max(b, x[0], halved(softmax, x[1], softmax->fp8_depth)), level, partial->best);
  } else if (softmax->finds_largest) {
    Val scaled = t_scaled(b, level, pending);
    partial->best = MAP(b, ir_max(b, x[0], x[1]), partial->best, scaled);
  }
  Move move = {ir_bool(b, true), t_fill(b, ir_f32(b, 1), rows_of(scores), 1)};
  if (softmax->factor.ptr) {
    move.scores = scores;
    move.factor = is_apart ? t_fill(b, softmax->factor, rows_of(scores), 1) : softmax->factor;
  }
  move.base = has_base(softmax) && !softmax->is_seeded ? base_of(softmax, partial->top) : NO_TILE;
  if (softmax->lazy) {
    Val moves = rows_to_move(softmax, level, pending, partial->top);
    if (softmax->origin != 0)
      moves = MAP(b, ir_or(b, x[0], x[1]), moves, drowns(softmax));
    if (softmax->is_seeded)
      moves = MAP(b, ir_or(b, x[0], is_far(b, x[1])), moves, partial->top);
    move.moved = t_any(b, moves);
  }
  WHEN(b, move.moved, &partial->top, &move.fade, &partial->sum, &partial->rounded_sum, &partial->seed, &move.scores,
       &move.factor, &move.base) {
    Val moves = NO_TILE, aim = is_fp8 && softmax->leans_to_best ? towards_best(softmax, level, partial->best) : level;
    Val top = fresh_top(softmax, t_scaled(b, aim, pending));
    top = is_fp8 ? top : t_reduce(b, "max", top, 1, partial->top);
    if (is_apart) {
      Val of_row = is_fp8 ? level : t_reduce(b, "max", level, 1, NO_TILE), hidden = ir_f32(b, -INFINITY);
      moves = MAP(b, ir_compare(b, x[0], CMP_NE, hidden), is_fp8 ? largest : of_row);
      if (softmax->lazy)
        moves = MAP(b, ir_and(b, x[0], x[1]), moves, rows_to_move(softmax, of_row, pending, partial->top));
      top = MAP(b, ir_select(b, x[0], x[1], x[2]), moves, top, partial->top);
    }
    move.fade = MAP(b, ir_exp2(b, doublings(softmax, x[0], x[1])), partial->top, top);
    partial->top = top;
    fade_sums(b, partial, move.fade);
    if (softmax->is_seeded)
      reseed(softmax, partial, &move);
    else if (move.base.ptr)
      rebase(softmax, top, &move);
    else if (move.scores.ptr)
      round_huge_scores(softmax, top, moves, &move);
  }
  move.scores = move.scores.ptr ? move.scores : scores;
  return move;
}

static Val shift_scores(const Softmax *s, const Move *move, Val top) {
  Builder *b = s->b;
  if (s->is_seeded)
    return move->scores;
  top = move->base.ptr ? move->base : top;
  if (s->roughness) {
    Bits bits = rough_bits(s);
    Val slopes = MAP(b, ir_scaled(b, x[0], bits.slope), t_as_tile(b, move->factor, 1, 1));
    Val starts = MAP(b, bits_of_base(b, bits, x[0]), top);
    return MAP(b, ir_fma(b, x[0], x[1], x[2]), move->scores, slopes, starts);
  }
  return move->factor.ptr && is_tile(move->factor)
             ? MAP(b, exponent(s, x[0], x[2], x[1]), move->scores, top, move->factor)
             : MAP(b, exponent(s, x[0], move->factor, x[1]), move->scores, top);
}

Val softmax_advance(const Softmax *softmax, Partial *partial, Val scores, Val inverses, Val has_earlier, Val *fade) {
  Builder *b = softmax->b;
  t_stage(b, "max");
  Move move = follow_scores(softmax, partial, scores);
  t_stage(b, "shift");
  Val exponents = shift_scores(softmax, &move, partial->top);
  t_stage(b, "rescale");
  if (fade)
    *fade = move.fade;
  else
    WHEN(b, softmax->lazy ? ir_and(b, move.moved, has_earlier) : move.moved, &partial->out)
      partial->out = MAP(b, ir_mul(b, x[0], x[1]), partial->out, move.fade);
  if (makes_bytes(softmax)) {
    t_stage(b, "round");
    Val weights = t_cast(b, exponents, softmax->weights, "nearest-even", true);
    ir_set(definition(weights), "as_bits", attr_flag(b, true));
    return weights;
  }
  t_stage(b, "exp");
  Val weights = MAP(b, (softmax->roughness ? float_from_bits : ir_exp2)(b, x[0]), exponents);
  t_stage(b, "sum");
  Val counted = inverses.ptr ? MAP(b, ir_mul(b, x[0], x[1]), weights, inverses) : weights;
  partial->sum = t_reduce(b, "sum", counted, softmax->row_lanes, partial->sum);
  t_stage(b, "round"); /* a NaN reaches the result through the sum */
  return weights;
}

void softmax_finish(const Softmax *softmax, Partial *partial) {
  Builder *b = softmax->b;
  partial->sum = makes_bytes(softmax) ? partial->rounded_sum : t_reduce(b, "sum", partial->sum, 1, NO_TILE);
  if (softmax->roughness)
    partial->sum = MAP(b, ir_add(b, x[0], ir_sub(b, x[1], x[1])), partial->sum, partial->top);
  if (makes_bytes(softmax))
    partial->rounded_sum = NO_TILE;
  else if (partial->rounded_sum.ptr && columns_of(partial->rounded_sum) > 1)
    partial->rounded_sum = t_reduce(b, "sum", partial->rounded_sum, 1, NO_TILE);
  if (softmax->finds_largest && columns_of(partial->best) > 1)
    partial->best = t_reduce(softmax->b, "max", partial->best, 1, NO_TILE);
}

/* A row without keys keeps its reference, which must stay finite. In any other, a NaN must reach the sum. */
void softmax_add_offsets(const Softmax *softmax, Partial *partial, Val offsets) {
  Builder *b = softmax->b;
  Val tops = MAP(b, ir_fma(b, x[1], ir_f32(b, M_LOG2E), x[0]), partial->top, offsets), none = ir_f32(b, -FLT_MAX);
  partial->top = MAP(b, ir_select(b, ir_compare(b, x[0], CMP_EQ, none), none, x[1]), partial->top, tops);
  partial->sum = MAP(b, ir_add(b, x[0], ir_sub(b, x[1], x[1])), partial->sum, partial->top);
}

Val softmax_add_logits(const Softmax *softmax, Partial *partial, Val logits) {
  Builder *b = softmax->b;
  if (softmax->factor.ptr)
    logits = MAP(b, ir_mul(b, x[0], ir_f32(b, M_LOG2E)), logits);
  Val top = MAP(b, ir_max(b, x[0], x[1]), partial->top, logits);
  Val fade = MAP(b, ir_exp2(b, doublings(softmax, x[0], x[1])), partial->top, top);
  Val weights = MAP(b, ir_exp2(b, doublings(softmax, x[0], x[1])), logits, top);
  fade_sums(b, partial, fade);
  partial->sum = MAP(b, ir_add(b, x[0], x[1]), partial->sum, weights);
  if (partial->rounded_sum.ptr)
    partial->rounded_sum = MAP(b, ir_add(b, x[0], x[1]), partial->rounded_sum, weights);
  if (softmax->finds_largest)
    partial->best = MAP(b, ir_max(b, x[0], x[1]), partial->best, logits);
  partial->top = top;
  return fade;
}

/* The second term takes back the rounding of the first, unless that would drown it. */
Lse softmax_lse(const Softmax *softmax, const Partial *partial) {
  Builder *b = softmax->b;
  Val ln2 = ir_f32(b, M_LN2), logs = MAP(b, ir_log2(b, x[0]), partial->sum), top = partial->top;
  if (softmax->finds_largest) {
    logs = MAP(b, ir_add(b, x[0], ir_min(b, doublings(softmax, x[1], x[2]), ir_f32(b, 0))), logs, top, partial->best);
    top = partial->best;
  }
  if (!softmax->factor.ptr)
    return (Lse){top, MAP(b, ir_mul(b, x[0], ln2), logs)};
  Val score = MAP(b, ir_mul(b, x[0], ln2), top);
  Val lost = MAP(b, ir_fma(b, x[0], ln2, ir_negate(b, x[1])), top, score);
  lost = MAP(b, ir_select(b, is_huge(b, x[1]), ir_f32(b, 0), x[0]), lost, top);
  return (Lse){score, MAP(b, ir_fma(b, x[0], ln2, x[1]), logs, lost)};
}
