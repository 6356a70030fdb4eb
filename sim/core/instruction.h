// A decoded instruction: what the interpreter, the checks and the timing model all work from.
#ifndef SIM_CORE_INSTRUCTION_H
#define SIM_CORE_INSTRUCTION_H

#include "sim/core/bits.h"

#include <stdbool.h>
#include <stddef.h>

enum { MAX_LANES = 64, MAX_VGPRS = 512 };

// One numbering for the registers of every instruction set. SGPRs start at 0, and AGPRs follow the kernel's VGPRs.
enum { VCC = 106, TTMP0 = 108, M0 = 124, SCC = 125, EXEC = 126, V0 = 128, REGISTERS = V0 + MAX_VGPRS };

typedef enum { OPERAND_NONE, OPERAND_CONSTANT, OPERAND_SCALAR, OPERAND_VECTOR } OperandKind;

// A byte or half of a register, as SDWA and op_sel pick it. A width of 0 stands for the whole register.
typedef struct {
  uint8_t shift, width;
} Field;

typedef struct {
  uint8_t kind; // OperandKind
  uint8_t count;
  uint16_t first;
  Field field;
  bool negate : 1, absolute : 1, sign_extend : 1;
  bool is_real : 1;    // a constant such as 0.5, held as a double until the opcode gives it a type
  bool is_literal : 1; // a constant that follows the instruction
  bool from_half : 1;  // an f16 that a mixed-precision instruction widens
  bool keeps_rest : 1; // a result that leaves the bits outside its field alone
  uint64_t value;
} Operand;

// The part of a compute unit that runs an instruction.
typedef enum {
  UNIT_SALU,
  UNIT_SMEM,
  UNIT_VALU,
  UNIT_MATRIX,
  UNIT_LDS,
  UNIT_VMEM,
  UNIT_BRANCH,
  UNIT_WAIT,
  UNIT_BARRIER,
  UNIT_NOP,
  UNIT_SETPRIO,
  UNIT_END,
  UNITS
} Unit;

typedef enum {
  TRANSCENDENTAL = 1 << 0,
  PACKED = 1 << 1,
  DOT = 1 << 2,
  DPP = 1 << 3,
  LANE_SWAP = 1 << 4,       // v_permlane
  LANE_ACCESS = 1 << 5,     // v_readlane, v_readfirstlane, v_writelane
  MERGES = 1 << 6,          // part of the destination survives
  SHIFTS_RESULT = 1 << 7,   // the result does not start at bit 0
  READS_CARRY = 1 << 8,     // the third source is a carry, not a select mask
  SELECTS = 1 << 9,         // v_cndmask
  DIVIDE_FMAS = 1 << 10,    // v_div_fmas
  WRITES_MASK = 1 << 11,    // a lane mask beside the vector result
  ACCUMULATES = 1 << 12,    // the destination is also the last source
  KEEPS_HALF = 1 << 13,     // a 16-bit result leaves the other half alone
  MIXED = 1 << 14,          // each source is f32 or f16
  F32_MATRIX = 1 << 15,     // an MFMA with f32 inputs, which runs outside the dedicated matrix pipe
  TOUCHES_MEMORY = 1 << 16, // keeps track of undefined values itself
  STORES = 1 << 17,
  ATOMIC = 1 << 18,
  TO_LDS = 1 << 19,
  BUFFER = 1 << 20,
  PAIRED = 1 << 21,     // ds_read2, ds_write2
  TRANSPOSES = 1 << 22, // ds_read_tr, global_load_tr
  SIMPLE_F32 = 1 << 23, // an f32 add, multiply or fused multiply-add
  SCRATCH = 1 << 24,
  WIDE_ADDEND = 1 << 25, // the lower half of the result does not depend on the upper half of the last source
  READS_LATE = 1 << 26,  // it reads `late_source` some time after it issues
  DUAL = 1 << 27,        // it holds two `operations`
  RELATIVE = 1 << 28,    // M0 is added to the registers in the places that `immediate` lists
  SIGNALS = 1 << 29,     // the first half of a split barrier
} Trait;

// The queues that wait instructions wait on. Operations complete in order, except on QUEUE_SMEM. Stores
// go on QUEUE_VMEM in a family that has no counter for them.
typedef enum { QUEUE_NONE, QUEUE_VMEM, QUEUE_LDS, QUEUE_SMEM, QUEUE_STORE, QUEUES } Queue;
enum { NO_WAIT = UINT8_MAX };

// The vector instructions of its wave that must have left the pipeline before an instruction issues.
typedef enum { DRAINS_NONE, DRAINS_SCALAR_WRITERS, DRAINS_ALL } Drain;

typedef struct Wave Wave;
typedef struct RegisterFile RegisterFile;
typedef struct Instruction Instruction;
typedef void Handler(Wave *wave, RegisterFile *file, const Instruction *in);

// The memory that each lane of a vector memory instruction touches.
typedef struct {
  uint64_t addresses[MAX_LANES];
  uint8_t bytes[MAX_LANES]; // how many lie within the buffer's bound
  bool in_scratch;          // addresses are offsets into each lane's own memory
} Footprint;

// Fills in the addresses, and cuts down `bytes` where they pass a bound.
typedef void Addressing(Wave *wave, const Instruction *in, Footprint *footprint);

// What a memory instruction moves for each lane.
typedef struct {
  uint8_t bytes;
  bool is_signed, d16, high_half;
  bool keeps_rest;                  // a d16 load leaves the other half of its register alone
  bool indexed, offset_in_register; // idxen, offen
  uint8_t atomic;                   // AtomicOp
  uint8_t element_bits;             // of a read that TRANSPOSES
  int32_t offsets[2];
  Addressing *addressing; // of a vector memory instruction
} Access;

// A product of a side x depth matrix A and a depth x side matrix B.
typedef struct {
  uint8_t side, depth;
  uint8_t formats[2], scale_bytes[2]; // of A and B: a FactorFormat, and which byte of a scale operand counts
  uint8_t sum_format;                 // a FactorFormat for the addend and the result
  uint8_t cycles;                     // in the matrix pipe; 0 for any other instruction
} MatrixShape;

enum { MAX_SOURCES = 6, MAX_RESULTS = 3 };

// The places of a vector memory instruction's sources. Those it lacks are OPERAND_NONE.
enum { DATA, VECTOR_ADDRESS, SCALAR_BASE, SCALAR_OFFSET, LDS_BASE };

struct Instruction {
  Handler *run;
  const void *opcode; // a row of the table that decoded it
  uint32_t traits;
  uint8_t unit, queue;
  uint8_t issue_slots;  // that it takes of its wave's time
  uint8_t extra_passes; // through the vector ALU, beyond a plain instruction's one
  uint8_t drains;       // Drain
  uint8_t wait_states;  // that it counts for between the two instructions of a hazard
  uint8_t source_count, result_count, late_source;
  uint8_t wait_counts[QUEUES]; // of a wait: how many operations may stay outstanding, or NO_WAIT
  uint32_t immediate;
  // Implicit operands are listed too, apart from the EXEC mask of vector instructions.
  Operand sources[MAX_SOURCES], results[MAX_RESULTS];
  // The two halves of a DUAL instruction, which both read before either writes. Only its handler looks at them: to the
  // checks and the timing model it is one instruction with the operands of both.
  Instruction *operations;
  bool clamp, zero_invalid_lanes, reads_inactive_lanes;
  float output_scale; // 0 for none
  Access access;
  MatrixShape matrix;
  const Instruction *target; // of a branch
  uint32_t offset;           // bytes from the kernel's entry
  uint32_t size;
  char *text;
  uint64_t dpp_enabled;
  int8_t dpp_lanes[MAX_LANES]; // where each lane reads its first source; negative if nowhere
};

#endif
