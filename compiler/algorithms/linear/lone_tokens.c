/* Each token's gradients beside their terms.
 *
 * Where one token holds nearly all of a state or of its gradient, a product with either is one number times that
 * token's row. The number cancels under a norm, and else by chance. Its terms follow from the lengths of its factors.
 * What is rounded on the way is the states at a chunk's borders, and within it C and dv. All sizes here are squares, in
 * columns of the chunk's tokens, and each factor is taken to weigh every channel alike. */
#include "compiler/algorithms/linear/cancelling.h"

#include "compiler/algorithms/linear/chunk.h"

#include "compiler/ir/functions.h"

#include <math.h>

enum { TOKEN_ALLOWANCE = 5 }; /* in margins, as a row has of the limit */

static Val product(Builder *b, Val first, Val second, Val third) {
  return linear_times(b, linear_times(b, first, second), third);
}

static Val sum_of(Builder *b, Val column) { return t_reduce_down(b, "sum", column); }
static Val times(Builder *b, Val tile, double factor) { return t_scaled(b, tile, ir_f32(b, factor)); }

/* ---- Terms ---- */

typedef struct {
  Val t[TOKEN_SQUARES];
  Val news, dv;    /* with their factors of beta */
  Val corrections; /* the same, and as large as their errors make them count */
  Met state, gradient;
  double per_key, per_value;
} Tokens;

/* C also has the errors that the state has gathered, in as many channels as last. */
static Val correction_errors(const Linear *d, ChunkItem item) {
  Builder *b = d->b;
  Val retention = d->has_channel_gates ? ir_log2(b, linear_last_square(d, item.index, KEPT_SQUARES))
                                       : linear_retention(d, item.index);
  return linear_gathered_errors(d, retention);
}

static Tokens load_tokens(const Linear *d, ChunkItem item) {
  Builder *b = d->b;
  Tokens all = {.per_key = 1.0 / columns_of(input_of(d->op, ROLE_K)),
                .per_value = 1.0 / columns_of(input_of(d->op, ROLE_V))};
  Val *t = all.t, written = NO_TILE, recalled = NO_TILE;
  for (TokenSquares i = QUERY_SQUARES; i <= DK_SQUARES; i++)
    t[i] = i != CORRECTION_SQUARES || d->has_delta ? linear_load_squares(d, item.index, i) : NO_TILE;
  all.news = linear_times(b, t[RESIDUAL_SQUARES], t[BETA_SQUARES]);
  all.dv = linear_times(b, t[FOUND_SQUARES], t[BETA_SQUARES]);
  if (d->has_delta) {
    all.corrections = linear_times(b, t[CORRECTION_SQUARES], t[BETA_SQUARES]);
    all.corrections = t_scaled(b, all.corrections, correction_errors(d, item));
    written = linear_times(b, all.corrections, t[KEY_SQUARES]);
    recalled = linear_times(b, all.dv, t[KEY_SQUARES]);
  }
  all.state = linear_met_by_tokens(d, item, false, written);
  all.gradient = linear_met_by_tokens(d, item, true, recalled);
  return all;
}

/* Those through the chunk's borders, and all. */
typedef struct {
  Val border, all;
} Terms;

/* dq is dout S. */
static Terms dq_terms(const Linear *d, const Tokens *all) {
  Builder *b = d->b;
  Val scale = linear_scalar(d, ROLE_SCALE), factor = ir_scaled(b, ir_mul(b, scale, scale), all->per_value);
  Val dout = t_scaled(b, all->t[DOUT_SQUARES], factor);
  Val reading = times(b, dout, linear_rounding_for_dq(d));
  Terms terms = {.border = linear_times(b, reading, all->state.even)};
  terms.all = linear_times(b, reading, all->state.border);
  if (d->has_delta) {
    Val own = linear_times(b, all->corrections, all->t[KEY_SQUARES]);
    terms.all = linear_add_product(b, terms.all, dout, linear_plus(b, own, all->state.rounded));
  }
  return terms;
}

/* U dS, without the token's own query, and not yet shared among the values. */
static Val writing_terms(const Linear *d, const Tokens *all) {
  Builder *b = d->b;
  Val terms = linear_times(b, all->news, all->gradient.border);
  if (!d->has_delta)
    return terms;
  terms = linear_add_product(b, terms, all->news, all->gradient.rounded);
  return linear_add_product(b, terms, all->corrections, all->gradient.whole);
}

/* dk is U dS - dv S. */
static Terms dk_terms(const Linear *d, const Tokens *all, Val writing) {
  Builder *b = d->b;
  Terms terms = {.border = linear_times(b, all->news, all->gradient.even), .all = writing};
  if (d->has_delta) {
    terms.border = linear_add_product(b, terms.border, all->dv, all->state.even);
    Val own = product(b, all->corrections, all->t[DOUT_SQUARES], all->t[QUERY_SQUARES]);
    Val state = MAP(b, ir_max(b, x[0], x[1]), all->state.whole, all->state.border);
    terms.all = linear_plus(b, terms.all, linear_add_product(b, own, all->dv, state));
  }
  terms.border = times(b, terms.border, all->per_value);
  terms.all = times(b, terms.all, all->per_value);
  return terms;
}

/* ---- Doubts ---- */

Val linear_needed_squares(const Linear *d, Measure measure, Val terms) {
  return times(d->b, terms, pow(TOKEN_ALLOWANCE * linear_margin(d, measure), -2));
}

static void record_doubt(const Linear *d, Val chunk, Measure measure, Val needed, Val results) {
  Builder *b = d->b;
  needed = MAP(b, ir_keep_if(b, ir_compare(b, x[0], CMP_GT, x[1]), x[0]), needed, results);
  needed = MAP(b, ir_scaled(b, ir_sqrt(b, x[0]), d->schedule.keys), t_reduce_down(b, "max", needed));
  linear_record(d, chunk, ROW_DOUBT, measure, needed);
}

static void record_size(const Linear *d, Val chunk, Measure measure, Val results) {
  linear_record(d, chunk, SIZE, measure, sum_of(d->b, MAP(d->b, ir_sqrt(d->b, x[0]), results)));
}

/* Rows of dq and dk that are not final wait for the sum over their group and for the norm. */
static void judge(const Linear *d, Val chunk, Measure measure, Terms terms, Val results) {
  Builder *b = d->b;
  Val border = sum_of(b, terms.border), needed = linear_needed_squares(d, measure, terms.all);
  linear_record_fall(d, chunk, measure, MAP(b, ir_sqrt(b, ir_div(b, x[0], x[1])), border, sum_of(b, results)));
  record_size(d, chunk, measure, results);
  if (measure != DV_ROWS && d->key_gradients.rank)
    linear_record_squares(d, chunk, DQ_NEEDED + measure - DQ_ROWS, needed);
  else
    record_doubt(d, chunk, measure, needed, results);
}

/* dbeta is the product of dv over beta with the residual, and counts as at least its terms. */
static void judge_dbeta(const Linear *d, ChunkItem item, const Tokens *all, Val found_terms) {
  Builder *b = d->b;
  const Val *t = all->t;
  Val terms = linear_times(b, found_terms, t[RESIDUAL_SQUARES]);
  if (d->has_delta) {
    Val recalled = times(b, linear_times(b, t[KEY_SQUARES], all->state.border), all->per_key);
    terms = linear_add_product(b, terms, t[FOUND_SQUARES], linear_plus(b, recalled, t[CORRECTION_SQUARES]));
  }
  Val slopes = linear_strength_slopes(d, chunk_patch(d, item, NO_TILE));
  slopes = slopes.ptr ? linear_times(b, slopes, slopes) : NO_TILE;
  terms = linear_needed_squares(d, DBETA_ROWS, linear_times(b, terms, slopes));
  Val results = product(b, t[FOUND_SQUARES], t[RESIDUAL_SQUARES], slopes);
  record_size(d, item.index, DBETA_ROWS, results);
  record_doubt(d, item.index, DBETA_ROWS, terms, results);
}

/* Each token gets that of the next. */
static Val load_following(const Linear *d, ChunkItem item, TokenSquares which) {
  Builder *b = d->b;
  int size = d->schedule.keys;
  Val next = indices_from(b, ir_i32(b, 1), size, 1), place[] = {NO_TILE, d->head, ir_i32(b, which), NO_TILE};
  place[0] = MAP(b, ir_add(b, item.index, ir_shift_right(b, x[0], __builtin_ctz((unsigned)size))), next);
  place[3] = MAP(b, ir_and(b, x[0], ir_i32(b, size - 1)), next);
  Val found = t_gather(b, linear_open(d, d->squares), place, COUNT(place), 1);
  return MAP(b, ir_keep_if(b, ir_compare(b, ir_add(b, item.first, x[1]), CMP_LT, d->token_count), x[0]), found, next);
}

/* One gate for a head sums over the channels, where the errors of similar keys add up. A token's C shows how far. */
static Val recalling_terms(const Linear *d, ChunkItem item, const Tokens *all) {
  Builder *b = d->b;
  Val dv = load_following(d, item, FOUND_SQUARES);
  dv = linear_times(b, dv, load_following(d, item, BETA_SQUARES));
  return times(b, linear_times(b, dv, load_following(d, item, CORRECTION_SQUARES)), all->per_value);
}

/* Behind a token that holds most of the state, dg is that token's k U dS. Any other dg of a head has many terms, and
 * counts as at least those, so its own size would say nothing. */
static void judge_dg(const Linear *d, ChunkItem item, const Tokens *all, Val writing) {
  enum { MOST_OF_STATE = 4 };
  Builder *b = d->b;
  Val results = load_following(d, item, DG_SQUARES), own = linear_times(b, all->news, all->t[KEY_SQUARES]);
  Val counts = t_fill(b, ir_f32(b, 1), d->schedule.keys, 1);
  Val keys = times(b, all->t[KEY_SQUARES], all->per_key * all->per_value);
  if (linear_activates_gates(d))
    counts = linear_over(b, results, load_following(d, item, DLOG_SQUARES));
  if (!d->has_channel_gates) {
    Val others = times(b, all->state.whole, MOST_OF_STATE);
    counts = MAP(b, ir_keep_if(b, ir_compare(b, x[1], CMP_GT, x[2]), x[0]), counts, own, others);
  }
  counts = linear_needed_squares(d, DG_ROWS, counts);
  Val crossing = product(b, all->news, all->gradient.border, keys); /* it has both states' roundings, so counts twice */
  Val terms = linear_add_product(b, crossing, writing, keys);
  if (d->has_delta && !d->has_channel_gates)
    terms = linear_plus(b, terms, recalling_terms(d, item, all));
  record_size(d, item.index, DG_ROWS, results);
  record_size(d, item.index, DG_BORDER, results);
  record_doubt(d, item.index, DG_ROWS, linear_times(b, terms, counts), results);
  IR_IF(b, ir_compare(b, ir_plus(b, item.first, d->schedule.keys), CMP_LT, d->token_count), NULL, 0) {
    Val last = ir_i32(b, d->schedule.keys - 1), tokens = t_iota(b, d->schedule.keys, 1);
    crossing = MAP(b, ir_select(b, ir_compare(b, x[2], CMP_EQ, last), x[1], x[0]), crossing, terms, tokens);
    crossing = linear_times(b, crossing, counts);
    record_doubt(d, ir_plus(b, item.index, 1), DG_BORDER, crossing, results);
  }
}

void linear_measure_tokens(const Linear *d, ChunkItem item) {
  Builder *b = d->b;
  Tokens all = load_tokens(d, item);
  Val writing = writing_terms(d, &all);
  Val keys = times(b, all.t[KEY_SQUARES], all.per_key), found_terms = linear_times(b, keys, all.gradient.border);
  Terms dv_terms = {.border = product(b, keys, all.gradient.even, all.t[BETA_SQUARES])};
  dv_terms.all = linear_times(b, found_terms, all.t[BETA_SQUARES]);
  judge(d, item.index, DQ_ROWS, dq_terms(d, &all), all.t[DQ_SQUARES]);
  judge(d, item.index, DK_ROWS, dk_terms(d, &all, writing), all.t[DK_SQUARES]);
  judge(d, item.index, DV_ROWS, dv_terms, all.dv);
  judge_dg(d, item, &all, writing);
  if (linear_has(d, ROLE_BETA))
    judge_dbeta(d, item, &all, found_terms);
}
