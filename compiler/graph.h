#ifndef ATTNC_COMPILER_GRAPH_H
#define ATTNC_COMPILER_GRAPH_H

#include "compiler/ir/builder.h"

/* Fills an empty module with the attn graph of a CompileRequest. */
void build_graph(Builder *b, Op module, const void *data);

#endif
