/* Appending to a KV cache. Each new row finds its page and its row there, and a scatter skips those outside the cache.
 */
#include "compiler/algorithms/common/key_rows.h"
#include "compiler/algorithms/common/pairs.h"
#include "compiler/algorithms/rows/rows.h"

enum { NEW_K, K, NEW_V, V };

/* The new rows, and where they go as rows of a cache, whose `batch` is the page. */
typedef struct {
  RowSet from, to;
} Transfer;

static int widest(Op op) {
  if (format_of(op))
    return format_of(op)->group;
  int k = columns_of(operand(op, K)), v = columns_of(operand(op, V));
  return k > v ? k : v;
}

/* Splits places that count through the pages. A negative one gives a negative row. */
static RowSet in_pages(const RowSet *rows, Op op, Val places) {
  Builder *b = rows->b;
  Val page_size = t_param(b, b->i32, FORMULA(b, "max(_, 1)", f_size(b, tensor_name(b, operand(op, K)), 1)));
  RowSet paged = *rows;
  paged.batch = MAP(b, ir_div(b, ir_max(b, x[0], ir_i32(b, 0)), page_size), places);
  paged.token = MAP(b, ir_sub(b, x[0], ir_mul(b, x[1], page_size)), places, paged.batch);
  return paged;
}

/* Past the last token a gather gives 0, which is a slot too. */
static Transfer move_to_slots(Builder *b, Op module, Op op) {
  Transfer transfer = {begin_rows(b, module, op, "append", operand(op, NEW_K), widest(op), ROW_SHARE)};
  Val tokens = t_param(b, b->i32, side_size(b, op, QUERIES, -3));
  Val slots = MAP(b, ir_select(b, ir_compare(b, x[0], CMP_LT, tokens), x[1], ir_i32(b, -1)), transfer.from.token,
                  token_indices(&transfer.from, input_of(op, ROLE_SLOTS)));
  transfer.to = in_pages(&transfer.from, op, slots);
  return transfer;
}

/* The same places in the cache as attention will read, but a page outside it is not replaced by another. */
static RowSet find_cache_rows(const Pairs *pairs, const RowSet *rows) {
  Builder *b = rows->b;
  Op op = pairs->op;
  Val places = MAP(b, ir_select(b, ir_compare(b, x[0], CMP_LT, ir_i32(b, 0)), x[0], x[1]), rows->token, rows->place);
  RowSet cache = *rows;
  cache.token = places;
  if (has_input(op, ROLE_CACHE_ROWS))
    cache.batch = gather_indices(b, input_of(op, ROLE_CACHE_ROWS), &pairs->batch, 1);
  if (!has_pages(op))
    return cache;
  cache = in_pages(rows, op, places);
  if (pairs->first_page.ptr) {
    Val entries = MAP(b, ir_add(b, pairs->first_page, x[0]), cache.batch);
    cache.batch = gather_indices(b, input_of(op, ROLE_PAGE_LIST), &entries, 1);
  } else {
    cache.batch = gather_indices(b, input_of(op, ROLE_BLOCK_TABLE), LIST(Val, pairs->batch, cache.batch));
  }
  return cache;
}

/* A workgroup takes a tile of one head's new rows in one sequence. */
static Transfer move_to_ends(Builder *b, Op module, Op op) {
  int columns = padded_columns(widest(op)), count = rows_for(b, module, ROW_WAVES, ROW_SHARE, columns);
  Formula heads = side_size(b, op, QUERIES, -2), tiles = tile_count(b, op, QUERIES, count);
  Formula grid[] = {FORMULA(b, "_ * _ * _", heads, tiles, sample_count(b, op)), f_int(b, 1), f_int(b, 1)};
  Pairs *pairs = NEW(b, Pairs, 1);
  *pairs = (Pairs){b, op};
  begin_plain_kernel(b, op, "append", grid, ROW_WAVES, &pairs->scalars);
  Val work = t_work(b, 0), head_count = t_param(b, b->i32, heads), sample_tiles = t_param(b, b->i32, tiles);
  Val tile = ir_div(b, work, head_count);
  Val sample = ir_div(b, tile, sample_tiles);
  Val first = find_sequence(pairs, QUERIES, count, sample, ir_rem(b, tile, sample_tiles));
  Rows added = pairs->sides[QUERIES];
  Val head = ir_rem(b, work, head_count);
  RowRange range = {pairs->batch, head, added.start, added.length, ir_sub(b, pairs->sides[KEYS].length, added.length)};
  Transfer transfer = {rows_at(b, &pairs->scalars, range, indices_from(b, first, count, 1), columns)};
  transfer.to = find_cache_rows(pairs, &transfer.from);
  return transfer;
}

/* `descales` is null if the rows have the cache's type already. */
static void store_in_cache(const RowSet *to, Val rows, Val cache, Val descales) {
  Builder *b = to->b;
  if (descales.ptr) {
    QuantisedRows quantised = quantise_each_row(b, rows, element_of(cache));
    t_scatter(b, tensor_of(b, descales), LIST(Val, to->batch, to->token, to->head), 1, quantised.descales);
    rows = quantised.rows;
  }
  rows_store(to, tensor_of(b, cache), rows);
}

void build_append(Builder *b, Op module, Op op) {
  Transfer transfer = (has_input(op, ROLE_SLOTS) ? move_to_slots : move_to_ends)(b, module, op);
  transfer.from.page = transfer.to.batch;
  if (format_of(op)) {
    store_formatted(transfer.from, operand(op, NEW_K), transfer.to, operand(op, K), format_of(op));
    return;
  }
  Val k = rows_read(&transfer.from, operand(op, NEW_K));
  Val v = has(op, "v_in_k") ? NO_TILE : rows_read(&transfer.from, operand(op, NEW_V));
  store_in_cache(&transfer.to, k, operand(op, K), input_of(op, ROLE_K_TOKEN_DESCALE));
  if (v.ptr)
    store_in_cache(&transfer.to, v, operand(op, V), input_of(op, ROLE_V_TOKEN_DESCALE));
}
