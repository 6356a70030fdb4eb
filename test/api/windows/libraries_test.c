/* Where DLLs are taken from. Each case has a process of its own, since a DLL stays once it is opened. */
#include "lib/os/file.h"
#include "lib/os/gpu_drivers.h"
#include "lib/os/library.h"
#include "lib/os/windows/win32.h"
#include "test/api/check.h"

#include <string.h>

static char path[OS_PATH_SIZE];

/* This program does not link the mock, so no HIP runtime is loaded at its start. */
static void copy_mock(const char *from, const char *folder, const char *name) {
  static char image[1 << 21];
  snprintf(path, sizeof path, "%s\\%s", scratch_folder, folder);
  assert_int_equal(os_folder_create(path), 0);
  snprintf(path, sizeof path, "%s\\%s\\%s", scratch_folder, folder, name);
  write_file(path, image, read_file(from, image, sizeof image));
}

static void name_folder(const char *variable, const char *folder) {
  char value[256];
  snprintf(value, sizeof value, "%s\\%s", scratch_folder, folder);
  setenv(variable, value, 1);
}

static bool says(const char *device, const char *text) {
  attnc_context *context;
  attnc_context_create(&(attnc_context_desc){ATTNC_SIZE(attnc_context_desc), .device = device}, &context, &error);
  if (!strstr(error.message, text))
    print_error("expected \"%s\" in: %s\n", text, error.message);
  return strstr(error.message, text);
}

static bool enter_folder_of_path(void) {
  WidePath folder;
  *strrchr(path, '\\') = '\0';
  return !widen_path(NULL, path, &folder) && SetCurrentDirectoryW(folder.text);
}

static bool finds_no_driver(int index) {
  return !index && enter_folder_of_path() && says("hip:0", "there is no amdhip64 of release 6 or 7 in System32") &&
         says("cuda:0", "nvcuda.dll: there is no such file in System32");
}

TEST(no_driver_is_taken_from_the_current_folder_or_from_path) {
  copy_mock(MOCK_DRIVER_PATH, "here\\bin", "amdhip64_7.dll");
  copy_mock(MOCK_DRIVER_PATH, "here", "amdhip64_7.dll");
  copy_mock(MOCK_DRIVER_PATH, "here", "nvcuda.dll");
  name_folder("PATH", "here");
  setenv("HIP_PATH", ".", 1);
  in_processes_sharing(1, finds_no_driver, path, sizeof path);
}

/* The mock compiler needs the mock driver. */
static bool lacks_what_it_needs(int index) {
  char library[256];
  OsLibraryFault fault;
  snprintf(library, sizeof library, "%.200s\\..\\..\\there\\needy.dll", path);
  return !index && enter_folder_of_path() && !os_library_open(library, &fault) && !fault.missing &&
         strstr(fault.text, "a DLL that it needs is missing");
}

static bool opens(int index) { return !index && os_library_open(path, &(OsLibraryFault){0}); }

TEST(what_a_library_needs_comes_from_its_own_folder_and_not_the_current_one) {
  copy_mock(MOCK_COMPILER_PATH, "there", "needy.dll");
  copy_mock(MOCK_DRIVER_PATH, "here", MOCK_DRIVER_NAME);
  in_processes_sharing(1, lacks_what_it_needs, path, sizeof path);
  copy_mock(MOCK_COMPILER_PATH, "here", "needy.dll");
  in_processes_sharing(1, opens, path, sizeof path);
}

/* A fresh mock has no device, and the message names the library that said so. */
static bool takes_the_sdks(int index) { return !index && says("hip:0", "SDK\\bin\\amdhip64_6.dll: hipGetDeviceCount"); }

static bool takes_the_loaded_one(int index) {
  return opens(index) && says("hip:0", "torch\\AMDHIP64_7.DLL: hipGetDeviceCount");
}

TEST(a_loaded_runtime_comes_before_the_sdks) {
  copy_mock(MOCK_DRIVER_PATH, "SDK\\bin", "amdhip64_6.dll");
  name_folder("HIP_PATH", "SDK\\"); /* as its installer writes it */
  in_processes(1, takes_the_sdks);
  copy_mock(MOCK_DRIVER_PATH, "torch", "AMDHIP64_7.DLL");
  in_processes_sharing(1, takes_the_loaded_one, path, sizeof path);
}

TEST(the_drivers_runtime_comes_before_the_sdks) {
  static const char *const places[] = {"amdhip64_7.dll", "amdhip64_6.dll", "C:\\SDK\\bin\\amdhip64_7.dll",
                                       "C:\\SDK\\bin\\amdhip64_6.dll"};
  setenv("HIP_PATH", "C:\\SDK", 1);
  for (int i = 0; i < 4; i++) {
    assert_true(os_hip_library(i, path));
    assert_string_equal(path, places[i]);
  }
  assert_false(os_hip_library(4, path));
  assert_non_null(os_library_open("version.dll", &(OsLibraryFault){0})); /* a bare name reaches System32 */
}

TEST(a_damaged_library_is_named) {
  OsLibraryFault fault;
  snprintf(path, sizeof path, "%s/amdhip64_7.dll", scratch_folder);
  write_file(path, "no program", 10);
  assert_true(!os_library_open(path, &fault) && !fault.missing);
  assert_contains(fault.text, "amdhip64_7.dll: it is damaged");
}

int main(void) {
  const struct CMUnitTest tests[] = {
      SCRATCH_TEST(no_driver_is_taken_from_the_current_folder_or_from_path),
      SCRATCH_TEST(what_a_library_needs_comes_from_its_own_folder_and_not_the_current_one),
      SCRATCH_TEST(a_loaded_runtime_comes_before_the_sdks),
      SCRATCH_TEST(the_drivers_runtime_comes_before_the_sdks),
      SCRATCH_TEST(a_damaged_library_is_named),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
