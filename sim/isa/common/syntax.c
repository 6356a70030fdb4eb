#include "sim/isa/common/syntax.h"

#include <ctype.h>
#include <stdlib.h>

unsigned consume_number(const char **text) {
  char *after;
  unsigned number = strtoul(*text, &after, 10);
  *text = after;
  return number;
}

const char *modifier(const Syntax *syntax, const char *name) {
  for (int i = 0; i < syntax->modifier_count; i++) {
    const char *text = syntax->modifiers[i];
    if (consume(&text, name) && (!*text || consume(&text, ":")))
      return text;
  }
  return NULL;
}

long modifier_number(const Syntax *syntax, const char *name, long fallback) {
  const char *text = modifier(syntax, name);
  return text ? strtol(text, NULL, 0) : fallback;
}

unsigned modifier_list(const Syntax *syntax, const char *name, unsigned width, unsigned fallback) {
  const char *text = modifier(syntax, name);
  if (!text)
    return fallback;
  unsigned list = 0;
  for (unsigned shift = 0; *text; text++)
    if (isdigit(*text)) {
      list |= (unsigned)(*text - '0') << shift;
      shift += width;
    }
  return list;
}

Operand typed(Operand operand, ConstantType type) {
  if (operand.is_real) {
    float real = (float)as_double(operand.value);
    if (type == AS_32)
      operand.value = float_bits(real);
    else if (type == AS_F16)
      operand.value = half_bits(real);
    else if (type == AS_BF16)
      operand.value = bfloat_bits(real);
  } else if (operand.is_literal && operand.value >> 32 == 0) {
    if (type == AS_F64)
      operand.value <<= 32;
    else if (type == AS_I64)
      operand.value = (int64_t)(int32_t)operand.value;
  }
  return operand;
}

// The constants that an encoding has its own code for. A table, because strtod follows the host program's locale.
static bool parse_real(const char *text, Operand *operand) {
  static const struct Real {
    const char *name;
    double value;
  } reals[] = {{"0.5", 0.5},
               {"1.0", 1},
               {"2.0", 2},
               {"4.0", 4},
               {"0.15915494", 0.5 * M_1_PI},
               {"0.15915494309189532", 0.5 * M_1_PI}};
  bool negative = consume(&text, "-");
  const struct Real *real = FIND_ROW(reals, text);
  if (real) {
    operand->is_real = true;
    operand->value = double_bits(negative ? -real->value : real->value);
  }
  return real;
}

bool parse_register_range(const char *text, OperandKind kind, unsigned base, Operand *operand) {
  if (!isdigit(*text) && *text != '[')
    return false;
  char *end;
  unsigned first = strtoul(text + (*text == '['), &end, 10);
  operand->kind = kind;
  operand->first = base + first;
  operand->count = *end == ':' ? strtoul(end + 1, NULL, 10) - first + 1 : 1;
  return true;
}

bool parse_named_register(const NamedRegister *named, Operand *operand) {
  if (named) {
    operand->kind = OPERAND_SCALAR;
    operand->first = named->first;
    operand->count = named->count;
  }
  return named;
}

static bool parse_register(const char *text, Operand *operand) {
  static const NamedRegister names[] = {
      {"vcc", VCC, 2},   {"vcc_lo", VCC, 1},   {"vcc_hi", VCC + 1, 1},   {"m0", M0, 1},
      {"exec", EXEC, 2}, {"exec_lo", EXEC, 1}, {"exec_hi", EXEC + 1, 1}, {"src_scc", SCC, 1}};
  return parse_named_register(FIND_ROW(names, text), operand) ||
         (*text == 's' && parse_register_range(text + 1, OPERAND_SCALAR, 0, operand)) ||
         (*text == 'v' && parse_register_range(text + 1, OPERAND_VECTOR, V0, operand));
}

static bool parse_operand(const Grammar *grammar, const Kernel *kernel, char *token, Operand *operand) {
  const char *text = token;
  // The instruction's own bits say what a hwreg() or a gpr_idx() means.
  if (!strcmp(text, "off") || consume(&text, "hwreg(") || consume(&text, "gpr_idx("))
    return true;
  operand->negate = consume(&text, "neg(") || (!isdigit(text[1]) && consume(&text, "-"));
  operand->absolute = consume(&text, "|");
  operand->sign_extend = consume(&text, "sext(");
  consume(&text, "lit("); // a literal that has an inline code too, as the linker leaves in an address
  token[text - token + strcspn(text, "|)")] = 0;
  if (!isdigit(*text) && *text != '-')
    return grammar->parse_register(kernel, text, operand) || parse_register(text, operand);
  operand->kind = OPERAND_CONSTANT;
  if (strchr(text, '.'))
    return parse_real(text, operand);
  operand->is_literal = strchr(text, 'x');
  operand->value = strtoull(text, NULL, 0);
  return true;
}

// Cuts off the next word, keeping bracketed lists whole, and says whether a comma followed it.
static char *next_token(char **cursor, bool *comma) {
  char *token = *cursor + strspn(*cursor, " \t"), *end = token;
  for (int depth = 0; *end && (depth || !strchr(", ", *end)); end++)
    depth += (*end == '(' || *end == '[') - (*end == ')' || *end == ']');
  *comma = *end == ',';
  *cursor = end + (*end != 0);
  *end = 0;
  return *token ? token : NULL;
}

bool parse_instruction(const Grammar *grammar, char *text, Syntax *syntax) {
  static const char *const encodings[] = {"_e32", "_e64", "_dpp", "_sdwa"};
  bool comma;
  char *name = next_token(&text, &comma), *suffix = name ? strrchr(name, '_') : NULL;
  if (!suffix)
    return false;
  for (; suffix && FIND_ROW(encodings, suffix); suffix = strrchr(name, '_'))
    *suffix = 0;
  syntax->name = name;
  bool operand_follows = grammar->has_operands(name);
  for (char *token; (token = next_token(&text, &comma)); operand_follows = comma) {
    if (syntax->modifier_count == MAX_MODIFIERS || (operand_follows && syntax->operand_count == MAX_OPERANDS))
      return false;
    if (!operand_follows)
      syntax->modifiers[syntax->modifier_count++] = token;
    else if (!parse_operand(grammar, syntax->kernel, token, &syntax->operands[syntax->operand_count++]))
      return false;
  }
  return true;
}

bool decode_with(Decoder *const *decoders, size_t count, const Syntax *syntax, Instruction *in) {
  const Instruction blank = *in;
  for (size_t i = 0; i < count; i++) {
    if (decoders[i](syntax, in))
      return true;
    *in = blank;
  }
  return false;
}
