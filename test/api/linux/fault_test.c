/* Fails each of attnc's allocations, and each driver call, in turn. */
#include "lib/text/text.h"
#include "runtime/context.h"
#include "runtime/plan.h"
#include "runtime/storage/tuning.h"
#include "test/api/mock_fixture.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* ---- The linker sends attnc's allocations here ---- */

static int allocations, failing_allocation;
static void *live_blocks[1024];

static bool allocation_fails(void) { return ++allocations == failing_allocation; }

static void *replace_block(void *old, void *block) {
  for (size_t i = 0; i < COUNT_OF(live_blocks); i++)
    if (live_blocks[i] == old) {
      live_blocks[i] = block;
      break;
    }
  return block;
}

// NOLINTBEGIN(bugprone-reserved-identifier)
void *__real_malloc(size_t size);
void *__real_realloc(void *block, size_t size);
void __real_free(void *block);

void *__wrap_malloc(size_t size) { return allocation_fails() ? NULL : replace_block(NULL, __real_malloc(size)); }

void *__wrap_realloc(void *block, size_t size) {
  return allocation_fails() ? NULL : replace_block(block, __real_realloc(block, size));
}

void *__wrap_calloc(size_t count, size_t size) {
  void *block = __wrap_malloc(count * size);
  return block ? memset(block, 0, count * size) : NULL;
}

char *__wrap_strdup(const char *text) {
  char *block = __wrap_malloc(strlen(text) + 1);
  return block ? memcpy(block, text, strlen(text) + 1) : NULL;
}

void __wrap_free(void *block) {
  replace_block(block, NULL);
  __real_free(block);
}

/* Thousands of rounds would otherwise each wait for the disk. */
int __wrap_fsync(int file) { return file < 0; }
// NOLINTEND(bugprone-reserved-identifier)

static int held_resources(void) {
  int count = mock.live;
  for (size_t i = 0; i < COUNT_OF(live_blocks); i++)
    count += live_blocks[i] != NULL;
  return count + open_files();
}

/* ---- A program's whole use of the library ---- */

static const char hip_recipe[] = RECIPE_START "grid heads; 1; 1\narg ptr q.data\n";
static const char cuda_recipe[] =
    RECIPE_START "grid heads; 1; 1\narg tensor-map u8 swizzle=0; q.data; 16, 2; 16; 16, 1\n";

static void check_cause(attnc_status status) {
  bool expected =
      failing_allocation ? status == ATTNC_OUT_OF_MEMORY : status == ATTNC_DRIVER_FAILED || status == ATTNC_NO_DEVICE;
  assert_true(expected && error.status == status);
  const char *cause = strstr(error.message, "PTX assembler") ? "error 999" : "injected fault"; /* it has no texts */
  assert_contains(error.message, failing_allocation ? "out of host memory" : cause);
}

static bool driver_has_failed(void) { return mock.failing_call && mock.calls >= mock.failing_call; }

/* Only a fault in giving a handle back, or in timing a kernel for the log, may pass without an error. */
static void check_unreported(bool failed_before) {
  assert_true(failed_before || !driver_has_failed() || mock.release_failed || getenv("ATTNC_TIME_KERNELS"));
}

/* A step that meets the fault must say so, and work when it is tried again. */
#define STEP(call)                                                                                                     \
  do {                                                                                                                 \
    bool failed_before = driver_has_failed();                                                                          \
    attnc_status status = (call);                                                                                      \
    if (status == ATTNC_OK) {                                                                                          \
      check_unreported(failed_before);                                                                                 \
    } else {                                                                                                           \
      check_cause(status);                                                                                             \
      assert_ok(call);                                                                                                 \
    }                                                                                                                  \
  } while (0)

static void plan_from(const char *source) {
  attnc_plan_destroy(plan);
  plan = NULL;
  STEP(make_plan());
  assert_contains(mock.loaded_image, source);
}

static void write_bundle(const char *target) {
  Bundle bundle = {0};
  attnc_problem causal = problem;
  causal.causal = true;
  STEP(bundle_add(&bundle, &causal, target, mock.recipe, "bundled", strlen("bundled"), &error));
  BundleHeader header = bundle_header(&bundle);
  char path[128], bytes[2048];
  memcpy(mempcpy(bytes, &header, sizeof header), bundle.bytes, bundle.size);
  snprintf(path, sizeof path, "%s/bundle", scratch_folder);
  write_file(path, bytes, sizeof header + bundle.size);
  setenv("ATTNC_BUNDLES", path, 1);
  free(bundle.bytes);
}

static void plan_from_a_renamed_result(const char *device) {
  char usual[256], renamed[256];
  cache_files("tuning/*", usual);
  snprintf(renamed, sizeof renamed, "%s/tuning/mine.tuning", cache_folder);
  assert_int_equal(rename(usual, renamed), 0);
  for (int round = 0; round < 2; round++) { /* the index is made, and then comes from the cache */
    STEP(open_context(device));
    plan_from("good");
  }
}

static void make_plans_from_every_source(const char *device, const char *target) {
  write_bundle(target);
  STEP(open_context(device));
  plan_from("shipped");
  context->no_compile = true;
  plan_from("shipped");
  context->no_compile = false;
  STEP(tuning_store(&context->cache, &problem, target, "bad", true, NULL, &error));
  plan_from("shipped");
  STEP(tuning_store(&context->cache, &problem, target, "good", true, NULL, &error));
  plan_from("good");
  if (failing_allocation) /* it calls no driver */
    plan_from_a_renamed_result(device);
  problem.causal = true;
  plan_from("bundled");
  plan_from("bundled");
}

static void use_the_library(const char *device, const char *target) {
  static const char text[] = "heads = 8\nkv-heads = 2\nhead-dim = 64\nmask = kv_idx < 9\nscore = score * 0.5\n";
  attnc_options *options;
  uint64_t digest[2];
  STEP(attnc_options_create(&options, &error));
  STEP(attnc_options_parse(options, text, sizeof text - 1, NULL, &error));
  problem = *attnc_options_problem(options);
  STEP(attnc_problem_digest(&problem, target, digest, &error));
  make_plans_from_every_source(device, target);
  attnc_options_destroy(options);
  void *memory;
  STEP(attnc_memory_allocate(context, sizeof digest, &memory, &error));
  STEP(attnc_memory_write(context, memory, digest, sizeof digest, &error));
  STEP((mock.launch_count = 0, launch()));
  assert_true(mock.launch_count == 1 && mock.launches[0].grid[0] == 8 && mock.launches[0].device == 1);
  STEP(attnc_stream_synchronize(context, NULL, &error));
  STEP(attnc_memory_read(context, digest, memory, sizeof digest, &error));
  attnc_memory_free(context, memory);
}

/* `counter` counts the places where a fault can strike, and the one numbered `*failing` fails. */
static void fail_each(const char *device, const char *setting, int *counter, int *failing) {
  bool is_cuda = *device == 'c';
  int held = held_resources(), fault = 0;
  do {
    assert_int_equal(mock_setup(NULL), 0);
    setenv(setting, "1", 1);
    mock.recipe = is_cuda ? cuda_recipe : hip_recipe;
    mock.cuda_context = is_cuda ? 1 : 0;
    *counter = 0;
    *failing = ++fault;
    capture_begin();
    use_the_library(device, is_cuda ? "sm_90" : "gfx950");
    assert_int_equal(mock_teardown(NULL), 0);
    capture_end();
    *failing = 0;
    assert_true(is_cuda || mock.hip_last_error == 0);
    assert_int_equal(held_resources(), held);
  } while (fault <= *counter);
  print_message("%s with %s: %d faults\n", device, setting, fault - 1);
  assert_true(fault > 50);
}

TEST(each_allocation_fails_cleanly) {
  fail_each("hip:1", "ATTNC_LOG", &allocations, &failing_allocation);
  fail_each("cuda:1", "ATTNC_LOG", &allocations, &failing_allocation);
}

TEST(each_driver_call_fails_cleanly) {
  for (int timed = 0; timed < 2; timed++) {
    const char *setting = timed ? "ATTNC_TIME_KERNELS" : "ATTNC_LOG";
    fail_each("hip:1", setting, &mock.calls, &mock.failing_call);
    fail_each("cuda:1", setting, &mock.calls, &mock.failing_call);
  }
}

TEST(launches_allocate_nothing) {
  for (int is_cuda = 0; is_cuda < 2; is_cuda++) {
    start(is_cuda ? "cuda:1" : "hip:1", is_cuda ? cuda_recipe : hip_recipe);
    int held = held_resources(), failures = 0;
    allocations = 0;
    for (int round = 0; round < 100000; round++)
      failures += launch() != ATTNC_OK;
    assert_true(failures == 0 && allocations == 0 && held_resources() == held);
  }
}

TEST(plans_leave_nothing_behind) {
  for (int is_cuda = 0; is_cuda < 2; is_cuda++) {
    start(is_cuda ? "cuda:1" : "hip:1", is_cuda ? cuda_recipe : hip_recipe);
    assert_ok(make_plan()); /* from the cache, as the last will be */
    int held = held_resources();
    for (int round = 0; round < 1000; round++) {
      problem.head_dim = 1 + round % 50;
      assert_ok(make_plan());
    }
    assert_int_equal(held_resources(), held);
  }
}

int main(void) {
  const struct CMUnitTest tests[] = {
      cmocka_unit_test(each_allocation_fails_cleanly),
      cmocka_unit_test(each_driver_call_fails_cleanly),
      MOCK_TEST(launches_allocate_nothing),
      MOCK_TEST(plans_leave_nothing_behind),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
