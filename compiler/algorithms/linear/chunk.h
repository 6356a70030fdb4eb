/* What the kernels that take one chunk of one head share. A tile has a row for each of the chunk's tokens. */
#ifndef ATTNC_COMPILER_ALGORITHMS_LINEAR_CHUNK_H
#define ATTNC_COMPILER_ALGORITHMS_LINEAR_CHUNK_H

#include "compiler/algorithms/linear/linear.h"

/* A chunk's tokens are its rows, with as many for each wave as the scan has. It has no pipeline. */
Schedule chunk_schedule(const Linear *d, int resident);

Patch chunk_patch(const Linear *d, ChunkItem item, Val block);
Scope chunk_blocks_begin(const Linear *d, Val **variables, int count);
#define CHANNEL_BLOCKS(d, ...) IR_SCOPE((d)->b, block, chunk_blocks_begin(d, __VA_ARGS__))

/* For loading ahead. The last block is its own next. */
Val chunk_first_block(Builder *b);
Val chunk_next_block(const Linear *d, Val block);

/* Whether products read their factors from slots. If not, a tile that is only a left factor needs none. */
bool chunk_multiplies_slots(const Linear *d);

/* q or k as it is stored. */
Val chunk_load(const Linear *d, Role role, Patch patch);

/* A block of q and k as they are stored, and of g if each channel has one. A loop over the blocks has the next one
 * among its variables, for a schedule that loads ahead. */
typedef struct {
  Patch patch;
  Val q, k;
} Channels;
#define CHANNELS(c) &(c)->q, &(c)->k, &(c)->patch.gates
Channels chunk_first_channels(const Linear *d, ChunkItem item);
Channels chunk_take_channels(const Linear *d, ChunkItem item, Val block, Channels *next);

/* dbeta comes from a quotient, so on the way back a beta near zero counts as a little more. */
Val chunk_strengths(const Linear *d, Val given);

/* ---- triangles.c ---- */

/* A product takes every token of its right factor into each row, later ones times zero. So that factor must be finite,
 * or a later NaN would reach an earlier token. The left factor keeps what a row has of its own. */
Val made_finite(Builder *b, Val tile);

/* `tile`, but NaN wherever `other` is not finite. */
Val spoilt_by(Builder *b, Val tile, Val other);

/* For each row i of a square, its elements in the columns j for which `j comparison i` holds, and zero elsewhere. */
Val triangle(Builder *b, Val tile, Comparison comparison);
Val diagonal(Builder *b, Val tile);

/* For each row i of `terms`, the sum of its rows j for which `j comparison i` holds. */
Val sum_rows_where(Builder *b, Halves terms, Comparison comparison, Val addend);

/* (I - lower)^-1 for a strictly lower triangle. It is refined further if a token nearly `reflects` the state. */
Val invert(Builder *b, Val lower, Val reflects);

/* ---- decays.c ---- */

/* With G the running sum of the gates: 2^G and 2^(G_last - G), as columns or for each channel. */
typedef struct {
  Val kept, fade;
} Decays;

/* A slot of the chunk's gates for one head: a row, NaN from wherever `beta` is. */
Val head_gates(const Linear *d, ChunkItem item, Val beta);

typedef struct {
  Decays decays;
  Val total;        /* G_last */
  Val so_far, logs; /* G as a column, and as a row in a slot */
} HeadDecays;

/* The sums land in the lanes that hold the square `like`. */
HeadDecays head_decays(Builder *b, Val gates, Val like);

/* 2^(G_i - G_j) */
Val pair_decays(Builder *b, const HeadDecays *head);

/* Slots of a block of channel gates, from linear_decays. */
Halves channel_gates(Builder *b, Val logs);
Decays channel_decays(Builder *b, Halves gates);

/* With a gate for each channel, a pair's decay must go into its two factors, as 2^(G_i - G_m) 2^(G_m - G_j) for some
 * token m. A level cuts the chunk into equal spans, and takes m in the middle of each. If no factor then nears the end
 * of f32's range, it covers all the pairs within the spans, and is the last. Otherwise it covers the pairs across the
 * middles, whose factors only shrink, and the next level halves the spans. */
typedef struct {
  Val half;     /* of a span, in tokens */
  Val up, down; /* for the later and the earlier token of a pair; zero for one that has none */
  Val is_last;
} Level;

/* The loop and the branch around each level. `is_done` starts as false, and must be among the variables of both. */
Scope levels_begin(Builder *b, int tokens, Val **variables, int count);
Level level_of(Builder *b, Halves gates, Val step);

/* The pairs of two different tokens in one span, and zero elsewhere. */
Val within_spans(Builder *b, const Level *level, Val square);

/* Takes the gradient of each G_i - G_m back to the gates, and adds it. */
Val level_gate_gradients(Builder *b, const Level *level, Val gradient, Val addend);

/* ---- pairs.c ---- */

/* The chunk's products of q and k as they are stored. */
typedef struct {
  Val scores, overlaps; /* q.k and k.k. With channel gates they include the decay, and there may be no overlaps. */
  Val k_squares, q_squares;
  Val total;       /* the most that the decays add up to in any direction */
  HeadDecays head; /* with channel gates, for fp16 or the way back: those of each token's slowest channel */
  Val k;           /* with one gate for the head: k as a left factor */
} Pairs;

Pairs head_pairs(const Linear *d, ChunkItem item, Val beta, bool needs_norms);
Pairs channel_pairs(const Linear *d, ChunkItem item, Val beta);

/* ---- factors.c ---- */

typedef struct {
  Val given_beta;
  Val k_norm, q_norm; /* columns that normalise each */
  Val q_factor;       /* the same times the scale */
  Val solve;          /* M, with each row times its key's norm factor */
  Halves weights;     /* the same, finite, in slots */
  Val y, retention, query_energy, loudest_query;
  Val needs_low_half; /* of Z */
  Val votes;          /* see chunk_votes */
} Solved;

/* Each stores a column as one of the chunk's rows in Linear.gates: itself, or the inverse of any scales. */
void store_gate(const Linear *d, ChunkItem item, int gate, Val column);
void store_units(const Linear *d, ChunkItem item, int gate, Val scales);
Val load_gate_column(const Linear *d, ChunkItem item, int gate);

/* For a row that holds one number, unless that is null. */
void store_lone_gate(const Linear *d, ChunkItem item, int gate, Val number);

/* For fp16, a column of scales for the rows of a square's transpose, or of that times a tile whose elements are
 * below 1.
 */
Val column_scales(const Linear *d, Val square);

/* Stores Linear.factors and the gates that go with them. `next` starts as chunk_first_channels. */
void store_factors(const Linear *d, ChunkItem item, Val beta, const Pairs *pairs, const Solved *solved, Channels next);

/* ---- token_squares.c ---- */

/* The first six of Linear.squares. Channel gates give the `sums` of their squared decays. */
void chunk_record_weights(const Linear *d, ChunkItem item, const Pairs *pairs, const Solved *s, Decays sums);

/* ---- aligned.c ---- */

/* A slot of a row whose sum is above zero if the chunk is aligned. `changes` is a column of -beta k.k. */
Val chunk_votes(const Linear *d, const Pairs *pairs, Val changes);

/* Y^T dout + Z dS in f32, with both halves of Y. */
Val chunk_precise_dv(const Linear *d, ChunkItem item, Val dout);

#endif
