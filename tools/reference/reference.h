/* What a problem's outputs should be, in fp64, and how far a result is from that. */
#ifndef ATTNC_TOOLS_REFERENCE_REFERENCE_H
#define ATTNC_TOOLS_REFERENCE_REFERENCE_H

#include "tools/reference/row_formats.h"

typedef enum {
  MEASURE_ROWS, /* ‖result − reference‖ / ‖reference‖, over the whole tensor and for each row */
  MEASURE_LSE,  /* each value's distance, in units of 0.02, or more with `compute`, + 1e-5 |reference| */
  MEASURE_OWN,  /* each row's error by Expected.judge_row, in units of its limit */
} Measure;

typedef struct {
  int64_t index;         /* in the output tensor, taken as a list of rows */
  double least_norm;     /* a row that can cancel to nothing counts as at least this long */
  bool exact;            /* no rounding is involved, as in the zeros of a query that sees no key */
  bool untouched;        /* a launch leaves it as it was, so it has no share in the tensor's norm */
  double score_variance; /* of the query's scores, in a row of attention's LSE */
} ExpectedRow;

/* The right values of some or all rows of one output. */
typedef struct {
  const char *name;
  Measure measure;
  double limit;
  int64_t row_count, width;
  ExpectedRow *rows;
  double *values; /* [row_count][width] */
  bool has_terms; /* the result has two numbers for each value, which add up to it */
  attnc_compute compute;
  const RowFormat *format; /* of the result, or NULL */
  double (*judge_row)(const void *details, int64_t row, const HostTensor *result);
  const void *details;
} Expected;

typedef struct {
  int count;
  Expected outputs[MAX_TENSORS];
  void *details; /* owned: what the outputs of MEASURE_OWN share */
} Expectation;

/* For `rows` below: all of them, or all unless that takes more than a few seconds. */
enum { ROWS_ALL = -1, ROWS_AFFORDABLE = 0 };

/* Computes about `rows` rows of each output from the inputs in `tensors`. Free the result even after a failure. */
attnc_status reference_compute(const Problem *problem, const TensorSet *tensors, int64_t rows, Expectation *expectation,
                               attnc_error *error);
void expectation_free(Expectation *expectation);

/* Refuses inputs whose values make no sense, such as offsets that decrease. A kernel cannot, and gives NaN. */
attnc_status reference_check_inputs(const Problem *problem, const TensorSet *tensors, attnc_error *error);

/* The useful floating-point operations of one launch: hidden query-key pairs do not count. */
double reference_flops(const Problem *problem, const TensorSet *tensors);

/* The bytes that one launch has to read and write. Padding, and keys that no query sees, are not read. */
double reference_bytes(const Problem *problem, const TensorSet *tensors);

typedef struct {
  bool passed;
  double error;        /* to hold against Expected.limit */
  double row_error;    /* of the worst row, to hold against ROW_LIMIT_FACTOR times that */
  int64_t worst_row;   /* its index */
  int64_t nan_count;   /* in the whole tensor, not only in the rows that the reference has */
  int64_t first_nan;   /* the flat index of the first */
  bool nan_is_correct; /* the reference has NaN too, so the inputs are at fault */
} Verdict;

enum { ROW_LIMIT_FACTOR = 5 };

Verdict accuracy_judge(const Expected *expected, const HostTensor *result);

/* ---- For the ops' references ---- */

typedef enum { LIMIT_OUTPUT, LIMIT_GRADIENT, LIMIT_GATED_DELTA, LIMIT_GATED_DELTA_GRADIENT } LimitKind;

/* Zero for f32. */
double dtype_limit(attnc_dtype dtype, attnc_rounding rounding, LimitKind kind);

/* The limit for the coarsest type among the problem's matrices. */
double accuracy_limit(const Problem *problem, LimitKind kind);

/* Appends `shape` with zeroed rows and values. NULL if memory ran out. */
Expected *expectation_add(Expectation *expectation, Expected shape);

attnc_status attention_reference(const Problem *problem, const TensorSet *tensors, int64_t rows,
                                 Expectation *expectation, attnc_error *error);
attnc_status attention_check(const Problem *problem, const TensorSet *tensors, attnc_error *error);
attnc_status gradient_reference(const Problem *problem, const TensorSet *tensors, int64_t rows,
                                Expectation *expectation, attnc_error *error);
double attention_flops(const Problem *problem, const TensorSet *tensors);

attnc_status gated_delta_reference(const Problem *problem, const TensorSet *tensors, int64_t rows,
                                   Expectation *expectation, attnc_error *error);
double gated_delta_flops(const Problem *problem, const TensorSet *tensors);
attnc_status gated_delta_check(const Problem *problem, const TensorSet *tensors, attnc_error *error);

attnc_status causal_conv_reference(const Problem *problem, const TensorSet *tensors, int64_t rows,
                                   Expectation *expectation, attnc_error *error);
attnc_status gated_norm_reference(const Problem *problem, const TensorSet *tensors, int64_t rows,
                                  Expectation *expectation, attnc_error *error);

attnc_status indexer_reference(const Problem *problem, const TensorSet *tensors, int64_t rows, Expectation *expectation,
                               attnc_error *error);
double indexer_flops(const Problem *problem, const TensorSet *tensors);

#endif
