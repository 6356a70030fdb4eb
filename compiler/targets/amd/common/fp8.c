/* The FP8 conversions. The same instructions mean e4m3fnuz on gfx942 and e4m3fn on gfx950. */
#include "compiler/targets/amd/common/amd.h"

static Attr upper_half(Builder *b, bool upper) { return (Attr){"wordSel", mlirBoolAttrGet(b->context, upper)}; }

void amd_widen_fp8(Lowering *l, Val word, Val values[4]) {
  Builder *b = l->b;
  for (int i = 0; i < 4; i += 2) {
    Val pair = VAL(b, "rocdl.cvt.pk.f32.fp8", ir_vector_type(b->f32, 2), IN(word), ATTRS(upper_half(b, i)));
    for (int j = 0; j < 2; j++)
      values[i + j] = VAL(b, "llvm.extractelement", b->f32, IN(pair, ir_i32(b, j)));
  }
}

/* The instruction turns what is too large into NaN, and the median turns NaN into a number. */
static Val saturate(Lowering *l, Val value) {
  Builder *b = l->b;
  double largest = dtype_info(l->target->chip->fp8)->largest;
  Val low = ir_f32(b, -largest), high = ir_f32(b, largest);
  Val clamped = VAL(b, "rocdl.fmed3", b->f32, IN(value, low, high));
  return ir_select(b, ir_compare(b, value, CMP_NE, value), value, clamped);
}

Val amd_narrow_fp8(Lowering *l, const Val values[4], bool in_range) {
  Builder *b = l->b;
  Val safe[4];
  for (int i = 0; i < 4; i++)
    safe[i] = in_range ? values[i] : saturate(l, values[i]);
  Val word = ll_bitcast(b, safe[0], b->i32); /* both halves are replaced, and this register is free by then */
  for (int i = 0; i < 4; i += 2)
    word = VAL(b, "rocdl.cvt.pk.fp8.f32", b->i32, IN(safe[i], safe[i + 1], word), ATTRS(upper_half(b, i)));
  return word;
}

/* One instruction turns two values from 0 to 1 into 16 bits each, whose upper bytes are the numbers. */
Val amd_pack_bytes(Lowering *l, const Val values[4]) {
  Builder *b = l->b;
  Val in[] = {{0}, {0}, ir_i32(b, 0x07050301)};
  for (int i = 0; i < 2; i++) {
    Val pair = ll_intrinsic(b, "llvm.amdgcn.cvt.pknorm.u16", ir_vector_type(b->i16, 2), values + 2 * i, 2);
    in[1 - i] = ll_bitcast(b, pair, b->i32);
  }
  return ll_intrinsic(b, "llvm.amdgcn.perm", b->i32, in, COUNT(in));
}

Val amd_pick_bytes(Lowering *l, Val low, Val high, const int order[4]) {
  Val selector = ir_i32(l->b, order[0] | order[1] << 8 | order[2] << 16 | order[3] << 24);
  return ll_intrinsic(l->b, "llvm.amdgcn.perm", l->b->i32, (Val[]){high, low, selector}, 3);
}
