#include "dialect/roles.h"

#include "dialect/verify.h"

typedef enum { INDICES, FLAGS, FLOATS, F32 } Elements;

static const char *const element_names[] = {
    [INDICES] = "i32 or i64", [FLAGS] = "bools", [FLOATS] = "floats", [F32] = "f32"};

/* Where a role may stand. */
enum {
  FORWARD = 1 << 0,
  BACKWARD = 1 << 1,
  BACKWARD_GIVES = 1 << 2,
  ROWS_GIVE = 1 << 3,
  APPEND = 1 << 4,
  RULE = 1 << 5,
  SCAN = 1 << 6,
  INDEXER = 1 << 7,
  RULE_BACK = 1 << 8,
  RULE_GIVES = 1 << 9,
  CONV = 1 << 10,
  PAIRED = FORWARD | BACKWARD,
  LINEAR = RULE | SCAN,
  TRAINED = RULE | RULE_BACK | RULE_GIVES,
};

static const struct {
  const char *op;
  int fixed_operands, fixed_results; /* that come before those with roles */
  unsigned takes, gives;
} ops[] = {
    {.op = "attn.attention", .fixed_operands = 4, .takes = FORWARD},
    {.op = "attn.attention_grad", .fixed_operands = 4, .takes = BACKWARD, .fixed_results = 3, .gives = BACKWARD_GIVES},
    {.op = "attn.rows_grad", .fixed_results = 1, .gives = ROWS_GIVE},
    {.op = "attn.append", .fixed_operands = 4, .takes = APPEND},
    {.op = "attn.gated_delta", .takes = RULE},
    {.op = "attn.gated_delta_grad", .takes = RULE_BACK, .gives = RULE_GIVES},
    {.op = "attn.gated_delta_scan", .takes = SCAN},
    {.op = "attn.causal_conv", .takes = CONV},
    {.op = "attn.indexer", .fixed_operands = 3, .takes = INDEXER},
};

static const struct {
  const char *name;
  int ranks[2]; /* the least and the most; 0 is a scalar */
  Elements elements;
  unsigned uses;
} roles[ROLE_COUNT] = {
    [ROLE_Q_OFFSETS] = {.name = "q_offsets", .ranks = {1, 1}, .elements = INDICES, .uses = PAIRED | APPEND | INDEXER},
    [ROLE_KV_OFFSETS] = {.name = "kv_offsets", .ranks = {1, 1}, .elements = INDICES, .uses = PAIRED | INDEXER},
    [ROLE_Q_LENS] = {.name = "q_lens", .ranks = {1, 1}, .elements = INDICES, .uses = PAIRED | APPEND | INDEXER},
    [ROLE_KV_LENS] = {.name = "kv_lens", .ranks = {1, 1}, .elements = INDICES, .uses = PAIRED | APPEND | INDEXER},
    [ROLE_CACHE_ROWS] = {.name = "cache_rows", .ranks = {1, 1}, .elements = INDICES, .uses = FORWARD | APPEND},
    [ROLE_BLOCK_TABLE] = {.name = "block_table",
                          .ranks = {2, 2},
                          .elements = INDICES,
                          .uses = FORWARD | APPEND | INDEXER},
    [ROLE_PAGE_OFFSETS] = {.name = "page_offsets", .ranks = {1, 1}, .elements = INDICES, .uses = FORWARD | APPEND},
    [ROLE_PAGE_LIST] = {.name = "page_list", .ranks = {1, 1}, .elements = INDICES, .uses = FORWARD | APPEND},
    [ROLE_LAST_PAGE_LENS] = {.name = "last_page_lens", .ranks = {1, 1}, .elements = INDICES, .uses = FORWARD | APPEND},
    [ROLE_SLOTS] = {.name = "slots", .ranks = {1, 2}, .elements = INDICES, .uses = APPEND},
    [ROLE_Q_ROPE] = {.name = "q_rope", .ranks = {3, 4}, .elements = FLOATS, .uses = FORWARD},
    [ROLE_KEY_INDICES] = {.name = "key_indices", .ranks = {2, 4}, .elements = INDICES, .uses = PAIRED},
    [ROLE_KEY_SLOTS] = {.name = "key_slots", .ranks = {2, 4}, .elements = INDICES, .uses = FORWARD},
    [ROLE_KEY_COUNTS] = {.name = "key_counts", .ranks = {1, 2}, .elements = INDICES, .uses = PAIRED},
    [ROLE_EXTRA_K] = {.name = "extra_k", .ranks = {4, 4}, .elements = FLOATS, .uses = FORWARD},
    [ROLE_EXTRA_SLOTS] = {.name = "extra_slots", .ranks = {2, 4}, .elements = INDICES, .uses = FORWARD},
    [ROLE_EXTRA_COUNTS] = {.name = "extra_counts", .ranks = {1, 2}, .elements = INDICES, .uses = FORWARD},
    [ROLE_Q_DESCALE] = {.name = "q_descale", .ranks = {1, 2}, .elements = F32, .uses = FORWARD},
    [ROLE_K_DESCALE] = {.name = "k_descale", .ranks = {1, 2}, .elements = F32, .uses = FORWARD},
    [ROLE_V_DESCALE] = {.name = "v_descale", .ranks = {1, 2}, .elements = F32, .uses = FORWARD},
    [ROLE_OUT_DESCALE] = {.name = "out_descale", .ranks = {1, 2}, .elements = F32, .uses = FORWARD},
    [ROLE_K_PAGE_DESCALE] = {.name = "k_page_descale", .ranks = {2, 2}, .elements = F32, .uses = FORWARD},
    [ROLE_V_PAGE_DESCALE] = {.name = "v_page_descale", .ranks = {2, 2}, .elements = F32, .uses = FORWARD},
    [ROLE_Q_TOKEN_DESCALE] = {.name = "q_token_descale", .ranks = {2, 3}, .elements = F32, .uses = FORWARD},
    [ROLE_K_TOKEN_DESCALE] = {.name = "k_token_descale", .ranks = {2, 3}, .elements = F32, .uses = FORWARD | APPEND},
    [ROLE_V_TOKEN_DESCALE] = {.name = "v_token_descale", .ranks = {2, 3}, .elements = F32, .uses = FORWARD | APPEND},
    [ROLE_Q_BLOCK_DESCALE] = {.name = "q_block_descale", .ranks = {2, 3}, .elements = F32, .uses = FORWARD},
    [ROLE_K_BLOCK_DESCALE] = {.name = "k_block_descale", .ranks = {2, 3}, .elements = F32, .uses = FORWARD},
    [ROLE_V_BLOCK_DESCALE] = {.name = "v_block_descale", .ranks = {2, 3}, .elements = F32, .uses = FORWARD},
    [ROLE_Q_BLOCK_OFFSETS] = {.name = "q_block_offsets", .ranks = {1, 1}, .elements = INDICES, .uses = FORWARD},
    [ROLE_KV_BLOCK_OFFSETS] = {.name = "kv_block_offsets", .ranks = {1, 1}, .elements = INDICES, .uses = FORWARD},
    [ROLE_LISTED_BLOCKS] = {.name = "listed_blocks", .ranks = {4, 4}, .elements = INDICES, .uses = PAIRED},
    [ROLE_LIST_LENS] = {.name = "list_lens", .ranks = {3, 3}, .elements = INDICES, .uses = PAIRED},
    [ROLE_FULL_BLOCKS] = {.name = "full_blocks", .ranks = {4, 4}, .elements = INDICES, .uses = PAIRED},
    [ROLE_FULL_LENS] = {.name = "full_lens", .ranks = {3, 3}, .elements = INDICES, .uses = PAIRED},
    [ROLE_BLOCK_LENS] = {.name = "block_lens", .ranks = {1, 2}, .elements = INDICES, .uses = PAIRED},
    [ROLE_SINKS] = {.name = "sinks", .ranks = {1, 1}, .elements = FLOATS, .uses = PAIRED | BACKWARD_GIVES},
    [ROLE_DROPOUT_STATE] = {.name = "dropout_state", .ranks = {1, 1}, .elements = INDICES, .uses = PAIRED},
    [ROLE_OUT] = {.name = "out", .ranks = {3, 4}, .elements = FLOATS, .uses = BACKWARD},
    [ROLE_OUT_RESIDUAL] = {.name = "out_residual", .ranks = {3, 4}, .elements = FLOATS, .uses = BACKWARD},
    [ROLE_OUT_GATE] = {.name = "out_gate", .ranks = {3, 4}, .elements = FLOATS, .uses = BACKWARD | BACKWARD_GIVES},
    [ROLE_LSE] = {.name = "lse", .ranks = {2, 4}, .elements = F32, .uses = BACKWARD},
    [ROLE_DOUT] = {.name = "dout", .ranks = {3, 4}, .elements = FLOATS, .uses = BACKWARD | RULE_BACK},
    [ROLE_DLSE] = {.name = "dlse", .ranks = {2, 3}, .elements = F32, .uses = BACKWARD},
    [ROLE_BIAS] = {.name = "bias", .ranks = {4, 4}, .elements = F32, .uses = BACKWARD_GIVES},
    [ROLE_WEIGHT] = {.name = "weight", .ranks = {1, 2}, .elements = FLOATS, .uses = ROWS_GIVE},
    [ROLE_PREFIX_WEIGHT] = {.name = "prefix_weight", .ranks = {1, 1}, .elements = FLOATS, .uses = ROWS_GIVE},
    [ROLE_Q] = {.name = "q", .ranks = {4, 4}, .elements = FLOATS, .uses = TRAINED},
    [ROLE_K] = {.name = "k", .ranks = {4, 4}, .elements = FLOATS, .uses = TRAINED | SCAN},
    [ROLE_V] = {.name = "v", .ranks = {4, 4}, .elements = FLOATS, .uses = TRAINED | SCAN},
    [ROLE_W] = {.name = "w", .ranks = {4, 4}, .elements = FLOATS, .uses = SCAN},
    [ROLE_G] = {.name = "g", .ranks = {3, 4}, .elements = FLOATS, .uses = TRAINED | SCAN},
    [ROLE_BETA] = {.name = "beta", .ranks = {3, 3}, .elements = FLOATS, .uses = TRAINED},
    [ROLE_SCALE] = {.name = "scale", .ranks = {0, 0}, .elements = F32, .uses = RULE | RULE_BACK},
    [ROLE_A_LOG] = {.name = "a_log", .ranks = {1, 1}, .elements = FLOATS, .uses = TRAINED},
    [ROLE_DT_BIAS] = {.name = "dt_bias", .ranks = {1, 2}, .elements = FLOATS, .uses = TRAINED},
    [ROLE_TOKEN_OFFSETS] = {.name = "token_offsets",
                            .ranks = {1, 1},
                            .elements = INDICES,
                            .uses = LINEAR | RULE_BACK | CONV},
    [ROLE_STATE] = {.name = "state", .ranks = {3, 4}, .elements = FLOATS, .uses = TRAINED | SCAN | CONV},
    [ROLE_READ_SLOTS] = {.name = "read_slots", .ranks = {1, 1}, .elements = INDICES, .uses = LINEAR | CONV},
    [ROLE_WRITE_SLOTS] = {.name = "write_slots", .ranks = {1, 2}, .elements = INDICES, .uses = LINEAR},
    [ROLE_FROM_ZERO] = {.name = "from_zero", .ranks = {1, 1}, .elements = FLAGS, .uses = LINEAR | RULE_BACK | CONV},
    [ROLE_PAD_SLOT] = {.name = "pad_slot", .ranks = {0, 0}, .elements = INDICES, .uses = LINEAR | CONV},
    [ROLE_GATE_FLOOR] = {.name = "gate_floor", .ranks = {0, 0}, .elements = F32, .uses = RULE | RULE_BACK},
    [ROLE_CHECKPOINT_OFFSETS] = {.name = "checkpoint_offsets", .ranks = {2, 2}, .elements = INDICES, .uses = RULE},
    [ROLE_CHECKPOINT_SLOTS] = {.name = "checkpoint_slots", .ranks = {2, 2}, .elements = INDICES, .uses = RULE},
    [ROLE_DFINAL_STATE] = {.name = "dfinal_state", .ranks = {4, 4}, .elements = FLOATS, .uses = RULE_BACK},
    [ROLE_X] = {.name = "x", .ranks = {3, 3}, .elements = FLOATS, .uses = CONV},
    [ROLE_TAPS] = {.name = "taps", .ranks = {2, 2}, .elements = FLOATS, .uses = CONV},
    [ROLE_TAP_BIAS] = {.name = "tap_bias", .ranks = {1, 1}, .elements = FLOATS, .uses = CONV},
    [ROLE_ACCEPTED] = {.name = "accepted", .ranks = {1, 1}, .elements = INDICES, .uses = CONV},
    [ROLE_K_SCALES] = {.name = "k_scales", .ranks = {1, 2}, .elements = F32, .uses = INDEXER},
    [ROLE_KEY_ENDS] = {.name = "key_ends", .ranks = {1, 2}, .elements = INDICES, .uses = INDEXER},
};

const char *role_name(Role role) { return roles[role].name; }

Role role_named(const char *name) {
  Role role = 0;
  while (role < ROLE_COUNT && strcmp(roles[role].name, name) != 0)
    role++;
  return role;
}

/* Counted back from the last value, which is -1. It is 0 if the list lacks the role. */
static int place_of(Op op, const char *list, Role role) {
  MlirAttribute names = attribute(op, list);
  for (int i = 0, count = names.ptr ? (int)mlirArrayAttrGetNumElements(names) : 0; i < count; i++)
    if (!strcmp(text_of(mlirArrayAttrGetElement(names, i)), roles[role].name))
      return i - count;
  return 0;
}

Val input_of(Op op, Role role) {
  int place = place_of(op, "roles", role);
  return place ? operand(op, operand_count(op) + place) : (Val){0};
}

Val gradient_of(Op op, Role role) {
  int place = place_of(op, "gradients", role);
  return place ? result(op, result_count(op) + place) : (Val){0};
}

int learned_index(Op op, Val input) {
  const char *name = op_is(definition(input), "attn.input") ? text_attribute(definition(input), "name") : "";
  for (int i = 0; i < role_count(op, "learned"); i++)
    if (!strcmp(list_text(op, "learned", i), name))
      return i;
  return -1;
}

/* ---- Verifying ---- */

static bool are(Type type, Elements elements) {
  switch (elements) {
  case INDICES: return is_integer(type, 32) || is_integer(type, 64);
  case FLAGS: return is_stored_bool(type);
  case FLOATS: return mlirTypeIsAFloat(type);
  default: return mlirTypeIsAF32(type);
  }
}

static const char *verify_value(Role role, Val value) {
  int rank = is_tile(value) ? rank_of(value) : 0, least = roles[role].ranks[0], most = roles[role].ranks[1];
  REQUIRE(rank >= least && rank <= most && is_tile(value) == (most > 0),
          least == most ? verify_fault("needs %s of rank %d", role_name(role), least)
                        : verify_fault("needs %s of rank %d to %d", role_name(role), least, most));
  REQUIRE(are(rank ? element_of(value) : type_of(value), roles[role].elements),
          verify_fault("needs %s as %s", role_name(role), element_names[roles[role].elements]));
  return NULL;
}

static const char *verify_list(Op op, const char *list, unsigned use, int spare, Val (*find)(Op, Role)) {
  int count = role_count(op, list);
  REQUIRE(count == spare, verify_fault("needs a name in `%s` for each further value: %d, not %d", list, spare, count));
  for (int i = 0; i < count; i++) {
    const char *name = list_text(op, list, i);
    Role role = role_named(name);
    REQUIRE(role < ROLE_COUNT && roles[role].uses & use, verify_fault("cannot have '%s' in `%s`", name, list));
    REQUIRE(place_of(op, list, role) == i - count, verify_fault("has '%s' twice in `%s`", name, list));
    VERIFY(verify_value(role, find(op, role)));
  }
  return NULL;
}

const char *verify_roles(Op op) {
  for (size_t i = 0; i < sizeof ops / sizeof *ops; i++) {
    if (op_is(op, ops[i].op) && ops[i].takes)
      VERIFY(verify_list(op, "roles", ops[i].takes, operand_count(op) - ops[i].fixed_operands, input_of));
    int fixed_results = ops[i].fixed_results - has(op, "v_in_k") + role_count(op, "learned");
    if (op_is(op, ops[i].op) && ops[i].gives)
      VERIFY(verify_list(op, "gradients", ops[i].gives, result_count(op) - fixed_results, gradient_of));
  }
  REQUIRE(has_input(op, ROLE_Q_OFFSETS) || !has_input(op, ROLE_KV_OFFSETS),
          "needs offsets for the queries if the keys have them");
  REQUIRE(has_input(op, ROLE_PAGE_OFFSETS) == has_input(op, ROLE_PAGE_LIST),
          "needs a page list and its offsets together");
  bool has_lists = has_input(op, ROLE_LISTED_BLOCKS);
  REQUIRE(has_lists == has(op, "q_block") && has_lists == has(op, "kv_block"),
          "needs listed blocks and both their sizes together");
  REQUIRE(has_lists || (!has_input(op, ROLE_LIST_LENS) && !has_input(op, ROLE_BLOCK_LENS)),
          "needs listed blocks if it has their lengths");
  REQUIRE(has_input(op, ROLE_FULL_BLOCKS) ? has_lists : !has_input(op, ROLE_FULL_LENS),
          "needs listed blocks beside full ones, and those beside their lengths");
  REQUIRE(!has(op, "mask_bits") || (has_input(op, ROLE_FULL_BLOCKS) && !has_input(op, ROLE_Q_OFFSETS)),
          "needs full blocks and no offsets for mask_bits");
  return NULL;
}
