/* All that a chunk needs and no state affects: one workgroup turns a chunk of one head into Y, Z and its gates.
 *
 * With R = v - recall_gate (k S), the chunk's output is output_gate (q S) + Y R and the next state is
 * state_gate S + Z^T R. On similar keys the solve's entries cancel in those sums. They do so here, in f32, so the scan
 * can round R and Y to 16 bits; only Z, whose errors stay in the state, needs two halves. */
#include "compiler/algorithms/linear/cancelling.h"
#include "compiler/algorithms/linear/chunk.h"

#include "compiler/ir/functions.h"

/* A token whose -beta k.k is below this comes nearer to reflecting the state than to projecting it. */
#define REFLECTING_CHANGE (-1.25)

/* ---- The solve ---- */

/* A token takes the state's part along its key to 1 + `change` times itself, which is no larger unless beta k.k > 2. */
static Val log_growth(Builder *b, Val change) {
  Val one = ir_f32(b, 1);
  return ir_log2(b, ir_max(b, ir_abs(b, ir_add(b, one, change)), one));
}

/* Fills in all but the weights and Y, and gives the decayed scores. */
static Halves solve_chunk(const Linear *d, const Pairs *pairs, Val beta, Solved *s) {
  Builder *b = d->b;
  bool normalises = has(d->op, "l2norm");
  Val ones = t_fill(b, ir_f32(b, 1), d->schedule.keys, 1);
  s->k_norm = normalises ? linear_norm_factors(d, pairs->k_squares) : ones;
  s->q_norm = normalises ? linear_norm_factors(d, pairs->q_squares) : ones;
  s->q_factor = t_scaled(b, s->q_norm, linear_scalar(d, ROLE_SCALE));
  Val k_factor = linear_times(b, beta, s->k_norm);
  Val row_factors = t_scaled(b, linear_times(b, k_factor, s->k_norm), ir_f32(b, d->has_delta ? -1 : 0));
  Val column_factors = t_write(b, t_transpose(b, made_finite(b, k_factor)));
  Val own_changes = linear_times(b, row_factors, pairs->k_squares);
  Val changes = t_write(b, t_transpose(b, own_changes));
  Val q_squares = linear_times(b, linear_times(b, pairs->q_squares, s->q_factor), s->q_factor);
  q_squares = d->is_backward ? NO_TILE : t_write(b, t_transpose(b, q_squares));
  s->votes = linear_refines(d) ? chunk_votes(d, pairs, own_changes) : NO_TILE;

  Val decay = d->has_channel_gates ? NO_TILE : pair_decays(b, &pairs->head);
  changes = t_read(b, changes); /* every wave has them all */
  if (q_squares.ptr) {
    q_squares = t_read(b, q_squares);
    s->query_energy = t_reduce(b, "sum", q_squares, 1, NO_TILE);
    s->loudest_query = t_reduce(b, "max", q_squares, 1, NO_TILE);
  }
  Val growth = spoilt_by(b, MAP(b, log_growth(b, x[0]), changes), changes);
  Val reflects = t_any(b, MAP(b, ir_compare(b, x[0], CMP_LT, ir_f32(b, REFLECTING_CHANGE)), changes));
  s->retention = MAP(b, ir_add(b, x[0], x[1]), pairs->total, t_reduce(b, "sum", growth, 1, NO_TILE));
  /* Reflections cancel too much for Z to do without its low half, however the state fades. */
  s->retention = MAP(b, ir_select(b, reflects, ir_abs(b, x[0]), x[0]), s->retention);
  s->needs_low_half =
      d->schedule.lazy ? t_any(b, MAP(b, linear_needs_low_half(d, x[0]), s->retention)) : ir_bool(b, true);
  Halves seen = linear_split(b, triangle(b, linear_times(b, pairs->scores, decay), CMP_LE), ir_type(b, "bf16"));
  if (d->has_delta) {
    Val lower = triangle(b, linear_times(b, linear_times(b, pairs->overlaps, decay), row_factors), CMP_LT);
    Val inverse = invert(b, lower, reflects);
    s->solve = linear_times(b, inverse, t_read(b, column_factors));
  } else {
    s->solve = triangle(b, MAP(b, x[0], t_read(b, column_factors), pairs->scores), CMP_EQ);
  }
  return seen;
}

/* ---- What the scan gets ---- */

static void store_outputs(const Linear *d, ChunkItem item, Val square, int units) {
  Scaled scaled = linear_scaled_rows(d, square);
  linear_store_rows(d, d->outputs, item.index, 0, scaled.factor);
  store_units(d, item, units, scaled.scales);
}

static void store_alignment(const Linear *d, ChunkItem item, const Solved *s, Scaled y) {
  Builder *b = d->b;
  Val alignment = t_reduce(b, "sum", t_read(b, s->votes), 1, NO_TILE);
  t_scatter(b, linear_open(d, d->alignment), LIST(Val, d->head, item.index), 1, alignment);
  if (!d->has_delta)
    return;
  IR_IF(b, ir_compare(b, t_extract(b, alignment), CMP_GT, ir_f32(b, 0)), NULL, 0) {
    Val low = linear_remainder(b, linear_times(b, s->y, y.scales), y.factor);
    linear_store_rows(d, d->outputs, item.index, OUTPUTS_LOW * d->schedule.keys, linear_transposed(b, low));
  }
}

/* The way forward needs the corrections and not the outputs, and the way back takes the outputs' gradient through Y. */
static void store_for_gradients(const Linear *d, ChunkItem item, Val beta, const Solved *s) {
  Builder *b = d->b;
  store_outputs(d, item, triangle(b, linear_over(b, s->solve, linear_times(b, beta, s->k_norm)), CMP_LT), SOLVE_UNITS);
  Val scales = column_scales(d, s->y);
  Scaled y = linear_scaled(d, s->y, scales.ptr ? linear_transposed(b, scales) : NO_TILE);
  linear_store_rows(d, d->outputs, item.index, OUTPUTS_HIGH * d->schedule.keys, linear_transposed(b, y.factor));
  store_units(d, item, OUTPUT_UNITS, scales);
  if (has(d->op, "l2norm")) {
    store_gate(d, item, KEY_NORMS, s->k_norm);
    store_gate(d, item, QUERY_NORMS, s->q_norm);
  }
  if (linear_refines(d))
    store_alignment(d, item, s, y);
}

/* The solve's rows times their decays to the chunk's end, as a right factor. */
typedef struct {
  Halves halves;
  Val scale;
} Faded;

static Faded fade_solve(const Linear *d, Val solve, Val fade) {
  Builder *b = d->b;
  solve = linear_times(b, solve, fade);
  Faded faded = {.scale = linear_whole_scale(d, solve)};
  faded.halves = linear_shared_halves(b, linear_times(b, solve, faded.scale), d->type);
  if (!chunk_multiplies_slots(d)) { /* k then takes their place */
    faded.halves.high = t_read(b, faded.halves.high);
    faded.halves.low = t_read(b, faded.halves.low);
  }
  return faded;
}

/* The scan then reads the caller's own q and k. */
static void store_update(const Linear *d, ChunkItem item, const Pairs *pairs, const Solved *s, Faded faded) {
  Builder *b = d->b;
  Val k = is_tile(pairs->k) ? t_write(b, pairs->k) : pairs->k;
  Val z = linear_over(b, linear_multiply(b, t_transposed_mma, (Halves){k}, faded.halves, NO_TILE), faded.scale);
  Val scale = linear_whole_scale(d, z);
  z = linear_times(b, z, scale);
  Val high = linear_narrow(b, z, d->type);
  linear_store_rows(d, d->updates[0], item.index, 0, high);
  IR_IF(b, s->needs_low_half, NULL, 0)
    linear_store_rows(d, d->updates[1], item.index, 0, linear_remainder(b, z, high));
  store_gate(d, item, RECALL_GATE, linear_times(b, pairs->head.decays.kept, s->k_norm));
  store_gate(d, item, OUTPUT_GATE, linear_times(b, pairs->head.decays.kept, s->q_factor));
  store_lone_gate(d, item, UPDATE_SCALE, scale);
}

static void prepare_chunk(const Linear *d, ChunkItem item) {
  Builder *b = d->b;
  Solved s = {.given_beta = linear_strengths(d, chunk_patch(d, item, NO_TILE))};
  Val beta = chunk_strengths(d, s.given_beta);
  if (d->has_channel_gates && !d->schedule.load_ahead)
    linear_prefetch(d, item.first, d->schedule.keys, LIST(Role, ROLE_Q, ROLE_K, ROLE_G));
  Pairs pairs = d->has_channel_gates ? channel_pairs(d, item, beta) : head_pairs(d, item, beta, true);
  Halves seen = solve_chunk(d, &pairs, beta, &s);
  store_lone_gate(d, item, QUERY_ENERGY, s.query_energy);
  store_lone_gate(d, item, LOUDEST_QUERY, s.loudest_query);
  if (d->is_backward && !d->has_channel_gates)
    chunk_record_weights(d, item, &pairs, &s, (Decays){0});
  Channels first = linear_has_factors(d) ? chunk_first_channels(d, item) : (Channels){0};
  s.weights = linear_shared_halves(b, made_finite(b, s.solve), element_of(seen.high));
  Decays decays = pairs.head.decays;
  /* Products that run on by themselves start after one barrier. Otherwise the slots take turns, for more workgroups. */
  bool is_early = !linear_has_factors(d) && chunk_multiplies_slots(d);
  Faded faded = is_early ? fade_solve(d, s.solve, decays.fade) : (Faded){0};
  s.y = linear_times(b, linear_multiply(b, t_mma, seen, s.weights, NO_TILE), s.q_factor);
  if (!linear_has_factors(d))
    store_update(d, item, &pairs, &s, is_early ? faded : fade_solve(d, s.solve, decays.fade));
  t_scatter(b, linear_open(d, d->retention), LIST(Val, d->head, item.index), 1, s.retention);
  if (!d->has_channel_gates)
    store_gate(d, item, STATE_GATE, spoilt_by(b, linear_times(b, decays.kept, decays.fade), s.retention));
  if (d->is_backward)
    store_for_gradients(d, item, beta, &s);
  else
    store_outputs(d, item, s.y, OUTPUT_UNIT);
  if (linear_has_factors(d))
    store_factors(d, item, beta, &pairs, &s, first);
}

void linear_prepare(const Linear *whole) {
  Linear own = *whole, *d = &own;
  if (!d->has_channel_gates) /* it then has registers for whole cache lines */
    d->schedule.channels = WIDEST_BLOCK;
  /* Its phases wait for each other, so other workgroups must fill the gaps. */
  Schedule schedule = chunk_schedule(d, d->has_channel_gates ? 2 : d->key_size > 128 ? 1 : 3);
  ChunkItem item = linear_begin_chunks(d, "gated_delta_prepare", &schedule);
  IR_IF(d->b, item.exists, NULL, 0)
    prepare_chunk(d, item);
  Builder *b = d->b;
  if (d->is_backward)
    IR_IF(b, item.has_room, NULL, 0)
      linear_clear_measures(d, item.index);
  if (!linear_refines(d))
    return;
  IR_IF(b, ir_and(b, item.has_room, ir_not(b, item.exists)), NULL, 0) {
    Val tensor = linear_open(d, d->alignment);
    t_scatter(b, tensor, LIST(Val, d->head, item.index), 1, t_fill(b, ir_f32(b, 0), 1, 1));
  }
}
