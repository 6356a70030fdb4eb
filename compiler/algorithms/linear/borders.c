/* Each token's products with the rounded states at its chunk's borders.
 *
 * Where one token holds nearly all of a state or of its gradient, such a product is one number times that token's row.
 * The number cancels under a norm, and else by chance. So every token's gradients are set beside their terms, which
 * follow from the lengths of the factors. All sizes here are squares, in rows of the chunk's tokens. */
#include "compiler/algorithms/linear/cancelling.h"

#include "compiler/algorithms/linear/chunk.h"

#include "compiler/ir/functions.h"

#include <math.h>

void linear_record_squares(const Linear *d, Val chunk, TokenSquares which, Val column) {
  linear_store_rows(d, d->squares, chunk, which, t_transpose(d->b, column));
}

static Val squared(Builder *b, Val tile) { return linear_times(b, tile, tile); }

void chunk_record_weights(const Linear *d, ChunkItem item, const Pairs *pairs, const Solved *s, Decays sums) {
  Builder *b = d->b;
  Val share = ir_f32(b, 1.0 / columns_of(input_of(d->op, ROLE_K)));
  Decays squares = {sums.kept.ptr ? t_scaled(b, sums.kept, share) : squared(b, pairs->head.decays.kept)};
  squares.fade = sums.fade.ptr ? t_scaled(b, sums.fade, share) : squared(b, pairs->head.decays.fade);
  Val q = linear_times(b, pairs->q_squares, squared(b, s->q_factor));
  Val k = linear_times(b, pairs->k_squares, squared(b, s->k_norm));
  Val written = linear_times(b, squares.fade, squared(b, s->given_beta));
  linear_record_squares(d, item.index, KEPT_SQUARES, squares.kept);
  linear_record_squares(d, item.index, KEPT_QUERY_SQUARES, linear_times(b, squares.kept, q));
  linear_record_squares(d, item.index, WRITTEN_SQUARES, written);
  linear_record_squares(d, item.index, WRITTEN_KEY_SQUARES, linear_times(b, written, k));
}

Val linear_load_squares(const Linear *d, Val chunk, TokenSquares which) {
  Val view = linear_chunk_view(d, d->squares, chunk, which, 1);
  return t_load(d->b, view, ir_i32(d->b, 0), 1, d->schedule.keys);
}

static Val load_product(const Linear *d, Val chunk, TokenSquares which, TokenSquares other) {
  Val first = linear_load_squares(d, chunk, which);
  return linear_times(d->b, first, linear_load_squares(d, chunk, other));
}

static Val sum_of(Builder *b, Val row) { return t_reduce(b, "sum", row, 1, NO_TILE); }

/* The last energy that the scan measured before the chunk, and what the chunks since then have added. */
static Val border_energy(const Linear *d, ChunkItem item, bool is_gradient) {
  Builder *b = d->b;
  Steps steps = linear_steps(d, item, is_gradient);
  Val zero = ir_i32(b, 0), is_first = ir_compare(b, steps.own, CMP_EQ, zero);
  Val measured = ir_and(b, ir_max(b, ir_plus(b, steps.own, -1), zero), ir_i32(b, -linear_watch_period(d)));
  Val energy = sum_of(b, linear_load_energy(d, ir_add(b, steps.first_chunk, measured), is_gradient, is_first));
  IR_SCOPE(b, loop, ir_for_begin(b, ir_plus(b, measured, 1), steps.own, CHANGING(&energy))) {
    Val chunk = ir_add(b, steps.first_chunk, is_gradient ? ir_sub(b, steps.last, loop.index) : loop.index);
    Val place[] = {chunk, d->head, ir_i32(b, KEPT_SQUARES), ir_i32(b, d->schedule.keys - 1)};
    Val added = is_gradient ? load_product(d, chunk, KEPT_QUERY_SQUARES, DOUT_SQUARES)
                            : load_product(d, chunk, WRITTEN_KEY_SQUARES, RESIDUAL_SQUARES);
    energy = t_scaled(b, energy, t_element(b, linear_open(d, d->squares), place, COUNT(place)));
    energy = t_reduce(b, "sum", added, 1, energy);
  }
  return energy;
}

/* ---- A row for each of dq, dk and dv ---- */

enum { GRADIENTS = 3, STACK = 4 };

enum { TOKEN_ALLOWANCE = 5 }; /* in margins, as a row has of the limit */

static Val load_stack(const Linear *d, Val chunk, TokenSquares first, int count) {
  Val view = linear_chunk_view(d, d->squares, chunk, first, count);
  return t_load(d->b, view, ir_i32(d->b, 0), STACK, d->schedule.keys);
}

static Val pick(Builder *b, Val row, Val dq, Val dk, Val dv) {
  Val later = ir_select(b, ir_compare(b, row, CMP_EQ, ir_i32(b, 1)), dk, dv);
  return ir_select(b, ir_compare(b, row, CMP_EQ, ir_i32(b, 0)), dq, later);
}

static Val stacked(Builder *b, Val dq, Val dk, Val dv) {
  return MAP(b, pick(b, x[0], dq, dk, dv), t_iota(b, STACK, 1));
}

/* dq is dout S, dk is U dS - dv S, and dv is beta k dS. Their other factors are taken to weigh every channel alike. */
static Val terms_of(const Linear *d, ChunkItem item) {
  Builder *b = d->b;
  Val scale = linear_scalar(d, ROLE_SCALE), zero = ir_f32(b, 0), one = ir_f32(b, 1);
  double per_value = 1.0 / columns_of(input_of(d->op, ROLE_V)), per_key = 1.0 / columns_of(input_of(d->op, ROLE_K));
  Val energy = ir_scaled(b, t_extract(b, border_energy(d, item, false)), per_value);
  Val denergy = t_extract(b, border_energy(d, item, true));
  Val for_dq = ir_scaled(b, ir_mul(b, ir_mul(b, energy, scale), scale), linear_rounding_for_dq(d));
  Val for_dk = ir_scaled(b, denergy, per_value), for_dv = ir_scaled(b, denergy, per_key);
  Val terms = load_stack(d, item.index, KEPT_SQUARES, GRADIENTS);
  terms = linear_times(b, terms, stacked(b, for_dq, for_dk, for_dv));
  Val factors = load_stack(d, item.index, DOUT_SQUARES, GRADIENTS - 1);
  terms = linear_times(b, terms, linear_plus(b, factors, stacked(b, zero, zero, one)));
  if (!d->has_delta)
    return terms;
  Val recalled = load_product(d, item.index, KEPT_SQUARES, DV_SQUARES);
  return linear_add_product(b, terms, recalled, stacked(b, zero, energy, zero));
}

void linear_measure_borders(const Linear *d, ChunkItem item) {
  Builder *b = d->b;
  Val margins[GRADIENTS], terms = terms_of(d, item), results = load_stack(d, item.index, DQ_SQUARES, GRADIENTS);
  for (int i = 0; i < GRADIENTS; i++)
    margins[i] = ir_f32(b, pow(linear_margin(d, DQ_BORDER + i), -2));
  terms = linear_times(b, terms, stacked(b, margins[0], margins[1], margins[2]));
  Val all = sum_of(b, terms), falls = MAP(b, ir_sqrt(b, ir_div(b, x[0], x[1])), all, sum_of(b, results));
  linear_record(d, item.index, FALL, DQ_BORDER, linear_past_margin(b, falls));
  linear_record(d, item.index, SIZE, DQ_BORDER, sum_of(b, MAP(b, ir_sqrt(b, x[0]), results)));
  Val needed = t_scaled(b, terms, ir_f32(b, pow(TOKEN_ALLOWANCE, -2)));
  needed = MAP(b, ir_keep_if(b, ir_compare(b, x[0], CMP_GT, x[1]), x[0]), needed, results);
  needed = MAP(b, ir_scaled(b, ir_sqrt(b, x[0]), d->schedule.keys), t_reduce(b, "max", needed, 1, NO_TILE));
  linear_record(d, item.index, ROW_DOUBT, DQ_BORDER, needed);
}
