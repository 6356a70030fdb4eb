/* The gradients of one chunk of one head, from what the scans left: the state S before it, the gradient dS of the state
 * after it, C and dv.
 *
 * Here q and k are normalised, and q is scaled. Each term of a gate's gradient belongs to a stretch of tokens that the
 * gate lies within. Terms of no decay, such as a token's own, are left out, since they would have to cancel, and they
 * dwarf the rest where gates are steep. */
#include "compiler/algorithms/linear/gradients.h"

#include "compiler/algorithms/linear/cancelling.h"

#include "compiler/ir/functions.h"

#include <math.h>

/* Columns that are summed over the blocks of channels. */
typedef struct {
  Sizes dg;                                             /* only while refining */
  Val dq_squares, dk_squares, dg_squares, dlog_squares; /* and only otherwise */
} Sums;
#define SUMS(s)                                                                                                        \
  &(s)->dg.result, &(s)->dg.terms, &(s)->dq_squares, &(s)->dk_squares, &(s)->dg_squares, &(s)->dlog_squares

/* One block of channels. */
typedef struct {
  Val q, k, dq, dk;
  Val from_start, to_end; /* terms of the gates up to each token, and of those after it */
  Val throughout; /* of all the gates, before the chunk's whole decay: a row for channels, else a column to sum */
} Block;

/* In slots. Decayed factors need bf16's range, so they get any more precision from a second half. */
static Halves shared_factor(const Linear *d, Val tile) {
  Builder *b = d->b;
  Type bf16 = ir_type(b, "bf16");
  return linear_is_scaled(d) || d->is_refining ? linear_shared_halves(b, tile, bf16)
                                               : (Halves){t_write(b, linear_narrow(b, tile, bf16))};
}

/* Gives those of two different tokens, times their `decay` if there is one, and leaves them in slots. */
static Val share_pairs(const Gradients *g, Val gradient, Val decay, Halves *slots) {
  Builder *b = g->d->b;
  if (!gradient.ptr)
    return NO_TILE;
  gradient = triangle(b, linear_times(b, gradient, decay), CMP_LT);
  *slots = shared_factor(g->d, gradient);
  return gradient;
}

/* ---- Through the state ---- */

/* A block of channels as it is stored. */
typedef struct {
  Val state, dstate, q, k;
  Patch patch;
} Loaded;
#define LOADED(in) &(in)->state, &(in)->dstate, &(in)->q, &(in)->k, &(in)->patch.gates

static Loaded load_block(const Gradients *g, Val block) {
  const Linear *d = g->d;
  Patch patch = chunk_patch(d, g->item, block);
  Loaded in = {.patch = d->has_channel_gates ? linear_with_gates(d, patch) : patch};
  in.state = linear_load_snapshot(d, g->item.index, patch.block, false);
  in.dstate = linear_load_snapshot(d, g->item.index, patch.block, true);
  in.q = chunk_load(d, ROLE_Q, patch);
  in.k = chunk_load(d, ROLE_K, patch);
  return in;
}

static bool loads_ahead(const Linear *d) { return d->schedule.load_ahead > 1 && !d->is_refining; }

static Loaded take_block(const Gradients *g, Val block, Loaded *next) {
  if (!loads_ahead(g->d))
    return load_block(g, block);
  Loaded taken = *next;
  taken.patch.block = block;
  *next = load_block(g, chunk_next_block(g->d, block));
  return taken;
}

/* dg cancels only in aligned chunks. Its terms come from dq, which then gets each token's own term last. */
static bool measures_dg(const Linear *d) { return d->is_refining && d->has_delta; }

static Block state_gradients(const Gradients *g, Loaded in, Decays decays) {
  const Linear *d = g->d;
  Builder *b = d->b;
  Val before = t_widen(b, in.state), after = t_widen(b, in.dstate);
  Block block = {.throughout = d->has_channel_gates ? t_sum_rows(b, linear_times(b, before, after), g->waves)
                                                    : linear_dots(b, before, after, NO_TILE)};
  block.q = linear_times(b, t_widen(b, in.q), g->q_factor);
  block.k = linear_times(b, t_widen(b, in.k), g->k_norm);

  Scaled state = linear_right_factor(d, in.state, !d->has_delta);
  block.dq = linear_times(b, linear_scaled_product(b, t_mma, g->dout, state), decays.kept);
  block.from_start = linear_times(b, block.q, block.dq);
  block.dq = measures_dg(d) ? block.dq : linear_add_product(b, block.dq, g->own, block.k);
  block.dk = linear_times(b, block.q, g->own);
  if (d->has_delta) {
    Val recalling = linear_scaled_product(b, t_mma, g->dv, state);
    recalling = linear_times(b, recalling, linear_negated(b, decays.kept));
    block.from_start = linear_add_product(b, block.from_start, block.k, recalling);
    block.dk = linear_plus(b, block.dk, recalling);
  }
  Scaled dstate = linear_right_factor(d, in.dstate, false);
  Val writing = linear_times(b, linear_scaled_product(b, t_mma, g->news, dstate), decays.fade);
  block.to_end = linear_times(b, block.k, writing);
  block.dk = linear_plus(b, block.dk, writing);
  return block;
}

/* ---- Through the pairs ---- */

/* One gate for the head is already in the pairs' gradients. */
static void add_pair_gradients(const Gradients *g, Block *block) {
  Builder *b = g->d->b;
  Halves k = shared_factor(g->d, block->k), q = shared_factor(g->d, block->q);
  block->dq = linear_multiply(b, t_mma, g->dscores, k, block->dq);
  block->dk = linear_multiply(b, t_transposed_mma, g->dscores, q, block->dk);
  if (g->doverlaps.high.ptr)
    block->dk =
        linear_multiply(b, t_transposed_mma, g->doverlaps, k, linear_multiply(b, t_mma, g->doverlaps, k, block->dk));
}

/* A column: what each token's running sum of gates gets from the pairs. On similar keys the terms of the scores and of
 * the overlaps cancel, so they stay in f32. */
static Val pair_gate_terms(const Gradients *g, const Pairs *pairs, PairGradients decayed) {
  Builder *b = g->d->b;
  Val terms = linear_times(b, linear_times(b, decayed.scores, pairs->scores), g->q_factor);
  if (decayed.overlaps.ptr)
    terms = linear_add_product(b, terms, linear_times(b, decayed.overlaps, pairs->overlaps), g->k_norm);
  terms = triangle(b, linear_times(b, terms, t_transpose(b, gradients_load_norms(g, KEY_NORMS))), CMP_LT);
  Val as_later = t_reduce(b, "sum", terms, 1, NO_TILE),
      as_earlier = t_write(b, t_transpose(b, t_sum_rows(b, terms, g->waves)));
  return MAP(b, ir_sub(b, x[0], x[1]), as_later, t_read(b, as_earlier));
}

static Val reread(Builder *b, Halves slots) {
  Val high = t_widen(b, t_read(b, slots.high));
  return slots.low.ptr ? linear_plus(b, high, t_widen(b, t_read(b, slots.low))) : high;
}

static Halves pairs_of(Builder *b, const Level *level, Halves slots) {
  Val *halves[] = {&slots.high, &slots.low};
  for (int i = 0; i < COUNT(halves) && halves[i]->ptr; i++) {
    Val kept = within_spans(b, level, reread(b, (Halves){*halves[i]}));
    *halves[i] = t_write(b, t_cast(b, kept, element_of(*halves[i]), "truncate", true));
  }
  return slots;
}

/* Adds the terms of a level's pairs to dq and dk. Gives the gradient of the exponent that the later token's factor has,
 * and the earlier one's negative. It comes from the factors as they were rounded, so that a pair's two terms are equal.
 */
static Val add_level_gradients(const Gradients *g, const Level *level, Block *block) {
  const Linear *d = g->d;
  Builder *b = d->b;
  Halves dscores = pairs_of(b, level, g->dscores), doverlaps = pairs_of(b, level, g->doverlaps);
  Halves earlier = shared_factor(d, linear_times(b, block->k, level->down));
  Halves asking = shared_factor(d, linear_times(b, block->q, level->up));
  Halves recalling = d->has_delta ? shared_factor(d, linear_times(b, block->k, level->up)) : (Halves){0};

  Val found = linear_multiply(b, t_transposed_mma, dscores, asking, NO_TILE);
  found = d->has_delta ? linear_multiply(b, t_transposed_mma, doverlaps, recalling, found) : found;
  block->dk = linear_add_product(b, block->dk, found, level->down);
  Val exponents = linear_negated(b, linear_times(b, found, reread(b, earlier)));
  found = linear_multiply(b, t_mma, dscores, earlier, NO_TILE);
  exponents = linear_add_product(b, exponents, found, reread(b, asking));
  block->dq = linear_add_product(b, block->dq, found, level->up);
  if (d->has_delta) {
    found = linear_multiply(b, t_mma, doverlaps, earlier, NO_TILE);
    exponents = linear_add_product(b, exponents, found, reread(b, recalling));
    block->dk = linear_add_product(b, block->dk, found, level->up);
  }
  return exponents;
}

/* ---- Results ---- */

static Val add_dg_terms(const Gradients *g, Block *block, Val terms) {
  Builder *b = g->d->b;
  if (!measures_dg(g->d))
    return terms;
  Val parts[] = {linear_times(b, block->q, block->dq), block->to_end};
  for (int i = 0; i < COUNT(parts); i++)
    terms = linear_magnitudes(b, g->d->has_channel_gates ? parts[i] : t_reduce(b, "sum", parts[i], 1, NO_TILE), terms);
  block->dq = linear_add_product(b, block->dq, g->own, block->k);
  return terms;
}

static void store_key_gradients(const Gradients *g, Patch patch, const Block *block, Sums *sums) {
  const Linear *d = g->d;
  Builder *b = d->b;
  Val gradients[] = {[DQ_PART] = t_scaled(b, block->dq, linear_scalar(d, ROLE_SCALE)), [DK_PART] = NO_TILE};
  gradients[DK_PART] = linear_times(b, block->dk, g->weakening);
  if (!d->is_refining) {
    sums->dq_squares = linear_dots(b, gradients[DQ_PART], gradients[DQ_PART], sums->dq_squares);
    sums->dk_squares = linear_dots(b, gradients[DK_PART], gradients[DK_PART], sums->dk_squares);
  }
  for (int i = 0; i < COUNT(gradients); i++) {
    if (d->key_gradients.rank) {
      Val view = linear_chunk_block(d, d->key_gradients, g->item.index, patch.block, patch.columns);
      Val high = linear_carried(d, gradients[i]);
      t_store(b, view, ir_i32(b, i * patch.count), high);
      if (d->is_refining && linear_has_low_key_gradients(d))
        t_store(b, view, ir_i32(b, (LOW_HALVES + i) * patch.count), linear_remainder(b, gradients[i], high));
      continue;
    }
    Val tensor = linear_gradient(d, i ? ROLE_K : ROLE_Q), rounded = linear_round(d, gradients[i], tensor);
    t_store(b, linear_channel_view(d, tensor, d->head, patch.block, patch.columns), patch.first, rounded);
  }
}

static Val add_squares(Builder *b, Val tile, Val sums) {
  if (!sums.ptr)
    return NO_TILE;
  return columns_of(tile) > 1 ? linear_dots(b, tile, tile, sums) : linear_add_product(b, sums, tile, tile);
}

static void store_gate_gradients(const Gradients *g, Patch patch, Val gradient, Sums *sums) {
  const Linear *d = g->d;
  Builder *b = d->b;
  sums->dg.result = sums->dg.result.ptr ? linear_magnitudes(b, gradient, sums->dg.result) : NO_TILE;
  sums->dlog_squares = add_squares(b, gradient, sums->dlog_squares);
  gradient = linear_differentiate_decays(d, g->item.index, patch, linear_finish_decay(d, patch, gradient), g->waves);
  sums->dg_squares = add_squares(b, gradient, sums->dg_squares);
}

/* ---- The two kinds of gates ---- */

static void head_gate_gradients(Gradients *g, PairGradients pair_gradients, Loaded next, Sums *sums) {
  const Linear *d = g->d;
  Builder *b = d->b;
  int size = d->schedule.keys;
  Pairs pairs = head_pairs(d, g->item, g->beta, false);
  Val decay = pair_decays(b, &pairs.head);
  pair_gradients.scores = share_pairs(g, pair_gradients.scores, decay, &g->dscores);
  pair_gradients.overlaps = share_pairs(g, pair_gradients.overlaps, decay, &g->doverlaps);
  Val from_start = pair_gate_terms(g, &pairs, pair_gradients), zero = ir_f32(b, 0);
  Val to_end = t_fill(b, zero, size, 1), throughout = t_fill(b, zero, d->value_size, 1);
  CHANNEL_BLOCKS(d, CHANGING(&from_start, &to_end, &throughout, SUMS(sums), LOADED(&next))) {
    Patch patch = chunk_patch(d, g->item, block.index);
    Block found = state_gradients(g, take_block(g, block.index, &next), pairs.head.decays);
    throughout = linear_plus(b, throughout, found.throughout);
    from_start = t_reduce(b, "sum", found.from_start, 1, from_start);
    to_end = t_reduce(b, "sum", found.to_end, 1, to_end);
    add_pair_gradients(g, &found);
    sums->dg.terms = add_dg_terms(g, &found, sums->dg.terms);
    store_key_gradients(g, patch, &found, sums);
  }
  Patch whole = linear_with_gates(d, chunk_patch(d, g->item, NO_TILE));
  from_start = t_write(b, t_transpose(b, from_start));
  to_end = t_write(b, t_transpose(b, to_end));
  throughout = t_reduce_column(b, "sum", throughout);
  Val later = t_read(b, from_start), earlier = t_read(b, to_end), tokens = t_iota(b, 1, size);
  Val terms =
      MAP(b, ir_select(b, ir_compare(b, x[2], CMP_GE, x[3]), x[0], x[1]), later, earlier, tokens, t_iota(b, size, 1));
  Val gradient = t_reduce(b, "sum", terms, 1, NO_TILE);
  gradient = linear_add_product(b, gradient, throughout, MAP(b, ir_exp2(b, x[0]), pairs.total));
  store_gate_gradients(g, whole, gradient, sums);
}

static void block_gradients(const Gradients *g, Loaded in, Sums *sums) {
  const Linear *d = g->d;
  Builder *b = d->b;
  Patch patch = in.patch;
  Val logs = linear_decays(d, patch);
  Halves gates = channel_gates(b, logs);
  Decays decays = channel_decays(b, gates);
  Block found = state_gradients(g, in, decays);
  Val gradient = linear_times(b, linear_times(b, decays.kept, decays.fade), found.throughout);
  Halves from_start = shared_factor(d, found.from_start), to_end = shared_factor(d, found.to_end);
  gradient = sum_rows_where(b, from_start, CMP_GE, gradient);
  gradient = sum_rows_where(b, to_end, CMP_LT, gradient);
  Val is_done = ir_bool(b, false), *changed[] = {&is_done, &found.dq, &found.dk, &gradient};
  IR_SCOPE(b, step, levels_begin(b, patch.count, changed, COUNT(changed)))
  IR_IF(b, ir_not(b, is_done), changed, COUNT(changed)) {
    Level level = level_of(b, gates, step.index);
    gradient = level_gate_gradients(b, &level, add_level_gradients(g, &level, &found), gradient);
    is_done = level.is_last;
  }
  sums->dg.terms = add_dg_terms(g, &found, sums->dg.terms);
  store_key_gradients(g, patch, &found, sums);
  store_gate_gradients(g, patch, gradient, sums);
}

static void channel_gate_gradients(Gradients *g, PairGradients pair_gradients, Loaded next, Sums *sums) {
  share_pairs(g, pair_gradients.scores, NO_TILE, &g->dscores);
  share_pairs(g, pair_gradients.overlaps, NO_TILE, &g->doverlaps);
  CHANNEL_BLOCKS(g->d, CHANGING(SUMS(sums), LOADED(&next)))
  block_gradients(g, take_block(g, block.index, &next), sums);
}

static void take_gradients(const Linear *d, ChunkItem item, int waves) {
  Builder *b = d->b;
  Gradients g = {.d = d, .item = item, .waves = waves};
  PairGradients pair_gradients = gradients_begin(&g);
  Loaded first = loads_ahead(d) ? load_block(&g, chunk_first_block(b)) : (Loaded){0};
  linear_prefetch_snapshots(d, item.index);
  Val zeros = t_fill(b, ir_f32(b, 0), d->schedule.keys, 1);
  Sums sums = {0};
  sums.dg.result = sums.dg.terms = measures_dg(d) ? zeros : NO_TILE;
  sums.dq_squares = sums.dk_squares = sums.dg_squares = d->is_refining ? NO_TILE : zeros;
  sums.dlog_squares = linear_activates_gates(d) ? sums.dg_squares : NO_TILE;
  (d->has_channel_gates ? channel_gate_gradients : head_gate_gradients)(&g, pair_gradients, first, &sums);
  Val squares[] = {sums.dq_squares, sums.dk_squares, sums.dg_squares, sums.dlog_squares};
  for (int i = 0; i < COUNT(squares) && squares[i].ptr; i++)
    linear_record_squares(d, item.index, DQ_SQUARES + i, squares[i]);
  if (measures_dg(d))
    linear_record_fall(d, item.index, DG_MEASURE, linear_fall(b, linear_share_sizes(b, sums.dg)));
}

/* Each workgroup looks at several chunks, so that the kernel soon ends where none is aligned. */
void linear_refine_gradients(const Linear *whole) {
  enum { FOR_EACH_UNIT = 2 };
  Linear refining = *whole, *d = &refining;
  Builder *b = d->b;
  Schedule schedule = chunk_schedule(d, 1);
  Formula workers = FORMULA(b, "min(_, max(_ * device.units / max(_, 1), 1))", d->chunks, FOR_EACH_UNIT, d->heads);
  d->is_refining = true;
  linear_begin(d, "gated_delta_refine", &schedule, workers, f_int(b, 1));
  Val first = t_work(b, 1), end = t_param(b, b->i32, d->chunks), step = t_param(b, b->i32, workers);
  Val has_work = ir_bool(b, false); /* without it, the loop's long preamble would always run */
  IR_SCOPE(b, loop, ir_strided_for_begin(b, first, end, step, CHANGING(&has_work)))
  has_work = ir_or(b, has_work, linear_is_aligned(d, loop.index));
  IR_IF(b, has_work, NULL, 0)
    IR_SCOPE(b, loop, ir_strided_for_begin(b, first, end, step, NULL, 0)) {
      ChunkItem item = linear_find_chunk(d, loop.index);
      Val is_aligned = linear_is_aligned(d, item.index);
      IR_IF(b, ir_and(b, is_aligned, ir_not(b, d->is_faulty)), NULL, 0)
        take_gradients(d, item, schedule.waves);
    }
}

void linear_chunk_gradients(Linear *d) {
  Builder *b = d->b;
  Schedule schedule = chunk_schedule(d, 2);
  ChunkItem item = linear_begin_chunks(d, "gated_delta_gradients", &schedule);
  Val is_sound = ir_and(b, item.exists, ir_not(b, d->is_faulty));
  IR_IF(b, is_sound, NULL, 0)
    take_gradients(d, item, schedule.waves);
  if (!d->gate_sums.rank)
    return;
  IR_IF(b, ir_and(b, item.has_room, ir_not(b, is_sound)), NULL, 0) {
    Val share = t_fill(b, ir_keep_if(b, d->is_faulty, ir_f32(b, NAN)), 1, d->has_channel_gates ? d->key_size : 1);
    for (int which = 0; which < 2; which++)
      linear_store_gate_sum(d, item.index, which, ir_i32(b, 0), share);
  }
}
