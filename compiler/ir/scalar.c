#include "compiler/ir/scalar.h"

Val ir_constant(Builder *b, Type type, MlirAttribute value) {
  Val constant = {map_get(&b->constants, value.ptr)};
  if (!constant.ptr) {
    Place place = b->place;
    b->place = (Place){b->entry, mlirBlockGetFirstOperation(b->entry)};
    constant = VAL(b, "arith.constant", type, ATTRS({"value", value}));
    b->place = place;
    map_put(b, &b->constants, value.ptr, constant.ptr);
  }
  return constant;
}

Val ir_int(Builder *b, Type type, int64_t value) {
  int spare = 64 - bits_of(type);
  return ir_constant(b, type, mlirIntegerAttrGet(type, (int64_t)((uint64_t)value << spare) >> spare));
}

Val ir_i32(Builder *b, int64_t value) { return ir_int(b, b->i32, value); }
Val ir_bool(Builder *b, bool value) { return ir_int(b, b->i1, value); }
Val ir_f32(Builder *b, double value) {
  return ir_constant(b, b->f32, mlirFloatAttrDoubleGet(b->context, b->f32, value));
}

bool ir_known(Val value, int64_t *constant) {
  Op op = definition(value);
  if (!op_is(op, "arith.constant") || !mlirTypeIsAInteger(type_of(value)))
    return false;
  *constant = mlirIntegerAttrGetValueInt(attribute(op, "value"));
  return true;
}

static bool is(Val value, int64_t wanted) {
  int64_t constant;
  return ir_known(value, &constant) && constant == wanted;
}

static bool is_float(Val x) { return mlirTypeIsAFloat(type_of(x)); }
static Val binary(Builder *b, const char *name, Val x, Val y) { return VAL(b, name, type_of(x), IN(x, y)); }

Val ir_add(Builder *b, Val x, Val y) {
  int64_t i, j;
  if (ir_known(x, &i) && ir_known(y, &j))
    return ir_int(b, type_of(x), (int64_t)((uint64_t)i + (uint64_t)j));
  return is(x, 0) ? y : is(y, 0) ? x : binary(b, is_float(x) ? "arith.addf" : "arith.addi", x, y);
}

Val ir_sub(Builder *b, Val x, Val y) {
  int64_t j;
  if (ir_known(y, &j))
    return ir_plus(b, x, (int64_t)-(uint64_t)j);
  return binary(b, is_float(x) ? "arith.subf" : "arith.subi", x, y);
}

Val ir_mul(Builder *b, Val x, Val y) {
  int64_t i, j;
  if (ir_known(x, &i) && ir_known(y, &j))
    return ir_int(b, type_of(x), (int64_t)((uint64_t)i * (uint64_t)j));
  if (is(x, 0) || is(y, 1))
    return x;
  return is(y, 0) || is(x, 1) ? y : binary(b, is_float(x) ? "arith.mulf" : "arith.muli", x, y);
}

Val ir_min(Builder *b, Val x, Val y) { return binary(b, is_float(x) ? "arith.minnumf" : "arith.minsi", x, y); }
Val ir_max(Builder *b, Val x, Val y) { return binary(b, is_float(x) ? "arith.maxnumf" : "arith.maxsi", x, y); }
Val ir_clamp(Builder *b, Val x, Val low, Val high) { return ir_min(b, ir_max(b, x, low), high); }

Val ir_to_f32(Builder *b, Val integer) { return VAL(b, "arith.sitofp", b->f32, IN(integer)); }
Val ir_to_i32(Builder *b, Val real) { return VAL(b, "arith.fptosi", b->i32, IN(real)); }

/* A constant of all ones reads as -1, and so does true. */
Val ir_and(Builder *b, Val x, Val y) {
  return is(x, 0) || is(y, -1) ? x : is(y, 0) || is(x, -1) ? y : binary(b, "arith.andi", x, y);
}

Val ir_or(Builder *b, Val x, Val y) {
  return is(y, 0) || is(x, -1) ? x : is(x, 0) || is(y, -1) ? y : binary(b, "arith.ori", x, y);
}

Val ir_xor(Builder *b, Val x, Val y) { return is(y, 0) ? x : binary(b, "arith.xori", x, y); }
Val ir_not(Builder *b, Val flag) {
  int64_t known;
  return ir_known(flag, &known) ? ir_bool(b, !known) : ir_xor(b, flag, ir_bool(b, true));
}

Val ir_fma(Builder *b, Val x, Val y, Val addend) { return VAL(b, "math.fma", type_of(x), IN(x, y, addend)); }

Val ir_negate(Builder *b, Val x) {
  return is_float(x) ? VAL(b, "arith.negf", type_of(x), IN(x)) : ir_sub(b, ir_int(b, type_of(x), 0), x);
}

Val ir_div(Builder *b, Val x, Val y) {
  return is(y, 1) ? x : binary(b, is_float(x) ? "arith.divf" : "arith.divui", x, y);
}
Val ir_rem(Builder *b, Val x, Val y) { return is(y, 1) ? ir_int(b, type_of(x), 0) : binary(b, "arith.remui", x, y); }
Val ir_shift_right(Builder *b, Val x, int bits) { return binary(b, "arith.shrui", x, ir_int(b, type_of(x), bits)); }

Val ir_take_digit(Builder *b, Val *number, Val base) {
  Val whole = *number;
  *number = ir_div(b, whole, base);
  return ir_sub(b, whole, ir_mul(b, *number, base));
}

Val ir_plus(Builder *b, Val x, int64_t constant) { return ir_add(b, x, ir_int(b, type_of(x), constant)); }
Val ir_times(Builder *b, Val x, int64_t constant) { return ir_mul(b, x, ir_int(b, type_of(x), constant)); }
Val ir_scaled(Builder *b, Val x, double factor) { return ir_mul(b, x, ir_f32(b, factor)); }
Val ir_exp2(Builder *b, Val x) { return VAL(b, "math.exp2", type_of(x), IN(x)); }
Val ir_log2(Builder *b, Val x) { return VAL(b, "math.log2", type_of(x), IN(x)); }

Val ir_compare(Builder *b, Val x, Comparison comparison, Val y) {
  static const int float_predicates[] = {[CMP_EQ] = 1, [CMP_NE] = 13, [CMP_LT] = 4,
                                         [CMP_LE] = 5, [CMP_GT] = 2,  [CMP_GE] = 3};
  if (is_float(x))
    return VAL(b, "arith.cmpf", b->i1, IN(x, y), ATTRS({"predicate", attr_i64(b, float_predicates[comparison])}));
  return VAL(b, "arith.cmpi", b->i1, IN(x, y), ATTRS({"predicate", attr_i64(b, comparison)}));
}

Val ir_select(Builder *b, Val condition, Val yes, Val no) {
  int64_t known;
  if (ir_known(condition, &known))
    return known ? yes : no;
  return VAL(b, "arith.select", type_of(yes), IN(condition, yes, no));
}

static Val word_pair(Builder *b, const Val *words, int count, int first) {
  Val low = VAL(b, "arith.extui", b->i64, IN(words[first]));
  if (first + 1 == count)
    return low;
  Val high = VAL(b, "arith.extui", b->i64, IN(words[first + 1]));
  return ir_or(b, low, binary(b, "arith.shli", high, ir_int(b, b->i64, 32)));
}

Val ir_bit_as_sign(Builder *b, const Val *words, int count, Val bit) {
  Val places = ir_and(b, ir_xor(b, bit, ir_i32(b, -1)), ir_i32(b, count == 1 ? 31 : 63));
  if (count == 1)
    return binary(b, "arith.shli", words[0], places);
  Val pair = word_pair(b, words, count, 0);
  for (int i = 2; i < count; i += 2) {
    Val later = word_pair(b, words, count, i);
    pair = ir_select(b, ir_compare(b, bit, CMP_GE, ir_i32(b, 32 * i)), later, pair);
  }
  Val moved = binary(b, "arith.shli", pair, VAL(b, "arith.extui", b->i64, IN(places)));
  return ir_resize(b, ir_shift_right(b, moved, 32), b->i32);
}

Val ir_has_bit(Builder *b, const Val *words, int count, Val bit) {
  return ir_compare(b, ir_bit_as_sign(b, words, count, bit), CMP_LT, ir_i32(b, 0));
}

Val ir_resize(Builder *b, Val x, Type type) {
  int64_t known;
  if (ir_known(x, &known))
    return ir_int(b, type, known);
  if (same_type(type_of(x), type))
    return x;
  return VAL(b, bits_of(type) > bits_of(type_of(x)) ? "arith.extsi" : "arith.trunci", type, IN(x));
}

Val ir_low_bits(Builder *b, Val count) {
  Val shift = ir_resize(b, ir_clamp(b, count, ir_i32(b, 0), ir_i32(b, 32)), b->i64);
  return ir_resize(b, ir_plus(b, VAL(b, "arith.shli", b->i64, IN(ir_int(b, b->i64, 1), shift)), -1), b->i32);
}

Val ir_is_below(Builder *b, Val x, Val y) {
  enum { UNSIGNED_LESS = 6 };
  return VAL(b, "arith.cmpi", b->i1, IN(x, y), ATTRS({"predicate", attr_i64(b, UNSIGNED_LESS)}));
}
