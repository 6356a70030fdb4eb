#include "tools/attnc/data/row_data.h"

#include "lib/core/error.h"
#include "runtime/launch/binding.h"
#include "tools/attnc/data/cache_data.h"
#include "tools/reference/steps.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { STACKED_PARTS = 3 };

int64_t row_extent(const Sizes *sizes, const Problem *problem, const char *extent) {
  if (!strcmp(extent, "positions")) /* packed sequences are up to twice as long as their mean */
    return sizes->seq_k * (problem_extent(problem, "total_k") < 0 ? 1 : 2) + 1 + problem->page_size;
  if (!strcmp(extent, "seq_new"))
    return sizes->seq_q;
  if (!strcmp(extent, "parts"))
    return problem->parts ? problem->parts : STACKED_PARTS;
  Sizes stored = *sizes;
  stored.seq_k = problem->op == ATTNC_OP_APPEND ? sizes->seq_q : sizes->seq_k;
  return cache_extent(&stored, problem, extent);
}

/* ---- Random data ---- */

static int64_t table_rows(const Workload *workload) { return workload_built_in(workload, "rotary_cos")->shape[0]; }

static int64_t slot_count(const Workload *workload) {
  return workload_built_in(workload, "k")->shape[0] * workload_built_in(workload, "k")->shape[1];
}

/* A norm undoes the size of the queries, so their weights make the softmax rows peaked instead. */
static double weight(const Draw *draw) {
  double size = *draw->tensor->name == 'q' ? score_deviation(&draw->workload->problem) : 1;
  return size * (1 + random_normal_value(draw) / 4) - built_in_scalar(&draw->workload->problem, "norm_offset")->real;
}

static double angle(const Draw *draw) {
  int64_t pairs = width_of(draw->tensor), position = draw->index / pairs;
  return (double)position * pow(1e4, -(double)(draw->index % pairs) / (double)pairs);
}

static double cosine(const Draw *draw) { return cos(angle(draw)); }
static double sine(const Draw *draw) { return sin(angle(draw)); }
static double position(const Draw *draw) { return (double)(draw->bits % table_rows(draw->workload)); }
static double descale(const Draw *draw) { return 0.01 * exp2((double)(draw->bits % 256) / 128); }

/* Steps of a prime larger than any pool visit no slot twice. */
static double slot(const Draw *draw) {
  return draw->bits % 8 ? (double)((draw->index + 1) * 2147483659 % slot_count(draw->workload)) : -1;
}

Maker *row_maker(const char *tensor) {
  static const struct {
    const char *tensor;
    Maker *make;
  } makers[] = {
      {"q_norm_weight", weight},   {"k_norm_weight", weight}, {"q_prefix_weight", weight}, {"k_prefix_weight", weight},
      {"rotary_cos", cosine},      {"rotary_sin", sine},      {"q_positions", position},   {"k_positions", position},
      {"fixed_descale", descale},  {"k_descale", descale},    {"v_descale", descale},      {"k_page_descale", descale},
      {"v_page_descale", descale}, {"slots", slot},
  };
  for (size_t i = 0; i < COUNT_OF(makers); i++)
    if (!strcmp(makers[i].tensor, tensor))
      return makers[i].make;
  return NULL;
}

/* ---- Files ---- */

/* -1 marks padding. */
static attnc_status check_range(const HostTensor *indices, int64_t count, const char *what, attnc_error *error) {
  for (int64_t i = 0; i < tensor_elements(indices); i++)
    if (element_of(indices, i) < -1 || element_of(indices, i) >= (double)count)
      return fail(error, ATTNC_INVALID, "element %lld of %s is %.0f, but there are %lld %s", (long long)i,
                  indices->name, element_of(indices, i), (long long)count, what);
  return ATTNC_OK;
}

static attnc_status check_distinct(const HostTensor *slots, int64_t count, attnc_error *error) {
  bool *taken = calloc(count + 1, sizeof *taken);
  if (!taken)
    return out_of_memory(error);
  int64_t repeated = -1;
  for (int64_t i = 0; i < tensor_elements(slots) && repeated < 0; i++) {
    int64_t at = (int64_t)element_of(slots, i);
    repeated = taken[at + 1] ? at : -1;
    taken[at + 1] = true;
  }
  free(taken);
  return repeated < 0 ? ATTNC_OK : fail(error, ATTNC_INVALID, "slots holds %lld twice", (long long)repeated);
}

attnc_status check_row_indices(const Workload *workload, attnc_error *error) {
  for (const char *const *name = (const char *[]){"q_positions", "k_positions", NULL}; *name; name++)
    if (workload_built_in(workload, *name))
      TRY(check_range(workload_built_in(workload, *name), table_rows(workload), "rows in the rotary tables", error));
  bool from_files = !workload->options;
  if (!workload_built_in(workload, "slots"))
    return from_files && workload_built_in(workload, "k_new")
               ? check_new_tokens(&workload->problem, &workload->tensors, error)
               : ATTNC_OK;
  TRY(check_range(workload_built_in(workload, "slots"), slot_count(workload), "slots in the cache", error));
  return check_distinct(workload_built_in(workload, "slots"), slot_count(workload), error);
}
