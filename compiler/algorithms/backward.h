/* What the files of the backward pass share. */
#ifndef ATTNC_COMPILER_ALGORITHMS_BACKWARD_H
#define ATTNC_COMPILER_ALGORITHMS_BACKWARD_H

#include "compiler/algorithms/blocks.h"
#include "compiler/algorithms/rows.h"

enum { DQ, DK, DV }; /* the op's results */

/* Queries come in blocks, which count through a sample as find_sequence's tiles do. A query's shift is minus its LSE,
 * in log2 units unless there is a score region, and minus infinity if it sees nothing. Its delta is dout.out - dlse. */
typedef struct {
  Builder *b;
  Op module, op;
  int queries;          /* of a block */
  Temporary statistics; /* [samples, heads, blocks x 2, queries]: a block's shifts, then its deltas */
  Temporary sums;       /* [samples, heads, blocks x queries, padded head size] if dQ is added up atomically */
  Temporary q, dout;    /* as the products take them, if the op's own are not that yet */
} Backward;

enum { SHIFTS, DELTAS, STATISTICS };

/* Tiles are wider than an odd head size, and their spare columns are zeros. */
static inline int tile_width(Val rows) { return padded_width(columns_of(rows)); }

/* ---- backward_rows.c: the kernels that multiply nothing ---- */

/* One head's rows of the statistics or the sums. */
Val head_view(Builder *b, Temporary temporary, Val sample, Val head);

/* Stores the room's rows of the gradient of q, k or v, from f32. */
void store_gradient(const Pairs *pairs, int which, Val head, Val first_row, Val tile);

/* The tile.tensors that the products take. */
Val q_factor(const Backward *pass);
Val dout_factor(const Backward *pass);

/* Fills the statistics and the pass's `q` and `dout`, clears the sums, and stores the gate's gradient. */
void build_statistics(Backward *pass);

/* A column of one statistic, for the sequence's queries `q_idx`. */
Val gather_statistic(const Backward *pass, const Pairs *pairs, Val sample, Val q_idx, int which);

/* Takes the deltas of the queries from `first_row` on from the row sums of `shares`, P x dO.V, and `weights`, P. */
void replace_deltas(const Backward *pass, const Pairs *pairs, Val sample, Val first_row, Val shares, Val weights);

void build_dq_rounding(const Backward *pass);
void build_dsinks(const Backward *pass, Val dsinks);
void build_clearing(const Backward *pass, Val value);

/* ---- backward_steps.c ---- */

/* `count` rows of one side from `first` on, as far as the sequence has `length` of them. */
RowSet side_rows_from(const Pairs *pairs, Side side, Val length, Val first, int count, int columns);

/* ---- query_blocks.c: the blocks of queries that a tile of keys sweeps, each once for every head of its group ---- */

/* Adds the kernels that list, for each tile of keys, the blocks that the mask region leaves a pair of. Without that
 * region the result has no address. */
Temporary build_query_lists(const Backward *pass, int keys);

typedef struct {
  Pairs pairs; /* with no head, unless the group has only one */
  int queries, group;
  Val count, first_head, kv_idx;
  Val first, end, first_full, end_full; /* blocks that the span leaves a pair of, and all pairs of */
  Val lists, list[3];
  Val first_place; /* if set, the place from the end that the sweep starts at: 0 or the last */
  Staged mask;
} QueryBlocks;

typedef struct {
  Pairs pairs;
  Val number, first_query; /* in its sequence */
  Val is_partial;
} QueryBlock;

/* Before the sweep, which then runs from 0 to `count`. `list` is the sample, the KV head and the tile. */
QueryBlocks plan_query_blocks(const Backward *pass, const Pairs *pairs, Temporary lists, const Val list[3],
                              Val first_key, int keys);
void keep_in_step(QueryBlocks *blocks);
QueryBlock query_block(const QueryBlocks *blocks, Val index);

/* Flags, with a row for each key. */
Val visible_pairs(const QueryBlocks *blocks, const QueryBlock *block);

#endif
