// The checks that make the simulator strict. They are the same for every instruction set, whose Isa gives the figures.
#ifndef SIM_CHECKS_CHECKS_H
#define SIM_CHECKS_CHECKS_H

#include "sim/core/fault.h"

// The checks of shipped kernels' timing assumptions need a rough clock, on which an issue slot lasts this long.
enum { ISSUE_CYCLES = 4 };

// A load from memory that was issued this long ago has probably landed.
enum { LOAD_LIKELY_DONE_CYCLES = 1024 };

// waits.c
void wait_for_counts(Wave *wave, const Instruction *in);
void check_unfinished_load(Wave *wave, unsigned reg, int source);
// The current instruction writes a register that a load has yet to fill.
void check_overwritten_load(Wave *wave, unsigned reg);

// hazards.c. `source` is the index of the operand that reads the register, or AS_RESULT.
void check_wait_states(Wave *wave, unsigned reg, int source);
void check_exec_wait_states(Wave *wave);

// undefined.c
void run_on_both_files(Wave *wave, const Instruction *in);
void require_defined(Wave *wave, const Operand *operand, uint64_t mask, const char *use);
_Noreturn void report_undefined(Wave *wave, unsigned reg, const char *use);
// Writes the active lanes of a register that a memory instruction fills.
void write_loaded(Wave *wave, unsigned reg, const Vgpr value, const Vgpr twin_value);

// races.c
void lds_note_read(Wave *wave, uint32_t address, unsigned bytes);
// Call it before the bytes change, with their new value, or NULL for an atomic.
void lds_note_write(Wave *wave, uint32_t address, unsigned bytes, const void *value);

#endif
