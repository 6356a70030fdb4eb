/* For MSVC's ABI, and with no C library. Its exit status is the number of the step that failed. */
#include <attnc.h>

__declspec(dllimport) void ExitProcess(unsigned status);

static attnc_error error;
static attnc_problem problem = {ATTNC_SIZE(attnc_problem), .heads = 8, .kv_heads = 2, .head_dim = 64};

static unsigned failed_step(void) {
  static const char text[] = "heads = 8\nkv-heads = 2\nhead-dim = 64\n";
  attnc_options *options;
  if (attnc_options_create(&options, &error) || attnc_options_parse(options, text, sizeof text - 1, "text", &error))
    return 1;
  uint64_t parsed[2], given[2];
  if (attnc_problem_digest(attnc_options_problem(options), "gfx1100", parsed, &error) ||
      attnc_problem_digest(&problem, "gfx1100", given, &error) || parsed[0] != given[0] || parsed[1] != given[1])
    return 2;
  attnc_options_destroy(options);
  problem.kv_heads = 3;
  if (attnc_problem_check(&problem, "gfx1100", &error) != ATTNC_INVALID || error.status != ATTNC_INVALID)
    return 3;
  return 0;
}

void start(void) { ExitProcess(failed_step()); }
