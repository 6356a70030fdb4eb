/* attnc run and attnc check. */
#include "lib/core/error.h"
#include "tools/attnc/commands/modes.h"
#include "tools/attnc/device/timing.h"
#include "tools/attnc/formats/safetensors.h"

#define XXH_INLINE_ALL
#include <xxhash.h>

static attnc_status parse_check_rows(const char *text, int64_t *rows, attnc_error *error) {
  *rows = text ? ROWS_ALL : ROWS_AFFORDABLE;
  if (text && !same_word(text, "all") && (!parse_integer(text, rows) || *rows < 1))
    return fail(error, ATTNC_INVALID, "--check-rows must be all or a whole number of at least 1, not \"%s\"", text);
  return ATTNC_OK;
}

static attnc_status check_outputs(Report *report, const Workload *workload, int64_t rows, attnc_error *error) {
  Expectation expectation;
  attnc_status status = reference_compute(&workload->problem, &workload->tensors, rows, &expectation, error);
  if (status == ATTNC_OK)
    status = report_check(report, &expectation, workload, NULL, error);
  expectation_free(&expectation);
  return status;
}

static int list_outputs(const Workload *workload, const HostTensor *outputs[MAX_TENSORS]) {
  int count = 0;
  for (int i = 0; i < workload->tensors.count; i++)
    if (workload->problem.tensors[i].is_output ||
        (workload->problem.tensors[i].is_saved && workload_passes(workload, i)))
      outputs[count++] = &workload->tensors.items[i];
  return count;
}

static attnc_status repeat_launches(Report *report, Launcher *launcher, int64_t launches, attnc_error *error) {
  const HostTensor *outputs[MAX_TENSORS];
  int count = list_outputs(launcher->workload, outputs);
  uint64_t first[MAX_TENSORS];
  for (int i = 0; i < count; i++)
    first[i] = XXH3_64bits(outputs[i]->data, tensor_bytes(outputs[i]));
  for (long long launch = 2; launch <= launches; launch++) {
    TRY(launcher_run(launcher, error));
    for (int i = 0; i < count; i++)
      if (XXH3_64bits(outputs[i]->data, tensor_bytes(outputs[i])) != first[i])
        return fail(error, WRONG_RESULT, "launch %lld gave other bits in %s than the first", launch, outputs[i]->name);
  }
  report_fact(report, json_pack("{s:I}", "identical_launches", (json_int_t)launches), "repeat",
              "%lld launches gave the same bits", (long long)launches);
  return ATTNC_OK;
}

/* Without a word, a full-size problem on the simulator looks like a hang. */
static void warn_of_long_simulation(const Job *job) {
  static const double MANY_FLOPS = 5e10; /* a minute or two */
  double flops = job->runner.device->simulated ? reference_flops(&job->workload.problem, &job->workload.tensors) : 0;
  if (flops > MANY_FLOPS)
    fprintf(stderr,
            "attnc: simulating %.0f GFLOP takes long, at a second or two each. Lower --seq-q, --seq-k or --batch, or "
            "use `attnc bench`, which runs a sample.\n",
            flops * 1e-9);
}

static attnc_status run_job(const Invocation *invocation, Job *job, attnc_error *error) {
  int64_t rows;
  TRY(parse_check_rows(invocation->check_rows, &rows, error));
  if (invocation->output)
    TRY(invocation_check_output(invocation, invocation->output, error));
  TRY(job_load(invocation, FOR_RESULTS, job, error));
  warn_of_long_simulation(job);
  TRY(launcher_run(&job->launcher, error));
  report_plan(&job->report, &job->runner);
  report_warnings(&job->report, &job->runner);
  if (invocation->repeat > 1)
    TRY(repeat_launches(&job->report, &job->launcher, invocation->repeat, error));

  if (invocation->output) {
    const HostTensor *outputs[MAX_TENSORS];
    int count = list_outputs(&job->workload, outputs);
    TRY(safetensors_write(invocation->output, outputs, count, error));
    report_fact(&job->report, NULL, "output", "%s", invocation->output);
  }
  if (!invocation->check && !invocation->check_rows)
    return ATTNC_OK;
  TRY(launcher_verify_inputs(&job->launcher, error));
  return check_outputs(&job->report, &job->workload, rows, error);
}

static attnc_status run(const Invocation *invocation, attnc_error *error) {
  return on_device(invocation, run_job, error);
}

const Command run_command = {
    "run",
    "[FILE.attn] [problem flags] [--device DEVICE] [--input IN] [--output OUT] [--check]",
    "run a problem on a GPU or the simulator, and check it",
    "Compiles the problem or takes it from the cache, and launches it. Without --input the data is seeded\n"
    "random, the batch is 1, and a length that is left out equals the other one, or 512.",
    TAKES_PROBLEM,
    run,
};

/* Stored results come from no device, so any target that offers the problem will do. */
static attnc_status read_for_any_target(const Invocation *invocation, Workload *workload, attnc_error *error) {
  attnc_status status = ATTNC_UNSUPPORTED;
  for (int chip = 0; chip < CHIP_COUNT && status == ATTNC_UNSUPPORTED; chip++) {
    workload_free(workload);
    status = workload_read(invocation, chips[chip].name, workload, error);
  }
  return status;
}

static bool has_modes(const Problem *problem) { return problem->op == ATTNC_OP_ATTENTION && !problem->backward; }

static attnc_status check_workload(const Invocation *invocation, Report *report, Workload *workload,
                                   attnc_error *error) {
  int64_t rows;
  TRY(parse_check_rows(invocation->check_rows, &rows, error));
  TRY(read_for_any_target(invocation, workload, error));
  for (int i = 0; i < workload->tensors.count; i++)
    if (!workload->tensors.items[i].data && !workload->problem.tensors[i].optional &&
        !workload->problem.tensors[i].is_saved)
      return fail(error, ATTNC_INVALID, "the input has no tensor named %s to check%s", workload->tensors.items[i].name,
                  has_modes(&workload->problem) ? ": add --device auto to run attnc's own modes on it" : "");
  report_problem(report, workload);
  return check_outputs(report, workload, rows, error);
}

static attnc_status check_modes(const Invocation *invocation, Job *job, attnc_error *error) {
  int64_t rows;
  int valu_costs;
  TRY(parse_check_rows(invocation->check_rows, &rows, error));
  if (can_time(&job->runner))
    TRY(timing_configure(&job->runner, invocation, &valu_costs, error));
  /* Loading gives every output storage, so a stored one is looked for first. */
  TRY(workload_read(invocation, job->runner.device->target, &job->workload, error));
  if (!has_modes(&job->workload.problem))
    return fail(error, ATTNC_INVALID, "--device compares the modes of forward attention: use `attnc run --check`");
  bool has_stored = workload_built_in(&job->workload, "out")->data;
  workload_free(&job->workload);
  job->workload = (Workload){0};
  TRY(job_load(invocation, FOR_RESULTS, job, error));
  warn_of_long_simulation(job);
  Expectation expectation;
  attnc_status status = reference_compute(&job->workload.problem, &job->workload.tensors, rows, &expectation, error);
  if (status == ATTNC_OK)
    status = compare_modes(job, &expectation, has_stored, error);
  expectation_free(&expectation);
  return status;
}

static attnc_status check(const Invocation *invocation, attnc_error *error) {
  if (invocation->inputs.count == 0)
    return fail(error, ATTNC_INVALID, "--input is needed: the files that hold the inputs and the results");
  if (invocation->device)
    return on_device(invocation, check_modes, error);
  Workload workload = {0};
  Report report = report_begin(invocation->json);
  attnc_status status = check_workload(invocation, &report, &workload, error);
  report_end(&report, status);
  workload_free(&workload);
  return status;
}

const Command check_command = {
    "check",
    "[FILE.attn] [problem flags] --input IN [--input RESULTS] [--device DEVICE]",
    "hold stored results, or each --compute on your own tensors, against the fp64 reference",
    "Judges the outputs in the files as `attnc run --check` does, without a device. `lse` may be left out.\n"
    "With --device it runs attention in each mode that the device offers, and prints the error against the\n"
    "unquantised inputs and the time. Only native must keep its limits, or else the mode that --compute names.",
    TAKES_PROBLEM,
    check,
};
