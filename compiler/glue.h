/* What MLIR, LLVM and LLD offer only to C++. */
#ifndef ATTNC_COMPILER_GLUE_H
#define ATTNC_COMPILER_GLUE_H

#include "mlir-c/Pass.h"

#ifdef __cplusplus
extern "C" {
#endif

void glue_register_pass(MlirPass (*create)(const void *), const void *data);
void glue_register_translations(MlirDialectRegistry registry);

/* Runs the ELF linker, one call at a time. On failure, `message` holds what it said. */
bool glue_link(const char *const *arguments, int count, char *message, size_t capacity);

#ifdef __cplusplus
}
#endif

#endif
