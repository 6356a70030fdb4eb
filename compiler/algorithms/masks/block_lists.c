/* Builds block lists on the device. One kernel surveys the mask, and a second packs the blocks that are not empty. */
#include "compiler/algorithms/masks/sparse.h"

#include "compiler/ir/weight.h"

enum { HIDDEN = 1 << WORD_KEYS, SURVEY_WORDS = PART_KEYS / WORD_KEYS, QUERIES_AT_ONCE = 4, BLOCKS_AT_ONCE = 32 };
enum { LIGHT_MASK = 192 };   /* a weight, up to which reads take longer than the arithmetic */
enum { MOST_COPIES = 4096 }; /* enough to fill any chip, and within the second axis of a grid */

typedef struct {
  Builder *b;
  Op op;
  int rows, keys;
  ListSizes sizes;
  Temporary survey, lists;
  Formula most_queries; /* NULL, or those of the longest sequence that needs lists */
} Lists;

/* i32 [heads, `per_part` for each part, `columns`]. */
static Temporary add_temporary(const Lists *lists, Op module, int per_part, int columns) {
  Builder *b = lists->b;
  ListSizes most = list_sizes(b, lists->op, lists->rows, false);
  Formula sizes[] = {lists->sizes.heads, FORMULA(b, "_ * _", lists->sizes.parts, per_part), f_int(b, columns)};
  return t_temporary_within(b, module, b->i32, sizes, COUNT(sizes),
                            FORMULA(b, "_ * _ * _", most.heads, most.parts, per_part * columns));
}

/* ---- What the kernels share ---- */

typedef struct {
  Pairs pairs;
  Val has_list;
  Val first_part, parts;   /* of the tile's list */
  Val sharers, place;      /* how many tiles have that list, and which of them this is */
  Val first_row, last_row; /* of all those tiles */
} Work;

static Formula all_tiles(const Lists *lists) {
  return FORMULA(lists->b, "_ * _", lists->sizes.samples, tile_count(lists->b, lists->op, QUERIES, lists->rows));
}

static void find_list(Work *work, Val first_row, int rows) {
  const Pairs *pairs = &work->pairs;
  Builder *b = pairs->b;
  Val queries = pairs->sides[QUERIES].length, tile = ir_div(b, first_row, ir_i32(b, rows));
  Val has_keys = ir_compare(b, pairs->sides[KEYS].length, CMP_GT, ir_i32(b, 0));
  work->has_list = ir_and(b, has_keys, ir_compare(b, first_row, CMP_LT, queries));
  ListLayout layout = list_layout(pairs, rows);
  work->first_part = list_of_tile(b, &layout, tile);
  work->parts = layout.parts;
  Val sharers = layout.sharers.ptr ? layout.sharers : layout.tiles;
  work->place = ir_rem(b, tile, sharers);
  Val first_tile = ir_sub(b, tile, work->place);
  work->sharers = ir_min(b, sharers, ir_sub(b, layout.tiles, first_tile));
  work->first_row = ir_times(b, first_tile, rows);
  work->last_row = ir_plus(b, ir_min(b, ir_times(b, ir_add(b, first_tile, work->sharers), rows), queries), -1);
}

/* Starts a kernel with `copies` workgroups for each tile. */
static Work begin_work(const Lists *lists, const char *name, Formula copies) {
  Builder *b = lists->b;
  Formula reuses = formula_attribute(b, lists->op, "reuse_lists");
  Formula grid[] = {FORMULA(b, "_ * _", all_tiles(lists), lists->sizes.heads), copies,
                    FORMULA(b, "!_ && _ && _ && _", reuses ? reuses : f_int(b, 0), sample_count(b, lists->op),
                            side_size(b, lists->op, QUERIES, -3), side_size(b, lists->op, QUERIES, -2))};
  Work work = {{b, lists->op}};
  begin_plain_pairs(&work.pairs, name, grid, 1);
  ir_set(mlirBlockGetParentOperation(b->entry), "builds_lists", attr_flag(b, true));
  Val tiles = t_param(b, b->i32, tile_count(b, lists->op, QUERIES, lists->rows));
  Val heads = t_param(b, b->i32, lists->sizes.heads), number = t_work(b, 0);
  Val tile = ir_rem(b, number, tiles), unit = ir_div(b, number, tiles);
  work.pairs.head = ir_rem(b, unit, heads);
  find_list(&work, find_sequence(&work.pairs, QUERIES, lists->rows, ir_div(b, unit, heads), tile), lists->rows);
  if (lists->most_queries) {
    Val most = t_param(b, b->i32, lists->most_queries);
    work.has_list = ir_and(b, work.has_list, ir_compare(b, work.pairs.sides[QUERIES].length, CMP_LE, most));
  }
  return work;
}

/* ---- The survey ---- */

static Val is_in_span(Builder *b, Span span, Val key) {
  Val inside = ir_compare(b, key, CMP_GE, span.begin);
  if (span.lead.ptr)
    inside = ir_or(b, inside, ir_compare(b, key, CMP_LT, span.lead));
  return ir_and(b, inside, ir_compare(b, key, CMP_LT, span.end));
}

/* For each key, 1 if one of the queries sees it, plus HIDDEN if one does not. */
static Val survey_keys(const Lists *lists, const Work *work, Val kv_idx, Val found) {
  Builder *b = lists->b;
  const Pairs *pairs = &work->pairs;
  bool has_queries = region_uses(lists->op, MASK_REGION, PAIR_Q_IDX);
  bool is_light = region_weight(b, body(lists->op, MASK_REGION), &(Map){0}) <= LIGHT_MASK;
  int at_once = has_queries && is_light ? QUERIES_AT_ONCE : 1;
  Formula differ = region_varies(b, lists->op, MASK_REGION, PAIR_Q_IDX, true);
  Val last = work->last_row, more_rows = ir_sub(b, last, work->first_row);
  more_rows = ir_mul(b, more_rows, t_param(b, b->i32, FORMULA(b, "_ ? 1 : 0", differ)));
  Val rounds = ir_plus(b, ir_div(b, more_rows, ir_i32(b, at_once)), 1);
  Hoisted mask = hoist_region(pairs, MASK_REGION, NO_TILE, kv_idx);
  IR_SCOPE(b, loop, ir_for_begin(b, ir_i32(b, 0), rounds, CHANGING(&found))) {
    Val first = ir_add(b, work->first_row, ir_times(b, loop.index, at_once));
    for (int i = 0; i < at_once; i++) {
      Val visible = finish_region(pairs, &mask, ir_min(b, ir_plus(b, first, i), last), NO_TILE, NO_TILE);
      found = MAP(b, ir_or(b, x[0], ir_select(b, x[1], ir_i32(b, 1), ir_i32(b, HIDDEN))), found,
                  t_as_tile(b, visible, SURVEY_WORDS, WORD_KEYS));
    }
  }
  return found;
}

static void survey_part(const Lists *lists, const Work *work, Span span, Val part) {
  Builder *b = lists->b;
  Val zero = ir_i32(b, 0), first_key = ir_times(b, part, PART_KEYS);
  Val word = t_iota(b, SURVEY_WORDS, 1), column = t_iota(b, 1, WORD_KEYS);
  Val word_start = MAP(b, ir_add(b, first_key, ir_times(b, x[0], WORD_KEYS)), word);
  Val kv_idx = MAP(b, ir_add(b, x[0], x[1]), word_start, column);
  Val found = t_fill(b, zero, SURVEY_WORDS, WORD_KEYS), inside = MAP(b, is_in_span(b, span, x[0]), kv_idx);
  IR_IF(b, t_any(b, inside), CHANGING(&found))
    found = MAP(b, ir_select(b, x[0], x[1], zero), inside, survey_keys(lists, work, kv_idx, found));
  Val seen = MAP(b, VAL(b, "arith.shli", b->i32, IN(ir_and(b, x[0], ir_i32(b, 1)), x[1])), found, column);
  Val shares = MAP(b, ir_to_f32(b, ir_or(b, x[0], ir_and(b, x[1], ir_i32(b, HIDDEN)))), seen, found);
  Val words = MAP(b, ir_to_i32(b, x[0]), t_reduce(b, "sum", shares, 1, NO_TILE));
  Val place = ir_add(b, work->first_part, part);
  t_scatter(b, t_open(b, lists->survey), LIST(Val, work->pairs.head, place, word), 1, words);
}

/* The workgroups of the tiles that share a list share out its parts. */
static void build_survey(Lists *lists, Op module, const char *name) {
  Builder *b = lists->b;
  lists->survey = add_temporary(lists, module, 1, SURVEY_WORDS);
  Formula copies = FORMULA(b, "min(ceil_div(_, max(_, 1)), _)", lists->sizes.parts, all_tiles(lists), MOST_COPIES);
  Work work = begin_work(lists, name, copies);
  IR_IF(b, work.has_list, NULL, 0) {
    Span span = span_of_tile(&work.pairs, work.first_row, 1);
    span.end = span_of(&work.pairs, work.last_row).end;
    Val first = ir_add(b, work.place, ir_mul(b, t_work(b, 1), work.sharers));
    Val step = ir_mul(b, work.sharers, t_param(b, b->i32, copies));
    IR_SCOPE(b, loop, ir_strided_for_begin(b, first, work.parts, step, NULL, 0))
    survey_part(lists, &work, span, loop.index);
  }
}

Temporary survey_mask(Builder *b, Op module, Op op, int rows, const char *name) {
  Lists lists = {b, op, rows, .sizes = list_sizes(b, op, rows, true)};
  build_survey(&lists, module, name);
  return lists.survey;
}

Val survey_word(Builder *b, const Survey *survey, Val index) {
  index = ir_min(b, index, ir_plus(b, ir_times(b, survey->parts, SURVEY_WORDS), -1));
  Val part = ir_add(b, survey->first_part, ir_shift_right(b, index, __builtin_ctz(SURVEY_WORDS)));
  return t_element(b, survey->words, LIST(Val, survey->head, part, ir_and(b, index, ir_i32(b, SURVEY_WORDS - 1))));
}

/* ---- Packing ---- */

/* The `count` words of a block from `first` on, joined. Only with `shift` do their bits stay apart. */
static Val join_words(const Lists *lists, const Survey *survey, Val block, int first, int count, bool shift) {
  Builder *b = lists->b;
  int per_block = lists->keys / WORD_KEYS;
  Val joined = ir_i32(b, 0);
  for (int i = first; i < first + count && i < per_block; i++) {
    Val word = survey_word(b, survey, ir_plus(b, ir_times(b, block, per_block), i));
    joined = ir_or(b, joined, shift ? ir_times(b, ir_and(b, word, ir_i32(b, HIDDEN - 1)), i % 2 ? HIDDEN : 1) : word);
  }
  return joined;
}

static Val summary_of(const Lists *lists, const Survey *survey, Val block, Val end) {
  Val summary = join_words(lists, survey, block, 0, lists->keys / WORD_KEYS, false);
  return ir_select(lists->b, ir_compare(lists->b, block, CMP_LT, end), summary, ir_i32(lists->b, 0));
}

static Val is_listed(Builder *b, Val summary) {
  return ir_compare(b, ir_and(b, summary, ir_i32(b, HIDDEN - 1)), CMP_NE, ir_i32(b, 0));
}

/* Lists the blocks from `first` on that are not empty, after the `count` so far. Gives the new count. */
static Val pack_blocks(const Lists *lists, const Survey *survey, Val first, Val end, Val count) {
  Builder *b = lists->b;
  Val packed = t_open(b, lists->lists), one = ir_f32(b, 1), none = ir_f32(b, 0), nowhere = ir_i32(b, -1);
  Val block = indices_from(b, first, BLOCKS_AT_ONCE, 1), other = indices_from(b, first, 1, BLOCKS_AT_ONCE);
  Val summary = MAP(b, summary_of(lists, survey, x[0], end), block);
  Val others = MAP(b, ir_select(b, is_listed(b, summary_of(lists, survey, x[0], end)), one, none), other);
  Val counted = MAP(b, ir_select(b, ir_compare(b, x[1], CMP_LE, x[0]), x[2], none), block, other, others);
  Val so_far = MAP(b, ir_to_i32(b, x[0]), t_reduce(b, "sum", counted, 1, count));
  Val first_entry = ir_times(b, survey->first_part, blocks_in_part(lists->keys));
  Val own = MAP(b, ir_add(b, first_entry, x[0]), block);
  own = MAP(b, ir_select(b, ir_compare(b, x[0], CMP_LT, end), x[1], nowhere), block, own);
  t_scatter(b, packed, LIST(Val, survey->head, own, ir_i32(b, LIST_SO_FAR)), 1, so_far);

  Val entry = MAP(b, ir_plus(b, ir_add(b, first_entry, x[0]), -1), so_far);
  entry = MAP(b, ir_select(b, is_listed(b, x[0]), x[1], nowhere), summary, entry);
  Val is_partial = MAP(b, ir_min(b, ir_shift_right(b, x[0], WORD_KEYS), ir_i32(b, 1)), summary);
  Val start = MAP(b, ir_add(b, ir_times(b, x[0], 2 * lists->keys), x[1]), block, is_partial);
  t_scatter(b, packed, LIST(Val, survey->head, entry, ir_i32(b, LIST_START)), 1, start);
  for (int i = 0; i < mask_words(lists->keys); i++) {
    Val row_mask = MAP(b, join_words(lists, survey, x[0], 2 * i, 2, true), block);
    t_scatter(b, packed, LIST(Val, survey->head, entry, ir_i32(b, LIST_ROW_MASK + i)), 1, row_mask);
  }
  return t_reduce(b, "sum", MAP(b, x[1], counted, others), 1, count);
}

static void build_packing(const Lists *lists) {
  Builder *b = lists->b;
  Work work = begin_work(lists, "pack_block_lists", f_int(b, 1));
  Survey survey = {t_open(b, lists->survey), work.pairs.head, work.first_part, work.parts};
  Val zero = ir_i32(b, 0), leads = ir_and(b, work.has_list, ir_compare(b, work.place, CMP_EQ, zero));
  Val keys = ir_select(b, leads, work.pairs.sides[KEYS].length, zero);
  Val end = ir_div(b, ir_plus(b, keys, lists->keys - 1), ir_i32(b, lists->keys));
  Val count = t_fill(b, ir_f32(b, 0), BLOCKS_AT_ONCE, 1);
  IR_SCOPE(b, loop, ir_strided_for_begin(b, zero, end, ir_i32(b, BLOCKS_AT_ONCE), CHANGING(&count)))
  count = pack_blocks(lists, &survey, loop.index, end, count);
}

BlockLists build_block_lists(Builder *b, Op module, Op op, int rows, int keys, Formula most_queries) {
  if (is_sparse(op))
    return (BlockLists){build_sparse_lists(b, module, op, sweep_format(op, rows, keys)), rows};
  if (!has_region(op, MASK_REGION))
    return (BlockLists){0};
  if (keys % WORD_KEYS)
    refuse_schedule(b, "with block lists, keys must be a multiple of %d", WORD_KEYS);
  Lists lists = {b, op, rows, keys, list_sizes(b, op, rows, true), .most_queries = most_queries};
  lists.lists = add_temporary(&lists, module, blocks_in_part(keys), LIST_ROW_MASK + mask_words(keys));
  build_survey(&lists, module, "survey_mask");
  build_packing(&lists);
  return (BlockLists){lists.lists, rows};
}
