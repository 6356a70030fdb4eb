/* Replaces each graph by the kernels of its ops' algorithms. */
#include "compiler/algorithms/algorithms.h"
#include "compiler/passes/passes.h"

void attn_to_tile(Builder *b, Op module) {
  Ops graphs = ir_find(b, module, "attn.graph");
  for (int i = 0; i < graphs.count; i++) {
    FOR_EACH_OP(op, body(graphs.at[i], 0))
      if (op_is(op, "attn.attention"))
        build_forward(b, module, op);
    mlirOperationDestroy(graphs.at[i]);
  }
}
