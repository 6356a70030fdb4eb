/* libattnc.so end to end: the real compiler, and the simulator. */
#include "lib/text.h"
#include "test/api/check.h"

#include <link.h>
#include <math.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { HEAD_DIM = 64, POISON = 0x7fc1 };

static const attnc_problem base_problem = {ATTNC_SIZE(attnc_problem), .heads = 2, .kv_heads = 1,
                                           .head_dim = HEAD_DIM,      .scale = 4, .has_scale = 1};

/* ---- A lookup: each query is a copy of one key and far from all others, so its output is exactly that value ---- */

typedef struct {
  Sizes sizes;
  attnc_tensor tensors[ATTENTION_TENSORS];
  int64_t starts[ATTENTION_TENSORS]; /* in the pool */
  int64_t pool_size;
} Lookup;

/* Tensor i starts `skew` elements late, has `(i + 1) * gap` spare elements after each row, and holds its heads
 * outermost if i is odd. The pool counts in 2-byte elements. */
static Lookup lay_out(Sizes sizes, int gap, int skew) {
  Lookup lookup = {.sizes = sizes};
  attention_args(sizes, lookup.tensors);
  for (int i = 0; i < LSE; i++) {
    int64_t *shape = lookup.tensors[i].shape, *strides = lookup.tensors[i].strides, row = HEAD_DIM + (i + 1) * gap;
    strides[1] = i % 2 ? row : row * shape[2];
    strides[2] = i % 2 ? row * shape[1] : row;
    strides[0] = row * shape[1] * shape[2];
    lookup.starts[i] = lookup.pool_size + skew;
    lookup.pool_size += (skew + shape[0] * strides[0] + 7) / 8 * 8;
  }
  lookup.starts[LSE] = lookup.pool_size;
  lookup.pool_size += 2 * sizes.batch * sizes.heads * sizes.seq_q;
  return lookup;
}

static uint16_t element(int tensor, const Sizes *sizes, int64_t batch, int64_t row, int64_t head, int column) {
  bool is_query = tensor == Q || tensor == OUT;
  if (is_query && !sizes->seq_k)
    return 0;
  int64_t key = is_query ? (row * 7 + head) % sizes->seq_k : row;
  int64_t kv_head = is_query ? head / (sizes->heads / sizes->kv_heads) : head;
  if (tensor == V || tensor == OUT)
    return 0x3f00 + (key + 3 * column + 5 * kv_head + 11 * batch) % 512;
  return key >> column % 8 & 1 ? 0xbf80 : 0x3f80; /* minus one or one */
}

static void write_tensor(const Lookup *lookup, int i, uint16_t *pool) {
  const int64_t *shape = lookup->tensors[i].shape, *strides = lookup->tensors[i].strides;
  for (int64_t batch = 0; batch < shape[0]; batch++)
    for (int64_t row = 0; row < shape[1]; row++)
      for (int64_t head = 0; head < shape[2]; head++)
        for (int column = 0; column < HEAD_DIM; column++)
          pool[lookup->starts[i] + batch * strides[0] + row * strides[1] + head * strides[2] + column] =
              element(i, &lookup->sizes, batch, row, head, column);
}

static attnc_status launch_in(attnc_context *context, const attnc_plan *plan, Lookup *lookup, uint16_t *pool,
                              attnc_error *cause) {
  size_t pool_bytes = 2 * lookup->pool_size, workspace_bytes = 0;
  void *memory = NULL, *workspace = NULL;
  attnc_args args = {ATTNC_SIZE(attnc_args), .tensor_count = ATTENTION_TENSORS, .tensors = lookup->tensors};
  attnc_status status = attnc_plan_workspace(plan, &args, &workspace_bytes, cause);
  status = status ? status : attnc_memory_allocate(context, workspace_bytes, &workspace, cause);
  status = status ? status : attnc_memory_allocate(context, pool_bytes, &memory, cause);
  for (int i = 0; memory && i < ATTENTION_TENSORS; i++)
    lookup->tensors[i].data = (uint16_t *)memory + lookup->starts[i];
  status = status ? status : attnc_memory_write(context, memory, pool, pool_bytes, cause);
  status = status ? status : attnc_plan_launch(plan, &args, workspace, workspace_bytes, NULL, cause);
  status = status ? status : attnc_memory_read(context, pool, memory, pool_bytes, cause);
  attnc_memory_free(context, memory);
  attnc_memory_free(context, workspace);
  return status;
}

/* Also requires that nothing but the outputs has changed. It asserts nothing itself, so any thread can call it. */
static attnc_status look_up(attnc_context *context, const attnc_plan *plan, Lookup lookup, attnc_error *cause) {
  uint16_t *pool = calloc(2 * lookup.pool_size + 1, sizeof *pool);
  if (!pool)
    return ATTNC_OUT_OF_MEMORY;
  uint16_t *expected = pool + lookup.pool_size;
  for (int64_t i = 0; i < lookup.pool_size; i++)
    pool[i] = POISON;
  for (int i = Q; i <= V; i++)
    write_tensor(&lookup, i, pool);
  memcpy(expected, pool, 2 * lookup.pool_size);
  write_tensor(&lookup, OUT, expected);
  attnc_status status = launch_in(context, plan, &lookup, pool, cause);
  bool right = !memcmp(pool, expected, 2 * lookup.starts[LSE]);
  for (int64_t at = lookup.starts[LSE]; at < lookup.pool_size; at += 2) {
    float lse;
    memcpy(&lse, pool + at, sizeof lse);
    right &= lookup.sizes.seq_k ? fabs(lse - base_problem.scale * HEAD_DIM) < 0.02 : lse == -INFINITY;
  }
  free(pool);
  if (status == ATTNC_OK && !right)
    *cause = (attnc_error){.status = status = ATTNC_DRIVER_FAILED, .message = "the result is wrong"};
  return status;
}

static const Sizes small = {2, 70, 130, 2, 1, HEAD_DIM};

static attnc_status create_and_look_up(attnc_context *context, attnc_problem problem, Lookup lookup,
                                       attnc_error *cause) {
  attnc_plan *plan;
  attnc_status status = attnc_plan_create(context, &problem, &plan, cause);
  status = status ? status : look_up(context, plan, lookup, cause);
  attnc_plan_destroy(plan);
  return status;
}

static attnc_context *open_context(const char *device) {
  attnc_context *context = NULL;
  assert_ok(
      attnc_context_create(&(attnc_context_desc){ATTNC_SIZE(attnc_context_desc), .device = device}, &context, &error));
  return context;
}

/* ---- Tests. The first two need a process that has not yet opened the compiler. ---- */

static bool whole_job(int index) {
  (void)index;
  attnc_context *context = open_context("sim:gfx942");
  attnc_status status = create_and_look_up(context, base_problem, lay_out(small, 0, 0), &error);
  attnc_context_destroy(context);
  if (status != ATTNC_OK)
    print_error("%s\n", error.message);
  return status == ATTNC_OK;
}

static int is_compiler(struct dl_phdr_info *library, size_t size, void *user) {
  (void)size, (void)user;
  return strstr(library->dlpi_name, "libattnc-compiler") != NULL;
}

static bool whole_job_without_the_compiler(int index) {
  return whole_job(index) && !dl_iterate_phdr(is_compiler, NULL);
}

TEST(racing_processes_fill_a_cache_that_needs_no_compiler) {
  in_processes(4, whole_job);
  assert_int_equal(cache_files("*", NULL), 1);
  in_processes(1, whole_job_without_the_compiler);
}

static void list_handlers(void *handlers[NSIG]) {
  stack_t stack = {0};
  sigaltstack(NULL, &stack);
  handlers[0] = stack.ss_sp;
  for (int signal = 1; signal < NSIG; signal++) {
    struct sigaction action = {0};
    sigaction(signal, NULL, &action);
    handlers[signal] = (void *)action.sa_handler;
  }
}

TEST(compiling_and_running_touch_no_signal_handler_and_print_nothing) {
  void *before[NSIG], *after[NSIG];
  list_handlers(before);
  capture_begin();
  bool done = whole_job(0);
  assert_string_equal(capture_end(), "");
  list_handlers(after);
  assert_true(done && dl_iterate_phdr(is_compiler, NULL));
  assert_memory_equal((void *)before, (void *)after, sizeof before);
}

TEST(one_plan_serves_every_size_and_stride) {
  static const Sizes sizes[] = {{2, 70, 130, 2, 1, HEAD_DIM}, {1, 1, 1, 6, 3, HEAD_DIM}, {1, 257, 256, 2, 1, HEAD_DIM},
                                {2, 5, 0, 2, 1, HEAD_DIM},    {2, 0, 5, 2, 1, HEAD_DIM}, {0, 5, 5, 2, 1, HEAD_DIM},
                                {1, 5, 5, 0, 0, HEAD_DIM}};
  attnc_context *context = open_context("sim:gfx942");
  attnc_plan *plan;
  assert_ok(attnc_plan_create(context, &base_problem, &plan, &error));
  for (size_t i = 0; i < COUNT_OF(sizes); i++)
    assert_ok(look_up(context, plan, lay_out(sizes[i], 8, 8), &error));
  attnc_plan_destroy(plan);
  attnc_context_destroy(context);
}

TEST(misaligned_tensors_need_and_get_the_unaligned_plan) {
  attnc_context *context = open_context("sim:gfx950");
  attnc_problem unaligned = base_problem;
  unaligned.unaligned = true;
  const Lookup lookups[] = {lay_out(small, 0, 1), lay_out(small, 3, 0)};
  for (size_t i = 0; i < COUNT_OF(lookups); i++) {
    assert_fails(create_and_look_up(context, base_problem, lookups[i], &error), ATTNC_MISALIGNED, "unaligned");
    assert_ok(create_and_look_up(context, unaligned, lookups[i], &error));
  }
  attnc_context_destroy(context);
}

typedef struct {
  attnc_context *context;
  const attnc_plan *shared_plan;
  attnc_status status;
  attnc_error cause;
} Worker;

static void *work(void *argument) {
  Worker *worker = argument;
  worker->status = create_and_look_up(worker->context, base_problem, lay_out(small, 8, 0), &worker->cause);
  if (worker->status == ATTNC_OK && worker->shared_plan)
    worker->status = look_up(worker->context, worker->shared_plan, lay_out(small, 0, 0), &worker->cause);
  return NULL;
}

TEST(threads_share_contexts_and_plans_on_two_devices) {
  attnc_context *contexts[] = {open_context("sim:gfx942"), open_context("sim:gfx90a")};
  attnc_plan *plan;
  assert_ok(attnc_plan_create(contexts[0], &base_problem, &plan, &error));
  Worker workers[6];
  pthread_t threads[COUNT_OF(workers)];
  for (size_t i = 0; i < COUNT_OF(workers); i++) {
    workers[i] = (Worker){contexts[i % 2], i % 2 ? NULL : plan};
    assert_int_equal(pthread_create(&threads[i], NULL, work, &workers[i]), 0);
  }
  for (size_t i = 0; i < COUNT_OF(workers); i++)
    pthread_join(threads[i], NULL);
  for (size_t i = 0; i < COUNT_OF(workers); i++) {
    error = workers[i].cause;
    assert_ok(workers[i].status);
  }
  attnc_plan_destroy(plan);
  attnc_context_destroy(contexts[0]);
  attnc_context_destroy(contexts[1]);
}

TEST(the_simulator_is_a_hip_library_whose_times_are_modelled) {
  setenv("ATTNC_HIP_LIBRARY", SIMULATOR_PATH, 1);
  setenv("ATTNC_TIME_KERNELS", "1", 1);
  attnc_context *context = open_context("hip:1");
  capture_begin();
  attnc_status status = create_and_look_up(context, base_problem, lay_out(small, 0, 0), &error);
  assert_contains(capture_end(), " ms modelled\n");
  assert_ok(status);
  attnc_context_destroy(context);
}

TEST(a_kernels_fault_comes_back_as_an_error) {
  attnc_context *context = open_context("sim:gfx942");
  attnc_plan *plan;
  assert_ok(attnc_plan_create(context, &base_problem, &plan, &error));
  static _Alignas(16) uint16_t host[2 * 130 * 2 * HEAD_DIM];
  attnc_tensor tensors[ATTENTION_TENSORS];
  attnc_args args = attention_args(small, tensors);
  for (int i = 0; i < ATTENTION_TENSORS; i++)
    tensors[i].data = host; /* not device memory */
  assert_fails(attnc_plan_launch(plan, &args, NULL, 0, NULL, &error), ATTNC_DRIVER_FAILED, "out of bounds");
  assert_ok(look_up(context, plan, lay_out(small, 0, 0), &error));
  attnc_plan_destroy(plan);
  attnc_context_destroy(context);
}

int main(void) {
  const struct CMUnitTest tests[] = {
      SCRATCH_TEST(racing_processes_fill_a_cache_that_needs_no_compiler),
      SCRATCH_TEST(compiling_and_running_touch_no_signal_handler_and_print_nothing),
      SCRATCH_TEST(one_plan_serves_every_size_and_stride),
      SCRATCH_TEST(misaligned_tensors_need_and_get_the_unaligned_plan),
      SCRATCH_TEST(threads_share_contexts_and_plans_on_two_devices),
      SCRATCH_TEST(the_simulator_is_a_hip_library_whose_times_are_modelled),
      SCRATCH_TEST(a_kernels_fault_comes_back_as_an_error),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
