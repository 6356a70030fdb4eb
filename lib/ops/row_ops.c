/* The ops that only work on rows: merge, quantise and append. */
#include "lib/core/error.h"
#include "lib/ops/latent.h"
#include "lib/ops/steps.h"

#define FLOATS (HALF_TYPES | F32_TYPE)

static bool has_rank(const Request *request, const char *tensor, int rank) {
  return request_names(request, tensor) && request_operand(request, tensor)->rank == rank;
}

/* ---- Merge ---- */

static bool is_stacked(const Request *request) {
  return request->problem.parts || request_names(request, "out_parts") || request_names(request, "lse_parts");
}

static bool is_packed_pair(const Request *request) { return !is_stacked(request) && has_rank(request, "out_a", 3); }
static bool is_batched(const Request *request) { return !is_packed_pair(request); }
static bool is_batched_pair(const Request *request) { return !is_stacked(request) && is_batched(request); }

#define RESULT_ROWS(out, lse, flags, lse_flags, batched)                                                               \
  {out, {"batch", "seq_q", "heads", "head_dim"}, "seq_q", FLOATS, 0, flags, batched},                                  \
      {out, {"total_q", "heads", "head_dim"}, "total_q", FLOATS, 0, flags, is_packed_pair},                            \
      {lse, {"batch", "heads", "seq_q"}, NULL, F32_TYPE, ATTNC_F32, (flags) | (lse_flags), batched},                   \
      {lse, {"batch", "heads", "seq_q", "2"}, NULL, F32_TYPE, ATTNC_F32, (flags) | (lse_flags), batched},              \
      {lse, {"heads", "total_q"}, NULL, F32_TYPE, ATTNC_F32, (flags) | (lse_flags), is_packed_pair}, {                 \
    lse, {"heads", "total_q", "2"}, NULL, F32_TYPE, ATTNC_F32, (flags) | (lse_flags), is_packed_pair                   \
  }

static const TensorRow merge_rows[] = {
    RESULT_ROWS("out_a", "lse_a", 0, 0, is_batched_pair),
    RESULT_ROWS("out_b", "lse_b", 0, 0, is_batched_pair),
    {"out_parts", {"parts", "batch", "seq_q", "heads", "head_dim"}, "seq_q", FLOATS, .applies = is_stacked},
    {"lse_parts", {"parts", "batch", "heads", "seq_q"}, NULL, F32_TYPE, ATTNC_F32, .applies = is_stacked},
    {"lse_parts", {"parts", "batch", "heads", "seq_q", "2"}, NULL, F32_TYPE, ATTNC_F32, .applies = is_stacked},
    RESULT_ROWS("out", "lse", TENSOR_OUTPUT, TENSOR_OPTIONAL, is_batched),
    {0},
};

static attnc_status resolve_merge(const Request *request, Problem *problem, attnc_error *error) {
  attnc_problem rest = request->problem;
  rest.rounding = rest.parts = 0;
  TRY(refuse_other_options(request, rest, error));
  if (request->problem.parts < 0)
    return fail(error, ATTNC_INVALID, "parts is %d, but must not be negative", request->problem.parts);
  TRY(check_head_size("head_dim", problem->head_dim, error));
  TRY(problem_add_tensors(problem, request, merge_rows, error));
  if (problem->rounding != ATTNC_ROUND_NEAREST_EVEN && problem_tensor(problem, "out")->dtype != ATTNC_BF16)
    return fail(error, ATTNC_INVALID, "round is %s, but it applies to bf16 alone, and out is not bf16",
                rounding_names[problem->rounding]);
  static const char *const parts[][2] = {{"out_a", "lse_a"}, {"out_b", "lse_b"}, {"out_parts", "lse_parts"}};
  for (size_t i = 0; i < COUNT_OF(parts); i++) {
    problem_allow_in_place(problem, "out", parts[i][0]);
    problem_allow_in_place(problem, "lse", parts[i][1]);
  }
  problem->parts = request->problem.parts;
  return ATTNC_OK;
}

static void append_nothing(const Problem *problem, Text *key) { (void)problem, (void)key; }

const OpInfo merge_op = {resolve_merge, append_nothing};

/* ---- Quantise ---- */

static bool is_packed(const Request *request) {
  return has_rank(request, "x", 3) || request_names(request, "cu_seqlens_q");
}
static bool is_dense(const Request *request) { return !is_packed(request); }
static bool is_fixed(const Request *request) { return request_names(request, "fixed_descale"); }
static bool is_found(const Request *request) { return !is_fixed(request); }

static bool is_per_head(const Request *request) {
  return has_rank(request, "descale", 2) || has_rank(request, "fixed_descale", 2);
}

static bool needs_offsets(const Request *request) { return is_packed(request) && is_per_head(request); }

static const TensorRow quantise_rows[] = {
    {"x", {"batch", "seq_q", "heads", "head_dim"}, "seq_q", FLOATS, .applies = is_dense},
    {"x", {"total_q", "heads", "head_dim"}, "total_q", FLOATS, .applies = is_packed},
    {"cu_seqlens_q", {"batch+1"}, NULL, INDEX_TYPES, ATTNC_I32, .applies = needs_offsets},
    {"fixed_descale", {"1"}, NULL, F32_TYPE, ATTNC_F32, .applies = is_fixed},
    {"fixed_descale", {"batch", "kv_heads"}, NULL, F32_TYPE, ATTNC_F32, .applies = is_fixed},
    {"out", {"batch", "seq_q", "heads", "head_dim"}, "seq_q", FP8_TYPES, ATTNC_FP8, TENSOR_OUTPUT, is_dense},
    {"out", {"total_q", "heads", "head_dim"}, "total_q", FP8_TYPES, ATTNC_FP8, TENSOR_OUTPUT, is_packed},
    {"descale", {"1"}, NULL, F32_TYPE, ATTNC_F32, TENSOR_OUTPUT, is_found},
    {"descale", {"batch", "kv_heads"}, NULL, F32_TYPE, ATTNC_F32, TENSOR_OUTPUT, is_found},
    {0},
};

static attnc_status resolve_quantise(const Request *request, Problem *problem, attnc_error *error) {
  attnc_problem rest = request->problem;
  rest.kv_heads = is_per_head(request) ? 0 : rest.kv_heads;
  TRY(refuse_other_options(request, rest, error));
  TRY(check_head_size("head_dim", problem->head_dim, error));
  if (problem->heads % problem->kv_heads)
    return fail(error, ATTNC_INVALID, "heads is %d, but must be a multiple of kv_heads, which is %d", problem->heads,
                problem->kv_heads);
  TRY(problem_add_tensors(problem, request, quantise_rows, error));
  if (needs_offsets(request))
    problem_add_scalar(problem, (ScalarSpec){"only_block_lists", true, .most = 1});
  if (is_per_head(request))
    problem_add_ratio(problem, "heads", "kv_heads", problem->heads / problem->kv_heads);
  return ATTNC_OK;
}

static void append_group(const Problem *problem, Text *key) {
  text_append(key, " group=%d", problem->heads / problem->kv_heads);
}

const OpInfo quantise_op = {resolve_quantise, append_group};

/* ---- Append ---- */

static bool is_quantised(const Request *request, const char *tensor) {
  const attnc_operand *operand = request_operand(request, tensor);
  return dtype_is_quantised(operand && operand->dtype ? operand->dtype : request->problem.dtype);
}

/* A quantised cache has just one kind of descale. */
#define DESCALE_TESTS(side)                                                                                            \
  static bool scales_##side##_tokens(const Request *request) {                                                         \
    return is_quantised(request, #side) && request_names(request, #side "_token_descale");                             \
  }                                                                                                                    \
  static bool scales_##side##_pages(const Request *request) {                                                          \
    return is_quantised(request, #side) && !scales_##side##_tokens(request) &&                                         \
           request_names(request, #side "_page_descale");                                                              \
  }                                                                                                                    \
  static bool scales_##side(const Request *request) {                                                                  \
    return is_quantised(request, #side) && !scales_##side##_tokens(request) && !scales_##side##_pages(request) &&      \
           !request->problem.k_format;                                                                                 \
  }

DESCALE_TESTS(k)
DESCALE_TESTS(v)

#define CACHE_TYPES (HALF_TYPES | QUANTISED_TYPES)

static const TensorRow append_rows[] = {
    {"k_new", {"total_q", "kv_heads", "head_dim"}, "total_q", FLOATS},
    {"v_new", {"total_q", "kv_heads", "v_head_dim"}, "total_q", FLOATS},
    {"k", {"pages", "page_size", "kv_heads", "head_dim"}, "page_size", CACHE_TYPES, 0, TENSOR_UPDATED},
    {"v", {"pages", "page_size", "kv_heads", "v_head_dim"}, "page_size", CACHE_TYPES, 0, TENSOR_UPDATED},
    {"slots", {"total_q"}, NULL, INDEX_TYPES, ATTNC_I64},
    {"k_positions", {"total_q"}, NULL, INDEX_TYPES, ATTNC_I64, .applies = has_rotary},
    {"k_descale", {"1"}, NULL, F32_TYPE, ATTNC_F32, .applies = scales_k},
    {"v_descale", {"1"}, NULL, F32_TYPE, ATTNC_F32, .applies = scales_v},
    {"k_page_descale", {"pages", "kv_heads"}, NULL, F32_TYPE, ATTNC_F32, .applies = scales_k_pages},
    {"v_page_descale", {"pages", "kv_heads"}, NULL, F32_TYPE, ATTNC_F32, .applies = scales_v_pages},
    {"k_token_descale", {"pages", "page_size", "kv_heads"}, NULL, F32_TYPE, ATTNC_F32, TENSOR_UPDATED, scales_k_tokens},
    {"v_token_descale", {"pages", "page_size", "kv_heads"}, NULL, F32_TYPE, ATTNC_F32, TENSOR_UPDATED, scales_v_tokens},
    {.next = key_step_rows},
};

static attnc_status resolve_append(const Request *request, Problem *problem, attnc_error *error) {
  attnc_problem rest = request->problem;
  rest.v_head_dim = rest.rotary = rest.rotary_dim = rest.qk_rmsnorm = rest.page_size = rest.v_in_k = rest.k_format = 0;
  rest.norm_eps = rest.norm_offset = rest.norm_across_heads = 0;
  TRY(refuse_other_options(request, rest, error));
  if (request->problem.page_size < 0)
    return fail(error, ATTNC_INVALID, "page_size is %d, but must be at least 1", request->problem.page_size);
  problem->page_size = request->problem.page_size;
  return add_keys_and_steps(problem, request, append_rows, error);
}

static void append_options(const Problem *problem, Text *key) {
  append_steps_key(problem, key);
  append_latent_key(problem, key);
}

const OpInfo append_op = {resolve_append, append_options};
