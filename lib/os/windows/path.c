#include "lib/os/path.h"

#include "lib/os/windows/win32.h"

const char os_path_list_separator = ';';
const char os_standard_input[] = "<stdin>"; /* which no file can be called */

static bool is_slash(char c) { return c == '/' || c == '\\'; }
static bool has_drive(const char *path) { return (*path | 32) >= 'a' && (*path | 32) <= 'z' && path[1] == ':'; }

const char *os_path_name(const char *path) {
  const char *name = has_drive(path) ? path + 2 : path;
  for (const char *at = name; *at; at++)
    if (is_slash(*at))
      name = at + 1;
  return name;
}

/* `\a` and `C:a` count, since they cannot follow a folder either. */
bool os_path_is_absolute(const char *path) { return is_slash(*path) || has_drive(path); }

bool os_path_resolve(const char *path, char resolved[OS_PATH_SIZE]) {
  WidePath wide;
  HANDLE file;
  if (widen_path(NULL, path, &wide) || open_shared(&wide, FILE_READ_ATTRIBUTES, OPEN_EXISTING, NULL, &file))
    return false;
  bool found = final_path(file, resolved);
  CloseHandle(file);
  return found;
}

bool os_working_folder(char path[OS_PATH_SIZE]) {
  WidePath wide;
  DWORD length = GetCurrentDirectoryW(OS_PATH_SIZE, wide.text);
  return length && length < OS_PATH_SIZE && narrow_path(wide.text, path);
}
