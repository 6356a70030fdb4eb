/* One step of the scan. Every tile but the factors from memory is transposed, with a column for each token. */
#include "compiler/algorithms/linear/scan.h"

#include "compiler/ir/functions.h"
#include "compiler/targets/target.h"

#include <math.h>

/* What a chunk brings. With R = v - recall_gate (recalling S), the state becomes state_gate S + update^T (fade R). */
typedef struct {
  Val recalling, queries, values, outputs;
  Halves update;
  Val recall_gate, output_gate, state_gate, fade; /* slots, but for the one gate of a head's state */
  Val slowest_gate;                               /* of the state's */
  Val query_energy;
  Val output_unit, update_scale; /* for fp16 */
  Halves update_units;           /* for fp16 on the way back */
} Chunk;

/* ---- Reading a chunk ---- */

/* In its sequence. */
static Val place_at(const Linear *d, Val step) {
  Builder *b = d->b;
  if (!d->is_reversed.ptr)
    return step;
  return ir_select(b, d->is_reversed, ir_sub(b, ir_plus(b, linear_chunk_count(d, d->token_count), -1), step), step);
}

Val scan_chunk_at(const Scan *s, Val step) { return ir_add(s->d->b, s->first_chunk, place_at(s->d, step)); }

/* Where shared memory is short, a factor that is stored the way products read it goes straight to the registers. */
static Val bring(const Linear *d, Val view, Val row) {
  return (d->schedule.shared_inputs ? t_fetch : t_load)(d->b, view, row, d->schedule.keys, d->key_size);
}

/* Unless it `exists`, this takes the zeros beyond the chunk's rows, which cost no memory traffic. */
static Val fetch_prepared(const Linear *d, Temporary temporary, Val chunk, int rows, Val exists) {
  Val first = ir_select(d->b, exists, ir_i32(d->b, 0), ir_i32(d->b, rows));
  return t_fetch(d->b, linear_chunk_view(d, temporary, chunk, 0, rows), first, rows, d->schedule.keys);
}

/* FACTORS itself names zeros. */
static Val factor_view(const Linear *d, Val chunk) {
  return linear_chunk_view(d, d->factors, chunk, 0, FACTORS * d->schedule.keys);
}

static Val fetch_factor(const Linear *d, Val chunk, Val factor) {
  Val view = factor_view(d, chunk);
  return t_fetch(d->b, view, ir_times(d->b, factor, d->schedule.keys), d->schedule.keys, d->key_size);
}

static Val has_low_half(const Linear *d, Val chunk) {
  return d->schedule.lazy ? linear_needs_low_half(d, linear_retention(d, chunk)) : ir_bool(d->b, true);
}

static Val low_factor(const Linear *d, Val chunk) {
  Val is_there = has_low_half(d, chunk);
  return ir_select(d->b, is_there, ir_i32(d->b, UPDATE_LOW), ir_i32(d->b, FACTORS));
}

/* A gate is loaded ahead as a column, which takes each lane one register, and reaches its users as a row in a slot. */
static Val load_gate(const Linear *d, Val chunk, int gate, bool is_wanted) {
  return is_wanted ? linear_load_column(d, d->gates, chunk, ir_i32(d->b, gate), d->schedule.keys) : NO_TILE;
}

static Val shared_row(Builder *b, Val column) { return column.ptr ? t_write(b, t_transpose(b, column)) : NO_TILE; }
static Val gate_row(Builder *b, Val slot) { return slot.ptr && !is_tile(slot) ? t_read(b, slot) : slot; }

static void load_state_gates(const Linear *d, Val chunk, Chunk *c) {
  if (!d->has_channel_gates || d->has_delta)
    c->state_gate = c->slowest_gate = linear_load_column(d, d->gates, chunk, ir_i32(d->b, STATE_GATE), 1);
  if (d->has_channel_gates)
    c->state_gate = linear_load_column(d, d->fades, chunk, ir_i32(d->b, 0), d->key_size);
}

static void read_gates(const Scan *s, Val chunk, Chunk *c) {
  const Linear *d = s->d;
  Builder *b = d->b;
  bool is_scaled = linear_is_scaled(d), has_token_gates = is_scaled || !linear_has_factors(d);
  t_stage(b, "gates");
  Val recall_gate = load_gate(d, chunk, RECALL_GATE, has_token_gates && d->has_delta);
  Val output_gate = load_gate(d, chunk, OUTPUT_GATE, has_token_gates && s->has_results);
  load_state_gates(d, chunk, c);
  c->query_energy = s->has_results ? linear_load_column(d, d->gates, chunk, ir_i32(b, QUERY_ENERGY), 1) : NO_TILE;
  Val output_unit = load_gate(d, chunk, OUTPUT_UNIT, is_scaled && s->has_results);
  c->update_scale = is_scaled ? linear_load_column(d, d->gates, chunk, ir_i32(b, UPDATE_SCALE), 1) : NO_TILE;
  t_stage(b, "share");
  c->recall_gate = shared_row(b, recall_gate);
  c->output_unit = shared_row(b, output_unit);
  c->output_gate = shared_row(b, output_gate);
  c->state_gate = d->has_channel_gates ? shared_row(b, c->state_gate) : c->state_gate;
}

static void read_prepared(const Scan *s, Val chunk, Chunk *c) {
  const Linear *d = s->d;
  Builder *b = d->b;
  Val always = ir_bool(b, true);
  t_stage(b, "z");
  if (linear_has_factors(d)) {
    c->update.high = fetch_factor(d, chunk, ir_i32(b, UPDATE_HIGH));
    c->update.low = fetch_factor(d, chunk, low_factor(d, chunk));
  } else {
    c->update.high = fetch_prepared(d, d->updates[0], chunk, d->key_size, always);
    c->update.low = fetch_prepared(d, d->updates[1], chunk, d->key_size, has_low_half(d, chunk));
  }
  t_stage(b, "y");
  if (s->has_results)
    c->outputs = fetch_prepared(d, d->outputs, chunk, d->schedule.keys, always);
  read_gates(s, chunk, c);
}

/* Tokens past the end act like the last, and their w, v and k are zero. */
static void read_given(const Scan *s, Val first, Chunk *c) {
  const Linear *d = s->d;
  Builder *b = d->b;
  int size = d->schedule.keys;
  Val last = ir_plus(b, ir_min(b, ir_plus(b, first, size), d->token_count), -1);
  t_stage(b, "z");
  c->update.high = t_fetch(b, s->keys, first, size, d->key_size);
  t_stage(b, "gates");
  Val logs = linear_per_token(d, ROLE_G, MAP(b, ir_min(b, ir_add(b, first, x[0]), last), t_iota(b, size, 1)));
  Val total = linear_per_token(d, ROLE_G, t_fill(b, last, 1, 1));
  t_stage(b, "share");
  Val to_base2 = ir_f32(b, has(d->op, "base2") ? 1 : M_LOG2E);
  c->state_gate = c->slowest_gate = MAP(b, ir_exp2(b, ir_mul(b, x[0], to_base2)), total);
  c->fade = shared_row(b, MAP(b, ir_exp2(b, ir_mul(b, ir_sub(b, x[1], x[0]), to_base2)), logs, total));
}

/* q or k: the caller's, or the one that has its decays inside it. */
static Val bring_rows(const Linear *d, Val view, Val first, Val chunk, int factor) {
  return linear_has_factors(d) ? bring(d, factor_view(d, chunk), ir_i32(d->b, factor * d->schedule.keys))
                               : bring(d, view, first);
}

static Chunk read_chunk(const Scan *s, Val step) {
  const Linear *d = s->d;
  Builder *b = d->b;
  Val first = ir_times(b, step, d->schedule.keys), chunk = d->is_scan_alone ? NO_TILE : scan_chunk_at(s, step);
  Chunk c = {0};
  t_stage(b, d->schedule.shared_inputs ? "inputs" : "recall");
  if (d->has_delta)
    c.recalling = bring_rows(d, s->recalling, first, chunk, DECAYED_KEYS);
  t_stage(b, d->schedule.shared_inputs ? "inputs" : "query");
  if (s->queries.ptr)
    c.queries = bring_rows(d, s->queries, first, chunk, DECAYED_QUERIES);
  t_stage(b, "inputs");
  c.values = t_fetch(b, s->values, first, d->schedule.keys, d->schedule.rows);
  if (d->is_scan_alone)
    read_given(s, first, &c);
  else
    read_prepared(s, chunk, &c);
  return c;
}

/* ---- Forward ---- */

static Val has_non_finite(const Linear *d, Val tile) {
  Builder *b = d->b;
  int lanes = mma_row_lanes(b, target_of(b, d->module), &d->kernel);
  Val sums = t_reduce(b, "sum", MAP(b, ir_abs(b, x[0]), tile), lanes, NO_TILE);
  return t_any(b, MAP(b, ir_not(b, ir_compare(b, x[0], CMP_LT, ir_f32(b, 0x1p127))), sums));
}

/* Y has zeros for the tokens after each, and 0 x NaN would spoil the earlier ones. So for the outputs a residual that
 * is not finite becomes zero, and its row's outputs from there on become NaN instead. */
static void confine_nans(Builder *b, Val *news, Val *out) {
  int tokens = columns_of(*news);
  Val values = t_widen(b, *news), nan = ir_f32(b, NAN);
  Val from_end = MAP(b, ir_to_f32(b, ir_sub(b, ir_i32(b, tokens), x[0])), t_iota(b, 1, tokens));
  Val marks = MAP(b, ir_keep_if(b, ir_not(b, ir_is_finite(b, x[0])), x[1]), values, from_end);
  Val spoilt = t_reduce(b, "max", marks, 1, NO_TILE);
  *news = linear_narrow(b, MAP(b, ir_keep_if(b, ir_is_finite(b, x[0]), x[0]), values), element_of(*news));
  *out = MAP(b, ir_select(b, ir_compare(b, x[1], CMP_LE, x[2]), nan, x[0]), *out, from_end, spoilt);
}

/* Adds Y R to what the queries read from the state. */
static Val add_outputs(Builder *b, const Chunk *c, Val news, Val scales, Val seen) {
  if (!scales.ptr)
    return t_mma_transposed(b, news, c->outputs, seen);
  Val own = linear_over(b, t_mma_transposed(b, news, c->outputs, NO_TILE), scales);
  return MAP(b, ir_fma(b, x[0], x[1], x[2]), own, t_read(b, c->output_unit), seen);
}

static Val take_values(const Scan *s, Val slot, Val wanted) {
  Builder *b = s->d->b;
  Val values = t_widen(b, t_transpose(b, t_read(b, slot)));
  return wanted.ptr ? MAP(b, ir_keep_if(b, wanted, x[0]), values) : values;
}

static Val residual_of(Builder *b, Val v, Val recalled, Val gate) {
  if (!recalled.ptr)
    return v;
  return gate.ptr ? MAP(b, ir_fma(b, ir_negate(b, x[2]), x[0], x[1]), recalled, v, t_read(b, gate))
                  : MAP(b, ir_sub(b, x[1], x[0]), recalled, v);
}

/* Opens the stages of a result that has a column for each token. */
static void store_tokens(const Linear *d, Val view, Val row, Val tile) {
  Builder *b = d->b;
  bool is_shared = d->schedule.shared_out;
  t_stage(b, is_shared ? "stash" : "store");
  tile = t_transpose(b, d->is_backward ? linear_carried(d, tile) : linear_round(d, tile, view));
  tile = is_shared ? t_write(b, tile) : tile;
  t_stage(b, "store");
  t_store(b, view, row, is_shared ? t_read(b, tile) : tile);
}

/* This is where the fewest registers are in use. */
static void finish_step(const Scan *s, Val step, Val state, const Chunk *c, Sweep *sweep) {
  sweep->state = state;
  scan_watch(s, sweep, step, c->slowest_gate);
}

static void advance_state(const Scan *s, Val step, Sweep *sweep) {
  const Linear *d = s->d;
  Builder *b = d->b;
  Val state = sweep->state;
  Chunk c = read_chunk(s, step);
  t_stage(b, "snapshot");
  if (s->has_results && d->is_scan_alone)
    linear_store_snapshot(d, s->block, state, ir_add(b, s->first_snapshot, step));
  t_stage(b, "recall");
  bool is_read = c.recalling.ptr || c.queries.ptr;
  Val state_scales = is_read ? linear_row_scales(d, state) : NO_TILE;
  Val rounded = is_read ? linear_narrow(b, linear_times(b, state, state_scales), d->type) : NO_TILE;
  Val recalled = c.recalling.ptr ? t_mma_transposed(b, rounded, c.recalling, NO_TILE) : NO_TILE;
  t_stage(b, "query");
  Val seen = c.queries.ptr ? t_mma_transposed(b, rounded, c.queries, NO_TILE) : NO_TILE;
  t_stage(b, "decay");
  if (s->has_results)
    scan_record_energy(s, step, c.slowest_gate, sweep);
  state = linear_times(b, state, gate_row(b, c.state_gate));

  t_stage(b, "residual");
  Val v = take_values(s, c.values, s->has_values);
  if (s->has_results && d->is_scan_alone)
    sweep->terms = scan_add_squares(b, sweep->terms, v);
  Val residual = residual_of(b, v, recalled.ptr ? linear_over(b, recalled, state_scales) : NO_TILE, c.recall_gate);
  Val faded = linear_times(b, residual, gate_row(b, c.fade));
  Val scales = linear_row_scales(d, faded);
  faded = linear_times(b, faded, scales);
  Halves news = d->is_scan_alone ? linear_split(b, faded, d->type) : (Halves){linear_narrow(b, faded, d->type)};
  Val is_spoilt = seen.ptr ? has_non_finite(d, residual) : NO_TILE, out = residual;
  t_stage(b, "output");
  if (seen.ptr) {
    seen = linear_over(b, seen, state_scales);
    seen = linear_times(b, seen, gate_row(b, c.output_gate));
    Val finite_news = news.high;
    WHEN(b, is_spoilt, &finite_news, &seen)
      confine_nans(b, &finite_news, &seen);
    out = add_outputs(b, &c, finite_news, scales, seen);
  }
  t_stage(b, "update");
  scales = scales.ptr ? linear_times(b, scales, c.update_scale) : NO_TILE;
  state = linear_times(b, state, scales);
  Product *product = d->is_scan_alone || linear_has_factors(d) ? t_mma : t_mma_transposed;
  state = linear_over(b, linear_multiply(b, product, news, c.update, state), scales);
  if (s->has_results) {
    scan_add_outputs(b, sweep, out);
    store_tokens(d, s->out, ir_times(b, step, d->schedule.keys), out);
  }
  finish_step(s, step, state, &c, sweep);
  if (c.query_energy.ptr)
    sweep->terms = linear_add_product(b, sweep->terms, sweep->mean_energy, c.query_energy);
}

/* ---- On the way back ---- */

static Val by_direction(const Linear *d, int forward, int reversed) {
  return ir_select(d->b, d->is_reversed, ir_i32(d->b, reversed), ir_i32(d->b, forward));
}

static Val load_units(const Linear *d, Val chunk, int forward, int reversed) {
  return linear_is_scaled(d)
             ? linear_load_column(d, d->gates, chunk, by_direction(d, forward, reversed), d->schedule.keys)
             : NO_TILE;
}

static void read_units(const Scan *s, Val chunk, Chunk *c) {
  const Linear *d = s->d;
  Builder *b = d->b;
  t_stage(b, "gates");
  load_state_gates(d, chunk, c);
  c->recall_gate = load_units(d, chunk, KEY_UNITS, UPDATE_UNITS);
  c->update_units.high = load_units(d, chunk, UPDATE_UNITS, KEY_UNITS);
  c->update_units.low = load_units(d, chunk, UPDATE_UNITS, QUERY_UNITS);
  c->output_unit = s->has_results ? load_units(d, chunk, SOLVE_UNITS, OUTPUT_UNITS) : NO_TILE;
  t_stage(b, "share");
  c->state_gate = d->has_channel_gates ? shared_row(b, c->state_gate) : c->state_gate;
  c->recall_gate = shared_row(b, c->recall_gate);
  c->update_units.high = shared_row(b, c->update_units.high);
  c->update_units.low = shared_row(b, c->update_units.low);
  c->output_unit = shared_row(b, c->output_unit);
}

/* Makes a left factor for a right one whose rows have these `units`. */
static Scaled in_units(const Linear *d, Val tile, Val units) {
  return linear_scaled_rows(d, linear_times(d->b, tile, gate_row(d->b, units)));
}

static Val add_update(Builder *b, Val state, Scaled left, Val right) {
  return linear_over(b, t_mma(b, left.factor, right, linear_times(b, state, left.scales)), left.scales);
}

/* A step of the state is      R = v - k S,   S' = gate S + Z_high^T R + Z_low^T R,   C = N R - k S,
 * and one of its gradient is  R = 0 - Z S,   S' = gate S + k^T R + q^T dout,         dv = Y^T dout - R.
 * They differ only in where the factors lie, so one kernel takes both directions at once. */
static void advance_either_way(const Scan *s, Val step, Sweep *sweep) {
  const Linear *d = s->d;
  Builder *b = d->b;
  Val state = sweep->state;
  int size = d->schedule.keys, rows = d->schedule.rows, keys = d->has_delta ? DECAYED_KEYS : FACTORS;
  Val zero = ir_i32(b, 0), chunk = scan_chunk_at(s, step), first = ir_times(b, place_at(d, step), size);
  Chunk c = {0};
  t_stage(b, d->schedule.shared_inputs ? "inputs" : "recall");
  Val view = factor_view(d, chunk);
  c.recalling = bring(d, view, by_direction(d, keys * size, UPDATE_HIGH * size));
  t_stage(b, "inputs"); /* the one that this direction drops stays at its first chunk, and so in the caches */
  c.values = t_fetch(b, s->values, ir_select(b, d->is_reversed, zero, first), size, rows);
  Val dout = s->dout.ptr ? t_fetch(b, s->dout, ir_select(b, d->is_reversed, first, zero), size, rows) : NO_TILE;
  t_stage(b, "z");
  c.update.high = fetch_factor(d, chunk, by_direction(d, UPDATE_HIGH, keys));
  c.update.low = fetch_factor(d, chunk, ir_select(b, d->is_reversed, ir_i32(b, DECAYED_QUERIES), low_factor(d, chunk)));
  t_stage(b, "y");
  view = linear_chunk_view(d, d->outputs, chunk, 0, 2 * size);
  c.outputs = s->has_results ? t_fetch(b, view, by_direction(d, 0, size), size, size) : NO_TILE;
  read_units(s, chunk, &c);

  t_stage(b, "recall");
  Scaled rounded = linear_scaled_rows(d, state);
  Val recalled = t_mma_transposed(b, rounded.factor, c.recalling, NO_TILE);
  t_stage(b, "snapshot");
  if (s->has_results)
    linear_keep_snapshot(d, chunk, s->block, state, rounded.factor);
  t_stage(b, "decay");
  state = linear_times(b, state, gate_row(b, c.state_gate));
  t_stage(b, "residual");
  Val counts = s->has_values.ptr ? s->has_values : ir_bool(b, true);
  Val v = take_values(s, c.values, ir_and(b, counts, ir_not(b, d->is_reversed)));
  recalled = linear_over(b, recalled, rounded.scales);
  recalled = linear_times(b, recalled, gate_row(b, c.recall_gate));
  Val residual = residual_of(b, v, recalled, NO_TILE);
  dout = dout.ptr ? take_values(s, dout, s->has_values) : t_fill(b, ir_f32(b, 0), rows, size);
  Scaled news = in_units(d, residual, c.update_units.high);
  Val given = MAP(b, ir_select(b, d->is_reversed, x[0], x[1]), dout, residual), out = NO_TILE;
  Scaled second = in_units(d, given, c.update_units.low);
  t_stage(b, "output");
  if (s->has_results) {
    Scaled left = linear_is_scaled(d) ? linear_scaled_rows(d, given) : second;
    Val sign = ir_select(b, d->is_reversed, ir_f32(b, 1), ir_f32(b, -1));
    out = add_outputs(b, &c, left.factor, left.scales, t_scaled(b, recalled, sign));
  }
  t_stage(b, "update");
  state = add_update(b, add_update(b, state, news, c.update.high), second, c.update.low);
  if (s->has_results) {
    view = linear_chunk_block(d, d->news, chunk, s->block, rows);
    store_tokens(d, view, by_direction(d, 0, size), out);
  }
  finish_step(s, step, state, &c, sweep);
}

void scan_advance(const Scan *s, Val step, Sweep *sweep) {
  (s->d->is_backward ? advance_either_way : advance_state)(s, step, sweep);
}
