/* What a schedule of forward attention may say. */
#include "compiler/algorithms/forward/forward.h"

static const ScheduleKey forward_keys[] = {
    SCHEDULE_KEY(ForwardSchedule, rows, .least = 16, .most = 256, TILE_SIZES, .is_divided = true),
    SCHEDULE_KEY(ForwardSchedule, keys, .least = 16, .most = 256, TILE_SIZES),
    SCHEDULE_KEY(ForwardSchedule, lazy, .most = 8, NOT_TUNED),
    SCHEDULE_KEY(ForwardSchedule, shared_q, .most = 1),
    SCHEDULE_KEY(ForwardSchedule, shared_rope, .most = 1),
    SCHEDULE_KEY(ForwardSchedule, pack, .most = 1),
    SCHEDULE_KEY(ForwardSchedule, split, .most = 64, VALUES(0, 1, 2, 3, 4, 5, 6, 7, 8)),
    SCHEDULE_KEY(ForwardSchedule, spread, .most = 64, VALUES(0, 1, 64)),
    SCHEDULE_KEY(ForwardSchedule, scan, .most = 1),
    SCHEDULE_KEY(ForwardSchedule, to_fp16, .most = 1),
    SCHEDULE_KEY(ForwardSchedule, to_bf16, .most = 1, NOT_TUNED),
    SCHEDULE_KEY(ForwardSchedule, widen_once, .most = 1, NOT_TUNED),
    SCHEDULE_KEY(ForwardSchedule, shared_weights, .most = 1),
    SCHEDULE_KEY(ForwardSchedule, tail, .most = 64, VALUES(0, 16, 32)),
    SCHEDULE_KEY(ForwardSchedule, rough, .most = ROUGH_BYTES, NOT_TUNED),
    {0},
};

static const StageKind forward_stages[] = {
    {.name = "k", .copies = true},
    {.name = "v", .copies = true},
    {.name = "reads"},
    {.name = "qk"},
    {.name = "mask"},
    {.name = "max"},
    {.name = "shift"},
    {.name = "rescale"},
    {.name = "exp"},
    {.name = "sum"},
    {.name = "round"},
    {.name = "pv"},
    {0},
};

const Vocabulary forward_vocabulary = {
    .name = "forward attention", .section = "forward", .keys = forward_keys, .stages = forward_stages};

/* The same kernel, with the small tiles that suit a few tokens. */
const Vocabulary decode_vocabulary = {
    .name = "forward attention", .section = "decode", .keys = forward_keys, .stages = forward_stages};
