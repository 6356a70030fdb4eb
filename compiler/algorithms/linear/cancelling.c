/* Gradients that cancel to far less than their terms, whose roundings to 16 bits then pass their limits.
 *
 * Each chunk records the size of a result, and its fall: how many times larger its terms are. Past a margin that is a
 * doubt, the size that the result would need. It is excused if the launch's other results are that large. */
#include "compiler/algorithms/linear/cancelling.h"

#include "compiler/ir/functions.h"

enum { AT_ONCE = 256 }; /* entries */

/* A row for each measure, with zeros from the entry `end` on. */
static Val load_measures(const Linear *d, int part, Val first, int count, Val end) {
  Builder *b = d->b;
  Val measures = t_iota(b, MEASURES, 1), entries = indices_from(b, first, 1, count);
  Val found = t_gather(b, linear_open(d, d->measures), LIST(Val, ir_i32(b, part), measures, entries), 1);
  return MAP(b, ir_keep_if(b, ir_compare(b, x[1], CMP_LT, end), x[0]), found, entries);
}

static Val share_of(Builder *b, Val count) {
  Val all = ir_to_f32(b, ir_max(b, count, ir_i32(b, 1)));
  return ir_div(b, ir_f32(b, 1), all);
}

static Val entry_count(const Linear *d) { return t_param(d->b, d->b->i32, d->measures.sizes[2]); }

/* A size that is not finite excuses nothing. */
static Val finite_or_zero(Builder *b, Val size) { return ir_keep_if(b, ir_is_finite(b, size), size); }

static Val doubt_of(Builder *b, Val fall, Val size) {
  Val doubt = ir_mul(b, fall, size);
  return ir_keep_if(b, ir_compare(b, doubt, CMP_GT, ir_f32(b, 0)), doubt); /* and so never NaN */
}

/* Columns of each measure's doubt for one chunk of the sequence. A single row has an allowance. */
typedef struct {
  Val usual;     /* the mean, unless a few chunks stand out */
  Val of_rows;   /* the largest among the chunks that fall past the allowance, unless each token is measured */
  Val of_tokens; /* the largest that a single token has, unless the sequence's share of the launch's mean excuses it */
} Doubts;

static Doubts sequence_doubts(const Linear *d) {
  enum { ROW_ALLOWANCE = 4 };
  Builder *b = d->b;
  Val count = linear_chunk_count(d, d->token_count), first_chunk = linear_first_chunk(d, d->sequence);
  Val part = share_of(b, ir_times(b, count, int_attribute(d->op, "group"))), allowance = ir_f32(b, ROW_ALLOWANCE);
  Val means = t_fill(b, ir_f32(b, 0), MEASURES, AT_ONCE), peaks = means, of_rows = means, of_tokens = means,
      all = means;
  MEMBERS(d, CHANGING(&means, &peaks, &of_rows, &of_tokens, &all)) {
    Linear member = linear_member(d, members.index);
    Val first = linear_measure_entry(&member, first_chunk), end = ir_add(b, first, count);
    IR_SCOPE(
        b, loop,
        ir_strided_for_begin(b, first, end, ir_i32(b, AT_ONCE), CHANGING(&means, &peaks, &of_rows, &of_tokens, &all))) {
      Val falls = load_measures(d, FALL, loop.index, AT_ONCE, end);
      Val sizes = load_measures(d, SIZE, loop.index, AT_ONCE, end),
          doubts = MAP(b, doubt_of(b, x[0], x[1]), falls, sizes);
      all = linear_plus(b, all, sizes);
      means = MAP(b, ir_fma(b, x[1], part, x[0]), means, doubts);
      doubts = t_scaled(b, doubts, ir_f32(b, 1.0 / ROW_ALLOWANCE));
      peaks = MAP(b, ir_max(b, x[0], x[1]), peaks, doubts);
      doubts = MAP(b, ir_keep_if(b, ir_compare(b, x[0], CMP_GT, allowance), x[1]), falls, doubts);
      of_rows = MAP(b, ir_max(b, x[0], x[1]), of_rows, doubts);
      of_tokens = MAP(b, ir_max(b, x[0], x[1]), of_tokens, load_measures(d, ROW_DOUBT, loop.index, AT_ONCE, end));
    }
  }
  Doubts doubts = {.usual = t_reduce(b, "max", peaks, 1, t_reduce(b, "sum", means, 1, NO_TILE))};
  Val is_coarse = MAP(b, ir_compare(b, x[0], CMP_LT, ir_i32(b, DQ_ROWS)), t_iota(b, MEASURES, 1));
  doubts.of_rows = MAP(b, ir_keep_if(b, x[0], x[1]), is_coarse, t_reduce(b, "max", of_rows, 1, NO_TILE));
  all = t_reduce(b, "sum", all, 1, NO_TILE);
  all = t_scaled(b, all, share_of(b, entry_count(d)));
  of_tokens = t_reduce(b, "max", of_tokens, 1, NO_TILE);
  doubts.of_tokens = MAP(b, ir_keep_if(b, ir_compare(b, x[0], CMP_GT, finite_or_zero(b, x[1])), x[0]), of_tokens, all);
  return doubts;
}

static Val square_over(Builder *b, Val x, Val unit) {
  x = ir_div(b, x, unit);
  return ir_mul(b, x, x);
}

static Val launch_means(const Linear *d) {
  enum { MANY = 4 * AT_ONCE };
  Builder *b = d->b;
  Val zero = ir_i32(b, 0), end = entry_count(d), part = share_of(b, end), means = t_fill(b, ir_f32(b, 0), MEASURES, 1);
  IR_SCOPE(b, loop, ir_strided_for_begin(b, zero, end, ir_i32(b, MANY), CHANGING(&means)))
  means = t_reduce(b, "sum", t_scaled(b, load_measures(d, SIZE, loop.index, MANY, end), part), 1, means);
  return MAP(b, finite_or_zero(b, x[0]), means);
}

static Val doubt_beyond(Builder *b, Val doubt, Val excess, Val row_doubt, Val mean) {
  Val is_excused = ir_compare(b, excess, CMP_LE, ir_f32(b, 0));
  is_excused = ir_and(b, is_excused, ir_compare(b, row_doubt, CMP_LE, mean));
  is_excused = ir_and(b, is_excused, ir_compare(b, mean, CMP_GT, ir_f32(b, 0)));
  return ir_keep_if(b, ir_not(b, is_excused), doubt);
}

/* A doubt above the launch's mean size is still excused, as errors are judged, if no row's is above that, and the
 * launch's doubts have a smaller sum of squares than its sizes. Its own size keeps those squares in range. */
static Val unexcused(const Linear *d, Doubts own, Val means) {
  Builder *b = d->b;
  Val zero = ir_i32(b, 0), end = entry_count(d), excess = t_fill(b, ir_f32(b, 0), MEASURES, AT_ONCE);
  IR_SCOPE(b, loop, ir_strided_for_begin(b, zero, end, ir_i32(b, AT_ONCE), CHANGING(&excess))) {
    Val sizes = load_measures(d, SIZE, loop.index, AT_ONCE, end);
    Val doubts = MAP(b, doubt_of(b, x[0], x[1]), load_measures(d, FALL, loop.index, AT_ONCE, end), sizes);
    excess = MAP(b, ir_add(b, x[0], square_over(b, x[1], x[2])), excess, doubts, own.usual);
    excess = MAP(b, ir_sub(b, x[0], square_over(b, x[1], x[2])), excess, sizes, own.usual);
  }
  excess = t_reduce(b, "sum", excess, 1, NO_TILE);
  return MAP(b, doubt_beyond(b, x[0], x[1], x[2], x[3]), own.usual, excess, own.of_rows, means);
}

static Val has_positive(Builder *b, Val column) {
  return ir_compare(b, linear_largest(b, column), CMP_GT, ir_f32(b, 0));
}

/* The gradients of the last tokens then read all the errors that the state has gathered. */
static Val has_worn_state(const Linear *d) {
  Builder *b = d->b;
  Val any = ir_bool(b, false);
  MEMBERS(d, CHANGING(&any)) {
    Linear member = linear_member(d, members.index);
    for (int block = 0; block < d->state_blocks; block++) {
      Val result = ir_i32(b, LAST_STATE);
      any = ir_or(b, any, linear_has_vanished(&member, result, ir_i32(b, block)));
    }
  }
  return any;
}

Val linear_next_cancelled(const Linear *d, Val means, Val from) {
  Builder *b = d->b;
  Val count = linear_chunk_count(d, d->token_count), first_chunk = linear_first_chunk(d, d->sequence);
  Val to_end = t_fill(b, ir_f32(b, 0), MEASURES, AT_ONCE);
  MEMBERS(d, CHANGING(&to_end)) {
    Linear member = linear_member(d, members.index);
    Val first = linear_measure_entry(&member, first_chunk), end = ir_add(b, first, count);
    IR_SCOPE(b, loop, ir_strided_for_begin(b, ir_add(b, first, from), end, ir_i32(b, AT_ONCE), CHANGING(&to_end))) {
      Val doubts = load_measures(d, ROW_DOUBT, loop.index, AT_ONCE, end);
      Val left = MAP(b, ir_to_f32(b, ir_sub(b, end, x[0])), indices_from(b, loop.index, 1, AT_ONCE));
      left = MAP(b, ir_keep_if(b, ir_compare(b, x[0], CMP_GT, x[1]), x[2]), doubts, means, left);
      to_end = MAP(b, ir_max(b, x[0], x[1]), to_end, left);
    }
  }
  return ir_sub(b, count, ir_to_i32(b, linear_largest(b, to_end)));
}

Cancelled linear_find_cancelled(const Linear *d) {
  Builder *b = d->b;
  Val zero = ir_i32(b, 0);
  Cancelled found = {.first = linear_chunk_count(d, d->token_count)};
  found.means = t_fill(b, ir_f32(b, 0), MEASURES, 1);
  if (linear_has_few_channels(d))
    return (Cancelled){zero, ir_bool(b, true), found.means};
  found.is_whole = d->has_delta ? has_worn_state(d) : ir_bool(b, false);
  Doubts doubts = sequence_doubts(d);
  IR_IF(b, has_positive(b, linear_plus(b, doubts.usual, doubts.of_tokens)),
        CHANGING(&found.is_whole, &found.first, &found.means)) {
    found.means = launch_means(d);
    doubts.usual = MAP(b, ir_keep_if(b, ir_compare(b, x[0], CMP_GT, x[1]), x[0]), doubts.usual, found.means);
    IR_IF(b, has_positive(b, doubts.usual), CHANGING(&found.is_whole))
      found.is_whole = ir_or(b, found.is_whole, has_positive(b, unexcused(d, doubts, found.means)));
    found.first = linear_next_cancelled(d, found.means, zero);
  }
  found.first = ir_select(b, found.is_whole, zero, found.first);
  return found;
}
