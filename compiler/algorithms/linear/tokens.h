/* The recurrence itself, in f32, on a block of a state's rows. */
#ifndef ATTNC_COMPILER_ALGORITHMS_LINEAR_TOKENS_H
#define ATTNC_COMPILER_ALGORITHMS_LINEAR_TOKENS_H

#include "compiler/algorithms/linear/linear.h"

Val token_row(Builder *b, Val view, Val token, int columns);

/* The token's q or k after any norm: whole as a row, or a block of it as a column. */
Val token_key(const Linear *d, Role role, Val token);
Val token_channels(const Linear *d, Role role, Patch patch);

/* A block of its v or dout, as a column. */
Val token_values(const Linear *d, Role role, Val block, Val token);

/* A pass in a `direction` of 1 or -1 prefetches the inputs of the next chunk as it enters each. The second gives that
 * chunk, and the third does both. */
Val token_enters_chunk(const Linear *d, Val token, int direction);
Val token_prefetch_chunk(const Linear *d, Val token, int direction);
void token_look_ahead(const Linear *d, Val token, int direction);

/* Takes the state past the token. Gives the residual, a column: v, less what the state recalled. */
Val take_token(const Linear *d, Val block, Val token, Val *state);

/* The same, and stores the token's results. Its output goes to `row`, if the sequence has that. */
void decode_token(const Linear *d, Val block, Val token, Val row, Val *state);

/* Takes the state's gradient from after the token to before it. Gives a column: dv over beta. */
Val undo_token(const Linear *d, Val block, Val token, Val *gradient);

#endif
