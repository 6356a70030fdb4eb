/* The kernels before and after the backward pass's sweeps. */
#include "compiler/algorithms/backward.h"

#include "compiler/ir/functions.h"

#include <float.h>
#include <math.h>

enum { WAVES = 4, SINK_BLOCKS = 16, CLEARED_AT_ONCE = 256 };

Val head_view(Builder *b, Temporary temporary, Val sample, Val head) {
  Val zero = ir_i32(b, 0), tensor = t_open(b, temporary);
  return t_view(b, tensor, LIST(Val, sample, head, zero, zero), 2, t_param(b, b->i32, temporary.sizes[2]));
}

/* The sums of dQ and dK lack the scale. */
void store_gradient(const Pairs *pairs, int which, Val head, Val first_row, Val tile) {
  Builder *b = pairs->b;
  Side side = which == DQ ? QUERIES : KEYS;
  Val view = sequence_view(pairs, tensor_of(b, result(pairs->op, which)), side, head, NO_TILE, pairs->sides[side].room);
  if (which != DV)
    tile = MAP(b, ir_mul(b, x[0], mapped(&pairs->scalars, operand(pairs->op, 3))), tile);
  t_store(b, view, first_row, t_cast(b, tile, element_of(view), text_attribute(pairs->op, "rounding"), false));
}

/* ---- One workgroup for each block of queries ---- */

typedef struct {
  Pairs pairs;
  Val sample, number, first_row;
} Block;

static Block begin_block(const Backward *pass, const char *name) {
  Builder *b = pass->b;
  const char *blocks = tile_count(b, pass->op, QUERIES, pass->queries), *heads = side_size(b, pass->op, QUERIES, -2);
  const char *grid[] = {ir_format(b, "%s * %s * %s", sample_count(b, pass->op), blocks, heads), "1", "1"};
  Block block = {{b, pass->op}};
  begin_plain_pairs(&block.pairs, name, grid, WAVES);
  Val work = t_work(b, 0), head_count = t_param(b, b->i32, heads), block_count = t_param(b, b->i32, blocks);
  block.pairs.head = ir_rem(b, work, head_count);
  work = ir_div(b, work, head_count);
  block.number = ir_rem(b, work, block_count);
  block.sample = ir_div(b, work, block_count);
  block.first_row = find_sequence(&block.pairs, QUERIES, pass->queries, block.sample, block.number);
  return block;
}

static Val load_rows(const Backward *pass, const Block *block, const char *role) {
  const Pairs *pairs = &block->pairs;
  Val tensor = tensor_of(pass->b, extra_operand(pass->op, role));
  Val view = sequence_view(pairs, tensor, QUERIES, pairs->head, NO_TILE, pairs->sides[QUERIES].length);
  return t_widen(pass->b, t_load(pass->b, view, block->first_row, pass->queries, tile_width(tensor)));
}

static Val load_statistic(const Pairs *pairs, const char *role, Val first_row, int count) {
  Val view = statistics_view(pairs, tensor_of(pairs->b, extra_operand(pairs->op, role)));
  return t_load(pairs->b, view, first_row, count, 1);
}

static Val less_dlse(const Pairs *pairs, Val first_row, Val deltas) {
  if (!extra_operand(pairs->op, "dlse").ptr)
    return deltas;
  return MAP(pairs->b, ir_sub(pairs->b, x[0], x[1]), deltas, load_statistic(pairs, "dlse", first_row, rows_of(deltas)));
}

static void store_statistic(const Backward *pass, const Block *block, int which, Val column) {
  Builder *b = pass->b;
  Val row = ir_plus(b, ir_times(b, block->number, STATISTICS), which);
  t_scatter(b, t_open(b, pass->statistics),
            LIST(Val, block->sample, block->pairs.head, row, t_iota(b, pass->queries, 1)), 1, column);
}

static Val units_of(const Backward *pass) { return ir_f32(pass->b, has_region(pass->op, SCORE_REGION) ? 1 : M_LOG2E); }

static Val sees_keys(Builder *b, Val lse, Val q_idx, Val q_len) {
  Val is_finite = ir_compare(b, VAL(b, "math.absf", b->f32, IN(lse)), CMP_NE, ir_f32(b, INFINITY));
  return ir_and(b, is_finite, ir_compare(b, q_idx, CMP_LT, q_len));
}

/* ---- The products' factors ---- */

static Temporary add_factor(const Backward *pass, Val like) {
  Builder *b = pass->b;
  int last = rank_of(like) - 1;
  const char **sizes = NEW(b, const char *, last + 1);
  for (int axis = 0; axis < last; axis++)
    sizes[axis] = ir_format(b, "%s.size%d", tensor_name(b, like), axis);
  sizes[last] = ir_format(b, "%d", columns_of(like));
  return t_temporary(b, pass->module, element_of(operand(pass->op, 0)), sizes, last + 1);
}

Val q_factor(const Backward *pass) {
  return pass->q.address ? t_open(pass->b, pass->q) : tensor_of(pass->b, operand(pass->op, 0));
}

Val dout_factor(const Backward *pass) {
  return pass->dout.address ? t_open(pass->b, pass->dout) : tensor_of(pass->b, extra_operand(pass->op, "dout"));
}

/* Gives the tile as it was stored. */
static Val store_rows(const Block *block, Val tensor, Val tile, const char *rounding) {
  const Pairs *pairs = &block->pairs;
  Val view = sequence_view(pairs, tensor, QUERIES, pairs->head, NO_TILE, pairs->sides[QUERIES].room);
  tile = t_cast(pairs->b, tile, element_of(view), rounding, false);
  t_store(pairs->b, view, block->first_row, tile);
  return tile;
}

static Val sigmoid_of(Builder *b, Val gate) { return ir_div(b, ir_f32(b, 1), ir_sigmoid_divisor(b, gate)); }

/* Gives dout as the products will see it, but before the gate, which `out` holds. Delta must share that rounding, or it
 * would not cancel dP. */
static Val store_dout_factor(const Backward *pass, const Block *block, Val out, Val dout) {
  Builder *b = pass->b;
  if (!extra_operand(pass->op, "out_gate").ptr)
    return t_widen(b, store_rows(block, dout_factor(pass), dout, "nearest-even"));
  Val gate = load_rows(pass, block, "out_gate"), dgate = further_gradient(pass->op, "out_gate");
  if (dgate.ptr)
    store_rows(block, tensor_of(b, dgate),
               MAP(b, ir_mul(b, ir_mul(b, x[0], x[1]), sigmoid_of(b, ir_negate(b, x[2]))), out, dout, gate),
               text_attribute(pass->op, "rounding"));
  Val gated = MAP(b, ir_mul(b, x[0], sigmoid_of(b, x[1])), dout, gate);
  gated = t_widen(b, store_rows(block, dout_factor(pass), gated, "nearest-even"));
  return MAP(b, ir_mul(b, x[0], ir_min(b, ir_sigmoid_divisor(b, x[1]), ir_f32(b, FLT_MAX))), gated, gate);
}

static void store_q_factor(const Backward *pass, const Block *block) {
  Val q = operand(pass->op, 0), length = block->pairs.sides[QUERIES].length;
  RowSet rows = side_rows_from(&block->pairs, QUERIES, length, block->first_row, pass->queries, tile_width(q));
  store_rows(block, q_factor(pass), rows_read(&rows, q), "nearest-even");
}

void build_statistics(Backward *pass) {
  Builder *b = pass->b;
  Val q = operand(pass->op, 0), seed = extra_operand(pass->op, "dout");
  if (is_step(definition(q)))
    pass->q = add_factor(pass, q);
  if (!same_type(element_of(seed), element_of(q)) || extra_operand(pass->op, "out_gate").ptr)
    pass->dout = add_factor(pass, seed);
  Block block = begin_block(pass, "backward_statistics");
  Val out = load_rows(pass, &block, "out"), dout = load_rows(pass, &block, "dout"), zero = ir_f32(b, 0);
  Val lse = load_statistic(&block.pairs, "lse", block.first_row, pass->queries);
  Val q_idx = indices_from(b, block.first_row, pass->queries, 1);
  if (pass->dout.address)
    dout = store_dout_factor(pass, &block, out, dout);
  Val products = MAP(b, ir_mul(b, x[0], x[1]), out, dout);
  Val deltas = less_dlse(&block.pairs, block.first_row, t_reduce(b, "sum", products, 1, NO_TILE));
  Val q_len = block.pairs.sides[QUERIES].length, none = ir_f32(b, -INFINITY);
  Val shifts = MAP(b, ir_negate(b, ir_mul(b, x[0], units_of(pass))), lse);
  store_statistic(pass, &block, SHIFTS,
                  MAP(b, ir_select(b, sees_keys(b, x[1], x[2], q_len), x[0], none), shifts, lse, q_idx));
  store_statistic(pass, &block, DELTAS,
                  MAP(b, ir_select(b, sees_keys(b, x[1], x[2], q_len), x[0], zero), deltas, lse, q_idx));
  if (pass->q.address)
    store_q_factor(pass, &block);
  if (!pass->sums.address)
    return;
  Val sums = head_view(b, pass->sums, block.sample, block.pairs.head);
  t_store(b, sums, ir_times(b, block.number, pass->queries), t_fill(b, zero, pass->queries, columns_of(sums)));
}

void build_dq_rounding(const Backward *pass) {
  Builder *b = pass->b;
  Block block = begin_block(pass, "backward_round_dq");
  Val sums = head_view(b, pass->sums, block.sample, block.pairs.head);
  Val dq = t_load_accumulated(b, sums, ir_times(b, block.number, pass->queries), pass->queries);
  store_gradient(&block.pairs, DQ, block.pairs.head, block.first_row, dq);
}

/* ---- Statistics by query ---- */

/* A sum of weights this close to 1 shows that the launch has all of its query's keys. */
#define MOST_MISSING_WEIGHT 0x1p-9

static Val statistic_rows(const Backward *pass, const Pairs *pairs, Val q_idx, int which) {
  Builder *b = pass->b;
  Val queries = ir_i32(b, pass->queries), first = first_tile_of(pairs, QUERIES, pass->queries);
  return MAP(b, ir_plus(b, ir_times(b, ir_add(b, first, ir_div(b, x[0], queries)), STATISTICS), which), q_idx);
}

static Val statistic_columns(const Backward *pass, Val q_idx) {
  return MAP(pass->b, ir_rem(pass->b, x[0], ir_i32(pass->b, pass->queries)), q_idx);
}

Val gather_statistic(const Backward *pass, const Pairs *pairs, Val sample, Val q_idx, int which) {
  Val rows = statistic_rows(pass, pairs, q_idx, which), columns = statistic_columns(pass, q_idx);
  return t_gather(pass->b, t_open(pass->b, pass->statistics), LIST(Val, sample, pairs->head, rows, columns), 1);
}

/* Past the last block the shifts read as 0, and no weight may become infinite. */
static Val sink_weights(const Backward *pass, Val head, Val shifts) {
  Builder *b = pass->b;
  Val sink = ir_mul(b, t_element(b, tensor_of(b, extra_operand(pass->op, "sinks")), &head, 1), units_of(pass));
  Val to_log2 = ir_f32(b, has_region(pass->op, SCORE_REGION) ? M_LOG2E : 1);
  return MAP(b, ir_exp2(b, ir_min(b, ir_mul(b, ir_add(b, sink, x[0]), to_log2), ir_f32(b, 0))), shifts);
}

/* Ring attention gives a shard of the keys with the `out` and LSE of them all. Then only `out` knows delta. */
void replace_deltas(const Backward *pass, const Pairs *pairs, Val sample, Val first_row, Val shares, Val weights) {
  Builder *b = pass->b;
  int count = rows_of(shares);
  Val q_idx = indices_from(b, first_row, count, 1), total = t_reduce(b, "sum", weights, 1, NO_TILE);
  if (extra_operand(pass->op, "sinks").ptr)
    total = MAP(b, ir_add(b, x[0], x[1]), total,
                sink_weights(pass, pairs->head, gather_statistic(pass, pairs, sample, q_idx, SHIFTS)));
  Val deltas = MAP(b, ir_div(b, x[0], x[1]), t_reduce(b, "sum", shares, 1, NO_TILE), total);
  deltas = less_dlse(pairs, first_row, deltas);
  Val missing = MAP(b, ir_abs(b, ir_sub(b, ir_f32(b, 1), x[0])), total), q_len = pairs->sides[QUERIES].length;
  Val is_whole =
      MAP(b, ir_and(b, ir_compare(b, x[0], CMP_LT, ir_f32(b, MOST_MISSING_WEIGHT)), ir_compare(b, x[1], CMP_LT, q_len)),
          missing, q_idx);
  Val rows = MAP(b, ir_select(b, x[1], x[0], ir_i32(b, -1)), statistic_rows(pass, pairs, q_idx, DELTAS), is_whole);
  t_scatter(b, t_open(b, pass->statistics), LIST(Val, sample, pairs->head, rows, statistic_columns(pass, q_idx)), 1,
            deltas);
}

/* ---- Sinks and the bias ---- */

/* A sink has no value, so its gradient is minus the sum of its weight times each query's delta. */
void build_dsinks(const Backward *pass, Val dsinks) {
  Builder *b = pass->b;
  Pairs pairs = {b, pass->op};
  begin_plain_pairs(&pairs, "backward_sinks", (const char *[]){side_size(b, pass->op, QUERIES, -2), "1", "1"}, 1);
  Val head = t_work(b, 0), zero = ir_i32(b, 0), statistics = t_open(b, pass->statistics);
  Val sums = t_fill(b, ir_f32(b, 0), SINK_BLOCKS, pass->queries), query = t_iota(b, 1, pass->queries);
  Val samples = t_param(b, b->i32, pass->statistics.sizes[0]), rows = t_param(b, b->i32, pass->statistics.sizes[2]);
  IR_SCOPE(b, sample, ir_for_begin(b, zero, samples, CHANGING(&sums)))
  IR_SCOPE(b, loop, ir_strided_for_begin(b, zero, rows, ir_i32(b, STATISTICS * SINK_BLOCKS), CHANGING(&sums))) {
    Val found[STATISTICS];
    for (int which = 0; which < STATISTICS; which++) {
      Val first = ir_plus(b, loop.index, which);
      Val row = MAP(b, ir_add(b, first, ir_times(b, x[0], STATISTICS)), t_iota(b, SINK_BLOCKS, 1));
      found[which] = t_gather(b, statistics, LIST(Val, sample.index, head, row, query), 4);
    }
    Val weights = sink_weights(pass, head, found[SHIFTS]);
    sums = MAP(b, ir_fma(b, ir_negate(b, x[1]), x[2], x[0]), sums, weights, found[DELTAS]);
  }
  Val sum = t_reduce(b, "sum", t_transpose(b, t_reduce(b, "sum", sums, 1, NO_TILE)), 1, NO_TILE);
  t_scatter(b, tensor_of(b, dsinks), &head, 1, 1,
            t_cast(b, sum, element_of(dsinks), text_attribute(pass->op, "rounding"), false));
}

void build_clearing(const Backward *pass, Val value) {
  Builder *b = pass->b;
  int last = rank_of(value) - 1;
  const char *name = tensor_name(b, value), *rows = "1";
  for (int axis = 0; axis < last; axis++)
    rows = ir_format(b, "%s * %s.size%d", rows, name, axis);
  begin_plain_pairs(&(Pairs){b, pass->op}, ir_format(b, "clear_%s", name), (const char *[]){rows, "1", "1"}, 1);
  Val tensor = tensor_of(b, value), rest = t_work(b, 0), *indices = NEW(b, Val, last + 1);
  for (int axis = last - 1; axis >= 0; axis--) {
    Val size = t_param(b, b->i32, t_size_formula(tensor, axis));
    indices[axis] = ir_rem(b, rest, size);
    rest = ir_div(b, rest, size);
  }
  IR_SCOPE(b, loop,
           ir_strided_for_begin(b, ir_i32(b, 0), t_param(b, b->i32, t_size_formula(tensor, last)),
                                ir_i32(b, CLEARED_AT_ONCE), NULL, 0)) {
    indices[last] = indices_from(b, loop.index, CLEARED_AT_ONCE, 1);
    t_scatter(b, tensor, indices, last + 1, 1, t_fill(b, ir_f32(b, 0), CLEARED_AT_ONCE, 1));
  }
}
