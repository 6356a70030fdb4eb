// The state of a running wave.
#ifndef SIM_CORE_WAVE_H
#define SIM_CORE_WAVE_H

#include "sim/core/launch.h"

#include <stdalign.h>

// Tells the compiler that a loop over a wave's lanes leaves no remainder when it is vectorised.
static inline size_t whole_vectors(unsigned lanes) {
  __builtin_assume(lanes >= 32 && lanes <= MAX_LANES);
  return lanes & ~31u;
}

#define EACH_LANE(lane, lanes) for (size_t(lane) = 0, lane_count = whole_vectors(lanes); (lane) < lane_count; (lane)++)
#define EACH_SET_BIT(bit, mask)                                                                                        \
  for (uint64_t rest = (mask), (bit) = 0; rest && ((bit) = __builtin_ctzll(rest), 1); rest &= rest - 1)

// In a wave of 32 lanes the upper half is not used.
typedef uint32_t Vgpr[MAX_LANES];

struct RegisterFile {
  uint32_t scalars[V0];
  alignas(32) Vgpr vectors[MAX_VGPRS];
};

// What the checks know of one register.
typedef struct {
  const Instruction *writer;
  const Instruction *late_reader; // the latest that READS_LATE from it
  const Instruction *origin;      // if undefined: the instruction that read what nothing wrote; NULL if none has yet
  uint32_t written_at, read_at;   // in wait states
  uint32_t ticket;                // of the load that fills it
  uint32_t earlier_ticket;        // of the load before, if that one fills only a half
  uint8_t queue;
  bool undefined; // its value in the twin file differs
} RegisterState;

enum { MODE_ROUNDING = 0xf, MODE_F32_DENORMAL_INPUTS = 1 << 4, MODE_F32_DENORMAL_RESULTS = 1 << 5 };
enum { MODE_F16_F64_DENORMAL_INPUTS = 1 << 6, MODE_F16_F64_DENORMAL_RESULTS = 1 << 7 };
enum { MODE_CLAMP_NAN = 1 << 8, MODE_IEEE = 1 << 9, MODE_SATURATE_NARROW = 1 << 23, MODE_INDEXING = 1 << 27 };

typedef enum { WAVE_RUNNING, WAVE_AT_BARRIER, WAVE_DONE } WaveState;
typedef struct Recording Recording;

// Waves run in time slices of this many cycles, so accesses further apart than that run in the order of their times.
enum { TIME_SLICE_CYCLES = 128, REMEMBERED_TICKETS = 1024 };

// An operation on a queue. Each takes a ticket, counted from 1.
typedef struct {
  const Instruction *in;
  uint64_t cycle;
} MemoryOp;

// How far a wave had come when it signalled a barrier.
typedef struct {
  uint32_t retired[QUEUES], lds_issued;
} BarrierArrival;

// Whatever nothing wrote starts with different poison in `real` and in `twin`. An instruction that reads such a value
// runs on both, so a result that differs between them, and no other, depends on it.
struct Wave {
  RegisterFile real, twin;
  uint8_t *scratch, *twin_scratch; // lane after lane
  MemoryOp memory_ops[QUEUES][REMEMBERED_TICKETS];
  RegisterState registers[REGISTERS]; // this and what follows is cleared for each workgroup
  Workgroup *group;
  const Isa *isa;
  unsigned index, lanes;
  uint64_t all_lanes; // a bit for each
  WaveState state;
  const Instruction *current, *next;
  uint32_t mode;
  uint32_t executed;           // instructions so far
  uint32_t clock, barrier_at;  // wait states so far, and before the latest barrier
  uint32_t matrix_at;          // those before the latest matrix instruction
  uint32_t hazard_span;        // what was written fewer wait states ago than this goes to the Isa's rules
  uint64_t cycle, matrix_free; // the earliest that hardware could issue the next instruction, and use the matrix pipe
  uint32_t issued[QUEUES], retired[QUEUES];
  bool has_signalled;       // a split barrier, and has yet to wait for it
  BarrierArrival arrival;   // at the barrier that the workgroup passes next
  BarrierArrival published; // at the one that it passed last
  const Allocation *recent; // where the last access fell
  Recording *recording;     // for the timing model, or NULL
  uint64_t dependences[12]; // belongs to the Isa's check_dependences
};

// NOLINTNEXTLINE(clang-analyzer-security.ArrayBound): the decoder refuses registers out of range
static inline uint32_t *vgpr_of(RegisterFile *file, unsigned reg) { return file->vectors[reg - V0]; }

static inline const uint32_t *twin_vgpr(Wave *wave, unsigned reg) {
  return vgpr_of(wave->registers[reg].undefined ? &wave->twin : &wave->real, reg);
}

static inline uint64_t read_pair(const RegisterFile *file, unsigned reg) {
  return file->scalars[reg] | (uint64_t)file->scalars[reg + 1] << 32;
}

// In a wave of 32 lanes the upper half of EXEC stays 0.
static inline uint64_t active_lanes(const RegisterFile *file) { return read_pair(file, EXEC); }

// An absent operand reads as 0.
static inline uint64_t read_scalar(const RegisterFile *file, const Operand *operand) {
  if (operand->kind != OPERAND_SCALAR)
    return operand->value;
  return operand->count > 1 ? read_pair(file, operand->first) : file->scalars[operand->first];
}

static inline void write_scalar(RegisterFile *file, const Operand *operand, uint64_t value) {
  for (unsigned i = 0; i < operand->count; i++)
    file->scalars[operand->first + i] = value >> 32 * i;
}

static inline void write_lanes(uint32_t *restrict to, const uint32_t *restrict from, uint64_t mask) {
  if (mask == UINT64_MAX)
    __builtin_memcpy(to, from, 64 * sizeof *to);
  else if (mask == UINT32_MAX)
    __builtin_memcpy(to, from, 32 * sizeof *to);
  else
    EACH_SET_BIT(lane, mask)
      to[lane] = from[lane];
}

// Gives scalar registers of a new wave their values, and returns the register after them.
static inline unsigned preset_scalars(Wave *wave, unsigned first, const void *values, unsigned count) {
  __builtin_memcpy(&wave->real.scalars[first], values, count * sizeof(uint32_t));
  for (unsigned i = 0; i < count; i++)
    wave->registers[first + i].undefined = false;
  return first + count;
}

// NULL once the wave has issued too many more on that queue.
static inline const MemoryOp *memory_op_of(const Wave *wave, Queue queue, uint32_t ticket) {
  return wave->issued[queue] - ticket < REMEMBERED_TICKETS ? &wave->memory_ops[queue][ticket % REMEMBERED_TICKETS]
                                                           : NULL;
}

#endif
