/* What the command line needs of plans beyond the public API. */
#ifndef ATTNC_RUNTIME_PLAN_H
#define ATTNC_RUNTIME_PLAN_H

#include "lib/problem.h"

/* Like attnc_plan_create, but with one line of attnc_compiler_schedules, and without reading or writing the cache. */
attnc_status plan_create_scheduled(attnc_context *context, const attnc_problem *problem, const char *schedule,
                                   attnc_plan **plan, attnc_error *error);

typedef struct {
  bool from_cache;
  bool tuned;          /* a stored tuning result gave the schedule */
  double milliseconds; /* that creating the plan took */
} PlanOrigin;

const PlanOrigin *plan_origin(const attnc_plan *plan);
const Problem *plan_problem(const attnc_plan *plan);

#endif
