/* What the DLLs may not ask of their host program. Each case has a process of its own. */
#include "lib/os/windows/win32.h"
#include "test/api/lookup.h"

#include <stdatomic.h>
#include <stdlib.h>

static bool job(int index) {
  char score[32];
  return whole_job(variant(index, score));
}

/* It launches nothing, since the simulator needs a folder for temporary files. */
static bool work_without_a_disk(int index) {
  capture_begin();
  setenv("TMP", "Q:\\missing", 1);
  setenv("ATTNC_CACHE_DIR", "Q:\\missing", 1);
  attnc_plan *plan;
  return !index && attnc_plan_create(open_context("sim:gfx942"), &base_problem, &plan, &error) == ATTNC_OK &&
         !*capture_end();
}

TEST(compiling_needs_no_disk_and_prints_nothing) { in_processes(1, work_without_a_disk); }

static atomic_int jobs_done;

static DWORD WINAPI compile_for_ever(void *unused) {
  (void)unused;
  while (job(jobs_done))
    jobs_done++;
  abort();
}

static bool exit_while_compiling(int index) {
  if (!CreateThread(NULL, 0, compile_for_ever, NULL, 0, NULL))
    return false;
  while (!jobs_done)
    Sleep(1);
  Sleep(25 * index);
  exit(0);
}

TEST(one_thread_may_exit_while_another_compiles) { in_processes(4, exit_while_compiling); }

/* Wine gives a thread a mebibyte whatever it asks for, so this looks at how far down the stack was written. */
static bool work_on_a_small_stack(int index) {
  enum { DOCUMENTED = 512 << 10, WATCHED = 2 << 20, UNUSED = 4096 };
  volatile char *top = __builtin_frame_address(0);
  for (int depth = UNUSED; depth < WATCHED; depth++)
    top[-depth] = 'x';
  bool done = !index && deepest_job();
  int used = WATCHED - 1;
  while (top[-used] == 'x')
    used--;
  print_message("%d KiB of stack\n", used >> 10);
  return done && used <= DOCUMENTED;
}

TEST(the_documented_stack_is_enough) { in_processes(1, work_on_a_small_stack); }

int main(void) {
  const struct CMUnitTest tests[] = {
      SCRATCH_TEST(compiling_needs_no_disk_and_prints_nothing),
      SCRATCH_TEST(one_thread_may_exit_while_another_compiles),
      SCRATCH_TEST(the_documented_stack_is_enough),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
