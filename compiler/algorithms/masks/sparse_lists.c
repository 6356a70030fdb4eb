/* From the caller's lists to those of the tiles of queries. Each lane of a wave holds a word with a bit for each cell
 * of a few blocks. The wave reads the tile's lists once for each such stretch of keys and sets the bits, which sorts
 * the entries and joins repeated ones. No bitmap reaches memory, so the workspace grows only with the lists. */
#include "compiler/algorithms/masks/sparse.h"

enum { WORD_BITS = 32, MOST_CELLS = 16, ENTRIES_AT_ONCE = 8 };

static Val lowest_bit(Builder *b, Val word) { return VAL(b, "math.cttz", b->i32, IN(word)); }
static Val shifted_down(Builder *b, Val word, Val bits) { return VAL(b, "arith.shrui", b->i32, IN(word, bits)); }
static Val low_mask(Builder *b, int bits) { return ir_i32(b, (int32_t)(UINT32_MAX >> (WORD_BITS - bits))); }
static Val is_nonzero(Builder *b, Val x) { return ir_compare(b, x, CMP_NE, ir_i32(b, 0)); }
static Val count_up(Builder *b, Val x, int size) { return ir_div(b, ir_plus(b, x, size - 1), ir_i32(b, size)); }

/* The bits from `first` up to `end`, either of which may lie outside the word. */
static Val bits_between(Builder *b, Val first, Val end) {
  Val below = ir_xor(b, ir_low_bits(b, first), ir_i32(b, -1));
  return ir_and(b, below, ir_low_bits(b, end));
}

/* ---- Sizes ---- */

static bool leaves_keys_behind(Op op) {
  int64_t begin;
  return has_region(op, SPAN_REGION) && (!ir_known(operand(terminator(op, SPAN_REGION), 0), &begin) || begin);
}

SparseFormat sweep_format(Op op, int rows, int keys) {
  bool surveys = has_region(op, MASK_REGION) && !has_full_blocks(op);
  return (SparseFormat){rows, keys, surveys, surveys || leaves_keys_behind(op) || cells_of(op, rows, keys).words};
}

/* How many blocks of `size` a run of `length` can touch, if it starts at a multiple of `step`. */
static int most_touched(int length, int size, int step) { return (length - step + size - 1) / size + 1; }

Formula sparse_capacity(Builder *b, Op op, SparseFormat format) {
  Cells cells = cells_of(op, format.rows, format.keys);
  int lists = most_touched(format.rows, listed_block(op, QUERIES), cells.rows);
  int blocks = most_touched(listed_block(op, KEYS), format.keys, cells.keys);
  Formula room = given_size(b, op, ROLE_LISTED_BLOCKS, 3);
  if (has_full_blocks(op))
    room = FORMULA(b, "_ + _", room, given_size(b, op, ROLE_FULL_BLOCKS, 3));
  return FORMULA(b, "min(_ * _, ceil_div(_, _))", room, lists * blocks, side_size(b, op, KEYS, -3), format.keys);
}

static Temporary reserve_lists(Builder *b, Op module, Op op, SparseFormat format) {
  Formula rows = FORMULA(b, "_ * (_ + 1)", tile_count(b, op, QUERIES, format.rows), sparse_capacity(b, op, format));
  int words = cell_words(cells_of(op, format.rows, format.keys)), fields = SPARSE_CELLS + words;
  if (words > MOST_MASK_WORDS)
    refuse_schedule(b, "a tile of %d x %d spans too many of the caller's blocks", format.rows, format.keys);
  Formula sizes[] = {NULL, NULL, f_define(b, module, rows),
                     f_int(b, fields + (format.masks_rows ? mask_words(format.keys) : 0))};
  count_distinct_lists(b, module, op, format.rows, sizes);
  return t_temporary(b, module, b->i32, sizes, COUNT(sizes));
}

Val head_sharers(Builder *b, Op op, Side side, Formula heads) {
  return t_param(b, b->i32, FORMULA(b, "max(_ / max(_, 1), 1)", side_size(b, op, side, -2), heads));
}

Val shared_head(Builder *b, Op op, Side side, Formula heads, Val head) {
  return ir_div(b, head, head_sharers(b, op, side, heads));
}

Val first_sparse_entry(Builder *b, Op op, SparseFormat format, Val tile) {
  Val before = ir_mul(b, tile, t_param(b, b->i32, sparse_capacity(b, op, format)));
  return ir_add(b, before, t_param(b, b->i32, tile_count(b, op, QUERIES, format.rows)));
}

/* ---- What the kernels of both sides share ---- */

ListJob begin_list_job(Builder *b, Op op, const char *name, Temporary lists, Side side, int rows) {
  Formula tiles = tile_count(b, op, side, rows), all = FORMULA(b, "_ * _ * _", tiles, lists.sizes[1], lists.sizes[0]);
  ListJob job = {.pairs = {b, op}};
  begin_list_kernel(&job.pairs, name, all, 1);
  job.sample = t_work(b, 0);
  job.tile = ir_take_digit(b, &job.sample, t_param(b, b->i32, tiles));
  job.head = ir_take_digit(b, &job.sample, t_param(b, b->i32, lists.sizes[1]));
  job.pairs.head = ir_mul(b, job.head, head_sharers(b, op, side, lists.sizes[1]));
  job.first_row = find_sequence(&job.pairs, side, rows, job.sample, job.tile);
  Val has_rows = ir_compare(b, job.first_row, CMP_LT, job.pairs.sides[side].length);
  job.has_pairs = ir_and(b, has_rows, ir_compare(b, job.pairs.sides[!side].length, CMP_GT, ir_i32(b, 0)));
  return job;
}

/* Passing through shared memory lets the counts keep a lane each. */
Val sums_before(Builder *b, Val counts, Val *total) {
  Val reals = MAP(b, ir_to_f32(b, x[0]), counts);
  Val all = t_read(b, t_write(b, t_transpose(b, reals)));
  Val own = t_iota(b, LIST_LANES, 1), other = t_iota(b, 1, LIST_LANES);
  Val earlier = MAP(b, ir_select(b, ir_compare(b, x[1], CMP_LT, x[0]), x[2], ir_f32(b, 0)), own, other, all);
  *total = ir_to_i32(b, t_extract(b, t_reduce(b, "sum", all, 1, NO_TILE)));
  Val sums = t_read(b, t_write(b, t_reduce(b, "sum", earlier, 1, NO_TILE)));
  return MAP(b, ir_to_i32(b, x[0]), sums);
}

/* ---- Reading the caller's lists ---- */

typedef struct {
  Builder *b;
  Op op;
  SparseFormat format;
  Cells cells;
  int word_blocks; /* whose cells share a word */
  ListJob job;
  Val lists;
  Span span;
  Survey survey;
} Lister;

/* Each lane's word, for one row of cells. Rows past the last query act like it. */
static Val mark_cells(const Lister *l, bool is_full, int row, Val first_blocks) {
  Builder *b = l->b;
  const Pairs *pairs = &l->job.pairs;
  int width = listed_block(l->op, KEYS) / l->cells.keys, at_once = (ENTRIES_AT_ONCE - 1) / l->cells.down + 1;
  Val last_query = ir_plus(b, pairs->sides[QUERIES].length, -1), zero = ir_i32(b, 0);
  Val query = ir_min(b, ir_plus(b, l->job.first_row, row * l->cells.rows), last_query);
  GivenList list = open_given_list(pairs, is_full, ir_div(b, query, ir_i32(b, listed_block(l->op, QUERIES))));
  Val last = ir_plus(b, list.length, -1), words = t_fill(b, zero, LIST_LANES, 1);
  Val first_cells = MAP(b, ir_times(b, x[0], l->cells.across), first_blocks);
  IR_SCOPE(b, loop, ir_strided_for_begin(b, zero, list.length, ir_i32(b, at_once), CHANGING(&words))) {
    Val starts[ENTRIES_AT_ONCE];
    for (int i = 0; i < at_once; i++)
      starts[i] = ir_times(b, given_block(&list, ir_min(b, ir_plus(b, loop.index, i), last)), width);
    for (int i = 0; i < at_once; i++) {
      Val first = MAP(b, ir_sub(b, starts[i], x[0]), first_cells);
      words = MAP(b, ir_or(b, x[0], bits_between(b, x[1], ir_plus(b, x[1], width))), words, first);
    }
  }
  return words;
}

/* Keeps the bit of a block's first cell if any of its cells is listed, and the span leaves it a key. */
static Val listed_blocks(const Lister *l, Val word, Val first_block) {
  Builder *b = l->b;
  int across = l->cells.across, keys = l->format.keys;
  uint32_t firsts = 0;
  for (int block = 0; block < l->word_blocks; block++)
    firsts |= 1U << block * across;
  Val any = word;
  for (int cell = 1; cell < across; cell++)
    any = ir_or(b, any, ir_shift_right(b, word, cell));
  Val begin = ir_times(b, ir_sub(b, ir_div(b, l->span.begin, ir_i32(b, keys)), first_block), across);
  Val end = ir_times(b, ir_sub(b, count_up(b, l->span.end, keys), first_block), across);
  Val in_span = bits_between(b, begin, end);
  if (l->span.lead.ptr) {
    Val lead = ir_times(b, ir_sub(b, count_up(b, l->span.lead, keys), first_block), across);
    in_span = ir_or(b, in_span, ir_low_bits(b, ir_min(b, lead, end)));
  }
  return ir_and(b, ir_and(b, any, in_span), ir_i32(b, (int32_t)firsts));
}

/* ---- Writing the entries ---- */

static int all_rows(const Lister *l) { return l->cells.down * l->cells.sets; }

/* What an entry is made from: a lane's scalars. */
typedef struct {
  Val first_key;
  const Val *cells; /* for each row of each set, from the lowest bit on */
} Entry;

static Val cell_word(const Lister *l, Entry entry, int word) {
  Builder *b = l->b;
  int rows = WORD_BITS / l->cells.stride;
  Val joined = ir_i32(b, 0);
  entry.cells += word / l->cells.words * l->cells.down;
  word %= l->cells.words;
  for (int row = word * rows; row < (word + 1) * rows && row < l->cells.down; row++)
    joined = ir_or(b, joined, ir_times(b, entry.cells[row], (int32_t)(1U << row % rows * l->cells.stride)));
  return joined;
}

static Val surveyed(const Lister *l, Entry entry, int strip) {
  Builder *b = l->b;
  return survey_word(b, &l->survey, ir_plus(b, ir_div(b, entry.first_key, ir_i32(b, WORD_KEYS)), strip));
}

static Val start_field(const Lister *l, Entry entry) {
  Builder *b = l->b;
  Val hidden = ir_i32(b, 0);
  for (int row = 0; (l->cells.words || l->cells.sets > 1) && row < all_rows(l); row++)
    hidden = ir_or(b, hidden, ir_xor(b, entry.cells[row], low_mask(b, l->cells.across)));
  for (int strip = 0; l->format.surveys && strip < l->format.keys / WORD_KEYS; strip++)
    hidden = ir_or(b, hidden, ir_shift_right(b, surveyed(l, entry, strip), WORD_KEYS));
  Val is_partial = ir_min(b, hidden, ir_i32(b, 1));
  return ir_add(b, ir_times(b, entry.first_key, 2), is_partial);
}

/* The keys of a strip that some query of the tile may see. */
static Val seen_in_strip(const Lister *l, Entry entry, int strip) {
  Builder *b = l->b;
  Val any = ir_i32(b, 0), all = low_mask(b, WORD_KEYS);
  for (int row = 0; row < l->cells.down; row++)
    any = ir_or(b, any, entry.cells[row]);
  Val is_listed = is_nonzero(b, ir_and(b, any, ir_i32(b, 1 << strip * WORD_KEYS / l->cells.keys)));
  Val first_key = ir_plus(b, entry.first_key, strip * WORD_KEYS);
  Val seen = ir_xor(b, ir_low_bits(b, ir_sub(b, l->span.begin, first_key)), all);
  if (l->span.lead.ptr)
    seen = ir_or(b, seen, ir_low_bits(b, ir_sub(b, l->span.lead, first_key)));
  if (l->format.surveys)
    seen = ir_and(b, seen, surveyed(l, entry, strip));
  return ir_select(b, is_listed, ir_and(b, seen, all), ir_i32(b, 0));
}

static Val row_mask_word(const Lister *l, Entry entry, int word) {
  Builder *b = l->b;
  Val low = seen_in_strip(l, entry, 2 * word);
  if ((2 * word + 1) * WORD_KEYS >= l->format.keys)
    return low;
  return ir_or(b, low, ir_times(b, seen_in_strip(l, entry, 2 * word + 1), 1 << WORD_KEYS));
}

/* `columns` are the first key and then the rows of cells. */
static Val field_column(const Lister *l, const Val *columns, int field) {
  MapScope scope = t_map_begin(l->b, columns, 1 + all_rows(l));
  Entry entry = {scope.x[0], scope.x + 1};
  int word = field - SPARSE_CELLS;
  Val value = field == SPARSE_START         ? start_field(l, entry)
              : word < cell_words(l->cells) ? cell_word(l, entry, word)
                                            : row_mask_word(l, entry, word - cell_words(l->cells));
  return t_map_end(l->b, &scope, value);
}

/* Each lane writes the entry of its lowest bit, if it has one. */
static void write_entries(const Lister *l, const Val *words, Val first_blocks, Val listed, Val rows) {
  Builder *b = l->b;
  Val bit = MAP(b, ir_and(b, lowest_bit(b, x[0]), ir_i32(b, WORD_BITS - 1)), listed), columns[1 + 2 * MOST_CELLS];
  Val block = MAP(b, ir_add(b, x[0], ir_div(b, x[1], ir_i32(b, l->cells.across))), first_blocks, bit);
  columns[0] = MAP(b, ir_times(b, x[0], l->format.keys), block);
  Val across = low_mask(b, l->cells.across);
  for (int row = 0; row < all_rows(l); row++)
    columns[1 + row] = MAP(b, ir_and(b, shifted_down(b, x[0], x[1]), across), words[row], bit);
  rows = MAP(b, ir_select(b, is_nonzero(b, x[0]), x[1], ir_i32(b, -1)), listed, rows);
  for (int field = 0; field < columns_of(l->lists); field++) {
    Val value = field_column(l, columns, field);
    t_scatter(b, l->lists, LIST(Val, l->job.sample, l->job.head, rows, ir_i32(b, field)), 1, value);
  }
}

/* Lists the stretch of blocks from `first` on, after the `count` entries so far. Gives the new count. */
static Val list_stretch(const Lister *l, Val first, Val count) {
  Builder *b = l->b;
  Val first_blocks = MAP(b, ir_add(b, first, ir_times(b, x[0], l->word_blocks)), t_iota(b, LIST_LANES, 1));
  Val words[2 * MOST_CELLS], any = NO_TILE, added;
  for (int row = 0; row < l->cells.down; row++) {
    words[row] = mark_cells(l, false, row, first_blocks);
    if (has_full_blocks(l->op)) {
      Val full = words[l->cells.down + row] = mark_cells(l, true, row, first_blocks);
      words[row] = MAP(b, ir_or(b, x[0], x[1]), words[row], full);
    }
    any = row ? MAP(b, ir_or(b, x[0], x[1]), any, words[row]) : words[row];
  }
  Val listed = MAP(b, listed_blocks(l, x[0], x[1]), any, first_blocks);
  Val rows = sums_before(b, MAP(b, VAL(b, "math.ctpop", b->i32, IN(x[0])), listed), &added);
  Val next = ir_add(b, first_sparse_entry(b, l->op, l->format, l->job.tile), count);
  IR_SCOPE(b, loop, ir_for_begin(b, next, ir_plus(b, next, l->word_blocks), CHANGING(&listed)))
  IR_IF(b, t_any(b, MAP(b, is_nonzero(b, x[0]), listed)), CHANGING(&listed)) {
    write_entries(l, words, first_blocks, listed, MAP(b, ir_add(b, x[0], loop.index), rows));
    listed = MAP(b, ir_and(b, x[0], ir_plus(b, x[0], -1)), listed);
  }
  return ir_add(b, count, added);
}

static Val list_tile(Lister *l, Temporary survey) {
  Builder *b = l->b;
  const Pairs *pairs = &l->job.pairs;
  l->span = span_of_tile(pairs, l->job.first_row, l->format.rows);
  if (l->format.surveys) {
    ListLayout layout = list_layout(pairs, l->format.rows);
    l->survey = (Survey){t_open(b, survey), pairs->head, .parts = layout.parts};
    l->survey.first_part = list_of_tile(b, &layout, ir_div(b, l->job.first_row, ir_i32(b, l->format.rows)));
  }
  Val count = ir_i32(b, 0), end = count_up(b, l->span.end, l->format.keys);
  Val first = l->span.lead.ptr ? count : ir_div(b, l->span.begin, ir_i32(b, l->format.keys));
  IR_SCOPE(b, loop, ir_strided_for_begin(b, first, end, ir_i32(b, LIST_LANES * l->word_blocks), CHANGING(&count)))
  count = list_stretch(l, loop.index, count);
  return count;
}

Temporary build_sparse_lists(Builder *b, Op module, Op op, SparseFormat format) {
  if (format.rows % WORD_KEYS || format.keys % WORD_KEYS)
    refuse_schedule(b, "with kv_block_indices, rows and keys must be multiples of %d", WORD_KEYS);
  Lister l = {.b = b, .op = op, .format = format, .cells = cells_of(op, format.rows, format.keys)};
  l.word_blocks = WORD_BITS / l.cells.across;
  Temporary survey = format.surveys ? survey_mask(b, module, op, format.rows, "survey_mask") : (Temporary){0};
  Temporary lists = reserve_lists(b, module, op, format);
  l.job = begin_list_job(b, op, "sort_listed_blocks", lists, QUERIES, format.rows);
  l.lists = t_open(b, lists);
  Val count = ir_i32(b, 0);
  IR_IF(b, l.job.has_pairs, CHANGING(&count))
    count = list_tile(&l, survey);
  t_scatter(b, l.lists, LIST(Val, l.job.sample, l.job.head, l.job.tile, ir_i32(b, SPARSE_LENGTH)), 1,
            t_fill(b, count, 1, 1));
  return lists;
}
