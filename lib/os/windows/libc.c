/* The functions of glibc that attnc uses and Windows lacks. */
#include <stdlib.h>
#include <string.h>

void *memmem(const void *bytes, size_t size, const void *part, size_t part_size) {
  for (const char *at = bytes; size >= part_size; at++, size--)
    if (!memcmp(at, part, part_size))
      return (void *)at;
  return NULL;
}

char *stpcpy(char *to, const char *from) {
  size_t length = strlen(from);
  return (char *)memcpy(to, from, length + 1) + length;
}

char *strndup(const char *text, size_t most) {
  size_t length = strnlen(text, most);
  char *copy = calloc(length + 1, 1);
  return copy ? memcpy(copy, text, length) : NULL;
}

char *strsep(char **rest, const char *separators) {
  char *word = *rest, *end = word ? strpbrk(word, separators) : NULL;
  if (end)
    *end = '\0';
  *rest = end ? end + 1 : NULL;
  return word;
}

void *reallocarray(void *items, size_t count, size_t size) {
  size_t bytes;
  return __builtin_mul_overflow(count, size, &bytes) ? NULL : realloc(items, bytes ? bytes : 1);
}

/* Equal items keep their order, as they do in glibc, or kernels would differ. It only sorts a lane's registers. */
void qsort_r(void *items, size_t count, size_t size, int (*compare)(const void *, const void *, void *), void *data) {
  char *first = items, moved[size];
  for (char *next = first + size; next < first + count * size; next += size) {
    char *place = next;
    while (place > first && compare(place - size, next, data) > 0)
      place -= size;
    memcpy(moved, next, size);
    memmove(place + size, place, next - place);
    memcpy(place, moved, size);
  }
}
