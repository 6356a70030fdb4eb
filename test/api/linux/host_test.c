/* Host programs with habits of their own. Each is a new process, which loads the compiler itself. */
#include "test/api/lookup.h"

#include <dlfcn.h>
#include <fenv.h>
#include <locale.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <unistd.h>
#include <xmmintrin.h>

static bool job(int number) { return whole_job(variant(number, (char[32]){0})); }

typedef struct {
  void *handlers[NSIG], *stack;
  int flags[NSIG], blocked[NSIG];
} Signals;

static void read_signals(Signals *signals) {
  stack_t stack = {0};
  sigset_t blocked;
  sigaltstack(NULL, &stack);
  pthread_sigmask(SIG_BLOCK, NULL, &blocked);
  signals->stack = stack.ss_sp;
  for (int signal = 1; signal < 32; signal++) { /* the rest begin with the C library's own */
    struct sigaction action = {0};
    sigaction(signal, NULL, &action);
    signals->handlers[signal] = (void *)action.sa_handler;
    signals->flags[signal] = action.sa_flags;
    signals->blocked[signal] = sigismember(&blocked, signal);
  }
}

static bool watch_the_process(int index) {
  static Signals before, after;
  read_signals(&before);
  int files = open_files();
  capture_begin();
  bool done = job(index), quiet = !*capture_end();
  read_signals(&after);
  return done && quiet && open_files() == files && !memcmp((char *)&before, (char *)&after, sizeof before);
}

TEST(no_signal_is_touched_no_file_left_open_and_nothing_printed) { in_processes(1, watch_the_process); }

static void ignore(int signal) { (void)signal; }

static bool work_under_a_profiler(int index) {
  struct timeval tick = {.tv_usec = 200};
  return sigaction(SIGALRM, &(struct sigaction){.sa_handler = ignore}, NULL) == 0 &&
         setitimer(ITIMER_REAL, &(struct itimerval){tick, tick}, NULL) == 0 && job(index) && job(index);
}

TEST(signals_may_interrupt_any_call) { in_processes(1, work_under_a_profiler); }

static bool work_without_a_disk(int index) {
  return setenv("TMPDIR", "/dev/null/tmp", 1) == 0 && chdir("/proc") == 0 &&
         setrlimit(RLIMIT_FSIZE, &(struct rlimit){0, 0}) == 0 && job(index);
}

TEST(compiling_needs_no_disk) {
  in_processes(1, work_without_a_disk);
  assert_int_equal(cache_files("*", NULL), 0);
}

static atomic_int jobs_done;

static void *compile_for_ever(void *unused) {
  while (job(jobs_done))
    jobs_done++;
  abort();
  return unused;
}

static void outlast_the_other_handlers(void) {
  for (int before = jobs_done; jobs_done < before + 2;)
    usleep(1000);
}

static bool exit_while_compiling(int index) {
  (void)index;
  pthread_t thread;
  alarm(300); /* a compile may also spin on what exit has destroyed */
  if (atexit(outlast_the_other_handlers) != 0 || pthread_create(&thread, NULL, compile_for_ever, NULL) != 0)
    return false;
  while (!jobs_done)
    usleep(1000);
  exit(0);
}

TEST(one_thread_may_exit_while_another_compiles) { in_processes(1, exit_while_compiling); }

static bool compile_constants(int is_odd) {
  enum { FLUSH_DENORMALS = 0x8040, RAISED_FLAGS = 0x3f };
  if (is_odd) {
    setlocale(LC_NUMERIC, "comma"); /* which exists where glibc's locale sources are installed */
    fesetround(FE_UPWARD);
    feenableexcept(FE_INVALID | FE_DIVBYZERO | FE_OVERFLOW);
    _mm_setcsr(_mm_getcsr() | FLUSH_DENORMALS);
  }
  unsigned mode = _mm_getcsr() & ~RAISED_FLAGS;
  attnc_problem problem = base_problem;
  problem.score = "min(score + 0.0001 / 3 + 1e-40, 1000.7)";
  problem.seq_q = 40;
  return whole_job(problem) && (_mm_getcsr() & ~RAISED_FLAGS) == mode;
}

static bool compile_constants_oddly(int index) { return compile_constants(!index); }

TEST(the_hosts_arithmetic_and_locale_do_not_reach_the_cache) {
  static char entries[2][1 << 17], path[256];
  size_t sizes[2];
  for (int i = 0; i < 2; i++) {
    in_processes(1, i ? compile_constants_oddly : compile_constants);
    assert_int_equal(cache_files("*", path), 1);
    sizes[i] = read_file(path, entries[i], sizeof entries[i]);
    remove(path);
  }
  assert_true(sizes[0] == sizes[1] && !memcmp(entries[0], entries[1], sizes[0]));
}

static void *compile_the_deepest_expression(void *succeeded) {
  *(bool *)succeeded = deepest_job();
  return NULL;
}

static bool work_on_a_small_stack(int index) {
  (void)index;
  size_t bytes = (size_t)(__has_feature(address_sanitizer) ? 8192 : 512) << 10;
  pthread_attr_t attributes;
  pthread_t thread;
  bool succeeded = false;
  return pthread_attr_init(&attributes) == 0 && pthread_attr_setstacksize(&attributes, bytes) == 0 &&
         pthread_create(&thread, &attributes, compile_the_deepest_expression, &succeeded) == 0 &&
         pthread_join(thread, NULL) == 0 && succeeded;
}

TEST(the_documented_stack_is_enough) { in_processes(1, work_on_a_small_stack); }

static bool work_after_forking(int index) {
  if (!job(index))
    return false;
  pid_t child = fork();
  if (child == 0)
    _exit(!job(index + 1));
  int status = -1;
  return waitpid(child, &status, 0) == child && status == 0;
}

TEST(a_forked_child_compiles_too) { in_processes(1, work_after_forking); }

int main(void) {
  const struct CMUnitTest tests[] = {
      SCRATCH_TEST(no_signal_is_touched_no_file_left_open_and_nothing_printed),
      SCRATCH_TEST(signals_may_interrupt_any_call),
      SCRATCH_TEST(compiling_needs_no_disk),
      SCRATCH_TEST(one_thread_may_exit_while_another_compiles),
      SCRATCH_TEST(the_hosts_arithmetic_and_locale_do_not_reach_the_cache),
      SCRATCH_TEST(the_documented_stack_is_enough),
      SCRATCH_TEST(a_forked_child_compiles_too),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
