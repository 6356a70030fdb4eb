/* Measuring each channel of a sequence's keys and values, without atomics: one kernel leaves the tallies of each tile
 * in the workspace, and a second joins them. Any finite mean and spread give the right scores, so neither need be
 * exact.
 */
#include "compiler/algorithms/low_bit/low_bit.h"

#include "compiler/ir/functions.h"

#include <float.h>
#include <math.h>

enum { TILE_KEYS = 256, SHARE = 8, LOADS_AT_ONCE = 4, RUN = 4 };

/* Those before HIGHEST are sums, and the others maxima. */
typedef enum { ROWS_SEEN, SUM, HIGHEST, NEGATED_LOWEST, VALUE_PEAK, TALLIES } Tally;
#define EACH_TALLY(t) CHANGING(&(t)[0], &(t)[1], &(t)[2], &(t)[3], &(t)[4])

static int channel_count(const StoredKeys *stored) {
  return padded_columns(stored->depth > stored->width ? stored->depth : stored->width);
}

static const char *kind_of(Tally tally) { return tally < HIGHEST ? "sum" : "max"; }

static void start_tallies(Builder *b, Val *tallies, int rows, int columns) {
  for (Tally tally = 0; tally < TALLIES; tally++) {
    bool has_sign = tally == HIGHEST || tally == NEGATED_LOWEST;
    tallies[tally] = t_fill(b, ir_f32(b, has_sign ? -FLT_MAX : 0), rows, columns);
  }
}

static Val joined(Builder *b, Tally tally, Val so_far, Val more) {
  return MAP(b, (tally < HIGHEST ? ir_add : ir_max)(b, x[0], x[1]), so_far, more);
}

/* A maximum passes over NaN, which this makes of an infinity, and of anything if `zero` is NaN. */
static Val finite_or_nan(Builder *b, Val element, Val zero) { return ir_fma(b, element, zero, element); }

/* A row that is not seen holds zeros. */
static void tally_rows(Builder *b, Val *tallies, Val tokens, Val k, Val v) {
  Val is_seen = MAP(b, ir_compare(b, x[0], CMP_GE, ir_i32(b, 0)), tokens), zero = ir_f32(b, 0);
  Val more[TALLIES] = {MAP(b, ir_keep_if(b, x[0], ir_f32(b, 1)), is_seen), k};
  Val zeros = MAP(b, ir_select(b, x[0], zero, ir_f32(b, NAN)), is_seen);
  more[HIGHEST] = MAP(b, finite_or_nan(b, x[0], x[1]), k, zeros);
  more[NEGATED_LOWEST] = MAP(b, ir_negate(b, x[0]), more[HIGHEST]);
  more[VALUE_PEAK] = MAP(b, ir_abs(b, finite_or_nan(b, x[0], zero)), v);
  for (Tally tally = 0; tally < TALLIES; tally++)
    tallies[tally] = joined(b, tally, tallies[tally], more[tally]);
}

static Temporary tally_tiles(const StoredKeys *stored) {
  Builder *b = stored->b;
  Op op = stored->op;
  int columns = channel_count(stored), rows = rows_for(b, stored->module, ROW_WAVES, SHARE, columns);
  Formula sizes[] = {sample_count(b, op), side_size(b, op, KEYS, -2), tile_count(b, op, KEYS, TILE_KEYS),
                     f_int(b, TALLIES), f_int(b, columns)};
  Temporary found = t_temporary(b, stored->module, b->f32, sizes, COUNT(sizes));
  const KeyTile *tile = begin_key_tile(stored, "tally_channels", TILE_KEYS, ROW_WAVES, 1);
  Val tallies[TALLIES], end = ir_min(b, ir_plus(b, tile->first_key, TILE_KEYS), tile->pairs.sides[KEYS].length);
  start_tallies(b, tallies, rows, columns);
  IR_SCOPE(b, loop,
           ir_strided_for_begin(b, tile->first_key, end, ir_i32(b, LOADS_AT_ONCE * rows), EACH_TALLY(tallies))) {
    Val tokens[LOADS_AT_ONCE], k[LOADS_AT_ONCE], v[LOADS_AT_ONCE];
    for (int i = 0; i < LOADS_AT_ONCE; i++) {
      RowSet keys = seen_keys(tile, indices_from(b, ir_plus(b, loop.index, i * rows), rows, 1), columns);
      tokens[i] = keys.token;
      k[i] = rows_read(&keys, operand(op, KEYS));
      v[i] = rows_read(&keys, operand(op, KEYS + 1));
    }
    for (int i = 0; i < LOADS_AT_ONCE; i++) {
      k[i] = t_widen(b, k[i]);
      tally_rows(b, tallies, tokens[i], k[i], t_widen(b, v[i]));
    }
  }
  for (Tally tally = 0; tally < TALLIES; tally++)
    tallies[tally] = t_reduce_rows(b, kind_of(tally), tallies[tally], ROW_WAVES);
  /* A sum that is not finite is left out of the mean. */
  Val counts = MAP(b, ir_is_finite(b, x[0]), tallies[SUM]), tensor = t_open(b, found), column = t_iota(b, 1, columns);
  for (Tally tally = 0; tally < TALLIES; tally++) {
    Val row = tally < HIGHEST ? MAP(b, ir_keep_if(b, x[1], x[0]), tallies[tally], counts) : tallies[tally];
    t_scatter(b, tensor, LIST(Val, tile->sample, tile->kv_head, tile->tile, ir_i32(b, tally), column), 1, row);
  }
  return found;
}

/* The mean of equal keys is their very value. */
static Val mean_of(Builder *b, const Val *tallies) {
  Val count = ir_max(b, tallies[ROWS_SEEN], ir_f32(b, 1)), mean = ir_div(b, tallies[SUM], count);
  Val lowest = ir_negate(b, tallies[NEGATED_LOWEST]), has_keys = ir_compare(b, lowest, CMP_LE, tallies[HIGHEST]);
  return ir_keep_if(b, has_keys, ir_clamp(b, mean, lowest, tallies[HIGHEST]));
}

/* The distance of the farthest element, as far as its inverse is a normal number. */
static Val spread_of(Builder *b, Val mean, Val highest, Val negated_lowest) {
  Val above = ir_sub(b, highest, mean), farthest = ir_max(b, above, ir_add(b, mean, negated_lowest));
  return ir_clamp(b, farthest, ir_f32(b, 0x1p-100), ir_f32(b, 0x1p125));
}

static void store_facts(const StoredKeys *stored, Val sequence, Val kv_head, const Val *t) {
  Builder *b = stored->b;
  Val facts[FIRST_KEYS], one = ir_f32(b, 1);
  facts[KEY_MEAN] = MAP(b, mean_of(b, x), t[0], t[1], t[2], t[3]);
  facts[KEY_SPREAD] = MAP(b, spread_of(b, x[0], x[1], x[2]), facts[KEY_MEAN], t[HIGHEST], t[NEGATED_LOWEST]);
  facts[VALUE_UNIT] = MAP(b, is_fp8_type(stored->weights) ? unit_for(b, stored->weights, x[0]) : one, t[VALUE_PEAK]);
  facts[KEY_SCALE] = MAP(b, ir_div(b, one, x[0]), facts[KEY_SPREAD]);
  facts[VALUE_SCALE] = MAP(b, ir_div(b, one, x[0]), facts[VALUE_UNIT]);
  Val tensor = t_open(b, stored->channels), column = t_iota(b, 1, channel_count(stored));
  for (ChannelFact fact = 0; fact < FIRST_KEYS; fact++)
    t_scatter(b, tensor, LIST(Val, sequence, kv_head, ir_i32(b, fact), column), 1, facts[fact]);
}

static void join_tiles(const StoredKeys *stored, Temporary of_tiles) {
  Builder *b = stored->b;
  Op op = stored->op;
  int columns = channel_count(stored), rows = rows_for(b, stored->module, ROW_WAVES, ROW_SHARE, columns);
  Formula heads = side_size(b, op, KEYS, -2), one = f_int(b, 1);
  Pairs pairs = {b, op};
  begin_plain_pairs(&pairs, "join_channels", (Formula[]){FORMULA(b, "_ * _", heads, sequence_count(b, op)), one, one},
                    ROW_WAVES);
  Val sequence = t_work(b, 0), kv_head = ir_take_digit(b, &sequence, t_param(b, b->i32, heads));
  take_sequence(&pairs, sequence);
  Val zero = ir_i32(b, 0), sample = is_packed(op) ? zero : sequence, first = first_tile_of(&pairs, KEYS, TILE_KEYS);
  Val count = ir_div(b, ir_plus(b, pairs.sides[KEYS].length, TILE_KEYS - 1), ir_i32(b, TILE_KEYS)), tallies[TALLIES];
  start_tallies(b, tallies, rows, columns);
  IR_SCOPE(b, loop, ir_strided_for_begin(b, zero, count, ir_i32(b, rows), EACH_TALLY(tallies))) {
    Val tiles = t_offset_below(b, indices_from(b, loop.index, rows, 1), count, first), more[TALLIES];
    Val tensor = t_open(b, of_tiles), column = t_iota(b, 1, columns);
    for (Tally tally = 0; tally < TALLIES; tally++)
      more[tally] = t_gather(b, tensor, LIST(Val, sample, kv_head, tiles, ir_i32(b, tally), column), RUN);
    Val exists = MAP(b, ir_compare(b, x[0], CMP_GE, zero), tiles);
    for (Tally tally = 0; tally < TALLIES; tally++) {
      Val both = joined(b, tally, tallies[tally], more[tally]);
      tallies[tally] = MAP(b, ir_select(b, x[0], x[1], x[2]), exists, both, tallies[tally]);
    }
  }
  for (Tally tally = 0; tally < TALLIES; tally++)
    tallies[tally] = t_reduce_rows(b, kind_of(tally), tallies[tally], ROW_WAVES);
  store_facts(stored, sequence, kv_head, tallies);
}

void measure_channels(StoredKeys *stored) {
  Builder *b = stored->b;
  Formula sizes[] = {sequence_count(b, stored->op), side_size(b, stored->op, KEYS, -2), f_int(b, CHANNEL_FACTS),
                     f_int(b, channel_count(stored))};
  stored->channels = t_temporary(b, stored->module, b->f32, sizes, COUNT(sizes));
  join_tiles(stored, tally_tiles(stored));
}

Val channel_fact(const StoredKeys *stored, const Pairs *pairs, Val kv_head, int fact, int columns) {
  Builder *b = stored->b;
  Val tensor = t_open(b, stored->channels), sequence = sequence_number(pairs), column = t_iota(b, 1, columns);
  return t_gather(b, tensor, LIST(Val, sequence, kv_head, ir_i32(b, fact), column), RUN);
}
