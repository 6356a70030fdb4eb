/* Plans from bundles, and contexts that may not compile. */
#include "lib/os/gpu_drivers.h"
#include "runtime/context.h"
#include "runtime/plan.h"
#include "runtime/storage/bundle.h"
#include "runtime/storage/tuning.h"
#include "test/api/mock_fixture.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static char path[OS_PATH_SIZE], bytes[4096];
static size_t size;

static void save(const Bundle *bundle, const char *name) {
  BundleHeader header = bundle_header(bundle);
  memmove(bytes + sizeof header, bundle->bytes, bundle->size);
  memcpy(bytes, &header, sizeof header);
  size = sizeof header + bundle->size;
  snprintf(path, sizeof path, "%s/%s", scratch_folder, name);
  write_file(path, bytes, size);
}

/* Writes the fixture's problem for gfx942 and sm_90, with `code` for both. */
static void write_bundle(const char *name, const char *code) {
  Bundle bundle = {0};
  for (const char *const *target = (const char *[]){"gfx942", "sm_90", NULL}; *target; target++)
    assert_ok(bundle_add(&bundle, &problem, *target, mock.recipe, code, strlen(code), &error));
  save(&bundle, name);
  free(bundle.bytes);
}

/* As another release might have written that bundle. */
static void respell(const char *word) {
  for (char *at = bytes; (at = memmem(at, bytes + size - at, word, strlen(word)));)
    *at = 'x';
  save(&(Bundle){bytes + sizeof(BundleHeader), size - sizeof(BundleHeader)}, "a");
}

static attnc_status open_bundled(const char *device, bool no_compile) {
  attnc_plan_destroy(plan);
  attnc_context_destroy(context);
  plan = NULL;
  attnc_context_desc desc = {ATTNC_SIZE(attnc_context_desc), .device = device, .bundles = (const char *[]){path},
                             .bundle_count = 1, .no_compile = no_compile};
  return attnc_context_create(&desc, &context, &error);
}

static void assert_loads(const char *code) {
  assert_ok(make_plan());
  assert_contains(mock.loaded_image, code);
}

TEST(a_bundle_needs_no_compiler_and_writes_nothing) {
  write_bundle("a", "bundled");
  mock.build_id = "another";
  assert_ok(open_bundled("hip:0", false));
  assert_true(remove_file(path));
  assert_loads("bundled");
  assert_ok(launch());
  char first[256];
  assert_true(plan_origin(plan)->from_bundle && mock.launch_count == 1 && cache_files("*", first) == 0);
  problem.causal = true;
  assert_fails(make_plan(), ATTNC_NOT_COMPILED, " is of build another");
}

TEST(a_missing_problem_or_target_is_named_or_compiled) {
  write_bundle("a", "bundled");
  assert_ok(open_bundled("hip:1", true));
  assert_fails(make_plan(), ATTNC_NOT_COMPILED, "for gfx950, and compiling is forbidden");
  assert_ok(open_bundled("hip:0", true));
  problem.causal = true;
  assert_fails(make_plan(), ATTNC_NOT_COMPILED, "has 'attention head-dim=64 v-head-dim=64 group=4 causal");
  assert_int_equal(mock.compiles, 0);
  assert_ok(open_bundled("hip:0", false));
  assert_loads("code for gfx942");
}

TEST(another_size_class_is_the_last_resort) {
  write_bundle("a", "bundled");
  problem.seq_q = 16;
  assert_ok(open_bundled("hip:0", true));
  assert_loads("bundled");
  assert_ok(open_bundled("hip:0", false));
  assert_loads("code for gfx942");
}

/* Their tables tell a few tokens from many, and both from a decode. */
static void write_delta_rules(int second_tokens) {
  problem =
      (attnc_problem){ATTNC_SIZE(attnc_problem), .op = ATTNC_OP_GATED_DELTA, .heads = 8, .head_dim = 128, .seq_q = 1};
  Bundle bundle = {0};
  assert_ok(bundle_add(&bundle, &problem, "gfx942", mock.recipe, "decode", strlen("decode"), &error));
  problem.seq_q = second_tokens;
  assert_ok(bundle_add(&bundle, &problem, "gfx942", mock.recipe, "prefill", strlen("prefill"), &error));
  save(&bundle, "a");
  free(bundle.bytes);
}

TEST(other_sizes_of_the_same_class_come_before_another_class) {
  enum { FEW = 100, MANY = 100000 };
  for (int made_for_few = 0; made_for_few < 2; made_for_few++) {
    write_delta_rules(made_for_few ? FEW : MANY);
    problem.seq_q = made_for_few ? MANY : FEW;
    assert_ok(open_bundled("hip:0", true));
    assert_loads("prefill");
  }
  assert_ok(open_bundled("hip:0", false));
  assert_loads("code for gfx942");
}

TEST(the_callers_bundles_come_before_the_environments) {
  write_bundle("b", "second");
  char list[OS_PATH_SIZE + 2];
  snprintf(list, sizeof list, "%c%s%c", os_path_list_separator, path, os_path_list_separator);
  setenv("ATTNC_BUNDLES", list, 1);
  assert_ok(open_context("hip:0"));
  assert_loads("second");
  write_bundle("a", "first");
  assert_ok(open_bundled("hip:0", true));
  unsetenv("ATTNC_BUNDLES");
  assert_loads("first");
}

TEST(the_cache_serves_a_context_that_may_not_compile) {
  start("hip:0", mock.recipe);
  assert_ok(tuning_store(&context->cache, &problem, "gfx942", "never compiled", true, NULL, &error));
  setenv("ATTNC_NO_COMPILE", "1", 1);
  assert_ok(open_context("hip:0"));
  unsetenv("ATTNC_NO_COMPILE");
  assert_loads("shipped");
  assert_false(plan_origin(plan)->tuned);
  problem.causal = true;
  assert_fails(make_plan(), ATTNC_NOT_COMPILED, "compiling is forbidden");
  assert_int_equal(mock.compiles, 1);
}

TEST(the_driver_assembles_each_bundles_ptx_once) {
  for (int i = 0; i < 4; i++) {
    const char *code = i < 2 ? "old ptx" : "new ptx";
    write_bundle("a", code);
    assert_ok(open_bundled("cuda:0", true));
    assert_loads(code);
    assert_int_equal(mock.assemblies, os_ptx_assembler_library() ? 1 + i / 2 : 0);
  }
}

TEST(an_entry_is_found_however_its_release_spelt_keys) {
  problem.mask = "kv_idx <= q_pos\n  || kv_idx < 4";
  write_bundle("a", "bundled");
  respell("group=4");
  assert_ok(open_bundled("hip:0", true));
  assert_loads("bundled");
  respell("kv-heads");
  assert_fails(open_bundled("hip:0", true), ATTNC_UNSUPPORTED, "unknown key 'xv-heads'");
}

/* test/releases runs it only where there is a GPU. */
TEST(the_first_releases_recipe_for_hopper_is_followed) {
  snprintf(path, sizeof path, "%s", FIRST_RELEASE "/targets.bundle");
  assert_ok(open_bundled("cuda:0", true));
  problem.causal = true;
  assert_ok(make_plan());
  size_t needed;
  assert_ok(attnc_plan_workspace(plan, &args, &needed, &error));
  assert_ok(attnc_plan_launch(plan, &args, (void *)256, needed, NULL, &error));
  assert_true(mock.assemblies == (os_ptx_assembler_library() != NULL) && mock.launch_count >= 1);
}

TEST(every_truncation_and_flipped_byte_is_refused) {
  write_bundle("a", "bundled");
  for (size_t at = 0; at < size; at++) {
    write_file(path, bytes, at);
    assert_fails(open_bundled("hip:0", true), ATTNC_INVALID, at < sizeof(BundleHeader) ? "not a bundle" : "damaged");
    bytes[at] ^= 0x10;
    write_file(path, bytes, size);
    bytes[at] ^= 0x10;
    bool in_version = at >= offsetof(BundleHeader, version) && at < offsetof(BundleHeader, size);
    assert_fails(open_bundled("hip:0", true), in_version ? ATTNC_UNSUPPORTED : ATTNC_INVALID, path);
  }
  assert_true(remove_file(path));
  assert_fails(open_bundled("hip:0", true), ATTNC_IO_FAILED, "No such file");
}

int main(void) {
  const struct CMUnitTest tests[] = {
      MOCK_TEST(a_bundle_needs_no_compiler_and_writes_nothing),
      MOCK_TEST(a_missing_problem_or_target_is_named_or_compiled),
      MOCK_TEST(another_size_class_is_the_last_resort),
      MOCK_TEST(other_sizes_of_the_same_class_come_before_another_class),
      MOCK_TEST(the_callers_bundles_come_before_the_environments),
      MOCK_TEST(the_cache_serves_a_context_that_may_not_compile),
      MOCK_TEST(the_driver_assembles_each_bundles_ptx_once),
      MOCK_TEST(an_entry_is_found_however_its_release_spelt_keys),
      MOCK_TEST(the_first_releases_recipe_for_hopper_is_followed),
      MOCK_TEST(every_truncation_and_flipped_byte_is_refused),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
