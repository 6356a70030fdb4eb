#include "lib/ops/kv_cache.h"

#include "lib/core/error.h"
#include "lib/ops/descales.h"
#include "lib/ops/latent.h"
#include "lib/ops/steps.h"

#include <string.h>

#define STORED_TYPES (HALF_TYPES | QUANTISED_TYPES)

static bool has_page_list(const Request *request) {
  return request_names(request, "kv_indptr") || request_names(request, "kv_page_indices") ||
         request_names(request, "kv_last_page_lens");
}

bool uses_pages(const Request *request) {
  return request->problem.page_size || request_names(request, "block_table") || has_page_list(request) ||
         lists_slots(request);
}

bool appends(const Request *request) {
  return request->problem.append || request_names(request, "k_new") || request_names(request, "v_new");
}

bool is_cached(const Request *request) {
  return appends(request) || uses_pages(request) || request_names(request, "cache_seqlens") ||
         request_names(request, "cache_batch_idx");
}

static bool has_table(const Request *request) {
  return uses_pages(request) && !has_page_list(request) && !lists_slots(request);
}
static bool is_contiguous(const Request *request) { return is_cached(request) && !uses_pages(request); }
bool picks_rows(const Request *request) { return is_contiguous(request) && request_names(request, "cache_batch_idx"); }

/* A page list tells the lengths by itself, to a whole page or with kv_last_page_lens. */
static bool needs_lengths(const Request *request) {
  return is_cached(request) && !has_page_list(request) && !lists_slots(request);
}
static bool allows_lengths(const Request *request) {
  return is_cached(request) && !request_names(request, "kv_last_page_lens");
}

const TensorRow cache_rows[] = {
    {"k", {"pages", "page_size", "kv_heads", "head_dim"}, "page_size", STORED_TYPES, .applies = uses_pages},
    {"v", {"pages", "page_size", "kv_heads", "v_head_dim"}, "page_size", STORED_TYPES, .applies = uses_pages},
    {"k", {"cache_batch", "seq_k", "kv_heads", "head_dim"}, "seq_k", STORED_TYPES, .applies = picks_rows},
    {"v", {"cache_batch", "seq_k", "kv_heads", "v_head_dim"}, "seq_k", STORED_TYPES, .applies = picks_rows},
    {"k", {"batch", "seq_k", "kv_heads", "head_dim"}, "seq_k", STORED_TYPES, .applies = is_contiguous},
    {"v", {"batch", "seq_k", "kv_heads", "v_head_dim"}, "seq_k", STORED_TYPES, .applies = is_contiguous},
    {"cache_batch_idx", {"batch"}, NULL, INDEX_TYPES, ATTNC_I32, .applies = picks_rows},
    {"block_table", {"batch", "max_pages"}, NULL, INDEX_TYPES, ATTNC_I32, .applies = has_table},
    {"kv_indptr", {"batch+1"}, NULL, INDEX_TYPES, ATTNC_I32, .applies = has_page_list},
    {"kv_page_indices", {"listed_pages"}, NULL, INDEX_TYPES, ATTNC_I32, .applies = has_page_list},
    {"kv_last_page_lens", {"batch"}, NULL, INDEX_TYPES, ATTNC_I32, TENSOR_WHEN_NAMED, has_page_list},
    {"cache_seqlens", {"batch"}, NULL, INDEX_TYPES, ATTNC_I32, .applies = needs_lengths},
    {"cache_seqlens", {"batch"}, NULL, INDEX_TYPES, ATTNC_I32, TENSOR_WHEN_NAMED, allows_lengths},
    {.next = attention_rows},
};

static bool is_quantised(const Problem *problem, const char *tensor) {
  return dtype_is_quantised(built_in_tensor(problem, tensor)->dtype);
}

static attnc_status check_steps(const Request *request, const Problem *problem, attnc_error *error) {
  bool turns_keys = !is_cached(request) && (problem->rotary || built_in_tensor(problem, "k_norm_weight"));
  bool turns_queries = problem->rotary || built_in_tensor(problem, "q_norm_weight");
  if ((turns_keys && is_quantised(problem, "k")) || (turns_queries && is_quantised(problem, "q")))
    return fail(error, ATTNC_UNSUPPORTED, "a norm or rotary step cannot take FP8 or int8: apply it before quantising");
  return ATTNC_OK;
}

attnc_status check_cache(const Request *request, Problem *problem, attnc_error *error) {
  if (request->problem.page_size < 0)
    return fail(error, ATTNC_INVALID, "page_size is %d, but must be at least 1", request->problem.page_size);
  problem->page_size = request->problem.page_size;
  problem->has_cache = is_cached(request);
  if (problem->has_cache && built_in_tensor(problem, "seqlens_k"))
    return fail(error, ATTNC_INVALID, "seqlens_k does not go with a cache, whose lengths are cache_seqlens");
  for (const char *const *name = (const char *[]){"k_norm_weight", "k_positions", NULL}; *name; name++)
    if (problem->has_cache && !appends(request) && built_in_tensor(problem, *name))
      return fail(error, ATTNC_INVALID,
                  "%s does not go with a cache, whose keys are used as stored, unless k_new is given", *name);
  TRY(resolve_descales(request, problem, error));
  return check_steps(request, problem, error);
}
