/* With `compute`, the LSE of a row with few keys, which cannot average out the errors of their scores. A kernel after
 * the others sweeps each tile's keys without any product, to find such rows. Only if there is one does it sweep them
 * again, with the products of the 16-bit inputs. */
#include "compiler/algorithms/forward/forward.h"

#include "compiler/ir/functions.h"
#include "compiler/targets/target.h"

enum { UNLISTED_KEYS = 64 }; /* of a block, at most, where no list fixes it */

/* With so many keys, scores that have a deviation of 1 next to never give one of them most of the weight. Those of a
 * small head have longer tails. */
static int enough_keys(Op op) {
  enum { KEYS_TIMES_COLUMNS = 16384 };
  return KEYS_TIMES_COLUMNS / columns_of(operand(op, K));
}

/* A bias may leave a few keys all the weight. A change that treats all keys alike, such as softcap, does not. */
static bool favours_keys(Op op) { return region_uses(op, SCORE_REGION, PAIR_KV_IDX); }

static Formula is_launched(Builder *b, Op op) {
  bool hides_keys = has_region(op, SPAN_REGION) || has_region(op, MASK_REGION) || is_sparse(op) || is_packed(op) ||
                    has_lengths(op, KEYS) || favours_keys(op);
  Formula is_wanted = FORMULA(b, "_ != 0", f_address(b, tensor_name(b, result(op, 1))));
  return hides_keys ? is_wanted : FORMULA(b, "_ && _ < _", is_wanted, side_size(b, op, KEYS, -3), enough_keys(op));
}

/* Its `out` is never used. */
static Partial no_keys(const Forward *f) { return softmax_start(&f->softmax, f->schedule.rows, 1, false); }

static void add_block(const Forward *f, const KeyBlocks *blocks, KeyBlock *block, Val scores, Partial *partial) {
  Val fade;
  begin_mask_reads(blocks, block);
  IR_IF(f->b, may_hide_pairs(blocks, block), CHANGING(&scores))
    scores = hide_pairs(blocks, block, scores);
  softmax_advance(&f->softmax, partial, scores, NO_TILE, NO_TILE, &fade);
}

static Val changed(const KeyBlocks *blocks, KeyBlock *block, Val scores) {
  begin_score_reads(blocks, block);
  return change_scores(blocks, block, scores);
}

static Layout layout_of_products(const Forward *f) {
  Val q = operand(f->op, Q);
  return mma_result_layout(f->b, target_of(f->b, f->module), &f->kernel, element_of(q), f->schedule.rows,
                           f->schedule.keys, forward_width(f, K, columns_of(q)));
}

/* They lie as the products will, so that both sweeps share what they know of each row. */
static Val equal_scores(const Forward *f) {
  Builder *b = f->b;
  Val zeros = t_fill(b, ir_f32(b, 0), f->schedule.rows, f->schedule.keys);
  mlirValueSetType(zeros, with_layout(b, zeros, layout_of_products(f)));
  return zeros;
}

static Val lack_keys(const Forward *f, Val candidates, Val sums) {
  Builder *b = f->b;
  Val enough = ir_f32(b, enough_keys(f->op));
  return MAP(b, ir_and(b, x[0], ir_not(b, ir_compare(b, x[1], CMP_GE, enough))), candidates, sums);
}

/* With equal products, the sum of a row's weights over the largest is the number of keys that count. Without a bias it
 * only grows, so most rows are settled by their first blocks. */
static Val rows_with_few_keys(const Forward *f, const KeyBlocks *blocks, Val candidates) {
  Builder *b = f->b;
  Partial partial = no_keys(f);
  Val is_open = t_any(b, candidates);
  IR_SCOPE(b, loop, ir_for_begin(b, ir_i32(b, 0), blocks->count, CHANGING(&partial.top, &partial.sum, &is_open))) {
    IR_IF(b, is_open, CHANGING(&partial.top, &partial.sum, &is_open)) {
      KeyBlock block = key_block(blocks, loop.index);
      Val scores = equal_scores(f);
      add_block(f, blocks, &block, favours_keys(f->op) ? changed(blocks, &block, scores) : scores, &partial);
      if (!favours_keys(f->op))
        is_open = t_any(b, lack_keys(f, candidates, partial.sum));
    }
  }
  return lack_keys(f, candidates, partial.sum);
}

static Lse exact_lse(const Forward *f, const KeyBlocks *blocks) {
  Builder *b = f->b;
  Val scale = descaled_scale(f), q = forward_queries(f, scale).factor;
  Rows keys = f->pairs.sides[KEYS];
  RowRange range = {f->pairs.batch, f->item.kv_head, keys.start, keys.length, ir_i32(b, 0)};
  Partial partial = no_keys(f);
  IR_SCOPE(b, loop, ir_for_begin(b, ir_i32(b, 0), blocks->count, CHANGING(&partial.top, &partial.sum))) {
    KeyBlock block = key_block(blocks, loop.index);
    Val index = indices_from(b, block.first_key, f->schedule.keys, 1);
    RowSet rows = rows_at(b, &f->pairs.scalars, range, index, columns_of(q));
    Val k = t_write(b, rows_read(&rows, operand(f->op, K)));
    Val scores = t_scaled(b, t_mma_transposed(b, q, k, NO_TILE), scale);
    add_block(f, blocks, &block, changed(blocks, &block, scores), &partial);
  }
  if (has_input(f->op, ROLE_SINKS))
    softmax_add_logits(&f->softmax, &partial, sink_logits(f));
  return softmax_lse(&f->softmax, &partial);
}

static Val are_finite(Builder *b, Lse lse) { return MAP(b, ir_is_finite(b, x[0]), lse_sum(b, lse)); }

/* An LSE that is not finite stays, since it tells of a row without keys, a fault, or a value that spoilt the row. */
static void refine_tile(const Forward *f) {
  Builder *b = f->b;
  RowSet rows = tile_rows(f, f->pairs.sides[QUERIES].length, 1);
  Val lses = tensor_of(b, result(f->op, 1)), zero = ir_f32(b, 0), none = ir_i32(b, -1);
  Val candidates = are_finite(b, load_lse(&rows, lses, NO_TILE));
  candidates = MAP(b, ir_and(b, x[0], ir_compare(b, x[1], CMP_GT, none)), candidates, rows.token);
  KeyBlocks blocks = plan_key_blocks(&f->pairs, f->lists, f->item.first_row, f->tokens, f->schedule.keys);
  Val few = rows_with_few_keys(f, &blocks, candidates);
  Val any = t_extract(b, t_reduce_column(b, "max", MAP(b, ir_keep_if(b, x[0], ir_f32(b, 1)), few)));
  IR_IF(b, ir_compare(b, any, CMP_GT, zero), NULL, 0) {
    Lse lse = exact_lse(f, &blocks);
    rows.token = MAP(b, ir_select(b, ir_and(b, x[1], x[2]), x[0], none), rows.token, few, are_finite(b, lse));
    store_lse(&rows, lse, lses, NO_TILE);
  }
}

/* It keeps the tiles of the first sweep, whose lists it reads. */
void build_lse_refinement(const Forward *first) {
  Builder *b = first->b;
  Op op = first->op, last = t_last_kernel(first->module);
  Forward f = {b, first->module, op, .heads = first->heads, .tokens = first->tokens, .lists = first->lists};
  f.pairs = (Pairs){b, op};
  f.kernel = (Schedule){.waves = first->kernel.waves, .mma = first->kernel.mma};
  f.schedule = (ForwardSchedule){.rows = first->schedule.rows, .keys = first->schedule.keys};
  if (!f.lists.entries.address && f.schedule.keys > UNLISTED_KEYS)
    f.schedule.keys = UNLISTED_KEYS;
  Layout layout = layout_of_products(&f);
  f.kernel.waves = digits_size_along(&layout.wave, ROW); /* any others shared the output's columns */
  f.softmax = (Softmax){b, mlirBF16TypeGet(b->context), .row_lanes = 1};
  forward_begin_plain(&f, "attention_refine_lse");
  IR_IF(b, has_pairs(&f.pairs, QUERIES, f.item.first_row), NULL, 0)
    refine_tile(&f);
  t_guard_kernels(b, f.module, last, is_launched(b, op));
}
