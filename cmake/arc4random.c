/* LLVM and libstdc++ want arc4random, which would tie a library to glibc 2.36. Ubuntu 22.04 has 2.35. */
#include <stdint.h>
#include <stdlib.h>
#include <sys/random.h>

uint32_t arc4random(void) {
  uint32_t value = 0;
  return getentropy(&value, sizeof value) == 0 ? value : (uint32_t)random(); /* only names and seeds depend on it */
}
