/* Calls every function of release 0.2 as a user would. Run it as `program DEVICE BUNDLE`. */
#include "attnc.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { LENGTH = 50, HEADS = 8, KV_HEADS = 2, HEAD_DIM = 64, TENSORS = 5 };
enum { QUERY_ROW = HEADS * HEAD_DIM, KEY_ROW = KV_HEADS * HEAD_DIM };

static attnc_error error;

#define REQUIRE(condition) require(condition, #condition)
#define CHECK(call) REQUIRE((call) == ATTNC_OK)

static void require(int holds, const char *text) {
  if (!holds) {
    fprintf(stderr, "%s does not hold; the last error was: %s\n", text, error.message);
    exit(1);
  }
}

static float from_bf16(uint16_t bits) {
  float value;
  memcpy(&value, &(uint32_t){(uint32_t)bits << 16}, sizeof value);
  return value;
}

/* Every score is 64 x scale and value j is j, so query i gives i / 2, with an LSE of 64 x scale + log(i + 1). */
static void attend(attnc_context *context, const attnc_problem *problem) {
  static uint16_t ones[LENGTH * QUERY_ROW], values[LENGTH * KEY_ROW], out[LENGTH * QUERY_ROW];
  static float lse[HEADS * LENGTH];
  for (int i = 0; i < LENGTH * QUERY_ROW; i++)
    ones[i] = 0x3f80;
  for (int i = 0; i < LENGTH * KEY_ROW; i++) {
    int position = i / KEY_ROW;
    memcpy(&values[i], (char *)&(float){position} + 2, 2);
  }
  attnc_plan *plan;
  CHECK(attnc_plan_create(context, problem, &plan, &error));
  attnc_tensor tensors[TENSORS] = {
      {ATTNC_SIZE(attnc_tensor), ATTNC_BF16, "q", NULL, 4, 1, {1, LENGTH, HEADS, HEAD_DIM}, {0, 0, HEAD_DIM, 1}},
      {ATTNC_SIZE(attnc_tensor), .name = "k", .rank = 4, .shape = {1, LENGTH, KV_HEADS, HEAD_DIM}},
      {ATTNC_SIZE(attnc_tensor), .name = "v", .rank = 4, .shape = {1, LENGTH, KV_HEADS, HEAD_DIM}},
  };
  attnc_scalar scale = {ATTNC_SIZE(attnc_scalar), .name = "scale", .real = 0.03125};
  attnc_args args = {ATTNC_SIZE(attnc_args), 3, tensors, 1, .scalars = &scale};
  for (uint32_t i = 0; i < attnc_plan_tensor_count(plan); i++) {
    attnc_tensor_info info = {ATTNC_SIZE(attnc_tensor_info)};
    CHECK(attnc_plan_tensor(plan, i, &args, &info, &error));
    if (!info.is_output)
      continue;
    int is_lse = !strcmp(info.name, "lse");
    REQUIRE(info.optional == is_lse && !info.is_updated && info.dtype == (is_lse ? ATTNC_F32 : ATTNC_BF16));
    tensors[3 + is_lse] = (attnc_tensor){ATTNC_SIZE(attnc_tensor), info.dtype, info.name, .rank = info.rank};
    memcpy(tensors[3 + is_lse].shape, info.shape, sizeof info.shape);
  }
  args.tensor_count = TENSORS;
  for (int i = 0; i < TENSORS; i++)
    CHECK(attnc_memory_allocate(context, sizeof ones, &tensors[i].data, &error));
  for (int i = 0; i < 3; i++)
    CHECK(attnc_memory_write(context, tensors[i].data, i < 2 ? ones : values, sizeof values, &error));
  size_t bytes;
  void *workspace;
  CHECK(attnc_plan_workspace(plan, &args, &bytes, &error));
  CHECK(attnc_memory_allocate(context, bytes, &workspace, &error));
  CHECK(attnc_plan_launch(plan, &args, workspace, bytes, NULL, &error));
  CHECK(attnc_stream_synchronize(context, NULL, &error));
  CHECK(attnc_memory_read(context, out, tensors[3].data, sizeof out, &error));
  CHECK(attnc_memory_read(context, lse, tensors[4].data, sizeof lse, &error));
  for (int query = 0; query < LENGTH; query++) {
    for (int i = 0; i < QUERY_ROW; i++)
      REQUIRE(fabs(from_bf16(out[query * QUERY_ROW + i]) - query / 2.0) <= 0.003 * query);
    for (int head = 0; head < HEADS; head++)
      REQUIRE(fabs(lse[head * LENGTH + query] - 2 - log(query + 1)) < 0.02);
  }
  tensors[0].strides[1] = HEAD_DIM + 1;
  REQUIRE(attnc_plan_launch(plan, &args, workspace, bytes, NULL, &error) == ATTNC_MISALIGNED);
  for (int i = 0; i < TENSORS; i++)
    attnc_memory_free(context, tensors[i].data);
  attnc_memory_free(context, workspace);
  attnc_plan_destroy(plan);
}

static void attend_from_text(attnc_context *context, const attnc_problem *same, const char *target) {
  static const char text[] = "heads = 8\nkv-heads = 2\nhead-dim = 64\n";
  attnc_options *options;
  CHECK(attnc_options_create(&options, &error));
  CHECK(attnc_options_parse(options, text, strlen(text), "text", &error));
  CHECK(attnc_options_set(options, "causal", NULL, &error));
  uint64_t digests[2][2];
  CHECK(attnc_problem_digest(same, target, digests[0], &error));
  CHECK(attnc_problem_digest(attnc_options_problem(options), target, digests[1], &error));
  REQUIRE(!memcmp(digests[0], digests[1], sizeof digests[0]));
  CHECK(attnc_context_digest(context, same, digests[0], &error));
  CHECK(attnc_context_digest(context, attnc_options_problem(options), digests[1], &error));
  REQUIRE(!memcmp(digests[0], digests[1], sizeof digests[0]));
  attend(context, attnc_options_problem(options));
  attnc_options_destroy(options);
}

int main(int argc, char **argv) {
  REQUIRE(argc == 3 && *attnc_version() && !strcmp(attnc_dtype_name(ATTNC_FP16), "fp16"));
  attnc_operand lse = {ATTNC_SIZE(attnc_operand), ATTNC_OPERAND_BUILT_IN, "lse", ATTNC_F32, 3};
  attnc_problem problem = {ATTNC_SIZE(attnc_problem), .heads = HEADS, .kv_heads = KV_HEADS,
                           .head_dim = HEAD_DIM,      .causal = 1,    .operand_count = 1,
                           .operands = &lse};
  attnc_context *context;
  attnc_context_desc desc = {ATTNC_SIZE(attnc_context_desc), .device = argv[1], .bundles = (const char *[]){argv[2]},
                             .bundle_count = 1, .no_compile = 1};
  CHECK(attnc_context_create(&desc, &context, &error));
  attend(context, &problem);
  attnc_context_destroy(context);

  CHECK(attnc_context_create(&(attnc_context_desc){ATTNC_SIZE(attnc_context_desc), .device = argv[1]}, &context, NULL));
  attnc_device_info device = {ATTNC_SIZE(attnc_device_info)};
  CHECK(attnc_context_device(context, &device, &error));
  REQUIRE(!strcmp(device.device, argv[1]) && *device.product && device.units > 0 && device.memory_bytes > 0);
  attend_from_text(context, &problem, device.target);
  char host[64];
  REQUIRE(attnc_memory_register(context, host, sizeof host, &error) ==
          (device.simulated ? ATTNC_OK : ATTNC_UNSUPPORTED));
  attnc_memory_unregister(context, host);
  CHECK(attnc_problem_check(&problem, device.target, &error));
  problem.heads = 7;
  REQUIRE(attnc_problem_check(&problem, device.target, &error) == ATTNC_INVALID && strstr(error.message, "heads"));
  REQUIRE(!strcmp(attnc_status_name(error.status), "ATTNC_INVALID"));
  attnc_context_destroy(context);
  puts("done");
}
