/* What the parts of forward attention share. */
#ifndef ATTNC_COMPILER_ALGORITHMS_FORWARD_FORWARD_H
#define ATTNC_COMPILER_ALGORITHMS_FORWARD_FORWARD_H

#include "compiler/algorithms/common/key_rows.h"
#include "compiler/algorithms/common/softmax.h"
#include "compiler/algorithms/low_bit/low_bit.h"
#include "compiler/algorithms/masks/gather.h"
#include "compiler/algorithms/work/work.h"
#include "compiler/schedule/schedule.h"

enum { Q, K, V }; /* the op's first operands */

/* Its own keys of a schedule. */
typedef struct {
  int rows;        /* queries of one workgroup */
  int keys;        /* of one block */
  int lazy;        /* how many doublings a row's maximum may gain before the output is rescaled */
  int shared_q;    /* keep the queries in shared memory */
  int shared_rope; /* or only the columns that the values of latent attention lack */
  int pack;        /* the query heads of a KV head share a tile */
  int split;       /* split the keys until there are this many workgroups for each compute unit */
  int spread;      /* KV heads that consecutive workgroups cycle through */
  int scan;        /* each workgroup scans a mask of keys for itself, which saves the kernels that build block lists */
  int to_fp16;     /* an FP8 cache is widened to fp16 even under queries of bf16 */
  int to_bf16;     /* FP8 queries are widened to bf16, and so the keys are too */
  int widen_once;  /* a block of FP8 is widened into shared memory, and not by each wave as it reads */
  int shared_weights; /* of the waves that share the output's columns, only the first compute the weights */
  int tail;           /* a last block of at most this many keys is only that wide */
  int rough;          /* the Roughness of the weights of `compute` */
} ForwardSchedule;

typedef struct {
  Builder *b;
  Op module, op;
  Schedule kernel;
  ForwardSchedule schedule;
  int value_width;
  int heads, tokens; /* of a tile: row r is query r / heads of head r % heads, and rows past them all are idle */
  BlockLists lists;
  Partials partials;  /* if the keys may be split */
  StoredKeys *stored; /* or NULL */

  Pairs pairs; /* its head is a column if the tile has several */
  Softmax softmax;
  WorkItem item;
  Val q_idx; /* of each row */
  Val part;  /* of the values' columns; null unless they are shared */
} Forward;

/* Whether the tile's rows are anything but one head's queries in order. */
static inline bool mixes_rows(const Forward *f) { return f->tokens < f->schedule.rows; }

/* ---- work.c ---- */

/* Sets what precedes `partials`, given the schedule. */
Tiling forward_tiling(Forward *f);

/* Starts the kernel, and sets what follows `softmax`. `work` is NULL for a plain grid. */
void forward_begin(Forward *f, const char *name, const Work *work, int share);

/* The same for a plain grid whose `lists` are set already. */
void forward_begin_plain(Forward *f, const char *name);

/* ---- rows.c ---- */

/* The tile's rows among the sequence's first `count`. */
RowSet tile_rows(const Forward *f, Val count, int columns);

/* Of the tiles that hold that many columns of k or v. */
int forward_width(const Forward *f, int factor, int columns);

/* As a factor, whose rows must be multiplied by `units` unless that is null. */
typedef struct {
  Val factor, units;
  Val scales, offsets; /* with `compute`: those of MXFP4, and a column that all the scores of a row lack */
  Val rope;  /* null, or the columns that the values of latent attention lack, which `factor` then lacks too */
  Val exact; /* null, or a slot with the products of the first keys */
} Queries;
Queries forward_queries(const Forward *f, Val scale);

/* The first `count` of the sequence's rows in a tile.tensor that is shaped like q or k. */
Val side_view(const Forward *f, Val tensor, Side side, Val part, Val count);

/* v or the output as a tile.tensor, which has an axis of parts if two workgroups share the columns. */
Val own_columns(const Forward *f, Val tensor);

Val sink_logits(const Forward *f); /* a column */

/* `offsets` are those of the queries. */
void forward_store(const Forward *f, Partial partial, Val offsets);

/* ---- descales.c ---- */

enum { SCALE_WORDS = 8 }; /* of a row in the narrowest slot */

/* The op's descale of this role for the workgroup's sequence and KV head, or null. */
Val forward_descale(const Forward *f, Role role);

/* The softmax's scale times those of q and k. */
Val descaled_scale(const Forward *f);

/* A column with each query's own descale, where `tokens` is that of a RowSet. */
bool has_query_descales(Op op);
Val query_descales(const Forward *f, Val tokens);

/* The descales that differ from key to key: as views with a row for each key, as a block's slots, or as rows with a
 * column for each key. Each is null if the op has none. */
typedef struct {
  Val of_k, of_v;
} KeyDescales;
int count_key_descales(Op op);
KeyDescales open_key_descales(const Forward *f);
KeyDescales fetch_key_descales(const Forward *f, KeyDescales views, const KeyBlock *block);
KeyDescales read_key_descales(Builder *b, KeyDescales slots);

bool has_value_descales(Op op); /* which differ from key to key */

/* From q.k to scores. A null `scale` stands for 1. */
Val scale_products(Builder *b, const KeyDescales *descales, Val products, Val scale);

/* Such a descale of v has to be part of the weights. Those of bf16 are simply multiplied by it. Others have to stay in
 * range, so its logarithm joins the scores, and the softmax takes its inverse to divide it out of the sum again.
 */
bool descales_join_scores(const Forward *f);
Val add_value_descales(const Forward *f, const KeyDescales *descales, Val scores);

/* Rows for the weights and for their sum. Each is null, or finite even for a NaN. */
typedef struct {
  Val factors, inverses;
} ValueDescales;
ValueDescales value_descales(const Forward *f, const KeyDescales *descales);
Val descale_weights(Builder *b, const ValueDescales *descales, Val weights);

/* ---- widening.c ---- */

/* The slots or views of a block. Latent attention has its values in `v` and the rest of its keys, if any, in `k`. */
typedef struct {
  Val k, v, scales;
} KvParts;

/* Makes factors of the type `element` from a block's slots. `k` is null if `v` then holds it all. */
KvParts widen_block(const Forward *f, KvParts slots, Type element);

/* ---- scores.c ---- */

/* A tile of queries, and the blocks of keys that it sweeps. */
typedef struct {
  const Forward *f;
  Queries q;
  Val scale;
  Val is_spoilt; /* null unless the keys are stored */
  KvParts views;
  KeyDescales descales;
  KeyBlocks blocks;
  Gather gather; /* if the keys are gathered, and `blocks` then holds just its places */
} Scorer;
Scorer plan_scores(const Forward *f, Queries q, Val scale);

typedef struct {
  KeyBlock keys;
  KvParts slots;
  KeyDescales descales;
  ValueDescales of_values;
  Val stored_at, unit; /* of a stored block: its number, and for int8 its entry of the units */
  Softmax softmax;     /* the tile's, with the factor of this block's scores */
  Val seed;            /* the softmax's, or null */
} KvBlock;

/* The stages `k` and `v`. */
KvBlock fetch_block(const Scorer *scorer, Val index);

/* The stages up to `mask`: scores as the softmax takes them, with minus infinity for each hidden pair. */
Val score_block(const Scorer *scorer, KvBlock *block);

/* V as a factor of the second product. */
Val block_values(const Scorer *scorer, const KvBlock *block);

/* ---- stored.c ---- */

/* Adds the kernels that store the keys, if the op has `compute`. */
void plan_stored_keys(Forward *f);

static inline bool quantises(const Forward *f) { return f->stored && f->stored->channels.address; }

/* For `compute`. With `folds`, the scores are bare products. */
void set_low_bit_softmax(Forward *f, bool folds);

/* From the tile of queries, which takes in the scale. */
Queries quantise_queries(const Forward *f, Val q, Val scale);

KvParts stored_views(const Forward *f);
void fetch_stored(const Scorer *scorer, KvBlock *block);

/* The stage `reads`, and then `qk`. */
void read_stored_scales(const Scorer *scorer, KvBlock *block);
Val multiply_stored(const Scorer *scorer, const KvBlock *block);

/* From those products to scores, or to what the block's softmax takes instead. */
Val scale_stored(const Scorer *scorer, KvBlock *block, Val products);

/* Whether the sequence has a key that was not finite. If so, spoil_scores makes its scores spoil their rows. */
Val has_spoilt_keys(const Forward *f);
Val spoil_scores(const Forward *f, const KvBlock *block, Val scores);

/* The stage `pv`. */
void add_stored_values(const Forward *f, const KvBlock *block, Val weights, Partial *partial);

/* Of the output, where the values have one: the sum of the rounded weights. */
Val column_of_ones(const Forward *f, Val out);

/* ---- refine.c ---- */

/* Adds the kernel that finds the LSE again for the rows with few keys, once `first` has quantised and stored all. */
void build_lse_refinement(const Forward *first);

#endif
