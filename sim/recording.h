#ifndef SIM_RECORDING_H
#define SIM_RECORDING_H
#include "sim/wave.h"
struct Recording {
  int x;
};
static inline void record_step(Wave *wave) { (void)wave; }
static inline void record_lds_access(Wave *wave, const Row addresses) { (void)wave, (void)addresses; }
static inline void record_memory_access(Wave *wave, const uint64_t *addresses, const uint8_t *bytes, bool in_scratch) {
  (void)wave, (void)addresses, (void)bytes, (void)in_scratch;
}
#endif
