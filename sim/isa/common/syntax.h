// The disassembler's text, taken apart for the decoders of each kind of instruction.
#ifndef SIM_ISA_COMMON_SYNTAX_H
#define SIM_ISA_COMMON_SYNTAX_H

#include "sim/core/isa.h"
#include "sim/core/text.h"

enum { MAX_OPERANDS = 6, MAX_MODIFIERS = 12 };

typedef struct {
  const Kernel *kernel;
  uint32_t word;    // the first four bytes of the encoding
  const char *name; // without an encoding suffix such as _e64
  Operand operands[MAX_OPERANDS];
  int operand_count;
  const char *modifiers[MAX_MODIFIERS];
  int modifier_count;
} Syntax;

// What a family adds to the syntax that all share.
typedef struct {
  bool (*parse_register)(const Kernel *kernel, const char *text, Operand *operand); // false unless it is its own
  bool (*has_operands)(const char *name); // if not, every word after the name is a modifier
} Grammar;

// Fills in the rest of a Syntax whose kernel and word are set. It points into `text`, which is overwritten.
bool parse_instruction(const Grammar *grammar, char *text, Syntax *syntax);

typedef struct {
  const char *name;
  unsigned first, count;
} NamedRegister;

// For Grammar.parse_register. The first fails on NULL, and the second takes what follows the letter, as in "[4:7]".
bool parse_named_register(const NamedRegister *named, Operand *operand);
bool parse_register_range(const char *text, OperandKind kind, unsigned base, Operand *operand);

static inline const Isa *isa_of(const Syntax *syntax) { return syntax->kernel->chip->isa; }

// How a constant operand is encoded.
typedef enum { AS_32, AS_F16, AS_BF16, AS_U64, AS_I64, AS_F64 } ConstantType;

// Takes a decimal number off the front of the text.
unsigned consume_number(const char **text);

// What follows "name:", "" for a bare flag, or NULL if the instruction lacks the modifier.
const char *modifier(const Syntax *syntax, const char *name);
long modifier_number(const Syntax *syntax, const char *name, long fallback);
// A list such as op_sel:[0,1], with the first entry in the lowest `width` bits.
unsigned modifier_list(const Syntax *syntax, const char *name, unsigned width, unsigned fallback);

Operand typed(Operand operand, ConstantType type);

static inline Operand scalar_operand(unsigned first, unsigned count) {
  return (Operand){.kind = OPERAND_SCALAR, .first = first, .count = count};
}
// EXEC or VCC, as wide as the wave.
static inline Operand mask_operand(const Syntax *syntax, unsigned first) {
  return scalar_operand(first, isa_of(syntax)->lanes / 32);
}
static inline void add_source(Instruction *in, Operand operand) { in->sources[in->source_count++] = operand; }
static inline void add_result(Instruction *in, Operand operand) { in->results[in->result_count++] = operand; }

// Each returns false for an instruction that is not its own.
typedef bool Decoder(const Syntax *syntax, Instruction *in);
// Tries the decoders in order.
bool decode_with(Decoder *const *decoders, size_t count, const Syntax *syntax, Instruction *in);

// The decoders that every family can use as they are.
Decoder decode_control, decode_scalar, decode_cross_lane, decode_vector, decode_lds, decode_memory;

#endif
