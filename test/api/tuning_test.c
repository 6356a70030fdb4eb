/* Tuning results: how they are found, and what a damaged or refused one does. */
#include "lib/options.h"
#include "runtime/context.h"
#include "runtime/plan.h"
#include "runtime/tuning.h"
#include "test/api/mock_fixture.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

static char path[PATH_MAX];

static void tune(const char *schedule) {
  assert_ok(tuning_store(&context->cache, &problem, "gfx942", schedule, path, &error));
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
  char renamed[PATH_MAX];
  snprintf(renamed, sizeof renamed, "%s/tuning/llama.tuning", cache_folder);
  assert_int_equal(rename(path, renamed), 0);
  assert_string_equal(schedule_in_use(), "rows=64");
  write_file(renamed, text, sizeof text - 1);
  assert_string_equal(schedule_in_use(), "rows=32");
  tune("rows=16");
  assert_string_equal(schedule_in_use(), "rows=16");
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
  chmod(path, 0666);
  assert_contains(log_of_a_plan(), ".tuning: it is not trusted");
  chmod(path, 0600);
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
  chmod(path, 0777);
  assert_contains(log_of_a_plan(), "/tuning is not trusted");
}

/* A key that the writer dropped would hand one problem's code or schedule to another. */
TEST(every_key_is_written_back) {
  static const char *const samples[] = {"3", "true", "fp16", "5,-1", "doc:i32:2", "gain:f32=0.1"};
  for (const OptionSpec *spec = option_table; spec->key; spec++) {
    if (!strcmp(spec->key, "fill")) /* it is for the command's data, and no part of a problem */
      continue;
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
      MOCK_TEST(a_refused_schedule_falls_back_and_is_not_tried_again),
      MOCK_TEST(without_a_compiler_the_cached_shipped_schedule_serves),
      MOCK_TEST(a_file_is_found_by_its_problem_whatever_its_name_and_spelling),
      MOCK_TEST(no_truncation_or_flipped_bit_gives_another_schedule),
      MOCK_TEST(the_log_says_why_a_file_is_ignored),
      cmocka_unit_test(every_key_is_written_back),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
