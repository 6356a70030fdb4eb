/* Products on wgmma. One is started where the schedule puts it and waited for where its result is first needed. */
#include "compiler/targets/nvidia/hopper/hopper.h"

/* ptxas wants this many registers beside a product's sums and left factor, and does not count what setmaxnreg adds. */
enum { SPARE_REGISTERS = 26 };
enum { WIDEST_SECOND_SUM = 144, MOST_KEPT_DESCRIPTORS = 8 };

/* ---- Assembly ---- */

/* Writes `count` registers, which it also reads if `updates`; then it reads the `others`. */
static void assemble(Builder *b, const char *text, Type type, Val *registers, int count, bool updates,
                     const Val *others, int other_count) {
  char *constraints = NEW(b, char, 8 * (count + other_count)), *end = constraints;
  Val *inputs = NEW(b, Val, count + other_count);
  for (int i = 0; i < count; i++)
    end = stpcpy(end, mlirTypeIsAF32(type) ? ",=f" : ",=r");
  for (int i = 0; i < other_count; i++) {
    end = stpcpy(end, is_integer(type_of(others[i]), 64) ? ",l" : ",r");
    inputs[i] = others[i];
  }
  for (int i = 0; updates && i < count; i++) {
    end = stpcpy(end, ir_format(b, ",%d", i));
    inputs[other_count + i] = registers[i];
  }
  Op op = ll_assembly(b, text, constraints + 1, struct_of(b, type, count), inputs, other_count + (updates ? count : 0));
  for (int i = 0; i < count; i++)
    registers[i] = struct_member(b, result(op, 0), type, i);
}

/* LLVM does not know that a product runs on, and would move its registers' other uses across the fence or the wait. */
static void pin(Builder *b, Val *registers, int count) {
  assemble(b, "", type_of(*registers), registers, count, true, NULL, 0);
}

static Val *registers_of(Lowering *l, const Lanes *lanes, int elements_each) {
  Val *registers = NEW(l->b, Val, lanes->count / elements_each);
  for (int i = 0; i < lanes->count / elements_each; i++)
    registers[i] = lanes_pack(l, lanes, NULL, i * elements_each, elements_each);
  return registers;
}

static const char *operand_list(Builder *b, int first, int count) {
  const char *text = "";
  for (int i = 0; i < count; i++)
    text = ir_format(b, "%s%s$%d", text, i ? ", " : "", first + i);
  return ir_format(b, "{%s}", text);
}

/* ---- Starting ---- */

/* A factor in shared memory. */
typedef struct {
  SlotLayout slot;
  Val start; /* in units of 16 bytes */
  int rows;
} Matrix;

/* It starts `steps` times `step` into the slot. */
static Matrix matrix_of(Lowering *l, Val slot, Val steps, Point step) {
  Builder *b = l->b;
  Matrix matrix = {.slot = slot_layout_of(b, slot), .rows = rows_of(slot)};
  Val offset = ir_add(b, scalar_of(l, slot), ir_times(b, steps, slot_offset(&matrix.slot, step)));
  /* In a cluster the address's upper bits name the workgroup. */
  Val base = ir_and(b, VAL(b, "llvm.ptrtoint", b->i32, IN(l->shared)), ir_i32(b, 0x3ffff));
  matrix.start = ir_shift_right(b, ir_add(b, base, offset), 4);
  return matrix;
}

/* It holds the address, the distance between panels, the distance between groups of 8 rows, and the swizzle. */
static Val descriptor(Builder *b, const Matrix *matrix, int row, int column) {
  int swizzle = matrix->slot.swizzle, mode = swizzle == 128 ? 1 : swizzle == 64 ? 2 : 3;
  int offset = slot_offset(&matrix->slot, (Point){{row, column}}) >> 4, panel = matrix->rows * swizzle >> 4;
  Val halves[] = {ir_plus(b, matrix->start, offset + (panel << 16)), ir_i32(b, (int64_t)mode << 30 | 8 * swizzle >> 4)};
  return ll_bitcast(b, ll_vector(b, halves, 2), b->i64);
}

static const char *instruction_text(Builder *b, const Mma *mma, Op op, int columns, bool accumulates) {
  int results = columns / 2;
  bool from_registers = is_tile(operand(op, 0));
  const char *left = from_registers ? operand_list(b, results + 1, 4) : ir_format(b, "$%d", results + 1);
  const char *transposes = ir_format(b, ", %d", !has(op, "transposed"));
  if (!from_registers)
    transposes = ir_format(b, ", %d%s", has(op, "left_transposed"), transposes);
  return ir_format(b, "wgmma.mma_async.sync.aligned.m64n%dk%d.%s %s, %s, $%d, %d%s%s;", columns, mma->shape->depth,
                   mma->name, operand_list(b, 0, results), left, results, accumulates,
                   mma->factor == ATTNC_I8 ? "" : ", 1, 1", bits_of(element_of(operand(op, 0))) == 8 ? "" : transposes);
}

/* FP8 that is held like a result has pairs of columns in each of two rows, and wgmma takes four of one row. */
static Val *left_words(Lowering *l, Op op) {
  const Lanes *left = lanes_of(l, operand(op, 0));
  int per_word = 4 / bytes_of(left->type), count = left->count / per_word;
  const int *order = word_order(l->b, left);
  Val *words = NEW(l->b, Val, count);
  for (int i = 0; i < count; i++)
    words[i] = lanes_pack(l, left, order, i * per_word, per_word);
  if (takes_result_order(op))
    pin(l->b, words, count);
  return words;
}

static Matrix right_matrix(Lowering *l, Op op) {
  Val slot = operand(op, 1);
  int sharers = split_groups(l->schedule.waves, op).columns;
  Point step = {0};
  step.at[has(op, "transposed") ? ROW : COLUMN] = sharers > 1 ? columns_of(result(op, 0)) / sharers : 0;
  Matrix matrix = matrix_of(l, slot, hopper_of(l)->group, step);
  if (!needs_transposing(op))
    return matrix;
  if (!op_is(definition(slot), "tile.acquire"))
    ir_fail(l->b, "%s can transpose FP8 only as it is fetched", l->target->chip->name);
  return (Matrix){
      .slot = panelled_slot(l->b, columns_of(slot), rows_of(slot), 1), .start = matrix.start, .rows = columns_of(slot)};
}

/* An FP8 product keeps only some 14 bits of its sums, so a long sweep would lose its later terms. It starts from zero,
 * and its addend is added afterwards. So is that of integers, which costs no more than filling the sums first. */
static bool adds_later(Op op) { return operand_count(op) == 3 && bits_of(element_of(operand(op, 0))) == 8; }

/* Products that add to the same registers run in order, with no wait between them. */
static bool continues(const Hopper *hopper, const Product *product, Op op) {
  Val sum = result(product->op, 0);
  return op_is(op, "tile.mma") && operand_count(op) == 3 && same(operand(op, 2), sum) && !adds_later(op) &&
         !adds_later(product->op) && !mlirOpOperandGetNextUse(mlirValueGetFirstUse(sum)).ptr &&
         product == &hopper->products[hopper->product_count - 1];
}

/* Starts `columns` columns of the product from `first` on. `sums` receives them, band of rows after band. */
static void start_columns(Lowering *l, Op op, const Val *words, int first, int columns, Val *sums, bool adds) {
  Builder *b = l->b;
  const Mma *mma = mma_for(b, l->target, &l->schedule, op);
  Val left = operand(op, 0);
  bool transposed = has(op, "transposed") || needs_transposing(op), left_transposed = has(op, "left_transposed");
  int width = columns / 2, steps = product_depth(op) / mma->shape->depth;
  GroupSplit split = split_groups(l->schedule.waves, op);
  int band_rows = split.rows * GROUP_WARPS * WARP_ROWS, bands = rows_of(result(op, 0)) / band_rows;
  int needed = width + (words ? 4 : 0) + SPARE_REGISTERS;
  if (launch_registers(l) < needed)
    refuse_schedule(b, "waves and resident leave a thread %d registers, and a product of %d columns needs %d",
                    launch_registers(l), columns, needed);
  Matrix right = right_matrix(l, op);
  Point group_step = {0};
  group_step.at[left_transposed ? COLUMN : ROW] =
      split.rows * GROUP_WARPS < l->schedule.waves ? 0 : GROUP_WARPS * WARP_ROWS;
  Matrix in_slot = words ? right : matrix_of(l, left, hopper_of(l)->group, group_step);
  /* Seeming to depend on the other factor, a long left one's descriptors are not kept in registers through a sweep. */
  if (!words && steps > MOST_KEPT_DESCRIPTORS)
    in_slot.start = ir_or(b, in_slot.start, ir_and(b, right.start, kernel_param(l, b->i32, f_int(b, 0))));
  const char *texts[] = {instruction_text(b, mma, op, columns, adds), instruction_text(b, mma, op, columns, true)};
  nvvm_do(b, "wgmma.fence.sync.aligned");
  for (int step = 0; step < steps; step++) {
    for (int band = 0; band < bands; band++) {
      int depth = step * mma->shape->depth, row = band * band_rows;
      Val factors[5] = {descriptor(b, &right, transposed ? first : depth, transposed ? depth : first)};
      if (words)
        memcpy(factors + 1, &words[4 * (band * steps + step)], 4 * sizeof *words);
      else
        factors[1] = descriptor(b, &in_slot, left_transposed ? depth : row, left_transposed ? row : depth);
      assemble(b, texts[step > 0], element_of(result(op, 0)), &sums[band * width], width, adds || step, factors,
               words ? 5 : 2);
    }
  }
  nvvm_do(b, "wgmma.commit_group.sync.aligned");
}

static void wait_for_groups(Builder *b, int still_running) {
  NVVM_DO(b, "wgmma.wait_group.sync.aligned", ir_int(b, b->i64, still_running));
}

/* For a product too wide to be held beside its addend. */
static void add_in_pieces(Lowering *l, Op op, const Val *words, Lanes *product) {
  Builder *b = l->b;
  const Lanes *addend = lanes_of(l, operand(op, 2));
  int columns = columns_of(result(op, 0)), piece = columns % 64 ? 32 : 64;
  int count = rows_of(result(op, 0)) / (l->schedule.waves * WARP_ROWS) * piece / 2;
  for (int first = 0; first < columns; first += piece) {
    Val *sums = NEW(b, Val, count);
    start_columns(l, op, words, first, piece, sums, false);
    wait_for_groups(b, 0);
    pin(b, sums, count);
    for (int i = 0; i < count; i++) {
      int index = (i / (piece / 2) * columns + first) / 2 + i % (piece / 2);
      lanes_set(product, index, ir_add(b, sums[i], lanes_get(l, addend, index)));
    }
  }
}

static bool is_left_to_first_group(const Lowering *l, Op op) {
  if (!op_is(op, "tile.mma") || !has(op, "once"))
    return false;
  GroupSplit split = split_groups(l->schedule.waves, op);
  return split.rows * split.columns * GROUP_WARPS < l->schedule.waves;
}

/* A product that only another such adds to starts together with that one. */
static bool starts_with_next(const Lowering *l, Op op) {
  MlirOpOperand use = mlirValueGetFirstUse(result(op, 0));
  return is_left_to_first_group(l, op) && operand_count(op) == 2 && use.ptr && !mlirOpOperandGetNextUse(use).ptr &&
         mlirOpOperandGetOperandNumber(use) == 2 && is_left_to_first_group(l, mlirOpOperandGetOwner(use));
}

static void start_whole(Lowering *l, Op op, Val *sums) {
  const Val *words = is_tile(operand(op, 0)) ? left_words(l, op) : NULL;
  start_columns(l, op, words, 0, columns_of(result(op, 0)), sums, operand_count(op) == 3);
}

/* The other warpgroups get zeros, and leave the matrix cores to the first. */
static void multiply_in_first_group(Lowering *l, Op op) {
  Builder *b = l->b;
  Lanes *product = lanes_for(l, result(op, 0));
  Op earlier = operand_count(op) == 3 ? definition(operand(op, 2)) : (Op){0};
  if (operand_count(op) == 3 && !(earlier.ptr && starts_with_next(l, earlier)))
    ir_fail(b, "a product that is computed once can add only to another such");
  Val *sums = NEW(b, Val, product->count);
  for (int i = 0; i < product->count; i++)
    sums[i] = ir_f32(b, 0);
  Val is_first = ir_compare(b, hopper_of(l)->group, CMP_EQ, ir_i32(b, 0));
  IR_IF(b, is_first, ir_variables(b, sums, product->count), product->count) {
    if (earlier.ptr)
      start_whole(l, earlier, sums);
    start_whole(l, op, sums);
    wait_for_groups(b, 0);
    pin(b, sums, product->count);
  }
  for (int i = 0; i < product->count; i++)
    lanes_set(product, i, sums[i]);
}

/* A stored slot is not freed before a later product that is sure to read it, and products finish in order. */
static bool is_last_reader_of_store(Op op, Val factor) {
  if (!op_is(definition(factor), "tile.write"))
    return false;
  MlirBlock block = mlirOperationGetBlock(definition(factor));
  for (MlirOpOperand use = mlirValueGetFirstUse(factor); use.ptr; use = mlirOpOperandGetNextUse(use)) {
    Op user = mlirOpOperandGetOwner(use);
    if (op_is(user, "tile.mma") && mlirOperationGetBlock(user).ptr == block.ptr &&
        mlirOperationIsBeforeInBlock(ancestor_in(block, op), user))
      return false;
  }
  return true;
}

void hopper_lower_mma(Lowering *l, Op op) {
  if (is_one_warp(l)) {
    lower_warp_mma(l, op);
    return;
  }
  if (is_left_to_first_group(l, op)) {
    if (!starts_with_next(l, op))
      multiply_in_first_group(l, op);
    return;
  }
  Builder *b = l->b;
  Hopper *hopper = hopper_of(l);
  Val left = operand(op, 0);
  Lanes *product = lanes_for(l, result(op, 0));
  const Val *words = is_tile(left) ? left_words(l, op) : NULL;
  begin_products(l);
  if (adds_later(op) && is_fp8_type(element_of(left)) && columns_of(result(op, 0)) > WIDEST_SECOND_SUM) {
    add_in_pieces(l, op, words, product);
    end_products(l);
    return;
  }
  bool adds = operand_count(op) == 3 && !adds_later(op);
  bool chained = hopper->product_count && continues(hopper, &hopper->products[hopper->product_count - 1], op);
  Val *sums = adds ? registers_of(l, lanes_of(l, operand(op, 2)), 1) : NEW(b, Val, product->count);
  if (adds && !chained)
    pin(b, sums, product->count);
  start_columns(l, op, words, 0, columns_of(result(op, 0)) / split_groups(l->schedule.waves, op).columns, sums, adds);
  for (int i = 0; i < product->count; i++)
    lanes_set(product, i, sums[i]);
  if (!chained)
    hopper->products[hopper->product_count++] = (Product){0};
  Product *running = &hopper->products[hopper->product_count - 1];
  running->op = op;
  running->lanes = product;
  running->groups++;
  running->reads_shared_store |= is_last_reader_of_store(op, left) || is_last_reader_of_store(op, operand(op, 1));
}

/* ---- Waiting ---- */

static void finish_oldest(Lowering *l, int count) {
  Builder *b = l->b;
  Hopper *hopper = hopper_of(l);
  end_products(l);
  int later_groups = 0;
  for (int i = count; i < hopper->product_count; i++)
    later_groups += hopper->products[i].groups;
  hopper->product_count -= count;
  wait_for_groups(b, later_groups);
  for (const Product *product = hopper->products; product < hopper->products + count; product++) {
    Val *sums = registers_of(l, product->lanes, 1);
    pin(b, sums, product->lanes->count);
    const Lanes *addend = adds_later(product->op) ? lanes_of(l, operand(product->op, 2)) : NULL;
    for (int i = 0; i < product->lanes->count; i++)
      lanes_set(product->lanes, i, addend ? ir_add(b, sums[i], lanes_get(l, addend, i)) : sums[i]);
    for (int i = 0; i < product->release_count; i++)
      release_slot(l, product->releases[i]);
  }
  memmove(hopper->products, hopper->products + count, sizeof(Product) * (size_t)hopper->product_count);
}

/* What is running must be the same on every path, so no product outlives its block or enters another's. */
static bool must_precede(const Lowering *l, const Product *product, Op op) {
  Builder *b = l->b;
  if (is_left_to_first_group(l, op))
    return true;
  if (continues(hopper_of(l), product, op))
    return false;
  if (op_is(op, "tile.barrier")) /* which frees stored slots */
    return product->reads_shared_store;
  if (op_is(op, "scf.yield") && mlirOperationGetBlock(op).ptr == mlirOperationGetBlock(product->op).ptr)
    return true;
  if (ir_find(b, op, "tile.barrier").count || ir_find(b, op, "tile.mma").count || ir_find(b, op, "tile.release").count)
    return true;
  Vals inputs = ir_inputs(b, op);
  for (int i = 0; i < inputs.count; i++)
    if (same(inputs.at[i], result(product->op, 0)))
      return true;
  return false;
}

void settle_products(Lowering *l, Op op) {
  Hopper *hopper = hopper_of(l);
  int count = hopper->product_count;
  follow_marks(l, op);
  if (!count || op_starts(op, "arith.") || op_starts(op, "math.") || op_is(op, "tile.yield"))
    return;
  bool is_full = count == COUNT(hopper->products);
  while (count && !is_full && !must_precede(l, &hopper->products[count - 1], op))
    count--;
  if (count)
    finish_oldest(l, count);
  else if (region_count(op) || op_is(op, "tile.barrier"))
    end_products(l);
}

bool defer_release(Lowering *l, Val old_ring, Ring *ring) {
  Hopper *hopper = hopper_of(l);
  for (int i = hopper->product_count - 1; i >= 0; i--) {
    Product *product = &hopper->products[i];
    for (int factor = 0; factor < 2; factor++) {
      Op acquire = definition(operand(product->op, factor));
      if (op_is(acquire, "tile.acquire") && same(operand(acquire, 0), old_ring)) {
        product->releases[product->release_count++] = ring;
        return true;
      }
    }
  }
  return false;
}
