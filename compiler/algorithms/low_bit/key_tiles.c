/* Sharing out the keys among workgroups. What a hidden key holds must not reach the means or the scales. */
#include "compiler/algorithms/low_bit/low_bit.h"

KeyTile *begin_key_tile(const StoredKeys *stored, const char *name, int keys, int waves, int parts) {
  Builder *b = stored->b;
  Op op = stored->op;
  Formula heads = side_size(b, op, KEYS, -2), tiles = tile_count(b, op, KEYS, keys), one = f_int(b, 1);
  KeyTile *tile = NEW(b, KeyTile, 1);
  tile->pairs = (Pairs){b, op};
  begin_plain_pairs(&tile->pairs, name,
                    (Formula[]){FORMULA(b, "_ * _ * _ * _", parts, heads, tiles, sample_count(b, op)), one, one},
                    waves);
  tile->sample = t_work(b, 0);
  tile->part = ir_take_digit(b, &tile->sample, ir_i32(b, parts));
  tile->kv_head = ir_take_digit(b, &tile->sample, t_param(b, b->i32, heads));
  tile->tile = ir_take_digit(b, &tile->sample, t_param(b, b->i32, tiles));
  tile->first_key = find_sequence(&tile->pairs, KEYS, keys, tile->sample, tile->tile);
  tile->pairs.head = ir_times(b, tile->kv_head, int_attribute(op, "group"));
  return tile;
}

static void mark_users(Builder *b, Val value, Map *marked) {
  if (map_get(marked, value.ptr))
    return;
  map_value(b, marked, value, value);
  for (MlirOpOperand use = mlirValueGetFirstUse(value); use.ptr; use = mlirOpOperandGetNextUse(use))
    for (int i = 0; i < result_count(mlirOpOperandGetOwner(use)); i++)
      mark_users(b, result(mlirOpOperandGetOwner(use), i), marked);
}

/* Narrows `seen` by those of a mask's conjuncts that are not `varying`. */
static Val apply_terms(Builder *b, Hoisted *mask, Val term, const Map *varying, Val seen) {
  if (!map_get(varying, term.ptr)) {
    t_evaluate(b, mask, &term, 1);
    return MAP(b, ir_and(b, x[0], x[1]), seen, t_as_tile(b, term, 1, 1));
  }
  for (int i = 0; op_is(definition(term), "arith.andi") && i < 2; i++)
    seen = apply_terms(b, mask, operand(definition(term), i), varying, seen);
  return seen;
}

static Val apply_mask(const Pairs *pairs, Val index, Val seen) {
  Builder *b = pairs->b;
  Map varying = {0};
  mark_users(b, argument(body(pairs->op, MASK_REGION), PAIR_Q_IDX), &varying);
  mark_users(b, argument(body(pairs->op, MASK_REGION), PAIR_HEAD), &varying);
  Hoisted mask = hoist_region(pairs, MASK_REGION, ir_i32(b, 0), NO_TILE);
  mask = bind_region(pairs, &mask, NO_TILE, index, NO_TILE);
  return apply_terms(b, &mask, operand(terminator(pairs->op, MASK_REGION), 0), &varying, seen);
}

static Val is_within(Builder *b, Span span, Val key) {
  Val has_begun = span.begin.ptr ? ir_compare(b, key, CMP_GE, span.begin) : ir_bool(b, true);
  has_begun = span.lead.ptr ? ir_or(b, has_begun, ir_compare(b, key, CMP_LT, span.lead)) : has_begun;
  return ir_and(b, has_begun, ir_compare(b, key, CMP_LT, span.end));
}

static Val seen_tokens(const KeyTile *tile, Val index, Val tokens) {
  const Pairs *pairs = &tile->pairs;
  Builder *b = pairs->b;
  Span span = {.end = pairs->sides[KEYS].length};
  if (!region_uses(pairs->op, SPAN_REGION, PAIR_HEAD)) {
    span = span_of(pairs, ir_i32(b, 0));
    span.end = span_of(pairs, pairs->sides[QUERIES].length).end;
  }
  Val seen = MAP(b, is_within(b, span, x[0]), index);
  if (has_region(pairs->op, MASK_REGION) && !has_full_blocks(pairs->op))
    seen = apply_mask(pairs, index, seen);
  return MAP(b, ir_select(b, x[1], x[0], ir_i32(b, -1)), tokens, seen);
}

RowSet seen_keys(const KeyTile *tile, Val index, int columns) {
  const Pairs *pairs = &tile->pairs;
  Builder *b = pairs->b;
  Rows keys = pairs->sides[KEYS];
  RowRange range = {pairs->batch, tile->kv_head, keys.start, keys.length, ir_i32(b, 0)};
  RowSet rows = rows_at(b, &pairs->scalars, range, index, columns);
  if (has_region(pairs->op, SPAN_REGION) || has_region(pairs->op, MASK_REGION))
    IR_IF(b, has_pairs(pairs, KEYS, tile->first_key), CHANGING(&rows.token))
      rows.token = seen_tokens(tile, index, rows.token);
  return rows;
}
