/* Single rows of the outputs and the states that cancel by chance.
 *
 * Where one token holds nearly all of a state, a product with that state is one number times the token's row, and so is
 * each of the state's own channels. That number can be far smaller than its terms. It matters only where those are far
 * larger than the launch's mean row, so this kernel seldom reads more than a few sizes for each chunk. */
#include "compiler/algorithms/linear/scan.h"

#include "compiler/algorithms/linear/cancelling.h"
#include "compiler/algorithms/linear/chunk.h"
#include "compiler/ir/functions.h"

#include <math.h>

enum { CHUNKS_AT_ONCE = 16 };

/* How many times larger than a row its terms may be, after one rounding. */
static double row_margin(const Linear *d) { return 5 * linear_output_margin(d); }

/* ---- States ---- */

/* Only the delta term takes errors from one channel to another. A state that is stored by rows has none of those. */
static bool reviews_states(const Linear *d) {
  return d->has_delta && !d->is_stored_by_rows && (!d->is_backward || linear_has(d, ROLE_STATE));
}

static Val total(Builder *b, Val column) { return t_extract(b, t_reduce_column(b, "sum", column)); }

/* If a state is one token's, each magnitude is its row's length times its column's, over the length of the whole. For
 * many tokens it is 0.8 times that on average. */
static Val is_lone(Builder *b, Val state, Val channel_lengths, Val length) {
  Val magnitudes = total(b, linear_magnitudes(b, state, NO_TILE));
  Val row_lengths = total(b, MAP(b, ir_sqrt(b, x[0]), linear_dots(b, state, state, NO_TILE)));
  Val share = ir_div(b, magnitudes, channel_lengths);
  share = ir_mul(b, share, ir_div(b, length, row_lengths));
  return ir_compare(b, share, CMP_GT, ir_f32(b, 0.97));
}

StateSizes scan_state_sizes(const Scan *s, const Sweep *sweep) {
  const Linear *d = s->d;
  Builder *b = d->b;
  if (!reviews_states(d))
    return (StateSizes){ir_f32(b, 0), ir_f32(b, 0)};
  int channels = columns_of(input_of(d->op, ROLE_K));
  Val state = sweep->state, squares = t_transpose(b, t_sum_rows(b, linear_times(b, state, state), d->kernel.waves));
  Val lengths = MAP(b, ir_sqrt(b, x[0]), squares), all = total(b, lengths), energy = total(b, squares);
  Val terms = sweep->old_energy.ptr ? ir_min(b, energy, total(b, sweep->old_energy)) : energy;
  terms = ir_sqrt(b, ir_scaled(b, terms, 1.0 / channels));
  Val needed = ir_scaled(b, terms, WORN_ERROR / row_margin(d) / (d->is_backward ? 2 : 1));
  needed = ir_keep_if(b, is_lone(b, state, all, ir_sqrt(b, energy)), needed);
  return (StateSizes){.mean = ir_scaled(b, all, 1.0 / channels), .doubt = needed};
}

/* A mean that is not finite excuses nothing. */
static Val mean_of(const Linear *d, Temporary sizes, int part, Val places, Val count) {
  Builder *b = d->b;
  Val mean = linear_sum_places(d, sizes, ir_i32(b, part), (Places){ir_i32(b, 0), places, 1, 1024});
  mean = ir_div(b, mean, ir_to_f32(b, count));
  return ir_keep_if(b, ir_is_finite(b, mean), mean);
}

static void excuse_states(const Linear *d) {
  enum { AT_ONCE = 1024 };
  Builder *b = d->b;
  Val count = t_param(b, b->i32, FORMULA(b, "_ / _", d->verdicts.sizes[1], d->is_backward ? BACK_RESULTS : 1));
  Val mean = mean_of(d, d->verdicts, STATE_SIZE, count, count), verdicts = linear_open(d, d->verdicts);
  IR_SCOPE(b, loop, ir_strided_for_begin(b, ir_i32(b, 0), count, ir_i32(b, AT_ONCE), NULL, 0)) {
    Val places[] = {ir_i32(b, STATE_DOUBT), NO_TILE};
    places[1] = indices_from(b, loop.index, AT_ONCE, 1);
    Val doubts = t_gather(b, verdicts, places, COUNT(places), 1);
    doubts = MAP(b, ir_keep_if(b, ir_compare(b, x[0], CMP_GT, mean), x[0]), doubts);
    t_scatter(b, verdicts, places, COUNT(places), 1, doubts);
  }
}

/* ---- Outputs: all sizes here are squares ---- */

static Val mean_output(const Linear *d) {
  Builder *b = d->b;
  Val places = t_param(b, b->i32, d->balances.sizes[1]);
  Val rows = t_param(b, b->i32, FORMULA(b, "max(_ * _, 1)", d->tokens, d->heads));
  Val mean = mean_of(d, d->balances, OUTPUT_LENGTHS, places, rows);
  return ir_scaled(b, ir_mul(b, mean, mean), (double)d->schedule.rows / d->value_size);
}

void scan_record_energy(const Scan *s, Val step, Val gate, Sweep *sweep) {
  Builder *b = s->d->b;
  Val energy = linear_dots(b, sweep->state, sweep->state, NO_TILE);
  t_store(b, s->energies, step, t_transpose(b, energy));
  if (sweep->old_energy.ptr)
    sweep->old_energy = linear_times(b, linear_times(b, energy, gate), gate);
}

/* A column of one of Linear.gates. The scan alone has none, and takes the largest that it could be. */
static Val lone_gates(const Linear *d, Val chunks, int gate, double largest) {
  Builder *b = d->b;
  if (d->is_scan_alone)
    return t_fill(b, ir_f32(b, largest), 1, 1);
  Val place[] = {chunks, d->head, ir_i32(b, gate), NO_TILE};
  place[3] = ir_i32(b, 0);
  return t_gather(b, linear_open(d, d->gates), place, COUNT(place), 1);
}

/* A square. An error that is a single number can be well above its mean, as in a few slow channels, or in a Z without
 * its low half. */
static double lone_error(const Linear *d) { return d->schedule.lazy ? 4 : d->has_channel_gates ? 2 : 1; }

/* A column, from `chunk` on: the size that a row needs if its query has a length of 1. */
static Val needed_sizes(const Linear *d, Val chunk, int count) {
  Builder *b = d->b;
  Val zero = ir_i32(b, 0), all = t_param(b, b->i32, d->chunks);
  Val view = t_view(b, linear_open(d, d->energies), LIST(Val, zero, d->head, zero, zero), 0, all);
  Val energies = t_reduce(b, "sum", t_load(b, view, chunk, count, d->value_size), 1, NO_TILE);
  Val errors = t_fill(b, ir_f32(b, lone_error(d)), 1, 1);
  if (d->has_delta) {
    Val gates = lone_gates(d, indices_from(b, chunk, count, 1), STATE_GATE, 1);
    errors = MAP(b, ir_max(b, linear_gathered_errors(d, ir_log2(b, x[0])), x[1]), gates, errors);
  }
  energies = linear_times(b, energies, errors);
  return t_scaled(b, energies, ir_f32(b, pow(row_margin(d), -2) / columns_of(input_of(d->op, ROLE_K))));
}

static Val load_rows(const Linear *d, Val view, Val first, int columns) {
  return t_widen(d->b, t_load(d->b, view, first, d->schedule.keys, columns));
}

/* Channel gates may leave both a query and the state in the same few channels, or only the query. The fourth powers
 * give about the geometric mean of those cases. */
static Val weigh_channels(const Linear *d, Val queries) {
  Builder *b = d->b;
  Val squares = linear_times(b, queries, queries), sums = t_reduce(b, "sum", squares, 1, NO_TILE);
  if (!d->has_channel_gates)
    return sums;
  double normal = columns_of(input_of(d->op, ROLE_K)) / 3.0;
  return MAP(b, ir_max(b, x[0], ir_sqrt(b, ir_scaled(b, x[1], normal))), sums,
             linear_dots(b, squares, squares, NO_TILE));
}

/* As the scan multiplies them with the state. */
static Val decayed_queries(const Linear *d, ChunkItem item) {
  Builder *b = d->b;
  int size = d->schedule.keys;
  Val view = d->is_scan_alone        ? linear_token_view(d, linear_input(d, ROLE_W), d->head)
             : linear_has_factors(d) ? linear_chunk_view(d, d->factors, item.index, DECAYED_QUERIES * size, size)
                                     : linear_key_view(d, ROLE_Q);
  Val queries = load_rows(d, view, linear_has_factors(d) ? ir_i32(b, 0) : item.first, d->key_size);
  bool has_gates = !d->is_scan_alone && (linear_is_scaled(d) || !linear_has_factors(d));
  return weigh_channels(d, linear_times(b, queries, has_gates ? load_gate_column(d, item, OUTPUT_GATE) : NO_TILE));
}

/* Above zero if any row is in doubt. */
static Val review_chunk(Linear d, Val chunk, Val mean) {
  Builder *b = d.b;
  ChunkItem item = linear_find_chunk(&d, chunk);
  Val doubt = ir_f32(b, 0);
  IR_IF(b, ir_and(b, item.exists, linear_check_slots(&d)), CHANGING(&doubt)) {
    Val needed = t_extract(b, needed_sizes(&d, chunk, 1));
    needed = t_scaled(b, decayed_queries(&d, item), needed);
    Val out = linear_token_view(&d, linear_output(&d, LINEAR_OUT), d.head);
    Val found = load_rows(&d, out, item.first, d.value_size);
    found = linear_dots(b, found, found, NO_TILE);
    needed = MAP(b, ir_keep_if(b, ir_compare(b, x[0], CMP_GT, ir_max(b, x[1], mean)), x[0]), needed, found);
    doubt = linear_largest(b, needed);
  }
  return doubt;
}

static void review_chunks(const Linear *d, Val first, Val mean) {
  Builder *b = d->b;
  Val chunks = indices_from(b, first, CHUNKS_AT_ONCE, 1), doubts = needed_sizes(d, first, CHUNKS_AT_ONCE);
  doubts = linear_times(b, doubts, lone_gates(d, chunks, LOUDEST_QUERY, 4)); /* w is about beta k */
  doubts = MAP(b, ir_keep_if(b, ir_compare(b, x[0], CMP_GT, mean), x[0]), doubts);
  Val zero = ir_f32(b, 0);
  IR_IF(b, ir_compare(b, linear_largest(b, doubts), CMP_GT, zero), CHANGING(&doubts))
    IR_SCOPE(b, loop, ir_for_begin(b, first, ir_plus(b, first, CHUNKS_AT_ONCE), CHANGING(&doubts))) {
      Val is_own = MAP(b, ir_compare(b, x[0], CMP_EQ, loop.index), chunks);
      Val doubt = linear_largest(b, MAP(b, ir_keep_if(b, x[0], x[1]), is_own, doubts));
      IR_IF(b, ir_compare(b, doubt, CMP_GT, zero), CHANGING(&doubt))
        doubt = review_chunk(*d, loop.index, mean);
      doubts = MAP(b, ir_select(b, x[0], doubt, x[1]), is_own, doubts);
    }
  t_scatter(b, linear_open(d, d->doubts), LIST(Val, d->head, chunks), 1, doubts);
}

/* Each workgroup sums the mean for itself, so there are few. One more takes the states. */
void linear_review(const Linear *whole) {
  enum { FOR_EACH_UNIT = 2 };
  Linear own = *whole, *d = &own;
  Builder *b = d->b;
  bool has_states = reviews_states(d);
  if (d->is_backward && !has_states)
    return;
  Formula workers = d->is_backward ? f_int(b, 0)
                                   : FORMULA(b, "min(ceil_div(_, _), ceil_div(_ * device.units, max(_, 1)))", d->chunks,
                                             CHUNKS_AT_ONCE, FOR_EACH_UNIT, d->heads);
  Schedule schedule = {.waves = 4};
  linear_begin(d, "gated_delta_review", &schedule, FORMULA(b, "_ + _", workers, has_states), f_int(b, 1));
  Val worker = t_work(b, 1), count = t_param(b, b->i32, workers), has_chunks = ir_compare(b, worker, CMP_LT, count);
  if (has_states) {
    Val is_first = ir_compare(b, d->head, CMP_EQ, ir_i32(b, 0));
    IR_IF(b, ir_and(b, is_first, ir_not(b, has_chunks)), NULL, 0)
      excuse_states(d);
  }
  if (d->is_backward)
    return;
  IR_IF(b, has_chunks, NULL, 0) {
    Val mean = mean_output(d), first = ir_times(b, worker, CHUNKS_AT_ONCE), step = ir_times(b, count, CHUNKS_AT_ONCE);
    IR_SCOPE(b, loop, ir_strided_for_begin(b, first, t_param(b, b->i32, d->chunks), step, NULL, 0))
    review_chunks(d, loop.index, mean);
  }
}

Val linear_has_doubtful_rows(const Linear *d, Val first, Val count) {
  Builder *b = d->b;
  first = ir_add(b, first, linear_first_chunk(d, d->sequence));
  Val sum = linear_sum_places(d, d->doubts, d->head, (Places){first, count, 1, 256});
  return ir_compare(b, sum, CMP_GT, ir_f32(b, 0));
}
