/* Gradients that cancel to far less than their terms, whose roundings to 16 bits then pass their limits.
 *
 * Each chunk records the size of a result, and its fall: how many times larger its terms are. Past a margin that is a
 * doubt, the size that the result would need. It is excused if the launch's other results are that large. */
#include "compiler/algorithms/linear/cancelling.h"

#include "compiler/algorithms/linear/chunk.h"

#include "compiler/ir/functions.h"

enum { FALL, SIZE };

/* How many times larger than a result its terms may be, before its error passes about two thirds of the limit. */
static double margin_of(const Linear *d, Measure measure) {
  static const double of_bf16[] = {[DQ_MEASURE] = 6, [DK_MEASURE] = 6, [DBETA_MEASURE] = 6, [DG_MEASURE] = 20};
  static const double of_fp16[] = {[DQ_MEASURE] = 32, [DK_MEASURE] = 32, [DBETA_MEASURE] = 24, [DG_MEASURE] = 60};
  return (linear_is_scaled(d) ? of_fp16 : of_bf16)[measure];
}

bool linear_may_cancel(const Linear *d) { return d->is_backward && (d->has_delta || has(d->op, "l2norm")); }

/* ---- In each chunk ---- */

static Val entry_of(const Linear *d, Val chunk) {
  Builder *b = d->b;
  return ir_add(b, ir_mul(b, d->head, t_param(b, b->i32, d->chunks)), chunk);
}

void linear_clear_measures(const Linear *d, Val chunk) {
  Builder *b = d->b;
  Val entry = entry_of(d, chunk);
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
  Val entry = entry_of(d, chunk);
  t_scatter(b, linear_open(d, d->measures), LIST(Val, ir_i32(b, part), ir_i32(b, measure), entry), 1, value);
}

/* In margins. It is zero within the first, and finite. */
void linear_record_fall(const Linear *d, Val chunk, Measure measure, Val fall) {
  Builder *b = d->b;
  fall = t_scaled(b, fall, ir_f32(b, 1 / margin_of(d, measure)));
  fall = MAP(b, ir_keep_if(b, ir_compare(b, x[0], CMP_GT, ir_f32(b, 1)), x[0]), fall);
  record(d, chunk, FALL, measure, MAP(b, ir_min(b, x[0], ir_f32(b, 0x1p24)), fall));
}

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

/* The kernel of the gradients has no register to spare for this. */
void linear_measure_values(Linear d) {
  ChunkItem item = linear_begin_chunks(&d, "gated_delta_measure", &(Schedule){.waves = 1});
  IR_IF(d.b, ir_and(d.b, item.exists, ir_not(d.b, d.is_faulty)), NULL, 0)
    measure_values(&d, item);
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

/* ---- The verdict ---- */

/* A row for each measure, with zeros from the entry `end` on. */
static Val load_measures(const Linear *d, int part, Val first, int count, Val end) {
  Builder *b = d->b;
  Val measures = t_iota(b, MEASURES, 1), entries = indices_from(b, first, 1, count);
  Val found = t_gather(b, linear_open(d, d->measures), LIST(Val, ir_i32(b, part), measures, entries), 1);
  return MAP(b, ir_keep_if(b, ir_compare(b, x[1], CMP_LT, end), x[0]), found, entries);
}

static Val share_of(Builder *b, Val count) {
  Val all = VAL(b, "arith.sitofp", b->f32, IN(ir_max(b, count, ir_i32(b, 1))));
  return ir_div(b, ir_f32(b, 1), all);
}

static Val doubt_of(Builder *b, Val fall, Val size) {
  Val doubt = ir_mul(b, fall, size);
  return ir_keep_if(b, ir_compare(b, doubt, CMP_GT, ir_f32(b, 0)), doubt); /* and so never NaN */
}

/* A column of each measure's doubt for one chunk of the sequence: the mean, unless a few chunks' rows stand out. */
static Val sequence_doubts(const Linear *d) {
  enum { AT_ONCE = 256, ROW_ALLOWANCE = 4 };
  Builder *b = d->b;
  Val count = linear_chunk_count(d, d->token_count), first_chunk = linear_first_chunk(d, d->sequence);
  Val part = share_of(b, ir_times(b, count, int_attribute(d->op, "group")));
  Val means = t_fill(b, ir_f32(b, 0), MEASURES, AT_ONCE), peaks = means;
  MEMBERS(d, CHANGING(&means, &peaks)) {
    Linear member = linear_member(d, members.index);
    Val first = entry_of(&member, first_chunk), end = ir_add(b, first, count);
    IR_SCOPE(b, loop, ir_strided_for_begin(b, first, end, ir_i32(b, AT_ONCE), CHANGING(&means, &peaks))) {
      Val falls = load_measures(d, FALL, loop.index, AT_ONCE, end);
      Val doubts = MAP(b, doubt_of(b, x[0], x[1]), falls, load_measures(d, SIZE, loop.index, AT_ONCE, end));
      means = MAP(b, ir_fma(b, x[1], part, x[0]), means, doubts);
      peaks = MAP(b, ir_max(b, x[0], ir_scaled(b, x[1], 1.0 / ROW_ALLOWANCE)), peaks, doubts);
    }
  }
  return t_reduce(b, "max", peaks, 1, t_reduce(b, "sum", means, 1, NO_TILE));
}

/* A column of each measure's mean size for a chunk of the launch. */
static Val launch_sizes(const Linear *d) {
  enum { AT_ONCE = 512 };
  Builder *b = d->b;
  Val zero = ir_i32(b, 0), end = t_param(b, b->i32, d->measures.sizes[2]), part = share_of(b, end);
  Val means = t_fill(b, ir_f32(b, 0), MEASURES, AT_ONCE);
  IR_SCOPE(b, loop, ir_strided_for_begin(b, zero, end, ir_i32(b, AT_ONCE), CHANGING(&means)))
  means = MAP(b, ir_fma(b, x[1], part, x[0]), means, load_measures(d, SIZE, loop.index, AT_ONCE, end));
  return t_reduce(b, "sum", means, 1, NO_TILE);
}

/* For all waves alike. */
static Val has_positive(Builder *b, Val column) {
  return ir_compare(b, t_extract(b, t_reduce_column(b, "max", column)), CMP_GT, ir_f32(b, 0));
}

/* A size that is not finite excuses nothing. */
static Val doubt_beyond(Builder *b, Val doubt, Val size) {
  Val is_finite = ir_is_finite(b, size), is_excused = ir_and(b, is_finite, ir_compare(b, doubt, CMP_LE, size));
  return ir_keep_if(b, ir_not(b, is_excused), doubt);
}

/* The gradients of the last tokens then read all the errors that the state has gathered. */
static Val has_worn_state(const Linear *d) {
  Builder *b = d->b;
  Val any = ir_bool(b, false);
  MEMBERS(d, CHANGING(&any)) {
    Linear member = linear_member(d, members.index);
    for (int block = 0; block < d->value_size / d->schedule.rows; block++) {
      Val result = ir_i32(b, LAST_STATE);
      any = ir_or(b, any, linear_has_vanished(&member, result, ir_i32(b, block)));
    }
  }
  return any;
}

Val linear_has_cancelled(const Linear *d) {
  Builder *b = d->b;
  if (linear_has_few_channels(d))
    return ir_bool(b, true);
  Val is_worn = d->has_delta ? has_worn_state(d) : ir_bool(b, false);
  Val doubts = sequence_doubts(d), verdict = has_positive(b, doubts);
  IR_IF(b, verdict, CHANGING(&verdict))
    verdict = has_positive(b, MAP(b, doubt_beyond(b, x[0], x[1]), doubts, launch_sizes(d)));
  return ir_or(b, verdict, is_worn);
}
