/* Tuning results: for one problem and target, the schedule that replaces the shipped one. docs/cache.md has the
 * format, which every later release must read. */
#ifndef ATTNC_RUNTIME_TUNING_H
#define ATTNC_RUNTIME_TUNING_H

#include "lib/problem.h"
#include "runtime/cache.h"

/* `schedule` is one line of attnc_compiler_schedules. If `path` is not NULL, it receives the file's name. */
attnc_status tuning_store(const Cache *cache, const attnc_problem *problem, const char *target, const char *schedule,
                          char path[PATH_MAX], attnc_error *error);

/* Gives the schedule for the caller to free, or NULL if there is none. Only a lack of memory fails it: a file that
 * cannot be used is passed over, and the cache's log says why. */
attnc_status tuning_load(const Cache *cache, const Problem *problem, const char *target, char **schedule,
                         attnc_error *error);

#endif
