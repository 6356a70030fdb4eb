/* Devices, and where a plan's code comes from. */
#include "runtime/context.h"
#include "runtime/plan.h"
#include "test/api/mock_fixture.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

static attnc_device_info opened(const char *device) {
  attnc_device_info info = {ATTNC_SIZE(attnc_device_info)};
  assert_ok(open_context(device));
  assert_ok(attnc_context_device(context, &info, &error));
  return info;
}

TEST(devices_describe_themselves) {
  attnc_device_info info = opened("HIP:1");
  assert_string_equal(info.device, "hip:1");
  assert_string_equal(info.target, "gfx950");
  assert_string_equal(info.product, "Mock AMD");
  assert_true(info.units == MOCK_UNITS && info.memory_bytes == 1LL << 36 && !info.simulated);
  info = opened("cuda:1");
  assert_string_equal(info.target, "sm_90");
  assert_true(info.units == MOCK_UNITS && info.memory_bytes == 2LL << 36);
  attnc_device_info old = {offsetof(attnc_device_info, product), .product = "untouched"};
  assert_ok(attnc_context_device(context, &old, &error));
  assert_string_equal(old.target, "sm_90");
  assert_string_equal(old.product, "untouched");
  static DeviceInfo devices[MAX_DEVICES];
  assert_int_equal(device_list(devices, false), 4);
  assert_string_equal(devices[3].name, "cuda:1");
}

TEST(the_default_is_the_first_gpu_that_attnc_has_code_for) {
  assert_string_equal(opened(NULL).device, "hip:0");
  mock.hip_architectures[0] = "gfx1036";
  assert_string_equal(opened(NULL).device, "hip:1");
  mock.hip_architectures[1] = NULL;
  assert_string_equal(opened(NULL).device, "cuda:0");
  assert_fails(open_context("hip:0"), ATTNC_UNSUPPORTED, "target is 'gfx1036'");
  mock.hip_architectures[0] = NULL;
  mock.cuda_capabilities[0] = 80;
  mock.cuda_capabilities[1] = 100;
  assert_fails(open_context("cuda:0"), ATTNC_UNSUPPORTED, "cuda:0 (Mock NVIDIA 80) is not");
  assert_fails(open_context(NULL), ATTNC_UNSUPPORTED, "Hopper");
  mock.cuda_capabilities[0] = 0;
  assert_fails(open_context(NULL), ATTNC_NO_DEVICE, "the simulator is device sim:gfx942");
}

TEST(a_wrong_device_or_driver_is_named) {
  assert_fails(open_context("hip:2"), ATTNC_NO_DEVICE, "there is no device hip:2: choose hip:0 or hip:1");
  assert_fails(open_context("gpu"), ATTNC_INVALID, "must be hip:N, cuda:N or sim:ARCH");
  assert_fails(open_context("sim:gfx942"), ATTNC_NO_DEVICE, "libattnc-sim.so is neither in");
  setenv("ATTNC_HIP_LIBRARY", "/missing/libhip.so", 1);
  assert_fails(open_context("hip:0"), ATTNC_NO_DEVICE, "/missing/libhip.so");
  setenv("ATTNC_CUDA_LIBRARY", "libm.so.6", 1);
  assert_fails(open_context("cuda:0"), ATTNC_NO_DEVICE, "has no cuInit; attnc needs a driver for CUDA 12.0");
  assert_null(context);
}

/* The mock's file is named as PyTorch names its own copy, and no search would find it. */
TEST(a_hip_runtime_that_is_already_loaded_is_used) {
  unsetenv("ATTNC_HIP_LIBRARY");
  assert_string_equal(opened("hip:0").product, "Mock AMD");
}

TEST(cuda_uses_the_callers_context_on_that_device) {
  mock.cuda_context = MOCK_OWN_CONTEXT;
  start("cuda:0", mock.recipe);
  int without_primary = mock.live;
  start("cuda:1", mock.recipe);
  assert_int_equal(mock.live, without_primary + 1);
  assert_int_equal(mock.cuda_context, MOCK_OWN_CONTEXT);
}

TEST(memory_makes_a_round_trip_on_both_drivers) {
  for (int vendor = 0; vendor < 2; vendor++) {
    opened(vendor ? "cuda:1" : "hip:1");
    void *memory;
    char back[8];
    assert_ok(attnc_memory_allocate(context, 0, &memory, &error));
    assert_null(memory);
    assert_ok(attnc_memory_allocate(context, 8, &memory, &error));
    assert_ok(attnc_memory_write(context, memory, "abcdefg", 8, &error));
    assert_ok(device_fill(context->device, memory, 'x', 2, &error));
    assert_ok(attnc_stream_synchronize(context, NULL, &error));
    assert_ok(attnc_memory_read(context, back, memory, 8, &error));
    assert_string_equal(back, "xxcdefg");
    assert_fails(attnc_memory_read(context, NULL, memory, 8, &error), ATTNC_INVALID, "destination is NULL");
    assert_fails(attnc_memory_register(context, back, 8, &error), ATTNC_UNSUPPORTED, "only the simulator");
    attnc_memory_free(context, memory);
    assert_true(mock.hip_device == 0 && mock.cuda_context == 0);
  }
}

TEST(only_what_changes_the_code_compiles_again) {
  start("hip:0", mock.recipe);
  assert_false(plan_origin(plan)->from_cache);
  problem.heads *= 2;
  problem.kv_heads *= 2;
  problem.has_scale = true;
  start("hip:0", mock.recipe);
  assert_true(plan_origin(plan)->from_cache && mock.compiles == 1);
  assert_string_equal(mock.loaded_image, "code for gfx942, shipped");
  start("hip:1", mock.recipe);
  problem.causal = true;
  assert_ok(make_plan());
  assert_int_equal(mock.compiles, 3);
}

TEST(cuda_caches_machine_code_for_each_driver_version) {
  start("cuda:0", mock.recipe);
  start("cuda:1", mock.recipe);
  assert_string_equal(mock.loaded_image, "assembled code for sm_90, shipped");
  assert_int_equal(mock.assemblies, 1);
  mock.driver_version++;
  mock.reject_ptx = true;
  assert_ok(open_context("cuda:0"));
  assert_fails(make_plan(), ATTNC_DRIVER_FAILED, "mock syntax error");
  assert_int_equal(cache_files("*", NULL), 1);
}

TEST(a_compiler_of_another_build_is_needed_only_on_a_miss) {
  start("hip:0", mock.recipe);
  mock.build_id = "other";
  assert_ok(make_plan());
  problem.causal = true;
  assert_fails(make_plan(), ATTNC_COMPILE_FAILED, "is of build other");
}

TEST(code_that_cannot_be_loaded_is_not_cached) {
  assert_ok(open_context("hip:0"));
  mock.recipe = "attnc-recipe 2\n";
  assert_fails(make_plan(), ATTNC_COMPILE_FAILED, "launch recipe: line 1");
  mock.recipe = RECIPE_START "grid 1; 1; 1\narg tensor-map u8 swizzle=0; q.data; 16; ; 16\n";
  assert_fails(make_plan(), ATTNC_COMPILE_FAILED, "which gfx942 lacks");
  assert_int_equal(cache_files("*", NULL), 0);
}

TEST(the_library_prints_only_when_asked) {
  capture_begin();
  start("hip:0", mock.recipe);
  assert_ok(launch());
  assert_string_equal(capture_end(), "");
  setenv("ATTNC_LOG", "1", 1);
  capture_begin();
  start("hip:0", mock.recipe);
  assert_contains(capture_end(), "attnc: cache hit in ");
  setenv("ATTNC_CACHE_DIR", "/dev/null/cache", 1);
  capture_begin();
  start("hip:0", mock.recipe);
  assert_contains(capture_end(),
                  "attnc: not cached: cannot create /dev/null/cache: Not a directory\nattnc: compiled in ");
}

static void copy_key(const CacheListing *listing, void *key) { snprintf(key, 512, "%s", listing->key); }

TEST(another_builds_entry_is_a_miss_and_is_left_for_that_build) {
  start("hip:0", mock.recipe);
  char path[256], key[512];
  cache_files("*", path);
  assert_ok(cache_list(&context->cache, copy_key, key, &error));
  strstr(key, "\nbuild ")[strlen("\nbuild ")] = 'x';
  remove(path);
  assert_ok(cache_store(&context->cache, &(CacheEntry){key, mock.recipe, "stale", 5}, &error));
  assert_ok(make_plan());
  assert_true(mock.compiles == 2 && cache_files("*", NULL) == 2);
  assert_string_equal(mock.loaded_image, "code for gfx942, shipped");
}

TEST(a_cache_of_no_use_is_named_when_nothing_else_serves) {
  start("hip:0", mock.recipe);
  chmod(cache_folder, 0777);
  assert_ok(make_plan());
  assert_false(plan_origin(plan)->from_cache);
  mock.build_id = "another";
  assert_fails(make_plan(), ATTNC_COMPILE_FAILED, "/some/cache is not trusted");
  chmod(cache_folder, 0700);
  char path[256];
  cache_files("*", path);
  write_file(path, "attnc", 5);
  context->no_compile = true;
  assert_fails(make_plan(), ATTNC_NOT_COMPILED, ".kernel: it is damaged");
}

TEST(a_folder_that_vanishes_is_made_again) {
  start("hip:0", mock.recipe);
  assert_ok(cache_clear(&context->cache, &(int){0}, &(int64_t){0}, &error));
  assert_int_equal(remove(cache_folder), 0);
  assert_ok(make_plan());
  assert_true(mock.compiles == 2 && cache_files("*", NULL) == 1);
}

TEST(an_explicit_schedule_bypasses_the_cache) {
  assert_ok(open_context("hip:0"));
  assert_fails(plan_create_scheduled(context, &problem, "bad", &plan, &error), ATTNC_INVALID, "no such schedule");
  assert_ok(plan_create_scheduled(context, &problem, "rows=16", &plan, &error));
  assert_string_equal(mock.schedule, "rows=16");
  assert_int_equal(cache_files("*", NULL), 0);
}

TEST(null_handles_are_errors_or_harmless) {
  assert_fails(attnc_context_create(NULL, NULL, &error), ATTNC_INVALID, "is NULL");
  assert_fails(attnc_plan_create(NULL, &problem, &plan, &error), ATTNC_INVALID, "context is NULL");
  assert_fails(launch(), ATTNC_INVALID, "plan is NULL");
  attnc_context_desc future = {ATTNC_SIZE(attnc_context_desc), .reserved = 1};
  assert_fails(attnc_context_create(&future, &context, &error), ATTNC_UNSUPPORTED, "reserved must be zero");
  attnc_plan_destroy(NULL);
  attnc_context_destroy(NULL);
  attnc_options_destroy(NULL);
  attnc_memory_free(NULL, NULL);
}

int main(void) {
  const struct CMUnitTest tests[] = {
      MOCK_TEST(devices_describe_themselves),
      MOCK_TEST(the_default_is_the_first_gpu_that_attnc_has_code_for),
      MOCK_TEST(a_wrong_device_or_driver_is_named),
      MOCK_TEST(a_hip_runtime_that_is_already_loaded_is_used),
      MOCK_TEST(cuda_uses_the_callers_context_on_that_device),
      MOCK_TEST(memory_makes_a_round_trip_on_both_drivers),
      MOCK_TEST(only_what_changes_the_code_compiles_again),
      MOCK_TEST(cuda_caches_machine_code_for_each_driver_version),
      MOCK_TEST(a_compiler_of_another_build_is_needed_only_on_a_miss),
      MOCK_TEST(code_that_cannot_be_loaded_is_not_cached),
      MOCK_TEST(the_library_prints_only_when_asked),
      MOCK_TEST(another_builds_entry_is_a_miss_and_is_left_for_that_build),
      MOCK_TEST(a_cache_of_no_use_is_named_when_nothing_else_serves),
      MOCK_TEST(a_folder_that_vanishes_is_made_again),
      MOCK_TEST(an_explicit_schedule_bypasses_the_cache),
      MOCK_TEST(null_handles_are_errors_or_harmless),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
