/* The serial stage: one workgroup takes a block of a state's rows through the chunks of a segment. */
#ifndef ATTNC_COMPILER_ALGORITHMS_LINEAR_SCAN_H
#define ATTNC_COMPILER_ALGORITHMS_LINEAR_SCAN_H

#include "compiler/algorithms/linear/linear.h"

typedef struct {
  const Linear *d;
  Val block, first_chunk, chunk_count;
  Val keys, values; /* views */
  Val recalling;    /* the view that reads the state: k, or the scan alone's w */
  Val queries, out; /* views of the caller's tensors, if it needs them */
  Val dout;
  Val energies;     /* on the way forward, a view with a row for each chunk */
  bool has_results; /* and does not only carry the state */
  Val has_values;   /* null if v always counts */
  Val first_snapshot;
} Scan;

/* The chunk that a sweep takes at its `step`, in the workspace. */
Val scan_chunk_at(const Scan *s, Val step);

/* What a sweep carries. All but the state are null where they are not needed. */
typedef struct {
  Val state;
  Val peaks;          /* for each row: the largest size so far, less the decay since */
  Val kept;           /* while summarising: the decay so far */
  Val energy;         /* on the way forward, as last measured */
  Val mean_energy;    /* the same between its last two measurements */
  Val old_energy;     /* the most that the last chunk can have left of the state before it */
  Val terms, results; /* sums of the squares of the outputs' terms, and of the outputs */
  Val magnitudes;     /* and of the outputs' magnitudes */
} Sweep;
#define CARRIED(s)                                                                                                     \
  &(s)->state, &(s)->peaks, &(s)->kept, &(s)->energy, &(s)->mean_energy, &(s)->old_energy, &(s)->terms, &(s)->results, \
      &(s)->magnitudes

/* The body of a sweep, which takes it through one chunk. */
void scan_advance(const Scan *s, Val step, Sweep *sweep);

/* ---- vanishing.c ---- */

Sweep scan_start(const Scan *s, Val state);
/* On the way back, takes in the state before a sequence's first step, if that is among these. */
void scan_watch_start(const Scan *s, const Sweep *sweep, Val first, Val end);
/* Takes in the state after a chunk, whose slowest channel has decayed by `gate`. */
void scan_watch(const Scan *s, Sweep *sweep, Val step, Val gate);

/* A summary leaves its peak, and a later segment starts with those of the earlier entries and of the initial state. */
void scan_store_peak(const Scan *s, Val entry, const Sweep *sweep);
void scan_inherit_peaks(const Scan *s, Val first_entry, Val entry, Val initial, Sweep *sweep);

/* Records the state as one of the results in Linear.verdicts. */
void scan_judge(const Scan *s, const Sweep *sweep, Val result, Val is_wanted);

/* ---- cancelling_outputs.c ---- */

void scan_open_balance(const Scan *s, Sweep *sweep);
void scan_take_energy(Builder *b, Sweep *sweep, Val energy);
Val scan_add_squares(Builder *b, Val sums, Val tile);
void scan_add_outputs(Builder *b, Sweep *sweep, Val out);
void scan_close_balance(const Scan *s, const Sweep *sweep, Val entry);

/* ---- review.c ---- */

/* For the state before a step, whose slowest channel decays by `gate`. */
void scan_record_energy(const Scan *s, Val step, Val gate, Sweep *sweep);

/* The mean length of a state's stored rows, and the length that each needs if some may have cancelled. */
typedef struct {
  Val mean, doubt;
} StateSizes;
StateSizes scan_state_sizes(const Scan *s, const Sweep *sweep);

#endif
