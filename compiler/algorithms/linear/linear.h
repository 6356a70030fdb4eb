/* What the kernels of linear attention share. docs/internals/algorithms.md derives their formulas.
 *
 * A state is held transposed, V x K. Its rows never mix, so waves and workgroups split them freely. */
#ifndef ATTNC_COMPILER_ALGORITHMS_LINEAR_LINEAR_H
#define ATTNC_COMPILER_ALGORITHMS_LINEAR_LINEAR_H

#include "compiler/algorithms/common/offsets.h"
#include "compiler/schedule/schedule.h"
#include "dialect/gated_delta.h"

enum { TOKEN_AXIS = 1, HEAD_AXIS = 2 }; /* of q, k, v, g and the output, after the batch */

enum { WIDEST_BLOCK = 64 }; /* of channels */

/* Its own keys of a schedule. */
typedef struct {
  int rows;             /* of a state, for each workgroup */
  int keys;             /* tokens in a chunk */
  int segment;          /* the fewest tokens in each part of a split sequence; zero for no splitting */
  int lazy;             /* how many halvings of the state spare a chunk Z's low half; zero for never */
  int shared_inputs;    /* a chunk's q and k come through shared memory */
  int shared_out;       /* its output leaves through shared memory, which makes the stores wide */
  int shared_snapshots; /* and so do the snapshots */
  int channels;         /* of q and k that are worked on at a time, where decays must be part of them */
  int load_ahead;       /* how many kernels load each block of channels while they work on the one before */
} LinearSchedule;

typedef struct {
  Builder *b;
  Op module, op;
  Schedule kernel;
  LinearSchedule schedule;
  Type type;                /* of the scan's factors: that of k */
  int key_size, value_size; /* with the zeros that pad them to whole tiles */
  bool is_packed, is_scan_alone, is_backward;
  bool has_delta, has_channel_gates;
  bool is_stored_by_rows;                   /* the caller's states lie as they are held */
  Formula sequences, length, tokens, heads; /* formulas: `length` is the token axis, and `heads` are v's */
  Formula value_heads;                      /* the same, also in a kernel over the heads of k */
  int state_blocks;                         /* of rows, in the scan */
  Formula chunks;                           /* with room for any packing */

  /* For each chunk and head, what the first kernel leaves for the scan. */
  Temporary updates[2]; /* Z transposed, K x chunk, in halves; or else: */
  Temporary factors;    /* matrices of chunk x K as below, where the decay is part of q and k */
  Temporary outputs;    /* Y, chunk x chunk; on the way back, the squares below */
  Temporary gates;      /* rows as below */
  Temporary fades;      /* with channel gates, a row of the state's gates; STATE_GATE is their largest */
  Temporary retention;  /* [heads, chunks]: the log2 of the most that the chunk can multiply a state's size by */

  /* For each sequence, track and segment, if sequences may be split. A track is a head in one direction. */
  Formula tracks;
  Formula segments;  /* a formula; NULL for never */
  Temporary offsets; /* where the segment takes a zero state */
  Temporary maps[2]; /* where it takes an identity if v is zero: transposed, in halves */
  Temporary starts;  /* a whole sequence leaves its own here if the final state may take its place */
  Temporary peaks;   /* [blocks, entries, 2]: the peak of the state that it writes, and its decay */

  Temporary marks; /* for each sequence, checkpoint and head: the state at the start of its chunk */
  /* [2, (1 + checkpoints) x sequences x heads x blocks]: the size and the doubt of the final state, and of each mark */
  Temporary verdicts;
  Temporary balances; /* [3, entries x blocks]: see cancelling_outputs.c */
  Temporary doubts;   /* [heads, chunks]: above zero where an output has cancelled by chance */
  Temporary energies; /* for each chunk and head, a row: those of the state before it. The way back has more. */

  /* On the way back, for each chunk and head. Each has two parts. */
  Temporary snapshots;     /* the state before the chunk, and the gradient of that after it */
  Temporary squares;       /* the lengths of its tokens' factors and gradients */
  Temporary news;          /* C and dv */
  Temporary key_gradients; /* dq and dk of one value head, before any norm; no element if they are final */
  Temporary alignment;     /* [heads, chunks]: above zero where the chunk's gradients are to be refined */
  Temporary gate_sums;     /* [heads, 2, chunks, gates]: its shares of dA_log and ddt_bias */
  Temporary measures;      /* [parts, measures, heads x chunks] */
  Temporary windows;       /* [chunks, key heads, 4]: from each sequence's first chunk on, those to be taken again */
  Temporary window_counts; /* [sequences, key heads] */

  /* Of the kernel that is being built. */
  Map scalars;
  bool is_refining; /* it takes an aligned chunk's gradients again, more precisely */
  bool is_retaking; /* it takes a whole sequence's again by the recurrence, with news and key_gradients of its own */
  Val sequence, head;
  Val batch, first_token, token_count;
  Val is_faulty;   /* its offsets or slots do not fit: it then changes no state, and its results are NaN */
  Val is_reversed; /* null, or whether a sweep carries the state's gradient from the last chunk to the first */
} Linear;

/* QUERY_ENERGY and LOUDEST_QUERY are the sum and the largest of the scaled queries' squared lengths. The last two are
 * for fp16 alone: what a 1 in each row of Y stands for, and what Z was multiplied by. */
enum { RECALL_GATE, OUTPUT_GATE, STATE_GATE, QUERY_ENERGY, LOUDEST_QUERY, OUTPUT_UNIT, UPDATE_SCALE, GATES };
/* On the way back. The last five are for fp16 alone: what a 1 stands for in each row of k, q, Z, N and Y transposed. */
enum {
  KEY_NORMS,
  QUERY_NORMS,
  KEY_UNITS = OUTPUT_UNIT,
  QUERY_UNITS,
  UPDATE_UNITS,
  SOLVE_UNITS,
  OUTPUT_UNITS,
  BACK_GATES
};
static inline bool linear_is_scaled(const Linear *d) { return mlirTypeIsAF16(d->type); }

/* k and q times their decays since the chunk began, and Z in halves. On the way back q is less what Y R recalls. */
enum { DECAYED_KEYS, DECAYED_QUERIES, UPDATE_HIGH, UPDATE_LOW, FACTORS };
static inline bool linear_has_factors(const Linear *d) { return d->has_channel_gates || d->is_backward; }

/* The parts of Linear.news. With the correction C, a token writes U = beta (v + C) to the state. */
enum { CORRECTION_PART, DV_PART };

/* The parts of Linear.key_gradients. In bf16 they take the place of the factors, which are no longer needed. */
enum { DQ_PART, DK_PART, LOW_HALVES, KEY_GRADIENT_PARTS = 2 * LOW_HALVES };

/* On the way back: N, and Y transposed in halves. Only an aligned chunk has the low one. */
enum { SOLVE, OUTPUTS_HIGH, OUTPUTS_LOW, SQUARES };

typedef struct {
  Val first, end;
} Span;

/* A decay of 2^-64 erases a state as well as any. */
enum { ERASING_DECAY = -64 };

/* A row that is taken again is far larger than the launch's mean one, so the recurrence may forget sooner. */
enum { FORGETTING_DECAY = -32 };

/* Z's rounding errors pile up in a state that lasts. They cannot among chunks that each halve it, so such a chunk can
 * do without Z's low half. */
Val linear_needs_low_half(const Linear *d, Val retention);

/* A matrix for each chunk and head. */
Temporary linear_per_chunk(const Linear *d, Type element, int rows, int columns);

void linear_prepare(const Linear *whole);
void linear_summarise(Linear *d);
void linear_join(const Linear *whole);
void linear_scan(Linear *d);
void linear_review(const Linear *whole);
void linear_decode(Linear *d);
void linear_retake(const Linear *whole);
void linear_reach_checkpoints(const Linear *whole);
void linear_chunk_gradients(Linear *d);
void linear_refine_gradients(const Linear *whole);
void linear_sum_key_gradients(const Linear *whole);
void linear_find_windows(const Linear *whole);
void linear_retake_gradients(const Linear *whole);
void linear_finish_gradients(const Linear *whole);

/* ---- sequences.c: kernels, sequences and tokens ---- */

/* An op's sequences, from a tensor of its tokens. */
Linear linear_sequences(Builder *b, Op module, Op op, Val tokens);
Formula linear_chunk_room(const Linear *d);

/* Value heads run along the grid's axis 0. */
void linear_begin(Linear *d, const char *name, const Schedule *schedule, Formula second, Formula third);

/* A workgroup for each head and each chunk that there is room for. */
typedef struct {
  Val index, first; /* among all chunks, and its first token in its sequence */
  Val has_room;     /* so `index` is below Linear.chunks */
  Val exists;
} ChunkItem;
ChunkItem linear_begin_chunks(Linear *d, const char *name, const Schedule *schedule);
ChunkItem linear_find_chunk(Linear *d, Val chunk);

static inline bool linear_has(const Linear *d, Role role) { return has_input(d->op, role); }
Val linear_input(const Linear *d, Role role);
Val linear_output(const Linear *d, int index);
Val linear_gradient(const Linear *d, Role role);
Val linear_scalar(const Linear *d, Role role);
Val linear_open(const Linear *d, Temporary temporary);

/* A formula for the grid. A packed batch without sequences still has outputs to clear. */
Formula linear_sequence_items(const Linear *d);
Val linear_is_last(const Linear *d);

/* An entry of cu_seqlens. */
Offset linear_offset(const Linear *d, Val sequence);
void linear_find_tokens(Linear *d, Val sequence);
Val linear_chunk_count(const Linear *d, Val tokens);

/* Where a sequence's chunks start in the workspace. Packed ones leave gaps, so that no sum of lengths is needed. */
Val linear_first_chunk(const Linear *d, Val sequence);

/* The same for the snapshots of the scan alone, which follow each other without gaps. */
Val linear_first_snapshot(const Linear *d);

Val linear_key_head(const Linear *d);

/* The same for a kernel whose heads are those of k, and one of the value heads in such a head's group. */
Linear linear_by_key_heads(const Linear *whole);
Linear linear_member(const Linear *d, Val index);
Scope linear_members_begin(const Linear *d, Val **variables, int count);
#define MEMBERS(d, ...) IR_SCOPE((d)->b, members, linear_members_begin(d, __VA_ARGS__))

/* The sequence's rows of one head of a tensor: whole, or a block of its key channels. */
Val linear_token_view(const Linear *d, Val tensor, Val head);
Val linear_channel_view(const Linear *d, Val tensor, Val head, Val block, int width);
Val linear_key_view(const Linear *d, Role role);
/* The columns of v or the output that belong to a block of state rows. */
Val linear_value_view(const Linear *d, Val tensor, Val block);

/* Some of the sequence's tokens of each of these inputs that the op has. */
void linear_prefetch(const Linear *d, Val first, int count, const Role *roles, int role_count);

/* A chunk's matrix in the workspace: some rows, or all of them in a block of columns. */
Val linear_chunk_view(const Linear *d, Temporary temporary, Val chunk, int first_row, int rows);
Val linear_chunk_block(const Linear *d, Temporary temporary, Val chunk, Val block, int width);
Val linear_load_column(const Linear *d, Temporary rows, Val chunk, Val row, int count); /* from one of its rows */
void linear_store_rows(const Linear *d, Temporary temporary, Val chunk, int first_row, Val tile);

/* Calls `fill` with zero, or NaN for a fault, for a sequence that is not live and for the tokens before the first and
 * after the last. Each call is for a chunk of some such stretch, which it gets as the sequence. */
typedef void TokenFiller(const Linear *stretch, Val block, Val first, Val value);
void linear_clear_unused(const Linear *d, Val block, Val live, TokenFiller *fill);
TokenFiller linear_fill_output;

/* Rounds to a tensor's type as the problem says. */
Val linear_round(const Linear *d, Val tile, Val tensor);

/* The transpose, laid out afresh for whoever uses it. */
Val linear_transposed(Builder *b, Val tile);

/* ---- vanishing.c: states that the delta term wears away ---- */

/* Whether a state can vanish within one chunk, so that every result is taken again. */
bool linear_has_few_channels(const Linear *d);

/* A loud token that the delta term wears away soon has about twice the error of one rounding. The function gives that
 * factor's square for a chunk, or 1 if its gates are faster. */
enum { WORN_ERROR = 2 };
Val linear_gathered_errors(const Linear *d, Val retention);

/* A sweep measures its state after every so many steps, from the first on, and on the way back after the last too. A
 * row's energy is the sum of its squares, or more if it is worn. It sets the errors of the products that read it. */
int linear_watch_period(const Linear *d);

/* An entry of Linear.verdicts, for one of the scan's blocks of rows. On the way back the results are these. */
enum { LAST_GRADIENT, LAST_STATE, BACK_RESULTS };
enum { STATE_SIZE, STATE_DOUBT, STATE_PARTS };
Val linear_has_vanished(const Linear *d, Val result, Val block);
Val linear_is_in_doubt(const Linear *d, Val result, Val block); /* it has vanished, or one of its rows has cancelled */

/* ---- cancelling_outputs.c ---- */

enum { OUTPUT_SQUARES, OUTPUT_TERMS, OUTPUT_LENGTHS, BALANCE_PARTS };

/* The sum of some columns in a row of a temporary. */
typedef struct {
  Val first, count;
  int stride, at_once;
} Places;
Val linear_sum_places(const Linear *d, Temporary temporary, Val row, Places places);

/* Whether the outputs of one of the scan's blocks of rows are to be taken again. */
Val linear_outputs_have_cancelled(const Linear *d, Val block);

/* ---- review.c ---- */

/* Whether any of `count` chunks of the sequence, from its chunk `first` on, is among Linear.doubts. */
Val linear_has_doubtful_rows(const Linear *d, Val first, Val count);

/* ---- scan.c ---- */

/* How many segments each sequence has, and the entry of one of them for this workgroup's track. */
Val linear_segment_count(const Linear *d);
Val linear_entry(const Linear *d, Val segment);

Val linear_retention(const Linear *d, Val chunk);

/* How many of the `most` chunks from `chunk` on, going by a `step` of 1 or -1, it takes for a `decay`, as a log2. */
Val linear_memory(const Linear *d, Val chunk, Val step, Val most, Val decay);

/* Whether the final state may take the initial one's place, and a block of that one for the kernels after the scan. */
static inline bool linear_may_overwrite_state(const Linear *d) { return !d->is_backward && linear_has(d, ROLE_STATE); }
Val linear_saved_state(const Linear *d, Val block);

/* ---- snapshots.c ---- */

Temporary linear_reserve_snapshots(const Linear *d);

/* A sweep keeps a block of rows, as they are or rounded, and a chunk's gradients load a block of channels. */
void linear_keep_snapshot(const Linear *d, Val chunk, Val block, Val state, Val rounded);
void linear_prefetch_snapshots(const Linear *d, Val chunk);
Val linear_load_snapshot(const Linear *d, Val chunk, Val block, bool is_gradient);

/* ---- aligned.c: chunks whose gradients cancel ---- */

/* Whether any gradient gains from taking those again. */
bool linear_refines(const Linear *d);
Val linear_is_aligned(const Linear *d, Val chunk);

/* Whether such a chunk's Linear.key_gradients have low halves. */
bool linear_has_low_key_gradients(const Linear *d);

/* ---- gradient_sums.c ---- */

/* Stores a chunk's dq and dk from Linear.key_gradients, in a kernel over the key heads. */
void linear_finish_keys(const Linear *d, ChunkItem item);

/* ---- gates.c ---- */

/* Some of the sequence's tokens. With a `block`, it also names the channels of gates: that block of `columns`. */
typedef struct {
  Val first;
  int count;
  Val block;
  int columns;
  Val gates; /* null, or its part of g, if that was loaded ahead */
} Patch;
Patch linear_with_gates(const Linear *d, Patch patch);

/* A column of g or beta in f32, at a column of the sequence's tokens. */
Val linear_per_token(const Linear *d, Role role, Val tokens);

/* These two apply the fused activations, and are zero past the sequence's end. The decay is a log to base 2. */
Val linear_decays(const Linear *d, Patch patch);
Val linear_strengths(const Linear *d, Patch patch);

bool linear_activates_gates(const Linear *d);
Val linear_strength_slopes(const Linear *d, Patch patch); /* null without an activation */

/* For a multiple of those decays: one that counted as ERASING_DECAY gets the rest of itself. */
Val linear_finish_decay(const Linear *d, Patch patch, Val tile);

/* The gradient of g or of beta, in f32. Past the sequence's end it loads as zero. */
Val linear_load_per_token(const Linear *d, Role role, Patch patch);
void linear_store_per_token(const Linear *d, Role role, Patch patch, Val tile);

/* Each takes a gradient back through those activations, and stores it. The first is that of the natural log, and also
 * stores the chunk's shares of dA_log and ddt_bias, and gives dg. */
Val linear_differentiate_decays(const Linear *d, Val chunk, Patch patch, Val gradient, int waves);
void linear_differentiate_strengths(const Linear *d, Patch patch, Val gradient);
void linear_store_gate_sum(const Linear *d, Val chunk, int which, Val first_gate, Val row);

/* What the fused L2 norm multiplies each row of q or k by, from a column of their sums of squares. */
Val linear_norm_factors(const Linear *d, Val squares);

/* ---- states.c ---- */

/* A state's place in the caller's tensor, if it has one. */
typedef struct {
  Val index, exists;
  Val is_outside; /* the pool, without being padding */
} Slot;

/* Without a pool, the sequence's own. `column` is for a list of rank 2, and else null. */
Slot linear_find_slot(const Linear *d, Val states, Role list, Val column);

/* False for a sequence whose slot is padding, or that is faulty. It adds the faults of slots and checkpoints to the
 * offsets'. */
Val linear_check_slots(Linear *d);
bool linear_may_lack_results(const Linear *d);

/* `wanted`, unless the caller has the sequence start from zero. */
Val linear_continues(const Linear *d, Val wanted);

/* A block of rows of the state that a sweep starts from, which is zero unless `wanted`. */
Val linear_initial_state(const Linear *d, Val block, Val wanted);

/* A block of the rows of a state's transpose, which are its key channels: initial_state or dfinal_state. */
Val linear_state_channels(const Linear *d, Role role, Val block, Val wanted);

/* Whether the caller takes anything from the state that this sweep ends with. */
Val linear_wants_last_state(const Linear *d);

/* Each stores a state wherever the caller asked for it. The first gives whether that place lies outside the pool. */
Val linear_store_token_state(const Linear *d, Val block, Val state, Val token);
void linear_store_final_state(const Linear *d, Val block, Val state, Val live, Val wanted);
void linear_store_snapshot(const Linear *d, Val block, Val state, Val chunk);
void linear_store_checkpoint(const Linear *d, Val block, Val state, Val index, Val is_reached);

/* How many checkpoints a sequence may have; the tokens before one of them, or -1; and a block of its mark. */
Formula linear_checkpoint_count(const Linear *d);
Val linear_checkpoint_offset(const Linear *d, Val index);
Val linear_mark_view(const Linear *d, Val index, Val block);

/* ---- halves.c: products of nearly f32 precision ---- */

/* A state, and all that comes from it, can lie far outside fp16's range while the results lie inside. So a tile enters
 * an fp16 product times powers of two: one for each row, or one for the whole. Both are null for bf16, which stands
 * for 1.
 */
Val linear_row_scales(const Linear *d, Val tile);
Val linear_whole_scale(const Linear *d, Val tile);
Val linear_times(Builder *b, Val tile, Val scales);
Val linear_over(Builder *b, Val tile, Val scales);

/* A tile of f32 as a factor: it is rounded to Linear.type after its `scales`. */
typedef struct {
  Val factor, scales;
  Val low; /* null, or its second half */
} Scaled;
Scaled linear_scaled(const Linear *d, Val tile, Val scales);
Scaled linear_scaled_rows(const Linear *d, Val tile);

/* As it passes from one kernel to the next on the way back: in bf16, or for fp16 in f32, which needs no scales. */
Val linear_carried(const Linear *d, Val tile);

Val linear_plus(Builder *b, Val left, Val right);
Val linear_negated(Builder *b, Val tile);
Val linear_add_product(Builder *b, Val sum, Val left, Val right); /* element by element */
Val linear_largest(Builder *b, Val tile);                         /* as a scalar, for all waves alike */
/* A column of the rows' dot products. `addend` may be null. */
Val linear_dots(Builder *b, Val left, Val right, Val addend);

/* A tile as the sum of two 16-bit ones. `low` may be absent. */
typedef struct {
  Val high, low;
} Halves;

typedef Val Product(Builder *, Val left, Val right, Val addend);

Val linear_narrow(Builder *b, Val tile, Type type);
Val linear_remainder(Builder *b, Val tile, Val high);
Halves linear_split(Builder *b, Val tile, Type type);
Halves linear_shared_halves(Builder *b, Val tile, Type type); /* in slots */
Val linear_multiply(Builder *b, Product *product, Halves left, Halves right, Val addend);

/* In slots, from a tile of f32 or of Linear.type. */
Scaled linear_right_factor(const Linear *d, Val tile, bool in_halves);
Val linear_scaled_product(Builder *b, Product *product, Scaled left, Scaled right);

#endif
