#include "test/api/lookup.h"

#include "lib/text/expr.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { POISON = 0x7fc1 };

const attnc_problem base_problem = {ATTNC_SIZE(attnc_problem), .heads = 2, .kv_heads = 1,
                                    .head_dim = HEAD_DIM,      .scale = 4, .has_scale = 1};
const Sizes small = {2, 70, 130, 2, 1, HEAD_DIM}, tiny = {1, 3, 5, 2, 1, HEAD_DIM};

attnc_problem variant(int number, char score[32]) {
  snprintf(score, 32, "min(score, %d)", 1000 + number);
  attnc_problem problem = base_problem;
  problem.score = score;
  problem.seq_q = 40; /* small tiles compile fastest */
  return problem;
}

Lookup lay_out(Sizes sizes, int gap, int skew) {
  Lookup lookup = {.sizes = sizes};
  attention_args(sizes, lookup.tensors);
  for (int i = 0; i < LSE; i++) {
    int64_t *shape = lookup.tensors[i].shape, *strides = lookup.tensors[i].strides, row = HEAD_DIM + (i + 1) * gap;
    strides[1] = i % 2 ? row : row * shape[2];
    strides[2] = i % 2 ? row * shape[1] : row;
    strides[0] = row * shape[1] * shape[2];
    lookup.starts[i] = lookup.pool_size + skew;
    lookup.pool_size += (skew + shape[0] * strides[0] + 7) / 8 * 8;
  }
  lookup.starts[LSE] = lookup.pool_size;
  lookup.pool_size += 2 * sizes.batch * sizes.heads * sizes.seq_q;
  return lookup;
}

static uint16_t element(int tensor, const Sizes *sizes, int64_t batch, int64_t row, int64_t head, int column) {
  bool is_query = tensor == Q || tensor == OUT;
  if (is_query && !sizes->seq_k)
    return 0;
  int64_t key = is_query ? (row * 7 + head) % sizes->seq_k : row;
  int64_t kv_head = is_query ? head / (sizes->heads / sizes->kv_heads) : head;
  if (tensor == V || tensor == OUT)
    return 0x3f00 + (key + 3 * column + 5 * kv_head + 11 * batch) % 512;
  return key >> column % 8 & 1 ? 0xbf80 : 0x3f80; /* minus one or one */
}

static void write_tensor(const Lookup *lookup, int i, uint16_t *pool) {
  const int64_t *shape = lookup->tensors[i].shape, *strides = lookup->tensors[i].strides;
  for (int64_t batch = 0; batch < shape[0]; batch++)
    for (int64_t row = 0; row < shape[1]; row++)
      for (int64_t head = 0; head < shape[2]; head++)
        for (int column = 0; column < HEAD_DIM; column++)
          pool[lookup->starts[i] + batch * strides[0] + row * strides[1] + head * strides[2] + column] =
              element(i, &lookup->sizes, batch, row, head, column);
}

static attnc_status launch_in(attnc_context *context, const attnc_plan *plan, Lookup *lookup, uint16_t *pool,
                              attnc_error *cause) {
  size_t pool_bytes = 2 * lookup->pool_size, workspace_bytes = 0;
  void *memory = NULL, *workspace = NULL;
  attnc_args args = {ATTNC_SIZE(attnc_args), .tensor_count = ATTENTION_TENSORS, .tensors = lookup->tensors};
  attnc_status status = attnc_plan_workspace(plan, &args, &workspace_bytes, cause);
  status = status ? status : attnc_memory_allocate(context, workspace_bytes, &workspace, cause);
  status = status ? status : attnc_memory_allocate(context, pool_bytes, &memory, cause);
  for (int i = 0; memory && i < ATTENTION_TENSORS; i++)
    lookup->tensors[i].data = (uint16_t *)memory + lookup->starts[i];
  status = status ? status : attnc_memory_write(context, memory, pool, pool_bytes, cause);
  status = status ? status : attnc_plan_launch(plan, &args, workspace, workspace_bytes, NULL, cause);
  status = status ? status : attnc_memory_read(context, pool, memory, pool_bytes, cause);
  attnc_memory_free(context, memory);
  attnc_memory_free(context, workspace);
  return status;
}

attnc_status look_up(attnc_context *context, const attnc_plan *plan, Lookup lookup, attnc_error *cause) {
  uint16_t *pool = calloc(2 * lookup.pool_size + 1, sizeof *pool);
  if (!pool)
    return ATTNC_OUT_OF_MEMORY;
  uint16_t *expected = pool + lookup.pool_size;
  for (int64_t i = 0; i < lookup.pool_size; i++)
    pool[i] = POISON;
  for (int i = Q; i <= V; i++)
    write_tensor(&lookup, i, pool);
  memcpy(expected, pool, 2 * lookup.pool_size);
  write_tensor(&lookup, OUT, expected);
  attnc_status status = launch_in(context, plan, &lookup, pool, cause);
  bool right = !memcmp(pool, expected, 2 * lookup.starts[LSE]);
  for (int64_t at = lookup.starts[LSE]; at < lookup.pool_size; at += 2) {
    float lse;
    memcpy(&lse, pool + at, sizeof lse);
    right &= lookup.sizes.seq_k ? fabs(lse - base_problem.scale * HEAD_DIM) < 0.02 : lse == -INFINITY;
  }
  free(pool);
  if (status == ATTNC_OK && !right)
    *cause = (attnc_error){.status = status = ATTNC_DRIVER_FAILED, .message = "the result is wrong"};
  return status;
}

attnc_status create_and_look_up(attnc_context *context, attnc_problem problem, Lookup lookup, attnc_error *cause) {
  attnc_plan *plan;
  attnc_status status = attnc_plan_create(context, &problem, &plan, cause);
  status = status ? status : look_up(context, plan, lookup, cause);
  attnc_plan_destroy(plan);
  return status;
}

attnc_context *open_context(const char *device) {
  attnc_context *context = NULL;
  assert_ok(
      attnc_context_create(&(attnc_context_desc){ATTNC_SIZE(attnc_context_desc), .device = device}, &context, &error));
  return context;
}

bool whole_job(attnc_problem problem) {
  attnc_context *context;
  attnc_error cause;
  attnc_context_desc desc = {ATTNC_SIZE(attnc_context_desc), .device = "sim:gfx942"};
  attnc_status status = attnc_context_create(&desc, &context, &cause);
  status = status ? status : create_and_look_up(context, problem, lay_out(tiny, 0, 0), &cause);
  attnc_context_destroy(context);
  if (status != ATTNC_OK)
    print_error("%s\n", cause.message);
  return status == ATTNC_OK;
}

bool deepest_job(void) {
  char score[MAX_EXPR_DEPTH * 16], *end = score;
  int depth = MAX_EXPR_DEPTH - 2;
  for (int i = 0; i < depth; i++)
    end = stpcpy(end, "min(");
  end = stpcpy(end, "score");
  for (int i = 0; i < depth; i++)
    end += sprintf(end, ",%d)", 1000 + i);
  attnc_problem problem = base_problem;
  problem.score = score;
  problem.seq_q = 40;
  return whole_job(problem);
}
