/* Keys, and `.attn` files as people save them. */
#include "lib/text/options.h"
#include "test/api/check.h"

#include <locale.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static attnc_options *options;

static attnc_status parse_bytes(const char *text, size_t size) {
  attnc_options_destroy(options);
  assert_ok(attnc_options_create(&options, &error));
  return attnc_options_parse(options, text, size, "a.attn", &error);
}

static attnc_status parse(const char *text) { return parse_bytes(text, strlen(text)); }

TEST(every_spelling_gives_the_same_problem) {
  static const char *const files[] = {
      "dtype = fp16\nheads = 32\nhead-dim = 128\ncausal = true\nscale = 0.5\n",
      "dtype = fp16\r\nheads = 32\r\nhead-dim = 128\r\ncausal = true\r\nscale = 0.5\r\n",
      "dtype = fp16\rheads = 32\rhead-dim = 128\rcausal = true\rscale = 0.5",
      "\ufeff# caf\u00e9\n\n\tdtype\t=\tfp16 \nheads=32 # query\n\n\ufeffhead_dim =128\ncausal\nscale= 5e-1",
      "DType = FP16\nHEADS = 32\nHead_Dim = 128\nCausal = Yes\nScale = +.5\n",
      "dtype: \"float16\"\nheads: 32\nhead-dim: '128'\ncausal: on\nscale: 0.50\n",
      "--dtype fp16\n--heads=32\n--head-dim 128\n--causal\n--scale 0.5\n",
      "dtype\u00a0=\u00a0\u201cfp16\u201d\nheads 032\nhead-dim 128\ncausal 1\nscale 0.5\n# Latin-1: \xe9\n",
  };
  attnc_problem expected = {ATTNC_SIZE(attnc_problem),
                            .dtype = ATTNC_FP16,
                            .heads = 32,
                            .head_dim = 128,
                            .causal = 1,
                            .scale = 0.5,
                            .has_scale = 1};
  for (size_t i = 0; i < COUNT_OF(files); i++) {
    assert_ok(parse(files[i]));
    assert_memory_equal((const char *)attnc_options_problem(options), (const char *)&expected, sizeof expected);
  }
}

TEST(quantize_is_quantise) {
  assert_ok(parse("op = Quantize"));
  assert_int_equal(attnc_options_problem(options)->op, ATTNC_OP_QUANTISE);
  assert_int_equal(ATTNC_OP_QUANTIZE, ATTNC_OP_QUANTISE);
}

TEST(faults_get_their_line_and_cause) {
  static const char *const cases[][2] = {
      {"heads = 8\r\n\r\nhaed-dim = 64", "a.attn: line 3: unknown key 'haed-dim'; the nearest valid key is 'head-dim'"},
      {"casual", "the nearest valid key is 'causal'"},
      {"head-dim = 64\n#\nHEAD_DIM = 64", "line 3: duplicate key: 'head-dim' is already set on line 1"},
      {"operand = out:f32\noperand = lse\noperand = OUT : fp16", "line 3: duplicate key: 'operand OUT'"},
      {"heads", "heads needs a value"},
      {"heads =", "heads is '', but must be a whole number from 1 to"},
      {"heads = 0", "from 1 to"},
      {"heads = 8.5", "heads is '8.5'"},
      {"heads = 4294967304", "heads is '4294967304'"},
      {"seq-q = 99999999999999999999", "from 0 to 1073741823"},
      {"seq-q = 4,096", "seq-q is '4,096'"},
      {"scale = 0,5", "a finite number, such as 0.125"},
      {"scale = inf", "a finite number"},
      {"causal = maybe", "true or false"},
      {"causal =", "true or false"},
      {"round = up", "nearest-even, nearest-away or truncate"},
      {"dtype = bf17", "dtype: 'bf17' is not a type; the types are bf16, fp16, f32"},
      {"operand = out:f32:9", "NAME:TYPE:RANK"},
      {"operand = out:f32:4:4", "NAME:TYPE:RANK"},
      {"operand = :f32", "NAME:TYPE:RANK"},
      {"\033[32mheads = 8", "line 1: found the control character 0x1b, which starts a terminal's colour code"},
      {"= 3", "expected 'key = value'"},
      {"// heads", "a comment starts with #"},
      {"\xff\xfeh", "a.attn is UTF-16"},
  };
  for (size_t i = 0; i < COUNT_OF(cases); i++)
    assert_fails(parse(cases[i][0]), ATTNC_INVALID, cases[i][1]);
  assert_fails(parse_bytes("heads = 8\0\n", 11), ATTNC_INVALID, "zero byte");
}

TEST(sizes_are_limited) {
  char *text = memset(test_malloc(MAX_PROBLEM_FILE + 1), 'x', MAX_PROBLEM_FILE + 1);
  assert_fails(parse_bytes(text, MAX_PROBLEM_FILE), ATTNC_INVALID, "the nearest valid key");
  assert_fails(parse_bytes(text, MAX_PROBLEM_FILE + 1), ATTNC_INVALID, "larger than 1048576 bytes");
  size_t size = 0;
  for (int i = 0; i <= MAX_TENSORS; i++)
    size += sprintf(text + size, "operand = t%d\n", i);
  assert_fails(parse_bytes(text, size), ATTNC_INVALID, "at most");
  test_free(text);
  assert_ok(parse_bytes(NULL, 0));
}

TEST(a_later_setting_replaces_the_file) {
  assert_ok(parse("heads = 8\ncausal\nseq-k = 0\noperand = out:f32\noperand = lse"));
  assert_ok(attnc_options_set(options, "heads", "4", &error));
  assert_ok(attnc_options_set(options, "causal", "false", &error));
  assert_ok(attnc_options_set(options, "operand", "out:fp16:4", &error));
  assert_fails(attnc_options_set(options, "heads", "many", &error), ATTNC_INVALID, "many");
  const attnc_problem *problem = attnc_options_problem(options);
  assert_true(problem->heads == 4 && !problem->causal && problem->operand_count == 2);
  assert_true(problem->operands[0].dtype == ATTNC_FP16 && problem->operands[0].rank == 4);
  assert_string_equal(problem->operands[1].name, "lse");
  assert_true(options_given(options, "seq-k") && !options_given(options, "seq-q"));
}

TEST(numbers_ignore_the_locale) {
  if (!setlocale(LC_NUMERIC, comma_locale))
    skip();
  attnc_status status = parse("scale = 0.25");
  setlocale(LC_NUMERIC, "C");
  assert_ok(status);
  assert_true(options->problem.scale == 0.25);
}

TEST(every_row_of_the_table_is_found_by_its_key) {
  for (const OptionSpec *spec = option_table; spec->key; spec++) {
    assert_ptr_equal(option_find(spec->key), spec);
    assert_string_equal(option_nearest(spec->key), spec->key);
    assert_true(spec->help && spec->set);
  }
}

int main(void) {
  const struct CMUnitTest tests[] = {
      cmocka_unit_test(every_spelling_gives_the_same_problem),
      cmocka_unit_test(quantize_is_quantise),
      cmocka_unit_test(faults_get_their_line_and_cause),
      cmocka_unit_test(sizes_are_limited),
      cmocka_unit_test(a_later_setting_replaces_the_file),
      cmocka_unit_test(numbers_ignore_the_locale),
      cmocka_unit_test(every_row_of_the_table_is_found_by_its_key),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
