/* What a launch checks, and what reaches the driver. */
#include "lib/text/text.h"
#include "runtime/plan.h"
#include "test/api/mock_fixture.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#define ONE_GROUP RECIPE_START "grid 1; 1; 1\n"

static const MockLaunch *latest(void) { return &mock.launches[(mock.launch_count - 1) % MOCK_HISTORY]; }

#define ARGUMENT(type, offset) (*(type *)memcpy(&(type){0}, latest()->arguments + (offset), sizeof(type)))

TEST(the_recipe_reaches_the_driver) {
  start("hip:0", "attnc-recipe 1\nworkspace 0\nkernel forward\nblock 512\nshared 4096\n"
                 "grid ceil_div(seq_q, 128); heads; batch\n"
                 "arg i32 seq_k - device.units\narg ptr v.data\narg f32 scale * 2\narg i64 k.stride0 << 20\n");
  assert_ok(attnc_plan_launch(plan, &args, NULL, 0, &args, &error));
  assert_string_equal(latest()->kernel, "forward");
  assert_memory_equal(latest()->grid, ((unsigned[]){3, 8, 2}), sizeof latest()->grid);
  assert_true(latest()->block == 512 && latest()->shared_bytes == 4096 && latest()->stream == &args);
  assert_true(latest()->size == 32 && ARGUMENT(int32_t, 0) == 400 && ARGUMENT(int64_t, 8) == 3LL << 48);
  assert_true(ARGUMENT(float, 16) == 0.25F && ARGUMENT(int64_t, 24) == 64000LL << 20);
  assert_int_equal(mock.waits, 0);
}

TEST(the_dies_come_from_hip_or_else_from_the_units) {
  static const struct {
    int units, reported, dies;
  } cases[] = {{64, 4, 4}, {304, 0, 8}, {228, 0, 6}, {152, 0, 4}, {80, 0, 4}, {38, 0, 1}};
  for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
    mock.hip_units = cases[i].units;
    mock.hip_dies = cases[i].reported;
    start("hip:0", ONE_GROUP "arg i32 device.dies\n");
    assert_ok(launch());
    assert_int_equal(ARGUMENT(int32_t, 0), cases[i].dies);
    assert_int_equal(mock.hip_last_error, 0);
  }
}

TEST(a_kernels_slices_all_come_before_the_next_kernel) {
  start("hip:0", RECIPE_START "grid 250; 1; 1\nslice device.units\narg slice-start\n"
                              "kernel next\nblock 64\ngrid 1; 1; 1\n");
  assert_ok(launch());
  assert_int_equal(mock.launch_count, 4);
  for (int i = 0; i < 3; i++) {
    assert_int_equal(mock.launches[i].grid[0], i < 2 ? 100 : 50);
    assert_memory_equal(mock.launches[i].arguments, &(int32_t){100 * i}, sizeof(int32_t));
  }
  assert_string_equal(latest()->kernel, "next");
}

TEST(an_empty_slice_is_refused) {
  start("hip:0", ONE_GROUP "slice 0\n");
  assert_fails(launch(), ATTNC_UNSUPPORTED, "a slice, '0', is 0");
}

TEST(the_size_class_follows_the_devices_units) {
  problem.batch = 1;
  problem.seq_q = 256;
  mock.hip_units = 304;
  start("hip:0", ONE_GROUP);
  assert_int_equal(plan->problem.size_class, SIZE_SHORT);
  uint64_t usual[2], own[2];
  assert_ok(attnc_problem_digest(&problem, "gfx942", usual, &error));
  assert_ok(attnc_context_digest(context, &problem, own, &error));
  assert_memory_equal(usual, own, sizeof own);
  mock.hip_units = 19;
  start("hip:0", ONE_GROUP);
  assert_int_equal(plan->problem.size_class, SIZE_LONG);
  assert_ok(attnc_context_digest(context, &problem, own, &error));
  assert_memory_not_equal(usual, own, sizeof own);
}

TEST(tensors_come_in_any_order_and_lse_may_be_absent) {
  start("hip:0", ONE_GROUP "arg ptr q.data\narg ptr lse.data\narg i64 lse.stride1 + lse.size0\n");
  assert_ok(launch());
  assert_true(ARGUMENT(int64_t, 8) == 5LL << 48 && ARGUMENT(int64_t, 16) == 302);
  tensors[LSE] = tensors[Q];
  args.tensors++;
  args.tensor_count--;
  assert_ok(launch());
  assert_true(ARGUMENT(int64_t, 0) == 1LL << 48 && ARGUMENT(int64_t, 8) == 0 && ARGUMENT(int64_t, 16) == 0);
}

TEST(strides_are_derived_or_cleared_where_they_cannot_matter) {
  start("hip:0", ONE_GROUP "arg i64 q.stride0\narg i64 q.stride1\narg i64 k.stride1\n");
  resize((Sizes){1, 300, 0, 8, 2, 64});
  tensors[Q].strides[0] = tensors[K].strides[1] = -3;
  tensors[K].data = NULL;
  assert_ok(launch());
  assert_true(ARGUMENT(int64_t, 0) == 0 && ARGUMENT(int64_t, 8) == 512 && ARGUMENT(int64_t, 16) == 0);
  resize((Sizes){2, 3, 5, 4, 1, 64});
  struct {
    char bytes[offsetof(attnc_tensor, strides)];
  } short_tensors[ATTENTION_TENSORS];
  for (int i = 0; i < ATTENTION_TENSORS; i++) {
    tensors[i].struct_size = sizeof short_tensors[i];
    tensors[i].strided = false;
    memcpy(&short_tensors[i], &tensors[i], sizeof short_tensors[i]);
  }
  args.tensors = (const void *)short_tensors;
  args.struct_size = offsetof(attnc_args, scalar_count);
  args.scalar_count = 99;
  assert_ok(launch());
  assert_true(ARGUMENT(int64_t, 0) == 768 && ARGUMENT(int64_t, 8) == 256 && ARGUMENT(int64_t, 16) == 64);
}

#define REFUSED(change, status, text)                                                                                  \
  resize((Sizes){2, 300, 500, 8, 2, 64});                                                                              \
  (change);                                                                                                            \
  assert_fails(launch(), status, text)

TEST(a_wrong_tensor_is_named_with_what_was_expected) {
  start("hip:0", mock.recipe);
  REFUSED(tensors[V].shape[1] = 499, ATTNC_INVALID,
          "v has shape [2, 499, 2, 64], but must be [batch, seq_k, kv_heads, 64] with seq_k = 500, as in k");
  REFUSED(tensors[Q].shape[3] = 128, ATTNC_INVALID, "must be [batch, seq_q, heads, 64]");
  REFUSED(tensors[Q].shape[1] = -1, ATTNC_INVALID, "with seq_q from 0 to 1073741823");
  REFUSED(tensors[Q].shape[1] = 1LL << 32, ATTNC_INVALID, "with seq_q from 0 to");
  REFUSED(tensors[LSE].rank = 77, ATTNC_INVALID, "lse has rank 77, but must be [batch, heads, seq_q]");
  REFUSED(resize((Sizes){2, 3, 5, 8, 4, 64}), ATTNC_INVALID,
          "q has heads = 8 and k has kv_heads = 4, but this plan is for a ratio of 4 to 1");
  REFUSED(tensors[K].dtype = ATTNC_FP16, ATTNC_INVALID, "the dtype of k is fp16, but this plan takes bf16");
  REFUSED(tensors[K].name = "key", ATTNC_INVALID, "no tensor 'key'; it takes q, k, v, out or lse");
  REFUSED(tensors[K].name = NULL, ATTNC_INVALID, "tensors[1] has no name");
  REFUSED(tensors[V].name = "k", ATTNC_INVALID, "k is given twice");
  REFUSED(args.tensor_count = 3, ATTNC_INVALID, "out is missing; it must be bf16 [batch, seq_q, heads, 64]");
  REFUSED(args.tensors = NULL, ATTNC_INVALID, "attnc_tensor is NULL");
  REFUSED(args.reserved = 1, ATTNC_UNSUPPORTED, "reserved");
  REFUSED(tensors[OUT].data = NULL, ATTNC_INVALID, "the data of out is NULL");
  REFUSED(tensors[LSE].data = (void *)0x1002, ATTNC_INVALID, "its 4-byte elements");
  REFUSED(tensors[V].strides[3] = 2, ATTNC_INVALID, "the last stride of v is 2, but must be 1");
  REFUSED(tensors[OUT].strides[2] = 0, ATTNC_INVALID, "axis 2 of out has stride 0");
  REFUSED(tensors[K].strides[0] = INT64_MIN, ATTNC_INVALID, "axis 0 of k spans more than");
  assert_int_equal(mock.launch_count, 0);
}

TEST(a_broken_alignment_promise_has_its_own_status) {
  start("hip:0", mock.recipe);
  char start_of_q[64];
  snprintf(start_of_q, sizeof start_of_q, "q starts at %p", (void *)0x1002);
  REFUSED(tensors[Q].data = (void *)0x1002, ATTNC_MISALIGNED, start_of_q);
  REFUSED(tensors[OUT].strides[2] = 68, ATTNC_MISALIGNED, "stride 2 of out is 136 bytes");
  REFUSED(tensors[K].strides[1] = 8, ATTNC_MISALIGNED, "the rows of k overlap in part");
  REFUSED(tensors[K].strides[0] = -64000, ATTNC_MISALIGNED, "not negative");
  REFUSED(tensors[V].strides[1] = 4 << 20, ATTNC_MISALIGNED, "use a plan with unaligned set");
  tensors[V].strides[1] -= 8;
  tensors[V].strides[0] = 1LL << 40;
  tensors[K].strides[0] = 0;
  tensors[LSE].strides[2] = -1;
  assert_ok(launch());
  problem.unaligned = true;
  assert_ok(make_plan());
  tensors[Q].data = (void *)0x1002;
  tensors[V].strides[1] = -(5 << 20) - 1;
  assert_ok(launch());
}

TEST(a_scalar_replaces_the_plans_value_for_one_launch) {
  start("hip:0", ONE_GROUP "arg f32 scale\n");
  attnc_scalar scalars[] = {{ATTNC_SIZE(attnc_scalar), true, "scale", .integer = -3}, {.name = "scale"}};
  args.scalars = scalars;
  args.scalar_count = 1;
  assert_ok(launch());
  assert_true(ARGUMENT(float, 0) == -3);
  args.scalar_count = 2;
  assert_fails(launch(), ATTNC_INVALID, "scale is given twice");
  args.scalar_count = 1;
  scalars[0] = (attnc_scalar){ATTNC_SIZE(attnc_scalar), .name = "scale", .real = INFINITY};
  assert_fails(launch(), ATTNC_INVALID, "scale is inf, but must be finite");
  scalars[0].real = 1e39;
  assert_fails(launch(), ATTNC_UNSUPPORTED, "too large for f32");
  scalars[0].name = "scael";
  assert_fails(launch(), ATTNC_INVALID, "no scalar 'scael'; it takes scale");
  args.scalar_count = 0;
  assert_ok(launch());
  assert_true(ARGUMENT(float, 0) == 0.125F);
}

TEST(kernels_run_in_order_and_all_or_none) {
  start("hip:0", RECIPE_START "grid seq_k; 1; 1\narg i32 1000 / seq_k\n"
                              "kernel merge\nblock 64\nshared 0\ngrid 1; 1; 1\narg i32 q.stride0\n");
  assert_ok(launch());
  assert_string_equal(mock.launches[0].kernel, "main");
  assert_string_equal(mock.launches[1].kernel, "merge");
  REFUSED(tensors[Q].strides[0] = 1LL << 31, ATTNC_UNSUPPORTED, "32-bit kernel argument, 'q.stride0', is 2147483648");
  assert_int_equal(mock.launch_count, 2);
  resize((Sizes){2, 300, 0, 8, 2, 64});
  assert_ok(launch());
  assert_int_equal(mock.launch_count, 3);
  assert_string_equal(latest()->kernel, "merge");
}

TEST(the_devices_grid_limits_are_checked) {
  start("hip:0", RECIPE_START "grid seq_q; heads; batch\n");
  REFUSED(resize((Sizes){1, 1 << 24, 1, 4, 1, 64}), ATTNC_UNSUPPORTED, "along x, but hip:0 allows at most 16777215");
  start("cuda:0", mock.recipe);
  assert_ok(launch());
  REFUSED(resize((Sizes){65536, 1, 1, 4, 1, 64}), ATTNC_UNSUPPORTED, "'batch' = 65536 workgroups along z");
  resize((Sizes){65536, 0, 1, 4, 1, 64});
  assert_ok(launch());
  assert_int_equal(mock.launch_count, 1);
}

TEST(the_workspace_is_sized_from_shapes_and_checked) {
  start("hip:0", "attnc-recipe 1\nworkspace out.size1 * seq_k * batch * batch * 4\n"
                 "kernel main\nblock 64\nshared 0\ngrid 1; 1; 1\narg ptr workspace.data + 16\n");
  assert_fails(launch(), ATTNC_INVALID, "holds 0 bytes, but this launch needs 2400000");
  assert_fails(attnc_plan_launch(plan, &args, (void *)0x1000, 2399999, NULL, &error), ATTNC_INVALID, "needs 2400000");
  assert_fails(attnc_plan_launch(plan, &args, (void *)0x1080, 2400000, NULL, &error), ATTNC_INVALID, "256 bytes");
  assert_ok(attnc_plan_launch(plan, &args, (void *)0x1000, 2400000, NULL, &error));
  assert_int_equal(ARGUMENT(int64_t, 0), 0x1010);
  size_t bytes;
  args = attention_args((Sizes){1, 5, 7, 4, 1, 64}, tensors);
  args.tensor_count = 3;
  assert_ok(attnc_plan_workspace(plan, &args, &bytes, &error));
  assert_int_equal(bytes, 140);
  args = attention_args((Sizes){1 << 20, 1 << 20, 1 << 20, 4, 1, 64}, tensors);
  assert_fails(attnc_plan_workspace(plan, &args, &bytes, &error), ATTNC_UNSUPPORTED, "overflows 64 bits");
  args.tensor_count = 1;
  assert_fails(attnc_plan_workspace(plan, &args, &bytes, &error), ATTNC_INVALID, "k is missing");
}

TEST(a_plan_tells_the_shapes_of_its_outputs) {
  start("hip:0", mock.recipe);
  attnc_tensor_info info = {ATTNC_SIZE(attnc_tensor_info)};
  assert_ok(attnc_plan_tensor(plan, OUT, NULL, &info, &error));
  assert_memory_equal(info.shape, ((int64_t[]){-1, -1, -1, 64}), 4 * sizeof(int64_t));
  args.tensor_count = 1;
  assert_ok(attnc_plan_tensor(plan, LSE, &args, &info, &error));
  assert_string_equal(info.name, "lse");
  assert_true(info.dtype == ATTNC_F32 && info.is_output && info.optional && info.rank == 3);
  assert_memory_equal(info.shape, ((int64_t[]){2, 8, 300}), 3 * sizeof(int64_t));
  assert_fails(attnc_plan_tensor(plan, attnc_plan_tensor_count(plan), NULL, &info, &error), ATTNC_INVALID, "index is");
}

TEST(the_plans_device_is_current_only_during_the_call) {
  start("hip:1", mock.recipe);
  assert_ok(launch());
  assert_true(latest()->device == 1 && mock.hip_device == 0);
  start("cuda:1", mock.recipe);
  for (intptr_t current = 0; current <= 2; current++) {
    mock.cuda_context = current;
    assert_ok(launch());
    assert_true(latest()->device == 1 && mock.cuda_context == current);
  }
}

static void start_hopper(void) {
  memcpy(mock.cuda_argument_sizes, (size_t[]){4, 128, 8}, 3 * sizeof(size_t));
  start("cuda:0", "attnc-recipe 1\nworkspace 0\nkernel main\nblock 384\nshared 200000\ngrid 4; 1; 1\ncluster 2\n"
                  "arg i32 seq_q\n"
                  "arg tensor-map bf16 swizzle=128; k.data; 64, seq_k, kv_heads, batch; "
                  "k.stride1 * 2, k.stride2 * 2, k.stride0 * 2; 64, 128, 1, 1\n"
                  "arg ptr out.data\n");
}

TEST(hopper_gets_clusters_shared_memory_and_tensor_maps) {
  start_hopper();
  assert_ok(attnc_plan_launch(plan, &args, NULL, 0, &args, &error));
  assert_true(latest()->cluster == 2 && latest()->shared_bytes == 200000 && latest()->stream == &args);
  assert_true(latest()->grid[0] == 4 && latest()->block == 384);
  assert_true(ARGUMENT(int32_t, 0) == 300 && ARGUMENT(int64_t, 132) == 4LL << 48);
  MockMap expected = {9, 4, 3, 0, tensors[K].data, {64, 500, 2, 2}, {64, 128, 1, 1}, {256, 128, 128000}};
  assert_memory_equal(latest()->arguments + 4, (const char *)&expected, sizeof expected);
  REFUSED(tensors[K].strides[0] = 1LL << 39, ATTNC_MISALIGNED, "the tensor map of 'k.data': a stride is");
}

#define EARLY_KERNEL(name) "kernel " name "\nblock 64\nshared 0\nstarts-early\ngrid 1; 1; 1\n"

TEST(a_kernel_starts_early_only_behind_one_of_its_own_launch) {
  for (int version = 12020; version <= 12030; version += 10) {
    mock.cuda_version = version;
    mock.launch_count = 0;
    start("cuda:0", "attnc-recipe 1\nworkspace 0\n" EARLY_KERNEL("first") EARLY_KERNEL("second"));
    assert_ok(launch());
    assert_true(mock.launch_count == 2 && !mock.launches[0].starts_early);
    assert_int_equal(mock.launches[1].starts_early, version >= 12030);
  }
}

TEST(definitions_serve_the_workspace_and_the_kernels) {
  start("hip:0", "attnc-recipe 1\ndefine d0 seq_q + 1\ndefine d1 d0 * 2\nworkspace d1 - 602\n"
                 "kernel main\nblock 64\nshared 0\ngrid d0; 1; 1\narg i32 d1\n");
  assert_ok(launch());
  assert_true(latest()->grid[0] == 301 && ARGUMENT(int32_t, 0) == 602);
}

TEST(a_tensor_map_takes_empty_tensors_and_axes_of_size_one) {
  start_hopper();
  resize((Sizes){1, 300, 1, 4, 1, 64});
  assert_ok(launch());
  assert_true(ARGUMENT(MockMap, 4).address == tensors[K].data && ARGUMENT(MockMap, 4).strides[0] >= 128);
  resize((Sizes){2, 300, 0, 8, 2, 64});
  tensors[K].data = NULL;
  assert_ok(launch());
  MockMap map = ARGUMENT(MockMap, 4);
  assert_memory_equal(map.sizes, ((uint32_t[]){1, 1, 1, 1}), 4 * sizeof(uint32_t));
  assert_int_equal(*(const uint16_t *)map.address, 0);
}

TEST(kernels_are_timed_on_request_but_never_in_a_capture) {
  setenv("ATTNC_TIME_KERNELS", "1", 1);
  static const char *const cases[][2] = {{"hip:0", "attnc: main on hip:0: 1.5000 ms measured\n"},
                                         {"cuda:0", "attnc: main on cuda:0: 1.5000 ms measured\n"}};
  for (size_t i = 0; i < COUNT_OF(cases); i++) {
    start(cases[i][0], mock.recipe);
    for (int capturing = 0; capturing < 2; capturing++) {
      mock.capturing = capturing;
      mock.waits = mock.launch_count = 0;
      capture_begin();
      assert_ok(attnc_plan_launch(plan, &args, NULL, 0, &args, &error));
      assert_string_equal(capture_end(), capturing ? "" : cases[i][1]);
      assert_true(mock.launch_count == 1 && mock.waits == !capturing);
    }
  }
}

int main(void) {
  const struct CMUnitTest tests[] = {
      MOCK_TEST(the_recipe_reaches_the_driver),
      MOCK_TEST(the_dies_come_from_hip_or_else_from_the_units),
      MOCK_TEST(a_kernels_slices_all_come_before_the_next_kernel),
      MOCK_TEST(an_empty_slice_is_refused),
      MOCK_TEST(the_size_class_follows_the_devices_units),
      MOCK_TEST(tensors_come_in_any_order_and_lse_may_be_absent),
      MOCK_TEST(strides_are_derived_or_cleared_where_they_cannot_matter),
      MOCK_TEST(a_wrong_tensor_is_named_with_what_was_expected),
      MOCK_TEST(a_broken_alignment_promise_has_its_own_status),
      MOCK_TEST(a_scalar_replaces_the_plans_value_for_one_launch),
      MOCK_TEST(kernels_run_in_order_and_all_or_none),
      MOCK_TEST(the_devices_grid_limits_are_checked),
      MOCK_TEST(the_workspace_is_sized_from_shapes_and_checked),
      MOCK_TEST(a_plan_tells_the_shapes_of_its_outputs),
      MOCK_TEST(the_plans_device_is_current_only_during_the_call),
      MOCK_TEST(hopper_gets_clusters_shared_memory_and_tensor_maps),
      MOCK_TEST(a_kernel_starts_early_only_behind_one_of_its_own_launch),
      MOCK_TEST(definitions_serve_the_workspace_and_the_kernels),
      MOCK_TEST(a_tensor_map_takes_empty_tensors_and_axes_of_size_one),
      MOCK_TEST(kernels_are_timed_on_request_but_never_in_a_capture),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
