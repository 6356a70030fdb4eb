/* Tuning results: how they are found, and what a damaged or refused one does. */
#include "lib/os/file.h"
#include "lib/text/options.h"
#include "runtime/context.h"
#include "runtime/plan.h"
#include "runtime/storage/tuning.h"
#include "test/api/mock_fixture.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static char path[OS_PATH_SIZE];

static void tune(const char *schedule) {
  assert_ok(tuning_store(&context->cache, &problem, "gfx942", schedule, true, path, &error));
}

static const char *schedule_in_use(void) {
  assert_ok(make_plan());
  return mock.loaded_image + strlen("code for gfx942, ");
}

TEST(a_result_replaces_the_shipped_schedule) {
  start("hip:0", mock.recipe);
  tune("rows=16");
  tune("rows=64 depth=2\n");
  mock.compiler_lacks_memory = true; /* which must not be remembered as a refusal */
  assert_fails(make_plan(), ATTNC_OUT_OF_MEMORY, "out of host memory");
  mock.compiler_lacks_memory = false;
  assert_string_equal(schedule_in_use(), "rows=64 depth=2");
  assert_ok(make_plan());
  assert_true(plan_origin(plan)->tuned && plan_origin(plan)->from_cache);
  assert_ok(cache_clear(&context->cache, &(int){0}, &(int64_t){0}, &error));
  assert_ok(make_plan());
  assert_true(plan_origin(plan)->tuned && !plan_origin(plan)->from_cache);
  problem.seq_q = 1;
  assert_string_equal(schedule_in_use(), "shipped");
  problem.seq_q = 0;
  start("hip:1", mock.recipe);
  assert_string_equal(mock.loaded_image, "code for gfx950, shipped");
}

TEST(a_result_holds_for_lengths_near_its_own) {
  problem.batch = 64;
  problem.seq_q = problem.seq_k = 1024;
  start("hip:0", mock.recipe);
  tune("rows=16");
  problem.seq_q = problem.seq_k = 16384;
  assert_string_equal(schedule_in_use(), "shipped");
  tune("rows=256");
  problem.seq_q = problem.seq_k = 0;
  assert_string_equal(schedule_in_use(), "rows=256");
  problem.seq_q = problem.seq_k = 1024;
  assert_string_equal(schedule_in_use(), "rows=16");
}

TEST(a_refused_schedule_falls_back_and_is_not_tried_again) {
  start("hip:0", mock.recipe);
  tune("bad rows=3");
  for (int round = 0; round < 2; round++) {
    attnc_status status = make_plan();
    assert_string_equal(error.message, "");
    assert_ok(status);
    assert_string_equal(mock.loaded_image, "code for gfx942, shipped");
    assert_true(!plan_origin(plan)->tuned && mock.compiles == 2);
  }
}

TEST(without_a_compiler_the_cached_shipped_schedule_serves) {
  start("hip:0", mock.recipe);
  tune("rows=64");
  mock.build_id = "another";
  assert_string_equal(schedule_in_use(), "shipped");
}

TEST(a_file_is_found_by_its_problem_whatever_its_name_and_spelling) {
  static const char text[] = "\ufeffattnc-tuning 1\r\n# from another machine\r\n\r\ntarget\tgfx942\r\n"
                             "schedule rows=32 # the best\r\nHead_Dim: 64\r\nheads 32\r\nkv-heads 8";
  start("hip:0", mock.recipe);
  tune("rows=64");
  char renamed[OS_PATH_SIZE];
  snprintf(renamed, sizeof renamed, "%s/tuning/llama.tuning", cache_folder);
  assert_true(move_file(path, renamed));
  assert_ok(open_context("hip:0"));
  assert_string_equal(schedule_in_use(), "rows=64");
  write_file(renamed, text, sizeof text - 1);
  assert_string_equal(schedule_in_use(), "rows=32");
  tune("rows=16");
  assert_string_equal(schedule_in_use(), "rows=16");
}

/* ---- The linker sends the runtime's os_file_open here ---- */

static int results_opened;

// NOLINTBEGIN(bugprone-reserved-identifier)
int __real_os_file_open(OsHandle folder, const char *name, OsHandle *file, OsFileInfo *info);

int __wrap_os_file_open(OsHandle folder, const char *name, OsHandle *file, OsFileInfo *info) {
  results_opened += strstr(name, ".tuning") != NULL;
  return __real_os_file_open(folder, name, file, info);
}
// NOLINTEND(bugprone-reserved-identifier)

/* One for each head size from 1 up, and every other one under a name of its own. */
static void tune_many(int count) {
  for (problem.head_dim = 1; problem.head_dim <= count; problem.head_dim++) {
    char schedule[32], renamed[OS_PATH_SIZE];
    snprintf(schedule, sizeof schedule, "rows=%d", problem.head_dim);
    snprintf(renamed, sizeof renamed, "%s/tuning/%d.tuning", cache_folder, problem.head_dim);
    tune(schedule);
    assert_true(problem.head_dim % 2 || move_file(path, renamed));
  }
}

static void check_few_files_are_read(void) {
  static const struct {
    int head_dim;
    const char *schedule;
    int opened;
  } cases[] = {{7, "rows=7", 1}, {8, "rows=8", 2}, {64, "shipped", 1}};
  for (size_t i = 0; i < COUNT_OF(cases); i++) {
    problem.head_dim = cases[i].head_dim;
    results_opened = 0;
    assert_string_equal(schedule_in_use(), cases[i].schedule);
    assert_int_equal(results_opened, cases[i].opened);
  }
}

TEST(a_plan_reads_only_its_own_result_and_a_later_context_none) {
  assert_ok(open_context("hip:0"));
  tune_many(20);
  for (int round = 0; round < 2; round++) {
    results_opened = 0;
    assert_ok(open_context("hip:0"));
    assert_int_equal(results_opened, round ? 0 : 20);
    check_few_files_are_read();
  }
}

TEST(plans_read_as_little_where_nothing_can_be_cached) {
  setenv("ATTNC_CACHE_MAX_MB", "0", 1);
  assert_ok(open_context("hip:0"));
  tune_many(20);
  assert_ok(open_context("hip:0"));
  check_few_files_are_read();
}

TEST(a_file_that_is_written_over_with_another_problem_is_noticed) {
  static const char text[] = "attnc-tuning 1\ntarget gfx942\nschedule new\nhead-dim 64\nheads 8\nkv-heads 2";
  assert_ok(open_context("hip:0"));
  tune_many(2);
  assert_ok(open_context("hip:0"));
  snprintf(path, sizeof path, "%s/tuning/2.tuning", cache_folder);
  write_file(path, text, sizeof text - 1);
  problem.head_dim = 2;
  assert_string_equal(schedule_in_use(), "shipped");
  problem.head_dim = 64;
  assert_ok(open_context("hip:0"));
  assert_string_equal(schedule_in_use(), "new");
}

TEST(each_context_logs_a_file_that_is_of_no_use) {
  assert_ok(open_context("hip:0"));
  tune_many(2);
  snprintf(path, sizeof path, "%s/tuning/2.tuning", cache_folder);
  write_file(path, "rows=64", 7);
  setenv("ATTNC_LOG", "1", 1);
  for (int round = 0; round < 2; round++) {
    capture_begin();
    assert_ok(open_context("hip:0"));
    assert_contains(capture_end(), "/2.tuning: it does not start with");
  }
}

TEST(no_truncation_or_flipped_bit_gives_another_schedule) {
  start("hip:0", mock.recipe);
  tune("rows=64 depth=2");
  char text[512];
  size_t size = read_file(path, text, sizeof text);
  for (size_t length = 0; length < size - 1; length++) {
    write_file(path, text, length);
    assert_string_equal(schedule_in_use(), "shipped");
  }
  for (size_t bit = 0; bit < 8 * size; bit++) {
    text[bit / 8] ^= 1 << bit % 8;
    write_file(path, text, size);
    text[bit / 8] ^= 1 << bit % 8;
    const char *schedule = schedule_in_use();
    assert_string_equal(schedule, plan_origin(plan)->tuned ? "rows=64 depth=2" : "shipped");
  }
}

static const char *log_of_a_plan(void) {
  capture_begin();
  attnc_status status = make_plan();
  const char *log = capture_end();
  assert_ok(status);
  assert_false(plan_origin(plan)->tuned);
  return log;
}

TEST(the_log_says_why_a_file_is_ignored) {
  setenv("ATTNC_LOG", "1", 1);
  assert_ok(open_context("hip:0"));
  tune("rows=64");
  let_others_write(path, true);
  assert_contains(log_of_a_plan(), ".tuning: it is not trusted");
  let_others_write(path, false);
  char text[512];
  size_t size = read_file(path, text, sizeof text);
  strstr(text, "rows=64")[5] = '9';
  write_file(path, text, size);
  assert_contains(log_of_a_plan(), "if you edited it, delete its 'check' line");
  *strstr(text, "check") = '#';
  *strstr(text, "kv-heads") = 'x';
  write_file(path, text, size);
  assert_contains(log_of_a_plan(), "unknown key 'xv-heads'");
  *strrchr(path, '/') = '\0';
  let_others_write(path, true);
  assert_contains(log_of_a_plan(), "/tuning is not trusted");
}

/* A key that the writer dropped would hand one problem's code or schedule to another. */
TEST(every_key_is_written_back) {
  static const char *const samples[] = {"3", "true", "fp16", "5,-1", "doc:i32:2", "gain:f32=0.1"};
  for (const OptionSpec *spec = option_table; spec->key; spec++) {
    if (!strcmp(spec->key, "fill") || !strcmp(spec->key, "lengths") || !strcmp(spec->key, "kept-blocks"))
      continue; /* a problem has no field for them */
    attnc_options *given, *read;
    assert_ok(attnc_options_create(&given, &error));
    assert_ok(attnc_options_create(&read, &error));
    int accepted = 0;
    for (size_t i = 0; i < COUNT_OF(samples); i++) {
      if (attnc_options_set(given, spec->key, spec->words ? spec->words[1] : samples[i], NULL) != ATTNC_OK)
        continue;
      accepted++;
      Text text = {0};
      options_write(attnc_options_problem(given), &text);
      assert_ok(attnc_options_parse(read, text.data, text.size, NULL, &error));
      free(text.data);
      attnc_problem first = given->problem, second = read->problem;
      assert_int_equal(first.operand_count, second.operand_count);
      for (uint32_t n = 0; n < first.operand_count; n++) {
        const attnc_operand *a = &first.operands[n], *b = &second.operands[n];
        assert_string_equal(a->name, b->name);
        assert_true(a->kind == b->kind && a->rank == b->rank && a->value == b->value);
        assert_int_equal(a->dtype ? a->dtype : ATTNC_F32, b->dtype ? b->dtype : ATTNC_F32);
      }
      assert_string_equal(first.score ? first.score : "", second.score ? second.score : "");
      assert_string_equal(first.mask ? first.mask : "", second.mask ? second.mask : "");
      second.operands = first.operands, second.score = first.score, second.mask = first.mask;
      assert_memory_equal((const char *)&first, (const char *)&second, sizeof first);
    }
    assert_true(accepted > 0);
    attnc_options_destroy(given);
    attnc_options_destroy(read);
  }
}

int main(void) {
  const struct CMUnitTest tests[] = {
      MOCK_TEST(a_result_replaces_the_shipped_schedule),
      MOCK_TEST(a_result_holds_for_lengths_near_its_own),
      MOCK_TEST(a_refused_schedule_falls_back_and_is_not_tried_again),
      MOCK_TEST(without_a_compiler_the_cached_shipped_schedule_serves),
      MOCK_TEST(a_file_is_found_by_its_problem_whatever_its_name_and_spelling),
      MOCK_TEST(a_plan_reads_only_its_own_result_and_a_later_context_none),
      MOCK_TEST(plans_read_as_little_where_nothing_can_be_cached),
      MOCK_TEST(a_file_that_is_written_over_with_another_problem_is_noticed),
      MOCK_TEST(each_context_logs_a_file_that_is_of_no_use),
      MOCK_TEST(no_truncation_or_flipped_bit_gives_another_schedule),
      MOCK_TEST(the_log_says_why_a_file_is_ignored),
      cmocka_unit_test(every_key_is_written_back),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
