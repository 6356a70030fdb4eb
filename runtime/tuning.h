/* Tuning results: for one problem and target, the schedule that replaces the shipped one. */
#ifndef ATTNC_RUNTIME_TUNING_H
#define ATTNC_RUNTIME_TUNING_H

#include "lib/problem.h"
#include "runtime/cache.h"

/* `schedule` is one line of attnc_compiler_schedules. If `path` is not NULL, it receives the file's name. */
attnc_status tuning_store(const Cache *cache, const Problem *problem, const char *target, const char *schedule,
                          char path[PATH_MAX], attnc_error *error);

/* Gives NULL if there is no readable result. The caller frees the schedule. */
attnc_status tuning_load(const Cache *cache, const Problem *problem, const char *target, char **schedule,
                         attnc_error *error);

#endif
