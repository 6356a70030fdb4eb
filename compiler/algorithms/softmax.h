/* An online softmax: what a tile's rows have added up so far, and the reference that keeps it in range. */
#ifndef ATTNC_COMPILER_ALGORITHMS_SOFTMAX_H
#define ATTNC_COMPILER_ALGORITHMS_SOFTMAX_H

#include "compiler/ir/tile.h"

typedef struct {
  Builder *b;
  int lazy, row_lanes;
  /* If scores are bare products, `factor` x `sign` takes them to log2 units. With a positive factor the largest product
   * is the largest score; the sign is applied off the hot path, as it is nearly always 1. Scores that are changed in
   * any way stay in natural units, where even the lowest finite one is exact, and these two are null. */
  Val factor, sign;
  Val fp8_depth; /* for FP8 weights: log2 of the number of blocks; else null */
} Softmax;

/* `sum` and `out` are divided by the power of `top`, and `sum` has a column for each lane. `best` is the largest score,
 * and is kept up only for FP8. */
typedef struct {
  Val top, sum, out, best;
} Partial;

/* When `moved`, `top` has changed, and `out` is still to be multiplied by `fade`. */
typedef struct {
  Val moved, fade;
} Move;

void softmax_fold_scale(Softmax *softmax, Val scale);
Partial softmax_start(const Softmax *softmax, int rows, int columns);

/* Fits `top` to a block's scores, and rescales `sum`. */
Move softmax_follow(const Softmax *softmax, Partial *partial, Val scores);

/* The log2 of each score's weight. */
Val softmax_exponents(const Softmax *softmax, Val scores, Val top);

/* Makes NaN of the rows whose scores were too large for a folded scale, which could otherwise pass for empty. */
void softmax_spoil_overflows(const Softmax *softmax, Partial *partial, Type weights);

/* Once `sum` has one column: joins a logit to each row, and gives the factor for the outputs so far. */
Val softmax_add_logits(const Softmax *softmax, Partial *partial, Val logits);
Val softmax_lse(const Softmax *softmax, const Partial *partial);

#endif
