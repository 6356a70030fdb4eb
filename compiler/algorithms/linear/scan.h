/* The serial stage: one workgroup takes a block of a state's rows through the chunks of a segment. */
#ifndef ATTNC_COMPILER_ALGORITHMS_LINEAR_SCAN_H
#define ATTNC_COMPILER_ALGORITHMS_LINEAR_SCAN_H

#include "compiler/algorithms/linear/linear.h"

typedef struct {
  const Linear *d;
  Val block, first_chunk;
  Val keys, values; /* views */
  Val recalling;    /* the view that reads the state: k, or the scan alone's w */
  Val queries, out; /* views of the caller's tensors, if it needs them */
  Val dout;
  bool has_results; /* and does not only carry the state */
  Val has_values;   /* null if v always counts */
  Val first_snapshot;
} Scan;

/* The chunk that a sweep takes at its `step`, in the workspace. */
Val scan_chunk_at(const Scan *s, Val step);
Val scan_retention(const Linear *d, Val chunk);

/* What a sweep carries. The last two are null unless the state may vanish. */
typedef struct {
  Val state;
  Val peaks; /* for each lane of each row: the largest size so far, less the decay since */
  Val kept;  /* while summarising: the decay so far */
} Sweep;

/* The body of a sweep, which takes it through one chunk. */
void scan_advance(const Scan *s, Val step, Sweep *sweep);

/* ---- vanishing.c ---- */

Sweep scan_start(const Scan *s, Val state);
/* Takes in the state after a chunk, whose slowest channel has decayed by `gate`. */
void scan_watch(const Linear *d, Sweep *sweep, Val step, Val gate);

/* A summary leaves its peak, and a later segment starts with those of the earlier entries and of the initial state. */
void scan_store_peak(const Scan *s, Val entry, const Sweep *sweep);
void scan_inherit_peaks(const Scan *s, Val first_entry, Val entry, Val initial, Sweep *sweep);

/* Records and gives whether the state is to be taken again, as one of the results in Linear.verdicts. */
Val scan_judge(const Scan *s, const Sweep *sweep, Val result, Val is_wanted);

#endif
