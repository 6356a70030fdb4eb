/* Row-wise work: the row ops of the graph, on any set of rows in any kernel, and the kernels that do nothing else. */
#ifndef ATTNC_COMPILER_ALGORITHMS_ROWS_ROWS_H
#define ATTNC_COMPILER_ALGORITHMS_ROWS_ROWS_H

#include "compiler/algorithms/algorithms.h"
#include "compiler/algorithms/common/softmax.h"
#include "dialect/rows.h"
#include "lib/core/row_format.h"

/* The rows of a tile. Each index is a column of i32; `batch` and `head` may be one i32 for all. */
typedef struct {
  Builder *b;
  const Map *scalars; /* as begin_kernel gives them */
  int columns;        /* of the tile: a multiple of 8, which may be more than the tensors have */
  Val batch, head;
  Val token;        /* along the tensor's own axis, so counted through all sequences if packed; negative for no row */
  Val place;        /* in its sequence */
  Val page;         /* that an append writes it to */
  Val is_faulty;    /* null, or whether its sequence's offsets are */
  Val first_column; /* null for 0 */
  int column_step;  /* if there is a first column: a number that is known to divide it */
} RowSet;

/* Gives workspace to each of an op's results that is no output of the graph, and says whether there was one. */
bool reserve_unnamed(Builder *b, Op module, Op op);

/* ---- row_ops.c ---- */

/* The rows at a column of indices, in a sequence of `length` rows whose first is token `start` and has
 * the place `start_place`. */
typedef struct {
  Val batch, head, start, length, start_place;
} RowRange;
RowSet rows_at(Builder *b, const Map *scalars, RowRange range, Val index, int columns);

/* Those rows of a graph value, after all the row ops on the way to it. Zero where there is no row or column. */
Val rows_read(const RowSet *rows, Val value);

/* Takes f32 rows of a graph value through the row ops that follow it. */
Val rows_finish(const RowSet *rows, Val value, Val tile);
bool has_later_row_ops(Val value);

/* The same rows of a tile.tensor. `part` indexes a further first axis, or is null. */
Val rows_load(const RowSet *rows, Val tensor, Val part);
void rows_store(const RowSet *rows, Val tensor, Val tile);

/* Elements of a graph value of i32 or i64, as i32. One that does not fit is the lowest. */
Val gather_indices(Builder *b, Val value, const Val *indices, int rank);

/* Each token's element of such a value, which is [batch, length] or [tokens]. */
Val token_indices(const RowSet *rows, Val value);

/* 1 / sqrt(the mean + epsilon), from a sum of squares and the inverse of their count. */
Val inverse_root(Builder *b, Val squares, Val share, Val epsilon);

/* The row of a norm's weight for each of the rows, by the index of its operand. */
Val norm_weights(const RowSet *rows, Op norm, int index);

/* The column of factors of a norm that spans heads. */
Val load_token_factors(const RowSet *rows, Op norm);

/* ---- kernels.c ---- */

/* The waves of a workgroup, and the usual elements for each lane: two of the widest loads. */
enum { ROW_WAVES = 4, ROW_SHARE = 16 };

/* A tile's columns for rows of that many, and its rows if each lane is to hold `share` elements. */
int padded_columns(int columns);
int rows_for(Builder *b, Op module, int waves, int share, int columns);

/* begin_kernel for an op that multiplies nothing. */
void begin_plain_kernel(Builder *b, Op op, const char *name, const Formula grid[3], int waves, Map *scalars);

/* Starts a kernel for `op` that shares out the rows of the graph value `like`. */
RowSet begin_rows(Builder *b, Op module, Op op, const char *name, Val like, int columns, int share);

void build_materialise(Builder *b, Op module, Op op);

/* ---- token_factors.c ---- */

void build_token_factors(Builder *b, Op module, Op op);

/* One over the elements of a token. */
Val element_share(Builder *b, Val heads, int columns);

/* ---- append.c ---- */

void build_append(Builder *b, Op module, Op op);

/* ---- formats.c ---- */

/* Quantises rows of a graph value, a group of columns at a time, and writes them to a pool. */
void store_formatted(RowSet from, Val rows, RowSet to, Val pool, const RowFormat *format);

/* ---- merge.c ---- */

/* In f32: attention's output, and its LSE in columns. */
typedef struct {
  Val out;
  Lse lse;
  Val correction; /* null, or a column of factors that only the output's residual takes in */
} Merged;

Val lse_sum(Builder *b, Lse lse);

/* What the output loses by being stored as `rounded`, in the type of the graph value `residual`. */
Val rounding_residual(Builder *b, Merged results, Val rounded, Val residual);

/* From or to a tile.tensor of one term or of two. With one, the LSE that is loaded has a null `log_sum`. */
Lse load_lse(const RowSet *rows, Val lses, Val part);
void store_lse(const RowSet *rows, Lse lse, Val lses, Val part);

/* Each row of a tile merges every `step`-th of `count` parts, from its own `first` on. A step is 1, or else the tile's
 * rows, which then all stand for the same one. */
typedef struct {
  Val count, first, step;
  Val row, distance; /* of partial rows: a column with each row's part 0, and how far apart its parts lie */
} PartRows;
enum { PARTS_AT_ONCE = 8 }; /* whose loads overlap */
Merged merge_partial_rows(const RowSet *rows, Val outs, Val lses, const PartRows *parts);

/* Stores the graph values `out` and `lse`. */
void store_merged(const RowSet *rows, Merged merged, Val out, Val lse, const char *rounding);

void build_merge(Builder *b, Op module, Op op);

/* ---- descale.c ---- */

void build_find_descale(Builder *b, Op module, Op op);

/* A column of descales, each of which takes its row's largest finite value to that of `element`. */
typedef struct {
  Val rows, descales;
} QuantisedRows;
QuantisedRows quantise_each_row(Builder *b, Val rows, Type element);

#endif
