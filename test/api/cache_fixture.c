#include "test/api/cache_fixture.h"

#include "runtime/storage/folder.h"

#include <stdlib.h>
#include <string.h>

Cache cache;
static const char code[] = "machine\0code";

int cache_setup(void **state) { return scratch_setup(state) || cache_locate(NULL, &cache, NULL); }

attnc_status store(const char *key) {
  return cache_store(&cache, &(CacheEntry){key, "recipe", code, sizeof code - 1}, &error);
}

bool hits(const char *key) {
  CacheEntry entry;
  if (cache_load(&cache, key, &entry, NULL) != ATTNC_OK || !entry.storage)
    return false;
  if (entry.code_size != sizeof code - 1 || memcmp(entry.code, code, sizeof code) != 0 ||
      strcmp(entry.recipe, "recipe") != 0)
    abort();
  free(entry.storage);
  return true;
}

const char *path_of(const char *key, const char *suffix) {
  static char path[256];
  char name[FILE_NAME_SIZE];
  file_name_of(key, suffix, name);
  snprintf(path, sizeof path, "%s/%s", cache_folder, name);
  return path;
}

const char *located(const char *folder) {
  assert_ok(cache_locate(folder, &cache, &error));
  return cache.folder;
}
