/* The gradients of learned inputs. Each pair's dS, times the score's slope by an element that it reads, is added to
 * that element's f32 sum in the workspace. A block first sums the pairs that read the same one. Additions to one
 * address take turns, so a small tensor has many copies of its sums, which a last kernel joins and rounds. */
#include "compiler/algorithms/backward/backward.h"

#include "compiler/ir/functions.h"

enum { MOST_COPIES = 256, SOME_COPIES = 16, ROOM_FOR_COPIES = 1 << 20 };
enum { ELEMENTS_AT_ONCE = 64, COPIES_AT_ONCE = 8 };
enum { MOST_INDICES = ATTNC_MAX_RANK + 1 };

static int learned_count(Op op) { return role_count(op, "learned"); }

/* ---- The sweep's part ---- */

/* What one block adds to the sums of one input. Each index is a scalar or a tile. */
typedef struct {
  const Sweeper *s;
  Temporary sums;
  Val indices[MOST_INDICES];
  Val values;
} Addition;

static bool has_rows(Val index) { return is_tile(index) && rows_of(index) > 1; }
static bool has_columns(Val index) { return is_tile(index) && columns_of(index) > 1; }

/* Each row has a copy of its own. */
static void add(Addition a) {
  Builder *b = a.s->pass->b;
  int last = a.sums.rank - 1, rows = rows_of(a.values);
  Val wrap = t_param(b, b->i32, FORMULA(b, "_ - 1", a.sums.sizes[last])), first = ir_times(b, a.s->tile, rows);
  Val copy = MAP(b, ir_and(b, x[0], wrap), indices_from(b, first, rows, 1)), nowhere = ir_i32(b, -1);
  a.indices[last] = MAP(b, ir_select(b, ir_compare(b, x[0], CMP_NE, ir_f32(b, 0)), x[1], nowhere), a.values, copy);
  t_scatter_add(b, t_open(b, a.sums), a.indices, a.sums.rank, a.values);
}

static void add_row_sums(Addition a) {
  a.values = t_reduce(a.s->pass->b, "sum", a.values, 1, NO_TILE);
  add(a);
}

/* Each wave adds those of its own rows. */
static void add_column_sums(Addition a) {
  Builder *b = a.s->pass->b;
  a.values = t_transpose(b, t_reduce(b, "sum", t_transpose(b, a.values), a.s->kernel.waves, NO_TILE));
  add(a);
}

/* Far from the diagonal, a table of clamped or bucketed distances gives a whole row the same element. */
static void add_pairs(Addition a) {
  Builder *b = a.s->pass->b;
  Addition of_rows = a;
  Val differs = ir_bool(b, false);
  for (int axis = 0; axis < a.sums.rank - 1; axis++) {
    Val index = a.indices[axis];
    if (!has_columns(index))
      continue;
    Val top = t_reduce(b, "max", MAP(b, ir_to_f32(b, x[0]), index), 1, NO_TILE);
    of_rows.indices[axis] = top = MAP(b, ir_to_i32(b, x[0]), top);
    differs = ir_or(b, differs, t_any(b, MAP(b, ir_compare(b, x[0], CMP_NE, x[1]), index, top)));
  }
  IR_IF(b, differs, NULL, 0)
    add(a);
  IR_IF(b, ir_not(b, differs), NULL, 0)
    add_row_sums(of_rows);
}

static void add_block(Addition a) {
  bool by_row = false, by_column = false, by_column_alone = false;
  for (int axis = 0; axis < a.sums.rank - 1; axis++) {
    by_row |= has_rows(a.indices[axis]);
    by_column |= has_columns(a.indices[axis]);
    by_column_alone |= has_columns(a.indices[axis]) && !has_rows(a.indices[axis]);
  }
  if (!by_column)
    add_row_sums(a);
  else if (!by_row && a.s->side == KEYS)
    add_column_sums(a);
  else
    (by_column_alone ? add : add_pairs)(a);
}

static Val clamped(Builder *b, Val index, Val last) {
  return ir_resize(b, ir_clamp(b, index, ir_int(b, type_of(index), 0), ir_resize(b, last, type_of(index))), b->i32);
}

/* A hidden pair is known by its weight, and its share or its slope may be NaN. */
static Val pair_gradient(Builder *b, Val weight, Val share, Val slope) {
  Val product = ir_mul(b, ir_mul(b, weight, share), slope);
  return ir_keep_if(b, ir_compare(b, weight, CMP_NE, ir_f32(b, 0)), product);
}

static void add_for_read(const Sweeper *s, const Terms *terms, Val weights, Op read, Val slope) {
  Builder *b = s->pass->b;
  Addition a = {s, s->pass->learned_sums[learned_index(s->pass->op, operand(read, 0))]};
  int rank = operand_count(read) - 1;
  for (int axis = 0; axis < rank; axis++)
    a.indices[axis] = operand(read, 1 + axis);
  a.indices[rank] = slope;
  Hoisted score = {terms->score.block, map_copy(b, &terms->score.values)};
  t_evaluate(b, &score, a.indices, rank + 1);
  for (int axis = 0; axis < rank; axis++) {
    Val last = t_param(b, b->i32, FORMULA(b, "max(_ - 1, 0)", a.sums.sizes[axis])), index = a.indices[axis];
    a.indices[axis] = is_tile(index) ? MAP(b, clamped(b, x[0], last), index) : clamped(b, index, last);
  }
  Val shares = has_slopes(s->pass->op) ? terms->plain_shares : terms->score_shares;
  slope = t_as_tile(b, a.indices[rank], 1, 1);
  a.values = MAP(b, pair_gradient(b, x[0], x[1], x[2]), weights, shares, slope);
  a.values = t_scaled(b, a.values, ds_unit(s));
  add_block(a);
}

void add_to_learned_sums(const Sweeper *s, const Terms *terms, Val weights) {
  Op op = s->pass->op;
  if (!has_region(op, SCORE_REGION) || !s->gives[DK])
    return;
  Op yield = terminator(op, SCORE_REGION);
  for (int i = first_learned_yield(op); i < operand_count(yield); i += 2)
    add_for_read(s, terms, weights, definition(operand(yield, i)), operand(yield, i + 1));
}

/* ---- The kernels around it ---- */

/* Starts a kernel whose workgroups each take a few elements along the gradient's last axis, and sets their indices. */
static void begin_elements(const Backward *pass, const char *name, Temporary sums, Val *indices) {
  Builder *b = pass->b;
  int last = sums.rank - 2;
  Formula counts[MOST_INDICES], all = f_int(b, 1);
  for (int axis = 0; axis <= last; axis++) {
    counts[axis] = axis < last ? sums.sizes[axis] : FORMULA(b, "ceil_div(_, _)", sums.sizes[axis], ELEMENTS_AT_ONCE);
    all = FORMULA(b, "_ * _", all, counts[axis]);
  }
  begin_plain_pairs(&(Pairs){b, pass->op}, name, (Formula[]){all, f_int(b, 1), f_int(b, 1)}, 1);
  Val work = t_work(b, 0);
  for (int axis = last; axis >= 0; axis--)
    indices[axis] = ir_take_digit(b, &work, t_param(b, b->i32, counts[axis]));
  if (last >= 0)
    indices[last] = indices_from(b, ir_times(b, indices[last], ELEMENTS_AT_ONCE), ELEMENTS_AT_ONCE, 1);
}

static Val no_sums(Builder *b, Temporary sums) {
  return t_fill(b, ir_f32(b, 0), sums.rank > 1 ? ELEMENTS_AT_ONCE : 1, COPIES_AT_ONCE);
}

/* A loop that sets the last index. */
static Scope begin_copies(Builder *b, Temporary sums, Val *indices, Val **variables, int count) {
  Val zero = ir_i32(b, 0), copies = t_param(b, b->i32, sums.sizes[sums.rank - 1]);
  Scope scope = ir_strided_for_begin(b, zero, copies, ir_i32(b, COPIES_AT_ONCE), variables, count);
  indices[sums.rank - 1] = indices_from(b, scope.index, 1, COPIES_AT_ONCE);
  return scope;
}

/* [the gradient's axes, copies], with a power of two for the last. */
static Temporary reserve_sums(const Backward *pass, Val gradient) {
  Builder *b = pass->b;
  int rank = rank_of(gradient);
  Formula sizes[MOST_INDICES], elements = f_int(b, 1);
  for (int axis = 0; axis < rank; axis++) {
    sizes[axis] = f_size(b, tensor_name(b, gradient), axis);
    elements = FORMULA(b, "_ * _", elements, sizes[axis]);
  }
  Formula fewer = FORMULA(b, "_ <= _ ? _ : 1", elements, ROOM_FOR_COPIES / SOME_COPIES, SOME_COPIES);
  sizes[rank] = FORMULA(b, "_ <= _ ? _ : _", elements, ROOM_FOR_COPIES / MOST_COPIES, MOST_COPIES, fewer);
  Formula most = FORMULA(b, "max(_, min(_ * _, _))", elements, elements, MOST_COPIES, ROOM_FOR_COPIES);
  return t_temporary_within(b, pass->module, b->f32, sizes, rank + 1, most);
}

void clear_learned_sums(Backward *pass) {
  Builder *b = pass->b;
  pass->learned_sums = NEW(b, Temporary, learned_count(pass->op));
  for (int i = 0; i < learned_count(pass->op); i++) {
    Temporary sums = pass->learned_sums[i] = reserve_sums(pass, learned_result(pass->op, i));
    Val indices[MOST_INDICES];
    begin_elements(pass, "backward_clear_learned", sums, indices);
    Val tensor = t_open(b, sums);
    IR_SCOPE(b, loop, begin_copies(b, sums, indices, NULL, 0))
    t_scatter(b, tensor, indices, sums.rank, 1, no_sums(b, sums));
  }
}

void build_learned_rounding(const Backward *pass) {
  Builder *b = pass->b;
  for (int i = 0; i < learned_count(pass->op); i++) {
    Temporary sums = pass->learned_sums[i];
    Val indices[MOST_INDICES];
    begin_elements(pass, "backward_round_learned", sums, indices);
    Val tensor = t_open(b, sums), total = no_sums(b, sums), gradient = tensor_of(b, learned_result(pass->op, i));
    IR_SCOPE(b, loop, begin_copies(b, sums, indices, CHANGING(&total)))
    total = MAP(b, ir_add(b, x[0], x[1]), total, t_gather(b, tensor, indices, sums.rank, 1));
    total = t_reduce(b, "sum", total, 1, NO_TILE);
    total = t_cast(b, total, element_of(gradient), text_attribute(pass->op, "rounding"), false);
    t_scatter(b, gradient, indices, sums.rank - 1, 1, total);
  }
}
