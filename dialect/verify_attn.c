#include "dialect/dialects.h"
#include "dialect/verify.h"

/* An absent region passes. */
static bool is_pair_region(Op op, int region, int yields, int bits) {
  MlirBlock block = body(op, region);
  if (!block.ptr)
    return true;
  Op yield = mlirBlockGetTerminator(block);
  if (mlirBlockGetNumArguments(block) != PAIR_ARGUMENTS || !op_is(yield, "attn.yield") ||
      operand_count(yield) != yields)
    return false;
  for (int i = 0; i < PAIR_ARGUMENTS; i++)
    if (!is_integer(type_of(argument(block, i)), 32))
      return false;
  for (int i = 0; i < yields; i++)
    if (!is_integer(type_of(operand(yield, i)), bits))
      return false;
  return true;
}

const char *verify_attn_attention(Op op) {
  Val q = operand(op, 0), k = operand(op, 1), v = operand(op, 2), out = result(op, 0), lse = result(op, 1);
  REQUIRE(rank_of(q) == 4 && rank_of(k) == 4 && rank_of(v) == 4 && rank_of(out) == 4,
          "needs q, k, v and the output as [batch, length, heads, head size]");
  REQUIRE(columns_of(q) > 0 && columns_of(v) > 0, "needs fixed head sizes");
  REQUIRE(columns_of(q) == columns_of(k), "needs the same head size in q and k");
  REQUIRE(columns_of(v) == columns_of(out), "needs the same head size in v and the output");
  REQUIRE(mlirTypeIsAFloat(element_of(q)) && same_element(q, k) && same_element(q, v),
          "needs q, k and v of one floating-point type");
  REQUIRE(rank_of(lse) == 3 && mlirTypeIsAF32(element_of(lse)), "needs the LSE as f32 [batch, heads, length]");
  REQUIRE_ROUNDING(op);
  REQUIRE(is_pair_region(op, 0, 1, 1), "needs a mask that takes six i32 values and yields one i1");
  REQUIRE(is_pair_region(op, 1, 2, 32), "needs a span that takes six i32 values and yields two");
  return NULL;
}
