/* Without lists, blocks follow each other from the span's first key on, after those of its lead. */
#include "compiler/algorithms/masks/sparse.h"

#include <math.h>

static Val blocks_between(Builder *b, Val begin, Val end, int keys) {
  return ir_div(b, ir_plus(b, ir_max(b, ir_sub(b, end, begin), ir_i32(b, 0)), keys - 1), ir_i32(b, keys));
}

/* ---- Lists ---- */

static Val list_field(const KeyBlocks *blocks, Val entry, int field) {
  Builder *b = blocks->pairs->b;
  return t_element(b, blocks->lists, LIST(Val, blocks->head, ir_add(b, blocks->first_entry, entry), ir_i32(b, field)));
}

/* How many of the first `count` blocks are listed. */
static Val listed_among(const KeyBlocks *blocks, Val count) {
  Builder *b = blocks->pairs->b;
  Val zero = ir_i32(b, 0), so_far = list_field(blocks, ir_plus(b, count, -1), LIST_SO_FAR);
  return ir_select(b, ir_compare(b, count, CMP_GT, zero), so_far, zero);
}

/* Other tiles may share the list, so this one takes only the blocks within its own span. */
static void open_list(KeyBlocks *blocks, Temporary lists, Val first_row, int rows) {
  const Pairs *pairs = blocks->pairs;
  Builder *b = pairs->b;
  Val zero = ir_i32(b, 0), head = pairs->first_head.ptr ? pairs->first_head : pairs->head;
  int keys = blocks->keys;
  Span span = blocks->tile;
  ListLayout layout = list_layout(pairs, rows);
  blocks->lists = t_open(b, lists);
  blocks->head = f_is(lists.sizes[0], 1) ? zero : head; /* a target can then see that neighbours fetch alike */
  blocks->first_entry =
      ir_times(b, list_of_tile(b, &layout, ir_div(b, first_row, ir_i32(b, rows))), blocks_in_part(keys));
  Val end = listed_among(blocks, blocks_between(b, zero, span.end, keys));
  blocks->skipped_entries =
      blocks->rows.begin.ptr ? ir_min(b, listed_among(blocks, ir_div(b, span.begin, ir_i32(b, keys))), end) : zero;
  if (span.lead.ptr) {
    Val leading = listed_among(blocks, blocks_between(b, zero, span.lead, keys));
    blocks->lead_entries = ir_min(b, leading, blocks->skipped_entries);
    blocks->skipped_entries = ir_sub(b, blocks->skipped_entries, blocks->lead_entries);
  }
  /* A caller may claim that a workspace holds lists when it does not, so no entry is trusted. */
  Val most = blocks_between(b, zero, pairs->sides[KEYS].length, keys);
  blocks->count = ir_min(b, ir_sub(b, end, blocks->skipped_entries), most);
}

static Val entry_of(const KeyBlocks *blocks, Val index) {
  Builder *b = blocks->pairs->b;
  Val later = ir_add(b, index, blocks->skipped_entries);
  return blocks->lead_entries.ptr ? ir_select(b, ir_compare(b, index, CMP_LT, blocks->lead_entries), index, later)
                                  : later;
}

/* ---- The sweep ---- */

KeyBlocks plan_key_blocks(const Pairs *pairs, BlockLists lists, Val first_row, int rows, int keys) {
  Builder *b = pairs->b;
  Val zero = ir_i32(b, 0), q_idx = pairs->q_idx.ptr ? pairs->q_idx : indices_from(b, first_row, rows, 1);
  KeyBlocks blocks = {pairs, keys, .tile = span_of_tile(pairs, first_row, rows)};
  blocks.rows = span_of(pairs, q_idx);
  blocks.score = hoist_region(pairs, SCORE_REGION, q_idx, NO_TILE);
  if (lists.bits.address) {
    blocks.bits = t_open(b, lists.bits);
    blocks.q_idx = q_idx;
  } else if (region_uses(pairs->op, MASK_REGION, PAIR_Q_IDX) || has_full_blocks(pairs->op)) {
    blocks.mask = hoist_region(pairs, MASK_REGION, q_idx, NO_TILE);
  }
  if (lists.entries.address) {
    (is_sparse(pairs->op) ? open_sparse_list : open_list)(&blocks, lists.entries, first_row, lists.rows);
    return blocks;
  }
  if (has_region(pairs->op, MASK_REGION))
    scan_mask(&blocks);
  if ((has(pairs->op, "batch_invariant") || lists.is_aligned) && blocks.rows.begin.ptr) {
    blocks.first_seen = blocks.tile.begin;
    blocks.tile.begin = ir_times(b, ir_div(b, blocks.tile.begin, ir_i32(b, keys)), keys);
  }
  blocks.count = blocks_between(b, blocks.tile.begin, blocks.tile.end, keys);
  if (blocks.tile.lead.ptr) {
    blocks.lead_end = ir_min(b, ir_min(b, blocks.tile.lead, blocks.tile.begin), blocks.tile.end);
    blocks.lead_blocks = blocks_between(b, zero, blocks.lead_end, keys);
    blocks.count = ir_add(b, blocks.count, blocks.lead_blocks);
  }
  return blocks;
}

bool split_tail(KeyBlocks *blocks, int keys, KeyBlocks *tail) {
  Builder *b = blocks->pairs->b;
  if (blocks->lists.ptr || blocks->lead_blocks.ptr || keys >= blocks->keys)
    return false;
  *tail = *blocks;
  tail->keys = keys;
  blocks->count = blocks_between(b, blocks->tile.begin, ir_plus(b, blocks->tile.end, -keys), blocks->keys);
  tail->tile.begin = ir_add(b, blocks->tile.begin, ir_times(b, blocks->count, blocks->keys));
  tail->count = blocks_between(b, tail->tile.begin, tail->tile.end, keys);
  return true;
}

KeyBlock key_block(const KeyBlocks *blocks, Val index) {
  Builder *b = blocks->pairs->b;
  KeyBlock block = {.end = blocks->has_holes.ptr ? blocks->tile.end : blocks->pairs->sides[KEYS].length};
  if (is_sparse(blocks->pairs->op)) {
    read_sparse_entry(blocks, index, &block);
  } else if (blocks->lists.ptr) {
    Val entry = entry_of(blocks, index), start = list_field(blocks, entry, LIST_START);
    Val listed = ir_shift_right(b, start, 1);
    block.first_key = ir_min(b, listed, block.end);
    block.first_bit = ir_sub(b, block.first_key, listed);
    block.is_partial = ir_resize(b, start, b->i1);
    for (int word = 0; word < mask_words(blocks->keys); word++)
      block.row_mask[word] = list_field(blocks, entry, LIST_ROW_MASK + word);
  } else if (blocks->lead_blocks.ptr) {
    Val leads = ir_compare(b, index, CMP_LT, blocks->lead_blocks);
    Val skipped = ir_sub(b, blocks->tile.begin, ir_times(b, blocks->lead_blocks, blocks->keys));
    skipped = ir_select(b, leads, ir_i32(b, 0), skipped);
    block.first_key = ir_add(b, skipped, ir_times(b, index, blocks->keys));
    block.end = ir_select(b, leads, blocks->lead_end, block.end);
  } else {
    block.first_key = ir_add(b, blocks->tile.begin, ir_times(b, index, blocks->keys));
  }
  if (blocks->has_holes.ptr)
    scan_block(blocks, &block);
  return block;
}

static Val without_unseen(const KeyBlocks *blocks, const KeyBlock *block, Val view) {
  Builder *b = blocks->pairs->b;
  Val words[MOST_MASK_WORDS];
  for (int word = 0; word < mask_words(blocks->keys); word++) {
    Val first = ir_plus(b, block->first_key, 32 * word), all = ir_low_bits(b, ir_i32(b, blocks->keys - 32 * word));
    words[word] = ir_xor(b, ir_low_bits(b, ir_sub(b, blocks->first_seen, first)), ir_i32(b, -1));
    if (blocks->tile.lead.ptr)
      words[word] = ir_or(b, words[word], ir_low_bits(b, ir_sub(b, blocks->tile.lead, first)));
    words[word] = ir_and(b, words[word], all);
  }
  return t_narrow_view(b, view, block->end, words, mask_words(blocks->keys));
}

Val seen_rows(const KeyBlocks *blocks, const KeyBlock *block, Val view) {
  if (blocks->first_seen.ptr)
    return without_unseen(blocks, block, view);
  if (!block->row_mask[0].ptr && !blocks->lead_blocks.ptr)
    return view;
  return t_narrow_view(blocks->pairs->b, view, block->end, block->row_mask,
                       block->row_mask[0].ptr ? mask_words(blocks->keys) : 0);
}

static Val key_indices(const KeyBlocks *blocks, const KeyBlock *block) {
  return indices_from(blocks->pairs->b, block->first_key, 1, blocks->keys);
}

void begin_mask_reads(const KeyBlocks *blocks, KeyBlock *block) {
  if (blocks->bits.ptr)
    block->marks = read_marks(blocks->pairs, blocks->bits, QUERIES, blocks->q_idx, block->first_key, blocks->keys,
                              block->is_partial);
}

void begin_score_reads(const KeyBlocks *blocks, KeyBlock *block) {
  block->score = blocks->score;
  if (region_uses(blocks->pairs->op, SCORE_REGION, PAIR_KV_IDX))
    block->score = read_region_ahead(blocks->pairs, &blocks->score, NO_TILE, key_indices(blocks, block));
}

Val change_scores(const KeyBlocks *blocks, const KeyBlock *block, Val scores) {
  Builder *b = blocks->pairs->b;
  if (!blocks->score.block.ptr)
    return scores;
  Val changed = finish_region(blocks->pairs, &block->score, NO_TILE, NO_TILE, scores);
  if (is_tile(changed) && rows_of(changed) > 1 && columns_of(changed) > 1)
    return changed;
  return MAP(b, x[1], scores, t_as_tile(b, changed, 1, blocks->keys));
}

static Val passes_end(const KeyBlocks *blocks, const KeyBlock *block) {
  Builder *b = blocks->pairs->b;
  Val next_key = ir_plus(b, block->first_key, blocks->keys);
  Val passes = t_any(b, MAP(b, ir_compare(b, x[0], CMP_LT, next_key), blocks->rows.end));
  return blocks->lead_blocks.ptr ? ir_or(b, passes, ir_compare(b, block->end, CMP_LT, next_key)) : passes;
}

static Val precedes_begin(const KeyBlocks *blocks, const KeyBlock *block) {
  Builder *b = blocks->pairs->b;
  return t_any(b, MAP(b, ir_compare(b, x[0], CMP_GT, block->first_key), blocks->rows.begin));
}

Val may_hide_pairs(const KeyBlocks *blocks, const KeyBlock *block) {
  Builder *b = blocks->pairs->b;
  Val any = passes_end(blocks, block);
  if (blocks->rows.begin.ptr)
    any = ir_or(b, any, precedes_begin(blocks, block));
  return block->is_partial.ptr ? ir_or(b, any, block->is_partial) : any;
}

static Val hidden_unless(Builder *b, Val visible, Val score) {
  return ir_select(b, visible, score, ir_f32(b, -INFINITY));
}

/* A mask that is the same for all queries is in the row mask already. */
static Val apply_mask(const KeyBlocks *blocks, const KeyBlock *block, Val scores) {
  Builder *b = blocks->pairs->b;
  Val visible = NO_TILE;
  if (blocks->bits.ptr) {
    visible = marked_pairs(b, &block->marks, NO_TILE);
  } else if (blocks->mask.block.ptr) {
    visible = finish_region(blocks->pairs, &blocks->mask, NO_TILE, key_indices(blocks, block), NO_TILE);
    visible = t_as_tile(b, visible, 1, blocks->keys);
  } else if (has_region(blocks->pairs->op, MASK_REGION)) {
    Val bit = indices_from(b, block->first_bit, 1, blocks->keys);
    scores =
        MAP(b, hidden_unless(b, ir_has_bit(b, block->row_mask, mask_words(blocks->keys), x[1]), x[0]), scores, bit);
  }
  if (is_sparse(blocks->pairs->op))
    visible = within_listed(blocks, block, visible);
  return visible.ptr ? MAP(b, hidden_unless(b, x[1], x[0]), scores, visible) : scores;
}

/* Columns are compared with bounds within the block, which costs one comparison with a constant for each element. */
static Val apply_end(const KeyBlocks *blocks, const KeyBlock *block, Val scores) {
  Builder *b = blocks->pairs->b;
  Val end = MAP(b, ir_sub(b, blocks->lead_blocks.ptr ? ir_min(b, x[0], block->end) : x[0], block->first_key),
                blocks->rows.end);
  Val column = t_iota(b, 1, blocks->keys);
  return MAP(b, hidden_unless(b, ir_compare(b, x[1], CMP_LT, x[2]), x[0]), scores, column, end);
}

static Val apply_begin(const KeyBlocks *blocks, const KeyBlock *block, Val scores) {
  Builder *b = blocks->pairs->b;
  Val begin = MAP(b, ir_sub(b, x[0], block->first_key), blocks->rows.begin), column = t_iota(b, 1, blocks->keys);
  if (!blocks->rows.lead.ptr)
    return MAP(b, hidden_unless(b, ir_compare(b, x[1], CMP_GE, x[2]), x[0]), scores, column, begin);
  Val leads = MAP(b, ir_compare(b, x[0], CMP_LT, ir_sub(b, blocks->rows.lead, block->first_key)), column);
  return MAP(b, hidden_unless(b, ir_or(b, ir_compare(b, x[1], CMP_GE, x[2]), x[3]), x[0]), scores, column, begin,
             leads);
}

/* A block seldom needs more than one of the three. */
Val hide_pairs(const KeyBlocks *blocks, const KeyBlock *block, Val scores) {
  Builder *b = blocks->pairs->b;
  bool has_others = blocks->rows.begin.ptr || block->is_partial.ptr;
  WHEN(b, has_others ? passes_end(blocks, block) : ir_bool(b, true), &scores)
    scores = apply_end(blocks, block, scores);
  if (blocks->rows.begin.ptr)
    WHEN(b, precedes_begin(blocks, block), &scores)
      scores = apply_begin(blocks, block, scores);
  if (block->is_partial.ptr)
    WHEN(b, block->is_partial, &scores)
      scores = apply_mask(blocks, block, scores);
  return scores;
}
