/* Element-wise work, reductions and conversions. */
#include "compiler/ir/functions.h"
#include "compiler/lanes/lowering.h"

#include <math.h>

/* ---- Maps ---- */

/* A comparison of an iota with something else, whose lane's part moves to the other side. Each element then compares
 * a constant, where it would otherwise need an addition, or a register to keep the sum in. */
static int compared_iota(Op map, int tile) {
  Val element = argument(body(map, 0), tile);
  MlirOpOperand use = mlirValueGetFirstUse(element);
  bool single = use.ptr && !mlirOpOperandGetNextUse(use).ptr && op_is(definition(operand(map, tile)), "tile.iota");
  Op user = single ? mlirOpOperandGetOwner(use) : (Op){0};
  if (!op_is(user, "arith.cmpi") || mlirOpOperandGetOperandNumber(use) != 0 ||
      int_attribute(user, "predicate") > CMP_GE)
    return -1;
  Val other = operand(user, 1);
  bool is_ours = mlirValueIsABlockArgument(other) && mlirBlockArgumentGetOwner(other).ptr == body(map, 0).ptr;
  return is_ours && !mlirOpOperandGetNextUse(mlirValueGetFirstUse(other)).ptr
             ? (int)mlirBlockArgumentGetArgNumber(other)
             : -1;
}

static Lanes *copy_lanes(Lowering *l, const Lanes *lanes) {
  Lanes *copy = lanes_new(l, lanes->layout, lanes->type);
  for (int i = 0; i < lanes->count; i++)
    lanes_set(copy, i, lanes_get(l, lanes, i));
  return copy;
}

void lower_map(Lowering *l, Op op) {
  Builder *b = l->b;
  int count = operand_count(op);
  Lanes **tiles = NEW(b, Lanes *, count);
  for (int i = 0; i < count; i++)
    tiles[i] = copy_lanes(l, lanes_of(l, operand(op, i)));
  for (int i = 0; i < count; i++) {
    int other = compared_iota(op, i);
    const Lanes *iota = lanes_of(l, operand(op, i));
    for (int j = 0; other >= 0 && j < iota->count; j++)
      lanes_set(tiles[i], j, ir_i32(b, iota->at[j].offset));
    for (int j = 0; other >= 0 && j < tiles[other]->count; j++)
      lanes_set(tiles[other], j, ir_sub(b, tiles[other]->at[j].base, iota->at[0].base));
  }

  Lanes *mapped_tile = lanes_for(l, result(op, 0));
  if (has(op, "weight")) {
    roll_map(l, op, tiles, mapped_tile);
    return;
  }
  for (int index = 0; index < mapped_tile->count; index++) {
    Point point = digits_point(&mapped_tile->layout.reg, index);
    for (int i = 0; i < count; i++)
      set_scalar(l, argument(body(op, 0), i), tiles[i]->at[digits_index(&tiles[i]->layout.reg, point)].base);
    lower_block(l, body(op, 0));
    lanes_set(mapped_tile, index, scalar_of(l, operand(terminator(op, 0), 0)));
  }
}

/* Its formula is built aside and then lowered, since the family has its own lowering for some of its steps. */
void lower_long_function(Lowering *l, Op op) {
  Builder *b = l->b;
  Val operands[] = {operand(op, 0), operand(op, operand_count(op) - 1)};
  Op holder = OP(b, "scf.execute_region", .regions = 1);
  Place outside = ir_at_end(b, ir_add_block(b, holder, 0, NULL, 0));
  Val value = ir_expand(b, op_name(op), operands);
  b->place = outside;
  FOR_EACH_OP(step, body(holder, 0))
    lower_plain_op(l, step);
  set_scalar(l, result(op, 0), scalar_of(l, value));
  FOR_EACH_OP(step, body(holder, 0)) /* a later value may get the same address */
    map_put(b, &l->values, result(step, 0).ptr, NULL);
  mlirOperationDestroy(holder);
}

void lower_iota(Lowering *l, Op op) {
  Lanes *iota = lanes_for(l, result(op, 0));
  Direction axis = rows_of(result(op, 0)) > 1 ? ROW : COLUMN;
  Val position = thread_position(l, &iota->layout, axis);
  for (int i = 0; i < iota->count; i++)
    iota->at[i] = (Element){position, .offset = digits_point(&iota->layout.reg, i).at[axis]};
}

void lower_bit(Lowering *l, Op op) { set_scalar(l, result(op, 0), ir_and(l->b, l->lane, ir_i32(l->b, 31))); }

void lower_relabelling(Lowering *l, Op op) { lanes_for(l, result(op, 0))->at = lanes_of(l, operand(op, 0))->at; }

Val lane_any(Lowering *l, Op op) {
  const Lanes *flags = lanes_of(l, operand(op, 0));
  if (has(op, "beyond")) {
    Val largest = ir_abs(l->b, lanes_get(l, flags, 0));
    for (int i = 1; i < flags->count; i++)
      largest = ir_max(l->b, largest, ir_abs(l->b, lanes_get(l, flags, i)));
    return ir_compare(l->b, largest, CMP_GT, ir_constant(l->b, l->b->f32, attribute(op, "beyond")));
  }
  Val any = ir_bool(l->b, false);
  for (int i = 0; i < flags->count; i++)
    any = ir_or(l->b, any, lanes_get(l, flags, i));
  return any;
}

/* ---- Reductions ---- */

void lower_reduce(Lowering *l, Op op) {
  Builder *b = l->b;
  Val (*join)(Builder *, Val, Val) = strcmp(text_attribute(op, "kind"), "max") ? ir_add : ir_max;
  const Lanes *tile = lanes_of(l, operand(op, 0));
  const Lanes *start = operand_count(op) == 2 ? lanes_of(l, operand(op, 1)) : NULL;
  const Digits *lane = &tile->layout.lane;
  int columns = columns_of(result(op, 0)), waves = digits_size_along(&tile->layout.wave, COLUMN);
  int holders = waves * digits_size_along(lane, COLUMN);
  bool is_partial = columns > 1 && columns == holders;
  if (columns % waves || holders % columns)
    refuse_schedule(b,
                    "a reduction needs each row in one wave, or gives a column for each of the row's waves or lanes");

  Lanes *reduced = lanes_for(l, result(op, 0));
  for (int i = 0; start && is_partial && i < reduced->count; i++)
    lanes_set(reduced, i, lanes_get(l, start, i));
  /* A maximum's last columns may form a second chain, so that no instruction waits for the one before it. */
  int second_half = l->splits_maxima && join == ir_max ? (columns_of(operand(op, 0)) + 1) / 2 : INT32_MAX;
  Element *second = NEW(b, Element, reduced->count);
  for (int i = 0; i < tile->count; i++) {
    Point point = digits_point(&tile->layout.reg, i);
    bool is_second = l->pairs_sums && join == ir_add ? point.at[COLUMN] % 2 : point.at[COLUMN] >= second_half;
    Element *into = &(is_second ? second : reduced->at)[digits_index(&reduced->layout.reg, point)];
    Val element = lanes_get(l, tile, i);
    Op maker = definition(element);
    if (into->base.ptr && join == ir_add && has(op, "fused") && op_is(maker, "arith.mulf"))
      into->base = ir_fma(b, operand(maker, 0), operand(maker, 1), into->base);
    else
      into->base = into->base.ptr ? join(b, into->base, element) : element;
  }
  for (int i = 0; i < reduced->count; i++)
    if (second[i].base.ptr)
      lanes_set(reduced, i, join(b, reduced->at[i].base, second[i].base));
  for (int i = 0; !is_partial && i < reduced->count; i++) {
    Val value = reduced->at[i].base;
    for (int distance = 1; distance < digits_size(lane); distance *= 2)
      if (digits_point(lane, distance).at[COLUMN] && !digits_point(&reduced->layout.lane, distance).at[COLUMN])
        value = l->target->family->join_lanes(l, value, distance, join);
    lanes_set(reduced, i, start ? join(b, value, lanes_get(l, start, i)) : value);
  }
}

/* ---- Conversions ---- */

/* A word whose upper half is the value in bf16. */
static Val round_bits(Builder *b, Val value, const char *rounding, bool ignore_nan) {
  Val bits = ll_bitcast(b, value, b->i32);
  if (!strcmp(rounding, "truncate"))
    return bits; /* arithmetic gives quiet NaNs, which stay NaN */
  Val rounded = !strcmp(rounding, "nearest-away")
                    ? ir_plus(b, bits, 0x8000)
                    : ir_plus(b, ir_add(b, bits, ir_and(b, ir_shift_right(b, bits, 16), ir_i32(b, 1))), 0x7fff);
  return ignore_nan ? rounded : ir_select(b, ir_compare(b, value, CMP_NE, value), ir_i32(b, 0x7fff0000), rounded);
}

static Val either_is_nan(Builder *b, Val x, Val y) {
  enum { UNORDERED = 14 };
  return VAL(b, "arith.cmpf", b->i1, IN(x, y), ATTRS({"predicate", attr_i64(b, UNORDERED)}));
}

/* One comparison finds a NaN in two values, and a rare branch then gives each one bits that rounding cannot carry out
 * of. */
static const Lanes *with_plain_nans(Lowering *l, const Lanes *from) {
  Builder *b = l->b;
  Val *values = NEW(b, Val, from->count), any = ir_bool(b, false);
  for (int i = 0; i < from->count; i++) {
    values[i] = lanes_get(l, from, i);
    any = i % 2 ? ir_or(b, any, either_is_nan(b, values[i - 1], values[i])) : any;
  }
  IR_SCOPE(b, branch, ir_if_begin(b, any, ir_variables(b, values, from->count), from->count)) {
    ir_set(branch.op, ATTR_RARE, attr_flag(b, true));
    for (int i = 0; i < from->count; i++)
      values[i] = ir_select(b, either_is_nan(b, values[i], values[i]), ir_f32(b, NAN), values[i]);
  }
  Lanes *plain = lanes_new(l, from->layout, b->f32);
  for (int i = 0; i < from->count; i++)
    lanes_set(plain, i, values[i]);
  return plain;
}

static Val widen_bits(Builder *b, Val bits, Type narrow) {
  return VAL(b, "llvm.fpext", b->f32, IN(ll_bitcast(b, bits, narrow)));
}

/* The upper bf16 of a word is already in place. ptxas would take two instructions to move it down and up again. */
static void widen(Lowering *l, const Lanes *from, Type narrow, Lanes *to) {
  Builder *b = l->b;
  for (int i = 0; i < from->count; i++) {
    Val word = mlirTypeIsABF16(narrow) && from->at[i].index % 2 ? lanes_word(l, from, i) : (Val){0};
    lanes_set(to, i,
              word.ptr ? ll_bitcast(b, ir_and(b, word, ir_i32(b, -0x10000)), b->f32)
                       : widen_bits(b, lanes_get(l, from, i), narrow));
  }
}

void lower_extension(Lowering *l, Op op) {
  if (bits_of(type_of(operand(op, 0))) != 16)
    ir_fail(l->b, "only tile.cast widens FP8");
  set_scalar(l, result(op, 0), widen_bits(l->b, scalar_of(l, operand(op, 0)), type_of(operand(op, 0))));
}

/* The value that an element was widened from, if that has the type `narrow`. */
static Val before_widening(Lowering *l, const Lanes *from, int index, Type narrow) {
  Op maker = definition(lanes_get(l, from, index));
  return op_is(maker, "llvm.fpext") && same_type(type_of(operand(maker, 0)), narrow) ? operand(maker, 0) : (Val){0};
}

/* A family may widen FP8 by way of fp16, and LLVM does not always see through that. */
static bool undo_widening(Lowering *l, const Lanes *from, Type narrow, Lanes *to) {
  for (int i = 0; i < from->count; i++)
    if (from->at[i].in_vector || !before_widening(l, from, i, narrow).ptr)
      return false;
  for (int i = 0; i < from->count; i++)
    lanes_set(to, i, ll_bitcast(l->b, before_widening(l, from, i, narrow), to->type));
  return true;
}

void lower_cast(Lowering *l, Op op) {
  Builder *b = l->b;
  const Lanes *from = lanes_of(l, operand(op, 0));
  Lanes *to = lanes_for(l, result(op, 0));
  bool widens = mlirTypeIsAF32(to->type);
  Type narrow = element_of(widens ? operand(op, 0) : result(op, 0));
  const char *rounding = text_attribute(op, "rounding");
  if (bits_of(narrow) != 16) {
    convert_fp8(l, op, from, to);
    return;
  }
  if (widens) {
    widen(l, from, narrow, to);
    return;
  }
  if (mlirTypeIsAF16(narrow) && undo_widening(l, from, narrow, to))
    return;
  bool by_hand = mlirTypeIsABF16(narrow) && !(l->rounds_bf16 && !strcmp(rounding, "nearest-even"));
  bool ignore_nan = has(op, "ignore_nan") || !strcmp(rounding, "truncate");
  /* In a sweep the branch would part the work from the products that hide it. */
  if (by_hand && !l->rounds_bf16 && !ignore_nan && !has(op, ATTR_STAGE) && from->count % 16 == 0) {
    from = with_plain_nans(l, from);
    ignore_nan = true;
  }
  for (int i = 0, count = from->count % 2 ? 1 : 2; i < from->count; i += count) {
    Val packed;
    if (by_hand) {
      for (int j = i; j < i + count; j++)
        to->at[j] = (Element){round_bits(b, lanes_get(l, from, j), rounding, ignore_nan), true, 1};
      packed = lanes_pack(l, to, NULL, i, count);
    } else {
      packed = VAL(b, "llvm.fptrunc", ir_vector_type(narrow, count), IN(lanes_pack(l, from, NULL, i, count)));
    }
    lanes_unpack(to, NULL, i, count, ll_bitcast(b, packed, packed_type(l, to, count)));
  }
}
