/* The products of each token's q and k with the keys before it in its chunk.
 *
 * q and k enter as they are, since rounding their normalised forms would tell identical keys apart. Their norms later
 * become factors of rows and columns. */
#include "compiler/algorithms/linear/chunk.h"

#include "compiler/ir/functions.h"

#include <math.h>

/* One gate for the head factors out of the products. */
Pairs head_pairs(const Linear *d, ChunkItem item, Val beta, bool needs_norms) {
  Builder *b = d->b;
  bool is_shared = chunk_multiplies_slots(d);
  Val k = t_load(b, linear_key_view(d, ROLE_K), item.first, d->schedule.keys, d->key_size);
  Val q = t_load(b, linear_key_view(d, ROLE_Q), item.first, d->schedule.keys, d->key_size);
  Val gates = head_gates(d, item, beta), shared_k = t_write(b, k);
  Pairs pairs = {.k = is_shared ? shared_k : k};
  q = is_shared ? t_write(b, q) : q;
  pairs.overlaps = t_mma_transposed(b, pairs.k, shared_k, NO_TILE);
  Val query_overlaps = needs_norms && is_shared ? t_mma_transposed(b, q, q, NO_TILE) : NO_TILE;
  pairs.k_squares = diagonal(b, pairs.overlaps);
  if (query_overlaps.ptr) {
    pairs.q_squares = diagonal(b, query_overlaps);
  } else if (needs_norms) {
    Val wide = t_widen(b, q);
    pairs.q_squares = linear_dots(b, wide, wide, NO_TILE);
  }
  pairs.scores = t_mma_transposed(b, q, shared_k, NO_TILE);
  pairs.head = head_decays(b, gates, pairs.overlaps);
  pairs.total = pairs.head.total;
  return pairs;
}

/* A loud token can meet a product that has cancelled, so both factors have two halves. */
static Val add_level(Builder *b, const Level *level, Val later, Halves earlier, Val sums) {
  Halves left = linear_split(b, linear_times(b, later, level->up), element_of(earlier.high));
  Val found = within_spans(b, level, linear_multiply(b, t_mma_transposed, left, earlier, NO_TILE));
  return linear_plus(b, sums, found);
}

static void add_levels(const Linear *d, Halves gates, Val q, Val k, Pairs *pairs) {
  Builder *b = d->b;
  Val is_done = ir_bool(b, false), *changed[] = {&is_done, &pairs->scores, &pairs->overlaps};
  IR_SCOPE(b, step, levels_begin(b, d->schedule.keys, changed, COUNT(changed)))
  IR_IF(b, ir_not(b, is_done), changed, COUNT(changed)) {
    Level level = level_of(b, gates, step.index);
    Halves earlier = linear_shared_halves(b, linear_times(b, k, level.down), element_of(gates.high));
    pairs->scores = add_level(b, &level, q, earlier, pairs->scores);
    if (d->has_delta)
      pairs->overlaps = add_level(b, &level, k, earlier, pairs->overlaps);
    is_done = level.is_last;
  }
}

/* A gate or a beta that is NaN spoils its token's key. */
Pairs channel_pairs(const Linear *d, ChunkItem item, Val beta) {
  Builder *b = d->b;
  int size = d->schedule.keys;
  Val zero = ir_f32(b, 0), floor = ir_f32(b, ERASING_DECAY);
  Val own = t_fill(b, zero, size, 1), slowest = t_fill(b, floor, size, 1);
  Pairs pairs = {.scores = t_fill(b, zero, size, size)};
  pairs.overlaps = d->has_delta ? t_fill(b, zero, size, size) : NO_TILE;
  pairs.k_squares = t_fill(b, zero, size, 1);
  pairs.q_squares = t_fill(b, zero, size, 1);
  Channels next = chunk_first_channels(d, item);
  CHANNEL_BLOCKS(d, CHANGING(&pairs.scores, &pairs.overlaps, &pairs.k_squares, &pairs.q_squares, &own, &slowest,
                             CHANNELS(&next))) {
    Channels in = chunk_take_channels(d, item, block.index, &next);
    Val k = in.k, q = in.q, logs = linear_decays(d, in.patch);
    k = spoilt_by(b, t_widen(b, k), beta);
    k = MAP(b, ir_select(b, ir_compare(b, x[1], CMP_NE, x[1]), x[1], x[0]), k, logs);
    q = t_widen(b, q);
    pairs.k_squares = linear_dots(b, k, k, pairs.k_squares);
    pairs.q_squares = linear_dots(b, q, q, pairs.q_squares);
    own = linear_dots(b, q, k, own);
    slowest = t_reduce(b, "max", logs, 1, slowest);
    add_levels(d, channel_gates(b, logs), q, k, &pairs);
  }
  Val columns = t_iota(b, 1, size);
  pairs.scores = MAP(b, ir_select(b, ir_compare(b, x[2], CMP_EQ, x[3]), x[1], x[0]), pairs.scores, own, columns,
                     t_iota(b, size, 1));
  slowest = t_write(b, t_transpose(b, slowest));
  pairs.total = t_reduce(b, "sum", t_read(b, slowest), 1, NO_TILE);
  if (linear_is_scaled(d) || d->is_backward)
    pairs.head = head_decays(b, slowest, pairs.scores);
  return pairs;
}
