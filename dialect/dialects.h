/* The attn and tile dialects, for C. */
#ifndef ATTNC_DIALECT_DIALECTS_H
#define ATTNC_DIALECT_DIALECTS_H

#include "mlir-c/IR.h"

#ifdef __cplusplus
extern "C" {
#endif

MLIR_DECLARE_CAPI_DIALECT_REGISTRATION(Attn, attn);
MLIR_DECLARE_CAPI_DIALECT_REGISTRATION(Tile, tile);

/* The regions of attn.attention, and their arguments. The score region has one more. */
enum { MASK_REGION, SPAN_REGION, SCORE_REGION };
enum { PAIR_BATCH, PAIR_HEAD, PAIR_Q_IDX, PAIR_KV_IDX, PAIR_Q_LEN, PAIR_KV_LEN, PAIR_ARGUMENTS };
enum { PAIR_SCORE = PAIR_ARGUMENTS };

#ifdef __cplusplus
}
#endif

#endif
