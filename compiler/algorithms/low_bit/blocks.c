/* Storing each block of keys, and its values transposed. Whatever is hidden, missing or not finite becomes zeros, so
 * attention reads whole blocks and masks no row of them. */
#include "compiler/algorithms/low_bit/low_bit.h"

#include "compiler/ir/functions.h"
#include "compiler/targets/target.h"

enum { PATCH = 8, FEWEST_THREADS = 128, MOST_THREADS = 512 };
enum { K, V, SIDES };

typedef struct {
  const StoredKeys *stored;
  const KeyTile *tile;
  int lanes, waves;
} Block;

static bool is_smoothed(const StoredKeys *stored) { return stored->channels.address; }

static Val fact_of(const Block *block, ChannelFact fact, int columns) {
  return channel_fact(block->stored, &block->tile->pairs, block->tile->kv_head, fact, columns);
}

static Val largest_of(Builder *b, Val column) { return t_extract(b, t_reduce_column(b, "max", column)); }

/* `count` rows of a temporary of [samples, KV heads, rows, columns], from `skipped` rows into a block of `total`. */
typedef struct {
  int count, total, skipped;
} Extent;

static void store_rows(const Block *block, Temporary temporary, Val rows, Extent extent) {
  Builder *b = block->stored->b;
  const KeyTile *tile = block->tile;
  Val tensor = t_open(b, temporary), row = t_iota(b, rows_of(rows), 1), column = t_iota(b, 1, columns_of(rows));
  Val first = ir_plus(b, ir_times(b, tile->tile, extent.total), extent.skipped);
  row = t_offset_below(b, row, ir_i32(b, extent.count), first);
  t_scatter(b, tensor, LIST(Val, tile->sample, tile->kv_head, row, column), columns_of(rows) % PATCH ? 1 : PATCH, rows);
}

static void store_unit(const Block *block, int side, Val unit, Val spoilt) {
  Builder *b = block->stored->b;
  const KeyTile *tile = block->tile;
  Val is_spoilt = ir_compare(b, largest_of(b, spoilt), CMP_GT, ir_f32(b, 0)), tensor = t_open(b, block->stored->units);
  unit = t_fill(b, ir_select(b, is_spoilt, ir_negate(b, unit), unit), 1, 1);
  t_scatter(b, tensor, LIST(Val, tile->sample, tile->kv_head, tile->tile, ir_i32(b, side)), 1, unit);
}

/* Leaves zeros in the rows that do not count, and gives a column with 1 for each that was not finite. */
static Val clear_rows(const Block *block, int side, Val place, Val tokens, Val *rows) {
  Builder *b = block->stored->b;
  const KeyTile *tile = block->tile;
  Val zero = ir_f32(b, 0), spoilt = t_fill(b, zero, rows_of(*rows), 1);
  Val nans = t_sum_products(b, t_scaled(b, *rows, zero), columns_of(*rows) / PATCH, NO_TILE); /* of each lane */
  Val is_hidden = MAP(b, ir_compare(b, x[0], CMP_LT, ir_i32(b, 0)), tokens);
  WHEN(b, t_any(b, MAP(b, ir_or(b, ir_compare(b, x[0], CMP_NE, zero), x[1]), nans, is_hidden)), rows, &spoilt) {
    Val is_spoilt = MAP(b, ir_compare(b, x[0], CMP_NE, zero), t_reduce(b, "sum", nans, 1, NO_TILE));
    spoilt = MAP(b, ir_keep_if(b, x[0], ir_f32(b, 1)), is_spoilt);
    Val is_cleared = MAP(b, ir_or(b, x[0], x[1]), is_spoilt, is_hidden);
    *rows = MAP(b, ir_select(b, x[1], zero, x[0]), *rows, is_cleared);
  }
  Val tensor = t_open(b, block->stored->spoilt);
  t_scatter(b, tensor, LIST(Val, tile->sample, tile->kv_head, tile->tile, ir_i32(b, side), place), 1, spoilt);
  return spoilt;
}

static RowSet rows_of_block(const Block *block, Val place, int columns) {
  Builder *b = block->stored->b;
  return seen_keys(block->tile, MAP(b, ir_add(b, block->tile->first_key, x[0]), place), padded_columns(columns));
}

/* A lane that holds a square patch needs few of the channels' facts, and has runs to write in either direction. */
static void hold_in_patches(const Block *block, Val tile) {
  Builder *b = block->stored->b;
  Digits order = DIGITS({PATCH, COLUMN, 1}, {PATCH, ROW, 1});
  digits_add(&order, columns_of(tile) / PATCH, COLUMN, PATCH);
  digits_add(&order, rows_of(tile) / PATCH, ROW, PATCH);
  mlirValueSetType(tile, with_layout(b, tile, layout_distribute(order, PATCH * PATCH, block->lanes, block->waves)));
}

/* The later keys lie outside the tensor. */
static void keep_first_keys(const Block *block, Val k) {
  Builder *b = block->stored->b;
  const KeyTile *tile = block->tile;
  IR_IF(b, ir_compare(b, tile->first_key, CMP_EQ, ir_i32(b, 0)), NULL, 0) {
    Val facts = indices_from(b, ir_i32(b, FIRST_KEYS), rows_of(k), 1), column = t_iota(b, 1, columns_of(k));
    Val tensor = t_open(b, block->stored->channels), sequence = sequence_number(&tile->pairs);
    t_scatter(b, tensor, LIST(Val, sequence, tile->kv_head, facts, column), PATCH, k);
  }
}

static void store_k(const Block *block) {
  const StoredKeys *stored = block->stored;
  Builder *b = stored->b;
  Val place = t_iota(b, stored->keys, 1), one = ir_f32(b, 1);
  RowSet rows = rows_of_block(block, place, stored->depth);
  Val k = t_widen(b, rows_read(&rows, operand(stored->op, KEYS + K)));
  hold_in_patches(block, k);
  if (is_smoothed(stored)) {
    Val means = fact_of(block, KEY_MEAN, rows.columns), scales = fact_of(block, KEY_SCALE, rows.columns);
    scales = t_scaled(b, scales, is_fp8_type(stored->factor) ? ir_f32(b, FP8_KEY_SCALE) : NO_TILE);
    k = MAP(b, ir_mul(b, ir_sub(b, x[0], x[1]), x[2]), k, means, scales);
  }
  Val spoilt = clear_rows(block, K, place, rows.token, &k);
  if (has_exact_keys(stored))
    keep_first_keys(block, k);
  Quantised found = {0};
  if (is_fp8_type(stored->factor)) /* whose range needs no unit */
    found.factor = t_cast(b, k, stored->factor, "nearest-even", true);
  else if (is_mxfp4(stored->factor))
    found = quantise_rows(b, stored->factor, k, one);
  else
    found =
        quantise_rows(b, stored->factor, k, largest_of(b, t_reduce(b, "max", MAP(b, ir_abs(b, x[0]), k), 1, NO_TILE)));
  Extent whole = {stored->keys, stored->keys};
  store_rows(block, stored->k, found.factor, whole);
  if (found.scales.ptr)
    store_rows(block, stored->scales, t_reshape(b, found.scales, 4), (Extent){stored->keys / 2, stored->keys / 2});
  store_unit(block, K, found.units.ptr ? t_extract(b, found.units) : one, spoilt);
}

/* The key at a place along the second product's depth. */
static Val key_at(Builder *b, const Digits *order, Val place) {
  Val key = ir_i32(b, 0);
  for (const Digit *digit = order->at; digit < order->at + order->count; digit++)
    key = ir_add(b, key, ir_times(b, ir_take_digit(b, &place, ir_i32(b, digit->size)), digit->step));
  return ir_add(b, key, ir_times(b, place, digits_size(order)));
}

static void store_v(const Block *block) {
  const StoredKeys *stored = block->stored;
  Builder *b = stored->b;
  Val place = MAP(b, key_at(b, &stored->order, x[0]), t_iota(b, stored->keys, 1)), one = ir_f32(b, 1);
  RowSet rows = rows_of_block(block, place, stored->width);
  Val v = t_widen(b, rows_read(&rows, operand(stored->op, KEYS + V)));
  hold_in_patches(block, v);
  Val spoilt = clear_rows(block, V, place, rows.token, &v);
  if (is_smoothed(stored) && is_fp8_type(stored->weights))
    v = MAP(b, ir_mul(b, x[0], x[1]), v, fact_of(block, VALUE_SCALE, rows.columns));
  v = t_cast(b, v, stored->weights, bits_of(stored->weights) == 8 ? "nearest-even" : "truncate", true);
  int total = stored->width + stored->ones;
  store_rows(block, stored->v, t_read(b, t_write(b, t_transpose(b, v))), (Extent){stored->width, total});
  if (stored->ones) {
    Val ones = t_cast(b, t_fill(b, one, stored->ones, stored->keys), stored->weights, "nearest-even", true);
    store_rows(block, stored->v, ones, (Extent){stored->ones, total, stored->width});
  }
  store_unit(block, V, one, spoilt);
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
  stored->v = for_each_block(stored, stored->weights, stored->width + stored->ones, stored->keys);
  if (has_pairs)
    stored->scales = for_each_block(stored, b->i32, stored->keys / 2, 4);
  Formula sizes[] = {stored->k.sizes[0], stored->k.sizes[1], tile_count(b, stored->op, KEYS, stored->keys),
                     f_int(b, SIDES), f_int(b, stored->keys)};
  stored->units = t_temporary(b, stored->module, b->f32, sizes, COUNT(sizes) - 1);
  stored->spoilt = t_temporary(b, stored->module, b->f32, sizes, COUNT(sizes));
}

void store_keys(StoredKeys *stored) {
  Builder *b = stored->b;
  if (!is_fp8_type(element_of(operand(stored->op, KEYS))))
    measure_channels(stored);
  reserve_blocks(stored);
  int columns = padded_columns(stored->depth > stored->width ? stored->depth : stored->width), threads = FEWEST_THREADS;
  while (threads < MOST_THREADS && threads * PATCH * PATCH < stored->keys * columns)
    threads *= 2;
  Block block = {stored, .lanes = target_of(b, stored->module)->chip->wave_size};
  block.waves = threads / block.lanes;
  block.tile = begin_key_tile(stored, "store_keys", stored->keys, block.waves, SIDES);
  for (int side = K; side < SIDES; side++)
    IR_IF(b, ir_compare(b, block.tile->part, CMP_EQ, ir_i32(b, side)), NULL, 0)
      (side == K ? store_k : store_v)(&block);
}
