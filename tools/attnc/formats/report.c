#include "tools/attnc/formats/report.h"

#include "lib/core/error.h"
#include "runtime/plan.h"
#include "tools/attnc/device/simulator.h"

#include <math.h>
#include <stdarg.h>
#include <stdlib.h>

Report report_begin(bool json) { return (Report){json ? json_object() : NULL}; }

void report_fact(Report *report, json_t *fields, const char *label, const char *format, ...) {
  if (report->object) {
    json_object_update_recursive(report->object, fields);
  } else {
    va_list arguments;
    va_start(arguments, format);
    printf("%-9s", label);
    vprintf(format, arguments);
    va_end(arguments);
    putchar('\n');
    fflush(stdout);
  }
  json_decref(fields);
}

void report_end(Report *report, attnc_status status) {
  if (report->object && (status == ATTNC_OK || status == WRONG_RESULT)) {
    json_dumpf(report->object, stdout, JSON_REAL_PRECISION(9));
    putchar('\n');
  }
  json_decref(report->object);
}

void report_device(Report *report, const Runner *runner) {
  const DeviceInfo *device = runner->device;
  report_fact(report,
              json_pack("{s:s, s:s, s:s, s:b}", "device", device->name, "target", device->target, "product",
                        device->product, "simulated", device->simulated),
              "device", "%s, %s%s", device->name, device->product,
              runner->no_gpu ? " (the simulator, since no GPU was found)" : "");
}

void report_problem(Report *report, const Workload *workload) {
  Text text = {0};
  workload_describe(workload, &text);
  if (!text.failed)
    report_fact(report, json_pack("{s:s}", "problem", text.data), "problem", "%s", text.data);
  free(text.data);
}

void report_plan(Report *report, const Runner *runner) {
  const PlanOrigin *origin = plan_origin(runner->plan);
  const char *stored = origin->from_bundle ? "from a bundle" : origin->from_cache ? "from the cache" : NULL;
  report_fact(report,
              json_pack("{s:{s:b, s:b, s:f, s:b, s:b}}", "plan", "from_bundle", origin->from_bundle, "from_cache",
                        origin->from_cache, "ms", origin->milliseconds, "tuned", origin->tuned, "unaligned",
                        runner->problem.unaligned),
              "plan", "%s in %.*f ms%s%s", stored ? stored : "compiled", stored ? 2 : 0, origin->milliseconds,
              origin->tuned ? ", with a tuned schedule" : "",
              runner->problem.unaligned ? ", for unaligned tensors" : "");
}

void report_warnings(Report *report, const Runner *runner) {
  const Simulator *simulator;
  if (!runner->device->simulated || simulator_open(&simulator, NULL) != ATTNC_OK)
    return;
  const char *warnings = simulator->warnings();
  if (*warnings)
    fprintf(stderr, "attnc: the simulator warns:\n%s", warnings);
  if (*warnings && report->object)
    json_object_set_new(report->object, "warnings", json_string(warnings));
}

typedef struct {
  char text[160];
} Position;

/* The indices of a flat position among the tensor's first `axes` axes. */
static Position position_of(const HostTensor *tensor, int axes, int64_t flat) {
  int64_t indices[ATTNC_MAX_RANK];
  for (int axis = axes - 1; axis >= 0; axis--) {
    indices[axis] = flat % tensor->shape[axis];
    flat /= tensor->shape[axis];
  }
  Position position = {""};
  for (int axis = 0, used = 0; axis < axes; axis++)
    used += snprintf(position.text + used, sizeof position.text - used, "%s%lld", axis ? "," : "",
                     (long long)indices[axis]);
  return position;
}

static attnc_status explain_failure(const Expected *expected, const HostTensor *result, const Verdict *verdict,
                                    attnc_error *error) {
  if (verdict->nan_is_correct)
    return fail(error, WRONG_RESULT, "check failed: an input holds NaN or infinity where it reaches %s", result->name);
  if (verdict->nan_count)
    return fail(error, WRONG_RESULT, "check failed: %lld values of %s are NaN or were never written, first at [%s]",
                (long long)verdict->nan_count, result->name,
                position_of(result, result->rank, verdict->first_nan).text);
  int axes = result->rank - (expected->measure != MEASURE_LSE || expected->has_terms);
  return fail(error, WRONG_RESULT, "check failed: %s is beyond its limit, and worst at [%s]", result->name,
              position_of(result, axes, verdict->worst_row).text);
}

json_t *finite_or_null(double value) { return isfinite(value) ? json_real(value) : json_null(); }

static void report_verdict(Report *report, const Expected *expected, const HostTensor *result, const Verdict *verdict) {
  long long rows = tensor_elements(result) / (expected->format ? expected->format->bytes : expected->width) /
                   (1 + expected->has_terms),
            checked = expected->row_count;
  char errors[120], sample[80] = "";
  if (expected->measure != MEASURE_ROWS)
    snprintf(errors, sizeof errors, "the worst value uses %.2g of its limit", verdict->error);
  else
    snprintf(errors, sizeof errors, "error %.1e (limit %.1e), worst row %.1e (limit %.1e)", verdict->error,
             expected->limit, verdict->row_error, ROW_LIMIT_FACTOR * expected->limit);
  if (checked < rows)
    snprintf(sample, sizeof sample, ", on a sample of %lld of %lld rows", checked, rows);
  report_fact(report,
              json_pack("{s:{s:{s:b, s:o, s:o, s:f, s:I, s:I, s:I}}}", "check", result->name, "passed", verdict->passed,
                        "error", finite_or_null(verdict->error), "worst_row_error", finite_or_null(verdict->row_error),
                        "limit", expected->limit, "nans", (json_int_t)verdict->nan_count, "rows", rows, "rows_checked",
                        checked),
              "check", "%s %s: %s%s", result->name, verdict->passed ? "passed" : "FAILED", errors, sample);
}

attnc_status report_check(Report *report, const Expectation *expectation, const Workload *workload, double *worst,
                          attnc_error *error) {
  attnc_status status = ATTNC_OK;
  for (const Expected *expected = expectation->outputs; expected < expectation->outputs + expectation->count;
       expected++) {
    const HostTensor *result = tensors_find(&workload->tensors, expected->name);
    if (!result || !result->data)
      continue;
    Verdict verdict = accuracy_judge(expected, result);
    if (report)
      report_verdict(report, expected, result, &verdict);
    if (worst)
      *worst = fmax(*worst, verdict.error / expected->limit);
    if (!verdict.passed && status == ATTNC_OK)
      status = explain_failure(expected, result, &verdict, error);
  }
  return status;
}
