/* The facts about each CDNA chip. */
#include "compiler/targets/amd/cdna/cdna.h"

#define BOTH_HALVES(mask) (mask), (uint64_t)(mask) << 32

static const LaneGroups reads_of_32_banks[] = {
    {.banks = 32, .groups = {BOTH_HALVES(0x0000ffff), BOTH_HALVES(0xffff0000)}},
    {.banks = 32,
     .groups = {BOTH_HALVES(0x00f0000f), BOTH_HALVES(0x000f00f0), BOTH_HALVES(0xf0000f00), BOTH_HALVES(0x0f00f000)}},
};

static const LaneGroups reads_of_64_banks[] = {
    {.banks = 64, .groups = {BOTH_HALVES(0xffffffff)}},
    {.banks = 64, .groups = {BOTH_HALVES(0x0ff0f00f), BOTH_HALVES(0xf00f0ff0)}},
};

static const AmdChip cdna2 = {
    .usual_waves = 2,
    .roomy_waves = 1,
    .direct_bytes = 4,
    .reads = reads_of_32_banks,
    .correct_product = cdna_add_subnormals,
};

static const AmdChip cdna3 = {.usual_waves = 2, .roomy_waves = 1, .direct_bytes = 4, .reads = reads_of_32_banks};

static const AmdChip cdna4 = {
    .usual_waves = 2,
    .roomy_waves = 1,
    .direct_bytes = 16,
    .transposing_reads = true,
    .swaps_lanes = true,
    .rounds_bf16 = true,
    .reads = reads_of_64_banks,
};

/* Packed f32 arithmetic cannot overlap a matrix instruction. LLVM leaves no wait state after v_fma_mixhi_f16, which
 * writes half a register, and those instructions flush subnormal fp16 along with f32. */
static const char features[] = "-packed-fp32-ops,-fma-mix-insts";

const Target gfx90a_target = {
    .chip = &chips[CHIP_GFX90A],
    .family = &cdna_family,
    .details = &cdna2,
    .cpu = "gfx90a",
    .features = features,
};

const Target gfx942_target = {
    .chip = &chips[CHIP_GFX942],
    .family = &cdna_family,
    .details = &cdna3,
    .cpu = "gfx942",
    .features = features,
    .extensions = BYTE_MFMA,
};

const Target gfx950_target = {
    .chip = &chips[CHIP_GFX950],
    .family = &cdna_family,
    .details = &cdna4,
    .cpu = "gfx950",
    .features = features,
    .extensions = BYTE_MFMA | DEEP_MFMA,
};
