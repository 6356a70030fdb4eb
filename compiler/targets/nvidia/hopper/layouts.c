/* Layouts for wgmma and TMA. A product's result is held just as a left factor is, so one feeds the next in place. */
#include "compiler/targets/nvidia/hopper/hopper.h"

enum { WIDEST_SWIZZLE = 128, NARROWEST_SWIZZLE = 32, LARGEST_BOX = 256 };

/* Repeats what one instruction holds over more columns, warps and rows. */
static Layout fragment_layout(const Layout *instruction, int waves, int rows, int columns) {
  Layout layout = {.lane = instruction->lane};
  int width = layout_size(instruction, COLUMN);
  digits_append(&layout.reg, instruction->reg);
  digits_add(&layout.reg, columns / width, COLUMN, width);
  digits_add(&layout.reg, rows / (waves * WARP_ROWS), ROW, waves * WARP_ROWS);
  digits_add(&layout.wave, waves, ROW, WARP_ROWS);
  return layout;
}

GroupSplit split_groups(int waves, Op mma) {
  enum { WIDEST_PRODUCT = 256 };
  int groups = waves / GROUP_WARPS;
  if (rows_of(result(mma, 0)) > GROUP_WARPS * WARP_ROWS)
    return (GroupSplit){groups, 1};
  return (GroupSplit){1, columns_of(result(mma, 0)) > WIDEST_PRODUCT ? groups : 1};
}

/* Warpgroups that share neither the rows nor the columns repeat the first one's work. */
static Layout shared_layout(const Layout *instruction, int waves, GroupSplit split, int rows, int columns) {
  Layout layout = fragment_layout(instruction, split.rows * GROUP_WARPS, rows, columns / split.columns);
  digits_add(&layout.wave, split.columns, COLUMN, columns / split.columns);
  digits_add(&layout.wave, waves / digits_size(&layout.wave), NOWHERE, 0);
  return layout;
}

Layout fragments_of(const Lowering *l, Val tile, bool transposed) {
  const Layout *result = &l->target->family->mmas->shape->result; /* all types have the same */
  Layout layout = fragment_layout(result, l->schedule.waves, size_of(tile, transposed), size_of(tile, !transposed));
  return transposed ? layout_transpose(layout) : layout;
}

bool has_fragment_layout(const Lowering *l, Val tile, bool transposed) {
  return size_of(tile, transposed) % (l->schedule.waves * WARP_ROWS) == 0 && size_of(tile, !transposed) % 16 == 0 &&
         same_type(type_of(tile), with_layout(l->b, tile, fragments_of(l, tile, transposed)));
}

static bool holds_fragments(const Lowering *l, Val tile, bool transposed) {
  return bits_of(element_of(tile)) == 16 && has_fragment_layout(l, tile, transposed);
}

bool is_fragment(const Lowering *l, Val tile) { return holds_fragments(l, tile, false); }
bool is_transposed_fragment(const Lowering *l, Val tile) { return holds_fragments(l, tile, true); }

bool needs_transposing(Op mma) { return is_fp8_type(element_of(operand(mma, 1))) && !has(mma, "transposed"); }

MmaLayouts hopper_mma_layouts(Builder *b, const Target *target, const Schedule *schedule, Op op) {
  const MmaShape *shape = mma_for(b, target, schedule, op)->shape;
  if (shape->rows == WARP_ROWS)
    return warp_mma_layouts(b, schedule, op);
  Val left = operand(op, 0);
  bool left_transposed = has(op, "left_transposed");
  int rows = rows_of(result(op, 0)), columns = columns_of(result(op, 0)), depth = product_depth(op);
  if (is_fp8_type(element_of(left)) && left_transposed)
    ir_fail(b, "%s has no FP8 product with a transposed left factor", target->chip->name);
  if (schedule->waves % GROUP_WARPS)
    refuse_schedule(b, "on %s waves must be a multiple of 4", target->chip->name);
  GroupSplit split = split_groups(schedule->waves, op);
  if (rows % (split.rows * GROUP_WARPS * WARP_ROWS) ||
      columns % (split.columns > 1 ? split.columns * WIDEST_SWIZZLE / 2 : 16) || depth % shape->depth)
    refuse_schedule(b, "rows must be 64 or a multiple of waves x 16, and keys a multiple of 16, or of 32 for FP8");
  const Layout *held = takes_result_order(op) ? &shape->result : &shape->left;
  if (split.rows * GROUP_WARPS < schedule->waves && bits_of(element_of(left)) == 8)
    refuse_schedule(b, "with FP8, rows must be a multiple of waves x 16");
  Factor first = {.from_slot = (!is_tile(left) || left_transposed) && !takes_result_order(op),
                  .layout = shared_layout(held, schedule->waves, (GroupSplit){split.rows, 1}, rows, depth)};
  return (MmaLayouts){.result = shared_layout(&shape->result, schedule->waves, split, rows, columns),
                      .factors = {first, {.from_slot = true}}};
}

SlotLayout panelled_slot(Builder *b, int rows, int columns, int element_bytes) {
  SlotLayout slot = {.swizzle = WIDEST_SWIZZLE, .element_bytes = element_bytes};
  columns = slot_columns(columns, element_bytes);
  while (columns * element_bytes % slot.swizzle)
    slot.swizzle /= 2;
  if (slot.swizzle < NARROWEST_SWIZZLE || rows % 8)
    ir_fail(b, "sm_90 cannot keep %d x %d elements in shared memory", rows, columns);
  digits_add(&slot.order, panel_columns(&slot), COLUMN, 1);
  digits_add(&slot.order, rows, ROW, 1);
  digits_add(&slot.order, columns / panel_columns(&slot), COLUMN, panel_columns(&slot));
  return slot;
}

bool is_mappable(Val view) {
  Op op = definition(view);
  Val tensor = operand(op, 0);
  return has(definition(tensor), "aligned") && !is_paged(definition(tensor)) &&
         columns_of(view) * bytes_of(element_of(view)) % 16 == 0 &&
         int_attribute(op, "row_axis") < rank_of(tensor) - 1 && rank_of(tensor) <= 5;
}

void hopper_place_slot(Builder *b, const Target *target, const Schedule *schedule, Op writer) {
  (void)target;
  Val slot = result(writer, 0);
  int rows = rows_of(slot), columns = columns_of(slot), bytes = bytes_of(element_of(slot));
  bool fetches = op_is(writer, "tile.fetch");
  bool is_direct = fetches && schedule->direct && is_mappable(operand(writer, 0)) && rows <= LARGEST_BOX;
  bool is_direct_row = is_direct && rows == 1 && columns <= LARGEST_BOX && columns * bytes % TMA_ALIGNMENT == 0;
  SlotLayout layout = {.element_bytes = bytes};
  if ((fetches && !is_direct_row) || (rows % 8 == 0 && columns * bytes % NARROWEST_SWIZZLE == 0)) {
    layout = panelled_slot(b, rows, columns, bytes);
  } else {
    digits_add(&layout.order, columns, COLUMN, 1);
    digits_add(&layout.order, rows, ROW, 1);
  }
  mlirValueSetType(slot, with_slot_layout(b, slot, layout));
  if (is_direct)
    ir_set(writer, "direct", attr_flag(b, true));
}
