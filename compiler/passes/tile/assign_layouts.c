/* The target fixes the layouts around each product, and every other tile takes its layout from its neighbours. A tile
 * that is needed in a second layout is computed again if that is cheap, and else goes through shared memory. Then the
 * target lays out each slot to suit its readers. */
#include "compiler/ir/tile.h"
#include "compiler/passes/passes.h"
#include "compiler/targets/target.h"

typedef struct {
  Builder *b;
  const Target *target;
  Schedule schedule;
  Map products; /* tile.mma -> MmaLayouts */
  Map slots;    /* tile -> the slot that holds it */
} Assignment;

static bool is_open(Val value) { return is_tile(value) && !has_layout(value); }
static bool is_laid_out(Val value) { return is_tile(value) && has_layout(value); }
static bool is_elementwise(Op op) {
  return op_is(op, "tile.map") || op_is(op, "tile.cast") || op_is(op, "tile.gather") || op_is(op, "tile.strip") ||
         op_is(op, "tile.swap");
}

static bool only_relabels(Op op) {
  return op_is(op, "tile.transpose") || op_is(op, "tile.reshape") || op_is(op, "tile.deal");
}

/* The layout of `tile`, given that of an operand or the result of the same op. */
static Layout layout_beside(Builder *b, Op op, Val neighbour, Val tile) {
  Layout layout = layout_of(b, neighbour);
  if (op_is(op, "tile.deal")) {
    int hands = int_attribute(op, "hands");
    return layout_deal(layout, same(tile, result(op, 0)) ? hands : rows_of(tile) / hands);
  }
  return op_is(op, "tile.transpose") ? layout_transpose(layout)
         : op_is(op, "tile.reshape") ? layout_reshape(layout, columns_of(tile))
                                     : layout_project(layout, rows_of(tile), columns_of(tile));
}

/* A loop's variable has one layout inside the loop and after it. */
static void set_layout(Builder *b, Val tile, Layout layout) {
  Type type = with_layout(b, tile, layout);
  Op op = definition(tile);
  if (!op.ptr) {
    op = mlirBlockGetParentOperation(mlirBlockArgumentGetOwner(tile));
    tile = result(op, (int)mlirBlockArgumentGetArgNumber(tile) - 1);
  }
  mlirValueSetType(tile, type);
  if (op_is(op, "scf.for"))
    mlirValueSetType(argument(body(op, 0), 1 + (int)mlirOpResultGetResultNumber(tile)), type);
}

/* The value whose layout an operand must follow, or null. */
static Val leader_of(Op op, int index) {
  if (op_is(op, "scf.yield"))
    return result(mlirOperationGetParentOperation(op), index);
  if (op_is(op, "scf.for"))
    return result(op, index - 3);
  if (op_is(op, "tile.scatter") && index > 1)
    return operand(op, 1);
  bool follows = is_elementwise(op) || only_relabels(op) || (op_is(op, "tile.reduce") && index == 1) ||
                 (op_is(op, "tile.mma") && index == (has_scales(op) ? 4 : 2));
  return follows ? result(op, 0) : (Val){0};
}

/* The layout that an op needs a tile operand in, if that is decided. */
static bool is_required(Assignment *a, Op op, int index, Layout *layout) {
  Val tile = operand(op, index), leader = leader_of(op, index);
  if (op_is(op, "tile.mma") && index < (has_scales(op) ? 4 : 2)) {
    const Factor *factor = &((const MmaLayouts *)map_get(&a->products, op.ptr))->factors[index % 2];
    *layout = index < 2 ? factor->layout : layout_project(factor->layout, rows_of(tile), columns_of(tile));
    return !factor->from_slot;
  }
  if (!leader.ptr || !has_layout(leader))
    return false;
  *layout = layout_beside(a->b, op, leader, tile);
  return true;
}

/* ---- Propagation ---- */

static bool flow_through_scan(Builder *b, Op op) {
  if (!has_layout(operand(op, 0)) || has_layout(result(op, 1)))
    return false;
  Layout layout = layout_of(b, operand(op, 0));
  set_layout(b, result(op, 0), layout);
  set_layout(b, result(op, 1), layout_project(layout, rows_of(result(op, 1)), 1));
  return true;
}

static bool flow_forward(Builder *b, Op op) {
  if (op_is(op, "tile.scan"))
    return flow_through_scan(b, op);
  for (int i = 0; i < operand_count(op); i++) {
    Val tile = operand(op, i);
    if (!is_laid_out(tile))
      continue;
    bool reduces = op_is(op, "tile.reduce");
    Val next = reduces ? (i ? (Val){0} : result(op, 0)) : leader_of(op, i);
    if (!next.ptr || has_layout(next) ||
        !(reduces || only_relabels(op) || (rows_of(next) == rows_of(tile) && columns_of(next) == columns_of(tile))))
      continue;
    set_layout(b, next, layout_beside(b, op, tile, next));
    return true;
  }
  return false;
}

static bool flow_backward(Assignment *a, Op op) {
  bool changed = false;
  for (int i = 0; i < operand_count(op); i++) {
    Val tile = operand(op, i);
    Layout layout;
    bool follows_operand = op_is(definition(tile), "tile.reduce") || op_is(definition(tile), "tile.scan");
    if (is_open(tile) && !follows_operand && is_required(a, op, i, &layout)) {
      set_layout(a->b, tile, layout);
      changed = true;
    }
  }
  return changed;
}

/* A lane works out the address of each row that it gathers, so such rows get few lanes: enough to read 128 bytes of
 * 16-bit elements together, or more if there would be too few rows to go round. */
static int most_row_lanes(const Assignment *a, Val tile) {
  int wave_size = a->target->chip->wave_size, lanes = op_is(definition(tile), "tile.gather") ? 8 : wave_size;
  while (lanes < wave_size && rows_of(tile) * lanes < wave_size * a->schedule.waves)
    lanes *= 2;
  return lanes;
}

/* A lane moves 16 bytes at a time. With longer runs, each access to device memory would leave gaps. */
static int most_run(Ops ops, Val tile) {
  for (int i = 0; i < ops.count; i++) {
    Op op = ops.at[i];
    Val moved = op_is(op, "tile.load") ? result(op, 0) : op_is(op, "tile.store") ? operand(op, 2) : (Val){0};
    if (moved.ptr && rows_of(moved) == rows_of(tile) && columns_of(moved) == columns_of(tile) &&
        bits_of(element_of(moved)) == 32 && bits_of(element_of(tile)) == 32)
      return 4;
  }
  return 8;
}

/* Where no product decides, the largest tile is laid out for wide accesses, with each row inside one wave. */
static bool anchor_largest(Assignment *a, Ops ops) {
  Val largest = {0};
  for (int i = 0; i < ops.count; i++) {
    for (int j = 0; j < result_count(ops.at[i]); j++) {
      Val tile = result(ops.at[i], j);
      if (is_open(tile) && (!largest.ptr || rows_of(tile) * columns_of(tile) > rows_of(largest) * columns_of(largest)))
        largest = tile;
    }
  }
  if (largest.ptr)
    set_layout(a->b, largest,
               layout_by_rows(rows_of(largest), columns_of(largest), most_run(ops, largest), a->target->chip->wave_size,
                              a->schedule.waves, most_row_lanes(a, largest)));
  return largest.ptr != NULL;
}

static void propagate(Assignment *a, Ops ops) {
  for (bool changed = true; changed;) {
    changed = false;
    for (int i = 0; i < ops.count; i++)
      while (flow_forward(a->b, ops.at[i]))
        changed = true;
    if (changed)
      continue;
    for (int i = ops.count - 1; i >= 0; i--)
      changed |= flow_backward(a, ops.at[i]);
    changed = changed || anchor_largest(a, ops);
  }
}

/* ---- Second layouts ---- */

static bool is_cheap_to_repeat(Val tile) {
  Op op = definition(tile);
  if (op_is(op, "tile.iota") || op_is(op, "tile.load"))
    return true;
  if (!is_elementwise(op) && !only_relabels(op))
    return false;
  for (int i = 0; i < operand_count(op); i++)
    if (is_tile(operand(op, i)) && !is_cheap_to_repeat(operand(op, i)))
      return false;
  return true;
}

/* Each new op belongs to the stage of `owner`. */
static Val with_stage_of(Op owner, Val value) {
  if (has(owner, ATTR_STAGE))
    ir_set(definition(value), ATTR_STAGE, attribute(owner, ATTR_STAGE));
  return value;
}

static bool differs_by_wave(Builder *b, Val flag) {
  Op op = definition(flag);
  if (op_is(op, "tile.any")) {
    Digits waves = layout_of(b, operand(op, 0)).wave;
    return digits_size(&waves) > digits_size_along(&waves, NOWHERE);
  }
  bool differs = false;
  for (int i = 0; op.ptr && op_starts(op, "arith.") && is_integer(type_of(flag), 1) && i < operand_count(op); i++)
    differs |= differs_by_wave(b, operand(op, i));
  return differs;
}

/* Its barriers would let the waves that skip it run ahead of their own. */
static bool some_waves_skip(Builder *b, Op op) {
  for (op = mlirOperationGetParentOperation(op); !op_is(op, "tile.kernel"); op = mlirOperationGetParentOperation(op))
    if (op_is(op, "scf.if") && differs_by_wave(b, operand(op, 0)))
      return true;
  return false;
}

static Val slot_holding(Assignment *a, Val tile, Op user) {
  Builder *b = a->b;
  if (map_get(&a->slots, tile.ptr))
    return mapped(&a->slots, tile);
  if (bits_of(element_of(tile)) < 8)
    ir_fail(b, "a tile of flags cannot move between lanes");
  Op maker = definition(tile);
  if (some_waves_skip(b, maker.ptr ? maker : user))
    refuse_schedule(b, "a tile cannot change its layout in a branch that only some waves take");
  ir_before(b, maker.ptr ? op_after(maker) : user);
  Val slot = with_stage_of(maker.ptr ? maker : user, t_write(b, tile));
  if (maker.ptr)
    map_value(b, &a->slots, tile, slot);
  return slot;
}

static Val read_as(Builder *b, Val slot, Layout layout, Op user) {
  ir_before(b, user);
  return with_stage_of(user, VAL(b, "tile.read", with_layout(b, slot, layout), IN(slot)));
}

static void satisfy_operands(Assignment *a, Op op);

static Val convert(Assignment *a, Val tile, Layout layout, Op user) {
  Builder *b = a->b;
  if (!is_cheap_to_repeat(tile))
    return read_as(b, slot_holding(a, tile, user), layout, user);
  ir_before(b, definition(tile));
  Op copy = ir_clone(b, definition(tile), &(Map){0});
  set_layout(b, result(copy, 0), layout);
  satisfy_operands(a, copy);
  return result(copy, 0);
}

static void satisfy_operands(Assignment *a, Op op) {
  for (int i = 0; i < operand_count(op); i++) {
    Val value = operand(op, i);
    bool is_factor = op_is(op, "tile.mma") && i < 2;
    Layout layout;
    if (!is_tile(value) && !is_factor)
      continue;
    if (!is_required(a, op, i, &layout))
      value = is_factor && is_tile(value) ? slot_holding(a, value, op) : value;
    else if (!is_tile(value))
      value = read_as(a->b, value, layout, op);
    else if (!same_type(type_of(value), with_layout(a->b, value, layout)))
      value = convert(a, value, layout, op);
    mlirOperationSetOperand(op, i, value);
  }
}

/* A histogram's bins lie in order, since their numbers are data. */
static bool place_bins(Builder *b, Val slot) {
  bool is_counted = false;
  for (MlirOpOperand use = mlirValueGetFirstUse(slot); use.ptr; use = mlirOpOperandGetNextUse(use))
    is_counted |= op_is(mlirOpOperandGetOwner(use), "tile.count");
  SlotLayout layout = {.element_bytes = sizeof(int32_t)};
  digits_add(&layout.order, columns_of(slot), COLUMN, 1);
  digits_add(&layout.order, rows_of(slot), ROW, 1);
  if (is_counted)
    mlirValueSetType(slot, with_slot_layout(b, slot, layout));
  return is_counted;
}

static void assign(Builder *b, const Target *target, Op kernel) {
  Assignment a = {b, target, kernel_schedule(b, kernel)};
  Ops ops = ir_find(b, kernel, NULL);
  for (int i = 0; i < ops.count; i++) {
    if (!op_is(ops.at[i], "tile.mma"))
      continue;
    MmaLayouts *layouts = NEW(b, MmaLayouts, 1);
    *layouts = target->family->mma_layouts(b, target, &a.schedule, ops.at[i]);
    map_put(b, &a.products, ops.at[i].ptr, layouts);
    set_layout(b, result(ops.at[i], 0), layouts->result);
  }
  propagate(&a, ops);
  for (int i = 0; i < ops.count; i++)
    satisfy_operands(&a, ops.at[i]);
  ops = ir_find(b, kernel, NULL);
  for (int i = 0; i < ops.count; i++)
    if (op_is(ops.at[i], "tile.fetch") || (op_is(ops.at[i], "tile.write") && !place_bins(b, result(ops.at[i], 0))))
      target->family->place_slot(b, target, &a.schedule, ops.at[i]);
}

void assign_layouts(Builder *b, Op module) {
  Ops kernels = ir_find(b, module, "tile.kernel");
  for (int i = 0; i < kernels.count; i++)
    assign(b, target_of(b, module), kernels.at[i]);
}
