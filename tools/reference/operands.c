#include "tools/reference/operands.h"

#include "lib/core/error.h"
#include "tools/reference/row_formats.h"

#include <math.h>
#include <stdlib.h>

static int64_t at(const HostTensor *vector, int64_t index) { return (int64_t)tensor_element(vector, &index); }

const HostTensor *built_in(const Operands *operands, const char *name) {
  return built_in_tensor(operands->problem, name) ? tensors_find(operands->tensors, name) : NULL;
}

static double scalar_or(const Problem *problem, const char *name, double otherwise) {
  const ScalarSpec *scalar = built_in_scalar(problem, name);
  return !scalar ? otherwise : scalar->is_integer ? (double)scalar->integer : scalar->real;
}

attnc_status operands_bind(const Problem *problem, const TensorSet *tensors, Operands *operands, attnc_error *error) {
  *operands = (Operands){problem, tensors};
  operands->q = built_in(operands, "q");
  operands->k = built_in(operands, "k");
  operands->v = problem->v_in_k ? operands->k : built_in(operands, "v");
  operands->q_rope = built_in(operands, "q_rope");
  bool has_slots = built_in(operands, "key_slots");
  operands->lists = (KeyLists){built_in(operands, has_slots ? "key_slots" : "key_indices"),
                               built_in(operands, "key_counts"),
                               built_in(operands, "extra_key_slots"),
                               built_in(operands, "extra_key_counts"),
                               built_in(operands, "extra_k"),
                               has_slots};
  operands->q_offsets = built_in(operands, "cu_seqlens_q");
  operands->kv_offsets = built_in(operands, "cu_seqlens_k");
  operands->q_lens = built_in(operands, "seqlens_q");
  operands->kv_lens = built_in(operands, "seqlens_k");
  operands->key_mask = built_in(operands, "key_mask");
  operands->mask = built_in(operands, "mask");
  operands->bias = built_in(operands, "bias");
  operands->slopes = built_in(operands, "alibi_slopes");
  operands->sinks = built_in(operands, "sinks");
  operands->cache = (KvCache){built_in(operands, "cache_seqlens"),   built_in(operands, "cache_batch_idx"),
                              built_in(operands, "block_table"),     built_in(operands, "kv_indptr"),
                              built_in(operands, "kv_page_indices"), built_in(operands, "kv_last_page_lens")};
  descales_bind(operands);
  operands->sequence_count = operands->q_offsets ? operands->q_offsets->shape[0] + 1 : operands->q->shape[0];
  operands->heads = operands->q->shape[operands->q->rank - 2];
  operands->kv_heads = operands->k->shape[operands->k->rank - 2];
  operands->scale = scalar_or(problem, "scale", 1);
  operands->softcap = scalar_or(problem, "softcap", 0);
  operands->left = (int64_t)scalar_or(problem, "window_left", -1);
  operands->right = problem->causal ? 0 : (int64_t)scalar_or(problem, "window_right", -1);
  operands->sink_tokens = (int64_t)scalar_or(problem, "sink_tokens", 0);
  TRY(listed_blocks_bind(operands, error));
  if (*problem->score)
    TRY(typed_expr_parse(USE_SCORE, problem->score, problem, &operands->score_expr, error));
  return *problem->mask ? typed_expr_parse(USE_MASK, problem->mask, problem, &operands->mask_expr, error) : ATTNC_OK;
}

void operands_free(Operands *operands) {
  free(operands->score_expr);
  free(operands->mask_expr);
  free(operands->listed.bits);
}

/* ---- Sequences ---- */

Sequence sequence_at(const Operands *operands, int64_t index) {
  const HostTensor *q = operands->q, *k = operands->k;
  Sequence sequence = {index,       index * q->shape[1], index * k->shape[1], q->shape[1],
                       q->shape[1], k->shape[1],         k->shape[1]};
  if (operands->q_offsets) {
    int64_t batch = operands->sequence_count - 2;
    if (index == batch)
      return (Sequence){index, .q_room = at(operands->q_offsets, 0),
                        .kv_room = operands->kv_offsets ? at(operands->kv_offsets, 0) : 0};
    sequence.q_start = at(operands->q_offsets, index);
    sequence.kv_start = operands->kv_offsets ? at(operands->kv_offsets, index) : 0;
    if (index > batch)
      return (Sequence){index, sequence.q_start, sequence.kv_start, q->shape[0] - sequence.q_start,
                        .kv_room = operands->kv_offsets ? k->shape[0] - sequence.kv_start : 0};
    sequence.q_len = sequence.q_room = at(operands->q_offsets, index + 1) - sequence.q_start;
    if (operands->kv_offsets)
      sequence.kv_len = sequence.kv_room = at(operands->kv_offsets, index + 1) - sequence.kv_start;
  }
  if (operands->problem->has_cache)
    sequence.kv_len = cached_length(operands, index);
  if (operands->q_lens)
    sequence.q_len = at(operands->q_lens, index);
  if (operands->kv_lens)
    sequence.kv_len = at(operands->kv_lens, index);
  return sequence;
}

static attnc_status check_side(const HostTensor *rows, const HostTensor *offsets, const HostTensor *lengths,
                               attnc_error *error) {
  for (int64_t i = 0; offsets && i < offsets->shape[0]; i++) {
    int64_t least = i ? at(offsets, i - 1) : 0;
    double offset = tensor_element(offsets, &i);
    if (offset < (double)least || offset > (double)rows->shape[0])
      return fail(error, ATTNC_INVALID, "%s[%lld] is %.0f, but must be from %lld%s to %lld, the rows of %s",
                  offsets->name, (long long)i, offset, (long long)least, i ? ", the offset before it," : "",
                  (long long)rows->shape[0], rows->name);
  }
  for (int64_t i = 0; lengths && i < lengths->shape[0]; i++) {
    int64_t room = offsets ? at(offsets, i + 1) - at(offsets, i) : rows->shape[1];
    double length = tensor_element(lengths, &i);
    if (length < 0 || length > (double)room)
      return fail(error, ATTNC_INVALID, "%s[%lld] is %.0f, but must be from 0 to %lld, the sequence's rows of %s",
                  lengths->name, (long long)i, length, (long long)room, rows->name);
  }
  return ATTNC_OK;
}

/* In a packed batch no shape says how long a mask must be. */
static attnc_status check_reach(const HostTensor *tensor, int axis, const Sequence *sequence, attnc_error *error) {
  if (!tensor || tensor->rank + axis < 0)
    return ATTNC_OK;
  int64_t size = tensor->shape[tensor->rank + axis], length = axis == -1 ? sequence->kv_len : sequence->q_len;
  if (size == 1 || size >= length)
    return ATTNC_OK;
  return fail(error, ATTNC_INVALID, "%s covers %lld %s, but sequence %lld has %lld", tensor->name, (long long)size,
              axis == -1 ? "keys" : "queries", (long long)sequence->index, (long long)length);
}

attnc_status operands_check(const Operands *operands, attnc_error *error) {
  TRY(check_side(operands->q, operands->q_offsets, operands->q_lens, error));
  TRY(check_side(operands->k, operands->kv_offsets, operands->kv_lens, error));
  if (operands->problem->has_cache)
    TRY(cache_check(operands, operands->sequence_count - (operands->q_offsets ? 2 : 0), error));
  for (int64_t index = 0; index < operands->sequence_count; index++) {
    Sequence sequence = sequence_at(operands, index);
    TRY(descales_check(operands, &sequence, error));
    TRY(listed_blocks_check(operands, &sequence, error));
    TRY(check_reach(operands->key_mask, -1, &sequence, error));
    for (int axis = -2; axis < 0; axis++) {
      TRY(check_reach(operands->mask, axis, &sequence, error));
      TRY(check_reach(operands->bias, axis, &sequence, error));
    }
  }
  return ATTNC_OK;
}

/* ---- Rows ---- */

int64_t kv_head_of(const Operands *operands, const Query *query) {
  return query->head / (operands->heads / operands->kv_heads);
}

int64_t query_row(const Operands *operands, const Query *query) {
  return (query->sequence.q_start + query->q_idx) * operands->heads + query->head;
}

int64_t lse_index(const Operands *operands, const Query *query) {
  if (operands->q_offsets)
    return query->head * operands->q->shape[0] + query->sequence.q_start + query->q_idx;
  return (query->sequence.index * operands->heads + query->head) * operands->q->shape[1] + query->q_idx;
}

int64_t key_token(const Operands *operands, const Query *query, int64_t kv_idx) {
  return operands->problem->has_cache ? cached_token(operands, query->sequence.index, kv_idx)
                                      : query->sequence.kv_start + kv_idx;
}

int64_t key_row(const Operands *operands, const Query *query, int64_t kv_idx) {
  return key_token(operands, query, kv_idx) * operands->kv_heads + kv_head_of(operands, query);
}

static void load_row(const HostTensor *tensor, int64_t index, double descale, double *row) {
  int64_t width = tensor->shape[tensor->rank - 1];
  tensor_load(tensor, index * width, width, row);
  for (int64_t i = 0; descale != 1 && i < width; i++)
    row[i] *= descale;
}

void load_query(const Operands *operands, const Query *query, double *row) {
  double descale = descale_at(operands, Q_DESCALE, query, 0);
  load_row(operands->q, query_row(operands, query), descale, row);
  if (operands->q_rope)
    load_row(operands->q_rope, query_row(operands, query), descale, row + operands->problem->v_head_dim);
}

/* Of k or v. A place that counts for nothing leaves the row as it is. */
static void load_stored(const Operands *operands, const HostTensor *tensor, const Query *query, int64_t kv_idx,
                        double descale, double *row) {
  GatheredKey key = operands->problem->key_run ? gathered_key(operands, query, kv_idx)
                                               : (GatheredKey){operands->k, key_token(operands, query, kv_idx)};
  const RowFormat *format = row_format(operands->problem->k_format);
  tensor = key.pool == operands->k ? tensor : key.pool;
  if (tensor && !format)
    load_row(tensor, key.token * operands->kv_heads + kv_head_of(operands, query), descale, row);
  if (!tensor || !format)
    return;
  formatted_load(format, tensor, key.token, row);
  for (int i = 0; i < format->head_dim; i++)
    row[i] *= descale;
}

void load_key(const Operands *operands, const Query *query, int64_t kv_idx, double *row) {
  double descale = descale_at(operands, K_DESCALE, query, kv_idx);
  load_stored(operands, operands->k, query, kv_idx, descale, row);
}

void load_value(const Operands *operands, const Query *query, int64_t kv_idx, double *row) {
  double descale = descale_at(operands, V_DESCALE, query, kv_idx);
  load_stored(operands, operands->v, query, kv_idx, descale / descale_at(operands, OUT_DESCALE, query, 0), row);
}

/* ---- Pairs ---- */

static int64_t position_of(const Query *query) { return query->q_idx + query->sequence.kv_len - query->sequence.q_len; }

static double evaluate(const Operands *operands, const TypedExpr *typed, const Query *query, int64_t kv_idx,
                       double score, Nudge *nudge) {
  double variables[] = {[VAR_B] = (double)query->sequence.index,     [VAR_H] = (double)query->head,
                        [VAR_Q_IDX] = (double)query->q_idx,          [VAR_KV_IDX] = (double)kv_idx,
                        [VAR_Q_LEN] = (double)query->sequence.q_len, [VAR_KV_LEN] = (double)query->sequence.kv_len,
                        [VAR_Q_POS] = (double)position_of(query),    [VAR_SCORE] = score};
  return typed_expr_evaluate(typed, operands->problem, operands->tensors, variables, nudge);
}

static double pair_element(const HostTensor *tensor, const Query *query, int64_t kv_idx) {
  int64_t indices[] = {query->sequence.index, query->head, query->q_idx, kv_idx};
  return tensor_element(tensor, indices + COUNT_OF(indices) - tensor->rank);
}

static int64_t window_start(const Operands *operands, const Query *query) {
  return operands->left < 0 || position_of(query) < operands->left ? 0 : position_of(query) - operands->left;
}

bool is_in_window(const Operands *operands, const Query *query, int64_t kv_idx) {
  return kv_idx >= window_start(operands, query) || kv_idx < operands->sink_tokens;
}

KeyRange span_of(const Operands *operands, const Query *query) {
  KeyRange range = {operands->sink_tokens ? 0 : window_start(operands, query), query->sequence.kv_len};
  if (operands->right >= 0 && position_of(query) + operands->right < range.end)
    range.end = position_of(query) + operands->right + 1;
  return range.first < range.end && query->q_idx < query->sequence.q_len ? range : (KeyRange){0, 0};
}

KeyRange visible_range(const Operands *operands, const Query *query) {
  return operands->problem->key_run ? (KeyRange){0, gathered_places(operands, query)} : span_of(operands, query);
}

bool has_holes(const Operands *operands) {
  return operands->problem->key_run || operands->sink_tokens || operands->key_mask || operands->mask ||
         operands->bias || operands->mask_expr || operands->listed.indices;
}

bool pair_is_visible(const Operands *operands, const Query *query, int64_t kv_idx) {
  if (operands->problem->key_run)
    return gathered_key(operands, query, kv_idx).pool;
  if (pair_is_in_full_block(operands, query, kv_idx))
    return true;
  return is_in_window(operands, query, kv_idx) && pair_is_listed(operands, query, kv_idx) &&
         (!operands->key_mask || tensor_element(operands->key_mask, (int64_t[]){query->sequence.index, kv_idx}) != 0) &&
         (!operands->mask || pair_element(operands->mask, query, kv_idx) != 0) &&
         (!operands->bias || pair_element(operands->bias, query, kv_idx) != -INFINITY) &&
         (!operands->mask_expr || evaluate(operands, operands->mask_expr, query, kv_idx, 0, NULL) != 0);
}

/* `axis` counts from the end of [B,H,Sq,Sk]. */
static bool visibility_varies(const Operands *operands, Variable variable, int axis) {
  const HostTensor *tensors[] = {operands->mask, operands->bias};
  bool varies = operands->mask_expr && typed_expr_uses(operands->mask_expr, variable);
  for (size_t i = 0; i < COUNT_OF(tensors); i++)
    varies |= tensors[i] && tensors[i]->rank + axis >= 0 && tensors[i]->shape[tensors[i]->rank + axis] > 1;
  return varies;
}

bool visibility_varies_by_head(const Operands *operands) {
  return visibility_varies(operands, VAR_H, -3) || (operands->problem->key_run && operands->kv_heads > 1) ||
         (operands->listed.indices && operands->listed.indices->shape[1] > 1);
}

int64_t count_visible_keys(const Operands *operands, const Query *query, KeyCount *previous) {
  KeyRange range = visible_range(operands, query);
  if (!has_holes(operands))
    return range.end - range.first;
  bool extends = previous->range.first == range.first && previous->range.end <= range.end && !operands->sink_tokens &&
                 !operands->problem->key_run && !visibility_varies(operands, VAR_Q_IDX, -2) &&
                 !starts_list(operands, query);
  if (!extends)
    *previous = (KeyCount){{range.first, range.first}};
  for (int64_t key = previous->range.end; (key = next_listed_key(operands, query, key, range.end)) < range.end; key++)
    previous->count += pair_is_visible(operands, query, key);
  previous->range.end = range.end;
  return previous->count;
}

int64_t slope_place(const Operands *operands, const Query *query) {
  int64_t indices[] = {query->sequence.index, query->head};
  return clamped_place(operands->slopes, indices + COUNT_OF(indices) - operands->slopes->rank);
}

double alibi_distance(const Query *query, int64_t kv_idx) { return (double)llabs(position_of(query) - kv_idx); }

double changed_score(const Operands *operands, const Query *query, int64_t kv_idx, double score, double more_bias,
                     Nudge *nudge) {
  if (operands->softcap != 0)
    score = operands->softcap * tanh(score / operands->softcap);
  if (operands->slopes) {
    double slope;
    tensor_load(operands->slopes, slope_place(operands, query), 1, &slope);
    score -= slope * alibi_distance(query, kv_idx);
  }
  if (operands->bias)
    score += pair_element(operands->bias, query, kv_idx);
  score += more_bias;
  return operands->score_expr ? evaluate(operands, operands->score_expr, query, kv_idx, score, nudge) : score;
}

double pair_score(const Operands *operands, const Query *query, int64_t kv_idx, double product) {
  if (!pair_is_visible(operands, query, kv_idx))
    return -INFINITY;
  kv_idx = operands->problem->key_run ? gathered_key(operands, query, kv_idx).kv_idx : kv_idx;
  return changed_score(operands, query, kv_idx, product * operands->scale, 0, NULL);
}

double sink_score(const Operands *operands, const Query *query) {
  return operands->sinks && query->q_idx < query->sequence.q_len ? tensor_element(operands->sinks, &query->head)
                                                                 : -INFINITY;
}
