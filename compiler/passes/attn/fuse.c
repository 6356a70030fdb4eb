/* Decides which kernel runs each row op. A query is read once and an output written once, so their row ops join
 * the attention kernel. Keys and values are read again for every query tile, so theirs share one kernel before it. */
#include "compiler/passes/passes.h"
#include "dialect/rows.h"

static void fuse_row_ops(Builder *b, Val value, const char *where) {
  for (Op row_op = definition(value); is_row_op(row_op); row_op = definition(operand(row_op, 0)))
    ir_set(row_op, "fused", attr_text(b, where));
}

/* Puts one attn.materialise before `user`, for those of its operands from `first` to `last` that row ops make. */
static void materialise(Builder *b, Op user, int first, int last) {
  Val values[2];
  Type types[2];
  int count = 0;
  bool aligned = true;
  for (int i = first; i <= last; i++) {
    Val value = operand(user, i);
    if (!is_row_op(definition(value)))
      continue;
    fuse_row_ops(b, value, "rows");
    aligned &= has(definition(before_row_ops(value)), "aligned");
    types[count] = type_of(value);
    values[count++] = value;
  }
  if (!count)
    return;
  ir_before(b, user);
  Op stored = OP(b, "attn.materialise", .in = values, .in_count = count, .out = types, .out_count = count,
                 ATTRS({"aligned", attr_flag(b, aligned)}));
  for (int i = last; i >= first; i--)
    if (is_row_op(definition(operand(user, i))))
      mlirOperationSetOperand(user, i, result(stored, --count));
}

static void fuse_output(Builder *b, Op output) {
  Val value = operand(output, 0), source = before_row_ops(value);
  if (!op_is(definition(source), "attn.attention")) {
    materialise(b, output, 0, 0);
    return;
  }
  for (Op row_op = definition(value); is_row_op(row_op); row_op = definition(operand(row_op, 0)))
    if (!op_is(row_op, "attn.gate") || mlirOpOperandGetNextUse(mlirValueGetFirstUse(operand(row_op, 0))).ptr)
      ir_fail(b, "only a gate can follow attention, and nothing else may use what it gates");
  fuse_row_ops(b, value, "output");
}

void fuse_graphs(Builder *b, Op module) {
  Ops ops = ir_find(b, module, NULL);
  for (int i = 0; i < ops.count; i++) {
    Op op = ops.at[i];
    if (op_starts(op, "attn.attention")) {
      fuse_row_ops(b, operand(op, 0), "query");
      for (int j = 1; j <= 2 && has(op, "compute"); j++) /* its own kernels store them */
        fuse_row_ops(b, operand(op, j), "rows");
      if (!has(op, "compute"))
        materialise(b, op, 1, 2);
    } else if (op_is(op, "attn.append") || op_is(op, "attn.find_descale") || op_is(op, "attn.rows_grad")) {
      for (int j = 0; j < operand_count(op); j++)
        fuse_row_ops(b, operand(op, j), "rows");
    } else if (op_is(op, "attn.output")) {
      fuse_output(b, op);
    }
  }
}
