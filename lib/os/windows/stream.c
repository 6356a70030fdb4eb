/* The streams of file.h. Each is binary. */
#include "lib/os/file.h"
#include "lib/os/machine.h"
#include "lib/os/windows/win32.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <io.h>
#include <stdlib.h>
#include <string.h>

/* The stream takes the handle, even after a failure. */
static FILE *stream_over(HANDLE handle, int flags, const char *mode) {
  int file = _open_osfhandle((intptr_t)handle, flags | _O_BINARY | _O_NOINHERIT);
  FILE *stream = file < 0 ? NULL : _fdopen(file, mode);
  if (file < 0)
    CloseHandle(handle);
  else if (!stream)
    _close(file);
  return stream;
}

static int open_for(const char *path, char mode, HANDLE *handle) {
  if (!strcmp(path, os_standard_input))
    return open_standard_input(handle);
  WidePath wide;
  int cause = widen_path(NULL, path, &wide);
  if (cause || is_folder(&wide))
    return cause ? cause : EISDIR;
  DWORD disposition = mode == 'r' || is_device(&wide) ? OPEN_EXISTING : mode == 'a' ? OPEN_ALWAYS : CREATE_ALWAYS;
  return open_shared(&wide, mode == 'r' ? GENERIC_READ : GENERIC_WRITE, disposition, NULL, handle);
}

FILE *os_stream_open(const char *path, const char *mode) {
  HANDLE handle;
  int cause = open_for(path, *mode, &handle);
  if (!cause)
    return stream_over(handle, *mode == 'a' ? _O_APPEND : 0, (char[]){*mode, 'b', '\0'});
  errno = cause;
  return NULL;
}

/* _isatty says the same of NUL. */
bool os_stream_is_terminal(FILE *stream) {
  return GetConsoleMode((HANDLE)_get_osfhandle(_fileno(stream)), &(DWORD){0});
}

/* Windows has no stream in memory, but keeps a temporary file there as long as it can. */
bool os_text_stream_open(OsTextStream *text) {
  WidePath folder, path;
  uint64_t random;
  char name[32];
  *text = (OsTextStream){0};
  if (!GetTempPathW(OS_PATH_SIZE, folder.text) || os_random(&random, sizeof random))
    return false;
  snprintf(name, sizeof name, "attnc-%016" PRIx64, random);
  if (widen_path(&folder, name, &path))
    return false;
  HANDLE file = CreateFileW(path.text, GENERIC_READ | GENERIC_WRITE, 0, NULL, CREATE_NEW,
                            FILE_ATTRIBUTE_TEMPORARY | FILE_FLAG_DELETE_ON_CLOSE, NULL);
  text->stream = file == INVALID_HANDLE_VALUE ? NULL : stream_over(file, 0, "w+b");
  return text->stream;
}

char *os_text_stream_close(OsTextStream *text) {
  FILE *stream = text->stream;
  int64_t size = fflush(stream) == 0 && !ferror(stream) ? ftello64(stream) : -1;
  char *bytes = size < 0 ? NULL : calloc(size + 1, 1);
  bool is_whole = bytes && fseek(stream, 0, SEEK_SET) == 0 && fread(bytes, 1, size, stream) == (size_t)size;
  fclose(stream);
  if (is_whole) {
    *text = (OsTextStream){.text = bytes, .size = size};
    return bytes;
  }
  free(bytes);
  return NULL;
}
