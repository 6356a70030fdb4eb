/* Philox gives each head of each sequence two words, on the scalar unit. They key a short hash of the pair's indices,
 * which needs nothing from other pairs and so suits every layout. */
#include "compiler/algorithms/common/dropout.h"

enum { RATE, SEED, OFFSET }; /* the op's formulas */
enum { PHILOX_ROUNDS = 10, RATE_BITS = 24, UNSIGNED_AT_LEAST = 9 };

static const uint32_t GOLDEN = 0x9e3779b9;

static Val setting(const Pairs *pairs, int which) {
  Builder *b = pairs->b;
  Val value = t_param(b, which == RATE ? b->f32 : b->i64, list_formula(b, pairs->op, "dropout", which));
  Val state = input_of(pairs->op, ROLE_DROPOUT_STATE);
  if (which == RATE || !state.ptr)
    return value;
  return ir_add(b, value, t_element(b, tensor_of(b, state), LIST(Val, ir_i32(b, which - SEED))));
}

Val dropout_factor(const Pairs *pairs) {
  Builder *b = pairs->b;
  Val one = ir_f32(b, 1), rate = setting(pairs, RATE);
  Val keeps_any = ir_compare(b, rate, CMP_LT, one);
  return ir_select(b, keeps_any, ir_div(b, one, ir_sub(b, one, rate)), ir_f32(b, 0));
}

static Val low_word(Builder *b, Val wide) { return ir_resize(b, wide, b->i32); }
static Val high_word(Builder *b, Val wide) { return low_word(b, ir_shift_right(b, wide, 32)); }

/* Philox4x32, as in Salmon and others, "Parallel random numbers: as easy as 1, 2, 3". */
static void philox(Builder *b, Val seed, Val words[4]) {
  Val low = low_word(b, seed);
  Val keys[] = {low, high_word(b, seed)};
  for (int round = 0; round < PHILOX_ROUNDS; round++) {
    Val first = ir_times(b, VAL(b, "arith.extui", b->i64, IN(words[0])), 0xd2511f53);
    Val second = ir_times(b, VAL(b, "arith.extui", b->i64, IN(words[2])), 0xcd9e8d57);
    Val mixed = ir_xor(b, high_word(b, second), words[1]);
    words[0] = ir_xor(b, mixed, ir_plus(b, keys[0], round * (int64_t)GOLDEN));
    Val other = ir_xor(b, high_word(b, first), words[3]);
    words[2] = ir_xor(b, other, ir_plus(b, keys[1], round * 0xbb67ae85LL));
    words[1] = low_word(b, second);
    words[3] = low_word(b, first);
  }
}

static Val mix(Builder *b, Val x, int shift, uint32_t factor) {
  return ir_times(b, ir_xor(b, x, ir_shift_right(b, x, shift)), factor);
}

static Val is_kept(Builder *b, Val counter, Val salt, Val threshold) {
  Val bits = mix(b, ir_add(b, mix(b, counter, 16, 0x21f0aaad), salt), 15, 0x735a2d97);
  return VAL(b, "arith.cmpi", b->i1, IN(bits, threshold), ATTRS({"predicate", attr_i64(b, UNSIGNED_AT_LEAST)}));
}

Val patch_iota(Builder *b, Patch patch, Side side) {
  return side == patch.rows ? t_iota(b, patch.counts[side], 1) : t_iota(b, 1, patch.counts[side]);
}

Val drop_pairs(const Pairs *pairs, Patch patch, Val kept) {
  Builder *b = pairs->b;
  Val offset = setting(pairs, OFFSET), zero = ir_f32(b, 0);
  Val low = low_word(b, offset);
  Val words[] = {low, high_word(b, offset), pairs->batch, pairs->head};
  philox(b, setting(pairs, SEED), words);
  Val steps = ir_to_i32(b, ir_mul(b, setting(pairs, RATE), ir_f32(b, 1 << RATE_BITS)));
  Val threshold = ir_times(b, ir_min(b, steps, ir_i32(b, (1 << RATE_BITS) - 1)), 1 << (32 - RATE_BITS));

  Val corner = ir_add(b, ir_add(b, words[0], ir_times(b, patch.firsts[QUERIES], GOLDEN)), patch.firsts[KEYS]);
  Val first_salt = ir_add(b, words[1], patch.firsts[QUERIES]), query = patch_iota(b, patch, QUERIES);
  Val starts = MAP(b, ir_add(b, corner, ir_times(b, x[0], GOLDEN)), query);
  Val salts = MAP(b, ir_add(b, first_salt, x[0]), query), key = patch_iota(b, patch, KEYS);
  return MAP(b, ir_select(b, is_kept(b, ir_add(b, x[0], x[1]), x[2], threshold), x[3], zero), starts, key, salts,
             t_as_tile(b, kept, 1, 1));
}
