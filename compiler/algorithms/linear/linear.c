/* Linear attention: which kernels an op becomes, and the workspace between them. */
#include "compiler/algorithms/linear/linear.h"

#include "compiler/algorithms/linear/cancelling.h"

Val linear_needs_low_half(const Linear *d, Val retention) {
  Builder *b = d->b;
  return ir_not(b, ir_compare(b, retention, CMP_LE, ir_f32(b, -d->schedule.lazy)));
}

/* ---- The workspace ---- */

Temporary linear_per_chunk(const Linear *d, Type element, int rows, int columns) {
  Builder *b = d->b;
  return t_temporary(b, d->module, element, LIST(Formula, d->chunks, d->heads, f_int(b, rows), f_int(b, columns)));
}

static void reserve_chunks(Linear *d) {
  int chunk = d->schedule.keys;
  if (linear_has_factors(d))
    d->factors = linear_per_chunk(d, d->type, FACTORS * chunk, d->key_size);
  for (int half = 0; half < 2 && !linear_has_factors(d); half++)
    d->updates[half] = linear_per_chunk(d, d->type, d->key_size, chunk);
  d->outputs = linear_per_chunk(d, d->type, (d->is_backward ? SQUARES : 1) * chunk, chunk);
  d->gates = linear_per_chunk(d, d->b->f32,
                              !linear_is_scaled(d) ? OUTPUT_UNIT
                              : d->is_backward     ? BACK_GATES
                                                   : GATES,
                              chunk);
  if (d->has_channel_gates)
    d->fades = linear_per_chunk(d, d->b->f32, 1, d->key_size);
  if (d->is_backward)
    d->squares = linear_per_chunk(d, d->b->f32, TOKEN_SQUARES, chunk);
  if (linear_refines(d))
    d->alignment = t_temporary(d->b, d->module, d->b->f32, LIST(Formula, d->heads, d->chunks));
}

static void reserve_gradients(Linear *d) {
  Builder *b = d->b;
  int chunk = d->schedule.keys;
  Type carried = linear_is_scaled(d) ? b->f32 : d->type;
  d->snapshots = linear_reserve_snapshots(d);
  d->energies = linear_per_chunk(d, b->f32, ENERGY_ROWS, d->value_size);
  d->news = linear_per_chunk(d, carried, 2 * chunk, d->value_size);
  if (has(d->op, "l2norm") || int_attribute(d->op, "group") > 1)
    d->key_gradients = linear_is_scaled(d) ? linear_per_chunk(d, carried, LOW_HALVES * chunk, d->key_size) : d->factors;
}

/* What outlasts the chunks' kernels on the way back. */
static void reserve_sums(Linear *d) {
  Builder *b = d->b;
  Formula entries = FORMULA(b, "_ * _", d->heads, d->chunks);
  d->measures = t_temporary(b, d->module, b->f32, LIST(Formula, f_int(b, MEASURE_PARTS), f_int(b, MEASURES), entries));
  d->windows = t_temporary(b, d->module, b->i32, LIST(Formula, d->chunks, d->heads, f_int(b, 4)));
  d->window_counts = t_temporary(b, d->module, b->i32, LIST(Formula, d->sequences, d->heads));
  Formula sums[] = {d->heads, f_int(b, 2), d->chunks, f_int(b, d->has_channel_gates ? d->key_size : 1)};
  if (linear_has(d, ROLE_A_LOG) || linear_has(d, ROLE_DT_BIAS))
    d->gate_sums = t_temporary(b, d->module, b->f32, sums, COUNT(sums));
}

static Temporary state_list(const Linear *d, Formula count) {
  Builder *b = d->b;
  return t_temporary(b, d->module, b->f32, LIST(Formula, count, f_int(b, d->value_size), f_int(b, d->key_size)));
}

/* Splitting a sequence more than doubles its work, so it pays only where most of the chip would be idle. */
static void reserve_segments(Linear *d) {
  enum { FEWEST = 4, MOST = 32 };
  Builder *b = d->b;
  Formula room = FORMULA(b, "device.units / _", d->state_blocks);
  Formula pieces = FORMULA(b, "_ / _", d->tokens, d->schedule.segment);
  Formula entries = FORMULA(b, "min(_, _ * _)", room, pieces, d->tracks);
  Formula count = FORMULA(b, "min(_ / max(_ * _, 1), _)", entries, d->sequences, d->tracks, MOST);
  Formula columns = f_int(b, d->key_size);
  d->segments = FORMULA(b, "_ && _ >= _ ? _ : 1", d->sequences, count, FEWEST, count);
  d->offsets = state_list(d, entries);
  for (int half = 0; half < 2; half++)
    d->maps[half] = t_temporary(b, d->module, ir_type(b, "bf16"), LIST(Formula, entries, columns, columns));
  if (d->has_delta)
    d->peaks = t_temporary(b, d->module, b->f32, LIST(Formula, f_int(b, d->state_blocks), entries, f_int(b, 2)));
}

/* What the last sweep has for each segment, or for each whole sequence. */
static void reserve_entries(Linear *d) {
  Builder *b = d->b;
  Formula entries =
      FORMULA(b, "_ * _ * _", linear_sequence_items(d), d->tracks, d->segments ? d->segments : f_int(b, 1));
  if (linear_may_overwrite_state(d))
    d->starts = state_list(d, entries);
  else if (d->segments)
    d->starts = state_list(d, d->offsets.sizes[0]);
  Formula blocks = FORMULA(b, "_ * _", entries, d->state_blocks);
  if (d->is_backward)
    return;
  d->balances = t_temporary(b, d->module, b->f32, LIST(Formula, f_int(b, BALANCE_PARTS), blocks));
  d->doubts = t_temporary(b, d->module, b->f32, LIST(Formula, d->heads, d->chunks));
  d->energies = linear_per_chunk(d, b->f32, 1, d->value_size);
}

static void reserve_verdicts(Linear *d) {
  Builder *b = d->b;
  Formula results = linear_has(d, ROLE_CHECKPOINT_OFFSETS) ? FORMULA(b, "1 + _", linear_checkpoint_count(d))
                                                           : f_int(b, d->is_backward ? BACK_RESULTS : 1);
  Formula places = FORMULA(b, "_ * _ * _ * _", results, linear_sequence_items(d), d->heads, d->state_blocks);
  d->verdicts = t_temporary(b, d->module, b->f32, LIST(Formula, f_int(b, STATE_PARTS), places));
}

/* ---- The kernels of an op ---- */

/* Its temporaries lie over all that were reserved after `lasting` bytes, which always gives them room. */
static void retake_gradients(Linear d, Formula lasting) {
  Builder *b = d.b;
  Formula before = t_workspace(b, d.module);
  t_set_workspace(b, d.module, lasting);
  d.news = linear_per_chunk(&d, b->f32, 2 * d.schedule.keys, d.value_size);
  d.key_gradients = linear_per_chunk(&d, b->f32, 3 * d.schedule.keys, d.key_size);
  t_set_workspace(b, d.module, FORMULA(b, "max(_, _)", before, t_workspace(b, d.module)));
  linear_retake_gradients(&d);
}

static int round_up(int size, int step) { return (size + step - 1) / step * step; }

/* Keys are padded to a power of two, and values to whole blocks. A workgroup's rows must divide both sizes, and with
 * fewer rows it needs fewer waves. */
static void fit_schedule(Linear *d) {
  enum { NARROWEST = 64, DECODE_CHUNK = 32 }; /* decode has chunks only for clearing outputs */
  LinearSchedule *schedule = &d->schedule;
  *schedule = OWN_KEYS(LinearSchedule, d->kernel.algorithm);
  bool is_recurrent = has(d->op, "recurrent");
  if (is_recurrent)
    schedule->keys = DECODE_CHUNK;
  schedule->channels = schedule->channels ? schedule->channels : WIDEST_BLOCK;
  if (schedule->channels != 32 && schedule->channels != WIDEST_BLOCK)
    refuse_schedule(d->b, "channels must be 32 or 64");
  if (schedule->rows & (schedule->rows - 1))
    refuse_schedule(d->b, "rows must be a power of two");
  for (d->key_size = NARROWEST; d->key_size < columns_of(input_of(d->op, ROLE_K));)
    d->key_size *= 2;
  int step = is_recurrent && schedule->rows < NARROWEST ? schedule->rows : NARROWEST;
  d->value_size = round_up(columns_of(input_of(d->op, ROLE_V)), step);
  for (; d->value_size % schedule->rows || schedule->rows > d->key_size; schedule->rows /= 2)
    d->kernel.waves = (d->kernel.waves + 1) / 2;
  if (schedule->keys != 64 && (d->is_scan_alone || schedule->keys != 32))
    refuse_schedule(d->b, "keys must be %s", d->is_scan_alone ? "64" : "32 or 64");
}

static Linear describe(Builder *b, Op module, Op op) {
  Val v = input_of(op, ROLE_V);
  Linear d = linear_sequences(b, module, op, v);
  d.kernel = schedule_of(b, op, 0);
  d.is_scan_alone = op_is(op, "attn.gated_delta_scan");
  d.is_backward = op_is(op, "attn.gated_delta_grad");
  d.has_delta = !has(op, "no_delta");
  d.has_channel_gates = has_channel_gates(op);
  d.is_stored_by_rows = has(op, "v_first");
  d.type = element_of(v);
  d.heads = d.value_heads = f_size(b, tensor_name(b, v), HEAD_AXIS);
  d.tracks = d.is_backward ? FORMULA(b, "2 * _", d.heads) : d.heads;
  fit_schedule(&d);
  d.state_blocks = d.value_size / d.schedule.rows;
  d.chunks = linear_chunk_room(&d);
  return d;
}

void build_linear(Builder *b, Op module, Op op) {
  Linear d = describe(b, module, op);
  if (has(op, "recurrent")) {
    linear_decode(&d);
    return;
  }
  if (d.is_backward)
    reserve_sums(&d);
  if (d.has_delta)
    reserve_verdicts(&d);
  if (!d.is_scan_alone)
    d.retention = t_temporary(b, module, b->f32, LIST(Formula, d.heads, d.chunks));
  Formula lasting = t_workspace(b, module);
  if (!d.is_scan_alone) {
    reserve_chunks(&d);
    linear_prepare(&d);
  }
  if (d.schedule.segment)
    reserve_segments(&d);
  reserve_entries(&d);
  if (d.schedule.segment) {
    linear_summarise(&d);
    linear_join(&d);
  }
  if (d.is_backward)
    reserve_gradients(&d);
  if (linear_has(&d, ROLE_CHECKPOINT_OFFSETS))
    d.marks = state_list(&d, FORMULA(b, "_ * _ * _", d.sequences, linear_checkpoint_count(&d), d.heads));
  linear_scan(&d);
  if (!d.is_backward || (d.has_delta && linear_has(&d, ROLE_STATE))) {
    linear_review(&d);
    linear_retake(&d);
  }
  if (linear_has(&d, ROLE_CHECKPOINT_OFFSETS))
    linear_reach_checkpoints(&d);
  if (d.is_backward) {
    linear_chunk_gradients(&d);
    if (linear_refines(&d))
      linear_refine_gradients(&d);
    linear_measure_chunks(d);
    if (d.key_gradients.rank)
      linear_sum_key_gradients(&d);
    linear_find_windows(&d);
    retake_gradients(d, lasting);
    linear_finish_gradients(&d);
  }
}
