/* What sets one op apart: its table of tensors, its checks and its share of the key. */
#ifndef ATTNC_LIB_OPS_OP_H
#define ATTNC_LIB_OPS_OP_H

#include "lib/core/dtype.h"
#include "lib/core/problem.h"

/* The caller's problem in this release's layout, with operands that are known to have distinct names. */
typedef struct {
  attnc_problem problem;
  attnc_operand operands[MAX_TENSORS];
  const Chip *chip;
} Request;

/* NULL if the caller did not name that tensor of the op's. */
const attnc_operand *request_operand(const Request *request, const char *name);
static inline bool request_names(const Request *request, const char *name) { return request_operand(request, name); }

enum {
  TENSOR_OUTPUT = 1,
  TENSOR_OPTIONAL = 2,   /* in every plan, but a launch may leave it out */
  TENSOR_WHEN_NAMED = 4, /* only in plans whose operands name it */
  TENSOR_UPDATED = 8,    /* an output that is also read, or written only in part */
  TENSOR_INDEXED = 16,   /* see TensorSpec.indexed */
};

/* Several rows may share a name. The first that applies, and has the rank that the caller asked for, is taken. */
typedef struct TensorRow {
  const char *name;
  /* "head_dim", "v_head_dim", "rope_dim", "fixed_heads", "top_k", "rotary_pairs", "channels", "conv_width" and digits
   * are sizes that the plan fixes. "*" is any size. Any other name is an extent, and may end in "+1", or in "|1" if a
   * size of 1 will do too. */
  const char *axes[ATTNC_MAX_RANK];
  const char *row_axis; /* makes it a matrix */
  DtypeSet dtypes;
  attnc_dtype usual_dtype; /* default: the problem's */
  unsigned flags;
  bool (*applies)(const Request *request); /* default: always */
  const struct TensorRow *next;            /* in the row that ends a table: another table that continues it */
} TensorRow;

/* Adds the tensors of a table that ends with a NULL name, and refuses operands that it has no row for. */
attnc_status problem_add_tensors(Problem *problem, const Request *request, const TensorRow *rows, attnc_error *error);

/* Lets a launch give one tensor as both, if the problem has them with the same axes. In every plan, the wave or
 * workgroup that writes an element must then be the only one to read it, and read it first. The input may have an extra
 * first axis of parts. */
void problem_allow_in_place(Problem *problem, const char *output, const char *input);

void problem_add_scalar(Problem *problem, ScalarSpec scalar);

/* Adds the caller's own tensors and scalars, after all of the op's. */
attnc_status problem_add_own(Problem *problem, const Request *request, attnc_error *error);

/* Both extents must be axes of tensors already added. */
void problem_add_ratio(Problem *problem, const char *larger, const char *smaller, int factor);
void problem_add_bound(Problem *problem, const char *larger, const char *smaller, const char *reason);

/* One extent must be the blocks of `size` tokens that the other fills, if the problem has both. A tensor that was made
 * for another size of block then has the wrong shape. A packed batch has no such length. */
void problem_count_blocks(Problem *problem, const char *length, const char *blocks, int size);

attnc_status check_head_size(const char *field, int size, attnc_error *error);

/* Refuses by name whatever is set in `rest`: the request's problem, with the op's own options made zero. The types,
 * the operands, the heads, head_dim, the alignment promise and the hints belong to every op. */
attnc_status refuse_other_options(const Request *request, attnc_problem rest, attnc_error *error);

/* The same for the options of the gated delta rule and of the indexer, which attention does not take. */
attnc_status refuse_delta_options(const Request *request, attnc_error *error);
attnc_status refuse_indexer_options(const Request *request, attnc_error *error);

typedef struct {
  /* `problem` arrives with the fields that all ops share checked and filled in. */
  attnc_status (*resolve)(const Request *request, Problem *problem, attnc_error *error);
  /* Appends the op's own options to the key, each after a space. */
  void (*append_key)(const Problem *problem, Text *key);
} OpInfo;

extern const OpInfo attention_op, merge_op, quantise_op, append_op, gated_delta_op, gated_delta_scan_op, indexer_op,
    causal_conv_op, gated_norm_op;

#endif
