/* Single instructions, and the ops that become one. */
#include "compiler/targets/nvidia/hopper/hopper.h"

#include "mlir-c/Dialect/LLVM.h"

Val nvvm_call(Builder *b, const char *name, Type type, const Val *arguments, int count) {
  return ll_intrinsic(b, ir_format(b, "llvm.nvvm.%s", name), type, arguments, count);
}

Val special_register(Builder *b, const char *name) {
  return nvvm_call(b, ir_format(b, "read.ptx.sreg.%s", name), b->i32, NULL, 0);
}

Type struct_of(Builder *b, Type member, int count) {
  Type *members = NEW(b, Type, count);
  for (int i = 0; i < count; i++)
    members[i] = member;
  return mlirLLVMStructTypeLiteralGet(b->context, count, members, false);
}

Val struct_member(Builder *b, Val aggregate, Type member, int index) {
  return VAL(b, "llvm.extractvalue", member, IN(aggregate),
             ATTRS({"position", mlirDenseI64ArrayGet(b->context, 1, &(int64_t){index})}));
}

Val shared_at(Lowering *l, Val offset) { return ll_offset(l->b, l->shared, offset); }
static Val all_lanes(Builder *b) { return ir_i32(b, -1); }
void sync_warp(Builder *b) { NVVM_DO(b, "bar.warp.sync", all_lanes(b)); }
void fence_shared(Builder *b) { nvvm_do(b, "fence.proxy.async.shared_cta"); }

void sync_consumers(Lowering *l) {
  Builder *b = l->b;
  NVVM_DO(b, "barrier.cta.sync.aligned.count", ir_i32(b, CONSUMER_BARRIER), ir_i32(b, WARP_SIZE * l->schedule.waves));
}

/* The fence also waits for the thread's global accesses, so only shared stores that wgmma reads get it. A barrier in a
 * deeper block than theirs may not run. */
static void lower_barrier(Lowering *l, Op op) {
  Hopper *hopper = hopper_of(l);
  if (hopper->unfenced.ptr)
    fence_shared(l->b);
  if (hopper->unfenced.ptr == mlirOperationGetBlock(op).ptr)
    hopper->unfenced = (MlirBlock){0};
  sync_consumers(l);
}

/* ---- Across lanes ---- */

Val read_lane(Builder *b, Val word, Val lane) {
  return NVVM(b, "shfl.sync.idx.i32", b->i32, all_lanes(b), word, lane, ir_i32(b, WARP_SIZE - 1));
}

Val hopper_join_lanes(Lowering *l, Val value, int distance, Val (*join)(Builder *, Val, Val)) {
  Builder *b = l->b;
  Val other = NVVM(b, "shfl.sync.bfly.i32", b->i32, all_lanes(b), ll_bitcast(b, value, b->i32), ir_i32(b, distance),
                   ir_i32(b, WARP_SIZE - 1));
  return join(b, value, ll_bitcast(b, other, type_of(value)));
}

static void lower_any(Lowering *l, Op op) {
  Val any = lane_any(l, op);
  set_scalar(l, result(op, 0), NVVM(l->b, "vote.any.sync", l->b->i1, all_lanes(l->b), any));
}

static void lower_ballot(Lowering *l, Op op) {
  set_scalar(l, result(op, 0),
             NVVM(l->b, "vote.ballot.sync", l->b->i32, all_lanes(l->b), scalar_of(l, operand(op, 0))));
}

/* ---- Scalars ---- */

static void lower_work(Lowering *l, Op op) {
  const char *name = ir_format(l->b, "ctaid.%c", "xyz"[int_attribute(op, "axis")]);
  set_scalar(l, result(op, 0), special_register(l->b, name));
}

static void lower_transcendental(Lowering *l, Op op) {
  const char *name = op_is(op, "math.exp2") ? "ex2.approx.ftz" : "lg2.approx.ftz.f";
  set_scalar(l, result(op, 0), NVVM(l->b, name, l->b->f32, scalar_of(l, operand(op, 0))));
}

/* An exact division would be a call. */
static void lower_division(Lowering *l, Op op) {
  Val inverse = NVVM(l->b, "rcp.approx.ftz.f", l->b->f32, scalar_of(l, operand(op, 1)));
  set_scalar(l, result(op, 0), ir_mul(l->b, scalar_of(l, operand(op, 0)), inverse));
}

static void lower_limit(Lowering *l, Op op) {
  Val x = scalar_of(l, operand(op, 0)), limit = scalar_of(l, operand(op, 2));
  set_scalar(l, result(op, 0), NVVM(l->b, "fmin.xorsign.abs.f", l->b->f32, x, limit));
}

const OpLowering hopper_lowerings[] = {
    {"math.clampf", lower_limit},
    {"math.exp2", lower_transcendental},
    {"math.log2", lower_transcendental},
    {"arith.divf", lower_division},
    {"tile.work", lower_work},
    {"tile.any", lower_any},
    {"tile.ballot", lower_ballot},
    {"tile.mma", hopper_lower_mma},
    {"tile.load", hopper_lower_load},
    {"tile.prefetch", hopper_lower_prefetch},
    {"tile.accumulate", hopper_lower_accumulate},
    {"tile.store", hopper_lower_store},
    {"tile.read", hopper_lower_read},
    {"tile.write", hopper_lower_shared_store},
    {"tile.ring", hopper_lower_ring},
    {"tile.async_copy", hopper_lower_async_copy},
    {"tile.acquire", hopper_lower_acquire},
    {"tile.release", hopper_lower_release},
    {"tile.flush", hopper_lower_flush},
    {"tile.barrier", lower_barrier},
    {0},
};
