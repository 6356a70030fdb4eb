#include "lib/os/library.h"

#include "lib/os/windows/win32.h"

#include <psapi.h>
#include <stdio.h>
#include <string.h>

const char os_library_prefix[] = "", os_library_suffix[] = ".dll";

/* No search takes in the current folder or PATH, not even for the libraries that this one needs. */
static HMODULE load(const wchar_t *name, bool is_path) {
  DWORD mode, search = LOAD_LIBRARY_SEARCH_SYSTEM32 | LOAD_LIBRARY_SEARCH_USER_DIRS;
  SetThreadErrorMode(SEM_FAILCRITICALERRORS, &mode); /* or a failure would wait behind a dialog */
  HMODULE library = LoadLibraryExW(name, NULL, search | (is_path ? LOAD_LIBRARY_SEARCH_DLL_LOAD_DIR : 0));
  DWORD error = GetLastError();
  SetThreadErrorMode(mode, NULL);
  if (library)
    GetModuleHandleExW(GET_MODULE_HANDLE_EX_FLAG_PIN | GET_MODULE_HANDLE_EX_FLAG_FROM_ADDRESS, (void *)library,
                       &library);
  SetLastError(error);
  return library;
}

static bool exists(const wchar_t *name, bool is_path) {
  WidePath system;
  if (is_path)
    return GetFileAttributesW(name) != INVALID_FILE_ATTRIBUTES;
  return GetSystemDirectoryW(system.text, OS_PATH_SIZE) && SearchPathW(system.text, name, NULL, 0, NULL, NULL);
}

static const char *explain(DWORD error) {
  switch (error) {
  case ERROR_MOD_NOT_FOUND: return "a DLL that it needs is missing";
  case ERROR_PROC_NOT_FOUND: return "a DLL that it needs lacks a function";
  case ERROR_BAD_EXE_FORMAT: return "it is damaged, or no DLL for this processor";
  case ERROR_DLL_INIT_FAILED: return "it failed to start";
  default: return strerror(errno_of(error));
  }
}

void *os_library_open(const char *name, OsLibraryFault *fault) {
  WidePath wide;
  bool is_path = os_path_name(name) != name;
  bool is_valid = is_path ? !widen_path(NULL, name, &wide)
                          : MultiByteToWideChar(CP_UTF8, 0, name, -1, wide.text, OS_PATH_SIZE) != 0;
  HMODULE library = is_valid ? load(wide.text, is_path) : NULL;
  if (library)
    return library;
  DWORD error = GetLastError();
  fault->missing = !is_valid || !exists(wide.text, is_path);
  if (fault->missing)
    snprintf(fault->text, sizeof fault->text, "%.800s: there is no such file%s", name, is_path ? "" : " in System32");
  else
    snprintf(fault->text, sizeof fault->text, "%.800s: %s (error %lu)", name, explain(error), error);
  return NULL;
}

void *os_library_symbol(void *library, const char *name) { return (void *)GetProcAddress(library, name); }

void os_library_path(void *library, char path[OS_PATH_SIZE]) {
  WidePath wide;
  DWORD length = GetModuleFileNameW(library, wide.text, OS_PATH_SIZE);
  if (!length || length == OS_PATH_SIZE || !narrow_path(wide.text, path))
    *path = '\0';
}

/* A name has whatever case its loader spelt it in, so visitors get it in lower case. */
void os_libraries_visit(void (*visit)(const char *path, void *data), void *data) {
  HMODULE libraries[2048];
  DWORD bytes;
  if (!EnumProcessModules(GetCurrentProcess(), libraries, sizeof libraries, &bytes))
    return;
  for (size_t i = 0; i < ARRAYSIZE(libraries) && i < bytes / sizeof(HMODULE); i++) {
    char path[OS_PATH_SIZE];
    os_library_path(libraries[i], path);
    for (char *letter = (char *)os_path_name(path); *letter; letter++)
      *letter += *letter >= 'A' && *letter <= 'Z' ? 'a' - 'A' : 0;
    visit(path, data);
  }
}

bool os_own_folder(char folder[OS_PATH_SIZE]) {
  static const wchar_t anchor = 0;
  HMODULE own;
  if (!GetModuleHandleExW(GET_MODULE_HANDLE_EX_FLAG_FROM_ADDRESS | GET_MODULE_HANDLE_EX_FLAG_UNCHANGED_REFCOUNT,
                          &anchor, &own))
    return false;
  os_library_path(own, folder);
  char *slash = strrchr(folder, '\\');
  if (slash)
    *slash = '\0';
  return slash;
}
