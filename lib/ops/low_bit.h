/* Attention that quantises its own factors. */
#ifndef ATTNC_LIB_OPS_LOW_BIT_H
#define ATTNC_LIB_OPS_LOW_BIT_H

#include "lib/ops/op.h"

/* Sets `compute`, once the problem has its tensors, or refuses it. */
attnc_status resolve_compute(const Request *request, Problem *problem, attnc_error *error);

#endif
