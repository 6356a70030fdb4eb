/* The backward pass of attention. With P = exp(S - LSE) computed again, and dS = P x (dO.V - delta) x the score's
 * slope:
 *
 *     dV = sum of P dO      dK = scale x sum of dS Q      dQ = scale x sum of dS K
 *
 * A workgroup holds a tile of one side and sweeps the other's blocks. Its scores have a row for each of its own rows,
 * so P and dS feed the sums for those rows from registers. One that holds keys may also add to dQ atomically. */
#include "compiler/algorithms/backward.h"

#include "compiler/algorithms/dropout.h"
#include "compiler/ir/derivative.h"
#include "compiler/ir/functions.h"
#include "compiler/target.h"

#include <math.h>

typedef struct {
  const Backward *pass;
  Side side; /* that it holds */
  Schedule schedule;
  bool gives[3]; /* by DQ, DK and DV; one that gives none sums the deltas */
  Temporary lists;
  Pairs pairs;
  int rows;
  Val sample, kv_head, tile, first_row;
} Sweeper;

/* ---- One block's pairs ---- */

/* P is the power of the first, and dS and dbias are P times the others. Those that a kernel has no use for are null. */
enum { EXPONENTS, SCORE_SHARES, BIAS_SHARES, TERMS };

typedef struct {
  Val at[TERMS];
  Val kept; /* dropout's factor for each weight, or null */
} Terms;

static Val patch_indices(Builder *b, Patch patch, Side side) {
  return MAP(b, ir_add(b, patch.firsts[side], x[0]), patch_iota(b, patch, side));
}

static Val times_slope(Builder *b, Val tile, Val slope) {
  return ir_is_one(slope) ? tile : MAP(b, ir_mul(b, x[0], x[1]), tile, t_as_tile(b, slope, 1, 1));
}

static Val in_registers(Builder *b, Val matrix) { return is_tile(matrix) ? matrix : t_read(b, matrix); }

/* From q.k and dO.V. A statistic in a slot is read as late as it can be, to spare registers. */
static Terms find_terms(const Sweeper *s, const Pairs *pairs, const Staged *score, Patch patch, Val products, Val dp,
                        const Val statistics[STATISTICS]) {
  Builder *b = pairs->b;
  Val scale = mapped(&pairs->scalars, operand(pairs->op, 3)), log2e = ir_f32(b, M_LOG2E);
  Val changed[TERMS] = {[SCORE_SHARES] = ir_f32(b, 1)};
  Val shifts = in_registers(b, statistics[SHIFTS]);
  Terms terms = {0};
  if (score->block.ptr) {
    Val scores = MAP(b, ir_mul(b, x[0], scale), products);
    finish_region_into(pairs, score, patch_indices(b, patch, QUERIES), patch_indices(b, patch, KEYS), scores, changed);
    terms.at[EXPONENTS] =
        MAP(b, ir_mul(b, ir_add(b, x[1], x[2]), log2e), scores, t_as_tile(b, changed[EXPONENTS], 1, 1), shifts);
  } else {
    Val factor = ir_mul(b, scale, log2e);
    terms.at[EXPONENTS] = MAP(b, ir_fma(b, x[0], factor, x[1]), products, shifts);
  }
  if (has_dropout(pairs->op))
    terms.kept = drop_pairs(pairs, patch, dropout_factor(pairs));
  if (!dp.ptr)
    return terms;
  Val deltas = in_registers(b, statistics[DELTAS]);
  Val shares = terms.kept.ptr ? MAP(b, ir_fma(b, x[0], x[2], ir_negate(b, x[1])), dp, deltas, terms.kept)
                              : MAP(b, ir_sub(b, x[0], x[1]), dp, deltas);
  terms.at[SCORE_SHARES] = s->gives[DQ] || s->gives[DK] ? times_slope(b, shares, changed[SCORE_SHARES]) : shares;
  if (changed[BIAS_SHARES].ptr && s->gives[DK])
    terms.at[BIAS_SHARES] = times_slope(b, shares, changed[BIAS_SHARES]);
  return terms;
}

static Scope begin_hiding(Builder *b, Val is_partial, Terms *terms) {
  int count = 0;
  while (count < TERMS && terms->at[count].ptr)
    count++;
  return t_when_begin(b, is_partial, ir_variables(b, terms->at, count), count);
}

/* A hidden pair's share may be NaN, so a weight of zero is not enough. */
static void hide_terms(Builder *b, Terms *terms, Val visible) {
  for (int i = 0; i < TERMS && terms->at[i].ptr; i++)
    terms->at[i] = MAP(b, ir_select(b, x[1], x[0], ir_f32(b, i == EXPONENTS ? -INFINITY : 0)), terms->at[i], visible);
}

/* `weights` times `shares`, if any, as a factor of a product. A NaN reaches dQ and dK through delta. */
static Val as_factor(const Pairs *pairs, Val weights, Val shares) {
  Builder *b = pairs->b;
  if (shares.ptr)
    weights = MAP(b, ir_mul(b, x[0], x[1]), weights, shares);
  return t_cast(b, weights, element_of(operand(pairs->op, 0)), text_attribute(pairs->op, "rounding"), true);
}

static void add_to_dbias(const Pairs *pairs, Patch patch, Val weights, Val shares) {
  Builder *b = pairs->b;
  Val dbias = tensor_of(b, further_gradient(pairs->op, "bias"));
  Val all[] = {pairs->batch, pairs->head, patch_indices(b, patch, QUERIES), patch_indices(b, patch, KEYS)};
  Val *indices = all + COUNT(all) - rank_of(dbias);
  for (int axis = 0; axis < rank_of(dbias) && !has(pairs->op, "deterministic"); axis++) {
    Val varies = t_param(b, b->i32, ir_format(b, "%s > 1", t_size_formula(dbias, axis))), index = indices[axis];
    indices[axis] = is_tile(index) ? MAP(b, ir_mul(b, x[0], varies), index) : ir_mul(b, index, varies);
  }
  t_scatter_add(b, dbias, indices, rank_of(dbias), MAP(b, ir_mul(b, x[0], x[1]), weights, shares));
}

/* ---- Rows ---- */

static Val rows_view(const Pairs *pairs, Val tensor, Side side, Val head) {
  return sequence_view(pairs, tensor, side, head, NO_TILE, pairs->sides[side].length);
}

static Val hold_rows(const Sweeper *s, Val tensor, Val head, bool in_slot) {
  Val view = rows_view(&s->pairs, tensor, s->side, head);
  return (in_slot ? t_fetch : t_load)(s->pass->b, view, s->first_row, s->rows, tile_width(tensor));
}

/* A key that no query sees may hold anything, and 0 x NaN would spoil dQ. One that is seen has spoilt the LSE. */
static Val hold_finite_keys(const Sweeper *s) {
  Builder *b = s->pass->b;
  Op op = s->pass->op;
  Val keys = tensor_of(b, operand(op, 1));
  if (!s->gives[DQ] || !(has_region(op, MASK_REGION) || has_region(op, SPAN_REGION)))
    return hold_rows(s, keys, s->kv_head, s->schedule.shared_q);
  Val k = t_widen(b, hold_rows(s, keys, s->kv_head, false)), infinity = ir_f32(b, INFINITY);
  k = MAP(b, ir_select(b, ir_compare(b, ir_abs(b, x[0]), CMP_LT, infinity), x[0], ir_f32(b, 0)), k);
  k = t_cast(b, k, element_of(operand(op, 1)), "truncate", true);
  return s->schedule.shared_q ? t_stash(b, k) : k;
}

/* ---- Holding keys ---- */

static void sweep_queries(const Sweeper *s, Val k, Val v, Val sums[3]) {
  const Backward *pass = s->pass;
  Builder *b = pass->b;
  Val k_for_dq = k; /* its second layout comes cheaper from a slot than from device memory */
  if (s->gives[DQ] && is_tile(k) && s->schedule.direct) { /* schedules that copy directly have room for it */
    Val slot = t_stash(b, k);
    k = t_read(b, slot);
    k_for_dq = t_read(b, slot);
  }
  int queries = pass->queries;
  QueryBlocks blocks =
      plan_query_blocks(pass, &s->pairs, s->lists, (Val[]){s->sample, s->kv_head, s->tile}, s->first_row, s->rows);
  if (s->gives[DQ] && s->schedule.balance) /* it changes the order of the sums, which only this mode allows */
    keep_in_step(&blocks);
  Staged score = stage_region(&blocks.pairs, SCORE_REGION, NO_TILE, blocks.kv_idx);
  Val all_q = q_factor(pass), all_dout = dout_factor(pass);
  Val first_block = first_tile_of(&s->pairs, QUERIES, queries);
  int count = s->gives[DK] + s->gives[DV], last_statistic = s->gives[DK] ? DELTAS : SHIFTS;
  bool names_statistics = schedule_has(&s->schedule, "statistics");
  bool fetches_statistics = names_statistics && s->schedule.direct && queries % 32 == 0;
  IR_SCOPE(b, sweep,
           t_sweep_begin(b, ir_i32(b, 0), blocks.count, ir_variables(b, sums + DV - s->gives[DK], count), count)) {
    QueryBlock block = query_block(&blocks, sweep.index);
    const Pairs *pairs = &block.pairs;
    Patch patch = {KEYS, {block.first_query, s->first_row}, {queries, s->rows}};
    Val number = ir_add(b, first_block, block.number), statistics[STATISTICS];
    t_step(b, "a");
    Val q = t_fetch(b, rows_view(pairs, all_q, QUERIES, pairs->head), block.first_query, queries, columns_of(k));
    t_step(b, "b");
    Val dout =
        t_fetch(b, rows_view(pairs, all_dout, QUERIES, pairs->head), block.first_query, queries, tile_width(all_dout));
    t_step(b, names_statistics ? "statistics" : "lse");
    Val view = head_view(b, pass->statistics, s->sample, pairs->head);
    for (int which = SHIFTS; which <= last_statistic; which++) {
      Val row = ir_plus(b, ir_times(b, number, STATISTICS), which);
      statistics[which] = (fetches_statistics ? t_fetch : t_load)(b, view, row, 1, queries);
    }

    t_step(b, "qk");
    Val products = t_mma_transposed(b, k, q, NO_TILE);
    t_step(b, "dp");
    Val dp = s->gives[DK] ? t_mma_transposed(b, v, dout, NO_TILE) : NO_TILE;
    t_step(b, "mask");
    Terms terms = find_terms(s, pairs, &score, patch, products, dp, statistics);
    IR_SCOPE(b, branch, begin_hiding(b, block.is_partial, &terms))
    hide_terms(b, &terms, visible_pairs(&blocks, &block));
    t_step(b, "exp");
    Val weights = MAP(b, ir_exp2(b, x[0]), terms.at[EXPONENTS]);
    Val p = s->gives[DV] ? as_factor(pairs, weights, terms.kept) : NO_TILE;
    t_step(b, "ds");
    Val ds = s->gives[DK] ? as_factor(pairs, weights, terms.at[SCORE_SHARES]) : NO_TILE;
    if (terms.at[BIAS_SHARES].ptr)
      add_to_dbias(pairs, patch, weights, terms.at[BIAS_SHARES]);

    t_step(b, s->gives[DK] ? "dv" : "dk");
    if (s->gives[DV])
      sums[DV] = t_mma(b, p, dout, sums[DV]);
    t_step(b, "dk");
    if (s->gives[DK])
      sums[DK] = t_mma(b, ds, q, sums[DK]);
    if (s->gives[DQ]) { /* transposed, so that neighbouring lanes add to neighbouring addresses */
      t_step(b, "stash");
      Val shared_ds = t_stash(b, ds);
      t_step(b, "dq");
      Val dq = t_transposed_mma(b, k_for_dq, shared_ds, NO_TILE);
      t_step(b, "add");
      t_accumulate(b, head_view(b, pass->sums, s->sample, pairs->head), ir_times(b, number, queries),
                   t_transpose(b, dq));
    }
  }
}

static void hold_keys(const Sweeper *s) {
  Builder *b = s->pass->b;
  Op op = s->pass->op;
  Val k = hold_finite_keys(s), sums[3];
  Val v = s->gives[DK] ? hold_rows(s, tensor_of(b, operand(op, 2)), s->kv_head, s->schedule.shared_q > 1) : NO_TILE;
  int first = DV - s->gives[DK], count = s->gives[DK] + s->gives[DV];
  for (int which = first; which < first + count; which++)
    sums[which] = t_fill(b, ir_f32(b, 0), s->rows, tile_width(operand(op, which)));
  IR_IF(b, has_pairs(&s->pairs, KEYS, s->first_row), ir_variables(b, sums + first, count), count)
    sweep_queries(s, k, v, sums);
  for (int which = first; which < first + count; which++)
    store_gradient(&s->pairs, which, s->kv_head, s->first_row, sums[which]);
}

/* ---- Holding queries ---- */

/* `sums` is dQ, or else each query's sums of P x dO.V and of P. */
static void sweep_keys(const Sweeper *s, Val q, Val dout, Val q_idx, Val *sums, int count) {
  const Pairs *pairs = &s->pairs;
  Builder *b = pairs->b;
  int keys = s->schedule.keys;
  Val statistics[] = {gather_statistic(s->pass, pairs, s->sample, q_idx, SHIFTS),
                      s->gives[DQ] ? gather_statistic(s->pass, pairs, s->sample, q_idx, DELTAS)
                                   : t_fill(b, ir_f32(b, 0), s->rows, 1)};
  KeyBlocks blocks = plan_key_blocks(pairs, s->lists, s->sample, s->tile, s->first_row, s->rows, keys);
  Val all_k = rows_view(pairs, tensor_of(b, operand(pairs->op, 1)), KEYS, s->kv_head);
  Val all_v = rows_view(pairs, tensor_of(b, operand(pairs->op, 2)), KEYS, s->kv_head);
  IR_SCOPE(b, sweep, t_sweep_begin(b, ir_i32(b, 0), blocks.count, ir_variables(b, sums, count), count)) {
    KeyBlock block = key_block(&blocks, sweep.index);
    Patch patch = {QUERIES, {s->first_row, block.first_key}, {s->rows, keys}};
    t_step(b, "a");
    Val k = t_fetch(b, seen_rows(&blocks, &block, all_k), block.first_key, keys, columns_of(q));
    t_step(b, "b");
    Val v = t_fetch(b, all_v, block.first_key, keys, columns_of(dout));

    t_step(b, "qk");
    Val products = t_mma_transposed(b, q, k, NO_TILE);
    t_step(b, "dp");
    Val dp = t_mma_transposed(b, dout, v, NO_TILE);
    t_step(b, "mask");
    Terms terms = find_terms(s, pairs, &blocks.score, patch, products, dp, statistics);
    IR_SCOPE(b, branch, begin_hiding(b, may_hide_pairs(&blocks, &block), &terms)) {
      Val zero = ir_f32(b, 0), marks = hide_pairs(&blocks, &block, t_fill(b, zero, s->rows, keys));
      hide_terms(b, &terms, MAP(b, ir_compare(b, x[0], CMP_EQ, zero), marks));
    }
    t_step(b, "exp");
    Val weights = MAP(b, ir_exp2(b, x[0]), terms.at[EXPONENTS]);
    t_step(b, "ds");
    if (s->gives[DQ]) {
      Val ds = as_factor(pairs, weights, terms.at[SCORE_SHARES]);
      t_step(b, "dq");
      sums[0] = t_mma(b, ds, k, sums[0]);
    } else {
      Val shares = MAP(b, ir_mul(b, x[0], x[1]), weights, terms.at[SCORE_SHARES]);
      sums[0] = t_reduce(b, "sum", shares, columns_of(sums[0]), sums[0]);
      sums[1] = t_reduce(b, "sum", weights, columns_of(sums[1]), sums[1]);
    }
  }
}

static void hold_queries(const Sweeper *s) {
  const Pairs *pairs = &s->pairs;
  Builder *b = pairs->b;
  Val q = hold_rows(s, q_factor(s->pass), pairs->head, s->schedule.shared_q), zero = ir_f32(b, 0);
  Val dout = hold_rows(s, dout_factor(s->pass), pairs->head, s->schedule.shared_q > 1), sums[2];
  int count = s->gives[DQ] ? 1 : 2, lanes = target_of(b, s->pass->module)->vendor->row_lanes(&s->schedule);
  for (int i = 0; i < count; i++)
    sums[i] = t_fill(b, zero, s->rows, s->gives[DQ] ? columns_of(q) : lanes);
  Val q_idx = indices_from(b, s->first_row, s->rows, 1);
  IR_IF(b, has_pairs(pairs, QUERIES, s->first_row), ir_variables(b, sums, count), count)
    sweep_keys(s, q, dout, q_idx, sums, count);
  if (!s->gives[DQ]) {
    replace_deltas(s->pass, pairs, s->sample, s->first_row, sums[0], sums[1]);
    return;
  }
  Rows queries = pairs->sides[QUERIES];
  if (!same(queries.length, queries.room))
    sums[0] = MAP(b, ir_select(b, ir_compare(b, x[1], CMP_LT, queries.length), x[0], zero), sums[0], q_idx);
  store_gradient(pairs, DQ, pairs->head, s->first_row, sums[0]);
}

/* ---- The kernels ---- */

/* Under a causal mask the first keys and the last queries have most pairs, so those start first. */
static void build_sweeper(Sweeper s, const char *name) {
  Builder *b = s.pass->b;
  Op op = s.pass->op;
  int heads = s.side == QUERIES ? int_attribute(op, "group") : 1;
  s.pairs = (Pairs){b, op};
  s.rows = s.side == QUERIES ? s.schedule.rows : s.schedule.keys;
  const char *tiles = tile_count(b, op, s.side, s.rows);
  Unit unit = begin_unit(&s.pairs, name, &s.schedule, ir_format(b, "%s * %d", tiles, heads));
  s.sample = unit.sample;
  s.kv_head = unit.kv_head;
  s.tile = ir_div(b, unit.turn, ir_i32(b, heads));
  if (s.side == QUERIES) {
    s.pairs.head = ir_add(b, ir_times(b, s.kv_head, heads), ir_rem(b, unit.turn, ir_i32(b, heads)));
    s.tile = ir_sub(b, t_param(b, b->i32, ir_format(b, "%s - 1", tiles)), s.tile);
  }
  s.first_row = find_sequence(&s.pairs, s.side, s.rows, s.sample, s.tile);
  (s.side == QUERIES ? hold_queries : hold_keys)(&s);
}

static Temporary add_temporary(const Backward *pass, int rows_of_block, int columns) {
  Builder *b = pass->b;
  const char *rows = ir_format(b, "%s * %d", tile_count(b, pass->op, QUERIES, pass->queries), rows_of_block);
  return t_temporary(b, pass->module, b->f32,
                     LIST(const char *, sample_count(b, pass->op), side_size(b, pass->op, QUERIES, -2), rows,
                          ir_format(b, "%d", columns)));
}

void build_backward(Builder *b, Op module, Op op) {
  Schedule schedule = schedule_of(b, op);
  bool adds_dq = schedule_has(&schedule, "dq") && !has(op, "deterministic");
  bool joins_dv = schedule_has(&schedule, "dv"), sums_deltas = has(op, "sums_deltas");
  Val dbias = further_gradient(op, "bias"), dsinks = further_gradient(op, "sinks");
  Backward pass = {b, module, op, schedule.rows};
  if (reserve_unnamed(b, module, op))
    ir_set(op, "aligned", attr_flag(b, true));
  Temporary lists = build_query_lists(&pass, schedule.keys);
  pass.statistics = add_temporary(&pass, STATISTICS, pass.queries);
  if (adds_dq)
    pass.sums = add_temporary(&pass, pass.queries, tile_width(operand(op, 0)));
  build_statistics(&pass);
  Sweeper of_keys = {&pass, QUERIES};
  if (!adds_dq || sums_deltas) {
    of_keys.schedule = schedule_parse(b, has(op, "dq_schedule") ? text_attribute(op, "dq_schedule") : "");
    of_keys.lists = build_block_lists(b, module, op, of_keys.schedule.rows, of_keys.schedule.keys);
  }
  if (sums_deltas)
    build_sweeper(of_keys, "attention_backward_deltas");
  if (dsinks.ptr)
    build_dsinks(&pass, dsinks);
  if (dbias.ptr)
    build_clearing(&pass, dbias);

  build_sweeper((Sweeper){&pass, KEYS, schedule, {adds_dq, true, joins_dv}, lists}, "attention_backward");
  if (!joins_dv)
    build_sweeper((Sweeper){&pass, KEYS, schedule, {[DV] = true}, lists}, "attention_backward_dv");
  if (adds_dq) {
    build_dq_rounding(&pass);
    return;
  }
  of_keys.gives[DQ] = true;
  build_sweeper(of_keys, "attention_backward_dq");
}
