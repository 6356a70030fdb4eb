/* The FP8 conversions, which work on pairs and always saturate. */
#include "compiler/targets/nvidia/hopper/hopper.h"

static MlirAttribute fp8_type(Lowering *l) { return mlirTypeAttrGet(dtype_type(l->b, l->target->chip->fp8)); }

void hopper_widen_fp8(Lowering *l, Val word, Val values[4]) {
  Builder *b = l->b;
  Type half = mlirF16TypeGet(b->context);
  Val pairs = ll_bitcast(b, word, ir_vector_type(b->i16, 2));
  for (int i = 0; i < 4; i += 2) {
    Val pair = VAL(b, "llvm.extractelement", b->i16, IN(pairs, ir_i32(b, i / 2)));
    pair = ll_bitcast(b, pair, ir_vector_type(b->i8, 2));
    pair = VAL(b, "nvvm.convert.f8x2.to.f16x2", ir_vector_type(half, 2), IN(pair), ATTRS({"srcType", fp8_type(l)}));
    for (int j = 0; j < 2; j++) {
      Val value = VAL(b, "llvm.extractelement", half, IN(pair, ir_i32(b, j)));
      values[i + j] = VAL(b, "llvm.fpext", b->f32, IN(value));
    }
  }
}

Val hopper_narrow_fp8(Lowering *l, const Val values[4], bool in_range) {
  (void)in_range;
  Builder *b = l->b;
  Val pairs[2];
  for (int i = 0; i < 4; i += 2)
    pairs[i / 2] = VAL(b, "nvvm.convert.f32x2.to.f8x2", b->i16, IN(values[i + 1], values[i]),
                       ATTRS({"rnd", attr_parse(b, "#nvvm.fp_rnd_mode<rn>")},
                             {"sat", attr_parse(b, "#nvvm.sat_mode<satfinite>")}, {"dstTy", fp8_type(l)}));
  return ll_bitcast(b, ll_vector(b, pairs, 2), b->i32);
}

/* A conversion to integers would wait for the unit of the exponentials. But the bits of a subnormal fp16 count in
 * 2^-24, and one instruction rounds two values to fp16 and lifts them to zero. */
Val hopper_pack_bytes(Lowering *l, const Val values[4]) {
  Builder *b = l->b;
  Val bytes[4];
  for (int i = 0; i < 4; i += 2) {
    Val pair = NVVM(b, "ff2f16x2.rn.relu", ir_vector_type(mlirF16TypeGet(b->context), 2), values[i + 1], values[i]);
    pair = ll_bitcast(b, pair, ir_vector_type(b->i8, 4));
    for (int j = 0; j < 2; j++)
      bytes[i + j] = VAL(b, "llvm.extractelement", b->i8, IN(pair, ir_i32(b, 2 * j)));
  }
  return ll_bitcast(b, ll_vector(b, bytes, 4), b->i32);
}

Val hopper_pick_bytes(Lowering *l, Val low, Val high, const int order[4]) {
  return NVVM(l->b, "prmt", l->b->i32, low, high,
              ir_i32(l->b, order[0] | order[1] << 4 | order[2] << 8 | order[3] << 12));
}
