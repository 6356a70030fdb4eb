// What the names of LDS and memory instructions mean. The families spell them differently, and never alike for two
// different things.
#include "sim/isa/common/atomics.h"
#include "sim/isa/common/lds.h"
#include "sim/isa/common/memory_access.h"

#include <ctype.h>
#include <stdio.h>

enum { SPELLINGS = 4 };

// The first takes "_x2" for 64 bits, and the others "32" or "64".
static const char *const atomic_names[ATOMIC_OPS][SPELLINGS] = {
    [SWAP] = {"swap", "wrxchg_b", "swap_b", "storexchg_b"},
    [COMPARE_SWAP] = {"cmpswap", "cmpst_b", "cmpswap_b", "cmpstore_b"},
    [ADD] = {"add", "add_u"},
    [SUBTRACT] = {"sub", "sub_u"},
    [SIGNED_MIN] = {"smin", "min_i"},
    [SIGNED_MAX] = {"smax", "max_i"},
    [UNSIGNED_MIN] = {"umin", "min_u"},
    [UNSIGNED_MAX] = {"umax", "max_u"},
    [AND] = {"and", "and_b"},
    [OR] = {"or", "or_b"},
    [XOR] = {"xor", "xor_b"},
    [INCREMENT] = {"inc", "inc_u"},
    [DECREMENT] = {"dec", "dec_u"},
    [CLAMPED_SUBTRACT] = {"csub_u32", "sub_clamp_u"},
    [CONDITIONAL_SUBTRACT] = {"cond_sub_u32"},
    [ADD_F32] = {"add_f32"},
    [MIN_F32] = {"min_f32"},
    [MAX_F32] = {"max_f32"},
    [ADD_F64] = {"add_f64"},
    [ADD_F16_PAIR] = {"pk_add_f16"},
    [ADD_BF16_PAIR] = {"pk_add_bf16"},
};

// Takes a name without "global_atomic_" or "buffer_atomic_", or without "ds_" and "_rtn".
static bool decode_atomic(const char *name, Access *access) {
  static const char *const narrow[] = {"", "32"}, *const wide[] = {"_x2", "64"};
  for (unsigned op = 0; op < ATOMIC_OPS; op++)
    for (unsigned spelling = 0; spelling < SPELLINGS && atomic_names[op][spelling]; spelling++) {
      const char *rest = name;
      bool sized = spelling;
      if (!consume(&rest, atomic_names[op][spelling]) ||
          (strcmp(rest, narrow[sized]) != 0 && strcmp(rest, wide[sized]) != 0))
        continue;
      access->atomic = op;
      access->bytes = op == ADD_F64 || !strcmp(rest, wide[sized]) ? 8 : 4;
      return true;
    }
  return false;
}

// As in "b128", "u8" or "i16".
static bool consume_size(const char **rest, Access *access) {
  access->is_signed = **rest == 'i';
  if (!**rest || !strchr("biu", **rest) || !isdigit((*rest)[1]))
    return false;
  ++*rest;
  access->bytes = consume_number(rest) / 8;
  return true;
}

static void keep_other_half(const Syntax *syntax, Instruction *in) {
  in->access.keeps_rest = in->access.d16 && !(in->traits & STORES) && isa_of(syntax)->d16_keeps_rest;
}

// The rest of a name after ds_read or ds_load, say, such as 2st64_b32, _2addr_b64 or _u16_d16_hi.
static bool decode_lds_transfer(const Syntax *syntax, const char *rest, Instruction *in) {
  bool paired = consume(&rest, "2") || consume(&rest, "_2addr");
  bool strided = consume(&rest, "st64") || consume(&rest, "_stride64");
  if (!consume(&rest, "_") || !consume_size(&rest, &in->access))
    return false;
  in->access.d16 = consume(&rest, "_d16");
  in->access.high_half = consume(&rest, "_hi");
  if (consume(&rest, "_tr_b"))
    in->access.element_bits = consume_number(&rest);
  in->traits |= (paired ? PAIRED : 0) | (in->access.element_bits ? TRANSPOSES : 0);
  for (unsigned part = 0; paired && part < 2; part++)
    in->access.offsets[part] = bit_field(syntax->word, 8 * part, 8) * in->access.bytes * (strided ? 64 : 1);
  keep_other_half(syntax, in);
  return !*rest;
}

bool decode_lds(const Syntax *syntax, Instruction *in) {
  const char *rest = syntax->name;
  if (!consume(&rest, "ds_") || modifier(syntax, "gds"))
    return false;
  const char *returns = strstr(rest, "_rtn");
  bool reads = consume(&rest, "read") || consume(&rest, "load"), known;
  if (reads || consume(&rest, "write") || (!returns && consume(&rest, "store"))) {
    in->run = reads ? run_lds_read : run_lds_write;
    in->traits = reads ? 0 : STORES;
    known = decode_lds_transfer(syntax, rest, in);
  } else {
    char name[32];
    snprintf(name, sizeof name, "%.*s%s", (int)(returns ? returns - rest : 0), rest, returns ? returns + 4 : rest);
    in->run = run_lds_atomic;
    in->traits = ATOMIC;
    known = decode_atomic(name, &in->access);
  }
  decode_lds_operands(syntax, reads || returns, in);
  if (strstr(syntax->name, "cmpstore")) { // unlike ds_cmpst, it has the value to store first
    Operand stored = in->sources[1];
    in->sources[1] = in->sources[2];
    in->sources[2] = stored;
  }
  return known;
}

// As in "dwordx2" or "short_d16_hi", and as in "b64" or "d16_hi_b16".
static bool decode_width(const char *rest, Access *access) {
  static const struct {
    const char *name;
    unsigned bytes;
  } widths[] = {{"dwordx2", 8}, {"dwordx3", 12}, {"dwordx4", 16}, {"dwordx8", 32}, {"dwordx16", 64}, {"dword", 4},
                {"byte", 1},    {"ubyte", 1},    {"sbyte", 1},    {"short", 2},    {"ushort", 2},    {"sshort", 2}};
  access->d16 = consume(&rest, "d16_");
  access->high_half = consume(&rest, "hi_");
  if (consume_size(&rest, access))
    return !*rest;
  access->is_signed = !strncmp(rest, "sbyte", 5) || !strncmp(rest, "sshort", 6);
  for (size_t i = 0; i < COUNT_OF(widths) && !access->bytes; i++)
    if (consume(&rest, widths[i].name))
      access->bytes = widths[i].bytes;
  access->d16 = consume(&rest, "_d16");
  access->high_half = consume(&rest, "_hi");
  return access->bytes && !*rest;
}

static bool decode_memory_operation(const Syntax *syntax, const char *rest, Instruction *in) {
  if (consume(&rest, "atomic_")) {
    in->run = run_atomic;
    in->traits |= ATOMIC;
    return decode_atomic(rest, &in->access);
  }
  if (consume(&rest, "store_")) {
    in->run = run_store;
    in->traits |= STORES;
  } else if (consume(&rest, "load_")) {
    in->run = run_load;
    in->traits |= consume(&rest, "lds_") || modifier(syntax, "lds") ? TO_LDS : 0;
  }
  return in->run && decode_width(rest, &in->access);
}

bool decode_memory(const Syntax *syntax, Instruction *in) {
  const char *rest = syntax->name;
  bool scalar_buffer = consume(&rest, "s_buffer_load_");
  if (scalar_buffer || consume(&rest, "s_load_")) {
    decode_scalar_load(syntax, scalar_buffer, in);
    return decode_width(rest, &in->access);
  }
  in->traits = consume(&rest, "buffer_") ? BUFFER : consume(&rest, "scratch_") ? SCRATCH : 0;
  if (!(in->traits || consume(&rest, "global_") || consume(&rest, "flat_")) ||
      !decode_memory_operation(syntax, rest, in))
    return false;
  in->access.addressing = in->traits & BUFFER ? isa_of(syntax)->buffer_addressing : flat_addressing;
  const char *hint = modifier(syntax, "th");
  bool returns = modifier(syntax, "glc") || modifier(syntax, "sc0") || (hint && strstr(hint, "_RETURN"));
  decode_memory_operands(syntax, returns, in);
  keep_other_half(syntax, in);
  return true;
}
