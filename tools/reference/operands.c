#include "tools/reference/operands.h"

#include <string.h>

Operands operands_bind(const Problem *problem, const TensorSet *tensors) {
  Operands operands = {.problem = problem,
                       .q = tensors_find(tensors, "q"),
                       .k = tensors_find(tensors, "k"),
                       .v = tensors_find(tensors, "v")};
  operands.sequence_count = operands.q->shape[0];
  operands.heads = operands.q->shape[operands.q->rank - 2];
  operands.kv_heads = operands.k->shape[operands.k->rank - 2];
  for (int i = 0; i < problem->scalar_count; i++)
    if (strcmp(problem->scalars[i].name, "scale") == 0)
      operands.scale = problem->scalars[i].real;
  return operands;
}

Sequence sequence_at(const Operands *operands, int64_t index) {
  return (Sequence){.index = index, .q_len = operands->q->shape[1], .kv_len = operands->k->shape[1]};
}

int64_t kv_head_of(const Operands *operands, const Query *query) {
  return query->head / (operands->heads / operands->kv_heads);
}

int64_t query_row(const Operands *operands, const Query *query) {
  return (query->sequence.index * operands->q->shape[1] + query->q_idx) * operands->heads + query->head;
}

int64_t lse_index(const Operands *operands, const Query *query) {
  return (query->sequence.index * operands->heads + query->head) * operands->q->shape[1] + query->q_idx;
}

static int64_t key_row(const Operands *operands, const Query *query, int64_t kv_idx) {
  return (query->sequence.index * operands->k->shape[1] + kv_idx) * operands->kv_heads + kv_head_of(operands, query);
}

static void load_row(const HostTensor *tensor, int64_t index, double *row) {
  int64_t width = tensor->shape[tensor->rank - 1];
  tensor_load(tensor, index * width, width, row);
}

void load_query(const Operands *operands, const Query *query, double *row) {
  load_row(operands->q, query_row(operands, query), row);
}

void load_key(const Operands *operands, const Query *query, int64_t kv_idx, double *row) {
  load_row(operands->k, key_row(operands, query, kv_idx), row);
}

void load_value(const Operands *operands, const Query *query, int64_t kv_idx, double *row) {
  load_row(operands->v, key_row(operands, query, kv_idx), row);
}

KeyRange visible_range(const Operands *operands, const Query *query) {
  int64_t q_pos = query->q_idx + query->sequence.kv_len - query->sequence.q_len;
  KeyRange range = {0, operands->problem->causal ? q_pos + 1 : query->sequence.kv_len};
  return range.first < range.end ? range : (KeyRange){0, 0};
}

int64_t count_visible_keys(const Operands *operands, const Query *query) {
  KeyRange range = visible_range(operands, query);
  return range.end - range.first;
}

double pair_score(const Operands *operands, const Query *query, int64_t kv_idx, double product) {
  (void)query;
  (void)kv_idx;
  return product * operands->scale;
}
