#include "compiler/ir/tile.h"
#include "compiler/targets/target.h"

static bool is_offered(const Target *target, const Mma *mma) { return !(mma->needs & ~target->extensions); }

const MmaShape *mma_shape(Builder *b, const Target *target, const Schedule *schedule) {
  Choices sizes = {0};
  int listed = 0;
  for (const Mma *mma = target->family->mmas; mma->name; mma++) {
    if (!is_offered(target, mma) || mma->shape->rows == listed)
      continue;
    if (mma->shape->rows == schedule->mma)
      return mma->shape;
    listed = mma->shape->rows;
    choices_add(&sizes, ir_format(b, "%d", listed));
  }
  refuse_schedule(b, "mma must be %s on %s", sizes.text, target->chip->name);
}

const Mma *mma_of_rows(Builder *b, const Target *target, int rows, attnc_dtype factor, int depth) {
  attnc_dtype listed = factor && factor == target->chip->fp8 ? ATTNC_FP8 : factor;
  const Mma *found = NULL;
  for (const Mma *mma = target->family->mmas; mma->name; mma++) {
    if (!is_offered(target, mma) || mma->shape->rows != rows || mma->factor != listed)
      continue;
    found = mma;
    if (depth % mma->shape->depth == 0)
      break;
  }
  if (!found)
    ir_fail(b, "%s has no matrix instruction for %s", target->chip->name,
            attnc_dtype_name(factor) ? attnc_dtype_name(factor) : "this type");
  return found;
}

const Mma *mma_for(Builder *b, const Target *target, const Schedule *schedule, Op op) {
  attnc_dtype factor = has_scales(op) ? MXFP4_PAIRS : dtype_of(b, element_of(operand(op, 0)));
  return mma_of_rows(b, target, mma_shape(b, target, schedule)->rows, factor, product_depth(op));
}

int mma_width(Builder *b, const Target *target, const Schedule *schedule, Type factor, int width, bool is_depth) {
  enum { BYTE_UNIT = 32 };
  const MmaShape *shape = mma_shape(b, target, schedule);
  int unit = bits_of(factor) == 8 ? BYTE_UNIT : is_depth ? shape->depth_unit : shape->column_unit;
  width = schedule->pad ? (width + schedule->pad - 1) / schedule->pad * schedule->pad : width;
  return (width + unit - 1) / unit * unit;
}

/* A lane's four bytes of a left factor are then two runs of the result's. Factors in registers can have any order. */
Digits mma_depth_order(Builder *b, const Target *target, const Schedule *schedule, Type factor) {
  const MmaShape *shape = mma_shape(b, target, schedule);
  Digits order = {0};
  if (bits_of(factor) != 8 || !reads_right_from_slot(shape))
    return order;
  int run = layout_run(&shape->result);
  digits_add(&order, run, COLUMN, 1);
  digits_add(&order, 4 / run, COLUMN, shape->columns);
  digits_add(&order, shape->columns / run, COLUMN, run);
  return order;
}

int mma_row_step(Builder *b, const Target *target, const Schedule *schedule) {
  const MmaShape *shape = mma_shape(b, target, schedule);
  int together = digits_size(&shape->result.wave);
  return together > 1 && schedule->waves > together ? shape->rows * schedule->waves / together : shape->rows;
}

int mma_row_lanes(Builder *b, const Target *target, const Schedule *schedule) {
  return digits_size_along(&mma_shape(b, target, schedule)->result.lane, COLUMN);
}

Layout mma_result_layout(Builder *b, const Target *target, const Schedule *schedule, Type factor, int rows, int columns,
                         int depth) {
  Op factors = OP(b, "builtin.unrealized_conversion_cast",
                  OUT(t_tile_type(factor, rows, depth), t_tile_type(factor, columns, depth)));
  Op product = definition(t_mma_transposed(b, result(factors, 0), result(factors, 1), NO_TILE));
  Layout layout = target->family->mma_layouts(b, target, schedule, product).result;
  mlirOperationDestroy(product);
  mlirOperationDestroy(factors);
  return layout;
}
