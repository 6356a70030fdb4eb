#include "lib/core/dtype.h"

#include <string.h>

static const DtypeInfo dtypes[DTYPE_END] = {
    [ATTNC_BF16] = {.name = "bf16", .other_names = {"bfloat16"}, .mlir_name = "bf16", .bits = 16},
    [ATTNC_FP16] = {.name = "fp16", .other_names = {"float16", "f16"}, .mlir_name = "f16", .bits = 16},
    [ATTNC_F32] = {.name = "f32", .other_names = {"float32", "fp32"}, .mlir_name = "f32", .bits = 32},
    [ATTNC_FP8] = {.name = "fp8", .bits = 8},
    [ATTNC_FP8_E4M3FN] = {.name = "fp8-e4m3fn",
                          .other_names = {"float8_e4m3fn"},
                          .mlir_name = "f8E4M3FN",
                          .bits = 8,
                          .largest = 448,
                          .nan = 0xff},
    [ATTNC_FP8_E4M3FNUZ] = {.name = "fp8-e4m3fnuz",
                            .other_names = {"float8_e4m3fnuz"},
                            .mlir_name = "f8E4M3FNUZ",
                            .bits = 8,
                            .largest = 240,
                            .nan = 0x80},
    [ATTNC_I32] = {.name = "i32", .other_names = {"int32"}, .mlir_name = "i32", .bits = 32},
    [ATTNC_I64] = {.name = "i64", .other_names = {"int64"}, .mlir_name = "i64", .bits = 64},
    [ATTNC_BOOL] = {.name = "bool", .mlir_name = "i8", .bits = 8},
    [ATTNC_I8] = {.name = "i8", .other_names = {"int8"}, .mlir_name = "si8", .bits = 8, .largest = 127},
    [ATTNC_FP8_E5M2] = {.name = "fp8-e5m2",
                        .other_names = {"float8_e5m2"},
                        .mlir_name = "f8E5M2",
                        .bits = 8,
                        .largest = 57344,
                        .nan = 0xff},
};

const DtypeInfo *dtype_info(attnc_dtype dtype) {
  return &dtypes[(uint32_t)dtype < DTYPE_END ? dtype : ATTNC_DTYPE_DEFAULT];
}

const char *attnc_dtype_name(attnc_dtype dtype) { return dtype_info(dtype)->name; }

attnc_dtype dtype_from_name(const char *name) {
  name += strncmp(name, "torch.", strlen("torch.")) ? 0 : strlen("torch.");
  for (attnc_dtype dtype = ATTNC_BF16; dtype < DTYPE_END; dtype++) {
    const char *names[] = {dtypes[dtype].name, dtypes[dtype].other_names[0], dtypes[dtype].other_names[1]};
    for (size_t i = 0; i < COUNT_OF(names) && names[i]; i++)
      if (same_word(name, names[i]))
        return dtype;
  }
  return ATTNC_DTYPE_DEFAULT;
}

Choices dtype_choices(DtypeSet set) {
  Choices choices = {0};
  for (attnc_dtype dtype = ATTNC_BF16; dtype < DTYPE_END; dtype++)
    if (set & DTYPE_BIT(dtype))
      choices_add(&choices, dtypes[dtype].name);
  return choices;
}
