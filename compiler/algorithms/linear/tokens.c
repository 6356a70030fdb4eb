/* One token of the recurrence, forward and back. */
#include "compiler/algorithms/linear/tokens.h"

#include <math.h>

Val token_row(Builder *b, Val view, Val token, int columns) { return t_widen(b, t_load(b, view, token, 1, columns)); }

static Val normalised(const Linear *d, Val tile, Val row) {
  return has(d->op, "l2norm") ? linear_times(d->b, tile, linear_norm_factors(d, linear_dots(d->b, row, row, NO_TILE)))
                              : tile;
}

Val token_key(const Linear *d, Role role, Val token) {
  Val row = token_row(d->b, linear_key_view(d, role), token, d->key_size);
  return normalised(d, row, row);
}

Val token_channels(const Linear *d, Role role, Patch patch) {
  Builder *b = d->b;
  Val tensor = linear_input(d, role), whole = token_row(b, linear_key_view(d, role), patch.first, d->key_size);
  Val view = linear_channel_view(d, tensor, linear_key_head(d), patch.block, patch.columns);
  return normalised(d, t_transpose(b, token_row(b, view, patch.first, patch.columns)), whole);
}

Val token_values(const Linear *d, Role role, Val block, Val token) {
  Val view = linear_value_view(d, linear_input(d, role), block);
  return t_transpose(d->b, token_row(d->b, view, token, d->schedule.rows));
}

Val token_enters_chunk(const Linear *d, Val token, int direction) {
  Builder *b = d->b;
  Val phase = ir_take_digit(b, &token, ir_i32(b, d->schedule.keys));
  return ir_compare(b, phase, CMP_EQ, ir_i32(b, direction > 0 ? 0 : d->schedule.keys - 1));
}

Val token_prefetch_chunk(const Linear *d, Val token, int direction) {
  Builder *b = d->b;
  int size = d->schedule.keys;
  Val chunk = ir_plus(b, ir_div(b, token, ir_i32(b, size)), direction), zero = ir_i32(b, 0);
  chunk = ir_clamp(b, chunk, zero, ir_plus(b, linear_chunk_count(d, d->token_count), -1));
  linear_prefetch(d, ir_times(b, chunk, size), size, LIST(Role, ROLE_Q, ROLE_K, ROLE_V, ROLE_G, ROLE_BETA, ROLE_DOUT));
  return chunk;
}

void token_look_ahead(const Linear *d, Val token, int direction) {
  IR_IF(d->b, token_enters_chunk(d, token, direction), NULL, 0)
    token_prefetch_chunk(d, token, direction);
}

typedef struct {
  Val k, beta, decay;
} Token;

static Token load_token(const Linear *d, Val index) {
  Patch patch = {.first = index, .count = 1, .block = ir_i32(d->b, 0), .columns = d->key_size};
  Token token;
  token.k = token_key(d, ROLE_K, index);
  token.beta = linear_strengths(d, patch);
  token.decay = MAP(d->b, ir_exp2(d->b, x[0]), linear_decays(d, patch));
  return token;
}

Val take_token(const Linear *d, Val block, Val token, Val *state) {
  Builder *b = d->b;
  Val residual = token_values(d, ROLE_V, block, token);
  Token t = load_token(d, token);
  *state = linear_times(b, *state, t.decay);
  if (d->has_delta)
    residual = MAP(b, ir_sub(b, x[1], x[0]), linear_dots(b, *state, t.k, NO_TILE), residual);
  *state = linear_add_product(b, *state, linear_times(b, residual, t.beta), t.k);
  return residual;
}

void decode_token(const Linear *d, Val block, Val token, Val row, Val *state) {
  Builder *b = d->b;
  Val q = token_key(d, ROLE_Q, token);
  take_token(d, block, token, state);
  Val seen = linear_dots(b, *state, q, NO_TILE), is_lost = linear_store_token_state(d, block, *state, token);
  seen = t_scaled(b, seen, ir_select(b, is_lost, ir_f32(b, NAN), linear_scalar(d, ROLE_SCALE)));
  Val out = linear_value_view(d, linear_output(d, LINEAR_OUT), block);
  t_store(b, out, row, t_transpose(b, linear_round(d, seen, out)));
}

Val undo_token(const Linear *d, Val block, Val token, Val *gradient) {
  Builder *b = d->b;
  Token t = load_token(d, token);
  if (linear_has(d, ROLE_DOUT)) {
    Val dout = token_values(d, ROLE_DOUT, block, token);
    dout = t_scaled(b, dout, linear_scalar(d, ROLE_SCALE));
    *gradient = linear_add_product(b, *gradient, dout, token_key(d, ROLE_Q, token));
  }
  Val found = linear_dots(b, *gradient, t.k, NO_TILE);
  if (d->has_delta)
    *gradient = linear_add_product(b, *gradient, linear_negated(b, linear_times(b, found, t.beta)), t.k);
  *gradient = linear_times(b, *gradient, t.decay);
  return found;
}
