/* How per-lane code becomes an AMD code object. */
#include "compiler/targets/amd/common/amd.h"

#include "llvm-c/Core.h"

/* Version 5 loads on ROCm 6.0 and later; LLVM's default needs 6.3. */
static void prepare_module(LLVMModuleRef module) {
  static const char key[] = "amdhsa_code_object_version";
  LLVMValueRef version = LLVMConstInt(LLVMInt32TypeInContext(LLVMGetModuleContext(module)), 500, false);
  LLVMAddModuleFlag(module, LLVMModuleFlagBehaviorError, key, sizeof key - 1, LLVMValueAsMetadata(version));
}

const Vendor amd_vendor = {
    .triple = "amdgcn-amd-amdhsa",
    .device_scope = "agent",
    .lane_passes = "cse,loop-invariant-code-motion,cse,amd-interleave",
    /* No instcombine: it would move instructions out of their places. The attributor drops unused kernel inputs. */
    .llvm_passes = "function(lower-expect,early-cse,instsimplify,adce,loop(loop-rotate)),amdgpu-attributor",
    .prepare_module = prepare_module,
    .grant_registers = amd_grant_registers,
    .needs_linking = true,
};

static const ScheduleKey keys[] = {
    SCHEDULE_KEY(AmdSchedule, lookahead, .most = 32, .needs_sweep = true, VALUES(2, 4, 6, 10, 16)),
    SCHEDULE_KEY(AmdSchedule, keep_pace, .most = 1, .needs_sweep = true),
    SCHEDULE_KEY(AmdSchedule, serial, .most = 16, VALUES(0, 2, 4)),
    SCHEDULE_KEY(AmdSchedule, halved, .most = 1, .needs_sweep = true, NOT_TUNED),
    SCHEDULE_KEY(AmdSchedule, split_depth, .most = 1, .needs_sweep = true, NOT_TUNED),
    SCHEDULE_KEY(AmdSchedule, phased, .most = 1, .needs_sweep = true, NOT_TUNED),
    {0},
};

/* Without transposing reads, a matrix that is read both ways has a second copy, which may have a stage of its own. */
static const StageKind stages[] = {{.name = ".down", .copies = true}, {0}};

const Vocabulary amd_vocabulary = {.keys = keys, .stages = stages};
