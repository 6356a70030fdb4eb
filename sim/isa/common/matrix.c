#include "sim/isa/common/matrix.h"

#include "sim/core/text.h"

#include <float.h>
#include <string.h>

typedef float Floats __attribute__((vector_size(32), aligned(4), may_alias));

bool consume_format(const char **text, const Isa *isa, uint8_t *format) {
  const struct {
    const char *name;
    unsigned format;
  } names[] = {{"fp8", isa->fp8},     {"bf8", isa->bf8},   {"bf16", FORMAT_BF16}, {"f16", FORMAT_F16},
               {"xf32", FORMAT_XF32}, {"f32", FORMAT_F32}, {"i32", FORMAT_I32},   {"iu8", FORMAT_U8},
               {"iu4", FORMAT_U4},    {"i8", FORMAT_I8}};
  consume(text, "_");
  for (size_t i = 0; i < COUNT_OF(names); i++)
    if (consume(text, names[i].name)) {
      *format = names[i].format;
      return true;
    }
  return false;
}

static void unpack_item(unsigned lanes, const uint32_t *vgpr, unsigned shift, unsigned format, float *restrict to) {
  unsigned bits = format_bits(format);
  if (format == FORMAT_BF16) {
    EACH_LANE(lane, lanes)
      to[lane] = from_bfloat(vgpr[lane] >> shift);
  } else if (format == FORMAT_F16) {
    EACH_LANE(lane, lanes)
      to[lane] = from_half(vgpr[lane] >> shift);
  } else if (bits == 32) {
    EACH_LANE(lane, lanes)
      to[lane] = as_float(format == FORMAT_XF32 ? vgpr[lane] & ~0x1fffu : vgpr[lane]);
  } else if (format == FORMAT_I8 || format == FORMAT_I4) {
    EACH_LANE(lane, lanes)
      to[lane] = (float)((int32_t)(vgpr[lane] << (32 - shift - bits)) >> (32 - bits));
  } else if (format >= SMALL_FORMATS) {
    EACH_LANE(lane, lanes)
      to[lane] = (float)(int32_t)bit_field(vgpr[lane], shift, bits);
  } else {
    const uint32_t *next = shift + bits > 32 ? vgpr + MAX_LANES : vgpr;
    // NOLINTBEGIN(clang-analyzer-security.ArrayBound): the other formats are dealt with above
    EACH_LANE(lane, lanes)
      to[lane] = small_floats[format].values[bit_field(vgpr[lane] | (uint64_t)next[lane] << 32, shift, bits)];
    // NOLINTEND(clang-analyzer-security.ArrayBound)
  }
}

static inline void flush_denormals(unsigned lanes, float *values, float smallest_normal) {
  EACH_LANE(lane, lanes)
    values[lane] = fabsf(values[lane]) < smallest_normal ? copysignf(0, values[lane]) : values[lane];
}

void unpack_items(const Wave *wave, RegisterFile *file, const Instruction *in, int which, unsigned count, bool flushes,
                  Factor *factor) {
  unsigned lanes = wave->lanes, format = in->matrix.formats[which], bits = format_bits(format);
  const uint32_t *first = vgpr_of(file, in->sources[which].first);
  for (unsigned item = 0; item < count; item++) {
    unpack_item(lanes, first + item * bits / 32 * MAX_LANES, item * bits % 32, format, factor->items[item]);
    if (flushes)
      flush_denormals(lanes, factor->items[item], format == FORMAT_F16 ? 0x1p-14f : FLT_MIN);
  }
}

void copy_addend(const Wave *wave, RegisterFile *file, const Instruction *in) {
  const Operand *addend = &in->sources[2], *result = &in->results[0];
  if (addend->kind != OPERAND_VECTOR) {
    uint32_t value = read_scalar(file, addend);
    for (unsigned i = 0; i < result->count; i++) {
      uint32_t *to = vgpr_of(file, result->first + i);
      EACH_LANE(lane, wave->lanes)
        to[lane] = value;
    }
  } else if (addend->first != result->first) {
    memmove(vgpr_of(file, result->first), vgpr_of(file, addend->first), result->count * sizeof(Vgpr));
  }
}

void flush_result(const Wave *wave, RegisterFile *file, const Instruction *in) {
  for (unsigned i = 0; i < in->results[0].count; i++)
    flush_denormals(wave->lanes, (float *)vgpr_of(file, in->results[0].first + i), FLT_MIN);
}

// Adds four rows and sixteen columns of the product. With f32 factors the hardware adds the products to the addend one
// by one; otherwise it sums them first.
static inline void multiply_tile(const Instruction *in, const Product *product, unsigned row, unsigned column) {
  const Factor *a = &product->factors[0], *b = &product->factors[1];
  bool one_by_one = in->traits & F32_MATRIX;
  Floats sums[4][2] = {0};
  for (unsigned i = 0; one_by_one && i < 4; i++)
    for (unsigned j = 0; j < 2; j++)
      sums[i][j] = ((Floats *)(product->rows[row + i] + column))[j];
  for (unsigned k = 0; k < in->matrix.depth; k++) {
    const Floats *columns = (const Floats *)(b->at[k] + column);
    const float *rows = a->at[k] + row;
    for (unsigned i = 0; i < 4; i++) {
      float x = rows[i];
      for (unsigned j = 0; j < 2; j++)
        sums[i][j] = __builtin_elementwise_fma((Floats){x, x, x, x, x, x, x, x}, columns[j], sums[i][j]);
    }
  }
  for (unsigned i = 0; i < 4; i++) {
    Floats *result = (Floats *)(product->rows[row + i] + column);
    for (unsigned j = 0; j < 2; j++)
      result[j] = one_by_one ? sums[i][j] : result[j] + sums[i][j];
  }
}

void multiply(const Instruction *in, const Product *product) {
  for (unsigned row = 0; row < in->matrix.side; row += 4)
    for (unsigned column = 0; column < in->matrix.side; column += 16)
      multiply_tile(in, product, row, column);
}

// An infinite input still gives infinity.
void multiply_saturating(const Instruction *in, const Product *product) {
  unsigned side = in->matrix.side;
  float addends[MAX_SIDE][MAX_SIDE];
  for (unsigned row = 0; row < side; row++)
    memcpy(addends[row], product->rows[row], side * sizeof(float));
  multiply(in, product);
  for (unsigned row = 0; row < side; row++)
    for (unsigned column = 0; column < side; column++) {
      float *result = &product->rows[row][column];
      bool overflowed = isinf(*result) && isfinite(addends[row][column]);
      for (unsigned k = 0; overflowed && k < in->matrix.depth; k++)
        overflowed = isfinite(product->factors[0].at[k][row]) && isfinite(product->factors[1].at[k][column]);
      *result = overflowed ? copysignf(FLT_MAX, *result) : *result;
    }
}
