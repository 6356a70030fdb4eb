/* The shipped schedules. docs/performance.md has the figures behind them. */
#include "compiler/amd/amd.h"

/* One block's second product runs beside the next block's first, with one sync between them. */
#define SECOND_HALF "exp,sum,round,pv,mask@1,max@1,shift@1,rescale@1"
#define TWO_SLOTS "order=qk@1,k.land@2,v.land,sync,k@3,v@1," SECOND_HALF

#define FORWARD "attn.attention"

const ScheduleRow cdna3_schedules[] = {
    {FORWARD, 0, 0, NULL, "rows=256 keys=32 waves=8 mma=32 lazy=8 spread=8 lookahead=8 " TWO_SLOTS},
    {FORWARD, 0, 64, NULL, "keys=64"},
    {FORWARD, 0, 0, "short", "rows=128 waves=4"},
    {FORWARD, 129, 0, NULL,
     "rows=128 keys=32 waves=8 mma=16 order=k.land@1,sync,k@2,qk@1,v.land,sync,v@1," SECOND_HALF},
    {0},
};

const ScheduleRow cdna4_schedules[] = {
    {FORWARD, 0, 0, NULL, "rows=256 keys=64 waves=8 mma=32 lazy=8 spread=8 direct=1 lookahead=6 " TWO_SLOTS},
    {FORWARD, 0, 0, "short", "rows=128 waves=4"},
    {FORWARD, 129, 0, NULL, "rows=128 keys=32 waves=8 mma=16"},
    {0},
};

const char *const amd_variations[] = {
    "rows=128 waves=4", "keys=32", "keys=64", "direct=0", "direct=1", "lookahead=4", "lookahead=12", NULL,
};
