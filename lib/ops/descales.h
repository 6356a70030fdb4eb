/* The descales of attention's quantised tensors: their shapes, and what may go with them. */
#ifndef ATTNC_LIB_OPS_DESCALES_H
#define ATTNC_LIB_OPS_DESCALES_H

#include "lib/ops/op.h"

/* The least descale of v whose weights keep their precision. Its inverse must stay finite in a sum. */
#define LEAST_DESCALE 0x1p-60

/* What one descale covers. */
typedef enum { PER_SEQUENCE, PER_PAGE, PER_TOKEN, PER_BLOCK, DESCALE_KINDS } DescaleKind;

/* That of q, k or v, by its letter, or NULL. */
const TensorSpec *descale_of(const Problem *problem, char side, DescaleKind *kind);

/* It continues attention's table. */
extern const TensorRow descale_rows[];

attnc_status resolve_descales(const Request *request, Problem *problem, attnc_error *error);
void append_descales_key(const Problem *problem, Text *key);

#endif
