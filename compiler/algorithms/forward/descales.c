/* The descales of quantised factors. Those of a whole sequence join the softmax's scale or the final division. Those of
 * a token, a block or a page differ from row to row, and so act on each block's scores and weights. */
#include "compiler/algorithms/forward/forward.h"

#include "compiler/ir/functions.h"
#include "lib/ops/descales.h"

#include <float.h>
#include <math.h>

static const struct {
  Role page, token, block;
} key_roles[] = {
    [K] = {ROLE_K_PAGE_DESCALE, ROLE_K_TOKEN_DESCALE, ROLE_K_BLOCK_DESCALE},
    [V] = {ROLE_V_PAGE_DESCALE, ROLE_V_TOKEN_DESCALE, ROLE_V_BLOCK_DESCALE},
};

/* The role of the descale of k or v that is looked up for each key, or ROLE_COUNT. int8 has no NaN for the keys of a
 * lost page, so there even a whole sequence's descale takes that way, and brings the NaN. */
static Role key_descale_role(Op op, int factor) {
  bool brings_nan = factor == K && has_pages(op) && !is_gathered(op) && is_int8_type(element_of(operand(op, K)));
  Role roles[] = {key_roles[factor].page, key_roles[factor].token, key_roles[factor].block, ROLE_K_DESCALE};
  for (int i = 0; i < COUNT(roles) - !brings_nan; i++)
    if (has_input(op, roles[i]))
      return roles[i];
  return ROLE_COUNT;
}

bool has_value_descales(Op op) { return key_descale_role(op, V) != ROLE_COUNT; }

int count_key_descales(Op op) { return (key_descale_role(op, K) != ROLE_COUNT) + has_value_descales(op); }

/* ---- Of a sequence ---- */

Val forward_descale(const Forward *f, Role role) {
  Val descale = input_of(f->op, role), indices[] = {f->pairs.batch, f->item.kv_head};
  if (!descale.ptr)
    return descale;
  Builder *b = f->b;
  if (rank_of(descale) == 1 || !has_input(f->op, ROLE_Q_OFFSETS))
    return t_element(b, tensor_of(b, descale), indices, rank_of(descale));
  Val value = ir_f32(b, 1); /* a packed batch can have rows to clear, yet no sequence and so no descales */
  IR_IF(b, ir_compare(b, t_param(b, b->i32, t_size_formula(b, tensor_of(b, descale), 0)), CMP_GT, ir_i32(b, 0)),
        CHANGING(&value))
    value = t_element(b, tensor_of(b, descale), indices, rank_of(descale));
  return value;
}

Val descaled_scale(const Forward *f) {
  Val scale = mapped(&f->pairs.scalars, operand(f->op, 3)), of_q = forward_descale(f, ROLE_Q_DESCALE);
  Val of_k = key_descale_role(f->op, K) == ROLE_COUNT ? forward_descale(f, ROLE_K_DESCALE) : NO_TILE;
  scale = of_q.ptr ? ir_mul(f->b, scale, of_q) : scale;
  return of_k.ptr ? ir_mul(f->b, scale, of_k) : scale;
}

/* ---- Of a block ---- */

/* Where a sequence's blocks lie along the last axis of their descales. */
typedef struct {
  int size;
  Val first, end; /* null unless it is packed */
} Blocks;

static Blocks blocks_of(const Forward *f, Side side, Val descales) {
  Builder *b = f->b;
  Blocks blocks = {int_attribute(f->op, side == QUERIES ? "q_descale_block" : "kv_descale_block")};
  Role offsets = side == QUERIES ? ROLE_Q_BLOCK_OFFSETS : ROLE_KV_BLOCK_OFFSETS;
  if (!has_input(f->op, offsets))
    return blocks;
  Val all = t_param(b, b->i32, t_size_formula(b, descales, 1));
  Bounded first = read_up_to(&f->pairs, offsets, f->pairs.batch, all);
  Bounded end = read_up_to(&f->pairs, offsets, ir_plus(b, f->pairs.batch, 1), all);
  blocks.first = first.value;
  blocks.end = ir_select(b, first.is_outside, first.value, end.value);
  return blocks;
}

static Val block_of(Builder *b, const Blocks *blocks, Val index) {
  Val block = ir_div(b, index, ir_i32(b, blocks->size));
  return blocks->first.ptr ? ir_add(b, blocks->first, block) : block;
}

static Val lacks_block(Builder *b, const Blocks *blocks, Val block) {
  return blocks->end.ptr ? ir_compare(b, block, CMP_GE, blocks->end) : ir_bool(b, false);
}

/* ---- Of a query ---- */

bool has_query_descales(Op op) { return has_input(op, ROLE_Q_TOKEN_DESCALE) || has_input(op, ROLE_Q_BLOCK_DESCALE); }

Val query_descales(const Forward *f, Val tokens) {
  Builder *b = f->b;
  int packed = is_packed(f->op);
  if (has_input(f->op, ROLE_Q_TOKEN_DESCALE)) {
    Val indices[] = {f->pairs.batch, tokens, f->pairs.head};
    return t_gather(b, tensor_of(b, input_of(f->op, ROLE_Q_TOKEN_DESCALE)), indices + packed, 3 - packed, 1);
  }
  Val descales = tensor_of(b, input_of(f->op, ROLE_Q_BLOCK_DESCALE)), none = ir_i32(b, -1);
  Blocks blocks = blocks_of(f, QUERIES, descales);
  Val block = MAP(b, block_of(b, &blocks, x[0]), f->q_idx);
  block = MAP(b, ir_select(b, ir_compare(b, x[1], CMP_GT, none), x[0], none), block, tokens);
  Val indices[] = {f->pairs.batch, f->pairs.head, block}, nan = ir_f32(b, NAN);
  Val found = t_gather(b, descales, indices + packed, 3 - packed, 1);
  return MAP(b, ir_select(b, lacks_block(b, &blocks, x[1]), nan, x[0]), found, block);
}

/* ---- Of a key ---- */

/* Every kind as [pages, rows, heads, 1]. */
static Val as_pool(Builder *b, Val descales, Role role, int factor) {
  int last = rank_of(descales) - 1, axes[] = {last == 2 ? 0 : NEW_AXIS, last - 1, last, NEW_AXIS};
  if (role == key_roles[factor].block)
    memcpy(axes + 1, (int[]){last, last - 1}, 2 * sizeof *axes);
  else if (role != key_roles[factor].token)
    memcpy(axes, (int[]){0, NEW_AXIS, last ? last : NEW_AXIS}, 3 * sizeof *axes);
  return t_arrange(b, descales, axes, COUNT(axes));
}

/* `sample` is the sequence's place on the pool's first axis, where pages do not decide that. */
static PagePlace place_of_descale(const Forward *f, Role role, const Blocks *blocks, Val sample, Val key) {
  Builder *b = f->b;
  if (blocks->size) {
    Val block = block_of(b, blocks, key);
    return (PagePlace){sample, block, lacks_block(b, blocks, block)};
  }
  if (!has_pages(f->op)) {
    Val token = ir_add(b, f->pairs.sides[KEYS].start, key);
    return (PagePlace){sample, token, ir_bool(b, false)};
  }
  PagePlace place = place_of_key(&f->pairs, key);
  place.page = role == ROLE_K_DESCALE ? sample : place.page;
  place.row = role == ROLE_K_TOKEN_DESCALE || role == ROLE_V_TOKEN_DESCALE ? place.row : ir_i32(b, 0);
  return place;
}

/* The descales take the way of a paged cache, and so arrive as early as their keys. */
static Val view_of_descales(const Forward *f, int factor) {
  Builder *b = f->b;
  Role role = key_descale_role(f->op, factor);
  if (role == ROLE_COUNT)
    return NO_TILE;
  Val descales = tensor_of(b, input_of(f->op, role)), zero = ir_i32(b, 0);
  bool is_single = rank_of(descales) == 1;
  Val sample = is_single || has_input(f->op, ROLE_KV_OFFSETS) ? zero : sample_of_keys(&f->pairs);
  Blocks blocks = role == key_roles[factor].block ? blocks_of(f, KEYS, descales) : (Blocks){0};
  Val pool = as_pool(b, descales, role, factor);
  ir_set(definition(pool), "lost_is_nan", attr_flag(b, true));
  MlirBlock pages = ir_add_block(b, definition(pool), 0, LIST(Type, b->i32));
  Place outside = ir_at_end(b, pages);
  PagePlace place = place_of_descale(f, role, &blocks, sample, argument(pages, 0));
  OP(b, "tile.yield", IN(place.page, place.row, place.is_lost));
  b->place = outside;
  Val origin[] = {zero, zero, is_single ? zero : f->item.kv_head, zero};
  return t_view(b, pool, origin, COUNT(origin), 1, f->pairs.sides[KEYS].length);
}

KeyDescales open_key_descales(const Forward *f) {
  KeyDescales views = {view_of_descales(f, K)};
  views.of_v = is_latent(f->op) && has_value_descales(f->op) ? views.of_k : view_of_descales(f, V);
  return views;
}

KeyDescales fetch_key_descales(const Forward *f, KeyDescales views, const KeyBlock *block) {
  KeyDescales slots = {0};
  if (views.of_k.ptr)
    slots.of_k = t_fetch(f->b, views.of_k, block->first_key, f->schedule.keys, SCALE_WORDS);
  if (views.of_v.ptr)
    slots.of_v = same(views.of_v, views.of_k)
                     ? slots.of_k
                     : t_fetch(f->b, views.of_v, block->first_key, f->schedule.keys, SCALE_WORDS);
  return slots;
}

static Val first_words(Builder *b, Val slot) { return slot.ptr ? t_transpose(b, t_spread(b, slot, 1, 1)) : slot; }

KeyDescales read_key_descales(Builder *b, KeyDescales slots) {
  KeyDescales rows = {first_words(b, slots.of_k)};
  rows.of_v = same(slots.of_v, slots.of_k) ? rows.of_k : first_words(b, slots.of_v);
  return rows;
}

Val scale_products(Builder *b, const KeyDescales *descales, Val products, Val scale) {
  if (!descales->of_k.ptr)
    return t_scaled(b, products, scale);
  return MAP(b, ir_mul(b, x[0], x[1]), products, t_scaled(b, descales->of_k, scale));
}

/* ---- Of v, in the weights ---- */

bool descales_join_scores(const Forward *f) {
  return has_value_descales(f->op) && !mlirTypeIsABF16(f->softmax.weights);
}

static Val kept_from_zero(Builder *b, Val descale) {
  Val size = ir_abs(b, descale), least = ir_f32(b, LEAST_DESCALE);
  return ir_select(b, ir_compare(b, size, CMP_LT, least), least, size);
}

/* Either way a NaN goes to the scores, where the mask can hide it. */
Val add_value_descales(const Forward *f, const KeyDescales *descales, Val scores) {
  Builder *b = f->b;
  if (!descales->of_v.ptr)
    return scores;
  if (!descales_join_scores(f))
    return MAP(b, ir_fma(b, x[1], ir_f32(b, 0), x[0]), scores, descales->of_v);
  Val logs = MAP(b, ir_log2(b, kept_from_zero(b, x[0])), descales->of_v);
  return MAP(b, ir_fma(b, x[1], ir_f32(b, M_LN2), x[0]), scores, logs);
}

/* What the logarithm leaves of a descale is its sign, or less if it is under the least. */
ValueDescales value_descales(const Forward *f, const KeyDescales *descales) {
  Builder *b = f->b;
  Val of_v = descales->of_v, least = ir_f32(b, LEAST_DESCALE), one = ir_f32(b, 1);
  if (!of_v.ptr)
    return (ValueDescales){0};
  if (!descales_join_scores(f))
    return (ValueDescales){.factors = MAP(b, ir_limit(b, x[0], FLT_MAX), of_v)};
  Val inverses = MAP(b, ir_div(b, one, ir_max(b, ir_abs(b, x[0]), least)), of_v);
  return (ValueDescales){MAP(b, ir_limit(b, ir_mul(b, x[0], x[1]), 1), of_v, inverses), inverses};
}

Val descale_weights(Builder *b, const ValueDescales *descales, Val weights) {
  return descales->factors.ptr ? MAP(b, ir_mul(b, x[0], x[1]), weights, descales->factors) : weights;
}
