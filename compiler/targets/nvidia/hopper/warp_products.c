/* Products by mma.sync, for a workgroup of one warp. Both factors are in registers, so a tile may have just 16 rows,
 * and FP8 is widened on its way from the slot, with no second pass through shared memory.
 *
 * ldmatrix gives each lane a word of each row: two elements, or four of FP8. So along the axis that an FP8 factor is
 * stored by, a lane holds runs of four, and the instruction's depth or columns stand for those. */
#include "compiler/targets/nvidia/hopper/hopper.h"

enum { DEPTH = 16, COLUMNS = 8 };

static bool is_widened_fp8(Val factor) {
  while (op_is(definition(factor), "tile.cast"))
    factor = operand(definition(factor), 0);
  return is_quantised_type(element_of(factor));
}

static int depth_run(Op op) { return is_widened_fp8(operand(op, 1)) && has(op, "transposed") ? 4 : 2; }
static int column_run(Op op) { return is_widened_fp8(operand(op, 1)) && !has(op, "transposed") ? 4 : 2; }

/* ---- Layouts ---- */

/* Four lanes share a row. */
static Layout rows_in_runs(int rows, int columns, int run) {
  Layout layout = {.reg = DIGITS({run, COLUMN, 1}, {2, ROW, 8}), .lane = DIGITS({4, COLUMN, run}, {8, ROW, 1})};
  digits_add(&layout.reg, columns / (4 * run), COLUMN, 4 * run);
  digits_add(&layout.reg, rows / WARP_ROWS, ROW, WARP_ROWS);
  return layout;
}

/* What a transposing ldmatrix makes of FP8: two rows of two columns. */
static Layout rows_in_squares(int rows, int columns) {
  Layout layout = {.reg = DIGITS({2, ROW, 1}, {2, COLUMN, 1}, {2, ROW, 8}),
                   .lane = DIGITS({4, ROW, 2}, {8, COLUMN, 2})};
  digits_add(&layout.reg, columns / CHUNK_BYTES, COLUMN, CHUNK_BYTES);
  digits_add(&layout.reg, rows / WARP_ROWS, ROW, WARP_ROWS);
  return layout;
}

MmaLayouts warp_mma_layouts(Builder *b, const Schedule *schedule, Op op) {
  int rows = rows_of(result(op, 0)), columns = columns_of(result(op, 0)), depth = product_depth(op);
  if (schedule->waves != 1)
    refuse_schedule(b, "mma=16 needs waves=1");
  if (rows % WARP_ROWS || columns % (2 * COLUMNS) || depth % DEPTH)
    refuse_schedule(b, "rows and keys must be multiples of 16");
  Layout left = rows_in_runs(rows, depth, depth_run(op)), right = rows_in_runs(columns, depth, depth_run(op));
  if (!has(op, "transposed"))
    right = column_run(op) == 4 ? rows_in_squares(depth, columns) : layout_transpose(right);
  return (MmaLayouts){
      .result = rows_in_runs(rows, columns, column_run(op)),
      .factors = {{.layout = has(op, "left_transposed") ? layout_transpose(left) : left}, {.layout = right}}};
}

/* ---- Reading FP8 ---- */

bool read_fp8_squares(Lowering *l, Op op) {
  Builder *b = l->b;
  Val value = result(op, 0);
  int rows = rows_of(value), columns = columns_of(value);
  if (!is_quantised_type(element_of(value)) || rows % WARP_ROWS || columns % (2 * CHUNK_BYTES))
    return false;
  bool transposes = same_type(type_of(value), with_layout(b, value, rows_in_squares(rows, columns)));
  if (!transposes && !same_type(type_of(value), with_layout(b, value, rows_in_runs(rows, columns, 4))))
    return false;
  SlotLayout slot = slot_layout_of(b, operand(op, 0));
  Lanes *tile = lanes_for(l, value);
  Layout addresses = {.reg = DIGITS({16, NOWHERE, 0}), .lane = DIGITS({WARP_ROWS, ROW, 1}, {2, COLUMN, CHUNK_BYTES})};
  Digits squares = tile->layout.reg;
  digits_take(&squares, 16);
  digits_append(&addresses.reg, squares);
  Val offset = slot_thread_offset(l, &slot, &addresses);
  for (int first = 0; first < tile->count; first += 16) {
    Val address = slot_address(l, &slot, &addresses, scalar_of(l, operand(op, 0)), offset, first);
    Val words = load_square(b, address, transposes);
    for (int word = 0; word < 4; word++) {
      int at = first + 4 * word, order[] = {at, at + 1 + transposes, at + 2 - transposes, at + 3};
      lanes_unpack(tile, order, 0, 4, struct_member(b, words, b->i32, word));
    }
  }
  return true;
}

/* ---- Multiplying ---- */

static int register_at(const Lanes *tile, bool is_transposed, int row, int column) {
  return digits_index(&tile->layout.reg, is_transposed ? (Point){{column, row}} : (Point){{row, column}});
}

/* Two elements along the depth, in a matrix whose rows are those of the left factor or the columns of the right. */
static Val pair_at(Lowering *l, const Mma *mma, const Lanes *tile, bool is_transposed, int row, int depth) {
  int order[] = {register_at(tile, is_transposed, row, depth), register_at(tile, is_transposed, row, depth + 1)};
  return ll_bitcast(l->b, lanes_pack(l, tile, order, 0, 2), ir_type(l->b, mma->operand_type));
}

void lower_warp_mma(Lowering *l, Op op) {
  Builder *b = l->b;
  const Mma *mma = mma_for(b, l->target, &l->schedule, op);
  const Lanes *left = lanes_of(l, operand(op, 0)), *right = lanes_of(l, operand(op, 1));
  Lanes *sums = lanes_for(l, result(op, 0));
  for (int i = 0; i < sums->count; i++)
    lanes_set(sums, i, operand_count(op) == 3 ? lanes_get(l, lanes_of(l, operand(op, 2)), i) : ir_f32(b, 0));
  int second_pair = depth_run(op) == 2 ? DEPTH / 2 : 2, next_column = column_run(op) / 2;
  for (int depth = 0; depth < product_depth(op); depth += DEPTH) {
    for (int row = 0; row < rows_of(result(op, 0)); row += WARP_ROWS) {
      for (int n = 0; n < columns_of(result(op, 0)) / COLUMNS; n++) {
        int column = n / next_column * next_column * COLUMNS + n % next_column, places[4];
        Val in[10];
        for (int i = 0; i < 4; i++)
          in[i] = pair_at(l, mma, left, has(op, "left_transposed"), row + i % 2 * 8, depth + i / 2 * second_pair);
        for (int i = 0; i < 2; i++)
          in[4 + i] = pair_at(l, mma, right, !has(op, "transposed"), column, depth + i * second_pair);
        for (int i = 0; i < 4; i++) {
          places[i] = register_at(sums, false, row + i / 2 * 8, column + i % 2 * next_column);
          in[6 + i] = lanes_get(l, sums, places[i]);
        }
        Val found = nvvm_call(b, mma->name, struct_of(b, b->f32, 4), in, COUNT(in));
        for (int i = 0; i < 4; i++)
          lanes_set(sums, places[i], struct_member(b, found, b->f32, i));
      }
    }
  }
}
