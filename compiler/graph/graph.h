#ifndef ATTNC_COMPILER_GRAPH_GRAPH_H
#define ATTNC_COMPILER_GRAPH_GRAPH_H

#include "compiler/ir/types.h"
#include "lib/core/problem.h"

/* Fills an empty module with the attn graph of a CompileRequest. */
void build_graph(Builder *b, Op module, const void *data);

/* The problem's tensors, by name. */
Type graph_type(Builder *b, const Problem *problem, const char *name);
Val graph_input(Builder *b, const Problem *problem, const char *name);
void graph_output(Builder *b, const Problem *problem, const char *name, Val value);

Val graph_scalar(Builder *b, Type type, const char *formula);

/* A table of these ends with a null tensor. */
typedef struct {
  const char *tensor;
  Role role;
} TensorRole;

/* Those that say where sequences and their keys lie. */
extern const TensorRole sequence_roles[];

/* Gives the op an extra operand for each of the table's tensors that the problem has. */
void add_roles(Builder *b, const Problem *problem, Op op, const TensorRole *roles);

/* Tells attention or an append what a row of k holds. */
void describe_keys(Builder *b, const Problem *problem, Op op);

/* ---- rows.c ---- */

/* What attention multiplies, after the problem's row ops, and its output after the gate. */
typedef struct {
  Val q, k, v;
} Factors;
Factors build_factors(Builder *b, const Problem *problem);
/* The real values of q, k or v, by that letter. Without a descale they are the factor itself. */
Val descaled(Builder *b, const Problem *problem, Val factor, char side);
Val build_gate(Builder *b, const Problem *problem, Val out);

void build_merge_graph(Builder *b, const Problem *problem);
void build_quantise_graph(Builder *b, const Problem *problem);
void build_append_graph(Builder *b, const Problem *problem);
void build_gated_norm_graph(Builder *b, const Problem *problem);

/* ---- gated_delta.c ---- */

void build_gated_delta_graph(Builder *b, const Problem *problem);
void build_causal_conv_graph(Builder *b, const Problem *problem);

/* ---- indexer.c ---- */

void build_indexer_graph(Builder *b, const Problem *problem);

/* ---- gradients.c ---- */

void build_dropout(Builder *b, const Problem *problem, Op attention);

/* Asks for the gradients of the graph so far. */
void build_gradients(Builder *b, const Problem *problem);

#endif
