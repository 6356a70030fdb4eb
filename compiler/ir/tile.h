/* Builds tile ops. This is the vocabulary that algorithms are written in. */
#ifndef ATTNC_COMPILER_IR_TILE_H
#define ATTNC_COMPILER_IR_TILE_H

#include "compiler/ir/formula.h"
#include "compiler/ir/scalar.h"

#define NO_TILE ((Val){0})

Type t_tile_type(Type element, int rows, int columns);

/* Null if there is none of that name. */
Op t_find_kernel(Op module, const char *name);
/* Starts a kernel at the module's end and moves inside it. A name that is taken gets a suffix. */
Op t_kernel(Builder *b, Op module, const char *name, const Formula grid[3], const char *schedule);
Op t_last_kernel(Op module);
/* Launches the kernels after `last`, or all if that is null, only where the formula holds. */
void t_guard_kernels(Builder *b, Op module, Op last, Formula condition);
Val t_work(Builder *b, int axis);
/* At the top level of a kernel: only the first `count` items exist. */
void t_item_count(Builder *b, Val count, Formula workers);
Val t_param(Builder *b, Type type, Formula formula);

/* The caller's tensor that an attn.input or attn.output names, with the shape and element type of `like`. */
Val t_tensor(Builder *b, Op named, Val like);
/* A contiguous tensor in the launch's workspace, which any kernel of the module can open. Each size is a formula; the
 * last must be a number if views are to have columns, whose rows must then lie less than 8 MiB apart. */
typedef struct {
  Type element;
  int rank;
  Formula address, *sizes;
} Temporary;
Temporary t_temporary(Builder *b, Op module, Type element, const Formula *sizes, int rank);
/* The same with room for `most` elements, for when a size can fall as the launch grows. */
Temporary t_temporary_within(Builder *b, Op module, Type element, const Formula *sizes, int rank, Formula most);
/* The bytes that temporaries take so far, or NULL. Setting that back lets later ones lie over those that are dead. */
Formula t_workspace(Builder *b, Op module);
void t_set_workspace(Builder *b, Op module, Formula bytes);
Val t_open(Builder *b, Temporary temporary);

/* The same tensor with one more axis before its last: the first `width` columns, and the last. */
Val t_both_ends(Builder *b, Val whole, int width);
/* The same memory with its last axis, of a fixed size, as two: blocks of `columns`, then the columns of one. */
Val t_split_columns(Builder *b, Val whole, int columns);

/* Some of each row's bytes, as a tensor of their own. */
typedef struct {
  Type element;
  int columns;
  Formula offset; /* in bytes */
  int row_bytes;  /* between tokens, if that is not the tensor's own stride */
  bool is_aligned;
} TensorPart;
Val t_columns(Builder *b, Val whole, TensorPart part);

/* Packed rows as a pool of one page. */
Val t_one_page(Builder *b, Val rows);

/* The same memory with these of its axes, in this order. NEW_AXIS adds one of size 1. */
enum { NEW_AXIS = -1 };
Val t_arrange(Builder *b, Val whole, const int *axes, int rank);

Formula t_size_formula(Builder *b, Val tensor, int axis);
Val t_view(Builder *b, Val tensor, const Val *origin, int rank, int row_axis, Val rows);
/* One of the blocks of `width` columns that `padded` columns have. It may lie past the tensor's own, in part or whole.
 */
typedef struct {
  Val index;
  int width, padded;
} ColumnBlock;
/* A view from such a block on, for tiles of its width. `origin` lacks the last axis. */
Val t_block_view(Builder *b, Val tensor, const Val *origin, int count, int row_axis, Val rows, ColumnBlock block);
/* The same view with other `rows`, and with a row mask if there are words of one. */
Val t_narrow_view(Builder *b, Val view, Val rows, const Val *row_mask, int words);
Val t_element(Builder *b, Val tensor, const Val *indices, int rank);
Val t_load(Builder *b, Val view, Val row, int rows, int columns);
Val t_fetch(Builder *b, Val view, Val row, int rows, int columns);
void t_prefetch(Builder *b, Val view, Val row, int rows);
Val t_write(Builder *b, Val tile);
Val t_read(Builder *b, Val slot);
Val t_spread(Builder *b, Val slot, int repeats, int columns);
void t_store(Builder *b, Val view, Val row, Val tile);
/* Later loads see what the workgroup has stored. Elements and gathers need not. */
void t_publish_stores(Builder *b);
void t_accumulate(Builder *b, Val view, Val row, Val tile);
/* `columns` and `transposed` describe the tiles that were added: whether each was the transpose of a product. */
Val t_load_accumulated(Builder *b, Val view, Val row, int rows, int columns, bool transposed);

/* One index for each of the tensor's axes: an i32, or a tile of them. tile.gather explains `run`. */
Val t_gather(Builder *b, Val tensor, const Val *indices, int rank, int run);
void t_scatter(Builder *b, Val tensor, const Val *indices, int rank, int run, Val tile);
void t_scatter_add(Builder *b, Val tensor, const Val *indices, int rank, Val tile);

Val t_mma(Builder *b, Val left, Val right, Val addend);
Val t_mma_transposed(Builder *b, Val left, Val right, Val addend);
Val t_transposed_mma(Builder *b, Val left, Val right, Val addend);
/* Of MXFP4, with the right factor transposed. */
Val t_scaled_mma(Builder *b, Val left, Val left_scales, Val right, Val right_scales, Val addend);
/* Lets the target share out the depth of a product in a sweep among waves that would repeat each other. */
Val t_shareable(Builder *b, Val product, int exchange);
Val t_transpose(Builder *b, Val tile);
Val t_reshape(Builder *b, Val tile, int columns);
/* A row for each block of `columns`, which holds that block's rows one after another. */
Val t_blocks(Builder *b, Val tile, int columns);
Val t_swap(Builder *b, Val tile);
Val t_widen(Builder *b, Val tile); /* to f32 */
Val t_iota(Builder *b, int rows, int columns);
/* `first`, `first` + 1 and so on, along a single row or column. */
Val indices_from(Builder *b, Val first, int rows, int columns);
/* Each index plus `offset`, or -1 for one that is negative or at least `count`. */
Val t_offset_below(Builder *b, Val indices, Val count, Val offset);
Val t_fill(Builder *b, Val scalar, int rows, int columns);
Val t_cast(Builder *b, Val tile, Type element, const char *rounding, bool ignore_nan);
Val t_reduce(Builder *b, const char *kind, Val tile, int columns, Val start);
/* A sum whose products need not be rounded first. */
Val t_sum_products(Builder *b, Val products, int columns, Val start);
/* Along each column, which must lie in one wave. */
Val t_reduce_down(Builder *b, const char *kind, Val tile);
/* A row for each column, whichever waves hold it. It goes through shared memory. */
Val t_reduce_column(Builder *b, const char *kind, Val column);
/* Down each column, through shared memory too. The `waves` must share out the rows. */
Val t_reduce_rows(Builder *b, const char *kind, Val tile, int waves);
static inline Val t_sum_rows(Builder *b, Val tile, int waves) { return t_reduce_rows(b, "sum", tile, waves); }
/* The sum of the elements before each in its row. `sums` receives the column of the rows' sums. */
Val t_scan(Builder *b, Val tile, Val *sums);
void t_count(Builder *b, Val slot, Val tile, int bins);
Val t_extract(Builder *b, Val tile);
/* Times a scalar. A null one stands for 1. */
Val t_scaled(Builder *b, Val tile, Val factor);
Val t_any(Builder *b, Val flags);
Val t_any_beyond(Builder *b, Val tile, double limit);
/* Scalar work on 32 numbers at once, and the word of the flags that it gives. */
Val t_bit(Builder *b);
Val t_ballot(Builder *b, Val flag);

/* An element-wise tile: MAP(b, ir_add(b, x[0], x[1]), left, right). `x` holds one element of each tile. */
typedef struct {
  Op op;
  Val *x;
  Place outside;
} MapScope;
MapScope t_map_begin(Builder *b, const Val *tiles, int count);
Val t_map_end(Builder *b, MapScope *scope, Val element);

#define MAP(b, element, ...)                                                                                           \
  ({                                                                                                                   \
    MapScope map_scope = t_map_begin(b, LIST(Val, __VA_ARGS__));                                                       \
    const Val *x = map_scope.x;                                                                                        \
    t_map_end(b, &map_scope, element);                                                                                 \
  })

/* A loop over blocks that the schedule pipelines; `sweep.index` is the block. t_stage names the ops that follow. */
Scope t_sweep_begin(Builder *b, Val first, Val last, Val **variables, int count);
void t_stage(Builder *b, const char *name);
#define SWEEP(b, first, last, ...) IR_SCOPE(b, sweep, t_sweep_begin(b, first, last, CHANGING(__VA_ARGS__)))

/* A branch that is seldom taken, and so kept off the hot path. */
Scope t_when_begin(Builder *b, Val condition, Val **variables, int count);
#define WHEN(b, condition, ...) IR_SCOPE(b, branch, t_when_begin(b, condition, CHANGING(__VA_ARGS__)))

#endif
