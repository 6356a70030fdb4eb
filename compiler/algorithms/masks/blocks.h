/* The blocks of keys that a tile of queries sweeps. Empty blocks are left out, and only partial ones are masked. */
#ifndef ATTNC_COMPILER_ALGORITHMS_MASKS_BLOCKS_H
#define ATTNC_COMPILER_ALGORITHMS_MASKS_BLOCKS_H

#include "compiler/algorithms/masks/list_layout.h"

/* ---- block_lists.c ---- */

/* Block lists are i32 [heads, entries, fields], with an entry for each block of each part. A list starts with the
 * blocks that the mask region leaves a pair of: twice the first key, plus 1 if the mask also hides a pair, and a bit
 * for each key that any of the queries may see. LIST_SO_FAR of entry n counts those among the blocks from 0 to n. */
enum { LIST_SO_FAR, LIST_START, LIST_ROW_MASK, MOST_MASK_WORDS = 8 };
static inline int mask_words(int keys) { return (keys + 31) / 32; }

typedef struct {
  Temporary entries;
  int rows;        /* of queries that have a list together: a multiple of a tile's */
  Temporary bits;  /* from build_mask_bits */
  bool is_aligned; /* even without lists, blocks must start at multiples of their size */
} BlockLists;

/* Adds the kernels that fill the lists of an op with a mask region or the caller's lists. Without either, the entries
 * have no address. Unless `most_queries` is NULL, longer sequences get no lists. */
BlockLists build_block_lists(Builder *b, Op module, Op op, int rows, int keys, Formula most_queries);

/* The survey that lists are made from: i32 [heads, parts, words]. A word has a bit for each of its keys that some query
 * sees, and above them counts the keys that some query does not see. It adds up exactly in f32. */
enum { WORD_KEYS = 16 };
Temporary survey_mask(Builder *b, Op module, Op op, int rows, const char *name);

/* One tile's words. Those past its last part repeat the last. */
typedef struct {
  Val words, head, first_part, parts;
} Survey;
Val survey_word(Builder *b, const Survey *survey, Val index);

/* ---- mask_bits.c ---- */

/* With the attribute `mask_bits`, adds the kernel that fills i32 [samples, heads, words, lines] for a sweep that holds
 * lines of `side`, and takes `block` of the other side at a time. Otherwise, or if that is no whole number of words,
 * the result has no address. */
Temporary build_mask_bits(Builder *b, Op module, Op op, Side side, int block);

/* The words for a column of lines, by `count` of the other side from `first` on. Read them before the block's product,
 * which hides the wait. */
typedef struct {
  const Pairs *pairs;
  Side side;
  Val lines, first;
  int count;
  Val words[MOST_MASK_WORDS];
} Marks;
Marks read_marks(const Pairs *pairs, Val bits, Side side, Val lines, Val first, int count, Val is_partial);

/* Flags. They hold only within partial blocks and the lengths, unless `is_full` is set to tell which kind of block the
 * pairs all lie in. */
Val marked_pairs(Builder *b, const Marks *marks, Val is_full);

/* ---- key_blocks.c ---- */

typedef struct {
  const Pairs *pairs;
  int keys;
  Val count;
  Span tile, rows; /* of all the queries together, and of each */
  Val lead_blocks, lead_end;
  Val first_seen; /* if set, blocks start at multiples of `keys`, and only the lead is seen before this key */
  Val lists, head, first_entry;
  Val sample; /* these two only with the caller's lists */
  int tile_rows;
  Val lead_entries, skipped_entries; /* a list's blocks of the lead, and those after them that precede the span */
  Val bits, q_idx;                   /* if set, they stand for `mask` */
  Hoisted mask, score;
  Val has_holes; /* null unless the mask is scanned: whether it hides any key of the tile's span */
} KeyBlocks;

typedef struct {
  Val first_key;
  Val end;                                   /* keys from here on belong to no block, or to another */
  Val is_partial, row_mask[MOST_MASK_WORDS]; /* from a list or a scan */
  Val first_bit; /* of the row mask: 0, but unknown to LLVM, which would else keep a register for each key's bit */
  Val cells[MOST_MASK_WORDS]; /* as sparse.h has them */
  Marks marks;
  Hoisted score;
} KeyBlock;

/* Before the sweep, which then runs from 0 to `count`. A mask without lists is scanned. */
KeyBlocks plan_key_blocks(const Pairs *pairs, BlockLists lists, Val first_row, int rows, int keys);

/* Moves the last block to `tail` if it has at most `keys` keys. False if the blocks do not simply follow each other. */
bool split_tail(KeyBlocks *blocks, int keys, KeyBlocks *tail);

/* At the start of the sweep's body. */
KeyBlock key_block(const KeyBlocks *blocks, Val index);

/* A view for fetching the block, in which the keys that no query sees are zeros: 0 x NaN would be NaN. */
Val seen_rows(const KeyBlocks *blocks, const KeyBlock *block, Val view);

/* Before the block's product. */
void begin_mask_reads(const KeyBlocks *blocks, KeyBlock *block);

/* The score region, if there is one, on scores that are already scaled. Its reads start before the scores exist. */
void begin_score_reads(const KeyBlocks *blocks, KeyBlock *block);
Val change_scores(const KeyBlocks *blocks, const KeyBlock *block, Val scores);

/* Whether a pair may be hidden. If so, hide_pairs gives each hidden one a score of minus infinity. */
Val may_hide_pairs(const KeyBlocks *blocks, const KeyBlock *block);
Val hide_pairs(const KeyBlocks *blocks, const KeyBlock *block, Val scores);

/* ---- scan.c ---- */

/* Whether the op has a mask that a workgroup can scan for itself, without lists. */
bool can_scan_mask(Builder *b, Op op);
static inline bool needs_no_lists(Builder *b, Op op) { return can_scan_mask(b, op) && !is_sparse(op); }

/* Of such a mask: a bit for each of the keys from `first` on, which is clear from `end` on. */
void read_mask_words(const Pairs *pairs, Val first, Val end, Val *words, int count);

/* Narrows the spans to the keys that the mask leaves, and sets `has_holes`. */
void scan_mask(KeyBlocks *blocks);

/* Sets what a list would say of the block. */
void scan_block(const KeyBlocks *blocks, KeyBlock *block);

#endif
