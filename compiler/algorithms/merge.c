/* Merging attention's results over parts of the keys: a softmax over the parts' LSEs weighs their outputs. */
#include "compiler/algorithms/rows.h"

#include <float.h>
#include <math.h>

enum {
  SHARE = 8,   /* of each part */
  AT_ONCE = 16 /* stacked parts whose loads overlap */
};

/* `sum` and `out` are scaled by e^-top. */
typedef struct {
  Val top, sum, out;
} Total;

static Total start_total(const RowSet *rows) {
  Builder *b = rows->b;
  Total total = {t_fill(b, ir_f32(b, -FLT_MAX), rows_of(rows->token), 1)}; /* finite, so empty parts give no NaN */
  total.sum = t_fill(b, ir_f32(b, 0), rows_of(rows->token), 1);
  total.out = t_fill(b, ir_f32(b, 0), rows_of(rows->token), rows->columns);
  return total;
}

/* Gives the rank. */
static int lse_indices(const RowSet *rows, Val tensor, Val part, Val indices[4]) {
  int rank = 0;
  if (part.ptr)
    indices[rank++] = part;
  if (rank_of(tensor) - rank == 3)
    indices[rank++] = rows->batch;
  indices[rank++] = rows->head;
  indices[rank++] = rows->token;
  return rank;
}

/* Some libraries mark a row without keys by plus infinity. */
static Val lse_or_nothing(Builder *b, Val lse, Val exists) {
  Val counts = ir_and(b, exists, ir_compare(b, lse, CMP_NE, ir_f32(b, INFINITY)));
  return ir_select(b, counts, lse, ir_f32(b, -INFINITY));
}

static Merged load_part(const RowSet *rows, Val outs, Val lses, Val part) {
  Builder *b = rows->b;
  Val indices[4];
  int rank = lse_indices(rows, lses, part, indices);
  Val lse = t_gather(b, lses, indices, rank, 1);
  return (Merged){rows_load(rows, outs, part), lse};
}

static Val weight_below(Builder *b, Val lse, Val top) {
  Val log2e = ir_f32(b, M_LOG2E);
  return MAP(b, ir_exp2(b, ir_mul(b, ir_sub(b, x[0], x[1]), log2e)), lse, top);
}

static Val add_weighted(Builder *b, Val sum, Val weight, Val value) {
  Val is_empty = ir_compare(b, weight, CMP_EQ, ir_f32(b, 0));
  return ir_select(b, is_empty, sum, ir_fma(b, weight, value, sum));
}

static void add_parts(Builder *b, const Merged *parts, int count, Total *total) {
  Val top = total->top;
  for (int i = 0; i < count; i++)
    top = MAP(b, ir_max(b, x[0], x[1]), top, parts[i].lse);
  Val fade = weight_below(b, total->top, top);
  total->top = top;
  total->sum = MAP(b, ir_mul(b, x[0], x[1]), total->sum, fade);
  total->out = MAP(b, ir_mul(b, x[0], x[1]), total->out, fade);
  for (int i = 0; i < count; i++) {
    Val weight = weight_below(b, parts[i].lse, top), out = t_widen(b, parts[i].out);
    total->sum = MAP(b, ir_add(b, x[0], x[1]), total->sum, weight);
    total->out = MAP(b, add_weighted(b, x[0], x[1], x[2]), total->out, weight, out);
  }
}

static Merged finish_total(Builder *b, Total total) {
  Val zero = ir_f32(b, 0), one = ir_f32(b, 1), ln2 = ir_f32(b, M_LN2);
  Val divisor = MAP(b, ir_select(b, ir_compare(b, x[0], CMP_EQ, zero), one, x[0]), total.sum);
  Merged merged = {MAP(b, ir_div(b, x[0], x[1]), total.out, divisor)};
  merged.lse = MAP(b, ir_fma(b, ir_log2(b, x[0]), ln2, x[1]), total.sum, total.top);
  return merged;
}

Merged merge_stacked(const RowSet *rows, Val outs, Val lses, Val count) {
  Builder *b = rows->b;
  Total total = start_total(rows);
  Val rounds = ir_div(b, ir_plus(b, count, AT_ONCE - 1), ir_i32(b, AT_ONCE));
  IR_SCOPE(b, loop, ir_for_begin(b, ir_i32(b, 0), rounds, CHANGING(&total.top, &total.sum, &total.out))) {
    Merged parts[AT_ONCE];
    Val exists[AT_ONCE];
    for (int i = 0; i < AT_ONCE; i++) {
      Val part = ir_plus(b, ir_times(b, loop.index, AT_ONCE), i);
      exists[i] = ir_compare(b, part, CMP_LT, count);
      parts[i] = load_part(rows, outs, lses, ir_select(b, exists[i], part, ir_i32(b, -1)));
    }
    for (int i = 0; i < AT_ONCE; i++) /* only now, since the first use of a load waits for it */
      parts[i].lse = MAP(b, lse_or_nothing(b, x[0], exists[i]), parts[i].lse);
    add_parts(b, parts, AT_ONCE, &total);
  }
  return finish_total(b, total);
}

static Merged merge_listed(const RowSet *rows, Op merge) {
  Builder *b = rows->b;
  int count = operand_count(merge) / 2;
  Merged *parts = NEW(b, Merged, count);
  for (int i = 0; i < count; i++) {
    Val out = tensor_of(b, operand(merge, 2 * i)), lse = tensor_of(b, operand(merge, 2 * i + 1));
    parts[i] = load_part(rows, out, lse, NO_TILE);
  }
  for (int i = 0; i < count; i++)
    parts[i].lse = MAP(b, lse_or_nothing(b, x[0], ir_bool(b, true)), parts[i].lse);
  Total total = start_total(rows);
  add_parts(b, parts, count, &total);
  return finish_total(b, total);
}

void store_part(const RowSet *rows, Merged results, Val outs, Val lses, Val part) {
  rows_store_part(rows, outs, part, results.out);
  Val indices[4];
  int rank = lse_indices(rows, lses, part, indices);
  t_scatter(rows->b, lses, indices, rank, 1, results.lse);
}

void store_merged(const RowSet *rows, Merged merged, Val out, Val lse, const char *rounding) {
  Builder *b = rows->b;
  if (has_later_steps(out)) /* these rows include padding, whose gate may hold anything */
    merged.out = MAP(b, ir_select(b, ir_compare(b, x[1], CMP_EQ, ir_f32(b, -INFINITY)), ir_f32(b, 0), x[0]),
                     rows_finish(rows, out, merged.out), merged.lse);
  merged.out = t_cast(b, merged.out, element_of(out), rounding, false);
  Val outs = tensor_of(b, out);
  store_part(rows, merged, outs, tensor_of(b, lse), NO_TILE);
}

void build_merge(Builder *b, Op module, Op op) {
  RowSet rows = begin_rows(b, module, op, "merge", result(op, 0), columns_of(result(op, 0)), SHARE);
  Merged merged;
  if (operand_count(op) > 2) {
    merged = merge_listed(&rows, op);
  } else {
    Val outs = tensor_of(b, operand(op, 0)), lses = tensor_of(b, operand(op, 1));
    merged = merge_stacked(&rows, outs, lses, t_param(b, b->i32, t_size_formula(outs, 0)));
  }
  store_merged(&rows, merged, result(op, 0), result(op, 1), text_attribute(op, "rounding"));
}
