/* The caller's lists, transposed: for each tile of keys, the blocks of queries that list it, over the heads of its
 * group.
 *
 * A tile finds itself in each sorted list of keys by bisection. The entries that lie before it there belong to earlier
 * tiles, so their sum is where its own list starts. The lists thus lie end to end, and in a fixed order, with no
 * atomics and no pass over all of them. */
#include "compiler/algorithms/backward/backward.h"

#include "compiler/algorithms/masks/sparse.h"

/* A tile's row has its length and the row of its first entry. An entry has twice the number of the block in its
 * sequence, plus 1 if a pair may be hidden; then its head within the group, and its cells. */
enum { FIRST_ENTRY = 1 };
enum { ENTRY_BLOCK, ENTRY_MEMBER, ENTRY_CELLS };
enum { SUMMED_AT_ONCE = 4 * LIST_LANES, HALF_BITS = 15 };

typedef struct {
  Builder *b;
  Op op;
  SparseFormat format; /* of the lists of keys, each of which may stand for several blocks of queries */
  int queries, group;
  Temporary of_keys;
  ListJob job;
  Val source, lists;
  Val first_tile, list_count; /* of the sequence's lists of keys; the count is over the group's heads */
} Transposer;

/* ---- Searching the lists of keys ---- */

/* Columns, with a row for each list. */
typedef struct {
  Val tile, member, head, first_entry, length;
  Val rank; /* the entries before this tile of keys */
} Search;

static Val source_field(const Transposer *t, Val head, Val row, int field) {
  return t_element(t->b, t->source, LIST(Val, t->job.sample, head, row, ir_i32(t->b, field)));
}

static Val listed_key(const Transposer *t, Val head, Val first_entry, Val index) {
  return ir_shift_right(t->b, source_field(t, head, ir_add(t->b, first_entry, index), SPARSE_START), 1);
}

static Search search_lists(const Transposer *t, Val first, int count) {
  Builder *b = t->b;
  Val number = indices_from(b, first, count, 1), group = ir_i32(b, t->group), zero = ir_i32(b, 0);
  Val first_head = ir_times(b, t->job.pairs.head, t->group);
  Search s = {.tile = MAP(b, ir_div(b, x[0], group), number)};
  s.member = MAP(b, ir_rem(b, x[0], group), number);
  s.head = MAP(b, shared_head(b, t->op, QUERIES, t->of_keys.sizes[1], ir_add(b, first_head, x[0])), s.member);
  Val tile = MAP(b, ir_add(b, t->first_tile, x[0]), s.tile);
  s.first_entry = MAP(b, first_sparse_entry(b, t->op, t->format, x[0]), tile);
  s.length = MAP(b, source_field(t, x[0], x[1], SPARSE_LENGTH), s.head, tile);
  s.length = MAP(b, ir_select(b, ir_compare(b, x[0], CMP_LT, t->list_count), x[1], zero), number, s.length);
  s.rank = t_fill(b, zero, count, 1);
  Val most = t_param(b, b->i32, sparse_capacity(b, t->op, t->format));
  IR_SCOPE(b, loop, ir_for_begin(b, VAL(b, "math.ctlz", b->i32, IN(most)), ir_i32(b, 32), CHANGING(&s.rank))) {
    Val step = VAL(b, "arith.shrui", b->i32, IN(ir_i32(b, INT32_MIN), loop.index));
    Val more = MAP(b, ir_min(b, ir_add(b, x[0], step), x[1]), s.rank, s.length);
    Val key = MAP(b, listed_key(t, x[0], x[1], ir_plus(b, x[2], -1)), s.head, s.first_entry, more);
    s.rank = MAP(b, ir_select(b, ir_compare(b, x[0], CMP_LT, t->job.first_row), x[1], x[2]), key, more, s.rank);
  }
  return s;
}

/* In two halves, each of which f32 adds up exactly. */
static Val column_sum(Builder *b, Val column) {
  Val sum = ir_i32(b, 0);
  for (int shift = HALF_BITS; shift >= 0; shift -= HALF_BITS) {
    Val half =
        MAP(b, shift ? ir_shift_right(b, x[0], shift) : ir_and(b, x[0], ir_i32(b, (1 << HALF_BITS) - 1)), column);
    Val total = t_reduce_column(b, "sum", MAP(b, ir_to_f32(b, x[0]), half));
    sum = ir_add(b, sum, ir_times(b, ir_to_i32(b, t_extract(b, total)), 1 << shift));
  }
  return sum;
}

/* The entries of the lists of keys that belong to earlier tiles, with all the room of earlier sequences. */
static Val entries_before(const Transposer *t) {
  Builder *b = t->b;
  Val zero = ir_i32(b, 0), ranks = t_fill(b, zero, SUMMED_AT_ONCE, 1);
  IR_SCOPE(b, loop, ir_strided_for_begin(b, zero, t->list_count, ir_i32(b, SUMMED_AT_ONCE), CHANGING(&ranks)))
  ranks = MAP(b, ir_add(b, x[0], x[1]), ranks, search_lists(t, loop.index, SUMMED_AT_ONCE).rank);
  Val room = ir_mul(b, t->first_tile, t_param(b, b->i32, sparse_capacity(b, t->op, t->format)));
  room = ir_times(b, room, t->group);
  return ir_add(b, room, column_sum(b, ranks));
}

/* ---- Writing a list of queries ---- */

static void write_field(const Transposer *t, Val rows, int field, Val values) {
  t_scatter(t->b, t->lists, LIST(Val, t->job.sample, t->job.head, rows, ir_i32(t->b, field)), 1, values);
}

/* Writes the entries for some of the lists of keys from row `next` on, and gives the row after them. */
static Val transpose_lists(const Transposer *t, const QueryBlocks *span, Val first, Val next) {
  Builder *b = t->b;
  int each = t->format.rows / t->queries, words = columns_of(t->lists) - ENTRY_CELLS;
  Search s = search_lists(t, first, LIST_LANES);
  Val zero = ir_i32(b, 0), row = MAP(b, ir_add(b, x[0], x[1]), s.first_entry, s.rank), cells[MOST_MASK_WORDS], added;
  Val start = MAP(b, source_field(t, x[0], x[1], SPARSE_START), s.head, row);
  for (int word = 0; word < words; word++)
    cells[word] = MAP(b, source_field(t, x[0], x[1], SPARSE_CELLS + word), s.head, row);
  Val is_found = MAP(b, ir_compare(b, ir_shift_right(b, x[0], 1), CMP_EQ, t->job.first_row), start);
  is_found = MAP(b, ir_and(b, x[0], ir_compare(b, x[1], CMP_LT, x[2])), is_found, s.rank, s.length);
  Val first_block = MAP(b, ir_max(b, ir_times(b, x[0], each), span->first), s.tile);
  Val end = MAP(b, ir_min(b, ir_times(b, ir_plus(b, x[0], 1), each), span->end), s.tile);
  Val counts = MAP(b, ir_select(b, x[0], ir_max(b, ir_sub(b, x[2], x[1]), zero), zero), is_found, first_block, end);
  Val places = MAP(b, ir_add(b, next, x[0]), sums_before(b, counts, &added));
  Val partial = MAP(b, ir_and(b, x[0], ir_i32(b, 1)), start);
  IR_SCOPE(b, loop, ir_for_begin(b, zero, ir_i32(b, each), NULL, 0)) {
    Val rows = MAP(b, ir_add(b, x[0], loop.index), places);
    rows = MAP(b, ir_select(b, ir_compare(b, loop.index, CMP_LT, x[1]), x[0], ir_i32(b, -1)), rows, counts);
    Val blocks = MAP(b, ir_add(b, ir_times(b, ir_add(b, x[0], loop.index), 2), x[1]), first_block, partial);
    write_field(t, rows, ENTRY_BLOCK, blocks);
    if (t->group > 1)
      write_field(t, rows, ENTRY_MEMBER, s.member);
    for (int word = 0; word < words; word++)
      write_field(t, rows, ENTRY_CELLS + word, cells[word]);
  }
  return ir_add(b, next, added);
}

/* Gives the row of the list's first entry, and of the one after its last. */
static void list_queries(Transposer *t, const Backward *pass, Val *first, Val *end) {
  Builder *b = t->b;
  const Pairs *pairs = &t->job.pairs;
  int rows = t->format.rows;
  t->first_tile = first_tile_of(pairs, QUERIES, rows);
  t->list_count = ir_times(b, ir_div(b, ir_plus(b, pairs->sides[QUERIES].length, rows - 1), ir_i32(b, rows)), t->group);
  Val list[] = {t->job.sample, pairs->head, t->job.tile}, before = ir_times(b, entries_before(t), rows / t->queries);
  QueryBlocks span = blocks_in_span(pass, pairs, list, t->job.first_row, t->format.keys);
  *first = *end = ir_add(b, before, t_param(b, b->i32, tile_count(b, t->op, KEYS, t->format.keys)));
  IR_SCOPE(b, loop, ir_strided_for_begin(b, ir_i32(b, 0), t->list_count, ir_i32(b, LIST_LANES), CHANGING(end)))
  *end = transpose_lists(t, &span, loop.index, *end);
}

static Temporary reserve_lists(const Transposer *t, Op module) {
  Builder *b = t->b;
  const Formula *given = t->of_keys.sizes;
  Formula rows = FORMULA(b, "_ + _ * _ * _", tile_count(b, t->op, KEYS, t->format.keys),
                         tile_count(b, t->op, QUERIES, t->format.rows), sparse_capacity(b, t->op, t->format),
                         t->group * (t->format.rows / t->queries));
  Formula heads = FORMULA(b, "_ > 1 ? _ : _", given[1], side_size(b, t->op, KEYS, -2), given[1]);
  Formula sizes[] = {given[0], f_define(b, module, heads), f_define(b, module, rows),
                     f_int(b, ENTRY_CELLS + cell_words(cells_of(t->op, t->queries, t->format.keys)))};
  return t_temporary(b, module, b->i32, sizes, COUNT(sizes));
}

Temporary build_transposed_lists(const Backward *pass, int keys) {
  Builder *b = pass->b;
  Op op = pass->op;
  int block = listed_block(op, QUERIES);
  Transposer t = {.b = b, .op = op, .queries = pass->queries, .group = int_attribute(op, "group")};
  t.format = (SparseFormat){.rows = block % t.queries ? t.queries : block, .keys = keys};
  t.format.surveys = has_region(op, MASK_REGION) && !has_full_blocks(op) && !masks_whole_keys(pass);
  t.of_keys = build_sparse_lists(b, pass->module, op, t.format);
  Temporary lists = reserve_lists(&t, pass->module);
  t.job = begin_list_job(b, op, "transpose_block_lists", lists, KEYS, keys);
  t.source = t_open(b, t.of_keys);
  t.lists = t_open(b, lists);
  Val first = ir_i32(b, 0), end = first;
  IR_IF(b, t.job.has_pairs, CHANGING(&first, &end))
    list_queries(&t, pass, &first, &end);
  write_field(&t, t.job.tile, SPARSE_LENGTH, t_fill(b, ir_sub(b, end, first), 1, 1));
  write_field(&t, t.job.tile, FIRST_ENTRY, t_fill(b, first, 1, 1));
  return lists;
}

/* ---- The sweep. A caller may claim that a workspace holds lists when it does not, so no entry is trusted. ---- */

static Val field_of(const QueryBlocks *blocks, Val row, int field) {
  Builder *b = blocks->pairs.b;
  return t_element(b, blocks->lists, LIST(Val, blocks->list[0], blocks->list[1], row, ir_i32(b, field)));
}

void open_transposed_list(QueryBlocks *blocks, Temporary lists) {
  Builder *b = blocks->pairs.b;
  blocks->lists = t_open(b, lists);
  blocks->first_entry = field_of(blocks, blocks->list[2], FIRST_ENTRY);
  Val most = ir_times(b, ir_sub(b, blocks->end, blocks->first), blocks->group);
  blocks->count = ir_max(b, ir_min(b, field_of(blocks, blocks->list[2], SPARSE_LENGTH), most), ir_i32(b, 0));
}

void read_transposed_entry(const QueryBlocks *blocks, Val index, QueryBlock *block) {
  Builder *b = blocks->pairs.b;
  Val row = ir_add(b, blocks->first_entry, index), entry = field_of(blocks, row, ENTRY_BLOCK), member = ir_i32(b, 0);
  Val listed = ir_shift_right(b, entry, 1);
  block->number = ir_min(b, listed, ir_plus(b, blocks->end, -1));
  block->is_partial = ir_resize(b, entry, b->i1);
  if (has_full_blocks(blocks->pairs.op) && columns_of(blocks->lists) == ENTRY_CELLS)
    block->is_full = ir_not(b, block->is_partial);
  if (blocks->group > 1)
    member = ir_clamp(b, field_of(blocks, row, ENTRY_MEMBER), ir_i32(b, 0), ir_i32(b, blocks->group - 1));
  block->pairs.head = ir_add(b, blocks->first_head, member);
  for (int word = 0; word < columns_of(blocks->lists) - ENTRY_CELLS; word++)
    block->cells[word] = field_of(blocks, row, ENTRY_CELLS + word);
}

Val among_listed(const QueryBlocks *blocks, const QueryBlock *block, Val allowed) {
  Builder *b = blocks->pairs.b;
  int keys = rows_of(blocks->kv_idx);
  Cells cells = cells_of(blocks->pairs.op, blocks->queries, keys);
  if (!cells.words)
    return cells.sets > 1 ? MAP(b, ir_or(b, x[0], block->is_full), allowed) : allowed;
  Val query = t_iota(b, 1, blocks->queries), key = t_iota(b, keys, 1);
  return within_cells(b, &cells, block->cells, query, key, allowed);
}
