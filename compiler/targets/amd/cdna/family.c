/* The CDNA family, whose instruction set is gfx9. */
#include "compiler/targets/amd/cdna/cdna.h"

/* A full field of s_waitcnt waits for nothing. */
enum { ANY_LOADS = 63, ANY_EXPORTS = 7, ANY_LDS_ACCESSES = 15 };

static void wait_for(Builder *b, int loads, int lds_accesses) {
  int counts = (loads & 15) | ANY_EXPORTS << 4 | lds_accesses << 8 | loads >> 4 << 14;
  OP(b, "rocdl.s.waitcnt", ATTRS({"bitfield", attr_i32(b, counts)}));
}

static void wait_for_loads(Builder *b, int left) {
  wait_for(b, left < ANY_LOADS ? left : ANY_LOADS - 1, ANY_LDS_ACCESSES);
}

static void wait_for_lds(Builder *b) { wait_for(b, ANY_LOADS, 0); }

static Val join_lanes(Lowering *l, Val value, int distance, Val (*join)(Builder *, Val, Val)) {
  Builder *b = l->b;
  Val bits = ll_bitcast(b, value, b->i32);
  if (!amd_chip(l->target)->swaps_lanes || distance < 16) {
    Val other = amd_read_lane(l, bits, ir_xor(b, l->lane, ir_i32(b, distance)));
    return join(b, value, ll_bitcast(b, other, type_of(value)));
  }
  MlirAttribute no = mlirBoolAttrGet(b->context, false);
  Val swapped = VAL(b, ir_format(b, "rocdl.permlane%d.swap", distance), ir_type(b, "!llvm.struct<(i32, i32)>"),
                    IN(bits, bits), ATTRS({"fi", no}, {"boundControl", no}));
  Val halves[2];
  for (int64_t i = 0; i < 2; i++) {
    Val half =
        VAL(b, "llvm.extractvalue", b->i32, IN(swapped), ATTRS({"position", mlirDenseI64ArrayGet(b->context, 1, &i)}));
    halves[i] = ll_bitcast(b, half, type_of(value));
  }
  return join(b, halves[0], halves[1]);
}

#define FOUR_GROUPS(mask, lanes) (mask), (mask) << (lanes), (mask) << 2 * (lanes), (mask) << 3 * (lanes)

static const LaneGroups writes[] = {
    {.banks = 32, .groups = {FOUR_GROUPS(0xffffULL, 16)}},
    {.banks = 32, .groups = {FOUR_GROUPS(0xffULL, 8), FOUR_GROUPS(0xffULL << 32, 8)}},
};

static const AmdFamily gfx9 = {
    .simds = 4,
    .buffer_flags = 0x20000, /* 32-bit data */
    .hides_vector_work = true,
    .wait_for_loads = wait_for_loads,
    .wait_for_lds = wait_for_lds,
    .writes = writes,
};

const Family cdna_family = {
    .vendor = &amd_vendor,
    .details = &gfx9,
    .mmas = cdna_mmas,
    .vocabulary = &amd_vocabulary,
    .pipeline = &barrier_pipeline,
    .mma_layouts = amd_mma_layouts,
    .place_slot = amd_place_slot,
    .workers = amd_workers,
    .lower_kernel = amd_lower_kernel,
    .join_lanes = join_lanes,
    .widen_fp8 = amd_widen_fp8,
    .narrow_fp8 = amd_narrow_fp8,
    .pack_bytes = amd_pack_bytes,
    .bytes = AMD_BYTE_SCALE,
    .pick_bytes = amd_pick_bytes,
    .converts_integers = true,
    .lowerings = amd_lowerings,
};
