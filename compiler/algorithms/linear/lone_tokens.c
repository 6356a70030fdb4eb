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

/* Within a chunk, an error is a single number too, and so can be well above its mean. */
enum { LONE_ERROR = 4 };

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

static Val product(Builder *b, const Val *rows, int count) {
  Val result = rows[0];
  for (int i = 1; i < count; i++)
    result = linear_times(b, result, rows[i]);
  return result;
}
#define PRODUCT(b, ...) product(b, LIST(Val, __VA_ARGS__))

static Val load_product(const Linear *d, Val chunk, const TokenSquares *which, int count) {
  Val rows[TOKEN_SQUARES];
  for (int i = 0; i < count; i++)
    rows[i] = linear_load_squares(d, chunk, which[i]);
  return product(d->b, rows, count);
}

static Val sum_of(Builder *b, Val column) { return t_reduce_down(b, "sum", column); }
static Val times(Builder *b, Val tile, double factor) { return t_scaled(b, tile, ir_f32(b, factor)); }

/* ---- What each token meets ---- */

/* The last energy that the scan measured before the chunk, and what the chunks since then have added. */
static Val border_energy(const Linear *d, ChunkItem item, bool is_gradient) {
  Builder *b = d->b;
  Steps steps = linear_steps(d, item, is_gradient);
  Val zero = ir_i32(b, 0), is_first = ir_compare(b, steps.own, CMP_EQ, zero);
  Val measured = ir_and(b, ir_max(b, ir_plus(b, steps.own, -1), zero), ir_i32(b, -linear_watch_period(d)));
  Val rows = linear_load_energy(d, ir_add(b, steps.first_chunk, measured), is_gradient, is_first);
  Val energy = t_extract(b, t_reduce(b, "sum", rows, 1, NO_TILE));
  IR_SCOPE(b, loop, ir_for_begin(b, ir_plus(b, measured, 1), steps.own, CHANGING(&energy))) {
    Val chunk = ir_add(b, steps.first_chunk, is_gradient ? ir_sub(b, steps.last, loop.index) : loop.index);
    Val added =
        is_gradient
            ? load_product(d, chunk, LIST(TokenSquares, KEPT_SQUARES, QUERY_SQUARES, DOUT_SQUARES))
            : load_product(d, chunk, LIST(TokenSquares, FADE_SQUARES, KEY_SQUARES, BETA_SQUARES, RESIDUAL_SQUARES));
    Val kept = linear_last_square(d, chunk, KEPT_SQUARES);
    energy = ir_fma(b, energy, kept, t_extract(b, sum_of(b, added)));
  }
  return energy;
}

/* The state that a token meets, or the gradient of that which it leaves. */
typedef struct {
  Val even;    /* what is left of the chunk's, if that weighs all channels alike */
  Val border;  /* the same, if it may lie more in those that last */
  Val whole;   /* with what the chunk's other tokens add */
  Val rounded; /* of that, the corrections or the recalls alone; null without the delta term */
} Met;

/* A square's layout would repeat each element of a column in many lanes. */
static Val relaid(Builder *b, Val column) { return t_read(b, t_write(b, column)); }

/* For each token, the sum of the others' `columns` that have decayed as far as it. */
static void decay_columns(Builder *b, Val logs, bool is_gradient, Val *columns[2]) {
  Val own = relaid(b, logs), others = linear_transposed(b, logs);
  Val decays = MAP(b, ir_exp2(b, ir_sub(b, x[is_gradient], x[!is_gradient])), own, others);
  decays = triangle(b, decays, is_gradient ? CMP_GT : CMP_LT);
  for (int i = 0; i < 2 && columns[i]->ptr; i++)
    *columns[i] = relaid(b, linear_dots(b, decays, linear_transposed(b, *columns[i]), NO_TILE));
}

/* A state that was just written fills all channels, and an old one only the slowest. This is the geometric mean. */
static Val toward_slowest(const Linear *d, ChunkItem item, Val decays, Val logs, bool is_gradient) {
  Builder *b = d->b;
  if (is_gradient) {
    Val total = linear_last_square(d, item.index, KEPT_LOGS);
    logs = MAP(b, ir_sub(b, total, x[0]), logs);
  }
  return MAP(b, ir_exp2(b, ir_scaled(b, ir_add(b, ir_log2(b, x[0]), x[1]), 0.5)), decays, logs);
}

static Met met_by_tokens(const Linear *d, ChunkItem item, const Val *t, bool is_gradient, Val whole, Val rounded) {
  Builder *b = d->b;
  Met met = {.whole = whole, .rounded = rounded.ptr ? times(b, rounded, LONE_ERROR) : NO_TILE};
  decay_columns(b, t[KEPT_LOGS], is_gradient, (Val *[]){&met.whole, &met.rounded});
  Val energy = border_energy(d, item, is_gradient), decays = t[is_gradient ? FADE_SQUARES : KEPT_SQUARES];
  met.even = t_scaled(b, decays, energy);
  met.border = d->has_channel_gates ? t_scaled(b, toward_slowest(d, item, decays, t[KEPT_LOGS], is_gradient), energy) : met.even;
  met.whole = linear_plus(b, met.whole, met.border);
  return met;
}

static Val plus_any(Builder *b, Val row, Val other) { return other.ptr ? linear_plus(b, row, other) : row; }

/* ---- Terms ---- */

typedef struct {
  Val t[TOKEN_SQUARES];
  Val news, corrections, dv; /* with their factors of beta */
  Met state, gradient;
  double per_key, per_value;
} Tokens;

static Tokens load_tokens(const Linear *d, ChunkItem item) {
  Builder *b = d->b;
  Tokens all = {.per_key = 1.0 / columns_of(input_of(d->op, ROLE_K)),
                .per_value = 1.0 / columns_of(input_of(d->op, ROLE_V))};
  Val *t = all.t;
  for (TokenSquares i = 0; i <= DK_SQUARES; i++)
    t[i] = i != CORRECTION_SQUARES || d->has_delta ? linear_load_squares(d, item.index, i) : NO_TILE;
  all.news = linear_times(b, t[RESIDUAL_SQUARES], t[BETA_SQUARES]);
  all.corrections = d->has_delta ? linear_times(b, t[CORRECTION_SQUARES], t[BETA_SQUARES]) : NO_TILE;
  all.dv = linear_times(b, t[FOUND_SQUARES], t[BETA_SQUARES]);
  Val rounded = d->has_delta ? linear_times(b, all.corrections, t[KEY_SQUARES]) : NO_TILE;
  all.state = met_by_tokens(d, item, t, false, linear_times(b, all.news, t[KEY_SQUARES]), rounded);
  rounded = d->has_delta ? linear_times(b, all.dv, t[KEY_SQUARES]) : NO_TILE;
  Val asked = linear_times(b, t[DOUT_SQUARES], t[QUERY_SQUARES]);
  all.gradient = met_by_tokens(d, item, t, true, plus_any(b, asked, rounded), rounded);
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
    Val own = times(b, linear_times(b, all->corrections, all->t[KEY_SQUARES]), LONE_ERROR);
    terms.all = linear_add_product(b, terms.all, dout, linear_plus(b, own, all->state.rounded));
  }
  return terms;
}

/* U dS, without the token's own query, and not yet shared among the values. */
static Val writing_terms(const Linear *d, const Tokens *all) {
  Builder *b = d->b;
  Val terms = linear_times(b, all->news, plus_any(b, all->gradient.border, all->gradient.rounded));
  return d->has_delta ? linear_add_product(b, terms, times(b, all->corrections, LONE_ERROR), all->gradient.whole)
                      : terms;
}

/* dk is U dS - dv S. */
static Terms dk_terms(const Linear *d, const Tokens *all, Val writing) {
  Builder *b = d->b;
  Terms terms = {.border = linear_times(b, all->news, all->gradient.even), .all = writing};
  if (d->has_delta) {
    terms.border = linear_add_product(b, terms.border, all->dv, all->state.even);
    Val own = PRODUCT(b, all->corrections, all->t[DOUT_SQUARES], all->t[QUERY_SQUARES]);
    own = linear_add_product(b, own, all->dv, all->state.whole);
    terms.all = linear_plus(b, terms.all, times(b, own, LONE_ERROR));
  }
  terms.border = times(b, terms.border, all->per_value);
  terms.all = times(b, terms.all, all->per_value);
  return terms;
}

/* ---- Doubts ---- */

/* A row has five times the limit, and a margin keeps a third of that in hand. */
Val linear_needed_squares(const Linear *d, Measure measure, Val terms) {
  static const double ALLOWANCES[MEASURES] = {[DQ_MEASURE] = 7, [DK_MEASURE] = 7, [DQ_ROWS] = 8, [DK_ROWS] = 9, [DV_ROWS] = 8, [DBETA_ROWS] = 6, [DG_ROWS] = 10};
  return times(d->b, terms, pow(ALLOWANCES[measure] * linear_margin(d, measure), -2));
}

void linear_record_row_doubt(const Linear *d, Val chunk, Measure measure, Val needed, Val results) {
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
    linear_record_row_doubt(d, chunk, measure, needed, results);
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
  slopes = slopes.ptr ? squared(b, slopes) : NO_TILE;
  terms = linear_needed_squares(d, DBETA_ROWS, linear_times(b, terms, slopes));
  Val results = PRODUCT(b, t[FOUND_SQUARES], t[RESIDUAL_SQUARES], slopes);
  record_size(d, item.index, DBETA_ROWS, results);
  linear_record_row_doubt(d, item.index, DBETA_ROWS, terms, results);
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

/* What reaches dg across a border has both states' roundings, and may lie in a few channels. */
static Val crossing_terms(const Linear *d, const Tokens *all) {
  return times(d->b, linear_times(d->b, all->news, all->gradient.border), d->has_channel_gates ? 15 : 3);
}

/* One gate for a head sums over the channels, where the errors of similar keys add up. A token's C shows how far. */
static Val recalling_terms(const Linear *d, ChunkItem item, const Tokens *all) {
  Builder *b = d->b;
  Val dv = load_following(d, item, FOUND_SQUARES);
  dv = linear_times(b, dv, load_following(d, item, BETA_SQUARES));
  return times(b, linear_times(b, dv, load_following(d, item, CORRECTION_SQUARES)), LONE_ERROR * all->per_value);
}

/* Behind a token that holds most of the state, dg is that token's k U dS. Any other dg of a head has many terms, and
 * counts as at least those, so its own size would say nothing. */
static void judge_dg(const Linear *d, ChunkItem item, const Tokens *all, Val writing) {
  Builder *b = d->b;
  Val results = load_following(d, item, DG_SQUARES), own = linear_times(b, all->news, all->t[KEY_SQUARES]);
  Val counts = t_fill(b, ir_f32(b, 1), d->schedule.keys, 1), keys = times(b, all->t[KEY_SQUARES], all->per_key * all->per_value);
  if (linear_activates_gates(d))
    counts = linear_over(b, results, load_following(d, item, DLOG_SQUARES));
  if (!d->has_channel_gates)
    counts = MAP(b, ir_keep_if(b, ir_compare(b, x[1], CMP_GT, x[2]), x[0]), counts, own, all->state.whole);
  counts = linear_needed_squares(d, DG_ROWS, counts);
  Val crossing = linear_times(b, crossing_terms(d, all), keys), terms = linear_add_product(b, crossing, writing, keys);
  if (d->has_delta && !d->has_channel_gates)
    terms = linear_plus(b, terms, recalling_terms(d, item, all));
  record_size(d, item.index, DG_ROWS, results);
  record_size(d, item.index, DG_BORDER, results);
  linear_record_row_doubt(d, item.index, DG_ROWS, linear_times(b, terms, counts), results);
  IR_IF(b, ir_compare(b, ir_plus(b, item.first, d->schedule.keys), CMP_LT, d->token_count), NULL, 0) {
    Val last = ir_i32(b, d->schedule.keys - 1), tokens = t_iota(b, d->schedule.keys, 1);
    crossing = MAP(b, ir_select(b, ir_compare(b, x[2], CMP_EQ, last), x[1], x[0]), crossing, terms, tokens);
    linear_record_row_doubt(d, ir_plus(b, item.index, 1), DG_BORDER, linear_times(b, crossing, counts), results);
  }
}

void linear_measure_tokens(const Linear *d, ChunkItem item) {
  Builder *b = d->b;
  Tokens all = load_tokens(d, item);
  Val writing = writing_terms(d, &all);
  Val keys = times(b, all.t[KEY_SQUARES], all.per_key), found_terms = linear_times(b, keys, all.gradient.border);
  Terms dv_terms = {.border = PRODUCT(b, keys, all.gradient.even, all.t[BETA_SQUARES])};
  dv_terms.all = linear_times(b, found_terms, all.t[BETA_SQUARES]);
  judge(d, item.index, DQ_ROWS, dq_terms(d, &all), all.t[DQ_SQUARES]);
  judge(d, item.index, DK_ROWS, dk_terms(d, &all, writing), all.t[DK_SQUARES]);
  judge(d, item.index, DV_ROWS, dv_terms, all.dv);
  judge_dg(d, item, &all, writing);
  if (linear_has(d, ROLE_BETA))
    judge_dbeta(d, item, &all, found_terms);
}
