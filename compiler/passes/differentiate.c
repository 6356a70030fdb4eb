/* Replaces a graph that asks for gradients by its backward graph. What the forward graph stored is read back. */
#include "compiler/ir/derivative.h"
#include "compiler/passes/passes.h"
#include "dialect/dialects.h"

enum { MOST_OPERANDS = 24 };

typedef struct {
  Builder *b;
  Op request;
  Map seeds;  /* output -> its gradient */
  Map wanted; /* input -> the request's result */
} Derivation;

static void answer(const Derivation *d, Val input, Val gradient) {
  if (!map_get(&d->wanted, input.ptr))
    ir_fail(d->b, "attention gives the gradients of q, k and v together");
  mlirValueReplaceAllUsesOfWith(mapped(&d->wanted, input), gradient);
}

/* Turns the attn.output of a forward value into an input. */
static Val read_back(Builder *b, Val value) {
  for (MlirOpOperand use = mlirValueGetFirstUse(value); use.ptr; use = mlirOpOperandGetNextUse(use)) {
    Op output = mlirOpOperandGetOwner(use);
    if (!op_is(output, "attn.output"))
      continue;
    Val input = VAL(b, "attn.input", type_of(value),
                    ATTRS({"name", attribute(output, "name")}, {"aligned", attribute(output, "aligned")}));
    mlirOperationDestroy(output);
    return input;
  }
  ir_fail(b, "the way back needs attention's output and LSE, but the graph does not store both");
}

/* ---- Attention ---- */

/* The score region's read of a tensor whose gradient is wanted, or null. */
static Op find_bias(const Derivation *d, Op attention) {
  if (body(attention, SCORE_REGION).ptr)
    FOR_EACH_OP(op, body(attention, SCORE_REGION))
      if (op_is(op, "attn.read") && map_get(&d->wanted, operand(op, 0).ptr))
        return op;
  return (Op){0};
}

static void differentiate_score(Builder *b, MlirBlock score, Op bias) {
  Op yield = mlirBlockGetTerminator(score);
  Place outside = ir_before(b, yield);
  Val values[3] = {operand(yield, 0)};
  values[1] = ir_derivative(b, values[0], argument(score, PAIR_SCORE));
  if (bias.ptr)
    values[2] = ir_derivative(b, values[0], result(bias, 0));
  mlirOperationSetOperands(yield, bias.ptr ? 3 : 2, values);
  b->place = outside;
}

typedef struct {
  Val values[MOST_OPERANDS];
  const char *names[MOST_OPERANDS];
  int count;
} Named;

static void add_named(Named *list, const char *name, Val value) {
  list->names[list->count] = name;
  list->values[list->count] = value;
  list->count += value.ptr != NULL;
}

static void differentiate_attention(const Derivation *d, Op attention) {
  Builder *b = d->b;
  Named in = {0}, of = {0};
  for (int i = 0; i < operand_count(attention); i++)
    add_named(&in, i < 4 ? NULL : list_text(attention, "roles", i - 4), operand(attention, i));
  add_named(&in, "out", read_back(b, result(attention, 0)));
  add_named(&in, "lse", read_back(b, result(attention, 1)));
  add_named(&in, "dout", (Val){map_get(&d->seeds, result(attention, 0).ptr)});
  add_named(&in, "dlse", (Val){map_get(&d->seeds, result(attention, 1).ptr)});

  Op bias = find_bias(d, attention);
  Val sinks = extra_operand(attention, "sinks");
  for (int i = 0; i < 3; i++)
    add_named(&of, NULL, operand(attention, i));
  if (bias.ptr)
    add_named(&of, "bias", operand(bias, 0));
  if (sinks.ptr && map_get(&d->wanted, sinks.ptr))
    add_named(&of, "sinks", sinks);
  Type types[MOST_OPERANDS];
  for (int i = 0; i < of.count; i++)
    types[i] = type_of(mapped(&d->wanted, of.values[i]));

  Op grad =
      OP(b, "attn.attention_grad", .in = in.values, .in_count = in.count, .out = types, .out_count = of.count,
         .regions = region_count(attention),
         ATTRS({"roles", attr_texts(b, in.names + 4, in.count - 4)},
               {"also", of.count > 3 ? attr_texts(b, of.names + 3, of.count - 3) : (MlirAttribute){0}},
               {"deterministic", attribute(d->request, "deterministic")}, {"group", attribute(attention, "group")},
               {"rounding", attribute(attention, "rounding")}, {"dropout", attribute(attention, "dropout")},
               {"reuse_lists", attribute(attention, "reuse_lists")}));
  for (int i = 0; i < region_count(attention); i++)
    mlirRegionTakeBody(mlirOperationGetRegion(grad, i), mlirOperationGetRegion(attention, i));
  if (body(grad, SCORE_REGION).ptr)
    differentiate_score(b, body(grad, SCORE_REGION), bias);
  for (int i = 0; i < of.count; i++)
    answer(d, of.values[i], result(grad, i));
}

/* ---- The pass ---- */

static void differentiate(Builder *b, Op request) {
  Derivation d = {b, request};
  int seeded = operand_count(request) - result_count(request);
  for (int i = 0; i < seeded; i += 2)
    map_value(b, &d.seeds, operand(request, i), operand(request, i + 1));
  for (int i = 0; i < result_count(request); i++)
    map_value(b, &d.wanted, operand(request, seeded + i), result(request, i));
  Op attention = definition(operand(request, 0));
  if (!op_is(attention, "attn.attention"))
    ir_fail(b, "only attention has gradients");
  ir_enter(b, mlirOperationGetBlock(request));
  ir_before(b, request);
  differentiate_attention(&d, attention);
  for (int i = 0; i < result_count(request); i++)
    if (is_used(result(request, i)))
      ir_fail(b, "the gradient of %s is not offered", text_attribute(definition(operand(request, seeded + i)), "name"));
  mlirOperationDestroy(request);
  mlirOperationDestroy(attention);
}

void differentiate_graphs(Builder *b, Op module) {
  Ops requests = ir_find(b, module, "attn.gradients");
  for (int i = 0; i < requests.count; i++)
    differentiate(b, requests.at[i]);
}
