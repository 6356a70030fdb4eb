/* What an attention problem's tensors mean: where a sequence's rows lie, which keys a query sees, and a pair's score.
 * The arithmetic in attention.c knows no more about a problem than this. */
#ifndef ATTNC_TOOLS_REFERENCE_OPERANDS_H
#define ATTNC_TOOLS_REFERENCE_OPERANDS_H

#include "tools/reference/tensor.h"

typedef struct {
  const Problem *problem;
  const HostTensor *q, *k, *v;
  int64_t sequence_count, heads, kv_heads;
  double scale;
} Operands;

typedef struct {
  int64_t index;
  int64_t q_len, kv_len;
} Sequence;

typedef struct {
  Sequence sequence;
  int64_t head, q_idx;
} Query;

typedef struct {
  int64_t first, end;
} KeyRange;

Operands operands_bind(const Problem *problem, const TensorSet *tensors);
Sequence sequence_at(const Operands *operands, int64_t index);
int64_t kv_head_of(const Operands *operands, const Query *query);

/* Where the query's row lies in q and out, and its value in lse. */
int64_t query_row(const Operands *operands, const Query *query);
int64_t lse_index(const Operands *operands, const Query *query);

/* The last two read the rows of the query's own sequence and KV head. */
void load_query(const Operands *operands, const Query *query, double *row);
void load_key(const Operands *operands, const Query *query, int64_t kv_idx, double *row);
void load_value(const Operands *operands, const Query *query, int64_t kv_idx, double *row);

/* The query sees no key outside this range. */
KeyRange visible_range(const Operands *operands, const Query *query);
int64_t count_visible_keys(const Operands *operands, const Query *query);

/* The score of a pair within the range, from its dot product. Minus infinity hides the pair. */
double pair_score(const Operands *operands, const Query *query, int64_t kv_idx, double product);

#endif
