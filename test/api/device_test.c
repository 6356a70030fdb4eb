/* Finding a driver and its devices, and working within the caller's contexts and captures. */
#include "lib/os/gpu_drivers.h"
#include "lib/os/library.h"
#include "runtime/context.h"
#include "test/api/mock_fixture.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static attnc_device_info opened(const char *device) {
  attnc_device_info info = {ATTNC_SIZE(attnc_device_info)};
  assert_ok(open_context(device));
  assert_ok(attnc_context_device(context, &info, &error));
  return info;
}

TEST(devices_describe_themselves) {
  attnc_device_info info = opened("HIP:1");
  assert_string_equal(info.device, "hip:1");
  assert_string_equal(info.target, "gfx950");
  assert_string_equal(info.product, "Mock AMD");
  assert_true(info.units == MOCK_UNITS && info.memory_bytes == 1LL << 36 && !info.simulated);
  info = opened("cuda:1");
  assert_string_equal(info.target, "sm_90");
  assert_true(info.units == MOCK_UNITS && info.memory_bytes == 2LL << 36);
  attnc_device_info old = {offsetof(attnc_device_info, product), .product = "untouched"};
  assert_ok(attnc_context_device(context, &old, &error));
  assert_string_equal(old.target, "sm_90");
  assert_string_equal(old.product, "untouched");
  static DeviceList list;
  device_list(false, &list);
  assert_int_equal(list.count, 4);
  assert_string_equal(list.devices[0].driver, "HIP 6.3");
  assert_string_equal(list.devices[3].driver, "CUDA 13.0");
  assert_string_equal(list.devices[3].name, "cuda:1");
}

TEST(the_default_is_the_first_gpu_that_attnc_has_code_for) {
  assert_string_equal(opened(NULL).device, "hip:0");
  mock.hip_architectures[0] = "gfx1036";
  assert_string_equal(opened(NULL).device, "hip:1");
  mock.hip_architectures[1] = NULL;
  assert_string_equal(opened(NULL).device, "cuda:0");
  assert_fails(open_context("hip:0"), ATTNC_UNSUPPORTED, "target is 'gfx1036'");
  mock.hip_architectures[0] = NULL;
  mock.cuda_capabilities[0] = 80;
  mock.cuda_capabilities[1] = 100;
  assert_fails(open_context("cuda:0"), ATTNC_UNSUPPORTED, "cuda:0 (Mock NVIDIA 80) is not");
  assert_fails(open_context(NULL), ATTNC_UNSUPPORTED, "or sm_90");
  mock.cuda_capabilities[0] = 0;
  assert_fails(open_context(NULL), ATTNC_NO_DEVICE, "the simulator is device sim:gfx942");
}

TEST(a_radeon_is_found_behind_a_chip_that_is_not_supported) {
  static const char *const refused[] = {"gfx1036", "gfx1030", "gfx906", "gfx1250"};
  mock.hip_architectures[1] = "gfx1201";
  for (size_t i = 0; i < sizeof refused / sizeof *refused; i++) {
    mock.hip_architectures[0] = refused[i];
    assert_string_equal(opened(NULL).target, "gfx1201");
    assert_fails(open_context("hip:0"), ATTNC_UNSUPPORTED, "gfx1103, gfx1150, gfx1151, gfx1200, gfx1201 or sm_90");
  }
}

TEST(a_radeons_units_are_pairs_whichever_hip_counts) {
  mock.hip_architectures[0] = "gfx1100";
  setenv("GPU_ENABLE_WGP_MODE", "1", 1);
  assert_int_equal(opened("hip:0").units, MOCK_UNITS);
  setenv("GPU_ENABLE_WGP_MODE", "0", 1);
  assert_int_equal(opened("hip:0").units, MOCK_UNITS / 2);
  assert_int_equal(opened("hip:1").units, MOCK_UNITS);
  unsetenv("GPU_ENABLE_WGP_MODE");
}

TEST(a_wrong_device_or_driver_is_named) {
  assert_fails(open_context("hip:2"), ATTNC_NO_DEVICE, "there is no device hip:2: choose hip:0 or hip:1");
  assert_fails(open_context("gpu"), ATTNC_INVALID, "must be hip:N, cuda:N or sim:ARCH");
  assert_fails(open_context("sim:gfx942"), ATTNC_NO_DEVICE, " is neither in");
  setenv("ATTNC_HIP_LIBRARY", "/missing/libhip.so", 1);
  assert_fails(open_context("hip:0"), ATTNC_NO_DEVICE, "/missing/libhip.so");
  setenv("ATTNC_CUDA_LIBRARY", SYSTEM_LIBRARY, 1);
  assert_fails(open_context("cuda:0"), ATTNC_NO_DEVICE, SYSTEM_LIBRARY ": it has no cuInit, but attnc needs CUDA 12.1");
  assert_null(context);
}

/* The mock's file is named as PyTorch names its own copy, and no search would find it. */
TEST(a_hip_runtime_that_is_already_loaded_is_used) {
  unsetenv("ATTNC_HIP_LIBRARY");
  assert_string_equal(opened("hip:0").product, "Mock AMD");
}

static void *load_second_runtime(char path[128]) {
  static char image[1 << 21];
  snprintf(path, 128, "%s/%s_6%s", scratch_folder, os_hip_library_stem, os_library_suffix);
  write_file(path, image, read_file(MOCK_DRIVER_PATH, image, sizeof image));
  void *library = os_library_open(path, &(OsLibraryFault){0});
  __typeof__(mock_of_thread) *its_mock = library ? os_library_symbol(library, "mock_of_thread") : NULL;
  if (its_mock)
    *its_mock() = (Mock){.hip_architectures = {"gfx942"}, .hip_version = 60342134};
  return library;
}

static bool has_two_runtimes(int index) {
  char second[128];
  attnc_context_desc desc = {ATTNC_SIZE(attnc_context_desc), .device = "hip:0", .hip_library = second};
  bool named_wins = load_second_runtime(second) && attnc_context_create(&desc, &context, &error) == ATTNC_OK &&
                    !strcmp(os_path_name(device_info(context->device)->library), os_path_name(second));
  unsetenv("ATTNC_HIP_LIBRARY");
  return !index && named_wins && open_context("hip:0") == ATTNC_NO_DEVICE &&
         strstr(error.message, "has loaded 2 HIP runtimes") && strstr(error.message, MOCK_DRIVER_NAME " or ") &&
         strstr(error.message, os_path_name(second));
}

TEST(of_two_loaded_runtimes_one_must_be_named) {
  in_processes_sharing(1, has_two_runtimes, scratch_folder, sizeof scratch_folder);
}

TEST(an_old_driver_is_refused_by_its_version) {
  mock.cuda_version = 12000;
  mock.hip_version = 50731921;
  assert_fails(open_context("cuda:0"), ATTNC_NO_DEVICE, "it offers CUDA 12.0, but attnc needs CUDA 12.1 or later");
  assert_fails(open_context("hip:0"), ATTNC_NO_DEVICE, "it offers HIP 5.7, but attnc needs HIP 6.0 or later");
  mock.cuda_version = 12010;
  mock.hip_version = 60032830;
  assert_ok(open_context("cuda:0"));
  assert_ok(open_context("hip:0"));
}

TEST(a_driver_without_a_device_says_why) {
  mock.hip_architectures[0] = NULL;
  static DeviceList list;
  device_list(false, &list);
  assert_contains(list.drivers[0].fault.message, MOCK_DRIVER_NAME ": hipGetDeviceCount failed with error 100");
  assert_true(!list.drivers[0].absent && list.drivers[1].fault.status == ATTNC_OK);
}

/* ---- CUDA's contexts ---- */

/* The context that a launch goes to from a thread whose current one is `current`, which it must keep. */
static intptr_t launched_in(intptr_t current) {
  mock.cuda_context = current;
  mock.launch_count = 0;
  int live = mock.live;
  assert_ok(launch());
  assert_true(mock.cuda_context == current && mock.live == live && mock.waits == 0);
  return mock.launches[0].context;
}

enum { NO_CONTEXT, PRIMARY, OTHER_DEVICE };

TEST(a_launch_follows_the_current_context) {
  start("cuda:0", mock.recipe);
  for (intptr_t own = MOCK_OWN_CONTEXT; own <= MOCK_GREEN_CONTEXT; own++)
    assert_int_equal(launched_in(own), own);
  for (intptr_t current = NO_CONTEXT; current <= OTHER_DEVICE; current++)
    assert_int_equal(launched_in(current), PRIMARY);
}

TEST(a_thread_without_a_context_gets_the_creators) {
  mock.cuda_context = MOCK_OWN_CONTEXT;
  start("cuda:0", mock.recipe);
  assert_int_equal(launched_in(NO_CONTEXT), MOCK_OWN_CONTEXT);
  assert_int_equal(launched_in(OTHER_DEVICE), MOCK_OWN_CONTEXT);
  assert_int_equal(launched_in(PRIMARY), PRIMARY);
  int without_primary = mock.live;
  start("cuda:1", mock.recipe);
  assert_int_equal(mock.live, without_primary + 1);
}

TEST(a_plan_outlives_the_green_context_that_it_was_made_in) {
  mock.cuda_context = MOCK_GREEN_CONTEXT;
  start("cuda:0", mock.recipe);
  assert_int_equal(launched_in(MOCK_GREEN_CONTEXT), MOCK_GREEN_CONTEXT);
  mock.destroyed_context = MOCK_GREEN_CONTEXT;
  assert_int_equal(launched_in(NO_CONTEXT), PRIMARY);
}

/* ---- Captures and memory ---- */

TEST(contexts_and_plans_come_and_go_during_a_capture) {
  mock.capturing = true;
  for (int round = 0; round < 3; round++)
    start(round % 2 ? "cuda:0" : "hip:0", mock.recipe);
  assert_true(!mock.capture_invalidated && mock.capture_mode == 0);
}

TEST(mi200_refuses_memory_that_would_lose_its_sums) {
  static const char *const names[] = {"dout", "dq", "dk", "dv"};
  static const int like[] = {OUT, Q, K, V};
  attnc_tensor all[ATTENTION_TENSORS + COUNT_OF(names)];
  memcpy(all, tensors, sizeof tensors);
  for (size_t i = 0; i < COUNT_OF(names); i++) {
    attnc_tensor *gradient = memcpy(&all[ATTENTION_TENSORS + i], &tensors[like[i]], sizeof *gradient);
    gradient->name = names[i];
    gradient->data = (char *)gradient->data + (1 << 30);
  }
  args = (attnc_args){ATTNC_SIZE(attnc_args), COUNT_OF(all), all};
  problem.backward = true;
  mock.hip_architectures[0] = "gfx90a";
  start("hip:0", "attnc-recipe 1\nworkspace 256\nkernel main\nblock 64\nshared 0\ngrid 1; 1; 1\n");
  void *workspace = (void *)0x1000;
#define LAUNCH() attnc_plan_launch(plan, &args, workspace, 256, NULL, &error)
  assert_ok(LAUNCH());
  mock.special_memory.address = workspace;
  mock.special_memory.type = 1;
  assert_fails(LAUNCH(), ATTNC_INVALID, "the workspace is host memory, where gfx90a loses atomic additions");
  mock.special_memory.type = 2;
  mock.special_memory.flags = 3;
  assert_fails(LAUNCH(), ATTNC_INVALID, "is fine-grained memory");
  mock.special_memory.is_managed = true;
  assert_fails(LAUNCH(), ATTNC_INVALID, "is managed memory");
  start("hip:1", mock.recipe);
  assert_ok(LAUNCH());
  problem.deterministic = true;
  start("hip:0", mock.recipe);
  assert_ok(LAUNCH());
}

TEST(memory_makes_a_round_trip_on_both_drivers) {
  for (int vendor = 0; vendor < 2; vendor++) {
    opened(vendor ? "cuda:1" : "hip:1");
    void *memory;
    char back[8];
    assert_ok(attnc_memory_allocate(context, 0, &memory, &error));
    assert_null(memory);
    assert_ok(attnc_memory_allocate(context, 8, &memory, &error));
    assert_ok(attnc_memory_write(context, memory, "abcdefg", 8, &error));
    assert_ok(device_fill(context->device, memory, 'x', 2, &error));
    assert_ok(attnc_stream_synchronize(context, NULL, &error));
    assert_ok(attnc_memory_read(context, back, memory, 8, &error));
    assert_string_equal(back, "xxcdefg");
    assert_fails(attnc_memory_read(context, NULL, memory, 8, &error), ATTNC_INVALID, "destination is NULL");
    assert_fails(attnc_memory_register(context, back, 8, &error), ATTNC_UNSUPPORTED, "only the simulator");
    attnc_memory_free(context, memory);
    assert_true(mock.hip_device == 0 && mock.cuda_context == 0);
  }
}

int main(void) {
  const struct CMUnitTest tests[] = {
      MOCK_TEST(devices_describe_themselves),
      MOCK_TEST(the_default_is_the_first_gpu_that_attnc_has_code_for),
      MOCK_TEST(a_radeon_is_found_behind_a_chip_that_is_not_supported),
      MOCK_TEST(a_radeons_units_are_pairs_whichever_hip_counts),
      MOCK_TEST(a_wrong_device_or_driver_is_named),
      MOCK_TEST(a_hip_runtime_that_is_already_loaded_is_used),
      MOCK_TEST(of_two_loaded_runtimes_one_must_be_named),
      MOCK_TEST(an_old_driver_is_refused_by_its_version),
      MOCK_TEST(a_driver_without_a_device_says_why),
      MOCK_TEST(a_launch_follows_the_current_context),
      MOCK_TEST(a_thread_without_a_context_gets_the_creators),
      MOCK_TEST(a_plan_outlives_the_green_context_that_it_was_made_in),
      MOCK_TEST(contexts_and_plans_come_and_go_during_a_capture),
      MOCK_TEST(mi200_refuses_memory_that_would_lose_its_sums),
      MOCK_TEST(memory_makes_a_round_trip_on_both_drivers),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
