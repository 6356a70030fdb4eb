#include "tools/attnc/commands/modes.h"

#include "lib/core/error.h"
#include "tools/attnc/device/timing.h"

#include <math.h>
#include <stdio.h>
#include <string.h>

static const Expected *expected_named(const Expectation *expectation, const char *name) {
  const Expected *expected = expectation->outputs;
  while (strcmp(expected->name, name) != 0)
    expected++;
  return expected;
}

static void report_scores(Report *report, const Expected *lse) {
  double variances = 0, rows = 0;
  for (int64_t row = 0; row < lse->row_count; row++)
    if (isfinite(lse->values[row])) {
      variances += lse->rows[row].score_variance;
      rows++;
    }
  double deviation = sqrt(variances / fmax(rows, 1));
  report_fact(report, json_pack("{s:o}", "score_deviation", finite_or_null(deviation)), "scores",
              "a deviation of %.2g within a row; the limits of the quantised modes are for about 1", deviation);
}

/* Takes `fields`. The words follow the errors. */
static Verdict report_result(Job *job, const Expected *out, const char *name, json_t *fields, const char *words) {
  Verdict verdict = accuracy_judge(out, tensors_find(&job->workload.tensors, out->name));
  double error = verdict.nan_count ? INFINITY : verdict.error;
  json_object_set_new(fields, "error", finite_or_null(error));
  json_object_set_new(fields, "worst_row_error", finite_or_null(verdict.row_error));
  report_fact(&job->report, json_pack("{s:{s:o}}", "modes", name, fields), name, "error %5.2f%%, worst row %5.2f%%%s",
              100 * error, 100 * verdict.row_error, words);
  return verdict;
}

/* Runs the current plan. `first` is the time of the first mode, and is set by that one. */
static attnc_status run_mode(Job *job, const Expected *out, double *first, attnc_error *error) {
  Problem problem = job->workload.problem;
  problem.compute = job->runner.problem.compute;
  const char *name = compute_names[problem.compute];
  TRY(launcher_run(&job->launcher, error));
  TRY(launcher_verify_inputs(&job->launcher, error));
  Timing timing = {0};
  if (can_time(&job->runner))
    TRY(time_launches(&job->launcher, &timing, error));
  char words[160];
  double limit = fmax(out->limit, accuracy_limit(&problem, LIMIT_OUTPUT)), ms = timing.milliseconds;
  json_t *fields = json_pack("{s:b, s:f}", "offered", true, "limit", limit);
  int used = snprintf(words, sizeof words, ", limit %4.1f%%", 100 * limit);
  if (ms > 0) {
    json_object_update_new(fields, json_pack("{s:f, s:b}", "ms", ms, "modelled", timing.modelled));
    used += snprintf(words + used, sizeof words - used, "; %.4g ms, %s", ms, timing.modelled ? "modelled" : "measured");
    if (*first > 0)
      snprintf(words + used, sizeof words - used, ", %.2f x the speed of native", *first / ms);
    else
      *first = ms;
  }
  Verdict verdict = report_result(job, out, name, fields, words);
  return verdict.nan_count && !verdict.nan_is_correct
             ? fail(error, WRONG_RESULT, "check failed: %s gives NaN in out", name)
             : ATTNC_OK;
}

static attnc_status run_other_modes(Job *job, const Expected *out, double first, attnc_error *error) {
  static const attnc_compute FINEST_FIRST[] = {ATTNC_COMPUTE_INT8, ATTNC_COMPUTE_FP8, ATTNC_COMPUTE_MXFP4};
  for (size_t i = 0; i < COUNT_OF(FINEST_FIRST); i++) {
    attnc_problem problem = job->runner.problem;
    problem.compute = FINEST_FIRST[i];
    const char *name = compute_names[problem.compute];
    attnc_error why = {ATTNC_SIZE(attnc_error)};
    if (attnc_problem_check(&problem, job->runner.device->target, &why) == ATTNC_UNSUPPORTED) {
      report_fact(&job->report, json_pack("{s:{s:{s:b, s:s}}}", "modes", name, "offered", false, "reason", why.message),
                  name, "not offered: %s", why.message);
      continue;
    }
    TRY(runner_plan(&job->runner, &problem, NULL, error));
    TRY(run_mode(job, out, &first, error));
  }
  return ATTNC_OK;
}

attnc_status compare_modes(Job *job, const Expectation *expectation, bool has_stored, attnc_error *error) {
  const Expected *out = expected_named(expectation, "out");
  report_scores(&job->report, expected_named(expectation, "lse"));
  if (has_stored)
    report_result(job, out, "stored", json_object(), "");
  double first = 0;
  TRY(run_mode(job, out, &first, error));
  attnc_error verdict = {ATTNC_SIZE(attnc_error)};
  attnc_status status = report_check(&job->report, expectation, &job->workload, NULL, &verdict);
  if (job->workload.problem.compute == ATTNC_COMPUTE_NATIVE)
    TRY(run_other_modes(job, out, first, error));
  report_warnings(&job->report, &job->runner);
  return status == ATTNC_OK ? ATTNC_OK : fail(error, status, "%s", verdict.message);
}
