/* Stands in for libFuzzer in an ordinary build: gives each file on the command line to the target. */
#include "test/fuzz/fuzz.h"

#include <stdio.h>
#include <stdlib.h>

int main(int count, char **paths) {
  for (int i = 1; i < count; i++) {
    char *data;
    size_t size;
    fprintf(stderr, "%s\n", paths[i]);
    REQUIRE(read_file(paths[i], 1 << 20, &data, &size, NULL) == ATTNC_OK);
    LLVMFuzzerTestOneInput((const uint8_t *)data, size);
    free(data);
  }
  return 0;
}
