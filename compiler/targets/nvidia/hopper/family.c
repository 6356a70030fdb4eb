/* The Hopper family, its matrix instructions and its one chip. */
#include "compiler/targets/nvidia/hopper/hopper.h"
#include "compiler/targets/nvidia/nvidia.h"

/* Four lanes share a row, with `run` consecutive columns each, `repeats` times over. */
#define FRAGMENT(run, repeats)                                                                                         \
  {                                                                                                                    \
      .reg = DIGITS({run, COLUMN, 1}, {2, ROW, 8}, {repeats, COLUMN, 4 * (run)}),                                      \
      .lane = DIGITS({4, COLUMN, run}, {8, ROW, 1}),                                                                   \
      .wave = DIGITS({GROUP_WARPS, ROW, WARP_ROWS}),                                                                   \
  }

/* One wgmma has any multiple of these columns up to 256, and reads its right factor from shared memory. */
static const MmaShape shape_64x16 = {.rows = 64,
                                     .columns = 8,
                                     .depth = 16,
                                     .depth_unit = 16,
                                     .column_unit = 16,
                                     .left = FRAGMENT(2, 2),
                                     .result = FRAGMENT(2, 1)};
static const MmaShape shape_64x32 = {
    .rows = 64, .columns = 8, .depth = 32, .left = FRAGMENT(4, 2), .result = FRAGMENT(2, 1)};

/* warp_products.c lays out the factors of mma.sync. */
static const MmaShape shape_16x16 = {
    .rows = 16,
    .columns = 8,
    .depth = 16,
    .depth_unit = 16,
    .column_unit = 16,
    .right = {.reg = DIGITS({2, ROW, 1}, {2, ROW, 8}), .lane = DIGITS({4, ROW, 2}, {8, COLUMN, 1})},
    .result = {.reg = DIGITS({2, COLUMN, 1}, {2, ROW, 8}), .lane = DIGITS({4, COLUMN, 2}, {8, ROW, 1})}};

/* A wgmma's name follows the shape in PTX. The others are LLVM's. */
static const Mma mmas[] = {
    {.name = "f32.bf16.bf16", .factor = ATTNC_BF16, .shape = &shape_64x16},
    {.name = "f32.f16.f16", .factor = ATTNC_FP16, .shape = &shape_64x16},
    {.name = "f32.e4m3.e4m3", .factor = ATTNC_FP8, .shape = &shape_64x32},
    {.name = "s32.s8.s8", .factor = ATTNC_I8, .shape = &shape_64x32},
    {.name = "mma.m16n8k16.row.col.bf16", .factor = ATTNC_BF16, .shape = &shape_16x16, .operand_type = "i32"},
    {.name = "mma.m16n8k16.row.col.f32.f32",
     .factor = ATTNC_FP16,
     .shape = &shape_16x16,
     .operand_type = "vector<2xf16>"},
    {0},
};

static const ScheduleKey keys[] = {
    SCHEDULE_KEY(HopperSchedule, turns, .most = 1, .needs_sweep = true),
    SCHEDULE_KEY(HopperSchedule, cluster, .most = 2, .needs_sweep = true, VALUES(0, 2)),
    SCHEDULE_KEY(HopperSchedule, roomy_producer, .most = 1, .needs_sweep = true),
    SCHEDULE_KEY(HopperSchedule, prefetch, .most = 1, .needs_sweep = true),
    SCHEDULE_KEY(HopperSchedule, item_buffers, .most = 4, .needs_sweep = true),
    {0},
};

/* With these two, ping-pong covers the stages between them instead of the products. */
static const StageKind stages[] = {{.name = "take", .needs = "turns"}, {.name = "pass", .needs = "turns"}, {0}};

static const Vocabulary vocabulary = {.keys = keys, .stages = stages};

static const Family hopper_family = {
    .vendor = &nvidia_vendor,
    .mmas = mmas,
    .vocabulary = &vocabulary,
    .pipeline = &queue_pipeline,
    .mma_layouts = hopper_mma_layouts,
    .place_slot = hopper_place_slot,
    .workers = hopper_workers,
    .lower_kernel = hopper_lower_kernel,
    .join_lanes = hopper_join_lanes,
    .widen_fp8 = hopper_widen_fp8,
    .narrow_fp8 = hopper_narrow_fp8,
    .pack_bytes = hopper_pack_bytes,
    .bytes = {.unit = 0x1p-24},
    .pick_bytes = hopper_pick_bytes,
    .lowerings = hopper_lowerings,
};

const Target sm_90_target = {
    .chip = &chips[CHIP_SM_90],
    .family = &hopper_family,
    .cpu = "sm_90a",
    .features = "+ptx81",
};
