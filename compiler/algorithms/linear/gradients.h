/* What the two stages of a chunk's gradients share: those of its values, and then those of its channels. */
#ifndef ATTNC_COMPILER_ALGORITHMS_LINEAR_GRADIENTS_H
#define ATTNC_COMPILER_ALGORITHMS_LINEAR_GRADIENTS_H

#include "compiler/algorithms/linear/chunk.h"

typedef struct {
  const Linear *d;
  ChunkItem item;
  int waves;
  Scaled dout, news, dv;     /* left factors: tiles, or slots */
  Halves dscores, doverlaps; /* slots of the pairs' gradients; with one gate for the head, times their decays */
  Val beta;
  Val own;              /* a column: the gradient of each token's score with itself */
  Val k_norm, q_factor; /* columns */
  Val weakening;        /* a column: each beta as it was given, over the one that was used */
} Gradients;

/* The gradients of the decayed q.k and k.k, in f32. There is none of the second without the delta term. */
typedef struct {
  Val scores, overlaps;
} PairGradients;

/* Stores dv and dbeta, and fills in all but the slots of the pairs' gradients. */
PairGradients gradients_begin(Gradients *g);

/* KEY_NORMS or QUERY_NORMS, as a column. */
Val gradients_load_norms(const Gradients *g, int row);

#endif
