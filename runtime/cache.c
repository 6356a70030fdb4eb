#include "runtime/cache.h"

#include "lib/error.h"
#include "lib/text.h"
#include "runtime/folder.h"

#define XXH_INLINE_ALL
#include <xxhash.h>

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define ENTRY_SUFFIX ".kernel"
#define MAGIC "attnc-cache"

enum { FORMAT_VERSION = 1, DEFAULT_MAX_MEBIBYTES = 512, MAX_ENTRY_BYTES = 256 << 20, ABANDONED_SECONDS = 3600 };

/* The code comes first, which keeps it aligned for the driver. Each part has a zero byte after it. */
enum { PART_CODE, PART_RECIPE, PART_KEY, PART_COUNT };

typedef struct {
  char magic[sizeof MAGIC];
  uint32_t version;
  uint64_t sizes[PART_COUNT];
  uint64_t checksum; /* of each part in turn, seeded with that of the one before */
} Header;

static uint64_t checksum_of(const struct iovec parts[PART_COUNT]) {
  uint64_t checksum = 0;
  for (int i = 0; i < PART_COUNT; i++)
    checksum = XXH3_64bits_withSeed(parts[i].iov_base, parts[i].iov_len, checksum);
  return checksum;
}

/* ---- Settings ---- */

static const char *variable(const char *name) {
  const char *value = secure_getenv(name);
  return value && *value ? value : NULL;
}

static attnc_status locate_folder(const char *given, char folder[PATH_MAX], attnc_error *error) {
  const char *home = variable("HOME"), *caches = variable("XDG_CACHE_HOME"), *tail = "";
  const char *path = given && *given ? given : variable("ATTNC_CACHE_DIR");
  if (path && home && !strncmp(path, "~/", 2)) { /* as a Dockerfile or a service's unit leaves it */
    tail = path + 1;
    path = home;
  } else if (!path) {
    path = caches && *caches == '/' ? caches : home;
    tail = path == home ? "/.cache/attnc" : "/attnc";
  }
  char base[PATH_MAX] = "";
  *folder = '\0';
  if (!path || (*path != '/' && !getcwd(base, sizeof base)))
    return ATTNC_OK;
  if (snprintf(folder, PATH_MAX, "%s%s%s%s", base, *base ? "/" : "", path, tail) >= PATH_MAX - FILE_NAME_SIZE)
    return fail(error, ATTNC_INVALID, "the cache folder's path is longer than %d bytes", PATH_MAX - FILE_NAME_SIZE);
  return ATTNC_OK;
}

attnc_status cache_locate(const char *folder, Cache *cache, attnc_error *error) {
  const char *limit = variable("ATTNC_CACHE_MAX_MB");
  int64_t mebibytes = DEFAULT_MAX_MEBIBYTES;
  if (limit && (!parse_integer(limit, &mebibytes) || mebibytes < 0 || mebibytes > INT32_MAX))
    return fail(error, ATTNC_INVALID, "ATTNC_CACHE_MAX_MB is '%.100s', but must be a whole number of mebibytes", limit);
  cache->max_bytes = mebibytes << 20;
  return locate_folder(folder, cache->folder, error);
}

/* ---- One entry ---- */

static bool decode(char *bytes, size_t size, CacheEntry *entry) {
  Header header;
  if (size < sizeof header)
    return false;
  memcpy(&header, bytes, sizeof header);
  if (memcmp(header.magic, MAGIC, sizeof MAGIC) != 0 || header.version != FORMAT_VERSION)
    return false;
  struct iovec parts[PART_COUNT];
  size_t at = sizeof header;
  for (int i = 0; i < PART_COUNT; i++) {
    if (header.sizes[i] >= size - at || bytes[at + header.sizes[i]])
      return false;
    parts[i] = (struct iovec){bytes + at, header.sizes[i] + 1};
    at += parts[i].iov_len;
  }
  *entry = (CacheEntry){.key = parts[PART_KEY].iov_base,
                        .recipe = parts[PART_RECIPE].iov_base,
                        .code = parts[PART_CODE].iov_base,
                        .code_size = header.sizes[PART_CODE],
                        .storage = bytes};
  return at == size && checksum_of(parts) == header.checksum;
}

/* With a key, takes only that key's entry. */
static bool read_entry(const Folder *folder, const char *name, const char *key, CacheEntry *entry) {
  size_t size;
  char *bytes = folder_read(folder, name, MAX_ENTRY_BYTES, &size);
  if (bytes && decode(bytes, size, entry) && (!key || !strcmp(entry->key, key)))
    return true;
  free(bytes);
  *entry = (CacheEntry){0};
  return false;
}

bool cache_load(const Cache *cache, const char *key, CacheEntry *entry) {
  Folder folder;
  char name[FILE_NAME_SIZE];
  file_name_of(key, ENTRY_SUFFIX, name);
  folder_open(cache->folder, false, &folder, NULL);
  bool found = read_entry(&folder, name, key, entry);
  if (found) /* the time of last change serves as the time of last use, as many disks keep no other */
    utimensat(folder.descriptor, name, NULL, 0);
  folder_close(&folder);
  return found;
}

/* ---- The whole folder ---- */

typedef struct {
  CacheListing *entries; /* the most recently used first */
  size_t count;
} Inventory;

/* The folder may be one that holds a user's other files too. */
static bool is_ours(const char *name, const char *suffix) {
  return strspn(name, "0123456789abcdef") == HASH_DIGITS && !strcmp(name + HASH_DIGITS, suffix);
}

static int newest_first(const void *left, const void *right) {
  struct timespec a = ((const CacheListing *)left)->last_used, b = ((const CacheListing *)right)->last_used;
  return a.tv_sec != b.tv_sec ? (a.tv_sec < b.tv_sec ? 1 : -1) : (int)(b.tv_nsec - a.tv_nsec);
}

/* Also removes the temporary files that killed writers left long ago. */
static attnc_status take_inventory(const Folder *folder, Inventory *inventory, attnc_error *error) {
  *inventory = (Inventory){0};
  if (folder->descriptor < 0)
    return ATTNC_OK;
  struct dirent **names;
  int count = scandirat(folder->descriptor, ".", &names, NULL, NULL);
  if (count < 0)
    return fail(error, ATTNC_IO_FAILED, "cannot list %s: %m", folder->path);
  inventory->entries = calloc(count + 1, sizeof(CacheListing));
  for (int i = 0; i < count; i++) {
    const char *name = names[i]->d_name;
    bool is_entry = is_ours(name, ENTRY_SUFFIX);
    struct stat status;
    if ((is_entry || is_ours(name, TEMPORARY_SUFFIX)) && fstatat(folder->descriptor, name, &status, 0) == 0) {
      if (is_entry && inventory->entries) {
        CacheListing *listing = &inventory->entries[inventory->count++];
        *listing = (CacheListing){.bytes = status.st_size, .last_used = status.st_mtim};
        memcpy(listing->file, name, HASH_DIGITS + sizeof ENTRY_SUFFIX);
      } else if (!is_entry && status.st_mtime < time(NULL) - ABANDONED_SECONDS) {
        unlinkat(folder->descriptor, name, 0);
      }
    }
    free(names[i]);
  }
  free((void *)names);
  if (!inventory->entries)
    return out_of_memory(error);
  qsort(inventory->entries, inventory->count, sizeof(CacheListing), newest_first);
  return ATTNC_OK;
}

static void trim(const Folder *folder, int64_t max_bytes) {
  Inventory inventory;
  take_inventory(folder, &inventory, NULL);
  int64_t total = 0;
  for (size_t i = 0; i < inventory.count; i++) {
    total += inventory.entries[i].bytes;
    if (total > max_bytes)
      unlinkat(folder->descriptor, inventory.entries[i].file, 0);
  }
  free(inventory.entries);
}

attnc_status cache_store(const Cache *cache, const CacheEntry *entry, attnc_error *error) {
  Header header = {MAGIC, FORMAT_VERSION, {entry->code_size, strlen(entry->recipe), strlen(entry->key)}};
  const char *contents[] = {entry->code, entry->recipe, entry->key};
  struct iovec parts[1 + PART_COUNT] = {{&header, sizeof header}};
  int64_t size = sizeof header;
  for (int i = 0; i < PART_COUNT; i++) {
    parts[1 + i] = (struct iovec){(void *)contents[i], header.sizes[i] + 1};
    size += (int64_t)parts[1 + i].iov_len;
  }
  if (size > cache->max_bytes)
    return fail(error, ATTNC_IO_FAILED, "the entry is larger than ATTNC_CACHE_MAX_MB allows");
  header.checksum = checksum_of(parts + 1);
  Folder folder;
  TRY(folder_open(cache->folder, true, &folder, error));
  char name[FILE_NAME_SIZE];
  file_name_of(entry->key, ENTRY_SUFFIX, name);
  trim(&folder, cache->max_bytes - size);
  attnc_status status = folder_publish(&folder, name, parts, COUNT_OF(parts), false, error);
  folder_close(&folder);
  return status;
}

attnc_status cache_list(const Cache *cache, void (*visit)(const CacheListing *listing, void *user), void *user,
                        attnc_error *error) {
  Folder folder;
  TRY(folder_open(cache->folder, false, &folder, error));
  Inventory inventory;
  attnc_status status = take_inventory(&folder, &inventory, error);
  for (size_t i = 0; i < inventory.count; i++) {
    CacheEntry entry;
    read_entry(&folder, inventory.entries[i].file, NULL, &entry);
    inventory.entries[i].key = entry.key;
    visit(&inventory.entries[i], user);
    free(entry.storage);
  }
  free(inventory.entries);
  folder_close(&folder);
  return status;
}

attnc_status cache_clear(const Cache *cache, int *removed, int64_t *bytes, attnc_error *error) {
  *removed = 0;
  *bytes = 0;
  Folder folder;
  TRY(folder_open(cache->folder, false, &folder, error));
  Inventory inventory;
  attnc_status status = take_inventory(&folder, &inventory, error);
  for (size_t i = 0; i < inventory.count; i++) {
    const CacheListing *listing = &inventory.entries[i];
    if (unlinkat(folder.descriptor, listing->file, 0) == 0) {
      ++*removed;
      *bytes += listing->bytes;
    } else if (errno != ENOENT) {
      status = fail(error, ATTNC_IO_FAILED, "cannot remove %s/%s: %m", folder.path, listing->file);
    }
  }
  free(inventory.entries);
  folder_close(&folder);
  return status;
}
