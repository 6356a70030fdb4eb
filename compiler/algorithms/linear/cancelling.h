/* How the kernels on the way back find gradients that cancel too much for 16-bit products. */
#ifndef ATTNC_COMPILER_ALGORITHMS_LINEAR_CANCELLING_H
#define ATTNC_COMPILER_ALGORITHMS_LINEAR_CANCELLING_H

#include "compiler/algorithms/linear/linear.h"

/* How many times larger than a result the terms that it reads from a rounded state may be, also on the way forward. */
double linear_read_margin(const Linear *d);

/* Stores a column as a block of Linear.energies. */
void linear_record_energy(const Linear *d, Val entry, Val block, Val energy);

/* The first two are of the norm, and the last three of the products with the states. A tile has room for MEASURES. */
typedef enum { DQ_MEASURE, DK_MEASURE, DBETA_MEASURE, DG_MEASURE, DQ_READ, DK_READ, DV_READ, MEASURES = 8 } Measure;
enum { FALL, SIZE }; /* the parts of Linear.measures */
Val linear_measure_entry(const Linear *d, Val chunk);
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
void linear_record_fall(const Linear *d, Val chunk, Measure measure, Val fall);

/* Records dq and dk, from a key head, and in a kernel of its own all that is left. */
void linear_measure_keys(const Linear *d, Val chunk, const Sizes slots[2], Val has_low_halves);
void linear_measure_chunks(Linear d);

/* The verdict on the sequence, for a key head. */
Val linear_has_cancelled(const Linear *d);

#endif
