#include "lib/core/problem.h"

#include "lib/core/error.h"
#include "lib/core/row_format.h"
#include "lib/core/sized.h"
#include "lib/ops/op.h"
#include "lib/text/options.h"

#include <float.h>
#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <string.h>

const char *const op_names[] = {
    [ATTNC_OP_ATTENTION] = "attention",     [ATTNC_OP_MERGE] = "merge",
    [ATTNC_OP_QUANTISE] = "quantise",       [ATTNC_OP_APPEND] = "append",
    [ATTNC_OP_GATED_DELTA] = "gated-delta", [ATTNC_OP_GATED_DELTA_SCAN] = "gated-delta-scan",
    [ATTNC_OP_INDEXER] = "indexer",         [ATTNC_OP_CAUSAL_CONV] = "causal-conv",
    [ATTNC_OP_GATED_NORM] = "gated-norm",   NULL};
static const OpInfo *const ops[] = {
    [ATTNC_OP_ATTENTION] = &attention_op,     [ATTNC_OP_MERGE] = &merge_op,
    [ATTNC_OP_QUANTISE] = &quantise_op,       [ATTNC_OP_APPEND] = &append_op,
    [ATTNC_OP_GATED_DELTA] = &gated_delta_op, [ATTNC_OP_GATED_DELTA_SCAN] = &gated_delta_scan_op,
    [ATTNC_OP_INDEXER] = &indexer_op,         [ATTNC_OP_CAUSAL_CONV] = &causal_conv_op,
    [ATTNC_OP_GATED_NORM] = &gated_norm_op};

const char *const size_class_names[] = {"long", "short", "decode", "medium", "narrow"};
const char *const rounding_names[] = {"nearest-even", "nearest-away", "truncate", NULL};
const char *const compute_names[] = {"native", "fp8", "int8", "mxfp4", NULL};
const char *const delta_source_names[] = {"auto", "out", "inputs", NULL};

static Choices choices_of(const char *const *words) {
  Choices choices = {0};
  while (*words)
    choices_add(&choices, *words++);
  return choices;
}

/* ---- Reading the caller's structs ---- */

static attnc_status check_range(const char *field, int64_t value, int64_t most, attnc_error *error) {
  if (value < 0 || value > most)
    return fail(error, ATTNC_INVALID, "%s is %" PRId64 ", but must be from 0 to %" PRId64, field, value, most);
  return ATTNC_OK;
}

static attnc_status check_word(const char *field, int32_t value, const char *const *words, attnc_error *error) {
  for (int32_t i = 0; words[i]; i++)
    if (i == value)
      return ATTNC_OK;
  return fail(error, ATTNC_INVALID, "%s is %d, but must be the constant for %s", field, value, choices_of(words).text);
}

static attnc_status check_dtype(const char *owner, attnc_dtype dtype, attnc_error *error) {
  if (dtype == ATTNC_DTYPE_DEFAULT || attnc_dtype_name(dtype))
    return ATTNC_OK;
  return fail(error, ATTNC_INVALID, "the dtype of %.100s is %d, but must be the constant for %s", owner, dtype,
              dtype_choices(ALL_DTYPES).text);
}

static const attnc_operand *any_operand(const Request *request, const char *name) {
  for (uint32_t i = 0; i < request->problem.operand_count; i++)
    if (same_word(request->operands[i].name, name))
      return &request->operands[i];
  return NULL;
}

const attnc_operand *request_operand(const Request *request, const char *name) {
  const attnc_operand *operand = any_operand(request, name);
  return operand && operand->kind == ATTNC_OPERAND_BUILT_IN ? operand : NULL;
}

static attnc_status read_operands(Request *request, attnc_error *error) {
  attnc_problem *problem = &request->problem;
  uint32_t count = problem->operand_count;
  TRY(check_range("operand_count", count, MAX_TENSORS, error));
  for (problem->operand_count = 0; problem->operand_count < count; problem->operand_count++) {
    uint32_t index = problem->operand_count;
    attnc_operand *operand = &request->operands[index];
    TRY(SIZED_READ(attnc_operand, problem->operands, index, operand, error));
    if (!operand->name)
      return fail(error, ATTNC_INVALID, "operands[%u] has no name", index);
    if (any_operand(request, operand->name))
      return fail(error, ATTNC_INVALID, "operands names '%.100s' twice", operand->name);
    if (operand->kind < ATTNC_OPERAND_BUILT_IN || operand->kind > ATTNC_OPERAND_SCALAR)
      return fail(error, ATTNC_INVALID,
                  "the kind of operand '%.100s' is %d, but must be ATTNC_OPERAND_BUILT_IN, _TENSOR or _SCALAR",
                  operand->name, operand->kind);
    if (operand->kind != ATTNC_OPERAND_SCALAR && operand->value != 0)
      return fail(error, ATTNC_INVALID, "operand '%.100s' has a value, but is no scalar", operand->name);
    TRY(check_dtype(operand->name, operand->dtype, error));
  }
  problem->operands = request->operands;
  return ATTNC_OK;
}

static attnc_status read_request(const attnc_problem *given, const char *target, Request *request, attnc_error *error) {
  attnc_problem *problem = &request->problem;
  TRY(SIZED_READ(attnc_problem, given, 0, problem, error));
  TRY(target_check(target, error));
  request->chip = chip_of_target(target);
  TRY(check_word("op", problem->op, op_names, error));
  TRY(check_word("rotary", problem->rotary, rotary_names, error));
  TRY(check_word("rounding", problem->rounding, rounding_names, error));
  TRY(check_word("compute", problem->compute, compute_names, error));
  TRY(check_word("delta_from", problem->delta_from, delta_source_names, error));
  TRY(check_word("k_format", problem->k_format, k_format_names, error));
  TRY(check_word("update", problem->update, update_names, error));
  TRY(check_word("activation", problem->activation, activation_names, error));
  TRY(check_dtype("the problem", problem->dtype, error));
  TRY(check_range("heads", problem->heads, MAX_EXTENT, error));
  TRY(check_range("kv_heads", problem->kv_heads, MAX_EXTENT, error));
  TRY(check_range("batch", problem->batch, MAX_EXTENT, error));
  TRY(check_range("seq_q", problem->seq_q, MAX_EXTENT, error));
  TRY(check_range("seq_k", problem->seq_k, MAX_EXTENT, error));
  if (problem->has_scale && !(fabs(problem->scale) <= FLT_MAX))
    return fail(error, ATTNC_INVALID, "scale is %g, but must be finite as an f32", problem->scale);
  if (!problem->has_scale && problem->scale != 0)
    return fail(error, ATTNC_INVALID, "scale is %g, but has_scale is not set", problem->scale);
  if (!problem->dtype)
    problem->dtype = ATTNC_BF16;
  return read_operands(request, error);
}

/* ---- Tensors, scalars and extents ---- */

const TensorSpec *problem_tensor(const Problem *problem, const char *name) {
  for (int i = 0; i < problem->tensor_count; i++)
    if (!strcmp(problem->tensors[i].name, name))
      return &problem->tensors[i];
  return NULL;
}

const TensorSpec *built_in_tensor(const Problem *problem, const char *name) {
  const TensorSpec *tensor = problem_tensor(problem, name);
  return tensor && !tensor->is_own && !tensor->learns ? tensor : NULL;
}

const ScalarSpec *built_in_scalar(const Problem *problem, const char *name) {
  for (int i = 0; i < problem->scalar_count; i++)
    if (!problem->scalars[i].is_own && !strcmp(problem->scalars[i].name, name))
      return &problem->scalars[i];
  return NULL;
}

attnc_status scalar_check(const ScalarSpec *spec, double value, attnc_error *error) {
  if (spec->least == spec->most || (value >= spec->least && value <= spec->most))
    return ATTNC_OK;
  return fail(error, ATTNC_INVALID, "%s is %.10g, but must be from %.10g to %.10g", spec->name, value, spec->least,
              spec->most);
}

static int find_extent(const Problem *problem, const char *name, size_t length) {
  for (int i = 0; i < problem->extent_count; i++)
    if (!strncmp(problem->extents[i], name, length) && !problem->extents[i][length])
      return i;
  return -1;
}

int problem_extent(const Problem *problem, const char *name) { return find_extent(problem, name, strlen(name)); }

static Axis resolve_axis(Problem *problem, const char *name) {
  if (!strcmp(name, "head_dim"))
    return (Axis){.size = problem->head_dim};
  if (!strcmp(name, "v_head_dim"))
    return (Axis){.size = problem->v_head_dim};
  if (!strcmp(name, "rope_dim"))
    return (Axis){.size = problem->head_dim - problem->v_head_dim};
  if (!strcmp(name, "fixed_heads"))
    return (Axis){.size = problem->heads};
  if (!strcmp(name, "top_k"))
    return (Axis){.size = problem->top_k};
  if (!strcmp(name, "channels"))
    return (Axis){.size = problem->channels};
  if (!strcmp(name, "conv_width"))
    return (Axis){.size = problem->conv_width};
  if (!strcmp(name, "rotary_pairs"))
    return (Axis){.size = problem->rotary_dim / 2};
  if (*name >= '1' && *name <= '9')
    return (Axis){.size = *name - '0'};
  if (!strcmp(name, "*"))
    return (Axis){.size = ANY_SIZE};
  /* An extent's name is kept by reference, so it must first appear without an ending; only "batch+1" need not. */
  size_t length = strcspn(name, "+|");
  if (!strcmp(name, "batch+1") && problem_extent(problem, "batch") < 0)
    problem->extents[problem->extent_count++] = "batch";
  if (find_extent(problem, name, length) < 0)
    problem->extents[problem->extent_count++] = name;
  int index = find_extent(problem, name, length);
  return (Axis){problem->extents[index], name[length] == '+', index, name[length] == '|'};
}

static int row_rank(const TensorRow *row) {
  int rank = 0;
  while (rank < ATTNC_MAX_RANK && row->axes[rank])
    rank++;
  return rank;
}

static bool row_applies(const TensorRow *row, const Request *request) {
  bool is_of_values = !strcmp(row->name, "v") || !strncmp(row->name, "v_", 2);
  return !(is_of_values && request->problem.v_in_k) && (!row->applies || row->applies(request));
}

/* Passes from the end of a table to the one that continues it. */
static const TensorRow *row_from(const TensorRow *row) { return !row->name && row->next ? row_from(row->next) : row; }

/* The same byte is another number in the other encoding, so that one is never taken. */
static attnc_status resolve_fp8(const Chip *chip, const char *tensor, attnc_dtype *dtype, attnc_error *error) {
  if (!dtype_is_fp8(*dtype))
    return ATTNC_OK;
  attnc_dtype own = chip->fp8;
  if (!own || (*dtype != ATTNC_FP8 && *dtype != own))
    return fail(error, ATTNC_UNSUPPORTED, "the dtype of %s is %s, but %s has %s%s", tensor, attnc_dtype_name(*dtype),
                chip->name, own ? "only " : "no FP8", own ? attnc_dtype_name(own) : "");
  *dtype = own;
  return ATTNC_OK;
}

static attnc_status add_tensor(Problem *problem, const TensorRow *row, attnc_dtype dtype, attnc_error *error) {
  if (!(row->dtypes & DTYPE_BIT(dtype)))
    return fail(error, ATTNC_UNSUPPORTED, "the dtype of %s is %s, but must be %s", row->name, attnc_dtype_name(dtype),
                dtype_choices(row->dtypes).text);
  if (problem->tensor_count == MAX_TENSORS)
    return fail(error, ATTNC_INVALID, "a problem takes at most %d tensors", MAX_TENSORS);
  TensorSpec *tensor = &problem->tensors[problem->tensor_count++];
  *tensor = (TensorSpec){.dtype = dtype,
                         .rank = row_rank(row),
                         .is_output = row->flags & (TENSOR_OUTPUT | TENSOR_UPDATED),
                         .is_updated = row->flags & TENSOR_UPDATED,
                         .optional = row->flags & TENSOR_OPTIONAL,
                         .is_matrix = row->row_axis,
                         .indexed = row->flags & TENSOR_INDEXED};
  snprintf(tensor->name, sizeof tensor->name, "%s", row->name);
  for (int axis = 0; axis < ATTNC_MAX_RANK && row->axes[axis]; axis++) {
    tensor->axes[axis] = resolve_axis(problem, row->axes[axis]);
    if (row->row_axis && !strcmp(row->axes[axis], row->row_axis))
      tensor->row_axis = axis;
  }
  return ATTNC_OK;
}

/* Explains why no row took the operand. */
static attnc_status refuse_operand(const Request *request, const attnc_operand *operand, const TensorRow *rows,
                                   attnc_error *error) {
  Choices names = {0}, ranks = {0};
  const char *previous = "";
  for (const TensorRow *row = row_from(rows); row->name; row = row_from(row + 1)) {
    if (!row_applies(row, request))
      continue;
    if (strcmp(row->name, previous) != 0)
      choices_add(&names, row->name);
    previous = row->name;
    if (same_word(row->name, operand->name))
      choices_add(&ranks, (char[]){(char)('0' + row_rank(row)), '\0'});
  }
  if (*ranks.text)
    return fail(error, ATTNC_INVALID, "the rank of %s is %d, but must be %s", operand->name, operand->rank, ranks.text);
  return fail(error, ATTNC_INVALID, "this problem has no tensor '%.100s'; an operand must be %s", operand->name,
              names.text);
}

/* Of an FP8 problem, the results and whatever cannot be FP8 are bf16. */
static attnc_dtype usual_dtype(const TensorRow *row, const Request *request) {
  attnc_dtype dtype = request->problem.dtype;
  bool is_fp8 = dtype_is_fp8(dtype), widens = !(row->dtypes & FP8_TYPES) || row->flags == TENSOR_OUTPUT;
  return row->usual_dtype                                                ? row->usual_dtype
         : is_fp8 && widens && request->problem.op == ATTNC_OP_ATTENTION ? ATTNC_BF16
                                                                         : dtype;
}

attnc_status problem_add_tensors(Problem *problem, const Request *request, const TensorRow *rows, attnc_error *error) {
  bool taken[MAX_TENSORS] = {false};
  for (const TensorRow *row = row_from(rows); row->name; row = row_from(row + 1)) {
    const attnc_operand *operand = request_operand(request, row->name);
    bool wanted = operand ? !operand->rank || operand->rank == row_rank(row) : !(row->flags & TENSOR_WHEN_NAMED);
    if (!wanted || !row_applies(row, request) || problem_tensor(problem, row->name))
      continue;
    attnc_dtype usual = usual_dtype(row, request);
    attnc_dtype dtype = operand && operand->dtype ? operand->dtype : usual;
    if (row->dtypes & FP8_TYPES)
      TRY(resolve_fp8(request->chip, row->name, &dtype, error));
    TRY(add_tensor(problem, row, dtype, error));
    if (operand)
      taken[operand - request->operands] = true;
  }
  for (uint32_t i = 0; i < request->problem.operand_count; i++)
    if (!taken[i] && request->operands[i].kind == ATTNC_OPERAND_BUILT_IN)
      return refuse_operand(request, &request->operands[i], rows, error);
  return ATTNC_OK;
}

static bool has_axes_of(const TensorSpec *input, const TensorSpec *output) {
  int extra = input->rank - output->rank;
  bool same = extra == 0 || extra == 1;
  for (int i = 0; same && i < output->rank; i++)
    same =
        input->axes[extra + i].extent == output->axes[i].extent && input->axes[extra + i].size == output->axes[i].size;
  return same;
}

void problem_allow_in_place(Problem *problem, const char *output, const char *input) {
  const TensorSpec *written = problem_tensor(problem, output), *read = problem_tensor(problem, input);
  if (written && read && has_axes_of(read, written))
    problem->tensors[written - problem->tensors].may_replace |= (uint64_t)1 << (read - problem->tensors);
}

void problem_add_scalar(Problem *problem, ScalarSpec scalar) { problem->scalars[problem->scalar_count++] = scalar; }

static attnc_status check_own_name(const Problem *problem, const char *name, attnc_error *error) {
  size_t length = strspn(name, "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ_0123456789");
  if (!length || name[length] || length >= MAX_NAME || (*name >= '0' && *name <= '9'))
    return fail(error, ATTNC_INVALID, "the name '%.100s' must be 1 to %d letters, digits and _, with no digit first",
                name, MAX_NAME - 1);
  if (problem_tensor(problem, name) || built_in_scalar(problem, name) || !strcmp(name, "workspace"))
    return fail(error, ATTNC_INVALID, "the name '%s' is taken by one of this problem's built-in operands", name);
  return ATTNC_OK;
}

static attnc_status add_own_tensor(Problem *problem, const attnc_operand *operand, attnc_error *error) {
  TensorRow row = {operand->name, .flags = TENSOR_INDEXED,
                   .dtypes = DTYPE_BIT(ATTNC_BF16) | DTYPE_BIT(ATTNC_FP16) | DTYPE_BIT(ATTNC_F32) |
                             DTYPE_BIT(ATTNC_I32) | DTYPE_BIT(ATTNC_I64) | DTYPE_BIT(ATTNC_BOOL)};
  if (operand->rank < 0 || operand->rank > ATTNC_MAX_RANK)
    return fail(error, ATTNC_INVALID, "the rank of %s is %d, but must be from 0 to %d", operand->name, operand->rank,
                ATTNC_MAX_RANK);
  int axes = operand->rank;
  for (int i = 0; i < problem->tensor_count; i++)
    axes += problem->tensors[i].is_own ? problem->tensors[i].rank : 0;
  if (axes > MAX_OWN_AXES)
    return fail(error, ATTNC_UNSUPPORTED, "with %s, your own tensors have %d axes together, and may have at most %d",
                operand->name, axes, MAX_OWN_AXES);
  for (int axis = 0; axis < operand->rank; axis++)
    row.axes[axis] = "*";
  TRY(add_tensor(problem, &row, operand->dtype ? operand->dtype : ATTNC_F32, error));
  problem->tensors[problem->tensor_count - 1].is_own = true;
  return ATTNC_OK;
}

static attnc_status add_own_scalar(Problem *problem, const attnc_operand *operand, attnc_error *error) {
  bool is_integer = operand->dtype == ATTNC_I32;
  if (operand->rank || (operand->dtype && operand->dtype != ATTNC_F32 && !is_integer))
    return fail(error, ATTNC_INVALID, "the scalar %s must be f32 or i32, with no rank", operand->name);
  if (problem->scalar_count == MAX_SCALARS)
    return fail(error, ATTNC_INVALID, "a problem takes at most %d scalars", MAX_SCALARS);
  ScalarSpec scalar = {.is_integer = is_integer,
                       .real = operand->value,
                       .least = is_integer ? (double)INT32_MIN : -FLT_MAX,
                       .most = is_integer ? (double)INT32_MAX : FLT_MAX,
                       .is_own = true};
  snprintf(scalar.name, sizeof scalar.name, "%s", operand->name);
  TRY(scalar_check(&scalar, operand->value, error));
  scalar.integer = is_integer ? (int64_t)operand->value : 0;
  if (is_integer && (double)scalar.integer != operand->value)
    return fail(error, ATTNC_INVALID, "%s is %g, but must be a whole number", operand->name, operand->value);
  problem_add_scalar(problem, scalar);
  return ATTNC_OK;
}

attnc_status problem_add_own(Problem *problem, const Request *request, attnc_error *error) {
  for (uint32_t i = 0; i < request->problem.operand_count; i++) {
    const attnc_operand *operand = &request->operands[i];
    if (operand->kind == ATTNC_OPERAND_BUILT_IN)
      continue;
    TRY(check_own_name(problem, operand->name, error));
    TRY((operand->kind == ATTNC_OPERAND_TENSOR ? add_own_tensor : add_own_scalar)(problem, operand, error));
  }
  return ATTNC_OK;
}

void problem_add_ratio(Problem *problem, const char *larger, const char *smaller, int factor) {
  problem->ratios[problem->ratio_count++] =
      (ExtentRatio){problem_extent(problem, larger), problem_extent(problem, smaller), factor};
}

void problem_add_bound(Problem *problem, const char *larger, const char *smaller, const char *reason) {
  problem_add_ratio(problem, larger, smaller, 1);
  problem->ratios[problem->ratio_count - 1].reason = reason;
}

void problem_count_blocks(Problem *problem, const char *length, const char *blocks, int size) {
  if (problem_extent(problem, length) < 0 || problem_extent(problem, blocks) < 0)
    return;
  problem_add_ratio(problem, length, blocks, size);
  problem->ratios[problem->ratio_count - 1].counts_blocks = true;
}

/* ---- The whole problem ---- */

attnc_status check_head_size(const char *field, int size, attnc_error *error) {
  if (size >= 1 && size <= MAX_HEAD_SIZE)
    return ATTNC_OK;
  if (size == 0)
    return fail(error, ATTNC_INVALID, "%s is not set, but must be from 1 to %d", field, MAX_HEAD_SIZE);
  return fail(error, size < 0 ? ATTNC_INVALID : ATTNC_UNSUPPORTED, "%s is %d, but must be from 1 to %d", field, size,
              MAX_HEAD_SIZE);
}

attnc_status refuse_other_options(const Request *request, attnc_problem rest, attnc_error *error) {
  rest.struct_size = rest.operand_count = rest.op = rest.dtype = rest.head_dim = rest.unaligned = 0;
  rest.batch = rest.seq_q = rest.seq_k = 0;
  rest.kv_heads = rest.heads && rest.heads != rest.kv_heads ? rest.kv_heads : 0;
  rest.heads = 0;
  rest.operands = NULL;
  size_t at = 0;
  while (at < sizeof rest && !((const char *)&rest)[at])
    at++;
  const OptionSpec *owner = option_table;
  for (const OptionSpec *spec = option_table; spec->key; spec++)
    owner = spec->offset <= at && spec->offset > owner->offset ? spec : owner;
  const char *op = op_names[request->problem.op];
  if (at < sizeof rest)
    return fail(error, ATTNC_INVALID, "%s is set, but does not apply to this %s", owner->key, op);
  for (uint32_t i = 0; i < request->problem.operand_count; i++)
    if (request->operands[i].kind != ATTNC_OPERAND_BUILT_IN)
      return fail(error, ATTNC_INVALID, "%s has no tensor '%.100s', and no expression to use it", op,
                  request->operands[i].name);
  return ATTNC_OK;
}

attnc_status problem_resolve_on(const attnc_problem *given, const char *target, int units, Problem *problem,
                                attnc_error *error) {
  Request request;
  TRY(read_request(given, target, &request, error));
  Chip chip = *request.chip;
  chip.units = units > 0 ? units : chip.units;
  request.chip = &chip;
  given = &request.problem;
  int heads = given->heads ? given->heads : given->kv_heads ? given->kv_heads : 1;
  *problem = (Problem){.op = given->op,
                       .rounding = given->rounding,
                       .heads = heads,
                       .kv_heads = given->kv_heads ? given->kv_heads : heads,
                       .head_dim = given->head_dim,
                       .v_head_dim = given->v_head_dim ? given->v_head_dim : given->head_dim,
                       .unaligned = given->unaligned,
                       .batch = given->batch,
                       .seq_q = given->seq_q,
                       .seq_k = given->seq_k};
  TRY(ops[problem->op]->resolve(&request, problem, error));
  problem->sizes = size_facts(problem, &chip);
  return ATTNC_OK;
}

attnc_status problem_resolve(const attnc_problem *given, const char *target, Problem *problem, attnc_error *error) {
  return problem_resolve_on(given, target, 0, problem, error);
}

attnc_status attnc_problem_check(const attnc_problem *problem, const char *target, attnc_error *error) {
  Problem resolved;
  return problem_resolve(problem, target, &resolved, error);
}

void problem_key(const Problem *problem, Text *key) {
  text_append(key, "%s head-dim=%d v-head-dim=%d", op_names[problem->op], problem->head_dim, problem->v_head_dim);
  ops[problem->op]->append_key(problem, key);
  if (problem->rounding != ATTNC_ROUND_NEAREST_EVEN)
    text_append(key, " round=%s", rounding_names[problem->rounding]);
  if (problem->unaligned)
    text_append(key, " unaligned");
  if (problem->size_class != SIZE_LONG)
    text_append(key, " %s", size_class_names[problem->size_class]);
  for (int i = 0; i < problem->tensor_count; i++) {
    const TensorSpec *tensor = &problem->tensors[i];
    text_append(key, " %s%s:%s:%d", tensor->is_own ? "tensor=" : "", tensor->name, attnc_dtype_name(tensor->dtype),
                tensor->rank);
  }
  for (const ScalarSpec *scalar = problem->scalars; scalar < problem->scalars + problem->scalar_count; scalar++)
    if (scalar->is_own)
      text_append(key, " scalar=%s:%s", scalar->name, scalar->is_integer ? "i32" : "f32");
  if (problem->sizes.rows)
    text_append(key, SIZE_ROWS_WORD "%llx", (unsigned long long)problem->sizes.rows);
}
