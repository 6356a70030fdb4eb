/* Hands the descales of attention's factors to the op itself. Those of q and k then join the softmax scale and that of
 * v the final division, so FP8 values reach the products as they are stored. */
#include "compiler/passes/passes.h"

static void fold(Builder *b, Op attention) {
  int count = operand_count(attention), role_count = has(attention, "roles") ? list_length(attention, "roles") : 0;
  Val *in = NEW(b, Val, count + 3);
  const char **roles = NEW(b, const char *, role_count + 3);
  for (int i = 0; i < count; i++)
    in[i] = operand(attention, i);
  for (int i = 0; i < role_count; i++)
    roles[i] = list_text(attention, "roles", i);
  for (int factor = 0; factor < 3; factor++) {
    Op descale = definition(in[factor]);
    if (!op_is(descale, "attn.descale"))
      continue;
    in[factor] = operand(descale, 0);
    in[count++] = operand(descale, 1);
    roles[role_count++] = ir_format(b, "%c_%sdescale", "qkv"[factor], has(descale, "per_page") ? "page_" : "");
  }
  if (count == operand_count(attention))
    return;
  mlirOperationSetOperands(attention, count, in);
  ir_set(attention, "roles", attr_texts(b, roles, role_count));
}

void fold_descales(Builder *b, Op module) {
  Ops attentions = ir_find(b, module, "attn.attention"), descales = ir_find(b, module, "attn.descale");
  for (int i = 0; i < attentions.count; i++)
    fold(b, attentions.at[i]);
  for (int i = 0; i < descales.count; i++)
    if (!is_used(result(descales.at[i], 0)))
      mlirOperationDestroy(descales.at[i]);
}
