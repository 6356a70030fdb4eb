/* The disk cache and the user's files, with Windows' paths, permissions and locks. */
#include "lib/os/draft.h"
#include "lib/os/file.h"
#include "lib/os/windows/win32.h"
#include "test/api/cache_fixture.h"

#include <errno.h>
#include <string.h>

static HANDLE hold(const char *path, DWORD sharing) {
  WidePath wide;
  assert_int_equal(widen_path(NULL, path, &wide), 0);
  HANDLE file = CreateFileW(wide.text, GENERIC_READ, sharing, NULL, OPEN_EXISTING, 0, NULL);
  assert_true(file != INVALID_HANDLE_VALUE);
  return file;
}

static bool replace_entry(int index) { return !index && store("a") == ATTNC_OK && hits("a"); }

TEST(an_entry_is_replaced_while_another_process_reads_it) {
  assert_ok(store("a"));
  write_file(path_of("a", ".kernel"), "old", 3);
  OsHandle reader;
  assert_int_equal(os_file_open(OS_NO_HANDLE, path_of("a", ".kernel"), &reader, &(OsFileInfo){0}), 0);
  in_processes_sharing(1, replace_entry, &cache, sizeof cache);
  char bytes[8] = "";
  assert_int_equal(os_file_read(reader, bytes, sizeof bytes - 1, &(size_t){0}), 0);
  assert_string_equal(bytes, "old");
  os_close(reader);
  assert_true(hits("a") && cache_files("*", NULL) == 1);
}

static DWORD WINAPI let_go_soon(void *file) {
  Sleep(50);
  return CloseHandle(file);
}

TEST(a_scanner_that_shares_nothing_is_waited_for_but_not_for_ever) {
  assert_ok(store("a"));
  HANDLE held = hold(path_of("a", ".kernel"), FILE_SHARE_READ);
  assert_fails(store("a"), ATTNC_IO_FAILED, "cannot write");
  assert_true(hits("a") && cache_files("*", NULL) == 1);
  CloseHandle(CreateThread(NULL, 0, let_go_soon, held, 0, NULL));
  assert_ok(store("a"));
}

TEST(no_handle_is_left_open) {
  assert_ok(store("a"));
  int held = open_files();
  assert_ok(store("a"));
  assert_true(hits("a") && !hits("b"));
  assert_ok(cache_clear(&cache, &(int){0}, &(int64_t){0}, &error));
  assert_int_equal(open_files(), held);
}

TEST(a_folder_in_place_of_an_entry_is_a_miss) {
  assert_int_equal(os_folder_create(path_of("folder", ".kernel")), 0);
  assert_false(hits("folder"));
  assert_fails(store("folder"), ATTNC_IO_FAILED, "Is a directory");
  assert_int_equal(cache_files("*.attnc-tmp", NULL), 0);
}

TEST(what_others_can_write_is_not_trusted) {
  assert_ok(store("a"));
  let_others_write(cache_folder, true);
  assert_false(hits("a"));
  assert_fails(store("b"), ATTNC_IO_FAILED, "only you and the administrators may");
  let_others_write(cache_folder, false);
  let_others_write(path_of("a", ".kernel"), true);
  assert_false(hits("a"));
  let_others_write(path_of("a", ".kernel"), false);
  assert_true(hits("a"));
}

TEST(a_path_may_be_far_longer_than_260_characters) {
  char folder[OS_PATH_SIZE], *end = stpcpy(folder, scratch_folder);
  for (int level = 0; level < 40; level++) { /* through every length at which a prefix becomes needed */
    end = stpcpy(end, level % 2 ? "\\größer als" : "/Ω 中/./x");
    located(folder);
    assert_ok(store("a"));
    assert_true(hits("a"));
  }
  int removed;
  assert_ok(cache_clear(&cache, &removed, &(int64_t){0}, &error));
  assert_true(removed == 1 && !hits("a"));
}

TEST(a_share_keeps_its_name_when_it_is_long) {
  char path[OS_PATH_SIZE], back[OS_PATH_SIZE];
  WidePath wide;
  snprintf(path, sizeof path, "\\\\server\\share\\%0200d\\%0200d", 1, 2);
  assert_int_equal(widen_path(NULL, path, &wide), 0);
  assert_memory_equal(wide.text, L"\\\\?\\UNC\\server\\", 30);
  assert_true(narrow_path(wide.text, back));
  assert_string_equal(back, path);
}

TEST(the_environment_names_the_folder) {
  setenv("USERPROFILE", "C:\\Users\\Zoë", 1);
  setenv("LOCALAPPDATA", "D:\\Local Data", 1);
  assert_string_equal(located("\\\\server\\share"), "\\\\server\\share");
  assert_string_equal(located(NULL), cache_folder);
  setenv("ATTNC_CACHE_DIR", "\"E:\\my kernels\"", 1);
  assert_string_equal(located(NULL), "E:\\my kernels");
  setenv("ATTNC_CACHE_DIR", "~/kernels", 1);
  assert_string_equal(located(NULL), "C:\\Users\\Zoë/kernels");
  setenv("ATTNC_CACHE_DIR", "", 1);
  assert_string_equal(located(NULL), "D:\\Local Data/attnc");
  unsetenv("LOCALAPPDATA");
  assert_string_equal(located(NULL), "C:\\Users\\Zoë/AppData/Local/attnc");
  assert_int_equal(located("relative")[1], ':');
}

static int save(const char *path, const char *text) {
  OsDraft draft;
  int cause = os_draft_begin(path, &draft);
  if (cause)
    return cause;
  write_file(draft.draft, text, strlen(text));
  return os_draft_commit(&draft);
}

TEST(a_draft_takes_its_files_place_byte_for_byte) {
  assert_int_equal(os_folder_create(cache_folder), 0);
  const char *path = path_of("a", ".out");
  char bytes[16];
  assert_int_equal(save(path, "old"), 0);
  assert_int_equal(save(path, "a\nb\r\n\032c"), 0);
  read_file(path, bytes, sizeof bytes);
  assert_string_equal(bytes, "a\nb\r\n\032c");
  assert_int_equal(save("NUL", "gone"), 0);
  assert_int_equal(save(cache_folder, "new"), EISDIR);
  WidePath wide;
  widen_path(NULL, path, &wide);
  SetFileAttributesW(wide.text, FILE_ATTRIBUTE_READONLY);
  assert_int_equal(save(path, "new"), EACCES);
  assert_int_equal(cache_files("*", NULL), 1);
}

int main(void) {
  const struct CMUnitTest tests[] = {
      CACHE_TEST(an_entry_is_replaced_while_another_process_reads_it),
      CACHE_TEST(a_scanner_that_shares_nothing_is_waited_for_but_not_for_ever),
      CACHE_TEST(no_handle_is_left_open),
      CACHE_TEST(a_folder_in_place_of_an_entry_is_a_miss),
      CACHE_TEST(what_others_can_write_is_not_trusted),
      CACHE_TEST(a_path_may_be_far_longer_than_260_characters),
      CACHE_TEST(a_share_keeps_its_name_when_it_is_long),
      CACHE_TEST(the_environment_names_the_folder),
      CACHE_TEST(a_draft_takes_its_files_place_byte_for_byte),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
