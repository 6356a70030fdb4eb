#include "lib/ops/descales.h"

#include "lib/core/error.h"
#include "lib/ops/kv_cache.h"
#include "lib/ops/latent.h"

#include <stdio.h>

static bool packs_queries(const Request *request) {
  return request_names(request, "cu_seqlens_q") || request_names(request, "cu_seqlens_k");
}
static bool batches_queries(const Request *request) { return !packs_queries(request); }
static bool packs_keys(const Request *request) { return packs_queries(request) && !is_cached(request); }
static bool batches_keys(const Request *request) {
  return !packs_keys(request) && !uses_pages(request) && !picks_rows(request);
}

static bool packs_query_blocks(const Request *request) {
  return packs_queries(request) && request_names(request, "q_block_descale");
}
static bool packs_key_blocks(const Request *request) {
  return packs_keys(request) &&
         (request_names(request, "k_block_descale") || request_names(request, "v_block_descale"));
}

#define ROW(name, applies, ...) {name, {__VA_ARGS__}, NULL, F32_TYPE, ATTNC_F32, TENSOR_WHEN_NAMED, applies}
#define SEQUENCE_ROWS(name) ROW(name, NULL, "1"), ROW(name, NULL, "batch", "kv_heads")
#define TOKEN_ROWS(name)                                                                                               \
  ROW(name, uses_pages, "pages", "page_size", "kv_heads"), ROW(name, picks_rows, "cache_batch", "seq_k", "kv_heads"),  \
      ROW(name, batches_keys, "batch", "seq_k", "kv_heads"), ROW(name, packs_keys, "total_k", "kv_heads")
#define BLOCK_ROWS(name)                                                                                               \
  ROW(name, picks_rows, "cache_batch", "kv_heads", "kv_descale_blocks"),                                               \
      ROW(name, batches_keys, "batch", "kv_heads", "kv_descale_blocks"),                                               \
      ROW(name, packs_keys, "kv_heads", "kv_descale_blocks")

const TensorRow descale_rows[] = {
    SEQUENCE_ROWS("q_descale"),
    SEQUENCE_ROWS("k_descale"),
    SEQUENCE_ROWS("v_descale"),
    SEQUENCE_ROWS("out_descale"),
    ROW("k_page_descale", uses_pages, "pages", "kv_heads"),
    ROW("v_page_descale", uses_pages, "pages", "kv_heads"),
    ROW("q_token_descale", batches_queries, "batch", "seq_q", "heads"),
    ROW("q_token_descale", packs_queries, "total_q", "heads"),
    TOKEN_ROWS("k_token_descale"),
    TOKEN_ROWS("v_token_descale"),
    ROW("q_block_descale", batches_queries, "batch", "heads", "q_descale_blocks"),
    ROW("q_block_descale", packs_queries, "heads", "q_descale_blocks"),
    BLOCK_ROWS("k_block_descale"),
    BLOCK_ROWS("v_block_descale"),
    {"cu_blocks_q", {"batch+1"}, NULL, INDEX_TYPES, ATTNC_I32, .applies = packs_query_blocks},
    {"cu_blocks_k", {"batch+1"}, NULL, INDEX_TYPES, ATTNC_I32, .applies = packs_key_blocks},
    {.next = latent_rows},
};

static const TensorSpec *descale_of_kind(const Problem *problem, const char *tensor, DescaleKind kind) {
  static const char *const infixes[] = {
      [PER_SEQUENCE] = "", [PER_PAGE] = "page_", [PER_TOKEN] = "token_", [PER_BLOCK] = "block_"};
  char name[MAX_NAME];
  snprintf(name, sizeof name, "%s_%sdescale", tensor, infixes[kind]);
  return built_in_tensor(problem, name);
}

const TensorSpec *descale_of(const Problem *problem, char side, DescaleKind *kind) {
  for (*kind = PER_SEQUENCE; *kind < DESCALE_KINDS; ++*kind) {
    const TensorSpec *descale = descale_of_kind(problem, (char[]){side, '\0'}, *kind);
    if (descale)
      return descale;
  }
  return NULL;
}

static attnc_status check_descales_of(const Request *request, const Problem *problem, const char *tensor,
                                      attnc_error *error) {
  const TensorSpec *earlier = NULL;
  bool is_of_keys = *tensor == 'k' || *tensor == 'v';
  for (DescaleKind kind = PER_SEQUENCE; kind < DESCALE_KINDS; kind++) {
    const TensorSpec *descale = descale_of_kind(problem, tensor, kind);
    if (!descale)
      continue;
    if (!dtype_is_quantised(built_in_tensor(problem, tensor)->dtype))
      return fail(error, ATTNC_INVALID, "%s is given, but %s is not FP8 or int8", descale->name, tensor);
    if (earlier)
      return fail(error, ATTNC_INVALID, "%s and %s are both given, but only one may be", descale->name, earlier->name);
    if (kind != PER_SEQUENCE && request->problem.compute)
      return fail(error, ATTNC_UNSUPPORTED, "%s is not offered with compute", descale->name);
    if (is_of_keys && kind != PER_SEQUENCE && problem->key_run)
      return fail(error, ATTNC_UNSUPPORTED, "%s is not offered with gathered keys", descale->name);
    if (is_of_keys && kind == PER_BLOCK && appends(request))
      return fail(error, ATTNC_UNSUPPORTED, "%s is not offered with append: use %s_token_descale", descale->name,
                  tensor);
    earlier = descale;
  }
  return ATTNC_OK;
}

static attnc_status check_block_size(Problem *problem, bool of_keys, int size, attnc_error *error) {
  static const struct {
    const char *field, *tensors, *length, *blocks;
  } sides[] = {{"q_descale_block", "q_block_descale", "seq_q", "q_descale_blocks"},
               {"kv_descale_block", "k_block_descale or v_block_descale", "seq_k", "kv_descale_blocks"}};
  bool has_blocks = problem_extent(problem, sides[of_keys].blocks) >= 0;
  if (size && !has_blocks)
    return fail(error, ATTNC_INVALID, "%s is %d, but there is no %s", sides[of_keys].field, size,
                sides[of_keys].tensors);
  if (has_blocks && (size < 1 || size > MAX_EXTENT))
    return fail(error, ATTNC_INVALID, "%s is %d, but with %s it must be the tokens of a block, from 1 to %d",
                sides[of_keys].field, size, sides[of_keys].tensors, MAX_EXTENT);
  problem_count_blocks(problem, sides[of_keys].length, sides[of_keys].blocks, size);
  return ATTNC_OK;
}

attnc_status resolve_descales(const Request *request, Problem *problem, attnc_error *error) {
  for (const char *const *tensor = (const char *[]){"q", "k", "v", "out", NULL}; *tensor; tensor++)
    TRY(check_descales_of(request, problem, *tensor, error));
  for (const char *const *side = (const char *[]){"k", "v", NULL}; *side && appends(request); side++) {
    TensorSpec *found = (TensorSpec *)descale_of_kind(problem, *side, PER_TOKEN);
    if (found)
      found->is_output = found->is_updated = true;
  }
  problem->q_descale_block = request->problem.q_descale_block;
  problem->kv_descale_block = request->problem.kv_descale_block;
  TRY(check_block_size(problem, false, problem->q_descale_block, error));
  return check_block_size(problem, true, problem->kv_descale_block, error);
}

void append_descales_key(const Problem *problem, Text *key) {
  if (problem->q_descale_block || problem->kv_descale_block)
    text_append(key, " descale-blocks=%dx%d", problem->q_descale_block, problem->kv_descale_block);
}
