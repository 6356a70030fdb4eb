/* Moves each term of a mask that bounds kv_idx, such as `kv_idx <= q_idx + 5`, into the op's span. Blocks outside the
 * span are then never loaded, and blocks inside it need no masking. */
#include "compiler/ir/scalar.h"
#include "compiler/passes/passes.h"
#include "dialect/dialects.h"

/* A value as q x q_idx + kv x kv_idx + a part that depends on neither. */
typedef struct {
  bool known;
  int64_t q, kv;
} Slopes;

static Slopes combine(Slopes x, int64_t factor, Slopes y) {
  return (Slopes){x.known && y.known, x.q + factor * y.q, x.kv + factor * y.kv};
}

static Slopes slopes_of(MlirBlock pair, Val value) {
  Op op = definition(value);
  if (!op.ptr)
    return (Slopes){true, same(value, argument(pair, PAIR_Q_IDX)), same(value, argument(pair, PAIR_KV_IDX))};
  if (op_is(op, "arith.addi") || op_is(op, "arith.subi"))
    return combine(slopes_of(pair, operand(op, 0)), op_is(op, "arith.addi") ? 1 : -1, slopes_of(pair, operand(op, 1)));
  Slopes flat = {region_count(op) == 0};
  for (int i = 0; i < operand_count(op); i++) {
    Slopes part = slopes_of(pair, operand(op, i));
    flat.known &= part.known && !part.q && !part.kv;
  }
  return flat;
}

typedef struct {
  Builder *b;
  MlirBlock mask, span;
  Map at_first_key; /* the mask's values where kv_idx is 0, computed in the span */
  Val begin, end;
} Analysis;

/* Narrows the span by a comparison, if it is a bound on kv_idx that never falls as q_idx grows. */
static bool take_bound(Analysis *analysis, Op compare) {
  Builder *b = analysis->b;
  Comparison comparison = (Comparison)int_attribute(compare, "predicate");
  Val left = operand(compare, 0), right = operand(compare, 1);
  Slopes gap = combine(slopes_of(analysis->mask, left), -1, slopes_of(analysis->mask, right));
  if (!gap.known || (gap.kv != 1 && gap.kv != -1) || gap.q * gap.kv > 0 || comparison == CMP_NE || comparison > CMP_GE)
    return false;
  if (gap.kv < 0) {
    static const Comparison mirrored[] = {[CMP_LT] = CMP_GT, [CMP_LE] = CMP_GE, [CMP_GT] = CMP_LT, [CMP_GE] = CMP_LE};
    comparison = mirrored[comparison];
    left = operand(compare, 1);
    right = operand(compare, 0);
  }
  Val bound = ir_sub(b, mapped(&analysis->at_first_key, right), mapped(&analysis->at_first_key, left));
  if (comparison != CMP_GT && comparison != CMP_GE)
    analysis->end = ir_min(b, analysis->end, ir_plus(b, bound, comparison != CMP_LT));
  if (comparison != CMP_LT && comparison != CMP_LE)
    analysis->begin = ir_max(b, analysis->begin, ir_plus(b, bound, comparison == CMP_GT));
  return true;
}

/* Gives what is left of the condition. */
static Val take_bounds(Analysis *analysis, Val condition) {
  Builder *b = analysis->b;
  Op op = definition(condition);
  if (op_is(op, "arith.andi")) {
    Val left = take_bounds(analysis, operand(op, 0)), right = take_bounds(analysis, operand(op, 1));
    Place in_span = ir_before(b, mlirBlockGetTerminator(analysis->mask));
    Val rest = ir_and(b, left, right);
    b->place = in_span;
    return rest;
  }
  return op_is(op, "arith.cmpi") && take_bound(analysis, op) ? ir_bool(b, true) : condition;
}

static void analyse(Builder *b, Op attention) {
  Analysis analysis = {b, body(attention, 0)};
  analysis.span = ir_add_block(b, attention, 1, LIST(Type, b->i32, b->i32, b->i32, b->i32, b->i32, b->i32));
  ir_enter(b, mlirOperationGetBlock(attention));
  ir_at_end(b, analysis.span);
  analysis.begin = ir_i32(b, 0);
  analysis.end = argument(analysis.span, PAIR_KV_LEN);
  for (int i = 0; i < PAIR_ARGUMENTS; i++)
    map_value(b, &analysis.at_first_key, argument(analysis.mask, i),
              i == PAIR_KV_IDX ? ir_i32(b, 0) : argument(analysis.span, i));
  Op yield = mlirBlockGetTerminator(analysis.mask);
  FOR_EACH_OP(op, analysis.mask)
    if (op.ptr != yield.ptr)
      ir_clone(b, op, &analysis.at_first_key);

  Val rest = take_bounds(&analysis, operand(yield, 0));
  OP(b, "attn.yield", IN(analysis.begin, analysis.end));
  ir_erase_unused(b, analysis.span);
  mlirOperationSetOperand(yield, 0, rest);
  ir_erase_unused(b, analysis.mask);
  int64_t always;
  if (ir_known(rest, &always) && always) {
    mlirBlockDetach(analysis.mask);
    mlirBlockDestroy(analysis.mask);
  }
}

void analyse_masks(Builder *b, Op module) {
  Ops attentions = ir_find(b, module, "attn.attention");
  for (int i = 0; i < attentions.count; i++)
    if (body(attentions.at[i], 0).ptr && !body(attentions.at[i], 1).ptr)
      analyse(b, attentions.at[i]);
}
