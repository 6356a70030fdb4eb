#include "sim/session.h"

#include "sim/attnc_sim.h"

#include <stdlib.h>
#include <string.h>

static _Thread_local char *warnings;

static void gather_warnings(const Launch *launch) {
  const Kernel *kernel = launch->kernel;
  for (size_t i = 0; i < kernel->instruction_count; i++) {
    if (!launch->warnings[i])
      continue;
    char line[MESSAGE_SIZE], *longer;
    snprintf(line, sizeof line, "%s kernel %s, at %s: %s\n", kernel->chip->arch, kernel->name,
             describe(&kernel->instructions[i]), (const char *)launch->warnings[i]);
    if (!strstr(attnc_sim_warnings(), line) && asprintf(&longer, "%s%s", attnc_sim_warnings(), line) >= 0) {
      free(warnings);
      warnings = longer;
    }
  }
}

hipError_t session_launch(const Launch *launch, bool timed, double *milliseconds) {
  (void)timed, (void)milliseconds;
  hipError_t status = launch_execute(launch);
  gather_warnings(launch);
  return status;
}

hipError_t session_require_model(const Chip *chip) {
  return fail(hipErrorNotSupported, "the simulator has no timing model of %s", chip->arch);
}

const char *attnc_sim_warnings(void) { return warnings ? warnings : ""; }

void attnc_sim_reset(void) {
  free(warnings);
  warnings = NULL;
}
