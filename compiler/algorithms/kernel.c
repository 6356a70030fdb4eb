/* How a kernel reaches the values of the graph that it comes from. */
#include "compiler/algorithms/algorithms.h"

Op begin_kernel(Builder *b, Op op, const char *name, const char *const grid[3], Map *scalars) {
  Op module = mlirOperationGetParentOperation(mlirOperationGetParentOperation(op));
  Op kernel = t_kernel(b, module, name, grid, text_attribute(op, "schedule"));
  FOR_EACH_OP(node, mlirOperationGetBlock(op)) {
    if (op_is(node, "attn.scalar"))
      map_value(b, scalars, result(node, 0), t_param(b, type_of(result(node, 0)), text_attribute(node, "formula")));
    else if (op_is(node, "arith.constant"))
      map_value(b, scalars, result(node, 0), ir_constant(b, type_of(result(node, 0)), attribute(node, "value")));
  }
  Ops reads = ir_find(b, op, "attn.read");
  for (int i = 0; i < reads.count; i++)
    if (!map_get(scalars, operand(reads.at[i], 0).ptr))
      map_value(b, scalars, operand(reads.at[i], 0), tensor_of(b, operand(reads.at[i], 0)));
  return kernel;
}

static Op naming_op(Builder *b, Val value) {
  if (op_is(definition(value), "attn.input"))
    return definition(value);
  for (MlirOpOperand use = mlirValueGetFirstUse(value); use.ptr; use = mlirOpOperandGetNextUse(use))
    if (op_is(mlirOpOperandGetOwner(use), "attn.output"))
      return mlirOpOperandGetOwner(use);
  ir_fail(b, "a value of the graph is neither an input nor an output");
}

const char *tensor_name(Builder *b, Val value) { return text_attribute(naming_op(b, value), "name"); }
Val tensor_of(Builder *b, Val value) { return t_tensor(b, naming_op(b, value), value); }
