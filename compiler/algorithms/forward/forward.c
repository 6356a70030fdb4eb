/* Forward attention with an online softmax: one workgroup takes a tile of queries through its visible key blocks. */
#include "compiler/algorithms/forward/forward.h"

#include "compiler/algorithms/common/dropout.h"
#include "compiler/algorithms/rows/rows.h"
#include "compiler/targets/target.h"

/* Adds the weights as they are rounded to their own sum, which dropout must not touch. */
static Val round_weights(const Forward *f, const KeyBlock *block, Val weights, Partial *partial) {
  Builder *b = f->b;
  const char *rounding = text_attribute(f->op, "rounding");
  Patch patch = {QUERIES, {f->item.first_row, block->first_key}, {f->tokens, f->schedule.keys}};
  if (!partial->rounded_sum.ptr)
    return t_cast(b, has_dropout(f->op) ? drop_pairs(&f->pairs, patch, weights) : weights, f->softmax.weights, rounding,
                  true);
  Val rounded = t_cast(b, weights, f->softmax.weights, rounding, true), widened = t_widen(b, rounded);
  partial->rounded_sum = t_reduce(b, "sum", widened, f->softmax.row_lanes, partial->rounded_sum);
  return has_dropout(f->op) ? t_cast(b, drop_pairs(&f->pairs, patch, widened), f->softmax.weights, "truncate", true)
                            : rounded;
}

/* Passes the first waves' weights to the others, and rescales everyone's columns. */
static Val share_weights(Builder *b, Val weights, Val fade, Val has_earlier, Val *out) {
  t_stage(b, "rescale");
  fade = t_write(b, fade);
  weights = t_write(b, weights);
  fade = t_read(b, fade);
  Val moved = t_any(b, MAP(b, ir_compare(b, x[0], CMP_NE, ir_f32(b, 1)), fade));
  WHEN(b, ir_and(b, moved, has_earlier), out)
    *out = MAP(b, ir_mul(b, x[0], x[1]), *out, fade);
  return weights;
}

static void share_sums(Builder *b, Partial *partial) {
  Val *sums[] = {&partial->top, &partial->sum, &partial->rounded_sum, &partial->best};
  for (int i = 0; i < COUNT(sums); i++)
    *sums[i] = sums[i]->ptr ? t_write(b, *sums[i]) : NO_TILE;
  for (int i = 0; i < COUNT(sums); i++)
    *sums[i] = sums[i]->ptr ? t_read(b, *sums[i]) : NO_TILE;
}

static Partial sweep_blocks(const Scorer *scorer, Val first, Val last, bool continues, Partial partial) {
  const Forward *f = scorer->f;
  Builder *b = f->b;
  SWEEP(b, first, last, PARTIAL(&partial)) {
    KvBlock block = fetch_block(scorer, sweep.index);
    block.seed = partial.seed;
    Val scores = score_block(scorer, &block);
    Val has_earlier = ir_or(b, ir_bool(b, continues), ir_compare(b, sweep.index, CMP_NE, first));
    Val fade, *later = f->schedule.shared_weights ? &fade : NULL;
    Val weights = softmax_advance(&block.softmax, &partial, scores, block.of_values.inverses, has_earlier, later);
    if (!f->stored)
      weights = round_weights(f, &block.keys, descale_weights(b, &block.of_values, weights), &partial);
    else if (f->schedule.rough != ROUGH_BYTES)
      weights = t_cast(b, weights, f->softmax.weights, text_attribute(f->op, "rounding"), true);
    if (later)
      weights = share_weights(b, weights, fade, has_earlier, &partial.out);
    t_stage(b, "pv");
    if (f->stored)
      add_stored_values(f, &block, weights, &partial);
    else
      partial.out = t_mma(b, weights, block_values(scorer, &block), partial.out);
  }
  return partial;
}

/* Many models have a few tokens more than a round number, such as 197, and a whole block for those would be wasted. */
static Partial attend(Forward *f, Queries q, Val scale, Partial partial) {
  Builder *b = f->b;
  Scorer scorer = plan_scores(f, q, scale), rest = scorer;
  bool has_tail = f->schedule.tail && !f->item.splits.ptr && !is_gathered(f->op) &&
                  split_tail(&scorer.blocks, f->schedule.tail, &rest.blocks);
  Val first, last;
  item_blocks(b, &f->item, scorer.blocks.count, &first, &last);
  softmax_expect_blocks(&f->softmax, first, last);
  partial = sweep_blocks(&scorer, first, last, false, partial);
  if (!has_tail)
    return partial;
  Forward narrow = *f;
  narrow.schedule.keys = f->schedule.tail;
  rest.f = &narrow;
  return sweep_blocks(&rest, ir_i32(b, 0), rest.blocks.count, true, partial);
}

/* An output that is kept beyond 16 bits is divided by the sum of the weights that made it. It is then a true mean of
 * the values, and their common part cancels in the backward pass. */
static bool sums_rounded_weights(Op op) {
  bool is_wide = mlirTypeIsAF32(element_of(result(op, 0))) || residual_of(result(op, 0)).ptr;
  return is_wide && bits_of(element_of(operand(op, K))) == 16;
}

static void build_tiles(Forward *f) {
  Builder *b = f->b;
  Type of_q = element_of(operand(f->op, Q)), given = is_int8_type(of_q) ? element_of(operand(f->op, V)) : of_q;
  Type weights = f->stored ? f->stored->weights : f->schedule.to_bf16 ? mlirBF16TypeGet(b->context) : given;
  f->softmax = (Softmax){b, f->schedule.to_fp16 ? mlirF16TypeGet(b->context) : weights, f->schedule.lazy,
                         mma_row_lanes(b, target_of(b, f->module), &f->kernel), has(f->op, "batch_invariant")};
  f->softmax.finds_largest = is_gathered(f->op) && has_two_terms(result(f->op, 1));
  Val scale = descaled_scale(f);
  bool folds = !has_region(f->op, SCORE_REGION) && !descales_join_scores(f);
  if (folds && !quantises(f))
    softmax_fold_scale(&f->softmax, scale);
  if (f->stored)
    set_low_bit_softmax(f, folds);
  Queries q = forward_queries(f, scale);
  bool sums_rounded = f->stored ? f->stored->sums_rounded : sums_rounded_weights(f->op);
  Partial partial = softmax_start(&f->softmax, f->schedule.rows, f->value_width, sums_rounded);
  Val has_work = is_gathered(f->op) ? ir_compare(b, f->item.first_row, CMP_LT, f->pairs.sides[QUERIES].length)
                                    : has_pairs(&f->pairs, QUERIES, f->item.first_row);
  IR_IF(b, has_work, CHANGING(PARTIAL(&partial)))
    partial = attend(f, q, scale, partial);
  if (f->stored && f->stored->ones)
    partial.rounded_sum = column_of_ones(f, partial.out);
  if (f->schedule.shared_weights)
    share_sums(b, &partial);
  forward_store(f, partial, q.offsets);
}

/* A row's arithmetic depends on where its blocks start and end, and on how a product adds up. */
static void check_invariance(Builder *b, const Forward *first, const Forward *last) {
  for (const Forward *f = first; f <= last; f++)
    if (f->schedule.split || f->schedule.scan || f->schedule.tail)
      refuse_schedule(b, "neither split nor scan is batch-invariant, nor is tail");
  if (first->schedule.keys != last->schedule.keys || first->kernel.mma != last->kernel.mma ||
      first->schedule.lazy != last->schedule.lazy || first->schedule.to_fp16 != last->schedule.to_fp16)
    refuse_schedule(b, "to be batch-invariant, both parts need the same keys, mma, lazy and to_fp16");
}

/* With two schedules, each sequence goes to the kernel whose tiles suit it. */
void build_forward(Builder *b, Op module, Op op) {
  Forward kernels[MOST_SHARES];
  Tiling tilings[MOST_SHARES];
  int count = vocabulary_of(op, 1) ? 2 : 1;
  for (int i = 0; i < count; i++) {
    int share = count > 1 && vocabulary_of(op, i) == &forward_vocabulary;
    Forward *f = &kernels[share];
    *f = (Forward){.b = b, .module = module, .op = op, .kernel = schedule_of(b, op, i), .pairs = {b, op}};
    f->schedule = OWN_KEYS(ForwardSchedule, f->kernel.algorithm);
    if (f->schedule.to_fp16 && bits_of(element_of(operand(op, K))) >= bits_of(element_of(operand(op, Q))))
      refuse_schedule(b, "to_fp16 needs a cache of 8 bits under queries of 16 bits");
    if (f->schedule.to_fp16 && is_latent(op))
      refuse_schedule(b, "to_fp16 does not go with v-in-k");
    if (f->schedule.to_bf16 && !is_fp8_type(element_of(operand(op, Q))))
      refuse_schedule(b, "to_bf16 needs FP8 queries");
    tilings[share] = forward_tiling(f);
    plan_stored_keys(f);
  }
  if (has(op, "batch_invariant"))
    check_invariance(b, kernels, &kernels[count - 1]);
  bool is_planned = count > 1 || needs_work_plan(op, tilings);
  Work work = is_planned ? plan_work(b, module, op, tilings, count) : (Work){0};
  Partials partials = work.partial_rows ? reserve_partials(&work) : (Partials){0};
  for (int i = 0; i < count; i++) {
    kernels[i].partials = partials;
    forward_begin(&kernels[i], i + 1 < count ? "attention_decode" : "attention_forward", is_planned ? &work : NULL, i);
    build_tiles(&kernels[i]);
  }
  if (work.partial_rows)
    build_split_merge(&work, partials);
  if (quantises(&kernels[count - 1]))
    build_lse_refinement(&kernels[count - 1]);
}
