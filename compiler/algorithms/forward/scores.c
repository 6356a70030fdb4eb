/* From a tile of queries and a block of keys to their scores. */
#include "compiler/algorithms/forward/forward.h"

#include "compiler/algorithms/rows/rows.h"

#include <math.h>

/* A key in a lost page must give NaN to just the queries that see it, which a part that is also a value cannot do. */
static bool has_part_for_nan(const Forward *f) {
  return !is_latent(f->op) ||
         columns_of(result(f->op, 0)) < (format_of(f->op) ? format_of(f->op)->head_dim : columns_of(operand(f->op, K)));
}

static Val view_of_keys(const Scorer *scorer, Val tensor, Val extra, Val part, bool is_nan) {
  const Forward *f = scorer->f;
  if (is_gathered(f->op))
    return gathered_view(&scorer->gather, tensor, extra, part, is_nan);
  if (has_pages(f->op))
    map_pages(&f->pairs, tensor, is_nan);
  return side_view(f, tensor, KEYS, part, f->pairs.sides[KEYS].length);
}

static Val latent_view(const Scorer *scorer, KeyPart part) {
  const Forward *f = scorer->f;
  Val extra = input_of(f->op, ROLE_EXTRA_K);
  int columns = columns_of(result(f->op, 0));
  extra = extra.ptr ? key_part(f->b, extra, format_of(f->op), columns, part) : extra;
  Val tensor = key_part(f->b, operand(f->op, K), format_of(f->op), columns, part);
  return tensor.ptr ? view_of_keys(scorer, tensor, extra, NO_TILE, part == ROPE && has_part_for_nan(f)) : tensor;
}

static KvParts open_views(const Scorer *scorer) {
  const Forward *f = scorer->f;
  KvParts views = {0};
  if (f->stored)
    return stored_views(f);
  if (is_latent(f->op)) {
    views.k = latent_view(scorer, ROPE);
    views.v = latent_view(scorer, LATENT);
    views.scales = latent_view(scorer, SCALES);
    return views;
  }
  views.k = view_of_keys(scorer, tensor_of(f->b, operand(f->op, K)), NO_TILE, NO_TILE, true);
  views.v = view_of_keys(scorer, own_columns(f, tensor_of(f->b, operand(f->op, V))), NO_TILE, f->part, false);
  return views;
}

Scorer plan_scores(const Forward *f, Queries q, Val scale) {
  Scorer scorer = {.f = f, .q = q, .scale = scale};
  if (is_gathered(f->op))
    scorer.gather = plan_gather(&f->pairs, f->item.first_row, f->item.kv_head);
  scorer.views = open_views(&scorer);
  scorer.is_spoilt = f->stored ? has_spoilt_keys(f) : NO_TILE;
  scorer.descales = open_key_descales(f);
  int keys = f->schedule.keys;
  scorer.blocks = is_gathered(f->op) ? gathered_blocks(&scorer.gather, f->q_idx, keys)
                                     : plan_key_blocks(&f->pairs, f->lists, f->item.first_row, f->tokens, keys);
  return scorer;
}

/* Any part of a latent key may end up among the values, or scale them. */
static Val fetch_part(const Scorer *scorer, const KeyBlock *block, Val view, bool is_value, int columns) {
  view = is_value ? seen_rows(&scorer->blocks, block, view) : view;
  return t_fetch(scorer->f->b, view, block->first_key, scorer->f->schedule.keys, columns);
}

KvBlock fetch_block(const Scorer *scorer, Val index) {
  const Forward *f = scorer->f;
  KvParts views = scorer->views;
  KvBlock block = {.keys = key_block(&scorer->blocks, index), .softmax = f->softmax};
  t_stage(f->b, "k");
  block.descales = fetch_key_descales(f, scorer->descales, &block.keys);
  if (f->stored) {
    fetch_stored(scorer, &block);
    return block;
  }
  Val queries = is_latent(f->op) ? scorer->q.rope : scorer->q.factor;
  if (views.scales.ptr)
    block.slots.scales = fetch_part(scorer, &block.keys, views.scales, true, SCALE_WORDS);
  if (views.k.ptr)
    block.slots.k = fetch_part(scorer, &block.keys, views.k, !queries.ptr, columns_of(queries.ptr ? queries : views.k));
  t_stage(f->b, "v");
  block.slots.v = fetch_part(scorer, &block.keys, views.v, true, f->value_width);
  return block;
}

/* A quantised cache under wider queries is widened as it is read, which is exact. */
static Val in_type(Builder *b, Type element, Val slot) {
  if (same_type(element, element_of(slot)))
    return slot;
  return t_cast(b, t_widen(b, t_read(b, slot)), element, "truncate", false);
}

Val block_values(const Scorer *scorer, const KvBlock *block) {
  return in_type(scorer->f->b, scorer->f->softmax.weights, block->slots.v);
}

/* A folded scale that is not positive shares the masking's branch, off the hot path. */
static Val mask_scores(const Scorer *scorer, const KvBlock *block, Val scores) {
  Builder *b = scorer->f->b;
  Val sign = scorer->f->softmax.sign, is_partial = may_hide_pairs(&scorer->blocks, &block->keys);
  is_partial = scorer->is_spoilt.ptr ? ir_or(b, is_partial, scorer->is_spoilt) : is_partial;
  Val has_sign = sign.ptr ? ir_compare(b, sign, CMP_NE, ir_f32(b, 1)) : ir_bool(b, false);
  WHEN(b, ir_or(b, is_partial, has_sign), &scores) {
    if (sign.ptr)
      WHEN(b, has_sign, &scores)
        scores = t_scaled(b, scores, sign);
    if (scorer->is_spoilt.ptr)
      WHEN(b, scorer->is_spoilt, &scores)
        scores = spoil_scores(scorer->f, block, scores);
    scores = hide_pairs(&scorer->blocks, &block->keys, scores);
  }
  return scores;
}

static Val add_products(const Forward *f, Val q, Val k, Val addend) {
  Val products = t_mma_transposed(f->b, q, k, addend);
  if (f->schedule.shared_weights)
    ir_set(definition(products), "once", attr_flag(f->b, true));
  /* A row op needs each query in one wave, and the order of a batch-invariant sum must not depend on the tile. */
  bool is_rows_work = is_tile(q) && (is_row_op(definition(operand(f->op, Q))) || f->schedule.to_fp16);
  bool is_whole = addend.ptr || is_rows_work || is_int8_type(element_of(q)) || has(f->op, "batch_invariant");
  return is_whole ? products : t_shareable(f->b, products, 0);
}

static Val multiply_keys(const Scorer *scorer, KvBlock *block) {
  const Forward *f = scorer->f;
  Queries q = scorer->q;
  if (f->stored)
    return multiply_stored(scorer, block);
  if (is_latent(f->op) || f->schedule.widen_once)
    block->slots = widen_block(f, block->slots, element_of(q.factor));
  if (!is_latent(f->op))
    return add_products(f, q.factor, in_type(f->b, element_of(q.factor), block->slots.k), NO_TILE);
  Val products = add_products(f, q.factor, block->slots.v, NO_TILE);
  return q.rope.ptr ? add_products(f, q.rope, block->slots.k, products) : products;
}

static Val mark_lost_keys(const Scorer *scorer, Val places, Val keys, Val scores) {
  const Forward *f = scorer->f;
  Builder *b = f->b;
  Val is_lost =
      keys.ptr ? lost_keys(&scorer->gather, places, keys) : MAP(b, place_of_key(&f->pairs, x[0]).is_lost, places);
  return MAP(b, ir_select(b, x[1], ir_f32(b, NAN), x[0]), scores, is_lost);
}

static Val change_gathered_scores(const Scorer *scorer, Val keys, Val scores) {
  Builder *b = scorer->f->b;
  if (!scorer->blocks.score.block.ptr)
    return scores;
  Val kv_idx = keys.ptr ? MAP(b, ir_max(b, x[0], ir_i32(b, 0)), keys) : NO_TILE;
  Val changed = finish_region(&scorer->f->pairs, &scorer->blocks.score, NO_TILE, kv_idx, scores);
  return MAP(b, x[1], scores, t_as_tile(b, changed, 1, columns_of(scores)));
}

static Val hide_empty_places(const Scorer *scorer, const Val *key_words, Val scores) {
  Builder *b = scorer->f->b;
  int words = mask_words(columns_of(scores));
  Val sign = scorer->f->softmax.sign, common = ir_i32(b, -1), filled[MOST_MASK_WORDS];
  for (int i = 0; i < words; i++) {
    filled[i] = t_ballot(b, ir_compare(b, key_words[i], CMP_GE, ir_i32(b, 0)));
    common = ir_and(b, common, filled[i]);
  }
  Val has_holes = ir_compare(b, common, CMP_NE, ir_i32(b, -1));
  WHEN(b, sign.ptr ? ir_or(b, has_holes, ir_compare(b, sign, CMP_NE, ir_f32(b, 1))) : has_holes, &scores) {
    scores = t_scaled(b, scores, sign);
    Val bit = indices_from(b, t_param(b, b->i32, f_int(b, 0)), 1, columns_of(scores));
    scores = MAP(b, ir_select(b, ir_has_bit(b, filled, words, x[1]), x[0], ir_f32(b, -INFINITY)), scores, bit);
  }
  return scores;
}

Val score_block(const Scorer *scorer, KvBlock *block) {
  const Forward *f = scorer->f;
  Builder *b = f->b;
  bool holds_nan = has_part_for_nan(f) && !is_int8_type(element_of(operand(f->op, K)));
  bool marks_lost = has_pages(f->op) && !holds_nan && !scorer->descales.of_k.ptr;
  t_stage(b, schedule_has(&f->kernel, "reads") ? "reads" : "qk");
  bool gathers = is_gathered(f->op),
       needs_keys = marks_lost || (gathers && region_uses(f->op, SCORE_REGION, PAIR_KV_IDX));
  Val places = needs_keys ? indices_from(b, block->keys.first_key, 1, f->schedule.keys) : NO_TILE;
  Val keys = gathers && needs_keys ? gathered_keys(&scorer->gather, places) : NO_TILE;
  Val key_words[MOST_MASK_WORDS];
  if (gathers)
    read_key_words(&scorer->gather, block->keys.first_key, f->schedule.keys, key_words);
  else
    begin_score_reads(&scorer->blocks, &block->keys);
  if (f->stored)
    read_stored_scales(scorer, block);
  t_stage(b, "qk");
  begin_mask_reads(&scorer->blocks, &block->keys);
  Val products = multiply_keys(scorer, block);
  t_stage(b, "mask");
  if (quantises(f))
    products = scale_stored(scorer, block, products);
  else if (!mlirTypeIsAF32(element_of(products)))
    products = MAP(b, ir_to_f32(b, x[0]), products);
  if (!quantises(f) && scorer->q.units.ptr)
    products = MAP(b, ir_mul(b, x[0], x[1]), products, scorer->q.units);
  if (marks_lost)
    products = mark_lost_keys(scorer, places, keys, products);
  KeyDescales descales = read_key_descales(b, block->descales);
  Val scores = scale_products(b, &descales, products, f->softmax.factor.ptr || quantises(f) ? NO_TILE : scorer->scale);
  if (gathers)
    return hide_empty_places(scorer, key_words, change_gathered_scores(scorer, keys, scores));
  scores = add_value_descales(f, &descales, change_scores(&scorer->blocks, &block->keys, scores));
  scores = mask_scores(scorer, block, scores);
  block->of_values = value_descales(f, &descales);
  return scores;
}
