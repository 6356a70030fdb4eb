/* Conversions of e4m3fn for RDNA 3, which has no instruction for them. */
#include "compiler/targets/amd/rdna/rdna.h"

static Val in_both_halves(Builder *b, uint16_t bits, Type pair) {
  return ll_bitcast(b, ir_i32(b, (int32_t)(bits * 0x10001U)), pair);
}

/* Under fp16's sign, with its exponent's top bit clear, a value's bits mean 2^-8 of it, subnormals included. Only a NaN
 * carries into that bit when its last place grows. */
Val rdna3_widen_pair(Lowering *l, Val word, int first) {
  enum { FIELDS = 0xbf80, LAST_PLACE = 0x80, TOP_BIT = 0x4000, FP16_256 = 0x5c00 };
  Builder *b = l->b;
  Type integers = ir_vector_type(b->i16, 2), halves = ir_vector_type(mlirF16TypeGet(b->context), 2);
  Val selector = ir_i32(b, 0x010c000c + first * 0x01000100); /* 0x0c picks a zero */
  Val spread = ll_intrinsic(b, "llvm.amdgcn.perm", b->i32, (Val[]){word, word, selector}, 3);
  spread = ll_bitcast(b, spread, integers);
  Val shifted = VAL(b, "llvm.ashr", integers, IN(spread, in_both_halves(b, 1, integers)));
  shifted = ll_bitcast(b, shifted, b->i32);
  Val bits = ir_and(b, shifted, in_both_halves(b, FIELDS, b->i32));
  Val carried = ir_add(b, bits, in_both_halves(b, LAST_PLACE, b->i32));
  bits = ir_or(b, bits, ir_and(b, carried, in_both_halves(b, TOP_BIT, b->i32)));
  Val small = ll_bitcast(b, bits, halves);
  return VAL(b, "llvm.fmul", halves, IN(small, in_both_halves(b, FP16_256, halves)));
}

void rdna3_widen_fp8(Lowering *l, Val word, Val values[4]) {
  Builder *b = l->b;
  for (int i = 0; i < 4; i += 2) {
    Val pair = rdna3_widen_pair(l, word, i);
    for (int j = 0; j < 2; j++) {
      Val half = VAL(b, "llvm.extractelement", element_of(pair), IN(pair, ir_i32(b, j)));
      values[i + j] = VAL(b, "llvm.fpext", b->f32, IN(half));
    }
  }
}

Val rdna3_narrow_fp8(Lowering *l, const Val values[4], bool in_range) {
  (void)in_range;
  return narrow_by_hand(l->b, ATTNC_FP8_E4M3FN, values);
}
