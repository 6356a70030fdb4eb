#include "runtime/bundle.h"

#include "lib/error.h"

#define XXH_INLINE_ALL
#include <xxhash.h>

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define MAGIC "attnc-bundle"

enum { FORMAT_VERSION = 1, MAX_BUNDLE_BYTES = 1 << 30 };

bool is_bundle(const void *bytes, size_t size) { return size >= sizeof MAGIC && !memcmp(bytes, MAGIC, sizeof MAGIC); }

BundleHeader bundle_header(const Bundle *bundle) {
  return (BundleHeader){MAGIC, FORMAT_VERSION, bundle->size, XXH3_64bits(bundle->bytes, bundle->size)};
}

bool bundle_next(const Bundle *bundle, size_t *offset, BundleEntry *entry) {
  if (bundle->size - *offset < sizeof entry->sizes)
    return false;
  memcpy(entry->sizes, bundle->bytes + *offset, sizeof entry->sizes);
  size_t at = *offset + sizeof entry->sizes;
  for (int i = 0; i < BUNDLE_PARTS; i++) {
    if (entry->sizes[i] >= bundle->size - at || bundle->bytes[at + entry->sizes[i]])
      return false;
    entry->parts[i] = bundle->bytes + at;
    at += entry->sizes[i] + 1;
  }
  *offset = at;
  return true;
}

/* Makes room after the entries, without counting it. */
static attnc_status reserve(Bundle *bundle, size_t more, attnc_error *error) {
  if (more > MAX_BUNDLE_BYTES - bundle->size)
    return fail(error, ATTNC_UNSUPPORTED, "bundles may hold at most %d MiB together", MAX_BUNDLE_BYTES >> 20);
  char *bytes = realloc(bundle->bytes, bundle->size + more + 1);
  if (!bytes)
    return out_of_memory(error);
  bundle->bytes = bytes;
  return ATTNC_OK;
}

/* ---- Files ---- */

static attnc_status read_header(int file, const char *path, BundleHeader *header, attnc_error *error) {
  struct stat status;
  ssize_t size = fstat(file, &status) == 0 ? TEMP_FAILURE_RETRY(read(file, header, sizeof *header)) : -1;
  if (size < 0)
    return fail(error, ATTNC_IO_FAILED, "cannot read the bundle %s: %m", path);
  if (size < (ssize_t)sizeof *header || !is_bundle(header, size))
    return fail(error, ATTNC_INVALID, "%s is not a bundle; `attnc compile --emit bundle` makes one", path);
  if (header->version != FORMAT_VERSION)
    return fail(error, ATTNC_UNSUPPORTED, "the bundle %s is of format %u, but this attnc (%s) reads only format %d",
                path, header->version, attnc_version(), FORMAT_VERSION);
  if (header->size != (uint64_t)(status.st_size - size))
    return fail(error, ATTNC_INVALID, "the bundle %s is damaged: it has %jd bytes, but should have %" PRIu64, path,
                (intmax_t)status.st_size, header->size + size);
  return ATTNC_OK;
}

static attnc_status read_entries(Bundle *bundle, int file, const char *path, attnc_error *error) {
  BundleHeader header;
  TRY(read_header(file, path, &header, error));
  TRY(reserve(bundle, header.size, error));
  Bundle added = {bundle->bytes + bundle->size};
  for (ssize_t got = 1; got && added.size < header.size; added.size += got) {
    got = TEMP_FAILURE_RETRY(read(file, added.bytes + added.size, header.size - added.size));
    if (got < 0)
      return fail(error, ATTNC_IO_FAILED, "cannot read the bundle %s: %m", path);
  }
  size_t offset = 0;
  for (BundleEntry entry; bundle_next(&added, &offset, &entry);)
    continue;
  BundleHeader expected = bundle_header(&added);
  if (offset != added.size || memcmp(&header, &expected, sizeof header) != 0)
    return fail(error, ATTNC_INVALID, "the bundle %s is damaged: its contents do not match its header", path);
  bundle->size += added.size;
  return ATTNC_OK;
}

attnc_status bundle_read(Bundle *bundle, const char *path, attnc_error *error) {
  int file = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  if (file < 0)
    return fail(error, ATTNC_IO_FAILED, "cannot open the bundle %s: %m", path);
  attnc_status status = read_entries(bundle, file, path, error);
  close(file);
  return status;
}

/* ---- Entries by problem ---- */

typedef struct {
  Text problem, key;
} Keys;

static attnc_status write_keys(const Problem *problem, Keys *keys, attnc_error *error) {
  Problem unhinted = *problem;
  unhinted.size_class = SIZE_LONG;
  *keys = (Keys){0};
  problem_key(&unhinted, &keys->problem);
  problem_key(problem, &keys->key);
  return keys->problem.failed || keys->key.failed ? out_of_memory(error) : ATTNC_OK;
}

static void free_keys(const Keys *keys) {
  free(keys->problem.data);
  free(keys->key.data);
}

static attnc_status append(Bundle *bundle, BundleEntry entry, attnc_error *error) {
  size_t size = sizeof entry.sizes;
  for (int i = 0; i < BUNDLE_PARTS; i++) {
    entry.sizes[i] = i == BUNDLE_CODE ? entry.sizes[i] : strlen(entry.parts[i]);
    size += entry.sizes[i] + 1;
  }
  TRY(reserve(bundle, size, error));
  char *at = mempcpy(bundle->bytes + bundle->size, entry.sizes, sizeof entry.sizes);
  for (int i = 0; i < BUNDLE_PARTS; i++) {
    at = mempcpy(at, entry.parts[i], entry.sizes[i]);
    *at++ = '\0';
  }
  bundle->size += size;
  return ATTNC_OK;
}

attnc_status bundle_add(Bundle *bundle, const Problem *problem, const char *target, const char *recipe,
                        const char *code, size_t code_size, attnc_error *error) {
  Keys keys;
  attnc_status status = write_keys(problem, &keys, error);
  BundleEntry entry = {{target, keys.problem.data, keys.key.data, recipe, code}, {[BUNDLE_CODE] = code_size}};
  if (status == ATTNC_OK)
    status = append(bundle, entry, error);
  free_keys(&keys);
  return status;
}

attnc_status bundle_find(const Bundle *bundle, const Problem *problem, const char *target, BundleMatch *match,
                         BundleEntry *entry, attnc_error *error) {
  *match = BUNDLE_LACKS;
  if (!bundle->size)
    return ATTNC_OK;
  Keys keys;
  attnc_status status = write_keys(problem, &keys, error);
  size_t offset = 0;
  for (BundleEntry next; status == ATTNC_OK && bundle_next(bundle, &offset, &next);) {
    if (strcmp(next.parts[BUNDLE_TARGET], target) != 0 || strcmp(next.parts[BUNDLE_PROBLEM], keys.problem.data) != 0)
      continue;
    BundleMatch fit = strcmp(next.parts[BUNDLE_KEY], keys.key.data) == 0 ? BUNDLE_EXACT : BUNDLE_OTHER_CLASS;
    if (fit > *match) {
      *match = fit;
      *entry = next;
    }
  }
  free_keys(&keys);
  return status;
}
