#include "tools/reference/steps.h"

#include "lib/core/error.h"
#include "lib/ops/steps.h"
#include "tools/reference/operands.h"
#include "tools/reference/row_formats.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

const HostTensor *side_tensor(const Problem *problem, const TensorSet *tensors, char side, const char *suffix) {
  char name[MAX_NAME];
  snprintf(name, sizeof name, "%c%s", side, suffix);
  return built_in_tensor(problem, name) ? tensors_find(tensors, name) : NULL;
}

int64_t width_of(const HostTensor *tensor) { return tensor->shape[tensor->rank - 1]; }

void round_values(attnc_dtype dtype, double *values, int64_t count) {
  float storage;
  HostTensor one = {.dtype = dtype, .data = &storage};
  for (int64_t i = 0; i < count; i++) {
    tensor_store(&one, 0, 1, &values[i]);
    values[i] = element_of(&one, 0);
  }
}

int64_t normed_rows(const HostTensor *source, const HostTensor *weight) {
  return weight->rank == 2 ? source->shape[source->rank - 2] : 1;
}

double mean_square(const HostTensor *source, const HostTensor *weight, int64_t row) {
  int64_t rows = normed_rows(source, weight), count = rows * width_of(source);
  double squares = 0;
  for (int64_t i = row / rows * count, end = i + count; i < end; i++)
    squares += element_of(source, i) * element_of(source, i);
  return squares / (double)count;
}

static void normalise(const Problem *problem, const HostTensor *source, const HostTensor *weight, int64_t row,
                      double *values) {
  int width = problem->head_dim;
  double root = sqrt(mean_square(source, weight, row) + built_in_scalar(problem, "norm_eps")->real);
  double offset = built_in_scalar(problem, "norm_offset")->real;
  for (int d = 0; d < width; d++)
    values[d] *= (element_of(weight, row % normed_rows(source, weight) * width + d) + offset) / root;
}

void rotate_row(const Problem *problem, const TensorSet *tensors, char side, int64_t token, int64_t place,
                int direction, double *values) {
  const HostTensor *positions = side_tensor(problem, tensors, side, "_positions");
  double position = positions ? element_of(positions, token) : (double)place;
  const HostTensor *cos_table = tensors_find(tensors, "rotary_cos"), *sin_table = tensors_find(tensors, "rotary_sin");
  int pairs = problem->rotary_dim / 2;
  bool interleaved = problem->rotary == ATTNC_ROTARY_INTERLEAVED;
  bool has_angles = position >= 0 && position < (double)cos_table->shape[0];
  bool is_lost = !has_angles && !(positions && position == -1);
  for (int i = 0; is_lost && direction > 0 && i < 2 * pairs; i++)
    values[i] = NAN;
  for (int i = 0; has_angles && i < pairs; i++) {
    int first = interleaved ? 2 * i : i, second = interleaved ? first + 1 : first + pairs;
    int64_t at = (int64_t)position * pairs + i;
    double c = element_of(cos_table, at), s = direction * element_of(sin_table, at), x = values[first],
           y = values[second];
    values[first] = x * c - y * s;
    values[second] = y * c + x * s;
  }
}

void embed_row(const Problem *problem, const TensorSet *tensors, char side, const HostTensor *source, int64_t row,
               int64_t place, double *values) {
  int64_t width = width_of(source), token = row / source->shape[source->rank - 2];
  tensor_load(source, row * width, width, values);
  const HostTensor *weight = side_tensor(problem, tensors, side, "_norm_weight");
  const HostTensor *prefix_weight = side_tensor(problem, tensors, side, "_prefix_weight");
  if (weight) {
    bool in_prefix = prefix_weight && place < built_in_scalar(problem, "norm_prefix")->integer;
    normalise(problem, source, in_prefix ? prefix_weight : weight, row, values);
    round_values(source->dtype, values, width);
  }
  if (problem->rotary && side != 'v') {
    rotate_row(problem, tensors, side, token, place, 1, values);
    round_values(source->dtype, values, width);
  }
}

/* ---- Around attention ---- */

/* Fills `factor` with what attention multiplies in place of q, k or v. Rows outside all sequences stay zero. */
static attnc_status embed_factor(const Operands *operands, HostTensor *factor, attnc_error *error) {
  const Problem *problem = operands->problem;
  const TensorSet *tensors = operands->tensors;
  const HostTensor *source = tensors_find(tensors, factor->name);
  factor->dtype = factor_dtype(problem, factor->name);
  TRY(tensor_allocate(factor, error));
  int64_t heads = source->shape[source->rank - 2], width = width_of(source);
  char side = *factor->name;
  double values[MAX_ROW_SIZE];
  for (int64_t index = 0; index < operands->sequence_count; index++) {
    Sequence sequence = sequence_at(operands, index);
    int64_t length = side == 'q' ? sequence.q_len : sequence.kv_len;
    int64_t first_row = (side == 'q' ? sequence.q_start : sequence.kv_start) * heads;
    for (int64_t row = 0; row < length * heads; row++) {
      embed_row(problem, tensors, side, source, first_row + row, sequence.kv_len - length + row / heads, values);
      tensor_store(factor, (first_row + row) * width, width, values);
    }
  }
  return ATTNC_OK;
}

static void apply_gate(const HostTensor *gate, Expected *out) {
  for (int64_t row = 0; row < out->row_count; row++)
    for (int64_t d = 0; d < out->width && !out->rows[row].exact; d++)
      out->values[row * out->width + d] /= 1 + exp(-element_of(gate, out->rows[row].index * out->width + d));
}

static attnc_status embed_factors(const Problem *problem, const TensorSet *tensors, TensorSet *embedded,
                                  attnc_error *error) {
  Operands operands;
  attnc_status status = operands_bind(problem, tensors, &operands, error);
  for (const char *const *name = (const char *[]){"q", "k", problem->v_in_k ? NULL : "v", NULL};
       *name && status == ATTNC_OK; name++) {
    HostTensor *factor = (HostTensor *)tensors_find(embedded, *name);
    if (factor->dtype == ATTNC_F32 ||
        (has_norm_or_rotary(problem) && (**name == 'q' || (**name == 'k' && !problem->has_cache))))
      status = embed_factor(&operands, factor, error);
  }
  operands_free(&operands);
  return status;
}

/* Attention is judged against what the launch stored. Before a launch, the expected caches stand in for that. */
static attnc_status append_first(const Problem *problem, TensorSet *tensors, Expectation *expectation,
                                 attnc_error *error) {
  TRY(append_reference(problem, tensors, ROWS_ALL, expectation, error));
  for (const Expected *expected = expectation->outputs; expected < expectation->outputs + expectation->count;
       expected++) {
    HostTensor *cache = (HostTensor *)tensors_find(tensors, expected->name);
    if (!cache->before || memcmp(cache->data, cache->before, tensor_bytes(cache)) != 0)
      continue;
    const void *stored = cache->data;
    TRY(tensor_allocate(cache, error));
    if (!expected->format) {
      tensor_store(cache, 0, tensor_elements(cache), expected->values);
      continue;
    }
    memcpy(cache->data, stored, tensor_bytes(cache));
    for (int64_t slot = 0; slot < expected->row_count; slot++)
      if (!expected->rows[slot].untouched)
        formatted_store(expected->format, cache, slot, &expected->values[slot * expected->width]);
  }
  return ATTNC_OK;
}

attnc_status fused_attention_reference(const Problem *problem, const TensorSet *tensors, int64_t rows,
                                       Expectation *expectation, attnc_error *error) {
  TensorSet embedded = *tensors;
  attnc_status status = embed_factors(problem, tensors, &embedded, error);
  if (status == ATTNC_OK && built_in_tensor(problem, "k_new"))
    status = append_first(problem, &embedded, expectation, error);
  int caches = expectation->count;
  if (status == ATTNC_OK)
    status = attention_reference(problem, &embedded, rows, expectation, error);
  for (Expected *expected = expectation->outputs + caches;
       status == ATTNC_OK && expected < expectation->outputs + expectation->count; expected++) {
    expected->limit *= has_norm_or_rotary(problem) && !problem->compute ? 2 : 1;
    if (!strcmp(expected->name, "out") && built_in_tensor(problem, "out_gate"))
      apply_gate(tensors_find(tensors, "out_gate"), expected);
  }
  if (status == ATTNC_OK && problem->backward)
    status = fused_gradient_reference(problem, tensors, &embedded, rows, expectation, error);
  for (int i = 0; i < embedded.count; i++)
    if (embedded.items[i].data != tensors->items[i].data)
      free(embedded.items[i].data);
  return status;
}
