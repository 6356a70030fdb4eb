/* CDNA's matrix instructions. attnc gives the left factor as the instruction's B and the right one as its A, so a row
 * here is a column in AMD's manuals. The modifiers, all zero, mean no broadcast, e4m3 and no scales. */
#include "compiler/targets/amd/cdna/cdna.h"

/* Each group of `size` lanes takes its own share of the depth, and every so many runs of four columns. */
#define SHAPE(size, groups, share)                                                                                     \
  {                                                                                                                    \
      .rows = (size),                                                                                                  \
      .columns = (size),                                                                                               \
      .depth = (groups) * (share),                                                                                     \
      .depth_unit = (groups) * (share) < 16 ? 16 : (groups) * (share),                                                 \
      .column_unit = (size),                                                                                           \
      .left = {.reg = DIGITS({share, COLUMN, 1}), .lane = DIGITS({size, ROW, 1}, {groups, COLUMN, share})},            \
      .right = {.reg = DIGITS({share, ROW, 1}), .lane = DIGITS({size, COLUMN, 1}, {groups, ROW, share})},              \
      .result = {.reg = DIGITS({4, COLUMN, 1}, {(size) / (groups) / 4, COLUMN, 4 * (groups)}),                         \
                 .lane = DIGITS({size, ROW, 1}, {groups, COLUMN, 4})},                                                 \
  }

static const MmaShape shape_32x8 = SHAPE(32, 2, 4), shape_32x16 = SHAPE(32, 2, 8), shape_32x64 = SHAPE(32, 2, 32);
static const MmaShape shape_32x32 = SHAPE(32, 2, 16), shape_16x64 = SHAPE(16, 4, 16);
static const MmaShape shape_16x16 = SHAPE(16, 4, 4), shape_16x32 = SHAPE(16, 4, 8), shape_16x128 = SHAPE(16, 4, 32);

const Mma cdna_mmas[] = {
    {.name = "rocdl.mfma.f32.32x32x16.bf16",
     .factor = ATTNC_BF16,
     .shape = &shape_32x16,
     .operand_type = "vector<8xbf16>",
     .modifiers = 3,
     .needs = DEEP_MFMA},
    {.name = "rocdl.mfma.f32.32x32x8bf16.1k",
     .factor = ATTNC_BF16,
     .shape = &shape_32x8,
     .operand_type = "vector<4xi16>",
     .modifiers = 3},
    {.name = "rocdl.mfma.f32.32x32x16.f16",
     .factor = ATTNC_FP16,
     .shape = &shape_32x16,
     .operand_type = "vector<8xf16>",
     .modifiers = 3,
     .needs = DEEP_MFMA},
    {.name = "rocdl.mfma.f32.32x32x8f16",
     .factor = ATTNC_FP16,
     .shape = &shape_32x8,
     .operand_type = "vector<4xf16>",
     .modifiers = 3},
    /* The result of its 16 passes needs 20 wait states, but LLVM 22 looks back only 19. */
    {.name = "rocdl.mfma.scale.f32.32x32x64.f8f6f4",
     .factor = ATTNC_FP8,
     .shape = &shape_32x64,
     .operand_type = "vector<8xi32>",
     .modifiers = 6,
     .needs = DEEP_MFMA,
     .lacks_wait_state = true},
    {.name = "rocdl.mfma.f32.32x32x16.fp8.fp8",
     .factor = ATTNC_FP8,
     .shape = &shape_32x16,
     .operand_type = "i64",
     .modifiers = 3},
    {.name = "rocdl.mfma.i32.32x32x32.i8",
     .factor = ATTNC_I8,
     .shape = &shape_32x32,
     .operand_type = "vector<4xi32>",
     .modifiers = 3,
     .needs = DEEP_MFMA},
    {.name = "rocdl.mfma.i32.32x32x16.i8",
     .factor = ATTNC_I8,
     .shape = &shape_32x16,
     .operand_type = "i64",
     .modifiers = 3,
     .needs = BYTE_MFMA},
    {.name = "rocdl.mfma.i32.32x32x8i8",
     .factor = ATTNC_I8,
     .shape = &shape_32x8,
     .operand_type = "i32",
     .modifiers = 3},
    {.name = "rocdl.mfma.scale.f32.32x32x64.f8f6f4",
     .factor = MXFP4_PAIRS,
     .shape = &shape_32x32,
     .operand_type = "vector<4xi32>",
     .modifiers = 6,
     .needs = DEEP_MFMA,
     .lacks_wait_state = true},

    {.name = "rocdl.mfma.f32.16x16x32.bf16",
     .factor = ATTNC_BF16,
     .shape = &shape_16x32,
     .operand_type = "vector<8xbf16>",
     .modifiers = 3,
     .needs = DEEP_MFMA},
    {.name = "rocdl.mfma.f32.16x16x16bf16.1k",
     .factor = ATTNC_BF16,
     .shape = &shape_16x16,
     .operand_type = "vector<4xi16>",
     .modifiers = 3},
    {.name = "rocdl.mfma.f32.16x16x32.f16",
     .factor = ATTNC_FP16,
     .shape = &shape_16x32,
     .operand_type = "vector<8xf16>",
     .modifiers = 3,
     .needs = DEEP_MFMA},
    {.name = "rocdl.mfma.f32.16x16x16f16",
     .factor = ATTNC_FP16,
     .shape = &shape_16x16,
     .operand_type = "vector<4xf16>",
     .modifiers = 3},
    {.name = "rocdl.mfma.scale.f32.16x16x128.f8f6f4",
     .factor = ATTNC_FP8,
     .shape = &shape_16x128,
     .operand_type = "vector<8xi32>",
     .modifiers = 6,
     .needs = DEEP_MFMA},
    {.name = "rocdl.mfma.f32.16x16x32.fp8.fp8",
     .factor = ATTNC_FP8,
     .shape = &shape_16x32,
     .operand_type = "i64",
     .modifiers = 3},
    {.name = "rocdl.mfma.i32.16x16x64.i8",
     .factor = ATTNC_I8,
     .shape = &shape_16x64,
     .operand_type = "vector<4xi32>",
     .modifiers = 3,
     .needs = DEEP_MFMA},
    {.name = "rocdl.mfma.i32.16x16x32.i8",
     .factor = ATTNC_I8,
     .shape = &shape_16x32,
     .operand_type = "i64",
     .modifiers = 3,
     .needs = BYTE_MFMA},
    {.name = "rocdl.mfma.i32.16x16x16i8",
     .factor = ATTNC_I8,
     .shape = &shape_16x16,
     .operand_type = "i32",
     .modifiers = 3},

    {0},
};
