/* The RDNA families in waves of 32 lanes: gfx11, which is RDNA 3 and 3.5, and gfx12, which is RDNA 4. */
#include "compiler/targets/amd/rdna/rdna.h"

/* ---- Across lanes ---- */

static Val other_half(Lowering *l, Val word) {
  Builder *b = l->b;
  MlirAttribute no = mlirBoolAttrGet(b->context, false), yes = mlirBoolAttrGet(b->context, true);
  Val first_lanes = ir_i32(b, 0x76543210), last_lanes = ir_i32(b, (int32_t)0xfedcba98);
  return VAL(b, "rocdl.permlanex16", b->i32, IN(ll_poison(b, b->i32), word, first_lanes, last_lanes),
             ATTRS({"fi", no}, {"boundControl", yes}));
}

static Val neighbour(Lowering *l, Val word, int distance) {
  enum { ROW_XMASK = 0x160, ALL = 15 };
  Builder *b = l->b;
  return VAL(b, "rocdl.update.dpp", b->i32, IN(ll_poison(b, b->i32), word),
             ATTRS({"dppCtrl", attr_i32(b, ROW_XMASK + distance)}, {"rowMask", attr_i32(b, ALL)},
                   {"bankMask", attr_i32(b, ALL)}, {"boundCtrl", mlirBoolAttrGet(b->context, true)}));
}

static Val join_lanes(Lowering *l, Val value, int distance, Val (*join)(Builder *, Val, Val)) {
  Val bits = ll_bitcast(l->b, value, l->b->i32);
  Val other = distance == 16 ? other_half(l, bits) : neighbour(l, bits, distance);
  return join(l->b, value, ll_bitcast(l->b, other, type_of(value)));
}

/* ---- The LDS, which no load fills directly ---- */

/* A full field of s_waitcnt waits for nothing. */
static void gfx11_wait_for_lds(Builder *b) {
  enum { ANY_EXPORTS = 7, ANY_LOADS = 63 << 10 };
  OP(b, "rocdl.s.waitcnt", ATTRS({"bitfield", attr_i32(b, ANY_LOADS | ANY_EXPORTS)}));
}

static void gfx12_wait_for_lds(Builder *b) {
  OP(b, "rocdl.s.wait.dscnt", ATTRS({"count", mlirIntegerAttrGet(b->i16, 0)}));
}

const LaneGroups rdna_consecutive_lanes[] = {
    {.banks = 32, .groups = {0xffff, 0xffff0000}},
    {.banks = 32, .groups = {0xff, 0xff00, 0xff0000, 0xff000000}},
};

enum { RAW_WORDS = 0x31004000 }; /* 32-bit data, whose offsets are checked in bytes */

/* LLVM cannot be kept from v_fma_mix here, which would flush subnormal fp16 along with f32. */
#define DETAILS(wait)                                                                                                  \
  {.simds = 4,                                                                                                         \
   .buffer_flags = RAW_WORDS,                                                                                          \
   .keeps_denormals = true,                                                                                            \
   .wait_for_lds = (wait),                                                                                             \
   .writes = rdna_consecutive_lanes}

static const AmdFamily gfx11 = DETAILS(gfx11_wait_for_lds), gfx12 = DETAILS(gfx12_wait_for_lds);

#define SHARED_PARTS                                                                                                   \
  .vendor = &amd_vendor, .vocabulary = &amd_vocabulary, .pipeline = &barrier_pipeline, .mma_layouts = amd_mma_layouts, \
  .place_slot = amd_place_slot, .workers = amd_workers, .lower_kernel = amd_lower_kernel, .join_lanes = join_lanes,    \
  .pack_bytes = amd_pack_bytes, .bytes = AMD_BYTE_SCALE, .pick_bytes = amd_pick_bytes, .converts_integers = true,      \
  .lowerings = amd_lowerings

const Family rdna3_family = {
    SHARED_PARTS, .details = &gfx11, .mmas = rdna3_mmas, .widen_fp8 = rdna3_widen_fp8, .narrow_fp8 = rdna3_narrow_fp8,
};

const Family rdna4_family = {
    SHARED_PARTS, .details = &gfx12, .mmas = rdna4_mmas, .widen_fp8 = amd_widen_fp8, .narrow_fp8 = amd_narrow_fp8,
};
