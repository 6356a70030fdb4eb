/* A span gives each query's keys, so a tile of keys finds its queries by bisection. */
#include "compiler/algorithms/backward.h"

enum { SAMPLE, KV_HEAD, TILE };

static Val block_count(const Pairs *pairs, int queries) {
  return ir_div(pairs->b, ir_plus(pairs->b, pairs->sides[QUERIES].length, queries - 1), ir_i32(pairs->b, queries));
}

/* ---- Lists ---- */

/* A list is its count, and then twice each block's number, plus 1 if the mask hides one of its pairs. */
static void write_entry(Builder *b, Val lists, const Val list[3], Val entry, Val value) {
  t_scatter(b, lists, LIST(Val, list[SAMPLE], list[KV_HEAD], list[TILE], entry), 1, t_fill(b, value, 1, 1));
}

/* The survey's words for a tile of keys, joined over the heads from `first_head` on. */
static Val join_survey(Builder *b, Val survey, Val indices[4], Val heads, int keys) {
  Val joined = ir_i32(b, 0);
  IR_SCOPE(b, loop, ir_for_begin(b, indices[1], ir_add(b, indices[1], heads), CHANGING(&joined)))
  for (int word = 0; word < keys / WORD_KEYS; word++)
    joined = ir_or(b, joined,
                   t_element(b, survey, LIST(Val, indices[0], loop.index, indices[2], ir_plus(b, indices[3], word))));
  return joined;
}

static void build_listing(const Backward *pass, Temporary survey, Temporary lists, int keys) {
  Builder *b = pass->b;
  int group = int_attribute(pass->op, "group");
  const char *reuses = text_attribute(pass->op, "reuse_lists");
  const char *grid[] = {lists.sizes[TILE], lists.sizes[KV_HEAD],
                        ir_format(b, "%s ? 0 : %s", reuses ? reuses : "0", lists.sizes[SAMPLE])};
  Pairs pairs = {b, pass->op};
  begin_plain_pairs(&pairs, "list_query_blocks", grid, 1);
  ir_set(mlirBlockGetParentOperation(b->entry), "builds_lists", attr_flag(b, true));
  Val list[] = {t_work(b, 2), t_work(b, 1), t_work(b, 0)}, zero = ir_i32(b, 0), count = zero;
  Val first_key = find_sequence(&pairs, KEYS, keys, list[SAMPLE], list[TILE]);
  Val blocks = ir_select(b, has_pairs(&pairs, KEYS, first_key), block_count(&pairs, pass->queries), zero);
  Val heads = t_param(b, b->i32, ir_format(b, "min(%s, %d)", survey.sizes[1], group));
  Val words = t_open(b, survey), entries = t_open(b, lists),
      first_block = first_tile_of(&pairs, QUERIES, pass->queries);
  IR_SCOPE(b, loop, ir_for_begin(b, zero, blocks, CHANGING(&count))) {
    Val corner[] = {list[SAMPLE], ir_times(b, list[KV_HEAD], group), ir_add(b, first_block, loop.index),
                    ir_div(b, first_key, ir_i32(b, WORD_KEYS))};
    Val summary = join_survey(b, words, corner, heads, keys), is_partial = ir_shift_right(b, summary, WORD_KEYS);
    Val seen = ir_and(b, summary, ir_i32(b, (1 << WORD_KEYS) - 1));
    IR_IF(b, ir_compare(b, seen, CMP_NE, zero), CHANGING(&count)) {
      count = ir_plus(b, count, 1);
      write_entry(b, entries, list, count, ir_add(b, ir_times(b, loop.index, 2), ir_min(b, is_partial, ir_i32(b, 1))));
    }
  }
  write_entry(b, entries, list, zero, count);
}

/* The heads of a group share a list. */
Temporary build_query_lists(const Backward *pass, int keys) {
  Builder *b = pass->b;
  if (!has_region(pass->op, MASK_REGION))
    return (Temporary){0};
  Survey survey = survey_mask(b, pass->module, pass->op, pass->queries);
  int group = int_attribute(pass->op, "group");
  const char *sizes[] = {survey.most[0], ir_format(b, "ceil_div(%s, %d)", survey.most[1], group),
                         tile_count(b, pass->op, KEYS, keys),
                         ir_format(b, "ceil_div(%s, %d) + 1", side_size(b, pass->op, QUERIES, -3), pass->queries)};
  Temporary lists = t_temporary(b, pass->module, b->i32, sizes, COUNT(sizes));
  lists.sizes[SAMPLE] = survey.words.sizes[0];
  lists.sizes[KV_HEAD] = ir_format(b, "ceil_div(%s, %d)", survey.words.sizes[1], group);
  build_listing(pass, survey.words, lists, keys);
  return lists;
}

/* ---- Spans ---- */

/* How many of the first blocks have a query, their first or else their last, whose bound is at most `key`. */
static Val count_blocks(const Pairs *pairs, int queries, bool by_last, bool of_end, Val key) {
  Builder *b = pairs->b;
  Val blocks = block_count(pairs, queries), count = ir_i32(b, 0);
  IR_SCOPE(b, loop, ir_for_begin(b, VAL(b, "math.ctlz", b->i32, IN(blocks)), ir_i32(b, 32), CHANGING(&count))) {
    Val more = ir_min(b, ir_add(b, count, VAL(b, "arith.shrui", b->i32, IN(ir_i32(b, INT32_MIN), loop.index))), blocks);
    Span span = span_of(pairs, ir_plus(b, ir_times(b, more, queries), by_last ? -1 : -queries));
    count = ir_select(b, ir_compare(b, of_end ? span.end : span.begin, CMP_LE, key), more, count);
  }
  return count;
}

static void widen_by_span(QueryBlocks *blocks, const Pairs *pairs, Val first_key, Val last_key) {
  Builder *b = pairs->b;
  int queries = blocks->queries;
  Val all = block_count(pairs, queries), end = all, end_full = all;
  Span span = span_of(pairs, ir_i32(b, 0));
  if (span.begin.ptr) {
    end = count_blocks(pairs, queries, false, false, last_key);
    end_full = count_blocks(pairs, queries, true, false, first_key);
  }
  if (span.lead.ptr) {
    end = ir_select(b, ir_compare(b, first_key, CMP_LT, span.lead), all, end);
    end_full = ir_select(b, ir_compare(b, last_key, CMP_LT, span.lead), all, end_full);
  }
  blocks->first = ir_min(b, blocks->first, count_blocks(pairs, queries, true, true, first_key));
  blocks->first_full = ir_max(b, blocks->first_full, count_blocks(pairs, queries, false, true, last_key));
  blocks->end = ir_max(b, blocks->end, end);
  blocks->end_full = ir_min(b, blocks->end_full, end_full);
}

/* Keys past the length count as hidden: their zeros may score far above a query's LSE. */
static void find_blocks(QueryBlocks *blocks, const Pairs *pairs, Val first_key, int keys) {
  Builder *b = pairs->b;
  Val zero = ir_i32(b, 0), all = block_count(pairs, blocks->queries), last_key = ir_plus(b, first_key, keys - 1);
  bool has_span = has_region(pairs->op, SPAN_REGION);
  blocks->first = has_span ? all : zero;
  blocks->end = has_span ? zero : all;
  blocks->first_full = ir_select(b, ir_compare(b, last_key, CMP_LT, pairs->sides[KEYS].length), zero, all);
  blocks->end_full = ir_div(b, pairs->sides[QUERIES].length, ir_i32(b, blocks->queries));
  if (!has_span)
    return;
  Val end_head = ir_plus(b, blocks->first_head, region_uses(pairs->op, SPAN_REGION, PAIR_HEAD) ? blocks->group : 1);
  IR_SCOPE(b, heads,
           ir_for_begin(b, blocks->first_head, end_head,
                        CHANGING(&blocks->first, &blocks->end, &blocks->first_full, &blocks->end_full))) {
    Pairs of_head = *pairs;
    of_head.head = heads.index;
    widen_by_span(blocks, &of_head, first_key, last_key);
  }
}

/* ---- The sweep ---- */

static Val list_entry(const QueryBlocks *blocks, Val entry) {
  return t_element(blocks->pairs.b, blocks->lists,
                   LIST(Val, blocks->list[SAMPLE], blocks->list[KV_HEAD], blocks->list[TILE], entry));
}

QueryBlocks plan_query_blocks(const Backward *pass, const Pairs *pairs, Temporary lists, const Val list[3],
                              Val first_key, int keys) {
  Builder *b = pairs->b;
  QueryBlocks blocks = {*pairs, pass->queries, int_attribute(pass->op, "group"), .list = {list[0], list[1], list[2]}};
  blocks.first_head = ir_times(b, list[KV_HEAD], blocks.group);
  blocks.pairs.head = blocks.group == 1 ? blocks.first_head : NO_TILE;
  blocks.kv_idx = indices_from(b, first_key, keys, 1);
  blocks.mask = stage_region(&blocks.pairs, MASK_REGION, NO_TILE, blocks.kv_idx);
  find_blocks(&blocks, pairs, first_key, keys);
  Val count = ir_sub(b, blocks.end, blocks.first);
  if (lists.address) { /* a caller may claim that a workspace holds lists when it does not */
    blocks.lists = t_open(b, lists);
    count = ir_min(b, list_entry(&blocks, ir_i32(b, 0)), count);
  }
  blocks.count = ir_times(b, ir_max(b, count, ir_i32(b, 0)), blocks.group);
  return blocks;
}

/* Under a causal mask, tiles of keys move in step and share the cache if those that start together take the last block
 * first, and those that end together take it last. */
void keep_in_step(QueryBlocks *blocks) {
  Builder *b = blocks->pairs.b;
  Val last_place = ir_plus(b, ir_div(b, blocks->count, ir_i32(b, blocks->group)), -1);
  blocks->first_place = ir_select(b, VAL(b, "tile.staggered", b->i1), last_place, ir_i32(b, 0));
}

QueryBlock query_block(const QueryBlocks *blocks, Val index) {
  Builder *b = blocks->pairs.b;
  Val group = ir_i32(b, blocks->group), place = ir_div(b, index, group), last = ir_plus(b, blocks->end, -1);
  if (blocks->first_place.ptr)
    place = ir_max(b, ir_sub(b, blocks->first_place, place), ir_sub(b, place, blocks->first_place));
  QueryBlock block = {blocks->pairs, ir_sub(b, last, place), .is_partial = ir_bool(b, false)};
  block.pairs.head = ir_add(b, blocks->first_head, ir_rem(b, index, group));
  if (blocks->lists.ptr) {
    Val entry = list_entry(blocks, ir_sub(b, ir_div(b, blocks->count, group), place));
    block.number = ir_min(b, ir_shift_right(b, entry, 1), last);
    block.is_partial = ir_resize(b, entry, b->i1);
  }
  block.number = ir_max(b, block.number, ir_i32(b, 0)); /* copies run ahead, past the end */
  block.first_query = ir_times(b, block.number, blocks->queries);
  block.is_partial = ir_or(b, block.is_partial, ir_compare(b, block.number, CMP_LT, blocks->first_full));
  block.is_partial = ir_or(b, block.is_partial, ir_compare(b, block.number, CMP_GE, blocks->end_full));
  return block;
}

Val visible_pairs(const QueryBlocks *blocks, const QueryBlock *block) {
  const Pairs *pairs = &block->pairs;
  Builder *b = pairs->b;
  Val q_idx = indices_from(b, block->first_query, 1, blocks->queries), kv_idx = blocks->kv_idx;
  Span span = span_of(pairs, q_idx);
  Val end = MAP(b, ir_select(b, ir_compare(b, x[0], CMP_LT, pairs->sides[QUERIES].length), x[1], ir_i32(b, 0)), q_idx,
                span.end);
  Val visible = MAP(b, ir_compare(b, x[0], CMP_LT, x[1]), kv_idx, end);
  if (span.begin.ptr) {
    Val reach = kv_idx; /* a key of the lead passes every bound */
    if (span.lead.ptr)
      reach = MAP(b, ir_select(b, ir_compare(b, x[0], CMP_LT, span.lead), ir_i32(b, INT32_MAX), x[0]), kv_idx);
    visible = MAP(b, ir_and(b, x[0], ir_compare(b, x[1], CMP_GE, x[2])), visible, reach, span.begin);
  }
  if (!blocks->mask.block.ptr)
    return visible;
  Val allowed = finish_region(pairs, &blocks->mask, q_idx, NO_TILE, NO_TILE);
  return MAP(b, ir_and(b, x[0], x[1]), visible, t_as_tile(b, allowed, 1, 1));
}
