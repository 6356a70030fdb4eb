/* The attn and tile dialects, for C. */
#ifndef ATTNC_DIALECT_DIALECTS_H
#define ATTNC_DIALECT_DIALECTS_H

#include "mlir-c/IR.h"

#ifdef __cplusplus
extern "C" {
#endif

MLIR_DECLARE_CAPI_DIALECT_REGISTRATION(Attn, attn);
MLIR_DECLARE_CAPI_DIALECT_REGISTRATION(Tile, tile);

/* The arguments of attn.attention's regions. */
enum { PAIR_BATCH, PAIR_HEAD, PAIR_Q_IDX, PAIR_KV_IDX, PAIR_Q_LEN, PAIR_KV_LEN, PAIR_ARGUMENTS };

#ifdef __cplusplus
}
#endif

#endif
