// RDNA's buffer resources, and RDNA4's transposing loads.
#include "sim/core/fault.h"
#include "sim/isa/common/memory_access.h"
#include "sim/isa/rdna/rdna.h"

// OOB_SELECT, from section 9.4.1 of the manuals.
typedef enum { BOUND_INDEX_AND_STRIDE, BOUND_INDEX, BOUND_NONE, BOUND_BYTES } Bound;

void rdna_buffer_addressing(Wave *wave, const Instruction *in, Footprint *footprint) {
  static const unsigned stride_scales[] = {1, 4, 8, 32};
  const uint32_t *resource = &wave->real.scalars[in->sources[SCALAR_BASE].first];
  uint64_t base = resource[0] | (uint64_t)bit_field(resource[1], 0, 16) << 32, num_records = resource[2];
  uint64_t stride = bit_field(resource[1], 16, 14) * stride_scales[bit_field(resource[3], 18, 2)];
  uint64_t scalar_offset = (uint32_t)read_scalar(&wave->real, &in->sources[SCALAR_OFFSET]);
  Bound bound = bit_field(resource[3], 28, 2);
  if (resource[1] >> 30 || resource[3] >> 23 & 1)
    fault(wave, "the simulator has no swizzled or lane-indexed buffers on this chip");
  if (num_records && (!bit_field(resource[3], 12, 6) || resource[3] >> 30))
    fault(wave, "the buffer resource's data format is 0, or its type is not, which hardware takes as no buffer");
  const uint32_t *indices = address_vgpr(wave, in, 0, in->access.indexed);
  const uint32_t *offsets = address_vgpr(wave, in, in->access.indexed, in->access.offset_in_register);
  EACH_SET_BIT(lane, active_lanes(&wave->real)) {
    uint32_t offset = offsets[lane] + in->access.offsets[0];
    footprint->addresses[lane] = base + scalar_offset + indices[lane] * stride + offset;
    if (bound == BOUND_BYTES)
      footprint->bytes[lane] = bytes_within(in, scalar_offset + offset, num_records);
    else if (bound == BOUND_NONE ? !num_records : indices[lane] >= num_records)
      footprint->bytes[lane] = 0;
    else if (bound == BOUND_INDEX_AND_STRIDE)
      footprint->bytes[lane] = bytes_within(in, offset, stride);
  }
}

// Eight lanes pool eight elements each, and the lane in place n of a group of eight takes every one's nth element. With
// 16 bits those are the group's own lanes. With 8 they are four lanes of each group in a row of 16.
static void run_transposing_load(Wave *wave, RegisterFile *file, const Instruction *in) {
  if (!active_lanes(file))
    return;
  if (active_lanes(file) != wave->all_lanes)
    fault(wave, "a transposing load needs every lane active");
  run_load(wave, file, in);
  const Operand *result = &in->results[0];
  unsigned bits = in->access.element_bits;
  Vgpr loaded[4];
  memcpy(loaded, vgpr_of(file, result->first), result->count * sizeof(Vgpr));
  memset(vgpr_of(file, result->first), 0, result->count * sizeof(Vgpr));
  EACH_LANE(lane, RDNA_LANES)
    for (unsigned item = 0, taken = lane % 8 * bits; item < 8; item++) {
      unsigned from = bits == 16 ? (lane & ~7u) + item : (lane & 16) + item / 4 * 8 + (lane & 8) / 2 + item % 4;
      vgpr_of(file, result->first + item * bits / 32)[lane] |= bit_field(loaded[taken / 32][from], taken % 32, bits)
                                                               << item * bits % 32;
    }
}

bool rdna_decode_memory(const Syntax *syntax, Instruction *in) {
  const char *size = syntax->name;
  if (!consume(&size, "global_load_tr_"))
    return !modifier(syntax, "tfe") && decode_memory(syntax, in);
  Syntax plain = *syntax;
  plain.name = strcmp(size, "b64") != 0 ? "global_load_b128" : "global_load_b64";
  if (!decode_memory(&plain, in))
    return false;
  in->run = run_transposing_load;
  in->traits |= TRANSPOSES;
  in->access.element_bits = in->access.bytes;
  return true;
}
