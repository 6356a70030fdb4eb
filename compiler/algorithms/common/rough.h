/* The arithmetic of rough weights, whose bits are their exponent in fixed point. */
#ifndef ATTNC_COMPILER_ALGORITHMS_COMMON_ROUGH_H
#define ATTNC_COMPILER_ALGORITHMS_COMMON_ROUGH_H

#include "compiler/algorithms/common/softmax.h"

static inline bool makes_bytes(const Softmax *softmax) { return softmax->roughness == ROUGH_BYTES; }

/* The bits are the exponent times `slope`, plus `one`. */
typedef struct {
  double slope, one;
} Bits;
Bits rough_bits(const Softmax *softmax);

/* Those of a score of 0, whose exponent is minus `base`. They stay finite for a row without keys. */
Val bits_of_base(Builder *b, Bits bits, Val base);

/* Zero for negative ones. */
Val float_from_bits(Builder *b, Val bits);

/* The log2 of the largest FP8 weight that rough bits give without any error. */
double largest_exact_weight(const Softmax *softmax);

#endif
