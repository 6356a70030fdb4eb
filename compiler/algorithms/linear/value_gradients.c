/* The first stage of a chunk's gradients: dv, dbeta and the gradients of the pairs, which all sum over the values. */
#include "compiler/algorithms/linear/gradients.h"

#include "compiler/algorithms/linear/cancelling.h"

/* A tile as it is stored. */
static Scaled left_factor(const Linear *d, Val tile) {
  bool is_ready = !linear_is_scaled(d) && same_type(element_of(tile), d->type);
  Scaled left = is_ready ? (Scaled){tile} : linear_scaled_rows(d, t_widen(d->b, tile));
  left.factor = chunk_multiplies_slots(d) ? t_write(d->b, left.factor) : left.factor;
  return left;
}

static Scaled left_halves(const Linear *d, Val tile) {
  Builder *b = d->b;
  Val scales = linear_row_scales(d, tile);
  tile = linear_times(b, tile, scales);
  Halves halves = (chunk_multiplies_slots(d) ? linear_shared_halves : linear_split)(b, tile, d->type);
  return (Scaled){.factor = halves.high, .low = halves.low, .scales = scales};
}

static Val load_values(const Gradients *g, Role role) {
  const Linear *d = g->d;
  Builder *b = d->b;
  if (!linear_has(d, role))
    return t_fill(b, ir_f32(b, 0), d->schedule.keys, d->value_size);
  Val view = linear_token_view(d, linear_input(d, role), d->head);
  return t_load(b, view, g->item.first, d->schedule.keys, d->value_size);
}

Val gradients_load_norms(const Gradients *g, int row) {
  const Linear *d = g->d;
  return has(d->op, "l2norm") ? load_gate_column(d, g->item, row) : t_fill(d->b, ir_f32(d->b, 1), d->schedule.keys, 1);
}

/* A target's quotient of equal numbers need not be 1. */
static Val exact_ratio(Builder *b, Val x0, Val x1) {
  Val are_equal = ir_compare(b, x0, CMP_EQ, x1);
  return ir_select(b, are_equal, ir_f32(b, 1), ir_div(b, x0, x1));
}

static void record_squares(const Gradients *g, TokenSquares which, Val tile) {
  Builder *b = g->d->b;
  if (g->d->is_refining)
    return;
  tile = t_widen(b, tile);
  linear_record_squares(g->d, g->item.index, which, linear_dots(b, tile, tile, NO_TILE));
}

static Val load_news(const Gradients *g, int part) {
  const Linear *d = g->d;
  Val view = linear_chunk_view(d, d->news, g->item.index, 0, 2 * d->schedule.keys);
  return t_load(d->b, view, ir_i32(d->b, part * d->schedule.keys), d->schedule.keys, d->value_size);
}

static Val in_slot(Builder *b, Val factor) { return factor.ptr && is_tile(factor) ? t_write(b, factor) : factor; }

/* Makes U = beta (v + C), and gives it in two slots for the pairs. Where one token holds the state, a norm after the
 * layer leaves dout no part along that token's v. So v enters as it is, and only C is rounded. */
static Scaled take_news(Gradients *g, Val v, Val correction) {
  const Linear *d = g->d;
  Builder *b = d->b;
  Val residual = t_widen(b, v);
  residual = correction.ptr ? linear_plus(b, residual, t_widen(b, correction)) : residual;
  bool is_split = correction.ptr && linear_is_scaled(d);
  Scaled parts = is_split ? left_halves(d, residual) : left_factor(d, v);
  bool is_sum = correction.ptr && !is_split;
  parts.low = is_sum ? left_factor(d, correction).factor : parts.low;
  if (d->is_refining) /* the terms of dg cancel only if they all have the same U */
    g->news = parts;
  else
    g->news = is_sum ? left_factor(d, residual) : (Scaled){parts.factor, parts.scales};
  if (g->news.low.ptr && !is_tile(g->news.low) && d->value_size > 128) /* shared memory has no room to keep it */
    g->news.low = t_read(b, g->news.low);
  record_squares(g, RESIDUAL_SQUARES, residual);
  if (correction.ptr)
    record_squares(g, CORRECTION_SQUARES, correction);
  Val ones = t_fill(b, ir_f32(b, 1), d->schedule.keys, 1);
  g->news.scales = linear_over(b, parts.scales.ptr ? parts.scales : ones, g->beta);
  parts.scales = linear_transposed(b, g->news.scales);
  parts.factor = in_slot(b, parts.factor);
  parts.low = in_slot(b, parts.low);
  return parts;
}

/* The second part of U is not small, so it also meets the low half of the other factor. */
static Val pair_products(Builder *b, Scaled later, Scaled news) {
  Halves left = {later.factor, later.low};
  Val found = linear_multiply(b, t_mma_transposed, left, (Halves){news.factor}, NO_TILE);
  found = news.low.ptr ? linear_multiply(b, t_mma_transposed, left, (Halves){news.low}, found) : found;
  return linear_over(b, linear_over(b, found, later.scales), news.scales);
}

/* A left factor that is read back from its slot, if that holds `tile` itself. Its rows then lie in few lanes. */
static Scaled in_registers(Builder *b, Scaled left, Val *tile) {
  if (!is_tile(left.factor) && !left.scales.ptr && !left.low.ptr)
    *tile = left.factor = t_read(b, left.factor);
  return left;
}

static void store_dv(const Gradients *g, Val dv) {
  const Linear *d = g->d;
  Builder *b = d->b;
  dv = t_widen(b, dv);
  record_squares(g, FOUND_SQUARES, linear_over(b, dv, g->beta));
  dv = linear_times(b, dv, g->weakening);
  Val gradient = linear_gradient(d, ROLE_V), rounded = linear_round(d, dv, gradient);
  t_store(b, linear_token_view(d, gradient, d->head), g->item.first, rounded);
}

/* U and dv are each a multiple of their token's beta, so dbeta is their product over its square. */
PairGradients gradients_begin(Gradients *g) {
  const Linear *d = g->d;
  Builder *b = d->b;
  Patch patch = chunk_patch(d, g->item, NO_TILE);
  Val dout = load_values(g, ROLE_DOUT), v = load_values(g, ROLE_V);
  Val correction = d->has_delta ? load_news(g, CORRECTION_PART) : NO_TILE;
  bool is_precise = d->is_refining && d->has_delta;
  Val dv = is_precise ? chunk_precise_dv(d, g->item, dout) : load_news(g, DV_PART);
  Val given = linear_strengths(d, patch);
  linear_prefetch(d, patch.first, patch.count, LIST(Role, ROLE_Q, ROLE_K, ROLE_G));
  g->beta = chunk_strengths(d, given);
  g->k_norm = gradients_load_norms(g, KEY_NORMS);
  g->q_factor = gradients_load_norms(g, QUERY_NORMS);
  g->q_factor = t_scaled(b, g->q_factor, linear_scalar(d, ROLE_SCALE));
  g->weakening = MAP(b, exact_ratio(b, x[0], x[1]), given, g->beta);
  g->dout = left_factor(d, dout);
  Scaled earlier = take_news(g, v, correction);
  g->dv = (is_precise ? left_halves : left_factor)(d, dv);
  Scaled recalling = in_registers(b, g->dv, &dv), asking = in_registers(b, g->dout, &dout);
  store_dv(g, dv);
  record_squares(g, DOUT_SQUARES, dout);

  Val dscores = pair_products(b, asking, earlier);
  Val recalls = linear_has(d, ROLE_BETA) ? pair_products(b, recalling, earlier) : NO_TILE;
  g->own = diagonal(b, dscores);
  if (recalls.ptr)
    linear_differentiate_strengths(d, patch, linear_over(b, linear_over(b, diagonal(b, recalls), g->beta), g->beta));
  return (PairGradients){.scores = dscores, .overlaps = d->has_delta ? linear_negated(b, recalls) : NO_TILE};
}
