/* Which rows, heads and keys each workgroup of forward attention takes. */
#include "compiler/algorithms/common/dropout.h"
#include "compiler/algorithms/forward/forward.h"
#include "compiler/algorithms/work/order.h"

/* Values wider than WIDEST_VALUES are shared between two workgroups, which both compute the scores. Those
 * of latent attention are not, since they are needed whole for the scores anyway. */
enum { WIDEST_VALUES = 256, WIDE_STEP = 128 };

/* The small tiles of a sequence are few, and have one list of blocks together. */
enum { TILES_OF_LIST = 1 << 12 };

/* Heads that share a tile also share its list of blocks, and would share its dropout pattern. */
static int heads_in_tile(const Forward *f) {
  if (!(f->schedule.pack || is_gathered(f->op)) || has_dropout(f->op) || is_sparse(f->op) ||
      region_uses(f->op, MASK_REGION, PAIR_HEAD) || region_uses(f->op, SPAN_REGION, PAIR_HEAD))
    return 1;
  return heads_that_fit(f->op, f->schedule.rows);
}

static int value_parts(const Forward *f) {
  return !is_latent(f->op) && columns_of(result(f->op, 0)) > WIDEST_VALUES ? 2 : 1;
}
static int head_chunks(const Forward *f) { return int_attribute(f->op, "group") / f->heads; }

Tiling forward_tiling(Forward *f) {
  f->value_width = forward_width(f, V, (columns_of(result(f->op, 0)) + value_parts(f) - 1) / value_parts(f));
  if (f->value_width > WIDEST_VALUES) /* so that waves can share the columns */
    f->value_width = (f->value_width + WIDE_STEP - 1) / WIDE_STEP * WIDE_STEP;
  f->value_width = f->stored ? f->stored->width + f->stored->ones : f->value_width;
  f->heads = heads_in_tile(f);
  f->tokens = is_gathered(f->op) ? 1 : f->schedule.rows / f->heads;
  return (Tiling){.side = QUERIES,
                  .tokens = f->tokens,
                  .heads = f->heads,
                  .block = f->schedule.keys,
                  .copies = head_chunks(f) * value_parts(f),
                  .split = f->schedule.split,
                  .spread = f->schedule.spread,
                  .swept = is_gathered(f->op) ? likely_places(f->b, f->op) : NULL};
}

/* Within a unit the last query tiles, which see most, go first. */
static WorkItem begin_grid_item(Forward *f, const char *name) {
  Builder *b = f->b;
  int copies = head_chunks(f) * value_parts(f);
  Formula tiles = tile_count(b, f->op, QUERIES, f->tokens);
  Unit unit = begin_unit(&f->pairs, name, &f->kernel, f->schedule.spread, FORMULA(b, "_ * _", tiles, copies));
  WorkItem item = {.sample = unit.sample, .kv_head = unit.kv_head};
  item.copy = ir_take_digit(b, &unit.index, ir_i32(b, copies));
  Val tile = ir_sub(b, t_param(b, b->i32, FORMULA(b, "_ - 1", tiles)), unit.index);
  item.first_row = find_sequence(&f->pairs, QUERIES, f->tokens, item.sample, tile);
  return item;
}

static WorkItem begin_sparse_item(Forward *f, const char *name) {
  Builder *b = f->b;
  if (f->schedule.split)
    refuse_schedule(b, "split must be 0 with kv_block_indices");
  Tiling tiling = forward_tiling(f);
  Temporary order = sort_by_length(b, f->module, f->op, &tiling, f->lists.entries);
  OrderedItem taken = begin_ordered_item(&f->pairs, &tiling, order, f_int(b, value_parts(f)), name, &f->kernel);
  WorkItem item = {.sample = taken.sample, .kv_head = taken.kv_head};
  item.copy = ir_add(b, ir_times(b, taken.repeat, head_chunks(f)), taken.member);
  item.first_row = find_sequence(&f->pairs, QUERIES, f->tokens, item.sample, taken.tile);
  return item;
}

static void find_rows(Forward *f) {
  Builder *b = f->b;
  Val heads = ir_i32(b, f->heads), last_token = ir_i32(b, f->tokens - 1);
  if (!mixes_rows(f)) {
    f->q_idx = indices_from(b, f->item.first_row, f->tokens, 1);
    return;
  }
  Val row = t_iota(b, f->schedule.rows, 1);
  f->pairs.first_head = f->pairs.head;
  f->pairs.q_idx = f->q_idx = MAP(b, ir_add(b, f->item.first_row, ir_min(b, ir_div(b, x[0], heads), last_token)), row);
  f->pairs.head = MAP(b, ir_add(b, f->pairs.first_head, ir_rem(b, x[0], heads)), row);
}

static void take_item(Forward *f) {
  Builder *b = f->b;
  Val part = f->item.copy, in_group = ir_times(b, ir_take_digit(b, &part, ir_i32(b, head_chunks(f))), f->heads);
  f->pairs.head = ir_add(b, ir_times(b, f->item.kv_head, int_attribute(f->op, "group")), in_group);
  f->part = value_parts(f) > 1 ? part : NO_TILE;
  find_rows(f);
}

void forward_begin(Forward *f, const char *name, const Work *work, int share) {
  Builder *b = f->b;
  Op last = t_last_kernel(f->module);
  if (!f->schedule.scan || !needs_no_lists(b, f->op))
    f->lists = work && share + 1 < work->count
                   ? build_block_lists(b, f->module, f->op, f->tokens * TILES_OF_LIST, f->schedule.keys,
                                       work->shares[share].at_most)
                   : build_block_lists(b, f->module, f->op, f->tokens, f->schedule.keys, NULL);
  f->lists.is_aligned = f->stored;
  f->lists.bits = build_mask_bits(b, f->module, f->op, QUERIES, f->schedule.keys);
  if (work && work->count > 1)
    t_guard_kernels(b, f->module, last, work->shares[share].is_launched);
  f->item = work ? begin_work_item(work, share, &f->pairs, name, &f->kernel)
                 : (is_sparse(f->op) ? begin_sparse_item : begin_grid_item)(f, name);
  take_item(f);
}

void forward_begin_plain(Forward *f, const char *name) {
  f->item = begin_grid_item(f, name);
  take_item(f);
}
