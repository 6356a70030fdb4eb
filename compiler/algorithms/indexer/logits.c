/* The logits of a round. A product has a row for each key, and a column for each head of a few queries. The columns are
 * so ordered that a lane holds heads of just one query, and so sums them on its own. */
#include "compiler/algorithms/indexer/indexer.h"
#include "compiler/ir/functions.h"
#include "compiler/targets/target.h"

/* ---- Dealing out the blocks ---- */

/* The blocks of the round's tiles lie end to end, and each tile counts one more for being started. `starts` has the
 * place of each tile's first, and then the end. */

/* A query with at most top_k keys gets them all, whatever their logits. */
static Val tile_cost(const Indexer *ix, Val tile) {
  Builder *b = ix->b;
  QueryTile found = indexer_tile(ix, tile);
  Val zero = ir_i32(b, 0), keys = zero;
  for (int token = 0; token < ix->tokens; token++)
    keys = ir_max(b, keys, keys_seen(&found.pairs, ir_plus(b, found.first_row, token)));
  if (!has(ix->op, "logits"))
    keys = ir_select(b, ir_compare(b, keys, CMP_GT, ir_i32(b, ix->top_k)), keys, zero);
  return ir_plus(b, ir_div(b, ir_plus(b, keys, ix->schedule.keys - 1), ir_i32(b, ix->schedule.keys)), 1);
}

static Temporary build_starts(const Indexer *ix) {
  enum { AT_ONCE = 256 };
  Builder *b = ix->b;
  Formula size = FORMULA(b, "_ + 1", ix->round_tiles), limit = formula_attribute(b, ix->op, "workspace_limit");
  Formula most = FORMULA(b, "min(_, _ / _ + 1) + 1", ix->tiles, limit, 4 * ROW_UNIT * ix->tokens);
  Temporary starts = t_temporary_within(b, ix->module, b->i32, &size, 1, most);
  int waves = AT_ONCE / target_of(b, ix->module)->chip->wave_size;
  indexer_begin(ix, "indexer_plan", f_int(b, 1), &(Schedule){.waves = waves});
  Val zero = ir_i32(b, 0), earlier = zero, count = t_param(b, b->i32, size);
  IR_SCOPE(b, loop, ir_strided_for_begin(b, zero, count, ir_i32(b, AT_ONCE), CHANGING(&earlier))) {
    Val costs = MAP(b, tile_cost(ix, x[0]), indices_from(b, loop.index, AT_ONCE, 1)), sum;
    Val before = t_scan(b, t_read(b, t_write(b, t_transpose(b, costs))), &sum);
    before = MAP(b, ir_add(b, earlier, x[0]), before);
    Val tiles = indices_from(b, loop.index, 1, AT_ONCE);
    t_scatter(b, t_open(b, starts), &tiles, 1, 1, before);
    earlier = ir_add(b, earlier, t_extract(b, sum));
  }
  return starts;
}

/* Turns each of two places into the tile that it lies in, by a binary search. */
static void find_tiles(Builder *b, Val starts, Val count, Val places[2]) {
  Val tiles[] = {ir_i32(b, 0), ir_i32(b, 0)}, spare_bits = VAL(b, "math.ctlz", b->i32, IN(ir_plus(b, count, -1)));
  IR_SCOPE(b, loop, ir_for_begin(b, spare_bits, ir_i32(b, 32), CHANGING(&tiles[0], &tiles[1]))) {
    Val step = VAL(b, "arith.shrui", b->i32, IN(ir_i32(b, INT32_MIN), loop.index));
    for (int i = 0; i < 2; i++) {
      Val later = ir_add(b, tiles[i], step), start = t_element(b, starts, &later, 1);
      tiles[i] = ir_select(b, ir_compare(b, start, CMP_LE, places[i]), later, tiles[i]);
    }
  }
  memcpy(places, tiles, sizeof tiles);
}

/* ---- A product's columns ---- */

typedef struct {
  const Indexer *ix;
  int columns, depth;
  Layout product, sums;
  Pairs pairs;
  Val first_row, first_q_idx; /* of the round's, and of the sequence's */
} Scorer;

static Scorer plan_scorer(const Indexer *ix) {
  enum { HEAD_UNIT = 32 };
  Builder *b = ix->b;
  const Target *target = target_of(b, ix->module);
  Val q = operand(ix->op, QUERIES);
  int tokens = ix->schedule.tokens;
  Scorer s = {ix, tokens * ((rows_of(q) + HEAD_UNIT - 1) / HEAD_UNIT * HEAD_UNIT),
              mma_width(b, target, &ix->kernel, element_of(q), columns_of(q), true)};
  s.product = mma_result_layout(b, target, &ix->kernel, element_of(q), ix->schedule.keys, s.columns, s.depth);
  int waves = digits_size_along(&s.product.wave, COLUMN), holders = waves * digits_size_along(&s.product.lane, COLUMN);
  if (tokens % waves || holders % tokens || s.columns / waves > 256)
    refuse_schedule(b, "tokens must be a power of two from %d to %d, and give a wave at most 256 heads", waves,
                    holders);
  s.sums = layout_project(s.product, ix->schedule.keys, tokens);
  return s;
}

static Val digit_of(Builder *b, Val column, int step, int size) {
  return ir_rem(b, ir_div(b, column, ir_i32(b, step)), ir_i32(b, size));
}

/* Its token is the column of the sums that it is added to. All that tells it from the others there makes its head. */
typedef struct {
  Val token, head;
} Column;

static Column meaning_of(const Scorer *s, Val column) {
  Builder *b = s->ix->b;
  Column meaning = {ir_i32(b, 0), ir_i32(b, 0)};
  int heads = 1;
  for (const Digit *digit = s->product.reg.at; digit < s->product.reg.at + s->product.reg.count; digit++) {
    if (digit->axis != COLUMN)
      continue;
    meaning.head = ir_add(b, meaning.head, ir_times(b, digit_of(b, column, digit->step, digit->size), heads));
    heads *= digit->size;
  }
  const Digits *holders[2][2] = {{&s->product.lane, &s->sums.lane}, {&s->product.wave, &s->sums.wave}};
  for (int part = 0; part < 2; part++) {
    for (int bit = 1; bit < digits_size(holders[part][0]); bit *= 2) {
      int step = digits_point(holders[part][0], bit).at[COLUMN], token = digits_point(holders[part][1], bit).at[COLUMN];
      if (!step)
        continue;
      Val *number = token ? &meaning.token : &meaning.head;
      *number = ir_add(b, *number, ir_times(b, digit_of(b, column, step, 2), token ? token : heads));
      heads *= token ? 1 : 2;
    }
  }
  return meaning;
}

/* ---- Queries ---- */

/* What a product needs of its queries. The last two have a column for each. */
typedef struct {
  Val factor, weights;
  Val rows, keys;
} Queries;

/* A tile's spare tokens repeat the sequence's last query. */
static Val q_idx_of(const Scorer *s, int first_token, Val column) {
  Builder *b = s->ix->b;
  Val token = meaning_of(s, column).token, q_idx = ir_add(b, ir_plus(b, s->first_q_idx, first_token), token);
  return ir_min(b, q_idx, ir_plus(b, s->pairs.sides[QUERIES].length, -1));
}

/* They are halved, since twice_relu doubles. Spare heads read as zeros. */
static Val load_weights(const Scorer *s, int first_token) {
  Builder *b = s->ix->b;
  Val columns = t_iota(b, 1, s->columns), heads = MAP(b, meaning_of(s, x[0]).head, columns);
  Vals at = query_indices(&s->pairs, MAP(b, q_idx_of(s, first_token, x[0]), columns), &heads, 1);
  int run = layout_run(&s->product);
  Val weights = t_gather(b, tensor_of(b, operand(s->ix->op, WEIGHTS)), at.at, at.count, run & -run);
  Val half = ir_f32(b, 0.5);
  return t_scaled(b, t_widen(b, weights), half);
}

static Queries load_queries(const Scorer *s, int first_token) {
  enum { WIDEST_ACCESS = 16 };
  Builder *b = s->ix->b;
  Val q = operand(s->ix->op, QUERIES), columns = t_iota(b, s->columns, 1);
  Val q_idx = MAP(b, q_idx_of(s, first_token, x[0]), columns), heads = MAP(b, meaning_of(s, x[0]).head, columns);
  Vals at = query_indices(&s->pairs, q_idx, LIST(Val, heads, t_iota(b, 1, s->depth)));
  Queries queries = {t_gather(b, tensor_of(b, q), at.at, at.count, WIDEST_ACCESS / bytes_of(element_of(q)))};
  queries.weights = load_weights(s, first_token);
  Val tokens = indices_from(b, ir_i32(b, first_token), 1, s->ix->schedule.tokens);
  queries.rows = MAP(b, ir_add(b, s->first_row, x[0]), tokens);
  queries.keys = MAP(b, keys_seen(&s->pairs, ir_add(b, s->first_q_idx, x[0])), tokens);
  return queries;
}

/* ---- Keys ---- */

static Val load_scales(const Pairs *pairs, Val scales, Val keys) {
  Builder *b = pairs->b;
  Rows own = pairs->sides[KEYS];
  keys = MAP(b, ir_add(b, own.start, ir_min(b, x[0], ir_plus(b, own.length, -1))), keys);
  Val indices[] = {pairs->batch, keys};
  if (has_pages(pairs->op)) {
    indices[0] = MAP(b, place_of_key(pairs, x[0]).page, keys);
    indices[1] = MAP(b, place_of_key(pairs, x[0]).row, keys);
  }
  return t_gather(b, scales, indices + 2 - rank_of(scales), rank_of(scales), 1);
}

/* A maximum would lose a NaN. */
static Val twice_relu(Builder *b, Val x) { return ir_add(b, x, ir_abs(b, x)); }

static Val rank_if_seen(Builder *b, Val logit, Val key, Val keys) {
  Val rank = rank_of_logit(b, logit), is_seen = ir_compare(b, key, CMP_LT, keys);
  return ir_select(b, is_seen, rank, ir_i32(b, 0));
}

static void sweep_keys(const Scorer *s, Val first, Val last) {
  const Indexer *ix = s->ix;
  Builder *b = ix->b;
  int count = ix->schedule.products, keys = ix->schedule.keys;
  Queries *queries = NEW(b, Queries, count);
  for (int i = 0; i < count; i++)
    queries[i] = load_queries(s, i * ix->schedule.tokens);
  Val pool = tensor_of(b, operand(ix->op, KEYS)), scales = input_of(ix->op, ROLE_K_SCALES), rows = t_open(b, ix->rows);
  if (has_pages(ix->op))
    map_pages(&s->pairs, pool, true);
  Val view = sequence_view(&s->pairs, pool, KEYS, ir_i32(b, 0), NO_TILE, s->pairs.sides[KEYS].length);
  scales = scales.ptr ? tensor_of(b, scales) : NO_TILE;
  IR_SCOPE(b, sweep, t_sweep_begin(b, first, last, NULL, 0)) {
    Val first_key = ir_times(b, sweep.index, keys);
    t_stage(b, "k");
    Val k = t_fetch(b, view, first_key, keys, s->depth);
    t_stage(b, "scales");
    Val scale = scales.ptr ? load_scales(&s->pairs, scales, indices_from(b, first_key, keys, 1)) : NO_TILE;
    for (const Queries *q = queries; q < queries + count; q++) {
      t_stage(b, q > queries && schedule_has(&ix->kernel, "later") ? "later" : "qk");
      Val products = t_mma_transposed(b, k, q->factor, NO_TILE);
      t_stage(b, "sum");
      Val terms = MAP(b, ir_mul(b, twice_relu(b, x[0]), x[1]), products, q->weights);
      Val logits = t_sum_products(b, terms, ix->schedule.tokens, NO_TILE);
      t_stage(b, "store");
      logits = scale.ptr ? MAP(b, ir_mul(b, x[0], x[1]), logits, scale) : logits;
      Val key = indices_from(b, first_key, keys, 1);
      t_scatter(b, rows, LIST(Val, q->rows, key), 1, MAP(b, rank_if_seen(b, x[0], x[1], x[2]), logits, key, q->keys));
    }
  }
}

/* Each workgroup takes an equal stretch of the blocks, whichever tiles they belong to. */
void build_ranks(const Indexer *ix) {
  Builder *b = ix->b;
  Temporary planned = build_starts(ix);
  Formula workgroups = FORMULA(b, "min(device.units * _, _ * (ceil_div(_, _) + 1))", ix->schedule.split,
                               ix->round_tiles, ix->first_peak, ix->schedule.keys);
  indexer_begin(ix, "indexer_ranks", workgroups, &ix->kernel);
  ir_set(t_last_kernel(ix->module), "batch_invariant", attr_flag(b, true)); /* so that equal keys tie */
  Scorer s = plan_scorer(ix);
  Val starts = t_open(b, planned), tiles = t_param(b, b->i32, ix->round_tiles), total = t_element(b, starts, &tiles, 1);
  Val count = t_param(b, b->i32, workgroups), share = ir_div(b, ir_add(b, total, ir_plus(b, count, -1)), count);
  Val first = ir_mul(b, t_work(b, 0), share), end = ir_min(b, ir_add(b, first, share), total);
  Val ends[] = {first, ir_plus(b, end, -1)};
  find_tiles(b, starts, tiles, ends);
  IR_SCOPE(b, loop, ir_for_begin(b, ends[0], ir_plus(b, ends[1], 1), NULL, 0)) {
    ir_set(loop.op, ATTR_ITEMS, attr_flag(b, true));
    Val next = ir_plus(b, loop.index, 1), start = t_element(b, starts, &loop.index, 1);
    Val last = ir_sub(b, ir_min(b, end, ir_plus(b, t_element(b, starts, &next, 1), -1)), start);
    Val own = ir_sub(b, ir_max(b, first, start), start);
    IR_IF(b, ir_compare(b, own, CMP_LT, last), NULL, 0) {
      QueryTile tile = indexer_tile(ix, loop.index);
      s.pairs = tile.pairs;
      s.first_q_idx = tile.first_row;
      s.first_row = ir_times(b, loop.index, ix->tokens);
      sweep_keys(&s, own, last);
    }
  }
}
