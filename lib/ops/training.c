#include "lib/ops/training.h"

#include "lib/core/error.h"
#include "lib/ops/kv_cache.h"
#include "lib/ops/latent.h"

#include <stdio.h>
#include <string.h>

#define FLOATS (HALF_TYPES | F32_TYPE)
#define SLOPES "alibi_slopes"

static const Gradient gradients[] = {
    {"dout", FLOATS},
    {"dlse", F32_TYPE, TENSOR_WHEN_NAMED},
    {"dq", FLOATS, TENSOR_OUTPUT},
    {"dk", FLOATS, TENSOR_OUTPUT},
    {"dv", FLOATS, TENSOR_OUTPUT},
    {"dbias", F32_TYPE, TENSOR_OUTPUT | TENSOR_WHEN_NAMED},
    {"dsinks", FLOATS, TENSOR_OUTPUT | TENSOR_WHEN_NAMED},
    {"dout_gate", FLOATS, TENSOR_OUTPUT},
    {"dq_norm_weight", FLOATS, TENSOR_OUTPUT},
    {"dk_norm_weight", FLOATS, TENSOR_OUTPUT},
    {"dq_prefix_weight", FLOATS, TENSOR_OUTPUT},
    {"dk_prefix_weight", FLOATS, TENSOR_OUTPUT},
};

static bool is_gradient(const char *name) {
  for (size_t i = 0; i < COUNT_OF(gradients); i++)
    if (same_word(name, gradients[i].name))
      return true;
  return false;
}

/* The operand whose gradient this one is, if that is ALiBi's slopes or one of the caller's own. Else NULL. */
static const attnc_operand *learned_by(const attnc_problem *problem, const attnc_operand *gradient) {
  if (gradient->kind != ATTNC_OPERAND_BUILT_IN || (*gradient->name != 'd' && *gradient->name != 'D'))
    return NULL;
  for (const attnc_operand *of = problem->operands; of < problem->operands + problem->operand_count; of++)
    if (of->kind == ATTNC_OPERAND_BUILT_IN ? same_word(of->name, SLOPES) && same_word(gradient->name + 1, SLOPES)
                                           : !strcmp(of->name, gradient->name + 1))
      return of;
  return NULL;
}

static bool is_for_backward(const attnc_problem *problem, const attnc_operand *operand) {
  return operand->kind == ATTNC_OPERAND_BUILT_IN &&
         (is_gradient(operand->name) || same_word(operand->name, RESIDUAL) || learned_by(problem, operand));
}

bool is_backward_only(const TensorSpec *tensor) {
  return tensor->learns || (!tensor->is_own && is_gradient(tensor->name));
}

attnc_problem forward_problem(const attnc_problem *problem, attnc_operand operands[MAX_TENSORS]) {
  attnc_problem forward = *problem;
  forward.backward = false;
  forward.operands = operands;
  forward.operand_count = 0;
  for (const attnc_operand *operand = problem->operands; operand < problem->operands + problem->operand_count;
       operand++)
    if (!is_for_backward(problem, operand))
      operands[forward.operand_count++] = *operand;
  return forward;
}

/* ---- Gradients ---- */

/* dbias is a sum over the axes where it has size 1, which only atomic additions offer. */
static void shape_dbias(const Problem *problem, TensorSpec *dbias) {
  static const char *const extents[] = {"batch", "heads", "seq_q", "seq_k"};
  dbias->rank = COUNT_OF(extents);
  for (int axis = 0; axis < dbias->rank; axis++) {
    int index = problem_extent(problem, extents[axis]);
    dbias->axes[axis] = index < 0 ? (Axis){.size = ANY_SIZE} : (Axis){extents[axis], 0, index, !problem->deterministic};
  }
}

static attnc_status add_gradient_of(const TensorSpec *of, const attnc_operand *operand, const Gradient *gradient,
                                    Problem *problem, attnc_error *error) {
  const char *name = gradient->name;
  if (problem_tensor(problem, name))
    return fail(error, ATTNC_INVALID, "the name '%s' is taken by one of this problem's built-in operands", name);
  if (problem->tensor_count == MAX_TENSORS)
    return fail(error, ATTNC_INVALID, "a problem takes at most %d tensors", MAX_TENSORS);
  TensorSpec *tensor = &problem->tensors[problem->tensor_count++];
  *tensor = *of;
  memcpy(tensor->name, name, strlen(name) + 1);
  tensor->is_saved = tensor->is_own = tensor->indexed = false;
  tensor->is_output = gradient->flags & TENSOR_OUTPUT;
  tensor->dtype = operand && operand->dtype ? operand->dtype : gradient->dtypes == F32_TYPE ? ATTNC_F32 : of->dtype;
  if (!strcmp(name, "dbias") && !of->is_own)
    shape_dbias(problem, tensor);
  if (!strcmp(name, "dlse"))
    tensor->rank -= lse_terms(of) - 1;
  if (!(gradient->dtypes & DTYPE_BIT(tensor->dtype)))
    return fail(error, ATTNC_UNSUPPORTED, "the dtype of %s is %s, but must be %s", name,
                attnc_dtype_name(tensor->dtype), dtype_choices(gradient->dtypes).text);
  if (operand && operand->rank && operand->rank != tensor->rank)
    return fail(error, ATTNC_INVALID, "the rank of %s is %d, but must be %d", name, operand->rank, tensor->rank);
  return ATTNC_OK;
}

attnc_status add_gradient(const Request *request, const Gradient *gradient, Problem *problem, attnc_error *error) {
  const char *name = gradient->name;
  const attnc_operand *operand = request_operand(request, name);
  const TensorSpec *of = built_in_tensor(problem, name + 1);
  if (operand ? !of && learned_by(&request->problem, operand) : gradient->flags & TENSOR_WHEN_NAMED || !of)
    return ATTNC_OK;
  if (!of)
    return fail(error, ATTNC_INVALID, "%s is the gradient of %s, which this problem lacks", name, name + 1);
  return add_gradient_of(of, operand, gradient, problem, error);
}

static attnc_status add_learned_gradient(const attnc_operand *learned, const attnc_operand *operand, Problem *problem,
                                         attnc_error *error) {
  const TensorSpec *of = problem_tensor(problem, learned->kind == ATTNC_OPERAND_BUILT_IN ? SLOPES : learned->name);
  char name[MAX_NAME];
  if (!of)
    return fail(error, ATTNC_UNSUPPORTED, "%s is not offered: a scalar has no gradient, but a tensor of rank 0 has",
                operand->name);
  if (!(FLOATS & DTYPE_BIT(of->dtype)))
    return fail(error, ATTNC_INVALID, "%s is not offered: %s is %s, and only floats have a gradient", operand->name,
                of->name, attnc_dtype_name(of->dtype));
  if (problem->deterministic)
    return fail(error, ATTNC_UNSUPPORTED, "%s is added atomically, so it cannot be deterministic or batch-invariant",
                operand->name);
  if (snprintf(name, sizeof name, "d%s", of->name) >= MAX_NAME)
    return fail(error, ATTNC_INVALID, "the name '%s' has more than %d characters", operand->name, MAX_NAME - 1);
  TRY(add_gradient_of(of, operand, &(Gradient){name, FLOATS, TENSOR_OUTPUT}, problem, error));
  problem->tensors[problem->tensor_count - 1].learns = (int)(of - problem->tensors);
  return ATTNC_OK;
}

/* Names what only inference has, or gives NULL. */
static const char *inference_feature(const Request *request) {
  if (is_cached(request))
    return "a KV cache, paged or not";
  if (request->problem.v_in_k && !gathers(request))
    return "v_in_k without key_indices";
  if (request_names(request, "q_rope"))
    return "q_rope";
  if (request->problem.compute)
    return "compute";
  for (const char *const *name = (const char *[]){"q", "k", "v", "out", NULL}; *name; name++) {
    const attnc_operand *operand = request_operand(request, *name);
    attnc_dtype dtype = operand && operand->dtype ? operand->dtype : request->problem.dtype;
    if (dtype_is_fp8(dtype))
      return "FP8";
    if (dtype_is_quantised(dtype))
      return attnc_dtype_name(dtype);
  }
  return NULL;
}

static attnc_status refuse_other_gradients(const Request *request, attnc_error *error) {
  static const char *const constants[] = {"rotary_cos", "rotary_sin", "mask", "key_mask"};
  const attnc_operand *end = request->operands + request->problem.operand_count;
  for (const attnc_operand *operand = request->operands; operand < end; operand++) {
    const char *of = operand->name + 1;
    if (operand->kind != ATTNC_OPERAND_BUILT_IN || *operand->name != 'd' || is_for_backward(&request->problem, operand))
      continue;
    if (!strcmp(of, SLOPES))
      return fail(error, ATTNC_INVALID, "%s is the gradient of %s, which this problem lacks", operand->name, of);
    for (size_t i = 0; i < COUNT_OF(constants); i++)
      if (!strcmp(constants[i], of))
        return fail(error, ATTNC_UNSUPPORTED, "%s is not offered: %s has no gradient", operand->name, of);
  }
  return ATTNC_OK;
}

static attnc_status add_gradients(const Request *request, Problem *problem, attnc_error *error) {
  problem->backward = true;
  problem->deterministic = request->problem.deterministic || problem->batch_invariant;
  if (problem->deterministic && problem->key_run)
    return fail(
        error, ATTNC_UNSUPPORTED,
        "the gradients of gathered keys are added atomically, so they cannot be deterministic or batch-invariant");
  problem->delta_from = request->problem.delta_from;
  problem->size_class = SIZE_LONG;
  for (TensorSpec *tensor = problem->tensors; tensor < problem->tensors + problem->tensor_count; tensor++) {
    tensor->is_saved = tensor->is_output;
    tensor->is_output = false;
    tensor->optional = tensor->is_saved && !strcmp(tensor->name, RESIDUAL);
  }
  for (size_t i = 0; i < COUNT_OF(gradients); i++)
    TRY(add_gradient(request, &gradients[i], problem, error));
  for (const attnc_operand *operand = request->operands; operand < request->operands + request->problem.operand_count;
       operand++) {
    const attnc_operand *learned = learned_by(&request->problem, operand);
    if (learned)
      TRY(add_learned_gradient(learned, operand, problem, error));
  }
  return ATTNC_OK;
}

/* Every backward plan of a 16-bit `out` can take its residual, unless the caller has a use of its own for the name. */
static attnc_status add_residual(const Request *request, bool backward, Request *forward, attnc_error *error) {
  const attnc_operand *out = request_operand(request, "out"), *named = request_operand(request, RESIDUAL);
  bool is_wide = (out && out->dtype ? out->dtype : request->problem.dtype) == ATTNC_F32, is_taken = false;
  const char *feature = is_wide ? "an out of f32, which has none" : inference_feature(request);
  if (feature && named)
    return fail(error, ATTNC_INVALID, RESIDUAL " is for the backward pass, and does not go with %s", feature);
  uint32_t *count = &forward->problem.operand_count;
  for (uint32_t i = 0; i < *count; i++)
    is_taken |= same_word(forward->operands[i].name, RESIDUAL);
  if (named || (backward && !is_wide && !is_taken && *count < MAX_TENSORS))
    forward->operands[(*count)++] = named ? *named : (attnc_operand){ATTNC_SIZE(attnc_operand), .name = RESIDUAL};
  return ATTNC_OK;
}

/* ---- Dropout ---- */

static attnc_status add_dropout(const Request *request, Problem *problem, attnc_error *error) {
  const attnc_problem *given = &request->problem;
  if (given->dropout == 0) {
    const char *orphan = given->dropout_seed                         ? "dropout_seed"
                         : given->dropout_offset                     ? "dropout_offset"
                         : request_operand(request, "dropout_state") ? "dropout_state"
                                                                     : NULL;
    return orphan ? fail(error, ATTNC_INVALID, "%s is given, but dropout is 0", orphan) : ATTNC_OK;
  }
  ScalarSpec scalars[] = {
      {"dropout", .real = given->dropout, .most = 1},
      {"dropout_seed", true, .integer = (int64_t)given->dropout_seed},
      {"dropout_offset", true, .integer = (int64_t)given->dropout_offset},
  };
  TRY(scalar_check(scalars, given->dropout, error));
  if (problem->scalar_count + COUNT_OF(scalars) > MAX_SCALARS)
    return fail(error, ATTNC_INVALID, "a problem takes at most %d scalars", MAX_SCALARS);
  for (size_t i = 0; i < COUNT_OF(scalars); i++) {
    for (uint32_t j = 0; j < given->operand_count; j++)
      if (!strcmp(request->operands[j].name, scalars[i].name))
        return fail(error, ATTNC_INVALID, "the name '%s' is taken by one of this problem's built-in operands",
                    scalars[i].name);
    problem_add_scalar(problem, scalars[i]);
  }
  return ATTNC_OK;
}

/* ---- Both ---- */

attnc_status resolve_training(const Request *request, Problem *problem,
                              attnc_status (*forward)(const Request *, Problem *, attnc_error *), attnc_error *error) {
  Request without = *request;
  without.problem = forward_problem(&request->problem, without.operands);
  uint32_t gradient_count =
      request->problem.operand_count - without.problem.operand_count - request_names(request, RESIDUAL);
  bool backward = request->problem.backward || gradient_count;
  const char *feature =
      gathers(request) && request->problem.dropout != 0 ? "gathered keys" : inference_feature(request);
  if (feature && (backward || request->problem.dropout != 0))
    return fail(error, ATTNC_UNSUPPORTED, "%s is not offered with %s",
                request->problem.dropout != 0 ? "dropout" : "backward", feature);
  TRY(refuse_other_gradients(request, error));
  TRY(add_residual(request, backward, &without, error));
  TRY(forward(&without, problem, error));
  TRY(add_dropout(request, problem, error));
  return backward ? add_gradients(request, problem, error) : ATTNC_OK;
}

void append_training_key(const Problem *problem, Text *key) {
  if (problem->backward)
    text_append(key, problem->deterministic ? " backward deterministic" : " backward");
  if (problem->delta_from != ATTNC_DELTA_FROM_AUTO)
    text_append(key, " delta-from=%s", delta_source_names[problem->delta_from]);
  if (built_in_scalar(problem, "dropout"))
    text_append(key, " dropout");
}
