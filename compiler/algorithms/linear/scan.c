/* The kernels that sweep over chunks.
 *
 * A segment maps a state to S T + B. Where sequences are split, a first sweep finds B from a zero state, and T from an
 * identity with v taken as zero. The join chains those maps, and the last sweep starts from its results. */
#include "compiler/algorithms/linear/scan.h"

#include "compiler/algorithms/linear/chunk.h"

/* ---- Segments ---- */

Val linear_segment_count(const Linear *d) {
  return d->segments ? t_param(d->b, d->b->i32, d->segments) : ir_i32(d->b, 1);
}

Val linear_entry(const Linear *d, Val segment) {
  Builder *b = d->b;
  Val unit = ir_mul(b, d->sequence, t_param(b, b->i32, d->tracks));
  unit = ir_add(b, unit, t_work(b, 0));
  return ir_add(b, ir_mul(b, unit, linear_segment_count(d)), segment);
}

/* A block of rows of a segment's entry in `offsets` or `starts`. */
static Val block_view(const Linear *d, Temporary temporary, Val entry, Val block) {
  Builder *b = d->b;
  Val first_row = ir_times(b, block, d->schedule.rows);
  return t_view(b, linear_open(d, temporary), LIST(Val, entry, first_row, ir_i32(b, 0)), 1,
                ir_i32(b, d->schedule.rows));
}

static Val starting_state(const Linear *d, Val segment, Val block) {
  Builder *b = d->b;
  if (!d->segments)
    return linear_initial_state(d, block, ir_bool(b, true));
  Val is_split = ir_compare(b, linear_segment_count(d), CMP_GT, ir_i32(b, 1));
  Val state = linear_initial_state(d, block, ir_not(b, is_split));
  Val joined = block_view(d, d->starts, linear_entry(d, segment), block);
  IR_IF(b, is_split, CHANGING(&state))
    state = t_load(b, joined, ir_i32(b, 0), d->schedule.rows, d->key_size);
  return state;
}

/* A split sequence has that copy anyway. */
static void save_state(const Linear *d, Val block, Val state) {
  Builder *b = d->b;
  if (!linear_may_overwrite_state(d))
    return;
  Val zero = ir_i32(b, 0);
  IR_IF(b, ir_compare(b, linear_segment_count(d), CMP_EQ, ir_i32(b, 1)), NULL, 0)
    t_store(b, block_view(d, d->starts, linear_entry(d, zero), block), zero, state);
}

Val linear_saved_state(const Linear *d, Val block) {
  Builder *b = d->b;
  if (!linear_may_overwrite_state(d))
    return linear_initial_state(d, block, ir_bool(b, true));
  Val zero = ir_i32(b, 0);
  return t_load(b, block_view(d, d->starts, linear_entry(d, zero), block), zero, d->schedule.rows, d->key_size);
}

Val linear_retention(const Linear *d, Val chunk) {
  return t_element(d->b, linear_open(d, d->retention), LIST(Val, d->head, chunk));
}

Val linear_memory(const Linear *d, Val chunk, Val step, Val most, Val decay) {
  enum { AT_ONCE = 16 }; /* so that the reads overlap */
  Builder *b = d->b;
  Val count = ir_i32(b, 0), retention = ir_f32(b, 0);
  IR_SCOPE(b, loop, ir_strided_for_begin(b, count, most, ir_i32(b, AT_ONCE), CHANGING(&count, &retention))) {
    for (int i = 0; i < AT_ONCE; i++) {
      Val is_erased = ir_compare(b, retention, CMP_LE, decay);
      Val next = linear_retention(d, ir_add(b, chunk, ir_mul(b, step, ir_plus(b, loop.index, i))));
      count = ir_select(b, is_erased, count, ir_plus(b, count, 1));
      retention = ir_select(b, is_erased, retention, ir_add(b, retention, next));
    }
  }
  return ir_min(b, count, most);
}

/* The last step from `first` on such that those from it to `end` erase what came before, or else `first`. */
static Val first_remembered(const Scan *s, Val first, Val end) {
  Builder *b = s->d->b;
  Val last = scan_chunk_at(s, ir_plus(b, end, -1)), back = ir_sub(b, scan_chunk_at(s, ir_plus(b, end, -2)), last);
  Val erasing = ir_f32(b, ERASING_DECAY);
  return ir_sub(b, end, linear_memory(s->d, last, back, ir_sub(b, end, first), erasing));
}

static void sweep_chunks(const Scan *s, Val first, Val end, Sweep *carried) {
  SWEEP(s->d->b, first, end, CARRIED(carried))
    scan_advance(s, sweep.index, carried);
}

static void store_mark(const Scan *s, Val index, const Sweep *sweep, Val is_named) {
  const Linear *d = s->d;
  Builder *b = d->b;
  if (sweep->peaks.ptr)
    scan_judge(s, sweep, ir_plus(b, index, 1), is_named);
  IR_IF(b, is_named, NULL, 0) {
    Val view = linear_mark_view(d, index, s->block);
    t_store(b, view, ir_i32(b, 0), sweep->state);
  }
}

/* The sweep stops at the chunk of each checkpoint, and leaves the state there. The last segment also has those at the
 * very end, and records that the others have no state. */
static void sweep_past_checkpoints(const Scan *s, Val first, Val end, Val is_last, Sweep *sweep) {
  const Linear *d = s->d;
  Builder *b = d->b;
  Val zero = ir_i32(b, 0), count = t_param(b, b->i32, linear_checkpoint_count(d)), begin = ir_min(b, first, end);
  first = begin;
  IR_SCOPE(b, loop, ir_for_begin(b, zero, ir_plus(b, count, 1), CHANGING(CARRIED(sweep), &first))) {
    Val offset = linear_checkpoint_offset(d, loop.index), is_named = ir_compare(b, offset, CMP_GE, zero);
    Val place = ir_div(b, ir_max(b, offset, zero), ir_i32(b, d->schedule.keys));
    Val is_ours = ir_and(b, is_named, ir_compare(b, place, CMP_GE, begin));
    is_ours = ir_and(b, is_ours, ir_or(b, is_last, ir_compare(b, place, CMP_LT, end)));
    Val stop = ir_select(b, is_ours, ir_clamp(b, place, first, end), first);
    stop = ir_select(b, ir_compare(b, loop.index, CMP_EQ, count), end, stop);
    sweep_chunks(s, first, stop, sweep);
    IR_IF(b, ir_select(b, is_named, is_ours, is_last), NULL, 0)
      store_mark(s, loop.index, sweep, is_named);
    first = stop;
  }
}

static Val is_last_segment(const Linear *d, Val segment) {
  Val next = ir_plus(d->b, segment, 1);
  return ir_compare(d->b, next, CMP_EQ, linear_segment_count(d));
}

static void sweep_segment(Scan *s, Val segment, Sweep *sweep) {
  const Linear *d = s->d;
  Builder *b = d->b;
  s->keys = linear_key_view(d, ROLE_K);
  s->recalling = d->is_scan_alone ? linear_token_view(d, linear_input(d, ROLE_W), d->head) : s->keys;
  s->values = linear_value_view(d, linear_input(d, ROLE_V), s->block);
  s->dout = linear_has(d, ROLE_DOUT) ? linear_value_view(d, linear_input(d, ROLE_DOUT), s->block) : NO_TILE;
  s->first_chunk = linear_first_chunk(d, d->sequence);
  Val chunks = s->chunk_count = linear_chunk_count(d, d->token_count), segments = linear_segment_count(d);
  if (s->has_results && !d->is_backward) {
    Val zero = ir_i32(b, 0), origin[] = {s->first_chunk, d->head, zero, zero};
    ColumnBlock block = {s->block, d->schedule.rows, d->value_size};
    s->energies = t_block_view(b, linear_open(d, d->energies), origin, COUNT(origin) - 1, 0, chunks, block);
  }
  Val share = ir_div(b, ir_add(b, chunks, ir_plus(b, segments, -1)), segments), first = ir_mul(b, segment, share);
  Val end = ir_min(b, ir_add(b, first, share), chunks);
  if (!s->has_results && !d->is_scan_alone)
    first = first_remembered(s, first, end);
  if (s->has_results && d->is_backward)
    scan_watch_start(s, sweep, first, end);
  if (s->has_results && linear_has(d, ROLE_CHECKPOINT_OFFSETS))
    sweep_past_checkpoints(s, first, end, is_last_segment(d, segment), sweep);
  else
    sweep_chunks(s, first, end, sweep);
}

/* Tracks run along the grid's axis 0. */
static void begin_tracks(Linear *d, const char *name, Formula second, Formula third) {
  Builder *b = d->b;
  Formula heads = d->heads;
  d->heads = d->tracks;
  linear_begin(d, name, &d->kernel, second, third);
  d->heads = heads;
  if (d->is_backward) {
    d->is_reversed = ir_resize(b, d->head, b->i1);
    d->head = ir_shift_right(b, d->head, 1);
  }
}

/* Gives the workgroup's segment. */
static Val begin_sweep(Linear *d, const char *name, Formula segments, int blocks, Scan *s) {
  Builder *b = d->b;
  begin_tracks(d, name, FORMULA(b, "_ * _", segments, blocks), linear_sequence_items(d));
  linear_find_tokens(d, t_work(b, 2));
  Val item = t_work(b, 1);
  *s = (Scan){d, ir_rem(b, item, ir_i32(b, blocks))};
  return ir_div(b, item, ir_i32(b, blocks));
}

void linear_summarise(Linear *d) {
  Builder *b = d->b;
  int rows = d->schedule.rows, blocks = (d->value_size + d->key_size) / rows;
  Scan s;
  Val segment = begin_sweep(d, "gated_delta_summarise", FORMULA(b, "_ - 1", d->segments), blocks, &s);
  Val zero = ir_i32(b, 0), entry = linear_entry(d, segment), key_block = ir_plus(b, s.block, -d->value_size / rows);
  Val has_values = ir_compare(b, key_block, CMP_LT, zero);
  /* With a constant here, LLVM proves half of the identity zero, and the copies that follow make ptxas serialise. */
  Val first_row = ir_mul(b, key_block, t_param(b, b->i32, f_int(b, rows)));
  Val column = t_iota(b, 1, d->key_size);
  Val state = MAP(b, ir_select(b, ir_compare(b, x[0], CMP_EQ, ir_add(b, first_row, x[1])), ir_f32(b, 1), ir_f32(b, 0)),
                  column, t_iota(b, rows, 1));
  s.block = ir_select(b, has_values, s.block, zero);
  s.has_values = has_values;
  Sweep sweep = scan_start(&s, state);
  sweep_segment(&s, segment, &sweep);

  IR_IF(b, has_values, NULL, 0) {
    t_store(b, block_view(d, d->offsets, entry, s.block), zero, sweep.state);
    scan_store_peak(&s, entry, &sweep);
  }
  IR_IF(b, ir_not(b, has_values), NULL, 0) {
    Halves map = linear_split(b, sweep.state, d->maps[0].element);
    for (int half = 0; half < 2; half++) {
      Val maps = t_split_columns(b, linear_open(d, d->maps[half]), rows);
      Val view = t_view(b, maps, LIST(Val, entry, zero, key_block, zero), 1, ir_i32(b, d->key_size));
      t_store(b, view, zero, t_transpose(b, half ? map.low : map.high));
    }
  }
}

/* Few rows to a workgroup make its waves split the columns, and each then loads only its share of a map: a segment
 * ahead, if that share is small. Where the matrix instruction reads it from a slot, they share the whole. The
 * stages borrow the names of a chunk's, and with them its schedule. */
void linear_join(const Linear *whole) {
  Linear join = *whole, *d = &join;
  Builder *b = d->b;
  int rows = d->schedule.rows = d->kernel.mma, size = d->key_size;
  bool is_shared = chunk_multiplies_slots(d);
  if (is_shared && size > 128)
    refuse_schedule(b, "segment must be 0 for keys wider than 128, whose map does not fit shared memory here");
  d->kernel.waves = size > 128 ? 8 : 4;
  begin_tracks(d, "gated_delta_join", FORMULA(b, "_ > 1 ? _ : 0", d->segments, d->value_size / rows), d->sequences);
  d->sequence = t_work(b, 2);
  Val zero = ir_i32(b, 0), block = t_work(b, 1), state = linear_initial_state(d, block, ir_bool(b, true));
  Val first = linear_entry(d, zero), last = ir_add(b, first, ir_plus(b, linear_segment_count(d), -1));
  SWEEP(b, first, last, &state) {
    const char *loading = is_shared || size > 128 ? "update" : "gates";
    t_stage(b, loading);
    Val offset = t_load(b, block_view(d, d->offsets, sweep.index, block), zero, rows, size), map[2];
    t_stage(b, is_shared ? "z" : loading);
    for (int half = 0; half < 2; half++) {
      Val view = t_view(b, linear_open(d, d->maps[half]), LIST(Val, sweep.index, zero, zero), 1, ir_i32(b, size));
      map[half] = (is_shared ? t_fetch : t_load)(b, view, zero, size, size);
    }
    t_stage(b, "update");
    t_store(b, block_view(d, d->starts, sweep.index, block), zero, state);
    Halves before = linear_split(b, state, d->maps[0].element);
    state = linear_multiply(b, t_mma_transposed, before, (Halves){map[0], map[1]}, offset);
  }
  t_store(b, block_view(d, d->starts, last, block), zero, state);
}

/* ---- The last sweep ---- */

static Sweep start_segment(const Scan *s, Val segment) {
  const Linear *d = s->d;
  Builder *b = d->b;
  Sweep sweep = scan_start(s, starting_state(d, segment, s->block));
  save_state(d, s->block, sweep.state);
  if (!d->is_backward)
    scan_open_balance(s, &sweep);
  if (!d->peaks.rank)
    return sweep;
  Val zero = ir_i32(b, 0);
  IR_IF(b, ir_compare(b, segment, CMP_GT, zero), CHANGING(&sweep.peaks, &sweep.energy, &sweep.mean_energy)) {
    Val first = linear_entry(d, zero);
    Val initial = t_load(b, block_view(d, d->starts, first, s->block), zero, d->schedule.rows, d->key_size);
    scan_inherit_peaks(s, first, ir_add(b, first, segment), initial, &sweep);
  }
  return sweep;
}

static Val snapshot_count(const Linear *d) {
  return t_param(d->b, d->b->i32, t_size_formula(d->b, linear_output(d, LINEAR_SNAPSHOTS), 1));
}

static void clear_snapshots(const Scan *s, Val live) {
  const Linear *d = s->d;
  Builder *b = d->b;
  Val end = ir_add(b, s->first_snapshot, linear_chunk_count(d, d->token_count));
  Val all = snapshot_count(d);
  Val first = ir_select(b, live, end, s->first_snapshot);
  IR_SCOPE(b, loop, ir_for_begin(b, first, d->is_packed ? ir_select(b, linear_is_last(d), all, end) : all, NULL, 0))
  linear_store_snapshot(d, s->block, t_fill(b, ir_f32(b, 0), d->schedule.rows, d->key_size), loop.index);
}

void linear_scan(Linear *d) {
  Builder *b = d->b;
  Scan s;
  Val segment = begin_sweep(d, "gated_delta_scan", d->segments ? d->segments : f_int(b, 1), d->state_blocks, &s);
  Val zero = ir_i32(b, 0);
  s.first_snapshot = d->is_scan_alone ? linear_first_snapshot(d) : zero;
  if (d->is_scan_alone && d->is_packed) {
    Val end = ir_add(b, s.first_snapshot, linear_chunk_count(d, d->token_count));
    d->is_faulty = ir_or(b, d->is_faulty, ir_compare(b, end, CMP_GT, snapshot_count(d)));
  }
  Val live = linear_check_slots(d);
  if (!d->is_backward) {
    IR_IF(b, ir_compare(b, segment, CMP_EQ, zero), NULL, 0) {
      linear_clear_unused(d, s.block, live, linear_fill_output);
      if (d->is_scan_alone)
        clear_snapshots(&s, live);
    }
  }
  d->token_count = ir_select(b, live, d->token_count, zero);
  s.has_results = true;
  s.out = d->is_backward ? NO_TILE : linear_value_view(d, linear_output(d, LINEAR_OUT), s.block);
  s.queries = d->is_scan_alone ? NO_TILE : linear_key_view(d, ROLE_Q);
  Sweep sweep = start_segment(&s, segment);
  sweep_segment(&s, segment, &sweep);
  Val is_final = is_last_segment(d, segment);
  if (sweep.peaks.ptr) {
    Val result = d->is_backward ? ir_select(b, d->is_reversed, ir_i32(b, LAST_GRADIENT), ir_i32(b, LAST_STATE)) : zero;
    IR_IF(b, is_final, NULL, 0)
      scan_judge(&s, &sweep, result, ir_and(b, live, linear_wants_last_state(d)));
  }
  if (!d->is_backward)
    scan_close_balance(&s, &sweep, linear_entry(d, segment));
  is_final = d->is_backward ? ir_and(b, is_final, d->is_reversed) : is_final;
  if (d->is_backward && linear_has(d, ROLE_STATE))
    sweep.state = linear_finish_decay(d, (Patch){zero, 1, zero, d->key_size}, sweep.state);
  linear_store_final_state(d, s.block, sweep.state, live, is_final);
}
