#ifndef ATTNC_TOOLS_REFERENCE_PARALLEL_H
#define ATTNC_TOOLS_REFERENCE_PARALLEL_H

#include <stdbool.h>
#include <stdint.h>

/* Runs task(context, 0) to task(context, count - 1) on the cores that this process may use. False if a task was. */
bool parallel_for(int64_t count, bool (*task)(void *context, int64_t index), void *context);

#endif
