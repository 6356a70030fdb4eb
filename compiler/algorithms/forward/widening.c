/* Widening a block of FP8 once for all the waves, after which it goes back to shared memory. Latent attention always
 * does, since both products take the same rows. */
#include "compiler/algorithms/forward/forward.h"

/* A word holds the exponents of four scales. */
static Val scale_in_word(Builder *b, Val word, Val column, int group) {
  Val shift = ir_times(b, ir_and(b, ir_div(b, column, ir_i32(b, group)), ir_i32(b, 3)), 8);
  Val exponent = ir_and(b, VAL(b, "arith.shrui", b->i32, IN(word, shift)), ir_i32(b, 0xff));
  return VAL(b, "arith.bitcast", b->f32, IN(ir_times(b, exponent, 1 << 23)));
}

static Val descaled(Builder *b, const RowFormat *format, Val values, Val scales) {
  int columns = columns_of(values);
  if (!format->scales_follow_page)
    return MAP(b, ir_mul(b, x[0], x[1]), values, t_spread(b, scales, format->group, columns));
  Val words = t_spread(b, scales, 4 * format->group, columns);
  return MAP(b, ir_mul(b, x[0], scale_in_word(b, x[1], x[2], format->group)), values, words, t_iota(b, 1, columns));
}

static Val stored_as(Builder *b, Val values, Type element) {
  return t_write(b, t_cast(b, values, element, "truncate", false));
}

KvParts widen_block(const Forward *f, KvParts slots, Type element) {
  Builder *b = f->b;
  const RowFormat *format = format_of(f->op);
  if (is_int8_type(element))
    refuse_schedule(b, "widen_once does not go with int8 queries");
  if (same_type(element_of(slots.v), element))
    return slots;
  Val values = t_widen(b, t_read(b, slots.v));
  if (!format) { /* which is exact */
    KvParts parts = {.v = stored_as(b, values, element)};
    parts.k = slots.k.ptr ? stored_as(b, t_widen(b, t_read(b, slots.k)), element) : NO_TILE;
    return parts;
  }
  values = descaled(b, format, values, slots.scales);
  if (format->fp8_columns < format->v_head_dim) {
    Val rope = t_widen(b, t_spread(b, slots.k, 1, format->v_head_dim)), end = ir_i32(b, format->fp8_columns);
    values = MAP(b, ir_select(b, ir_compare(b, x[2], CMP_LT, end), x[0], x[1]), values, rope,
                 t_iota(b, 1, format->v_head_dim));
    slots.k = NO_TILE;
  }
  return (KvParts){slots.k, t_write(b, t_cast(b, values, element, "nearest-even", false))};
}
