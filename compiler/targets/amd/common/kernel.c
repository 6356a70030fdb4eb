/* An AMD kernel's frame, and its work across lanes. */
#include "compiler/targets/amd/common/amd.h"

#include "mlir-c/Dialect/LLVM.h"

/* ---- Across lanes ---- */

Val amd_read_lane(Lowering *l, Val value, Val lane) {
  return VAL(l->b, "rocdl.ds_bpermute", l->b->i32, IN(ir_times(l->b, lane, 4), value));
}

static Val ballot(Lowering *l, Val flag) {
  return VAL(l->b, "rocdl.ballot", mlirIntegerTypeGet(l->b->context, (unsigned)wave_size(l)), IN(flag));
}

Val amd_any_lane(Lowering *l, Val flag) {
  Val flags = ballot(l, flag);
  return ir_compare(l->b, flags, CMP_NE, ir_int(l->b, type_of(flags), 0));
}

static void lower_ballot(Lowering *l, Op op) {
  set_scalar(l, result(op, 0), ir_resize(l->b, ballot(l, scalar_of(l, operand(op, 0))), l->b->i32));
}

static void lower_any(Lowering *l, Op op) { set_scalar(l, result(op, 0), amd_any_lane(l, lane_any(l, op))); }

/* ---- Scalars ---- */

static void lower_work(Lowering *l, Op op) {
  const char *name = ir_format(l->b, "rocdl.workgroup.id.%c", "xyz"[int_attribute(op, "axis")]);
  set_scalar(l, result(op, 0), VAL(l->b, name, l->b->i32));
}

/* The bare instructions, without LLVM's scaling for denormals. */
static void lower_transcendental(Lowering *l, Op op) {
  const char *name = op_is(op, "math.exp2") ? "rocdl.exp2" : "rocdl.log";
  set_scalar(l, result(op, 0), VAL(l->b, name, l->b->f32, IN(scalar_of(l, operand(op, 0)))));
}

static void lower_division(Lowering *l, Op op) {
  Val inverse = VAL(l->b, "rocdl.rcp", l->b->f32, IN(scalar_of(l, operand(op, 1))));
  set_scalar(l, result(op, 0), ir_mul(l->b, scalar_of(l, operand(op, 0)), inverse));
}

/* The next barrier frees what a wave has read. */
static void lower_release(Lowering *l, Op op) { (void)l, (void)op; }

/* Float arithmetic is the vector unit's, so even a uniform result would take a vector register. */
static void lower_uniform(Lowering *l, Op op) {
  set_scalar(l, result(op, 0), VAL(l->b, "rocdl.readfirstlane", l->b->f32, IN(scalar_of(l, operand(op, 0)))));
}

static void lower_extract(Lowering *l, Op op) {
  Val element = lanes_get(l, lanes_of(l, operand(op, 0)), 0);
  set_scalar(l, result(op, 0), VAL(l->b, "rocdl.readfirstlane", type_of(element), IN(element)));
}

const OpLowering amd_lowerings[] = {
    {"math.exp2", lower_transcendental},
    {"math.log2", lower_transcendental},
    {"arith.divf", lower_division},
    {"tile.work", lower_work},
    {"tile.any", lower_any},
    {"tile.ballot", lower_ballot},
    {"tile.uniform", lower_uniform},
    {"tile.extract", lower_extract},
    {"tile.mma", amd_lower_mma},
    {"tile.reduce", amd_lower_reduce},
    {"tile.load", amd_lower_load},
    {"tile.store", amd_lower_store},
    {"tile.accumulate", amd_lower_accumulate},
    {"tile.read", amd_lower_read},
    {"tile.ring", amd_lower_ring},
    {"tile.look_up", amd_lower_look_up},
    {"tile.async_copy", amd_lower_async_copy},
    {"tile.wait", amd_lower_copy_wait},
    {"tile.acquire", amd_lower_acquire},
    {"tile.release", lower_release},
    {"tile.flush", amd_lower_flush},
    {"tile.barrier", amd_lower_barrier},
    {0},
};

/* ---- The frame ---- */

static void declare_lds(Lowering *l, const char *name) {
  Builder *b = l->b;
  Place inside = ir_before(b, l->function);
  OP(b, "llvm.mlir.global", .regions = 1,
     ATTRS({"sym_name", attr_text(b, name)},
           {"global_type", mlirTypeAttrGet(mlirLLVMArrayTypeGet(b->i8, (unsigned)l->shared_bytes))},
           {"linkage", attr_parse(b, "#llvm.linkage<internal>")}, {"addr_space", attr_i32(b, SHARED_SPACE)},
           {"alignment", attr_i64(b, 16)}));
  b->place = inside;
}

static int resident_waves(const Target *target, const Schedule *schedule) {
  int waves = schedule->resident ? schedule->resident : amd_chip(target)->usual_waves;
  return waves > amd_chip(target)->roomy_waves ? waves : amd_chip(target)->roomy_waves;
}

static const char *float_mode(Builder *b, const Target *target) {
  const char *denormals = amd_family(target)->keeps_denormals ? "ieee" : "preserve-sign";
  return ir_format(b, "[\"amdgpu-ieee\", \"false\"], [\"denormal-fp-math-f32\", \"%s,%s\"]", denormals, denormals);
}

/* With warn-stack-size, LLVM reports any spill. */
static void set_attributes(Builder *b, const Target *target, Op function, const Schedule *schedule) {
  int threads = target->chip->wave_size * schedule->waves;
  const char *settings = ir_format(b,
                                   "[[\"amdgpu-flat-work-group-size\", \"%d,%d\"], [\"amdgpu-waves-per-eu\", \"%d\"], "
                                   "[\"warn-stack-size\", \"0\"], %s]",
                                   threads, threads, resident_waves(target, schedule), float_mode(b, target));
  ir_set(function, "CConv", attr_parse(b, "#llvm.cconv<amdgpu_kernelcc>"));
  ir_set(function, "passthrough", attr_parse(b, settings));
}

bool amd_grant_registers(Builder *b, const Target *target, Op function) {
  Schedule schedule = kernel_schedule(b, function);
  schedule.resident = resident_waves(target, &schedule) - 1;
  if (schedule.resident < amd_chip(target)->roomy_waves ||
      amd_family(target)->simds * schedule.resident < schedule.waves)
    return false;
  ir_set(function, ATTR_FUNCTION_SCHEDULE, attr_text(b, kernel_schedule_text(b, &schedule)));
  set_attributes(b, target, function, &schedule);
  return true;
}

/* The hardware balances workgroups well, and only short items would spend much of their time on being dispatched. */
Workers amd_workers(Builder *b, const Target *target, const Schedule *schedule, Op kernel) {
  (void)b, (void)kernel;
  int resident = amd_family(target)->simds * resident_waves(target, schedule) / schedule->waves;
  return (Workers){.resident = resident ? resident : 1, .serial = amd_schedule(schedule).serial, .cluster = 1};
}

/* What depends on the lane would else be hoisted out of the loop over items, and hold registers through each sweep. */
static void renew_lane(Lowering *l) {
  Val opaque = result(ll_assembly(l->b, "", "=v,0", l->b->i32, &l->lane, 1), 0);
  l->lane = ir_and(l->b, opaque, ir_i32(l->b, wave_size(l) - 1));
}

void amd_lower_kernel(Lowering *l, Op kernel) {
  Builder *b = l->b;
  int threads = wave_size(l) * l->schedule.waves;
  const char *lds = ir_format(b, "%s_lds", text_attribute(kernel, "sym_name"));
  Val thread = VAL(b, "rocdl.workitem.id.x", b->i32);
  l->lane = ir_and(b, thread, ir_i32(b, wave_size(l) - 1));
  l->wave = VAL(b, "rocdl.readfirstlane", b->i32, IN(ir_shift_right(b, thread, __builtin_ctz((unsigned)wave_size(l)))));
  l->shared = VAL(b, "llvm.mlir.addressof", mlirLLVMPointerTypeGet(b->context, SHARED_SPACE),
                  ATTRS({"global_name", mlirFlatSymbolRefAttrGet(b->context, ref(lds))}));
  if (ir_find(b, kernel, "tile.mma").count)
    l->accumulator_width = digits_size(&mma_shape(b, l->target, &l->schedule)->result.reg);
  l->rounds_bf16 = amd_chip(l->target)->rounds_bf16;
  l->pairs_sums = !amd_family(l->target)->hides_vector_work;
  l->function_settings = attr_parse(b, ir_format(b, "[%s]", float_mode(b, l->target)));
  amd_begin_copies(l);
  l->begin_item = renew_lane;
  lower_block(l, body(kernel, 0));
  l->launch = ir_format(b, "block %d\nshared 0\n", threads);
  if (is_used(l->shared))
    declare_lds(l, lds);
  else
    mlirOperationDestroy(definition(l->shared));
  set_attributes(b, l->target, l->function, &l->schedule);
}
