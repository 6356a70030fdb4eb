/* How a kernel that takes one chunk of one head is scheduled, and loads its inputs. */
#include "compiler/algorithms/linear/chunk.h"

#include "compiler/ir/functions.h"
#include "compiler/targets/target.h"

#define LEAST_STRENGTH 0x1p-40

Schedule chunk_schedule(const Linear *d, int resident) {
  Schedule schedule = d->kernel;
  int size = d->schedule.keys;
  schedule.waves = schedule.waves * size > d->schedule.rows ? schedule.waves * size / d->schedule.rows : 1;
  schedule.resident = resident;
  schedule.stage_count = 0;
  return schedule;
}

Patch chunk_patch(const Linear *d, ChunkItem item, Val block) {
  return (Patch){.first = item.first, .count = d->schedule.keys, .block = block, .columns = d->schedule.channels};
}

Scope chunk_blocks_begin(const Linear *d, Val **variables, int count) {
  return ir_for_begin(d->b, ir_i32(d->b, 0), ir_i32(d->b, d->key_size / d->schedule.channels), variables, count);
}

bool chunk_multiplies_slots(const Linear *d) {
  return reads_right_from_slot(mma_shape(d->b, target_of(d->b, d->module), &d->kernel));
}

Val chunk_load(const Linear *d, Role role, Patch patch) {
  Val tensor = linear_input(d, role),
      view = linear_channel_view(d, tensor, linear_key_head(d), patch.block, patch.columns);
  return t_load(d->b, view, patch.first, patch.count, patch.columns);
}

static Channels load_channels(const Linear *d, ChunkItem item, Val block) {
  Channels c = {chunk_patch(d, item, block)};
  c.k = chunk_load(d, ROLE_K, c.patch);
  c.q = chunk_load(d, ROLE_Q, c.patch);
  c.patch = d->has_channel_gates ? linear_with_gates(d, c.patch) : c.patch;
  return c;
}

/* A view that starts at a constant column would have to be loaded whole. */
Val chunk_first_block(Builder *b) { return t_param(b, b->i32, f_int(b, 0)); }

Val chunk_next_block(const Linear *d, Val block) {
  Val last = ir_i32(d->b, d->key_size / d->schedule.channels - 1);
  return ir_min(d->b, ir_plus(d->b, block, 1), last);
}

Channels chunk_first_channels(const Linear *d, ChunkItem item) {
  return d->schedule.load_ahead ? load_channels(d, item, chunk_first_block(d->b)) : (Channels){0};
}

Channels chunk_take_channels(const Linear *d, ChunkItem item, Val block, Channels *next) {
  if (!d->schedule.load_ahead)
    return load_channels(d, item, block);
  Channels taken = *next;
  taken.patch.block = block;
  *next = load_channels(d, item, chunk_next_block(d, block));
  return taken;
}

Val chunk_strengths(const Linear *d, Val given) {
  Builder *b = d->b;
  Val least = ir_f32(b, LEAST_STRENGTH);
  return d->is_backward ? MAP(b, ir_select(b, ir_compare(b, ir_abs(b, x[0]), CMP_LT, least), least, x[0]), given)
                        : given;
}
