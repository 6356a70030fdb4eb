/* The states that the scan leaves for each chunk's gradients.
 *
 * Those read a block of channels at a time. If a block's rows are narrower than a cache line, each line would be read
 * twice, so the blocks are stored apart. Not so where a copy engine stores the state, since that needs its rows whole.
 */
#include "compiler/algorithms/linear/chunk.h"

/* Without the delta term, the means of keys and values pile up in the state. A norm after the layer leaves dout no part
 * along that pile, so dq needs more of the state than 16 bits. */
static Type element_for(const Linear *d) { return linear_is_scaled(d) || !d->has_delta ? d->b->f32 : d->type; }

static bool is_in_blocks(const Linear *d) {
  enum { CACHE_LINE = 128 };
  return d->schedule.channels * bytes_of(element_for(d)) < CACHE_LINE && !chunk_multiplies_slots(d);
}

Temporary linear_reserve_snapshots(const Linear *d) {
  int rows = 2 * d->value_size, width = d->schedule.channels;
  return is_in_blocks(d) ? linear_per_chunk(d, element_for(d), d->key_size / width, rows * width)
                         : linear_per_chunk(d, element_for(d), rows, d->key_size);
}

void linear_keep_snapshot(const Linear *d, Val chunk, Val block, Val state, Val rounded) {
  Builder *b = d->b;
  state = same_type(element_for(d), b->f32) ? state : rounded;
  int rows = d->schedule.rows;
  block = ir_add(b, block, ir_select(b, d->is_reversed, ir_i32(b, d->value_size / rows), ir_i32(b, 0)));
  if (is_in_blocks(d)) {
    state = t_blocks(b, state, d->schedule.channels);
    t_store(b, linear_chunk_block(d, d->snapshots, chunk, block, columns_of(state)), ir_i32(b, 0), state);
    return;
  }
  Val view = linear_chunk_view(d, d->snapshots, chunk, 0, 2 * d->value_size);
  t_store(b, view, ir_times(b, block, rows), state);
}

static Val channel_view(const Linear *d, Val chunk, Val block) {
  Builder *b = d->b;
  if (!is_in_blocks(d))
    return linear_chunk_block(d, d->snapshots, chunk, block, d->schedule.channels);
  Val tensor = t_split_columns(b, linear_open(d, d->snapshots), d->schedule.channels), zero = ir_i32(b, 0);
  return t_view(b, tensor, LIST(Val, chunk, d->head, block, zero, zero), 3, ir_i32(b, 2 * d->value_size));
}

void linear_prefetch_snapshots(const Linear *d, Val chunk) {
  int rows = 2 * d->value_size;
  Val zero = ir_i32(d->b, 0);
  if (!is_in_blocks(d))
    t_prefetch(d->b, linear_chunk_view(d, d->snapshots, chunk, 0, rows), zero, rows);
}

Val linear_load_snapshot(const Linear *d, Val chunk, Val block, bool is_gradient) {
  Val view = channel_view(d, chunk, block), first = ir_i32(d->b, is_gradient ? d->value_size : 0);
  return t_load(d->b, view, first, d->value_size, d->schedule.channels);
}
