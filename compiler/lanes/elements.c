/* A lane's elements of a tile, and where the lane stands in a layout. */
#include "compiler/lanes/lowering.h"

/* ---- LLVM values ---- */

Val ll_bitcast(Builder *b, Val value, Type type) {
  return same_type(type_of(value), type) ? value : VAL(b, "llvm.bitcast", type, IN(value));
}

Val ll_zero(Builder *b, Type type) { return VAL(b, "llvm.mlir.zero", type); }
Val ll_poison(Builder *b, Type type) { return VAL(b, "llvm.mlir.poison", type); }

Val ll_vector(Builder *b, const Val *items, int count) {
  if (count == 1)
    return items[0];
  Val vector = ll_poison(b, ir_vector_type(type_of(items[0]), count));
  for (int i = 0; i < count; i++)
    vector = VAL(b, "llvm.insertelement", type_of(vector), IN(vector, items[i], ir_i32(b, i)));
  return vector;
}

Val ll_offset(Builder *b, Val pointer, Val bytes) {
  int64_t known;
  if (ir_known(bytes, &known) && !known)
    return pointer;
  MlirAttribute one_dynamic_index = mlirDenseI32ArrayGet(b->context, 1, (int32_t[]){INT32_MIN});
  return VAL(b, "llvm.getelementptr", type_of(pointer), IN(pointer, bytes),
             ATTRS({"rawConstantIndices", one_dynamic_index}, {"elem_type", mlirTypeAttrGet(b->i8)}));
}

Op ll_assembly(Builder *b, const char *text, const char *constraints, Type type, Val *inputs, int count) {
  return OP(b, "llvm.inline_asm", .in = inputs, .in_count = count, .out = &type, .out_count = type.ptr != NULL,
            ATTRS({"asm_string", attr_text(b, text)}, {"constraints", attr_text(b, constraints)},
                  {"has_side_effects", attr_flag(b, true)}));
}

Val ll_intrinsic(Builder *b, const char *name, Type type, const Val *arguments, int count) {
  Op call = OP(b, "llvm.call_intrinsic", .in = arguments, .in_count = count, .out = &type, .out_count = !!type.ptr,
               ATTRS({"intrin", attr_text(b, name)},
                     {"operandSegmentSizes", mlirDenseI32ArrayGet(b->context, 2, (int32_t[]){count, 0})},
                     {"op_bundle_sizes", mlirDenseI32ArrayGet(b->context, 0, NULL)}));
  return type.ptr ? result(call, 0) : (Val){0};
}

static int items_of(Val value) { return mlirTypeIsAVector(type_of(value)) ? size_of(value, 0) : 1; }

static Val item(Builder *b, Val vector, int index) {
  if (!mlirTypeIsAVector(type_of(vector)))
    return vector;
  return VAL(b, "llvm.extractelement", element_of(vector), IN(vector, ir_i32(b, index)));
}

/* ---- Elements ---- */

Lanes *lanes_new(Lowering *l, Layout layout, Type element) {
  Lanes *lanes = NEW(l->b, Lanes, 1);
  Type stored = bits_of(element) < 32 ? mlirIntegerTypeGet(l->b->context, (unsigned)bits_of(element)) : element;
  *lanes = (Lanes){.layout = layout, .type = stored, .count = digits_size(&layout.reg)};
  lanes->at = NEW(l->b, Element, lanes->count);
  return lanes;
}

Lanes *lanes_for(Lowering *l, Val old_tile) {
  Lanes *lanes = lanes_new(l, layout_of(l->b, old_tile), element_of(old_tile));
  map_put(l->b, &l->objects, old_tile.ptr, lanes);
  return lanes;
}

const Lanes *lanes_of(const Lowering *l, Val old_tile) { return map_get(&l->objects, old_tile.ptr); }

static int per_word(const Lanes *lanes) { return bits_of(lanes->type) < 32 ? 32 / bits_of(lanes->type) : 1; }

Val lanes_word(Lowering *l, const Lanes *lanes, int index) {
  Element element = lanes->at[index];
  bool is_plain = mlirTypeIsAVector(type_of(element.base)) && same_type(element_of(element.base), lanes->type);
  return element.in_vector && !is_plain ? item(l->b, element.base, element.index / per_word(lanes)) : (Val){0};
}

Val lanes_get(Lowering *l, const Lanes *lanes, int index) {
  Builder *b = l->b;
  Element element = lanes->at[index];
  if (!element.in_vector)
    return element.offset ? ir_plus(b, element.base, element.offset) : element.base;
  Val word = lanes_word(l, lanes, index);
  if (!word.ptr)
    return item(b, element.base, element.index);
  return item(b, ll_bitcast(b, word, ir_vector_type(lanes->type, per_word(lanes))), element.index % per_word(lanes));
}

void lanes_set(Lanes *lanes, int index, Val value) { lanes->at[index] = (Element){value}; }

Type packed_type(Lowering *l, const Lanes *lanes, int count) {
  if (per_word(lanes) == 1 || count < per_word(lanes))
    return ir_vector_type(lanes->type, count);
  return ir_vector_type(l->b->i32, count / per_word(lanes));
}

const int *word_order(Builder *b, const Lanes *lanes) {
  const Digits *reg = &lanes->layout.reg;
  if (bits_of(lanes->type) != 8 || lanes->count % 8 || layout_run(&lanes->layout) != 2 || reg->at[1].axis != ROW)
    return NULL;
  int *order = NEW(b, int, lanes->count);
  for (int i = 0; i < lanes->count; i++)
    order[i] = (i & ~6) | (i & 2) << 1 | (i & 4) >> 1;
  return order;
}

static int nth(const int *order, int index) { return order ? order[index] : index; }

/* Whether the registers are consecutive items of one vector, from a multiple of their count on. */
static bool are_together(const Lanes *lanes, const int *order, int first, int count) {
  Element start = lanes->at[nth(order, first)];
  for (int i = 0; i < count; i++) {
    Element element = lanes->at[nth(order, first + i)];
    if (!element.in_vector || !same(element.base, start.base) || element.index != start.index + i)
      return false;
  }
  return start.index % count == 0;
}

/* Whether four bytes have the same place in four words, as when a lane transposes a patch. */
static bool lie_across_words(const Lanes *lanes, const int *order, int first) {
  for (int i = 0; i < 4; i++) {
    Element element = lanes->at[nth(order, first + i)];
    bool is_in_word =
        element.in_vector &&
        bits_of(mlirTypeIsAVector(type_of(element.base)) ? element_of(element.base) : type_of(element.base)) == 32;
    if (!is_in_word || element.index % 4 != lanes->at[nth(order, first)].index % 4)
      return false;
  }
  return true;
}

/* Neighbouring columns share the first step, so each costs two instructions. LLVM's own way takes about six. */
static Val pack_across_words(Lowering *l, const Lanes *lanes, const int *order, int first) {
  int place = lanes->at[nth(order, first)].index % 4, even = place & 2, half = 2 * (place & 1);
  Val pairs[2];
  for (int i = 0; i < 2; i++) {
    Val low = lanes_word(l, lanes, nth(order, first + 2 * i)),
        high = lanes_word(l, lanes, nth(order, first + 2 * i + 1));
    pairs[i] = l->target->family->pick_bytes(l, low, high, (int[]){even, 4 + even, even + 1, 5 + even});
  }
  return l->target->family->pick_bytes(l, pairs[0], pairs[1], (int[]){half, half + 1, 4 + half, 5 + half});
}

Val lanes_pack(Lowering *l, const Lanes *lanes, const int *order, int first, int count) {
  Builder *b = l->b;
  Element start = lanes->at[nth(order, first)];
  int per = per_word(lanes), words = count / per;
  if (words && are_together(lanes, order, first, count)) {
    if (items_of(start.base) == words)
      return start.base;
    if (words == 1)
      return item(b, start.base, start.index / per);
  }
  if (per == 4 && count == 4 && lie_across_words(lanes, order, first))
    return pack_across_words(l, lanes, order, first);
  int parts = words > 1 ? words : count;
  Val *items = NEW(b, Val, parts);
  for (int i = 0; i < parts; i++)
    items[i] =
        words > 1 ? lanes_pack(l, lanes, order, first + i * per, per) : lanes_get(l, lanes, nth(order, first + i));
  return ll_bitcast(b, ll_vector(b, items, parts), packed_type(l, lanes, count));
}

void lanes_unpack(Lanes *lanes, const int *order, int first, int count, Val packed) {
  for (int i = 0; i < count; i++)
    lanes->at[nth(order, first + i)] = (Element){packed, count > 1, i};
}

/* ---- Positions ---- */

static bool is_power_of_two(int value) { return (value & (value - 1)) == 0; }

/* `size` values of a number's digits from `place` up. The top ones need no remainder. */
static Val field(Builder *b, Val number, int place, int size, int total) {
  if (place > 1)
    number = is_power_of_two(place) ? ir_shift_right(b, number, __builtin_ctz((unsigned)place))
                                    : ir_div(b, number, ir_i32(b, place));
  if (place * size == total)
    return number;
  return is_power_of_two(size) ? ir_and(b, number, ir_i32(b, size - 1)) : ir_rem(b, number, ir_i32(b, size));
}

/* A weight need only be linear within each bit, so bits are joined into fields as far as it stays so. */
static Val number_sum(Builder *b, Val number, const Digits *digits, Weight weight, const void *data) {
  Val sum = ir_i32(b, 0);
  int total = digits_size(digits);
  for (int place = 1; place < total;) {
    int unit = weight(data, digits_point(digits, place)), size = 1;
    do
      size *= total / place / size % 2 ? total / place / size : 2;
    while (place * size < total && weight(data, digits_point(digits, place * size)) == unit * size);
    if (unit)
      sum = ir_add(b, sum, ir_times(b, field(b, number, place, size, total), unit));
    place *= size;
  }
  return sum;
}

Val thread_sum(Lowering *l, const Layout *layout, Weight weight, const void *data) {
  Val in_wave = number_sum(l->b, l->lane, &layout->lane, weight, data);
  return ir_add(l->b, in_wave, number_sum(l->b, l->wave, &layout->wave, weight, data));
}

static int coordinate(const void *axis, Point point) { return point.at[*(const Direction *)axis]; }

Val thread_position(Lowering *l, const Layout *layout, Direction axis) {
  return thread_sum(l, layout, coordinate, &axis);
}

static Val copy_number(Builder *b, Val number, const Digits *digits) {
  Val copy = ir_i32(b, 0);
  for (int i = 0, place = 1; i < digits->count; place *= digits->at[i++].size)
    if (digits->at[i].axis == NOWHERE)
      copy = ir_or(b, copy, field(b, number, place, digits->at[i].size, digits_size(digits)));
  return copy;
}

Val thread_is_first_copy(Lowering *l, const Layout *layout) {
  Builder *b = l->b;
  Val in_wave = copy_number(b, l->lane, &layout->lane);
  Val copy = ir_or(b, in_wave, copy_number(b, l->wave, &layout->wave));
  int64_t known;
  return ir_known(copy, &known) ? ir_bool(b, true) : ir_compare(b, copy, CMP_EQ, ir_i32(b, 0));
}
