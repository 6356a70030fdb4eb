/* attnc: compiles attention kernels at run time, caches them and launches them.
 *
 * Create a context for a device, create a plan for a problem, then launch the plan as often as needed.
 *
 * Every struct starts with its own size, grows only at its end, and takes zero as each field's default, so a program
 * keeps working with later releases. An array of structs is read in steps of its first element's `struct_size`.
 * Inputs are copied: nothing passed in needs to outlive the call. The library never exits or installs a signal
 * handler, and prints only when ATTNC_LOG or ATTNC_TIME_KERNELS is set. */
#ifndef ATTNC_H
#define ATTNC_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Of this header, as 10000 x major + 100 x minor + patch. attnc_version gives the library's. */
#define ATTNC_VERSION 200

#ifdef _WIN32
#define ATTNC_API
#else
#define ATTNC_API __attribute__((visibility("default")))
#endif

/* ---- Errors ---- */

typedef int32_t attnc_status;
enum {
  ATTNC_OK = 0,
  ATTNC_INVALID = 1,        /* an argument makes no sense; the message names it and what would be accepted */
  ATTNC_UNSUPPORTED = 2,    /* a sensible problem that this release or this device does not offer */
  ATTNC_MISALIGNED = 3,     /* a tensor breaks the plan's alignment promise: use a plan with `unaligned` set */
  ATTNC_NO_DEVICE = 4,      /* no such device, or no driver for it */
  ATTNC_COMPILE_FAILED = 5, /* the compiler is missing, or it failed */
  ATTNC_DRIVER_FAILED = 6,  /* the GPU driver or the simulator reported an error */
  ATTNC_OUT_OF_MEMORY = 7,
  ATTNC_IO_FAILED = 8,
  ATTNC_NOT_COMPILED = 9, /* no bundle or cache entry has the problem, and compiling is forbidden */
};

/* Receives the cause of a failure, and is left alone on success. Every function accepts NULL in its place. This struct
 * alone will never grow, so it needs no initializer. */
typedef struct attnc_error {
  uint32_t struct_size;
  attnc_status status;
  char message[1016];
} attnc_error;

/* Opens an initializer with the struct's size: `attnc_problem p = {ATTNC_SIZE(attnc_problem), .heads = 32};` */
#define ATTNC_SIZE(type) .struct_size = sizeof(type)

/* Such as "0.2.0". */
ATTNC_API const char *attnc_version(void);
ATTNC_API const char *attnc_status_name(attnc_status status);

/* ---- Problems ---- */

typedef int32_t attnc_dtype;
enum {
  ATTNC_DTYPE_DEFAULT = 0,
  ATTNC_BF16 = 1,
  ATTNC_FP16 = 2,
  ATTNC_F32 = 3,
  ATTNC_FP8 = 4, /* whichever of the next two the device multiplies */
  ATTNC_FP8_E4M3FN = 5,
  ATTNC_FP8_E4M3FNUZ = 6,
  ATTNC_I32 = 7,
  ATTNC_I64 = 8,
  ATTNC_BOOL = 9, /* one byte; any value but zero is true */
  ATTNC_I8 = 10,
  ATTNC_FP8_E5M2 = 11, /* only for keys and values, under queries of 16 bits */
};

/* Such as "bf16"; NULL if there is no such type. */
ATTNC_API const char *attnc_dtype_name(attnc_dtype dtype);

typedef int32_t attnc_op;
enum {
  ATTNC_OP_ATTENTION = 0,
  ATTNC_OP_MERGE = 1,
  ATTNC_OP_QUANTISE = 2,
  ATTNC_OP_QUANTIZE = 2, /* the same */
  ATTNC_OP_APPEND = 3,
  ATTNC_OP_GATED_DELTA = 4, /* the gated delta rule and other linear attention: see docs/reference/gated-delta.md */
  ATTNC_OP_GATED_DELTA_SCAN = 5, /* its serial stage alone */
  ATTNC_OP_INDEXER = 6,          /* picks each query's keys for sparse attention: see docs/reference/indexer.md */
  ATTNC_OP_CAUSAL_CONV = 7,      /* the short convolution before linear attention */
  ATTNC_OP_GATED_NORM = 8,       /* the gated RMS norm after it */
};

/* What a token adds to the state of linear attention: beta k (v - S^T k)^T, or beta k v^T. */
typedef int32_t attnc_update;
enum { ATTNC_UPDATE_DELTA = 0, ATTNC_UPDATE_ADD = 1 };

/* What the convolution applies to its sums, and the gated norm to its gate. */
typedef int32_t attnc_activation;
enum { ATTNC_ACTIVATION_SILU = 0, ATTNC_ACTIVATION_SIGMOID = 1, ATTNC_ACTIVATION_NONE = 2 };

/* What the gated delta rule applies to `beta` first. Twice the sigmoid allows negative eigenvalues. */
typedef int32_t attnc_beta_activation;
enum { ATTNC_BETA_NONE = 0, ATTNC_BETA_SIGMOID = 1, ATTNC_BETA_DOUBLE_SIGMOID = 2 };

/* How f32 becomes bf16. */
typedef int32_t attnc_rounding;
enum { ATTNC_ROUND_NEAREST_EVEN = 0, ATTNC_ROUND_NEAREST_AWAY = 1, ATTNC_ROUND_TRUNCATE = 2 };

/* What attention quantises its factors to, inside the launch: see docs/reference/low-bit.md. */
typedef int32_t attnc_compute;
enum { ATTNC_COMPUTE_NATIVE = 0, ATTNC_COMPUTE_FP8 = 1, ATTNC_COMPUTE_INT8 = 2, ATTNC_COMPUTE_MXFP4 = 3 };

/* Which columns rotary embedding pairs: i and i + rotary_dim / 2, or 2i and 2i + 1. */
typedef int32_t attnc_rotary;
enum { ATTNC_ROTARY_NONE = 0, ATTNC_ROTARY_HALVES = 1, ATTNC_ROTARY_INTERLEAVED = 2 };

/* Where the backward pass gets each query's dout . out. The default takes it from `out` if that is f32 or comes with
 * "out_residual", and otherwise sums it from the inputs, which is slower. ATTNC_DELTA_FROM_OUT trusts even a bare
 * 16-bit `out`, so dq and dk are then inexact where k and v have large means. */
typedef int32_t attnc_delta_source;
enum { ATTNC_DELTA_FROM_AUTO = 0, ATTNC_DELTA_FROM_OUT = 1, ATTNC_DELTA_FROM_INPUTS = 2 };

/* How a paged cache holds a token. Those of DeepSeek take 656 and 584 bytes. */
typedef int32_t attnc_k_format;
enum { ATTNC_K_PLAIN = 0, ATTNC_K_DEEPSEEK_V32 = 1, ATTNC_K_DEEPSEEK_V4 = 2 };

typedef int32_t attnc_operand_kind;
enum {
  ATTNC_OPERAND_BUILT_IN = 0, /* one of the op's tensors, such as "q" or "key_mask" */
  ATTNC_OPERAND_TENSOR = 1,   /* a tensor of the caller's own, for expressions: default f32; rank 0 is one element */
  ATTNC_OPERAND_SCALAR = 2,   /* a number of the caller's own, for expressions: f32 (default) or i32 */
};

/* Gives one of the op's tensors a type of its own, or declares a name for expressions. Naming an optional tensor turns
 * its feature on. */
typedef struct attnc_operand {
  uint32_t struct_size;
  attnc_operand_kind kind;
  const char *name;
  attnc_dtype dtype; /* default: the tensor's usual type */
  int32_t rank;      /* default: the tensor's usual rank */
  double value;      /* of a scalar, unless a launch replaces it */
} attnc_operand;

/* What to compute. A plan serves every batch size, length, stride and scale, and every head count of the same ratio. */
typedef struct attnc_problem {
  uint32_t struct_size;
  attnc_op op;
  attnc_dtype dtype; /* of the tensors that `operands` leaves out; default bf16 */
  attnc_rounding rounding;
  int32_t heads;    /* default: kv_heads, or 1 */
  int32_t kv_heads; /* default: heads */
  int32_t head_dim;
  int32_t v_head_dim; /* default: head_dim */
  int32_t causal;     /* anchored bottom-right */
  /* Zero promises that every row of a matrix operand starts at a multiple of 16 bytes, that its rows are under 8 MiB
   * apart and do not partly overlap, and that it has no negative stride. Nonzero gives a slower plan that needs only a
   * last stride of 1. */
  int32_t unaligned;
  int64_t batch, seq_q, seq_k; /* typical sizes: optional hints that affect speed only */
  double scale;                /* of the scores; read only if `has_scale`, else 1 / sqrt(head_dim) */
  int32_t has_scale;
  uint32_t operand_count;
  const attnc_operand *operands;
  /* With p = q_idx + kv_len - q_len, a query sees the keys from p - window_left to p + window_right, where -1 is no
   * bound, and also the first `sink_tokens`. A launch may replace these three and `softcap`, if they are on. */
  int32_t has_window;
  int32_t window_left, window_right;
  int32_t sink_tokens;
  double softcap;    /* scores become softcap x tanh(score / softcap); default: off */
  const char *score; /* an expression for a pair's new score, applied after softcap, ALiBi and bias */
  const char *mask;  /* an expression for whether a query sees a key; all the masks must agree that it does */
  /* Fused into attention or append: see docs/reference/row-ops.md. A launch may replace the three norm_ values. */
  int32_t qk_rmsnorm;  /* RMS norm of q and k, with "q_norm_weight" and "k_norm_weight" */
  int32_t norm_prefix; /* the first positions, which take "q_prefix_weight" and "k_prefix_weight" instead */
  double norm_eps;     /* default: 1e-6 */
  double norm_offset;  /* is added to each weight */
  attnc_rotary rotary; /* rotates q and k, after the norm, by "rotary_cos" and "rotary_sin" */
  int32_t rotary_dim;  /* the first columns, which rotate; default: head_dim */
  int32_t out_gate;    /* multiplies the output by the sigmoid of "out_gate" */
  int32_t parts;       /* nonzero makes a merge take any number of parts along one axis, and not two */
  /* The gated delta rule's. There `heads` are those of q and k, and a `seq_q` of 1 to 8 asks for the decode kernel. */
  int32_t v_heads;     /* a multiple of heads, which is its default */
  int32_t tiled_heads; /* value head h reads key head h % heads, and not h / (v_heads / heads) */
  int32_t qk_l2norm;   /* divide each row of q and k by sqrt(its sum of squares + 1e-6) */
  attnc_beta_activation beta_activation;
  int32_t state_v_first; /* states are V x K, and not K x V */
  int32_t g_base2;       /* the scan's g is a log to base 2 */
  int32_t has_pad_slot;
  int32_t pad_slot; /* a slot that marks padding, as negative ones always do; a launch may replace it */
  /* Training: see docs/reference/gradients.md. A launch may replace the three dropout values, if dropout is on. */
  int32_t backward;      /* takes the forward problem's "out" and "lse", and "dout"; gives "dq", "dk" and "dv" */
  int32_t deterministic; /* gradients have the same bits on every run, as all other results always do */
  double dropout;        /* the share of the weights that become zero, from 0 to 1 */
  uint64_t dropout_seed, dropout_offset;
  /* Nonzero makes k and v a paged cache, as naming "block_table" does. The size itself is only a hint. */
  int32_t page_size;
  int32_t append; /* first writes "k_new" and "v_new" to the end of each sequence in the cache, as naming them does */
  attnc_delta_source delta_from; /* for the backward pass */
  int32_t batch_invariant;       /* attention's bits depend on neither the batch, spare room, nor a prompt's chunks */
  /* Latent and gathered attention: see docs/reference/latent-and-gathered.md. */
  int32_t v_in_k; /* there is no "v": a key's first v_head_dim columns are its value */
  attnc_k_format k_format;
  int32_t gather;  /* nonzero gives each query a list of keys, as naming one does. The length is only a hint. */
  int32_t key_run; /* how many keys in a row an entry of such a list names; default: 1 */
  /* Attention sees only the blocks in "kv_block_indices": see docs/reference/block-sparse.md. Setting either size asks
   * for that tensor. Each defaults to the other, or to 128. */
  int32_t q_block_size, kv_block_size;
  /* The fused norm's mean spans all the heads of a token, and its weights are [heads, head_dim], as in Wan. */
  int32_t norm_across_heads;
  attnc_compute compute; /* trades accuracy for speed */
  /* The indexer's. A launch may replace the limit. */
  int32_t top_k;     /* how many keys each query gets */
  int32_t mask_bits; /* attention's: with "full_block_indices", it first stores the mask as a bit for each pair */
  uint64_t workspace_limit; /* in bytes, above which the queries take turns; default: 256 MiB */
  /* More of linear attention's, and those of the ops around it. A launch may replace the floor, if it is on. */
  double gate_floor; /* if negative, g becomes gate_floor x sigmoid(exp(A_log) (g + dt_bias)) */
  attnc_update update;
  attnc_activation activation;
  int32_t channels;   /* of the convolution */
  int32_t conv_width; /* default: 4 */
  /* The tokens that share each element of "q_block_descale", and of "k_block_descale" and "v_block_descale". */
  int32_t q_descale_block, kv_descale_block;
} attnc_problem;

/* ---- Problems from text ---- */

/* Builds a problem from the keys of a `.attn` file, which are also the command line's flags. Not thread-safe. */
typedef struct attnc_options attnc_options;

ATTNC_API attnc_status attnc_options_create(attnc_options **options, attnc_error *error);
ATTNC_API void attnc_options_destroy(attnc_options *options);

/* Sets one key, such as "head-dim" to "128", replacing any earlier value. A NULL value turns a switch on. */
ATTNC_API attnc_status attnc_options_set(attnc_options *options, const char *key, const char *value,
                                         attnc_error *error);

/* Sets the keys in the text of a `.attn` file. Messages start with `file_name`, which may be NULL, and the line. */
ATTNC_API attnc_status attnc_options_parse(attnc_options *options, const char *text, size_t size, const char *file_name,
                                           attnc_error *error);

/* The problem so far, valid until `options` is changed or destroyed. */
ATTNC_API const attnc_problem *attnc_options_problem(const attnc_options *options);

/* ---- Contexts and plans ---- */

typedef struct attnc_context attnc_context;
typedef struct attnc_plan attnc_plan;

typedef struct attnc_context_desc {
  uint32_t struct_size;
  uint32_t reserved;
  const char *device;    /* "hip:N", "cuda:N" or "sim:ARCH"; default: the first GPU, never the simulator */
  const char *cache_dir; /* default: $ATTNC_CACHE_DIR, else attnc in $XDG_CACHE_HOME or %LOCALAPPDATA% */
  /* Files from `attnc compile --emit bundle`, read now and searched in order before the cache. The paths in
   * $ATTNC_BUNDLES, separated by colons (on Windows, semicolons), come after them. */
  const char *const *bundles;
  uint32_t bundle_count;
  int32_t no_compile; /* forbids compiling, as does ATTNC_NO_COMPILE=1 */
  /* The path of the HIP runtime that owns the caller's memory and streams. Default: $ATTNC_HIP_LIBRARY, else the one
   * that the process has loaded, else the installed one. If several are loaded, one must be named. */
  const char *hip_library;
} attnc_context_desc;

/* `desc` may be NULL. A context is thread-safe, and must outlive its plans. Contexts and plans may be created and
 * destroyed while streams are being captured.
 *
 * On CUDA each call works in its thread's current CUcontext, green or not, and a launch in that of its stream. A thread
 * with none on the device gets the one that is current here, which must then outlive the context; or the device's
 * primary one, if that is green or on another device, or there is none. */
ATTNC_API attnc_status attnc_context_create(const attnc_context_desc *desc, attnc_context **context,
                                            attnc_error *error);
ATTNC_API void attnc_context_destroy(attnc_context *context);

typedef struct attnc_device_info {
  uint32_t struct_size;
  int32_t simulated;   /* nonzero on the simulator, where every time is modelled */
  const char *device;  /* such as "hip:0" */
  const char *target;  /* such as "gfx942" */
  const char *product; /* the driver's name for the card */
  int64_t memory_bytes;
  int32_t units; /* compute units, a Radeon's pairs of them, or SMs */
  int32_t reserved;
} attnc_device_info;

/* Fills `info`, whose `struct_size` the caller sets. Its strings live as long as the context. */
ATTNC_API attnc_status attnc_context_device(const attnc_context *context, attnc_device_info *info, attnc_error *error);

/* Says whether `target` (such as "gfx942") offers the problem, without a device and without compiling. */
ATTNC_API attnc_status attnc_problem_check(const attnc_problem *problem, const char *target, attnc_error *error);

/* Problems with the same digest can share a plan, whatever their hints and head counts, so it is the key for a
 * program's own table of plans. It may change between releases. */
ATTNC_API attnc_status attnc_problem_digest(const attnc_problem *problem, const char *target, uint64_t digest[2],
                                            attnc_error *error);

/* The same for the context's device, whose number of compute units decides which hints make a problem a small one. */
ATTNC_API attnc_status attnc_context_digest(const attnc_context *context, const attnc_problem *problem,
                                            uint64_t digest[2], attnc_error *error);

/* Takes the problem from a bundle or the cache, or compiles it, and loads it. A plan is immutable and thread-safe. */
ATTNC_API attnc_status attnc_plan_create(attnc_context *context, const attnc_problem *problem, attnc_plan **plan,
                                         attnc_error *error);

/* The plan's launches must have finished, and no graph may replay them. */
ATTNC_API void attnc_plan_destroy(attnc_plan *plan);

/* ---- Launches ---- */

#define ATTNC_MAX_RANK 6

typedef struct attnc_tensor {
  uint32_t struct_size;
  attnc_dtype dtype; /* checked against the plan unless zero */
  const char *name;
  void *data; /* device memory */
  int32_t rank;
  int32_t strided; /* zero: contiguous, and `strides` is not read */
  int64_t shape[ATTNC_MAX_RANK];
  int64_t strides[ATTNC_MAX_RANK]; /* in elements */
} attnc_tensor;

/* Replaces one of the plan's numbers, such as "scale", for one launch. */
typedef struct attnc_scalar {
  uint32_t struct_size;
  int32_t is_integer; /* which of the two values to read */
  const char *name;
  double real;
  int64_t integer;
} attnc_scalar;

/* A launch's tensors and scalars, in any order. For attention: "q" [B,Sq,H,D], "k" [B,Sk,Hk,D], "v" [B,Sk,Hk,Dv],
 * "out" [B,Sq,H,Dv] and, if wanted, "lse" f32 [B,H,Sq]. docs/reference/attention.md has the optional tensors.
 *
 * A length, offset, page or position that does not fit what it addresses gives NaN in the rows concerned.
 *
 * An output that shares a byte with itself, another tensor or the workspace is refused. Only a merge's "out" and "lse"
 * may be the very tensors of one part, a gated norm's "out" may be "x", and "final_state" may be "initial_state". */
typedef struct attnc_args {
  uint32_t struct_size;
  uint32_t tensor_count;
  const attnc_tensor *tensors;
  uint32_t scalar_count;
  uint32_t reserved;
  const attnc_scalar *scalars;
} attnc_args;

/* One of the tensors that a plan takes. */
typedef struct attnc_tensor_info {
  uint32_t struct_size;
  attnc_dtype dtype;
  const char *name; /* lives as long as the plan */
  int32_t is_output;
  int32_t optional; /* a launch may leave it out */
  int32_t rank;
  int32_t is_updated;            /* an output that changes in place, such as a cache */
  int64_t shape[ATTNC_MAX_RANK]; /* -1 where the plan and `args` leave a size open */
} attnc_tensor_info;

ATTNC_API uint32_t attnc_plan_tensor_count(const attnc_plan *plan);

/* Fills `info`, whose `struct_size` the caller sets. `args` may be NULL or hold only some tensors: given the inputs'
 * shapes, this tells how to allocate the outputs. */
ATTNC_API attnc_status attnc_plan_tensor(const attnc_plan *plan, uint32_t index, const attnc_args *args,
                                         attnc_tensor_info *info, attnc_error *error);

/* The workspace that a launch needs. Only shapes and scalars are read, and the answer also serves every smaller
 * launch. */
ATTNC_API attnc_status attnc_plan_workspace(const attnc_plan *plan, const attnc_args *args, size_t *bytes,
                                            attnc_error *error);

/* Enqueues the plan's kernels on `stream` (a hipStream_t or CUstream, or NULL), with no allocation, lock or wait, so a
 * graph can capture it. The workspace is device memory as from hipMalloc or cudaMalloc, with any contents, aligned to
 * 256 bytes, and one launch uses it at a time. After ATTNC_DRIVER_FAILED some kernels may have been enqueued; after a
 * refusal none has. */
ATTNC_API attnc_status attnc_plan_launch(const attnc_plan *plan, const attnc_args *args, void *workspace,
                                         size_t workspace_bytes, void *stream, attnc_error *error);

/* ---- Device memory, for programs that do not call HIP or CUDA themselves ---- */

/* The memory is aligned to 256 bytes. Zero bytes give NULL. */
ATTNC_API attnc_status attnc_memory_allocate(const attnc_context *context, size_t bytes, void **memory,
                                             attnc_error *error);
ATTNC_API void attnc_memory_free(const attnc_context *context, void *memory);

/* Both copies run after the work on the NULL stream, and have finished when they return. */
ATTNC_API attnc_status attnc_memory_write(const attnc_context *context, void *memory, const void *host, size_t bytes,
                                          attnc_error *error);
ATTNC_API attnc_status attnc_memory_read(const attnc_context *context, void *host, const void *memory, size_t bytes,
                                         attnc_error *error);

/* Lets the simulator's kernels use host memory in place, until it is unregistered. A GPU refuses. */
ATTNC_API attnc_status attnc_memory_register(const attnc_context *context, void *host, size_t bytes,
                                             attnc_error *error);
ATTNC_API void attnc_memory_unregister(const attnc_context *context, void *host);

/* Waits for the work on `stream`, and reports a kernel's fault. */
ATTNC_API attnc_status attnc_stream_synchronize(const attnc_context *context, void *stream, attnc_error *error);

#ifdef __cplusplus
}
#endif

#endif
