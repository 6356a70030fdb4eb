/* Where a plan's code comes from. */
#include "lib/os/gpu_drivers.h"
#include "runtime/context.h"
#include "runtime/plan.h"
#include "test/api/mock_fixture.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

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
  if (!os_ptx_assembler_library()) { /* the driver gets the PTX */
    assert_string_equal(mock.loaded_image, "code for sm_90, shipped");
    assert_int_equal(mock.compiles, 1);
    return;
  }
  assert_string_equal(mock.loaded_image, "assembled code for sm_90, shipped");
  assert_int_equal(mock.assemblies, 1);
  mock.cuda_version++;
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
  char entry[256], folder[300], expected[400];
  cache_files("*", entry);
  snprintf(folder, sizeof folder, "%s/cache", entry);
  snprintf(expected, sizeof expected, "attnc: not cached: cannot create %s: Not a directory\nattnc: compiled in ",
           folder);
  setenv("ATTNC_CACHE_DIR", folder, 1);
  capture_begin();
  start("hip:0", mock.recipe);
  assert_contains(capture_end(), expected);
}

static void copy_key(const CacheListing *listing, void *key) { snprintf(key, 512, "%s", listing->key); }

TEST(another_builds_entry_is_a_miss_and_is_left_for_that_build) {
  start("hip:0", mock.recipe);
  char path[256], key[512];
  cache_files("*", path);
  assert_ok(cache_list(&context->cache, copy_key, key, &error));
  strstr(key, "\nbuild ")[strlen("\nbuild ")] = 'x';
  assert_true(remove_file(path));
  assert_ok(cache_store(&context->cache, &(CacheEntry){key, mock.recipe, "stale", 5}, &error));
  assert_ok(make_plan());
  assert_true(mock.compiles == 2 && cache_files("*", NULL) == 2);
  assert_string_equal(mock.loaded_image, "code for gfx942, shipped");
}

TEST(a_cache_of_no_use_is_named_when_nothing_else_serves) {
  start("hip:0", mock.recipe);
  let_others_write(cache_folder, true);
  assert_ok(make_plan());
  assert_false(plan_origin(plan)->from_cache);
  mock.build_id = "another";
  assert_fails(make_plan(), ATTNC_COMPILE_FAILED, "/some/cache is not trusted");
  let_others_write(cache_folder, false);
  char path[256];
  cache_files("*", path);
  write_file(path, "attnc", 5);
  context->no_compile = true;
  assert_fails(make_plan(), ATTNC_NOT_COMPILED, ".kernel: it is damaged");
}

TEST(a_folder_that_vanishes_is_made_again) {
  start("hip:0", mock.recipe);
  assert_ok(cache_clear(&context->cache, &(int){0}, &(int64_t){0}, &error));
  assert_true(remove_file(cache_folder));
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
