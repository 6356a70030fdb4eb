/* Forward attention with an online softmax: one workgroup takes a tile of queries through its visible key blocks. */
#include "compiler/algorithms/algorithms.h"
#include "compiler/target.h"
#include "dialect/dialects.h"

#include <float.h>
#include <math.h>

enum { BATCH, LENGTH, HEAD, CHANNEL }; /* the axes of q, k, v and the output */
enum { MASK_REGION, SPAN_REGION };

typedef struct {
  Builder *b;
  Op op;
  Schedule schedule;
  int row_lanes;
  Map scalars;
  Val batch, head, kv_head, first_row, q_len, kv_len;
  /* A score in log2 units is `factor` x `sign` x q.k. With a positive factor, the largest product is the largest score;
   * the sign is applied off the hot path, as it is nearly always 1. */
  Val factor, sign;
} Forward;

/* What the keys so far add up to. `sum` and `out` are scaled by 2^-top, and `sum` has a column for each lane. */
typedef struct {
  Val top, sum, out;
} Partial;

typedef struct {
  Val begin, end;
} Span;

static bool has_region(const Forward *f, int region) { return body(f->op, region).ptr != NULL; }

static void evaluate(const Forward *f, int region, Val q_idx, Val kv_idx, Val *yielded) {
  Val pair[PAIR_ARGUMENTS] = {[PAIR_BATCH] = f->batch, [PAIR_HEAD] = f->head,   [PAIR_Q_IDX] = q_idx,
                              [PAIR_KV_IDX] = kv_idx,  [PAIR_Q_LEN] = f->q_len, [PAIR_KV_LEN] = f->kv_len};
  ir_inline(f->b, body(f->op, region), pair, &f->scalars, yielded);
}

/* The keys that a row of the tile may see. Rows past the last query act like it. */
static Span span_of(const Forward *f, Val row) {
  Builder *b = f->b;
  Val zero = ir_i32(b, 0), bounds[] = {zero, f->kv_len};
  if (!has_region(f, SPAN_REGION))
    return (Span){bounds[0], bounds[1]};
  evaluate(f, SPAN_REGION, ir_min(b, ir_add(b, f->first_row, row), ir_plus(b, f->q_len, -1)), zero, bounds);
  return (Span){same(bounds[0], zero) ? zero : ir_clamp(b, bounds[0], zero, f->kv_len),
                ir_clamp(b, bounds[1], zero, f->kv_len)};
}

static Val masked(const Forward *f, Val visible, Val score) {
  return ir_select(f->b, visible, score, ir_f32(f->b, -INFINITY));
}

/* Hides the keys outside each row's span; `begins` is absent if they are all 0. Most blocks have none to hide. */
static Val apply_span(const Forward *f, Val scores, Val first_key, Val begins, Val ends) {
  Builder *b = f->b;
  Val next_key = ir_plus(b, first_key, f->schedule.keys);
  Val partial = t_any(
      b, begins.ptr ? MAP(b, ir_or(b, ir_compare(b, x[0], CMP_LT, next_key), ir_compare(b, x[1], CMP_GT, first_key)),
                          ends, begins)
                    : MAP(b, ir_compare(b, x[0], CMP_LT, next_key), ends));
  Val has_sign = ir_compare(b, f->sign, CMP_NE, ir_f32(b, 1));
  WHEN(b, ir_or(b, partial, has_sign), &scores) {
    WHEN(b, has_sign, &scores)
      scores = MAP(b, ir_mul(b, x[0], f->sign), scores);
    Val column = t_iota(b, 1, f->schedule.keys);
    Val end = MAP(b, ir_sub(b, x[0], first_key), ends);
    scores = MAP(b, masked(f, ir_compare(b, x[1], CMP_LT, x[2]), x[0]), scores, column, end);
    if (begins.ptr) {
      Val begin = MAP(b, ir_sub(b, x[0], first_key), begins);
      scores = MAP(b, masked(f, ir_compare(b, x[1], CMP_GE, x[2]), x[0]), scores, column, begin);
    }
  }
  return scores;
}

static Val mask_at(const Forward *f, Val q_idx, Val kv_idx) {
  Val visible;
  evaluate(f, MASK_REGION, q_idx, kv_idx, &visible);
  return visible;
}

/* Applies what the span could not express. */
static Val apply_mask(const Forward *f, Val scores, Val first_key) {
  Builder *b = f->b;
  if (!has_region(f, MASK_REGION))
    return scores;
  Val q_idx = MAP(b, ir_add(b, f->first_row, x[0]), t_iota(b, f->schedule.rows, 1));
  Val kv_idx = MAP(b, ir_add(b, first_key, x[0]), t_iota(b, 1, f->schedule.keys));
  return MAP(b, masked(f, mask_at(f, x[1], x[2]), x[0]), scores, q_idx, kv_idx);
}

static Partial attend(const Forward *f, Val q, Val keys, Val values) {
  Builder *b = f->b;
  int rows = f->schedule.rows, block = f->schedule.keys, lanes = f->row_lanes;
  Val zero = ir_i32(b, 0), row = t_iota(b, rows, 1);
  Val begin = span_of(f, zero).begin, end = span_of(f, ir_i32(b, rows - 1)).end;
  Val begins = same(begin, zero) ? NO_TILE : MAP(b, span_of(f, x[0]).begin, row);
  Val ends = MAP(b, span_of(f, x[0]).end, row);
  Val blocks = ir_div(b, ir_plus(b, ir_max(b, ir_sub(b, end, begin), zero), block - 1), ir_i32(b, block));

  Val top = t_fill(b, ir_f32(b, -FLT_MAX), rows, 1); /* finite, so that a row without keys gives no NaN */
  Val sum = t_fill(b, ir_f32(b, 0), rows, lanes);
  Val out = t_fill(b, ir_f32(b, 0), rows, columns_of(values));
  SWEEP(b, zero, blocks, &top, &sum, &out) {
    Val first_key = ir_add(b, begin, ir_times(b, sweep.index, block));
    t_step(b, "k");
    Val k = t_fetch(b, keys, first_key, block, columns_of(keys));
    t_step(b, "v");
    Val v = t_fetch(b, values, first_key, block, columns_of(values));

    t_step(b, "qk");
    Val scores = t_mma_transposed(b, q, k, NO_TILE);
    t_step(b, "mask");
    scores = apply_mask(f, apply_span(f, scores, first_key, begins, ends), first_key);

    /* Any `top` near the true maximum gives the same result, so a lazy schedule lets it lag and seldom rescales. */
    t_step(b, "max");
    Val peak = MAP(b, ir_mul(b, x[0], f->factor), t_reduce(b, "max", scores, lanes, NO_TILE));
    Val grown = ir_bool(b, true), fade = t_fill(b, ir_f32(b, 1), rows, 1);
    if (f->schedule.lazy)
      grown = t_any(b, MAP(b, ir_compare(b, ir_sub(b, x[0], x[1]), CMP_GT, ir_f32(b, f->schedule.lazy)), peak, top));
    WHEN(b, grown, &top, &fade, &sum) {
      Val raised = t_reduce(b, "max", peak, 1, top);
      fade = MAP(b, ir_exp2(b, ir_sub(b, x[0], x[1])), top, raised);
      top = raised;
      sum = MAP(b, ir_mul(b, x[0], x[1]), sum, fade);
    }
    t_step(b, "shift");
    Val exponents = MAP(b, ir_fma(b, x[0], f->factor, ir_negate(b, x[1])), scores, top);
    t_step(b, "rescale");
    WHEN(b, grown, &out)
      out = MAP(b, ir_mul(b, x[0], x[1]), out, fade);

    t_step(b, "exp");
    Val weights = MAP(b, ir_exp2(b, x[0]), exponents);
    t_step(b, "sum");
    sum = t_reduce(b, "sum", weights, lanes, sum);
    t_step(b, "round"); /* a NaN reaches the result through the sum */
    weights = t_cast(b, weights, element_of(values), text_attribute(f->op, "rounding"), true);
    t_step(b, "pv");
    out = t_mma(b, weights, v, out);
  }
  return (Partial){top, sum, out};
}

/* The tile's rows of q or of the output. */
static Val query_view(const Forward *f, Val tensor) {
  Val zero = ir_i32(f->b, 0);
  return t_view(f->b, tensor_of(f->b, tensor), LIST(Val, f->batch, zero, f->head, zero), LENGTH, f->q_len);
}

static Val key_view(const Forward *f, Val tensor) {
  Val zero = ir_i32(f->b, 0);
  return t_view(f->b, tensor_of(f->b, tensor), LIST(Val, f->batch, zero, f->kv_head, zero), LENGTH, f->kv_len);
}

static void store_results(const Forward *f, Partial partial) {
  Builder *b = f->b;
  Val zero = ir_f32(b, 0), sum = t_reduce(b, "sum", partial.sum, 1, NO_TILE);
  Val inverse = MAP(b, ir_select(b, ir_compare(b, x[0], CMP_EQ, zero), zero, ir_div(b, ir_f32(b, 1), x[0])), sum);
  Val out = MAP(b, ir_mul(b, x[0], x[1]), partial.out, inverse);
  t_store(b, query_view(f, result(f->op, 0)), f->first_row,
          t_cast(b, out, element_of(result(f->op, 0)), text_attribute(f->op, "rounding"), false));

  /* A launch that leaves the LSE out gives it no rows. */
  Val lse = tensor_of(b, result(f->op, 1)), rows = t_param(b, b->i32, t_size_formula(lse, 2));
  t_store(b, t_view(b, lse, LIST(Val, f->batch, f->head, ir_i32(b, 0)), 2, rows), f->first_row,
          MAP(b, ir_mul(b, ir_add(b, x[0], ir_log2(b, x[1])), ir_f32(b, M_LN2)), partial.top, sum));
}

/* A unit is one KV head of one sample. Consecutive workgroups take turns on `spread` units, which on a chip of that
 * many dies keeps each unit in one die's cache. Within a unit the last query tiles, which see most, go first. */
static void begin_work(Forward *f) {
  Builder *b = f->b;
  const char *q = tensor_name(b, operand(f->op, 0)), *k = tensor_name(b, operand(f->op, 1));
  int group = int_attribute(f->op, "group"), rows = f->schedule.rows,
      dies = f->schedule.spread ? f->schedule.spread : 1;
  const char *q_len = ir_format(b, "%s.size%d", q, LENGTH), *kv_heads = ir_format(b, "%s.size%d", k, HEAD);
  const char *tiles = ir_format(b, "ceil_div(%s, %d)", q_len, rows);
  const char *units = ir_format(b, "%s.size%d * %s", q, BATCH, kv_heads);
  const char *spread =
      ir_format(b, "(%s %% %d ? %s : %d)", units, dies, has_region(f, SPAN_REGION) ? units : "1", dies);
  const char *grid[] = {spread, ir_format(b, "%s * %d", tiles, group), ir_format(b, "%s / %s", units, spread)};
  begin_kernel(b, f->op, "attention_forward", grid, &f->scalars);

  Val unit = ir_add(b, ir_mul(b, t_work(b, 2), t_param(b, b->i32, spread)), t_work(b, 0));
  Val heads = t_param(b, b->i32, kv_heads), turn = t_work(b, 1);
  f->batch = ir_div(b, unit, heads);
  f->kv_head = ir_sub(b, unit, ir_mul(b, f->batch, heads));
  f->head = ir_add(b, ir_times(b, f->kv_head, group), ir_rem(b, turn, ir_i32(b, group)));
  Val last_tile = t_param(b, b->i32, ir_format(b, "%s - 1", tiles));
  f->first_row = ir_times(b, ir_sub(b, last_tile, ir_div(b, turn, ir_i32(b, group))), rows);
  f->q_len = t_param(b, b->i32, q_len);
  f->kv_len = t_param(b, b->i32, ir_format(b, "%s.size%d", k, LENGTH));
}

static void split_scale(Forward *f) {
  Builder *b = f->b;
  Val zero = ir_f32(b, 0), one = ir_f32(b, 1);
  Val scale = ir_mul(b, mapped(&f->scalars, operand(f->op, 3)), ir_f32(b, M_LOG2E));
  Val is_zero = ir_compare(b, scale, CMP_EQ, zero);
  f->factor = ir_select(b, is_zero, one, VAL(b, "math.absf", b->f32, IN(scale)));
  f->sign = ir_select(b, is_zero, zero, ir_select(b, ir_compare(b, scale, CMP_GT, zero), one, ir_f32(b, -1)));
}

void build_forward(Builder *b, Op module, Op attention) {
  Forward f = {b, attention, schedule_of(b, attention)};
  f.row_lanes = target_of(b, module)->vendor->row_lanes(&f.schedule);
  begin_work(&f);
  split_scale(&f);
  Val queries = query_view(&f, operand(attention, 0));
  Val q = (f.schedule.shared_q ? t_fetch : t_load)(b, queries, f.first_row, f.schedule.rows, columns_of(queries));
  Val keys = key_view(&f, operand(attention, 1)), values = key_view(&f, operand(attention, 2));
  store_results(&f, attend(&f, q, keys, values));
}
