/* The bytes that a launch cannot avoid moving: what its results depend on, and those results, once each. */
#include "lib/core/dtype.h"
#include "tools/reference/operands.h"
#include "tools/reference/reference.h"

#include <stdlib.h>
#include <string.h>

/* Rows that some query needs, over all heads, and the entries of a block table that lead to them. */
typedef struct {
  double queries, keys, pages;
} Needed;

static void mark_visible(const Operands *operands, const Query *query, KeyRange range, bool *seen) {
  for (int64_t key = range.first; (key = next_listed_key(operands, query, key, range.end)) < range.end; key++)
    seen[key] = seen[key] || pair_is_visible(operands, query, key);
}

/* Marks the keys that the queries of `heads` heads see, from the query's own on. */
static void mark_keys(const Operands *operands, Query query, int64_t heads, bool *seen) {
  bool each_pair = operands->mask || operands->bias || operands->mask_expr;
  for (int64_t last = query.head + heads; query.head < last; query.head++) {
    int64_t done = 0;
    for (query.q_idx = 0; query.q_idx < query.sequence.q_len; query.q_idx++) {
      /* Without such a mask, the first query whose range holds a key sees it if any does. */
      KeyRange range = visible_range(operands, &query);
      done = starts_list(operands, &query) ? 0 : done;
      range.first = each_pair || range.first > done ? range.first : done;
      done = range.end > done ? range.end : done;
      mark_visible(operands, &query, range, seen);
    }
  }
}

static bool add_sequence(const Operands *operands, Sequence sequence, Needed *needed) {
  bool *seen = malloc(sequence.kv_len + 1), by_head = visibility_varies_by_head(operands);
  if (!seen)
    return false;
  int64_t group = operands->heads / operands->kv_heads, alike = by_head ? 1 : operands->kv_heads;
  needed->queries += (double)(sequence.q_len * operands->heads);
  for (int64_t kv_head = 0; kv_head < operands->kv_heads; kv_head += alike) {
    memset(seen, false, sequence.kv_len);
    mark_keys(operands, (Query){sequence, kv_head * group}, by_head ? group : 1, seen);
    for (int64_t key = 0, page = -1; key < sequence.kv_len; key++) {
      needed->keys += (double)(seen[key] * alike);
      if (seen[key] && operands->cache.table && kv_head == 0 && key / operands->k->shape[1] != page) {
        page = key / operands->k->shape[1];
        needed->pages++;
      }
    }
  }
  free(seen);
  return true;
}

/* Each query reads its own list's rows, whichever others do too. */
static void add_gathered(const Operands *operands, Sequence sequence, Needed *needed) {
  needed->queries += (double)(sequence.q_len * operands->heads);
  for (Query query = {sequence}; query.head < operands->heads; query.head += operands->heads / operands->kv_heads)
    for (query.q_idx = 0; query.q_idx < sequence.q_len; query.q_idx++)
      needed->keys += (double)count_visible_keys(operands, &query, &(KeyCount){0});
}

static bool count_needed(const Problem *problem, const TensorSet *tensors, Needed *needed) {
  Operands operands;
  bool counted = operands_bind(problem, tensors, &operands, NULL) == ATTNC_OK;
  for (int64_t index = 0; counted && index < operands.sequence_count; index++)
    if (problem->key_run)
      add_gathered(&operands, sequence_at(&operands, index), needed);
    else
      counted = add_sequence(&operands, sequence_at(&operands, index), needed);
  operands_free(&operands);
  return counted;
}

static bool is_one_of(const char *name, const char *first, const char *second) {
  return !strcmp(name, first) || !strcmp(name, second);
}

static double moved_elements(const Problem *problem, const TensorSet *tensors, const HostTensor *tensor,
                             const Needed *needed) {
  double width = tensor->rank ? (double)tensor->shape[tensor->rank - 1] : 1;
  if (problem->op == ATTNC_OP_APPEND && is_one_of(tensor->name, "k", "v"))
    return (double)tensor_elements(tensors_find(tensors, *tensor->name == 'k' ? "k_new" : "v_new"));
  if (problem->op == ATTNC_OP_APPEND && is_one_of(tensor->name, "k_token_descale", "v_token_descale"))
    return (double)tensor_elements(tensors_find(tensors, "slots")) * width;
  if (!needed)
    return (double)tensor_elements(tensor);
  if (is_one_of(tensor->name, "k", "v"))
    return needed->keys * width;
  if (!strcmp(tensor->name, "extra_k")) /* whose rows count among those of k */
    return 0;
  if (!strcmp(tensor->name, "k_scales") || is_one_of(tensor->name, "k_token_descale", "v_token_descale"))
    return needed->keys;
  if (is_one_of(tensor->name, "q", "dout"))
    return needed->queries * width;
  return strcmp(tensor->name, "block_table") ? (double)tensor_elements(tensor) : needed->pages;
}

double reference_bytes(const Problem *problem, const TensorSet *tensors) {
  Needed needed = {0};
  bool counted =
      (problem->op == ATTNC_OP_ATTENTION || problem->op == ATTNC_OP_INDEXER) && count_needed(problem, tensors, &needed);
  double bytes = 0;
  for (const HostTensor *tensor = tensors->items; tensor < tensors->items + tensors->count; tensor++)
    bytes += dtype_size(tensor->dtype) * (built_in_tensor(problem, tensor->name)
                                              ? moved_elements(problem, tensors, tensor, counted ? &needed : NULL)
                                              : (double)tensor_elements(tensor));
  return bytes;
}
