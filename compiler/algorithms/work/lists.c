/* Writing a work list on the device. Each sequence has a few workgroups of one wave. Every one of them weighs the whole
 * batch, so all come to the same plan without talking, and then writes some of its own sequence's entries.
 *
 * Counts and costs are f32, and a cost is in blocks. */
#include "compiler/algorithms/common/offsets.h"
#include "compiler/algorithms/rows/rows.h"
#include "compiler/algorithms/work/work.h"
#include "compiler/ir/functions.h"

#include <math.h>

enum { AT_ONCE = 64, ENTRIES_OF_WRITER = 256, FIELDS_AT_ONCE = 4 };
enum { SPLITTABLE_KEYS = 256, SPLIT_ROUNDS = 5 };

/* In keys: what an item costs beyond its sweep, what each row of its partial results does, and what a merge does. */
#define ITEM_COST 96.0
#define PARTIAL_ROW_COST 2.0
#define MERGE_COST 128.0

/* The longest piece of a sweep that the plan may choose, as multiples of a workgroup's fair share. */
static const double piece_limits[] = {1e9, 2.5, 1.5, 1.2, 1.04, 0.56, 0.36, 0.22};

typedef struct {
  Builder *b;
  const Work *work;
  const WorkShare *share;
  Map scalars;
  Val sequences, heads;
} Planner;

static Val in_blocks(const Planner *p, double keys) { return ir_f32(p->b, keys / p->share->tiling.block); }
static Val times(Builder *b, Val left, Val right) { return MAP(b, ir_mul(b, x[0], x[1]), left, right); }
static Val larger(Builder *b, Val left, Val right) { return MAP(b, ir_max(b, x[0], x[1]), left, right); }
static Val plus(Builder *b, Val left, Val right) { return MAP(b, ir_add(b, x[0], x[1]), left, right); }
static Val kept_if(Builder *b, Val flags, Val tile) { return MAP(b, ir_keep_if(b, x[0], x[1]), flags, tile); }

/* The margin is for the division's error. */
static Val ratio_up(Builder *b, Val dividend, Val divisor) {
  return VAL(b, "math.ceil", b->f32, IN(ir_scaled(b, ir_div(b, dividend, divisor), 1 - 0x1p-20)));
}

static Val count_up(Builder *b, Val rows, int size) { return ir_div(b, ir_plus(b, rows, size - 1), ir_i32(b, size)); }

/* ---- Weighing sequences ---- */

/* Columns. A sequence of another share, or past the last, has no units. */
typedef struct {
  Val start, room, swept;
  Val length;        /* which decides its share: at least 1, if it has any room */
  Val live;          /* the room up to the end of the last tile that is not just padding */
  Val units;         /* its items if it is not split, without those of padding */
  Val padding;       /* those, or null if there can be none */
  Val longest, mean; /* sweep */
  Val is_faulty;
} Weights;

/* A tensor that the span reads may be empty. */
static bool can_weigh_span(const Planner *p) {
  Op op = p->work->op;
  if (p->share->tiling.side == KEYS || p->share->tiling.swept || !has_region(op, SPAN_REGION))
    return false;
  FOR_EACH_OP(inner, body(op, SPAN_REGION))
    if (op_is(inner, "attn.read"))
      return false;
  return true;
}

/* The keys that a sequence's first or last query may see. */
static Val span_length(const Planner *p, Val number, Val queries, Val keys, bool of_last) {
  Builder *b = p->b;
  if (!can_weigh_span(p))
    return keys;
  Val zero = ir_i32(b, 0);
  Pairs pairs = {b, p->work->op, p->scalars, ir_plus(b, number, -is_packed(p->work->op)), zero};
  pairs.sides[QUERIES].length = ir_max(b, queries, ir_i32(b, 1));
  pairs.sides[KEYS].length = keys;
  Span span = span_of(&pairs, of_last ? queries : zero);
  return span.begin.ptr ? ir_max(b, ir_sub(b, span.end, span.begin), zero) : span.end;
}

static void weigh_spans(const Planner *p, Val numbers, Weights *weights) {
  Builder *b = p->b;
  Val seen[2];
  for (int i = 0; i < COUNT(seen); i++)
    seen[i] = MAP(b, span_length(p, x[0], x[1], x[2], i), numbers, weights->length, weights->swept);
  int block = p->share->tiling.block;
  weights->longest = MAP(b, ir_to_f32(b, count_up(b, ir_max(b, x[0], x[1]), block)), seen[0], seen[1]);
  weights->mean =
      MAP(b, ir_to_f32(b, count_up(b, ir_shift_right(b, ir_add(b, x[0], x[1]), 1), block)), seen[0], seen[1]);
}

static Val units_in(const Planner *p, Val rows) {
  Builder *b = p->b;
  const Tiling *tiling = &p->share->tiling;
  Val of_tile = t_param(b, b->i32, FORMULA(b, "_ * _", side_size(b, p->work->op, KEYS, -2), tiling->copies));
  return MAP(b, ir_to_f32(b, ir_mul(b, count_up(b, x[0], tiling->tokens), of_tile)), rows);
}

static Weights weigh(const Planner *p, Val numbers) {
  Builder *b = p->b;
  Op op = p->work->op;
  const Tiling *tiling = &p->share->tiling;
  Side side = tiling->side;
  Val exists = MAP(b, ir_compare(b, x[0], CMP_LT, p->sequences), numbers);
  numbers = MAP(b, ir_min(b, x[0], ir_plus(b, p->sequences, -1)), numbers);
  Weights weights = {.start = MAP(b, unchecked_rows(b, op, side, x[0]).start, numbers)};
  weights.room = MAP(b, unchecked_rows(b, op, side, x[0]).room, numbers);
  weights.is_faulty = MAP(b, unchecked_rows(b, op, side, x[0]).is_faulty, numbers);
  weights.swept =
      MAP(b, tiling->swept ? t_param(b, b->i32, tiling->swept) : likely_length(b, op, !side, x[0]), numbers);
  weights.length = weights.live = weights.room;
  if (has_lengths(op, side)) {
    Val length = MAP(b, likely_length(b, op, side, x[0]), numbers);
    weights.length = MAP(b, ir_min(b, ir_max(b, x[0], ir_i32(b, 1)), x[1]), length, weights.room);
    Val tiles = MAP(b, count_up(b, x[0], tiling->tokens), length);
    weights.live = MAP(b, ir_min(b, ir_times(b, x[0], tiling->tokens), x[1]), tiles, weights.room);
  }
  weigh_spans(p, numbers, &weights);

  Val least = t_param(b, b->i32, p->share->longer_than), most = t_param(b, b->i32, p->share->at_most);
  Val is_own = MAP(b, ir_and(b, x[1], ir_compare(b, x[0], CMP_GT, least)), weights.length, exists);
  is_own = MAP(b, ir_and(b, x[1], ir_compare(b, x[0], CMP_LE, most)), weights.length, is_own);
  weights.units = kept_if(b, is_own, units_in(p, weights.live));
  if (has_lengths(op, side))
    weights.padding = MAP(b, ir_sub(b, x[0], x[1]), kept_if(b, is_own, units_in(p, weights.room)), weights.units);
  return weights;
}

/* With no piece longer than `limit`, which may be a row of limits. */
typedef struct {
  Val splits, piece, items, partial_rows;
} Cut;

static Cut cut(const Planner *p, const Weights *weights, Val limit) {
  Builder *b = p->b;
  Val one = ir_f32(b, 1), most = ir_f32(b, p->share->tiling.split ? MOST_SPLITS : 1);
  Cut cut = {MAP(b, ir_clamp(b, ratio_up(b, x[0], x[1]), one, most), weights->longest, limit)};
  cut.piece = MAP(b, ratio_up(b, x[0], x[1]), weights->longest, cut.splits);
  cut.items = times(b, cut.splits, weights->units);
  Val heads = ir_to_f32(b, p->heads), rows = MAP(b, ir_mul(b, ir_to_f32(b, x[0]), heads), weights->live);
  rows = kept_if(b, MAP(b, ir_compare(b, x[0], CMP_GT, ir_f32(b, 0)), weights->units), rows);
  rows = times(b, cut.splits, rows);
  cut.partial_rows = MAP(b, ir_keep_if(b, ir_compare(b, x[0], CMP_GT, one), x[1]), cut.splits, rows);
  return cut;
}

#define EACH_WEIGHTS(p, loop, ...)                                                                                     \
  IR_SCOPE((p)->b, loop,                                                                                               \
           ir_strided_for_begin((p)->b, ir_i32((p)->b, 0), (p)->sequences, ir_i32((p)->b, AT_ONCE), __VA_ARGS__))

static Val total_of(Builder *b, Val column) { return t_extract(b, t_reduce_down(b, "sum", column)); }
static Val one_if(Builder *b, Val flags) { return MAP(b, ir_keep_if(b, x[0], ir_f32(b, 1)), flags); }

/* ---- Choosing the longest piece ---- */

typedef struct {
  Val fair_share;
  Val first_partial, partial_rows; /* this share's part of them */
} Budget;

/* The small tiles get the partial rows that they could use, but only half of all if the large ones could use any.
 * `longest` has the most rows of a sequence that is worth splitting, for each share. */
static void divide_partial_rows(const Planner *p, const Val longest[MOST_SHARES], Budget *budget) {
  Builder *b = p->b;
  const Tiling *small = &p->work->shares->tiling;
  Val tokens[MOST_SHARES];
  for (int i = 0; i < MOST_SHARES; i++)
    tokens[i] = ir_to_i32(b, t_extract(b, t_reduce_down(b, "max", longest[i])));
  Val of_token = t_param(b, b->i32, FORMULA(b, "device.units * _", small->split * small->heads * SPLIT_ROUNDS));
  Val wanted = ir_mul(b, ir_min(b, tokens[0], ir_i32(b, small->tokens)), of_token);
  Val part = ir_min(b, wanted, ir_shift_right(b, budget->partial_rows, 1));
  part = ir_select(b, ir_compare(b, tokens[1], CMP_GT, ir_i32(b, 0)), part, budget->partial_rows);
  bool is_small = p->share == p->work->shares;
  budget->first_partial = is_small ? budget->first_partial : part;
  budget->partial_rows = is_small ? part : ir_sub(b, budget->partial_rows, part);
}

static Budget find_budget(const Planner *p, Val workers) {
  Builder *b = p->b;
  Val costs = t_fill(b, ir_f32(b, 0), AT_ONCE, 1), small = costs, large = costs;
  Val few = ir_to_f32(b, t_param(b, b->i32, p->work->shares->at_most));
  EACH_WEIGHTS(p, loop, CHANGING(&costs, &small, &large)) {
    Weights weights = weigh(p, indices_from(b, loop.index, AT_ONCE, 1));
    costs = MAP(b, ir_fma(b, x[1], ir_add(b, x[2], in_blocks(p, ITEM_COST)), x[0]), costs, weights.units, weights.mean);
    Val is_long = MAP(b, ir_compare(b, x[0], CMP_GT, ir_i32(b, SPLITTABLE_KEYS)), weights.swept);
    Val length = kept_if(b, is_long, MAP(b, ir_to_f32(b, x[0]), weights.length));
    small = larger(b, small, MAP(b, ir_keep_if(b, ir_compare(b, x[0], CMP_LE, few), x[0]), length));
    large = larger(b, large, MAP(b, ir_keep_if(b, ir_compare(b, x[0], CMP_GT, few), x[0]), length));
  }
  Budget budget = {ir_div(b, total_of(b, costs), workers), ir_i32(b, 0)};
  budget.partial_rows = t_param(b, b->i32, p->work->partial_rows);
  if (p->work->count > 1 && queries_differ(p->work->op))
    divide_partial_rows(p, (Val[]){small, large}, &budget);
  return budget;
}

static Val piece_limit(Builder *b, Val index, Val fair_share) {
  Val factor = ir_f32(b, piece_limits[0]);
  for (int i = 1; i < COUNT(piece_limits); i++) {
    Val is_this = ir_compare(b, index, CMP_LT, ir_i32(b, i));
    factor = ir_select(b, is_this, factor, ir_f32(b, piece_limits[i]));
  }
  return ir_max(b, ir_mul(b, factor, fair_share), ir_f32(b, 1));
}

/* The workgroup that takes the longest piece also takes one of about the mean cost in each later round. Gives the limit
 * that makes this shortest. The first limit splits nothing, and so always fits. */
static Val choose_limit(const Planner *p, const Budget *budget, Val workers) {
  Builder *b = p->b;
  Val zero = ir_f32(b, 0), one = ir_f32(b, 1), index = t_iota(b, 1, COUNT(piece_limits));
  Val limits = MAP(b, piece_limit(b, x[0], budget->fair_share), index);
  Val items = t_fill(b, zero, AT_ONCE, COUNT(piece_limits)), rows = items, longest = items;
  Val padding = t_fill(b, zero, AT_ONCE, 1);
  EACH_WEIGHTS(p, loop, CHANGING(&items, &rows, &longest, &padding)) {
    Weights weights = weigh(p, indices_from(b, loop.index, AT_ONCE, 1));
    padding = weights.padding.ptr ? plus(b, padding, weights.padding) : padding;
    Cut own = cut(p, &weights, limits);
    items = plus(b, items, own.items);
    rows = plus(b, rows, own.partial_rows);
    longest = larger(b, longest, MAP(b, ir_min(b, x[0], ir_scaled(b, x[1], 1e9)), own.piece, own.items));
  }
  items = t_reduce_column(b, "sum", items);
  rows = t_reduce_column(b, "sum", rows);
  longest = t_reduce_column(b, "max", longest);

  Val unsplit = t_extract(b, t_reduce_down(b, "max", MAP(b, ir_negate(b, x[0]), items))); /* negated */
  Val blocks = ir_fma(b, unsplit, in_blocks(p, ITEM_COST), ir_mul(b, budget->fair_share, workers));
  Val extra =
      MAP(b, ir_fma(b, x[1], in_blocks(p, PARTIAL_ROW_COST), ir_mul(b, x[0], in_blocks(p, ITEM_COST))), items, rows);
  Val count = MAP(b, ir_max(b, x[0], one), items);
  Val overhead = MAP(b, ir_div(b, x[0], x[1]), extra, count);
  Val mean = MAP(b, ir_add(b, ir_div(b, blocks, x[0]), x[1]), count, overhead);
  Val later_rounds = MAP(b, ir_sub(b, ratio_up(b, x[0], workers), one), count);
  Val time = MAP(b, ir_fma(b, x[0], x[1], ir_add(b, x[2], x[3])), later_rounds, mean, longest, overhead);
  time = plus(b, time, MAP(b, ir_min(b, x[0], in_blocks(p, MERGE_COST)), rows));

  Val most_items = ir_to_f32(b, t_param(b, b->i32, p->share->most_items)),
      most_rows = ir_to_f32(b, budget->partial_rows);
  if (has_lengths(p->work->op, p->share->tiling.side))
    most_items = ir_sub(b, most_items, total_of(b, padding));
  Val fits = MAP(b, ir_compare(b, x[0], CMP_LE, most_items), items);
  fits = MAP(b, ir_and(b, x[0], ir_compare(b, x[1], CMP_LE, most_rows)), fits, rows);
  Val merit = MAP(b, ir_select(b, x[0], ir_negate(b, x[1]), ir_f32(b, -INFINITY)), fits, time);
  Val is_best = MAP(b, ir_compare(b, x[0], CMP_EQ, x[1]), merit, t_reduce_down(b, "max", merit));
  limits = MAP(b, piece_limit(b, x[0], budget->fair_share), t_iota(b, COUNT(piece_limits), 1));
  return t_extract(b, t_reduce_down(b, "max", kept_if(b, is_best, limits)));
}

/* ---- Placing the workgroup's own sequence ---- */

static Val merges_of(const Planner *p, const Weights *weights, const Cut *cut) {
  Builder *b = p->b;
  Val rows = MAP(b, ir_mul(b, x[0], p->heads), weights->live);
  Val tiles = MAP(b, ir_to_f32(b, merge_tiles(p->work, x[0], ir_to_i32(b, x[1]))), rows, cut->splits);
  Val is_split = MAP(b, ir_compare(b, x[0], CMP_GT, ir_f32(b, 0)), cut->partial_rows);
  return kept_if(b, is_split, tiles);
}

enum {
  FAULTS,
  ALL_ITEMS,
  ITEMS_BEFORE,
  ALL_PADDING,
  PADDING_BEFORE,
  ALL_MERGES,
  MERGES_BEFORE,
  PARTIALS_BEFORE,
  TALLIES
};

/* Sequences are sorted by their longest piece. */
static void tally(const Planner *p, Val own_number, Val own_piece, Val limit, Val tallies[TALLIES]) {
  Builder *b = p->b;
  Val sums[TALLIES], more[TALLIES] = {0};
  for (int i = 0; i < TALLIES; i++)
    sums[i] = t_fill(b, ir_f32(b, 0), AT_ONCE, 1);
  EACH_WEIGHTS(p, loop, ir_variables(b, sums, TALLIES), TALLIES) {
    Val numbers = indices_from(b, loop.index, AT_ONCE, 1);
    Weights weights = weigh(p, numbers);
    Cut other = cut(p, &weights, t_fill(b, limit, 1, 1));
    Val is_earlier = MAP(b, ir_compare(b, x[0], CMP_LT, own_number), numbers);
    Val ties = MAP(b, ir_and(b, x[1], ir_compare(b, x[0], CMP_EQ, own_piece)), other.piece, is_earlier);
    Val precedes = MAP(b, ir_or(b, x[1], ir_compare(b, x[0], CMP_GT, own_piece)), other.piece, ties);
    more[FAULTS] = one_if(b, weights.is_faulty);
    more[ALL_ITEMS] = other.items;
    more[ITEMS_BEFORE] = kept_if(b, precedes, other.items);
    if (weights.padding.ptr) {
      more[ALL_PADDING] = weights.padding;
      more[PADDING_BEFORE] = kept_if(b, is_earlier, weights.padding);
    }
    if (p->share->tiling.split) {
      more[ALL_MERGES] = merges_of(p, &weights, &other);
      more[MERGES_BEFORE] = kept_if(b, is_earlier, more[ALL_MERGES]);
      more[PARTIALS_BEFORE] = kept_if(b, is_earlier, other.partial_rows);
    }
    for (int i = 0; i < TALLIES; i++)
      sums[i] = more[i].ptr ? plus(b, sums[i], more[i]) : sums[i];
  }
  for (int i = 0; i < TALLIES; i++)
    tallies[i] = more[i].ptr ? ir_to_i32(b, total_of(b, sums[i])) : ir_i32(b, 0);
}

/* ---- Writing ---- */

typedef struct {
  Val number, writer, writers;
  Val start, room, live, swept, splits, first_partial;
} Own;

#define EACH_ENTRIES(b, loop, own, count) IR_SCOPE(b, loop, begin_entries(b, own, count))

static Scope begin_entries(Builder *b, const Own *own, Val count) {
  Val first = ir_times(b, own->writer, AT_ONCE);
  return ir_strided_for_begin(b, first, count, ir_times(b, own->writers, AT_ONCE), NULL, 0);
}

/* Whole entries, in wide stores. Each of the first `count` fields is a scalar or a column. */
static Val join_fields(Builder *b, const Val *fields, int count, Val *column) {
  *column = t_iota(b, 1, ENTRY_FIELDS);
  Val entries = t_fill(b, ir_i32(b, 0), AT_ONCE, ENTRY_FIELDS);
  for (int i = 0; i < count; i++)
    entries = MAP(b, ir_select(b, ir_compare(b, x[0], CMP_EQ, ir_i32(b, i)), x[1], x[2]), *column,
                  t_as_tile(b, fields[i], 1, 1), entries);
  return entries;
}

/* Those of the tiles from `first_row` up to `end`. */
static void write_items(const Planner *p, const Own *own, Val first_row, Val end, Val count, Val before) {
  Builder *b = p->b;
  const Tiling *tiling = &p->share->tiling;
  Val items = t_open(b, p->share->items), first_tile = count_up(b, first_row, tiling->tokens);
  Val tiles = ir_sub(b, count_up(b, end, tiling->tokens), first_tile);
  ItemOrder order = order_items(p->work, tiling, tiles, own->splits, own->swept);
  EACH_ENTRIES(b, loop, own, count) {
    Val indices = indices_from(b, loop.index, AT_ONCE, 1), rows = t_offset_below(b, indices, count, before);
    Val fields[] = {[ITEM_SEQUENCE] = own->number,
                    [ITEM_SPLITS] = own->splits,
                    [ITEM_PARTIAL] = own->first_partial,
                    [ITEM_LIVE] = own->live};
    for (int field = ITEM_UNIT; field <= ITEM_SPLIT; field++)
      fields[field] = MAP(b, item_field(b, tiling, &order, x[0], field), indices);
    fields[ITEM_TILE] = MAP(b, ir_add(b, x[0], first_tile), fields[ITEM_TILE]);
    Val column, entries = join_fields(b, fields, listed_fields(p->work, tiling), &column);
    t_scatter(b, items, LIST(Val, rows, column), FIELDS_AT_ONCE, entries);
  }
}

static void write_merges(const Planner *p, const Own *own, Val count, Val before) {
  Builder *b = p->b;
  Val merges = t_open(b, p->work->merges), share = ir_i32(b, p->share - p->work->shares);
  EACH_ENTRIES(b, loop, own, count) {
    Val indices = indices_from(b, loop.index, AT_ONCE, 1), rows = t_offset_below(b, indices, count, before);
    Val fields[] = {[MERGE_SEQUENCE] = own->number, [MERGE_START] = own->start,   [MERGE_ROOM] = own->live,
                    [MERGE_TILE] = indices,         [MERGE_SPLITS] = own->splits, [MERGE_PARTIAL] = own->first_partial};
    Val column, entries = join_fields(b, fields, COUNT(fields), &column);
    t_scatter(b, merges, LIST(Val, share, rows, column), FIELDS_AT_ONCE, entries);
  }
}

static void write_count(const Planner *p, int field, Val count) {
  Builder *b = p->b;
  Val counts = t_open(b, p->work->counts), tile = t_fill(b, count, 1, 1);
  t_scatter(b, counts, LIST(Val, ir_i32(b, p->share - p->work->shares), ir_i32(b, field)), 1, tile);
}

static void plan_sequence(const Planner *p, Own own, const Weights *weights, Val is_first) {
  Builder *b = p->b;
  int split = p->share->tiling.split;
  Val limit = ir_f32(b, 1), zero = ir_i32(b, 0), tallies[TALLIES];
  own.first_partial = zero;
  if (split) {
    Val workers = ir_to_f32(b, t_param(b, b->i32, FORMULA(b, "device.units * _", split)));
    Budget budget = find_budget(p, workers);
    limit = choose_limit(p, &budget, workers);
    own.first_partial = budget.first_partial;
  }
  Cut own_cut = cut(p, weights, t_fill(b, limit, 1, 1));
  tally(p, own.number, t_extract(b, own_cut.piece), limit, tallies);
  own.splits = ir_to_i32(b, t_extract(b, own_cut.splits));
  own.first_partial = ir_add(b, own.first_partial, tallies[PARTIALS_BEFORE]);
  Val is_sound = ir_compare(b, tallies[FAULTS], CMP_EQ, zero);
  IR_IF(b, is_first, NULL, 0) {
    write_count(p, COUNT_ITEMS,
                ir_select(b, is_sound, ir_add(b, tallies[ALL_ITEMS], tallies[ALL_PADDING]), ir_i32(b, -1)));
    write_count(p, COUNT_MERGES, ir_select(b, is_sound, tallies[ALL_MERGES], zero));
  }
  IR_IF(b, is_sound, NULL, 0) {
    write_items(p, &own, zero, own.live, ir_to_i32(b, t_extract(b, own_cut.items)), tallies[ITEMS_BEFORE]);
    if (split)
      write_merges(p, &own, ir_to_i32(b, t_extract(b, merges_of(p, weights, &own_cut))), tallies[MERGES_BEFORE]);
    own.splits = ir_i32(b, 1);
    if (weights->padding.ptr) { /* which costs next to nothing, and so comes last */
      Val count = ir_to_i32(b, t_extract(b, weights->padding));
      write_items(p, &own, own.live, own.room, count, ir_add(b, tallies[ALL_ITEMS], tallies[PADDING_BEFORE]));
    }
  }
}

void build_work_list(const Work *work, int share) {
  Builder *b = work->b;
  Planner p = {.b = b, .work = work, .share = &work->shares[share]};
  Formula sequences = sequence_count(b, work->op);
  Formula writers =
      FORMULA(b, "max(min(_ / _, device.units / max(_, 1)), 1)", p.share->most_items, ENTRIES_OF_WRITER, sequences);
  writers = f_define(b, work->module, writers);
  Formula workgroups = FORMULA(b, "_ && _ ? _ * _ : 0", work->is_listed, p.share->is_launched, sequences, writers);
  IR_SCOPE(b, job, begin_preparation(b, work->op, workgroups, &p.scalars)) {
    p.sequences = t_param(b, b->i32, sequences);
    p.heads = t_param(b, b->i32, side_size(b, work->op, QUERIES, -2));
    Own own = {.writer = job.index, .writers = t_param(b, b->i32, writers)};
    own.number = ir_take_digit(b, &own.writer, p.sequences);
    Weights weights = weigh(&p, t_fill(b, own.number, 1, 1));
    own.start = t_extract(b, weights.start);
    own.room = t_extract(b, weights.room);
    own.live = t_extract(b, weights.live);
    own.swept = t_extract(b, weights.swept);
    Val is_first = ir_compare(b, job.index, CMP_EQ, ir_i32(b, 0));
    Val items = weights.padding.ptr ? plus(b, weights.units, weights.padding) : weights.units;
    Val has_items = ir_compare(b, t_extract(b, items), CMP_GT, ir_f32(b, 0));
    IR_IF(b, ir_or(b, is_first, has_items), NULL, 0)
      plan_sequence(&p, own, &weights, is_first);
  }
}
