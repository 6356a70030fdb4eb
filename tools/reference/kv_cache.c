/* Where a KV cache keeps each key. */
#include "lib/core/error.h"
#include "tools/reference/evaluate.h"
#include "tools/reference/operands.h"

static int64_t at(const HostTensor *tensor, int64_t row, int64_t column) {
  return (int64_t)tensor_element(tensor, (int64_t[]){row, column});
}

static int64_t page_count(const Operands *operands, int64_t sequence) {
  const KvCache *cache = &operands->cache;
  if (cache->page_offsets)
    return at(cache->page_offsets, sequence + 1, 0) - at(cache->page_offsets, sequence, 0);
  return cache->table ? cache->table->shape[1] : 1;
}

static int64_t page_at(const Operands *operands, int64_t sequence, int64_t entry) {
  const KvCache *cache = &operands->cache;
  if (cache->page_offsets)
    return at(cache->page_list, at(cache->page_offsets, sequence, 0) + entry, 0);
  return cache->table ? at(cache->table, sequence, entry) : cache->rows ? at(cache->rows, sequence, 0) : sequence;
}

int64_t cached_length(const Operands *operands, int64_t sequence) {
  int64_t page = operands->k->shape[1], room = page_count(operands, sequence) * page;
  if (operands->cache.lengths)
    return at(operands->cache.lengths, sequence, 0);
  return room && operands->cache.last_page_lens ? room - page + at(operands->cache.last_page_lens, sequence, 0) : room;
}

int64_t cached_token(const Operands *operands, int64_t sequence, int64_t kv_idx) {
  int64_t page = operands->k->shape[1];
  return page_at(operands, sequence, kv_idx / page) * page + kv_idx % page;
}

static attnc_status check_entry(const HostTensor *tensor, int64_t index, int64_t least, int64_t most, const char *bound,
                                attnc_error *error) {
  double value = tensor ? tensor_element(tensor, &index) : (double)least;
  if (value >= (double)least && value <= (double)most)
    return ATTNC_OK;
  return fail(error, ATTNC_INVALID, "%s[%lld] is %.0f, but must be from %lld to %lld, %s", tensor->name,
              (long long)index, value, (long long)least, (long long)most, bound);
}

/* Entries past a sequence's length are padding, and may hold anything. */
static attnc_status check_pages(const Operands *operands, int64_t sequence, attnc_error *error) {
  const KvCache *cache = &operands->cache;
  const HostTensor *list = cache->page_list ? cache->page_list : cache->table ? cache->table : cache->rows;
  for (int64_t key = 0; list && key < cached_length(operands, sequence); key += operands->k->shape[1]) {
    int64_t page = page_at(operands, sequence, key / operands->k->shape[1]);
    if (page < 0 || page >= operands->k->shape[0])
      return fail(error, ATTNC_INVALID,
                  "%s puts key %lld of sequence %lld at %lld, but the first axis of k has size %lld", list->name,
                  (long long)key, (long long)sequence, (long long)page, (long long)operands->k->shape[0]);
  }
  return ATTNC_OK;
}

attnc_status cache_check(const Operands *operands, int64_t batch, attnc_error *error) {
  const KvCache *cache = &operands->cache;
  int64_t page = operands->k->shape[1];
  for (int64_t i = 0; cache->page_offsets && i <= batch; i++)
    TRY(check_entry(cache->page_offsets, i, i ? at(cache->page_offsets, i - 1, 0) : 0, cache->page_list->shape[0],
                    "the size of kv_page_indices", error));
  for (int64_t i = 0; i < batch; i++) {
    TRY(check_entry(cache->last_page_lens, i, 0, page, "the size of a page", error));
    TRY(check_entry(cache->lengths, i, 0, page_count(operands, i) * page, "the sequence's room in the cache", error));
    TRY(check_pages(operands, i, error));
  }
  return ATTNC_OK;
}
