// What the table of vector opcodes and the code that feeds them agree on.
#ifndef SIM_ISA_COMMON_VECTOR_H
#define SIM_ISA_COMMON_VECTOR_H

#include "sim/core/floats.h"
#include "sim/core/wave.h"

// The types of operands. A MASK is in scalar registers, with a bit for each lane. SU and SI results saturate under
// `clamp`. H2 and B2 are pairs of f16 and bf16. A U8 is the byte of its register that op_sel picks.
typedef enum {
  NONE,
  MASK,
  U8,
  U16,
  I16,
  SU16,
  SI16,
  F16,
  BF16,
  U32,
  I32,
  SU32,
  SI32,
  F32,
  H2,
  B2,
  U64,
  I64,
  F64
} ValueType;

static inline bool is_16_bit(ValueType type) { return type >= U16 && type <= BF16; }
static inline bool is_64_bit(ValueType type) { return type >= U64; }

enum { MAX_VECTOR_SOURCES = 4 };

// One instruction's values, after source modifiers and before result modifiers.
typedef struct {
  alignas(32) Vgpr result_low, result_high, result_flag;
  const uint32_t *low[MAX_VECTOR_SOURCES], *high[MAX_VECTOR_SOURCES];
  unsigned lanes;
  uint32_t immediate, mode;
  bool clamp;
  const SmallFloat *fp8, *bf8;
} LaneValues;

typedef struct {
  const char *name;
  void (*compute)(LaneValues *values);
  uint32_t traits;
  ValueType result, sources[MAX_VECTOR_SOURCES];
} VectorOp;

// Under FP16_OVFL an overflow gives the largest finite value, and only a true infinity stays one.
static inline uint32_t half_result(float value, uint32_t mode) {
  uint32_t bits = half_bits(value);
  return bits - (mode & MODE_SATURATE_NARROW && (bits & 0x7fff) == HALF_EXPONENT && isfinite(value));
}

// A comparison's immediate lists the relations that make it true.
enum { LESS = 1, EQUAL = 2, GREATER = 4, UNORDERED = 8 };

// A dot product's immediate has four bits for each factor. For integers, NEGATES_LOW means that they are signed.
enum { LOW_FROM_HIGH = 1, HIGH_FROM_LOW = 2, NEGATES_LOW = 4, NEGATES_HIGH = 8, FACTOR_BITS = 4 };

const VectorOp *vector_op_named(const char *name);

// run_dual takes an instruction that is DUAL, each of whose operations is one that run_vector would take.
// run_uniform takes one whose operands are all scalar, and ignores EXEC.
Handler run_vector, run_dual, run_uniform;

#endif
