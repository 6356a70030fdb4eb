/* Times the host's share of attnc_plan_launch, beside a cuLaunchKernel of an empty kernel without arguments. */
#include <attnc.h>
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

/* A burst is short enough never to fill the driver's queue. */
enum { BURST = 100, ROUNDS = 301, LENGTH = 256, HEADS = 8, HEAD_DIM = 128 };

static const char empty_kernel[] = ".version 8.0\n.target sm_90\n.address_size 64\n.visible .entry empty() { ret; }\n";
static attnc_error error = {ATTNC_SIZE(attnc_error)};

static void check(int result, const char *cause) {
  if (result) {
    fprintf(stderr, "launch-cost: error %d: %s\n", result, cause);
    exit(1);
  }
}

static double microseconds(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return 1e6 * (double)now.tv_sec + 1e-3 * (double)now.tv_nsec;
}

static int ascending(const void *x, const void *y) {
  return (*(const double *)x > *(const double *)y) - (*(const double *)x < *(const double *)y);
}

static double median(double *times) {
  qsort(times, ROUNDS, sizeof *times, ascending);
  return times[ROUNDS / 2];
}

static void *driver_function(const char *name) {
  void *library = dlopen("libcuda.so.1", RTLD_NOW), *function = library ? dlsym(library, name) : NULL;
  check(!function, "there is no CUDA driver");
  return function;
}

#define DRIVER(name, parameters, ...) check(((int(*) parameters)driver_function(name))(__VA_ARGS__), name)

/* Also makes the device's context current, as a program that launches kernels of its own would have it. */
static void *load_empty_kernel(void) {
  void *context, *module, *function;
  DRIVER("cuInit", (unsigned), 0);
  DRIVER("cuDevicePrimaryCtxRetain", (void **, int), &context, 0);
  DRIVER("cuCtxSetCurrent", (void *), context);
  DRIVER("cuModuleLoadData", (void **, const void *), &module, empty_kernel);
  DRIVER("cuModuleGetFunction", (void **, void *, const char *), &function, module, "empty");
  return function;
}

int main(void) {
  void *empty = load_empty_kernel();
  int (*launch)(void *, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, void *, void **,
                void **) = driver_function("cuLaunchKernel");
  attnc_context *context;
  attnc_plan *plan;
  attnc_context_desc desc = {ATTNC_SIZE(attnc_context_desc), .device = "cuda:0"};
  attnc_problem problem = {ATTNC_SIZE(attnc_problem), .dtype = ATTNC_BF16, .heads = HEADS, .head_dim = HEAD_DIM};
  check(attnc_context_create(&desc, &context, &error), error.message);
  check(attnc_plan_create(context, &problem, &plan, &error), error.message);

  const char *names[] = {"q", "k", "v", "out"};
  attnc_tensor tensors[4];
  for (int i = 0; i < 4; i++) {
    tensors[i] =
        (attnc_tensor){ATTNC_SIZE(attnc_tensor), .name = names[i], .rank = 4, .shape = {1, LENGTH, HEADS, HEAD_DIM}};
    check(attnc_memory_allocate(context, (size_t)2 * LENGTH * HEADS * HEAD_DIM, &tensors[i].data, &error),
          error.message);
  }
  attnc_args args = {ATTNC_SIZE(attnc_args), .tensor_count = 4, .tensors = tensors};

  double times[2][ROUNDS];
  for (int turn = 0; turn < 2 * ROUNDS; turn++) {
    double start = microseconds();
    for (int i = 0; i < BURST; i++)
      check(turn % 2 ? (int)attnc_plan_launch(plan, &args, NULL, 0, NULL, &error)
                     : launch(empty, 1, 1, 1, 1, 1, 1, 0, NULL, NULL, NULL),
            error.message);
    times[turn % 2][turn / 2] = (microseconds() - start) / BURST;
    check(attnc_stream_synchronize(context, NULL, &error), error.message);
  }
  double bare = median(times[0]), ours = median(times[1]);
  printf("cuLaunchKernel %.2f us, attnc_plan_launch %.2f us: %.2f x, measured\n", bare, ours, ours / bare);
}
