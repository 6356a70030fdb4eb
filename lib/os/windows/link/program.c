/* A program's start. It gives `main` arguments in UTF-8, and standard streams that change no byte. */
#include "lib/os/windows/win32.h"

#include <fcntl.h>
#include <io.h>
#include <stdio.h>
#include <stdlib.h>
#include <wchar.h>

int main(int count, char **arguments);

static UINT console_encoding;

static void restore_console(void) {
  fflush(NULL);
  SetConsoleOutputCP(console_encoding);
}

static BOOL restore_on_interrupt(DWORD event) {
  (void)event;
  SetConsoleOutputCP(console_encoding);
  return FALSE;
}

int wmain(int count, wchar_t **wide) {
  static char **arguments;
  SetDllDirectoryW(L""); /* takes the current folder out of the drivers' own searches too */
  for (int file = 0; file <= 2; file++)
    _setmode(file, _O_BINARY);
  console_encoding = GetConsoleOutputCP();
  if (console_encoding && SetConsoleOutputCP(CP_UTF8)) {
    atexit(restore_console);
    SetConsoleCtrlHandler(restore_on_interrupt, TRUE);
  }
  arguments = (char **)calloc(count + 1, sizeof *arguments);
  for (int i = 0; i < count; i++) {
    int size = 3 * (int)wcslen(wide[i]) + 1;
    char *argument = arguments ? malloc(size) : NULL;
    if (!argument)
      return EXIT_FAILURE;
    narrow(wide[i], argument, size);
    arguments[i] = argument;
  }
  return main(count, arguments);
}
