/* Where forward attention's operands come from, and where its results go. */
#include "compiler/algorithms/rows/rows.h"
#include "compiler/algorithms/common/dropout.h"
#include "compiler/algorithms/forward/forward.h"
#include "compiler/ir/functions.h"
#include "compiler/targets/target.h"

#include <math.h>

RowSet tile_rows(const Forward *f, Val count, int columns) {
  Builder *b = f->b;
  Rows queries = f->pairs.sides[QUERIES];
  Val start_place = ir_sub(b, f->pairs.sides[KEYS].length, queries.length), none = ir_i32(b, -1);
  RowRange range = {f->pairs.batch, f->pairs.head, queries.start, count, start_place};
  RowSet rows = rows_at(b, &f->pairs.scalars, range, f->q_idx, columns);
  if (f->heads * f->tokens < f->schedule.rows)
    rows.token = MAP(b, ir_select(b, ir_compare(b, x[0], CMP_LT, ir_i32(b, f->heads * f->tokens)), x[1], none),
                     t_iota(b, f->schedule.rows, 1), rows.token);
  return rows;
}

/* A sequence that has a whole axis counts its rows by the tensor's own size, so that a target sees that none is hidden.
 */
Val side_view(const Forward *f, Val tensor, Side side, Val part, Val count) {
  bool is_whole = !is_packed(f->op) && !has_pages(f->op) && same(count, f->pairs.sides[side].room);
  count = is_whole ? t_param(f->b, f->b->i32, t_size_formula(f->b, tensor, 1)) : count;
  return sequence_view(&f->pairs, tensor, side, side == KEYS ? f->item.kv_head : f->pairs.head, part, count);
}

int forward_width(const Forward *f, int factor, int columns) {
  return mma_width(f->b, target_of(f->b, f->module), &f->kernel, element_of(operand(f->op, factor)), columns,
                   factor == K);
}

/* Each row is scaled by a power of two, so fp16 holds every bit of all but its least elements. */
static Queries in_fp16(Builder *b, Val q) {
  enum { MOST_DOUBLINGS = 126 };
  Val wide = t_widen(b, q), peaks = t_reduce(b, "max", MAP(b, ir_abs(b, x[0]), wide), 1, NO_TILE);
  Val scales = MAP(b, ir_fp16_scale(b, x[0], MOST_DOUBLINGS), peaks);
  Val scaled = MAP(b, ir_mul(b, x[0], x[1]), wide, scales);
  Queries queries = {t_cast(b, scaled, mlirF16TypeGet(b->context), "nearest-even", false)};
  queries.units = MAP(b, ir_div(b, ir_f32(b, 1), x[0]), scales);
  return queries;
}

/* That many columns of a graph value from `first` on, in a tile of `width`. */
static Val query_columns(const Forward *f, Val q, int first, int columns, int width, bool may_fetch) {
  Builder *b = f->b;
  Val length = f->pairs.sides[QUERIES].length;
  if (!is_row_op(definition(q)) && !mixes_rows(f) && columns == columns_of(q)) {
    Val view = side_view(f, tensor_of(b, q), QUERIES, NO_TILE, length);
    return (may_fetch ? t_fetch : t_load)(b, view, f->item.first_row, f->schedule.rows, width);
  }
  RowSet rows = tile_rows(f, length, width);
  rows.first_column = first ? ir_i32(b, first) : NO_TILE;
  rows.column_step = first;
  Val tile = rows_read(&rows, q);
  if (width == columns || first + columns == columns_of(q))
    return tile;
  Val wide = t_widen(b, tile), column = t_iota(b, 1, width);
  Val kept = MAP(b, ir_keep_if(b, ir_compare(b, x[1], CMP_LT, ir_i32(b, columns)), x[0]), wide, column);
  return t_cast(b, kept, element_of(tile), "truncate", false);
}

static Val as_factor(const Forward *f, Val tile, bool is_shared) {
  Builder *b = f->b;
  if (f->schedule.to_bf16)
    tile = t_cast(b, t_widen(b, tile), mlirBF16TypeGet(b->context), "truncate", false);
  return is_shared && is_tile(tile) ? t_write(b, tile) : tile;
}

Queries forward_queries(const Forward *f, Val scale) {
  Val q = operand(f->op, Q), rope = input_of(f->op, ROLE_Q_ROPE);
  if (quantises(f)) {
    Queries queries = quantise_queries(f, query_columns(f, q, 0, columns_of(q), f->stored->depth, false), scale);
    queries.factor = as_factor(f, queries.factor, f->schedule.shared_q);
    return queries;
  }
  bool converts = f->schedule.to_fp16 && mlirTypeIsABF16(element_of(q));
  bool may_fetch = f->schedule.shared_q && !converts && !f->schedule.to_bf16;
  int columns = is_latent(f->op) ? columns_of(result(f->op, 0)) : columns_of(q);
  Val tile =
      query_columns(f, q, 0, columns, is_latent(f->op) ? f->value_width : forward_width(f, K, columns), may_fetch);
  Queries queries = converts ? in_fp16(f->b, tile) : (Queries){tile};
  queries.factor = as_factor(f, queries.factor, f->schedule.shared_q);
  if (has_query_descales(f->op)) /* and so they are not converted */
    queries.units = query_descales(f, tile_rows(f, f->pairs.sides[QUERIES].length, 1).token);
  int rest = rope.ptr ? columns_of(rope) : columns_of(q) - columns;
  if (!rest)
    return queries;
  tile = query_columns(f, rope.ptr ? rope : q, rope.ptr ? 0 : columns, rest, forward_width(f, K, rest), may_fetch);
  queries.rope = as_factor(f, tile, f->schedule.shared_q || f->schedule.shared_rope);
  return queries;
}

Val own_columns(const Forward *f, Val tensor) {
  return f->part.ptr ? t_both_ends(f->b, tensor, f->value_width) : tensor;
}

/* Of split keys, the first share takes the sinks. */
Val sink_logits(const Forward *f) {
  Builder *b = f->b;
  Val sinks = tensor_of(b, input_of(f->op, ROLE_SINKS));
  Val counts = f->item.split.ptr ? ir_compare(b, f->item.split, CMP_EQ, ir_i32(b, 0)) : ir_bool(b, true);
  return MAP(b, ir_select(b, counts, t_element(b, sinks, x, 1), ir_f32(b, -INFINITY)),
             t_as_tile(b, f->pairs.head, f->schedule.rows, 1));
}

static Val unless_zero(Builder *b, Val tested, Val value) {
  return ir_select(b, ir_compare(b, tested, CMP_EQ, ir_f32(b, 0)), ir_f32(b, 0), value);
}

static Merged normalise(const Forward *f, Partial partial, Val offsets) {
  Builder *b = f->b;
  Rows queries = f->pairs.sides[QUERIES];
  softmax_finish(&f->softmax, &partial);
  if (offsets.ptr && f->softmax.factor.ptr)
    softmax_add_offsets(&f->softmax, &partial, offsets);
  Val fade = has_input(f->op, ROLE_SINKS) ? softmax_add_logits(&f->softmax, &partial, sink_logits(f)) : NO_TILE;
  if (!same(queries.length, queries.room)) { /* padding was computed like the last query */
    Val is_query = MAP(b, ir_compare(b, x[0], CMP_LT, queries.length), f->q_idx), zero = ir_f32(b, 0);
    partial.sum = MAP(b, ir_select(b, x[1], x[0], zero), partial.sum, is_query);
    partial.top = MAP(b, ir_select(b, x[1], x[0], zero), partial.top, is_query);
    partial.out = MAP(b, ir_select(b, x[1], x[0], zero), partial.out, is_query);
  }
  partial.sum = t_scaled(b, partial.sum, nan_if_faulty(&f->pairs, NO_TILE));
  Val v_descale = forward_descale(f, ROLE_V_DESCALE), out_descale = forward_descale(f, ROLE_OUT_DESCALE);
  Val factor = v_descale.ptr ? v_descale : ir_f32(b, 1);
  factor = out_descale.ptr ? ir_div(b, factor, out_descale) : factor;
  factor = has_dropout(f->op) ? ir_mul(b, factor, dropout_factor(&f->pairs)) : factor;
  Val shares = MAP(b, ir_div(b, factor, x[0]), partial.sum);
  if (fade.ptr)
    shares = MAP(b, ir_mul(b, x[0], x[1]), shares, fade);
  shares = MAP(b, unless_zero(b, x[0], x[1]), partial.sum, shares);
  Merged results = {MAP(b, ir_mul(b, x[0], x[1]), partial.out, shares)};
  if (quantises(f) && is_fp8_type(f->stored->weights)) {
    Val units = channel_fact(f->stored, &f->pairs, f->item.kv_head, VALUE_UNIT, f->value_width);
    results.out = MAP(b, ir_mul(b, x[0], x[1]), results.out, units);
  }
  results.lse = softmax_lse(&f->softmax, &partial);
  if (partial.rounded_sum.ptr)
    results.correction = MAP(b, unless_zero(b, x[1], ir_div(b, x[0], x[1])), partial.sum, partial.rounded_sum);
  return results;
}

static Merged corrected(Builder *b, Merged results) {
  if (results.correction.ptr)
    results.out = MAP(b, ir_mul(b, x[0], x[1]), results.out, results.correction);
  results.correction = NO_TILE;
  return results;
}

static RowSet result_rows(const Forward *f, Val count) {
  RowSet rows = tile_rows(f, count, f->value_width);
  rows.column_step = columns_of(result(f->op, 0)) - f->value_width;
  rows.first_column = f->part.ptr ? ir_times(f->b, f->part, rows.column_step) : NO_TILE;
  return rows;
}

static void store_own_rows(const Forward *f, Val value, Val tile) {
  Val room = f->pairs.sides[QUERIES].room;
  t_store(f->b, side_view(f, own_columns(f, tensor_of(f->b, value)), QUERIES, f->part, room), f->item.first_row, tile);
}

static void store_split(const Forward *f, Merged results) {
  Builder *b = f->b;
  Val room = f->pairs.sides[QUERIES].room, heads = t_param(b, b->i32, side_size(b, f->op, QUERIES, -2));
  Val first = ir_add(b, f->item.first_partial, ir_mul(b, f->item.split, ir_mul(b, f->item.split_tokens, heads)));
  RowSet rows = result_rows(f, room);
  Val row = MAP(b, ir_add(b, ir_add(b, first, ir_mul(b, x[0], heads)), x[1]), f->q_idx, t_as_tile(b, rows.head, 1, 1));
  rows.head = ir_i32(b, 0);
  rows.token = MAP(b, ir_select(b, ir_compare(b, x[0], CMP_LT, rows.head), x[0], x[1]), rows.token, row);
  results = corrected(b, results);
  rows_store(&rows, t_open(b, f->partials.outs), results.out);
  store_lse(&rows, results.lse, t_open(b, f->partials.lses), NO_TILE);
}

static void store_whole(const Forward *f, Merged results) {
  Builder *b = f->b;
  Rows queries = f->pairs.sides[QUERIES];
  Val out = result(f->op, 0), lse = result(f->op, 1);
  const char *rounding = text_attribute(f->op, "rounding");
  if (!residual_of(out).ptr)
    results = corrected(b, results);
  if (mixes_rows(f)) {
    RowSet rows = result_rows(f, queries.room);
    store_merged(&rows, results, out, lse, rounding);
    return;
  }
  if (has_later_row_ops(out)) {
    RowSet rows = result_rows(f, queries.length);
    results.out = rows_finish(&rows, out, results.out);
  }
  Val rounded = t_cast(b, results.out, element_of(out), rounding, false);
  store_own_rows(f, out, rounded);
  if (residual_of(out).ptr)
    store_own_rows(f, residual_of(out), rounding_residual(b, results, rounded, residual_of(out)));
  if (has_two_terms(lse)) {
    RowSet rows = result_rows(f, queries.room);
    store_lse(&rows, results.lse, tensor_of(b, lse), NO_TILE);
  } else {
    Val view = statistics_view(&f->pairs, tensor_of(b, lse));
    t_store(b, view, f->item.first_row, lse_sum(b, results.lse));
  }
}

void forward_store(const Forward *f, Partial partial, Val offsets) {
  Builder *b = f->b;
  Merged results = normalise(f, partial, offsets);
  Val is_whole = f->item.splits.ptr ? ir_compare(b, f->item.splits, CMP_EQ, ir_i32(b, 1)) : ir_bool(b, true);
  IR_IF(b, is_whole, NULL, 0)
    store_whole(f, results);
  if (f->item.splits.ptr)
    IR_IF(b, ir_not(b, is_whole), NULL, 0)
      store_split(f, results);
}
