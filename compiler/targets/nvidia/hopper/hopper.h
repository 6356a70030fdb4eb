/* What the files of the Hopper family share.
 *
 * A workgroup stays on its multiprocessor and takes one work item after another. Its last warpgroup, the producer,
 * fills the rings; the schedule's `waves` warps, the consumers, do everything else. */
#ifndef ATTNC_COMPILER_TARGETS_NVIDIA_HOPPER_HOPPER_H
#define ATTNC_COMPILER_TARGETS_NVIDIA_HOPPER_HOPPER_H

#include "compiler/lanes/lowering.h"

/* Hopper's own keys of a schedule. Its `resident` counts the workgroups on a multiprocessor, and is 1 by default. */
typedef struct {
  int turns;          /* ping-pong: one warpgroup at a time starts its products */
  int cluster;        /* workgroups that share each copy of a block, where they fetch the same ones */
  int item_buffers;   /* the slots of a copy that each work item makes once, such as that of its queries */
  int prefetch;       /* the rows of a paged block start for the L2 cache while its copy waits for a buffer */
  int roomy_producer; /* it gets more than the fewest registers, where the consumers can spare them */
} HopperSchedule;

static inline HopperSchedule hopper_schedule(const Lowering *l) { return OWN_KEYS(HopperSchedule, l->schedule.family); }

enum {
  WARP_SIZE = 32,
  GROUP_WARPS = 4, /* in a warpgroup */
  GROUP_SIZE = GROUP_WARPS * WARP_SIZE,
  WARP_ROWS = 16,        /* that each warp holds of one wgmma */
  SWIZZLE_PERIOD = 1024, /* bytes; slots start at multiples of it */
  TMA_ALIGNMENT = 128,
  CLUSTER_SPACE = 7,
  CHUNK_BYTES = 16,      /* that a lane moves at once */
  TRANSPOSING_WARPS = 3, /* the producer's last */
};

/* Named barriers. */
enum { START_BARRIER, CONSUMER_BARRIER, FIRST_PING_PONG_BARRIER };

typedef struct Ring Ring;

/* A product that has been started and not waited for. */
typedef struct {
  Op op;
  Lanes *lanes;
  bool reads_shared_store;
  int groups; /* committed: a product that adds to a running one takes its place */
  int release_count;
  Ring *releases[4]; /* due when it has finished */
} Product;

typedef struct {
  bool has_roles;                    /* a kernel without rings needs none */
  bool producing;                    /* which role is being lowered */
  Val group;                         /* the warpgroup's number */
  int cluster;                       /* workgroups in one */
  Val rank;                          /* of the workgroup in its cluster */
  bool copies_by_thread, transposes; /* what some ring needs of the producer */
  bool cleans;                       /* some copy by TMA may bring rows that must be hidden */
  int staging, staging_bytes; /* where TMA stores start from, and each warp's share; zero bytes for no such stores */
  MlirBlock unfenced;         /* the outermost that has stored a factor since its last barrier */
  bool in_section;
  int product_count;
  Product products[8]; /* oldest first */
} Hopper;

static inline Hopper *hopper_of(const Lowering *l) { return l->family_data; }
static inline int cluster_size(const Lowering *l) { return hopper_of(l)->cluster; }

static inline int residents(const Lowering *l) { return l->schedule.resident ? l->schedule.resident : 1; }

/* With mma.sync there is one consumer warp, and one producer warp. */
static inline bool is_one_warp(const Lowering *l) { return l->schedule.mma == WARP_ROWS; }
static inline int producer_warps(const Lowering *l) { return is_one_warp(l) ? 1 : GROUP_WARPS; }

static inline bool needs_whole_producer(const Lowering *l) {
  return hopper_of(l)->copies_by_thread || hopper_of(l)->transposes || is_one_warp(l);
}
static inline int copying_warps(const Lowering *l) {
  return producer_warps(l) - (hopper_of(l)->transposes ? TRANSPOSING_WARPS : 0);
}
/* Cleaning a copy waits for it to arrive, so a warp that is free does that while the first starts further copies. */
static inline int cleaning_warp(const Lowering *l) { return hopper_of(l)->cleans && !needs_whole_producer(l); }
static inline Val producer_warp(Lowering *l) { return ir_plus(l->b, l->wave, -l->schedule.waves); }

/* ---- instructions.c ---- */

/* Calls llvm.nvvm.`name`. A null type gives no result. */
Val nvvm_call(Builder *b, const char *name, Type type, const Val *arguments, int count);
#define NVVM(b, name, type, ...) nvvm_call(b, name, type, LIST(Val, __VA_ARGS__))
#define NVVM_DO(b, name, ...) nvvm_call(b, name, (Type){0}, LIST(Val, __VA_ARGS__))
static inline void nvvm_do(Builder *b, const char *name) { nvvm_call(b, name, (Type){0}, NULL, 0); }

Val special_register(Builder *b, const char *name);
Type struct_of(Builder *b, Type member, int count);
Val struct_member(Builder *b, Val aggregate, Type member, int index);
Val shared_at(Lowering *l, Val offset);
Val read_lane(Builder *b, Val word, Val lane);
void sync_warp(Builder *b);
void sync_consumers(Lowering *l);

/* Orders this thread's plain accesses to shared memory with those of TMA and wgmma. */
void fence_shared(Builder *b);

Val hopper_join_lanes(Lowering *l, Val value, int distance, Val (*join)(Builder *, Val, Val));
extern const OpLowering hopper_lowerings[];

/* ---- layouts.c ---- */

/* How many warpgroups share out a product's rows, and how many its columns. */
typedef struct {
  int rows, columns;
} GroupSplit;
GroupSplit split_groups(int waves, Op mma);

MmaLayouts hopper_mma_layouts(Builder *b, const Target *target, const Schedule *schedule, Op op);
void hopper_place_slot(Builder *b, const Target *target, const Schedule *schedule, Op writer);

/* A slot is a row of panels, each as wide as its swizzle. That is what TMA writes and wgmma reads. */
SlotLayout panelled_slot(Builder *b, int rows, int columns, int element_bytes);

/* A single row is one panel, without a swizzle. */
static inline int panel_width(const SlotLayout *slot) { return slot->swizzle ? slot->swizzle : slot_bytes(slot); }
static inline int panel_columns(const SlotLayout *slot) { return panel_width(slot) / slot->element_bytes; }

/* Whether a tile of 16-bit elements is held as wgmma holds its results, which ldmatrix and stmatrix also do. */
bool is_fragment(const Lowering *l, Val tile);
bool is_transposed_fragment(const Lowering *l, Val tile);

/* The layout that a tile of any type has if it is a product, or the transpose of one. */
Layout fragments_of(const Lowering *l, Val tile, bool transposed);
bool has_fragment_layout(const Lowering *l, Val tile, bool transposed);

/* wgmma reads FP8 only along the depth, so such a right factor has to be transposed first. */
bool needs_transposing(Op mma);

/* Either way, its depth then has the order that a result is held in. */
static inline bool takes_result_order(Op mma) { return needs_transposing(mma) || has(mma, "permuted"); }

/* Whether TMA can address a tile.view. */
bool is_mappable(Val view);

/* ---- fp8.c ---- */

void hopper_widen_fp8(Lowering *l, Val word, Val values[4]);
Val hopper_narrow_fp8(Lowering *l, const Val values[4], bool in_range);
Val hopper_pack_bytes(Lowering *l, const Val values[4]);
Val hopper_pick_bytes(Lowering *l, Val low, Val high, const int order[4]);

/* ---- roles.c ---- */

/* Rewrites a kernel so that the producer can run further ahead. */
void feed_through_rings(Lowering *l, Op kernel);

/* The ops and values that the producer needs. */
const Map *producer_share(Builder *b, Op kernel);

/* Whether the items at 2n and 2n + 1 along axis 1 make the same copies in their loops. */
bool neighbours_fetch_alike(Builder *b, Op kernel);

/* Whether a loop works on the ring. */
bool is_swept(Val ring);

/* ---- kernel.c ---- */

Workers hopper_workers(Builder *b, const Target *target, const Schedule *schedule, Op kernel);
void hopper_lower_kernel(Lowering *l, Op kernel);

/* What each thread has before the roles trade them. */
int launch_registers(const Lowering *l);

/* ---- products.c ---- */

void hopper_lower_mma(Lowering *l, Op op);

/* Waits for the products that must finish before `op`. */
void settle_products(Lowering *l, Op op);

/* False if no running product reads the ring's slots. */
bool defer_release(Lowering *l, Val old_ring, Ring *ring);

/* ---- warp_products.c ---- */

MmaLayouts warp_mma_layouts(Builder *b, const Schedule *schedule, Op op);
void lower_warp_mma(Lowering *l, Op op);

/* False unless the tile.read gives such a product's FP8 factor. */
bool read_fp8_squares(Lowering *l, Op op);

/* ---- ping_pong.c ---- */

void begin_ping_pong(Lowering *l);
void begin_products(Lowering *l);
void end_products(Lowering *l);
void follow_marks(Lowering *l, Op op);

/* ---- rings.c ---- */

/* Gives each ring its memory and initialises its barriers. */
void create_rings(Lowering *l, Op kernel);
void begin_cursors(Lowering *l, Op kernel);
void hopper_lower_ring(Lowering *l, Op op);
void hopper_lower_async_copy(Lowering *l, Op op);
void hopper_lower_acquire(Lowering *l, Op op);
void hopper_lower_release(Lowering *l, Op op);
void hopper_lower_flush(Lowering *l, Op op);
/* After a tile.read is lowered. */
void note_read(Lowering *l, Op read);
void release_slot(Lowering *l, Ring *ring);

/* ---- copies.c ---- */

/* Whether rows up to `end_row` include some that the view hides and TMA would not clip, since the tensor has them. */
Val overruns_view(Lowering *l, const View *view, Val end_row);

/* Whether a tile.view is known to have all the rows of its tensor. */
bool is_whole_view(Builder *b, Val view);

/* From one thread. Each workgroup of `sharers` loads its part of the rows for all of them. */
void load_by_tma(Lowering *l, const View *view, Val row, const SlotLayout *slot, Val start, Val barrier, int sharers);

Val load_square(Builder *b, Val address, bool transposed); /* ldmatrix: a struct of four words */
void hopper_lower_read(Lowering *l, Op op);
void hopper_lower_shared_store(Lowering *l, Op op);
void hopper_lower_store(Lowering *l, Op op);

/* ---- sums.c ---- */

void hopper_lower_accumulate(Lowering *l, Op op);
void hopper_lower_load(Lowering *l, Op op);

/* ---- thread_copies.c ---- */

void hopper_lower_prefetch(Lowering *l, Op op);

/* From a whole warp. */
void zero_rows_from(Lowering *l, const SlotLayout *slot, Val start, Val first_row);
void zero_masked_rows(Lowering *l, const View *view, const SlotLayout *slot, Val start);

/* The copying warps share a slot's rows. Each lane finds the addresses of some. */
typedef struct {
  Val first_row; /* of this warp, in the slot */
  int rows;      /* of each warp */
  Val addresses[8];
} RowSources;
RowSources find_sources(Lowering *l, const View *view, Val first_row, const SlotLayout *slot);

/* Whether load_by_threads uses nothing but cp.async. */
bool copies_in_background(const View *view);

/* Leaves its cp.async copies running. */
void load_by_threads(Lowering *l, const View *view, const RowSources *sources, const SlotLayout *slot, Val start);

/* From the transposing warps. Each 16 rows of FP8 become columns in the order in which a row's lanes hold them. */
void transpose_slot(Lowering *l, const SlotLayout *slot, Val from, Val to);

#endif
