/* A chunk's q, k and Z with their decays inside them, for a scan that cannot apply those to the products afterwards. */
#include "compiler/algorithms/linear/chunk.h"

#include "compiler/ir/functions.h"

void store_gate(const Linear *d, ChunkItem item, int gate, Val column) {
  linear_store_rows(d, d->gates, item.index, gate, t_transpose(d->b, column));
}

void store_units(const Linear *d, ChunkItem item, int gate, Val scales) {
  if (scales.ptr)
    store_gate(d, item, gate, MAP(d->b, ir_div(d->b, ir_f32(d->b, 1), x[0]), scales));
}

void store_lone_gate(const Linear *d, ChunkItem item, int gate, Val number) {
  Builder *b = d->b;
  if (!number.ptr)
    return;
  Val place[] = {item.index, d->head, ir_i32(b, gate), ir_i32(b, 0)};
  t_scatter(b, linear_open(d, d->gates), place, COUNT(place), 1, number);
}

Val load_gate_column(const Linear *d, ChunkItem item, int gate) {
  Builder *b = d->b;
  Val place[] = {item.index, d->head, ir_i32(b, gate), t_iota(b, d->schedule.keys, 1)};
  return t_gather(b, linear_open(d, d->gates), place, COUNT(place), 1);
}

/* ---- Into fp16's range ---- */

/* What each is multiplied by before it is rounded. */
typedef struct {
  Val keys, queries, update;
} Scales;

static Val sizes(Builder *b, Val tile) { return MAP(b, ir_abs(b, x[0]), tile); }

Val column_scales(const Linear *d, Val square) {
  Builder *b = d->b;
  if (!linear_is_scaled(d))
    return NO_TILE;
  return linear_row_scales(d, linear_transposed(b, t_sum_rows(b, sizes(b, square), chunk_schedule(d, 1).waves)));
}

/* No element of a decayed row exceeds this. */
static Val row_bounds(Builder *b, Val squares, Val decays) {
  return MAP(b, ir_mul(b, ir_sqrt(b, x[0]), x[1]), squares, decays);
}

/* The scales only keep the factors in range, and the scan's gates make up for them and for the norms. */
static Scales forward_scales(const Linear *d, ChunkItem item, const Pairs *pairs, const Solved *solved) {
  Builder *b = d->b;
  Decays most = pairs->head.decays;
  Scales scales = {.keys = linear_row_scales(d, row_bounds(b, pairs->k_squares, most.kept))};
  scales.queries = linear_row_scales(d, row_bounds(b, pairs->q_squares, most.kept));
  Val faded = t_scaled(b, row_bounds(b, pairs->k_squares, most.fade), ir_f32(b, d->schedule.keys));
  scales.update = linear_whole_scale(d, linear_times(b, solved->solve, faded));
  store_gate(d, item, RECALL_GATE, linear_over(b, solved->k_norm, scales.keys));
  store_gate(d, item, OUTPUT_GATE, linear_over(b, solved->q_factor, scales.queries));
  store_lone_gate(d, item, UPDATE_SCALE, scales.update);
  return scales;
}

/* These come after the norms. Each row of Z has its own, since dbeta needs even that of a beta near zero. */
static Scales backward_scales(const Linear *d, ChunkItem item, const Pairs *pairs, const Solved *solved) {
  Builder *b = d->b;
  Decays most = pairs->head.decays;
  Val keys = linear_times(b, row_bounds(b, pairs->k_squares, most.kept), solved->k_norm);
  Val queries = row_bounds(b, pairs->q_squares, most.kept);
  queries = linear_times(b, queries, sizes(b, solved->q_factor));
  Val y = sizes(b, solved->y);
  queries = linear_dots(b, y, linear_transposed(b, keys), queries);
  Scales scales = {.keys = linear_row_scales(d, keys)};
  scales.queries = linear_row_scales(d, queries);
  scales.update = column_scales(d, linear_times(b, solved->solve, row_bounds(b, pairs->k_squares, most.fade)));
  store_units(d, item, KEY_UNITS, scales.keys);
  store_units(d, item, QUERY_UNITS, scales.queries);
  store_units(d, item, UPDATE_UNITS, scales.update);
  return scales;
}

/* ---- The factors ---- */

static void store_factor(const Linear *d, Val view, int factor, Val tile) {
  t_store(d->b, view, ir_i32(d->b, factor * d->schedule.keys), t_cast(d->b, tile, d->type, "nearest-even", false));
}

static void store_update(const Linear *d, Val view, const Solved *solved, Halves faded, Val scales) {
  Builder *b = d->b;
  Val z = linear_times(b, linear_multiply(b, t_transposed_mma, solved->weights, faded, NO_TILE), scales);
  Val high = linear_narrow(b, z, d->type);
  store_factor(d, view, UPDATE_HIGH, high);
  IR_IF(b, solved->needs_low_half, NULL, 0)
    store_factor(d, view, UPDATE_LOW, linear_remainder(b, z, high));
}

/* The channels that pad a key never decay. */
static Val without_padding(const Linear *d, Patch patch, Val fades) {
  Builder *b = d->b;
  int size = columns_of(input_of(d->op, ROLE_K));
  if (size == d->key_size)
    return fades;
  Val channels = indices_from(b, ir_times(b, patch.block, patch.columns), 1, patch.columns), end = ir_i32(b, size);
  return MAP(b, ir_keep_if(b, ir_compare(b, x[1], CMP_LT, end), x[0]), fades, channels);
}

void store_factors(const Linear *d, ChunkItem item, Val beta, const Pairs *pairs, const Solved *solved, Channels next) {
  Builder *b = d->b;
  Type bf16 = ir_type(b, "bf16");
  Scales scales = {.keys = solved->k_norm, .queries = solved->q_factor}, last = {0};
  if (linear_is_scaled(d) && d->is_backward) {
    last = backward_scales(d, item, pairs, solved);
    scales.update = last.update;
  } else if (linear_is_scaled(d)) {
    scales = forward_scales(d, item, pairs, solved);
  }
  /* On the way back, what the queries read and what Y R recalls cancel on similar keys. They do so here, in f32. */
  bool recalls = d->is_backward && d->has_delta;
  Halves minus_y = recalls ? linear_split(b, MAP(b, ir_negate(b, x[0]), solved->y), bf16) : (Halves){0};
  Val slowest = d->has_channel_gates && d->has_delta ? t_fill(b, ir_f32(b, 0), d->schedule.keys, 1) : NO_TILE;
  Decays sums = {0};
  if (d->has_channel_gates && d->is_backward)
    sums.kept = sums.fade = t_fill(b, ir_f32(b, 0), d->schedule.keys, 1);
  CHANNEL_BLOCKS(d, CHANGING(&slowest, &sums.kept, &sums.fade, CHANNELS(&next))) {
    Channels in = chunk_take_channels(d, item, block.index, &next);
    Patch patch = in.patch;
    Val view = linear_chunk_block(d, d->factors, item.index, block.index, d->schedule.channels);
    Val k = in.k, q = in.q;
    Decays decays =
        d->has_channel_gates ? channel_decays(b, channel_gates(b, linear_decays(d, patch))) : pairs->head.decays;
    k = t_widen(b, k);
    k = spoilt_by(b, k, spoilt_by(b, beta, pairs->k_squares));
    Halves faded = linear_shared_halves(b, linear_times(b, k, decays.fade), bf16);
    if (d->has_channel_gates) { /* every row has the same */
      Val fades = spoilt_by(b, linear_times(b, decays.kept, decays.fade), solved->retention);
      t_store(b, linear_chunk_block(d, d->fades, item.index, block.index, d->schedule.channels), ir_i32(b, 0), fades);
      slowest = slowest.ptr ? t_reduce(b, "max", without_padding(d, patch, fades), 1, slowest) : NO_TILE;
    }
    if (sums.kept.ptr) {
      sums.kept = linear_dots(b, decays.kept, without_padding(d, patch, decays.kept), sums.kept);
      sums.fade = linear_dots(b, decays.fade, without_padding(d, patch, decays.fade), sums.fade);
    }
    k = linear_times(b, linear_times(b, k, decays.kept), scales.keys);
    q = linear_times(b, linear_times(b, t_widen(b, q), decays.kept), scales.queries);
    if (d->has_delta)
      store_factor(d, view, DECAYED_KEYS, linear_times(b, k, last.keys));
    /* Z comes first where its slots can then serve the next product, which makes room for more workgroups. */
    bool is_first = !chunk_multiplies_slots(d);
    if (is_first)
      store_update(d, view, solved, faded, scales.update);
    if (recalls)
      q = linear_multiply(b, t_mma, minus_y, linear_shared_halves(b, k, bf16), q);
    store_factor(d, view, DECAYED_QUERIES, linear_times(b, q, last.queries));
    if (!is_first)
      store_update(d, view, solved, faded, scales.update);
  }
  if (slowest.ptr)
    store_gate(d, item, STATE_GATE, slowest);
  if (sums.kept.ptr)
    chunk_record_weights(d, item, pairs, solved, sums);
}
