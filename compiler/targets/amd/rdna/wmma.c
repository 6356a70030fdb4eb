/* RDNA's matrix instructions. As on CDNA, the left factor is the instruction's B and the right one its A. Any order of
 * the depth will do if both factors have it, so here each half of the wave has eight consecutive elements. */
#include "compiler/targets/amd/rdna/rdna.h"

#define SHAPE(register_step, half_step)                                                                                \
  {                                                                                                                    \
      .rows = 16,                                                                                                      \
      .columns = 16,                                                                                                   \
      .depth = 16,                                                                                                     \
      .depth_unit = 16,                                                                                                \
      .column_unit = 16,                                                                                               \
      .left = {.reg = DIGITS({8, COLUMN, 1}), .lane = DIGITS({16, ROW, 1}, {2, COLUMN, 8})},                           \
      .right = {.reg = DIGITS({8, ROW, 1}), .lane = DIGITS({16, COLUMN, 1}, {2, ROW, 8})},                             \
      .result = {.reg = DIGITS({8, COLUMN, register_step}), .lane = DIGITS({16, ROW, 1}, {2, COLUMN, half_step})},     \
  }

static const MmaShape gfx11_shape = SHAPE(2, 1), gfx12_shape = SHAPE(1, 8);

/* FP8 factors are widened as they are completed. */
const Mma rdna3_mmas[] = {
    {.name = "rocdl.wmma.f32.16x16x16.bf16",
     .factor = ATTNC_BF16,
     .shape = &gfx11_shape,
     .operand_type = "vector<16xi16>"},
    {.name = "rocdl.wmma.f32.16x16x16.f16",
     .factor = ATTNC_FP16,
     .shape = &gfx11_shape,
     .operand_type = "vector<16xf16>"},
    {.name = "rocdl.wmma.f32.16x16x16.f16",
     .factor = ATTNC_FP8,
     .shape = &gfx11_shape,
     .operand_type = "vector<16xf16>"},
    {.name = "rocdl.wmma.i32.16x16x16.iu8", .factor = ATTNC_I8, .shape = &gfx11_shape, .operand_type = "vector<4xi32>"},
    {0},
};

const Mma rdna4_mmas[] = {
    {.name = "rocdl.wmma.f32.16x16x16.bf16",
     .factor = ATTNC_BF16,
     .shape = &gfx12_shape,
     .operand_type = "vector<8xi16>"},
    {.name = "rocdl.wmma.f32.16x16x16.f16",
     .factor = ATTNC_FP16,
     .shape = &gfx12_shape,
     .operand_type = "vector<8xf16>"},
    {.name = "rocdl.wmma.f32.16x16x16.fp8_fp8",
     .factor = ATTNC_FP8,
     .shape = &gfx12_shape,
     .operand_type = "vector<2xi32>"},
    {.name = "rocdl.wmma.i32.16x16x16.iu8", .factor = ATTNC_I8, .shape = &gfx12_shape, .operand_type = "vector<2xi32>"},
    {0},
};

/* The LDS's crossbar does this in two instructions for each word, and leaves the vector unit to the products. */
Val rdna3_complete_factor(Lowering *l, Val half) {
  enum { WORDS = 8, SAME_PLACE = 15, IN_SECOND_HALF = 16 << 5 };
  Builder *b = l->b;
  int count = size_of(half, 0);
  Val words[WORDS] = {0};
  for (int i = 0; i < 2 * count; i++) {
    Val own = VAL(b, "llvm.extractelement", b->i32, IN(half, ir_i32(b, i % count)));
    words[i] = VAL(b, "rocdl.ds_swizzle", b->i32, IN(own, ir_i32(b, SAME_PLACE + i / count * IN_SECOND_HALF)));
  }
  for (int i = WORDS - 1; 2 * count < WORDS && i >= 0; i--)
    words[i] = ll_bitcast(b, rdna3_widen_pair(l, words[i / 2], i % 2 * 2), b->i32);
  return ll_vector(b, words, WORDS);
}
