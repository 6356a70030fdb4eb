/* A problem with its sizes and its tensors on the host. */
#ifndef ATTNC_TOOLS_ATTNC_WORKLOAD_H
#define ATTNC_TOOLS_ATTNC_WORKLOAD_H

#include "tools/attnc/command.h"
#include "tools/reference/tensor.h"

/* Starts as {0}. Free it even after a failure. */
typedef struct {
  Problem problem;
  TensorSet tensors;            /* in the order of the problem's */
  bool lacks_saved;             /* a backward problem's `out` and `lse` are still to be computed */
  const attnc_options *options; /* for their fills; NULL if the tensors come from files */
} Workload;

/* Reads the input files, and completes the invocation's problem from their types and shapes. The tensors that the
 * files lack get a shape and no data. */
attnc_status workload_read(const Invocation *invocation, const char *target, Workload *workload, attnc_error *error);

/* The same without files. Sizes that are NOT_GIVEN get their defaults. */
attnc_status workload_shape(const attnc_options *options, Sizes sizes, const char *target, Workload *workload,
                            attnc_error *error);

Sizes sizes_with_defaults(Sizes sizes, const Problem *problem);

typedef enum {
  FOR_RESULTS, /* every tensor gets storage, and softmax rows are peaked */
  FOR_TIMING,  /* outputs and matrices get none: the launcher repeats one block of random data on the device */
} Purpose;

/* Makes seeded random data for the inputs that have none. */
attnc_status workload_fill(Workload *workload, Purpose purpose, int64_t seed, attnc_error *error);

void workload_free(Workload *workload);

/* Such as "q bf16 [1,256,32,128], k bf16 ...". */
void workload_describe(const Workload *workload, Text *text);

#endif
