/* Attention's KV caches: their tensors, and what may go with them. */
#ifndef ATTNC_LIB_OPS_KV_CACHE_H
#define ATTNC_LIB_OPS_KV_CACHE_H

#include "lib/ops/op.h"

/* Whether k and v are a cache: padded or paged even if the queries are packed. */
bool is_cached(const Request *request);
bool appends(const Request *request);
bool uses_pages(const Request *request);
bool picks_rows(const Request *request); /* of a contiguous cache, by cache_batch_idx */

/* Attention's table, after q: a cache's k and v come first, so that they win. */
extern const TensorRow cache_rows[], attention_rows[];

attnc_status check_cache(const Request *request, Problem *problem, attnc_error *error);

#endif
