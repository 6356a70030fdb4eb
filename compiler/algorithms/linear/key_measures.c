/* How far dq and dk cancel in the sum over a group, and in the norm. A tile here has a row for each of the two. */
#include "compiler/algorithms/linear/cancelling.h"

#include "compiler/algorithms/linear/chunk.h"

#include "compiler/ir/functions.h"

#include <math.h>

static Val gather_pair(const Linear *d, Temporary rows, Val chunk, int of_dq, int of_dk) {
  Builder *b = d->b;
  Val first = ir_i32(b, of_dq), which = MAP(b, ir_add(b, first, ir_times(b, x[0], of_dk - of_dq)), t_iota(b, 2, 1));
  Val place[] = {chunk, d->head, which, t_iota(b, 1, d->schedule.keys)};
  return t_gather(b, linear_open(d, rows), place, COUNT(place), 1);
}

static Val pair_of(Builder *b, Val dq, Val dk) {
  Val is_dq = MAP(b, ir_compare(b, x[0], CMP_EQ, ir_i32(b, DQ_PART)), t_iota(b, 2, 1));
  return MAP(b, ir_select(b, x[0], x[1], x[2]), is_dq, dq, dk);
}

static Val read_pair(Builder *b, Val dq, Val dk) {
  dq = t_read(b, dq);
  return pair_of(b, dq, t_read(b, dk));
}

/* They are squares of the sums of a row's magnitudes, if its elements are normal. */
GroupSquares linear_group_squares(const Linear *d, Val chunk) {
  Builder *b = d->b;
  Val factors = t_fill(b, ir_f32(b, M_2_PI * columns_of(input_of(d->op, ROLE_K))), 2, d->schedule.keys);
  if (has(d->op, "l2norm")) {
    Linear first = linear_member(d, ir_i32(b, 0));
    Val norms = gather_pair(&first, d->gates, chunk, QUERY_NORMS, KEY_NORMS);
    factors = linear_times(b, linear_times(b, factors, norms), norms);
  }
  GroupSquares sums;
  sums.parts = sums.needed = t_fill(b, ir_f32(b, 0), 2, d->schedule.keys);
  MEMBERS(d, CHANGING(&sums.parts, &sums.needed)) {
    Linear member = linear_member(d, members.index);
    sums.parts = linear_plus(b, sums.parts, gather_pair(&member, d->squares, chunk, DQ_SQUARES, DK_SQUARES));
    sums.needed = linear_plus(b, sums.needed, gather_pair(&member, d->squares, chunk, DQ_NEEDED, DK_NEEDED));
  }
  sums.parts = linear_times(b, sums.parts, factors);
  /* Each member's error may be a single number, and so well above its mean. */
  Val errors = t_scaled(b, sums.parts, ir_f32(b, int_attribute(d->op, "group") > 1 ? 4 : 1));
  sums.needed = linear_add_product(b, linear_needed_squares(d, DQ_MEASURE, errors), sums.needed, factors);
  return sums;
}

/* They count for each member of the group. With low halves, only the rounding of the states is left in them. */
void linear_measure_keys(const Linear *d, Val chunk, GroupSquares group, const Sizes slots[2], Val has_low_halves) {
  Builder *b = d->b;
  Val results = read_pair(b, slots[DQ_PART].result, slots[DK_PART].result);
  Val terms = MAP(b, ir_sqrt(b, x[0]), group.parts), needed = MAP(b, ir_sqrt(b, x[0]), group.needed);
  if (slots[DQ_PART].terms.ptr)
    terms = MAP(b, ir_max(b, x[0], x[1]), terms, read_pair(b, slots[DQ_PART].terms, slots[DK_PART].terms));
  Val rounding = ir_select(b, has_low_halves, ir_f32(b, 0.5), ir_f32(b, 1));
  Val sizes = t_reduce(b, "sum", results, 1, NO_TILE);
  Val falls = t_scaled(b, linear_over(b, t_reduce(b, "sum", terms, 1, NO_TILE), sizes), rounding);
  needed = MAP(b, ir_keep_if(b, ir_compare(b, x[0], CMP_GT, x[1]), x[0]), needed, results);
  Val doubts = t_scaled(b, t_reduce(b, "max", needed, 1, NO_TILE), ir_f32(b, d->schedule.keys));
  MEMBERS(d, NULL, 0) {
    Linear member = linear_member(d, members.index);
    linear_record_fall(&member, chunk, DQ_MEASURE, falls);
    linear_record(&member, chunk, SIZE, DQ_MEASURE, sizes);
    linear_record(&member, chunk, ROW_DOUBT, DQ_MEASURE, doubts);
  }
}
