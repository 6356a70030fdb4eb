/* Device memory through buffer instructions, whose bounds check does a view's clipping, and the rings in the LDS. */
#include "compiler/targets/amd/common/amd.h"

#include "mlir-c/Dialect/LLVM.h"

enum { BUFFER_SPACE = 8 };

/* ---- Buffers ---- */

/* The descriptor is rebased for each tile, so tensors may be of any size. The scalar offset stays 0, as sources differ
 * on whether it counts toward the bound. */
typedef struct {
  Val resource, row_bytes, thread_offset, thread_row, thread_column;
  const View *view;
  const Layout *layout;
} Buffer;

static Val describe_buffer(Lowering *l, Val address, Val bytes) {
  Builder *b = l->b;
  return VAL(b, "rocdl.make.buffer.rsrc", mlirLLVMPointerTypeGet(b->context, BUFFER_SPACE),
             IN(address, ir_int(b, b->i16, 0), bytes, ir_i32(b, amd_family(l->target)->buffer_flags)));
}

static Buffer open_buffer(Lowering *l, const View *view, Val row, Val wanted, const Layout *layout) {
  Builder *b = l->b;
  int tile_rows = layout_size(layout, ROW);
  Val zero = ir_i32(b, 0), row_bytes = view_row_bytes(l, view, b->i32);
  /* LLVM would make a clamp between constants v_med3, and then loop over the lanes for the descriptor. */
  Val most = kernel_param(l, b->i32, f_int(b, tile_rows));
  Val rows = ir_min(b, ir_sub(b, ir_max(b, ir_select(b, wanted, view->rows, zero), row), row), most);
  /* Aligned rows either follow one another or all coincide. */
  Val bytes = ir_mul(b, rows, ir_max(b, row_bytes, ir_i32(b, view->columns * view->element_bytes)));
  Val address = view_address(l, view, row);
  Val resource = describe_buffer(l, address, VAL(b, "arith.extui", b->i64, IN(bytes)));
  Val column = thread_position(l, layout, COLUMN), thread_row = thread_position(l, layout, ROW);
  Val offset = ir_mul(b, thread_row, row_bytes);
  offset = ir_add(b, offset, ir_times(b, column, view->element_bytes));
  return (Buffer){.resource = resource,
                  .row_bytes = row_bytes,
                  .thread_offset = offset,
                  .thread_row = thread_row,
                  .thread_column = column,
                  .view = view,
                  .layout = layout};
}

/* Columns beyond the view's, and rows that its row mask drops, get an offset that no bound reaches. */
static Val buffer_offset(Lowering *l, const Buffer *buffer, int index) {
  Builder *b = l->b;
  Point point = digits_point(&buffer->layout->reg, index);
  Val offset = ir_plus(b, ir_add(b, buffer->thread_offset, ir_times(b, buffer->row_bytes, point.at[ROW])),
                       point.at[COLUMN] * buffer->view->element_bytes);
  if (buffer->view->row_mask_words) {
    Val row = ir_plus(b, buffer->thread_row, point.at[ROW]), sign = ir_i32(b, INT32_MIN);
    Val kept = ir_bit_as_sign(b, buffer->view->row_mask, buffer->view->row_mask_words, row);
    offset = ir_or(b, offset, ir_and(b, ir_xor(b, kept, ir_i32(b, -1)), sign));
  }
  if (!may_pass_columns(buffer->view, buffer->layout, index))
    return offset;
  Val inside = view_has_column(b, buffer->view, buffer->thread_column, point.at[COLUMN]);
  return ir_select(b, inside, offset, ir_i32(b, INT32_MIN));
}

/* LLVM aborts on a buffer access to a vector of bytes. */
static Type access_type(Lowering *l, const Lanes *lanes, int run) {
  return run * bits_of(lanes->type) == 16 ? l->b->i16 : packed_type(l, lanes, run);
}

static void load_tile(Lowering *l, const View *view, Val row, Val wanted, Lanes *lanes) {
  if (is_paged(view->tensor)) {
    amd_load_pages(l, view, row, wanted, lanes);
    return;
  }
  if (!view->aligned) {
    load_guarded(l, view, row, wanted, lanes);
    return;
  }
  Buffer buffer = open_buffer(l, view, row, wanted, &lanes->layout);
  Val zero = ir_i32(l->b, 0);
  for (int i = 0, run = view_run(view, &lanes->layout); i < lanes->count; i += run) {
    Val loaded = VAL(l->b, "rocdl.raw.ptr.buffer.load", access_type(l, lanes, run),
                     IN(buffer.resource, buffer_offset(l, &buffer, i), zero, zero));
    lanes_unpack(lanes, NULL, i, run, ll_bitcast(l->b, loaded, packed_type(l, lanes, run)));
  }
}

void amd_lower_load(Lowering *l, Op op) {
  load_tile(l, view_of(l, operand(op, 0)), scalar_of(l, operand(op, 1)), ir_bool(l->b, true),
            lanes_for(l, result(op, 0)));
}

void amd_lower_store(Lowering *l, Op op) {
  const View *view = view_of(l, operand(op, 0));
  const Lanes *lanes = lanes_of(l, operand(op, 2));
  if (!view->aligned) {
    lower_store(l, op);
    return;
  }
  Buffer buffer = open_buffer(l, view, scalar_of(l, operand(op, 1)), ir_bool(l->b, true), &lanes->layout);
  Val zero = ir_i32(l->b, 0);
  IR_IF(l->b, thread_is_first_copy(l, &lanes->layout), NULL, 0)
    for (int i = 0, run = view_run(view, &lanes->layout); i < lanes->count; i += run) {
      Val value = ll_bitcast(l->b, lanes_pack(l, lanes, NULL, i, run), access_type(l, lanes, run));
      OP(l->b, "rocdl.raw.ptr.buffer.store", IN(value, buffer.resource, buffer_offset(l, &buffer, i), zero, zero));
    }
}

/* The rows' distance is a constant, so one register serves all offsets. Copies add out of bounds. */
void amd_lower_accumulate(Lowering *l, Op op) {
  Builder *b = l->b;
  const View *view = view_of(l, operand(op, 0));
  const Lanes *lanes = lanes_of(l, operand(op, 2));
  Val bytes = ir_int(b, b->i64, accumulated_offset(view, (Point){{rows_of(operand(op, 2)), 0}})), zero = ir_i32(b, 0);
  Val resource = describe_buffer(l, view_address(l, view, scalar_of(l, operand(op, 1))), bytes);
  Val is_first = thread_is_first_copy(l, &lanes->layout);
  Val start = ir_select(b, is_first, thread_sum(l, &lanes->layout, accumulated_offset, view), ir_i32(b, 1 << 30));
  for (int i = 0; i < lanes->count; i++)
    OP(b, "rocdl.raw.ptr.buffer.atomic.fadd",
       IN(lanes_get(l, lanes, i), resource, start,
          ir_i32(b, accumulated_offset(view, digits_point(&lanes->layout.reg, i))), zero));
}

/* ---- The LDS ---- */

/* Otherwise LLVM would make each access wait for every direct load in flight. */
static void mark_access(Lowering *l, Op access) {
  const Copies *copies = l->family_data;
  ir_set(access, "alias_scopes", copies->access_scope);
  ir_set(access, "noalias_scopes", copies->copy_scope);
}

void amd_begin_copies(Lowering *l) {
  static const char scope[] = "[#llvm.alias_scope<id = \"%s\", domain = <id = \"lds\">>]";
  Copies *copies = NEW(l->b, Copies, 1);
  copies->copy_scope = attr_parse(l->b, ir_format(l->b, scope, "direct loads"));
  copies->access_scope = attr_parse(l->b, ir_format(l->b, scope, "accesses"));
  l->family_data = copies;
  l->mark_access = mark_access;
}

void amd_lower_read(Lowering *l, Op op) {
  SlotLayout slot = slot_layout_of(l->b, operand(op, 0));
  Val start = scalar_of(l, operand(op, 0));
  Lanes *tile = lanes_for(l, result(op, 0));
  Layout addresses;
  if (!amd_transposes(amd_chip(l->target), &slot, &tile->layout, &addresses)) {
    read_slot(l, &slot, start, tile);
    return;
  }
  Val offset = slot_thread_offset(l, &slot, &addresses);
  bool halves = slot.element_bytes == 2;
  for (int i = 0, count = 8 / slot.element_bytes; i < tile->count; i += count) {
    Op read = OP(l->b, halves ? "rocdl.ds.read.tr16.b64" : "rocdl.ds.read.tr8.b64",
                 OUT(halves ? ir_vector_type(l->b->i16, 4) : packed_type(l, tile, count)),
                 IN(slot_address(l, &slot, &addresses, start, offset, i)));
    mark_access(l, read);
    lanes_unpack(tile, NULL, i, count, ll_bitcast(l->b, result(read, 0), packed_type(l, tile, count)));
  }
}

void amd_barrier(Lowering *l, Val takes_part) {
  amd_family(l->target)->wait_for_lds(l->b);
  IR_IF(l->b, takes_part, NULL, 0)
    OP(l->b, "rocdl.s.barrier");
}

enum { ACQUIRE = 4, RELEASE }; /* as LLVM numbers its orderings */

static void fence_workgroup(Builder *b, int ordering) {
  OP(b, "llvm.fence", ATTRS({"ordering", attr_i64(b, ordering)}, {"syncscope", attr_text(b, "workgroup")}));
}

void amd_lower_barrier(Lowering *l, Op op) {
  Builder *b = l->b;
  Val takes_part = ir_bool(b, true);
  if (has(op, "half"))
    takes_part = ir_compare(b, l->wave, int_attribute(op, "half") ? CMP_GE : CMP_LT, ir_i32(b, l->schedule.waves / 2));
  if (has(op, "stores"))
    fence_workgroup(b, RELEASE);
  amd_barrier(l, takes_part);
  if (has(op, "stores"))
    fence_workgroup(b, ACQUIRE);
}

/* ---- Rings ---- */

typedef struct Ring {
  const struct Ring *leader; /* the ring that it follows, or NULL */
  SlotLayout slot;
  Lanes *copy;
  bool direct;
  int start, slots;
  Val write, read; /* the offsets of the next slots */
  int run;
  Val *staged;                   /* a copy on its way through the registers, `run` elements each */
  Val *looked_up;                /* NULL, or that of the next copy's view */
  int in_flight, loads_after[8]; /* Copies.direct_loads after each copy that is in flight */
} Ring;

static Ring *ring_of(Lowering *l, Op op) { return (Ring *)map_get(&l->objects, operand(op, 0).ptr); }

static void keep_look_ups(Lowering *l, Ring *ring, Val old) {
  Op user = {0};
  for (MlirOpOperand use = mlirValueGetFirstUse(old); use.ptr; use = mlirOpOperandGetNextUse(use))
    user = op_is(mlirOpOperandGetOwner(use), "tile.look_up") ? mlirOpOperandGetOwner(use) : user;
  if (!user.ptr)
    return;
  Vals reads = table_reads(l->b, definition(operand(definition(operand(user, 1)), 0)));
  int count = reads.count * ((size_of(old, 1) + wave_size(l) - 1) / wave_size(l));
  ring->looked_up = NEW(l->b, Val, count);
  for (int i = 0; i < count; i++) {
    ring->looked_up[i] = ll_poison(l->b, type_of(reads.at[i % reads.count]));
    keep_state(l, &ring->looked_up[i]);
  }
}

static Layout copy_layout(Lowering *l, Op ring) {
  Op next = op_after(ring), deciding = next.ptr && has(next, "follows") ? next : ring;
  SlotLayout slot = slot_layout_of(l->b, result(deciding, 0));
  Route route = has(ring, "direct") ? DIRECTLY : has(deciding, "follows") ? FOR_TWO_SLOTS : THROUGH_REGISTERS;
  return amd_copy_layout(l->target, &slot, l->schedule.waves, route);
}

void amd_lower_ring(Lowering *l, Op op) {
  Builder *b = l->b;
  Ring *ring = NEW(b, Ring, 1);
  *ring =
      (Ring){.slot = slot_layout_of(b, result(op, 0)), .direct = has(op, "direct"), .slots = size_of(result(op, 0), 0)};
  ring->copy = lanes_new(l, copy_layout(l, op), element_of(result(op, 0)));
  Copies *copies = l->family_data;
  ring->leader = has(op, "follows") ? copies->last_ring : NULL;
  int taken = l->shared_bytes;
  l->shared_bytes = has(op, "overlays") ? copies->last_ring->start : taken;
  ring->start = reserve_shared(l, ring->slots * slot_bytes(&ring->slot), 16);
  copies->last_ring = ring;
  l->shared_bytes = l->shared_bytes > taken ? l->shared_bytes : taken;
  ring->write = ring->read = ir_i32(b, ring->start);
  ring->run = ring->direct
                  ? amd_chip(l->target)->direct_bytes / ring->slot.element_bytes
                  : view_run(&(View){.aligned = true, .element_bytes = ring->slot.element_bytes}, &ring->copy->layout);
  if (ring->slots > 1) {
    keep_state(l, &ring->write);
    keep_state(l, &ring->read);
  }
  ring->staged = NEW(b, Val, ring->copy->count / ring->run);
  for (int i = 0; !ring->direct && i < ring->copy->count / ring->run; i++) {
    ring->staged[i] = ll_poison(b, packed_type(l, ring->copy, ring->run));
    keep_state(l, &ring->staged[i]);
  }
  keep_look_ups(l, ring, result(op, 0));
  map_put(b, &l->objects, result(op, 0).ptr, ring);
}

static Val take_slot(Builder *b, const Ring *ring, Val *cursor) {
  Val slot = *cursor;
  int bytes = slot_bytes(&ring->slot), last = ring->start + (ring->slots - 1) * bytes;
  if (ring->slots == 2) {
    *cursor = ir_xor(b, slot, ir_i32(b, ring->start ^ last));
  } else if (ring->slots > 2) {
    Val wraps = ir_compare(b, slot, CMP_EQ, ir_i32(b, last));
    *cursor = ir_select(b, wraps, ir_i32(b, ring->start), ir_plus(b, slot, bytes));
  }
  return slot;
}

static void load_directly(Lowering *l, Ring *ring, const View *view, Val row, Val wanted) {
  Builder *b = l->b;
  Copies *copies = l->family_data;
  Buffer buffer = open_buffer(l, view, row, wanted, &ring->copy->layout);
  Layout first_lane = {.reg = ring->copy->layout.reg, .wave = ring->copy->layout.wave};
  Val slot = take_slot(b, ring, &ring->write), offset = slot_thread_offset(l, &ring->slot, &first_lane),
      zero = ir_i32(b, 0);
  Val bytes = ir_i32(b, ring->run * ring->slot.element_bytes);
  for (int i = 0; i < ring->copy->count; i += ring->run, copies->direct_loads++) {
    Val destination = slot_address(l, &ring->slot, &first_lane, slot, offset, i);
    OP(b, "rocdl.raw.ptr.buffer.load.lds",
       IN(buffer.resource, destination, bytes, buffer_offset(l, &buffer, i), zero, zero, zero),
       ATTRS({"alias_scopes", copies->copy_scope}));
  }
}

void amd_lower_look_up(Lowering *l, Op op) {
  amd_look_up_pages(l, view_of(l, operand(op, 1)), scalar_of(l, operand(op, 2)), size_of(operand(op, 0), 1),
                    ring_of(l, op)->looked_up);
}

void amd_lower_async_copy(Lowering *l, Op op) {
  Ring *ring = ring_of(l, op);
  const View *view = view_of(l, operand(op, 1));
  Val row = scalar_of(l, operand(op, 2)), wanted = scalar_of(l, operand(op, 3));
  if (ring->in_flight == (ring->direct ? COUNT(ring->loads_after) : 1))
    refuse_schedule(l->b, "a copy through the registers must be waited for before the next one starts");
  if (ring->direct) {
    load_directly(l, ring, view, row, wanted);
  } else if (ring->leader) {
    memcpy(ring->staged, ring->leader->staged, sizeof(Val) * (size_t)(ring->copy->count / ring->run));
  } else {
    View known = *view;
    known.looked_up = ring->looked_up;
    load_tile(l, &known, row, wanted, ring->copy);
    for (int i = 0; i < ring->copy->count / ring->run; i++)
      ring->staged[i] = lanes_pack(l, ring->copy, NULL, i * ring->run, ring->run);
  }
  ring->loads_after[ring->in_flight++] = ((Copies *)l->family_data)->direct_loads;
}

/* Loads finish in order, so an async copy is done when only later loads are left. Counting them along the code is
 * safe in a loop too, whose later iterations follow no fewer loads than its first. */
void amd_lower_copy_wait(Lowering *l, Op op) {
  Ring *ring = ring_of(l, op);
  if (!ring->in_flight)
    ir_fail(l->b, "a tile.wait has no copy to finish");
  int later = has(op, "last") ? 0 : ((Copies *)l->family_data)->direct_loads - ring->loads_after[0];
  memmove(ring->loads_after, ring->loads_after + 1, sizeof(int) * (size_t)--ring->in_flight);
  if (ring->direct) {
    amd_family(l->target)->wait_for_loads(l->b, later);
    return;
  }
  for (int i = 0; i < ring->copy->count / ring->run; i++)
    lanes_unpack(ring->copy, NULL, i * ring->run, ring->run, ring->staged[i]);
  write_slot(l, &ring->slot, take_slot(l->b, ring, &ring->write), ring->copy);
}

void amd_lower_acquire(Lowering *l, Op op) {
  Ring *ring = ring_of(l, op);
  set_scalar(l, result(op, 0), take_slot(l->b, ring, &ring->read));
}

void amd_lower_flush(Lowering *l, Op op) {
  Ring *ring = ring_of(l, op);
  if (ring->direct && ring->in_flight)
    amd_family(l->target)->wait_for_loads(l->b, 0);
  ring->in_flight = 0;
  ring->write = ring->read;
}
