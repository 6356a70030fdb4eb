/* Causal attention through the C API alone. Run it as `embed [DEVICE]`, such as hip:0, cuda:0 or sim:gfx942.
 * All keys are alike, and value j is j, so query i must average the values up to its own: i / 2. */
#include <attnc.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { LENGTH = 200, HEADS = 4, HEAD_DIM = 128, ROW = HEADS * HEAD_DIM, COUNT = LENGTH * ROW };
static attnc_error error;

static void check(attnc_status status) {
  if (status != ATTNC_OK) {
    fprintf(stderr, "%s: %s\n", attnc_status_name(status), error.message);
    exit(1);
  }
}

int main(int argc, char **argv) {
  attnc_context *context;
  attnc_context_desc desc = {ATTNC_SIZE(attnc_context_desc), .device = argc > 1 ? argv[1] : "sim:gfx942"};
  check(attnc_context_create(&desc, &context, &error));

  attnc_plan *plan; /* compiled now, or taken from the cache; it serves every length */
  attnc_operand out_as_f32 = {ATTNC_SIZE(attnc_operand), .name = "out", .dtype = ATTNC_F32};
  attnc_problem problem = {ATTNC_SIZE(attnc_problem), .dtype = ATTNC_BF16, .heads = HEADS,
                           .head_dim = HEAD_DIM,      .causal = 1,         .operand_count = 1,
                           .operands = &out_as_f32};
  check(attnc_plan_create(context, &problem, &plan, &error));

  static uint16_t inputs[3][COUNT];
  static float out[COUNT];
  for (int i = 0; i < COUNT; i++) { /* a bf16 is the upper half of a float */
    int position = i / ROW;
    memcpy(&inputs[2][i], (char *)&(float){position} + 2, 2);
  }
  const char *names[] = {"q", "k", "v", "out"};
  attnc_tensor tensors[4];
  for (int i = 0; i < 4; i++) {
    tensors[i] =
        (attnc_tensor){ATTNC_SIZE(attnc_tensor), .name = names[i], .rank = 4, .shape = {1, LENGTH, HEADS, HEAD_DIM}};
    check(attnc_memory_allocate(context, i < 3 ? sizeof inputs[i] : sizeof out, &tensors[i].data, &error));
    if (i < 3)
      check(attnc_memory_write(context, tensors[i].data, inputs[i], sizeof inputs[i], &error));
  }

  attnc_args args = {ATTNC_SIZE(attnc_args), .tensor_count = 4, .tensors = tensors};
  size_t workspace_bytes;
  void *workspace;
  check(attnc_plan_workspace(plan, &args, &workspace_bytes, &error));
  check(attnc_memory_allocate(context, workspace_bytes, &workspace, &error));
  check(attnc_plan_launch(plan, &args, workspace, workspace_bytes, NULL, &error));
  check(attnc_memory_read(context, out, tensors[3].data, sizeof out, &error));
  printf("query 10 gives %.1f, and query 199 gives %.1f\n", out[10 * ROW], out[199 * ROW]);

  for (int i = 0; i < 4; i++)
    attnc_memory_free(context, tensors[i].data);
  attnc_memory_free(context, workspace);
  attnc_plan_destroy(plan);
  attnc_context_destroy(context);
}
