/* attnc check with a device: what each `compute` loses and gains on the caller's own tensors. */
#ifndef ATTNC_TOOLS_ATTNC_COMMANDS_MODES_H
#define ATTNC_TOOLS_ATTNC_COMMANDS_MODES_H

#include "tools/attnc/device/job.h"

/* Reports the loaded job's own mode, which must keep its limits, and if that is native every other mode too. With
 * `has_stored`, the workload's `out` is another kernel's result, and is reported beside them. */
attnc_status compare_modes(Job *job, const Expectation *expectation, bool has_stored, attnc_error *error);

#endif
