/* What each chunk records of its gradients: their sizes, and how far they have cancelled. */
#include "compiler/algorithms/linear/cancelling.h"

#include "compiler/algorithms/linear/chunk.h"

#include "compiler/ir/functions.h"

#include <math.h>

/* How many times larger than a result its terms may be, before its error passes about two thirds of the limit. */
static double margin_of(const Linear *d, Measure measure) {
  static const struct {
    double bf16, fp16;
  } margins[] = {[DQ_MEASURE] = {6, 32}, [DK_MEASURE] = {6, 32}, [DBETA_MEASURE] = {6, 24}, [DG_MEASURE] = {20, 60},
                 [DQ_READ] = {8, 22},    [DK_READ] = {4.5, 16},  [DV_READ] = {6, 16}};
  return linear_is_scaled(d) ? margins[measure].fp16 : margins[measure].bf16;
}

/* With channel gates, the queries are rounded too. */
double linear_read_margin(const Linear *d) {
  if (d->is_backward)
    return margin_of(d, DQ_READ);
  return (linear_is_scaled(d) ? 12 : 4) / (d->has_channel_gates ? M_SQRT2 : 1);
}

/* ---- Records ---- */

Val linear_measure_entry(const Linear *d, Val chunk) {
  Builder *b = d->b;
  return ir_add(b, ir_mul(b, d->head, t_param(b, b->i32, d->chunks)), chunk);
}

void linear_clear_measures(const Linear *d, Val chunk) {
  Builder *b = d->b;
  Val entry = linear_measure_entry(d, chunk);
  Val zeros = t_fill(b, ir_f32(b, 0), 2, MEASURES), parts = t_iota(b, 2, 1), measures = t_iota(b, 1, MEASURES);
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
  tiles.terms = share(b, tiles.terms);
  return tiles;
}

Val linear_fall(Builder *b, Sizes slots) {
  Val terms = total(b, slots.terms);
  return MAP(b, ir_div(b, x[0], x[1]), terms, total(b, slots.result));
}

static void record(const Linear *d, Val chunk, int part, Measure measure, Val value) {
  Builder *b = d->b;
  Val entry = linear_measure_entry(d, chunk);
  t_scatter(b, linear_open(d, d->measures), LIST(Val, ir_i32(b, part), ir_i32(b, measure), entry), 1, value);
}

/* In margins. It is zero within the first, and finite. */
void linear_record_fall(const Linear *d, Val chunk, Measure measure, Val fall) {
  Builder *b = d->b;
  fall = t_scaled(b, fall, ir_f32(b, 1 / margin_of(d, measure)));
  fall = MAP(b, ir_keep_if(b, ir_compare(b, x[0], CMP_GT, ir_f32(b, 1)), x[0]), fall);
  record(d, chunk, FALL, measure, MAP(b, ir_min(b, x[0], ir_f32(b, 0x1p24)), fall));
}

/* ---- dbeta and dg ---- */

/* dbeta cancels as far as the residual does, where the state already holds what v brings. That changes slowly along a
 * sequence, and so does the size of dg, so the chunk's first tokens stand for all where they have many channels. */
static void measure_values(const Linear *d, ChunkItem item) {
  enum { SAMPLE = 4 };
  Builder *b = d->b;
  Val zero = ir_i32(b, 0), view = linear_token_view(d, linear_input(d, ROLE_V), d->head);
  Patch all = {.first = item.first, .count = d->schedule.keys, .block = zero, .columns = d->key_size}, few = all;
  few.count = SAMPLE;
  Val v = t_load(b, view, item.first, SAMPLE, d->value_size);
  Val news = t_load(b, linear_chunk_view(d, d->news, item.index, 0, SAMPLE), zero, SAMPLE, d->value_size);
  Val dg = linear_load_per_token(d, ROLE_G, d->has_channel_gates ? few : all);
  Val dbeta = linear_load_per_token(d, ROLE_BETA, all), beta = chunk_strengths(d, linear_strengths(d, few));
  Val residual = linear_over(b, linear_magnitudes(b, t_widen(b, news), NO_TILE), beta);
  Sizes residuals = linear_share_sizes(b, (Sizes){residual, t_widen(b, v)});
  dbeta = share(b, dbeta);
  dg = share(b, t_scaled(b, dg, ir_f32(b, (double)all.count / rows_of(dg))));
  linear_record_fall(d, item.index, DBETA_MEASURE, linear_fall(b, residuals));
  record(d, item.index, SIZE, DBETA_MEASURE, total(b, dbeta));
  record(d, item.index, SIZE, DG_MEASURE, total(b, dg));
}

/* ---- Products with the states ---- */

void linear_record_energy(const Linear *d, Val entry, Val block, Val energy) {
  Builder *b = d->b;
  Val rows = indices_from(b, ir_times(b, block, d->schedule.rows), d->schedule.rows, 1);
  Val part = ir_select(b, d->is_reversed, ir_i32(b, 1), ir_i32(b, 0));
  t_scatter(b, linear_open(d, d->energies), LIST(Val, entry, d->head, part, rows), 1, energy);
}

/* The lesser of the measurements around the chunk, since gates may erase the first and a late token may bring all of
 * the second. */
static Val load_energy(const Linear *d, ChunkItem item, bool is_gradient) {
  Builder *b = d->b;
  int period = linear_watch_period(d);
  Val zero = ir_i32(b, 0), place = ir_div(b, item.first, ir_i32(b, d->schedule.keys)),
      first = ir_sub(b, item.index, place);
  Val last = ir_plus(b, linear_chunk_count(d, d->token_count), -1), step = is_gradient ? ir_sub(b, last, place) : place;
  Val due = ir_and(b, ir_plus(b, step, period - 1), ir_i32(b, -period)), around[2];
  around[0] = ir_max(b, ir_plus(b, due, -period), zero);
  around[1] = ir_min(b, due, last);
  for (int i = 0; i < COUNT(around); i++) {
    Val view = linear_chunk_view(d, d->energies, ir_add(b, first, around[i]), is_gradient, 1);
    around[i] = t_load(b, view, zero, 1, d->value_size);
  }
  return MAP(b, ir_min(b, x[0], x[1]), around[0], around[1]);
}

enum { READ_SAMPLE = 8 };

static Val load_part(const Linear *d, Temporary temporary, ChunkItem item, int part, Val row, int columns) {
  Builder *b = d->b;
  Val view = linear_chunk_view(d, temporary, item.index, part * d->schedule.keys, d->schedule.keys);
  return t_widen(b, t_load(b, view, row, READ_SAMPLE, columns));
}

/* Of this head alone, and before any norm. */
static Val load_key_gradient(const Linear *d, ChunkItem item, Role role, Val row) {
  Builder *b = d->b;
  if (d->key_gradients.rank)
    return load_part(d, d->key_gradients, item, role == ROLE_K ? DK_PART : DQ_PART, row, d->key_size);
  Val view = linear_token_view(d, linear_gradient(d, role), d->head);
  return t_widen(b, t_load(b, view, ir_add(b, item.first, row), READ_SAMPLE, d->key_size));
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
  record(d, chunk, SIZE, measure, MAP(b, ir_sqrt(b, x[0]), total(b, sizes)));
}

static Val load_dout(const Linear *d, ChunkItem item, Val row) {
  Builder *b = d->b;
  Val view = linear_token_view(d, linear_input(d, ROLE_DOUT), d->head);
  return t_widen(b, t_load(b, view, ir_add(b, item.first, row), READ_SAMPLE, d->value_size));
}

/* The chunk's first sample of dout that is not all zero, or else its last. A loss often leaves out most tokens. */
static Val first_with_dout(const Linear *d, ChunkItem item) {
  Builder *b = d->b;
  Val row = ir_i32(b, 0), end = ir_i32(b, d->schedule.keys - READ_SAMPLE), step = ir_i32(b, READ_SAMPLE);
  IR_SCOPE(b, loop, ir_strided_for_begin(b, row, end, step, CHANGING(&row)))
  IR_IF(b, ir_compare(b, row, CMP_EQ, loop.index), CHANGING(&row)) {
    Val has_any = t_any_beyond(b, load_dout(d, item, row), 0);
    row = ir_select(b, has_any, row, ir_add(b, row, step));
  }
  return row;
}

static Sizes dq_squares(const Linear *d, ChunkItem item, Val energy) {
  Builder *b = d->b;
  Val row = first_with_dout(d, item), scale = linear_scalar(d, ROLE_SCALE), factor = ir_mul(b, scale, scale);
  Val dout = load_dout(d, item, row), dq = load_key_gradient(d, item, ROLE_Q, row);
  Val terms = t_scaled(b, weighted_squares(b, dout, energy, NO_TILE), factor);
  return (Sizes){linear_dots(b, dq, dq, NO_TILE), terms};
}

/* dq also reads the chunk's own rounded values, as far back as they last. That is half of the chunk on average, but on
 * similar keys the solve's roundings are alike, and count for more. Without the delta term, dq has both
 * halves of the state. */
static Val energy_for_dq(const Linear *d, Val chunk, Val energy, Val own_squares, Val halvings) {
  Builder *b = d->b;
  Val parts = ir_scaled(b, halvings, 2 * M_LN2), samples = ir_f32(b, (double)d->schedule.keys / READ_SAMPLE);
  Val is_aligned = d->has_delta ? linear_is_aligned(d, chunk) : ir_bool(b, false);
  parts = ir_max(b, parts, ir_select(b, is_aligned, ir_f32(b, 0.75), ir_f32(b, 2)));
  Val own = t_reduce_down(b, "sum", own_squares);
  own = t_scaled(b, own, ir_div(b, samples, parts));
  Val rounded = ir_f32(b, d->has_delta ? 1 : linear_is_scaled(d) ? 0x1p-22 : 0x1p-16);
  return MAP(b, ir_fma(b, x[0], rounded, x[1]), energy, own);
}

/* A product with a state cancels where its other factor has no part along most of that state.
 *
 * Where each token halves the state, a chunk has no fall. Under a norm, its true dq and dk are then only what the
 * rounding of dout left of them, so nothing would be gained by taking them again. */
static void measure_reads(const Linear *d, ChunkItem item) {
  Builder *b = d->b;
  Val zero = ir_i32(b, 0), k_squares = NO_TILE;
  Val halvings = ir_abs(b, t_element(b, linear_open(d, d->retention), LIST(Val, d->head, item.index)));
  Val lasts = ir_compare(b, halvings, CMP_LT, ir_f32(b, d->schedule.keys));
  Val energy = load_energy(d, item, false), denergy = load_energy(d, item, true);
  Val news = load_part(d, d->news, item, 0, zero, d->value_size);
  Val dv = load_part(d, d->news, item, 1, zero, d->value_size), dk = load_key_gradient(d, item, ROLE_K, zero);
  Val beta = linear_strengths(d, (Patch){.first = item.first, .count = READ_SAMPLE});
  if (!has(d->op, "l2norm")) {
    Val k = t_widen(b, t_load(b, linear_key_view(d, ROLE_K), item.first, READ_SAMPLE, d->key_size));
    k_squares = linear_dots(b, k, k, NO_TILE);
  }
  Val terms = weighted_squares(b, news, denergy, NO_TILE);
  terms = d->has_delta ? weighted_squares(b, dv, energy, terms) : terms;
  record_read(d, item.index, DK_READ, (Sizes){linear_dots(b, dk, dk, NO_TILE), terms}, lasts);

  terms = linear_times(b, linear_times(b, beta, beta), k_squares);
  terms = linear_times(b, terms, t_reduce(b, "sum", denergy, 1, NO_TILE));
  terms = t_scaled(b, terms, ir_f32(b, 1.0 / columns_of(input_of(d->op, ROLE_K))));
  record_read(d, item.index, DV_READ, (Sizes){linear_dots(b, dv, dv, NO_TILE), terms}, lasts);
  if (!linear_has(d, ROLE_DOUT))
    return;
  energy = energy_for_dq(d, item.index, energy, linear_times(b, linear_times(b, news, news), k_squares), halvings);
  record_read(d, item.index, DQ_READ, dq_squares(d, item, energy), lasts);
}

/* ---- The kernels ---- */

/* The kernel of the gradients has no register to spare for this. */
void linear_measure_chunks(Linear d) {
  ChunkItem item = linear_begin_chunks(&d, "gated_delta_measure", &(Schedule){.waves = 1});
  IR_IF(d.b, ir_and(d.b, item.exists, ir_not(d.b, d.is_faulty)), NULL, 0) {
    if (d.has_delta)
      measure_values(&d, item);
    measure_reads(&d, item);
  }
}

/* They count for each member of the group. With low halves, only the rounding of the states is left in them. */
void linear_measure_keys(const Linear *d, Val chunk, const Sizes slots[2], Val has_low_halves) {
  Builder *b = d->b;
  Val rounding = ir_select(b, has_low_halves, ir_f32(b, 0.5), ir_f32(b, 1));
  for (Measure i = DQ_MEASURE; i <= DK_MEASURE; i++) {
    Val fall = t_scaled(b, linear_fall(b, slots[i]), rounding), size = total(b, slots[i].result);
    MEMBERS(d, NULL, 0) {
      Linear member = linear_member(d, members.index);
      linear_record_fall(&member, chunk, i, fall);
      record(&member, chunk, SIZE, i, size);
    }
  }
}
