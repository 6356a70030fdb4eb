#include "compiler/algorithms/common/rough.h"

#include <float.h>

/* An exponent's fraction f becomes the mantissa, and 1 + f is on average this many doublings above 2^f. That is also
 * just how far it is at 1.75. */
#define EXCESS 0.0573549

enum { F32_BIAS = 127, FP8_MANTISSAS = 8, FP8_LAST_EXPONENT = 15 };

static int fp8_bias(const Softmax *softmax) { return mlirTypeIsAFloat8E4M3FNUZ(softmax->weights) ? 8 : 7; }

Bits rough_bits(const Softmax *softmax) {
  if (!makes_bytes(softmax))
    return (Bits){0x1p23, 0x1p23 * (F32_BIAS - EXCESS)};
  double slope = FP8_MANTISSAS * softmax->bytes.unit;
  return (Bits){slope, slope * (fp8_bias(softmax) - EXCESS) + softmax->bytes.zero};
}

Val bits_of_base(Builder *b, Bits bits, Val base) {
  Val found = ir_fma(b, base, ir_f32(b, -bits.slope), ir_f32(b, bits.one));
  return bits.slope > 1 ? ir_min(b, found, ir_f32(b, FLT_MAX)) : found;
}

/* Every target's instruction saturates by itself, where LLVM's saturating conversion would add four more. */
Val float_from_bits(Builder *b, Val bits) {
  Val whole = VAL(b, "arith.fptoui", b->i32, IN(bits));
  return VAL(b, "arith.bitcast", b->f32, IN(whole));
}

double largest_exact_weight(const Softmax *softmax) { return FP8_LAST_EXPONENT - fp8_bias(softmax) + 0.75 + EXCESS; }
