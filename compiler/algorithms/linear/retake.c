/* The kernels after the scan that take some of its results by the recurrence, with a wave for each block of rows. */
#include "compiler/algorithms/linear/tokens.h"

#include "compiler/ir/functions.h"

#include <math.h>

enum { WAVE_ROWS = 16 };

/* A state may hold nothing but what has long decayed, so one that is a result remembers as far as f32 could. */
enum { LAST_DECAY = -256 };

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

/* The first token that the state before the sequence's `chunk` depends on, or else that of the chunk `earliest`. */
static Val first_remembered(const Linear *d, Val chunk, Val earliest, Val decay) {
  Builder *b = d->b;
  Val before = ir_plus(b, ir_add(b, linear_first_chunk(d, d->sequence), chunk), -1), most = ir_sub(b, chunk, earliest);
  return ir_times(b, ir_sub(b, chunk, linear_memory(d, before, ir_i32(b, -1), most, decay)), d->schedule.keys);
}

static Val kept_if(Builder *b, Val condition, Val state) { return MAP(b, ir_keep_if(b, condition, x[0]), state); }

/* The chunks from `all_from` on, and those with a doubt. The state starts afresh wherever the gates allow. Gives
 * whether it has come to the end. */
static Val retake_chunks(const Linear *d, Val block, Val all_from, Val *state) {
  Builder *b = d->b;
  Val zero = ir_i32(b, 0), done = zero, count = linear_chunk_count(d, d->token_count);
  Val decay = ir_select(b, ir_compare(b, all_from, CMP_LT, count), ir_f32(b, LAST_DECAY), ir_f32(b, FORGETTING_DECAY));
  IR_SCOPE(b, chunk, ir_for_begin(b, zero, count, CHANGING(&done, state))) {
    Val is_wanted = linear_has_doubtful_rows(d, chunk.index, ir_i32(b, 1));
    Val is_late = ir_compare(b, chunk.index, CMP_GE, all_from);
    IR_IF(b, ir_or(b, is_wanted, is_late), CHANGING(&done, state)) {
      Val first = first_remembered(d, chunk.index, done, decay), own = ir_times(b, chunk.index, d->schedule.keys);
      Val continues = ir_compare(b, first, CMP_EQ, ir_times(b, done, d->schedule.keys));
      Val first_stored = ir_select(b, continues, first, own);
      Val end = ir_min(b, ir_plus(b, own, d->schedule.keys), d->token_count);
      *state = kept_if(b, continues, *state);
      IR_SCOPE(b, token, ir_for_begin(b, first, end, CHANGING(state))) {
        token_look_ahead(d, token.index, 1);
        Val row = ir_select(b, ir_compare(b, token.index, CMP_LT, first_stored), d->token_count, token.index);
        decode_token(d, block, token.index, row, state);
      }
      done = ir_plus(b, chunk.index, 1);
    }
  }
  return ir_compare(b, done, CMP_EQ, count);
}

/* Every result of a block whose state vanished or whose outputs cancelled, and else the single rows that did. */
static void retake_results(const Linear *d, Val block, Val wide_block) {
  Builder *b = d->b;
  Val zero = ir_i32(b, 0), count = linear_chunk_count(d, d->token_count), always = ir_bool(b, true);
  Val is_whole = linear_has_vanished(d, zero, wide_block), has_end = linear_is_in_doubt(d, zero, wide_block);
  Val has_rows = linear_has_doubtful_rows(d, zero, count);
  is_whole = ir_or(b, is_whole, linear_outputs_have_cancelled(d, wide_block));
  IR_IF(b, ir_or(b, is_whole, ir_or(b, has_end, has_rows)), NULL, 0) {
    Val state = linear_saved_state(d, block), all_from = ir_select(b, has_end, ir_plus(b, count, -1), count);
    if (d->is_scan_alone)
      state = retake_given_chunks(d, block, state);
    has_end = d->is_scan_alone ? always : retake_chunks(d, block, ir_select(b, is_whole, zero, all_from), &state);
    linear_store_final_state(d, block, state, always, has_end);
  }
}

static void retake_initial_gradient(Linear d, Val block, Val wide_block) {
  Builder *b = d.b;
  Val zero = ir_i32(b, 0), always = d.is_reversed = ir_bool(b, true);
  IR_IF(b, linear_is_in_doubt(&d, ir_i32(b, LAST_GRADIENT), wide_block), NULL, 0) {
    Val first = linear_first_chunk(&d, d.sequence), count = linear_chunk_count(&d, d.token_count);
    Val step = ir_i32(b, 1), end = linear_memory(&d, first, step, count, ir_f32(b, LAST_DECAY));
    end = ir_times(b, end, d.schedule.keys);
    Val gradient = linear_initial_state(&d, block, ir_compare(b, end, CMP_GE, d.token_count));
    end = ir_min(b, end, d.token_count);
    IR_SCOPE(b, loop, ir_for_begin(b, zero, end, CHANGING(&gradient))) {
      Val token = ir_sub(b, ir_plus(b, end, -1), loop.index);
      token_look_ahead(&d, token, -1);
      undo_token(&d, block, token, &gradient);
    }
    linear_store_final_state(&d, block, gradient, always, always);
  }
}

void linear_retake(const Linear *whole) {
  Linear d = *whole;
  Val block;
  begin_waves(&d, "gated_delta_retake", f_int(d.b, 1), &block);
  if (d.is_backward)
    retake_initial_gradient(d, block, scan_block(whole, block));
  else
    retake_results(&d, block, scan_block(whole, block));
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
    Val first = ir_and(b, offset, ir_i32(b, -d->schedule.keys)), result = ir_plus(b, index, 1);
    IR_IF(b, linear_is_in_doubt(d, result, scan_block(whole, block)), CHANGING(&first, &state)) {
      Val chunk = ir_div(b, offset, ir_i32(b, d->schedule.keys));
      first = first_remembered(d, chunk, zero, ir_f32(b, LAST_DECAY));
      state = linear_saved_state(d, block);
      state = kept_if(b, ir_compare(b, first, CMP_EQ, zero), state);
    }
    IR_SCOPE(b, loop, ir_for_begin(b, first, offset, CHANGING(&state)))
    take_token(d, block, loop.index, &state);
  }
  linear_store_checkpoint(d, block, state, index, is_reached);
}
