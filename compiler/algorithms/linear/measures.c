/* What each chunk records of its gradients: their sizes, and how far they have cancelled. */
#include "compiler/algorithms/linear/cancelling.h"

#include "compiler/algorithms/linear/chunk.h"

#include "compiler/ir/functions.h"

#include <math.h>

double linear_margin(const Linear *d, Measure measure) {
  static const struct {
    double bf16, fp16;
  } margins[] = {[DQ_MEASURE] = {6, 32}, [DBETA_MEASURE] = {6, 24}, [DG_MEASURE] = {20, 60}, [DQ_READ] = {8, 22},
                 [DK_READ] = {4.5, 16},  [DQ_ROWS] = {8, 22},       [DK_ROWS] = {6, 18},     [DV_ROWS] = {3.5, 12},
                 [DBETA_ROWS] = {3, 10}, [DG_ROWS] = {6, 18}};
  return linear_is_scaled(d) ? margins[measure].fp16 : margins[measure].bf16;
}

/* With channel gates, the queries are rounded too. */
double linear_output_margin(const Linear *d) {
  return (linear_is_scaled(d) ? 12 : 4) / (d->has_channel_gates ? M_SQRT2 : 1);
}

double linear_rounding_for_dq(const Linear *d) { return d->has_delta ? 1 : linear_is_scaled(d) ? 0x1p-22 : 0x1p-16; }

/* ---- Records ---- */

Val linear_measure_entry(const Linear *d, Val chunk) {
  Builder *b = d->b;
  return ir_add(b, ir_mul(b, d->head, t_param(b, b->i32, d->chunks)), chunk);
}

void linear_clear_measures(const Linear *d, Val chunk) {
  Builder *b = d->b;
  Val entry = linear_measure_entry(d, chunk);
  Val zeros = t_fill(b, ir_f32(b, 0), 4, MEASURES), parts = t_iota(b, 4, 1), measures = t_iota(b, 1, MEASURES);
  t_scatter(b, linear_open(d, d->measures), LIST(Val, parts, measures, entry), 1, zeros);
}

Val linear_magnitudes(Builder *b, Val tile, Val addend) {
  Val sizes = MAP(b, ir_abs(b, x[0]), tile);
  if (columns_of(tile) > 1)
    return t_reduce(b, "sum", sizes, 1, addend);
  return addend.ptr ? linear_plus(b, sizes, addend) : sizes;
}

static Val share(Builder *b, Val tile) { return t_write(b, t_transpose(b, linear_magnitudes(b, tile, NO_TILE))); }
static Val total(Builder *b, Val slot) { return t_reduce(b, "sum", t_read(b, slot), 1, NO_TILE); }

Sizes linear_share_sizes(Builder *b, Sizes tiles) {
  tiles.result = share(b, tiles.result);
  tiles.terms = tiles.terms.ptr ? share(b, tiles.terms) : NO_TILE;
  return tiles;
}

Val linear_fall(Builder *b, Sizes slots) {
  Val terms = total(b, slots.terms);
  return MAP(b, ir_div(b, x[0], x[1]), terms, total(b, slots.result));
}

void linear_record(const Linear *d, Val chunk, int part, Measure measure, Val value) {
  Builder *b = d->b;
  Val entry = linear_measure_entry(d, chunk);
  Val measures = indices_from(b, ir_i32(b, measure), rows_of(value), 1);
  t_scatter(b, linear_open(d, d->measures), LIST(Val, ir_i32(b, part), measures, entry), 1, value);
}

Val linear_past_margin(Builder *b, Val margins) {
  margins = MAP(b, ir_keep_if(b, ir_compare(b, x[0], CMP_GT, ir_f32(b, 1)), x[0]), margins);
  return MAP(b, ir_min(b, x[0], ir_f32(b, 0x1p24)), margins);
}

void linear_record_fall(const Linear *d, Val chunk, Measure measure, Val fall) {
  fall = t_scaled(d->b, fall, ir_f32(d->b, 1 / linear_margin(d, measure)));
  linear_record(d, chunk, FALL, measure, linear_past_margin(d->b, fall));
}

/* ---- Energies ---- */

void linear_record_energy(const Linear *d, Val entry, Val block, Val energy, bool is_initial) {
  Builder *b = d->b;
  Val rows = indices_from(b, ir_times(b, block, d->schedule.rows), d->schedule.rows, 1),
      first = ir_i32(b, 2 * is_initial);
  Val part = ir_select(b, d->is_reversed, ir_plus(b, first, 1), first);
  t_scatter(b, linear_open(d, d->energies), LIST(Val, entry, d->head, part, rows), 1, energy);
}

Val linear_load_energy(const Linear *d, Val entry, bool is_gradient, Val is_initial) {
  Builder *b = d->b;
  Val view = linear_chunk_view(d, d->energies, entry, 0, ENERGY_ROWS), row = ir_i32(b, is_gradient);
  return t_load(b, view, ir_select(b, is_initial, ir_plus(b, row, 2), row), 1, d->value_size);
}

Steps linear_steps(const Linear *d, ChunkItem item, bool is_gradient) {
  Builder *b = d->b;
  Val place = ir_div(b, item.first, ir_i32(b, d->schedule.keys));
  Steps steps = {.first_chunk = ir_sub(b, item.index, place)};
  steps.last = ir_plus(b, linear_chunk_count(d, d->token_count), -1);
  steps.own = is_gradient ? ir_sub(b, steps.last, place) : place;
  return steps;
}

/* The lesser of the measurements around the chunk, since gates may erase the first and a late token may bring all of
 * the second. */
static Val load_energy(const Linear *d, ChunkItem item, bool is_gradient) {
  Builder *b = d->b;
  int period = linear_watch_period(d);
  Steps steps = linear_steps(d, item, is_gradient);
  Val due = ir_plus(b, steps.own, period - 1), around[2];
  due = ir_and(b, due, ir_i32(b, -period));
  around[0] = ir_plus(b, ir_max(b, due, ir_i32(b, period)), -period);
  around[1] = ir_min(b, due, steps.last);
  Val is_initial[2] = {ir_compare(b, steps.own, CMP_EQ, ir_i32(b, 0))};
  is_initial[1] = ir_bool(b, false);
  for (int i = 0; i < COUNT(around); i++) {
    Val entry = ir_add(b, steps.first_chunk, around[i]);
    around[i] = linear_load_energy(d, entry, is_gradient, is_initial[i]);
  }
  return MAP(b, ir_min(b, x[0], x[1]), around[0], around[1]);
}

/* ---- A chunk's first tokens ---- */

enum { SAMPLE = 8 };

typedef struct {
  Val v, correction, residual;
} Sample;

static Val load_news(const Linear *d, ChunkItem item, int part) {
  Builder *b = d->b;
  Val view = linear_chunk_view(d, d->news, item.index, part * d->schedule.keys, SAMPLE);
  return t_widen(b, t_load(b, view, ir_i32(b, 0), SAMPLE, d->value_size));
}

static Val load_values(const Linear *d, Role role, Val first) {
  Val view = linear_token_view(d, linear_input(d, role), d->head);
  return t_widen(d->b, t_load(d->b, view, first, SAMPLE, d->value_size));
}

static Sample load_sample(const Linear *d, ChunkItem item) {
  Sample sample = {.v = load_values(d, ROLE_V, item.first)};
  sample.correction = d->has_delta ? load_news(d, item, CORRECTION_PART) : NO_TILE;
  sample.residual = d->has_delta ? linear_plus(d->b, sample.v, sample.correction) : sample.v;
  return sample;
}

static Val sample_squares(const Linear *d, ChunkItem item, TokenSquares which, Val row) {
  Builder *b = d->b;
  Val rows = indices_from(b, row, SAMPLE, 1);
  return t_gather(b, linear_open(d, d->squares), LIST(Val, item.index, d->head, ir_i32(b, which), rows), 1);
}

/* dbeta cancels as far as the residual does, where the state already holds what v brings. That changes slowly along a
 * sequence, and so does the size of dg, so the first tokens stand for all where they have many channels. */
static void measure_values(const Linear *d, ChunkItem item, const Sample *sample) {
  Builder *b = d->b;
  Patch all = {.first = item.first, .count = d->schedule.keys, .block = ir_i32(b, 0), .columns = d->key_size},
        few = all;
  few.count = SAMPLE / 2;
  Val dg = linear_load_per_token(d, ROLE_G, d->has_channel_gates ? few : all);
  Val dbeta = linear_load_per_token(d, ROLE_BETA, all);
  Sizes residuals = linear_share_sizes(b, (Sizes){sample->residual, sample->v});
  dbeta = share(b, dbeta);
  dg = share(b, t_scaled(b, dg, ir_f32(b, (double)all.count / rows_of(dg))));
  linear_record_fall(d, item.index, DBETA_MEASURE, linear_fall(b, residuals));
  linear_record(d, item.index, SIZE, DBETA_MEASURE, total(b, dbeta));
  linear_record(d, item.index, SIZE, DG_MEASURE, total(b, dg));
}

static Val weighted_squares(Builder *b, Val tile, Val weights, Val addend) {
  return linear_dots(b, linear_times(b, tile, weights), tile, addend);
}

/* From columns of squares. A lone token can cancel by chance, so the fall is that of the mean ratio. */
static void record_read(const Linear *d, Val chunk, Measure measure, Sizes squares, Val may_fall) {
  Builder *b = d->b;
  Val zero = ir_f32(b, 0), one = ir_f32(b, 1);
  Sizes ratios = {.terms = MAP(b, ir_keep_if(b, ir_compare(b, x[0], CMP_GT, zero), one), squares.terms)};
  ratios.result = MAP(b, ir_div(b, x[0], x[1]), squares.result, squares.terms);
  ratios.result = MAP(b, ir_keep_if(b, ir_compare(b, x[1], CMP_GT, zero), x[0]), ratios.result, squares.terms);
  ratios = linear_share_sizes(b, ratios);
  Val sizes = share(b, squares.result);
  linear_record_fall(d, chunk, measure, MAP(b, ir_keep_if(b, may_fall, ir_sqrt(b, x[0])), linear_fall(b, ratios)));
  linear_record(d, chunk, SIZE, measure, MAP(b, ir_sqrt(b, x[0]), total(b, sizes)));
}

/* The chunk's first sample of dout that is not all zero, if it has one. A loss often leaves out most tokens. */
static Val first_with_dout(const Linear *d, ChunkItem item) {
  Builder *b = d->b;
  Val squares = linear_load_squares(d, item.index, DOUT_SQUARES), size = ir_i32(b, d->schedule.keys),
      zero = ir_f32(b, 0);
  Val to_end = MAP(b, ir_to_f32(b, ir_sub(b, size, x[0])), t_iota(b, d->schedule.keys, 1));
  to_end = MAP(b, ir_keep_if(b, ir_compare(b, x[1], CMP_GT, zero), x[0]), to_end, squares);
  Val row = ir_sub(b, size, ir_to_i32(b, t_extract(b, t_reduce_down(b, "max", to_end))));
  return ir_and(b, row, ir_i32(b, d->schedule.keys - SAMPLE));
}

static Sizes dq_squares(const Linear *d, ChunkItem item, Val energy) {
  Builder *b = d->b;
  Val row = first_with_dout(d, item), scale = linear_scalar(d, ROLE_SCALE), factor = ir_mul(b, scale, scale);
  Val dout = load_values(d, ROLE_DOUT, ir_add(b, item.first, row));
  Val terms = t_scaled(b, weighted_squares(b, dout, energy, NO_TILE), factor);
  return (Sizes){sample_squares(d, item, DQ_SQUARES, row), terms};
}

static Val larger_size(Builder *b, Val x0, Val x1) {
  x0 = ir_abs(b, x0);
  return ir_max(b, x0, ir_abs(b, x1));
}

/* dq also reads the chunk's own rounded values, as far back as they last. That is half of the chunk on average,
 * but on similar keys the solve's roundings are alike, and count for more. */
static Val own_energy(const Linear *d, ChunkItem item, const Sample *sample, Val beta, Val halvings) {
  Builder *b = d->b;
  Val values = sample->residual;
  if (d->has_delta)
    values = MAP(b, larger_size(b, x[0], x[1]), values, sample->correction);
  values = linear_times(b, values, beta);
  Val squares = linear_times(b, values, values);
  if (!has(d->op, "l2norm")) {
    Val k = t_widen(b, t_load(b, linear_key_view(d, ROLE_K), item.first, SAMPLE, d->key_size));
    squares = linear_times(b, squares, linear_dots(b, k, k, NO_TILE));
  }
  Val parts = ir_scaled(b, halvings, 2 * M_LN2), samples = ir_f32(b, (double)d->schedule.keys / SAMPLE);
  Val is_aligned = d->has_delta ? linear_is_aligned(d, item.index) : ir_bool(b, false);
  parts = ir_max(b, parts, ir_select(b, is_aligned, ir_f32(b, 0.75), ir_f32(b, 2)));
  Val own = t_reduce_down(b, "sum", squares);
  return t_scaled(b, own, ir_div(b, samples, parts));
}

/* A product with a state cancels where its other factor has no part along most of that state. The sample stands for its
 * chunk only where the state lasts, and not where each token halves it. */
static void measure_reads(const Linear *d, ChunkItem item, const Sample *sample) {
  Builder *b = d->b;
  Val halvings = ir_abs(b, linear_retention(d, item.index));
  if (d->has_channel_gates) { /* the slowest may be few */
    Val kept = sample_squares(d, item, KEPT_SQUARES, ir_i32(b, 0));
    Val least = t_extract(b, t_reduce_down(b, "max", MAP(b, ir_negate(b, ir_log2(b, x[0])), kept)));
    halvings = ir_max(b, halvings, ir_scaled(b, least, 0.5 * d->schedule.keys / SAMPLE));
  }
  Val lasts = ir_compare(b, halvings, CMP_LT, ir_f32(b, d->schedule.keys));
  Val energy = load_energy(d, item, false), denergy = load_energy(d, item, true);
  Val beta = linear_strengths(d, (Patch){.first = item.first, .count = SAMPLE});
  Val terms = weighted_squares(b, sample->residual, denergy, NO_TILE);
  terms = linear_times(b, linear_times(b, terms, beta), beta);
  terms = d->has_delta ? weighted_squares(b, load_news(d, item, DV_PART), energy, terms) : terms;
  record_read(d, item.index, DK_READ, (Sizes){sample_squares(d, item, DK_SQUARES, ir_i32(b, 0)), terms}, lasts);
  if (!linear_has(d, ROLE_DOUT))
    return;
  energy = t_scaled(b, energy, ir_f32(b, linear_rounding_for_dq(d)));
  energy = linear_plus(b, energy, own_energy(d, item, sample, beta, halvings));
  record_read(d, item.index, DQ_READ, dq_squares(d, item, energy), lasts);
}

/* ---- The kernel ---- */

/* The kernel of the gradients has no register to spare for this. */
void linear_measure_chunks(Linear d) {
  ChunkItem item = linear_begin_chunks(&d, "gated_delta_measure", &(Schedule){.waves = 1});
  IR_IF(d.b, ir_and(d.b, item.exists, ir_not(d.b, d.is_faulty)), NULL, 0) {
    Sample sample = load_sample(&d, item);
    if (d.has_delta)
      measure_values(&d, item, &sample);
    measure_reads(&d, item, &sample);
    linear_measure_tokens(&d, item);
  }
}
