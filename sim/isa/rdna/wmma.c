// The dense WMMA instructions. Layouts are those of section 7.9 of the RDNA3 manual and 7.12.2 of the RDNA4 manual.
#include "sim/core/fault.h"
#include "sim/isa/common/control.h"
#include "sim/isa/common/matrix.h"
#include "sim/isa/rdna/rdna.h"

enum { SIDE = 16, SUMS = SIDE * SIDE / RDNA_LANES };

// The immediate has a bit for each of A, B and C: whether their even items are negated, and above that their odd ones.
// For C the second bit takes the magnitude.
enum { ODD_SIGNS = 3, ADDEND = 2 };

// A lane holds row or column lane % 16: all of its depth, or half. Which half does not matter, since A and B agree.
static void unpack(Wave *wave, RegisterFile *file, const Instruction *in, int which, Factor *factor) {
  const Operand *source = &in->sources[which];
  bool repeats = rdna_of(wave->isa)->wmma_repeats_factors;
  for (unsigned reg = source->first; repeats && reg < source->first + source->count; reg++)
    if (memcmp(vgpr_of(file, reg), vgpr_of(file, reg) + SIDE, SIDE * sizeof(uint32_t)) != 0)
      fault(wave, "lanes 16 to 31 of %s differ from lanes 0 to 15, which this chip's WMMA needs them to repeat",
            register_name(wave, reg));
  unsigned items = repeats ? in->matrix.depth : in->matrix.depth / 2;
  unpack_items(wave, file, in, which, items, false, factor);
  for (unsigned item = 0; in->immediate && item < items; item++)
    if (in->immediate >> (which + item % 2 * ODD_SIGNS) & 1)
      EACH_LANE(lane, RDNA_LANES)
        factor->items[item][lane] = -factor->items[item][lane];
  for (unsigned k = 0; k < in->matrix.depth; k++)
    factor->at[k] = k < items ? factor->items[k] : factor->items[k - items] + SIDE;
}

// Where a lane keeps one of its eight sums. Those of 16 bits share registers, or take the half that op_sel names.
static unsigned sum_register(const Instruction *in, unsigned sum) { return sum * in->results[0].count / SUMS; }
static unsigned sum_shift(const Instruction *in, unsigned sum) {
  return in->results[0].count < SUMS ? sum % 2 * 16 : in->results[0].field.shift;
}

static void read_addend(RegisterFile *file, const Instruction *in, unsigned sum, uint32_t bits[RDNA_LANES]) {
  const Operand *addend = &in->sources[ADDEND];
  uint32_t sign = 1u << (format_bits(in->matrix.sum_format) - 1), shift = sum_shift(in, sum);
  uint32_t kept = in->immediate >> (ADDEND + ODD_SIGNS) & 1 ? ~sign : UINT32_MAX;
  uint32_t flipped = in->immediate >> ADDEND & 1 ? sign : 0;
  const uint32_t *from = addend->count ? vgpr_of(file, addend->first + sum_register(in, sum)) : NULL;
  EACH_LANE(lane, RDNA_LANES)
    bits[lane] = ((from ? from[lane] >> shift : (uint32_t)addend->value) & kept) ^ flipped;
}

static void add_products(const Instruction *in, const float products[RDNA_LANES], const uint32_t addend[RDNA_LANES],
                         unsigned shift, uint32_t *restrict to) {
  unsigned format = in->matrix.sum_format;
  if (format == FORMAT_F32) {
    EACH_LANE(lane, RDNA_LANES)
      to[lane] = float_bits(as_float(addend[lane]) + products[lane]);
  } else if (format == FORMAT_I32) {
    EACH_LANE(lane, RDNA_LANES)
      to[lane] = add_integer_product(addend[lane], products[lane], in->clamp);
  } else {
    EACH_LANE(lane, RDNA_LANES) {
      uint32_t sum = format == FORMAT_F16 ? half_bits(from_half(addend[lane]) + products[lane])
                                          : bfloat_bits(from_bfloat(addend[lane]) + products[lane]);
      to[lane] = sum << shift | (to[lane] & ~(0xffffu << shift));
    }
  }
}

// Ignores the EXEC mask, as the hardware does.
static void run_wmma(Wave *wave, RegisterFile *file, const Instruction *in) {
  Product product;
  for (int which = 0; which < 2; which++)
    unpack(wave, file, in, which, &product.factors[which]);
  alignas(32) float products[SUMS][RDNA_LANES] = {0};
  alignas(32) uint32_t addends[SUMS][RDNA_LANES];
  bool interleaved = rdna_of(wave->isa)->wmma_repeats_factors;
  for (unsigned row = 0; row < SIDE; row++)
    product.rows[row] = interleaved ? products[row / 2] + row % 2 * SIDE : products[row % SUMS] + row / SUMS * SIDE;
  multiply(in, &product);
  for (unsigned sum = 0; sum < SUMS; sum++)
    read_addend(file, in, sum, addends[sum]);
  for (unsigned sum = 0; sum < SUMS; sum++)
    add_products(in, products[sum], addends[sum], sum_shift(in, sum),
                 vgpr_of(file, in->results[0].first + sum_register(in, sum)));
}

// For integers, neg_lo says which factors are signed.
static void decode_signs(const Syntax *syntax, Instruction *in) {
  unsigned even = modifier_list(syntax, "neg_lo", 1, 0), odd = modifier_list(syntax, "neg_hi", 1, 0);
  if (in->matrix.sum_format != FORMAT_I32) {
    in->immediate = even | odd << ODD_SIGNS;
    return;
  }
  for (int which = 0; which < 2; which++)
    if (even >> which & 1)
      in->matrix.formats[which] = in->matrix.formats[which] == FORMAT_U8 ? FORMAT_I8 : FORMAT_I4;
}

bool rdna_decode_wmma(const Syntax *syntax, Instruction *in) {
  const char *text = syntax->name;
  MatrixShape *shape = &in->matrix;
  if (!consume(&text, "v_wmma") || !consume_format(&text, isa_of(syntax), &shape->sum_format) ||
      !consume(&text, "_16x16x"))
    return false;
  shape->side = SIDE;
  shape->depth = consume_number(&text);
  if (!consume_format(&text, isa_of(syntax), &shape->formats[0]))
    return false;
  shape->formats[1] = shape->formats[0];
  consume_format(&text, isa_of(syntax), &shape->formats[1]);
  shape->cycles = rdna_of(isa_of(syntax))->wmma_cycles[format_bits(shape->formats[0]) / 8];
  decode_signs(syntax, in);
  in->run = run_wmma;
  in->unit = UNIT_MATRIX;
  in->clamp = modifier(syntax, "clamp");
  add_result(in, syntax->operands[0]);
  ConstantType constants = shape->sum_format == FORMAT_F16    ? AS_F16
                           : shape->sum_format == FORMAT_BF16 ? AS_BF16
                                                              : AS_32;
  for (int i = 1; i < syntax->operand_count; i++)
    add_source(in, typed(syntax->operands[i], constants));
  if (constants != AS_32 && in->results[0].count == SUMS) {
    in->traits = MERGES;
    in->results[0].field = (Field){modifier_list(syntax, "op_sel", 1, 0) >> ADDEND & 1 ? 16 : 0, 16};
  }
  if (in->sources[0].kind != OPERAND_VECTOR || in->sources[1].kind != OPERAND_VECTOR ||
      in->sources[ADDEND].kind == OPERAND_SCALAR)
    return false;
  if (overlap(&in->results[0], &in->sources[0]) || overlap(&in->results[0], &in->sources[1]))
    refuse(in, "a WMMA's result must not overlap its factors");
  return true;
}
