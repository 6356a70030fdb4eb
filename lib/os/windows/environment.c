#include "lib/os/environment.h"

#include "lib/os/thread.h"
#include "lib/os/windows/win32.h"

#include <string.h>

typedef struct Value {
  struct Value *next;
  char text[];
} Value;

/* Callers keep what they are given, so each value that was ever read stays, once. */
static const char *remember(Value *fresh) {
  static OsMutex lock;
  static Value *values;
  os_mutex_lock(&lock);
  Value *known = values;
  while (known && strcmp(known->text, fresh->text) != 0)
    known = known->next;
  if (known) {
    HeapFree(GetProcessHeap(), 0, fresh);
  } else {
    fresh->next = values;
    known = values = fresh;
  }
  os_mutex_unlock(&lock);
  return known->text;
}

/* cmd keeps the quotes of `set NAME="C:\a b"`, and no path holds one. */
static void drop_quotes(char *text) {
  char *kept = text;
  for (; *text; text++)
    if (*text != '"')
      *kept++ = *text;
  *kept = '\0';
}

/* The C library's copy of the environment is neither current nor Unicode. */
const char *os_variable(const char *name) {
  enum { LONGEST = 32768 };
  wchar_t wide_name[128];
  if (!MultiByteToWideChar(CP_UTF8, 0, name, -1, wide_name, ARRAYSIZE(wide_name)) ||
      GetEnvironmentVariableW(wide_name, NULL, 0) <= 1)
    return NULL;
  wchar_t *wide = HeapAlloc(GetProcessHeap(), 0, LONGEST * sizeof *wide);
  DWORD length = wide ? GetEnvironmentVariableW(wide_name, wide, LONGEST) : 0;
  int size = 3 * (int)length + 1;
  Value *value = length && length < LONGEST ? HeapAlloc(GetProcessHeap(), 0, sizeof *value + size) : NULL;
  if (value) {
    narrow(wide, value->text, size);
    drop_quotes(value->text);
  }
  HeapFree(GetProcessHeap(), 0, wide);
  const char *text = value ? remember(value) : "";
  return *text ? text : NULL;
}

void os_variable_default(const char *name, const char *value) {
  if (!GetEnvironmentVariableA(name, NULL, 0))
    SetEnvironmentVariableA(name, value);
}

const char *os_home_folder(void) { return os_variable("USERPROFILE"); }

const char *os_caches_folder(const char **tail) {
  const char *named = os_variable("LOCALAPPDATA");
  bool counts = named && os_path_is_absolute(named);
  *tail = counts ? "" : "/AppData/Local";
  return counts ? named : os_home_folder();
}
