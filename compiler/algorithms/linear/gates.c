/* g and beta through their fused activations, forward and back, and the norm of q and k. */
#include "compiler/algorithms/linear/linear.h"

#include "compiler/ir/functions.h"

#include <math.h>

/* ---- Tensors ---- */

static Val gather_tokens(const Linear *d, Val tensor, Val tokens) {
  Builder *b = d->b;
  Val rows = MAP(b, ir_add(b, d->first_token, x[0]), tokens);
  return t_gather(b, tensor, LIST(Val, d->batch, rows, d->head), 1);
}

Val linear_per_token(const Linear *d, Role role, Val tokens) {
  return t_widen(d->b, gather_tokens(d, linear_input(d, role), tokens));
}

static Val tokens_of(const Linear *d, Patch patch) { return indices_from(d->b, patch.first, patch.count, 1); }
static bool is_by_channel(const Linear *d, Role role) { return role == ROLE_G && d->has_channel_gates; }

static Val within_sequence(const Linear *d, Val values, Patch patch) {
  Builder *b = d->b;
  return MAP(b, ir_keep_if(b, ir_compare(b, x[1], CMP_LT, d->token_count), x[0]), values, tokens_of(d, patch));
}

static Val load_from(const Linear *d, Val tensor, Patch patch) {
  if (rank_of(tensor) == HEAD_AXIS + 1)
    return gather_tokens(d, tensor, tokens_of(d, patch));
  Val view = linear_channel_view(d, tensor, d->head, patch.block, patch.columns);
  return t_load(d->b, view, patch.first, patch.count, patch.columns);
}

static Val load_patch(const Linear *d, Role role, Patch patch) {
  return t_widen(d->b, load_from(d, linear_input(d, role), patch));
}

Val linear_load_per_token(const Linear *d, Role role, Patch patch) {
  return within_sequence(d, t_widen(d->b, load_from(d, linear_gradient(d, role), patch)), patch);
}

void linear_store_per_token(const Linear *d, Role role, Patch patch, Val tile) {
  Builder *b = d->b;
  Val tensor = linear_gradient(d, role);
  tile = linear_round(d, tile, tensor);
  if (is_by_channel(d, role)) {
    t_store(b, linear_channel_view(d, tensor, d->head, patch.block, patch.columns), patch.first, tile);
    return;
  }
  Val rows = t_offset_below(b, tokens_of(d, patch), d->token_count, d->first_token);
  t_scatter(b, tensor, LIST(Val, d->batch, rows, d->head), 1, tile);
}

/* The head's element of A_log or dt_bias, or its row of them. */
static Val parameter(const Linear *d, Role role, Patch patch) {
  enum { LONGEST_RUN = 8 };
  Builder *b = d->b;
  Val tensor = linear_input(d, role);
  if (rank_of(tensor) == 1)
    return t_widen(b, t_gather(b, tensor, LIST(Val, t_fill(b, d->head, 1, 1)), 1));
  Val channels = indices_from(b, ir_times(b, patch.block, patch.columns), 1, patch.columns);
  return t_widen(b, t_gather(b, tensor, LIST(Val, d->head, channels), LONGEST_RUN));
}

/* ---- Decays ---- */

static Val exponential(Builder *b, Val x) { return ir_exp2(b, ir_mul(b, x, ir_f32(b, M_LOG2E))); }

/* log(1 + e^x) in log2 units. Adding 1 would round a small e^-|x| away, so that case takes the series. */
static Val softplus_log2(Builder *b, Val x) {
  Val small = exponential(b, ir_negate(b, VAL(b, "math.absf", b->f32, IN(x))));
  Val series = ir_mul(b, small, ir_fma(b, small, ir_f32(b, -M_LOG2E / 2), ir_f32(b, M_LOG2E)));
  Val is_small = ir_compare(b, small, CMP_LT, ir_f32(b, 0x1p-8));
  Val rest = ir_select(b, is_small, series, ir_log2(b, ir_add(b, small, ir_f32(b, 1))));
  return ir_fma(b, ir_max(b, x, ir_f32(b, 0)), ir_f32(b, M_LOG2E), rest);
}

static Val sigmoid(Builder *b, Val x) { return ir_activate(b, "sigmoid", x); }

/* 1 - sigmoid would cancel where the sigmoid is near 1. */
static Val sigmoid_slope(Builder *b, Val x) {
  Val small = sigmoid(b, ir_negate(b, ir_abs(b, x)));
  return ir_fma(b, ir_negate(b, small), small, small);
}

Patch linear_with_gates(const Linear *d, Patch patch) {
  patch.gates = load_from(d, linear_input(d, ROLE_G), patch);
  return patch;
}

static Val biased_gates(const Linear *d, Patch patch) {
  Val g = patch.gates.ptr ? t_widen(d->b, patch.gates) : load_patch(d, ROLE_G, patch);
  return linear_has(d, ROLE_DT_BIAS) ? MAP(d->b, ir_add(d->b, x[0], x[1]), g, parameter(d, ROLE_DT_BIAS, patch)) : g;
}

/* exp(A_log), or null. */
static Val rate_of(const Linear *d, Patch patch) {
  return linear_has(d, ROLE_A_LOG) ? MAP(d->b, exponential(d->b, x[0]), parameter(d, ROLE_A_LOG, patch)) : NO_TILE;
}

Val linear_decays(const Linear *d, Patch patch) {
  Builder *b = d->b;
  Val g = biased_gates(d, patch), rate = rate_of(d, patch);
  if (linear_has(d, ROLE_GATE_FLOOR)) {
    Val floor = ir_scaled(b, linear_scalar(d, ROLE_GATE_FLOOR), M_LOG2E);
    g = MAP(b, ir_mul(b, floor, sigmoid(b, x[0])), linear_times(b, g, rate));
  } else if (rate.ptr) {
    g = MAP(b, ir_mul(b, softplus_log2(b, x[0]), x[1]), g, MAP(b, ir_negate(b, x[0]), rate));
  } else {
    g = MAP(b, ir_scaled(b, x[0], M_LOG2E), g);
  }
  return within_sequence(d, g, patch);
}

Val linear_finish_decay(const Linear *d, Patch patch, Val tile) {
  Builder *b = d->b;
  Val floor = ir_f32(b, ERASING_DECAY), zero = ir_f32(b, 0);
  return linear_times(b, tile, MAP(b, ir_exp2(b, ir_min(b, ir_sub(b, x[0], floor), zero)), linear_decays(d, patch)));
}

void linear_store_gate_sum(const Linear *d, Val chunk, int which, Val first_gate, Val row) {
  Builder *b = d->b;
  Val place[] = {d->head, ir_i32(b, which), chunk, indices_from(b, first_gate, 1, columns_of(row))};
  t_scatter(b, linear_open(d, d->gate_sums), place, COUNT(place), 1, row);
}

bool linear_activates_gates(const Linear *d) { return linear_has(d, ROLE_GATE_FLOOR) || linear_has(d, ROLE_A_LOG); }

Val linear_differentiate_decays(const Linear *d, Val chunk, Patch patch, Val gradient, int waves) {
  Builder *b = d->b;
  struct {
    Val of_rate, of_bias;
  } terms = {.of_bias = within_sequence(d, gradient, patch)};
  if (linear_has(d, ROLE_GATE_FLOOR)) {
    Val g = biased_gates(d, patch), rate = rate_of(d, patch);
    g = within_sequence(d, linear_times(b, g, rate), patch);
    gradient = t_scaled(b, terms.of_bias, linear_scalar(d, ROLE_GATE_FLOOR));
    gradient = MAP(b, ir_mul(b, x[0], sigmoid_slope(b, x[1])), gradient, g);
    terms.of_rate = linear_times(b, gradient, g);
    terms.of_bias = linear_times(b, gradient, rate);
  } else if (linear_has(d, ROLE_A_LOG)) {
    Val g = within_sequence(d, biased_gates(d, patch), patch);
    gradient = linear_times(b, terms.of_bias, MAP(b, ir_negate(b, x[0]), rate_of(d, patch)));
    terms.of_rate = MAP(b, ir_mul(b, x[0], ir_scaled(b, softplus_log2(b, x[1]), M_LN2)), gradient, g);
    terms.of_bias = MAP(b, ir_mul(b, x[0], sigmoid(b, x[1])), gradient, g);
  }
  linear_store_per_token(d, ROLE_G, patch, terms.of_bias);
  Val first_gate = patch.block.ptr ? ir_times(b, patch.block, patch.columns) : ir_i32(b, 0);
  if (linear_has(d, ROLE_A_LOG))
    linear_store_gate_sum(d, chunk, 0, first_gate, t_sum_rows(b, terms.of_rate, waves));
  if (linear_has(d, ROLE_DT_BIAS))
    linear_store_gate_sum(d, chunk, 1, first_gate, t_sum_rows(b, terms.of_bias, waves));
  return terms.of_bias;
}

/* ---- Strengths ---- */

static int most_strength(const Linear *d) { return has(d->op, "beta_doubled") ? 2 : 1; }

Val linear_strengths(const Linear *d, Patch patch) {
  Builder *b = d->b;
  Val beta = linear_has(d, ROLE_BETA) ? load_patch(d, ROLE_BETA, patch) : t_fill(b, ir_f32(b, 1), patch.count, 1);
  if (has(d->op, "beta_sigmoid"))
    beta = MAP(b, ir_div(b, ir_f32(b, most_strength(d)), ir_sigmoid_divisor(b, x[0])), beta);
  return within_sequence(d, beta, patch);
}

Val linear_strength_slopes(const Linear *d, Patch patch) {
  Builder *b = d->b;
  if (!has(d->op, "beta_sigmoid"))
    return NO_TILE;
  return MAP(b, ir_scaled(b, sigmoid_slope(b, x[0]), most_strength(d)), load_patch(d, ROLE_BETA, patch));
}

void linear_differentiate_strengths(const Linear *d, Patch patch, Val gradient) {
  linear_store_per_token(d, ROLE_BETA, patch, linear_times(d->b, gradient, linear_strength_slopes(d, patch)));
}

/* ---- Norms ---- */

static Val inverse_norm(Builder *b, Val squares) {
  return ir_exp2(b, ir_mul(b, ir_log2(b, ir_add(b, squares, ir_f32(b, 1e-6))), ir_f32(b, -0.5)));
}

/* A row of zeros gets 0, where the formula's 1000 would take range from the other rows. */
static Val norm_factor(Builder *b, Val squares) {
  Val zero = ir_f32(b, 0), is_empty = ir_compare(b, squares, CMP_EQ, zero);
  return ir_select(b, is_empty, zero, inverse_norm(b, squares));
}

/* Only fp16 lacks that range, and the gradient of such a row needs the 1000. */
Val linear_norm_factors(const Linear *d, Val squares) {
  return MAP(d->b, (d->is_backward ? inverse_norm : norm_factor)(d->b, x[0]), squares);
}
