#include "tools/attnc/device/timing.h"

#include "lib/core/dtype.h"
#include "lib/core/error.h"
#include "tools/attnc/device/forward_first.h"
#include "tools/attnc/device/simulator.h"
#include "tools/reference/reference.h"

#include <stdlib.h>
#include <string.h>

/* Twice the largest cache of any target: the 256 MiB behind the L2 of an MI300X. */
enum { FLUSH_BYTES = 512 << 20 };
enum { WARM_UP_MS = 25, MEASURE_MS = 100, FEWEST_LAUNCHES = 11, MOST_LAUNCHES = 301, BRIEF_LAUNCHES = 7 };

const char *const valu_cost_names[] = {
    [ATTNC_SIM_VALU_LLVM] = "llvm", [ATTNC_SIM_VALU_MICROBENCHMARK] = "microbenchmark", NULL};

bool can_time(const Runner *runner) {
  return !runner->device->simulated || strcmp(runner->device->target, "gfx90a") != 0;
}

attnc_status timing_set_dispatch_delay(bool on, attnc_error *error) {
  const Simulator *simulator;
  TRY(simulator_open(&simulator, error));
  simulator->set_dispatch_delay(on);
  return ATTNC_OK;
}

attnc_status timing_configure(const Runner *runner, const Invocation *invocation, int *valu_costs, attnc_error *error) {
  if (!can_time(runner))
    return fail(error, ATTNC_UNSUPPORTED, "--device %s has no timing model: use another chip, such as sim:gfx942",
                runner->device->name);
  TRY(choose_word("--valu-costs", invocation->valu_costs, valu_cost_names, valu_costs, error));
  if (runner->device->simulated) {
    const Simulator *simulator;
    TRY(simulator_open(&simulator, error));
    simulator->set_dispatch_delay(!invocation->no_dispatch_delay);
    return simulator_result(simulator->set_valu_costs(*valu_costs), ATTNC_DRIVER_FAILED, error);
  }
  const char *flag = invocation->profile             ? "profile"
                     : invocation->annotate          ? "annotate"
                     : invocation->trace             ? "trace"
                     : invocation->valu_costs        ? "valu-costs"
                     : invocation->no_dispatch_delay ? "no-dispatch-delay"
                                                     : NULL;
  return flag ? fail(error, ATTNC_INVALID, "--%s needs a simulated device, such as sim:gfx942, not %s", flag,
                     runner->device->name)
              : ATTNC_OK;
}

static attnc_status time_one_launch(Launcher *launcher, float *milliseconds, attnc_error *error) {
  const Device *device = launcher->runner->context->device;
  DeviceTimer timer;
  TRY(device_timer_start(device, NULL, &timer, error));
  attnc_status launched = launcher_enqueue(launcher, error);
  attnc_status stopped = device_timer_stop(device, &timer, milliseconds, launched == ATTNC_OK ? error : NULL);
  return launched == ATTNC_OK ? stopped : launched;
}

attnc_status timing_reuse_lists(Launcher *launcher, attnc_error *error) {
  static const attnc_scalar reuse = {ATTNC_SIZE(attnc_scalar), true, "reuse_block_lists", .integer = 1};
  if (!built_in_scalar(&launcher->workload->problem, reuse.name))
    return fail(error, ATTNC_INVALID, "--reuse-lists needs a problem with lists: a mask, a packed batch or a cache");
  launcher->args.scalars = &reuse;
  launcher->args.scalar_count = 1;
  return ATTNC_OK;
}

/* The timed launch may reuse the lists. The model needs them anyway, since it runs only a sample of each kernel. */
static attnc_status build_block_lists(Launcher *launcher, attnc_error *error) {
  if (!built_in_scalar(&launcher->workload->problem, "only_block_lists"))
    return ATTNC_OK;
  attnc_scalar only = {ATTNC_SIZE(attnc_scalar), true, "only_block_lists", .integer = 1};
  attnc_args usual = launcher->args;
  launcher->args.scalars = &only;
  launcher->args.scalar_count = 1;
  attnc_status status = launcher_enqueue(launcher, error);
  launcher->args = usual;
  return status;
}

static attnc_status model(Launcher *launcher, Timing *timing, attnc_error *error) {
  const Simulator *simulator;
  TRY(simulator_open(&simulator, error));
  TRY(build_block_lists(launcher, error));
  /* The model stores no logits, and the time of the indexer's selection depends on how they are spread. */
  bool selects = launcher->workload->problem.top_k && launcher->workload->problem.op == ATTNC_OP_INDEXER;
  if (selects)
    TRY(launcher_scramble_workspace(launcher, error));
  /* Likewise, attention of few bits may read keys that its earlier kernels store. */
  const Problem *problem = &launcher->workload->problem;
  bool stores_keys = problem->op == ATTNC_OP_ATTENTION && !problem->has_cache &&
                     (problem->compute || dtype_is_fp8(problem_tensor(problem, "q")->dtype));
  simulator->reset();
  TRY(simulator_result(simulator->set_mode(selects || stores_keys ? ATTNC_SIM_MODEL_PRODUCTS : ATTNC_SIM_MODEL_ONLY),
                       ATTNC_DRIVER_FAILED, error));
  float milliseconds = 0;
  attnc_status status = time_one_launch(launcher, &milliseconds, error);
  simulator->set_mode(ATTNC_SIM_EXECUTE);
  *timing = (Timing){milliseconds, milliseconds, milliseconds, 1, .modelled = true};
  timing->charged = milliseconds + simulator->power_charge();
  return status;
}

/* Filling `flush` empties the caches, and keeps the GPU busy while the host enqueues, so the time is the kernels'. */
static attnc_status sample(Launcher *launcher, void *flush, int fewest, double budget, float *times, int *count,
                           attnc_error *error) {
  double spent = 0;
  for (*count = 0; *count < MOST_LAUNCHES && (*count < fewest || spent < budget); ++*count) {
    TRY(device_fill(launcher->runner->context->device, flush, 0, FLUSH_BYTES, error));
    TRY(time_one_launch(launcher, &times[*count], error));
    spent += times[*count];
  }
  return ATTNC_OK;
}

static int compare_times(const void *left, const void *right) {
  float a = *(const float *)left, b = *(const float *)right;
  return (a > b) - (a < b);
}

static attnc_status measure(Launcher *launcher, void *flush, bool is_brief, Timing *timing, attnc_error *error) {
  float times[MOST_LAUNCHES];
  int count;
  TRY(launcher_enqueue(launcher, error)); /* may have to compile the unaligned plan */
  TRY(sample(launcher, flush, is_brief ? 1 : FEWEST_LAUNCHES, is_brief ? 0 : WARM_UP_MS, times, &count, error));
  TRY(sample(launcher, flush, is_brief ? BRIEF_LAUNCHES : FEWEST_LAUNCHES, is_brief ? 0 : MEASURE_MS, times, &count,
             error));
  qsort(times, count, sizeof *times, compare_times);
  *timing = (Timing){times[count / 2], times[0], times[count - 1], count};
  return ATTNC_OK;
}

static attnc_status time_plan(Launcher *launcher, bool is_brief, Timing *timing, attnc_error *error) {
  TRY(launcher_prepare(launcher, error));
  if (launcher->runner->device->simulated)
    return model(launcher, timing, error);
  TRY(run_forward_first(launcher, error));
  TRY(build_block_lists(launcher, error));
  void *flush;
  TRY(attnc_memory_allocate(launcher->runner->context, FLUSH_BYTES, &flush, error));
  attnc_status status = measure(launcher, flush, is_brief, timing, error);
  attnc_memory_free(launcher->runner->context, flush);
  return status;
}

attnc_status time_launches(Launcher *launcher, Timing *timing, attnc_error *error) {
  return time_plan(launcher, false, timing, error);
}

attnc_status time_briefly(Launcher *launcher, Timing *timing, attnc_error *error) {
  return time_plan(launcher, true, timing, error);
}

double teraflops(const Workload *workload, const Timing *timing) {
  double flops = reference_flops(&workload->problem, &workload->tensors);
  return timing->milliseconds > 0 ? flops / timing->milliseconds * 1e-9 : 0;
}
