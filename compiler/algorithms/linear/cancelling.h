/* How the kernels on the way back find gradients that cancel too much for 16-bit products. */
#ifndef ATTNC_COMPILER_ALGORITHMS_LINEAR_CANCELLING_H
#define ATTNC_COMPILER_ALGORITHMS_LINEAR_CANCELLING_H

#include "compiler/algorithms/linear/linear.h"

/* How many times larger than an output the terms that it reads from a rounded state may be. */
double linear_output_margin(const Linear *d);

/* How much of a state's squared rounding error reaches dq, which may read two halves. */
double linear_rounding_for_dq(const Linear *d);

/* Linear.energies has a row for each direction after a step, and one for each before the first. */
enum { ENERGY_ROWS = 4 };
void linear_record_energy(const Linear *d, Val entry, Val block, Val energy, bool is_initial);
Val linear_load_energy(const Linear *d, Val entry, bool is_gradient, Val is_initial);

/* Where a chunk lies in the sweep of the state or of its gradient. */
typedef struct {
  Val first_chunk, own, last;
} Steps;
Steps linear_steps(const Linear *d, ChunkItem item, bool is_gradient);

typedef enum {
  DQ_MEASURE, /* through the sum over a group and the norm */
  DK_MEASURE, /* it shares the first's margins */
  DBETA_MEASURE,
  DG_MEASURE,
  DQ_READ, /* of a sample, by the energy of each row of the states */
  DK_READ,
  DQ_ROWS, /* of every token, by that of the whole states */
  DK_ROWS,
  DV_ROWS,
  DBETA_ROWS,
  DG_ROWS,
  DG_BORDER,    /* the doubts that the chunk before has about this one */
  MEASURES = 16 /* what a tile has room for */
} Measure;
enum { FALL, SIZE, ROW_DOUBT, MEASURE_PARTS };

/* How many times larger than a result its terms may be, before its error passes about two thirds of the limit. */
double linear_margin(const Linear *d, Measure measure);
Val linear_measure_entry(const Linear *d, Val chunk);
/* Each row of `value` is for one measure, from `measure` on. */
void linear_record(const Linear *d, Val chunk, int part, Measure measure, Val value);
void linear_clear_measures(const Linear *d, Val chunk);

/* A column of the sums of each row's magnitudes. `addend` may be null. */
Val linear_magnitudes(Builder *b, Val tile, Val addend);

/* A chunk's result, and the terms that it is the sum of. Sharing takes each from a tile to a slot of its rows'
 * magnitudes, and one barrier then serves all that were shared. */
typedef struct {
  Val result, terms;
} Sizes;
Sizes linear_share_sizes(Builder *b, Sizes tiles);

/* How many times larger the terms are. */
Val linear_fall(Builder *b, Sizes slots);
Val linear_past_margin(Builder *b, Val margins); /* zero within the first, and finite */
void linear_record_fall(const Linear *d, Val chunk, Measure measure, Val fall);

/* Records all but the final dq and dk, in a kernel of its own. */
void linear_measure_chunks(Linear d);

/* ---- key_measures.c ---- */

/* For a key head: the size of its group's rounded parts of dq and dk, and the size that their sum needs. */
typedef struct {
  Val parts, needed;
} GroupSquares;
GroupSquares linear_group_squares(const Linear *d, Val chunk);
void linear_measure_keys(const Linear *d, Val chunk, GroupSquares group, const Sizes slots[2], Val has_low_halves);

/* ---- token_squares.c ---- */

/* The rows of Linear.squares. A token is kept from its chunk's start, and fades to its end. */
typedef enum {
  KEPT_SQUARES,
  FADE_SQUARES,
  KEPT_LOGS, /* the log2 of the first; with channel gates, as if each token had only its slowest */
  QUERY_SQUARES,
  KEY_SQUARES,
  BETA_SQUARES,
  DOUT_SQUARES,
  RESIDUAL_SQUARES,
  CORRECTION_SQUARES,
  FOUND_SQUARES, /* of dv over beta */
  DQ_SQUARES,
  DK_SQUARES,
  DG_SQUARES,
  DLOG_SQUARES, /* of the same before the gate's activation */
  DQ_NEEDED,
  DK_NEEDED,
  TOKEN_SQUARES
} TokenSquares;
void linear_record_squares(const Linear *d, Val chunk, TokenSquares which, Val column);
Val linear_load_squares(const Linear *d, Val chunk, TokenSquares which); /* as a column */
Val linear_last_square(const Linear *d, Val chunk, TokenSquares which);

/* The energy of the state that each token meets, or of the gradient of that which it leaves. */
typedef struct {
  Val even;    /* what is left of that at the chunk's border, if it fills all channels alike */
  Val border;  /* the most that this counts for, if it lies in those that last */
  Val whole;   /* the first, with the most that another of the chunk's tokens adds */
  Val rounded; /* the most that another's `rounded` term adds, unless that is null */
} Met;
Met linear_met_by_tokens(const Linear *d, ChunkItem item, bool is_gradient, Val rounded);

/* ---- lone_tokens.c ---- */

void linear_measure_tokens(const Linear *d, ChunkItem item);

/* What each token's result needs beside its terms, as squares. */
Val linear_needed_squares(const Linear *d, Measure measure, Val terms);

/* ---- cancelling.c ---- */

/* What is to be taken again of a sequence, for a key head. */
typedef struct {
  Val first; /* chunk; their count if there is none */
  Val is_whole;
  Val means; /* a column of the launch's mean sizes, if there is a first chunk for a single token's sake */
} Cancelled;
Cancelled linear_find_cancelled(const Linear *d);

/* The first chunk from `from` on with a token whose doubt is above those means, or else the count. */
Val linear_next_cancelled(const Linear *d, Val means, Val from);

/* ---- windows.c ---- */

/* The chunks whose results are wanted, and around them the tokens that they depend on. */
typedef struct {
  Span chunks, tokens;
} Window;

Val linear_window_count(const Linear *d);
Window linear_load_window(const Linear *d, Val index);

#endif
