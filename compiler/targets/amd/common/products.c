/* Products on the matrix instructions. */
#include "compiler/targets/amd/common/amd.h"

enum { MOST_OPERANDS = 9, SUMMED_ROWS = 16 };

/* A lane's share of a factor, cut into operands. Each is made when it is first needed. */
typedef struct {
  const Lanes *lanes;
  int tiles, steps; /* across the depth, and along it */
  int share;        /* elements of one operand */
  bool is_half;     /* the other half of the wave has the rest of each */
  Val *made;
} Operands;

static Operands operands_of(Lowering *l, const Mma *mma, const Lanes *lanes, Direction depth) {
  int own = digits_size_along(&lanes->layout.reg, depth), groups = digits_size_along(&lanes->layout.lane, depth);
  int share = mma->shape->depth / groups;
  return (Operands){.lanes = lanes,
                    .tiles = lanes->count / own,
                    .steps = own / share,
                    .share = share,
                    .is_half = groups > 1 && amd_chip(l->target)->complete_factor,
                    .made = NEW(l->b, Val, lanes->count / share)};
}

static Val operand_at(Lowering *l, const Operands *operands, int tile, int step) {
  int index = tile * operands->steps + step;
  Val *made = &operands->made[index];
  if (!made->ptr) {
    *made = lanes_pack(l, operands->lanes, NULL, index * operands->share, operands->share);
    *made = operands->is_half ? amd_chip(l->target)->complete_factor(l, *made) : *made;
  }
  return *made;
}

/* Both factors' format, and then for each the byte and the word of its scales. */
static void add_scales(Lowering *l, Op op, const int tiles[2], int step, Val *modifiers) {
  enum { E2M1 = 4 };
  for (int i = 0; i < 2; i++) {
    modifiers[i] = ir_i32(l->b, E2M1);
    modifiers[2 + 2 * i] = ir_i32(l->b, step);
    modifiers[3 + 2 * i] = lanes_get(l, lanes_of(l, operand(op, 3 - i)), tiles[i]);
  }
}

/* Depth goes outermost, so the first instructions need only the start of the left factor. Within it, one read's worth
 * of the right factor is used up at a time. */
void amd_multiply(Lowering *l, Op op, const Lanes *left_lanes, const Lanes *right_lanes, Val *sums) {
  Builder *b = l->b;
  const Mma *mma = mma_for(b, l->target, &l->schedule, op);
  Type type = ir_type(b, mma->operand_type);
  Operands left = operands_of(l, mma, left_lanes, has(op, "left_transposed") ? ROW : COLUMN);
  Operands right = operands_of(l, mma, right_lanes, has(op, "transposed") ? COLUMN : ROW);
  int read = WIDEST_ACCESS_BITS / bits_of(right_lanes->type) / right.share;
  read = read ? read : 1;
  bool names_signs = mma->factor == ATTNC_I8 && !mma->modifiers; /* WMMA also takes bytes without one */
  MlirAttribute is_signed = names_signs ? mlirBoolAttrGet(b->context, true) : (MlirAttribute){0};
  Val in[MOST_OPERANDS];
  for (int i = 0; i < mma->modifiers; i++)
    in[3 + i] = ir_i32(b, 0);
  for (int first = 0; first < left.steps; first += read)
    for (int n = 0; n < right.tiles; n++)
      for (int m = 0; m < left.tiles; m++)
        for (int k = first; k < first + read && k < left.steps; k++) {
          Val *sum = &sums[m * right.tiles + n];
          in[0] = ll_bitcast(b, operand_at(l, &right, n, k), type);
          in[1] = ll_bitcast(b, operand_at(l, &left, m, k), type);
          in[2] = *sum;
          if (has_scales(op))
            add_scales(l, op, (int[]){n, m}, k, in + 3);
          *sum = VAL(b, mma->name, type_of(*sum), .in = in, .in_count = 3 + mma->modifiers,
                     ATTRS({"signA", is_signed}, {"signB", is_signed}));
        }
}

/* Where each wave has a part of the depth, all add up the parts in the same order, and so get the same bits. The
 * sweep's own barrier parts these reads from the next round's writes. */
static void add_parts(Lowering *l, Op op, Lanes *product) {
  Builder *b = l->b;
  Digits waves = lanes_of(l, operand(op, 0))->layout.wave;
  int parts = digits_size_along(&waves, COLUMN), lanes = wave_size(l), run = WIDEST_ACCESS_BITS / 32;
  if (parts == 1)
    return;
  int tiles = digits_size_along(&product->layout.wave, ROW) * digits_size_along(&product->layout.wave, COLUMN);
  /* Each wave's registers, as a row of a matrix. */
  SlotLayout slot = {.order = DIGITS({lanes * product->count, COLUMN, 1}, {tiles * parts, ROW, 1}), .element_bytes = 4};
  Layout own = {.reg = DIGITS({run, COLUMN, 1}, {product->count / run, COLUMN, run * lanes}),
                .lane = DIGITS({lanes, COLUMN, run})};
  Layout all = own;
  digits_add(&own.wave, tiles * parts, ROW, 1);
  digits_add(&own.wave, l->schedule.waves / (tiles * parts), NOWHERE, 0);
  digits_add(&all.reg, parts, ROW, tiles);
  digits_add(&all.wave, tiles, ROW, 1);
  digits_add(&all.wave, l->schedule.waves / tiles, NOWHERE, 0);

  Exchange *exchange = &((Copies *)l->family_data)->exchanges[int_attribute(op, "exchange")];
  if (exchange->bytes < slot_bytes(&slot))
    *exchange = (Exchange){reserve_shared(l, slot_bytes(&slot), 16), slot_bytes(&slot)};
  Lanes written = *product, *read = lanes_new(l, all, b->f32);
  written.layout = own;
  write_slot(l, &slot, ir_i32(b, exchange->start), &written);
  amd_barrier(l, ir_bool(b, true));
  read_slot(l, &slot, ir_i32(b, exchange->start), read);
  for (int i = 0; i < read->count; i++) {
    Val part = lanes_get(l, read, i);
    lanes_set(product, i % product->count,
              i < product->count ? part : ir_add(b, lanes_get(l, product, i % product->count), part));
  }
}

void amd_lower_mma(Lowering *l, Op op) {
  Builder *b = l->b;
  Lanes *product = lanes_for(l, result(op, 0));
  int width = l->accumulator_width, count = product->count / width;
  Val *sums = NEW(b, Val, count);
  for (int i = 0; i < count; i++)
    sums[i] = has_addend(op) ? lanes_pack(l, lanes_of(l, operand(op, operand_count(op) - 1)), NULL, i * width, width)
                             : ll_zero(b, ir_vector_type(product->type, width));
  amd_multiply(l, op, lanes_of(l, operand(op, 0)), lanes_of(l, operand(op, 1)), sums);
  if (amd_chip(l->target)->correct_product)
    amd_chip(l->target)->correct_product(l, op, sums, count);
  for (int i = 0; i < count; i++)
    lanes_unpack(product, NULL, i * width, width, sums[i]);
  if (has(op, "exchange"))
    add_parts(l, op, product);
}

/* A word of FP8 ones, for the lanes of the summing instruction's other factor. That instruction has 16 rows. If the
 * tile's has 32, it takes the lanes of the later rows for more depth, and these ones then keep the two sums apart. */
static Val word_of_ones(Lowering *l, int rows) {
  Builder *b = l->b;
  Val ones = ir_i32(b, l->target->chip->fp8 == ATTNC_FP8_E4M3FNUZ ? 0x40404040 : 0x38383838);
  if (rows == SUMMED_ROWS)
    return ones;
  Val of_result = ir_shift_right(b, l->lane, 2), differs = ir_xor(b, of_result, ir_shift_right(b, l->lane, 4));
  return ir_select(b, ir_resize(b, differs, b->i1), ir_i32(b, 0), ones);
}

void amd_lower_reduce(Lowering *l, Op op) {
  if (!is_fp8_type(element_of(operand(op, 0)))) {
    lower_reduce(l, op);
    return;
  }
  Builder *b = l->b;
  const Lanes *bytes = lanes_of(l, operand(op, 0));
  Lanes *sums = lanes_for(l, result(op, 0));
  int rows = digits_size_along(&bytes->layout.lane, ROW), own = bytes->count / sums->count,
      groups = wave_size(l) / SUMMED_ROWS;
  if (digits_size_along(&bytes->layout.wave, COLUMN) > 1)
    refuse_schedule(b, "a sum of FP8 needs each row in one wave");
  const Mma *mma = mma_of_rows(b, l->target, SUMMED_ROWS, ATTNC_FP8, own * groups);
  int share = mma->shape->depth / groups;
  Type type = ir_type(b, mma->operand_type);
  Val in[MOST_OPERANDS], words[MOST_OPERANDS] = {word_of_ones(l, rows)};
  for (int i = 0; i < MOST_OPERANDS; i++) {
    words[i] = words[0];
    in[i] = ir_i32(b, 0);
  }
  in[0] = ll_bitcast(b, ll_vector(b, words, share / 4), type);
  for (int i = 0; i < sums->count; i++) {
    in[2] = ll_zero(b, ir_vector_type(b->f32, digits_size(&mma->shape->result.reg)));
    for (int first = i * own; first < (i + 1) * own; first += share) {
      in[1] = ll_bitcast(b, lanes_pack(l, bytes, NULL, first, share), type);
      in[2] = VAL(b, mma->name, type_of(in[2]), .in = in, .in_count = 3 + mma->modifiers);
    }
    Val sum = VAL(b, "llvm.extractelement", b->f32, IN(in[2], ir_i32(b, 0)));
    lanes_set(sums, i, operand_count(op) == 2 ? ir_add(b, sum, lanes_get(l, lanes_of(l, operand(op, 1)), i)) : sum);
  }
}
