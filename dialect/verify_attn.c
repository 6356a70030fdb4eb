#include "dialect/dialects.h"
#include "dialect/rows.h"
#include "dialect/verify.h"

bool is_pair_region(Op op, int region, int least_yields, int most_yields, int bits) {
  MlirBlock block = body(op, region);
  if (!block.ptr)
    return true;
  Op yield = mlirBlockGetTerminator(block);
  if (mlirBlockGetNumArguments(block) != PAIR_ARGUMENTS + !bits || !op_is(yield, "attn.yield") ||
      operand_count(yield) < least_yields || operand_count(yield) > most_yields)
    return false;
  for (int i = 0; i < PAIR_ARGUMENTS; i++)
    if (!is_integer(type_of(argument(block, i)), 32))
      return false;
  for (int i = 0; i < operand_count(yield); i++)
    if (bits ? !is_integer(type_of(operand(yield, i)), bits) : !mlirTypeIsAF32(type_of(operand(yield, i))))
      return false;
  return bits || mlirTypeIsAF32(type_of(argument(block, PAIR_SCORE)));
}

const char *verify_attn_graph(Op op) { return verify_contents(op); }

const char *verify_attn_read(Op op) {
  REQUIRE(op_is(definition(operand(op, 0)), "attn.input"), "must read an attn.input");
  return verify_element(op);
}

static Val before_descale(Val value) {
  return op_is(definition(value), "attn.descale") ? operand(definition(value), 0) : value;
}

static bool is_quantised(Val value) { return is_quantised_type(element_of(before_descale(value))); }

const char *verify_attn_descale(Op op) {
  Val stored = operand(op, 0), descale = operand(op, 1), real = result(op, 0);
  REQUIRE(is_quantised(stored) && mlirTypeIsAF32(element_of(real)) && rank_of(real) == rank_of(stored),
          "must go from FP8 or si8 to f32 of the same rank");
  REQUIRE(has(op, "per_page") + has(op, "per_token") + has(op, "per_block") <= 1, "has more than one kind of descale");
  if (has(op, "per_token") || has(op, "per_block")) {
    REQUIRE(mlirTypeIsAF32(element_of(descale)) && rank_of(descale) == rank_of(stored) - 1,
            "needs an f32 descale with one axis fewer than the tensor");
    return NULL;
  }
  REQUIRE(mlirTypeIsAF32(element_of(descale)) &&
              (rank_of(descale) == 2 || (rank_of(descale) == 1 && !has(op, "per_page"))),
          "needs an f32 descale of two axes, or of one for the whole tensor");
  return NULL;
}

static const char *verify_block_descale(Op op, Role role, const char *size, Role offsets) {
  Val descale = input_of(op, role);
  REQUIRE(!descale.ptr ||
              (has(op, size) && int_attribute(op, size) > 0 && has_input(op, offsets) == (rank_of(descale) == 2)),
          verify_fault("needs %s for %s, and offsets of blocks just if that is packed", size, role_name(role)));
  return NULL;
}

static const char *verify_head_sizes(Op op) {
  Val k = operand(op, 1), v = operand(op, 2), rope = input_of(op, ROLE_Q_ROPE);
  int of_q = columns_of(operand(op, 0)), of_out = columns_of(result(op, 0));
  REQUIRE(of_q + (rope.ptr ? columns_of(rope) : 0) == columns_of(k) || has(op, "k_format"),
          "needs the same head size in q and k");
  if (!has(op, "v_in_k")) {
    REQUIRE(!rope.ptr && !has(op, "k_format") && !has_input(op, ROLE_EXTRA_K),
            "needs v_in_k for q_rope, k_format or extra_k");
    REQUIRE(columns_of(v) == of_out, "needs the same head size in v and the output");
    return NULL;
  }
  REQUIRE(same(k, v) && (rope.ptr ? of_q == of_out : of_q >= of_out),
          "needs k itself as v, and q to cover the output's columns");
  return NULL;
}

static const char *verify_lists(Op op) {
  int lists = has_input(op, ROLE_KEY_INDICES) + has_input(op, ROLE_KEY_SLOTS);
  REQUIRE(lists <= 1 && lists >= has_input(op, ROLE_KEY_COUNTS), "needs one list for key_counts, and never two");
  bool has_extra = has_input(op, ROLE_EXTRA_K);
  REQUIRE(has_extra == has_input(op, ROLE_EXTRA_SLOTS) && has_extra >= has_input(op, ROLE_EXTRA_COUNTS),
          "needs extra_k and extra_slots together");
  REQUIRE(has(op, "key_run") == (lists || has_extra), "needs a key_run just if it has a list of keys");
  REQUIRE(!has(op, "key_run") || !body(op, MASK_REGION).ptr, "can have no mask with a list of keys");
  return NULL;
}

static const char *verify_factor_types(Val q, Val k, Val v) {
  if (is_int8_type(element_of(before_descale(q)))) {
    REQUIRE(is_int8_type(element_of(before_descale(k))) && mlirTypeIsAFloat(element_of(before_descale(v))),
            "needs k of si8 and v of floats beside q of si8");
    return NULL;
  }
  REQUIRE(mlirTypeIsAFloat(element_of(q)) && (same_element(q, k) || is_quantised(k)) &&
              (same_element(q, v) || is_quantised(v)),
          "needs q, k and v of one floating-point type, or else k and v quantised");
  return NULL;
}

const char *verify_attn_attention(Op op) {
  Val q = operand(op, 0), k = operand(op, 1), v = operand(op, 2), out = result(op, 0), lse = result(op, 1);
  VERIFY(verify_roles(op));
  int rank = has_input(op, ROLE_Q_OFFSETS) ? 3 : 4, kv_rank = has_input(op, ROLE_KV_OFFSETS) ? 3 : 4;
  REQUIRE(rank_of(q) == rank && rank_of(k) == kv_rank && rank_of(v) == kv_rank && rank_of(out) == rank,
          "needs q, k, v and the output as [batch, length, heads, head size], without the batch if it is packed");
  REQUIRE(columns_of(q) > 0 && columns_of(v) > 0, "needs fixed head sizes");
  VERIFY(verify_head_sizes(op));
  VERIFY(verify_lists(op));
  VERIFY(verify_block_descale(op, ROLE_Q_BLOCK_DESCALE, "q_descale_block", ROLE_Q_BLOCK_OFFSETS));
  VERIFY(verify_block_descale(op, ROLE_K_BLOCK_DESCALE, "kv_descale_block", ROLE_KV_BLOCK_OFFSETS));
  VERIFY(verify_block_descale(op, ROLE_V_BLOCK_DESCALE, "kv_descale_block", ROLE_KV_BLOCK_OFFSETS));
  VERIFY(verify_factor_types(q, k, v));
  REQUIRE(rank_of(lse) == rank - 1 + has_two_terms(lse) && mlirTypeIsAF32(element_of(lse)),
          "needs the LSE as f32 [batch, heads, length], perhaps in two terms");
  REQUIRE_ROUNDING(op);
  REQUIRE(is_pair_region(op, MASK_REGION, 1, 1, 1), "needs a mask that takes six i32 values and yields one i1");
  REQUIRE(is_pair_region(op, SPAN_REGION, 2, 3, 32), "needs a span that takes six i32 values and yields two or three");
  REQUIRE(is_pair_region(op, SCORE_REGION, 1, 1, 0),
          "needs a score that takes six i32 values and an f32, and yields one");
  return NULL;
}
