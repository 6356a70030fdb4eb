/* The stretches of a sequence whose gradients are taken again, for one key head. No two share a chunk. */
#include "compiler/algorithms/linear/cancelling.h"

#define FIELDS(w) &(w).chunks.first, &(w).chunks.end, &(w).tokens.first, &(w).tokens.end

/* The recurrence starts from zero wherever the gates leave nothing of the state or of its gradient. */
static Window window_around(const Linear *d, Span chunks) {
  Builder *b = d->b;
  Window window = {chunks, chunks};
  Val first_chunk = linear_first_chunk(d, d->sequence),
      after = ir_sub(b, linear_chunk_count(d, d->token_count), chunks.end);
  Val earlier = ir_plus(b, ir_add(b, first_chunk, chunks.first), -1), later = ir_add(b, first_chunk, chunks.end);
  Val back = ir_i32(b, -1), forth = ir_i32(b, 1), erasing = ir_f32(b, ERASING_DECAY);
  Span *reach = &window.tokens;
    MEMBERS(d, CHANGING(&reach->first, &reach->end)) {
      Linear member = linear_member(d, members.index);
      reach->first =
          ir_min(b, reach->first, ir_sub(b, chunks.first, linear_memory(&member, earlier, back, chunks.first, erasing)));
      reach->end = ir_max(b, reach->end, ir_add(b, chunks.end, linear_memory(&member, later, forth, after, erasing)));
    }
  reach->first = ir_times(b, reach->first, d->schedule.keys);
  reach->end = ir_min(b, ir_times(b, reach->end, d->schedule.keys), d->token_count);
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

/* A token's doubt also concerns the gates after it, and so the next chunk. Windows that overlap become one, and a last
 * round of the loop closes the one that is still open. */
void linear_find_windows(const Linear *d, WindowTaker *take) {
  Builder *b = d->b;
  Cancelled found = linear_find_cancelled(d);
  Val zero = ir_i32(b, 0), count = zero, chunks = linear_chunk_count(d, d->token_count), first = found.chunks.first;
  Val last = ir_select(b, found.is_whole, ir_i32(b, 1), found.chunks.end);
  Val has_any = ir_compare(b, first, CMP_LT, found.chunks.end);
  has_any = ir_and(b, has_any, ir_not(b, d->is_faulty));
  Window open = {{zero, zero}, {zero, zero}};
  IR_IF(b, has_any, CHANGING(&count))
    IR_SCOPE(b, loop, ir_for_begin(b, first, ir_plus(b, last, 1), CHANGING(&count, FIELDS(open)))) {
      Val is_last = ir_compare(b, loop.index, CMP_EQ, last), is_wanted = ir_or(b, is_last, found.is_whole);
      IR_IF(b, ir_or(b, is_wanted, linear_has_cancelled_token(d, &found, loop.index)), CHANGING(&count, FIELDS(open))) {
        Val end = ir_select(b, found.is_whole, chunks, ir_min(b, ir_plus(b, loop.index, 2), chunks));
        Window next = window_around(d, (Span){loop.index, end});
        Val is_apart = ir_or(b, is_last, ir_compare(b, next.tokens.first, CMP_GE, open.tokens.end));
        IR_IF(b, ir_and(b, is_apart, ir_compare(b, loop.index, CMP_GT, first)), CHANGING(&count)) {
          store_window(d, count, open);
          take(d, open);
          count = ir_plus(b, count, 1);
        }
        next.chunks.first = ir_select(b, is_apart, next.chunks.first, open.chunks.first);
        next.tokens.first = ir_select(b, is_apart, next.tokens.first, open.tokens.first);
        open = next;
      }
    }
  t_scatter(b, linear_open(d, d->window_counts), LIST(Val, d->sequence, d->head), 1, t_fill(b, count, 1, 1));
}
