// A kernel's entry in a code object's MessagePack note.
#ifndef SIM_METADATA_H
#define SIM_METADATA_H

#include <stdbool.h>
#include <stddef.h>

#ifdef __cplusplus
extern "C" {
#endif

#define MAX_ARGUMENTS 256

typedef struct {
  char kind[40]; // "by_value", "global_buffer", "hidden_block_count_x", ...
  unsigned offset, size;
} Argument;

typedef struct {
  unsigned argument_bytes, max_threads, sgprs, vgprs, agprs, spilled_sgprs, spilled_vgprs;
  unsigned argument_count;
  Argument arguments[MAX_ARGUMENTS];
} Metadata;

// False if the note is damaged or has no kernel whose descriptor is `symbol`.
bool metadata_read(const char *note, size_t size, const char *symbol, Metadata *metadata);

#ifdef __cplusplus
}
#endif

#endif
