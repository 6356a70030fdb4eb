#include "tools/attnc/workload.h"

#include "lib/error.h"
#include "runtime/binding.h"
#include "tools/attnc/random.h"
#include "tools/attnc/safetensors.h"

#include <stdlib.h>
#include <string.h>

enum { DEFAULT_LENGTH = 512 };

/* The keys that an input file sets, each from one axis of a tensor. Negative axes count from the end. */
static const struct {
  const char *key, *tensor;
  int axis;
  size_t offset;
} KEYS_FROM_SHAPES[] = {
    {"heads", "q", -2, offsetof(attnc_problem, heads)},
    {"kv-heads", "k", -2, offsetof(attnc_problem, kv_heads)},
    {"head-dim", "q", -1, offsetof(attnc_problem, head_dim)},
    {"v-head-dim", "v", -1, offsetof(attnc_problem, v_head_dim)},
};

/* The size of each extent that a problem's tensors name. */
static const struct {
  const char *extent;
  size_t offset;
} EXTENTS[] = {
    {"batch", offsetof(Sizes, batch)}, {"seq_q", offsetof(Sizes, seq_q)},       {"seq_k", offsetof(Sizes, seq_k)},
    {"heads", offsetof(Sizes, heads)}, {"kv_heads", offsetof(Sizes, kv_heads)},
};

static int64_t size_of_extent(const Sizes *sizes, const char *extent) {
  for (size_t i = 0; i < COUNT_OF(EXTENTS); i++)
    if (strcmp(EXTENTS[i].extent, extent) == 0)
      return *(const int64_t *)((const char *)sizes + EXTENTS[i].offset);
  return UNKNOWN_SIZE;
}

static int64_t given_or(int64_t size, int64_t otherwise) { return size == NOT_GIVEN ? otherwise : size; }

Sizes sizes_with_defaults(Sizes sizes, const Problem *problem) {
  return (Sizes){.batch = given_or(sizes.batch, 1),
                 .seq_q = given_or(sizes.seq_q, given_or(sizes.seq_k, DEFAULT_LENGTH)),
                 .seq_k = given_or(sizes.seq_k, given_or(sizes.seq_q, DEFAULT_LENGTH)),
                 .heads = given_or(sizes.heads, problem->heads),
                 .kv_heads = given_or(sizes.kv_heads, problem->kv_heads)};
}

static attnc_status add_shape(const TensorSpec *spec, const Bindings *bindings, TensorSet *set, attnc_error *error) {
  HostTensor *tensor = &set->items[set->count++];
  *tensor = (HostTensor){.dtype = spec->dtype, .rank = spec->rank};
  memcpy(tensor->name, spec->name, sizeof tensor->name);
  for (int axis = 0; axis < spec->rank; axis++) {
    tensor->shape[axis] = axis_size(&spec->axes[axis], bindings);
    if (tensor->shape[axis] == UNKNOWN_SIZE)
      return fail(error, ATTNC_INVALID, "no flag gives the %s of %s: pass that tensor with --input",
                  spec->axes[axis].extent, spec->name);
  }
  return tensor_check_size(tensor, error);
}

attnc_status workload_shape(const attnc_options *options, Sizes sizes, const char *target, Workload *workload,
                            attnc_error *error) {
  Problem *problem = &workload->problem;
  TRY(problem_resolve(attnc_options_problem(options), target, problem, error));
  sizes = sizes_with_defaults(sizes, problem);
  Bindings bindings = {0};
  for (int i = 0; i < problem->extent_count; i++)
    bindings.extents[i] = size_of_extent(&sizes, problem->extents[i]);
  for (int i = 0; i < problem->tensor_count; i++)
    TRY(add_shape(&problem->tensors[i], &bindings, &workload->tensors, error));
  return ATTNC_OK;
}

static attnc_status adopt_sizes(const TensorSet *files, attnc_problem *problem, attnc_error *error) {
  for (size_t i = 0; i < COUNT_OF(KEYS_FROM_SHAPES); i++) {
    const HostTensor *tensor = tensors_find(files, KEYS_FROM_SHAPES[i].tensor);
    if (!tensor)
      return fail(error, ATTNC_INVALID, "the input has no tensor named %s", KEYS_FROM_SHAPES[i].tensor);
    if (tensor->rank < 3)
      return fail(error, ATTNC_INVALID, "%s has %d axes, and needs [batch, length, heads, head size]", tensor->name,
                  tensor->rank);
    int64_t size = tensor->shape[tensor->rank + KEYS_FROM_SHAPES[i].axis];
    int32_t *field = (int32_t *)((char *)problem + KEYS_FROM_SHAPES[i].offset);
    if (size < 1 || size > MAX_EXTENT)
      return fail(error, ATTNC_INVALID, "the shape of %s gives %s %lld, which must be from 1 to %d", tensor->name,
                  KEYS_FROM_SHAPES[i].key, (long long)size, MAX_EXTENT);
    if (*field && *field != size)
      return fail(error, ATTNC_INVALID, "%s is set to %d, but the shape of %s gives %lld: leave it out, or match it",
                  KEYS_FROM_SHAPES[i].key, *field, tensor->name, (long long)size);
    *field = (int32_t)size;
  }
  return ATTNC_OK;
}

static attnc_status adopt_types(const TensorSet *files, attnc_options *options, attnc_error *error) {
  for (const HostTensor *tensor = files->items; tensor < files->items + files->count; tensor++)
    TRY(options_set_operand(options, tensor->name, tensor->dtype, tensor->rank, error));
  /* The outputs follow the first of these that is 16 bits wide. */
  static const char *const LEADERS[] = {"q", "v"};
  for (size_t i = 0; i < COUNT_OF(LEADERS) && !options->problem.dtype; i++) {
    attnc_dtype dtype = tensors_find(files, LEADERS[i])->dtype;
    options->problem.dtype = dtype == ATTNC_BF16 || dtype == ATTNC_FP16 ? dtype : ATTNC_DTYPE_DEFAULT;
  }
  return ATTNC_OK;
}

static attnc_status bind_files(const Problem *problem, const TensorSet *files, Bindings *bindings, attnc_error *error) {
  attnc_tensor tensors[MAX_TENSORS];
  for (int i = 0; i < files->count; i++) {
    const HostTensor *file = &files->items[i];
    tensors[i] = (attnc_tensor){ATTNC_SIZE(attnc_tensor), file->dtype, file->name, .rank = file->rank};
    memcpy(tensors[i].shape, file->shape, sizeof file->shape);
  }
  attnc_args args = {ATTNC_SIZE(attnc_args), files->count, tensors};
  return bind_arguments(problem, &args, BIND_INPUT_SHAPES, bindings, error);
}

/* A hint that a flag or key gave stays, since it may ask for the plan of larger problems. */
static void adopt_hint(const Problem *problem, const Bindings *bindings, const char *extent, int64_t *hint) {
  int index = problem_extent(problem, extent);
  if (index >= 0 && *hint == 0)
    *hint = bindings->extents[index];
}

static attnc_status adopt_files(const Invocation *invocation, TensorSet *files, const char *target, Workload *workload,
                                attnc_error *error) {
  for (int i = 0; i < invocation->inputs.count; i++)
    TRY(safetensors_read(invocation->inputs.paths[i], files, error));
  attnc_problem *given = &invocation->options->problem;
  Problem *problem = &workload->problem;
  TRY(adopt_sizes(files, given, error));
  TRY(adopt_types(files, invocation->options, error));
  TRY(problem_resolve(given, target, problem, error));
  Bindings bindings;
  TRY(bind_files(problem, files, &bindings, error));
  adopt_hint(problem, &bindings, "batch", &given->batch);
  adopt_hint(problem, &bindings, "seq_q", &given->seq_q);
  adopt_hint(problem, &bindings, "seq_k", &given->seq_k);
  TRY(problem_resolve(given, target, problem, error));

  for (int i = 0; i < problem->tensor_count; i++) {
    HostTensor *found = (HostTensor *)tensors_find(files, problem->tensors[i].name);
    if (found) {
      workload->tensors.items[workload->tensors.count++] = *found;
      found->data = NULL;
    } else {
      TRY(add_shape(&problem->tensors[i], &bindings, &workload->tensors, error));
    }
  }
  return ATTNC_OK;
}

attnc_status workload_read(const Invocation *invocation, const char *target, Workload *workload, attnc_error *error) {
  if (invocation->inputs.count == 0)
    return workload_shape(invocation->options, sizes_given(invocation->options), target, workload, error);
  TensorSet files = {0};
  attnc_status status = adopt_files(invocation, &files, target, workload, error);
  tensors_free(&files);
  return status;
}

attnc_status workload_fill(Workload *workload, Purpose purpose, int64_t seed, attnc_error *error) {
  for (int i = 0; i < workload->tensors.count; i++) {
    const TensorSpec *spec = &workload->problem.tensors[i];
    HostTensor *tensor = &workload->tensors.items[i];
    bool is_read = !spec->is_output || spec->is_updated;
    if (!tensor->data && (purpose == FOR_RESULTS || (is_read && !spec->is_matrix))) {
      TRY(tensor_allocate(tensor, error));
      if (is_read)
        TRY(random_input(workload, tensor, seed, error));
    }
    if (spec->is_updated && purpose == FOR_RESULTS)
      TRY(tensor_remember(tensor, error));
  }
  return ATTNC_OK;
}

void workload_free(Workload *workload) { tensors_free(&workload->tensors); }

void workload_describe(const Workload *workload, Text *text) {
  const char *separator = "";
  for (int i = 0; i < workload->tensors.count; i++) {
    const HostTensor *tensor = &workload->tensors.items[i];
    if (workload->problem.tensors[i].is_output && !workload->problem.tensors[i].is_updated)
      continue;
    text_append(text, "%s%s %s [", separator, tensor->name, attnc_dtype_name(tensor->dtype));
    for (int axis = 0; axis < tensor->rank; axis++)
      text_append(text, "%s%lld", axis ? "," : "", (long long)tensor->shape[axis]);
    text_append(text, "]");
    separator = ", ";
  }
  if (workload->problem.causal)
    text_append(text, ", causal");
}
