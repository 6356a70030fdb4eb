/* The algorithms. Each turns one attn op into kernels at the end of the module, for every target. */
#ifndef ATTNC_COMPILER_ALGORITHMS_ALGORITHMS_H
#define ATTNC_COMPILER_ALGORITHMS_ALGORITHMS_H

#include "compiler/ir/tile.h"

void build_forward(Builder *b, Op module, Op attention);
void build_gated_delta(Builder *b, Op module, Op op); /* the rule, or its scan alone */
void build_backward(Builder *b, Op module, Op op);
void build_rows_grad(Builder *b, Op module, Op op);

/* ---- What they share ---- */

/* Starts a kernel for a graph's op. `scalars` receives the kernel's own copy of each of the graph's scalars, and of the
 * tensors that the op's regions read. */
Op begin_kernel(Builder *b, Op op, const char *name, const char *const grid[3], Map *scalars);

/* The name of the caller's tensor that a graph value comes from or goes to, and that tensor inside a kernel. */
const char *tensor_name(Builder *b, Val value);
Val tensor_of(Builder *b, Val value);

#endif
