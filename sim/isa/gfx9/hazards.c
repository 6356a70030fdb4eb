// CDNA's wait states, from sections 4.5 and 7.6 of its manuals and from LLVM's hazard recogniser.
#include "sim/isa/gfx9/gfx9.h"

static bool is_alu(const Instruction *in) { return in->unit == UNIT_VALU || in->unit == UNIT_MATRIX; }

static unsigned passes_of(const Instruction *in) { return in->matrix.cycles / PASS_CYCLES; }

static bool uses_xdl(const Gfx9 *gfx9, const Instruction *in) {
  return gfx9->xdl_runs_f32 || !(in->traits & F32_MATRIX);
}

static unsigned after_matrix(const Gfx9 *gfx9, const Instruction *first, const Instruction *second, int source) {
  unsigned passes = passes_of(first);
  if (second->unit == UNIT_MATRIX && source == AS_RESULT)
    return 0;
  if (second->unit != UNIT_MATRIX || source != 2)
    return passes + (uses_xdl(gfx9, first) ? gfx9->xdl_result_states : 2);
  const Operand *written = &first->results[0], *accumulator = &second->sources[2];
  if (written->first == accumulator->first && written->count == accumulator->count)
    return 0;
  return uses_xdl(gfx9, first) ? passes + gfx9->xdl_overlap_states : second->traits & F32_MATRIX ? passes : 0;
}

static unsigned after_vector_result(const Gfx9 *gfx9, const Instruction *first, const Instruction *second, int source) {
  if (first->traits & DOT) {
    bool same = first->opcode == second->opcode;
    return same && (source == 2 || source == AS_RESULT) ? 0 : source != AS_RESULT || second->unit == UNIT_VALU ? 3 : 0;
  }
  // Writing a part of a register reads the rest.
  if (source == AS_RESULT && !second->results[0].keeps_rest)
    return 0;
  if (source == AS_RESULT)
    return gfx9->valu_forwarding_hazards && first->traits & SHIFTS_RESULT;
  if (second->unit == UNIT_MATRIX || second->traits & LANE_SWAP || (second->traits & DPP && source == 0))
    return 2;
  if (!gfx9->valu_forwarding_hazards || second->unit != UNIT_VALU)
    return 0;
  return second->traits & LANE_ACCESS || first->traits & SHIFTS_RESULT ||
         (first->traits & TRANSCENDENTAL && !(second->traits & TRANSCENDENTAL));
}

static Hazard after_scalar_result(const Gfx9 *gfx9, const Instruction *second, int source) {
  if (second->unit == UNIT_VMEM)
    return (Hazard){5};
  if ((second->traits & LANE_ACCESS && source == 1) || (second->traits & DIVIDE_FMAS && source == 3))
    return (Hazard){4};
  if (!gfx9->valu_forwarding_hazards || !is_alu(second) || (second->traits & READS_CARRY && source == 2))
    return (Hazard){0};
  if (second->traits & SELECTS && source == 2)
    return (Hazard){2, 2, "fewer than 2 wait states between a compare and the select that reads its mask"};
  return (Hazard){2};
}

// The wait states that shipped kernels leave out before an MFMA, for registers that it does not read at once.
static unsigned slack_before_matrix(const Instruction *in, unsigned reg, int source) {
  const Operand *operand = &in->sources[source];
  return source == 2 ? 1 : operand->count == 8 && reg >= operand->first + 4u ? 2 : 0;
}

Hazard gfx9_after_write(const Isa *isa, const Instruction *first, const Instruction *second, unsigned reg, int source) {
  const Gfx9 *gfx9 = gfx9_of(isa);
  if (first->unit == UNIT_MATRIX) {
    // The figure is for the last register of the result, and earlier passes finish the earlier ones.
    unsigned later_registers = first->results[0].first + first->results[0].count - 1 - reg;
    return (Hazard){after_matrix(gfx9, first, second, source),
                    second->unit == UNIT_VALU ? later_registers * passes_of(first) / first->results[0].count : 0,
                    "an early register of an MFMA's result is used before the whole result's wait states have passed"};
  }
  if (first->unit == UNIT_VALU && reg >= V0 && (first->traits | second->traits) & LANE_SWAP)
    return (Hazard){after_vector_result(gfx9, first, second, source), 1,
                    "one wait state too few before or after a lane swap"};
  if (first->unit == UNIT_VALU && reg >= V0 && second->unit == UNIT_MATRIX && source != AS_RESULT)
    return (Hazard){after_vector_result(gfx9, first, second, source), slack_before_matrix(second, reg, source),
                    "too few wait states before an MFMA reads its addend, or the second half of a wide factor"};
  if (first->unit == UNIT_VALU && reg >= V0)
    return (Hazard){after_vector_result(gfx9, first, second, source)};
  if (first->unit == UNIT_VALU && source != AS_RESULT)
    return after_scalar_result(gfx9, second, source);
  if (first->unit == UNIT_SALU && reg == M0 && second->traits & TO_LDS)
    return (Hazard){1, 1, "no wait state between a write of m0 and the load to LDS that reads it"};
  return (Hazard){0};
}

Hazard gfx9_after_late_read(const Isa *isa, const Instruction *first, const Instruction *second) {
  const Gfx9 *gfx9 = gfx9_of(isa);
  if (first->unit == UNIT_MATRIX)
    return (Hazard){second->unit == UNIT_VALU && uses_xdl(gfx9, first) ? passes_of(first) - 1 : 0};
  // The manuals and LLVM 22 exempt a store whose soffset is a register, but that corrupts data (LLVM pull request
  // 197267).
  bool register_offset = first->traits & BUFFER && first->sources[SCALAR_OFFSET].kind == OPERAND_SCALAR;
  return (Hazard){is_alu(second) ? gfx9->store_data_states - register_offset : 0};
}

Hazard gfx9_after_exec_write(const Isa *isa, const Instruction *first, const Instruction *second) {
  if (first->unit != UNIT_VALU)
    return (Hazard){0};
  bool needs_four = second->unit == UNIT_MATRIX || second->traits & LANE_SWAP ||
                    (second->traits & LANE_ACCESS && gfx9_of(isa)->valu_forwarding_hazards);
  return (Hazard){second->traits & DPP ? 5 : needs_four ? 4 : 0};
}
