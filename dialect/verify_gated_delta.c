#include "dialect/gated_delta.h"
#include "dialect/verify.h"

static bool holds_floats(Val value, int rank) { return rank_of(value) == rank && mlirTypeIsAFloat(element_of(value)); }

/* An absent operand passes. */
static bool holds_integers(Val value, int most_rank) {
  return !value.ptr || (rank_of(value) >= 1 && rank_of(value) <= most_rank && mlirTypeIsAInteger(element_of(value)));
}

static bool holds_states(Op op, Val value, int rank) {
  int keys = columns_of(delta_operand(op, DELTA_K)), values = columns_of(delta_operand(op, DELTA_V));
  bool v_first = has(op, "v_first");
  return holds_floats(value, rank) && rows_of(value) == (v_first ? values : keys) &&
         columns_of(value) == (v_first ? keys : values);
}

static bool is_like_k(Op op, Val value) {
  Val k = delta_operand(op, DELTA_K);
  return rank_of(value) == 4 && columns_of(value) == columns_of(k) && same_element(value, k);
}

static const char *verify_pool(Op op) {
  Val slots = delta_operand(op, DELTA_SLOTS), state = delta_operand(op, DELTA_STATE);
  Val write_slots = delta_operand(op, DELTA_WRITE_SLOTS), from_zero = delta_operand(op, DELTA_FROM_ZERO);
  REQUIRE(holds_integers(slots, 1) && holds_integers(write_slots, 2) && holds_integers(from_zero, 1),
          "needs integer slots and flags, one for each sequence");
  REQUIRE(slots.ptr ? state.ptr && delta_operand(op, DELTA_PAD_SLOT).ptr : !write_slots.ptr,
          "needs a state, slots and a padding slot for a pool");
  REQUIRE(!slots.ptr || same_type(type_of(state), type_of(result(op, DELTA_FINAL_STATE))),
          "must give the pool back in its own type");
  REQUIRE(!write_slots.ptr || rank_of(write_slots) == 1 || has(op, "recurrent"),
          "must be recurrent to write a state for each token");
  return NULL;
}

static const char *verify_shared(Op op) {
  Val k = delta_operand(op, DELTA_K), v = delta_operand(op, DELTA_V), out = result(op, DELTA_OUT);
  Val state = delta_operand(op, DELTA_STATE);
  REQUIRE(holds_floats(k, 4) && holds_floats(v, 4) && holds_floats(out, 4) && same_element(k, v),
          "needs k, v and the output as [batch, length, heads, head size], with k and v of one type");
  REQUIRE(columns_of(k) > 0 && columns_of(v) > 0 && columns_of(out) == columns_of(v),
          "needs fixed head sizes, and the same in v and the output");
  REQUIRE(holds_floats(delta_operand(op, DELTA_G), 3), "needs g as [batch, length, value heads]");
  REQUIRE(holds_integers(delta_operand(op, DELTA_CU_SEQLENS), 1), "needs cu_seqlens as a list of integers");
  REQUIRE((!state.ptr || holds_states(op, state, 4)) && holds_states(op, result(op, DELTA_FINAL_STATE), 4),
          "needs states that end in both head sizes, in the order that v_first gives");
  REQUIRE_ROUNDING(op);
  return verify_pool(op);
}

const char *verify_attn_gated_delta(Op op) {
  Val a_log = delta_operand(op, DELTA_A_LOG), dt_bias = delta_operand(op, DELTA_DT_BIAS);
  const char *fault = verify_shared(op);
  REQUIRE(!fault, fault);
  REQUIRE(is_like_k(op, delta_operand(op, DELTA_Q)), "needs q with the type and head size of k");
  REQUIRE(holds_floats(delta_operand(op, DELTA_BETA), 3), "needs beta as [batch, length, value heads]");
  REQUIRE((!a_log.ptr || holds_floats(a_log, 1)) && (!dt_bias.ptr || (a_log.ptr && holds_floats(dt_bias, 1))),
          "needs a_log, and then dt_bias, as one number for each value head");
  REQUIRE(has(op, "beta_sigmoid") || !has(op, "beta_doubled"), "doubles beta only after its sigmoid");
  return NULL;
}

const char *verify_attn_delta_scan(Op op) {
  const char *fault = verify_shared(op);
  REQUIRE(!fault, fault);
  REQUIRE(is_like_k(op, delta_operand(op, DELTA_W)), "needs w with the type and head size of k");
  REQUIRE(holds_states(op, result(op, DELTA_SNAPSHOTS), 5), "needs snapshots as [batch, chunks, value heads] states");
  return NULL;
}
