/* Linear attention, its gradients and its state scan: their tensors and the problems that they accept. */
#include "lib/core/error.h"
#include "lib/ops/pools.h"
#include "lib/ops/training.h"

#include <float.h>
#include <math.h>
#include <string.h>

#define FLOAT_TYPES (HALF_TYPES | F32_TYPE)

enum { MOST_DECODE_TOKENS = 8, LARGEST_HEAD = 256 };

const char *const beta_activation_names[] = {"none", "sigmoid", "double-sigmoid", NULL};
const char *const update_names[] = {"delta", "add", NULL};

/* ---- Tensors ---- */

static bool is_v_first(const Request *request) { return request->problem.state_v_first; }
static bool is_k_first(const Request *request) { return !is_v_first(request); }
static bool is_packed_v_first(const Request *request) { return has_token_offsets(request) && is_v_first(request); }
static bool is_packed_k_first(const Request *request) { return has_token_offsets(request) && is_k_first(request); }
static bool lacks_pool_v_first(const Request *request) { return !has_pool(request) && is_v_first(request); }
static bool lacks_pool_k_first(const Request *request) { return !has_pool(request) && is_k_first(request); }

static bool has_channel_gates(const Request *request) {
  const attnc_operand *g = request_operand(request, "g");
  return g && g->rank == 4;
}
static bool has_head_gates(const Request *request) { return !has_channel_gates(request); }

static bool is_rule(const Request *request) { return request->problem.op == ATTNC_OP_GATED_DELTA; }
static bool has_checkpoints(const Request *request) { return request_names(request, "checkpoint_offsets"); }
static bool pools_checkpoints(const Request *request) { return request_names(request, "checkpoint_slots"); }
static bool gives_checkpoints(const Request *request) {
  return has_checkpoints(request) && !pools_checkpoints(request);
}
static bool gives_k_first(const Request *request) { return gives_checkpoints(request) && is_k_first(request); }
static bool gives_v_first(const Request *request) { return gives_checkpoints(request) && is_v_first(request); }

static bool has_beta(const Request *request) {
  return request->problem.update == ATTNC_UPDATE_DELTA || request_names(request, "beta");
}
static bool has_dense_beta(const Request *request) { return has_beta(request) && lacks_token_offsets(request); }
static bool has_packed_beta(const Request *request) { return has_beta(request) && has_token_offsets(request); }

#define TYPED_TOKEN_ROWS(name, heads, size, types, usual, flags)                                                       \
  {name, {"batch", "seq_q", heads, size}, "seq_q", types, usual, flags, lacks_token_offsets}, {                        \
    name, {"1", "total_q", heads, size}, "total_q", types, usual, flags, has_token_offsets                             \
  }
#define TOKEN_ROWS(name, heads, size, types, flags) TYPED_TOKEN_ROWS(name, heads, size, types, 0, flags)
#define GATE_ROWS(name, usual, dense, packed)                                                                          \
  {name, {"batch", "seq_q", "v_heads"}, NULL, FLOAT_TYPES, usual, 0, dense}, {                                         \
    name, {"1", "total_q", "v_heads"}, NULL, FLOAT_TYPES, usual, 0, packed                                             \
  }
#define STATE_ROWS(name, types, usual, flags, k_first, v_first, ...)                                                   \
  {name, {__VA_ARGS__, "v_heads", "head_dim", "v_head_dim"}, "head_dim", types, usual, flags, k_first}, {              \
    name, {__VA_ARGS__, "v_heads", "v_head_dim", "head_dim"}, "v_head_dim", types, usual, flags, v_first               \
  }

static const TensorRow shared_rows[] = {
    {"cu_seqlens", {"batch+1"}, NULL, INDEX_TYPES, ATTNC_I32, TENSOR_WHEN_NAMED},
    GATE_ROWS("g", ATTNC_F32, lacks_token_offsets, has_token_offsets),
    STATE_ROWS("initial_state", FLOAT_TYPES, ATTNC_F32, TENSOR_WHEN_NAMED, is_k_first, is_v_first, "batch"),
    STATE_ROWS("final_state", FLOAT_TYPES, ATTNC_F32, TENSOR_OUTPUT | TENSOR_OPTIONAL, lacks_pool_k_first,
               lacks_pool_v_first, "batch"),
    STATE_ROWS("state_pool", FLOAT_TYPES, ATTNC_F32, TENSOR_OUTPUT | TENSOR_UPDATED | TENSOR_WHEN_NAMED, is_k_first,
               is_v_first, "pool_slots"),
    {"state_slots", {"batch"}, NULL, INDEX_TYPES, ATTNC_I32, .applies = has_pool},
    {"write_slots", {"batch"}, NULL, INDEX_TYPES, ATTNC_I32, TENSOR_WHEN_NAMED},
    {"write_slots", {"batch", "draft_tokens"}, NULL, INDEX_TYPES, ATTNC_I32, TENSOR_WHEN_NAMED},
    {"from_zero", {"batch"}, NULL, DTYPE_BIT(ATTNC_BOOL), ATTNC_BOOL, TENSOR_WHEN_NAMED},
    {"checkpoint_offsets", {"batch", "checkpoints"}, NULL, INDEX_TYPES, ATTNC_I32, TENSOR_WHEN_NAMED, is_rule},
    {"checkpoint_slots", {"batch", "checkpoints"}, NULL, INDEX_TYPES, ATTNC_I32, TENSOR_WHEN_NAMED, is_rule},
    STATE_ROWS("checkpoints", FLOAT_TYPES, ATTNC_F32, TENSOR_OUTPUT, gives_k_first, gives_v_first, "batch",
               "checkpoints"),
    {0},
};

static const TensorRow rule_rows[] = {
    TOKEN_ROWS("q", "heads", "head_dim", HALF_TYPES, 0),
    TOKEN_ROWS("k", "heads", "head_dim", HALF_TYPES, 0),
    TOKEN_ROWS("v", "v_heads", "v_head_dim", HALF_TYPES, 0),
    GATE_ROWS("beta", 0, has_dense_beta, has_packed_beta),
    {"A_log", {"v_heads"}, NULL, FLOAT_TYPES, ATTNC_F32, TENSOR_WHEN_NAMED},
    {"dt_bias", {"v_heads"}, NULL, FLOAT_TYPES, ATTNC_F32, TENSOR_WHEN_NAMED, has_head_gates},
    {"dt_bias", {"v_heads", "head_dim"}, NULL, FLOAT_TYPES, ATTNC_F32, TENSOR_WHEN_NAMED, has_channel_gates},
    TOKEN_ROWS("out", "v_heads", "v_head_dim", FLOAT_TYPES, TENSOR_OUTPUT),
    {.next = shared_rows},
};

static const TensorRow channel_gate_rows[] = {
    TYPED_TOKEN_ROWS("g", "v_heads", "head_dim", FLOAT_TYPES, ATTNC_F32, 0),
    {.next = rule_rows},
};

static const Gradient gradients[] = {
    {"dout", HALF_TYPES},
    {"dfinal_state", FLOAT_TYPES, TENSOR_WHEN_NAMED},
    {"dq", FLOAT_TYPES, TENSOR_OUTPUT},
    {"dk", FLOAT_TYPES, TENSOR_OUTPUT},
    {"dv", FLOAT_TYPES, TENSOR_OUTPUT},
    {"dg", FLOAT_TYPES, TENSOR_OUTPUT},
    {"dbeta", FLOAT_TYPES, TENSOR_OUTPUT},
    {"dinitial_state", FLOAT_TYPES, TENSOR_OUTPUT},
    {"dA_log", FLOAT_TYPES, TENSOR_OUTPUT},
    {"ddt_bias", FLOAT_TYPES, TENSOR_OUTPUT},
};

static const TensorRow scan_rows[] = {
    TOKEN_ROWS("k", "heads", "head_dim", HALF_TYPES, 0),
    TOKEN_ROWS("w", "v_heads", "head_dim", HALF_TYPES, 0),
    TOKEN_ROWS("u", "v_heads", "v_head_dim", HALF_TYPES, 0),
    TOKEN_ROWS("v_new", "v_heads", "v_head_dim", HALF_TYPES, TENSOR_OUTPUT),
    STATE_ROWS("snapshots", HALF_TYPES, 0, TENSOR_OUTPUT, is_packed_k_first, is_packed_v_first, "1", "chunks"),
    STATE_ROWS("snapshots", HALF_TYPES, 0, TENSOR_OUTPUT, is_k_first, is_v_first, "batch", "chunks"),
    {.next = shared_rows},
};

/* ---- Checks ---- */

attnc_status refuse_delta_options(const Request *request, attnc_error *error) {
  const attnc_problem *given = &request->problem;
  size_t first = offsetof(attnc_problem, v_heads), end = offsetof(attnc_problem, pad_slot) + sizeof(int32_t);
  Request plain = {.problem.op = given->op};
  attnc_problem rest = {.gate_floor = given->gate_floor,
                        .update = given->update,
                        .activation = given->activation,
                        .channels = given->channels,
                        .conv_width = given->conv_width};
  memcpy((char *)&rest + first, (const char *)given + first, end - first);
  return refuse_other_options(&plain, rest, error);
}

/* `rest` is the problem without the options that only one of the two ops takes. */
static attnc_status refuse_others(const Request *request, attnc_problem rest, attnc_error *error) {
  rest.rounding = rest.kv_heads = rest.v_head_dim = rest.v_heads = rest.tiled_heads = rest.state_v_first = 0;
  rest.has_pad_slot = rest.pad_slot = 0;
  return refuse_other_options(request, rest, error);
}

static attnc_status check_state_size(const char *field, int size, attnc_error *error) {
  if (size >= 1 && size <= LARGEST_HEAD)
    return ATTNC_OK;
  if (size == 0)
    return fail(error, ATTNC_INVALID, "%s is not set, but must be from 1 to %d", field, LARGEST_HEAD);
  return fail(error, size < 0 ? ATTNC_INVALID : ATTNC_UNSUPPORTED, "%s is %d, but the gated delta rule needs 1 to %d",
              field, size, LARGEST_HEAD);
}

static attnc_status resolve_sizes(const attnc_problem *given, Problem *problem, attnc_error *error) {
  if (given->v_heads < 0 || given->v_heads > MAX_EXTENT)
    return fail(error, ATTNC_INVALID, "v_heads is %d, but must be from 0 to %d", given->v_heads, MAX_EXTENT);
  if (problem->kv_heads != problem->heads)
    return fail(error, ATTNC_INVALID,
                "heads is %d and kv_heads is %d, but the gated delta rule's q and k have the same heads; v_heads "
                "counts those of v",
                problem->heads, problem->kv_heads);
  if (!given->heads && !given->kv_heads && given->v_heads)
    problem->heads = problem->kv_heads = given->v_heads;
  problem->v_heads = given->v_heads ? given->v_heads : problem->heads;
  if (problem->v_heads % problem->heads)
    return fail(error, ATTNC_INVALID, "v_heads is %d, but must be a multiple of heads, which is %d", problem->v_heads,
                problem->heads);
  if (given->seq_q && given->seq_k && given->seq_q != given->seq_k)
    return fail(error, ATTNC_INVALID, "seq_q and seq_k differ, but the gated delta rule has one length");
  problem->seq_q = problem->seq_k = given->seq_q ? given->seq_q : given->seq_k;
  TRY(check_state_size("head_dim", problem->head_dim, error));
  return check_state_size("v_head_dim", problem->v_head_dim, error);
}

static attnc_status check_needs(const Request *request, attnc_error *error) {
  static const char *const needs[][2] = {
      {"write_slots", "state_pool"}, {"checkpoint_slots", "state_pool"}, {"checkpoint_slots", "checkpoint_offsets"}};
  for (size_t i = 0; i < COUNT_OF(needs); i++)
    TRY(check_need(request, needs[i][0], needs[i][1], error));
  if (request->problem.gate_floor == 0)
    TRY(check_need(request, "dt_bias", "A_log", error));
  TRY(check_pool(request, error));
  bool has_initial = request_operand(request, "initial_state");
  if (has_pool(request) && (has_initial || request_operand(request, "final_state")))
    return fail(error, ATTNC_INVALID, "state_pool takes the place of initial_state and final_state: leave them out");
  if (request_operand(request, "from_zero") && !has_pool(request) && !has_initial)
    return fail(error, ATTNC_INVALID, "from_zero needs state_pool or initial_state");
  return ATTNC_OK;
}

/* `factors` are the three tensors that meet in products. */
static attnc_status check_types(const Problem *problem, const char *const factors[3], attnc_error *error) {
  const char *types[3];
  for (int i = 0; i < 3; i++)
    types[i] = attnc_dtype_name(problem_tensor(problem, factors[i])->dtype);
  if (types[0] != types[1] || types[0] != types[2])
    return fail(error, ATTNC_UNSUPPORTED, "%s is %s, %s is %s and %s is %s, but they must have one dtype", factors[0],
                types[0], factors[1], types[1], factors[2], types[2]);
  return ATTNC_OK;
}

static attnc_status check_rounding(const Problem *problem, attnc_error *error) {
  bool rounds = problem->rounding == ATTNC_ROUND_NEAREST_EVEN;
  for (int i = 0; i < problem->tensor_count; i++)
    rounds |= problem->tensors[i].is_output && problem->tensors[i].dtype == ATTNC_BF16;
  if (!rounds)
    return fail(error, ATTNC_INVALID, "round is %s, but it applies to bf16 results alone, and there are none",
                rounding_names[problem->rounding]);
  return ATTNC_OK;
}

/* ---- The two ops ---- */

static attnc_status resolve_shared(const Request *request, const TensorRow *rows, const char *const factors[3],
                                   Problem *problem, attnc_error *error) {
  const attnc_problem *given = &request->problem;
  TRY(resolve_sizes(given, problem, error));
  TRY(check_needs(request, error));
  TRY(problem_add_tensors(problem, request, rows, error));
  TRY(check_types(problem, factors, error));
  problem_allow_in_place(problem, "final_state", "initial_state"); /* as a pool's slot is both */
  problem_add_ratio(problem, "v_heads", "heads", problem->v_heads / problem->heads);
  add_pool_scalars(request, problem);
  problem->delta = (DeltaOptions){given->tiled_heads && problem->v_heads > problem->heads,
                                  given->qk_l2norm,
                                  given->state_v_first,
                                  given->g_base2,
                                  given->beta_activation,
                                  given->update};
  return ATTNC_OK;
}

static bool writes_each_token(const Problem *problem) {
  const TensorSpec *slots = problem_tensor(problem, "write_slots");
  return slots && slots->rank == 2;
}

static attnc_status check_activations(const Request *request, attnc_error *error) {
  const attnc_problem *given = &request->problem;
  if (given->beta_activation < ATTNC_BETA_NONE || given->beta_activation > ATTNC_BETA_DOUBLE_SIGMOID)
    return fail(error, ATTNC_INVALID,
                "beta_activation is %d, but must be the constant for none, sigmoid or double-sigmoid",
                given->beta_activation);
  if (given->beta_activation && !has_beta(request))
    return fail(error, ATTNC_INVALID,
                "beta_activation is set, but with update = add there is no beta unless it is named");
  const attnc_operand *g = request_operand(request, "g");
  if (g && g->rank && g->rank != 3 && g->rank != 4)
    return fail(error, ATTNC_INVALID, "the rank of g is %d, but must be 3 or 4", g->rank);
  return ATTNC_OK;
}

static attnc_status resolve_forward(const Request *request, Problem *problem, attnc_error *error) {
  const attnc_problem *given = &request->problem;
  attnc_problem rest = *given;
  rest.scale = rest.gate_floor = 0;
  rest.has_scale = rest.qk_l2norm = rest.beta_activation = rest.update = rest.backward = rest.deterministic = 0;
  TRY(refuse_others(request, rest, error));
  TRY(check_activations(request, error));
  const TensorRow *rows = has_channel_gates(request) ? channel_gate_rows : rule_rows;
  TRY(resolve_shared(request, rows, (const char *[]){"q", "k", "v"}, problem, error));
  problem_add_scalar(problem,
                     (ScalarSpec){"scale", .real = given->has_scale ? given->scale : 1 / sqrt(problem->head_dim)});
  if (given->gate_floor != 0) {
    ScalarSpec floor = {"gate_floor", .real = given->gate_floor, .least = -FLT_MAX};
    TRY(scalar_check(&floor, floor.real, error));
    problem_add_scalar(problem, floor);
  }
  if (has_checkpoints(request) && writes_each_token(problem))
    return fail(error, ATTNC_INVALID,
                "write_slots of rank 2 gives a state for each token: leave checkpoint_offsets out");
  bool is_decode = problem->seq_q && problem->seq_q <= MOST_DECODE_TOKENS && !has_checkpoints(request);
  problem->size_class = is_decode || writes_each_token(problem) ? SIZE_SHORT : SIZE_LONG;
  return ATTNC_OK;
}

static bool is_rule_gradient(const char *name) {
  for (size_t i = 0; i < COUNT_OF(gradients); i++)
    if (same_word(name, gradients[i].name))
      return true;
  return false;
}

static void remove_tensor(Problem *problem, const char *name) {
  TensorSpec *tensor = (TensorSpec *)problem_tensor(problem, name);
  memmove(tensor, tensor + 1, sizeof *tensor * (size_t)(problem->tensors + --problem->tensor_count - tensor));
}

/* The way back needs neither result. Without `backward`, a dfinal_state that is named alone is the only seed. */
static attnc_status add_gradients(const Request *request, Problem *problem, attnc_error *error) {
  for (const char *const *name = (const char *[]){"state_pool", "checkpoint_offsets", NULL}; *name; name++)
    if (request_names(request, *name))
      return fail(error, ATTNC_UNSUPPORTED, "backward is not offered with %s", *name);
  if (request_names(request, "out") || request_names(request, "final_state"))
    return fail(error, ATTNC_INVALID,
                "the gated delta rule's gradients need neither out nor final_state: leave them out");
  problem->backward = problem->deterministic = true;
  problem->size_class = SIZE_LONG;
  TensorSpec *out = (TensorSpec *)problem_tensor(problem, "out"),
             *state = (TensorSpec *)problem_tensor(problem, "final_state");
  out->dtype = problem_tensor(problem, "v")->dtype;
  state->optional = false;
  state->may_replace = 0;
  bool has_dout =
      request->problem.backward || request_names(request, "dout") || !request_names(request, "dfinal_state");
  for (size_t i = !has_dout; i < COUNT_OF(gradients); i++)
    TRY(add_gradient(request, &gradients[i], problem, error));
  remove_tensor(problem, "out");
  remove_tensor(problem, "final_state");
  return ATTNC_OK;
}

static attnc_status resolve_rule(const Request *request, Problem *problem, attnc_error *error) {
  Request forward = *request;
  forward.problem.operand_count = 0;
  for (const attnc_operand *operand = request->operands; operand < request->operands + request->problem.operand_count;
       operand++)
    if (operand->kind != ATTNC_OPERAND_BUILT_IN || !is_rule_gradient(operand->name))
      forward.operands[forward.problem.operand_count++] = *operand;
  TRY(resolve_forward(&forward, problem, error));
  if (request->problem.backward || forward.problem.operand_count < request->problem.operand_count)
    TRY(add_gradients(request, problem, error));
  return check_rounding(problem, error);
}

static attnc_status resolve_scan(const Request *request, Problem *problem, attnc_error *error) {
  attnc_problem rest = request->problem;
  rest.g_base2 = 0;
  TRY(refuse_others(request, rest, error));
  TRY(resolve_shared(request, scan_rows, (const char *[]){"k", "w", "u"}, problem, error));
  if (writes_each_token(problem))
    return fail(error, ATTNC_INVALID, "write_slots has rank 2, but the scan has no state for each token");
  problem->chunks = (ExtentChunks){SNAPSHOT_TOKENS, problem_extent(problem, "chunks"),
                                   problem_extent(problem, has_token_offsets(request) ? "total_q" : "seq_q"),
                                   has_token_offsets(request) ? problem_extent(problem, "batch") : -1};
  return check_rounding(problem, error);
}

static void append_key(const Problem *problem, Text *key) {
  const DeltaOptions *delta = &problem->delta;
  text_append(key, " group=%d%s%s%s%s", problem->v_heads / problem->heads, delta->tiled_heads ? " tiled-heads" : "",
              delta->qk_l2norm ? " qk-l2norm" : "", delta->state_v_first ? " state-v-first" : "",
              delta->g_base2 ? " g-base2" : "");
  if (delta->beta_activation)
    text_append(key, " beta-activation=%s", beta_activation_names[delta->beta_activation]);
  text_append(key, "%s%s%s", delta->update ? " update=add" : "",
              built_in_scalar(problem, "gate_floor") ? " gate-floor" : "", problem->backward ? " backward" : "");
}

const OpInfo gated_delta_op = {resolve_rule, append_key};
const OpInfo gated_delta_scan_op = {resolve_scan, append_key};
