/* What the schedules of the gated delta rule may say. */
#include "compiler/algorithms/linear/linear.h"

#define SWEEP_KEYS                                                                                                     \
  SCHEDULE_KEY(LinearSchedule, rows, .least = 16, .most = 256, .is_divided = true),                                    \
      SCHEDULE_KEY(LinearSchedule, keys, .least = 16, .most = 256),                                                    \
      SCHEDULE_KEY(LinearSchedule, segment, .most = 65536, VALUES(0, 256, 512, 1024, 2048)),                           \
      SCHEDULE_KEY(LinearSchedule, shared_inputs, .most = 1), SCHEDULE_KEY(LinearSchedule, shared_out, .most = 1)

static const ScheduleKey linear_keys[] = {
    SWEEP_KEYS,
    SCHEDULE_KEY(LinearSchedule, channels, .most = 64, VALUES(32, 64)),
    SCHEDULE_KEY(LinearSchedule, load_ahead, .most = 1),
    SCHEDULE_KEY(LinearSchedule, lazy, .most = 8, NOT_TUNED),
    {0},
};

static const StageKind linear_stages[] = {
    {.name = "inputs", .copies = true},
    {.name = "y", .copies = true},
    {.name = "z", .copies = true},
    {.name = "gates"},
    {.name = "share"},
    {.name = "recall"},
    {.name = "query"},
    {.name = "decay"},
    {.name = "residual"},
    {.name = "output"},
    {.name = "update"},
    {.name = "stash", .needs = "shared_out"},
    {.name = "store"},
    {0},
};

const Vocabulary linear_vocabulary = {
    .name = "the gated delta rule", .section = "linear", .keys = linear_keys, .stages = linear_stages};

static const ScheduleKey linear_scan_keys[] = {
    SWEEP_KEYS,
    SCHEDULE_KEY(LinearSchedule, shared_snapshots, .most = 1),
    {0},
};

static const StageKind linear_scan_stages[] = {
    {.name = "inputs", .copies = true},
    {.name = "z", .copies = true},
    {.name = "gates"},
    {.name = "share"},
    {.name = "snapshot"},
    {.name = "recall"},
    {.name = "decay"},
    {.name = "residual"},
    {.name = "update"},
    {.name = "stash", .needs = "shared_out"},
    {.name = "store"},
    {0},
};

const Vocabulary linear_scan_vocabulary = {.name = "the gated delta rule's scan",
                                           .section = "linear_scan",
                                           .keys = linear_scan_keys,
                                           .stages = linear_scan_stages};

static const ScheduleKey linear_decode_keys[] = {
    SCHEDULE_KEY(LinearSchedule, rows, .least = 16, .most = 256, .is_divided = true),
    {0},
};

const Vocabulary linear_decode_vocabulary = {
    .name = "the gated delta rule's decode", .section = "linear_decode", .keys = linear_decode_keys};

static const ScheduleKey linear_backward_keys[] = {
    SWEEP_KEYS,
    SCHEDULE_KEY(LinearSchedule, channels, .most = 64, VALUES(32, 64)),
    SCHEDULE_KEY(LinearSchedule, load_ahead, .most = 2),
    SCHEDULE_KEY(LinearSchedule, lazy, .most = 8, NOT_TUNED),
    {0},
};

static const StageKind linear_backward_stages[] = {
    {.name = "inputs", .copies = true},
    {.name = "y", .copies = true},
    {.name = "z", .copies = true},
    {.name = "gates"},
    {.name = "share"},
    {.name = "snapshot"},
    {.name = "recall"},
    {.name = "decay"},
    {.name = "residual"},
    {.name = "output"},
    {.name = "update"},
    {.name = "stash", .needs = "shared_out"},
    {.name = "store"},
    {0},
};

const Vocabulary linear_backward_vocabulary = {.name = "the gated delta rule's gradients",
                                               .section = "linear_backward",
                                               .keys = linear_backward_keys,
                                               .stages = linear_backward_stages};
