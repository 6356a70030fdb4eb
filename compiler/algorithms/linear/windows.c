/* The stretches of a sequence whose gradients are taken again, for one key head. No two share a token. */
#include "compiler/algorithms/linear/cancelling.h"

#include "compiler/ir/functions.h"

#define FIELDS(w) &(w).chunks.first, &(w).chunks.end, &(w).tokens.first, &(w).tokens.end

/* How many of a chunk's tokens, from its first on or from its last back, it takes to forget a state. Any growth that
 * the chunk allows is taken to come among them. */
static Val tokens_to_forget(const Linear *d, Val chunk, int step) {
  Builder *b = d->b;
  int size = d->schedule.keys;
  Val logs = t_scaled(b, linear_load_squares(d, chunk, KEPT_LOGS), ir_f32(b, 0.5));
  Val total = ir_scaled(b, linear_last_square(d, chunk, KEPT_LOGS), 0.5);
  Val growth = ir_sub(b, linear_retention(d, chunk), total), least = ir_sub(b, ir_f32(b, FORGETTING_DECAY), growth);
  logs = step > 0 ? logs : MAP(b, ir_sub(b, total, x[0]), logs);
  Val one = ir_f32(b, 1),
      remembered = MAP(b, ir_select(b, ir_compare(b, x[0], CMP_LE, least), ir_f32(b, 0), one), logs);
  Val count = ir_to_i32(b, t_extract(b, t_reduce_column(b, "sum", remembered)));
  return ir_min(b, ir_plus(b, count, 1), ir_i32(b, size));
}

/* The tokens that it takes in the `most` chunks from the sequence's `chunk` on, for all of the group's heads. */
static Val memory(const Linear *d, Val chunk, int step, Val most) {
  Builder *b = d->b;
  Val longest = ir_i32(b, 0), direction = ir_i32(b, step), decay = ir_f32(b, FORGETTING_DECAY);
  chunk = ir_add(b, chunk, linear_first_chunk(d, d->sequence));
  MEMBERS(d, CHANGING(&longest)) {
    Linear member = linear_member(d, members.index);
    Val chunks = linear_memory(&member, chunk, direction, most, decay), tokens = ir_times(b, chunks, d->schedule.keys);
    IR_IF(b, ir_compare(b, chunks, CMP_EQ, ir_i32(b, 1)), CHANGING(&tokens))
      tokens = tokens_to_forget(&member, chunk, step);
    longest = ir_max(b, longest, tokens);
  }
  return longest;
}

/* The recurrence starts from zero wherever the gates leave nothing of the state or of its gradient. */
static Window window_around(const Linear *d, Span chunks) {
  Builder *b = d->b;
  int size = d->schedule.keys;
  Val before = memory(d, ir_plus(b, chunks.first, -1), -1, chunks.first);
  Val after = memory(d, chunks.end, 1, ir_sub(b, linear_chunk_count(d, d->token_count), chunks.end));
  Window window = {chunks};
  window.tokens.first = ir_sub(b, ir_times(b, chunks.first, size), before);
  window.tokens.end = ir_min(b, ir_add(b, ir_times(b, chunks.end, size), after), d->token_count);
  return window;
}

static void store_window(const Linear *d, Val index, Window window) {
  Builder *b = d->b;
  Val tensor = linear_open(d, d->windows), *fields[] = {FIELDS(window)};
  index = ir_add(b, index, linear_first_chunk(d, d->sequence));
  for (int i = 0; i < COUNT(fields); i++) {
    Val place[] = {index, d->head, ir_i32(b, i)};
    t_scatter(b, tensor, place, COUNT(place), 1, t_fill(b, *fields[i], 1, 1));
  }
}

Window linear_load_window(const Linear *d, Val index) {
  Window window;
  Val tensor = linear_open(d, d->windows), *fields[] = {FIELDS(window)};
  index = ir_add(d->b, index, linear_first_chunk(d, d->sequence));
  for (int i = 0; i < COUNT(fields); i++)
    *fields[i] = t_element(d->b, tensor, LIST(Val, index, d->head, ir_i32(d->b, i)));
  return window;
}

Val linear_window_count(const Linear *d) {
  return t_element(d->b, linear_open(d, d->window_counts), LIST(Val, d->sequence, d->head));
}

/* A window that overlaps the last one takes its place, with its start. */
static void add_window(const Linear *d, Window window, Window *last, Val *count) {
  Builder *b = d->b;
  Val is_apart = ir_compare(b, window.tokens.first, CMP_GE, last->tokens.end);
  window.chunks.first = ir_select(b, is_apart, window.chunks.first, last->chunks.first);
  window.tokens.first = ir_select(b, is_apart, window.tokens.first, last->tokens.first);
  *count = ir_select(b, is_apart, ir_plus(b, *count, 1), *count);
  store_window(d, ir_plus(b, *count, -1), window);
  *last = window;
}

void linear_find_windows(const Linear *whole) {
  Linear keys = linear_by_key_heads(whole), *d = &keys;
  Builder *b = d->b;
  linear_begin(d, "gated_delta_windows", &(Schedule){.waves = 8}, f_int(b, 1), d->sequences);
  linear_find_tokens(d, t_work(b, 2));
  Cancelled found = linear_find_cancelled(d);
  Val zero = ir_i32(b, 0), count = zero, chunks = linear_chunk_count(d, d->token_count), next = found.first;
  Window last = {{zero, zero}, {zero, zero}};
  IR_SCOPE(b, loop,
           ir_for_begin(b, next, ir_select(b, d->is_faulty, zero, chunks), CHANGING(&count, &next, FIELDS(last))))
  IR_IF(b, ir_compare(b, loop.index, CMP_EQ, next), CHANGING(&count, &next, FIELDS(last))) {
    Val end = ir_select(b, found.is_whole, chunks, ir_plus(b, next, 1));
    add_window(d, window_around(d, (Span){next, end}), &last, &count);
    next = linear_next_cancelled(d, found.means, end);
  }
  Val counts = linear_open(d, d->window_counts);
  t_scatter(b, counts, LIST(Val, d->sequence, d->head), 1, t_fill(b, count, 1, 1));
}
