#include "lib/os/file.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <unistd.h>

const char os_trust_advice[] = "it must be yours or root's, with chmod go-w";

static int from(OsHandle folder) { return folder == OS_NO_HANDLE ? AT_FDCWD : (int)folder; }
static int outcome(int result) { return result == 0 ? 0 : errno; }

/* The mode counts too, since the time of a change is only as fine as the kernel's tick. */
static OsFileInfo info_of(const struct stat *status) {
  bool is_ours = status->st_uid == geteuid() || status->st_uid == 0;
  uint64_t changed = (uint64_t)status->st_ctim.tv_sec * 1000000000 + status->st_ctim.tv_nsec;
  return (OsFileInfo){.is_regular = S_ISREG(status->st_mode),
                      .is_trusted = is_ours && !(status->st_mode & (S_IWGRP | S_IWOTH)),
                      .size = status->st_size,
                      .modified = status->st_mtim,
                      .volume = status->st_dev,
                      .id = status->st_ino,
                      .revision = changed ^ (uint64_t)status->st_mode << 48};
}

static int open_with(OsHandle folder, const char *path, int flags, OsHandle *handle, OsFileInfo *info) {
  *handle = OS_NO_HANDLE;
  *info = (OsFileInfo){0};
  int opened = openat(from(folder), path, O_RDONLY | O_CLOEXEC | flags);
  if (opened < 0)
    return errno;
  struct stat status;
  if (fstat(opened, &status) != 0) {
    int cause = errno;
    close(opened);
    return cause;
  }
  *handle = opened;
  *info = info_of(&status);
  return 0;
}

void os_close(OsHandle handle) {
  if (handle != OS_NO_HANDLE)
    close((int)handle);
}

/* ---- Files ---- */

int os_file_info(OsHandle folder, const char *path, OsFileInfo *info) {
  struct stat status;
  int result = fstatat(from(folder), path, &status, 0);
  *info = result == 0 ? info_of(&status) : (OsFileInfo){0};
  return outcome(result);
}

int os_file_touch(OsHandle folder, const char *path) { return outcome(utimensat(from(folder), path, NULL, 0)); }
int os_file_remove(OsHandle folder, const char *path) { return outcome(unlinkat(from(folder), path, 0)); }

int os_file_open(OsHandle folder, const char *path, OsHandle *file, OsFileInfo *info) {
  return open_with(folder, path, O_NONBLOCK, file, info);
}

int os_file_read(OsHandle file, void *bytes, size_t size, size_t *count) {
  *count = 0;
  for (ssize_t got = 1; got && *count < size; *count += got) {
    got = TEMP_FAILURE_RETRY(read((int)file, (char *)bytes + *count, size - *count));
    if (got < 0)
      return errno;
  }
  return 0;
}

int os_file_map(OsHandle file, size_t size, const void **bytes) {
  *bytes = mmap(NULL, size, PROT_READ, MAP_PRIVATE, (int)file, 0);
  return outcome(*bytes == MAP_FAILED);
}

void os_file_unmap(const void *bytes, size_t size) { munmap((void *)bytes, size); }

static int write_parts(int file, const OsBytes *parts, int count, bool durable) {
  struct iovec vectors[count];
  size_t size = 0;
  for (int i = 0; i < count; i++) {
    vectors[i] = (struct iovec){(void *)parts[i].data, parts[i].size};
    size += parts[i].size;
  }
  struct rlimit limit;
  if (getrlimit(RLIMIT_FSIZE, &limit) == 0 && size > limit.rlim_cur)
    return EFBIG; /* writing would raise SIGXFSZ in the host program */
  ssize_t written = TEMP_FAILURE_RETRY(writev(file, vectors, count));
  if (written >= 0 && (size_t)written < size)
    return ENOSPC;
  return outcome(written < 0 || (durable && fsync(file) != 0));
}

int os_file_publish(OsHandle folder, const char *draft, const char *name, const OsBytes *parts, int count,
                    bool durable) {
  int file = openat(from(folder), draft, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0644);
  if (file < 0)
    return errno;
  int fault = write_parts(file, parts, count, durable), closing = outcome(close(file));
  fault = fault ? fault : closing ? closing : outcome(renameat(from(folder), draft, from(folder), name));
  if (fault)
    os_file_remove(folder, draft);
  return fault;
}

/* ---- Streams ---- */

FILE *os_stream_open(const char *path, const char *mode) { return fopen(path, mode); }
bool os_stream_is_terminal(FILE *stream) { return isatty(fileno(stream)); }

bool os_text_stream_open(OsTextStream *text) {
  *text = (OsTextStream){0};
  text->stream = open_memstream(&text->text, &text->size);
  return text->stream;
}

char *os_text_stream_close(OsTextStream *text) {
  bool lost = ferror(text->stream);
  if (fclose(text->stream) == 0 && !lost)
    return text->text;
  free(text->text);
  return NULL;
}

/* ---- Folders ---- */

/* A level that cannot be made shows at the last. */
int os_folder_create(const char *path) {
  char partial[OS_PATH_SIZE];
  snprintf(partial, sizeof partial, "%s", path);
  for (char *slash = partial; *slash && (slash = strchr(slash + 1, '/'));) {
    *slash = '\0';
    mkdir(partial, S_IRWXU);
    *slash = '/';
  }
  return outcome(mkdir(path, S_IRWXU) != 0 && errno != EEXIST);
}

int os_folder_open(const char *path, OsHandle *folder, OsFileInfo *info) {
  return open_with(OS_NO_HANDLE, path, O_DIRECTORY, folder, info);
}

/* alphasort would follow the host program's locale. */
static int by_bytes(const struct dirent **a, const struct dirent **b) { return strcmp((*a)->d_name, (*b)->d_name); }

int os_folder_visit(OsHandle folder, bool (*visit)(const char *name, void *data), void *data) {
  struct dirent **names;
  int count = scandirat(from(folder), ".", &names, NULL, by_bytes);
  if (count < 0)
    return errno;
  bool goes_on = true;
  for (int i = 0; i < count; i++) {
    goes_on = goes_on && visit(names[i]->d_name, data);
    free(names[i]);
  }
  free((void *)names);
  return 0;
}
