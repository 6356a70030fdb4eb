// The single-block MFMA instructions, dense and sparse. Layouts are those of sections 7.1.4 and 7.5 of the CDNA4
// manual.
#include "sim/core/fault.h"
#include "sim/isa/common/matrix.h"
#include "sim/isa/gfx9/gfx9.h"

enum { SCALE_BLOCK = 32, INDICES = 3, SCALES = 3 }; // the last two are places among the sources

static bool is_sparse(const Instruction *in) { return in->source_count == INDICES + 1; }
static bool is_scaled(const Instruction *in) { return in->source_count == SCALES + 2; }

typedef struct {
  bool factors, addend, result;
} Flushes;

// Table 25 of the CDNA2 manual, and section 7.3 of the CDNA3 manual, whose MODE reaches only f32 factors.
static Flushes flushes_of(const Wave *wave, const Instruction *in) {
  bool always = gfx9_of(wave->isa)->mfma_flushes;
  if (in->matrix.sum_format == FORMAT_I32)
    return (Flushes){0};
  if (!(in->traits & F32_MATRIX))
    return (Flushes){always, always, always};
  bool inputs = !(wave->mode & MODE_F32_DENORMAL_INPUTS), results = !(wave->mode & MODE_F32_DENORMAL_RESULTS);
  return (Flushes){inputs, always && inputs, always && results};
}

// Each group of `side` lanes holds a share of the depth. A lane's items are consecutive in it, except that eight
// registers hold two runs of four.
static void unpack(const Wave *wave, RegisterFile *file, const Instruction *in, int which, bool flushes,
                   Factor *factor) {
  unsigned side = in->matrix.side, groups = GFX9_LANES / side, items = in->matrix.depth / groups;
  unsigned run = in->sources[which].count == 8 ? items / 2 : items;
  unpack_items(wave, file, in, which, items, flushes, factor);
  for (unsigned group = 0; group < groups; group++)
    for (unsigned first = 0; first < items; first += run)
      for (unsigned i = 0; i < run; i++)
        factor->at[first * groups + group * run + i] = &factor->items[first + i][group * side];
}

// A lane holds two of each four consecutive items of a sparse A, and two bits for each that give its place among them.
static void unpack_sparse(Wave *wave, RegisterFile *file, const Instruction *in, Factor *factor) {
  unsigned side = in->matrix.side, items = in->matrix.depth * side / GFX9_LANES;
  const uint32_t *indices = vgpr_of(file, in->sources[INDICES].first);
  Factor packed;
  unpack_items(wave, file, in, 0, items / 2, false, &packed);
  memset(factor->items, 0, items * sizeof *factor->items);
  for (unsigned item = 0; item < items / 2; item += 2)
    EACH_LANE(lane, GFX9_LANES) {
      unsigned places = indices[lane] >> (in->immediate * items + 2 * item), low = places & 3, high = places >> 2 & 3;
      if (low >= high && file == &wave->real)
        fault(wave, "lane %u's sparse indices %u and %u do not rise, as each pair must", (unsigned)lane, low, high);
      factor->items[2 * item + low][lane] = packed.items[item][lane];
      factor->items[2 * item + high][lane] = packed.items[item + 1][lane];
    }
  for (unsigned k = 0; k < in->matrix.depth; k++)
    factor->at[k] = &factor->items[k % items][k / items * side];
}

static void apply_scales(RegisterFile *file, const Instruction *in, int which, Factor *factor) {
  const Operand *scales = &in->sources[SCALES + which];
  float powers[GFX9_LANES];
  EACH_LANE(lane, GFX9_LANES) {
    uint32_t word = scales->kind == OPERAND_VECTOR ? vgpr_of(file, scales->first)[lane] : read_scalar(file, scales);
    unsigned exponent = bit_field(word, scales->is_real ? 23 : 8 * in->matrix.scale_bytes[which], 8);
    powers[lane] = exponent == 255 ? NAN : exponent ? as_float(exponent << 23) : 0x1p-127f;
  }
  for (unsigned k = 0, side = in->matrix.side; k < in->matrix.depth; k++)
    for (unsigned i = 0; i < side; i++)
      factor->at[k][i] *= powers[k / SCALE_BLOCK * side + i];
}

// Four rows lie in four registers. Such groups fill the lanes first, then the registers.
static void find_result_rows(void *registers, const Instruction *in, Product *product) {
  for (unsigned row = 0, place = 0; row < in->matrix.side; row += 4, place += in->matrix.side) {
    float *first = (float *)registers + place / GFX9_LANES * 4 * MAX_LANES + place % GFX9_LANES;
    for (unsigned i = 0; i < 4; i++)
      product->rows[row + i] = first + i * MAX_LANES;
  }
}

static void multiply_integers(RegisterFile *file, const Instruction *in, bool saturates, Product *product) {
  alignas(32) float products[MAX_SIDE * MAX_SIDE / GFX9_LANES][MAX_LANES] = {0};
  find_result_rows(products, in, product);
  multiply(in, product);
  for (unsigned i = 0; i < in->results[0].count; i++) {
    uint32_t *sums = vgpr_of(file, in->results[0].first + i);
    EACH_LANE(lane, GFX9_LANES)
      sums[lane] = add_integer_product(sums[lane], products[i][lane], saturates);
  }
}

// Ignores the EXEC mask, as the hardware does.
static void run_mfma(Wave *wave, RegisterFile *file, const Instruction *in) {
  Flushes flushes = flushes_of(wave, in);
  bool saturates = wave->mode & MODE_SATURATE_NARROW && gfx9_of(wave->isa)->mfma_saturates;
  Product product;
  for (int which = 0; which < 2; which++) {
    if (which == 0 && is_sparse(in))
      unpack_sparse(wave, file, in, &product.factors[which]);
    else
      unpack(wave, file, in, which, flushes.factors, &product.factors[which]);
    if (is_scaled(in))
      apply_scales(file, in, which, &product.factors[which]);
  }
  find_result_rows(vgpr_of(file, in->results[0].first), in, &product);
  copy_addend(wave, file, in);
  if (flushes.addend)
    flush_result(wave, file, in);
  if (in->matrix.sum_format == FORMAT_I32)
    multiply_integers(file, in, saturates, &product);
  else if (saturates)
    multiply_saturating(in, &product);
  else
    multiply(in, &product);
  if (flushes.result)
    flush_result(wave, file, in);
}

static bool decode_formats(const Syntax *syntax, const char *text, bool sparse, uint8_t formats[2]) {
  unsigned cbsz = modifier_number(syntax, "cbsz", 0), blgp = modifier_number(syntax, "blgp", 0);
  if (!strcmp(text, "_f8f6f4")) {
    formats[0] = cbsz;
    formats[1] = blgp;
    return cbsz <= E2M1 && blgp <= E2M1;
  }
  if ((cbsz && !sparse) || blgp || !consume_format(&text, isa_of(syntax), &formats[0]))
    return false;
  formats[1] = formats[0];
  consume_format(&text, isa_of(syntax), &formats[1]);
  return true;
}

// The result is also the addend. The immediate says which of a register's sets of indices counts.
static void decode_sparse(const Syntax *syntax, Instruction *in) {
  add_source(in, in->sources[2]);
  in->sources[2] = in->results[0];
  unsigned sets = 32 * GFX9_LANES / (in->matrix.depth * in->matrix.side);
  in->immediate = modifier_number(syntax, "cbsz", 0) % 4 ? 0 : modifier_number(syntax, "abid", 0) % sets;
}

// A 16 x 16 instruction takes 4 passes and a 32 x 32 one 8, or twice that for the slower kinds.
static unsigned count_passes(const Gfx9 *gfx9, const Instruction *in) {
  bool wide = !is_sparse(in) && (in->sources[0].count == 8 || in->sources[1].count == 8);
  return in->matrix.side / 4 * (gfx9->mfma_half_rate || in->traits & F32_MATRIX || wide ? 2 : 1);
}

bool gfx9_decode_mfma(const Syntax *syntax, Instruction *in) {
  const char *text = syntax->name;
  MatrixShape *shape = &in->matrix;
  bool sparse = consume(&text, "v_smfmac");
  if (!(sparse || consume(&text, "v_mfma_scale") || consume(&text, "v_mfma")) ||
      !consume_format(&text, isa_of(syntax), &shape->sum_format))
    return false;
  shape->side = consume(&text, "_32x32x") ? 32 : consume(&text, "_16x16x") ? 16 : 0;
  shape->depth = consume_number(&text);
  if (!shape->side || syntax->operands[0].count != shape->side * shape->side / GFX9_LANES ||
      !decode_formats(syntax, text, sparse, shape->formats))
    return false;
  in->run = run_mfma;
  in->unit = UNIT_MATRIX;
  in->traits = shape->formats[0] == FORMAT_F32 ? F32_MATRIX : 0;
  unsigned op_sel = modifier_list(syntax, "op_sel", 1, 0), op_sel_hi = modifier_list(syntax, "op_sel_hi", 1, 0);
  for (int which = 0; which < 2; which++)
    shape->scale_bytes[which] = (op_sel >> which & 1) | (op_sel_hi >> which & 1) << 1;
  add_result(in, syntax->operands[0]);
  for (int i = 1; i < syntax->operand_count; i++)
    add_source(in, typed(syntax->operands[i], AS_32));
  if (sparse)
    decode_sparse(syntax, in);
  shape->cycles = PASS_CYCLES * count_passes(gfx9_of(isa_of(syntax)), in);
  return in->sources[0].kind == OPERAND_VECTOR && in->sources[1].kind == OPERAND_VECTOR;
}
