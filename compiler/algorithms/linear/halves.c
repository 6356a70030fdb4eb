/* Products of nearly f32 precision, and of any range. */
#include "compiler/algorithms/linear/linear.h"

#include "compiler/ir/functions.h"

Val linear_narrow(Builder *b, Val tile, Type type) { return t_cast(b, tile, type, "nearest-even", true); }

/* What a state may be multiplied by. The way forward applies two scales at once, which share it. */
enum { MOST_DOUBLINGS = 80 };

static Val finite_size(Builder *b, Val x) {
  Val is_finite = ir_is_finite(b, x);
  return ir_keep_if(b, is_finite, ir_abs(b, x));
}

static Val row_peaks(Builder *b, Val tile) {
  return t_reduce(b, "max", MAP(b, finite_size(b, x[0]), tile), 1, NO_TILE);
}

static Val scales_for(const Linear *d, Val peaks) {
  return MAP(d->b, ir_fp16_scale(d->b, x[0], d->is_backward ? MOST_DOUBLINGS : MOST_DOUBLINGS / 2), peaks);
}

Val linear_row_scales(const Linear *d, Val tile) {
  return linear_is_scaled(d) ? scales_for(d, row_peaks(d->b, tile)) : NO_TILE;
}

Val linear_whole_scale(const Linear *d, Val tile) {
  return linear_is_scaled(d) ? scales_for(d, t_reduce_column(d->b, "max", row_peaks(d->b, tile))) : NO_TILE;
}

Scaled linear_scaled(const Linear *d, Val tile, Val scales) {
  return (Scaled){linear_narrow(d->b, linear_times(d->b, tile, scales), d->type), scales};
}

Scaled linear_scaled_rows(const Linear *d, Val tile) { return linear_scaled(d, tile, linear_row_scales(d, tile)); }

Val linear_carried(const Linear *d, Val tile) {
  return linear_is_scaled(d) ? tile : linear_narrow(d->b, tile, d->type);
}

Val linear_times(Builder *b, Val tile, Val scales) {
  return scales.ptr ? MAP(b, ir_mul(b, x[0], x[1]), tile, scales) : tile;
}

Val linear_plus(Builder *b, Val left, Val right) { return MAP(b, ir_add(b, x[0], x[1]), left, right); }

Val linear_negated(Builder *b, Val tile) { return MAP(b, ir_negate(b, x[0]), tile); }

Val linear_add_product(Builder *b, Val sum, Val left, Val right) {
  return MAP(b, ir_fma(b, x[1], x[2], x[0]), sum, left, right);
}

Val linear_largest(Builder *b, Val tile) {
  return t_extract(b, t_reduce_column(b, "max", columns_of(tile) > 1 ? t_reduce(b, "max", tile, 1, NO_TILE) : tile));
}

Val linear_dots(Builder *b, Val left, Val right, Val addend) {
  return t_sum_products(b, linear_times(b, left, right), 1, addend);
}

Val linear_over(Builder *b, Val tile, Val scales) {
  return scales.ptr ? linear_times(b, tile, MAP(b, ir_div(b, ir_f32(b, 1), x[0]), scales)) : tile;
}

Val linear_remainder(Builder *b, Val tile, Val high) {
  return linear_narrow(b, MAP(b, ir_sub(b, x[0], x[1]), tile, t_widen(b, high)), element_of(high));
}

Halves linear_split(Builder *b, Val tile, Type type) {
  Val high = linear_narrow(b, tile, type);
  return (Halves){high, linear_remainder(b, tile, high)};
}

Halves linear_shared_halves(Builder *b, Val tile, Type type) {
  Halves halves = linear_split(b, tile, type);
  halves.high = t_write(b, halves.high);
  halves.low = t_write(b, halves.low);
  return halves;
}

Val linear_multiply(Builder *b, Product *product, Halves left, Halves right, Val addend) {
  addend = product(b, left.high, right.high, addend);
  if (left.low.ptr)
    addend = product(b, left.low, right.high, addend);
  return right.low.ptr ? product(b, left.high, right.low, addend) : addend;
}

Scaled linear_right_factor(const Linear *d, Val tile, bool in_halves) {
  Builder *b = d->b;
  if (same_type(element_of(tile), d->type))
    return (Scaled){t_write(b, tile)};
  Val scale = linear_whole_scale(d, tile);
  tile = linear_times(b, tile, scale);
  Halves slots =
      in_halves ? linear_shared_halves(b, tile, d->type) : (Halves){t_write(b, linear_narrow(b, tile, d->type))};
  return (Scaled){.factor = slots.high, .low = slots.low, .scales = scale};
}

Val linear_scaled_product(Builder *b, Product *product, Scaled left, Scaled right) {
  Val found = linear_multiply(b, product, (Halves){left.factor, left.low}, (Halves){right.factor, right.low}, NO_TILE);
  return linear_over(b, linear_over(b, found, left.scales), right.scales);
}
