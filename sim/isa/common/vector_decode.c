// Decodes the vector ALU's instructions: their opcode, modifiers, op_sel, DPP and packed forms.
#include "sim/isa/common/syntax.h"
#include "sim/isa/common/vector.h"

#include <stdio.h>

static const Field low_half = {0, 16}, high_half = {16, 16};

// Where `lane` reads from under the instruction's DPP control: -1 for nowhere, -2 if it has no such control.
static int dpp_source(const Syntax *syntax, int lane) {
  int lanes = (int)isa_of(syntax)->lanes;
  int row = lane & ~15, column = lane & 15, left = modifier_number(syntax, "row_shl", 0);
  int right = modifier_number(syntax, "row_shr", 0), last = modifier_number(syntax, "row_bcast", 0);
  if (modifier(syntax, "quad_perm"))
    return (lane & ~3) + (int)bit_field(modifier_list(syntax, "quad_perm", 2, 0), 2 * (lane & 3), 2);
  if (left || right)
    return column + left < 16 && column >= right ? lane + left - right : -1;
  if (last)
    return lane <= last ? -1 : last == 15 ? row - 1 : 31;
  if (modifier(syntax, "row_ror"))
    return row + ((column - modifier_number(syntax, "row_ror", 0)) & 15);
  if (modifier(syntax, "dpp8"))
    return (lane & ~7) + (int)bit_field(modifier_list(syntax, "dpp8", 3, 0), 3 * (lane & 7), 3);
  if (modifier(syntax, "row_xmask"))
    return lane ^ (int)modifier_number(syntax, "row_xmask", 0);
  if (modifier(syntax, "row_share"))
    return row + modifier_number(syntax, "row_share", 0);
  if (modifier(syntax, "row_newbcast"))
    return row + modifier_number(syntax, "row_newbcast", 0);
  if (modifier(syntax, "wave_shl"))
    return lane < lanes - 1 ? lane + 1 : -1;
  if (modifier(syntax, "wave_shr"))
    return lane - 1;
  if (modifier(syntax, "wave_rol"))
    return (lane + 1) % lanes;
  if (modifier(syntax, "wave_ror"))
    return (lane + lanes - 1) % lanes;
  return modifier(syntax, "row_mirror") ? lane ^ 15 : modifier(syntax, "row_half_mirror") ? lane ^ 7 : -2;
}

static bool decode_dpp(const Syntax *syntax, Instruction *in) {
  unsigned rows = modifier_number(syntax, "row_mask", 15), banks = modifier_number(syntax, "bank_mask", 15);
  in->traits |= DPP | MERGES;
  in->zero_invalid_lanes = modifier(syntax, "bound_ctrl") || modifier(syntax, "dpp8");
  in->reads_inactive_lanes = modifier(syntax, "fi");
  EACH_LANE(lane, isa_of(syntax)->lanes) {
    in->dpp_lanes[lane] = dpp_source(syntax, (int)lane);
    in->dpp_enabled |= (uint64_t)(rows >> lane / 16 & banks >> lane / 4 % 4 & 1) << lane;
  }
  return in->dpp_lanes[0] != -2;
}

static void decode_factors(const Syntax *syntax, Instruction *in) {
  unsigned low = modifier_list(syntax, "op_sel", 1, 0), high = modifier_list(syntax, "op_sel_hi", 1, 7);
  unsigned neg_lo = modifier_list(syntax, "neg_lo", 1, 0), neg_hi = modifier_list(syntax, "neg_hi", 1, 0);
  for (unsigned i = 0; i < 2; i++)
    in->immediate |= ((low >> i & 1 ? LOW_FROM_HIGH : 0) | (high >> i & 1 ? 0 : HIGH_FROM_LOW) |
                      (neg_lo >> i & 1 ? NEGATES_LOW : 0) | (neg_hi >> i & 1 ? NEGATES_HIGH : 0))
                     << FACTOR_BITS * i;
  in->sources[2].negate |= neg_lo >> 2;
}

// Picks the halves that op_sel names, and those that the operands name themselves.
static bool decode_halves(const Syntax *syntax, const VectorOp *op, Instruction *in) {
  unsigned op_sel = modifier_list(syntax, "op_sel", 1, 0);
  unsigned op_sel_hi = modifier_list(syntax, "op_sel_hi", 1, op->traits & MIXED ? 0 : 7);
  for (int i = 0; i < in->source_count; i++) {
    Operand *source = &in->sources[i];
    source->from_half = op->traits & MIXED && op_sel_hi >> i & 1 && !source->is_real;
    if (op_sel >> i & 1 && (is_16_bit(op->sources[i]) || source->from_half))
      source->field = high_half;
  }
  if (op->traits & KEEPS_HALF || in->results[0].field.width) {
    bool high = op->traits & SHIFTS_RESULT || in->results[0].field.shift || op_sel >> in->source_count & 1;
    in->results[0].field = high ? high_half : low_half;
    in->results[0].keeps_rest = true;
    in->traits |= MERGES | (high ? SHIFTS_RESULT : 0);
  }
  unsigned neg_lo = modifier_list(syntax, "neg_lo", 1, 0), neg_hi = modifier_list(syntax, "neg_hi", 1, 0);
  if (!(op->traits & DOT) || is_16_bit(op->result))
    return !neg_lo && !neg_hi;
  decode_factors(syntax, in);
  if (op->sources[0] == H2 || op->sources[0] == B2)
    return op_sel < 4 && neg_hi < 4;
  return !op_sel && op_sel_hi == 7 && !neg_hi && neg_lo < (strstr(op->name, "_iu") ? 4 : 1);
}

// The first two bits of op_sel pick a source's byte, and the next two the result's.
static void decode_bytes(const Syntax *syntax, const VectorOp *op, Instruction *in) {
  unsigned op_sel = modifier_list(syntax, "op_sel", 1, 0);
  if (op->sources[0] == U8)
    in->sources[0].field = (Field){8 * (op_sel & 3), 8};
  if (op->result != U8)
    return;
  in->results[0].field = (Field){8 * (op_sel >> 2), 8};
  in->results[0].keeps_rest = true;
  in->traits |= MERGES | SHIFTS_RESULT; // LLVM leaves the same gap after the lowest byte as after the others
}

// The low or the high one of an operand's two values.
static Operand half_of(Operand operand, ValueType type, bool high) {
  if (is_16_bit(type)) {
    operand.field = high ? high_half : (Field){0};
  } else if (operand.count == 2) {
    operand.first += high;
    operand.count = 1;
  } else if (high) {
    operand = (Operand){.kind = OPERAND_CONSTANT, .value = operand.value >> 32};
  }
  return operand;
}

// A packed instruction is the same operation twice. v_pk_mov_b32 alone gives each operation a source of its own.
static void decode_packed(const Syntax *syntax, const VectorOp *op, Instruction *in) {
  unsigned picks[2] = {modifier_list(syntax, "op_sel", 1, 0), modifier_list(syntax, "op_sel_hi", 1, 7)};
  unsigned negated[2] = {modifier_list(syntax, "neg_lo", 1, 0), modifier_list(syntax, "neg_hi", 1, 0)};
  in->run = run_dual;
  in->traits |= DUAL;
  for (unsigned half = 0; half < 2; half++) {
    Instruction *operation = &in->operations[half];
    *operation = (Instruction){.opcode = op, .clamp = in->clamp};
    add_result(operation, half_of(in->results[0], op->result, half));
    operation->results[0].keeps_rest = half;
    if (!strcmp(syntax->name, "v_pk_mov_b32")) {
      add_source(operation, half_of(in->sources[half], U32, picks[0] >> half & 1));
      continue;
    }
    for (int i = 0; i < in->source_count; i++) {
      add_source(operation, half_of(in->sources[i], op->result, picks[half] >> i & 1));
      operation->sources[i].negate = negated[half] >> i & 1;
    }
  }
}

// v_cmp_lt_f32 and v_cmpx_lt_f32 are v_cmp_f32 with the relations that "lt" accepts.
static const VectorOp *find_comparison(const char *rest, Instruction *in) {
  enum { ANY = LESS | EQUAL | GREATER | UNORDERED };
  static const struct Condition {
    const char *name;
    unsigned relations;
  } conditions[] = {{"f_", 0},
                    {"lt_", LESS},
                    {"eq_", EQUAL},
                    {"le_", LESS | EQUAL},
                    {"gt_", GREATER},
                    {"lg_", LESS | GREATER},
                    {"ge_", GREATER | EQUAL},
                    {"o_", ANY ^ UNORDERED},
                    {"u_", UNORDERED},
                    {"nge_", LESS | UNORDERED},
                    {"nlg_", EQUAL | UNORDERED},
                    {"ngt_", ANY ^ GREATER},
                    {"nle_", GREATER | UNORDERED},
                    {"neq_", ANY ^ EQUAL},
                    {"ne_", ANY ^ EQUAL},
                    {"nlt_", ANY ^ LESS},
                    {"tru_", ANY},
                    {"t_", ANY}};
  for (size_t i = 0; i < COUNT_OF(conditions); i++)
    if (consume(&rest, conditions[i].name)) {
      in->immediate = conditions[i].relations;
      break;
    }
  char name[32];
  snprintf(name, sizeof name, "v_cmp_%s", rest);
  return vector_op_named(name);
}

static const VectorOp *find_op(const char *name, Instruction *in) {
  if (consume(&name, "v_cmp_") || consume(&name, "v_cmpx_"))
    return find_comparison(name, in);
  if (!consume(&name, "v_pk_"))
    return vector_op_named(name);
  char unpacked[32];
  snprintf(unpacked, sizeof unpacked, "v_%s", name);
  in->traits = PACKED;
  return vector_op_named(unpacked);
}

static ConstantType constant_type(ValueType type) {
  static const ConstantType types[F64 + 1] = {[F16] = AS_F16, [H2] = AS_F16,   [BF16] = AS_BF16, [B2] = AS_BF16,
                                              [U64] = AS_U64, [MASK] = AS_U64, [I64] = AS_I64,   [F64] = AS_F64};
  return types[type];
}

bool decode_vector(const Syntax *syntax, Instruction *in) {
  const VectorOp *op = in->opcode = find_op(syntax->name, in);
  if (!op)
    return false;
  in->unit = UNIT_VALU;
  in->traits |= in->traits & PACKED ? 0 : op->traits;
  int next = 0;
  while (next < (op->traits & WRITES_MASK ? 2 : 1))
    add_result(in, syntax->operands[next++]);
  if (strstr(syntax->name, "_cmpx_"))
    add_result(in, mask_operand(syntax, EXEC));
  for (; next < syntax->operand_count; next++)
    add_source(in, typed(syntax->operands[next], constant_type(op->sources[in->source_count])));
  if (op->traits & ACCUMULATES)
    add_source(in, syntax->operands[0]);
  if (op->traits & DIVIDE_FMAS)
    add_source(in, mask_operand(syntax, VCC));
  // A family may write the same opcode with fewer operands, and must then supply the others itself.
  if (in->source_count < MAX_VECTOR_SOURCES - 1 && op->sources[in->source_count] != NONE)
    return false;
  in->immediate = modifier_number(syntax, "bitop3", in->immediate);
  in->clamp = modifier(syntax, "clamp");
  in->output_scale = modifier(syntax, "div") ? 0.5f : (float)modifier_number(syntax, "mul", 0);
  if (in->traits & PACKED) {
    decode_packed(syntax, op, in);
    return true;
  }
  in->run = run_vector;
  if (!decode_halves(syntax, op, in))
    return false;
  decode_bytes(syntax, op, in);
  bool moves = modifier(syntax, "row_mask") || modifier(syntax, "dpp8");
  return !moves || decode_dpp(syntax, in);
}
