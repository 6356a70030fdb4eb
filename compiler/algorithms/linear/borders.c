/* Each token's products with the rounded states at its chunk's borders.
 *
 * Where one token holds nearly all of a state or of its gradient, such a product is one number times that token's row.
 * The number cancels under a norm, and else by chance. So every token's gradients are set beside their terms, which
 * follow from the lengths of the factors. All sizes here are squares, in rows of the chunk's tokens. */
#include "compiler/algorithms/linear/cancelling.h"

#include "compiler/algorithms/linear/chunk.h"

#include "compiler/ir/functions.h"

void linear_record_squares(const Linear *d, Val chunk, TokenSquares which, Val column) {
  linear_store_rows(d, d->squares, chunk, which, t_transpose(d->b, column));
}

static Val squared(Builder *b, Val tile) { return linear_times(b, tile, tile); }

void chunk_record_weights(const Linear *d, ChunkItem item, const Pairs *pairs, const Solved *s, Decays squares) {
  Builder *b = d->b;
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

static void judge_tokens(const Linear *d, Val chunk, Measure measure, Sizes squares) {
  Builder *b = d->b;
  Val terms = sum_of(b, squares.terms);
  linear_record_fall(d, chunk, measure, MAP(b, ir_sqrt(b, ir_div(b, x[0], x[1])), terms, sum_of(b, squares.result)));
  linear_record(d, chunk, SIZE, measure, sum_of(b, MAP(b, ir_sqrt(b, x[0]), squares.result)));
  double margin = ROW_ALLOWANCE * linear_margin(d, measure);
  Val needed = t_scaled(b, squares.terms, ir_f32(b, 1 / (margin * margin)));
  needed = MAP(b, ir_keep_if(b, ir_compare(b, x[0], CMP_GT, x[1]), x[0]), needed, squares.result);
  needed = t_reduce(b, "max", needed, 1, NO_TILE);
  linear_record(d, chunk, ROW_DOUBT, measure, MAP(b, ir_scaled(b, ir_sqrt(b, x[0]), d->schedule.keys), needed));
}

void linear_measure_borders(const Linear *d, ChunkItem item) {
  Builder *b = d->b;
  Val chunk = item.index, scale = linear_scalar(d, ROLE_SCALE);
  Val per_value = ir_f32(b, 1.0 / columns_of(input_of(d->op, ROLE_V)));
  Val per_key = ir_f32(b, 1.0 / columns_of(input_of(d->op, ROLE_K)));
  Val energy = t_scaled(b, border_energy(d, item, false), per_value), denergy = border_energy(d, item, true);
  Val read = linear_times(b, linear_load_squares(d, chunk, KEPT_SQUARES), energy);
  Val dq = linear_times(b, read, linear_load_squares(d, chunk, DOUT_SQUARES));
  dq = t_scaled(b, dq, ir_scaled(b, ir_mul(b, scale, scale), linear_rounding_for_dq(d)));
  Val dv = linear_load_squares(d, chunk, WRITTEN_KEY_SQUARES);
  dv = linear_times(b, dv, t_scaled(b, denergy, per_key));
  Val dk = load_product(d, chunk, WRITTEN_SQUARES, RESIDUAL_SQUARES);
  dk = linear_times(b, dk, t_scaled(b, denergy, per_value));
  Val dv_squares = linear_load_squares(d, chunk, DV_SQUARES);
  dk = d->has_delta ? linear_add_product(b, dk, read, dv_squares) : dk;
  judge_tokens(d, chunk, DQ_BORDER, (Sizes){linear_load_squares(d, chunk, DQ_SQUARES), dq});
  judge_tokens(d, chunk, DK_BORDER, (Sizes){linear_load_squares(d, chunk, DK_SQUARES), dk});
  judge_tokens(d, chunk, DV_BORDER, (Sizes){dv_squares, dv});
}
