/* Seeded random inputs. A value depends on the seed, the tensor's name and its index, and never on the threads. */
#ifndef ATTNC_TOOLS_ATTNC_RANDOM_H
#define ATTNC_TOOLS_ATTNC_RANDOM_H

#include "tools/attnc/workload.h"

/* Fills one of the workload's inputs with values that suit it. */
attnc_status random_input(const Workload *workload, HostTensor *tensor, int64_t seed, attnc_error *error);

/* Fills any tensor of floats with standard normal values. */
void random_normal(HostTensor *tensor, int64_t seed);

#endif
