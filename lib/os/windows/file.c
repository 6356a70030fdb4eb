#include "lib/os/file.h"

#include "lib/os/windows/win32.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>
#include <wchar.h>

const char os_trust_advice[] = "only you and the administrators may, as under %LOCALAPPDATA%";

/* What an OsHandle points to. Windows opens nothing relative to a folder, so the handle keeps the path's meaning: it
 * lets no one rename that folder, or any above it. */
typedef struct {
  HANDLE handle;
  WidePath path;
} Opened;

enum { MOST_BYTES_AT_ONCE = 1 << 30 };

static HANDLE handle_of(OsHandle opened) { return ((const Opened *)opened)->handle; }
static int outcome(bool succeeded) { return succeeded ? 0 : last_errno(); }

static int locate(OsHandle folder, const char *path, WidePath *wide) {
  return widen_path(folder == OS_NO_HANDLE ? NULL : &((const Opened *)folder)->path, path, wide);
}

static int open_from(OsHandle folder, const char *path, DWORD access, HANDLE *handle) {
  if (!strcmp(path, os_standard_input))
    return open_standard_input(handle);
  WidePath wide;
  int cause = locate(folder, path, &wide);
  return cause ? cause : open_shared(&wide, access, OPEN_EXISTING, NULL, handle);
}

/* Pipes and devices have none of these facts. */
static int describe(HANDLE handle, OsFileInfo *info) {
  const int64_t ticks_a_second = 10000000, seconds_before_1970 = 11644473600;
  BY_HANDLE_FILE_INFORMATION facts;
  FILE_BASIC_INFO times;
  *info = (OsFileInfo){0};
  if (GetFileType(handle) != FILE_TYPE_DISK)
    return 0;
  if (!GetFileInformationByHandle(handle, &facts) ||
      !GetFileInformationByHandleEx(handle, FileBasicInfo, &times, sizeof times))
    return last_errno();
  int64_t written = times.LastWriteTime.QuadPart;
  bool trusted = is_trusted(handle);
  *info = (OsFileInfo){.is_regular = !(facts.dwFileAttributes & FILE_ATTRIBUTE_DIRECTORY),
                       .is_trusted = trusted,
                       .size = (int64_t)facts.nFileSizeHigh << 32 | facts.nFileSizeLow,
                       .modified = {written / ticks_a_second - seconds_before_1970, written % ticks_a_second * 100},
                       .volume = facts.dwVolumeSerialNumber,
                       .id = (uint64_t)facts.nFileIndexHigh << 32 | facts.nFileIndexLow,
                       .revision = (uint64_t)times.ChangeTime.QuadPart << 1 | trusted};
  return 0;
}

/* Closes the handle after a failure. */
static int keep(HANDLE handle, const WidePath *path, OsHandle *kept, OsFileInfo *info) {
  int cause = describe(handle, info);
  Opened *opened = cause ? NULL : HeapAlloc(GetProcessHeap(), 0, sizeof *opened);
  if (!opened) {
    CloseHandle(handle);
    return cause ? cause : ENOMEM;
  }
  opened->handle = handle;
  wcscpy(opened->path.text, path ? path->text : L"");
  *kept = (OsHandle)opened;
  return 0;
}

void os_close(OsHandle handle) {
  if (handle == OS_NO_HANDLE)
    return;
  CloseHandle(handle_of(handle));
  HeapFree(GetProcessHeap(), 0, (void *)handle);
}

/* ---- Files ---- */

int os_file_info(OsHandle folder, const char *path, OsFileInfo *info) {
  HANDLE file;
  WidePath wide;
  *info = (OsFileInfo){0};
  if (!locate(folder, path, &wide) && is_device(&wide))
    return 0; /* a look would use up a pipe's connection */
  int cause = open_from(folder, path, FILE_READ_ATTRIBUTES | READ_CONTROL, &file);
  if (cause)
    return cause;
  cause = describe(file, info);
  CloseHandle(file);
  return cause;
}

int os_file_touch(OsHandle folder, const char *path) {
  HANDLE file;
  int cause = open_from(folder, path, FILE_WRITE_ATTRIBUTES, &file);
  if (cause)
    return cause;
  FILETIME now;
  GetSystemTimePreciseAsFileTime(&now);
  cause = outcome(SetFileTime(file, NULL, &now, &now));
  CloseHandle(file);
  return cause;
}

int os_file_remove(OsHandle folder, const char *path) {
  WidePath wide;
  int cause = locate(folder, path, &wide);
  return cause ? cause : outcome(DeleteFileW(wide.text));
}

int os_file_open(OsHandle folder, const char *path, OsHandle *file, OsFileInfo *info) {
  HANDLE handle;
  *file = OS_NO_HANDLE;
  *info = (OsFileInfo){0};
  int cause = open_from(folder, path, GENERIC_READ, &handle);
  return cause ? cause : keep(handle, NULL, file, info);
}

int os_file_read(OsHandle file, void *bytes, size_t size, size_t *count) {
  *count = 0;
  for (DWORD got = 1; got && *count < size; *count += got)
    if (!ReadFile(handle_of(file), (char *)bytes + *count, MIN(size - *count, MOST_BYTES_AT_ONCE), &got, NULL))
      return outcome(GetLastError() == ERROR_BROKEN_PIPE);
  return 0;
}

int os_file_map(OsHandle file, size_t size, const void **bytes) {
  HANDLE mapping = CreateFileMappingW(handle_of(file), NULL, PAGE_READONLY, 0, 0, NULL);
  *bytes = mapping ? MapViewOfFile(mapping, FILE_MAP_READ, 0, 0, size) : NULL;
  int cause = outcome(*bytes);
  if (mapping)
    CloseHandle(mapping);
  return cause;
}

void os_file_unmap(const void *bytes, size_t size) {
  (void)size;
  UnmapViewOfFile(bytes);
}

static int write_parts(HANDLE file, const OsBytes *parts, int count, bool durable) {
  DWORD written;
  for (const OsBytes *part = parts; part < parts + count; part++)
    for (size_t done = 0; done < part->size; done += written)
      if (!WriteFile(file, (const char *)part->data + done, MIN(part->size - done, MOST_BYTES_AT_ONCE), &written, NULL))
        return last_errno();
  return outcome(!durable || FlushFileBuffers(file));
}

int os_file_publish(OsHandle folder, const char *draft, const char *name, const OsBytes *parts, int count,
                    bool durable) {
  WidePath from, to;
  HANDLE file;
  int cause = locate(folder, draft, &from);
  cause = cause ? cause : locate(folder, name, &to);
  cause = cause ? cause : open_shared(&from, GENERIC_WRITE, CREATE_NEW, NULL, &file);
  if (cause)
    return cause;
  int fault = write_parts(file, parts, count, durable), closing = outcome(CloseHandle(file));
  fault = fault ? fault : closing ? closing : replace_file(&from, &to);
  if (fault)
    DeleteFileW(from.text);
  return fault;
}

/* ---- Folders ---- */

/* A level that cannot be made shows at the last. */
int os_folder_create(const char *path) {
  WidePath wide;
  int cause = widen_path(NULL, path, &wide);
  if (cause || is_folder(&wide))
    return cause;
  SECURITY_ATTRIBUTES attributes = {sizeof attributes, private_permissions()};
  if (!attributes.lpSecurityDescriptor)
    return last_errno();
  bool meets_file = false;
  for (wchar_t *slash = wide.text; (slash = wcschr(slash + 1, L'\\'));) {
    *slash = L'\0';
    meets_file |= outcome(CreateDirectoryW(wide.text, &attributes)) == EEXIST && !is_folder(&wide);
    *slash = L'\\';
  }
  cause = outcome(CreateDirectoryW(wide.text, &attributes));
  LocalFree(attributes.lpSecurityDescriptor);
  return cause == EEXIST ? 0 : cause && meets_file ? ENOTDIR : cause;
}

int os_folder_open(const char *path, OsHandle *folder, OsFileInfo *info) {
  WidePath wide;
  *folder = OS_NO_HANDLE;
  *info = (OsFileInfo){0};
  int cause = widen_path(NULL, path, &wide);
  if (cause)
    return cause;
  HANDLE handle = CreateFileW(wide.text, GENERIC_READ, FILE_SHARE_READ | FILE_SHARE_WRITE, NULL, OPEN_EXISTING,
                              FILE_FLAG_BACKUP_SEMANTICS, NULL);
  if (handle == INVALID_HANDLE_VALUE)
    return last_errno();
  if (is_folder(&wide))
    return keep(handle, &wide, folder, info);
  CloseHandle(handle);
  return ENOTDIR;
}

typedef struct {
  char **names;
  size_t count, capacity;
} Listing;

static bool add_name(Listing *listing, const wchar_t *wide) {
  if (listing->count == listing->capacity) {
    char **grown = reallocarray((void *)listing->names, 2 * listing->capacity + 64, sizeof *grown);
    if (!grown)
      return false;
    *listing = (Listing){grown, listing->count, 2 * listing->capacity + 64};
  }
  char name[3 * MAX_PATH];
  narrow(wide, name, sizeof name);
  char *copy = listing->names[listing->count] = strdup(name);
  listing->count += copy != NULL;
  return copy;
}

static int list_names(OsHandle folder, Listing *listing) {
  WidePath pattern;
  WIN32_FIND_DATAW found;
  int cause = locate(folder, "*", &pattern);
  if (cause)
    return cause;
  HANDLE search = FindFirstFileExW(pattern.text, FindExInfoBasic, &found, FindExSearchNameMatch, NULL, 0);
  if (search == INVALID_HANDLE_VALUE)
    return outcome(GetLastError() == ERROR_FILE_NOT_FOUND); /* an empty drive */
  bool added;
  while ((added = add_name(listing, found.cFileName)) && FindNextFileW(search, &found)) {
  }
  cause = added ? outcome(GetLastError() == ERROR_NO_MORE_FILES) : ENOMEM;
  FindClose(search);
  return cause;
}

static int by_bytes(const void *a, const void *b) { return strcmp(*(char *const *)a, *(char *const *)b); }

int os_folder_visit(OsHandle folder, bool (*visit)(const char *name, void *data), void *data) {
  Listing listing = {0};
  int cause = list_names(folder, &listing);
  if (listing.count)
    qsort((void *)listing.names, listing.count, sizeof *listing.names, by_bytes);
  bool goes_on = !cause;
  for (size_t i = 0; i < listing.count; i++) {
    goes_on = goes_on && visit(listing.names[i], data);
    free(listing.names[i]);
  }
  free((void *)listing.names);
  return cause;
}
