/* What MLIR, LLVM and LLD offer only to C++. */
#ifndef ATTNC_COMPILER_DRIVER_GLUE_H
#define ATTNC_COMPILER_DRIVER_GLUE_H

#include "mlir-c/Pass.h"

#ifdef __cplusplus
extern "C" {
#endif

void glue_register_pass(MlirPass (*create)(const void *), const void *data);
void glue_register_upstream_passes(void);
void glue_register_translations(MlirDialectRegistry registry);

/* Makes every later code generation for AMD add the wait states that LLVM misses. */
void glue_register_wait_states(void);

typedef struct {
  const char *object;
  size_t size;
  bool (*keep)(const char *linked, size_t size, void *user);
  void *user;
  bool kept;         /* what `keep` returned */
  char message[512]; /* what the linker said */
} LinkJob;

/* Turns an ELF object into a shared one, one call at a time. It touches no file. */
bool glue_link(LinkJob *job);

#ifdef __cplusplus
}
#endif

#endif
