#include "tools/attnc/data/descale_data.h"

#include "lib/core/dtype.h"
#include "lib/ops/descales.h"
#include "runtime/launch/binding.h"

#include <math.h>
#include <string.h>

enum { INT8_DEVIATION = 32, QUERY_DEVIATION = 3 };

/* Packed sequences may each end in a part of a block. */
int64_t descale_extent(const Sizes *sizes, const Problem *problem, const char *extent) {
  bool of_keys = !strcmp(extent, "kv_descale_blocks");
  if (!of_keys && strcmp(extent, "q_descale_blocks") != 0)
    return UNKNOWN_SIZE;
  int64_t size = of_keys ? problem->kv_descale_block : problem->q_descale_block;
  int64_t length = of_keys ? sizes->seq_k : sizes->seq_q;
  if (problem_extent(problem, of_keys ? "total_k" : "total_q") < 0)
    return (length + size - 1) / size;
  const SequenceLengths *total = sizes->lengths ? &sizes->lengths->total : NULL;
  return (!total ? sizes->batch * length : of_keys ? total->keys : total->queries) / size + sizes->batch;
}

static double first_block(const Draw *draw) {
  const Problem *problem = &draw->workload->problem;
  bool of_keys = !strcmp(draw->tensor->name, "cu_blocks_k");
  const HostTensor *offsets = workload_built_in(draw->workload, of_keys ? "cu_seqlens_k" : "cu_seqlens_q");
  double size = of_keys ? problem->kv_descale_block : problem->q_descale_block, blocks = 0;
  for (int64_t i = 0; i < draw->index; i++)
    blocks += ceil((element_of(offsets, i + 1) - element_of(offsets, i)) / size);
  return blocks;
}

static double wide_integer(const Draw *draw) { return INT8_DEVIATION * random_normal_value(draw); }

/* Real values keep the size that they have without a descale. Those of tokens and blocks spread wider, so that a wrong
 * one shows. */
static double descale(const Draw *draw) {
  const Problem *problem = &draw->workload->problem;
  char side = *draw->tensor->name;
  DescaleKind kind;
  descale_of(problem, side, &kind);
  double near_one = exp2((random_uniform_value(draw) - 0.5) * (kind == PER_TOKEN || kind == PER_BLOCK ? 2 : 1));
  if (built_in_tensor(problem, (char[]){side, '\0'})->dtype != ATTNC_I8)
    return near_one;
  return near_one * (side == 'q' ? QUERY_DEVIATION : 1) / INT8_DEVIATION;
}

Maker *descale_maker(const Problem *problem, const char *tensor) {
  if (!strcmp(tensor, "cu_blocks_q") || !strcmp(tensor, "cu_blocks_k"))
    return first_block;
  const TensorSpec *own = problem->op == ATTNC_OP_ATTENTION ? descale_of(problem, *tensor, &(DescaleKind){0}) : NULL;
  if (own && !strcmp(own->name, tensor))
    return descale;
  return own && !tensor[1] && built_in_tensor(problem, tensor)->dtype == ATTNC_I8 ? wide_integer : NULL;
}
