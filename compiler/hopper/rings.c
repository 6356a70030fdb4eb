/* Rings in shared memory. Each slot has two mbarriers: one says that it is full, and one that it is empty again. */
#include "compiler/hopper/hopper.h"

#include "mlir-c/Dialect/LLVM.h"

enum { BARRIER_BYTES = 8 };

struct Ring {
  SlotLayout slot;
  bool direct;        /* TMA fills it */
  bool read_by_lanes; /* and not only by wgmma */
  int sharers;        /* workgroups that each copy reaches */
  int slots, start;
  int full, empty; /* the offsets of the first slot's barriers */
  int landed;      /* and of those that a copy signals instead if it has rows to hide */
  int occupied;    /* slots that are issued and not released, along the way through the code */

  /* A cursor counts slots through two laps, which gives the barriers' phase too. */
  Val next;          /* the producer's to fill, or the consumer's to await */
  Val oldest;        /* the consumer's to release */
  Val landed_phases; /* the producer's, with a bit for each slot */
};

static Ring *ring_of(Lowering *l, Val old) { return (Ring *)map_get(&l->objects, old.ptr); }

/* ---- Barriers ---- */

static Val barrier_at(Lowering *l, int first, Val slot) {
  return shared_at(l, ir_plus(l->b, ir_times(l->b, slot, BARRIER_BYTES), first));
}

static void initialise_barrier(Lowering *l, int offset, int arrivals) {
  NVVM_DO(l->b, "mbarrier.init.shared", shared_at(l, ir_i32(l->b, offset)), ir_i32(l->b, arrivals));
}

static void arrive(Builder *b, Val barrier) {
  NVVM(b, "mbarrier.arrive.scope.cta.space.cta", b->i64, barrier, ir_i32(b, 1));
}

static void wait_for_phase(Builder *b, Val barrier, Val phase) {
  Op loop = OP(b, "scf.while", .regions = 2);
  Place outside = ir_at_end(b, ir_add_block(b, loop, 0, NULL, 0));
  Val done = NVVM(b, "mbarrier.try.wait.parity.scope.cta.space.cta", b->i1, barrier, phase);
  OP(b, "scf.condition", IN(ir_xor(b, done, ir_bool(b, true))));
  ir_at_end(b, ir_add_block(b, loop, 1, NULL, 0));
  OP(b, "scf.yield");
  b->place = outside;
}

/* ---- Creation ---- */

static Ring *create_ring(Lowering *l, Op op) {
  Val old = result(op, 0);
  Ring *ring = NEW(l->b, Ring, 1);
  *ring = (Ring){slot_layout_of(l->b, old), has(op, "direct"), .slots = size_of(old, 0)};
  ring->sharers = ring->direct && is_swept(old) ? cluster_size(l) : 1;
  for (MlirOpOperand use = mlirValueGetFirstUse(old); use.ptr; use = mlirOpOperandGetNextUse(use)) {
    Op user = mlirOpOperandGetOwner(use);
    if (!op_is(user, "tile.await"))
      continue;
    for (MlirOpOperand read = mlirValueGetFirstUse(result(user, 0)); read.ptr; read = mlirOpOperandGetNextUse(read))
      ring->read_by_lanes |= !op_is(mlirOpOperandGetOwner(read), "tile.mma");
  }
  ring->start = reserve_shared(l, ring->slots * slot_bytes(&ring->slot), SWIZZLE_PERIOD);
  hopper_of(l)->copies_by_thread |= !ring->direct;
  map_put(l->b, &l->objects, old.ptr, ring);
  return ring;
}

void create_rings(Lowering *l, Op kernel) {
  Ops ops = ir_find(l->b, kernel, "tile.ring");
  for (int i = 0; i < ops.count; i++)
    create_ring(l, ops.at[i]);
  for (int i = 0; i < ops.count; i++) {
    Ring *ring = ring_of(l, result(ops.at[i], 0));
    ring->full = reserve_shared(l, ring->slots * BARRIER_BYTES, BARRIER_BYTES);
    ring->empty = reserve_shared(l, ring->slots * BARRIER_BYTES, BARRIER_BYTES);
    ring->landed = reserve_shared(l, ring->slots * BARRIER_BYTES, BARRIER_BYTES);
    for (int slot = 0; slot < ring->slots; slot++) {
      initialise_barrier(l, ring->landed + slot * BARRIER_BYTES, 1);
      initialise_barrier(l, ring->full + slot * BARRIER_BYTES, ring->direct ? 1 : GROUP_SIZE);
      initialise_barrier(l, ring->empty + slot * BARRIER_BYTES, l->schedule.waves * ring->sharers);
    }
  }
}

/* Cursors run on from one work item to the next, so this comes before the loop over them. */
void begin_cursors(Lowering *l, Op kernel) {
  Ops ops = ir_find(l->b, kernel, "tile.ring");
  l->state_count = 0;
  for (int i = 0; i < ops.count; i++) {
    Ring *ring = ring_of(l, result(ops.at[i], 0));
    ring->next = ring->oldest = ring->landed_phases = ir_i32(l->b, 0);
    keep_state(l, &ring->next);
    keep_state(l, hopper_of(l)->producing ? &ring->landed_phases : &ring->oldest);
  }
}

/* ---- Cursors ---- */

typedef struct {
  Val slot, phase, start;
} Position;

static Position advance(Builder *b, const Ring *ring, Val *cursor) {
  Val slots = ir_i32(b, ring->slots), slot = ir_rem(b, *cursor, slots), lap = ir_div(b, *cursor, slots);
  *cursor = ir_plus(b, *cursor, 1);
  if (ring->slots & (ring->slots - 1))
    *cursor = ir_select(b, ir_compare(b, *cursor, CMP_EQ, ir_i32(b, 2 * ring->slots)), ir_i32(b, 0), *cursor);
  return (Position){slot, ir_and(b, lap, ir_i32(b, 1)),
                    ir_plus(b, ir_times(b, slot, slot_bytes(&ring->slot)), ring->start)};
}

/* ---- The producer ---- */

static Val elect_lane(Builder *b) {
  return struct_member(b, NVVM(b, "elect.sync", ir_type(b, "!llvm.struct<(i32, i1)>"), ir_i32(b, -1)), b->i1, 1);
}

/* TMA clips only at the tensor's edge. A copy that passes the view's lands unseen, and is published once cleaned. */
static void fill_by_tma(Lowering *l, Ring *ring, const View *view, Val row, Position at) {
  Builder *b = l->b;
  Val full = barrier_at(l, ring->full, at.slot), landed = barrier_at(l, ring->landed, at.slot);
  Val overruns = overruns_view(l, view, ir_plus(b, row, digits_size_along(&ring->slot.order, ROW)));
  for (int i = 0; i < view->sieve_words; i++) {
    int rows = digits_size_along(&ring->slot.order, ROW) - 32 * i;
    Val all = ir_i32(b, rows < 32 ? (1 << rows) - 1 : -1);
    overruns = ir_or(b, overruns, ir_compare(b, view->sieve[i], CMP_NE, all));
  }
  Val barrier = ir_select(b, overruns, landed, full);
  IR_IF(b, elect_lane(b), NULL, 0) {
    NVVM(b, "mbarrier.arrive.expect.tx.scope.cta.space.cta", b->i64, barrier, ir_i32(b, slot_bytes(&ring->slot)));
    load_by_tma(l, view, row, &ring->slot, at.start, barrier, ring->sharers);
  }
  IR_IF(b, overruns, CHANGING(&ring->landed_phases)) {
    Val bit = VAL(b, "arith.shli", b->i32, IN(ir_i32(b, 1), at.slot));
    wait_for_phase(b, landed, ir_min(b, ir_and(b, ring->landed_phases, bit), ir_i32(b, 1)));
    ring->landed_phases = ir_xor(b, ring->landed_phases, bit);
    zero_rows_from(l, &ring->slot, at.start, ir_max(b, ir_sub(b, view->rows, row), ir_i32(b, 0)));
    if (view->sieve_words)
      zero_sieved_rows(l, view, &ring->slot, at.start);
    fence_shared(b);
    sync_warp(b);
    IR_IF(b, elect_lane(b), NULL, 0)
      arrive(b, full);
  }
}

static void fill(Lowering *l, Ring *ring, const View *view, Val row) {
  Builder *b = l->b;
  Position at = advance(b, ring, &ring->next);
  wait_for_phase(b, barrier_at(l, ring->empty, at.slot), ir_xor(b, at.phase, ir_i32(b, 1)));
  if (ring->direct) {
    fill_by_tma(l, ring, view, row, at);
    return;
  }
  load_by_threads(l, view, row, &ring->slot, at.start);
  fence_shared(b);
  arrive(b, barrier_at(l, ring->full, at.slot));
}

void hopper_lower_issue(Lowering *l, Op op) {
  Builder *b = l->b;
  const Hopper *hopper = hopper_of(l);
  Ring *ring = ring_of(l, operand(op, 0));
  if (operand_count(op) != 4)
    ir_fail(b, "%s cannot fetch only some of a block's rows", l->target->name);
  if (!hopper->producing) {
    /* The order would not work in a single wave, so the two roles could end up waiting for each other. */
    if (++ring->occupied > ring->slots)
      ir_fail(b, "schedule: a copy leads by more than its buffers allow");
    return;
  }
  Val wanted = scalar_of(l, operand(op, 3));
  if (ring->direct && hopper->copies_by_thread)
    wanted = ir_and(b, wanted, ir_compare(b, l->wave, CMP_EQ, ir_i32(b, l->schedule.waves)));
  IR_IF(b, wanted, CHANGING(&ring->next, &ring->landed_phases))
    fill(l, ring, view_of(l, operand(op, 1)), scalar_of(l, operand(op, 2)));
}

/* ---- The consumers ---- */

void hopper_lower_await(Lowering *l, Op op) {
  Ring *ring = ring_of(l, operand(op, 0));
  Position at = advance(l->b, ring, &ring->next);
  wait_for_phase(l->b, barrier_at(l, ring->full, at.slot), at.phase);
  set_scalar(l, result(op, 0), at.start);
}

void release_slot(Lowering *l, Ring *ring) {
  Builder *b = l->b;
  Val empty = barrier_at(l, ring->empty, advance(b, ring, &ring->oldest).slot);
  ring->occupied -= ring->occupied > 0;
  if (ring->read_by_lanes)
    sync_warp(b);
  if (ring->sharers > 1)
    empty = NVVM(b, "mapa.shared.cluster", mlirLLVMPointerTypeGet(b->context, CLUSTER_SPACE), empty,
                 ir_rem(b, l->lane, ir_i32(b, ring->sharers)));
  /* LLVM has no predicates, and after a branch on the lane ptxas would keep the cursors out of uniform registers. */
  const char *text = ir_format(b, "@$1 mbarrier.arrive.shared::%s.b64 _, [$0];", ring->sharers > 1 ? "cluster" : "cta");
  Val signals = ir_compare(b, l->lane, CMP_LT, ir_i32(b, ring->sharers));
  OP(b, "llvm.inline_asm", IN(VAL(b, "llvm.ptrtoint", b->i32, IN(empty)), signals),
     ATTRS({"asm_string", attr_text(b, text)}, {"constraints", attr_text(b, "r,b,~{memory}")},
           {"has_side_effects", attr_flag(b, true)}));
}

void hopper_lower_release(Lowering *l, Op op) {
  Ring *ring = ring_of(l, operand(op, 0));
  if (!defer_release(l, operand(op, 0), ring))
    release_slot(l, ring);
}

/* Copies that are not wanted were never started. */
void hopper_lower_flush(Lowering *l, Op op) { ring_of(l, operand(op, 0))->occupied = 0; }

/* create_rings has done the work. */
void hopper_lower_ring(Lowering *l, Op op) { (void)l, (void)op; }
