#include "lib/os/windows/win32.h"

#include <errno.h>
#include <string.h>
#include <wchar.h>

int errno_of(DWORD error) {
  switch (error) {
  case ERROR_FILE_NOT_FOUND:
  case ERROR_PATH_NOT_FOUND:
  case ERROR_INVALID_DRIVE:
  case ERROR_BAD_NETPATH:
  case ERROR_BAD_NET_NAME:
  case ERROR_DELETE_PENDING: return ENOENT;
  case ERROR_ACCESS_DENIED: return EACCES;
  case ERROR_SHARING_VIOLATION:
  case ERROR_LOCK_VIOLATION:
  case ERROR_USER_MAPPED_FILE:
  case ERROR_PIPE_BUSY: return EBUSY;
  case ERROR_FILE_EXISTS:
  case ERROR_ALREADY_EXISTS: return EEXIST;
  case ERROR_DISK_FULL:
  case ERROR_HANDLE_DISK_FULL: return ENOSPC;
  case ERROR_NOT_ENOUGH_MEMORY:
  case ERROR_OUTOFMEMORY:
  case ERROR_COMMITMENT_LIMIT: return ENOMEM;
  case ERROR_INVALID_NAME:
  case ERROR_BAD_PATHNAME:
  case ERROR_INVALID_PARAMETER: return EINVAL;
  case ERROR_FILENAME_EXCED_RANGE:
  case ERROR_INSUFFICIENT_BUFFER: return ENAMETOOLONG;
  case ERROR_NO_UNICODE_TRANSLATION: return EILSEQ;
  case ERROR_DIRECTORY: return ENOTDIR;
  case ERROR_WRITE_PROTECT: return EROFS;
  case ERROR_TOO_MANY_OPEN_FILES: return EMFILE;
  case ERROR_BROKEN_PIPE: return EPIPE;
  default: return EIO;
  }
}

bool narrow(const wchar_t *text, char *bytes, int size) {
  if (WideCharToMultiByte(CP_UTF8, 0, text, -1, bytes, size, NULL, NULL))
    return true;
  *bytes = '\0';
  return false;
}

static const wchar_t LONG_PREFIX[] = L"\\\\?\\", SHARE_PREFIX[] = L"\\\\?\\UNC\\", DEVICE_PREFIX[] = L"\\\\.\\";

static bool starts_with(const wchar_t *text, const wchar_t *start) { return !wcsncmp(text, start, wcslen(start)); }

/* A short path stays plain, since a DLL would see the prefix in its own name. A folder's limit is 12 lower. */
static void lift_limit(wchar_t *path) {
  if (wcslen(path) < MAX_PATH - 12 || starts_with(path, LONG_PREFIX) || starts_with(path, DEVICE_PREFIX))
    return;
  bool is_share = starts_with(path, L"\\\\");
  const wchar_t *prefix = is_share ? SHARE_PREFIX : LONG_PREFIX, *rest = is_share ? path + 2 : path;
  wmemmove(path + wcslen(prefix), rest, wcslen(rest) + 1);
  wmemcpy(path, prefix, wcslen(prefix));
}

int widen_path(const WidePath *folder, const char *path, WidePath *wide) {
  wchar_t given[OS_PATH_SIZE];
  size_t start = folder && !os_path_is_absolute(path) ? wcslen(folder->text) + 1 : 0;
  if (!*path)
    return ENOENT;
  if (start >= OS_PATH_SIZE)
    return ENAMETOOLONG;
  if (start) {
    wmemcpy(given, folder->text, start - 1);
    given[start - 1] = L'\\';
  }
  if (!MultiByteToWideChar(CP_UTF8, MB_ERR_INVALID_CHARS, path, -1, given + start, (int)(OS_PATH_SIZE - start)))
    return last_errno();
  DWORD length = GetFullPathNameW(given, OS_PATH_SIZE, wide->text, NULL);
  if (!length || length >= OS_PATH_SIZE)
    return length ? ENAMETOOLONG : last_errno();
  lift_limit(wide->text);
  return 0;
}

bool is_device(const WidePath *path) { return starts_with(path->text, DEVICE_PREFIX) && !wcschr(path->text, L':'); }

bool narrow_path(const wchar_t *wide, char path[OS_PATH_SIZE]) {
  if (starts_with(wide, SHARE_PREFIX)) {
    *path = '\\';
    return narrow(wide + wcslen(SHARE_PREFIX) - 1, path + 1, OS_PATH_SIZE - 1);
  }
  const wchar_t *plain = starts_with(wide, LONG_PREFIX) ? wide + wcslen(LONG_PREFIX) : wide;
  return narrow(*plain && plain[1] == L':' ? plain : wide, path, OS_PATH_SIZE);
}
