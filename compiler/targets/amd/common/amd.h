/* What the AMD families share. Each describes itself in an AmdFamily, and each of its chips in an AmdChip. */
#ifndef ATTNC_COMPILER_TARGETS_AMD_COMMON_AMD_H
#define ATTNC_COMPILER_TARGETS_AMD_COMMON_AMD_H

#include "compiler/lanes/lowering.h"

/* AMD's own keys of a schedule. Its `resident` counts the waves on a SIMD. */
typedef struct {
  int lookahead;   /* matrix instructions between a shared-memory read and its use */
  int keep_pace;   /* a wave lowers its priority as it nears the next barrier, so that all arrive together */
  int serial;      /* the most work items of a persistent workgroup, as far as the chip stays full */
  int halved;      /* on RDNA 3, factors that a sweep holds take half the registers, and are completed for each use */
  int split_depth; /* waves that would repeat a product share out its depth, where the algorithm allows that */
  int phased;      /* no instruction moves across a barrier, and a wave that multiplies goes first */
} AmdSchedule;

extern const Vocabulary amd_vocabulary;
static inline AmdSchedule amd_schedule(const Schedule *schedule) { return OWN_KEYS(AmdSchedule, schedule->family); }

enum { WIDEST_ACCESS_BITS = 128, MOST_LANES = 64 };

/* Lanes that reach the LDS in the same cycle, as masks that end with 0. Only they can conflict. */
typedef struct {
  int banks;
  uint64_t groups[9];
} LaneGroups;

typedef struct {
  int simds;        /* of a compute unit */
  int buffer_flags; /* the last word of a descriptor of raw data */
  bool keeps_denormals;
  bool hides_vector_work; /* a wave's vector instructions issue while its matrix instruction runs */

  /* Each waits until this wave has finished its loads from device memory, except for the last `left`, or else all its
   * accesses to the LDS. Only direct loads need the first. */
  void (*wait_for_loads)(Builder *, int left);
  void (*wait_for_lds)(Builder *);

  const LaneGroups *writes; /* of 8 bytes and of 16 */
} AmdFamily;

typedef struct {
  int usual_waves;         /* on a SIMD, where the schedule does not say */
  int roomy_waves;         /* the most on a SIMD that leave each all the registers that it can name */
  int direct_bytes;        /* that a lane can load straight into the LDS */
  bool transposing_reads;  /* ds_read_b64_tr_b16 and _b8 */
  bool swaps_lanes;        /* v_permlane16_swap and v_permlane32_swap */
  bool rounds_bf16;        /* v_cvt_pk_bf16_f32 */
  const LaneGroups *reads; /* of 8 bytes and of 16 */

  /* If set, adds to the sums of a tile.mma what the matrix instructions leave out. */
  void (*correct_product)(Lowering *, Op, Val *sums, int count);

  /* If set, both halves of a wave must hold an instruction's whole depth. This gives it from a lane's half. */
  Val (*complete_factor)(Lowering *, Val half);
} AmdChip;

static inline const AmdFamily *amd_family(const Target *target) { return target->family->details; }
static inline const AmdChip *amd_chip(const Target *target) { return target->details; }

/* ---- vendor.c ---- */

extern const Vendor amd_vendor;

/* ---- layouts.c ---- */

MmaLayouts amd_mma_layouts(Builder *b, const Target *target, const Schedule *schedule, Op op);

/* ---- slots.c ---- */

void amd_place_slot(Builder *b, const Target *target, const Schedule *schedule, Op writer);

/* How a matrix reaches its slot. The same registers can fill one that is read along rows and one that is read down. */
typedef enum { DIRECTLY, THROUGH_REGISTERS, FOR_TWO_SLOTS } Route;

/* Who copies which elements into a slot, which for two slots is the one that is read down its columns. */
Layout amd_copy_layout(const Target *target, const SlotLayout *slot, int waves, Route route);

/* If transposing reads can fill a tile from the slot, gives the layout whose addresses the lanes supply. */
bool amd_transposes(const AmdChip *chip, const SlotLayout *slot, const Layout *tile, Layout *addresses);

/* ---- kernel.c ---- */

Workers amd_workers(Builder *b, const Target *target, const Schedule *schedule, Op kernel);
void amd_lower_kernel(Lowering *l, Op kernel);
bool amd_grant_registers(Builder *b, const Target *target, Op function);
Val amd_any_lane(Lowering *l, Val flag);
Val amd_read_lane(Lowering *l, Val value, Val lane);
extern const OpLowering amd_lowerings[];

/* ---- products.c ---- */

void amd_lower_mma(Lowering *l, Op op);
void amd_lower_reduce(Lowering *l, Op op);

/* Adds the product of two factors of `op` to `sums`, which has a vector for each of the instruction's tiles. */
void amd_multiply(Lowering *l, Op op, const Lanes *left, const Lanes *right, Val *sums);

/* ---- fp8.c ---- */

void amd_widen_fp8(Lowering *l, Val word, Val values[4]);
Val amd_narrow_fp8(Lowering *l, const Val values[4], bool in_range);
Val amd_pack_bytes(Lowering *l, const Val values[4]);
#define AMD_BYTE_SCALE {256.0 / UINT16_MAX, 128.0 / UINT16_MAX}
Val amd_pick_bytes(Lowering *l, Val low, Val high, const int order[4]);

/* ---- pages.c ---- */

/* Gives a view's `looked_up` for a tile of that many rows: its table_reads, for each wave's worth of them. */
void amd_look_up_pages(Lowering *l, const View *view, Val first_row, int rows, Val *found);

void amd_load_pages(Lowering *l, const View *view, Val first_row, Val wanted, Lanes *lanes);

/* ---- copies.c ---- */

typedef struct {
  int start, bytes;
} Exchange;

typedef struct {
  Exchange exchanges[2]; /* of the products whose depth is split */
  int direct_loads;      /* issued so far, along the way through the code */
  MlirAttribute copy_scope, access_scope;
  const struct Ring *last_ring;
} Copies;

void amd_begin_copies(Lowering *l);
void amd_lower_load(Lowering *l, Op op);
void amd_lower_store(Lowering *l, Op op);
void amd_lower_accumulate(Lowering *l, Op op);
void amd_lower_read(Lowering *l, Op op);
void amd_lower_ring(Lowering *l, Op op);
void amd_lower_look_up(Lowering *l, Op op);
void amd_lower_async_copy(Lowering *l, Op op);
void amd_lower_copy_wait(Lowering *l, Op op);
void amd_lower_acquire(Lowering *l, Op op);
void amd_lower_flush(Lowering *l, Op op);
void amd_barrier(Lowering *l, Val takes_part);
void amd_lower_barrier(Lowering *l, Op op);

#endif
