/* An online softmax: what a tile's rows have added up so far, and the reference that keeps it in range. */
#ifndef ATTNC_COMPILER_ALGORITHMS_COMMON_SOFTMAX_H
#define ATTNC_COMPILER_ALGORITHMS_COMMON_SOFTMAX_H

#include "compiler/ir/tile.h"
#include "compiler/targets/mma.h"

/* From here on a row's reference is its largest score itself, since the two could only differ by whole doublings. */
#define HUGE_SCORE 0x1p22

/* A rough weight takes its exponent in fixed point for its bits, which is within 3% and needs no exponential. Those of
 * an f32 are then summed and rounded as usual. Those of FP8 are final, and have only a `rounded_sum`. */
typedef enum { EXACT, ROUGH_FLOATS, ROUGH_BYTES } Roughness;

typedef struct {
  Builder *b;
  Type weights; /* what they are rounded to */
  int lazy, row_lanes;
  bool keeps_rows_apart; /* no row's bits depend on the tile's other rows, or on blocks that are hidden from it */
  bool finds_largest;    /* the LSE's first term is the row's largest score, and not merely near it */
  /* If scores are bare products, `factor` x `sign` takes them to log2 units. With a positive factor the largest product
   * is the largest score; the sign is applied off the hot path, as it is nearly always 1. Scores that are changed in
   * any way stay in natural units, where even the lowest finite one is exact, and these two are null. */
  Val factor, sign;
  double origin;      /* a factor may be a column, and then applies to each score's distance from this */
  Val fp8_depth;      /* for FP8 weights: log2 of the number of blocks */
  bool leans_to_best; /* FP8 weights give up some of their range, so that a reference seldom moves */

  Roughness roughness; /* any needs a factor and FP8 weights */
  ByteScale bytes;     /* for ROUGH_BYTES */
  bool is_seeded;      /* the scores come as those bytes already, since their product started from the `seed` */
} Softmax;

/* The sums and `out` are divided by the power of `top`, and each sum has a column for each lane. */
typedef struct {
  Val top, sum, out;
  Val rounded_sum; /* of the weights as the product takes them; null unless it is wanted */
  Val best;        /* the largest score; null but for FP8 or `finds_largest` */
  Val seed;        /* null, or a column: the bits of the weight that a score of 0 has, where `top` is moderate */
} Partial;
#define PARTIAL(p) &(p)->top, &(p)->sum, &(p)->out, &(p)->rounded_sum, &(p)->best, &(p)->seed

/* An LSE as the sum of two terms: a score, and the log of the row's weights relative to it. Beside a large score, one
 * f32 would lose the second. */
typedef struct {
  Val score, log_sum;
} Lse;

void softmax_fold_scale(Softmax *softmax, Val scale);
Partial softmax_start(const Softmax *softmax, int rows, int columns, bool sums_rounded);

/* Before a sweep over the blocks from `first` up to `last`. */
void softmax_expect_blocks(Softmax *softmax, Val first, Val last);

/* The stages from `max` to the start of `round`: takes a block's scores into the sums, rescales `out` to match, and
 * gives their weights in f32, or rough. `inverses` is null, or a row of factors that turn the weights into those that
 * the sum counts. Unless the block `has_earlier` ones, `out` is still zero. With a `fade`, that receives the
 * column of factors for `out`, which stays as it is. */
Val softmax_advance(const Softmax *softmax, Partial *partial, Val scores, Val inverses, Val has_earlier, Val *fade);

/* Joins the lanes' sums into one column. */
void softmax_finish(const Softmax *softmax, Partial *partial);

/* After that: adds a column to scores that had a factor. */
void softmax_add_offsets(const Softmax *softmax, Partial *partial, Val offsets);

/* Then: joins a logit to each row, and gives the factor for the outputs so far. */
Val softmax_add_logits(const Softmax *softmax, Partial *partial, Val logits);
Lse softmax_lse(const Softmax *softmax, const Partial *partial);

#endif
