/* Hands the descales of attention's factors to the op itself, which applies them to scores, weights and outputs. So
 * quantised values reach the products as they are stored. */
#include "compiler/passes/passes.h"

static Role role_of(Op descale, int factor) {
  static const struct {
    Role whole, page, token, block;
  } roles[] = {
      {ROLE_Q_DESCALE, ROLE_COUNT, ROLE_Q_TOKEN_DESCALE, ROLE_Q_BLOCK_DESCALE},
      {ROLE_K_DESCALE, ROLE_K_PAGE_DESCALE, ROLE_K_TOKEN_DESCALE, ROLE_K_BLOCK_DESCALE},
      {ROLE_V_DESCALE, ROLE_V_PAGE_DESCALE, ROLE_V_TOKEN_DESCALE, ROLE_V_BLOCK_DESCALE},
  };
  return has(descale, "per_page")    ? roles[factor].page
         : has(descale, "per_token") ? roles[factor].token
         : has(descale, "per_block") ? roles[factor].block
                                     : roles[factor].whole;
}

static void fold(Builder *b, Op attention) {
  for (int factor = 0; factor < 3; factor++) {
    Op descale = definition(operand(attention, factor));
    if (!op_is(descale, "attn.descale"))
      continue;
    if (role_of(descale, factor) == ROLE_COUNT)
      ir_fail(b, "the queries lie in no pages");
    mlirOperationSetOperand(attention, factor, operand(descale, 0));
    ir_add_input(b, attention, role_of(descale, factor), operand(descale, 1));
    if (!has(descale, "per_block"))
      continue;
    const char *size = factor ? "kv_descale_block" : "q_descale_block";
    if (has(attention, size) && int_attribute(attention, size) != int_attribute(descale, "per_block"))
      ir_fail(b, "the descales of k and v need blocks of one size");
    ir_set(attention, size, attribute(descale, "per_block"));
  }
}

void fold_descales(Builder *b, Op module) {
  Ops attentions = ir_find(b, module, "attn.attention"), descales = ir_find(b, module, "attn.descale");
  for (int i = 0; i < attentions.count; i++)
    fold(b, attentions.at[i]);
  for (int i = 0; i < descales.count; i++)
    if (!is_used(result(descales.at[i], 0)))
      mlirOperationDestroy(descales.at[i]);
}
