/* What an attention problem's tensors mean: where a sequence's rows lie, which keys a query sees, and a pair's score.
 * The arithmetic in attention.c knows no more about a problem than this. */
#ifndef ATTNC_TOOLS_REFERENCE_OPERANDS_H
#define ATTNC_TOOLS_REFERENCE_OPERANDS_H

#include "lib/ops/descales.h"
#include "tools/reference/evaluate.h"

/* Each may be NULL. */
typedef struct {
  const HostTensor *lengths, *rows, *table, *page_offsets, *page_list, *last_page_lens;
} KvCache;

/* Each may be NULL. */
typedef struct {
  const HostTensor *own, *own_counts, *extra, *extra_counts, *extra_k;
  bool has_slots; /* in its own list, and not positions */
} KeyLists;

/* All NULL unless the caller lists blocks. */
typedef struct {
  const HostTensor *indices, *lens;
  int64_t samples, kv_blocks;
  uint8_t *bits; /* two, as listed and as full, for each of [samples, the lists' heads, blocks of queries, kv_blocks] */
} ListedBlocks;

typedef enum { Q_DESCALE, K_DESCALE, V_DESCALE, OUT_DESCALE, DESCALES } Descaled;

typedef struct {
  const HostTensor *values; /* or NULL */
  DescaleKind kind;
  const HostTensor *offsets; /* of packed blocks, or NULL */
  int block;
} Descale;

typedef struct {
  const Problem *problem;
  const TensorSet *tensors;
  const HostTensor *q, *k, *v, *q_rope; /* with v_in_k, v is k */
  const HostTensor *q_offsets, *kv_offsets, *q_lens, *kv_lens, *key_mask, *mask, *bias, *slopes, *sinks; /* or NULL */
  TypedExpr *score_expr, *mask_expr;                                                                     /* or NULL */
  /* A packed batch counts two more at its end, without lengths: the rows before its first offset, and after its last.
   */
  int64_t sequence_count;
  KvCache cache;
  KeyLists lists;
  ListedBlocks listed;
  Descale descales[DESCALES];
  int64_t heads, kv_heads;
  int64_t left, right, sink_tokens; /* of the window, which is open on a side of -1 */
  double scale, softcap;
} Operands;

typedef struct {
  int64_t index;
  int64_t q_start, kv_start; /* its first tokens, among those of the whole batch */
  int64_t q_room;            /* its queries and the padding after them */
  int64_t q_len, kv_len;
  int64_t kv_room;
} Sequence;

typedef struct {
  Sequence sequence;
  int64_t head, q_idx;
} Query;

typedef struct {
  int64_t first, end;
} KeyRange;

/* Free the result even after a failure. */
attnc_status operands_bind(const Problem *problem, const TensorSet *tensors, Operands *operands, attnc_error *error);
void operands_free(Operands *operands);

/* Refuses offsets and lengths that make no sense. The functions below rely on it. */
attnc_status operands_check(const Operands *operands, attnc_error *error);

Sequence sequence_at(const Operands *operands, int64_t index);
int64_t kv_head_of(const Operands *operands, const Query *query);

/* Where the query's row lies in q and out, and its value in lse. */
int64_t query_row(const Operands *operands, const Query *query);
int64_t lse_index(const Operands *operands, const Query *query);

/* Where a key of its sequence lies in k and v: among the tokens, and with its KV head among the rows. */
int64_t key_token(const Operands *operands, const Query *query, int64_t kv_idx);
int64_t key_row(const Operands *operands, const Query *query, int64_t kv_idx);

/* The last two read the rows of the query's own sequence and KV head. With v_in_k, a value comes with its whole key. */
void load_query(const Operands *operands, const Query *query, double *row);
void load_key(const Operands *operands, const Query *query, int64_t kv_idx, double *row);
void load_value(const Operands *operands, const Query *query, int64_t kv_idx, double *row);

/* What the lengths, causality and the window leave. Sink tokens make the span start at 0, and the second test more. */
KeyRange span_of(const Operands *operands, const Query *query);
bool is_in_window(const Operands *operands, const Query *query, int64_t kv_idx);

/* The query sees no key outside this range. If keys are gathered, it and each `kv_idx` here count places instead. */
KeyRange visible_range(const Operands *operands, const Query *query);
bool pair_is_visible(const Operands *operands, const Query *query, int64_t kv_idx); /* within that range */
bool has_holes(const Operands *operands); /* whether any pair there may be hidden */
bool visibility_varies_by_head(const Operands *operands);

/* Saves counting again what the previous query of the same sequence and head saw. It starts as {0}. */
typedef struct {
  KeyRange range;
  int64_t count;
} KeyCount;
int64_t count_visible_keys(const Operands *operands, const Query *query, KeyCount *previous);

/* The score of a pair within the range, from its dot product. Minus infinity hides the pair. */
double pair_score(const Operands *operands, const Query *query, int64_t kv_idx, double product);

/* The same for a visible pair, from its scaled score, with `more_bias` added after ALiBi and the bias, and with the
 * expression's `nudge` unless that is NULL. */
double changed_score(const Operands *operands, const Query *query, int64_t kv_idx, double score, double more_bias,
                     Nudge *nudge);

/* ALiBi takes the element of the slopes at this place, times this distance, off a score. */
int64_t slope_place(const Operands *operands, const Query *query);
double alibi_distance(const Query *query, int64_t kv_idx);

/* The score that joins a query's softmax without a value; minus infinity if there is none. */
double sink_score(const Operands *operands, const Query *query);

/* NULL if the problem has no such tensor, or only a caller's own of that name. */
const HostTensor *built_in(const Operands *operands, const char *name);

/* ---- gather.c ---- */

typedef struct {
  const HostTensor *pool; /* k or extra_k; NULL if the place counts for nothing */
  int64_t token, kv_idx;
} GatheredKey;

int64_t gathered_places(const Operands *operands, const Query *query);
GatheredKey gathered_key(const Operands *operands, const Query *query, int64_t place);

/* ---- block_sparse.c. Without lists, every pair counts as listed. ---- */

attnc_status listed_blocks_bind(Operands *operands, attnc_error *error);
attnc_status listed_blocks_check(const Operands *operands, const Sequence *sequence, attnc_error *error);
bool pair_is_in_full_block(const Operands *operands, const Query *query, int64_t kv_idx);
bool pair_is_listed(const Operands *operands, const Query *query, int64_t kv_idx);

/* The first key from `kv_idx` on whose block the query lists, or `end`. */
int64_t next_listed_key(const Operands *operands, const Query *query, int64_t kv_idx, int64_t end);

/* Whether the query before it has another list. */
bool starts_list(const Operands *operands, const Query *query);

/* ---- kv_cache.c ---- */

attnc_status cache_check(const Operands *operands, int64_t batch, attnc_error *error);
int64_t cached_length(const Operands *operands, int64_t sequence);

/* A key's place along the first two axes of k and v. */
int64_t cached_token(const Operands *operands, int64_t sequence, int64_t kv_idx);

/* ---- descales.c ---- */

void descales_bind(Operands *operands);
attnc_status descales_check(const Operands *operands, const Sequence *sequence, attnc_error *error);

/* 1 if the problem has no such descale. Only those of k and v look at the key. */
double descale_at(const Operands *operands, Descaled which, const Query *query, int64_t kv_idx);

#endif
