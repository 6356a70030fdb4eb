#include "sim/transfer.h"

#include "sim/bits.h"
#include "sim/decode.h"
#include "sim/floats.h"

bool payload_from_registers(Wave *wave, const Operand *data, Payload *payload) {
  unsigned shift = wave->current->access.high_half ? 16 : 0;
  bool undefined = false;
  for (unsigned i = 0; i < data->count; i++) {
    const uint32_t *real = row_of(&wave->real, data->first + i), *twin = twin_row(wave, data->first + i);
    undefined |= real != twin;
    EACH_LANE(lane) {
      payload->real[lane][i] = real[lane] >> shift;
      payload->twin[lane][i] = twin[lane] >> shift;
    }
  }
  return undefined;
}

// With SRAM error correction, which these chips ship with, a d16 load clears the other half of its register.
void payload_widen(const Access *access, uint32_t values[LANES][MAX_DWORDS]) {
  if (access->bytes >= 4)
    return;
  EACH_LANE(lane) {
    uint32_t value = bit_field(values[lane][0], 0, 8 * access->bytes);
    value = access->is_signed ? (uint32_t)sign_extend(value, 8 * access->bytes) : value;
    values[lane][0] = access->high_half ? value << 16 : access->d16 ? value & 0xffff : value;
  }
}

void payload_to_registers(Wave *wave, unsigned first, unsigned count, const Payload *payload, bool has_twin) {
  for (unsigned i = 0; i < count; i++) {
    Row real, twin;
    EACH_LANE(lane)
      real[lane] = payload->real[lane][i];
    if (has_twin) {
      EACH_LANE(lane)
        twin[lane] = payload->twin[lane][i];
    }
    deliver(wave, first + i, real, has_twin ? twin : real);
  }
}

typedef enum {
  SWAP,
  COMPARE_SWAP,
  ADD,
  SUBTRACT,
  SIGNED_MIN,
  SIGNED_MAX,
  UNSIGNED_MIN,
  UNSIGNED_MAX,
  AND,
  OR,
  XOR,
  INCREMENT,
  DECREMENT,
  ADD_F32,
  MIN_F32,
  MAX_F32,
  ADD_F64,
  ADD_F16_PAIR,
  ADD_BF16_PAIR,
  ATOMIC_OPS
} AtomicOp;

// An operation's name in memory and in LDS, where "32" stands for "64" too.
static const char *const atomic_names[ATOMIC_OPS][2] = {
    [SWAP] = {"swap", "wrxchg_b"},
    [COMPARE_SWAP] = {"cmpswap", "cmpst_b"},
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
    [ADD_F32] = {"add_f32"},
    [MIN_F32] = {"min_f32"},
    [MAX_F32] = {"max_f32"},
    [ADD_F64] = {"add_f64"},
    [ADD_F16_PAIR] = {"pk_add_f16"},
    [ADD_BF16_PAIR] = {"pk_add_bf16"},
};

bool decode_atomic(const char *name, Access *access) {
  static const char *const narrow[] = {"", "32"}, *const wide[] = {"_x2", "64"};
  for (unsigned op = 0; op < ATOMIC_OPS; op++)
    for (unsigned place = 0; place < 2 && atomic_names[op][place]; place++) {
      const char *rest = name;
      if (!consume(&rest, atomic_names[op][place]) ||
          (strcmp(rest, narrow[place]) != 0 && strcmp(rest, wide[place]) != 0))
        continue;
      access->atomic = op;
      access->bytes = op == ADD_F64 || !strcmp(rest, wide[place]) ? 8 : 4;
      return true;
    }
  return false;
}

uint64_t atomic_result(const Access *access, uint64_t old, uint64_t value, uint64_t compare) {
  int64_t signed_old = sign_extend(old, 8 * access->bytes), signed_value = sign_extend(value, 8 * access->bytes);
  switch ((AtomicOp)access->atomic) {
  case COMPARE_SWAP: return old == compare ? value : old;
  case ADD: return old + value;
  case SUBTRACT: return old - value;
  case SIGNED_MIN: return MIN(signed_old, signed_value);
  case SIGNED_MAX: return MAX(signed_old, signed_value);
  case UNSIGNED_MIN: return MIN(old, value);
  case UNSIGNED_MAX: return MAX(old, value);
  case AND: return old & value;
  case OR: return old | value;
  case XOR: return old ^ value;
  case INCREMENT: return old >= value ? 0 : old + 1;
  case DECREMENT: return old == 0 || old > value ? value : old - 1;
  case ADD_F32: return float_bits(as_float(old) + as_float(value));
  case MIN_F32: return float_bits(fminf(as_float(old), as_float(value)));
  case MAX_F32: return float_bits(fmaxf(as_float(old), as_float(value)));
  case ADD_F64: return double_bits(as_double(old) + as_double(value));
  case ADD_F16_PAIR:
    return half_bits(from_half(old) + from_half(value)) | half_bits(from_half(old >> 16) + from_half(value >> 16))
                                                              << 16;
  case ADD_BF16_PAIR:
    return bfloat_bits(from_bfloat(old) + from_bfloat(value)) |
           bfloat_bits(from_bfloat(old >> 16) + from_bfloat(value >> 16)) << 16;
  default: return value;
  }
}
