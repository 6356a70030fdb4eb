/* States that the delta term wears away.
 *
 * A chunk's rounding errors are small beside the state that it starts from. New values soon drown them, but a state
 * that only shrinks gathers them all. So a sweep keeps the largest size that the state has had, less its decay since.
 * A result that has fallen far below that peak is taken again by the recurrence, which errs only by f32's rounding. */
#include "compiler/algorithms/linear/scan.h"

#include "compiler/algorithms/linear/cancelling.h"
#include "compiler/ir/functions.h"

#include <float.h>
#include <math.h>

enum { PEAK, KEPT };

static int true_key_size(const Linear *d) { return columns_of(input_of(d->op, ROLE_K)); }

bool linear_has_few_channels(const Linear *d) { return d->has_delta && true_key_size(d) < 16; }

/* How far a state may fall for an error of about 1% in bf16. With few channels, most of that comes within one chunk. */
static double deepest_fall(const Linear *d) { return fmin(true_key_size(d) / 8.0, 16); }

/* The gradients that read a state have twice its limit, and cost far more to take again. */
enum { FURTHER_FOR_GRADIENTS = 8 };

/* A peak also halves every 16 K tokens. A state that falls more slowly has betas too small to gather much error. */
static double chunk_leak(const Linear *d) { return exp2(-d->schedule.keys / (16.0 * true_key_size(d))); }

Val linear_gathered_errors(const Linear *d, Val retention) {
  enum { FADING = -3 };
  Builder *b = d->b;
  Val fades = ir_compare(b, retention, CMP_LE, ir_f32(b, FADING)), fresh = ir_f32(b, 1);
  return ir_select(b, fades, fresh, ir_f32(b, WORN_ERROR * WORN_ERROR));
}

/* ---- Along a sweep ---- */

static Val row_sizes(Builder *b, Val state, Val start) {
  return t_reduce(b, "max", MAP(b, ir_abs(b, x[0]), state), 1, start);
}
static Val largest(Builder *b, Val column) { return t_reduce_column(b, "max", column); }

Sweep scan_start(const Scan *s, Val state) {
  const Linear *d = s->d;
  Builder *b = d->b;
  Sweep sweep = {.state = state};
  if (d->has_delta) {
    sweep.peaks = s->has_results ? row_sizes(b, state, NO_TILE) : t_fill(b, ir_f32(b, 0), d->schedule.rows, 1);
    sweep.kept = s->has_results ? NO_TILE : t_fill(b, ir_f32(b, 1), 1, 1);
  }
  return sweep;
}

/* The squares of a row's errors grow with the log of its fall, which counts on the way back even before it is worn. */
static Val early_wear(Builder *b, Val size, Val peak) {
  Val one = ir_f32(b, 1), halvings = ir_log2(b, ir_div(b, peak, size));
  Val factor = ir_scaled(b, ir_sub(b, halvings, one), 2);
  return ir_select(b, ir_compare(b, factor, CMP_GT, one), factor, one);
}

/* A worn row may be off by three times the limit, as if its readers had cancelled that much further than they may. The
 * gradients are only sampled, so there it counts twice. One row varies more than a whole block, so a short fall does
 * not count. */
static Val wear_factors(const Linear *d, Val sizes, Val peaks) {
  Builder *b = d->b;
  double fall = fmax(deepest_fall(d) * (d->is_backward ? FURTHER_FOR_GRADIENTS : 1), 4);
  Val worn = ir_f32(b, pow(d->is_backward ? 6 * linear_margin(d, DQ_READ) : 3 * linear_output_margin(d), 2));
  Val sound = d->is_backward ? MAP(b, early_wear(b, x[0], x[1]), sizes, peaks) : t_fill(b, ir_f32(b, 1), 1, 1);
  return MAP(b, ir_select(b, ir_compare(b, ir_scaled(b, x[0], fall), CMP_LT, x[1]), worn, x[2]), sizes, peaks, sound);
}

/* Gives the rows' energies, if `has_readers`. */
static Val measure_state(const Linear *d, Sweep *sweep, bool has_readers) {
  Builder *b = d->b;
  Val energy = has_readers ? linear_dots(b, sweep->state, sweep->state, NO_TILE) : NO_TILE;
  if (sweep->peaks.ptr) {
    Val sizes = row_sizes(b, sweep->state, NO_TILE);
    energy = has_readers ? linear_times(b, energy, wear_factors(d, sizes, sweep->peaks)) : NO_TILE;
    sweep->peaks = MAP(b, ir_max(b, x[0], x[1]), sweep->peaks, sizes);
  }
  return energy;
}

/* The delta term takes less than half of a state in K tokens. */
int linear_watch_period(const Linear *d) {
  int period = 1;
  while (2 * period * d->schedule.keys <= true_key_size(d))
    period *= 2;
  return period;
}

void scan_watch_start(const Scan *s, const Sweep *sweep, Val first, Val end) {
  Builder *b = s->d->b;
  Val zero = ir_i32(b, 0), is_first = ir_compare(b, first, CMP_EQ, zero);
  IR_IF(b, ir_and(b, is_first, ir_compare(b, end, CMP_GT, zero)), NULL, 0)
    linear_record_energy(s->d, s->first_chunk, s->block, linear_dots(b, sweep->state, sweep->state, NO_TILE), true);
}

void scan_watch(const Scan *s, Sweep *sweep, Val step, Val gate) {
  const Linear *d = s->d;
  Builder *b = d->b;
  bool has_readers = s->has_results && !d->is_scan_alone, records = has_readers && d->is_backward;
  if (!sweep->peaks.ptr && !has_readers)
    return;
  if (sweep->peaks.ptr) {
    gate = t_scaled(b, gate, ir_f32(b, chunk_leak(d)));
    sweep->peaks = linear_times(b, sweep->peaks, gate);
    sweep->kept = sweep->kept.ptr ? linear_times(b, sweep->kept, gate) : NO_TILE;
  }
  Val phase = ir_and(b, step, ir_i32(b, linear_watch_period(d) - 1)),
      is_due = ir_compare(b, phase, CMP_EQ, ir_i32(b, 0));
  if (records)
    is_due = ir_or(b, is_due, ir_compare(b, ir_plus(b, step, 1), CMP_EQ, s->chunk_count));
  WHEN(b, is_due, &sweep->peaks, &sweep->energy, &sweep->mean_energy) {
    Val energy = measure_state(d, sweep, has_readers);
    if (records)
      linear_record_energy(d, ir_add(b, s->first_chunk, step), s->block, energy, false);
    else if (has_readers)
      scan_take_energy(b, sweep, energy);
  }
}

/* ---- Across segments ---- */

void scan_store_peak(const Scan *s, Val entry, const Sweep *sweep) {
  Builder *b = s->d->b;
  if (!sweep->peaks.ptr)
    return;
  Val peaks = linear_open(s->d, s->d->peaks), peak = largest(b, row_sizes(b, sweep->state, sweep->peaks));
  t_scatter(b, peaks, LIST(Val, s->block, entry, ir_i32(b, PEAK)), 1, peak);
  t_scatter(b, peaks, LIST(Val, s->block, entry, ir_i32(b, KEPT)), 1, sweep->kept);
}

void scan_inherit_peaks(const Scan *s, Val first_entry, Val entry, Val initial, Sweep *sweep) {
  const Linear *d = s->d;
  Builder *b = d->b;
  Val peaks = linear_open(d, d->peaks), peak = ir_f32(b, 0), kept = ir_f32(b, 1);
  IR_SCOPE(b, loop, ir_for_begin(b, first_entry, entry, CHANGING(&peak, &kept))) {
    Val own = t_element(b, peaks, LIST(Val, s->block, loop.index, ir_i32(b, PEAK)));
    Val gate = t_element(b, peaks, LIST(Val, s->block, loop.index, ir_i32(b, KEPT)));
    peak = ir_max(b, ir_mul(b, peak, gate), own);
    kept = ir_mul(b, kept, gate);
  }
  /* The peak is the whole block's, so each row takes its share, or a quiet one would seem worn. */
  Val sizes = sweep->peaks, most = MAP(b, ir_max(b, x[0], ir_f32(b, FLT_MIN)), largest(b, sizes));
  Val shares = t_scaled(b, MAP(b, ir_div(b, x[0], x[1]), sizes, most), peak);
  sweep->peaks =
      MAP(b, ir_max(b, ir_max(b, ir_mul(b, x[0], kept), x[1]), x[2]), row_sizes(b, initial, NO_TILE), shares, sizes);
  if (sweep->energy.ptr)
    sweep->energy = sweep->mean_energy = measure_state(d, sweep, true);
}

/* ---- The verdict ---- */

static Val verdict_place(const Linear *d, Val result, Val block) {
  Builder *b = d->b;
  Val place = ir_add(b, ir_mul(b, result, t_param(b, b->i32, linear_sequence_items(d))), d->sequence);
  place = ir_add(b, ir_mul(b, place, t_param(b, b->i32, d->value_heads)), d->head);
  return ir_add(b, ir_times(b, place, d->state_blocks), block);
}

void scan_judge(const Scan *s, const Sweep *sweep, Val result, Val is_wanted) {
  const Linear *d = s->d;
  Builder *b = d->b;
  Val peak = largest(b, sweep->peaks), size = largest(b, row_sizes(b, sweep->state, NO_TILE));
  Val fall = ir_f32(b, deepest_fall(d));
  if (d->is_backward)
    fall = ir_select(b, d->is_reversed, fall, ir_f32(b, FURTHER_FOR_GRADIENTS * deepest_fall(d)));
  size = t_extract(b, t_scaled(b, size, fall));
  Val has_vanished = linear_has_few_channels(d) ? ir_bool(b, true) : ir_compare(b, size, CMP_LT, t_extract(b, peak));
  StateSizes sizes = scan_state_sizes(s, sweep);
  Val parts[] = {[STATE_SIZE] = sizes.mean,
                 [STATE_DOUBT] = ir_select(b, has_vanished, ir_f32(b, INFINITY), sizes.doubt)};
  Val place = verdict_place(d, result, s->block);
  for (int i = 0; i < COUNT(parts); i++) {
    Val part = t_fill(b, ir_keep_if(b, is_wanted, parts[i]), 1, 1);
    t_scatter(b, linear_open(d, d->verdicts), LIST(Val, ir_i32(b, i), place), 1, part);
  }
}

static Val has_doubt_above(const Linear *d, Val result, Val block, double least) {
  Builder *b = d->b;
  if (!d->has_delta)
    return ir_bool(b, false);
  Val place = verdict_place(d, result, block), part = ir_i32(b, STATE_DOUBT);
  Val doubt = t_element(b, linear_open(d, d->verdicts), LIST(Val, part, place));
  return ir_compare(b, doubt, CMP_GT, ir_f32(b, least));
}

Val linear_has_vanished(const Linear *d, Val result, Val block) { return has_doubt_above(d, result, block, FLT_MAX); }
Val linear_is_in_doubt(const Linear *d, Val result, Val block) { return has_doubt_above(d, result, block, 0); }
