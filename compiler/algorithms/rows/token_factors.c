/* The factors of a norm that spans all the heads of a token, which no workgroup of attention holds. A wave takes a few
 * tokens through their heads. */
#include "compiler/algorithms/rows/rows.h"

void build_token_factors(Builder *b, Op module, Op op) {
  Val source = operand(op, 0);
  const char *name = tensor_name(b, source);
  int rank = rank_of(source), columns = padded_columns(columns_of(source));
  int count = rows_for(b, module, ROW_WAVES, ROW_SHARE, columns);
  Formula tiles = FORMULA(b, "ceil_div(_, _)", f_size(b, name, rank - 3), count);
  Formula grid[] = {is_packed_rows(source) ? tiles : FORMULA(b, "_ * _", tiles, f_size(b, name, 0)), f_int(b, 1),
                    f_int(b, 1)};
  reserve_unnamed(b, module, op);
  Map scalars = {0};
  begin_plain_kernel(b, op, ir_format(b, "token_factors_%s", name), grid, ROW_WAVES, &scalars);

  RowSet rows = {b, &scalars, columns, .batch = t_work(b, 0)};
  Val tile = ir_take_digit(b, &rows.batch, t_param(b, b->i32, tiles));
  rows.token = indices_from(b, ir_times(b, tile, count), count, 1);
  Val heads = t_param(b, b->i32, f_size(b, name, rank - 2)), squares = t_fill(b, ir_f32(b, 0), count, columns);
  IR_SCOPE(b, loop, ir_for_begin(b, ir_i32(b, 0), heads, CHANGING(&squares))) {
    rows.head = loop.index;
    squares = MAP(b, ir_fma(b, x[1], x[1], x[0]), squares, t_widen(b, rows_read(&rows, source)));
  }
  Val share = element_share(b, heads, columns_of(source)), epsilon = mapped(&scalars, operand(op, 1));
  Val factors = MAP(b, inverse_root(b, x[0], share, epsilon), t_reduce(b, "sum", squares, 1, NO_TILE));
  IR_SCOPE(b, loop, ir_for_begin(b, ir_i32(b, 0), heads, NULL, 0)) {
    Val indices[] = {rows.batch, rows.token, loop.index, ir_i32(b, 0)};
    t_scatter(b, tensor_of(b, result(op, 0)), indices + COUNT(indices) - rank, rank, 1, factors);
  }
}

Val element_share(Builder *b, Val heads, int columns) {
  Val count = ir_to_f32(b, ir_times(b, heads, columns));
  return ir_div(b, ir_f32(b, 1), count);
}
