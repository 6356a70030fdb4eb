#include "compiler/passes/passes.h"

#include "compiler/driver/glue.h"
#include "dialect/dialects.h"

#include "mlir-c/Diagnostics.h"
#include "mlir-c/Dialect/Arith.h"
#include "mlir-c/Dialect/ControlFlow.h"
#include "mlir-c/Dialect/LLVM.h"
#include "mlir-c/Dialect/Math.h"
#include "mlir-c/Dialect/NVVM.h"
#include "mlir-c/Dialect/ROCDL.h"
#include "mlir-c/Dialect/SCF.h"

typedef struct {
  const char *name, *summary;
  void (*run)(Builder *, Op module);
} PassInfo;

static const PassInfo passes[] = {
    {"attn-differentiate", "Replace a graph that asks for gradients by its backward graph", differentiate_graphs},
    {"attn-fuse", "Put each row op into the attention kernel or into one before it", fuse_graphs},
    {"attn-fold-descales", "Fold descales into the softmax scale and the final division", fold_descales},
    {"attn-analyse-mask", "Derive from each mask the span of keys that a query may see", analyse_masks},
    {"attn-choose-schedule", "Give each op its schedule from the target's table", choose_schedules},
    {"attn-to-tile", "Replace the graph by its algorithms' kernels", attn_to_tile},
    {"tile-assign-layouts", "Decide where each element of each tile and slot lives", assign_layouts},
    {"tile-pipeline", "Overlap the stages of each sweep as the schedule orders", pipeline_sweeps},
    {"tile-place-writes", "Give each write to shared memory its offset and its barriers", place_writes},
    {"tile-assign-work", "Assign the work items of each kernel to workgroups", assign_work},
    {"tile-to-lanes", "Lower kernels to the code of one lane, and write the launch recipe", tile_to_lanes},
    {"amd-interleave", "Spread other instructions evenly between matrix instructions", amd_interleave},
    {"mark-rare-branches", "Tell LLVM which branches belong off the hot path", mark_rare_branches},
};

static MlirDialectHandle (*const dialects[])(void) = {
    mlirGetDialectHandle__attn__, mlirGetDialectHandle__tile__,  mlirGetDialectHandle__arith__,
    mlirGetDialectHandle__math__, mlirGetDialectHandle__scf__,   mlirGetDialectHandle__cf__,
    mlirGetDialectHandle__llvm__, mlirGetDialectHandle__rocdl__, mlirGetDialectHandle__nvvm__,
};

static void do_nothing(void *info) { (void)info; }
static void *share(void *info) { return info; }
static void work(Builder *b, Op module, const void *info) { ((const PassInfo *)info)->run(b, module); }

_Thread_local attnc_status failed_pass_status;

static void run(Op module, MlirExternalPass pass, void *info) {
  attnc_error error;
  failed_pass_status = ir_run(module, work, info, &error);
  if (failed_pass_status == ATTNC_OK)
    return;
  mlirEmitError(mlirOperationGetLocation(module), error.message);
  mlirExternalPassSignalFailure(pass);
}

static MlirPass create_pass(const void *data) {
  const PassInfo *info = data;
  MlirDialectHandle needed[COUNT(dialects)];
  for (int i = 0; i < COUNT(dialects); i++)
    needed[i] = dialects[i]();
  MlirExternalPassCallbacks callbacks = {.construct = do_nothing, .destruct = do_nothing, .clone = share, .run = run};
  return mlirCreateExternalPass(mlirTypeIDCreate(info), ref(info->name), ref(info->name), ref(info->summary),
                                ref("builtin.module"), COUNT(needed), needed, callbacks, (void *)info);
}

void register_passes(void) {
  verify_texts = parse_texts;
  for (int i = 0; i < COUNT(passes); i++)
    glue_register_pass(create_pass, &passes[i]);
  glue_register_upstream_passes();
}

void register_dialects(MlirDialectRegistry registry) {
  for (int i = 0; i < COUNT(dialects); i++)
    mlirDialectHandleInsertDialect(dialects[i](), registry);
  glue_register_translations(registry);
}
