/* What this folder's files share: Windows' own text, paths, errors and permissions. */
#ifndef ATTNC_LIB_OS_WINDOWS_WIN32_H
#define ATTNC_LIB_OS_WINDOWS_WIN32_H

#include "lib/os/path.h"

#define WIN32_LEAN_AND_MEAN
#include <windows.h>
#undef OUT /* a mere annotation, and the name of a tensor */

/* ---- text.c ---- */

/* The errno that stands for a Windows error, or for the thread's last one. Never 0. */
int errno_of(DWORD error);
static inline int last_errno(void) { return errno_of(GetLastError()); }

/* To UTF-8. False if it does not fit in `size` bytes. */
bool narrow(const wchar_t *text, char *bytes, int size);

/* An absolute path in UTF-16, with the prefix that lifts the limit of 260 characters if it needs that. */
typedef struct {
  wchar_t text[OS_PATH_SIZE + 16];
} WidePath;

/* `path` counts from `folder`, or from the working folder if that is NULL. Gives 0, or else a value of errno. */
int widen_path(const WidePath *folder, const char *path, WidePath *wide);

/* Takes the prefix off again. */
bool narrow_path(const wchar_t *wide, char path[OS_PATH_SIZE]);

/* Such as NUL or a named pipe. */
bool is_device(const WidePath *path);

/* ---- handles.c ---- */

bool is_folder(const WidePath *path);
int open_standard_input(HANDLE *handle);

/* Opens a file or folder so that others may still write, rename and remove it. */
int open_shared(const WidePath *path, DWORD access, DWORD disposition, void *permissions, HANDLE *handle);

/* The path of an open file, without links. */
bool final_path(HANDLE handle, char path[OS_PATH_SIZE]);

/* Renames `draft` to `path`, even if that is being read. */
int replace_file(const WidePath *draft, const WidePath *path);

/* ---- permissions.c ---- */

/* Whether only this user, the administrators and the system can write it. The handle needs READ_CONTROL. */
bool is_trusted(HANDLE handle);

/* Permissions for only those, which a folder hands down. For LocalFree; NULL after a failure. */
void *private_permissions(void);

#endif
