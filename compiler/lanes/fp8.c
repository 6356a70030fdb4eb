/* Conversions between f32 and types of 8 bits, a word of four values at a time. */
#include "compiler/ir/functions.h"
#include "compiler/lanes/lowering.h"

#include <math.h>

enum { PER_WORD = 4 };

/* e5m2 is the upper byte of an fp16. An int8 plus 128 is the lower byte of that sum plus 1024. Both go by way of fp16,
 * which a cast to that type then undoes. */
static void widen_through_fp16(Lowering *l, attnc_dtype dtype, Val word, const int places[PER_WORD],
                               Val values[PER_WORD]) {
  enum { FP16_1024 = 0x6400, FP16_1152 = 0x6480, FILLER = 5 };
  Builder *b = l->b;
  Type half = mlirF16TypeGet(b->context), halves = ir_vector_type(half, 2);
  bool is_int8 = dtype == ATTNC_I8;
  word = is_int8 ? ir_xor(b, word, ir_i32(b, (int32_t)0x80808080)) : word;
  for (int i = 0; i < PER_WORD; i += 2) {
    int even = places[i], odd = places[i + 1];
    const int *order = is_int8 ? (int[]){even, FILLER, odd, FILLER} : (int[]){FILLER, even, FILLER, odd};
    Val pair = ll_bitcast(b, l->target->family->pick_bytes(l, word, ir_i32(b, is_int8 ? FP16_1024 : 0), order), halves);
    if (is_int8)
      pair = VAL(b, "llvm.fsub", halves, IN(pair, ll_bitcast(b, ir_i32(b, FP16_1152 * 0x10001), halves)));
    for (int j = 0; j < 2; j++) {
      Val value = VAL(b, "llvm.extractelement", half, IN(pair, ir_i32(b, j)));
      values[i + j] = VAL(b, "llvm.fpext", b->f32, IN(value));
    }
  }
}

/* The word that holds these registers, at `places`. Where one already has them in any order, none is made. */
static Val word_with(Lowering *l, const Lanes *from, const int order[PER_WORD], int places[PER_WORD]) {
  Element start = from->at[order[0]];
  Val word = start.in_vector ? lanes_word(l, from, order[0]) : (Val){0};
  for (int i = 0; i < PER_WORD; i++) {
    Element element = from->at[order[i]];
    if (!same(element.base, start.base) || element.index / PER_WORD != start.index / PER_WORD)
      word.ptr = NULL;
  }
  for (int i = 0; i < PER_WORD; i++)
    places[i] = word.ptr ? from->at[order[i]].index % PER_WORD : i;
  return word.ptr ? word : lanes_pack(l, from, order, 0, PER_WORD);
}

static void widen(Lowering *l, attnc_dtype dtype, const Lanes *from, Lanes *to) {
  for (int first = 0; first < from->count; first += PER_WORD) {
    int order[PER_WORD], places[PER_WORD];
    for (int i = 0; i < PER_WORD; i++)
      order[i] = first + i < from->count ? first + i : first;
    Val values[PER_WORD];
    if (dtype == l->target->chip->fp8)
      l->target->family->widen_fp8(l, lanes_pack(l, from, order, 0, PER_WORD), values);
    else
      widen_through_fp16(l, dtype, word_with(l, from, order, places), places, values);
    for (int i = 0; i < PER_WORD && first + i < from->count; i++)
      lanes_set(to, first + i, values[i]);
  }
}

/* To nearest even. Adding a power of two leaves a subnormal's multiple of the least value in the last bits. */
static Val nearest_byte(Builder *b, attnc_dtype dtype, Val value) {
  enum { F32_FRACTION = 23, F32_BIAS = 127, NAN_BITS = 0x7f, SIGN = 0x80 };
  int fraction = dtype == ATTNC_FP8_E5M2 ? 2 : 3, bias = (1 << (6 - fraction)) - 1, dropped = F32_FRACTION - fraction;
  Val size = ir_abs(b, value);
  size = ir_min(b, size, ir_f32(b, dtype_info(dtype)->largest));
  Val bits = ll_bitcast(b, size, b->i32), odd = ir_shift_right(b, bits, dropped);
  odd = ir_and(b, odd, ir_i32(b, 1));
  Val normal = ir_shift_right(b, ir_plus(b, ir_add(b, bits, odd), (1 << (dropped - 1)) - 1), dropped);
  normal = ir_plus(b, normal, -((F32_BIAS - bias) << fraction));
  Val subnormal = ll_bitcast(b, ir_add(b, size, ir_f32(b, ldexp(1, dropped + 1 - bias))), b->i32);
  subnormal = ir_and(b, subnormal, ir_i32(b, (2 << fraction) - 1));
  Val byte = ir_select(b, ir_compare(b, size, CMP_LT, ir_f32(b, ldexp(1, 1 - bias))), subnormal, normal);
  Val is_nan = ir_compare(b, value, CMP_NE, value), sign = ir_shift_right(b, ll_bitcast(b, value, b->i32), 24);
  byte = ir_select(b, is_nan, ir_i32(b, NAN_BITS), byte);
  return ir_or(b, byte, ir_and(b, sign, ir_i32(b, SIGN)));
}

Val narrow_by_hand(Builder *b, attnc_dtype dtype, const Val values[4]) {
  Val word = nearest_byte(b, dtype, values[0]);
  for (int i = 1; i < PER_WORD; i++)
    word = ir_or(b, word, ir_times(b, nearest_byte(b, dtype, values[i]), 1 << 8 * i));
  return word;
}

static void narrow(Lowering *l, attnc_dtype dtype, const Lanes *from, Op cast, Lanes *to) {
  const int *order = word_order(l->b, to);
  for (int first = 0; first < from->count; first += PER_WORD) {
    int count = from->count - first < PER_WORD ? from->count - first : PER_WORD;
    Val values[PER_WORD];
    for (int i = 0; i < PER_WORD; i++)
      values[i] = lanes_get(l, from, order ? order[first + i] : first + i % count);
    Val word = has(cast, "as_bits")      ? l->target->family->pack_bytes(l, values)
               : dtype == ATTNC_FP8_E5M2 ? narrow_by_hand(l->b, dtype, values)
                                         : l->target->family->narrow_fp8(l, values, has(cast, "ignore_nan"));
    for (int i = 0; i < count; i++)
      to->at[order ? order[first + i] : first + i] = (Element){word, true, i};
  }
}

/* Adding 1.5 x 2^23 rounds to nearest even, and leaves the number in the lowest byte. */
static void narrow_to_int8(Lowering *l, const Lanes *from, bool in_range, Lanes *to) {
  Builder *b = l->b;
  for (int i = 0; i < from->count; i++) {
    Val value = lanes_get(l, from, i);
    if (!in_range)
      value = ir_clamp(b, value, ir_f32(b, -INT8_MAX), ir_f32(b, INT8_MAX));
    value = ir_add(b, value, ir_f32(b, 0x1.8p23));
    to->at[i] = (Element){ll_bitcast(b, value, b->i32), true, 0};
  }
}

static bool goes_to_fp16(Op cast) {
  MlirOpOperand use = mlirValueGetFirstUse(result(cast, 0));
  return use.ptr && op_is(mlirOpOperandGetOwner(use), "tile.cast") &&
         mlirTypeIsAF16(element_of(result(mlirOpOperandGetOwner(use), 0)));
}

void convert_fp8(Lowering *l, Op cast, const Lanes *from, Lanes *to) {
  bool widens = mlirTypeIsAF32(to->type);
  attnc_dtype dtype = dtype_of(l->b, element_of(widens ? operand(cast, 0) : result(cast, 0)));
  if (!dtype || (dtype != l->target->chip->fp8 && dtype != ATTNC_FP8_E5M2 && dtype != ATTNC_I8))
    ir_fail(l->b, "%s has no conversion for this type", l->target->chip->name);
  if (widens && dtype == ATTNC_I8 && l->target->family->converts_integers && !goes_to_fp16(cast))
    for (int i = 0; i < from->count; i++)
      lanes_set(to, i, ir_to_f32(l->b, lanes_get(l, from, i)));
  else if (widens)
    widen(l, dtype, from, to);
  else if (dtype == ATTNC_I8)
    narrow_to_int8(l, from, has(cast, "ignore_nan"), to);
  else
    narrow(l, dtype, from, cast, to);
}
