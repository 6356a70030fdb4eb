/* The target fixes the layouts around each product. Every other tile takes its layout from its neighbours, so that no
 * element ever changes lanes; then the target lays out each slot to suit its readers. */
#include "compiler/ir/tile.h"
#include "compiler/passes/passes.h"
#include "compiler/target.h"

typedef struct {
  Builder *b;
  bool changed;
} Propagation;

static void demand(Propagation *p, Val tile, Layout layout) {
  Type wanted = with_layout(p->b, tile, layout);
  if (!has_layout(tile)) {
    mlirValueSetType(tile, wanted);
    p->changed = true;
  } else if (!same_type(type_of(tile), wanted)) {
    ir_fail(p->b, "a %d x %d tile is needed both as %s and as %s, and moving it between lanes is not offered",
            rows_of(tile), columns_of(tile), text_of(mlirRankedTensorTypeGetEncoding(type_of(tile))),
            text_of(mlirRankedTensorTypeGetEncoding(wanted)));
  }
}

/* `part` is `whole` itself, or a tile that is broadcast against it or reduced from it. */
static void tie(Propagation *p, Val whole, Val part) {
  if (!is_tile(whole))
    return;
  if (has_layout(whole))
    demand(p, part, layout_project(layout_of(p->b, whole), rows_of(part), columns_of(part)));
  else if (has_layout(part) && rows_of(part) == rows_of(whole) && columns_of(part) == columns_of(whole))
    demand(p, whole, layout_of(p->b, part));
}

static void propagate(Propagation *p, Op op) {
  if (op_is(op, "tile.map") || op_is(op, "tile.cast")) {
    for (int i = 0; i < operand_count(op); i++)
      tie(p, result(op, 0), operand(op, i));
  } else if (op_is(op, "tile.reduce")) {
    tie(p, operand(op, 0), result(op, 0));
    if (operand_count(op) == 2)
      tie(p, result(op, 0), operand(op, 1));
  } else if (op_is(op, "scf.yield")) {
    for (int i = 0; i < operand_count(op); i++)
      tie(p, result(mlirOperationGetParentOperation(op), i), operand(op, i));
  } else if (op_is(op, "scf.for")) {
    for (int i = 0; i < result_count(op); i++) {
      tie(p, result(op, i), operand(op, 3 + i));
      tie(p, result(op, i), argument(body(op, 0), 1 + i));
    }
  }
}

static void anchor(Propagation *p, Op mma, MmaLayouts layouts) {
  Builder *b = p->b;
  demand(p, result(mma, 0), layouts.result);
  if (operand_count(mma) == 3)
    demand(p, operand(mma, 2), layouts.result);
  for (int i = 0; i < 2; i++) {
    Val factor = operand(mma, i);
    if (layouts.factors[i].from_slot) {
      if (is_tile(factor))
        ir_fail(b, "the target takes a factor of this product only from a slot");
      continue;
    }
    if (!is_tile(factor)) {
      ir_before(b, mma);
      factor = VAL(b, "tile.read", t_tile_type(element_of(factor), rows_of(factor), columns_of(factor)), IN(factor),
                   ATTRS({"step", attribute(mma, "step")}));
      mlirOperationSetOperand(mma, i, factor);
    }
    demand(p, factor, layouts.factors[i].layout);
  }
}

static void assign(Builder *b, const Target *target, Op kernel) {
  Schedule schedule = schedule_of(b, kernel);
  Propagation p = {b};
  Ops products = ir_find(b, kernel, "tile.mma");
  for (int i = 0; i < products.count; i++)
    anchor(&p, products.at[i], target->vendor->mma_layouts(b, target, &schedule, products.at[i]));

  Ops ops = ir_find(b, kernel, NULL);
  while (p.changed) {
    p.changed = false;
    for (int i = 0; i < 2 * ops.count; i++)
      propagate(&p, ops.at[i < ops.count ? i : 2 * ops.count - 1 - i]);
  }
  for (int i = 0; i < ops.count; i++) {
    Op op = ops.at[i];
    if (op_is(op, "tile.fetch"))
      target->vendor->place_slot(b, target, &schedule, op);
    for (int j = 0; j < result_count(op); j++)
      if (is_tile(result(op, j)) && !has_layout(result(op, j)))
        ir_fail(b, "no product decides the layout of a %s", op_name(op));
  }
}

void assign_layouts(Builder *b, Op module) {
  Ops kernels = ir_find(b, module, "tile.kernel");
  for (int i = 0; i < kernels.count; i++)
    assign(b, target_of(b, module), kernels.at[i]);
}
