/* A counting sort by classes of cost, of which each doubling has four. Within a class the items keep their order, so
 * those that run together mostly read the same head. Each die gets one run of the class, and so as much work as the
 * others and few heads. The sort covers a window of segments at a time, which keeps its own cost linear. */
#include "compiler/algorithms/work/order.h"

#include "compiler/algorithms/masks/sparse.h"
#include "compiler/ir/functions.h"

enum { CLASSES = 64, CLASS_BITS = 2, SEGMENT = 256, WINDOW = 64, PLACED_AT_ONCE = 32, WAVES = 4 };
enum { ITEM_DOUBLINGS = 8 }; /* an item's start and end cost about as much as sweeping 2^8 rows */

typedef struct {
  Builder *b;
  Op op;
  const Tiling *tiling;
  Temporary lists;
  Formula items, segments;
  Temporary tallies; /* f32 [segments, CLASSES]: the items of that class or a longer one */
} Sorter;

static int members(Op op, const Tiling *tiling) { return tiling->side == QUERIES ? int_attribute(op, "group") : 1; }

static OrderedItem numbered(Builder *b, Op op, const Tiling *tiling, Val number) {
  OrderedItem item = {.sample = number};
  item.member = ir_take_digit(b, &item.sample, ir_i32(b, members(op, tiling)));
  item.tile = ir_take_digit(b, &item.sample, t_param(b, b->i32, tile_count(b, op, tiling->side, tiling->tokens)));
  item.kv_head = ir_take_digit(b, &item.sample, t_param(b, b->i32, side_size(b, op, KEYS, -2)));
  return item;
}

/* -1 past the last item. */
static Val class_of(const Sorter *s, Val lists, Val number) {
  Builder *b = s->b;
  const Tiling *tiling = s->tiling;
  OrderedItem item = numbered(b, s->op, tiling, number);
  Val head = ir_add(b, ir_times(b, item.kv_head, members(s->op, tiling)), item.member);
  head = shared_head(b, s->op, tiling->side, s->lists.sizes[1], head);
  Val length = t_element(b, lists, LIST(Val, item.sample, head, item.tile, ir_i32(b, SPARSE_LENGTH)));
  length = ir_min(b, length, ir_i32(b, INT32_MAX / 2 / tiling->block));
  Val cost = ir_plus(b, ir_times(b, length, tiling->block), 1 << ITEM_DOUBLINGS);
  Val dropped = ir_sub(b, ir_i32(b, 31 - CLASS_BITS), VAL(b, "math.ctlz", b->i32, IN(cost)));
  Val leading = VAL(b, "arith.shrui", b->i32, IN(cost, dropped));
  Val class = ir_add(b, ir_times(b, ir_plus(b, dropped, CLASS_BITS - ITEM_DOUBLINGS - 1), 1 << CLASS_BITS), leading);
  Val exists = ir_compare(b, number, CMP_LT, t_param(b, b->i32, s->items));
  return ir_select(b, exists, ir_min(b, class, ir_i32(b, CLASSES - 1)), ir_i32(b, -1));
}

static Val classes_of(const Sorter *s, Val numbers) {
  Val lists = t_open(s->b, s->lists);
  return MAP(s->b, class_of(s, lists, x[0]), numbers);
}

static Val one_if(Builder *b, Val flag) { return ir_keep_if(b, flag, ir_f32(b, 1)); }

static Val whole_sums(Builder *b, Val tile) { return MAP(b, ir_to_i32(b, x[0]), t_reduce(b, "sum", tile, 1, NO_TILE)); }

static void build_tallies(const Sorter *s) {
  Builder *b = s->b;
  begin_list_kernel(&(Pairs){b, s->op}, "count_list_lengths", s->segments, WAVES);
  Val segment = t_work(b, 0), classes = classes_of(s, indices_from(b, ir_times(b, segment, SEGMENT), 1, SEGMENT));
  Val class = t_iota(b, CLASSES, 1), counted = MAP(b, one_if(b, ir_compare(b, x[0], CMP_GE, x[1])), classes, class);
  Val sums = t_reduce(b, "sum", counted, 1, NO_TILE);
  t_scatter(b, t_open(b, s->tallies), LIST(Val, segment, class), 1, sums);
}

/* The place of a class's item of that index. Workgroups go to the dies in turn, and the first runs may be longer. */
static Val dealt_to_dies(const Sorter *s, Val index, Val count) {
  Builder *b = s->b;
  Val dies = t_param(b, b->i32, die_cycle(b, s->tiling->spread > 0)), run = count;
  Val longer_runs = ir_take_digit(b, &run, dies), in_longer = ir_mul(b, longer_runs, ir_plus(b, run, 1));
  Val is_early = ir_compare(b, index, CMP_LT, in_longer);
  Val die = ir_select(b, is_early, index, ir_sub(b, index, longer_runs));
  run = ir_select(b, is_early, ir_plus(b, run, 1), run);
  Val turn = ir_take_digit(b, &die, ir_max(b, run, ir_i32(b, 1)));
  return ir_add(b, ir_mul(b, turn, dies), die);
}

static void build_placing(const Sorter *s, Temporary order) {
  Builder *b = s->b;
  begin_list_kernel(&(Pairs){b, s->op}, "order_by_length", FORMULA(b, "ceil_div(_, _)", s->items, PLACED_AT_ONCE),
                    WAVES);
  Val first = ir_times(b, t_work(b, 0), PLACED_AT_ONCE), segment = ir_div(b, first, ir_i32(b, SEGMENT));
  Val first_segment = ir_times(b, ir_div(b, segment, ir_i32(b, WINDOW)), WINDOW);
  Val own = indices_from(b, first, PLACED_AT_ONCE, 1), class = classes_of(s, own);
  Val others = indices_from(b, ir_times(b, segment, SEGMENT), 1, SEGMENT), other_classes = classes_of(s, others);
  Val is_alike = MAP(b, ir_compare(b, x[0], CMP_EQ, x[1]), class, other_classes);
  Val index =
      whole_sums(b, MAP(b, one_if(b, ir_and(b, x[0], ir_compare(b, x[1], CMP_LT, x[2]))), is_alike, others, own));

  Val tallies = t_open(b, s->tallies), segments = indices_from(b, first_segment, 1, WINDOW);
  Val longer = t_gather(b, tallies, LIST(Val, segments, MAP(b, ir_plus(b, x[0], 1), class)), 1);
  Val alike = MAP(b, ir_sub(b, x[0], x[1]), t_gather(b, tallies, LIST(Val, segments, class), 1), longer);
  Val earlier = whole_sums(b, MAP(b, ir_keep_if(b, ir_compare(b, x[1], CMP_LT, segment), x[0]), alike, segments));
  Val count = whole_sums(b, alike), start = whole_sums(b, longer);
  Val place = MAP(b, ir_add(b, x[0], dealt_to_dies(s, ir_add(b, x[1], x[2]), x[3])), start, earlier, index, count);
  place = MAP(b, ir_add(b, x[0], ir_times(b, first_segment, SEGMENT)), place);
  place = MAP(b, ir_select(b, ir_compare(b, x[1], CMP_GE, ir_i32(b, 0)), x[0], x[1]), place, class);
  t_scatter(b, t_open(b, order), &place, 1, 1, own);
}

Temporary sort_by_length(Builder *b, Op module, Op op, const Tiling *tiling, Temporary lists) {
  Sorter s = {.b = b, .op = op, .tiling = tiling, .lists = lists};
  s.items = f_define(b, module,
                     FORMULA(b, "_ * _ * _", sample_count(b, op), side_size(b, op, tiling->side, -2),
                             tile_count(b, op, tiling->side, tiling->tokens)));
  s.segments = FORMULA(b, "ceil_div(_, _)", s.items, SEGMENT);
  s.tallies = t_temporary(b, module, b->f32, LIST(Formula, s.segments, f_int(b, CLASSES)));
  Temporary order = t_temporary(b, module, b->i32, &s.items, 1);
  build_tallies(&s);
  build_placing(&s, order);
  return order;
}

/* A caller may claim that a workspace holds an order when it does not. */
OrderedItem begin_ordered_item(Pairs *pairs, const Tiling *tiling, Temporary order, Formula repeats, const char *name,
                               const Schedule *schedule) {
  Builder *b = pairs->b;
  Formula all = FORMULA(b, "_ * _", order.sizes[0], repeats), one = f_int(b, 1);
  begin_kernel(b, pairs->op, name, (Formula[]){all, one, one}, schedule, &pairs->scalars);
  t_item_count(b, ir_i32(b, INT32_MAX), all);
  Val place = t_work(b, 0),
      repeat = ir_take_digit(b, &place, f_is(repeats, 1) ? ir_i32(b, 1) : t_param(b, b->i32, repeats));
  Val number = t_element(b, t_open(b, order), &place, 1);
  Val last = t_param(b, b->i32, FORMULA(b, "_ - 1", order.sizes[0]));
  OrderedItem item = numbered(b, pairs->op, tiling, ir_clamp(b, number, ir_i32(b, 0), last));
  item.repeat = repeat;
  return item;
}
