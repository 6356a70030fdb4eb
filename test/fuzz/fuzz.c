#include "test/fuzz/fuzz.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

void broken_promise(const char *condition, const char *file, int line) {
  fprintf(stderr, "%s:%d: %s does not hold\n", file, line, condition);
  abort();
}

bool accepted(attnc_status status, const attnc_error *error) {
  REQUIRE(status == ATTNC_OK || (error->status == status && *error->message));
  return status == ATTNC_OK;
}

char *take_text(Bytes *rest) {
  char *text = strndup(rest->size ? rest->data : "", rest->size);
  REQUIRE(text);
  size_t used = strlen(text) + (strlen(text) < rest->size);
  *rest = (Bytes){(const char *)rest->data + used, rest->size - used};
  return text;
}

attnc_options *take_options(Bytes *rest) {
  attnc_options *options;
  REQUIRE(attnc_options_create(&options, NULL) == ATTNC_OK);
  char *text = take_text(rest);
  attnc_status status = attnc_options_parse(options, text, strlen(text), NULL, NULL);
  free(text);
  if (status == ATTNC_OK)
    return options;
  attnc_options_destroy(options);
  return NULL;
}

const char *file_of(const Bytes *pieces, int count) {
  static int file = -1;
  static char path[32];
  if (file < 0) {
    file = memfd_create("input", 0);
    snprintf(path, sizeof path, "/proc/self/fd/%d", file);
  }
  REQUIRE(file >= 0 && ftruncate(file, 0) == 0 && lseek(file, 0, SEEK_SET) == 0);
  for (int i = 0; i < count; i++)
    REQUIRE(write(file, pieces[i].data, pieces[i].size) == (ssize_t)pieces[i].size);
  return path;
}
