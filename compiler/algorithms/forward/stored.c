/* Forward attention over keys and values that low_bit/ has stored. */
#include "compiler/algorithms/forward/forward.h"

#include "compiler/algorithms/common/rough.h"
#include "compiler/ir/functions.h"
#include "compiler/targets/target.h"

#include <math.h>

/* Added to an integer product, these bits make it an f32 that counts in ORIGIN_STEP from ORIGIN on, which saves its
 * conversion. They are those of 1 / 2 pi, a constant that AMD's instructions hold for free. */
enum { ORIGIN_BITS = 0x3e22f983, DEEPEST_WITH_ORIGIN = 128 };
#define ORIGIN 0x1.45f306p-3
#define ORIGIN_STEP 0x1p-26

enum { WIDEST_BESIDE_ONES = 128 };

#define LEAST_FACTOR 0x1p-100 /* zero would make NaN of a hidden pair */

static bool has_origin(const StoredKeys *stored) {
  return is_int8_type(stored->factor) && stored->depth <= DEEPEST_WITH_ORIGIN;
}

static void check_schedule(const Forward *f, const Target *target) {
  const ForwardSchedule *s = &f->schedule;
  if (s->rough && (!has(f->op, "compute") || !multiplies_fp8(target->chip) || has_region(f->op, SCORE_REGION)))
    refuse_schedule(f->b, "rough needs compute, FP8 weights and unchanged scores");
  if (has(f->op, "compute") && (s->scan || s->tail || s->to_bf16 || s->widen_once || s->shared_weights))
    refuse_schedule(f->b, "compute goes with none of scan, tail, to_bf16, widen_once and shared_weights");
}

/* Where the matrix cores cannot sum a tile, columns of ones do. They take registers, so only rough bytes get them. */
static void plan_sums(Forward *f, const Target *target) {
  StoredKeys *stored = f->stored;
  const MmaShape *shape = mma_shape(f->b, target, &f->kernel);
  stored->sums_rounded = is_fp8_type(stored->weights) && mma_sums_bytes(shape);
  stored->ones = f->schedule.rough == ROUGH_BYTES && !stored->sums_rounded ? shape->column_unit : 0;
  if (stored->ones && f->value_width > WIDEST_BESIDE_ONES)
    refuse_schedule(f->b, "on %s, rough=2 needs values of at most %d columns", target->chip->name, WIDEST_BESIDE_ONES);
  stored->width =
      stored->ones ? f->value_width : mma_width(f->b, target, &f->kernel, stored->weights, f->value_width, false);
  f->value_width = stored->width + stored->ones;
}

void plan_stored_keys(Forward *f) {
  Builder *b = f->b;
  const Target *target = target_of(b, f->module);
  check_schedule(f, target);
  if (!has(f->op, "compute"))
    return;
  StoredKeys *stored = f->stored = NEW(b, StoredKeys, 1);
  *stored = (StoredKeys){b, f->module, f->op, factor_type(b, f->module, f->op), .keys = f->schedule.keys};
  stored->weights = multiplies_fp8(target->chip) ? dtype_type(b, target->chip->fp8) : element_of(operand(f->op, V));
  stored->depth = mma_width(b, target, &f->kernel, stored->factor, columns_of(operand(f->op, K)), true);
  if (is_mxfp4(stored->factor))
    stored->depth = padded_columns(stored->depth < 64 ? 64 : stored->depth);
  stored->order = mma_depth_order(b, target, &f->kernel, stored->weights);
  plan_sums(f, target);
  store_keys(stored);
}

/* The scales of MXFP4 leave its products without a factor, so they can start from the row's reference. */
void set_low_bit_softmax(Forward *f, bool folds) {
  Softmax *softmax = &f->softmax;
  softmax->leans_to_best = true;
  softmax->roughness = (Roughness)f->schedule.rough;
  softmax->bytes = target_of(f->b, f->module)->family->bytes;
  softmax->is_seeded = is_mxfp4(f->stored->factor) && softmax->roughness == ROUGH_BYTES;
  if (folds && quantises(f)) /* unless it is seeded, each block has its own */
    softmax->factor = ir_f32(f->b, softmax->is_seeded ? 1 / rough_bits(softmax).slope : 1);
}

/* ---- Queries ---- */

/* A slot with the first keys' products. */
static Val exact_products(const Forward *f, Val q, Val units) {
  Builder *b = f->b;
  Val place = t_iota(b, 1, EXACT_KEYS), products = NO_TILE;
  for (int i = 0; i < EXACT_KEYS; i++) {
    Val key = channel_fact(f->stored, &f->pairs, f->item.kv_head, FIRST_KEYS + i, columns_of(q));
    Val product = t_reduce(b, "sum", MAP(b, ir_mul(b, x[0], x[1]), q, key), 1, NO_TILE), own = ir_i32(b, i);
    ir_set(definition(product), "fused", attr_flag(b, true));
    products =
        MAP(b, ir_select(b, ir_compare(b, x[0], CMP_EQ, own), x[1], x[2]), place, product, i ? products : product);
  }
  return t_write(b, MAP(b, ir_div(b, x[0], x[1]), products, units));
}

/* A query that is not finite gets an offset of NaN, which counts only if it sees a key. */
Queries quantise_queries(const Forward *f, Val q, Val scale) {
  Builder *b = f->b;
  Val scaled = t_scaled(b, t_widen(b, q), scale);
  Val means = channel_fact(f->stored, &f->pairs, f->item.kv_head, KEY_MEAN, columns_of(q));
  Val offsets = t_reduce(b, "sum", MAP(b, ir_mul(b, x[0], x[1]), scaled, means), 1, NO_TILE);
  Val spreads = channel_fact(f->stored, &f->pairs, f->item.kv_head, KEY_SPREAD, columns_of(q));
  double step = f->softmax.factor.ptr ? M_LOG2E : 1;
  if (f->softmax.is_seeded)
    spreads = t_scaled(b, spreads, ir_f32(b, step * rough_bits(&f->softmax).slope));
  scaled = MAP(b, ir_mul(b, x[0], x[1]), scaled, spreads);
  Val peaks = t_reduce(b, "max", MAP(b, ir_abs(b, x[0]), scaled), 1, NO_TILE);
  Quantised found = quantise_rows(b, f->stored->factor, scaled, peaks);
  if (found.scales.ptr) /* which would else change their layout as wider numbers */
    found.factor = t_read(b, t_write(b, found.factor));
  step *= has_origin(f->stored) ? 1 / ORIGIN_STEP : is_fp8_type(f->stored->factor) ? 1.0 / FP8_KEY_SCALE : 1;
  Val least = ir_f32(b, LEAST_FACTOR), most = ir_f32(b, 1 / LEAST_FACTOR);
  Queries queries = {.factor = found.factor, .scales = found.scales};
  queries.units = MAP(b, ir_clamp(b, ir_scaled(b, x[0], step), least, most), found.units);
  queries.offsets = MAP(b, ir_add(b, x[0], ir_sub(b, x[0], x[0])), offsets);
  queries.exact = has_exact_keys(f->stored) ? exact_products(f, scaled, found.units) : NO_TILE;
  return queries;
}

/* ---- Blocks ---- */

static Val sample_of(const Forward *f) { return is_packed(f->op) ? ir_i32(f->b, 0) : f->pairs.batch; }

static Val head_view(const Forward *f, Val tensor) {
  Builder *b = f->b;
  Val zero = ir_i32(b, 0), origin[] = {sample_of(f), f->item.kv_head, zero, zero};
  return t_view(b, tensor, origin, COUNT(origin), 2, t_param(b, b->i32, t_size_formula(b, tensor, 2)));
}

KvParts stored_views(const Forward *f) {
  Builder *b = f->b;
  KvParts views = {.k = head_view(f, t_open(b, f->stored->k))};
  views.v = head_view(f, t_open(b, f->stored->v));
  views.scales = f->stored->scales.address ? head_view(f, t_open(b, f->stored->scales)) : NO_TILE;
  return views;
}

void fetch_stored(const Scorer *scorer, KvBlock *block) {
  const Forward *f = scorer->f;
  Builder *b = f->b;
  int keys = f->stored->keys, width = f->value_width;
  Val first = first_tile_of(&f->pairs, KEYS, keys);
  block->stored_at = ir_add(b, first, ir_div(b, block->keys.first_key, ir_i32(b, keys)));
  t_stage(b, "k");
  block->slots.k = t_fetch(b, scorer->views.k, ir_times(b, block->stored_at, keys), keys, columns_of(scorer->views.k));
  t_stage(b, "v");
  block->slots.v = t_fetch(b, scorer->views.v, ir_times(b, block->stored_at, width), width, keys);
}

void read_stored_scales(const Scorer *scorer, KvBlock *block) {
  const Forward *f = scorer->f;
  Builder *b = f->b;
  int rows = f->stored->keys / 2;
  if (is_int8_type(f->stored->factor)) {
    Val units = t_open(b, f->stored->units), sample = sample_of(f);
    Val unit = t_element(b, units, LIST(Val, sample, f->item.kv_head, block->stored_at, ir_i32(b, 0)));
    block->unit = VAL(b, "tile.uniform", b->f32, IN(unit)); /* which keeps the read in this stage */
  }
  if (scorer->views.scales.ptr)
    block->slots.scales =
        t_reshape(b, t_load(b, scorer->views.scales, ir_times(b, block->stored_at, rows), rows, 4), 2);
}

Val multiply_stored(const Scorer *scorer, const KvBlock *block) {
  const StoredKeys *stored = scorer->f->stored;
  Builder *b = stored->b;
  Queries q = scorer->q;
  if (q.scales.ptr) {
    Val seeds = block->seed.ptr ? MAP(b, x[0], block->seed, t_iota(b, 1, stored->keys)) : NO_TILE;
    return t_scaled_mma(b, q.factor, q.scales, block->slots.k, block->slots.scales, seeds);
  }
  Val origin = has_origin(stored) ? t_fill(b, ir_i32(b, ORIGIN_BITS), rows_of(q.factor), stored->keys) : NO_TILE;
  return t_mma_transposed(b, q.factor, block->slots.k, origin);
}

static Val with_exact_products(const Scorer *scorer, const KvBlock *block, Val products) {
  Builder *b = scorer->f->b;
  int keys = columns_of(products);
  if (keys & (keys - 1))
    refuse_schedule(b, "under a mask, fp8 and mxfp4 need keys to be a power of two");
  WHEN(b, ir_compare(b, block->keys.first_key, CMP_EQ, ir_i32(b, 0)), &products) {
    Val exact = t_spread(b, scorer->q.exact, 1, keys), count = ir_i32(b, EXACT_KEYS);
    exact = block->seed.ptr ? MAP(b, ir_add(b, x[0], x[1]), exact, block->seed) : exact;
    products =
        MAP(b, ir_select(b, ir_compare(b, x[2], CMP_LT, count), x[1], x[0]), products, exact, t_iota(b, 1, keys));
  }
  return products;
}

Val scale_stored(const Scorer *scorer, KvBlock *block, Val products) {
  const Forward *f = scorer->f;
  Builder *b = f->b;
  if (scorer->q.exact.ptr)
    products = with_exact_products(scorer, block, products);
  if (f->softmax.is_seeded)
    return products;
  double origin = has_origin(f->stored) ? ORIGIN : 0;
  if (is_int8_type(f->stored->factor))
    products = MAP(b, VAL(b, origin != 0 ? "arith.bitcast" : "arith.sitofp", b->f32, IN(x[0])), products);
  Val factors = scorer->q.units;
  if (block->unit.ptr)
    factors = MAP(b, ir_fma(b, x[0], ir_abs(b, block->unit), ir_f32(b, LEAST_FACTOR)), factors);
  if (f->softmax.factor.ptr) {
    block->softmax.factor = factors;
    block->softmax.origin = origin;
    return products;
  }
  if (origin != 0)
    products = MAP(b, ir_sub(b, x[0], ir_f32(b, origin)), products);
  return MAP(b, ir_fma(b, x[0], x[1], x[2]), products, factors, scorer->q.offsets);
}

Val has_spoilt_keys(const Forward *f) {
  enum { AT_ONCE = 256 }; /* units, of which a block has two */
  Builder *b = f->b;
  int keys = f->stored->keys;
  Val zero = ir_i32(b, 0), first = first_tile_of(&f->pairs, KEYS, keys), found = ir_bool(b, false);
  Val count = ir_div(b, ir_plus(b, f->pairs.sides[KEYS].length, keys - 1), ir_i32(b, keys));
  IR_SCOPE(b, loop, ir_strided_for_begin(b, zero, ir_times(b, count, 2), ir_i32(b, AT_ONCE), CHANGING(&found))) {
    Val entries = indices_from(b, loop.index, 1, AT_ONCE), sides = MAP(b, ir_and(b, x[0], ir_i32(b, 1)), entries);
    Val blocks = t_offset_below(b, MAP(b, ir_shift_right(b, x[0], 1), entries), count, first);
    Val tensor = t_open(b, f->stored->units), sample = sample_of(f);
    Val units = t_gather(b, tensor, LIST(Val, sample, f->item.kv_head, blocks, sides), 1);
    found = ir_or(b, found, t_any(b, MAP(b, ir_compare(b, x[0], CMP_LT, ir_f32(b, 0)), units)));
  }
  return found;
}

/* A rough weight would lose a NaN, but the row's reference keeps an infinity. */
Val spoil_scores(const Forward *f, const KvBlock *block, Val scores) {
  Builder *b = f->b;
  Val tensor = t_open(b, f->stored->spoilt), sample = sample_of(f), zero = ir_f32(b, 0);
  Val poison = ir_f32(b, f->schedule.rough ? INFINITY : NAN), key = t_iota(b, 1, f->stored->keys);
  IR_SCOPE(b, side, ir_for_begin(b, ir_i32(b, 0), ir_i32(b, 2), CHANGING(&scores))) {
    Val flags = t_gather(b, tensor, LIST(Val, sample, f->item.kv_head, block->stored_at, side.index, key), 4);
    scores = MAP(b, ir_select(b, ir_compare(b, x[1], CMP_EQ, zero), x[0], poison), scores, flags);
  }
  return scores;
}

/* The sum goes first, since it waits for no read. */
void add_stored_values(const Forward *f, const KvBlock *block, Val weights, Partial *partial) {
  if (partial->rounded_sum.ptr)
    partial->rounded_sum = t_reduce(f->b, "sum", weights, 1, partial->rounded_sum);
  partial->out = t_mma_transposed(f->b, weights, block->slots.v, partial->out);
  ir_set(definition(partial->out), "permuted", attr_flag(f->b, f->stored->order.count));
}

Val column_of_ones(const Forward *f, Val out) {
  Builder *b = f->b;
  Val first = ir_i32(b, f->stored->width), column = t_iota(b, 1, f->value_width);
  return t_reduce(b, "max", MAP(b, ir_keep_if(b, ir_compare(b, x[1], CMP_GE, first), x[0]), out, column), 1, NO_TILE);
}
