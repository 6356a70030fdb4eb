/* Forward attention over keys and values that low_bit/ has stored. */
#include "compiler/algorithms/forward/forward.h"

#include "compiler/ir/functions.h"
#include "compiler/targets/target.h"

#include <math.h>

/* Added to an integer product, these bits make it an f32 that counts in ORIGIN_STEP from ORIGIN on, which saves its
 * conversion. They are those of 1 / 2 pi, a constant that AMD's instructions hold for free. */
enum { ORIGIN_BITS = 0x3e22f983, DEEPEST_WITH_ORIGIN = 128 };
#define ORIGIN 0x1.45f306p-3
#define ORIGIN_STEP 0x1p-26

static bool has_origin(const StoredKeys *stored) {
  return is_int8_type(stored->factor) && stored->depth <= DEEPEST_WITH_ORIGIN;
}

static void check_schedule(const Forward *f) {
  const ForwardSchedule *s = &f->schedule;
  if (s->scan || s->tail || s->to_bf16 || s->widen_once || s->shared_weights)
    refuse_schedule(f->b, "stored keys go with none of scan, tail, to_bf16, widen_once and shared_weights");
  bool is_plain = !has_pages(f->op) && !has_input(f->op, ROLE_CACHE_ROWS) && !is_latent(f->op) && !is_gathered(f->op) &&
                  !has(f->op, "tiles") && f->value_width >= columns_of(result(f->op, 0));
  if (s->stored && !(is_plain && is_fp8_type(element_of(operand(f->op, Q)))))
    refuse_schedule(f->b, "stored needs FP8 queries, large tiles alone, head sizes up to 256, and no cache");
}

void plan_stored_keys(Forward *f) {
  Builder *b = f->b;
  const Target *target = target_of(b, f->module);
  bool has_compute = has(f->op, "compute");
  if (f->schedule.rough &&
      (!has_compute || !multiplies_fp8(target->chip) || has_region(f->op, SCORE_REGION) || has_page_descales(f->op)))
    refuse_schedule(b, "rough needs compute, FP8 weights and unchanged scores");
  if (!has_compute && !f->schedule.stored)
    return;
  check_schedule(f);
  StoredKeys *stored = f->stored = NEW(b, StoredKeys, 1);
  *stored = (StoredKeys){b, f->module, f->op, factor_type(b, f->module, f->op), .keys = f->schedule.keys};
  stored->weights = multiplies_fp8(target->chip) ? dtype_type(b, target->chip->fp8) : element_of(operand(f->op, V));
  stored->depth = mma_width(b, target, &f->kernel, stored->factor, columns_of(operand(f->op, K)), true);
  if (is_mxfp4(stored->factor))
    stored->depth = padded_columns(stored->depth < 64 ? 64 : stored->depth);
  stored->width = f->value_width = mma_width(b, target, &f->kernel, stored->weights, f->value_width, false);
  stored->order = mma_depth_order(b, target, &f->kernel, stored->weights);
  store_keys(stored);
}

void make_weights_rough(Forward *f) {
  enum { BYTE_COLUMNS = 32 };
  const Target *target = target_of(f->b, f->module);
  const MmaShape *shape = mma_shape(f->b, target, &f->kernel);
  f->softmax.byte_unit = target->family->byte_unit;
  f->softmax.sum_columns = reads_right_from_slot(shape) ? shape->column_unit : BYTE_COLUMNS;
}

/* ---- Queries ---- */

/* A query that is not finite gets a unit of NaN. */
Queries quantise_queries(const Forward *f, Val q, Val scale) {
  Builder *b = f->b;
  Val scaled = t_scaled(b, t_widen(b, q), scale);
  Val means = channel_fact(f->stored, &f->pairs, f->item.kv_head, KEY_MEAN, columns_of(q));
  Val offsets = t_reduce(b, "sum", MAP(b, ir_mul(b, x[0], x[1]), scaled, means), 1, NO_TILE);
  Val spreads = channel_fact(f->stored, &f->pairs, f->item.kv_head, KEY_SPREAD, columns_of(q));
  scaled = MAP(b, ir_mul(b, x[0], x[1]), scaled, spreads);
  Val peaks = t_reduce(b, "max", MAP(b, ir_abs(b, x[0]), scaled), 1, NO_TILE);
  Quantised found = quantise_rows(b, f->stored->factor, scaled, peaks);
  double step = (has_origin(f->stored) ? 1 / ORIGIN_STEP : 1) * (f->softmax.factor.ptr ? M_LOG2E : 1);
  Val units = MAP(b, ir_fma(b, x[0], ir_f32(b, step), ir_sub(b, x[1], x[1])), found.units, offsets);
  return (Queries){.factor = found.factor, .units = units, .scales = found.scales, .offsets = offsets};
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
  if (!f->stored->scales.address)
    return views;
  TensorPart words = {b->i32, 2, f_int(b, 0), .is_aligned = true}; /* a lane reads just one */
  views.scales = head_view(f, t_columns(b, t_open(b, f->stored->scales), words));
  return views;
}

void fetch_stored(const Scorer *scorer, KvBlock *block) {
  const Forward *f = scorer->f;
  Builder *b = f->b;
  int keys = f->stored->keys, width = f->stored->width;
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
  Val units = t_open(b, f->stored->units), sample = sample_of(f);
  Val unit = t_element(b, units, LIST(Val, sample, f->item.kv_head, block->stored_at));
  block->unit = VAL(b, "tile.uniform", b->f32, IN(unit)); /* which keeps the read in this stage */
  int keys = f->stored->keys;
  if (scorer->views.scales.ptr)
    block->slots.scales = t_load(b, scorer->views.scales, ir_times(b, block->stored_at, keys), keys, 2);
}

Val multiply_stored(const Scorer *scorer, const KvBlock *block) {
  const StoredKeys *stored = scorer->f->stored;
  Builder *b = stored->b;
  Queries q = scorer->q;
  if (q.scales.ptr)
    return t_scaled_mma(b, q.factor, q.scales, block->slots.k, block->slots.scales);
  Val origin = has_origin(stored) ? t_fill(b, ir_i32(b, ORIGIN_BITS), rows_of(q.factor), stored->keys) : NO_TILE;
  return t_mma_transposed(b, q.factor, block->slots.k, origin);
}

Val scale_stored(const Scorer *scorer, KvBlock *block, Val products) {
  const Forward *f = scorer->f;
  Builder *b = f->b;
  double origin = has_origin(f->stored) ? ORIGIN : 0;
  if (is_int8_type(f->stored->factor))
    products = MAP(b, VAL(b, origin != 0 ? "arith.bitcast" : "arith.sitofp", b->f32, IN(x[0])), products);
  /* Never zero, which would make NaN of a hidden pair. */
  Val unit = ir_abs(b, block->unit), factors = MAP(b, ir_fma(b, x[0], unit, ir_f32(b, 0x1p-100)), scorer->q.units);
  if (f->softmax.factor.ptr) {
    block->softmax.factor = factors;
    block->softmax.origin = origin;
    return products;
  }
  if (origin != 0)
    products = MAP(b, ir_sub(b, x[0], ir_f32(b, origin)), products);
  return MAP(b, ir_fma(b, x[0], x[1], x[2]), products, factors, scorer->q.offsets);
}

Val has_spoilt_keys(const Forward *f, const KvBlock *block) {
  return ir_compare(f->b, block->unit, CMP_LT, ir_f32(f->b, 0));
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

Val values_of_one(const Forward *f) {
  Val ones = t_fill(f->b, ir_f32(f->b, 1), f->softmax.sum_columns, f->stored->keys);
  return t_cast(f->b, ones, f->stored->weights, "nearest-even", true);
}

Val add_stored_values(const Forward *f, Val weights, Val values, Val out) {
  out = t_mma_transposed(f->b, weights, values, out);
  ir_set(definition(out), "permuted", attr_flag(f->b, f->stored->order.count));
  return out;
}
