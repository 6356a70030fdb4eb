#include "tools/attnc/data/random.h"

#include "lib/core/dtype.h"
#include "lib/core/error.h"
#include "tools/attnc/data/block_data.h"
#include "tools/attnc/data/cache_data.h"
#include "tools/attnc/data/descale_data.h"
#include "tools/attnc/data/listed_lengths.h"
#include "tools/attnc/data/row_data.h"
#include "tools/reference/evaluate.h"
#include "tools/reference/parallel.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#define XXH_INLINE_ALL
#include <xxhash.h>

enum { CHUNK = 4096 };

/* Box and Muller's transform. */
double random_normal_value(const Draw *draw) {
  float radius = (float)((draw->bits >> 32) + 1) * 0x1p-32F, turn = (float)(uint32_t)draw->bits * 0x1p-32F;
  return sqrtf(-2 * logf(radius)) * cosf(2 * (float)M_PI * turn);
}

/* Scores with a deviation of 3 let a few keys carry each row. With flat rows, averaging V would pass the check. The
 * limits of `compute` are those for a deviation of 1. */
double score_deviation(const Problem *problem) { return problem->compute ? 1 : 3; }

static double peaked_query(const Draw *draw) {
  return score_deviation(&draw->workload->problem) * random_normal_value(draw);
}

double random_uniform_value(const Draw *draw) { return (double)(draw->bits >> 11) * 0x1p-53; }
static double mostly_true(const Draw *draw) { return random_uniform_value(draw) < 0.75; }

/* Numbers that rise along the last axis, about every hundred elements, like the documents of a sequence. */
static double rising(const Draw *draw) {
  int64_t width = draw->tensor->rank ? draw->tensor->shape[draw->tensor->rank - 1] : 1, row = draw->index / width;
  return floor((double)(draw->index % width) / (double)(70 + row * 37 % 60));
}

static const HostTensor *side_tensor(const Draw *draw, const char *prefix) {
  char name[MAX_NAME];
  snprintf(name, sizeof name, "%s%c", prefix, draw->tensor->name[strlen(draw->tensor->name) - 1]);
  const HostTensor *found = workload_built_in(draw->workload, name);
  return found || *prefix ? found : draw->workload->tensors.items; /* another op's rows come first */
}

/* Each inner offset lies within half the mean length of its even place. */
static double offset(const Draw *draw) {
  int64_t batch = draw->tensor->shape[0] - 1;
  double shift = draw->index > 0 && draw->index < batch ? random_uniform_value(draw) - 0.5 : 0;
  bool is_linear = !strcmp(draw->tensor->name, "cu_seqlens");
  const HostTensor *rows = is_linear ? draw->workload->tensors.items : side_tensor(draw, "");
  return batch ? floor(((double)draw->index + shift) * (double)rows->shape[is_linear ? 1 : rows->rank - 3] /
                       (double)batch)
               : 0;
}

/* From half of the sequence's rows to all of them. */
static double length(const Draw *draw) {
  const HostTensor *offsets = side_tensor(draw, "cu_seqlens_");
  double room = offsets ? tensor_element(offsets, &(int64_t){draw->index + 1}) - tensor_element(offsets, &draw->index)
                        : (double)side_tensor(draw, "")->shape[1];
  return round(room * (1 + random_uniform_value(draw)) / 2);
}

/* Those of the ALiBi paper. */
static double slope(const Draw *draw) {
  int64_t heads = draw->tensor->shape[draw->tensor->rank - 1];
  return exp2(-8 * (double)(draw->index % heads + 1) / (double)heads);
}

static double filled(const Draw *draw) {
  double indices[VAR_COUNT] = {0};
  for (int64_t axis = draw->tensor->rank - 1, rest = draw->index; axis >= 0; rest /= draw->tensor->shape[axis--])
    indices[axis] = (double)(rest % draw->tensor->shape[axis]);
  return typed_expr_evaluate(draw->fill, &draw->workload->problem, &draw->workload->tensors, indices, NULL);
}

/* The gated delta rule needs keys of about unit length, and gates in range, unless it fuses the steps that see to it.
 */
static double unit_key(const Draw *draw) {
  const Problem *problem = &draw->workload->problem;
  return random_normal_value(draw) / (problem->v_heads && !problem->delta.qk_l2norm ? sqrt(problem->head_dim) : 1);
}

bool random_bounds_state(const Problem *problem, const char *tensor) {
  bool is_raw_key = strcmp(tensor, "k") == 0 && !problem->delta.qk_l2norm;
  return problem->v_heads && (is_raw_key || strcmp(tensor, "w") == 0 || strcmp(tensor, "g") == 0);
}

static double small_key(const Draw *draw) { return unit_key(draw) / 4; }
static double strength(const Draw *draw) {
  return (draw->workload->problem.delta.beta_activation ? random_normal_value : random_uniform_value)(draw);
}

/* Heads remember for about 256, 64, 16 and 4 tokens in turn. */
static double decay_rate(int64_t head) { return ldexp(1, 2 * (int)(head % 4) - 8); }
static double log_rate(const Draw *draw) { return log(decay_rate(draw->index)); }

static double log_decay(const Draw *draw) {
  const HostTensor *offsets = workload_built_in(draw->workload, "cu_seqlens");
  const Problem *problem = &draw->workload->problem;
  int64_t heads = draw->tensor->shape[2], row = draw->index / (draw->tensor->rank == 4 ? problem->head_dim : 1);
  int64_t token = row / heads % draw->tensor->shape[1], first = 0;
  double rate = decay_rate(row % heads);
  bool is_fused = workload_built_in(draw->workload, "A_log") || built_in_scalar(problem, "gate_floor");
  if (problem->op == ATTNC_OP_GATED_DELTA)
    return is_fused ? random_normal_value(draw) : -2 * random_uniform_value(draw) * rate;
  for (int64_t low = 0, high = offsets ? offsets->shape[0] : 0; low < high;) {
    int64_t middle = (low + high) / 2, start = (int64_t)element_of(offsets, middle);
    if (start > token) {
      high = middle;
    } else {
      first = start;
      low = middle + 1;
    }
  }
  /* The scan's is summed in each chunk. */
  return -((double)((token - first) % SNAPSHOT_TOKENS) + random_uniform_value(draw)) * rate;
}

static double read_slot(const Draw *draw) { return (double)(draw->tensor->shape[0] - draw->index); }
static double write_slot(const Draw *draw) { return (double)(1 + draw->tensor->shape[0] + draw->index); }
static double checkpoint_slot(const Draw *draw) {
  return (double)(workload_built_in(draw->workload, "state_pool")->shape[0] - 1 - draw->index);
}

/* Each lies in its own part of the sequence. */
static double checkpoint_offset(const Draw *draw) {
  const HostTensor *offsets = workload_built_in(draw->workload, "cu_seqlens");
  int64_t count = draw->tensor->shape[1], sequence = draw->index / count;
  double tokens = offsets ? element_of(offsets, sequence + 1) - element_of(offsets, sequence)
                          : (double)draw->workload->tensors.items->shape[1];
  return round(tokens * ((double)(draw->index % count) + random_uniform_value(draw)) / (double)count);
}

static double accepted(const Draw *draw) {
  int64_t windows = workload_built_in(draw->workload, "state_pool")->shape[1] - draw->workload->problem.conv_width + 2;
  return (double)(1 + draw->index % windows);
}

static double every_other(const Draw *draw) { return (double)(draw->index % 2); }

/* Floats that have no row here are standard normal. */
static const struct {
  const char *tensor;
  Maker *make;
} MAKERS[] = {
    {"q", peaked_query},
    {"q_rope", peaked_query},
    {"cu_seqlens_q", offset},
    {"cu_seqlens_k", offset},
    {"seqlens_q", length},
    {"seqlens_k", length},
    {"alibi_slopes", slope},
    {"k", unit_key},
    {"w", small_key},
    {"g", log_decay},
    {"beta", strength},
    {"A_log", log_rate},
    {"cu_seqlens", offset},
    {"state_slots", read_slot},
    {"write_slots", write_slot},
    {"from_zero", every_other},
    {"checkpoint_offsets", checkpoint_offset},
    {"checkpoint_slots", checkpoint_slot},
    {"accepted", accepted},
};

typedef struct {
  const Workload *workload;
  HostTensor *tensor;
  Maker *make;
  uint64_t stream;
  const TypedExpr *typed;
} Filling;

static bool fill_chunk(void *context, int64_t chunk) {
  const Filling *filling = context;
  int64_t first = chunk * CHUNK, left = tensor_elements(filling->tensor) - first, count = left < CHUNK ? left : CHUNK;
  double values[CHUNK];
  for (int64_t index = first; index < first + count; index++)
    values[index - first] = filling->make(&(Draw){filling->workload, filling->tensor, index,
                                                  XXH3_64bits_withSeed(&index, sizeof index, filling->stream),
                                                  filling->typed, filling->stream});
  tensor_store(filling->tensor, first, count, values);
  return true;
}

static void fill(const Workload *workload, HostTensor *tensor, Maker *make, int64_t seed, const TypedExpr *typed) {
  Filling filling = {workload, tensor, make, XXH3_64bits_withSeed(tensor->name, strlen(tensor->name), seed), typed};
  parallel_for((tensor_elements(tensor) + CHUNK - 1) / CHUNK, fill_chunk, &filling);
}

void random_pattern(HostTensor *tensor, int64_t seed) {
  uint64_t stream = XXH3_64bits_withSeed(tensor->name, strlen(tensor->name), seed);
  fill_chunk(&(Filling){NULL, tensor, random_normal_value, stream}, 0);
  char *data = tensor->data;
  int64_t width = dtype_size(tensor->dtype), count = tensor_elements(tensor);
  for (int64_t index = CHUNK; index < count; index++)
    memcpy(data + index * width, data + XXH3_64bits_withSeed(&index, sizeof index, stream) % CHUNK * width, width);
}

attnc_status random_input(const Workload *workload, HostTensor *tensor, int64_t seed, attnc_error *error) {
  bool is_float = tensor->dtype != ATTNC_I32 && tensor->dtype != ATTNC_I64 && tensor->dtype != ATTNC_BOOL;
  const attnc_options *options = workload->options;
  for (int i = 0; options && i < options->fill_count; i++) {
    if (fill_target(&workload->problem, options->fills[i].name) != problem_tensor(&workload->problem, tensor->name))
      continue;
    TypedExpr *typed;
    TRY(typed_expr_parse(USE_FILL, options->fills[i].source, &workload->problem, &typed, error));
    fill(workload, tensor, filled, seed, typed);
    free(typed);
    return ATTNC_OK;
  }
  if (problem_tensor(&workload->problem, tensor->name)->is_formatted) {
    fill_formatted(&workload->problem, tensor, XXH3_64bits_withSeed(tensor->name, strlen(tensor->name), seed));
    return ATTNC_OK;
  }
  bool is_own = problem_tensor(&workload->problem, tensor->name)->is_own;
  if (!is_own && write_listed_lengths(workload, tensor))
    return ATTNC_OK;
  Maker *make = is_float ? random_normal_value : tensor->dtype == ATTNC_BOOL ? mostly_true : is_own ? rising : NULL;
  make = !is_own && block_maker(tensor->name) ? block_maker(tensor->name) : make;
  make = !is_own && row_maker(tensor->name) ? row_maker(tensor->name) : make;
  make =
      !is_own && cache_maker(&workload->problem, tensor->name) ? cache_maker(&workload->problem, tensor->name) : make;
  for (size_t i = 0; i < COUNT_OF(MAKERS) && !is_own; i++)
    if (strcmp(MAKERS[i].tensor, tensor->name) == 0)
      make = MAKERS[i].make;
  if (!is_own && descale_maker(&workload->problem, tensor->name))
    make = descale_maker(&workload->problem, tensor->name);
  if (!make)
    return fail(error, ATTNC_INVALID, "random data makes no sense for %s: pass it with --input", tensor->name);
  fill(workload, tensor, make, seed, NULL);
  return ATTNC_OK;
}
