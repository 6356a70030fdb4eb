/* Softmax attention: its tensors and the problems that it accepts. */
#include "lib/core/error.h"
#include "lib/ops/block_sparse.h"
#include "lib/ops/descales.h"
#include "lib/ops/kv_cache.h"
#include "lib/ops/latent.h"
#include "lib/ops/low_bit.h"
#include "lib/ops/steps.h"
#include "lib/ops/training.h"
#include "lib/text/typed_expr.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#define ANY_FLOAT (HALF_TYPES | F32_TYPE | FP8_TYPES)
#define ANY_QUERIES (ANY_FLOAT | DTYPE_BIT(ATTNC_I8))
#define ANY_KEYS (ANY_FLOAT | QUANTISED_TYPES)
#define BF16_TYPE DTYPE_BIT(ATTNC_BF16)
#define BOOL_TYPE DTYPE_BIT(ATTNC_BOOL)

enum { FOR_RULES = TENSOR_WHEN_NAMED | TENSOR_INDEXED, FOR_BACKWARD = TENSOR_WHEN_NAMED | TENSOR_OUTPUT };

static bool is_packed(const Request *request) {
  return request_operand(request, "cu_seqlens_q") || request_operand(request, "cu_seqlens_k");
}

static bool is_dense(const Request *request) { return !is_packed(request); }

static bool packs_keys(const Request *request) { return is_packed(request) && !is_cached(request); }
static bool has_seq_k(const Request *request) { return is_dense(request) && !uses_pages(request); }
static bool lacks_seq_k(const Request *request) { return !has_seq_k(request); }

/* A tensor that broadcasts to [B,H,Sq,Sk] may leave out its first axes. Packed or paged sequences have no Sk to match.
 */
#define PAIR_ROWS(name, types, usual, q, k, applies)                                                                   \
  {name, {"batch|1", "heads|1", q, k}, NULL, types, usual, FOR_RULES, applies},                                        \
      {name, {"heads|1", q, k}, NULL, types, usual, FOR_RULES, applies},                                               \
      {name, {q, k}, NULL, types, usual, FOR_RULES, applies}, {                                                        \
    name, {k}, NULL, types, usual, FOR_RULES, applies                                                                  \
  }

static const TensorRow tensor_rows[] = {
    {"q", {"batch", "seq_q", "heads", "head_dim"}, "seq_q", ANY_QUERIES, .applies = is_dense},
    {"q", {"total_q", "heads", "head_dim"}, "total_q", ANY_QUERIES, .applies = is_packed},
    {.next = cache_rows},
};

const TensorRow attention_rows[] = {
    {"k", {"batch", "seq_k", "kv_heads", "head_dim"}, "seq_k", ANY_KEYS, .applies = is_dense},
    {"k", {"total_k", "kv_heads", "head_dim"}, "total_k", ANY_KEYS, .applies = is_packed},
    {"v", {"batch", "seq_k", "kv_heads", "v_head_dim"}, "seq_k", ANY_KEYS, .applies = is_dense},
    {"v", {"total_k", "kv_heads", "v_head_dim"}, "total_k", ANY_KEYS, .applies = is_packed},
    {"out", {"batch", "seq_q", "heads", "v_head_dim"}, "seq_q", ANY_FLOAT, 0, TENSOR_OUTPUT, is_dense},
    {"out", {"total_q", "heads", "v_head_dim"}, "total_q", ANY_FLOAT, 0, TENSOR_OUTPUT, is_packed},
    {"lse", {"batch", "heads", "seq_q"}, NULL, F32_TYPE, ATTNC_F32, TENSOR_OUTPUT | TENSOR_OPTIONAL, is_dense},
    {"lse", {"heads", "total_q"}, NULL, F32_TYPE, ATTNC_F32, TENSOR_OUTPUT | TENSOR_OPTIONAL, is_packed},
    {"lse", {"batch", "heads", "seq_q", "2"}, NULL, F32_TYPE, ATTNC_F32, TENSOR_OUTPUT | TENSOR_OPTIONAL, is_dense},
    {"lse", {"heads", "total_q", "2"}, NULL, F32_TYPE, ATTNC_F32, TENSOR_OUTPUT | TENSOR_OPTIONAL, is_packed},
    {"out_residual", {"batch", "seq_q", "heads", "v_head_dim"}, "seq_q", BF16_TYPE, ATTNC_BF16, FOR_BACKWARD, is_dense},
    {"out_residual", {"total_q", "heads", "v_head_dim"}, "total_q", BF16_TYPE, ATTNC_BF16, FOR_BACKWARD, is_packed},
    {"cu_seqlens_q", {"batch+1"}, NULL, INDEX_TYPES, ATTNC_I32, .applies = is_packed},
    {"cu_seqlens_k", {"batch+1"}, NULL, INDEX_TYPES, ATTNC_I32, .applies = packs_keys},
    {"seqlens_q", {"batch"}, NULL, INDEX_TYPES, ATTNC_I32, TENSOR_WHEN_NAMED},
    {"seqlens_k", {"batch"}, NULL, INDEX_TYPES, ATTNC_I32, TENSOR_WHEN_NAMED},
    {"key_mask", {"batch|1", "seq_k"}, NULL, BOOL_TYPE, ATTNC_BOOL, FOR_RULES, has_seq_k},
    {"key_mask", {"batch|1", "*"}, NULL, BOOL_TYPE, ATTNC_BOOL, FOR_RULES, lacks_seq_k},
    PAIR_ROWS("mask", BOOL_TYPE, ATTNC_BOOL, "seq_q|1", "seq_k|1", has_seq_k),
    PAIR_ROWS("mask", BOOL_TYPE, ATTNC_BOOL, "*", "*", lacks_seq_k),
    PAIR_ROWS("bias", HALF_TYPES | F32_TYPE, 0, "seq_q|1", "seq_k|1", has_seq_k),
    PAIR_ROWS("bias", HALF_TYPES | F32_TYPE, 0, "*", "*", lacks_seq_k),
    {"alibi_slopes", {"heads"}, NULL, F32_TYPE, ATTNC_F32, FOR_RULES},
    {"alibi_slopes", {"batch|1", "heads"}, NULL, F32_TYPE, ATTNC_F32, FOR_RULES},
    {"dropout_state", {"2"}, NULL, DTYPE_BIT(ATTNC_I64), ATTNC_I64, TENSOR_WHEN_NAMED},
    {"sinks", {"heads"}, NULL, HALF_TYPES | F32_TYPE, ATTNC_F32, TENSOR_WHEN_NAMED},
    {.next = block_sparse_rows},
};

static attnc_status check_int8_queries(const Request *request, const Problem *problem, attnc_error *error) {
  const char *conflict = is_cached(request)                 ? "a KV cache"
                         : problem->v_in_k                  ? "v_in_k"
                         : problem->key_run                 ? "gathered keys"
                         : request->problem.batch_invariant ? "batch_invariant"
                                                            : NULL;
  if (conflict)
    return fail(error, ATTNC_UNSUPPORTED, "the dtype of q is i8, which is not offered with %s", conflict);
  attnc_dtype k = factor_dtype(problem, "k"), v = factor_dtype(problem, "v");
  if (k != ATTNC_I8 || !(DTYPE_BIT(v) & (HALF_TYPES | FP8_TYPES)))
    return fail(error, ATTNC_UNSUPPORTED, "q is i8, k is %s and v is %s, but k must then be i8, and v FP8 or 16 bits",
                attnc_dtype_name(k), attnc_dtype_name(v));
  return ATTNC_OK;
}

static attnc_status check_types(const Request *request, const Problem *problem, attnc_error *error) {
  attnc_dtype q = factor_dtype(problem, "q"), k = factor_dtype(problem, "k"),
              v = problem->v_in_k ? k : factor_dtype(problem, "v"), out = problem_tensor(problem, "out")->dtype;
  if (q == ATTNC_I8)
    TRY(check_int8_queries(request, problem, error));
  else if (v != k || (k != q && (!dtype_is_quantised(k) || dtype_is_quantised(q))))
    return fail(error, ATTNC_UNSUPPORTED,
                "q is %s, k is %s and v is %s, but they must have one dtype, or else q 16 bits and k and v 8",
                attnc_dtype_name(q), attnc_dtype_name(k), attnc_dtype_name(v));
  if (problem->rounding != ATTNC_ROUND_NEAREST_EVEN && q != ATTNC_BF16 && v != ATTNC_BF16 && out != ATTNC_BF16)
    return fail(error, ATTNC_INVALID, "round is %s, but it applies to bf16 alone, and no tensor is bf16",
                rounding_names[problem->rounding]);
  return ATTNC_OK;
}

/* So few keys for each query that a tile should span few positions. The window's size is only a hint here. */
static bool has_narrow_window(const Problem *problem) {
  enum { MOST_KEYS = 256 };
  const ScalarSpec *left = built_in_scalar(problem, "window_left"), *right = built_in_scalar(problem, "window_right");
  if (!left || dtype_is_quantised(problem_tensor(problem, "k")->dtype))
    return false;
  int64_t after = problem->causal ? 0 : right->integer;
  return left->integer >= 0 && after >= 0 && left->integer + after <= MOST_KEYS;
}

/* Decode: the queries of a KV head fit a small tile or two, and are not simply a very short sequence.
 * Short: even the smallest tiles give each compute unit at most one, or larger ones would be half empty.
 * Medium: the largest tiles would waste rows at the end of each head, or compute units in their last round. */
static SizeClass size_class(const Problem *problem, const Chip *chip) {
  enum { TILE_ROWS = 64, DECODE_TOKENS = 16, LONG_ROWS = 4096, LONG_ROUNDS = 12 };
  if (problem->batch_invariant || problem->key_run || problem->q_block_size)
    return SIZE_LONG;
  if (problem->v_in_k) /* its small tiles hold just one token */
    return problem->seq_q == 1 ? SIZE_DECODE : SIZE_LONG;
  if (problem->compute || problem_tensor(problem, "q")->dtype == ATTNC_I8) /* which pays only for long sequences */
    return SIZE_LONG;
  bool has_few_keys = !problem->has_cache && problem->seq_k && problem->seq_k <= TILE_ROWS;
  if (problem->seq_q == 1 || (problem->seq_q && problem->seq_q <= DECODE_TOKENS && !has_few_keys &&
                              problem->seq_q * (problem->heads / problem->kv_heads) <= TILE_ROWS))
    return SIZE_DECODE;
  if (problem->has_cache)
    return chip->has_narrow_class && has_narrow_window(problem) ? SIZE_NARROW : SIZE_LONG;
  if (!problem->seq_q)
    return SIZE_LONG;
  int64_t tiles_per_head = (problem->seq_q + TILE_ROWS - 1) / TILE_ROWS;
  double tiles = (double)tiles_per_head * problem->heads * (double)(problem->batch ? problem->batch : 1);
  if (tiles <= chip->units || problem->seq_q <= TILE_ROWS)
    return SIZE_SHORT;
  if (chip->has_narrow_class && has_narrow_window(problem))
    return SIZE_NARROW;
  bool is_long = problem->seq_q >= LONG_ROWS && tiles >= LONG_ROUNDS * chip->units;
  return chip->has_medium_class && !is_long ? SIZE_MEDIUM : SIZE_LONG;
}

static attnc_status add_checked(Problem *problem, ScalarSpec scalar, attnc_error *error) {
  problem_add_scalar(problem, scalar);
  return scalar_check(&scalar, scalar.is_integer ? (double)scalar.integer : scalar.real, error);
}

#define COUNT_SCALAR(field, lowest)                                                                                    \
  (ScalarSpec) { #field, true, .integer = given->field, lowest, INT32_MAX }

static attnc_status add_scalars(const attnc_problem *given, Problem *problem, attnc_error *error) {
  problem_add_scalar(problem,
                     (ScalarSpec){"scale", .real = given->has_scale ? given->scale : 1 / sqrt(problem->head_dim)});
  if (!given->has_window && (given->window_left || given->window_right))
    return fail(error, ATTNC_INVALID, "window_left or window_right is not zero, but has_window is not set");
  if (!given->has_window && given->sink_tokens)
    return fail(error, ATTNC_INVALID, "sink_tokens is %d, but there is no window to keep them visible outside of",
                given->sink_tokens);
  if (given->has_window) {
    TRY(add_checked(problem, COUNT_SCALAR(window_left, -1), error));
    TRY(add_checked(problem, COUNT_SCALAR(window_right, -1), error));
  }
  if (given->sink_tokens)
    TRY(add_checked(problem, COUNT_SCALAR(sink_tokens, 0), error));
  if (given->softcap != 0) /* the bounds keep it and its inverse well within f32 */
    TRY(add_checked(problem, (ScalarSpec){"softcap", .real = given->softcap, .least = 1e-30, .most = 1e30}, error));
  return ATTNC_OK;
}

/* Keeps the expression on one line, with single spaces, since it is part of the key. */
static attnc_status add_expression(Problem *problem, ExprUse kind, const char *source, char *kept, attnc_error *error) {
  if (!source)
    return ATTNC_OK;
  if (strnlen(source, MAX_EXPRESSION) == MAX_EXPRESSION)
    return fail(error, ATTNC_INVALID, "%s is longer than %d characters", kind == USE_MASK ? "mask" : "score",
                MAX_EXPRESSION - 1);
  TypedExpr *typed;
  TRY(typed_expr_parse(kind, source, problem, &typed, error));
  free(typed);
  static const char blanks[] = " \t\r\n";
  for (char *end = kept; *(source += strspn(source, blanks));) {
    size_t length = strcspn(source, blanks);
    end = mempcpy(end == kept ? end : stpcpy(end, " "), source, length);
    source += length;
  }
  return ATTNC_OK;
}

static attnc_status resolve_forward(const Request *request, Problem *problem, attnc_error *error) {
  const attnc_problem *given = &request->problem;
  if (problem->heads % problem->kv_heads)
    return fail(error, ATTNC_INVALID, "heads is %d, but must be a multiple of kv_heads, which is %d", problem->heads,
                problem->kv_heads);
  TRY(refuse_delta_options(request, error));
  TRY(refuse_indexer_options(request, error));
  TRY(resolve_gather(request, problem, error));
  TRY(add_keys_and_steps(problem, request, tensor_rows, error));
  TRY(check_types(request, problem, error));
  TRY(check_cache(request, problem, error));
  TRY(resolve_compute(request, problem, error));
  problem_add_ratio(problem, "heads", "kv_heads", problem->heads / problem->kv_heads);
  TRY(check_block_sparse(request, problem, error));
  TRY(add_scalars(given, problem, error));
  if (given->mask || built_in_tensor(problem, "key_mask") || built_in_tensor(problem, "mask") ||
      built_in_tensor(problem, "bias") || is_packed(request) || problem->has_cache || problem->q_block_size) {
    problem_add_scalar(problem, (ScalarSpec){"reuse_block_lists", true, .most = 1});
    problem_add_scalar(problem, (ScalarSpec){"only_block_lists", true, .most = 1});
  }
  TRY(problem_add_own(problem, request, error));
  TRY(add_expression(problem, USE_SCORE, given->score, problem->score, error));
  TRY(add_expression(problem, USE_MASK, given->mask, problem->mask, error));
  problem->causal = given->causal;
  problem->batch_invariant = given->batch_invariant;
  problem->size_class = size_class(problem, request->chip);
  return ATTNC_OK;
}

static attnc_status resolve(const Request *request, Problem *problem, attnc_error *error) {
  return resolve_training(request, problem, resolve_forward, error);
}

static void append_key(const Problem *problem, Text *key) {
  text_append(key, " group=%d", problem->heads / problem->kv_heads);
  if (problem->causal)
    text_append(key, " causal");
  if (problem->batch_invariant)
    text_append(key, " batch-invariant");
  if (problem->compute)
    text_append(key, " compute=%s", compute_names[problem->compute]);
  if (problem->q_block_size)
    text_append(key, " blocks=%dx%d", problem->q_block_size, problem->kv_block_size);
  if (problem->mask_bits)
    text_append(key, " mask-bits");
  append_descales_key(problem, key);
  append_steps_key(problem, key);
  append_latent_key(problem, key);
  static const char *const features[] = {"window_left", "sink_tokens", "softcap"};
  for (size_t i = 0; i < COUNT_OF(features); i++)
    if (built_in_scalar(problem, features[i]))
      text_append(key, " %s", features[i]);
  append_training_key(problem, key);
  if (*problem->score)
    text_append(key, " score={%s}", problem->score);
  if (*problem->mask)
    text_append(key, " mask={%s}", problem->mask);
}

const OpInfo attention_op = {resolve, append_key};
