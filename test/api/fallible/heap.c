#include "test/api/fallible/heap.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

bool (*allocation_fails)(void);

// NOLINTBEGIN(bugprone-reserved-identifier, bugprone-macro-parentheses)
#define WRAP(type, failure, name, parameters, arguments)                                                               \
  __attribute__((visibility("default"))) type __wrap_##name parameters {                                               \
    return allocation_fails && allocation_fails() ? failure : name arguments;                                          \
  }

WRAP(void *, NULL, malloc, (size_t size), (size))
WRAP(void *, NULL, calloc, (size_t count, size_t size), (count, size))
WRAP(void *, NULL, realloc, (void *block, size_t size), (block, size))
WRAP(void *, NULL, reallocarray, (void *block, size_t count, size_t size), (block, count, size))
WRAP(void *, NULL, aligned_alloc, (size_t alignment, size_t size), (alignment, size))
WRAP(char *, NULL, strdup, (const char *text), (text))
WRAP(char *, NULL, strndup, (const char *text, size_t size), (text, size))
WRAP(FILE *, NULL, open_memstream, (char **text, size_t *size), (text, size))
WRAP(void *, MAP_FAILED, mmap, (void *at, size_t size, int access, int flags, int file, off_t offset),
     (at, size, access, flags, file, offset))
// NOLINTEND(bugprone-reserved-identifier, bugprone-macro-parentheses)
