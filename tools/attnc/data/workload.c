#include "tools/attnc/data/workload.h"

#include "lib/core/error.h"
#include "lib/ops/training.h"
#include "lib/os/machine.h"
#include "lib/text/typed_expr.h"
#include "runtime/launch/binding.h"
#include "tools/attnc/data/block_data.h"
#include "tools/attnc/data/cache_data.h"
#include "tools/attnc/data/descale_data.h"
#include "tools/attnc/data/listed_lengths.h"
#include "tools/attnc/data/random.h"
#include "tools/attnc/data/row_data.h"
#include "tools/attnc/formats/safetensors.h"
#include "tools/reference/reference.h"

#include <stdlib.h>
#include <string.h>

enum { DEFAULT_LENGTH = 512, CHECKPOINTS = 2 };

/* The keys that an input file sets, each from one axis of a tensor, counted from its end. */
#define KEY(key, field, tensor, axis, ...) {key, tensor, offsetof(attnc_problem, field), axis, __VA_ARGS__}
static const struct {
  const char *key, *tensor;
  size_t offset;
  int axis;
  attnc_op op;
  bool optional;
  int factor; /* from the axis to the key; default: 1 */
} KEYS_FROM_SHAPES[] = {
    KEY("heads", heads, "q", -2, ATTNC_OP_ATTENTION),
    KEY("kv-heads", kv_heads, "k", -2, ATTNC_OP_ATTENTION),
    KEY("head-dim", head_dim, "q", -1, ATTNC_OP_ATTENTION),
    KEY("v-head-dim", v_head_dim, "v", -1, ATTNC_OP_ATTENTION),
    KEY("rotary-dim", rotary_dim, "rotary_cos", -1, ATTNC_OP_ATTENTION, true, 2),
    KEY("head-dim", head_dim, "out_a", -1, ATTNC_OP_MERGE, true),
    KEY("head-dim", head_dim, "out_parts", -1, ATTNC_OP_MERGE, true),
    KEY("heads", heads, "x", -2, ATTNC_OP_QUANTISE),
    KEY("head-dim", head_dim, "x", -1, ATTNC_OP_QUANTISE),
    KEY("head-dim", head_dim, "k_new", -1, ATTNC_OP_APPEND),
    KEY("v-head-dim", v_head_dim, "v_new", -1, ATTNC_OP_APPEND),
    KEY("rotary-dim", rotary_dim, "rotary_cos", -1, ATTNC_OP_APPEND, true, 2),
    KEY("heads", heads, "q", -2, ATTNC_OP_GATED_DELTA),
    KEY("v-heads", v_heads, "v", -2, ATTNC_OP_GATED_DELTA),
    KEY("head-dim", head_dim, "q", -1, ATTNC_OP_GATED_DELTA),
    KEY("v-head-dim", v_head_dim, "v", -1, ATTNC_OP_GATED_DELTA),
    KEY("heads", heads, "k", -2, ATTNC_OP_GATED_DELTA_SCAN),
    KEY("v-heads", v_heads, "u", -2, ATTNC_OP_GATED_DELTA_SCAN),
    KEY("head-dim", head_dim, "k", -1, ATTNC_OP_GATED_DELTA_SCAN),
    KEY("v-head-dim", v_head_dim, "u", -1, ATTNC_OP_GATED_DELTA_SCAN),
    KEY("channels", channels, "x", -1, ATTNC_OP_CAUSAL_CONV),
    KEY("conv-width", conv_width, "weight", -1, ATTNC_OP_CAUSAL_CONV, true),
    KEY("heads", heads, "x", -2, ATTNC_OP_GATED_NORM),
    KEY("head-dim", head_dim, "x", -1, ATTNC_OP_GATED_NORM),
    KEY("heads", heads, "q", -2, ATTNC_OP_INDEXER),
    KEY("head-dim", head_dim, "q", -1, ATTNC_OP_INDEXER),
    KEY("top-k", top_k, "key_indices", -1, ATTNC_OP_INDEXER, true),
};

/* The size of each extent that a problem's tensors name. */
static const struct {
  const char *extent;
  size_t offset;
} EXTENTS[] = {
    {"batch", offsetof(Sizes, batch)},       {"seq_q", offsetof(Sizes, seq_q)},
    {"seq_k", offsetof(Sizes, seq_k)},       {"heads", offsetof(Sizes, heads)},
    {"kv_heads", offsetof(Sizes, kv_heads)}, {"draft_tokens", offsetof(Sizes, seq_q)},
};

/* A slot for each state that is read and each that is written, after one that stays unused. */
static int64_t pool_size(const Problem *problem, const Sizes *sizes) {
  const TensorSpec *writes = problem_tensor(problem, "write_slots");
  int64_t checkpoints = problem_tensor(problem, "checkpoint_slots") ? CHECKPOINTS : 0;
  return 1 + sizes->batch * (1 + checkpoints + (!writes ? 0 : writes->rank == 2 ? sizes->seq_q : 1));
}

static int64_t size_of_extent(const Problem *problem, const Sizes *sizes, const char *extent) {
  if (!strcmp(extent, "v_heads"))
    return sizes->heads * (problem->v_heads / problem->heads);
  if (!strcmp(extent, "pool_slots"))
    return pool_size(problem, sizes);
  if (!strcmp(extent, "checkpoints"))
    return CHECKPOINTS;
  if (!strcmp(extent, "spare_inputs")) /* packed sequences are up to twice as long as their mean */
    return problem_tensor(problem, "accepted") ? sizes->seq_q * (problem_extent(problem, "total_q") < 0 ? 1 : 2) : 0;
  if (!strcmp(extent, "total_q"))
    return sizes->lengths ? sizes->lengths->total.queries : sizes->batch * sizes->seq_q;
  if (!strcmp(extent, "total_k"))
    return sizes->lengths ? sizes->lengths->total.keys : sizes->batch * sizes->seq_k;
  for (size_t i = 0; i < COUNT_OF(EXTENTS); i++)
    if (strcmp(EXTENTS[i].extent, extent) == 0)
      return *(const int64_t *)((const char *)sizes + EXTENTS[i].offset);
  return UNKNOWN_SIZE;
}

Sizes sizes_given(const attnc_options *options) {
  const attnc_problem *problem = &options->problem;
  return (Sizes){.batch = options_given(options, "batch") ? problem->batch : NOT_GIVEN,
                 .seq_q = options_given(options, "seq-q") ? problem->seq_q : NOT_GIVEN,
                 .seq_k = options_given(options, "seq-k") ? problem->seq_k : NOT_GIVEN,
                 .heads = NOT_GIVEN,
                 .kv_heads = NOT_GIVEN,
                 .lengths = options->lengths.count ? &options->lengths : NULL};
}

static int64_t given_or(int64_t size, int64_t otherwise) { return size == NOT_GIVEN ? otherwise : size; }

static int64_t at_least(int64_t size, int64_t least) { return size > least ? size : least; }

Sizes sizes_with_defaults(Sizes sizes, const Problem *problem) {
  if (sizes.lengths) {
    sizes.batch = sizes.lengths->count;
    sizes.seq_q = at_least(sizes.seq_q, sizes.lengths->longest.queries);
    sizes.seq_k = at_least(sizes.seq_k, sizes.lengths->longest.keys);
  }
  return (Sizes){.batch = given_or(sizes.batch, 1),
                 .seq_q = given_or(sizes.seq_q, given_or(sizes.seq_k, DEFAULT_LENGTH)),
                 .seq_k = given_or(sizes.seq_k, given_or(sizes.seq_q, DEFAULT_LENGTH)),
                 .heads = given_or(sizes.heads, problem->heads),
                 .kv_heads = given_or(sizes.kv_heads, problem->kv_heads),
                 .lengths = sizes.lengths};
}

/* A size for an axis that may have any, from the expression that indexes it. */
static int64_t guess_size(const Problem *problem, const TensorSpec *spec, int axis, Sizes sizes) {
  if (built_in_tensor(problem, "kv_indptr")) /* a sequence may fill its last page */
    sizes.seq_k = cache_extent(&sizes, problem, "max_pages") * cache_extent(&sizes, problem, "page_size");
  int64_t spread = problem_extent(problem, "total_q") < 0 || sizes.lengths ? 1 : 2,
          size = 0; /* random lengths differ */
  int64_t unknown = 2 * (sizes.seq_q > sizes.seq_k ? sizes.seq_q : sizes.seq_k) + 1;
  int64_t of_variable[VAR_COUNT] = {[VAR_B] = sizes.batch,
                                    [VAR_H] = sizes.heads,
                                    [VAR_Q_IDX] = spread * sizes.seq_q,
                                    [VAR_KV_IDX] = spread * sizes.seq_k,
                                    [VAR_Q_POS] = spread * sizes.seq_k};
  for (ExprUse kind = USE_MASK; kind <= USE_SCORE; kind++) {
    TypedExpr *typed;
    if (typed_expr_parse(kind, kind == USE_MASK ? problem->mask : problem->score, problem, &typed, NULL) != ATTNC_OK)
      continue;
    for (const Term *term = typed->terms; term < typed->terms + typed->count; term++) {
      if (term->operation != EXPR_INDEX || &problem->tensors[term->index] != spec)
        continue;
      const Term *index = &typed->terms[term->operands[axis]];
      int64_t needed = index->operation == TERM_VARIABLE && of_variable[index->index] ? of_variable[index->index]
                       : index->operation == EXPR_INTEGER && index->integer < unknown ? index->integer + 1
                                                                                      : unknown;
      size = needed > size ? needed : size;
    }
    free(typed);
  }
  return size ? size : spec->is_own ? 1 : unknown;
}

/* Unless a file gives them, the indexer's logits have room for the longest sequence that k could hold. */
static void settle_logits(const Problem *problem, Bindings *bindings) {
  int logits = problem_extent(problem, "logit_keys"), table = problem_extent(problem, "max_pages");
  if (logits < 0 || bindings->extents[logits] != UNKNOWN_SIZE)
    return;
  const TensorSpec *k = problem_tensor(problem, "k");
  bindings->extents[logits] = axis_size(&k->axes[k->row_axis], bindings) * (table < 0 ? 1 : bindings->extents[table]);
}

/* `sizes` is NULL if only the bindings are to decide. */
static attnc_status add_shape(Workload *workload, const TensorSpec *spec, const Bindings *bindings, const Sizes *sizes,
                              attnc_error *error) {
  TensorSet *set = &workload->tensors;
  HostTensor *tensor = &set->items[set->count++];
  *tensor = (HostTensor){.dtype = spec->dtype, .rank = spec->rank};
  memcpy(tensor->name, spec->name, sizeof tensor->name);
  if (spec->learns)
    memcpy(tensor->shape, set->items[spec->learns].shape, sizeof tensor->shape);
  for (int axis = 0; axis < spec->rank && !spec->learns; axis++) {
    tensor->shape[axis] = axis_size(&spec->axes[axis], bindings);
    if (spec->axes[axis].size == ANY_SIZE && sizes)
      tensor->shape[axis] = guess_size(&workload->problem, spec, axis, *sizes);
    const HostTensor *bias = spec->is_output && spec->axes[axis].size == ANY_SIZE ? tensors_find(set, "bias") : NULL;
    if (bias) /* a packed batch's dbias is as large */
      tensor->shape[axis] = spec->rank - axis <= bias->rank ? bias->shape[bias->rank - spec->rank + axis] : 1;
    if (tensor->shape[axis] == UNKNOWN_SIZE)
      return fail(error, ATTNC_INVALID, "no flag gives the %s of %s: pass that tensor with --input",
                  spec->axes[axis].extent, spec->name);
  }
  return tensor_check_size(tensor, error);
}

const HostTensor *workload_built_in(const Workload *workload, const char *name) {
  return built_in_tensor(&workload->problem, name) ? tensors_find(&workload->tensors, name) : NULL;
}

const TensorSpec *fill_target(const Problem *problem, const char *name) {
  for (const TensorSpec *spec = problem->tensors; spec < problem->tensors + problem->tensor_count; spec++)
    if (!spec->is_own && same_word(spec->name, name) && !problem_tensor(problem, name))
      return spec;
  return problem_tensor(problem, name);
}

attnc_status workload_shape(const attnc_options *options, Sizes sizes, const char *target, Workload *workload,
                            attnc_error *error) {
  Problem *problem = &workload->problem;
  TRY(problem_resolve(attnc_options_problem(options), target, problem, error));
  if (sizes.lengths)
    TRY(check_listed_lengths(options, &sizes, problem, error));
  if (options_given(options, "kept-blocks") && !problem->q_block_size)
    return fail(error, ATTNC_INVALID, "kept-blocks is for lists of blocks, which q-block-size asks for");
  sizes = sizes_with_defaults(sizes, problem);
  Bindings bindings = {0};
  for (int i = 0; i < problem->extent_count; i++) {
    int64_t size = size_of_extent(problem, &sizes, problem->extents[i]);
    size = size == UNKNOWN_SIZE ? block_extent(options, &sizes, problem, problem->extents[i]) : size;
    size = size == UNKNOWN_SIZE ? descale_extent(&sizes, problem, problem->extents[i]) : size;
    bindings.extents[i] = size == UNKNOWN_SIZE ? row_extent(&sizes, problem, problem->extents[i]) : size;
  }
  TRY(settle_chunks(problem, &bindings, error));
  settle_logits(problem, &bindings);
  for (int i = 0; i < problem->tensor_count; i++)
    TRY(add_shape(workload, &problem->tensors[i], &bindings, &sizes, error));
  workload->options = options;
  workload->lengths = sizes.lengths;
  for (int i = 0; i < options->fill_count; i++) {
    const TensorSpec *spec = fill_target(problem, options->fills[i].name);
    if (!spec || spec->is_output)
      return fail(error, ATTNC_INVALID, "fill names %s, but the problem has no such input", options->fills[i].name);
  }
  return ATTNC_OK;
}

/* A file's tensor that is declared, or that an expression names. */
static bool is_callers_own(const HostTensor *tensor, const attnc_problem *problem) {
  for (uint32_t i = 0; i < problem->operand_count; i++)
    if (problem->operands[i].kind != ATTNC_OPERAND_BUILT_IN && strcmp(problem->operands[i].name, tensor->name) == 0)
      return true;
  return source_mentions(problem->score, tensor->name) || source_mentions(problem->mask, tensor->name);
}

static attnc_status adopt_sizes(const TensorSet *files, attnc_problem *problem, attnc_error *error) {
  for (size_t i = 0; i < COUNT_OF(KEYS_FROM_SHAPES); i++) {
    const HostTensor *tensor = tensors_find(files, KEYS_FROM_SHAPES[i].tensor);
    if (KEYS_FROM_SHAPES[i].op != problem->op ||
        (KEYS_FROM_SHAPES[i].optional && (!tensor || !tensor->rank || is_callers_own(tensor, problem))))
      continue;
    if (problem->v_in_k && *KEYS_FROM_SHAPES[i].tensor == 'v') /* that key must be given, unless q tells it */
      continue;
    if (!tensor)
      return fail(error, ATTNC_INVALID, "the input has no tensor named %s", KEYS_FROM_SHAPES[i].tensor);
    if (tensor->rank < 3 && !KEYS_FROM_SHAPES[i].optional)
      return fail(error, ATTNC_INVALID, "%s has %d axes, and needs [batch, length, heads, head size]", tensor->name,
                  tensor->rank);
    int64_t size = tensor->shape[tensor->rank + KEYS_FROM_SHAPES[i].axis];
    size *= KEYS_FROM_SHAPES[i].factor ? KEYS_FROM_SHAPES[i].factor : 1;
    const HostTensor *rope =
        problem->v_in_k && !strcmp(KEYS_FROM_SHAPES[i].key, "head-dim") ? tensors_find(files, "q_rope") : NULL;
    if (rope && rope->rank && size <= MAX_EXTENT && !is_callers_own(rope, problem)) {
      problem->v_head_dim = problem->v_head_dim ? problem->v_head_dim : (int32_t)size;
      size += rope->shape[rope->rank - 1];
    }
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

static attnc_status adopt_operand(const HostTensor *tensor, attnc_options *options, attnc_error *error) {
  attnc_operand operand = {.name = tensor->name, .dtype = tensor->dtype, .rank = tensor->rank};
  operand.kind = is_callers_own(tensor, &options->problem) ? ATTNC_OPERAND_TENSOR : ATTNC_OPERAND_BUILT_IN;
  return options_set_operand(options, operand, error);
}

/* A declared scalar takes its value from a file's tensor of that name, which then leaves the set. */
static attnc_status adopt_scalars(TensorSet *files, attnc_options *options, attnc_error *error) {
  for (attnc_operand *operand = options->operands; operand < options->operands + options->problem.operand_count;
       operand++) {
    HostTensor *tensor = (HostTensor *)tensors_find(files, operand->name);
    if (operand->kind != ATTNC_OPERAND_SCALAR || !tensor)
      continue;
    if (tensor_elements(tensor) != 1)
      return fail(error, ATTNC_INVALID, "%s is declared as a scalar, but the input has %lld elements of it",
                  tensor->name, (long long)tensor_elements(tensor));
    tensor_load(tensor, 0, 1, &operand->value);
    if (!operand->dtype && (tensor->dtype == ATTNC_I32 || tensor->dtype == ATTNC_I64))
      operand->dtype = ATTNC_I32;
    free(tensor->data);
    *tensor = files->items[--files->count];
  }
  return ATTNC_OK;
}

static attnc_status adopt_types(TensorSet *files, attnc_options *options, attnc_error *error) {
  TRY(adopt_scalars(files, options, error));
  for (const HostTensor *tensor = files->items; tensor < files->items + files->count; tensor++)
    TRY(adopt_operand(tensor, options, error));
  /* The outputs follow the first of these that is 16 bits wide. */
  static const char *const LEADERS[] = {"q", "v", "u", "out_a", "out_parts", "x"};
  for (size_t i = 0; i < COUNT_OF(LEADERS) && !options->problem.dtype; i++) {
    const HostTensor *leader = tensors_find(files, LEADERS[i]);
    attnc_dtype dtype = leader && !is_callers_own(leader, &options->problem) ? leader->dtype : ATTNC_DTYPE_DEFAULT;
    options->problem.dtype = dtype == ATTNC_BF16 || dtype == ATTNC_FP16 ? dtype : ATTNC_DTYPE_DEFAULT;
  }
  bool keeps_type = options->problem.op == ATTNC_OP_CAUSAL_CONV || options->problem.op == ATTNC_OP_GATED_NORM;
  if (keeps_type && !options->problem.dtype && tensors_find(files, "x")->dtype == ATTNC_F32)
    options->problem.dtype = ATTNC_F32;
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
  if (given->op == ATTNC_OP_GATED_DELTA && tensors_find(files, "dfinal_state")) /* which may be the only seed */
    given->backward = false;
  TRY(problem_resolve(given, target, problem, error));
  for (int i = 0; i < invocation->options->fill_count; i++) {
    const TensorSpec *spec = fill_target(problem, invocation->options->fills[i].name);
    if (!spec || !tensors_find(files, spec->name))
      return fail(error, ATTNC_INVALID, "fill names %s, but with --input every tensor comes from the files",
                  invocation->options->fills[i].name);
  }
  Bindings bindings;
  TRY(bind_files(problem, files, &bindings, error));
  settle_logits(problem, &bindings);
  adopt_hint(problem, &bindings, "batch", &given->batch);
  adopt_hint(problem, &bindings, "seq_q", &given->seq_q);
  adopt_hint(problem, &bindings, "seq_k", &given->seq_k);
  if (!given->seq_q && given->batch && problem_extent(problem, "total_q") >= 0)
    given->seq_q = bindings.extents[problem_extent(problem, "total_q")] / given->batch;
  TRY(problem_resolve(given, target, problem, error));

  for (int i = 0; i < problem->tensor_count; i++) {
    HostTensor *found = (HostTensor *)tensors_find(files, problem->tensors[i].name);
    if (found) {
      workload->tensors.items[workload->tensors.count++] = *found;
      found->data = NULL;
    } else {
      TRY(add_shape(workload, &problem->tensors[i], &bindings, NULL, error));
    }
  }
  TRY(check_row_indices(workload, error));
  return reference_check_inputs(problem, &workload->tensors, error);
}

attnc_status workload_read(const Invocation *invocation, const char *target, Workload *workload, attnc_error *error) {
  if (invocation->inputs.count == 0)
    return workload_shape(invocation->options, sizes_given(invocation->options), target, workload, error);
  if (invocation->options->lengths.count)
    return fail(error, ATTNC_INVALID, "lengths is for random data, but --input gives all the data");
  if (options_given(invocation->options, "kept-blocks"))
    return fail(error, ATTNC_INVALID, "kept-blocks is for random data, but --input gives all the data");
  TensorSet files = {0};
  attnc_status status = adopt_files(invocation, &files, target, workload, error);
  tensors_free(&files);
  return status;
}

static bool has_fill(const Workload *workload, const TensorSpec *spec) {
  for (int i = 0; workload->options && i < workload->options->fill_count; i++)
    if (fill_target(&workload->problem, workload->options->fills[i].name) == spec)
      return true;
  return false;
}

static bool is_read(const TensorSpec *spec) { return !spec->is_output || spec->is_updated; }

static bool takes_pattern(const Workload *workload, const TensorSpec *spec) {
  return spec->is_matrix && !has_fill(workload, spec) && !random_bounds_state(&workload->problem, spec->name);
}

static bool needs_storage(const Workload *workload, const TensorSpec *spec, Purpose purpose) {
  return purpose == FOR_RESULTS || (is_read(spec) && !takes_pattern(workload, spec));
}

/* Linux grants more memory than it has, and then kills a process that uses it. */
static attnc_status check_memory(const Workload *workload, Purpose purpose, int copies, attnc_error *error) {
  double bytes = 0, memory = (double)os_memory_bytes();
  for (int i = 0; i < workload->tensors.count; i++)
    if (needs_storage(workload, &workload->problem.tensors[i], purpose))
      bytes += (double)tensor_bytes(&workload->tensors.items[i]) * copies;
  if (bytes > memory)
    return fail(error, ATTNC_OUT_OF_MEMORY,
                "the tensors need %.1f GiB of host memory, and this machine has %.1f; lower batch, seq-q or seq-k",
                bytes / 0x1p30, memory / 0x1p30);
  return ATTNC_OK;
}

attnc_status workload_check_simulated(const Workload *workload, Purpose purpose, attnc_error *error) {
  return check_memory(workload, FOR_RESULTS, purpose == FOR_RESULTS ? 2 : 1, error);
}

attnc_status workload_fill(Workload *workload, Purpose purpose, int64_t seed, attnc_error *error) {
  bool reads_back = workload->problem.backward && workload->problem.op == ATTNC_OP_ATTENTION;
  workload->lacks_saved = reads_back && !tensors_find(&workload->tensors, "out")->data;
  if (reads_back && workload->lacks_saved != !tensors_find(&workload->tensors, "lse")->data)
    return fail(error, ATTNC_INVALID, "the input has only one of out and lse: backward needs both, or computes both");
  const HostTensor *residual = reads_back ? workload_built_in(workload, RESIDUAL) : NULL;
  if (residual && residual->data && workload->lacks_saved)
    return fail(error, ATTNC_INVALID, "the input has " RESIDUAL ", but not the out and lse that it belongs to");
  workload->lacks_residual =
      residual && (workload->lacks_saved ? workload->problem.delta_from != ATTNC_DELTA_FROM_AUTO : !residual->data);
  TRY(check_memory(workload, purpose, 1, error));
  for (int i = 0; i < workload->tensors.count; i++) {
    const TensorSpec *spec = &workload->problem.tensors[i];
    HostTensor *tensor = &workload->tensors.items[i];
    if (!tensor->data && needs_storage(workload, spec, purpose)) {
      TRY(tensor_allocate(tensor, error));
      if (is_read(spec))
        TRY(random_input(workload, tensor, seed, error));
    }
    if (spec->is_updated && purpose == FOR_RESULTS)
      TRY(tensor_remember(tensor, error));
  }
  TRY(check_row_indices(workload, error));
  return reference_check_inputs(&workload->problem, &workload->tensors, error);
}

bool workload_passes(const Workload *workload, int index) {
  const TensorSpec *spec = &workload->problem.tensors[index];
  return !(workload->lacks_residual && spec->is_saved && spec->optional);
}

void workload_free(Workload *workload) { tensors_free(&workload->tensors); }

void workload_describe(const Workload *workload, Text *text) {
  const char *separator = "";
  for (int i = 0; i < workload->tensors.count; i++) {
    const HostTensor *tensor = &workload->tensors.items[i];
    if ((workload->problem.tensors[i].is_output && !workload->problem.tensors[i].is_updated) ||
        workload->problem.tensors[i].is_saved)
      continue;
    text_append(text, "%s%s %s [", separator, tensor->name, attnc_dtype_name(tensor->dtype));
    for (int axis = 0; axis < tensor->rank; axis++)
      text_append(text, "%s%lld", axis ? "," : "", (long long)tensor->shape[axis]);
    text_append(text, "]");
    separator = ", ";
  }
  if (workload->problem.causal)
    text_append(text, ", causal");
  for (const ScalarSpec *scalar = workload->problem.scalars;
       scalar < workload->problem.scalars + workload->problem.scalar_count; scalar++)
    if (!strcmp(scalar->name, "dropout_seed") || !strcmp(scalar->name, "dropout_offset"))
      text_append(text, ", %s %llu", scalar->name, (unsigned long long)scalar->integer);
    else if (strcmp(scalar->name, "scale") != 0 && !strstr(scalar->name, "_block_lists"))
      text_append(text, ", %s %.10g", scalar->name, scalar->is_integer ? (double)scalar->integer : scalar->real);
  if (*workload->problem.score)
    text_append(text, ", score %s", workload->problem.score);
  if (*workload->problem.mask)
    text_append(text, ", mask %s", workload->problem.mask);
}
