#include "lib/os/windows/win32.h"

#include <errno.h>
#include <string.h>
#include <wchar.h>

LONG NTAPI RtlGetLastNtStatus(void);

bool is_folder(const WidePath *path) {
  DWORD kind = is_device(path) ? INVALID_FILE_ATTRIBUTES : GetFileAttributesW(path->text);
  return kind != INVALID_FILE_ATTRIBUTES && kind & FILE_ATTRIBUTE_DIRECTORY;
}

int open_standard_input(HANDLE *handle) {
  HANDLE own = GetCurrentProcess(), input = GetStdHandle(STD_INPUT_HANDLE);
  return DuplicateHandle(own, input, own, handle, 0, FALSE, DUPLICATE_SAME_ACCESS) ? 0 : last_errno();
}

/* A file that is removed keeps its name while it is open, and Windows then speaks of denied access. */
static int open_errno(void) {
  const LONG delete_pending = (LONG)0xC0000056;
  return GetLastError() == ERROR_ACCESS_DENIED && RtlGetLastNtStatus() == delete_pending ? ENOENT : last_errno();
}

int open_shared(const WidePath *path, DWORD access, DWORD disposition, void *permissions, HANDLE *handle) {
  SECURITY_ATTRIBUTES attributes = {sizeof attributes, permissions};
  *handle = CreateFileW(path->text, access, FILE_SHARE_READ | FILE_SHARE_WRITE | FILE_SHARE_DELETE, &attributes,
                        disposition, FILE_FLAG_BACKUP_SEMANTICS, NULL);
  return *handle == INVALID_HANDLE_VALUE ? open_errno() : 0;
}

bool final_path(HANDLE handle, char path[OS_PATH_SIZE]) {
  WidePath wide;
  DWORD length = GetFinalPathNameByHandleW(handle, wide.text, OS_PATH_SIZE, FILE_NAME_NORMALIZED);
  return length && length < OS_PATH_SIZE && narrow_path(wide.text, path);
}

/* NTFS, since Windows 10, replaces a file at one stroke and leaves its readers the old contents. */
static bool rename_over_readers(const WidePath *draft, const WidePath *path) {
  enum { FILE_RENAME_INFO_EX = 22, REPLACE_IF_EXISTS = 1, POSIX_SEMANTICS = 2 };
  struct {
    DWORD flags;
    HANDLE folder;
    DWORD name_bytes;
    WidePath name;
  } request = {REPLACE_IF_EXISTS | POSIX_SEMANTICS, NULL, wcslen(path->text) * sizeof(wchar_t), *path};
  HANDLE file;
  if (open_shared(draft, DELETE, OPEN_EXISTING, NULL, &file))
    return false;
  bool renamed = SetFileInformationByHandle(file, (int)FILE_RENAME_INFO_EX, &request, sizeof request);
  CloseHandle(file);
  return renamed;
}

/* Other file systems only let an open file be renamed, so the name is missing for a moment. */
static bool rename_past_readers(const WidePath *draft, const WidePath *path) {
  WidePath aside = *draft;
  wchar_t *name = wcsrchr(aside.text, L'\\') + 1;
  *name = *name == L'0' ? L'1' : L'0'; /* still a draft's name, so that it is cleaned up like one */
  if (!MoveFileExW(path->text, aside.text, 0))
    return false;
  bool renamed = MoveFileExW(draft->text, path->text, 0);
  if (renamed || !MoveFileExW(aside.text, path->text, 0))
    if (GetFileAttributesW(path->text) != INVALID_FILE_ATTRIBUTES)
      DeleteFileW(aside.text);
  return renamed;
}

/* A virus scanner may hold either file briefly, and without sharing it. */
int replace_file(const WidePath *draft, const WidePath *path) {
  enum { PAUSE_MILLISECONDS = 5, PATIENT_TRIES = 50, MOST_TRIES = 200 };
  for (int tries = 1;; tries++) {
    if (rename_over_readers(draft, path) || MoveFileExW(draft->text, path->text, MOVEFILE_REPLACE_EXISTING))
      return 0;
    int cause = last_errno();
    DWORD kind = GetFileAttributesW(path->text);
    if (kind != INVALID_FILE_ATTRIBUTES && kind & (FILE_ATTRIBUTE_DIRECTORY | FILE_ATTRIBUTE_READONLY))
      return kind & FILE_ATTRIBUTE_DIRECTORY ? EISDIR : EACCES;
    if ((cause != EACCES && cause != EBUSY && cause != EEXIST) || tries == MOST_TRIES)
      return cause;
    if (tries >= PATIENT_TRIES && rename_past_readers(draft, path))
      return 0;
    Sleep(PAUSE_MILLISECONDS);
  }
}
