/* The simulator's loader: the ELF file, its metadata, and the decoding of each kernel. */
#include "sim/attnc_sim.h"
#include "test/fuzz/fuzz.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
  const char *report = NULL;
  REQUIRE(attnc_sim_inspect(data, size, 0, &report) != 0 || report);
  return 0;
}
