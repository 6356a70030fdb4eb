#include "lib/ops/block_sparse.h"

#include "lib/core/error.h"
#include "lib/ops/descales.h"

enum { USUAL_BLOCK = 128, BLOCK_STEP = 16, WORD_BITS = 32, LARGEST_BLOCK = 1 << 16 };

static bool has_full_blocks(const Request *request) {
  return request_names(request, "full_block_indices") || request_names(request, "full_block_counts") ||
         request->problem.mask_bits;
}

static bool is_block_sparse(const Request *request) {
  return request->problem.q_block_size || request->problem.kv_block_size ||
         request_names(request, "kv_block_indices") || request_names(request, "kv_block_counts") ||
         request_names(request, "kv_block_lens") || has_full_blocks(request);
}

#define INDEX_ROW(name, flags, ...) {name, {__VA_ARGS__}, NULL, INDEX_TYPES, ATTNC_I32, flags, is_block_sparse}

const TensorRow block_sparse_rows[] = {
    INDEX_ROW("kv_block_indices", 0, "batch|1", "list_heads", "q_blocks", "list_length"),
    INDEX_ROW("kv_block_counts", TENSOR_WHEN_NAMED, "batch|1", "list_heads|1", "q_blocks"),
    {"full_block_indices",
     {"batch|1", "list_heads", "q_blocks", "full_length"},
     NULL,
     INDEX_TYPES,
     ATTNC_I32,
     0,
     has_full_blocks},
    INDEX_ROW("full_block_counts", TENSOR_WHEN_NAMED, "batch|1", "list_heads|1", "q_blocks"),
    INDEX_ROW("kv_block_lens", TENSOR_WHEN_NAMED | TENSOR_INDEXED, "kv_blocks"),
    INDEX_ROW("kv_block_lens", TENSOR_WHEN_NAMED | TENSOR_INDEXED, "batch|1", "kv_blocks"),
    {.next = descale_rows},
};

static attnc_status check_block_size(const char *field, int size, attnc_error *error) {
  if (size >= BLOCK_STEP && size <= LARGEST_BLOCK && size % BLOCK_STEP == 0)
    return ATTNC_OK;
  return fail(error, size < 0 ? ATTNC_INVALID : ATTNC_UNSUPPORTED,
              "%s is %d, but must be a multiple of %d from %d to %d", field, size, BLOCK_STEP, BLOCK_STEP,
              LARGEST_BLOCK);
}

/* It would be unclear whether any other mask holds in a full block. */
static attnc_status refuse_other_masks(const Request *request, const Problem *problem, attnc_error *error) {
  static const char *const tensors[] = {"key_mask", "mask", "bias", "kv_block_lens"};
  const char *other = request->problem.causal ? "causal" : request->problem.has_window ? "window" : NULL;
  for (size_t i = 0; i < COUNT_OF(tensors); i++)
    other = built_in_tensor(problem, tensors[i]) ? tensors[i] : other;
  if (other)
    return fail(error, ATTNC_UNSUPPORTED, "full_block_indices is not offered with %s: write that in an expression",
                other);
  return ATTNC_OK;
}

attnc_status check_block_sparse(const Request *request, Problem *problem, attnc_error *error) {
  if (!is_block_sparse(request))
    return ATTNC_OK;
  const char *feature = problem->key_run     ? "gathered keys"
                        : problem->v_in_k    ? "v_in_k"
                        : problem->has_cache ? "a KV cache, paged or not"
                                             : NULL;
  if (feature)
    return fail(error, ATTNC_UNSUPPORTED, "kv_block_indices is not offered with %s", feature);
  if (has_full_blocks(request))
    TRY(refuse_other_masks(request, problem, error));
  const attnc_problem *given = &request->problem;
  problem->q_block_size = given->q_block_size ? given->q_block_size : given->kv_block_size;
  problem->q_block_size = problem->q_block_size ? problem->q_block_size : USUAL_BLOCK;
  problem->kv_block_size = given->kv_block_size ? given->kv_block_size : problem->q_block_size;
  if (given->kv_block_size)
    TRY(check_block_size("kv_block_size", problem->kv_block_size, error));
  TRY(check_block_size("q_block_size", problem->q_block_size, error));
  problem->mask_bits = given->mask_bits;
  if (problem->mask_bits && (built_in_tensor(problem, "cu_seqlens_q") || problem->q_block_size % WORD_BITS ||
                             problem->kv_block_size % WORD_BITS))
    return fail(error, ATTNC_UNSUPPORTED, "mask_bits needs a batch that is not packed, and blocks in multiples of %d",
                WORD_BITS);
  problem_add_ratio(problem, "heads", "list_heads", ANY_FACTOR);
  problem_count_blocks(problem, "seq_q", "q_blocks", problem->q_block_size);
  problem_count_blocks(problem, "seq_k", "kv_blocks", problem->kv_block_size);
  return ATTNC_OK;
}
