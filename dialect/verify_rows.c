#include "dialect/rows.h"
#include "dialect/verify.h"

static bool is_floats(Val value, int rank) {
  return is_tile(value) && rank_of(value) == rank && mlirTypeIsAFloat(element_of(value));
}

static bool is_stored(Val value, int rank) {
  return is_floats(value, rank) || (is_tile(value) && rank_of(value) == rank && is_int8_type(element_of(value)));
}

static bool is_indices(Val value, int rank) {
  return rank_of(value) == rank && (is_integer(element_of(value), 32) || is_integer(element_of(value), 64));
}

static bool is_rows(Val value) { return (is_stored(value, 3) || is_stored(value, 4)) && columns_of(value) > 0; }
static bool is_like(Val value, Val rows) {
  return is_stored(value, rank_of(rows)) && columns_of(value) == columns_of(rows);
}
static bool is_weight(Val value, Val rows) { return is_floats(value, 1) && columns_of(value) == columns_of(rows); }

static bool is_descale(Val value) {
  return mlirTypeIsAF32(element_of(value)) && (rank_of(value) == 2 || (rank_of(value) == 1 && columns_of(value) == 1));
}

#define REQUIRE_ROWS(op)                                                                                               \
  REQUIRE(is_rows(operand(op, 0)) && is_like(result(op, 0), operand(op, 0)),                                           \
          "needs rows of floats with a fixed number of columns, and must keep their shape")

#define REQUIRE_SAME_ROWS(op)                                                                                          \
  REQUIRE_ROWS(op);                                                                                                    \
  REQUIRE(same_element(operand(op, 0), result(op, 0)), "must keep the rows' element type")

const char *verify_attn_place(Op op) {
  REQUIRE_SAME_ROWS(op);
  REQUIRE(is_packed_rows(operand(op, 0)) && is_indices(operand(op, 1), 1), "needs packed rows and a list of offsets");
  return NULL;
}

const char *verify_attn_rms_norm(Op op) {
  REQUIRE_SAME_ROWS(op);
  if (spans_heads(op)) {
    REQUIRE(is_floats(operand(op, 1), 2) && columns_of(operand(op, 1)) == columns_of(operand(op, 0)) &&
                operand_count(op) == 5 && op_is(definition(operand(op, 4)), "attn.token_factors"),
            "needs a weight for each head and column, and the tokens' factors");
    return NULL;
  }
  REQUIRE(is_weight(operand(op, 1), operand(op, 0)), "needs a weight for each column");
  REQUIRE(operand_count(op) == 4 || (operand_count(op) == 6 && is_weight(operand(op, 4), operand(op, 0)) &&
                                     is_integer(type_of(operand(op, 5)), 32)),
          "needs a prefix of a weight for each column and an i32, or none");
  return NULL;
}

const char *verify_attn_rotary(Op op) {
  Val rows = operand(op, 0), cos = operand(op, 1);
  REQUIRE_SAME_ROWS(op);
  REQUIRE(is_floats(cos, 2) && is_like(operand(op, 2), cos) && columns_of(cos) > 0 &&
              2 * columns_of(cos) <= columns_of(rows),
          "needs two tables of [positions, pairs], with no more pairs than a row has");
  REQUIRE(operand_count(op) == 3 || is_indices(operand(op, 3), rank_of(rows) - 2), "needs one position for each token");
  REQUIRE(!find_row_op(rows, "attn.rotary").ptr, "cannot follow another rotary op");
  return NULL;
}

const char *verify_attn_gate(Op op) {
  REQUIRE_SAME_ROWS(op);
  REQUIRE(is_like(operand(op, 1), operand(op, 0)), "needs a gate of the rows' shape");
  return NULL;
}

const char *verify_attn_cast(Op op) {
  REQUIRE_ROWS(op);
  return NULL;
}

const char *verify_attn_quantise(Op op) {
  REQUIRE_ROWS(op);
  REQUIRE(is_quantised_type(element_of(result(op, 0))), "must give FP8 or si8");
  REQUIRE(is_descale(operand(op, 1)), "needs a descale of f32 with one element or two axes");
  return NULL;
}

const char *verify_attn_residual(Op op) {
  REQUIRE_ROWS(op);
  REQUIRE(op_is(definition(before_row_ops(operand(op, 0))), "attn.attention"), "needs the output of an attn.attention");
  return NULL;
}

static bool is_lse(Val value, int rank) { return is_floats(value, rank + has_two_terms(value)); }

const char *verify_attn_materialise(Op op) {
  REQUIRE(operand_count(op) > 0 && result_count(op) == operand_count(op), "needs one result for each value");
  for (int i = 0; i < operand_count(op); i++)
    REQUIRE(is_rows(operand(op, i)) && rank_of(operand(op, i)) == rank_of(operand(op, 0)) &&
                same_type(type_of(operand(op, i)), type_of(result(op, i))),
            "needs rows of one rank, and must keep their types");
  return NULL;
}

const char *verify_attn_token_factors(Op op) {
  REQUIRE(is_rows(operand(op, 0)) && result_count(op) == 1 && is_floats(result(op, 0), rank_of(operand(op, 0))) &&
              columns_of(result(op, 0)) == 1 && mlirTypeIsAF32(element_of(result(op, 0))),
          "needs rows, and gives one f32 for each");
  return NULL;
}

const char *verify_attn_append(Op op) {
  REQUIRE(result_count(op) == 2, "must give both caches");
  for (int i = 0; i < 2; i++) {
    Val rows = operand(op, 2 * i), cache = operand(op, 2 * i + 1);
    bool quantises = has_input(op, i && !has(op, "v_in_k") ? ROLE_V_TOKEN_DESCALE : ROLE_K_TOKEN_DESCALE);
    bool has_type = quantises ? is_quantised_type(element_of(cache)) : same_element(rows, cache);
    REQUIRE(is_rows(rows) && rank_of(rows) == rank_of(operand(op, 0)) && is_stored(cache, 4) &&
                (has(op, "k_format") || (columns_of(rows) == columns_of(cache) && has_type)) &&
                same_type(type_of(cache), type_of(result(op, i))),
            "needs caches of [pages, page size, heads, columns], and rows of their columns and type");
  }
  REQUIRE(has(op, "v_in_k") ? same(operand(op, 1), operand(op, 3)) : !has(op, "k_format"),
          "needs one cache for v_in_k, and that for a k_format");
  VERIFY(verify_roles(op));
  Val slots = input_of(op, ROLE_SLOTS);
  REQUIRE(slots.ptr ? rank_of(slots) == rank_of(operand(op, 0)) - 2
                    : is_packed_rows(operand(op, 0)) == has_input(op, ROLE_Q_OFFSETS),
          "needs a slot for each token, or else offsets if and only if the rows are packed");
  return NULL;
}

const char *verify_attn_find_descale(Op op) {
  REQUIRE(is_rows(operand(op, 0)) && result_count(op) == 1 && is_descale(result(op, 0)),
          "needs rows of floats, and gives f32 with one element or two axes");
  Type fp8 = mlirTypeAttrGetValue(attribute(op, "fp8"));
  REQUIRE(is_fp8_type(fp8), "needs an FP8 type to aim at");
  return NULL;
}

const char *verify_attn_merge(Op op) {
  REQUIRE(result_count(op) == 2 && is_rows(result(op, 0)) && is_lse(result(op, 1), rank_of(result(op, 0)) - 1),
          "must give an output and its LSE");
  REQUIRE(operand_count(op) > 0 && operand_count(op) % 2 == 0, "needs an output and an LSE for each part");
  int rank = rank_of(result(op, 0)) + (operand_count(op) == 2);
  for (int i = 0; i < operand_count(op); i += 2)
    REQUIRE(is_floats(operand(op, i), rank) && columns_of(operand(op, i)) == columns_of(result(op, 0)) &&
                is_lse(operand(op, i + 1), rank - 1),
            "needs parts of the results' shapes, along a further axis if there is one pair");
  REQUIRE_ROUNDING(op);
  return NULL;
}
