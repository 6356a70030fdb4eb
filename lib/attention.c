/* Softmax attention: its tensors and the problems that it accepts. */
#include "lib/error.h"
#include "lib/op.h"

#include <math.h>

static const TensorRow tensor_rows[] = {
    {"q", {"batch", "seq_q", "heads", "head_dim"}, "seq_q", HALF_TYPES},
    {"k", {"batch", "seq_k", "kv_heads", "head_dim"}, "seq_k", HALF_TYPES},
    {"v", {"batch", "seq_k", "kv_heads", "v_head_dim"}, "seq_k", HALF_TYPES},
    {"out", {"batch", "seq_q", "heads", "v_head_dim"}, "seq_q", HALF_TYPES | F32_TYPE, .flags = TENSOR_OUTPUT},
    {"lse", {"batch", "heads", "seq_q"}, NULL, F32_TYPE, ATTNC_F32, TENSOR_OUTPUT | TENSOR_OPTIONAL},
    {0},
};

static attnc_status check_head_size(const char *field, int size, attnc_error *error) {
  if (size == 64 || size == 128 || size == 256)
    return ATTNC_OK;
  if (size == 0)
    return fail(error, ATTNC_INVALID, "%s is not set, but must be 64, 128 or 256", field);
  return fail(error, size < 0 ? ATTNC_INVALID : ATTNC_UNSUPPORTED, "%s is %d, but must be 64, 128 or 256", field, size);
}

static attnc_status check_types(const Problem *problem, attnc_error *error) {
  attnc_dtype q = problem_tensor(problem, "q")->dtype, k = problem_tensor(problem, "k")->dtype,
              v = problem_tensor(problem, "v")->dtype, out = problem_tensor(problem, "out")->dtype;
  if (k != q || v != q)
    return fail(error, ATTNC_UNSUPPORTED, "q is %s, k is %s and v is %s, but they must have one dtype",
                attnc_dtype_name(q), attnc_dtype_name(k), attnc_dtype_name(v));
  if (problem->rounding != ATTNC_ROUND_NEAREST_EVEN && q != ATTNC_BF16 && out != ATTNC_BF16)
    return fail(error, ATTNC_INVALID, "round is %s, but it applies to bf16 alone, and no tensor is bf16",
                rounding_names[problem->rounding]);
  return ATTNC_OK;
}

/* Short: even the smallest tiles give each compute unit at most one, or larger ones would be half empty. */
static SizeClass size_class(const Problem *problem, int units) {
  enum { TILE_ROWS = 64 };
  if (!problem->seq_q)
    return SIZE_LONG;
  int64_t tiles_per_head = (problem->seq_q + TILE_ROWS - 1) / TILE_ROWS;
  double tiles = (double)tiles_per_head * problem->heads * (double)(problem->batch ? problem->batch : 1);
  return tiles <= units || problem->seq_q <= TILE_ROWS ? SIZE_SHORT : SIZE_LONG;
}

static attnc_status resolve(const Request *request, Problem *problem, attnc_error *error) {
  const attnc_problem *given = &request->problem;
  if (problem->heads % problem->kv_heads)
    return fail(error, ATTNC_INVALID, "heads is %d, but must be a multiple of kv_heads, which is %d", problem->heads,
                problem->kv_heads);
  TRY(check_head_size("head_dim", problem->head_dim, error));
  TRY(check_head_size("v_head_dim", problem->v_head_dim, error));
  TRY(problem_add_tensors(problem, request, tensor_rows, error));
  TRY(check_types(problem, error));
  problem_add_ratio(problem, "heads", "kv_heads", problem->heads / problem->kv_heads);
  problem_add_scalar(problem,
                     (ScalarSpec){"scale", .real = given->has_scale ? given->scale : 1 / sqrt(problem->head_dim)});
  problem->causal = given->causal;
  problem->size_class = size_class(problem, request->target_units);
  return ATTNC_OK;
}

static void append_key(const Problem *problem, Text *key) {
  text_append(key, " group=%d", problem->heads / problem->kv_heads);
  if (problem->causal)
    text_append(key, " causal");
}

const Op attention_op = {resolve, append_key};
