/* Outputs that are far smaller than their terms, as when the queries have no part along most of the state.
 *
 * A sweep's balance is two sums of squares: of its outputs, and of their terms over the margin that those may reach.
 * Where the terms weigh more, the outputs are in doubt. They are taken again if their error would matter in the launch.
 */
#include "compiler/algorithms/linear/scan.h"

#include "compiler/algorithms/linear/cancelling.h"
#include "compiler/ir/functions.h"
#include "compiler/targets/target.h"

#include <math.h>

/* ---- Along a sweep ---- */

void scan_open_balance(const Scan *s, Sweep *sweep) {
  const Linear *d = s->d;
  Builder *b = d->b;
  int lanes = mma_row_lanes(b, target_of(b, d->module), &d->kernel);
  sweep->results = sweep->magnitudes = t_fill(b, ir_f32(b, 0), d->schedule.rows, lanes);
  sweep->terms = t_fill(b, ir_f32(b, 0), d->schedule.rows, d->is_scan_alone ? lanes : 1);
  sweep->old_energy = d->has_delta ? t_fill(b, ir_f32(b, INFINITY), d->schedule.rows, 1) : NO_TILE;
  if (!d->is_scan_alone)
    sweep->energy = sweep->mean_energy = linear_dots(b, sweep->state, sweep->state, NO_TILE);
}

/* A fall is taken to be a steady decay. A steep rise may all come with one token, so it counts fully only from zero. */
static Val mean_between(Builder *b, Val before, Val after) {
  enum { STEEPEST_RISE = 16 };
  Val halvings = ir_log2(b, ir_div(b, before, after)), highest = ir_scaled(b, before, STEEPEST_RISE);
  Val mean = ir_div(b, before, ir_max(b, halvings, ir_f32(b, 1)));
  mean = ir_clamp(b, after, mean, highest);
  return ir_select(b, ir_compare(b, before, CMP_EQ, ir_f32(b, 0)), after, mean);
}

void scan_take_energy(Builder *b, Sweep *sweep, Val energy) {
  sweep->mean_energy = MAP(b, mean_between(b, x[0], x[1]), sweep->energy, energy);
  sweep->energy = energy;
}

Val scan_add_squares(Builder *b, Val sums, Val tile) {
  return t_sum_products(b, linear_times(b, tile, tile), columns_of(sums), sums);
}

void scan_add_outputs(Builder *b, Sweep *sweep, Val out) {
  sweep->results = scan_add_squares(b, sweep->results, out);
  sweep->magnitudes = t_reduce(b, "sum", MAP(b, ir_abs(b, x[0]), out), columns_of(sweep->results), sweep->magnitudes);
}

static Val total(Builder *b, Val tile) { return t_reduce_column(b, "sum", t_reduce(b, "sum", tile, 1, NO_TILE)); }

/* A query is taken to weigh every channel alike. */
void scan_close_balance(const Scan *s, const Sweep *sweep, Val entry) {
  const Linear *d = s->d;
  Builder *b = d->b;
  int channels = d->is_scan_alone ? 1 : columns_of(input_of(d->op, ROLE_K));
  Val results = total(b, sweep->results), terms = total(b, sweep->terms), balances = linear_open(d, d->balances);
  terms = t_scaled(b, terms, ir_f32(b, pow(linear_output_margin(d), -2) / channels));
  Val place = ir_add(b, ir_times(b, entry, d->state_blocks), s->block);
  t_scatter(b, balances, LIST(Val, ir_i32(b, OUTPUT_SQUARES), place), 1, results);
  t_scatter(b, balances, LIST(Val, ir_i32(b, OUTPUT_TERMS), place), 1, terms);
  /* The length of the sum of the rows' magnitudes is at most the sum of their lengths, and seldom much less. */
  Val sums = t_reduce(b, "sum", sweep->magnitudes, 1, NO_TILE);
  Val lengths = MAP(b, ir_sqrt(b, x[0]), t_reduce_column(b, "sum", linear_times(b, sums, sums)));
  t_scatter(b, balances, LIST(Val, ir_i32(b, OUTPUT_LENGTHS), place), 1, lengths);
}

/* ---- The verdict ---- */

typedef struct {
  Val results, terms;
} Balance;

Val linear_sum_places(const Linear *d, Temporary temporary, Val row, Places places) {
  Builder *b = d->b;
  Val sums = t_fill(b, ir_f32(b, 0), 1, places.at_once), tensor = linear_open(d, temporary), count = places.count;
  IR_SCOPE(b, loop, ir_strided_for_begin(b, ir_i32(b, 0), count, ir_i32(b, places.at_once), CHANGING(&sums))) {
    Val indices = indices_from(b, loop.index, 1, places.at_once);
    Val columns = MAP(b, ir_add(b, places.first, ir_times(b, x[0], places.stride)), indices);
    Val found = t_gather(b, tensor, LIST(Val, row, columns), 1);
    sums = MAP(b, ir_add(b, x[0], ir_keep_if(b, ir_compare(b, x[2], CMP_LT, count), x[1])), sums, found, indices);
  }
  return t_extract(b, t_reduce(b, "sum", sums, 1, NO_TILE));
}

static Balance sum_balances(const Linear *d, Val first, Val count, int stride) {
  Places places = {first, count, stride, 64};
  Val results = linear_sum_places(d, d->balances, ir_i32(d->b, OUTPUT_SQUARES), places);
  return (Balance){results, linear_sum_places(d, d->balances, ir_i32(d->b, OUTPUT_TERMS), places)};
}

/* The launch's outputs as a whole must keep the limit, and any of them five times that, beside the larger of their own
 * size and the mean one. A sum that is not finite excuses nothing. */
static Val is_excused(const Linear *d, Balance own, int blocks) {
  enum { ROW_ALLOWANCE = 5 };
  Builder *b = d->b;
  Balance all = sum_balances(d, ir_i32(b, 0), t_param(b, b->i32, d->balances.sizes[1]), 1);
  Val rows = ir_to_f32(b, t_param(b, b->i32, FORMULA(b, "_ * _ * _", d->tokens, d->heads, blocks)));
  Val share = ir_div(b, ir_to_f32(b, d->token_count), rows), mean = ir_mul(b, all.results, share);
  Val allowed = ir_scaled(b, ir_max(b, own.results, mean), ROW_ALLOWANCE * ROW_ALLOWANCE);
  Val is_finite = ir_is_finite(b, all.results), is_met = ir_compare(b, all.terms, CMP_LE, all.results);
  is_met = ir_and(b, is_finite, is_met);
  return ir_and(b, is_met, ir_compare(b, own.terms, CMP_LE, allowed));
}

Val linear_outputs_have_cancelled(const Linear *d, Val block) {
  Builder *b = d->b;
  int blocks = d->state_blocks;
  Val first = ir_add(b, ir_times(b, linear_entry(d, ir_i32(b, 0)), blocks), block);
  Balance own = sum_balances(d, first, linear_segment_count(d), blocks);
  Val verdict = ir_compare(b, own.terms, CMP_GT, own.results);
  IR_IF(b, verdict, CHANGING(&verdict))
    verdict = ir_not(b, is_excused(d, own, blocks));
  return verdict;
}
