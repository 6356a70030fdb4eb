/* Attention on factors of 8 or 4 bits. Kernels before it store the keys and values block by block, just as its products
 * take them.
 *
 * Each channel of the keys is first brought to a mean of 0, and to within 1 of that, over its sequence. The queries
 * take the spread in, and a query's product with the means is the same for all its keys, so it is added back exactly.
 */
#ifndef ATTNC_COMPILER_ALGORITHMS_LOW_BIT_LOW_BIT_H
#define ATTNC_COMPILER_ALGORITHMS_LOW_BIT_LOW_BIT_H

#include "compiler/algorithms/common/pairs.h"
#include "compiler/algorithms/rows/rows.h"
#include "compiler/layout/layout.h"

enum { FP8_KEY_SCALE = 128 }; /* what a smoothed key of 1 is stored as */

/* Under a causal mask the first queries see too few keys for their errors to average out, and a language model's other
 * queries give the first keys much of their weight. So in FP8 and MXFP4 the scores of so many keys are exact. */
enum { EXACT_KEYS = 4 };

/* What is known of each channel of a sequence's head. A scale is the inverse of the fact before it. */
typedef enum {
  KEY_MEAN,
  KEY_SPREAD,
  KEY_SCALE,
  VALUE_UNIT,
  VALUE_SCALE,
  FIRST_KEYS, /* as they are stored, but for the rounding */
  CHANNEL_FACTS = FIRST_KEYS + EXACT_KEYS
} ChannelFact;

/* Each temporary but the first starts with the axes [samples, KV heads]. */
typedef struct {
  Builder *b;
  Op module, op;
  Type factor, weights; /* of the two products; the first is i8 for the pairs of MXFP4 */
  int keys;             /* of a block */
  int depth, width;     /* the columns of k and v, with their padding */
  int ones;             /* more columns of v, in which the second product sums the weights */
  bool sums_rounded;    /* the matrix cores sum the rounded weights without those */
  Digits order;         /* of a block's keys in v, as mma_depth_order gives it */

  Temporary channels; /* [sequences, KV heads, facts, columns]; no address if the inputs are FP8 already */
  Temporary k, v;     /* blocks of [keys, depth] and of [width + ones, keys] */
  Temporary scales;   /* of MXFP4: as tile.mma takes them, but with two keys in a row, which is then aligned */
  Temporary units;    /* two for each block: what its keys and values count in, negated if one is spoilt */
  Temporary spoilt;   /* [2, keys] for each block: 1 where a key, or its value, was not finite and is stored as zeros */
} StoredKeys;

static inline bool is_mxfp4(Type factor) { return is_stored_bool(factor); }

static inline bool has_exact_keys(const StoredKeys *stored) {
  return stored->channels.address && !is_int8_type(stored->factor) &&
         (has_region(stored->op, SPAN_REGION) || has_region(stored->op, MASK_REGION));
}

/* ---- formats.c ---- */

/* Of the op's `compute`. */
Type factor_type(Builder *b, Op module, Op op);

/* A factor, whose rows must be multiplied by `units`. Only MXFP4 has `scales`. */
typedef struct {
  Val factor, scales, units;
} Quantised;

/* Of f32 rows. `peaks` is a column or a scalar, and no element is larger. */
Quantised quantise_rows(Builder *b, Type factor, Val rows, Val peaks);

/* The unit that takes a peak to the type's largest value. */
Val unit_for(Builder *b, Type element, Val peak);

/* ---- key_tiles.c ---- */

/* A workgroup's share of the keys. */
typedef struct {
  Pairs pairs;
  Val sample, tile; /* as tile_count numbers them */
  Val kv_head, first_key, part;
} KeyTile;

/* Starts a kernel with `parts` workgroups for each KV head's tile of that many keys. */
KeyTile *begin_key_tile(const StoredKeys *stored, const char *name, int keys, int waves, int parts);

/* The rows at a column of indices. A key that a length, the span or a mask of keys alone hides has no row. */
RowSet seen_keys(const KeyTile *tile, Val index, int columns);

/* ---- channels.c ---- */

/* Adds the kernels that fill `channels`. */
void measure_channels(StoredKeys *stored);

/* A row of that many columns. `fact` is a ChannelFact, or one of the rows from FIRST_KEYS on. */
Val channel_fact(const StoredKeys *stored, const Pairs *pairs, Val kv_head, int fact, int columns);

/* ---- blocks.c ---- */

/* Adds all the kernels that fill the temporaries. */
void store_keys(StoredKeys *stored);

#endif
