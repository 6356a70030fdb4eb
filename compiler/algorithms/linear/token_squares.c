/* The squared lengths of each token's factors, and from those the energies of the states that it meets. Each tile here
 * is a column of a chunk's tokens. */
#include "compiler/algorithms/linear/cancelling.h"

#include "compiler/algorithms/linear/chunk.h"

#include "compiler/ir/functions.h"

/* ---- Records ---- */

void linear_record_squares(const Linear *d, Val chunk, TokenSquares which, Val column) {
  linear_store_rows(d, d->squares, chunk, which, t_transpose(d->b, column));
}

static Val squared(Builder *b, Val tile) { return linear_times(b, tile, tile); }

void chunk_record_weights(const Linear *d, ChunkItem item, const Pairs *pairs, const Solved *s, Decays sums) {
  Builder *b = d->b;
  Val share = ir_f32(b, 1.0 / columns_of(input_of(d->op, ROLE_K)));
  Val kept = sums.kept.ptr ? t_scaled(b, sums.kept, share) : squared(b, pairs->head.decays.kept);
  linear_record_squares(d, item.index, KEPT_SQUARES, kept);
  Val fade = sums.fade.ptr ? t_scaled(b, sums.fade, share) : squared(b, pairs->head.decays.fade);
  linear_record_squares(d, item.index, FADE_SQUARES, fade);
  linear_record_squares(d, item.index, QUERY_SQUARES, linear_times(b, pairs->q_squares, squared(b, s->q_factor)));
  linear_record_squares(d, item.index, KEY_SQUARES, linear_times(b, pairs->k_squares, squared(b, s->k_norm)));
  linear_record_squares(d, item.index, BETA_SQUARES, squared(b, s->given_beta));
  linear_record_squares(d, item.index, KEPT_LOGS, t_scaled(b, pairs->head.so_far, ir_f32(b, 2)));
}

Val linear_load_squares(const Linear *d, Val chunk, TokenSquares which) {
  return linear_load_column(d, d->squares, chunk, ir_i32(d->b, which), d->schedule.keys);
}

Val linear_last_square(const Linear *d, Val chunk, TokenSquares which) {
  Val place[] = {chunk, d->head, ir_i32(d->b, which), ir_i32(d->b, d->schedule.keys - 1)};
  return t_element(d->b, linear_open(d, d->squares), place, COUNT(place));
}

/* ---- At a chunk's borders ---- */

static Val total(Builder *b, Val column) { return t_extract(b, t_reduce_down(b, "sum", column)); }

/* Of the slowest channels, between each token and one of the chunk's borders. */
static Val slowest_decays(const Linear *d, Val chunk, bool is_to_end) {
  Builder *b = d->b;
  Val logs = linear_load_squares(d, chunk, KEPT_LOGS), last = linear_last_square(d, chunk, KEPT_LOGS);
  return MAP(b, ir_exp2(b, is_to_end ? ir_sub(b, last, x[0]) : x[0]), logs);
}

/* What each token adds to the state or to its gradient, before any decay. */
static Val load_writes(const Linear *d, Val chunk, bool is_gradient) {
  Builder *b = d->b;
  Val writes = linear_load_squares(d, chunk, is_gradient ? DOUT_SQUARES : RESIDUAL_SQUARES);
  writes = linear_times(b, writes, linear_load_squares(d, chunk, is_gradient ? QUERY_SQUARES : KEY_SQUARES));
  return is_gradient ? writes : linear_times(b, writes, linear_load_squares(d, chunk, BETA_SQUARES));
}

static Val added_energy(const Linear *d, Val chunk, bool is_gradient) {
  Val decays = linear_load_squares(d, chunk, is_gradient ? KEPT_SQUARES : FADE_SQUARES);
  return total(d->b, linear_times(d->b, load_writes(d, chunk, is_gradient), decays));
}

static Val chunk_at(Builder *b, Steps steps, Val step, bool is_gradient) {
  return ir_add(b, steps.first_chunk, is_gradient ? ir_sub(b, steps.last, step) : step);
}

/* The last energy that the scan measured before the chunk, and what the chunks since then have added. */
static Val border_energy(const Linear *d, Steps steps, bool is_gradient) {
  Builder *b = d->b;
  Val zero = ir_i32(b, 0), is_first = ir_compare(b, steps.own, CMP_EQ, zero);
  Val measured = ir_and(b, ir_max(b, ir_plus(b, steps.own, -1), zero), ir_i32(b, -linear_watch_period(d)));
  Val rows = linear_load_energy(d, ir_add(b, steps.first_chunk, measured), is_gradient, is_first);
  Val energy = t_extract(b, t_reduce(b, "sum", rows, 1, NO_TILE));
  IR_SCOPE(b, loop, ir_for_begin(b, ir_plus(b, measured, 1), steps.own, CHANGING(&energy))) {
    Val chunk = chunk_at(b, steps, loop.index, is_gradient), kept = linear_last_square(d, chunk, KEPT_SQUARES);
    energy = ir_fma(b, energy, kept, added_energy(d, chunk, is_gradient));
  }
  return energy;
}

/* How many times more of that energy the slowest channels can hold than the mean one. What was just written fills all
 * alike. What is older than the chunk before may lie in a single one. */
static Val concentration(const Linear *d, Steps steps, Val energy, bool is_gradient) {
  Builder *b = d->b;
  Val zero = ir_i32(b, 0), chunk = chunk_at(b, steps, ir_max(b, ir_plus(b, steps.own, -1), zero), is_gradient);
  Val decays = slowest_decays(d, chunk, !is_gradient), added = added_energy(d, chunk, is_gradient);
  Val slowest = total(b, linear_times(b, load_writes(d, chunk, is_gradient), decays));
  Val is_new = ir_compare(b, energy, CMP_LT, ir_scaled(b, added, 2)), most = ir_f32(b, d->key_size);
  is_new = ir_and(b, is_new, ir_compare(b, steps.own, CMP_GT, zero));
  return ir_select(b, is_new, ir_div(b, slowest, added), most);
}

/* The fewer channels are left, the more an error is a single number. */
static Val decay_at_most(const Linear *d, Val mean, Val slowest, Val concentration) {
  enum { FEW = 6 };
  Builder *b = d->b;
  Val channels = ir_scaled(b, ir_div(b, mean, slowest), columns_of(input_of(d->op, ROLE_K))), one = ir_f32(b, 1);
  channels = ir_select(b, ir_compare(b, channels, CMP_GT, one), channels, one);
  Val decay = ir_min(b, slowest, ir_mul(b, mean, concentration));
  return ir_fma(b, decay, ir_div(b, ir_f32(b, FEW), channels), decay);
}

/* ---- Within it ---- */

/* A square's layout would repeat each element of a column in many lanes. */
static Val relaid(Builder *b, Val column) { return t_read(b, t_write(b, column)); }

/* For each token, the largest of the others' `columns` once they have decayed as far as it. Many terms of one size do
 * not cancel by chance. */
static void decay_columns(Builder *b, Val logs, bool is_gradient, Val *columns[2]) {
  Val own = relaid(b, logs), others = linear_transposed(b, logs);
  Val decays = MAP(b, ir_exp2(b, ir_sub(b, x[is_gradient], x[!is_gradient])), own, others);
  decays = triangle(b, decays, is_gradient ? CMP_GT : CMP_LT);
  for (int i = 0; i < 2 && columns[i]->ptr; i++)
    *columns[i] = relaid(b, t_reduce(b, "max", linear_times(b, decays, linear_transposed(b, *columns[i])), 1, NO_TILE));
}

Met linear_met_by_tokens(const Linear *d, ChunkItem item, bool is_gradient, Val rounded) {
  Builder *b = d->b;
  Met met = {.whole = load_writes(d, item.index, is_gradient), .rounded = rounded};
  met.whole = is_gradient && rounded.ptr ? linear_plus(b, met.whole, rounded) : met.whole;
  decay_columns(b, linear_load_squares(d, item.index, KEPT_LOGS), is_gradient, (Val *[]){&met.whole, &met.rounded});
  Steps steps = linear_steps(d, item, is_gradient);
  Val energy = border_energy(d, steps, is_gradient);
  Val decays = linear_load_squares(d, item.index, is_gradient ? FADE_SQUARES : KEPT_SQUARES);
  met.border = met.even = t_scaled(b, decays, energy);
  met.whole = linear_plus(b, met.whole, met.even);
  if (d->has_channel_gates) {
    Val most = concentration(d, steps, energy, is_gradient);
    Val slowest = slowest_decays(d, item.index, is_gradient);
    met.border = t_scaled(b, MAP(b, decay_at_most(d, x[0], x[1], most), decays, slowest), energy);
  }
  return met;
}
