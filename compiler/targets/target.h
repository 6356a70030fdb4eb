/* A target: one chip of a family. A family lowers what is particular to its instruction set, and
 * its vendor takes the result through LLVM. */
#ifndef ATTNC_COMPILER_TARGETS_TARGET_H
#define ATTNC_COMPILER_TARGETS_TARGET_H

#include "compiler/layout/layout.h"
#include "compiler/schedule/schedule.h"
#include "compiler/targets/mma.h"
#include "lib/core/chip.h"

#include "llvm-c/Types.h"

typedef struct Lowering Lowering;

/* Where a product takes one factor from. */
typedef struct {
  bool from_slot;
  Layout layout; /* otherwise; over the factor's own rows and columns */
} Factor;

typedef struct {
  Layout result;
  Factor factors[2];
} MmaLayouts;

typedef struct {
  const char *name;
  void (*lower)(Lowering *, Op);
} OpLowering;

/* The way from per-lane ops to a code object. */
typedef struct {
  const char *triple;
  const char *device_scope; /* LLVM's name for the scope of an atomic that all workgroups see */
  const char *lane_passes;  /* an MLIR pipeline, from per-lane ops to those that translate to LLVM IR */
  const char *llvm_passes;
  void (*prepare_module)(LLVMModuleRef);
  /* If set, lets a function that spilled use more registers. False if it has them all already. */
  bool (*grant_registers)(Builder *, const Target *, Op function);
  bool needs_linking; /* its object is machine code for LLD, and not the assembly text itself */
} Vendor;

/* How a family would have a kernel's work items run. */
typedef struct {
  int resident;        /* workgroups on a compute unit at once */
  bool is_persistent;  /* no more than those start, and they take all the items */
  int serial;          /* otherwise, the most items that one takes */
  int cluster;         /* workgroups that take neighbours along axis 1 together; at least 1 */
  bool has_short_axes; /* a launch's grid must lie along axis 0 */
} Workers;

/* What the chips of one instruction set share. */
typedef struct {
  const Vendor *vendor;
  const void *details; /* the vendor's own facts */
  const Mma *mmas;     /* the best first; ends with a null name */

  const Vocabulary *vocabulary; /* its own keys and stages of a schedule */
  const Vocabulary *pipeline;   /* barrier_pipeline or queue_pipeline */

  MmaLayouts (*mma_layouts)(Builder *, const Target *, const Schedule *, Op mma);
  /* Lays out the slot of a fetch or write, and marks a fetch direct if it is. Its readers have their layouts by then.
   */
  void (*place_slot)(Builder *, const Target *, const Schedule *, Op writer);

  Workers (*workers)(Builder *, const Target *, const Schedule *, Op kernel);
  /* Lowers a kernel's body with lower_block, and sets the function's attributes and the launch's shape. */
  void (*lower_kernel)(Lowering *, Op kernel);
  /* The value of the lane whose number differs from this one's by the bit `distance`, joined with this lane's own. */
  Val (*join_lanes)(Lowering *, Val value, int distance, Val (*join)(Builder *, Val, Val));
  /* Between a word of four FP8 values and f32. What is too large saturates, unless it is promised `in_range`. */
  void (*widen_fp8)(Lowering *, Val word, Val values[4]);
  Val (*narrow_fp8)(Lowering *, const Val values[4], bool in_range);
  /* A word of the whole numbers nearest to four values, which are on the scale `bytes`. A negative one gives 0. */
  Val (*pack_bytes)(Lowering *, const Val values[4]);
  ByteScale bytes;
  /* A word of the bytes that `order` names, lowest first: 0 to 3 are those of `low`, and 4 to 7 those of `high`. */
  Val (*pick_bytes)(Lowering *, Val low, Val high, const int order[4]);
  bool converts_integers; /* to f32, as fast as it adds */
  /* Ends with a null name, and comes before the shared lowerings. It may hold scalar ops too. */
  const OpLowering *lowerings;
} Family;

struct Target {
  const Chip *chip;
  const Family *family;
  const void *details;        /* the vendor's own facts */
  const char *cpu, *features; /* as LLVM names them */
  unsigned extensions;        /* the family's own flags, which Mma.needs asks for */
};

extern const Target gfx90a_target, gfx942_target, gfx950_target, sm_90_target;
extern const Target gfx1100_target, gfx1101_target, gfx1102_target, gfx1103_target, gfx1150_target, gfx1151_target;
extern const Target gfx1200_target, gfx1201_target;

static inline const Vendor *vendor_of(const Target *target) { return target->family->vendor; }

/* NULL for an unknown name. */
const Target *target_named(const char *name);

/* The target that the module's `attn.target` names. */
const Target *target_of(Builder *b, Op module);

#endif
