// Wait states: the gaps between dependent instructions that hardware leaves to software.
#include "sim/checks/checks.h"

enum { BARRIER_SLACK = 5 };

// A matrix instruction issues only when the one before has had its passes, so it stands for that many wait states.
static unsigned elapsed_with_stall(const Wave *wave, const Instruction *first, uint32_t since) {
  bool stalled = first->unit == UNIT_MATRIX && since <= wave->matrix_at;
  return stalled ? first->matrix.cycles / ISSUE_CYCLES - 1 + wave->clock - wave->matrix_at : 0;
}

static void enforce(Wave *wave, Hazard hazard, const Instruction *first, uint32_t since, unsigned reg) {
  unsigned elapsed = wave->clock - since;
  if (elapsed >= hazard.wait_states)
    return;
  if (elapsed + hazard.slack >= hazard.wait_states)
    warn(wave, hazard.warning);
  else if (first->unit == UNIT_MATRIX && since <= wave->barrier_at && elapsed + BARRIER_SLACK >= hazard.wait_states)
    warn(wave, "too few wait states after an MFMA, unless the barrier between them takes longer than one");
  else if (elapsed_with_stall(wave, first, since) + hazard.slack >= hazard.wait_states)
    warn(wave, "too few wait states after an MFMA, unless a later one's wait for the matrix pipe counts");
  else
    fault(wave, "missing wait states: %s needs %u after %s, and has %u", register_name(wave, reg), hazard.wait_states,
          describe(first), elapsed);
}

void check_wait_states(Wave *wave, unsigned reg, int source) {
  const RegisterState *state = &wave->registers[reg];
  const Isa *isa = wave->isa;
  if (state->writer)
    enforce(wave, isa->after_write(isa, state->writer, wave->current, reg, source), state->writer, state->written_at,
            reg);
  if (source == AS_RESULT && state->late_reader)
    enforce(wave, isa->after_late_read(isa, state->late_reader, wave->current), state->late_reader, state->read_at,
            reg);
}

void check_exec_wait_states(Wave *wave) {
  const RegisterState *state = &wave->registers[EXEC];
  const Isa *isa = wave->isa;
  enforce(wave, isa->after_exec_write(isa, state->writer, wave->current), state->writer, state->written_at, EXEC);
}
