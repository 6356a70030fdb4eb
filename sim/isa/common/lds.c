#include "sim/isa/common/lds.h"

#include "sim/checks/checks.h"
#include "sim/isa/common/atomics.h"
#include "sim/model/recording.h"

#include <inttypes.h>

static void check_range(Wave *wave, uint32_t address, unsigned bytes, unsigned lane) {
  unsigned size = wave->group->launch->lds_bytes;
  if ((uint64_t)address + bytes > size)
    fault(wave, "out of bounds: lane %u touches %u bytes at LDS address %#x, and the workgroup has %u bytes", lane,
          bytes, address, size);
}

static void find_addresses(Wave *wave, const Instruction *in, unsigned part, Vgpr addresses) {
  require_defined(wave, &in->sources[0], active_lanes(&wave->real), "the address");
  const uint32_t *base = vgpr_of(&wave->real, in->sources[0].first);
  EACH_LANE(lane, wave->lanes)
    addresses[lane] = base[lane] + in->access.offsets[part];
  if (wave->recording)
    record_lds_access(wave, addresses);
}

void lds_write(Wave *wave, const Vgpr addresses, unsigned bytes, const Payload *payload) {
  Workgroup *group = wave->group;
  EACH_SET_BIT(lane, active_lanes(&wave->real)) {
    check_range(wave, addresses[lane], bytes, lane);
    lds_note_write(wave, addresses[lane], bytes, payload->real[lane]);
    copy_bytes(group->lds + addresses[lane], payload->real[lane], bytes);
    copy_bytes(group->twin_lds + addresses[lane], payload->twin[lane], bytes);
  }
}

// Each group of 16 lanes pools its elements in lane order; a lane takes every 16th, starting at its own place.
static inline void transpose_elements(unsigned lanes, uint32_t values[MAX_LANES][MAX_DWORDS], unsigned bits) {
  unsigned elements = bits == 6 ? 16 : 64 / bits;
  uint32_t read[MAX_LANES][MAX_DWORDS];
  memcpy(read, values, sizeof read);
  EACH_LANE(lane, lanes) {
    unsigned __int128 taken = 0;
    for (unsigned i = 0; i < elements; i++) {
      unsigned place = 16 * i + lane % 16, bit = place % elements * bits;
      uint32_t around;
      memcpy(&around, (const uint8_t *)read[lane / 16 * 16 + place / elements] + bit / 8, sizeof around);
      taken |= (unsigned __int128)bit_field(around, bit % 8, bits) << i * bits;
    }
    memcpy(values[lane], &taken, sizeof taken);
  }
}

// Each call has a constant width, for speed.
static void transpose(const Wave *wave, uint32_t values[MAX_LANES][MAX_DWORDS], unsigned bits) {
  switch (bits) {
  case 16: transpose_elements(wave->lanes, values, 16); break;
  case 8: transpose_elements(wave->lanes, values, 8); break;
  case 6: transpose_elements(wave->lanes, values, 6); break;
  default: transpose_elements(wave->lanes, values, 4); break;
  }
}

void run_lds_read(Wave *wave, RegisterFile *file, const Instruction *in) {
  const Workgroup *group = wave->group;
  unsigned parts = in->traits & PAIRED ? 2 : 1, bytes = in->access.bytes, registers = in->results[0].count / parts;
  unsigned alignment = bytes > 8 ? 16 : 8;
  if (in->traits & TRANSPOSES && active_lanes(file) != wave->all_lanes)
    fault(wave, "a transposing read needs every lane active");
  Vgpr addresses[2];
  for (unsigned part = 0; part < parts; part++)
    find_addresses(wave, in, part, addresses[part]);
  for (unsigned part = 0; part < parts; part++) {
    Payload payload = {0};
    EACH_SET_BIT(lane, active_lanes(file)) {
      uint32_t address = addresses[part][lane];
      check_range(wave, address, bytes, lane);
      if (in->traits & TRANSPOSES && address % alignment)
        fault(wave, "lane %" PRIu64 "'s address %#x is not a multiple of %u, as a transposing read needs", lane,
              address, alignment);
      lds_note_read(wave, address, bytes);
      copy_bytes(payload.real[lane], group->lds + address, bytes);
      copy_bytes(payload.twin[lane], group->twin_lds + address, bytes);
    }
    bool has_twin = memcmp(payload.real, payload.twin, sizeof payload.real) != 0;
    for (unsigned twin = 0; twin <= has_twin; twin++) {
      payload_widen(wave, twin ? payload.twin : payload.real);
      if (in->traits & TRANSPOSES)
        transpose(wave, twin ? payload.twin : payload.real, in->access.element_bits);
    }
    payload_to_registers(wave, in->results[0].first + part * registers, registers, &payload, has_twin);
  }
}

void run_lds_write(Wave *wave, RegisterFile *file, const Instruction *in) {
  (void)file;
  // With equal offsets a paired write stores only its first value.
  unsigned parts = in->traits & PAIRED && in->access.offsets[0] != in->access.offsets[1] ? 2 : 1;
  for (unsigned part = 0; part < parts; part++) {
    Vgpr addresses;
    Payload payload;
    find_addresses(wave, in, part, addresses);
    payload_from_registers(wave, &in->sources[1 + part], &payload);
    lds_write(wave, addresses, in->access.bytes, &payload);
  }
}

static void apply_atomic(const Access *access, uint32_t mode, uint8_t *cell, uint32_t *value, const uint32_t *compare) {
  uint64_t old = 0;
  memcpy(&old, cell, access->bytes);
  uint64_t result = atomic_result(access, mode, old, dwords_as_integer(value, access->bytes),
                                  dwords_as_integer(compare, access->bytes));
  memcpy(cell, &result, access->bytes);
  memcpy(value, &old, access->bytes);
}

void run_lds_atomic(Wave *wave, RegisterFile *file, const Instruction *in) {
  Vgpr addresses;
  Payload values, compared;
  find_addresses(wave, in, 0, addresses);
  payload_from_registers(wave, &in->sources[in->source_count - 1], &values);
  payload_from_registers(wave, &in->sources[1], &compared);
  EACH_SET_BIT(lane, active_lanes(file)) {
    check_range(wave, addresses[lane], in->access.bytes, lane);
    lds_note_write(wave, addresses[lane], in->access.bytes, NULL);
    apply_atomic(&in->access, wave->mode, wave->group->lds + addresses[lane], values.real[lane], compared.real[lane]);
    apply_atomic(&in->access, wave->mode, wave->group->twin_lds + addresses[lane], values.twin[lane],
                 compared.twin[lane]);
  }
  payload_to_registers(wave, in->results[0].first, in->results[0].count, &values, true);
}

void decode_lds_operands(const Syntax *syntax, bool returns, Instruction *in) {
  in->unit = UNIT_LDS;
  in->traits |= TOUCHES_MEMORY;
  if (returns)
    add_result(in, syntax->operands[0]);
  for (int i = in->result_count; i < syntax->operand_count; i++)
    add_source(in, syntax->operands[i]);
  if (!(in->traits & PAIRED))
    in->access.offsets[0] = bit_field(syntax->word, 0, 16);
}
