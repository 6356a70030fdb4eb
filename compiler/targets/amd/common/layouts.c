/* Layouts for the products on AMD's matrix instructions.
 *
 * An instruction's columns and depth may stand for any of the tile's, as long as the factors and the result agree. They
 * are chosen so that each lane holds runs of consecutive columns of the result, 16 bytes of the factors' type each.
 * That is just how a left factor is held, so one product feeds the next without leaving its lanes, and rows load and
 * store 16 bytes at a time. An axis that such runs do not fill gets runs of half the length. */
#include "compiler/targets/amd/common/amd.h"

/* The waves split a product's rows as far as they can, then its columns. Any that are left split the depth, if they
 * may, or repeat the others' work. */
typedef struct {
  const MmaShape *shape;
  int run, depth_run;   /* consecutive columns in a lane: of the result, and of the left factor */
  int rows, columns;    /* of one wave's part */
  int unit, depth_unit; /* the fewest columns that a wave can take, and the least depth */
  int row_waves, column_waves, depth_waves, spare_waves;
  int depth; /* of one wave's part */
} Split;

/* A slot's offsets add up only over digits that are powers of two, so any other count of tiles goes round-robin over
 * the waves, which puts that count outermost. */
static bool is_round_robin(int part) { return part & (part - 1); }

static Digits wave_digits(const Split *split, Direction rows, Direction columns, Direction depth) {
  Digits digits = {0};
  digits_add(&digits, split->row_waves, rows, is_round_robin(split->rows) ? split->shape->rows : split->rows);
  digits_add(&digits, split->column_waves, columns, is_round_robin(split->columns) ? split->unit : split->columns);
  digits_add(&digits, split->depth_waves, depth, is_round_robin(split->depth) ? split->depth_unit : split->depth);
  digits_add(&digits, split->spare_waves, NOWHERE, 0);
  return digits;
}

/* A stretch of an axis, cut into runs that go round the lanes. */
typedef struct {
  Digits reg, lane;
} Runs;

static Runs runs_along(const Layout *instruction, Direction axis, int size, int run) {
  int lanes = digits_size_along(&instruction->lane, axis);
  Runs runs = {0};
  digits_add(&runs.reg, run, axis, 1);
  digits_add(&runs.reg, size / (run * lanes), axis, run * lanes);
  digits_add(&runs.lane, lanes, axis, run);
  return runs;
}

/* One wave's part of an axis that several share. */
static Runs part_along(const Layout *instruction, Direction axis, int part, int run, int unit, int waves) {
  if (waves == 1 || !is_round_robin(part))
    return runs_along(instruction, axis, part, run);
  Runs runs = runs_along(instruction, axis, unit, run);
  digits_add(&runs.reg, part / unit, axis, unit * waves);
  return runs;
}

static Runs result_columns(const Split *split) {
  return part_along(&split->shape->result, COLUMN, split->columns, split->run, split->unit, split->column_waves);
}

static Runs own_depth(const Split *split, const Layout *instruction, Direction axis) {
  return part_along(instruction, axis, split->depth, split->depth_run, split->depth_unit, split->depth_waves);
}

/* The instruction's lanes, with the tile's digits in the place of its own along one axis. */
static Digits substitute(Digits lanes, Direction axis, Digits replacement) {
  Digits digits = {0};
  for (const Digit *digit = lanes.at; digit < lanes.at + lanes.count; digit++) {
    if (digit->axis == axis)
      digits_append(&digits, digits_take(&replacement, digit->size));
    else
      digits_add(&digits, digit->size, digit->axis, digit->step);
  }
  return digits;
}

/* Of the result, or of the left factor, which waves in the same rows share. */
static Layout row_layout(const Split *split, const Layout *instruction, Runs columns, Digits waves) {
  Layout layout = {.reg = columns.reg, .lane = substitute(instruction->lane, COLUMN, columns.lane), .wave = waves};
  int rows = split->shape->rows;
  digits_add(&layout.reg, split->rows / rows, ROW, rows * (is_round_robin(split->rows) ? split->row_waves : 1));
  return layout;
}

/* Each bit of the instruction's column picks either a lane or a register of the result, and so a column of the tile. */
static Layout right_layout(const Split *split) {
  const MmaShape *shape = split->shape;
  Runs result = result_columns(split), down = own_depth(split, &shape->right, ROW);
  Digits columns = {0};
  for (int bit = 1; bit < shape->columns; bit *= 2) {
    bool picks_lane = digits_index(&shape->result.lane, (Point){{0, bit}});
    digits_append(&columns, digits_take(picks_lane ? &result.lane : &result.reg, 2));
  }
  Layout layout = {.reg = down.reg,
                   .lane = substitute(substitute(shape->right.lane, ROW, down.lane), COLUMN, columns),
                   .wave = wave_digits(split, NOWHERE, COLUMN, ROW)};
  digits_append(&layout.reg, result.reg);
  return layout;
}

static int waves_for(int tiles, int waves) { return (tiles & -tiles) < waves ? tiles & -tiles : waves; }

static int run_for(int size, int lanes, int bits) {
  int run = WIDEST_ACCESS_BITS / bits;
  return size % (run * lanes) && (bits == 16 || lanes > 2) ? run / 2 : run;
}

/* Both halves of the wave get all of the depth that the halves of `factor` share. */
static Layout whole_depth(Layout factor, const MmaShape *shape, Direction depth) {
  Layout whole = {.reg = digits_take(&factor.reg, digits_size(&shape->left.reg)), .wave = factor.wave};
  for (const Digit *digit = factor.lane.at; digit < factor.lane.at + factor.lane.count; digit++) {
    if (digit->axis == depth)
      digits_add(&whole.reg, digit->size, depth, digit->step);
    digits_add(&whole.lane, digit->size, digit->axis == depth ? NOWHERE : digit->axis, digit->step);
  }
  digits_append(&whole.reg, factor.reg);
  return whole;
}

static bool is_held_through_loop(Val factor, Op op) {
  if (!definition(factor).ptr)
    return false;
  Op home = mlirOperationGetParentOperation(definition(factor));
  for (op = mlirOperationGetParentOperation(op); op.ptr != home.ptr; op = mlirOperationGetParentOperation(op))
    if (op_is(op, "scf.for"))
      return true;
  return false;
}

/* Reading or holding a whole factor saves completing it. One that a product feeds must stay as that leaves it. */
static bool is_kept_whole(const Target *target, const Schedule *schedule, Op op, int index) {
  Val factor = operand(op, index);
  if (is_int8_type(element_of(factor)))
    return amd_chip(target)->complete_factor;
  return amd_chip(target)->complete_factor && bits_of(element_of(factor)) == 16 &&
         (!is_tile(factor) || (!amd_schedule(schedule).halved && is_held_through_loop(factor, op)));
}

MmaLayouts amd_mma_layouts(Builder *b, const Target *target, const Schedule *schedule, Op op) {
  const MmaShape *shape = mma_for(b, target, schedule, op)->shape;
  int rows = rows_of(result(op, 0)), columns = columns_of(result(op, 0)), waves = schedule->waves;
  int depth = product_depth(op), bits = bits_of(element_of(operand(op, 0)));
  int lanes = digits_size_along(&shape->result.lane, COLUMN);
  int run = run_for(columns, lanes, bits), depth_run = run_for(depth, lanes, bits);
  int unit = run * lanes < shape->columns ? shape->columns : run * lanes;
  if (rows % shape->rows || columns % unit || depth % (depth_run * lanes) || waves & (waves - 1))
    refuse_schedule(b, "rows must be a multiple of mma, keys a multiple of %d, and waves a power of two",
                    bits == 16 ? shape->columns : unit);
  /* A transposing read of bytes needs eight neighbouring lanes on neighbouring columns. */
  bool plain_order = bits == 8 && !has(op, "transposed") && amd_chip(target)->transposing_reads;
  Split split = {.shape = shape,
                 .run = plain_order ? shape->result.reg.at[0].size : run,
                 .depth_run = depth_run,
                 .unit = unit,
                 .depth_unit = depth_run * lanes < shape->depth ? shape->depth : depth_run * lanes,
                 .row_waves = waves_for(rows / shape->rows, waves)};
  split.column_waves = waves_for(columns / unit, waves / split.row_waves);
  int idle = waves / split.row_waves / split.column_waves;
  bool splits_depth = amd_schedule(schedule).split_depth && has(op, "exchange") && !schedule->stagger;
  split.depth_waves = splits_depth && depth % split.depth_unit == 0 ? waves_for(depth / split.depth_unit, idle) : 1;
  split.spare_waves = idle / split.depth_waves;
  split.depth = depth / split.depth_waves;
  split.rows = rows / split.row_waves;
  split.columns = columns / split.column_waves;
  Layout left = row_layout(&split, &shape->left, own_depth(&split, &shape->left, COLUMN),
                           wave_digits(&split, ROW, NOWHERE, COLUMN));
  Layout right = right_layout(&split);
  left = is_kept_whole(target, schedule, op, 0) ? whole_depth(left, shape, COLUMN) : left;
  right = is_kept_whole(target, schedule, op, 1) ? whole_depth(right, shape, ROW) : right;
  return (MmaLayouts){
      .result = row_layout(&split, &shape->result, result_columns(&split), wave_digits(&split, ROW, COLUMN, NOWHERE)),
      .factors = {{.layout = has(op, "left_transposed") ? layout_transpose(left) : left},
                  {.layout = has(op, "transposed") ? layout_transpose(right) : right}}};
}
