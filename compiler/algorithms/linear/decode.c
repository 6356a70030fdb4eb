/* The kernels in which a workgroup takes a block of a state's rows through the tokens, one at a time. */
#include "compiler/algorithms/linear/tokens.h"

#include <math.h>

enum { WAVE_ROWS = 16 };

/* Takes the state past the token, and stores the token's results. */
static void decode_token(const Linear *d, Val block, Val token, Val *state) {
  Builder *b = d->b;
  Val q = token_key(d, ROLE_Q, token);
  take_token(d, block, token, state);
  Val seen = linear_dots(b, *state, q, NO_TILE), is_lost = linear_store_token_state(d, block, *state, token);
  seen = t_scaled(b, seen, ir_select(b, is_lost, ir_f32(b, NAN), linear_scalar(d, ROLE_SCALE)));
  Val out = linear_value_view(d, linear_output(d, LINEAR_OUT), block);
  t_store(b, out, token, t_transpose(b, linear_round(d, seen, out)));
}

void linear_decode(Linear *d) {
  Builder *b = d->b;
  linear_begin(d, "gated_delta_recur", &d->kernel, f_int(b, d->value_size / d->schedule.rows),
               linear_sequence_items(d));
  linear_find_tokens(d, t_work(b, 2));
  Val zero = ir_i32(b, 0), block = t_work(b, 1), live = linear_check_slots(d);
  Val state = linear_initial_state(d, block, live);
  IR_SCOPE(b, loop, ir_for_begin(b, zero, ir_select(b, live, d->token_count, zero), CHANGING(&state)))
  decode_token(d, block, loop.index, &state);
  linear_store_final_state(d, block, state, live, ir_bool(b, true));
  linear_clear_unused(d, block, live, linear_fill_output);
}

/* Begins a kernel in which each wave takes WAVE_ROWS of one of `count` states of a sequence, and gives which state. */
static Val begin_waves(Linear *d, const char *name, Formula count, Val *block) {
  Builder *b = d->b;
  d->schedule.rows = WAVE_ROWS;
  d->schedule.shared_snapshots = false;
  linear_begin(d, name, &(Schedule){.waves = 1}, FORMULA(b, "_ * _", count, d->value_size / WAVE_ROWS), d->sequences);
  linear_find_tokens(d, t_work(b, 2));
  Val index = t_work(b, 1);
  *block = ir_take_digit(b, &index, ir_i32(b, d->value_size / WAVE_ROWS));
  return index;
}

static Val scan_block(const Linear *whole, Val block) {
  return ir_div(whole->b, block, ir_i32(whole->b, whole->schedule.rows / WAVE_ROWS));
}

/* The scan alone is given solved chunks, in which each token reads the state that the chunk began with. */
static Val retake_given_chunks(const Linear *d, Val block, Val state) {
  Builder *b = d->b;
  Val first_snapshot = linear_first_snapshot(d), to_base2 = ir_f32(b, has(d->op, "base2") ? 1 : M_LOG2E);
  Val w = linear_token_view(d, linear_input(d, ROLE_W), d->head);
  Val out = linear_value_view(d, linear_output(d, LINEAR_OUT), block);
  IR_SCOPE(b, chunk, ir_for_begin(b, ir_i32(b, 0), linear_chunk_count(d, d->token_count), CHANGING(&state))) {
    Val first = ir_times(b, chunk.index, d->schedule.keys), before = state;
    Val end = ir_min(b, ir_plus(b, first, d->schedule.keys), d->token_count);
    Val total = linear_per_token(d, ROLE_G, t_fill(b, ir_plus(b, end, -1), 1, 1));
    linear_store_snapshot(d, block, state, ir_add(b, first_snapshot, chunk.index));
    state = linear_times(b, state, MAP(b, ir_exp2(b, ir_mul(b, x[0], to_base2)), total));
    IR_SCOPE(b, token, ir_for_begin(b, first, end, CHANGING(&state))) {
      Val recalled = linear_dots(b, before, token_row(b, w, token.index, d->key_size), NO_TILE);
      Val news = MAP(b, ir_sub(b, x[1], x[0]), recalled, token_values(d, ROLE_V, block, token.index));
      t_store(b, out, token.index, t_transpose(b, linear_round(d, news, out)));
      Val so_far = linear_per_token(d, ROLE_G, t_fill(b, token.index, 1, 1));
      news = linear_times(b, news, MAP(b, ir_exp2(b, ir_mul(b, ir_sub(b, x[1], x[0]), to_base2)), so_far, total));
      state = linear_add_product(b, state, news, token_key(d, ROLE_K, token.index));
    }
  }
  return state;
}

static Val retake_tokens(const Linear *d, Val block, Val state) {
  Builder *b = d->b;
  Val last = ir_plus(b, d->token_count, -1);
  IR_SCOPE(b, loop, ir_for_begin(b, ir_i32(b, 0), d->token_count, CHANGING(&state))) {
    if (d->is_backward)
      undo_token(d, block, ir_sub(b, last, loop.index), &state);
    else
      decode_token(d, block, loop.index, &state);
  }
  return state;
}

/* Every result of the blocks whose state vanished in the scan, or whose outputs cancelled. On the way back, that is
 * dinitial_state alone. */
void linear_retake(const Linear *whole) {
  Linear recurrent = *whole, *d = &recurrent;
  Builder *b = d->b;
  Val block;
  begin_waves(d, "gated_delta_retake", f_int(b, 1), &block);
  Val always = ir_bool(b, true), wide_block = scan_block(whole, block);
  d->is_reversed = d->is_backward ? always : NO_TILE;
  Val is_wanted = d->has_delta ? linear_has_vanished(d, ir_i32(b, 0), wide_block) : ir_bool(b, false);
  if (!d->is_backward)
    is_wanted = ir_or(b, is_wanted, linear_outputs_have_cancelled(d, wide_block, d->value_size / whole->schedule.rows));
  IR_IF(b, is_wanted, NULL, 0) {
    Val state = linear_saved_state(d, block);
    state = (d->is_scan_alone ? retake_given_chunks : retake_tokens)(d, block, state);
    linear_store_final_state(d, block, state, always, always);
  }
}

/* The scan leaves the state at the start of each checkpoint's chunk, and this takes it through the tokens between. */
void linear_reach_checkpoints(const Linear *whole) {
  Linear recurrent = *whole, *d = &recurrent;
  Builder *b = d->b;
  Val block, index = begin_waves(d, "gated_delta_checkpoints", linear_checkpoint_count(d), &block);
  Val zero = ir_i32(b, 0), offset = linear_checkpoint_offset(d, index), live = linear_check_slots(d);
  Val is_reached = ir_and(b, live, ir_compare(b, offset, CMP_GE, zero));
  Val state = t_fill(b, ir_f32(b, 0), WAVE_ROWS, d->key_size);
  IR_IF(b, is_reached, CHANGING(&state)) {
    state = t_load(b, linear_mark_view(d, index, block), zero, WAVE_ROWS, d->key_size);
    Val first = ir_and(b, offset, ir_i32(b, -d->schedule.keys));
    if (d->has_delta) {
      Val next = ir_plus(b, index, 1);
      first = ir_select(b, linear_has_vanished(d, next, scan_block(whole, block)), zero, first);
    }
    IR_SCOPE(b, loop, ir_for_begin(b, first, offset, CHANGING(&state)))
    take_token(d, block, loop.index, &state);
  }
  linear_store_checkpoint(d, block, state, index, is_reached);
}
