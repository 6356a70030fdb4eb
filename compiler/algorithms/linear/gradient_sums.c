/* The last kernels on the way back: the sums over a group's heads and over all tokens, each in a fixed order. */
#include "compiler/algorithms/linear/cancelling.h"

enum { WAVES = 4 };

/* ---- dq and dk ---- */

/* It removes the gradient's part along each row, which can be nearly all. */
static Val through_norm(const Linear *d, Val rows, Val gradient, Val *terms) {
  Builder *b = d->b;
  Val factors = linear_norm_factors(d, linear_dots(b, rows, rows, NO_TILE));
  rows = linear_times(b, rows, factors);
  *terms = d->is_retaking ? NO_TILE : linear_times(b, linear_magnitudes(b, gradient, NO_TILE), factors);
  Val along = MAP(b, ir_negate(b, x[0]), linear_dots(b, rows, gradient, NO_TILE));
  return MAP(b, ir_mul(b, ir_fma(b, x[1], x[2], x[0]), x[3]), gradient, rows, along, factors);
}

static Val has_low_halves(const Linear *d, Val chunk) {
  Builder *b = d->b;
  Val any = ir_bool(b, false);
  if (!linear_has_low_key_gradients(d))
    return any;
  MEMBERS(d, CHANGING(&any)) {
    Linear member = linear_member(d, members.index);
    any = ir_or(b, any, linear_is_aligned(&member, chunk));
  }
  return any;
}

/* A low half that is not there is taken from the zeros beyond the chunk's rows. */
static Val load_term(const Linear *d, Val chunk, int part, Val term) {
  Builder *b = d->b;
  int size = d->schedule.keys, parts = linear_has_low_key_gradients(d) ? KEY_GRADIENT_PARTS : LOW_HALVES;
  Val group = ir_i32(b, int_attribute(d->op, "group")), row = ir_i32(b, part * size);
  Linear member = linear_member(d, ir_rem(b, term, group));
  if (linear_has_low_key_gradients(d)) {
    IR_IF(b, ir_compare(b, term, CMP_GE, group), CHANGING(&row)) {
      Val is_there = linear_is_aligned(&member, chunk);
      row = ir_select(b, is_there, ir_i32(b, (LOW_HALVES + part) * size), ir_i32(b, parts * size));
    }
  }
  return t_load(b, linear_chunk_view(&member, d->key_gradients, chunk, 0, parts * size), row, size, d->key_size);
}

/* Each member of the group has one term, and a second if any of them has low halves. */
static Sizes finish_rows(const Linear *d, Val chunk, Val first, Role role, Val has_low) {
  Builder *b = d->b;
  int size = d->schedule.keys, group = int_attribute(d->op, "group");
  Val rows = has(d->op, "l2norm")
                 ? t_load(b, linear_token_view(d, linear_input(d, role), d->head), first, size, d->key_size)
                 : NO_TILE;
  Val sum = t_fill(b, ir_f32(b, 0), size, d->key_size), terms = NO_TILE;
  Val count = ir_select(b, has_low, ir_i32(b, 2 * group), ir_i32(b, group));
  IR_SCOPE(b, loop, ir_for_begin(b, ir_i32(b, 0), count, CHANGING(&sum)))
  sum = linear_plus(b, sum, t_widen(b, load_term(d, chunk, role == ROLE_K ? DK_PART : DQ_PART, loop.index)));
  if (rows.ptr)
    sum = through_norm(d, t_widen(b, rows), sum, &terms);
  Val tensor = linear_gradient(d, role), rounded = linear_round(d, sum, tensor);
  t_store(b, linear_token_view(d, tensor, d->head), first, rounded);
  return d->is_retaking ? (Sizes){0} : linear_share_sizes(b, (Sizes){sum, terms});
}

void linear_finish_keys(const Linear *d, ChunkItem item) {
  Val has_low = has_low_halves(d, item.index);
  GroupSquares group = d->is_retaking ? (GroupSquares){0} : linear_group_squares(d, item.index);
  Sizes sizes[2] = {0};
  for (int i = 0; i < COUNT(sizes); i++)
    sizes[i] = finish_rows(d, item.index, item.first, i ? ROLE_K : ROLE_Q, has_low);
  if (!d->is_retaking)
    linear_measure_keys(d, item.index, group, sizes, has_low);
}

void linear_sum_key_gradients(const Linear *whole) {
  enum { WAVE_ELEMENTS = 1024, MOST_WAVES = 8 };
  Linear d = linear_by_key_heads(whole);
  Builder *b = d.b;
  int waves = d.schedule.keys * d.key_size / WAVE_ELEMENTS;
  waves = waves < WAVES ? WAVES : waves < MOST_WAVES ? waves : MOST_WAVES;
  Schedule schedule = {.waves = waves, .resident = d.key_size > 128 ? 0 : 3};
  ChunkItem item = linear_begin_chunks(&d, "gated_delta_key_sums", &schedule);
  IR_IF(b, ir_and(b, item.exists, ir_not(b, d.is_faulty)), NULL, 0)
    linear_finish_keys(&d, item);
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
  if (whole->gate_sums.rank)
    sum_gate_gradients(*whole);
  if (whole->is_packed)
    clear_gradients(*whole);
}
