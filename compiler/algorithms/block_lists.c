/* Builds block lists on the device. One kernel surveys the mask, and a second packs the blocks that are not empty. */
#include "compiler/algorithms/blocks.h"

enum { HIDDEN = 1 << WORD_KEYS, SURVEY_WORDS = 32, QUERIES_AT_ONCE = 4, BLOCKS_AT_ONCE = 32 };
enum { SAMPLES, HEADS, TILES, LIST_AXES };

typedef struct {
  Builder *b;
  Op op;
  int rows, keys;
  const char *counts[LIST_AXES];
  Temporary survey, lists;
} Lists;

/* ---- How many lists ---- */

/* A formula for whether a region's result may change with an argument. It cannot if the argument only indexes axes that
 * are broadcast. The workspace is sized without strides, so there only a size of 1 counts. */
static const char *varies(Builder *b, Op op, int region, int index, bool by_strides) {
  const char *formula = "0";
  if (!has_region(op, region))
    return formula;
  for (MlirOpOperand use = mlirValueGetFirstUse(argument(body(op, region), index)); use.ptr;
       use = mlirOpOperandGetNextUse(use)) {
    Op user = mlirOpOperandGetOwner(use);
    if (!op_is(user, "attn.read"))
      return "1";
    formula = ir_format(b, by_strides ? "%s || %s.stride%d" : "%s || %s.size%d > 1", formula,
                        tensor_name(b, operand(user, 0)), (int)mlirOpOperandGetOperandNumber(use) - 1);
  }
  return formula;
}

static void count_lists(const Lists *lists, bool by_strides, const char **counts) {
  static const int arguments[] = {[SAMPLES] = PAIR_BATCH, [HEADS] = PAIR_HEAD, [TILES] = PAIR_Q_IDX};
  Builder *b = lists->b;
  Op op = lists->op;
  const char *all[] = {sample_count(b, op), side_size(b, op, QUERIES, -2), tile_count(b, op, QUERIES, lists->rows)};
  bool has_span = has_region(op, SPAN_REGION);
  bool always[] = {lengths_differ(op), false, has_span || extra_operand(op, "q_offsets").ptr};
  for (int axis = 0; axis < LIST_AXES; axis++) {
    const char *in_mask = varies(b, op, MASK_REGION, arguments[axis], by_strides);
    const char *in_span = varies(b, op, SPAN_REGION, arguments[axis], by_strides);
    if (always[axis])
      counts[axis] = all[axis];
    else if (!strcmp(in_mask, "0") && !strcmp(in_span, "0"))
      counts[axis] = "1";
    else
      counts[axis] = ir_format(b, "(%s || %s ? %s : 1)", in_mask, in_span, all[axis]);
  }
}

static Temporary add_temporary(const Lists *lists, Op module, const char *entries, int fields) {
  const char *sizes[] = {[LIST_AXES] = entries, ir_format(lists->b, "%d", fields)};
  count_lists(lists, false, sizes);
  Temporary temporary = t_temporary(lists->b, module, lists->b->i32, sizes, fields ? COUNT(sizes) : COUNT(sizes) - 1);
  memcpy(temporary.sizes, lists->counts, sizeof lists->counts);
  return temporary;
}

/* ---- What the kernels share ---- */

typedef struct {
  Pairs pairs;
  Val list[LIST_AXES], first_row;
} Work;

static Work begin_work(const Lists *lists, const char *name, const char *parts) {
  Builder *b = lists->b;
  const char *const *counts = lists->counts, *reuses = text_attribute(lists->op, "reuse_lists");
  const char *grid[] = {ir_format(b, "%s * %s * %s", counts[SAMPLES], counts[HEADS], counts[TILES]), parts,
                        ir_format(b, "!%s && %s && %s && %s", reuses ? reuses : "0", sample_count(b, lists->op),
                                  side_size(b, lists->op, QUERIES, -3), side_size(b, lists->op, QUERIES, -2))};
  Work work = {{b, lists->op}};
  begin_plain_pairs(&work.pairs, name, grid, 1);
  ir_set(mlirBlockGetParentOperation(b->entry), "builds_lists", attr_flag(b, true));
  Val rest = t_work(b, 0);
  for (int axis = TILES; axis > SAMPLES; axis--) {
    Val count = t_param(b, b->i32, counts[axis]);
    work.list[axis] = ir_rem(b, rest, count);
    rest = ir_div(b, rest, count);
  }
  work.list[SAMPLES] = rest;
  work.pairs.head = work.list[HEADS];
  work.first_row = find_sequence(&work.pairs, QUERIES, lists->rows, rest, work.list[TILES]);
  return work;
}

static Val to_f32(Builder *b, Val x) { return VAL(b, "arith.sitofp", b->f32, IN(x)); }
static Val to_i32(Builder *b, Val x) { return VAL(b, "arith.fptosi", b->i32, IN(x)); }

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
  int at_once = has_queries ? QUERIES_AT_ONCE : 1;
  const char *differ = varies(b, lists->op, MASK_REGION, PAIR_Q_IDX, true);
  Val turns = t_param(b, b->i32, ir_format(b, "%s ? %d : 1", differ, (lists->rows + at_once - 1) / at_once));
  Val last = ir_plus(b, pairs->sides[QUERIES].length, -1);
  turns = ir_min(b, turns, ir_plus(b, ir_div(b, ir_sub(b, last, work->first_row), ir_i32(b, at_once)), 1));
  Staged mask = stage_region(pairs, MASK_REGION, NO_TILE, kv_idx);
  IR_SCOPE(b, loop, ir_for_begin(b, ir_i32(b, 0), turns, CHANGING(&found))) {
    Val first = ir_add(b, work->first_row, ir_times(b, loop.index, at_once));
    for (int i = 0; i < at_once; i++) {
      Val visible = finish_region(pairs, &mask, ir_min(b, ir_plus(b, first, i), last), NO_TILE, NO_TILE);
      found = MAP(b, ir_or(b, x[0], ir_select(b, x[1], ir_i32(b, 1), ir_i32(b, HIDDEN))), found,
                  t_as_tile(b, visible, SURVEY_WORDS, WORD_KEYS));
    }
  }
  return found;
}

static void build_survey(Lists *lists, Op module, const char *name) {
  Builder *b = lists->b;
  const char *parts = ir_format(b, "ceil_div(%s, %d)", side_size(b, lists->op, KEYS, -3), SURVEY_WORDS * WORD_KEYS);
  lists->survey = add_temporary(lists, module, ir_format(b, "%s * %d", parts, SURVEY_WORDS), 0);
  Work work = begin_work(lists, name, parts);
  Val zero = ir_i32(b, 0), first_word = ir_times(b, t_work(b, 1), SURVEY_WORDS);
  Val word = indices_from(b, first_word, SURVEY_WORDS, 1), column = t_iota(b, 1, WORD_KEYS);
  Val kv_idx = MAP(b, ir_add(b, ir_times(b, x[0], WORD_KEYS), x[1]), word, column);
  Val found = t_fill(b, zero, SURVEY_WORDS, WORD_KEYS);
  IR_IF(b, has_pairs(&work.pairs, QUERIES, work.first_row), CHANGING(&found)) {
    Span span = span_of_tile(&work.pairs, work.first_row, lists->rows);
    Val inside = MAP(b, is_in_span(b, span, x[0]), kv_idx);
    IR_IF(b, t_any(b, inside), CHANGING(&found))
      found = MAP(b, ir_select(b, x[0], x[1], zero), inside, survey_keys(lists, &work, kv_idx, found));
  }
  Val seen = MAP(b, VAL(b, "arith.shli", b->i32, IN(ir_and(b, x[0], ir_i32(b, 1)), x[1])), found, column);
  Val shares = MAP(b, to_f32(b, ir_or(b, x[0], ir_and(b, x[1], ir_i32(b, HIDDEN)))), seen, found);
  Val words = MAP(b, to_i32(b, x[0]), t_reduce(b, "sum", shares, 1, NO_TILE));
  t_scatter(b, t_open(b, lists->survey), LIST(Val, work.list[0], work.list[1], work.list[2], word), 1, words);
}

Survey survey_mask(Builder *b, Op module, Op op, int rows) {
  Lists lists = {b, op, rows};
  count_lists(&lists, true, lists.counts);
  build_survey(&lists, module, "survey_mask_for_keys");
  Survey survey = {lists.survey};
  count_lists(&lists, false, survey.most);
  return survey;
}

/* ---- Packing ---- */

/* The `count` words of a block from `first` on, joined. Only with `shift` do their bits stay apart. */
static Val join_words(const Lists *lists, const Work *work, Val survey, Val block, int first, int count, bool shift) {
  Builder *b = lists->b;
  int per_block = lists->keys / WORD_KEYS;
  Val joined = ir_i32(b, 0);
  for (int i = first; i < first + count && i < per_block; i++) {
    Val place = ir_plus(b, ir_times(b, block, per_block), i);
    Val word = t_element(b, survey, LIST(Val, work->list[0], work->list[1], work->list[2], place));
    joined = ir_or(b, joined, shift ? ir_times(b, ir_and(b, word, ir_i32(b, HIDDEN - 1)), i % 2 ? HIDDEN : 1) : word);
  }
  return joined;
}

static Val summary_of(const Lists *lists, const Work *work, Val survey, Val block, Val end) {
  Val summary = join_words(lists, work, survey, block, 0, lists->keys / WORD_KEYS, false);
  return ir_select(lists->b, ir_compare(lists->b, block, CMP_LT, end), summary, ir_i32(lists->b, 0));
}

static Val is_listed(Builder *b, Val summary) {
  return ir_compare(b, ir_and(b, summary, ir_i32(b, HIDDEN - 1)), CMP_NE, ir_i32(b, 0));
}

static void write_field(Builder *b, const Work *work, Val tensor, Val entry, int field, Val values) {
  t_scatter(b, tensor, LIST(Val, work->list[0], work->list[1], work->list[2], entry, ir_i32(b, field)), 1, values);
}

/* Lists the blocks from `first` on that are not empty, after the `count` so far. Gives the new count. */
static Val pack_blocks(const Lists *lists, const Work *work, Val first, Val end, Val count) {
  Builder *b = lists->b;
  Val survey = t_open(b, lists->survey), packed = t_open(b, lists->lists), one = ir_f32(b, 1), none = ir_f32(b, 0);
  Val block = indices_from(b, first, BLOCKS_AT_ONCE, 1), other = indices_from(b, first, 1, BLOCKS_AT_ONCE);
  Val summary = MAP(b, summary_of(lists, work, survey, x[0], end), block);
  Val others = MAP(b, ir_select(b, is_listed(b, summary_of(lists, work, survey, x[0], end)), one, none), other);
  Val so_far = MAP(b, ir_select(b, ir_compare(b, x[1], CMP_LE, x[0]), x[2], none), block, other, others);
  Val entry = MAP(b, to_i32(b, x[0]), t_reduce(b, "sum", so_far, 1, count));
  entry = MAP(b, ir_select(b, is_listed(b, x[0]), x[1], ir_i32(b, -1)), summary, entry);

  Val is_partial = MAP(b, ir_min(b, ir_shift_right(b, x[0], WORD_KEYS), ir_i32(b, 1)), summary);
  write_field(b, work, packed, entry, LIST_START,
              MAP(b, ir_add(b, ir_times(b, x[0], 2 * lists->keys), x[1]), block, is_partial));
  for (int i = 0; i < sieve_words(lists->keys); i++)
    write_field(b, work, packed, entry, LIST_SIEVE + i,
                MAP(b, join_words(lists, work, survey, x[0], 2 * i, 2, true), block));
  return t_reduce(b, "sum", MAP(b, x[1], so_far, others), 1, count);
}

static void build_packing(const Lists *lists) {
  Builder *b = lists->b;
  Work work = begin_work(lists, "pack_block_lists", "1");
  Val zero = ir_i32(b, 0), keys = ir_i32(b, lists->keys), first = zero, end = zero;
  IR_IF(b, has_pairs(&work.pairs, QUERIES, work.first_row), CHANGING(&first, &end)) {
    Span span = span_of_tile(&work.pairs, work.first_row, lists->rows);
    first = span.lead.ptr ? zero : ir_div(b, span.begin, keys);
    end = ir_div(b, ir_plus(b, span.end, lists->keys - 1), keys);
  }
  Val count = t_fill(b, ir_f32(b, 0), BLOCKS_AT_ONCE, 1);
  IR_SCOPE(b, loop, ir_strided_for_begin(b, first, end, ir_i32(b, BLOCKS_AT_ONCE), CHANGING(&count))) {
    count = pack_blocks(lists, &work, loop.index, end, count);
  }
  Val entry = MAP(b, ir_negate(b, x[0]), t_iota(b, BLOCKS_AT_ONCE, 1)); /* only row 0 lies inside */
  write_field(b, &work, t_open(b, lists->lists), entry, LIST_START, MAP(b, to_i32(b, x[1]), entry, count));
}

Temporary build_block_lists(Builder *b, Op module, Op op, int rows, int keys) {
  if (!has_region(op, MASK_REGION))
    return (Temporary){0};
  if (keys % WORD_KEYS)
    ir_fail(b, "schedule: with block lists, keys must be a multiple of %d", WORD_KEYS);
  Lists lists = {b, op, rows, keys};
  count_lists(&lists, true, lists.counts);
  const char *length = side_size(b, op, KEYS, -3);
  lists.lists =
      add_temporary(&lists, module, ir_format(b, "ceil_div(%s, %d) + 1", length, keys), 1 + sieve_words(keys));
  build_survey(&lists, module, "survey_mask");
  build_packing(&lists);
  return lists.lists;
}
