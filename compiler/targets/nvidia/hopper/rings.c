/* Rings in shared memory. Each slot has two mbarriers: one says that it is full, and one that it is empty again. */
#include "compiler/targets/nvidia/hopper/hopper.h"

#include "mlir-c/Dialect/LLVM.h"

enum { BARRIER_BYTES = 8 };

/* The offsets of the first slot and of its barriers. */
typedef struct {
  int start, full, empty;
} Queue;

struct Ring {
  SlotLayout slot;
  bool direct;                    /* TMA fills it */
  bool multiplied, read_by_lanes; /* who reads it */
  bool transposed;                /* between its two queues, which otherwise are the same */
  int sharers;                    /* workgroups that each copy reaches */
  int slots;
  Queue copied, read;
  int uncleaned; /* the offset of the barriers that a copy signals instead if it has rows to hide */
  /* Slots that are not released, along the way through the code: since their copy started, and since they were
   * acquired. */
  int occupied, held;
  Val witness; /* a word that depends on every access of the latest read by lanes */

  /* A cursor counts slots through two laps, which gives the barriers' phase too. */
  Val next;             /* the producer's to fill, or the consumer's to acquire */
  Val uncleaned_phases; /* the producer's, with a bit for each slot */
};

static Ring *ring_of(Lowering *l, Val old) { return (Ring *)map_get(&l->objects, old.ptr); }

/* ---- Barriers ---- */

static Val barrier_at(Lowering *l, int first, Val slot) {
  return shared_at(l, ir_plus(l->b, ir_times(l->b, slot, BARRIER_BYTES), first));
}

static void arrive(Builder *b, Val barrier) {
  NVVM(b, "mbarrier.arrive.scope.cta.space.cta", b->i64, barrier, ir_i32(b, 1));
}

/* One arrival from this warp, at the barrier of each of `sharers` workgroups. It waits for a `witness` if there is one,
 * through a zero that ptxas cannot see. */
static void arrive_after(Lowering *l, Val barrier, int sharers, Val witness) {
  Builder *b = l->b;
  if (sharers > 1)
    barrier = NVVM(b, "mapa.shared.cluster", mlirLLVMPointerTypeGet(b->context, CLUSTER_SPACE), barrier,
                   ir_rem(b, l->lane, ir_i32(b, sharers)));
  /* LLVM has no predicates, and after a branch on the lane ptxas would keep the cursors out of uniform registers. */
  const char *text = ir_format(b, "@$1 mbarrier.arrive.shared::%s.b64 _, [$0];", sharers > 1 ? "cluster" : "cta");
  Val zero = witness.ptr ? ir_and(b, witness, kernel_param(l, b->i32, f_int(b, 0))) : ir_i32(b, 0);
  Val signals = ir_compare(b, ir_or(b, l->lane, zero), CMP_LT, ir_i32(b, sharers));
  ll_assembly(b, text, "r,b,~{memory}", (Type){0}, LIST(Val, VAL(b, "llvm.ptrtoint", b->i32, IN(barrier)), signals));
}

static void arrive_once(Lowering *l, Val barrier, int sharers) { arrive_after(l, barrier, sharers, (Val){0}); }

static void wait_for_phase(Builder *b, Val barrier, Val phase) {
  Op loop = OP(b, "scf.while", .regions = 2);
  Place outside = ir_at_end(b, ir_add_block(b, loop, 0, NULL, 0));
  Val done = NVVM(b, "mbarrier.try.wait.parity.scope.cta.space.cta", b->i1, barrier, phase);
  OP(b, "scf.condition", IN(ir_not(b, done)));
  ir_at_end(b, ir_add_block(b, loop, 1, NULL, 0));
  OP(b, "scf.yield");
  b->place = outside;
}

/* ---- Creation ---- */

static void create_ring(Lowering *l, Op op) {
  Val old = result(op, 0);
  Ring *ring = NEW(l->b, Ring, 1);
  *ring = (Ring){.slot = slot_layout_of(l->b, old), .direct = has(op, "direct"), .slots = size_of(old, 0)};
  ring->sharers = ring->direct && ring->slot.swizzle && is_swept(old) ? cluster_size(l) : 1;
  if (!is_swept(old) && hopper_schedule(l).item_buffers > ring->slots)
    ring->slots = hopper_schedule(l).item_buffers;
  bool read_as_is = false;
  for (MlirOpOperand use = mlirValueGetFirstUse(old); use.ptr; use = mlirOpOperandGetNextUse(use)) {
    Op user = mlirOpOperandGetOwner(use);
    if (op_is(user, "tile.async_copy") && ring->direct)
      hopper_of(l)->cleans |= !is_whole_view(l->b, operand(user, 1));
    if (!op_is(user, "tile.acquire"))
      continue;
    for (MlirOpOperand read = mlirValueGetFirstUse(result(user, 0)); read.ptr; read = mlirOpOperandGetNextUse(read)) {
      Op reader = mlirOpOperandGetOwner(read);
      ring->multiplied |= op_is(reader, "tile.mma");
      ring->read_by_lanes |= !op_is(reader, "tile.mma");
      *(op_is(reader, "tile.mma") && needs_transposing(reader) ? &ring->transposed : &read_as_is) = true;
    }
  }
  if (ring->transposed && read_as_is)
    ir_fail(l->b, "%s cannot read one slot of FP8 along both axes", l->target->chip->name);
  int bytes = ring->slots * slot_bytes(&ring->slot);
  ring->copied.start = reserve_shared(l, bytes, ring->slot.swizzle ? SWIZZLE_PERIOD : TMA_ALIGNMENT);
  ring->read.start = ring->transposed ? reserve_shared(l, bytes, SWIZZLE_PERIOD) : ring->copied.start;
  hopper_of(l)->copies_by_thread |= !ring->direct;
  hopper_of(l)->transposes |= ring->transposed;
  map_put(l->b, &l->objects, old.ptr, ring);
}

/* One for each slot. Gives the first one's offset. */
static int create_barriers(Lowering *l, const Ring *ring, int arrivals) {
  int first = reserve_shared(l, ring->slots * BARRIER_BYTES, BARRIER_BYTES);
  for (int slot = 0; slot < ring->slots; slot++)
    NVVM_DO(l->b, "mbarrier.init.shared", barrier_at(l, first, ir_i32(l->b, slot)), ir_i32(l->b, arrivals));
  return first;
}

void create_rings(Lowering *l, Op kernel) {
  Ops ops = ir_find(l->b, kernel, "tile.ring");
  for (int i = 0; i < ops.count; i++)
    create_ring(l, ops.at[i]);
  for (int i = 0; i < ops.count; i++) {
    Ring *ring = ring_of(l, result(ops.at[i], 0));
    int readers = ring->transposed ? TRANSPOSING_WARPS : l->schedule.waves;
    ring->copied.full = create_barriers(l, ring, ring->direct ? 1 : copying_warps(l) * WARP_SIZE);
    ring->copied.empty = create_barriers(l, ring, readers * ring->sharers);
    ring->uncleaned = create_barriers(l, ring, 1);
    ring->read.full = ring->transposed ? create_barriers(l, ring, TRANSPOSING_WARPS) : ring->copied.full;
    ring->read.empty = ring->transposed ? create_barriers(l, ring, l->schedule.waves) : ring->copied.empty;
  }
}

/* Cursors run on from one work item to the next, so this comes before the loop over them. */
void begin_cursors(Lowering *l, Op kernel) {
  Ops ops = ir_find(l->b, kernel, "tile.ring");
  l->state_count = 0;
  for (int i = 0; i < ops.count; i++) {
    Ring *ring = ring_of(l, result(ops.at[i], 0));
    ring->next = ring->uncleaned_phases = ir_i32(l->b, 0);
    keep_state(l, &ring->next);
    if (hopper_of(l)->producing)
      keep_state(l, &ring->uncleaned_phases);
  }
}

/* ---- Cursors ---- */

typedef struct {
  Val slot, phase, offset;
} Position;

static Position advance(Builder *b, const Ring *ring, Val *cursor) {
  Val slots = ir_i32(b, ring->slots), slot = ir_rem(b, *cursor, slots), lap = ir_div(b, *cursor, slots);
  *cursor = ir_plus(b, *cursor, 1);
  if (ring->slots & (ring->slots - 1))
    *cursor = ir_select(b, ir_compare(b, *cursor, CMP_EQ, ir_i32(b, 2 * ring->slots)), ir_i32(b, 0), *cursor);
  Val phase = ir_and(b, lap, ir_i32(b, 1));
  return (Position){.slot = slot, .phase = phase, .offset = ir_times(b, slot, slot_bytes(&ring->slot))};
}

static Val start_of(Builder *b, Queue queue, Position at) { return ir_plus(b, at.offset, queue.start); }

static void wait_until_full(Lowering *l, Queue queue, Position at) {
  wait_for_phase(l->b, barrier_at(l, queue.full, at.slot), at.phase);
}

/* It waits for the lap before, which at first counts as complete. */
static void wait_until_empty(Lowering *l, Queue queue, Position at) {
  Val empty = barrier_at(l, queue.empty, at.slot);
  wait_for_phase(l->b, empty, ir_xor(l->b, at.phase, ir_i32(l->b, 1)));
}

/* ---- The producer ---- */

static Val elect_lane(Builder *b) {
  return struct_member(b, NVVM(b, "elect.sync", ir_type(b, "!llvm.struct<(i32, i1)>"), ir_i32(b, -1)), b->i1, 1);
}

static Val masks_rows(Builder *b, const View *view, int rows) {
  Val any = ir_bool(b, false);
  for (int i = 0; i < view->row_mask_words && rows > 0; i++, rows -= 32) {
    Val all = ir_i32(b, rows < 32 ? (1LL << rows) - 1 : -1);
    any = ir_or(b, any, ir_compare(b, view->row_mask[i], CMP_NE, all));
  }
  return any;
}

static void clean(Lowering *l, Ring *ring, const View *view, Val row, Position at) {
  Builder *b = l->b;
  int rows = digits_size_along(&ring->slot.order, ROW);
  Val start = start_of(b, ring->copied, at), uncleaned = barrier_at(l, ring->uncleaned, at.slot);
  Val bit = VAL(b, "arith.shli", b->i32, IN(ir_i32(b, 1), at.slot));
  wait_for_phase(b, uncleaned, ir_min(b, ir_and(b, ring->uncleaned_phases, bit), ir_i32(b, 1)));
  ring->uncleaned_phases = ir_xor(b, ring->uncleaned_phases, bit);
  zero_rows_from(l, &ring->slot, start, ir_clamp(b, ir_sub(b, view->rows, row), ir_i32(b, 0), ir_i32(b, rows)));
  if (view->row_mask_words)
    IR_IF(b, masks_rows(b, view, rows), NULL, 0)
      zero_masked_rows(l, view, &ring->slot, start);
  fence_shared(b);
  sync_warp(b);
  arrive_once(l, barrier_at(l, ring->copied.full, at.slot), 1);
}

/* TMA clips only at the tensor's edge. A copy that passes the view's is published only once it is cleaned. */
static void fill_by_tma(Lowering *l, Ring *ring, const View *view, Val row, Position at) {
  Builder *b = l->b;
  int rows = digits_size_along(&ring->slot.order, ROW);
  Val overruns = overruns_view(l, view, ir_plus(b, row, rows));
  overruns = ir_or(b, overruns, masks_rows(b, view, rows));
  Val starts = cleaning_warp(l) ? ir_compare(b, producer_warp(l), CMP_EQ, ir_i32(b, 0)) : ir_bool(b, true);
  IR_IF(b, starts, NULL, 0) {
    wait_until_empty(l, ring->copied, at);
    Val full = barrier_at(l, ring->copied.full, at.slot), uncleaned = barrier_at(l, ring->uncleaned, at.slot);
    Val barrier = ir_select(b, overruns, uncleaned, full), start = start_of(b, ring->copied, at);
    IR_IF(b, elect_lane(b), NULL, 0) {
      NVVM(b, "mbarrier.arrive.expect.tx.scope.cta.space.cta", b->i64, barrier, ir_i32(b, slot_bytes(&ring->slot)));
      load_by_tma(l, view, row, &ring->slot, start, barrier, ring->sharers);
    }
  }
  IR_IF(b, cleaning_warp(l) ? ir_and(b, overruns, ir_not(b, starts)) : overruns, CHANGING(&ring->uncleaned_phases))
    clean(l, ring, view, row, at);
}

/* Nothing waits for an aligned copy: each thread's arrival follows its own chunks. */
static void fill_by_threads(Lowering *l, const Ring *ring, const View *view, Val row, Position at) {
  Builder *b = l->b;
  Val start = start_of(b, ring->copied, at), full = barrier_at(l, ring->copied.full, at.slot);
  RowSources sources = find_sources(l, view, row, &ring->slot);
  wait_until_empty(l, ring->copied, at);
  load_by_threads(l, view, &sources, &ring->slot, start);
  if (copies_in_background(view)) {
    NVVM_DO(b, "cp.async.mbarrier.arrive.noinc.shared", full);
    return;
  }
  nvvm_do(b, "cp.async.wait.all");
  arrive(b, full);
}

static void transpose(Lowering *l, const Ring *ring, Position at) {
  Builder *b = l->b;
  wait_until_empty(l, ring->read, at);
  wait_until_full(l, ring->copied, at);
  Val from = start_of(b, ring->copied, at);
  transpose_slot(l, &ring->slot, from, start_of(b, ring->read, at));
  fence_shared(b);
  sync_warp(b);
  arrive_once(l, barrier_at(l, ring->copied.empty, at.slot), ring->sharers);
  arrive_once(l, barrier_at(l, ring->read.full, at.slot), 1);
}

static void fill(Lowering *l, Ring *ring, const View *view, Val row) {
  Builder *b = l->b;
  Position at = advance(b, ring, &ring->next);
  Val is_first = ir_compare(b, producer_warp(l), CMP_EQ, ir_i32(b, 0));
  bool all_copy = ring->direct ? !needs_whole_producer(l) : !hopper_of(l)->transposes;
  IR_IF(b, all_copy ? ir_bool(b, true) : is_first, CHANGING(&ring->uncleaned_phases)) {
    if (ring->direct)
      fill_by_tma(l, ring, view, row, at);
    else
      fill_by_threads(l, ring, view, row, at);
  }
  if (ring->transposed)
    IR_IF(b, ir_not(b, is_first), NULL, 0)
      transpose(l, ring, at);
}

void hopper_lower_async_copy(Lowering *l, Op op) {
  Builder *b = l->b;
  Ring *ring = ring_of(l, operand(op, 0));
  if (!hopper_of(l)->producing) {
    /* The order would not work in a single wave, so the two roles could end up waiting for each other. */
    if (++ring->occupied > ring->slots)
      refuse_schedule(b, "a copy leads by more than its buffers allow");
    return;
  }
  IR_IF(b, scalar_of(l, operand(op, 3)), CHANGING(&ring->next, &ring->uncleaned_phases))
    fill(l, ring, view_of(l, operand(op, 1)), scalar_of(l, operand(op, 2)));
}

/* ---- The consumers ---- */

void hopper_lower_acquire(Lowering *l, Op op) {
  Ring *ring = ring_of(l, operand(op, 0));
  Position at = advance(l->b, ring, &ring->next);
  wait_until_full(l, ring->read, at);
  ring->held++;
  if (!ring->direct && !ring->transposed && ring->multiplied)
    fence_shared(l->b);
  set_scalar(l, result(op, 0), start_of(l->b, ring->read, at));
}

static Op access_behind(Val value) {
  Op op = definition(value);
  return op_is(op, "llvm.extractvalue") ? definition(operand(op, 0)) : op;
}

static Val word_of(Lowering *l, const Lanes *tile, int index) {
  Val word = bits_of(tile->type) < 32 ? lanes_word(l, tile, index) : (Val){0};
  word = word.ptr ? word : lanes_get(l, tile, index);
  return bits_of(type_of(word)) == 32 ? ll_bitcast(l->b, word, l->b->i32) : ir_resize(l->b, word, l->b->i32);
}

void note_read(Lowering *l, Op read) {
  Op acquire = definition(operand(read, 0));
  if (!op_is(acquire, "tile.acquire"))
    return;
  Ring *ring = ring_of(l, operand(acquire, 0));
  const Lanes *tile = lanes_of(l, result(read, 0));
  Map seen = {0};
  ring->witness = ir_i32(l->b, 0);
  for (int i = 0; ring->direct && i < tile->count; i++) {
    Op access = access_behind(tile->at[i].base);
    if (!map_get(&seen, access.ptr))
      ring->witness = ir_or(l->b, ring->witness, word_of(l, tile, i));
    map_put(l->b, &seen, access.ptr, access.ptr);
  }
}

static bool is_in_scope(const Builder *b, Val value) {
  MlirBlock own = mlirOperationGetBlock(definition(value)), block = b->place.block;
  while (block.ptr && block.ptr != own.ptr)
    block = mlirOperationGetBlock(mlirBlockGetParentOperation(block));
  return block.ptr != NULL;
}

/* An arrival can overtake reads that queue behind accesses to device memory, and TMA would then overwrite what they
 * have yet to read. Waiting for their values costs less than a fence, which waits for those other accesses too. */
static Val finish_reads(Lowering *l, const Ring *ring) {
  bool has_witness = ring->direct && ring->witness.ptr && is_in_scope(l->b, ring->witness);
  if (ring->direct && !has_witness)
    fence_shared(l->b);
  sync_warp(l->b);
  return has_witness ? ring->witness : (Val){0};
}

void release_slot(Lowering *l, Ring *ring) {
  int held = ring->held ? ring->held : 1; /* each side of a branch may release the one slot of an item */
  Val oldest = ir_rem(l->b, ir_plus(l->b, ring->next, ring->slots - held), ir_i32(l->b, ring->slots));
  Val empty = barrier_at(l, ring->read.empty, oldest);
  ring->held -= ring->held > 0;
  ring->occupied -= ring->occupied > 0;
  Val witness = ring->read_by_lanes ? finish_reads(l, ring) : (Val){0};
  arrive_after(l, empty, ring->transposed ? 1 : ring->sharers, witness);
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
