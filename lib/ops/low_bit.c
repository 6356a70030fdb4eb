#include "lib/ops/low_bit.h"

#include "lib/core/error.h"
#include "lib/ops/steps.h"

enum { MOST_COLUMNS = 256 };

/* NULL if there is none. A cache would have to be quantised again by every launch. */
static const char *conflict_of(const Request *request, const Problem *problem) {
  return request->problem.batch_invariant ? "batch_invariant"
         : problem->has_cache             ? "a KV cache: store that in 8 bits instead"
         : problem->v_in_k                ? "v_in_k"
         : problem->key_run               ? "gathered keys"
                                          : NULL;
}

static attnc_status check_inputs(const Problem *problem, const char *name, attnc_error *error) {
  attnc_dtype q = factor_dtype(problem, "q"), k = factor_dtype(problem, "k"), v = factor_dtype(problem, "v");
  bool is_stored_so = problem->compute == ATTNC_COMPUTE_FP8 && FP8_TYPES & DTYPE_BIT(q);
  if (k != q || v != q || !(HALF_TYPES & DTYPE_BIT(q) || is_stored_so))
    return fail(error, ATTNC_UNSUPPORTED, "compute is %s, which needs q, k and v of one 16-bit type%s, but k is %s",
                name, problem->compute == ATTNC_COMPUTE_FP8 ? " or all of FP8" : "", attnc_dtype_name(k));
  if (problem->head_dim > MOST_COLUMNS || problem->v_head_dim > MOST_COLUMNS)
    return fail(error, ATTNC_UNSUPPORTED, "compute is %s, which needs head sizes of at most %d", name, MOST_COLUMNS);
  return ATTNC_OK;
}

attnc_status resolve_compute(const Request *request, Problem *problem, attnc_error *error) {
  const Chip *chip = request->chip;
  problem->compute = request->problem.compute;
  const char *name = compute_names[problem->compute], *conflict = conflict_of(request, problem);
  if (problem->compute == ATTNC_COMPUTE_NATIVE)
    return ATTNC_OK;
  if ((problem->compute == ATTNC_COMPUTE_FP8 && !multiplies_fp8(chip)) ||
      (problem->compute == ATTNC_COMPUTE_MXFP4 && !chip->has_mxfp4))
    return fail(error, ATTNC_UNSUPPORTED, "compute is %s, but %s has no matrix instruction for that type: try int8",
                name, chip->name);
  if (conflict)
    return fail(error, ATTNC_UNSUPPORTED, "compute is %s, which does not go with %s", name, conflict);
  return check_inputs(problem, name, error);
}
