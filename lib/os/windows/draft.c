#include "lib/os/draft.h"

#include "lib/os/file.h"
#include "lib/os/machine.h"
#include "lib/os/windows/win32.h"

#include <aclapi.h>
#include <errno.h>
#include <inttypes.h>
#include <string.h>

/* Gives the old file's permissions, if it has any, for LocalFree, and puts its own path in the place of a link's. */
static int inspect_old(const WidePath *wide, char path[OS_PATH_SIZE], void **permissions) {
  DWORD kind = GetFileAttributesW(wide->text);
  if (kind != INVALID_FILE_ATTRIBUTES && kind & FILE_ATTRIBUTE_READONLY)
    return EACCES;
  HANDLE old;
  int cause = open_shared(wide, FILE_WRITE_DATA | FILE_READ_ATTRIBUTES | READ_CONTROL, OPEN_EXISTING, NULL, &old);
  if (cause)
    return cause == ENOENT ? 0 : cause;
  char target[OS_PATH_SIZE];
  if (kind & FILE_ATTRIBUTE_REPARSE_POINT && final_path(old, target))
    snprintf(path, OS_PATH_SIZE, "%s", target);
  if (GetSecurityInfo(old, SE_FILE_OBJECT, DACL_SECURITY_INFORMATION, NULL, NULL, NULL, NULL, permissions))
    *permissions = NULL;
  CloseHandle(old);
  return 0;
}

/* The draft's name is its own, since the file's may be as long as a name can be. */
static int create_draft(OsDraft *draft, void *permissions) {
  uint32_t random;
  WidePath wide;
  HANDLE file;
  int cause = os_random(&random, sizeof random);
  snprintf(draft->draft, sizeof draft->draft, "%.*s.attnc-%08" PRIx32, (int)(os_path_name(draft->path) - draft->path),
           draft->path, random);
  cause = cause ? cause : widen_path(NULL, draft->draft, &wide);
  cause = cause ? cause : open_shared(&wide, GENERIC_WRITE, CREATE_NEW, permissions, &file);
  if (!cause)
    CloseHandle(file);
  return cause;
}

int os_draft_begin(const char *path, OsDraft *draft) {
  WidePath wide;
  if (snprintf(draft->path, sizeof draft->path, "%s", path) >= OS_PATH_SIZE)
    return ENAMETOOLONG;
  snprintf(draft->draft, sizeof draft->draft, "%s", path);
  int cause = widen_path(NULL, path, &wide);
  if (cause || is_device(&wide))
    return cause;
  if (is_folder(&wide))
    return EISDIR;
  void *permissions = NULL;
  cause = inspect_old(&wide, draft->path, &permissions);
  cause = cause ? cause : create_draft(draft, permissions);
  LocalFree(permissions);
  return cause;
}

static bool is_separate(const OsDraft *draft) { return strcmp(draft->draft, draft->path) != 0; }

int os_draft_commit(const OsDraft *draft) {
  if (!is_separate(draft))
    return 0;
  WidePath from, to;
  HANDLE file;
  int cause = widen_path(NULL, draft->draft, &from);
  cause = cause ? cause : widen_path(NULL, draft->path, &to);
  cause = cause ? cause : open_shared(&from, GENERIC_WRITE, OPEN_EXISTING, NULL, &file);
  if (cause)
    return cause;
  cause = FlushFileBuffers(file) ? 0 : last_errno();
  CloseHandle(file);
  return cause ? cause : replace_file(&from, &to);
}

void os_draft_discard(const OsDraft *draft) {
  if (is_separate(draft))
    os_file_remove(OS_NO_HANDLE, draft->draft);
}
