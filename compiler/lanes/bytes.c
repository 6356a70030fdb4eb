/* Conversions from f32 to whole numbers in bytes. */
#include "compiler/lanes/lowering.h"

enum { PER_WORD = 4 };

/* Adding 1.5 x 2^23 rounds to nearest even, and leaves the number in the lowest byte. */
void convert_int8(Lowering *l, const Lanes *from, bool in_range, Lanes *to) {
  Builder *b = l->b;
  for (int i = 0; i < from->count; i++) {
    Val value = lanes_get(l, from, i);
    if (!in_range)
      value = ir_clamp(b, value, ir_f32(b, -INT8_MAX), ir_f32(b, INT8_MAX));
    value = ir_add(b, value, ir_f32(b, 0x1.8p23));
    to->at[i] = (Element){ll_bitcast(b, value, b->i32), true, 0};
  }
}

void round_to_bytes(Lowering *l, const Lanes *from, Lanes *to) {
  if (from->count % PER_WORD)
    ir_fail(l->b, "a cast to bits needs whole words in each lane");
  for (int first = 0; first < from->count; first += PER_WORD) {
    Val values[PER_WORD];
    for (int i = 0; i < PER_WORD; i++)
      values[i] = lanes_get(l, from, first + i);
    lanes_unpack(to, NULL, first, PER_WORD, l->target->family->pack_bytes(l, values));
  }
}
