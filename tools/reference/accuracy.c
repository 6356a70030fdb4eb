/* The error measures and their limits. */
#include "tools/reference/reference.h"

#include "lib/ops/training.h"

#include <float.h>
#include <math.h>
#include <string.h>

enum { CHUNK = 1024 };

static const struct {
  double fp16, bf16, bf16_truncating, fp8;
} LIMITS[] = {
    [LIMIT_OUTPUT] = {1e-3, 6e-3, 1e-2, 5e-2},
    [LIMIT_GRADIENT] = {2e-3, 1.2e-2, 1.2e-2},
    [LIMIT_GATED_DELTA] = {5e-3, 1.2e-2, 1.2e-2},
    [LIMIT_GATED_DELTA_GRADIENT] = {1e-2, 2.4e-2, 2.4e-2},
};

/* Against the unquantised inputs, where scores have a deviation of about 1. */
static const struct {
  double output, lse;
} COMPUTE_LIMITS[] = {
    [ATTNC_COMPUTE_NATIVE] = {0, 0.02},
    [ATTNC_COMPUTE_FP8] = {7e-2, 0.1},
    [ATTNC_COMPUTE_INT8] = {5e-2, 0.05},
    [ATTNC_COMPUTE_MXFP4] = {0.25, 0.5},
};

double dtype_limit(attnc_dtype dtype, attnc_rounding rounding, LimitKind kind) {
  switch (dtype) {
  case ATTNC_FP16: return LIMITS[kind].fp16;
  case ATTNC_BF16: return rounding == ATTNC_ROUND_TRUNCATE ? LIMITS[kind].bf16_truncating : LIMITS[kind].bf16;
  case ATTNC_FP8_E4M3FN:
  case ATTNC_FP8_E4M3FNUZ: return LIMITS[kind].fp8;
  default: return 0;
  }
}

double accuracy_limit(const Problem *problem, LimitKind kind) {
  double limit = dtype_limit(problem->narrow_dtype, problem->rounding, kind);
  for (int i = 0; i < problem->tensor_count; i++)
    if ((problem->tensors[i].is_matrix || problem->tensors[i].is_formatted) && problem->tensors[i].rank > 2 &&
        strcmp(problem->tensors[i].name, RESIDUAL) != 0)
      limit = fmax(limit, dtype_limit(problem->tensors[i].dtype, problem->rounding, kind));
  return fmax(limit, COMPUTE_LIMITS[problem->compute].output);
}

/* Zero over zero is no error, and NaN is the worst. */
static double ratio(double distance, double size) {
  double quotient = distance == 0 ? 0 : distance / size;
  return isnan(quotient) ? INFINITY : quotient;
}

static double row_norm(const Expected *expected, int64_t row) {
  if (expected->rows[row].untouched)
    return 0;
  const double *values = &expected->values[row * expected->width];
  double squares = 0;
  for (int64_t i = 0; i < expected->width; i++)
    squares += isfinite(values[i]) ? values[i] * values[i] : 0;
  return fmax(sqrt(squares), expected->rows[row].least_norm);
}

static double row_distance(const Expected *expected, int64_t row, const HostTensor *result) {
  double squares = 0, decoded[MAX_ROW_SIZE];
  if (expected->format)
    formatted_load(expected->format, result, expected->rows[row].index, decoded);
  for (int64_t i = 0; i < expected->width; i++) {
    int64_t count = 1 + expected->has_terms;
    double terms[2] = {0}, wanted = expected->values[row * expected->width + i];
    if (expected->format)
      terms[0] = decoded[i];
    else
      tensor_load(result, (expected->rows[row].index * expected->width + i) * count, count, terms);
    double got = terms[0] + terms[1];
    bool kept_nan = isnan(got) && isnan(wanted) && result->before;
    bool underflows = got == 0 && fabs(wanted) < FLT_TRUE_MIN; /* no type of ours comes nearer */
    if (got != wanted && !kept_nan && !underflows)             /* equal infinities are no distance apart */
      squares += (got - wanted) * (got - wanted);
  }
  return sqrt(squares);
}

static void note_row(Verdict *verdict, const ExpectedRow *row, double error) {
  if (error > verdict->row_error) {
    verdict->row_error = error;
    verdict->worst_row = row->index;
  }
}

/* Exact rows add no size, or the untouched part of a pool would hide the error in the rest. */
static void measure_rows(const Expected *expected, const HostTensor *result, Verdict *verdict) {
  double mean_norm = 0, norm_squares = 0, distance_squares = 0;
  for (int64_t row = 0; row < expected->row_count; row++)
    mean_norm += expected->rows[row].exact ? 0 : row_norm(expected, row) / (double)expected->row_count;
  for (int64_t row = 0; row < expected->row_count; row++) {
    double norm = row_norm(expected, row), distance = row_distance(expected, row, result);
    norm_squares += expected->rows[row].exact ? 0 : norm * norm;
    distance_squares += distance * distance;
    note_row(verdict, &expected->rows[row], ratio(distance, expected->rows[row].exact ? 0 : fmax(norm, mean_norm)));
  }
  verdict->error = ratio(sqrt(distance_squares), sqrt(norm_squares));
}

static void measure_lse(const Expected *expected, const HostTensor *result, Verdict *verdict) {
  for (int64_t row = 0; row < expected->row_count; row++)
    note_row(verdict, &expected->rows[row],
             ratio(row_distance(expected, row, result),
                   COMPUTE_LIMITS[expected->compute].lse + 1e-5 * fabs(expected->values[row])));
  verdict->error = verdict->row_error;
}

static void measure_own(const Expected *expected, const HostTensor *result, Verdict *verdict) {
  for (int64_t row = 0; row < expected->row_count; row++)
    note_row(verdict, &expected->rows[row], ratio(expected->judge_row(expected->details, row, result), 1));
  verdict->error = verdict->row_error;
}

/* Outputs start as NaN, so this also finds what a kernel never wrote, in rows that a sample leaves out. A tensor that
 * changes in place may keep those that it had. */
static void count_nans(const HostTensor *result, Verdict *verdict) {
  double values[CHUNK], earlier[CHUNK] = {0};
  HostTensor before = tensor_before(result);
  int64_t elements = tensor_elements(result);
  for (int64_t first = 0; first < elements; first += CHUNK) {
    int64_t count = elements - first < CHUNK ? elements - first : CHUNK;
    tensor_load(result, first, count, values);
    if (result->before)
      tensor_load(&before, first, count, earlier);
    for (int64_t i = 0; i < count; i++)
      if (isnan(values[i]) && !isnan(earlier[i]) && verdict->nan_count++ == 0)
        verdict->first_nan = first + i;
  }
}

Verdict accuracy_judge(const Expected *expected, const HostTensor *result) {
  Verdict verdict = {0};
  if (expected->measure == MEASURE_LSE)
    measure_lse(expected, result, &verdict);
  else if (expected->measure == MEASURE_OWN)
    measure_own(expected, result, &verdict);
  else
    measure_rows(expected, result, &verdict);
  if (!expected->format) /* whose bytes are not all FP8, and whose rows are all compared */
    count_nans(result, &verdict);
  for (int64_t i = 0; i < expected->row_count * expected->width; i++)
    verdict.nan_is_correct |= isnan(expected->values[i]) && !expected->rows[i / expected->width].exact;
  verdict.passed = verdict.nan_count == 0 && verdict.error <= expected->limit &&
                   verdict.row_error <= ROW_LIMIT_FACTOR * expected->limit;
  return verdict;
}
