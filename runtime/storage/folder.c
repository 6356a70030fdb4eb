#include "runtime/storage/folder.h"

#include "lib/core/error.h"
#include "lib/os/machine.h"

#define XXH_INLINE_ALL
#include <xxhash.h>

#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#define UNTRUSTED "is not trusted, since other users can write it; %s"

attnc_status folder_open(const char *path, bool create, Folder *folder, attnc_error *error) {
  *folder = (Folder){path, OS_NO_HANDLE};
  if (!*path)
    return create ? fail(error, ATTNC_IO_FAILED, "there is no cache folder: set ATTNC_CACHE_DIR") : ATTNC_OK;
  int cause = create ? os_folder_create(path) : 0;
  if (cause)
    return fail(error, ATTNC_IO_FAILED, "cannot create %s: %s", path, strerror(cause));
  OsHandle handle;
  OsFileInfo info;
  cause = os_folder_open(path, &handle, &info);
  if (cause)
    return cause == ENOENT && !create ? ATTNC_OK
                                      : fail(error, ATTNC_IO_FAILED, "cannot open %s: %s", path, strerror(cause));
  if (!info.is_trusted) {
    os_close(handle);
    return fail(error, ATTNC_IO_FAILED, "%s " UNTRUSTED, path, os_trust_advice);
  }
  folder->handle = handle;
  return ATTNC_OK;
}

void folder_close(const Folder *folder) { os_close(folder->handle); }

static void name_from(const uint64_t halves[2], const char *suffix, char name[FILE_NAME_SIZE]) {
  snprintf(name, FILE_NAME_SIZE, "%016" PRIx64 "%016" PRIx64 "%s", halves[0], halves[1], suffix);
}

void hash_key(const char *key, uint64_t halves[2]) {
  XXH128_hash_t hash = XXH3_128bits(key, strlen(key));
  halves[0] = hash.high64;
  halves[1] = hash.low64;
}

void file_name_of(const char *key, const char *suffix, char name[FILE_NAME_SIZE]) {
  uint64_t halves[2];
  hash_key(key, halves);
  name_from(halves, suffix, name);
}

static attnc_status read_whole(OsHandle file, const OsFileInfo *info, size_t max_size, char **bytes, size_t *size,
                               attnc_error *error) {
  if (!info->is_regular || (size_t)info->size > max_size)
    return fail(error, ATTNC_IO_FAILED, "it is not a plain file of at most %zu MiB", max_size >> 20);
  if (!info->is_trusted)
    return fail(error, ATTNC_IO_FAILED, "it " UNTRUSTED, os_trust_advice);
  *bytes = calloc(info->size + 2, 1);
  if (!*bytes)
    return out_of_memory(error);
  int cause = os_file_read(file, *bytes, info->size, size);
  return cause ? fail(error, ATTNC_IO_FAILED, "cannot read it: %s", strerror(cause)) : ATTNC_OK;
}

attnc_status folder_read(const Folder *folder, const char *name, size_t max_size, char **bytes, size_t *size,
                         attnc_error *error) {
  *bytes = NULL;
  OsHandle file;
  OsFileInfo info;
  int cause = folder_exists(folder) ? os_file_open(folder->handle, name, &file, &info) : ENOENT;
  if (cause)
    return cause == ENOENT ? ATTNC_OK : fail(error, ATTNC_IO_FAILED, "cannot open it: %s", strerror(cause));
  attnc_status status = read_whole(file, &info, max_size, bytes, size, error);
  os_close(file);
  if (status != ATTNC_OK) {
    free(*bytes);
    *bytes = NULL;
  }
  return status;
}

uint64_t folder_stamp(const Folder *folder, const char *name, uint64_t stamp) {
  OsFileInfo info;
  os_file_info(folder->handle, name, &info);
  uint64_t facts[] = {info.size, info.modified.tv_sec, info.modified.tv_nsec, info.revision};
  return XXH3_64bits_withSeed(facts, sizeof facts, XXH3_64bits_withSeed(name, strlen(name), stamp));
}

typedef struct {
  FolderVisit *visit;
  void *data;
  attnc_error *error;
  attnc_status status;
} Walk;

static bool visit_name(const char *name, void *data) {
  Walk *walk = data;
  walk->status = walk->visit(name, walk->data, walk->error);
  return walk->status == ATTNC_OK;
}

attnc_status folder_visit(const Folder *folder, FolderVisit *visit, void *data, attnc_error *error) {
  Walk walk = {visit, data, error, ATTNC_OK};
  int cause = folder_exists(folder) ? os_folder_visit(folder->handle, visit_name, &walk) : 0;
  if (cause == ENOMEM)
    return out_of_memory(error);
  return cause ? fail(error, ATTNC_IO_FAILED, "cannot list %s: %s", folder->path, strerror(cause)) : walk.status;
}

/* The temporary name is random, since hosts that share a folder may share process ids. */
attnc_status folder_publish(const Folder *folder, const char *name, const OsBytes *parts, int part_count, bool durable,
                            attnc_error *error) {
  uint64_t random[2] = {0};
  char temporary[FILE_NAME_SIZE];
  int cause = os_random(random, sizeof random);
  name_from(random, TEMPORARY_SUFFIX, temporary);
  cause = cause ? cause : os_file_publish(folder->handle, temporary, name, parts, part_count, durable);
  return cause ? fail(error, ATTNC_IO_FAILED, "cannot write %s/%s: %s", folder->path, name, strerror(cause)) : ATTNC_OK;
}
