#ifndef ATTNC_COMPILER_GRAPH_H
#define ATTNC_COMPILER_GRAPH_H

#include "compiler/ir/builder.h"
#include "lib/problem.h"

/* Fills an empty module with the attn graph of a CompileRequest. */
void build_graph(Builder *b, Op module, const void *data);

/* A new attn.input for one of the problem's tensors. */
Val graph_input(Builder *b, const Problem *problem, const char *name);

#endif
