/* What every system's folder in lib/os must do. The suites for the cache and the command cover its files. */
#include "lib/os/file.h"
#include "lib/os/machine.h"
#include "lib/os/memory.h"
#include "lib/os/number.h"
#include "lib/os/thread.h"
#include "test/api/check.h"

#include <stdlib.h>

enum { THREADS = 4, ROUNDS = 20000 };

static OsMutex mutex;
static int starts, sum;

static void start(void) { starts++; }
static void mark_ended(void *ended) { *(bool *)ended = true; }

static void add_up(void *ended) {
  static OsOnce once;
  static OsThreadExit at_exit;
  os_once(&once, start);
  os_at_thread_exit(&at_exit, mark_ended, ended);
  for (int round = 0; round < ROUNDS; round++) {
    os_mutex_lock(&mutex);
    sum += starts;
    os_mutex_unlock(&mutex);
  }
}

TEST(threads_start_once_take_turns_and_clean_up) {
  OsThread threads[THREADS];
  bool ended[THREADS] = {false};
  for (int i = 0; i < THREADS; i++)
    assert_true(os_thread_start(&threads[i], add_up, &ended[i]));
  for (int i = 0; i < THREADS; i++) {
    os_thread_join(&threads[i]);
    assert_true(ended[i]);
  }
  assert_true(sum == THREADS * ROUNDS && os_core_count() >= 1);
}

TEST(pages_are_zero_and_cost_nothing_until_they_are_touched) {
#ifdef _WIN32
  size_t size = os_memory_bytes() / 4; /* it promises no more than it has */
#else
  size_t size = 4 * os_memory_bytes();
#endif
  char *pages = os_pages_allocate(size);
  assert_non_null(pages);
  assert_true(++pages[0] == 1 && ++pages[size - 1] == 1);
  os_pages_free(pages, size);
  assert_null(os_pages_allocate(SIZE_MAX / 2));
}

TEST(memory_is_aligned_as_asked) {
  void *memory = os_aligned_allocate(1024, 2048);
  assert_true(memory && (uintptr_t)memory % 1024 == 0);
  os_aligned_free(memory);
}

TEST(a_text_stream_gathers_any_length) {
  OsTextStream stream;
  assert_true(os_text_stream_open(&stream));
  fprintf(stream.stream, "%100000d", 42);
  char *text = os_text_stream_close(&stream);
  assert_string_equal(text + 99997, " 42");
  free(text);
}

TEST(a_real_number_ends_at_a_comma) {
  const char *end;
  assert_true(os_read_real("-1.5e1,5", &end) == -15);
  assert_string_equal(end, ",5");
}

int main(void) {
  const struct CMUnitTest tests[] = {
      cmocka_unit_test(threads_start_once_take_turns_and_clean_up),
      cmocka_unit_test(pages_are_zero_and_cost_nothing_until_they_are_touched),
      cmocka_unit_test(memory_is_aligned_as_asked),
      cmocka_unit_test(a_text_stream_gathers_any_length),
      cmocka_unit_test(a_real_number_ends_at_a_comma),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
