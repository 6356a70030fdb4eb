/* attnc bench. */
#include "lib/core/error.h"
#include "tools/attnc/device/job.h"
#include "tools/attnc/device/simulator.h"
#include "tools/attnc/device/timing.h"
#include "tools/attnc/formats/files.h"
#include "tools/reference/reference.h"

static void report_time(Report *report, const Invocation *invocation, const Timing *timing, int valu_costs) {
  json_t *time = json_pack("{s:f, s:b}", "ms", timing->milliseconds, "modelled", timing->modelled);
  if (timing->modelled) {
    json_object_set_new(time, "valu_costs", json_string(valu_cost_names[valu_costs]));
    json_object_set_new(time, "dispatch_delay", json_boolean(!invocation->no_dispatch_delay));
    report_fact(report, time, "time", "%.4g ms, modelled with the %s costs of vector instructions%s",
                timing->milliseconds, valu_cost_names[valu_costs],
                invocation->no_dispatch_delay ? " and no dispatch delay" : "");
  } else {
    json_object_update_new(time, json_pack("{s:f, s:f, s:i}", "fastest_ms", timing->fastest, "slowest_ms",
                                           timing->slowest, "launches", timing->launches));
    report_fact(report, time, "time", "%.4g ms, measured: the median of %d launches from %.4g to %.4g ms",
                timing->milliseconds, timing->launches, timing->fastest, timing->slowest);
  }
}

static double tera_rate(double amount, double milliseconds) {
  return milliseconds > 0 ? amount / milliseconds * 1e-9 : 0;
}

static void report_rates(Report *report, const Workload *workload, const Timing *timing) {
  double flops = reference_flops(&workload->problem, &workload->tensors);
  double bytes = reference_bytes(&workload->problem, &workload->tensors);
  double tflops = tera_rate(flops, timing->milliseconds), terabytes = tera_rate(bytes, timing->milliseconds);
  report_fact(
      report,
      json_pack("{s:f, s:f, s:f, s:f}", "flops", flops, "bytes", bytes, "tflops", tflops, "tb_per_s", terabytes),
      "rate", "%.1f TFLOP/s and %.3f TB/s, %s", tflops, terabytes, timing->modelled ? "modelled" : "measured");
  if (timing->modelled)
    report_fact(
        report,
        json_pack("{s:f, s:f}", "charged_ms", timing->charged, "charged_tflops", tera_rate(flops, timing->charged)),
        "charged", "%.4g ms and %.1f TFLOP/s, modelled with a clock that falls as the matrix cores get busier",
        timing->charged, tera_rate(flops, timing->charged));
}

static attnc_status report_model(const Invocation *invocation, Report *report, attnc_error *error) {
  const Simulator *simulator;
  TRY(simulator_open(&simulator, error));
  if (invocation->trace) {
    OsDraft output;
    TRY(output_begin(invocation->trace, &output, error));
    TRY(output_finish(&output, simulator_result(simulator->write_trace(output.draft), ATTNC_IO_FAILED, error), error));
    report_fact(report, NULL, "trace", "%s", invocation->trace);
  }
  if (invocation->profile) {
    const char *text = simulator->profile();
    report_fact(report, json_pack("{s:s}", "profile", text), "profile", "modelled\n%s", text);
  }
  if (invocation->annotate) {
    const char *text = simulator->annotated_code();
    report_fact(report, json_pack("{s:s}", "code", text), "code", "with modelled stalls\n%s", text);
  }
  return ATTNC_OK;
}

static attnc_status bench_job(const Invocation *invocation, Job *job, attnc_error *error) {
  int valu_costs;
  TRY(timing_configure(&job->runner, invocation, &valu_costs, error));
  if (invocation->trace)
    TRY(invocation_check_output(invocation, invocation->trace, error));
  TRY(job_load(invocation, FOR_TIMING, job, error));
  TRY(launcher_write_inputs(&job->launcher, invocation->data_seed, error));
  if (invocation->reuse_lists)
    TRY(timing_reuse_lists(&job->launcher, error));
  Timing timing;
  TRY(time_launches(&job->launcher, &timing, error));
  report_plan(&job->report, &job->runner);
  report_warnings(&job->report, &job->runner);
  report_time(&job->report, invocation, &timing, valu_costs);
  report_rates(&job->report, &job->workload, &timing);
  return timing.modelled ? report_model(invocation, &job->report, error) : ATTNC_OK;
}

static attnc_status bench(const Invocation *invocation, attnc_error *error) {
  return on_device(invocation, bench_job, error);
}

const Command bench_command = {
    "bench",
    "[FILE.attn] [problem flags] [--device DEVICE] [--json]",
    "time a problem: measured on a GPU, modelled on the simulator",
    "On a GPU the time is the median of many launches, each after a flush of the caches. The simulator\n"
    "runs a sample of the workgroups through its timing model. Only visible query-key pairs count as\n"
    "FLOPs. Each tensor counts once as bytes, without the keys and values that no query sees. Without\n"
    "--input the data is random.",
    TAKES_PROBLEM,
    bench,
};
