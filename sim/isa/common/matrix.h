// The arithmetic of matrix instructions. A family's handler says where the rows lie in the registers.
#ifndef SIM_ISA_COMMON_MATRIX_H
#define SIM_ISA_COMMON_MATRIX_H

#include "sim/core/wave.h"

// The formats of A and B continue those of SmallFormat.
typedef enum {
  FORMAT_F32 = SMALL_FORMATS,
  FORMAT_XF32,
  FORMAT_F16,
  FORMAT_BF16,
  FORMAT_I32,
  FORMAT_I8,
  FORMAT_U8,
  FORMAT_I4,
  FORMAT_U4
} FactorFormat;

enum { MAX_ITEMS = 32, MAX_DEPTH = 128, MAX_SIDE = 32 };

// A or B. A lane's items are the values in its registers, from the lowest bits up.
typedef struct {
  alignas(32) float items[MAX_ITEMS][MAX_LANES];
  float *at[MAX_DEPTH]; // among `items`: the values of all rows of A, or all columns of B, at each depth
} Factor;

typedef struct {
  Factor factors[2];
  float *rows[MAX_SIDE]; // of the result, in its registers
} Product;

static inline unsigned format_bits(unsigned format) {
  static const uint8_t bits[] = {[FORMAT_F32] = 32,  [FORMAT_XF32] = 32, [FORMAT_F16] = 16,
                                 [FORMAT_BF16] = 16, [FORMAT_I32] = 32,  [FORMAT_I8] = 8,
                                 [FORMAT_U8] = 8,    [FORMAT_I4] = 4,    [FORMAT_U4] = 4};
  return format < SMALL_FORMATS ? small_floats[format].bits : bits[format];
}

// An instruction's sums of products of integers are exact in f32.
static inline uint32_t add_integer_product(uint32_t addend, float product, bool saturates) {
  int64_t sum = (int64_t)(int32_t)addend + (int32_t)product;
  return saturates ? MIN(MAX(sum, INT32_MIN), INT32_MAX) : sum;
}

// Takes a type such as "_bf16" off the front of a name. Integers of either sign, such as "_iu8", count as unsigned.
bool consume_format(const char **text, const Isa *isa, uint8_t *format);

// Converts the first `count` items of source `which` to f32.
void unpack_items(const Wave *wave, RegisterFile *file, const Instruction *in, int which, unsigned count, bool flushes,
                  Factor *factor);
// Starts the result as the third source.
void copy_addend(const Wave *wave, RegisterFile *file, const Instruction *in);
void flush_result(const Wave *wave, RegisterFile *file, const Instruction *in);

// Both add the product to the result. In the second an overflow gives the largest finite value.
void multiply(const Instruction *in, const Product *product);
void multiply_saturating(const Instruction *in, const Product *product);

#endif
