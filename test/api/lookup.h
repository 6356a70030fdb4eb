/* A problem for the real compiler and the simulator: each query is a copy of one key and far from all others, so its
 * output is exactly that key's value. */
#ifndef ATTNC_TEST_API_LOOKUP_H
#define ATTNC_TEST_API_LOOKUP_H

#include "test/api/check.h"

enum { HEAD_DIM = 64 };
extern const attnc_problem base_problem;
extern const Sizes small, tiny;

/* A problem with the same answer, and other code for each `number`. It points into `score`. */
attnc_problem variant(int number, char score[32]);

typedef struct {
  Sizes sizes;
  attnc_tensor tensors[ATTENTION_TENSORS];
  int64_t starts[ATTENTION_TENSORS]; /* in the pool */
  int64_t pool_size;
} Lookup;

/* Tensor i starts `skew` elements late, has `(i + 1) * gap` spare elements after each row, and holds its heads
 * outermost if i is odd. The pool counts in 2-byte elements. */
Lookup lay_out(Sizes sizes, int gap, int skew);

/* Also requires that nothing but the outputs has changed. It asserts nothing itself, so any thread can call it. */
attnc_status look_up(attnc_context *context, const attnc_plan *plan, Lookup lookup, attnc_error *cause);
attnc_status create_and_look_up(attnc_context *context, attnc_problem problem, Lookup lookup, attnc_error *cause);

attnc_context *open_context(const char *device);

/* From a new context to its end. It prints any failure. */
bool whole_job(attnc_problem problem);

/* The same for the deepest expression that is allowed, which takes the most stack. */
bool deepest_job(void);

#endif
