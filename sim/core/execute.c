// The interpreter's loop.
#include "sim/checks/operands.h"
#include "sim/core/indexing.h"
#include "sim/model/recording.h"

#include <sys/param.h>

// Stops endless loops, and keeps tickets within an LDS stamp's 28 bits.
enum { MAX_INSTRUCTIONS = (1 << 28) - 1 };

static void take_ticket(Wave *wave, const Instruction *in) {
  const WaitCounter *counter = &wave->isa->counters[in->queue];
  uint32_t ticket = ++wave->issued[in->queue];
  wave->memory_ops[in->queue][ticket % REMEMBERED_TICKETS] = (MemoryOp){in, wave->cycle};
  if (counter->bounds_queue && ticket - wave->retired[in->queue] > counter->limit)
    wave->retired[in->queue] = ticket - counter->limit;
}

static void execute_next(Wave *wave) {
  Instruction indexed;
  const Instruction *in = fetch(wave, &indexed);
  if (in->unit == UNIT_MATRIX) {
    wave->cycle = MAX(wave->cycle, wave->matrix_free);
    wave->matrix_free = wave->cycle + in->matrix.cycles;
  }
  bool undefined = check_operands(wave, in), plain = !undefined && !(in->traits & TOUCHES_MEMORY);
  if (!wave->hazard_span)
    wave->isa->check_dependences(wave, in);
  if (in->queue)
    take_ticket(wave, in);
  if (wave->recording)
    record_instruction(wave);
  if (plain || in->traits & TOUCHES_MEMORY)
    in->run(wave, &wave->real, in);
  else
    run_on_both_files(wave, in);
  if (in->unit == UNIT_MATRIX)
    wave->matrix_at = wave->clock;
  wave->clock += in->wait_states;
  wave->cycle += ISSUE_CYCLES * in->issue_slots;
  note_operands(wave, in, plain);
  if (++wave->executed == MAX_INSTRUCTIONS)
    fault(wave, "the wave has run %d instructions and is taken to be in an endless loop", MAX_INSTRUCTIONS);
}

void wave_run(Wave *wave, uint64_t until) {
  while (wave->state == WAVE_RUNNING && wave->cycle < until)
    execute_next(wave);
}
