/* Kills a process at each system call of a write to the cache, and fails each call, in turn. */
#include "runtime/context.h"
#include "runtime/plan.h"
#include "runtime/storage/tuning.h"
#include "test/api/mock_fixture.h"

#include <errno.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ptrace.h>
#include <sys/syscall.h>
#include <sys/user.h>
#include <sys/wait.h>
#include <unistd.h>

enum { KILL = 0 }; /* or else the errno value that the call gives */

/* The C library's and the sanitizers' own calls, which are none of the cache's. */
static bool is_housekeeping(long call) {
  return call == SYS_mmap || call == SYS_munmap || call == SYS_mprotect || call == SYS_brk || call == SYS_madvise ||
         call == SYS_futex || call == SYS_geteuid || call == SYS_exit_group;
}

static bool run_to_next_stop(pid_t child, int *status) {
  assert_int_equal(ptrace(PTRACE_SYSCALL, child, NULL, NULL), 0);
  assert_int_equal(waitpid(child, status, 0), child);
  return WIFSTOPPED(*status);
}

/* Runs `work` in a child, whose call number `victim` meets the fault. False if it made fewer calls. */
static bool run_with_fault(bool (*work)(void), int victim, int fault) {
  pid_t child = fork();
  if (child == 0) {
    if (ptrace(PTRACE_TRACEME, 0, NULL, NULL) != 0 || raise(SIGSTOP) != 0)
      _exit(2);
    syscall(SYS_exit_group, !work());
  }
  int status, calls = 0;
  assert_true(waitpid(child, &status, 0) == child && WIFSTOPPED(status));
  while (run_to_next_stop(child, &status)) {
    assert_int_equal(WSTOPSIG(status), SIGTRAP);
    struct user_regs_struct registers;
    ptrace(PTRACE_GETREGS, child, NULL, &registers);
    bool struck = !is_housekeeping((long)registers.orig_rax) && ++calls == victim;
    if (struck && fault == KILL) {
      kill(child, SIGKILL);
      return waitpid(child, &status, 0) == child;
    }
    registers.orig_rax = -1; /* which makes the kernel skip the call */
    if (struck)
      ptrace(PTRACE_SETREGS, child, NULL, &registers);
    if (!run_to_next_stop(child, &status))
      break;
    registers.rax = -fault;
    if (struck)
      ptrace(PTRACE_SETREGS, child, NULL, &registers);
  }
  assert_int_equal(status, 0);
  return calls >= victim;
}

static void strike_each_call(void (*prepare)(void), bool (*work)(void), void (*check)(void)) {
  static const int faults[] = {KILL, ENOSPC, EROFS, EIO, EMFILE, EINTR};
  for (size_t i = 0; i < COUNT_OF(faults); i++) {
    int victim = 0;
    for (bool struck = true; struck;) {
      assert_int_equal(mock_setup(NULL), 0);
      assert_ok(open_context("hip:0"));
      prepare();
      struck = run_with_fault(work, ++victim, faults[i]);
      assert_true(faults[i] == KILL || cache_files("*.attnc-tmp", NULL) + cache_files("tuning/*.attnc-tmp", NULL) == 0);
      check();
      assert_int_equal(mock_teardown(NULL), 0);
    }
    assert_true(victim > 5);
  }
}

/* ---- Entries ---- */

/* The compiler's own file is among those that can fail. The cache's cannot fail a plan. */
static bool plan_is_right(void) {
  if (make_plan() != ATTNC_OK)
    return error.status == ATTNC_COMPILE_FAILED && strstr(error.message, "libattnc-compiler.so");
  return !strcmp(mock.loaded_image, "code for gfx942, shipped") && launch() == ATTNC_OK;
}

static void the_next_process_carries_on(void) {
  assert_true(plan_is_right() && plan);
  assert_true(plan_is_right() && plan_origin(plan)->from_cache);
}

static void leave_no_folder(void) {}
static void leave_an_entry(void) { assert_ok(make_plan()); }

static void leave_a_damaged_entry(void) {
  char path[256];
  leave_an_entry();
  cache_files("*", path);
  assert_int_equal(truncate(path, 60), 0);
}

static void leave_a_full_cache(void) {
  for (problem.head_dim = 61; problem.head_dim < 64; problem.head_dim++)
    assert_ok(make_plan());
  char path[256];
  cache_files("*", path);
  context->cache.max_bytes = (int64_t)read_file(path, (char[1024]){0}, 1024);
}

TEST(a_first_write) { strike_each_call(leave_no_folder, plan_is_right, the_next_process_carries_on); }
TEST(a_hit) { strike_each_call(leave_an_entry, plan_is_right, the_next_process_carries_on); }
TEST(a_write_over_damage) { strike_each_call(leave_a_damaged_entry, plan_is_right, the_next_process_carries_on); }
TEST(a_write_that_evicts) { strike_each_call(leave_a_full_cache, plan_is_right, the_next_process_carries_on); }

/* ---- Tuning results, which cannot be made again ---- */

static void leave_a_result(void) {
  assert_ok(tuning_store(&context->cache, &problem, "gfx942", "old", true, NULL, &error));
}

static bool replace_the_result(void) {
  attnc_status status = tuning_store(&context->cache, &problem, "gfx942", "new", true, NULL, &error);
  return status == ATTNC_OK || status == ATTNC_IO_FAILED;
}

static void one_of_them_is_whole(void) {
  assert_ok(make_plan());
  assert_true(!strcmp(mock.schedule, "old") || !strcmp(mock.schedule, "new"));
}

TEST(replacing_a_tuning_result) { strike_each_call(leave_a_result, replace_the_result, one_of_them_is_whole); }

int main(void) {
  const struct CMUnitTest tests[] = {
      cmocka_unit_test(a_first_write),
      cmocka_unit_test(a_hit),
      cmocka_unit_test(a_write_over_damage),
      cmocka_unit_test(a_write_that_evicts),
      cmocka_unit_test(replacing_a_tuning_result),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
