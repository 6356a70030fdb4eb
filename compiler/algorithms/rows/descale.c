/* Finding descales, without atomics: each wave of one kernel leaves the peak of its rows in the workspace, and a second
 * kernel joins them. A unit is the rows that one descale covers, as far as they are in one sample. */
#include "compiler/algorithms/common/offsets.h"
#include "compiler/algorithms/rows/rows.h"
#include "compiler/ir/functions.h"
#include "compiler/ir/types.h"
#include "lib/ops/descales.h"

#include <float.h>
#include <math.h>

enum {
  ENOUGH_WAVES = 2048, /* to keep a chip's memory busy */
  SHARE = 32,
  PEAKS_AT_ONCE = 2048,
};

/* The texts are formulas. */
typedef struct {
  Builder *b;
  Op op;
  Val offsets; /* of packed sequences that have their own descales, or null */
  bool per_head;
  int rows, columns;
  Formula length, samples, groups, unit_heads, unit_waves;
  Temporary peaks;
} Search;

static Search plan_search(Builder *b, Op module, Op op) {
  Val value = operand(op, 0);
  const char *name = tensor_name(b, value);
  Formula heads = f_size(b, name, rank_of(value) - 2);
  Search s = {b, op, .per_head = rank_of(result(op, 0)) == 2, .columns = padded_columns(columns_of(value))};
  s.rows = rows_for(b, module, 1, SHARE, s.columns);
  s.length = f_size(b, name, rank_of(value) - 3);
  s.samples = is_packed_rows(value) ? f_int(b, 1) : f_size(b, name, 0);
  if (s.per_head && is_packed_rows(value)) {
    Op place = find_row_op(value, "attn.place");
    if (!place.ptr)
      ir_fail(b, "descales for each sequence of packed rows need an attn.place");
    s.offsets = operand(place, 1);
    s.samples = FORMULA(b, "_ - 1", f_size(b, tensor_name(b, s.offsets), 0));
  }
  s.unit_heads = s.per_head ? f_int(b, int_attribute(op, "group")) : heads;
  s.groups = s.per_head ? FORMULA(b, "_ / _", heads, s.unit_heads) : f_int(b, 1);
  Formula units = FORMULA(b, "_ * _", s.samples, s.groups);
  s.unit_waves = FORMULA(b, "min(ceil_div(_, max(_, 1)), ceil_div(_ * _, _))", ENOUGH_WAVES, units, s.length,
                         s.unit_heads, s.rows);
  s.peaks = t_temporary(b, module, b->f32, LIST(Formula, FORMULA(b, "_ + _", ENOUGH_WAVES, units)));
  return s;
}

static Val parameter(const Search *s, Formula formula) { return t_param(s->b, s->b->i32, formula); }

/* An infinity or a NaN would spoil the descale of every other value. */
static Val raise_peak(Builder *b, Val peak, Val value) {
  Val size = ir_abs(b, value);
  Val is_finite = ir_compare(b, size, CMP_LT, ir_f32(b, INFINITY));
  return ir_select(b, is_finite, ir_max(b, peak, size), peak);
}

static void find_peaks(const Search *s) {
  Builder *b = s->b;
  Map scalars = {0};
  Formula grid[] = {FORMULA(b, "_ * _ * _", s->unit_waves, s->groups, s->samples), f_int(b, 1), f_int(b, 1)};
  begin_plain_kernel(b, s->op, "find_peaks", grid, 1, &scalars);
  Val work = t_work(b, 0), waves = parameter(s, s->unit_waves), groups = parameter(s, s->groups);
  Val heads = parameter(s, s->unit_heads), unit = ir_div(b, work, waves), wave = ir_rem(b, work, waves);
  Val first_head = ir_mul(b, ir_rem(b, unit, groups), heads), zero = ir_i32(b, 0), none = ir_i32(b, -1);
  RowSet rows = {b, &scalars, s->columns, ir_div(b, unit, groups)};
  Val first_token = zero, row_count = parameter(s, FORMULA(b, "_ * _", s->length, s->unit_heads));
  if (s->offsets.ptr) {
    Val tokens = parameter(s, s->length);
    first_token = checked_offset(b, s->offsets, rows.batch, tokens).row;
    Val end = checked_offset(b, s->offsets, ir_plus(b, rows.batch, 1), tokens).row;
    row_count = ir_mul(b, ir_sub(b, end, first_token), heads);
  }

  Val stride = ir_times(b, waves, s->rows), peaks = t_fill(b, ir_f32(b, 0), s->rows, s->columns);
  Val rounds = ir_div(b, ir_add(b, row_count, ir_plus(b, stride, -1)), stride);
  IR_SCOPE(b, loop, ir_for_begin(b, zero, rounds, CHANGING(&peaks))) {
    Val first = ir_times(b, ir_add(b, ir_mul(b, loop.index, waves), wave), s->rows);
    Val row = MAP(b, ir_add(b, x[0], first), t_iota(b, s->rows, 1));
    rows.place = MAP(b, ir_div(b, x[0], heads), row);
    rows.head = MAP(b, ir_add(b, first_head, ir_rem(b, x[0], heads)), row);
    Val token = MAP(b, ir_add(b, x[0], first_token), rows.place);
    rows.token = MAP(b, ir_select(b, ir_compare(b, x[0], CMP_LT, row_count), x[1], none), row, token);
    Val values = t_widen(b, rows_read(&rows, operand(s->op, 0)));
    peaks = MAP(b, raise_peak(b, x[0], x[1]), peaks, values);
  }
  Val peak = t_reduce(b, "max", t_transpose(b, t_reduce(b, "max", peaks, 1, NO_TILE)), 1, NO_TILE);
  t_scatter(b, t_open(b, s->peaks), &work, 1, 1, peak);
}

/* It is never so small that its inverse overflows. */
static Val descale_for(Builder *b, Val peak, double largest) {
  Val descale = ir_mul(b, peak, ir_f32(b, 1 / largest)), is_zero = ir_compare(b, peak, CMP_EQ, ir_f32(b, 0));
  descale = ir_max(b, descale, ir_f32(b, FLT_MIN));
  return ir_select(b, is_zero, ir_f32(b, 1), descale);
}

static void join_peaks(const Search *s) {
  Builder *b = s->b;
  Formula grid[] = {s->per_head ? FORMULA(b, "_ * _", s->groups, s->samples) : f_int(b, 1), f_int(b, 1), f_int(b, 1)};
  begin_plain_kernel(b, s->op, "find_descale", grid, 1, &(Map){0});
  Val count = parameter(s, s->per_head ? s->unit_waves : FORMULA(b, "_ * _", s->unit_waves, s->samples));
  Val work = t_work(b, 0), first = ir_mul(b, work, count), end = ir_add(b, first, count), none = ir_i32(b, -1);
  Val rounds = ir_div(b, ir_plus(b, count, PEAKS_AT_ONCE - 1), ir_i32(b, PEAKS_AT_ONCE));
  Val stored = t_open(b, s->peaks), peaks = t_fill(b, ir_f32(b, 0), 1, PEAKS_AT_ONCE);
  IR_SCOPE(b, loop, ir_for_begin(b, ir_i32(b, 0), rounds, CHANGING(&peaks))) {
    Val start = ir_add(b, first, ir_times(b, loop.index, PEAKS_AT_ONCE));
    Val index = MAP(b, ir_add(b, x[0], start), t_iota(b, 1, PEAKS_AT_ONCE));
    index = MAP(b, ir_select(b, ir_compare(b, x[0], CMP_LT, end), x[0], none), index);
    peaks = MAP(b, ir_max(b, x[0], x[1]), peaks, t_gather(b, stored, &index, 1, 1));
  }
  double largest = dtype_info(dtype_of(b, mlirTypeAttrGetValue(attribute(s->op, "fp8"))))->largest;
  Val descale = MAP(b, descale_for(b, x[0], largest), t_reduce(b, "max", peaks, 1, NO_TILE));
  Val groups = parameter(s, s->groups), sample = ir_div(b, work, groups), indices[] = {sample, ir_rem(b, work, groups)};
  t_scatter(b, tensor_of(b, result(s->op, 0)), indices, 1 + s->per_head, 1, descale);
}

void build_find_descale(Builder *b, Op module, Op op) {
  Search search = plan_search(b, module, op);
  find_peaks(&search);
  join_peaks(&search);
}

/* ---- For each row ---- */

static Val nan_or_zero(Builder *b, Val value) { return ir_keep_if(b, ir_compare(b, value, CMP_NE, value), value); }

/* A row of zeros gets the least descale, since a large one would crowd the other keys' weights out of their range. int8
 * has no NaN, so there the descale carries it. */
QuantisedRows quantise_each_row(Builder *b, Val rows, Type element) {
  Val values = mlirTypeIsAF32(element_of(rows)) ? rows : t_widen(b, rows);
  Val zero = ir_f32(b, 0), least = ir_f32(b, LEAST_DESCALE), one = ir_f32(b, 1);
  Val peaks = t_reduce(b, "max", MAP(b, raise_peak(b, zero, x[0]), values), 1, NO_TILE);
  double largest = dtype_info(dtype_of(b, element))->largest;
  Val descales = MAP(b, ir_max(b, ir_scaled(b, x[0], 1 / largest), least), peaks);
  Val scaled = MAP(b, ir_mul(b, x[0], x[1]), values, MAP(b, ir_div(b, one, x[0]), descales));
  if (is_int8_type(element)) {
    Val nans = t_reduce(b, "sum", MAP(b, nan_or_zero(b, x[0]), values), 1, NO_TILE);
    descales = MAP(b, ir_add(b, x[0], x[1]), descales, nans);
  }
  return (QuantisedRows){t_cast(b, scaled, element, "nearest-even", false), descales};
}
