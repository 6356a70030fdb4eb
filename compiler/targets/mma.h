/* Matrix instructions as data. Each family has one table of them. */
#ifndef ATTNC_COMPILER_TARGETS_MMA_H
#define ATTNC_COMPILER_TARGETS_MMA_H

#include "compiler/ir/types.h"
#include "compiler/layout/layout.h"
#include "compiler/schedule/schedule.h"

/* An initialiser of Digits. */
#define DIGITS(...)                                                                                                    \
  {                                                                                                                    \
    .count = COUNT(((Digit[]){__VA_ARGS__})), .at = { __VA_ARGS__ }                                                    \
  }

/* `left` is rows x depth, `right` depth x columns, and `result` rows x columns of f32. A factor that must come from
 * shared memory has no layout. */
typedef struct {
  int rows, columns, depth;
  int depth_unit, column_unit; /* of a product of 16-bit factors, in the family's layouts */
  Layout left, right, result;
} MmaShape;

/* For a tile.cast to the bits of a factor: the number n is given as n x unit + zero. */
typedef struct {
  double unit, zero;
} ByteScale;

enum { MXFP4_PAIRS = -1 };

typedef struct {
  const char *name; /* of its op, or its part of the assembly */
  const MmaShape *shape;
  attnc_dtype factor; /* or MXFP4_PAIRS; ATTNC_FP8 is the chip's own */
  unsigned needs;     /* of Target.extensions */

  /* Of an op. */
  const char *operand_type; /* in which it takes a lane's share of a factor */
  int modifiers;            /* operands after the accumulator, all zero */
  bool lacks_wait_state;    /* LLVM leaves one too few before its result is used */
} Mma;

static inline bool has_scales(Op product) { return operand_count(product) >= 4; }
static inline bool has_addend(Op product) { return operand_count(product) % 2; }

/* What a tile.mma sums over. */
static inline int product_depth(Op op) { return size_of(operand(op, 1), has(op, "transposed")); }

/* The instruction for a tile.mma: the first of the chip's that has the schedule's `mma` rows, takes the factors' type
 * and divides their depth. If none divides it, this gives the last, and the family's layouts refuse the product. */
const Mma *mma_for(Builder *b, const Target *target, const Schedule *schedule, Op op);

/* The same by its rows, for any type and depth. */
const Mma *mma_of_rows(Builder *b, const Target *target, int rows, attnc_dtype factor, int depth);

/* One with the schedule's `mma` rows. All of those hold their results alike. */
const MmaShape *mma_shape(Builder *b, const Target *target, const Schedule *schedule);

static inline bool reads_right_from_slot(const MmaShape *shape) { return !shape->right.lane.count; }

/* Both factors of that sum are in registers. */
static inline bool mma_sums_bytes(const MmaShape *shape) { return !reads_right_from_slot(shape); }

/* The least tile that holds `width` elements along a product's depth, or along its columns. Its spare ones are zeros.
 */
int mma_width(Builder *b, const Target *target, const Schedule *schedule, Type factor, int width, bool is_depth);

/* What the rows of a product must be a multiple of. An instruction of several waves shares out nothing but rows. */
int mma_row_step(Builder *b, const Target *target, const Schedule *schedule);

/* The layout that a product of these sizes will get, whose right factor is transposed. */
Layout mma_result_layout(Builder *b, const Target *target, const Schedule *schedule, Type factor, int rows, int columns,
                         int depth);

/* For a product that is `permuted`: the digits of a place along the depth, whose steps add up to the column that it
 * stands for. Their pattern repeats. In that order another product's result is a left factor without leaving its lanes.
 */
Digits mma_depth_order(Builder *b, const Target *target, const Schedule *schedule, Type factor);

/* How many lanes share a row of a product. */
int mma_row_lanes(Builder *b, const Target *target, const Schedule *schedule);

#endif
