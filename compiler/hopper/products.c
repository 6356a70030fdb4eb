/* Products on wgmma. One is started where the schedule puts it and waited for where its result is first needed. */
#include "compiler/hopper/hopper.h"

enum { DEPTH = 16 };

/* ---- Turns ---- */

/* Warpgroups start their products one after another, so that each does its other work while the rest multiply. */
static int group_count(const Lowering *l) { return l->schedule.waves / GROUP_WARPS; }
static bool takes_turns(const Lowering *l) { return l->schedule.turns && group_count(l) > 1; }

static void meet(Lowering *l, const char *how, Val group) {
  NVVM_DO(l->b, ir_format(l->b, "barrier.cta.%s.aligned.count", how), ir_plus(l->b, group, FIRST_TURN_BARRIER),
          ir_i32(l->b, 2 * GROUP_SIZE));
}

static Val is_last_group(Lowering *l) {
  return ir_compare(l->b, hopper_of(l)->group, CMP_EQ, ir_i32(l->b, group_count(l) - 1));
}

void begin_turns(Lowering *l) {
  if (takes_turns(l))
    IR_IF(l->b, is_last_group(l), NULL, 0)
      meet(l, "arrive", ir_i32(l->b, 0));
}

static void take_turn(Lowering *l) {
  Hopper *hopper = hopper_of(l);
  if (takes_turns(l) && !hopper->has_turn)
    meet(l, "sync", hopper->group);
  hopper->has_turn = takes_turns(l);
}

static void pass_turn(Lowering *l) {
  Hopper *hopper = hopper_of(l);
  Val next = ir_plus(l->b, hopper->group, 1);
  if (hopper->has_turn)
    meet(l, "arrive", ir_select(l->b, is_last_group(l), ir_i32(l->b, 0), next));
  hopper->has_turn = false;
}

/* ---- Assembly ---- */

/* Writes `count` registers, which it also reads if `updates`; then it reads the `others`. */
static void assemble(Builder *b, const char *text, Val *registers, int count, bool updates, const Val *others,
                     int other_count) {
  Type type = updates ? type_of(registers[0]) : b->f32;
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
  Val results = VAL(b, "llvm.inline_asm", struct_of(b, type, count), .in = inputs,
                    .in_count = other_count + (updates ? count : 0),
                    ATTRS({"asm_string", attr_text(b, text)}, {"constraints", attr_text(b, constraints + 1)},
                          {"has_side_effects", attr_flag(b, true)}));
  for (int i = 0; i < count; i++)
    registers[i] = struct_member(b, results, type, i);
}

/* LLVM does not know that a product runs on, and would move its registers' other uses across the fence or the wait. */
static void pin(Builder *b, Val *registers, int count) { assemble(b, "", registers, count, true, NULL, 0); }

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
  Matrix matrix = {slot_layout_of(b, slot), .rows = rows_of(slot)};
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

static const char *instruction_text(Builder *b, Op op, bool accumulates) {
  int columns = columns_of(result(op, 0)), results = columns / 2;
  bool from_registers = is_tile(operand(op, 0));
  const char *type = mlirTypeIsABF16(element_of(operand(op, 0))) ? "bf16" : "f16";
  return ir_format(b, "wgmma.mma_async.sync.aligned.m64n%dk%d.f32.%s.%s %s, %s, $%d, %d, 1, 1, %s%d;", columns, DEPTH,
                   type, type, operand_list(b, 0, results),
                   from_registers ? operand_list(b, results + 1, 4) : ir_format(b, "$%d", results + 1), results,
                   accumulates,
                   from_registers               ? ""
                   : has(op, "left_transposed") ? "1, "
                                                : "0, ",
                   !has(op, "transposed"));
}

/* Products that add to the same registers run in order, with no wait between them. */
static bool continues(const Hopper *hopper, const Product *product, Op op) {
  Val sum = result(product->op, 0);
  return op_is(op, "tile.mma") && operand_count(op) == 3 && same(operand(op, 2), sum) &&
         !mlirOpOperandGetNextUse(mlirValueGetFirstUse(sum)).ptr &&
         product == &hopper->products[hopper->product_count - 1];
}

void hopper_lower_mma(Lowering *l, Op op) {
  Builder *b = l->b;
  Hopper *hopper = hopper_of(l);
  Val left = operand(op, 0);
  Lanes *product = lanes_for(l, result(op, 0));
  bool adds = operand_count(op) == 3, transposed = has(op, "transposed"), left_transposed = has(op, "left_transposed");
  int width = columns_of(result(op, 0)) / 2, steps = size_of(left, !left_transposed) / DEPTH,
      bands = product->count / width;
  Val *sums = adds ? registers_of(l, lanes_of(l, operand(op, 2)), 1) : NEW(b, Val, product->count);
  Val *words = is_tile(left) ? registers_of(l, lanes_of(l, left), 2) : NULL;
  Matrix right = matrix_of(l, operand(op, 1), ir_i32(b, 0), (Point){0});
  Point group_step = {0};
  group_step.at[left_transposed ? COLUMN : ROW] = GROUP_WARPS * WARP_ROWS;
  Matrix in_slot = words ? right : matrix_of(l, left, hopper->group, group_step);
  const char *texts[] = {instruction_text(b, op, adds), instruction_text(b, op, true)};

  take_turn(l);
  bool chained = hopper->product_count && continues(hopper, &hopper->products[hopper->product_count - 1], op);
  if (adds && !chained)
    pin(b, sums, product->count);
  nvvm_do(b, "wgmma.fence.sync.aligned");
  for (int step = 0; step < steps; step++) {
    for (int band = 0; band < bands; band++) {
      int depth = step * DEPTH, row = band * l->schedule.waves * WARP_ROWS;
      Val factors[5] = {descriptor(b, &right, transposed ? 0 : depth, transposed ? depth : 0)};
      if (words)
        memcpy(factors + 1, &words[4 * (band * steps + step)], 4 * sizeof *words);
      else
        factors[1] = descriptor(b, &in_slot, left_transposed ? depth : row, left_transposed ? row : depth);
      assemble(b, texts[step > 0], &sums[band * width], width, adds || step, factors, words ? 5 : 2);
    }
  }
  nvvm_do(b, "wgmma.commit_group.sync.aligned");
  for (int i = 0; i < product->count; i++)
    lanes_set(product, i, sums[i]);
  if (!chained)
    hopper->products[hopper->product_count++] = (Product){0};
  Product *running = &hopper->products[hopper->product_count - 1];
  running->op = op;
  running->lanes = product;
  running->groups++;
  running->reads_stash |= op_is(definition(left), "tile.stash") || op_is(definition(operand(op, 1)), "tile.stash");
}

/* ---- Waiting ---- */

static void finish_oldest(Lowering *l, int count) {
  Builder *b = l->b;
  Hopper *hopper = hopper_of(l);
  pass_turn(l);
  int later_groups = 0;
  for (int i = count; i < hopper->product_count; i++)
    later_groups += hopper->products[i].groups;
  hopper->product_count -= count;
  NVVM_DO(b, "wgmma.wait_group.sync.aligned", ir_int(b, b->i64, later_groups));
  for (const Product *product = hopper->products; product < hopper->products + count; product++) {
    Val *sums = registers_of(l, product->lanes, 1);
    pin(b, sums, product->lanes->count);
    for (int i = 0; i < product->lanes->count; i++)
      lanes_set(product->lanes, i, sums[i]);
    for (int i = 0; i < product->release_count; i++)
      release_slot(l, product->releases[i]);
  }
  memmove(hopper->products, hopper->products + count, sizeof(Product) * (size_t)hopper->product_count);
}

/* What is running must be the same on every path, so no product outlives its block or enters another's. */
static bool must_precede(const Lowering *l, const Product *product, Op op) {
  Builder *b = l->b;
  if (continues(hopper_of(l), product, op))
    return false;
  if (op_is(op, "tile.sync")) /* which frees stashes */
    return product->reads_stash;
  if (op_is(op, "scf.yield") && mlirOperationGetBlock(op).ptr == mlirOperationGetBlock(product->op).ptr)
    return true;
  if (ir_find(b, op, "tile.sync").count || ir_find(b, op, "tile.mma").count || ir_find(b, op, "tile.release").count)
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
  if (!count || op_starts(op, "arith.") || op_starts(op, "math.") || op_is(op, "tile.yield"))
    return;
  bool is_full = count == COUNT(hopper->products);
  while (count && !is_full && !must_precede(l, &hopper->products[count - 1], op))
    count--;
  if (count)
    finish_oldest(l, count);
  else if (region_count(op) || op_is(op, "tile.sync"))
    pass_turn(l);
}

bool defer_release(Lowering *l, Val old_ring, Ring *ring) {
  Hopper *hopper = hopper_of(l);
  for (int i = hopper->product_count - 1; i >= 0; i--) {
    Product *product = &hopper->products[i];
    for (int factor = 0; factor < 2; factor++) {
      Op await = definition(operand(product->op, factor));
      if (op_is(await, "tile.await") && same(operand(await, 0), old_ring)) {
        product->releases[product->release_count++] = ring;
        return true;
      }
    }
  }
  return false;
}
