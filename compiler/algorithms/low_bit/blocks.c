/* Storing each block of keys, and its values transposed. Whatever is hidden, missing or not finite becomes zeros, so
 * attention reads whole blocks and masks no row of them. */
#include "compiler/algorithms/low_bit/low_bit.h"

#include "compiler/ir/functions.h"
#include "compiler/targets/target.h"

enum { THREADS = 256, PATCH = 8 };

typedef struct {
  const StoredKeys *stored;
  const KeyTile *tile;
  int waves;
} Block;

static bool is_smoothed(const StoredKeys *stored) { return stored->channels.address; }

static Val fact_of(const Block *block, ChannelFact fact, int columns) {
  return channel_fact(block->stored, &block->tile->pairs, block->tile->kv_head, fact, columns);
}

static Val largest_of(Builder *b, Val column) { return t_extract(b, t_reduce_column(b, "max", column)); }

/* Rows of the workgroup's block in a temporary of [samples, KV heads, rows, columns]. */
static void store_rows(const Block *block, Temporary temporary, Val rows, int count) {
  Builder *b = block->stored->b;
  const KeyTile *tile = block->tile;
  Val tensor = t_open(b, temporary), row = t_iota(b, rows_of(rows), 1), column = t_iota(b, 1, columns_of(rows));
  Val first = ir_times(b, tile->tile, count);
  row = t_offset_below(b, row, ir_i32(b, count), first);
  t_scatter(b, tensor, LIST(Val, tile->sample, tile->kv_head, row, column), columns_of(rows) % PATCH ? 1 : PATCH, rows);
}

/* Leaves zeros in the rows that do not count, and gives 1 if any of them was not finite. */
static Val clear_rows(const Block *block, int side, Val place, Val tokens, Val *rows) {
  Builder *b = block->stored->b;
  const KeyTile *tile = block->tile;
  Val zero = ir_f32(b, 0), nans = nan_unless_finite(b, *rows);
  Val spoilt = MAP(b, ir_keep_if(b, ir_compare(b, x[0], CMP_NE, zero), ir_f32(b, 1)), nans);
  Val counts = MAP(b, ir_compare(b, x[0], CMP_GE, ir_i32(b, 0)), tokens);
  counts = MAP(b, ir_and(b, x[0], ir_compare(b, x[1], CMP_EQ, zero)), counts, spoilt);
  *rows = MAP(b, ir_keep_if(b, x[1], x[0]), *rows, counts);
  Val tensor = t_open(b, block->stored->spoilt);
  t_scatter(b, tensor, LIST(Val, tile->sample, tile->kv_head, tile->tile, ir_i32(b, side), place), 1, spoilt);
  return largest_of(b, spoilt);
}

static RowSet rows_of_block(const Block *block, Val place, int columns) {
  Builder *b = block->stored->b;
  return seen_keys(block->tile, MAP(b, ir_add(b, block->tile->first_key, x[0]), place), padded_columns(columns));
}

/* Gives the unit. */
static Val store_k(const Block *block, Val *spoilt) {
  const StoredKeys *stored = block->stored;
  Builder *b = stored->b;
  Val place = t_iota(b, stored->keys, 1);
  RowSet rows = rows_of_block(block, place, stored->depth);
  Val k = t_widen(b, rows_read(&rows, operand(stored->op, KEYS)));
  if (is_smoothed(stored)) {
    Val means = fact_of(block, KEY_MEAN, rows.columns), spreads = fact_of(block, KEY_SPREAD, rows.columns);
    Val inverses = MAP(b, ir_div(b, ir_f32(b, 1), x[0]), spreads);
    k = MAP(b, ir_mul(b, ir_sub(b, x[0], x[1]), x[2]), k, means, inverses);
  }
  *spoilt = clear_rows(block, 0, place, rows.token, &k);
  if (!is_smoothed(stored)) {
    store_rows(block, stored->k, t_cast(b, k, stored->factor, "nearest-even", true), stored->keys);
    return ir_f32(b, 1);
  }
  Val peak = is_mxfp4(stored->factor) ? ir_f32(b, 1)
                                      : largest_of(b, t_reduce(b, "max", MAP(b, ir_abs(b, x[0]), k), 1, NO_TILE));
  Quantised found = quantise_rows(b, stored->factor, k, peak);
  store_rows(block, stored->k, found.factor, stored->keys);
  if (found.scales.ptr)
    store_rows(block, stored->scales, found.scales, stored->keys);
  return t_extract(b, found.units);
}

/* The key at a place along the second product's depth. */
static Val key_at(Builder *b, const Digits *order, Val place) {
  Val key = ir_i32(b, 0);
  for (const Digit *digit = order->at; digit < order->at + order->count; digit++)
    key = ir_add(b, key, ir_times(b, ir_take_digit(b, &place, ir_i32(b, digit->size)), digit->step));
  return ir_add(b, key, ir_times(b, place, digits_size(order)));
}

/* A lane that holds a square patch both reads and writes runs. */
static void hold_in_patches(const Block *block, Val tile) {
  Builder *b = block->stored->b;
  Digits order = DIGITS({PATCH, COLUMN, 1}, {PATCH, ROW, 1});
  digits_add(&order, columns_of(tile) / PATCH, COLUMN, PATCH);
  digits_add(&order, rows_of(tile) / PATCH, ROW, PATCH);
  mlirValueSetType(tile,
                   with_layout(b, tile, layout_distribute(order, PATCH * PATCH, THREADS / block->waves, block->waves)));
}

static void store_v(const Block *block, Val *spoilt) {
  const StoredKeys *stored = block->stored;
  Builder *b = stored->b;
  Val place = MAP(b, key_at(b, &stored->order, x[0]), t_iota(b, stored->keys, 1));
  RowSet rows = rows_of_block(block, place, stored->width);
  Val v = t_widen(b, rows_read(&rows, operand(stored->op, KEYS + 1)));
  hold_in_patches(block, v);
  *spoilt = clear_rows(block, 1, place, rows.token, &v);
  if (is_smoothed(stored) && is_fp8_type(stored->weights)) {
    Val inverses = MAP(b, ir_div(b, ir_f32(b, 1), x[0]), fact_of(block, VALUE_UNIT, rows.columns));
    v = MAP(b, ir_mul(b, x[0], x[1]), v, inverses);
  }
  v = t_cast(b, v, stored->weights, bits_of(stored->weights) == 8 ? "nearest-even" : "truncate", true);
  store_rows(block, stored->v, t_read(b, t_write(b, t_transpose(b, v))), stored->width);
}

static Temporary for_each_block(const StoredKeys *stored, Type element, int rows, int columns) {
  Builder *b = stored->b;
  Formula blocks = tile_count(b, stored->op, KEYS, stored->keys);
  Formula sizes[] = {sample_count(b, stored->op), side_size(b, stored->op, KEYS, -2), FORMULA(b, "_ * _", blocks, rows),
                     f_int(b, columns)};
  return t_temporary(b, stored->module, element, sizes, COUNT(sizes));
}

static void reserve_blocks(StoredKeys *stored) {
  Builder *b = stored->b;
  bool has_pairs = is_mxfp4(stored->factor);
  stored->k = for_each_block(stored, stored->factor, stored->keys, stored->depth / (has_pairs ? 2 : 1));
  stored->v = for_each_block(stored, stored->weights, stored->width, stored->keys);
  if (has_pairs)
    stored->scales = for_each_block(stored, b->i32, stored->keys, 2);
  Formula sizes[] = {stored->k.sizes[0], stored->k.sizes[1], tile_count(b, stored->op, KEYS, stored->keys), f_int(b, 2),
                     f_int(b, stored->keys)};
  stored->units = t_temporary(b, stored->module, b->f32, sizes, 3);
  stored->spoilt = t_temporary(b, stored->module, b->f32, sizes, COUNT(sizes));
}

void store_keys(StoredKeys *stored) {
  Builder *b = stored->b;
  if (!is_fp8_type(element_of(operand(stored->op, KEYS))))
    measure_channels(stored);
  reserve_blocks(stored);
  Block block = {stored, .waves = THREADS / target_of(b, stored->module)->chip->wave_size};
  const KeyTile *tile = block.tile = begin_key_tile(stored, "store_keys", stored->keys, block.waves);
  Val of_k, of_v, unit = store_k(&block, &of_k);
  store_v(&block, &of_v);
  Val is_spoilt = ir_compare(b, ir_add(b, of_k, of_v), CMP_GT, ir_f32(b, 0));
  unit = ir_select(b, is_spoilt, ir_negate(b, unit), unit);
  Val tensor = t_open(b, stored->units);
  t_scatter(b, tensor, LIST(Val, tile->sample, tile->kv_head, tile->tile), 1, t_fill(b, unit, 1, 1));
}
