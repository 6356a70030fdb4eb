/* The caller's states: where a sequence's lies, in either layout, and which sequences are only padding. */
#include "compiler/algorithms/linear/linear.h"

#include "compiler/ir/functions.h"

#include <math.h>

enum { MOST_AXES = 6 };

static Val is_below(Builder *b, Val index, Formula size) {
  Val is_natural = ir_compare(b, index, CMP_GE, ir_int(b, type_of(index), 0));
  return ir_and(b, is_natural, ir_compare(b, index, CMP_LT, t_param(b, type_of(index), size)));
}

/* An output that a launch leaves out has no states at all. */
Slot linear_find_slot(const Linear *d, Val states, Role list, Val column) {
  Builder *b = d->b;
  Val exists = d->is_packed ? is_below(b, d->sequence, d->sequences) : ir_bool(b, true);
  if (!linear_has(d, ROLE_READ_SLOTS))
    return (Slot){d->sequence, ir_and(b, exists, is_below(b, d->sequence, t_size_formula(b, states, 0)))};
  Val slots = linear_input(d, list);
  if (column.ptr)
    exists = ir_and(b, exists, is_below(b, column, t_size_formula(b, slots, 1)));
  Val slot = ir_int(b, element_of(slots), -1);
  IR_IF(b, exists, CHANGING(&slot))
    slot = t_element(b, slots, (Val[]){d->sequence, column}, rank_of(slots));
  Val padding = ir_resize(b, linear_scalar(d, ROLE_PAD_SLOT), type_of(slot));
  Val is_named = ir_compare(b, slot, CMP_GE, ir_int(b, type_of(slot), 0));
  is_named = ir_and(b, is_named, ir_compare(b, slot, CMP_NE, padding));
  exists = ir_and(b, is_named, is_below(b, slot, t_size_formula(b, states, 0)));
  Val index = ir_resize(b, slot, b->i32);
  index = ir_select(b, exists, index, ir_i32(b, 0));
  return (Slot){index, exists, ir_xor(b, is_named, exists)};
}

static Role written_slots(const Linear *d) {
  return linear_has(d, ROLE_WRITE_SLOTS) ? ROLE_WRITE_SLOTS : ROLE_READ_SLOTS;
}

static bool writes_each_token(const Linear *d) {
  return linear_has(d, ROLE_WRITE_SLOTS) && rank_of(input_of(d->op, ROLE_WRITE_SLOTS)) == 2;
}

bool linear_may_lack_results(const Linear *d) {
  return d->is_packed || linear_has(d, ROLE_READ_SLOTS) || linear_has(d, ROLE_CHECKPOINT_OFFSETS);
}

Formula linear_checkpoint_count(const Linear *d) {
  return f_size(d->b, tensor_name(d->b, input_of(d->op, ROLE_CHECKPOINT_OFFSETS)), 1);
}

/* One that does not fit 32 bits stays past the sequence's end. */
Val linear_checkpoint_offset(const Linear *d, Val index) {
  Builder *b = d->b;
  Val offsets = linear_input(d, ROLE_CHECKPOINT_OFFSETS), none = ir_int(b, element_of(offsets), -1), offset = none;
  Val exists = is_below(b, d->sequence, d->sequences);
  IR_IF(b, ir_and(b, exists, is_below(b, index, linear_checkpoint_count(d))), CHANGING(&offset))
    offset = t_element(b, offsets, LIST(Val, d->sequence, index));
  return ir_resize(b, ir_clamp(b, offset, none, ir_int(b, type_of(offset), INT32_MAX)), b->i32);
}

/* Whether an offset falls or passes the sequence's end, or its slot lies outside the pool. */
static Val has_bad_checkpoint(const Linear *d) {
  Builder *b = d->b;
  Val zero = ir_i32(b, 0), latest = zero, any = ir_bool(b, false);
  IR_SCOPE(b, loop, ir_for_begin(b, zero, t_param(b, b->i32, linear_checkpoint_count(d)), CHANGING(&latest, &any))) {
    Val offset = linear_checkpoint_offset(d, loop.index);
    Val is_bad = ir_compare(b, offset, CMP_LT, latest);
    is_bad = ir_or(b, is_bad, ir_compare(b, offset, CMP_GT, d->token_count));
    if (linear_has(d, ROLE_CHECKPOINT_SLOTS))
      is_bad = ir_or(b, is_bad,
                     linear_find_slot(d, linear_input(d, ROLE_STATE), ROLE_CHECKPOINT_SLOTS, loop.index).is_outside);
    any = ir_or(b, any, ir_and(b, is_bad, ir_compare(b, offset, CMP_GE, zero)));
    latest = ir_max(b, latest, offset);
  }
  return any;
}

Val linear_check_slots(Linear *d) {
  Builder *b = d->b;
  Val pool = linear_has(d, ROLE_READ_SLOTS) ? linear_input(d, ROLE_STATE) : NO_TILE, is_real = ir_bool(b, true);
  if (pool.ptr) {
    Slot read = linear_find_slot(d, pool, ROLE_READ_SLOTS, NO_TILE);
    d->is_faulty = ir_or(b, d->is_faulty, read.is_outside);
    is_real = read.exists;
  }
  if (linear_has(d, ROLE_WRITE_SLOTS) && !writes_each_token(d))
    d->is_faulty =
        ir_or(b, d->is_faulty, ir_and(b, is_real, linear_find_slot(d, pool, ROLE_WRITE_SLOTS, NO_TILE).is_outside));
  if (linear_has(d, ROLE_CHECKPOINT_OFFSETS))
    d->is_faulty = ir_or(b, d->is_faulty, ir_and(b, is_real, has_bad_checkpoint(d)));
  return ir_and(b, is_real, ir_not(b, d->is_faulty));
}

/* A block of the head's state as it is stored: rows x K, or K x rows. `outer` indexes the axes before the head. */
static Val state_view(const Linear *d, Val tensor, const Val *outer, int count, Val block) {
  Builder *b = d->b;
  Val zero = ir_i32(b, 0), origin[MOST_AXES];
  int rows = d->schedule.rows, stored = rows_of(tensor);
  for (int axis = 0; axis < MOST_AXES; axis++)
    origin[axis] = axis < count ? outer[axis] : axis == count ? d->head : zero;
  if (!d->is_stored_by_rows)
    return t_block_view(b, tensor, origin, count + 2, count + 1, ir_i32(b, stored),
                        (ColumnBlock){block, rows, d->value_size});
  Val first = origin[count + 1] = ir_times(b, block, rows), size = ir_i32(b, rows);
  if (stored != d->value_size)
    size = ir_max(b, ir_min(b, ir_sub(b, ir_i32(b, stored), first), size), zero);
  return t_view(b, tensor, origin, count + 3, count + 1, size);
}

/* Between a state and its stored form. Going through shared memory makes the accesses wide, which pays where moving
 * states is most of the work. */
static Val reorient(const Linear *d, Val tile, bool is_frequent) {
  if (d->is_stored_by_rows)
    return tile;
  return is_frequent ? linear_transposed(d->b, tile) : t_transpose(d->b, tile);
}

/* Decode sums along K inside a wave. A lone wave can do that in the stored layout itself. */
static bool needs_wide_accesses(const Linear *d) { return has(d->op, "recurrent") && d->kernel.waves > 1; }

Val linear_continues(const Linear *d, Val wanted) {
  Builder *b = d->b;
  if (linear_has(d, ROLE_FROM_ZERO))
    IR_IF(b, wanted, CHANGING(&wanted))
      wanted = ir_not(b, t_element(b, linear_input(d, ROLE_FROM_ZERO), LIST(Val, d->sequence)));
  return wanted;
}

static Val load_state(const Linear *d, Role role, Val block, Val wanted) {
  Builder *b = d->b;
  bool v_first = d->is_stored_by_rows;
  int rows = v_first ? d->schedule.rows : d->key_size, columns = v_first ? d->key_size : d->schedule.rows;
  /* The first tile of its size decides the layout, which must then keep each row in one wave. */
  Val stored = d->is_retaking && !v_first ? t_transpose(b, t_fill(b, ir_f32(b, 0), columns, rows))
                                          : t_fill(b, ir_f32(b, 0), rows, columns);
  if (!linear_has(d, role))
    return reorient(d, stored, needs_wide_accesses(d));
  Val states = linear_input(d, role);
  Slot slot = linear_find_slot(d, states, ROLE_READ_SLOTS, NO_TILE);
  wanted = ir_and(b, wanted, slot.exists);
  wanted = role == ROLE_STATE ? linear_continues(d, wanted) : wanted;
  Val view = state_view(d, states, LIST(Val, slot.index), block);
  stored = linear_narrow(b, stored, element_of(view));
  IR_IF(b, wanted, CHANGING(&stored))
    stored = t_load(b, view, ir_i32(b, 0), rows, columns);
  return t_widen(b, reorient(d, stored, needs_wide_accesses(d)));
}

Val linear_initial_state(const Linear *d, Val block, Val wanted) {
  Builder *b = d->b;
  if (!d->is_reversed.ptr)
    return load_state(d, ROLE_STATE, block, wanted);
  Val state = load_state(d, ROLE_STATE, block, ir_and(b, wanted, ir_not(b, d->is_reversed)));
  Val gradient = load_state(d, ROLE_DFINAL_STATE, block, ir_and(b, wanted, d->is_reversed));
  return MAP(b, ir_add(b, x[0], x[1]), state, gradient);
}

Val linear_state_channels(const Linear *d, Role role, Val block, Val wanted) {
  Linear transposed = *d;
  transposed.key_size = d->value_size;
  transposed.value_size = d->key_size;
  transposed.is_stored_by_rows = !d->is_stored_by_rows;
  return load_state(&transposed, role, block, wanted);
}

static void store_state(const Linear *d, Val states, const Val *outer, int count, Val block, Val state) {
  Val view = state_view(d, states, outer, count, block);
  state = reorient(d, linear_round(d, state, states), needs_wide_accesses(d));
  t_store(d->b, view, ir_i32(d->b, 0), state);
}

static Val final_states(const Linear *d) {
  return d->is_backward ? linear_gradient(d, ROLE_STATE) : linear_output(d, LINEAR_FINAL_STATE);
}

/* The last outputs and gradients read the state, but nothing reads its gradient. */
Val linear_wants_last_state(const Linear *d) {
  Builder *b = d->b;
  Val exists = d->is_packed ? is_below(b, d->sequence, d->sequences) : ir_bool(b, true);
  if (!d->is_backward || !linear_has(d, ROLE_STATE))
    return exists;
  Val is_stored = linear_continues(d, linear_find_slot(d, final_states(d), ROLE_READ_SLOTS, NO_TILE).exists);
  return ir_select(b, d->is_reversed, is_stored, exists);
}

static Slot store_in_slot(const Linear *d, Role list, Val column, Val block, Val state, Val wanted) {
  Val states = final_states(d);
  Slot slot = linear_find_slot(d, states, list, column);
  IR_IF(d->b, ir_and(d->b, wanted, slot.exists), NULL, 0)
    store_state(d, states, LIST(Val, slot.index), block, state);
  return slot;
}

Val linear_store_token_state(const Linear *d, Val block, Val state, Val token) {
  return writes_each_token(d) ? store_in_slot(d, ROLE_WRITE_SLOTS, token, block, state, ir_bool(d->b, true)).is_outside
                              : ir_bool(d->b, false);
}

/* A pool keeps what it had, but a state of the sequence's own is a result. On the way back, that is dinitial_state. */
void linear_store_final_state(const Linear *d, Val block, Val state, Val live, Val wanted) {
  Builder *b = d->b;
  if (writes_each_token(d) || (d->is_backward && !linear_has(d, ROLE_STATE)))
    return;
  if (d->is_backward) {
    Val was_read = linear_continues(d, is_below(b, d->sequence, d->sequences));
    state = MAP(b, ir_keep_if(b, was_read, x[0]), state);
  }
  if (linear_has(d, ROLE_READ_SLOTS))
    wanted = ir_and(b, wanted, live);
  else if (linear_may_lack_results(d))
    state = MAP(b, ir_select(b, live, x[0], ir_f32(b, NAN)), state);
  store_in_slot(d, written_slots(d), NO_TILE, block, state, wanted);
}

void linear_store_checkpoint(const Linear *d, Val block, Val state, Val index, Val is_reached) {
  Builder *b = d->b;
  if (linear_has(d, ROLE_CHECKPOINT_SLOTS)) {
    store_in_slot(d, ROLE_CHECKPOINT_SLOTS, index, block, state, is_reached);
    return;
  }
  Val filler = ir_keep_if(b, d->is_faulty, ir_f32(b, NAN));
  state = MAP(b, ir_select(b, is_reached, x[0], filler), state);
  store_state(d, linear_output(d, LINEAR_CHECKPOINTS), LIST(Val, d->sequence, index), block, state);
}

Val linear_mark_view(const Linear *d, Val index, Val block) {
  Builder *b = d->b;
  Val mark = ir_add(b, ir_mul(b, d->sequence, t_param(b, b->i32, linear_checkpoint_count(d))), index);
  mark = ir_add(b, ir_mul(b, mark, t_param(b, b->i32, d->heads)), d->head);
  Val origin[] = {mark, ir_times(b, block, d->schedule.rows), ir_i32(b, 0)};
  return t_view(b, linear_open(d, d->marks), origin, COUNT(origin), 1, ir_i32(b, d->schedule.rows));
}

void linear_store_snapshot(const Linear *d, Val block, Val state, Val chunk) {
  Builder *b = d->b;
  Val snapshots = linear_output(d, LINEAR_SNAPSHOTS);
  Val view = state_view(d, snapshots, LIST(Val, d->batch, chunk), block);
  Val fits = is_below(b, chunk, t_size_formula(b, snapshots, 1));
  view = t_narrow_view(b, view, ir_select(b, fits, operand(definition(view), 1), ir_i32(b, 0)), NULL, 0);
  t_store(b, view, ir_i32(b, 0), reorient(d, linear_round(d, state, snapshots), d->schedule.shared_snapshots));
}
