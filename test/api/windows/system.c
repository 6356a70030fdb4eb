#include "lib/os/file.h"
#include "lib/os/machine.h"
#include "lib/os/windows/win32.h"
#include "test/api/check.h"

#include <io.h>
#include <sddl.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <wchar.h>

const char comma_locale[] = "German";

static WidePath wide(const char *path) {
  WidePath result;
  assert_int_equal(widen_path(NULL, path, &result), 0);
  return result;
}

int setenv(const char *name, const char *value, int replaces) {
  (void)replaces;
  wchar_t wide_name[128], wide_value[OS_PATH_SIZE];
  MultiByteToWideChar(CP_UTF8, 0, name, -1, wide_name, ARRAYSIZE(wide_name));
  MultiByteToWideChar(CP_UTF8, 0, value ? value : "", -1, wide_value, ARRAYSIZE(wide_value));
  return SetEnvironmentVariableW(wide_name, value ? wide_value : NULL) ? 0 : -1;
}

int unsetenv(const char *name) { return setenv(name, NULL, true); }

/* ---- Files ---- */

/* Every test meets a space, and letters that no code page holds together. */
bool make_scratch_folder(void) {
  WidePath temporary;
  char folder[48];
  unsigned random;
  if (!GetTempPathW(OS_PATH_SIZE, temporary.text) || !narrow(temporary.text, folder, sizeof folder) ||
      os_random(&random, sizeof random))
    return false;
  snprintf(scratch_folder, sizeof scratch_folder, "%sattnc é中🙂 %08x", folder, random);
  return os_folder_create(scratch_folder) == 0;
}

static bool remove_tree(const WidePath *path) {
  if (!is_folder(path))
    return SetFileAttributesW(path->text, FILE_ATTRIBUTE_NORMAL) && DeleteFileW(path->text);
  WidePath inside;
  WIN32_FIND_DATAW found;
  widen_path(path, "*", &inside);
  HANDLE search = FindFirstFileW(inside.text, &found);
  do {
    char name[3 * MAX_PATH];
    narrow(found.cFileName, name, sizeof name);
    if (strcmp(name, ".") != 0 && strcmp(name, "..") != 0 && !widen_path(path, name, &inside))
      remove_tree(&inside);
  } while (FindNextFileW(search, &found));
  FindClose(search);
  return RemoveDirectoryW(path->text);
}

int scratch_teardown(void **state) {
  (void)state;
  WidePath folder = wide(scratch_folder);
  return remove_tree(&folder) ? 0 : -1;
}

size_t cache_files(const char *pattern, char first[256]) {
  char path[256], name[3 * MAX_PATH];
  snprintf(path, sizeof path, "%s/%s", cache_folder, pattern);
  WIN32_FIND_DATAW found;
  HANDLE search = FindFirstFileW(wide(path).text, &found);
  size_t count = 0;
  for (bool more = search != INVALID_HANDLE_VALUE; more; more = FindNextFileW(search, &found))
    if (*found.cFileName != L'.' && !count++ && first && narrow(found.cFileName, name, sizeof name))
      snprintf(first, 256, "%.*s%.100s", (int)(os_path_name(path) - path), path, name);
  FindClose(search);
  return count;
}

FILE *open_private(const char *path) { return os_stream_open(path, "wb"); }
bool move_file(const char *from, const char *to) { return MoveFileW(wide(from).text, wide(to).text); }
bool remove_file(const char *path) { return DeleteFileW(wide(path).text) || RemoveDirectoryW(wide(path).text); }

void let_others_write(const char *path, bool allowed) {
  void *permissions = allowed ? NULL : private_permissions();
  if (allowed)
    ConvertStringSecurityDescriptorToSecurityDescriptorW(L"D:P(A;;FA;;;WD)", SDDL_REVISION_1, &permissions, NULL);
  assert_true(SetFileSecurityW(wide(path).text, DACL_SECURITY_INFORMATION, permissions));
  LocalFree(permissions);
}

void set_age(const char *path, int seconds) {
  WidePath name = wide(path);
  HANDLE file;
  FILETIME then;
  int64_t ticks = (time(NULL) - seconds + 11644473600) * 10000000;
  memcpy(&then, &ticks, sizeof then);
  assert_int_equal(open_shared(&name, FILE_WRITE_ATTRIBUTES, OPEN_EXISTING, NULL, &file), 0);
  assert_true(SetFileTime(file, NULL, &then, &then) && CloseHandle(file));
}

/* Handles are small multiples of four. */
int open_files(void) {
  int count = 0;
  for (uintptr_t handle = 4; handle < 512; handle += 4)
    count += GetHandleInformation((HANDLE)handle, &(DWORD){0});
  assert_true(count > 0);
  return count;
}

/* ---- Standard error ---- */

static int saved_stderr;
static OsTextStream captured;

void capture_begin(void) {
  assert_true(os_text_stream_open(&captured));
  fflush(stderr);
  saved_stderr = _dup(_fileno(stderr));
  assert_int_equal(_dup2(_fileno(captured.stream), _fileno(stderr)), 0);
}

const char *capture_end(void) {
  static char text[8192];
  fflush(stderr);
  _dup2(saved_stderr, _fileno(stderr));
  _close(saved_stderr);
  assert_int_equal(fseek(captured.stream, 0, SEEK_SET), 0);
  text[fread(text, 1, sizeof text - 1, captured.stream)] = '\0';
  fclose(captured.stream);
  return text;
}

/* ---- Processes ---- */

/* A child is this program again. It is told of its work and its state by their distance from this. */
static char origin;

void in_processes_sharing(int count, bool (*work)(int index), void *state, size_t size) {
  WidePath program;
  GetModuleFileNameW(NULL, program.text, OS_PATH_SIZE);
  HANDLE children[count];
  for (int index = 0; index < count; index++) {
    SECURITY_ATTRIBUTES inherited = {sizeof inherited, NULL, TRUE};
    HANDLE reader, writer;
    assert_true(CreatePipe(&reader, &writer, &inherited, size));
    assert_true(!size || WriteFile(writer, state, size, &(DWORD){0}, NULL));
    wchar_t words[128];
    swprintf(words, ARRAYSIZE(words), L"child %d %lld %lld %lld %lld", index, (intptr_t)work - (intptr_t)&origin,
             (intptr_t)state - (intptr_t)&origin, (intptr_t)size, (intptr_t)reader);
    PROCESS_INFORMATION child;
    assert_true(CreateProcessW(program.text, words, NULL, NULL, TRUE, 0, NULL, NULL,
                               &(STARTUPINFOW){sizeof(STARTUPINFOW)}, &child));
    children[index] = child.hProcess;
    assert_true(CloseHandle(child.hThread) && CloseHandle(reader) && CloseHandle(writer));
  }
  WaitForMultipleObjects(count, children, TRUE, INFINITE);
  for (int index = 0; index < count; index++) {
    DWORD status = 1;
    GetExitCodeProcess(children[index], &status);
    CloseHandle(children[index]);
    assert_int_equal(status, 0);
  }
}

// NOLINTBEGIN(bugprone-reserved-identifier)
int __real_main(void);

int __wrap_main(int count, char **words) {
  enum { INDEX = 1, WORK, STATE, SIZE, PIPE, WORDS };
  if (count != WORDS)
    return __real_main();
  intptr_t told[WORDS];
  for (int i = INDEX; i < WORDS; i++)
    told[i] = strtoll(words[i], NULL, 10);
  if (told[SIZE] &&
      !ReadFile((HANDLE)told[PIPE], (void *)((intptr_t)&origin + told[STATE]), told[SIZE], &(DWORD){0}, NULL))
    return 1;
  return !((bool (*)(int))((intptr_t)&origin + told[WORK]))((int)told[INDEX]);
}
// NOLINTEND(bugprone-reserved-identifier)
