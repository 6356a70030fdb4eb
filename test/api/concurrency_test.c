/* Processes and threads that compile, load and launch at once. This process opens the compiler only in the last test.
 */
#include "lib/os/library.h"
#include "test/api/lookup.h"

#include <string.h>

enum { RACERS = 8, VARIANTS = 8 };

/* Each pair starts at another variant, so that some write an entry while others write or read it. */
static bool do_each_variant(int index) {
  char score[32];
  bool right = true;
  for (int i = 0; i < VARIANTS; i++)
    right &= whole_job(variant((index / 2 * 2 + i) % VARIANTS, score));
  return right;
}

static void note_compiler(const char *path, void *is_loaded) {
  *(bool *)is_loaded |= strstr(path, "attnc-compiler") != NULL;
}

static bool do_each_without_the_compiler(int index) {
  bool right = do_each_variant(index), is_loaded = false;
  os_libraries_visit(note_compiler, &is_loaded);
  return right && !is_loaded;
}

TEST(racing_processes_fill_a_cache_that_needs_no_compiler) {
  in_processes(RACERS, do_each_variant);
  assert_int_equal(cache_files("*", NULL), VARIANTS);
  in_processes(1, do_each_without_the_compiler);
}

static attnc_context *contexts[2];
static attnc_plan *shared_plan;

static bool report(attnc_status status, const attnc_error *cause) {
  if (status != ATTNC_OK)
    print_error("%s\n", cause->message);
  return status == ATTNC_OK;
}

static bool compile_and_launch(int index) {
  char score[32];
  attnc_error cause;
  return report(create_and_look_up(contexts[index % 2], variant(index / 4, score), lay_out(small, 8, 0), &cause),
                &cause);
}

static bool launch_the_shared_plan(int index) {
  attnc_error cause;
  return report(look_up(contexts[0], shared_plan, lay_out(small, 8 * index, 0), &cause), &cause);
}

/* The threads are the first to use the compiler, and then the first to launch the shared plan. */
TEST(threads_share_contexts_and_plans_on_two_devices) {
  contexts[0] = open_context("sim:gfx942");
  contexts[1] = open_context("sim:gfx90a");
  in_threads(RACERS, compile_and_launch);
  char score[32];
  attnc_problem problem = variant(0, score);
  assert_ok(attnc_plan_create(contexts[0], &problem, &shared_plan, &error));
  in_threads(RACERS, launch_the_shared_plan);
  attnc_plan_destroy(shared_plan);
  attnc_context_destroy(contexts[0]);
  attnc_context_destroy(contexts[1]);
}

int main(void) {
  const struct CMUnitTest tests[] = {
      SCRATCH_TEST(racing_processes_fill_a_cache_that_needs_no_compiler),
      SCRATCH_TEST(threads_share_contexts_and_plans_on_two_devices),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
