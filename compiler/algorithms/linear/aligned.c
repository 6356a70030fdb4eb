/* Chunks whose keys lie nearly along their queries or along each other.
 *
 * A token then overwrites what its query reads, so dg cancels to far less than its terms, and a norm removes nearly all
 * of dq and dk. Such a chunk's gradients are taken again, with dv and the pairs' factors in halves. */
#include "compiler/algorithms/linear/chunk.h"

#include "compiler/ir/functions.h"

#include <float.h>

/* The cosine from which a token counts as aligned, if it erases nothing and if it erases all along its key. One
 * rounding of each factor costs dg about 1.5% there. */
#define WEAK_COSINE 0.97
#define STRONG_COSINE 0.8
/* Among fewer such tokens than this share, the errors are small beside the others' gradients. */
#define ALIGNED_SHARE 0.25

bool linear_refines(const Linear *d) { return d->is_backward && (d->has_delta || linear_has_low_key_gradients(d)); }

Val linear_is_aligned(const Linear *d, Val chunk) {
  Builder *b = d->b;
  Val alignment = t_element(b, linear_open(d, d->alignment), LIST(Val, d->head, chunk));
  return ir_compare(b, alignment, CMP_GT, ir_f32(b, 0));
}

bool linear_has_low_key_gradients(const Linear *d) {
  return has(d->op, "l2norm") && !linear_is_scaled(d) && !d->is_retaking;
}

static Val inverse_lengths(Builder *b, Val squares) {
  Val least = ir_f32(b, FLT_MIN);
  return MAP(b, ir_exp2(b, ir_scaled(b, ir_log2(b, ir_max(b, x[0], least)), -0.5)), squares);
}

static Val count_if_aligned(Builder *b, Val cosine, Val erasure) {
  Val least =
      ir_fma(b, ir_min(b, erasure, ir_f32(b, 1)), ir_f32(b, STRONG_COSINE - WEAK_COSINE), ir_f32(b, WEAK_COSINE));
  return ir_select(b, ir_compare(b, cosine, CMP_GT, least), ir_f32(b, 1 - ALIGNED_SHARE), ir_f32(b, -ALIGNED_SHARE));
}

Val chunk_votes(const Linear *d, const Pairs *pairs, Val changes) {
  Builder *b = d->b;
  Val k_factors = inverse_lengths(b, pairs->k_squares), q_factors = inverse_lengths(b, pairs->q_squares);
  Val nearest = MAP(b, ir_abs(b, ir_mul(b, x[0], x[1])), diagonal(b, pairs->scores), q_factors);
  if (d->has_delta) {
    Val along = MAP(b, ir_abs(b, ir_mul(b, x[0], x[1])), pairs->overlaps, linear_transposed(b, k_factors));
    nearest = t_reduce(b, "max", triangle(b, along, CMP_LT), 1, nearest);
  }
  Val cosines = MAP(b, ir_mul(b, x[0], x[1]), nearest, k_factors);
  Val votes = MAP(b, count_if_aligned(b, x[0], ir_negate(b, x[1])), cosines, changes);
  /* Padding has no key, and no vote. */
  votes = MAP(b, ir_keep_if(b, ir_compare(b, x[1], CMP_GT, ir_f32(b, 0)), x[0]), votes, pairs->k_squares);
  return t_write(b, t_transpose(b, votes));
}

/* ---- dv again ---- */

static Val through_outputs(const Linear *d, ChunkItem item, Val dout) {
  Builder *b = d->b;
  int size = d->schedule.keys;
  Val view = linear_chunk_view(d, d->outputs, item.index, 0, SQUARES * size);
  Scaled y = {.factor = t_load(b, view, ir_i32(b, OUTPUTS_HIGH * size), size, size)};
  y.low = t_load(b, view, ir_i32(b, OUTPUTS_LOW * size), size, size);
  Scaled right = linear_right_factor(d, linear_is_scaled(d) ? t_widen(b, dout) : dout, false);
  Val dv = linear_scaled_product(b, t_mma, y, right);
  return linear_is_scaled(d) ? linear_times(b, dv, load_gate_column(d, item, OUTPUT_UNITS)) : dv;
}

static Val add_through_state(const Linear *d, ChunkItem item, Val block, Val dv) {
  Builder *b = d->b;
  int size = d->schedule.keys, width = d->schedule.channels;
  Val view = linear_chunk_block(d, d->factors, item.index, block, width);
  Scaled z = {.factor = t_load(b, view, ir_i32(b, UPDATE_HIGH * size), size, width)};
  Scaled dstate = linear_right_factor(d, linear_load_snapshot(d, item.index, block, true), false);
  if (!linear_is_scaled(d))
    return t_mma_transposed(b, z.factor, dstate.factor, dv);
  Val found = linear_scaled_product(b, t_mma_transposed, z, dstate);
  return MAP(b, ir_fma(b, x[0], x[1], x[2]), found, load_gate_column(d, item, UPDATE_UNITS), dv);
}

Val chunk_precise_dv(const Linear *d, ChunkItem item, Val dout) {
  Builder *b = d->b;
  Val dv = linear_has(d, ROLE_DOUT) ? through_outputs(d, item, dout)
                                    : t_fill(b, ir_f32(b, 0), d->schedule.keys, d->value_size);
  CHANNEL_BLOCKS(d, CHANGING(&dv))
  dv = add_through_state(d, item, block.index, dv);
  return dv;
}
