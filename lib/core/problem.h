/* A validated problem with every default filled in, and the tensors and scalars that its launches take. */
#ifndef ATTNC_LIB_CORE_PROBLEM_H
#define ATTNC_LIB_CORE_PROBLEM_H

#include "attnc.h"
#include "lib/core/chip.h"
#include "lib/core/sizes.h"
#include "lib/text/text.h"

#include <stdbool.h>

enum { MAX_NAME = 64, MAX_TENSORS = 56, MAX_SCALARS = 40, MAX_EXTENTS = 32, MAX_RATIOS = 8 };

enum { MAX_EXPRESSION = 4096 }; /* the bytes of a score or mask expression */

enum { MAX_OWN_AXES = 32 }; /* of the caller's tensors together, since each takes arguments of a kernel */

enum { MAX_HEAD_SIZE = 512, MAX_ROPE_SIZE = 128 }; /* the second is what a key may have beyond its value, with v_in_k */
enum { MAX_ROW_SIZE = MAX_HEAD_SIZE + MAX_ROPE_SIZE };

/* The largest extent. Kernels add a tile's size to an index, or two lengths, in 32 bits. */
enum { MAX_EXTENT = (1 << 30) - 1 };

/* The alignment promise: rows start at multiples of ROW_ALIGNMENT bytes, less than MAX_ROW_STRIDE bytes apart. */
enum { ROW_ALIGNMENT = 16, MAX_ROW_STRIDE = 8 << 20 };

/* Each ends with NULL. */
extern const char *const op_names[];
extern const char *const rounding_names[];
extern const char *const compute_names[];
extern const char *const delta_source_names[];
extern const char *const rotary_names[];
extern const char *const beta_activation_names[];
extern const char *const update_names[];
extern const char *const activation_names[];

/* One axis of a tensor: a size that the plan fixes, or an extent that all tensors of a launch must agree on. */
typedef struct {
  const char *extent; /* such as "batch" or "seq_q"; NULL for a fixed size */
  int64_t size;       /* the fixed size, or what the axis has beyond its extent */
  int extent_index;   /* into Problem.extents */
  bool broadcasts;    /* a size of 1 will do too */
} Axis;

/* The size of an axis that may have any. */
enum { ANY_SIZE = -1 };

/* A launch's extents[larger] must be `factor` times its extents[smaller]; or else, for a `reason`, no less. */
typedef struct {
  int larger, smaller, factor;
  const char *reason;
  bool counts_blocks; /* the larger may also fall short by less than one `factor` */
} ExtentRatio;
enum { ANY_FACTOR = 0 };

/* extents[count] must have room for extents[length] tokens in chunks of `size`. If no tensor gives it, it has room
 * however they are divided among extents[sequences], unless that index is -1. */
typedef struct {
  int size; /* zero if the problem has no such extent */
  int count, length, sequences;
} ExtentChunks;

typedef struct {
  char name[MAX_NAME];
  attnc_dtype dtype;
  int rank;
  Axis axes[ATTNC_MAX_RANK];
  bool is_output;
  bool is_updated;   /* an output whose earlier contents matter, so that the caller must bring it */
  bool is_saved;     /* an input of a backward problem that its forward problem wrote */
  bool optional;     /* a launch may leave it out, and its address is then zero */
  bool is_matrix;    /* its last stride is 1, and the alignment promise covers it */
  int row_axis;      /* of a matrix: the axis that a tile's rows run along */
  bool is_formatted; /* a pool in a row format: its pages have no gaps, and are aligned whatever the promise */
  bool is_own;       /* the caller declared it, for expressions */
  bool indexed;      /* expressions read it, at clamped indices, so it needs an element as soon as there is a pair */
  /* Of the gradient of a learned tensor, which is ALiBi's slopes or one of the caller's own: that tensor's index in the
   * problem. It has that tensor's very shape. Otherwise 0, which is q. */
  int learns;
  /* Of an output: a bit for each input, by its index in the problem, whose very memory it may be. */
  uint64_t may_replace;
} TensorSpec;

typedef struct {
  char name[MAX_NAME];
  bool is_integer;
  double real; /* the value unless a launch replaces it */
  int64_t integer;
  double least, most; /* of its values; both zero for no bounds */
  bool is_own;        /* the caller declared it, for expressions; formulas call it NAME.value */
} ScalarSpec;

/* A coarse class of the size hints. It picks a schedule and never changes a result. */
typedef enum { SIZE_LONG, SIZE_SHORT, SIZE_DECODE, SIZE_MEDIUM, SIZE_NARROW, SIZE_CLASSES } SizeClass;
extern const char *const size_class_names[];

enum { SNAPSHOT_TOKENS = 64 }; /* between the snapshots of the gated delta rule's scan */

typedef struct {
  bool tiled_heads, qk_l2norm, state_v_first, g_base2;
  attnc_beta_activation beta_activation;
  attnc_update update;
} DeltaOptions;

typedef struct Problem {
  attnc_op op;
  attnc_rounding rounding;
  int heads, kv_heads, head_dim, v_head_dim;
  bool causal, unaligned, backward, deterministic, batch_invariant;
  attnc_compute compute;
  attnc_delta_source delta_from;
  int64_t batch, seq_q, seq_k; /* hints, or zero */
  int page_size;               /* a hint too */
  bool has_cache, v_in_k;
  attnc_k_format k_format;
  int key_run;                           /* zero unless keys are gathered */
  int gather;                            /* a hint, or zero */
  int q_block_size, kv_block_size;       /* zero unless the caller lists blocks */
  int q_descale_block, kv_descale_block; /* zero without descales for blocks */
  bool mask_bits;
  SizeClass size_class;
  SizeFacts sizes;
  attnc_rotary rotary;
  int rotary_dim;
  attnc_dtype narrow_dtype; /* what q, k or v of f32 is rounded to, if there is one */
  int parts;                /* a hint, or zero */
  int tensor_count, scalar_count;
  TensorSpec tensors[MAX_TENSORS];
  ScalarSpec scalars[MAX_SCALARS];
  int extent_count, ratio_count;
  const char *extents[MAX_EXTENTS];
  ExtentRatio ratios[MAX_RATIOS];
  char score[MAX_EXPRESSION], mask[MAX_EXPRESSION]; /* the caller's expressions, or empty */
  ExtentChunks chunks;
  int v_heads; /* the gated delta rule's */
  DeltaOptions delta;
  int top_k; /* the indexer's */
  int channels, conv_width;
  attnc_activation activation; /* of the convolution or the gated norm */
} Problem;

/* Validates `given` for `target` and fills in its defaults. */
attnc_status problem_resolve(const attnc_problem *given, const char *target, Problem *problem, attnc_error *error);

/* The same for a device with this many compute units, and not those of the target's usual product. */
attnc_status problem_resolve_on(const attnc_problem *given, const char *target, int units, Problem *problem,
                                attnc_error *error);

/* NULL if the problem has no such tensor. */
const TensorSpec *problem_tensor(const Problem *problem, const char *name);

/* The same among the op's tensors or scalars, passing over the caller's own and the gradients of learned tensors. */
const TensorSpec *built_in_tensor(const Problem *problem, const char *name);
const ScalarSpec *built_in_scalar(const Problem *problem, const char *name);

/* 2 if an LSE has a last axis of two terms, and else 1. */
static inline int lse_terms(const TensorSpec *lse) { return lse->axes[lse->rank - 1].extent ? 1 : 2; }

/* Refuses a value that the scalar cannot take. */
attnc_status scalar_check(const ScalarSpec *spec, double value, attnc_error *error);

/* The index of an extent in `extents`, or -1. */
int problem_extent(const Problem *problem, const char *name);

/* Appends one line that holds all that decides the problem's code, and nothing else. Stored tuning results are found by
 * it, so a new feature must leave the key of every problem that does not use it unchanged. */
void problem_key(const Problem *problem, Text *key);

/* It ends the key of a problem whose hints select rows of a table. */
#define SIZE_ROWS_WORD " size-rows="

#endif
