/* Reading one element of a tensor. Clamping its indices needs no branch, and lets an axis of size 1 broadcast. */
#include "compiler/lanes/lowering.h"

#include "mlir-c/Dialect/LLVM.h"

#include <stdlib.h>

static Val clamped_index(Lowering *l, Op tensor, int axis, Val index) {
  Builder *b = l->b;
  int64_t known, fixed = size_of(result(tensor, 0), axis);
  if (ir_known(index, &known) && (known <= 0 || known < fixed))
    return ir_int(b, b->i64, known < 0 ? 0 : known);
  Val last = kernel_param(l, b->i32, ir_format(b, "max(%s - 1, 0)", list_text(tensor, "sizes", axis)));
  index = ir_clamp(b, index, ir_int(b, type_of(index), 0), ir_resize(b, last, type_of(index)));
  return VAL(b, "arith.extui", b->i64, IN(ir_resize(b, index, b->i32)));
}

static Val stride_bytes(Lowering *l, Op tensor, int axis) {
  int bytes = bytes_of(element_of(result(tensor, 0)));
  const char *stride = list_text(tensor, "strides", axis);
  char *end;
  int64_t fixed = strtol(stride + (strncmp(stride, "1 * ", 4) ? 0 : 4), &end, 10); /* as in a temporary */
  return *end ? kernel_param(l, l->b->i64, ir_format(l->b, "%s * %d", stride, bytes))
              : ir_int(l->b, l->b->i64, fixed * bytes);
}

void lower_element(Lowering *l, Op op) {
  Builder *b = l->b;
  Op tensor = definition(operand(op, 0));
  Type stored = element_of(operand(op, 0));
  Val address = kernel_param(l, mlirLLVMPointerTypeGet(b->context, GLOBAL_SPACE), text_attribute(tensor, "address"));
  for (int axis = 0; axis < operand_count(op) - 1; axis++) {
    Val index = clamped_index(l, tensor, axis, scalar_of(l, operand(op, 1 + axis)));
    address = ll_offset(b, address, ir_mul(b, index, stride_bytes(l, tensor, axis)));
  }
  Val value = VAL(b, "llvm.load", stored, IN(address),
                  ATTRS({"alignment", attr_i64(b, bytes_of(stored))}, {"invariant", attr_flag(b, true)}));
  if (bits_of(stored) == 8)
    value = ir_compare(b, value, CMP_NE, ir_int(b, stored, 0));
  else if (bits_of(stored) == 16)
    value = VAL(b, "llvm.fpext", b->f32, IN(value));
  set_scalar(l, result(op, 0), value);
}
