/* Seeded random inputs. A value depends on the seed, the tensor's name and its index, and never on the threads. */
#ifndef ATTNC_TOOLS_ATTNC_DATA_RANDOM_H
#define ATTNC_TOOLS_ATTNC_DATA_RANDOM_H

#include "lib/text/typed_expr.h"
#include "tools/attnc/data/workload.h"

/* One element to make. The workload's earlier tensors already have their data, and all have their shapes. */
typedef struct {
  const Workload *workload;
  const HostTensor *tensor;
  int64_t index;
  uint64_t bits;
  const TypedExpr *fill;
  uint64_t stream; /* the same for all of the tensor's elements */
} Draw;

typedef double Maker(const Draw *draw);
double random_uniform_value(const Draw *draw);
double random_normal_value(const Draw *draw);
double score_deviation(const Problem *problem); /* of random queries with random keys */

/* Fills one of the workload's inputs with values that suit it. */
attnc_status random_input(const Workload *workload, HostTensor *tensor, int64_t seed, attnc_error *error);

/* Whether standard normal values in this tensor would blow up a linear attention's state, which changes its time. */
bool random_bounds_state(const Problem *problem, const char *tensor);

/* Fills any tensor of floats quickly, with random picks among a few thousand standard normal values. */
void random_pattern(HostTensor *tensor, int64_t seed);

#endif
