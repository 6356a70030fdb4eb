/* The last kernels on the way back: the sums over a group's heads and over all tokens, each in a fixed order. */
#include "compiler/algorithms/linear/linear.h"

enum { WAVES = 4 };

/* ---- dq and dk ---- */

static Val through_norm(const Linear *d, Val rows, Val gradient) {
  Builder *b = d->b;
  Val factors = linear_norm_factors(d, linear_dots(b, rows, rows, NO_TILE));
  rows = linear_times(b, rows, factors);
  Val along = MAP(b, ir_negate(b, x[0]), linear_dots(b, rows, gradient, NO_TILE));
  return MAP(b, ir_mul(b, ir_fma(b, x[1], x[2], x[0]), x[3]), gradient, rows, along, factors);
}

/* Here `d->head` is a key head. */
static Linear member_of(const Linear *d, Val index) {
  Builder *b = d->b;
  Linear member = *d;
  member.head = has(d->op, "tiled") ? ir_add(b, d->head, ir_mul(b, index, t_param(b, b->i32, d->heads)))
                                    : ir_add(b, ir_times(b, d->head, int_attribute(d->op, "group")), index);
  return member;
}

/* Each member of the group has one term, and a second if any of them has low halves. */
static Val term_count(const Linear *d, ChunkItem item) {
  Builder *b = d->b;
  Val group = ir_i32(b, int_attribute(d->op, "group")), has_low = ir_bool(b, false);
  if (!linear_has_low_key_gradients(d))
    return group;
  IR_SCOPE(b, loop, ir_for_begin(b, ir_i32(b, 0), group, CHANGING(&has_low))) {
    Linear member = member_of(d, loop.index);
    has_low = ir_or(b, has_low, linear_is_aligned(&member, item.index));
  }
  return ir_select(b, has_low, ir_times(b, group, 2), group);
}

/* A low half that is not there is taken from the zeros beyond the chunk's rows. */
static Val load_term(const Linear *d, ChunkItem item, int part, Val term) {
  Builder *b = d->b;
  int size = d->schedule.keys, parts = linear_has_low_key_gradients(d) ? KEY_GRADIENT_PARTS : LOW_HALVES;
  Val group = ir_i32(b, int_attribute(d->op, "group")), row = ir_i32(b, part * size);
  Linear member = member_of(d, ir_rem(b, term, group));
  if (linear_has_low_key_gradients(d)) {
    IR_IF(b, ir_compare(b, term, CMP_GE, group), CHANGING(&row)) {
      Val is_there = linear_is_aligned(&member, item.index);
      row = ir_select(b, is_there, ir_i32(b, (LOW_HALVES + part) * size), ir_i32(b, parts * size));
    }
  }
  return t_load(b, linear_chunk_view(&member, d->key_gradients, item.index, 0, parts * size), row, size, d->key_size);
}

static void finish_rows(const Linear *d, ChunkItem item, Role role, Val terms) {
  Builder *b = d->b;
  int size = d->schedule.keys;
  Val rows = has(d->op, "l2norm")
                 ? t_load(b, linear_token_view(d, linear_input(d, role), d->head), item.first, size, d->key_size)
                 : NO_TILE;
  Val sum = t_fill(b, ir_f32(b, 0), size, d->key_size);
  IR_SCOPE(b, loop, ir_for_begin(b, ir_i32(b, 0), terms, CHANGING(&sum)))
  sum = linear_plus(b, sum, t_widen(b, load_term(d, item, role == ROLE_K ? DK_PART : DQ_PART, loop.index)));
  if (rows.ptr)
    sum = through_norm(d, t_widen(b, rows), sum);
  Val tensor = linear_gradient(d, role), rounded = linear_round(d, sum, tensor);
  t_store(b, linear_token_view(d, tensor, d->head), item.first, rounded);
}

static void sum_key_gradients(Linear d) {
  enum { WAVE_ELEMENTS = 1024, MOST_WAVES = 8 };
  Builder *b = d.b;
  int waves = d.schedule.keys * d.key_size / WAVE_ELEMENTS;
  d.heads = f_size(b, tensor_name(b, input_of(d.op, ROLE_K)), HEAD_AXIS);
  waves = waves < WAVES ? WAVES : waves < MOST_WAVES ? waves : MOST_WAVES;
  ChunkItem item = linear_begin_chunks(&d, "gated_delta_key_sums", &(Schedule){.waves = waves});
  IR_IF(b, ir_and(b, item.exists, ir_not(b, d.is_faulty)), NULL, 0) {
    Val terms = term_count(&d, item);
    finish_rows(&d, item, ROLE_Q, terms);
    finish_rows(&d, item, ROLE_K, terms);
  }
}

/* ---- dA_log and ddt_bias ---- */

static void sum_parameter(const Linear *d, Role role, int which) {
  Builder *b = d->b;
  int gates = d->has_channel_gates ? d->key_size : 1, rows = d->has_channel_gates ? 32 : 256;
  Val zero = ir_i32(b, 0), chunks = t_param(b, b->i32, d->chunks);
  Val view = t_view(b, linear_open(d, d->gate_sums), LIST(Val, d->head, ir_i32(b, which), zero, zero), 2, chunks);
  Val sums = t_fill(b, ir_f32(b, 0), rows, gates);
  IR_SCOPE(b, loop, ir_strided_for_begin(b, zero, chunks, ir_i32(b, rows), CHANGING(&sums)))
  sums = linear_plus(b, sums, t_load(b, view, loop.index, rows, gates));
  Val tensor = linear_gradient(d, role);
  if (rank_of(tensor) == 2) {
    sums = linear_round(d, t_sum_rows(b, sums, WAVES), tensor);
    t_scatter(b, tensor, LIST(Val, d->head, t_iota(b, 1, gates)), 1, sums);
    return;
  }
  sums = t_reduce_column(b, "sum", t_reduce(b, "sum", sums, 1, NO_TILE));
  t_scatter(b, tensor, LIST(Val, d->head), 1, linear_round(d, sums, tensor));
}

static void sum_gate_gradients(Linear d) {
  linear_begin(&d, "gated_delta_gate_sums", &(Schedule){.waves = WAVES}, f_int(d.b, 1), f_int(d.b, 1));
  if (linear_has(&d, ROLE_A_LOG))
    sum_parameter(&d, ROLE_A_LOG, 0);
  if (linear_has(&d, ROLE_DT_BIAS))
    sum_parameter(&d, ROLE_DT_BIAS, 1);
}

/* ---- Tokens outside the sequences ---- */

static void fill_rows(const Linear *d, Role role, Val head, Val first, Val value, int columns) {
  Val tensor = linear_gradient(d, role), view = linear_token_view(d, tensor, head);
  t_store(d->b, view, first, linear_round(d, t_fill(d->b, value, d->schedule.keys, columns), tensor));
}

static void fill_gradients(const Linear *d, Val block, Val first, Val value) {
  Builder *b = d->b;
  Patch patch = {.first = first, .count = d->schedule.keys, .block = block, .columns = d->key_size};
  fill_rows(d, ROLE_V, d->head, first, value, d->value_size);
  linear_store_per_token(d, ROLE_G, patch, t_fill(b, value, patch.count, d->has_channel_gates ? d->key_size : 1));
  if (linear_has(d, ROLE_BETA))
    linear_store_per_token(d, ROLE_BETA, patch, t_fill(b, value, patch.count, 1));
  Formula key_heads = f_size(b, tensor_name(b, input_of(d->op, ROLE_K)), HEAD_AXIS);
  IR_IF(b, ir_compare(b, d->head, CMP_LT, t_param(b, b->i32, key_heads)), NULL, 0) {
    fill_rows(d, ROLE_Q, d->head, first, value, d->key_size);
    fill_rows(d, ROLE_K, d->head, first, value, d->key_size);
  }
}

static void clear_gradients(Linear d) {
  Builder *b = d.b;
  linear_begin(&d, "gated_delta_clear", &(Schedule){.waves = WAVES}, f_int(b, 1), linear_sequence_items(&d));
  linear_find_tokens(&d, t_work(b, 2));
  linear_clear_unused(&d, ir_i32(b, 0), ir_not(b, d.is_faulty), fill_gradients);
}

void linear_finish_gradients(const Linear *whole) {
  if (whole->key_gradients.rank)
    sum_key_gradients(*whole);
  if (whole->gate_sums.rank)
    sum_gate_gradients(*whole);
  if (whole->is_packed)
    clear_gradients(*whole);
}
