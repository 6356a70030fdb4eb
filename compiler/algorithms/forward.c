/* Forward attention with an online softmax: one workgroup takes a tile of queries through its visible key blocks. */
#include "compiler/algorithms/blocks.h"
#include "compiler/algorithms/dropout.h"
#include "compiler/algorithms/rows.h"
#include "compiler/ir/functions.h"
#include "compiler/target.h"

#include <float.h>
#include <math.h>

/* Tiles are wider than an odd head size, and their spare columns are zeros. Values wider than WIDEST_VALUES are shared
 * between two workgroups, which both compute the scores. */
enum { WIDTH_STEP = 32, WIDEST_VALUES = 256 };

typedef struct {
  Builder *b;
  Op op;
  Schedule schedule;
  int row_lanes, value_width;
  Pairs pairs;
  Temporary lists;
  Val kv_head, sample, tile, first_row;
  Val part; /* of the values' columns; null unless they are shared */
  /* Without a score region, a score in log2 units is `factor` x `sign` x q.k. With a positive factor, the largest
   * product is the largest score; the sign is applied off the hot path, as it is nearly always 1. With one, scores stay
   * in natural units, where even the lowest finite one is exact, and these two are null. */
  Val factor, sign;
} Forward;

/* What the keys so far add up to. `sum` and `out` are divided by the power of `top`, and `sum` has a column for each
 * lane. */
typedef struct {
  Val top, sum, out;
} Partial;

static int padded(int width) { return (width + WIDTH_STEP - 1) / WIDTH_STEP * WIDTH_STEP; }
static Val scale_of(const Forward *f) { return mapped(&f->pairs.scalars, operand(f->op, 3)); }

/* A difference of scores in log2 units. */
static Val doublings(const Forward *f, Val x, Val y) {
  Val difference = ir_sub(f->b, x, y);
  return f->factor.ptr ? difference : ir_mul(f->b, difference, ir_f32(f->b, M_LOG2E));
}

static Val finish_scores(const Forward *f, const KeyBlocks *blocks, const KeyBlock *block, Val scores) {
  Builder *b = f->b;
  if (!f->factor.ptr)
    scores = change_scores(blocks, block, MAP(b, ir_mul(b, x[0], scale_of(f)), scores));
  Val is_partial = may_hide_pairs(blocks, block);
  Val has_sign = f->sign.ptr ? ir_compare(b, f->sign, CMP_NE, ir_f32(b, 1)) : ir_bool(b, false);
  WHEN(b, ir_or(b, is_partial, has_sign), &scores) {
    if (f->sign.ptr)
      WHEN(b, has_sign, &scores)
        scores = MAP(b, ir_mul(b, x[0], f->sign), scores);
    scores = hide_pairs(blocks, block, scores);
  }
  return scores;
}

static Partial attend(const Forward *f, Val q, Val keys, Val values, Partial so_far) {
  Builder *b = f->b;
  int rows = f->schedule.rows, width = f->schedule.keys, lanes = f->row_lanes;
  KeyBlocks blocks = plan_key_blocks(&f->pairs, f->lists, f->sample, f->tile, f->first_row, rows, width);
  Val top = so_far.top, sum = so_far.sum, out = so_far.out;
  SWEEP(b, ir_i32(b, 0), blocks.count, &top, &sum, &out) {
    KeyBlock block = key_block(&blocks, sweep.index);
    t_step(b, "k");
    Val k = t_fetch(b, keys, block.first_key, width, columns_of(q));
    t_step(b, "v");
    Val v = t_fetch(b, seen_rows(&blocks, &block, values), block.first_key, width, f->value_width);

    t_step(b, "qk");
    Val scores = t_mma_transposed(b, q, k, NO_TILE);
    t_step(b, "mask");
    scores = finish_scores(f, &blocks, &block, scores);

    /* Any `top` near the true maximum gives the same result, so a lazy schedule lets it lag and seldom rescales. */
    t_step(b, "max");
    Val peak = t_reduce(b, "max", scores, lanes, NO_TILE);
    if (f->factor.ptr)
      peak = MAP(b, ir_mul(b, x[0], f->factor), peak);
    Val grown = ir_bool(b, true), fade = t_fill(b, ir_f32(b, 1), rows, 1);
    if (f->schedule.lazy)
      grown = t_any(b, MAP(b, ir_compare(b, doublings(f, x[0], x[1]), CMP_GT, ir_f32(b, f->schedule.lazy)), peak, top));
    WHEN(b, grown, &top, &fade, &sum) {
      Val raised = t_reduce(b, "max", peak, 1, top);
      fade = MAP(b, ir_exp2(b, doublings(f, x[0], x[1])), top, raised);
      top = raised;
      sum = MAP(b, ir_mul(b, x[0], x[1]), sum, fade);
    }
    t_step(b, "shift");
    Val exponents =
        MAP(b, f->factor.ptr ? ir_fma(b, x[0], f->factor, ir_negate(b, x[1])) : doublings(f, x[0], x[1]), scores, top);
    t_step(b, "rescale");
    WHEN(b, grown, &out)
      out = MAP(b, ir_mul(b, x[0], x[1]), out, fade);

    t_step(b, "exp");
    Val weights = MAP(b, ir_exp2(b, x[0]), exponents);
    t_step(b, "sum");
    sum = t_reduce(b, "sum", weights, lanes, sum);
    t_step(b, "round"); /* a NaN reaches the result through the sum */
    if (has_dropout(f->op))
      weights = drop_pairs(&f->pairs, (Patch){QUERIES, {f->first_row, block.first_key}, {rows, width}}, weights);
    weights = t_cast(b, weights, element_of(values), text_attribute(f->op, "rounding"), true);
    t_step(b, "pv");
    out = t_mma(b, weights, v, out);
  }
  return (Partial){top, sum, out};
}

/* The sequence's rows of v or of the output, and this workgroup's columns of them. */
static Val value_view(const Forward *f, Val value, Side side, Val head, Val count) {
  Val tensor = tensor_of(f->b, value);
  return sequence_view(&f->pairs, f->part.ptr ? t_both_ends(f->b, tensor, f->value_width) : tensor, side, head, f->part,
                       count);
}

/* Joins the head's sink logit to the rows' sums, and gives the factor for their outputs so far. */
static Val add_sink(const Forward *f, Val sinks, Val *top, Val *sum) {
  Builder *b = f->b;
  Val sink = t_element(b, tensor_of(b, sinks), &f->pairs.head, 1);
  sink = f->factor.ptr ? ir_mul(b, sink, ir_f32(b, M_LOG2E)) : sink;
  Val raised = MAP(b, ir_max(b, x[0], sink), *top), fade = MAP(b, ir_exp2(b, doublings(f, x[0], x[1])), *top, raised);
  *sum = MAP(b, ir_fma(b, x[0], x[1], ir_exp2(b, doublings(f, sink, x[2]))), *sum, fade, raised);
  *top = raised;
  return fade;
}

static RowSet query_rows(const Forward *f, int columns) {
  Rows queries = f->pairs.sides[QUERIES];
  Val start_place = ir_sub(f->b, f->pairs.sides[KEYS].length, queries.length);
  RowRange range = {f->pairs.batch, f->pairs.head, queries.start, queries.length, start_place};
  return rows_in_range(f->b, &f->pairs.scalars, range, f->first_row, f->schedule.rows, columns);
}

static Val load_queries(const Forward *f) {
  Val q = operand(f->op, 0), length = f->pairs.sides[QUERIES].length;
  int columns = padded(columns_of(q));
  if (is_step(definition(q))) {
    RowSet rows = query_rows(f, columns);
    return f->schedule.shared_q ? t_stash(f->b, rows_read(&rows, q)) : rows_read(&rows, q);
  }
  Val view = sequence_view(&f->pairs, tensor_of(f->b, q), QUERIES, f->pairs.head, NO_TILE, length);
  return (f->schedule.shared_q ? t_fetch : t_load)(f->b, view, f->first_row, f->schedule.rows, columns);
}

static Val gate_output(const Forward *f, Val out) {
  if (!has_later_steps(result(f->op, 0)))
    return out;
  RowSet rows = query_rows(f, f->value_width);
  rows.column_step = columns_of(result(f->op, 0)) - f->value_width;
  rows.first_column = f->part.ptr ? ir_times(f->b, f->part, rows.column_step) : NO_TILE;
  return rows_finish(&rows, result(f->op, 0), out);
}

static void store_results(const Forward *f, Partial partial) {
  Builder *b = f->b;
  Rows queries = f->pairs.sides[QUERIES];
  Val zero = ir_f32(b, 0), top = partial.top, sum = t_reduce(b, "sum", partial.sum, 1, NO_TILE);
  Val sinks = extra_operand(f->op, "sinks"), fade = sinks.ptr ? add_sink(f, sinks, &top, &sum) : NO_TILE;
  Val out = partial.out;
  if (!same(queries.length, queries.room)) { /* padding was computed like the last query */
    Val is_query = MAP(b, ir_compare(b, x[0], CMP_LT, queries.length), indices_from(b, f->first_row, rows_of(out), 1));
    sum = MAP(b, ir_select(b, x[1], x[0], zero), sum, is_query);
    top = MAP(b, ir_select(b, x[1], x[0], zero), top, is_query);
    out = MAP(b, ir_select(b, x[1], x[0], zero), out, is_query);
  }
  Val inverse = MAP(b, ir_select(b, ir_compare(b, x[0], CMP_EQ, zero), zero, ir_div(b, ir_f32(b, 1), x[0])), sum);
  if (has_dropout(f->op))
    inverse = MAP(b, ir_mul(b, x[0], dropout_factor(&f->pairs)), inverse);
  if (fade.ptr)
    inverse = MAP(b, ir_select(b, ir_compare(b, x[0], CMP_EQ, zero), zero, ir_mul(b, x[0], x[1])), inverse, fade);
  out = gate_output(f, MAP(b, ir_mul(b, x[0], x[1]), out, inverse));
  Val view = value_view(f, result(f->op, 0), QUERIES, f->pairs.head, queries.room);
  t_store(b, view, f->first_row, t_cast(b, out, element_of(view), text_attribute(f->op, "rounding"), false));

  Val ln2 = ir_f32(b, M_LN2);
  Val lse =
      MAP(b, f->factor.ptr ? ir_mul(b, ir_add(b, x[0], ir_log2(b, x[1])), ln2) : ir_fma(b, ir_log2(b, x[1]), ln2, x[0]),
          top, sum);
  t_store(b, statistics_view(&f->pairs, tensor_of(b, result(f->op, 1))), f->first_row, lse);
}

/* A unit is one KV head of one sample. Consecutive workgroups take turns on `spread` units, which on a chip of that
 * many dies keeps each unit in one die's cache. Within a unit the last query tiles, which see most, go first. */
static void begin_work(Forward *f, int parts) {
  Builder *b = f->b;
  int group = int_attribute(f->op, "group"), rows = f->schedule.rows,
      dies = f->schedule.spread ? f->schedule.spread : 1;
  const char *kv_heads = side_size(b, f->op, KEYS, -2), *tiles = tile_count(b, f->op, QUERIES, rows);
  const char *units = ir_format(b, "%s * %s", sample_count(b, f->op), kv_heads);
  const char *spread =
      ir_format(b, "(%s %% %d ? %s : %d)", units, dies, has_region(f->op, SPAN_REGION) ? units : "1", dies);
  const char *grid[] = {spread, ir_format(b, "%s * %d", tiles, group * parts), ir_format(b, "%s / %s", units, spread)};
  begin_kernel(b, f->op, "attention_forward", grid, &f->pairs.scalars);

  Val unit = ir_add(b, ir_mul(b, t_work(b, 2), t_param(b, b->i32, spread)), t_work(b, 0));
  Val heads = t_param(b, b->i32, kv_heads), turn = t_work(b, 1);
  f->sample = ir_div(b, unit, heads);
  f->kv_head = ir_sub(b, unit, ir_mul(b, f->sample, heads));
  f->pairs.head = ir_add(b, ir_times(b, f->kv_head, group), ir_rem(b, turn, ir_i32(b, group)));
  turn = ir_div(b, turn, ir_i32(b, group));
  f->part = parts > 1 ? ir_rem(b, turn, ir_i32(b, parts)) : NO_TILE;
  Val last_tile = t_param(b, b->i32, ir_format(b, "%s - 1", tiles));
  f->tile = ir_sub(b, last_tile, ir_div(b, turn, ir_i32(b, parts)));
  f->first_row = find_sequence(&f->pairs, QUERIES, rows, f->sample, f->tile);
}

static void split_scale(Forward *f) {
  Builder *b = f->b;
  Val zero = ir_f32(b, 0), one = ir_f32(b, 1), scale = ir_mul(b, scale_of(f), ir_f32(b, M_LOG2E));
  Val is_zero = ir_compare(b, scale, CMP_EQ, zero);
  f->factor = ir_select(b, is_zero, one, ir_abs(b, scale));
  f->sign = ir_select(b, is_zero, zero, ir_select(b, ir_compare(b, scale, CMP_GT, zero), one, ir_f32(b, -1)));
}

void build_forward(Builder *b, Op module, Op attention) {
  Forward f = {b, attention, schedule_of(b, attention), .pairs = {b, attention}};
  int rows = f.schedule.rows, columns = columns_of(operand(attention, 2)), parts = columns > WIDEST_VALUES ? 2 : 1;
  f.row_lanes = target_of(b, module)->vendor->row_lanes(&f.schedule);
  f.value_width = padded((columns + parts - 1) / parts);
  f.lists = build_block_lists(b, module, attention, rows, f.schedule.keys);
  begin_work(&f, parts);
  if (!has_region(attention, SCORE_REGION))
    split_scale(&f);

  Val q = load_queries(&f), kv_len = f.pairs.sides[KEYS].length;
  Val keys = sequence_view(&f.pairs, tensor_of(b, operand(attention, 1)), KEYS, f.kv_head, NO_TILE, kv_len);
  Val values = value_view(&f, operand(attention, 2), KEYS, f.kv_head, kv_len);
  Partial partial = {t_fill(b, ir_f32(b, -FLT_MAX), rows, 1)}; /* finite, so that a row without keys gives no NaN */
  partial.sum = t_fill(b, ir_f32(b, 0), rows, f.row_lanes);
  partial.out = t_fill(b, ir_f32(b, 0), rows, f.value_width);
  IR_IF(b, has_pairs(&f.pairs, QUERIES, f.first_row), CHANGING(&partial.top, &partial.sum, &partial.out))
    partial = attend(&f, q, keys, values, partial);
  store_results(&f, partial);
}
