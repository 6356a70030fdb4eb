/* Memory over many launches and compiles, with the real compiler and the simulator. */
#include "test/api/lookup.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

typedef struct {
  int64_t heap, resident;
  int files;
} Usage;

static Usage usage(void) {
  char text[256], *rest;
  read_file("/proc/self/statm", text, sizeof text);
  strtoll(text, &rest, 10);
  int64_t pages = strtoll(rest, &rest, 10), pages_of_files = strtoll(rest, NULL, 10);
  return (Usage){heap_bytes(), (pages - pages_of_files) * getpagesize(), open_files()};
}

/* The address sanitizer keeps freed memory from reuse, so there the resident size says nothing. */
static void check_growth(const char *what, int count, Usage before, int64_t most_heap) {
  Usage after = usage();
  print_message("over %d %s the heap grew by %" PRId64 " bytes, and the resident size by %" PRId64 " KiB\n", count,
                what, after.heap - before.heap, (after.resident - before.resident) / 1024);
  assert_true(after.heap - before.heap <= most_heap && after.files == before.files);
  assert_true(__has_feature(address_sanitizer) || after.resident - before.resident <= 16 << 20);
}

TEST(launches_keep_it_flat) {
  int count = is_long_run() ? 100000 : 200;
  attnc_context *context = open_context("sim:gfx942");
  attnc_problem problem = variant(0, (char[32]){0});
  attnc_plan *plan;
  assert_ok(attnc_plan_create(context, &problem, &plan, &error));
  Usage before = {0};
  for (int round = -10; round < count; round++) {
    before = round ? before : usage();
    assert_ok(look_up(context, plan, lay_out(tiny, 0, 0), &error));
  }
  check_growth("launches", count, before, 1024);
  attnc_plan_destroy(plan);
  attnc_context_destroy(context);
}

/* Each round has a context of its own, compiles a new problem, and takes the one before from the cache. */
TEST(compiles_keep_it_bounded) {
  int count = is_long_run() ? 1000 : 8;
  Usage before = {0};
  char score[32];
  for (int round = -3; round < count; round++) {
    before = round ? before : usage();
    assert_true(whole_job(variant(round + 4, score)) && whole_job(variant(round + 3, score)));
  }
  assert_int_equal(cache_files("*", NULL), count + 4);
  check_growth("compiles", count, before, 4096);
}

int main(void) {
  const struct CMUnitTest tests[] = {SCRATCH_TEST(launches_keep_it_flat), SCRATCH_TEST(compiles_keep_it_bounded)};
  return cmocka_run_group_tests(tests, NULL, NULL);
}
