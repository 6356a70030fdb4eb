/* What a command found, as labelled lines or as one JSON object. Each fact is given in both forms at once. */
#ifndef ATTNC_TOOLS_ATTNC_FORMATS_REPORT_H
#define ATTNC_TOOLS_ATTNC_FORMATS_REPORT_H

#include "tools/attnc/data/workload.h"
#include "tools/attnc/device/runner.h"
#include "tools/reference/reference.h"

#include <jansson.h>

typedef struct {
  json_t *object; /* NULL for lines */
} Report;

Report report_begin(bool json);

/* Takes `fields`, an object whose keys join the report's, or NULL. */
__attribute__((format(printf, 4, 5))) void report_fact(Report *report, json_t *fields, const char *label,
                                                       const char *format, ...);

/* JSON has no infinity. */
json_t *finite_or_null(double value);

/* Prints the JSON object, unless the command failed before it had a result. */
void report_end(Report *report, attnc_status status);

void report_device(Report *report, const Runner *runner);
void report_problem(Report *report, const Workload *workload);
void report_plan(Report *report, const Runner *runner);

/* Prints what the simulator has to say against the kernels that it ran. */
void report_warnings(Report *report, const Runner *runner);

/* Judges the workload's outputs, and fails with WRONG_RESULT if one is wrong. `report` may be NULL. `worst` receives
 * the largest error as a share of its limit, and may be NULL too. */
attnc_status report_check(Report *report, const Expectation *expectation, const Workload *workload, double *worst,
                          attnc_error *error);

#endif
