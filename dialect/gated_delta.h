/* The operands and results of attn.gated_delta and attn.delta_scan. */
#ifndef ATTNC_DIALECT_GATED_DELTA_H
#define ATTNC_DIALECT_GATED_DELTA_H

#include "dialect/query.h"

typedef enum {
  DELTA_K,
  DELTA_V,
  DELTA_G,
  DELTA_CU_SEQLENS,
  DELTA_STATE,
  DELTA_SLOTS,
  DELTA_WRITE_SLOTS,
  DELTA_FROM_ZERO,
  DELTA_PAD_SLOT,
  DELTA_Q, /* of attn.gated_delta, as are those after it */
  DELTA_BETA,
  DELTA_SCALE,
  DELTA_A_LOG,
  DELTA_DT_BIAS,
  DELTA_OPERANDS,
  DELTA_W = DELTA_Q, /* of attn.delta_scan */
} DeltaOperand;

enum { DELTA_OUT, DELTA_FINAL_STATE, DELTA_SNAPSHOTS };

/* Null if the op has none. */
static inline Val delta_operand(Op op, DeltaOperand role) {
  MlirAttribute present = attribute(op, "operandSegmentSizes");
  if (role >= mlirDenseArrayGetNumElements(present) || !mlirDenseI32ArrayGetElement(present, role))
    return (Val){0};
  int index = 0;
  for (int i = 0; i < (int)role; i++)
    index += mlirDenseI32ArrayGetElement(present, i);
  return operand(op, index);
}

static inline bool is_delta_op(Op op) { return op_is(op, "attn.gated_delta") || op_is(op, "attn.delta_scan"); }

#endif
