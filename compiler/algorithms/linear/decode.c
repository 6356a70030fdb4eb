/* The recurrence itself, in f32: one workgroup takes a block of a state's rows through the tokens, one at a time. */
#include "compiler/algorithms/linear/linear.h"

#include <math.h>

enum { WAVE_ROWS = 16 };

static Val load_row(Builder *b, Val view, Val token, int columns) {
  return t_widen(b, t_load(b, view, token, 1, columns));
}

static Val load_normalised(const Linear *d, Role role, Val token) {
  Builder *b = d->b;
  Val row = load_row(b, linear_key_view(d, role), token, d->key_size);
  if (!has(d->op, "l2norm"))
    return row;
  Val squares = linear_dots(b, row, row, NO_TILE);
  return MAP(b, ir_mul(b, x[0], x[1]), row, linear_norm_factors(d, squares));
}

/* What a token brings to the state. */
typedef struct {
  Val k, v, beta, decay;
} Token;

static Val load_column(const Linear *d, Role role, Val block, Val token) {
  Val view = linear_value_view(d, linear_input(d, role), block);
  return t_transpose(d->b, load_row(d->b, view, token, d->schedule.rows));
}

static Token load_token(const Linear *d, Val block, Val index) {
  Builder *b = d->b;
  Patch patch = {.first = index, .count = 1, .block = ir_i32(b, 0), .columns = d->key_size};
  Token token;
  token.v = load_column(d, ROLE_V, block, index);
  token.k = load_normalised(d, ROLE_K, index);
  token.beta = linear_strengths(d, patch);
  token.decay = MAP(b, ir_exp2(b, x[0]), linear_decays(d, patch));
  return token;
}

static Val take_token(const Linear *d, Val state, Token token) {
  Builder *b = d->b;
  state = linear_times(b, state, token.decay);
  Val residual =
      d->has_delta ? MAP(b, ir_sub(b, x[1], x[0]), linear_dots(b, state, token.k, NO_TILE), token.v) : token.v;
  return MAP(b, ir_fma(b, x[1], x[2], x[0]), state, linear_times(b, residual, token.beta), token.k);
}

/* The state's gradient before a token, from that after it. */
static Val undo_token(const Linear *d, Val block, Val gradient, Val index) {
  Builder *b = d->b;
  Token token = load_token(d, block, index);
  if (linear_has(d, ROLE_DOUT)) {
    Val dout = load_column(d, ROLE_DOUT, block, index);
    dout = t_scaled(b, dout, linear_scalar(d, ROLE_SCALE));
    gradient = MAP(b, ir_fma(b, x[1], x[2], x[0]), gradient, dout, load_normalised(d, ROLE_Q, index));
  }
  Val dv = linear_times(b, linear_dots(b, gradient, token.k, NO_TILE), token.beta);
  return linear_times(b, MAP(b, ir_fma(b, ir_negate(b, x[1]), x[2], x[0]), gradient, dv, token.k), token.decay);
}

void linear_decode(Linear *d) {
  Builder *b = d->b;
  linear_begin(d, "gated_delta_recur", &d->kernel, f_int(b, d->value_size / d->schedule.rows),
               linear_sequence_items(d));
  linear_find_tokens(d, t_work(b, 2));
  Val zero = ir_i32(b, 0), block = t_work(b, 1), live = linear_check_slots(d);
  Val state = linear_initial_state(d, block, live);
  Val out = linear_value_view(d, linear_output(d, LINEAR_OUT), block);
  IR_SCOPE(b, loop, ir_for_begin(b, zero, ir_select(b, live, d->token_count, zero), CHANGING(&state))) {
    Token token = load_token(d, block, loop.index);
    Val q = load_normalised(d, ROLE_Q, loop.index);
    state = take_token(d, state, token);
    Val seen = linear_dots(b, state, q, NO_TILE), is_lost = linear_store_token_state(d, block, state, loop.index);
    seen = t_scaled(b, seen, ir_select(b, is_lost, ir_f32(b, NAN), linear_scalar(d, ROLE_SCALE)));
    t_store(b, out, loop.index, t_transpose(b, linear_round(d, seen, out)));
  }
  linear_store_final_state(d, block, state, live, ir_bool(b, true));
  linear_clear_unused(d, block, live, linear_fill_output);
}

/* Begins a kernel in which each wave takes WAVE_ROWS of one of `count` states of a sequence, and gives which state. */
static Val begin_waves(Linear *d, const char *name, Formula count, Val *block) {
  Builder *b = d->b;
  d->schedule.rows = WAVE_ROWS;
  linear_begin(d, name, &(Schedule){.waves = 1}, FORMULA(b, "_ * _", count, d->value_size / WAVE_ROWS), d->sequences);
  linear_find_tokens(d, t_work(b, 2));
  Val index = t_work(b, 1);
  *block = ir_take_digit(b, &index, ir_i32(b, d->value_size / WAVE_ROWS));
  return index;
}

static Val scan_block(const Linear *whole, Val block) {
  return ir_div(whole->b, block, ir_i32(whole->b, whole->schedule.rows / WAVE_ROWS));
}

/* For the blocks whose state vanished in the scan. On the way back, that is the state's gradient. */
void linear_retake_final_state(const Linear *whole) {
  Linear recurrent = *whole, *d = &recurrent;
  Builder *b = d->b;
  Val block;
  begin_waves(d, "gated_delta_retake", f_int(b, 1), &block);
  Val zero = ir_i32(b, 0), always = ir_bool(b, true);
  d->is_reversed = d->is_backward ? always : NO_TILE;
  IR_IF(b, linear_has_vanished(d, zero, scan_block(whole, block)), NULL, 0) {
    Val state = linear_initial_state(d, block, always), last = ir_plus(b, d->token_count, -1);
    IR_SCOPE(b, loop, ir_for_begin(b, zero, d->token_count, CHANGING(&state))) {
      state = d->is_backward ? undo_token(d, block, state, ir_sub(b, last, loop.index))
                             : take_token(d, state, load_token(d, block, loop.index));
    }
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
    if (linear_may_vanish(d)) {
      Val next = ir_plus(b, index, 1);
      first = ir_select(b, linear_has_vanished(d, next, scan_block(whole, block)), zero, first);
    }
    IR_SCOPE(b, loop, ir_for_begin(b, first, offset, CHANGING(&state)))
    state = take_token(d, state, load_token(d, block, loop.index));
  }
  linear_store_checkpoint(d, block, state, index, is_reached);
}
