#include "compiler/layout/layout.h"

#include <stdlib.h>

enum { WIDEST_ACCESS = 16 };

/* ---- Digits ---- */

void digits_add(Digits *digits, int size, Direction axis, int step) {
  if (size <= 1)
    return;
  if (axis == NOWHERE)
    step = 0;
  Digit *last = digits->count ? &digits->at[digits->count - 1] : NULL;
  if (last && last->axis == axis && last->size * last->step == step)
    last->size *= size;
  else if (digits->count < COUNT(digits->at))
    digits->at[digits->count++] = (Digit){size, axis, step};
}

void digits_append(Digits *digits, Digits more) {
  for (int i = 0; i < more.count; i++)
    digits_add(digits, more.at[i].size, more.at[i].axis, more.at[i].step);
}

static int common_factor(int x, int y) { return y ? common_factor(y, x % y) : x; }

Digits digits_take(Digits *digits, int count) {
  Digits taken = {0}, left = {0};
  for (int i = 0; i < digits->count; i++) {
    Digit digit = digits->at[i];
    int part = common_factor(digit.size, count);
    digits_add(&taken, part, digit.axis, digit.step);
    digits_add(&left, digit.size / part, digit.axis, digit.step * part);
    count /= part;
  }
  digits_add(&taken, count, NOWHERE, 0);
  *digits = left;
  return taken;
}

int digits_size_along(const Digits *digits, Direction axis) {
  int size = 1;
  for (int i = 0; i < digits->count; i++)
    if (digits->at[i].axis == axis)
      size *= digits->at[i].size;
  return size;
}

int digits_size(const Digits *digits) {
  return digits_size_along(digits, ROW) * digits_size_along(digits, COLUMN) * digits_size_along(digits, NOWHERE);
}

Point digits_point(const Digits *digits, int index) {
  Point point = {0};
  for (int i = 0; i < digits->count; i++) {
    Digit digit = digits->at[i];
    if (digit.axis != NOWHERE)
      point.at[digit.axis == COLUMN] += index % digit.size * digit.step;
    index /= digit.size;
  }
  return point;
}

int digits_index(const Digits *digits, Point point) {
  int index = 0;
  for (int i = digits->count - 1; i >= 0; i--) {
    Digit digit = digits->at[i];
    index = index * digit.size + (digit.axis == NOWHERE ? 0 : point.at[digit.axis] / digit.step % digit.size);
  }
  return index;
}

static const char *digits_text(Builder *b, const Digits *digits) {
  const char *text = "";
  for (int i = 0; i < digits->count; i++) {
    Digit digit = digits->at[i];
    text = ir_format(b, "%s%s%d%c%.0d", text, i ? " " : "", digit.size, "rcx"[digit.axis], digit.step);
  }
  return text;
}

static const char *field(Builder *b, const char *text, const char *name) {
  const char *found = strstr(text, name);
  if (!found)
    ir_fail(b, "the layout \"%s\" lacks \"%s...)\"", text, name);
  return found + strlen(name);
}

static Digits parse_digits(Builder *b, const char *text, const char *name) {
  Digits digits = {0};
  for (char *at = (char *)field(b, text, name); *at != ')';) {
    int size = (int)strtol(at, &at, 10);
    Direction axis = *at == 'r' ? ROW : *at == 'c' ? COLUMN : NOWHERE;
    bool known = size > 0 && (axis != NOWHERE || *at == 'x');
    int step = known && axis != NOWHERE ? (int)strtol(at + 1, &at, 10) : 1;
    if (!known || step < 1)
      ir_fail(b, "the layout \"%s\" has a digit that is not like 8r1, 4c16 or 2x", text);
    at += axis == NOWHERE;
    digits_add(&digits, size, axis, step);
  }
  return digits;
}

/* ---- Tiles ---- */

Layout layout_distribute(Digits order, int run, int lanes, int waves) {
  Layout layout = {digits_take(&order, run)};
  layout.lane = digits_take(&order, lanes);
  layout.wave = digits_take(&order, waves);
  digits_append(&layout.reg, order);
  return layout;
}

Layout layout_by_rows(int rows, int columns, int most_run, int lanes, int waves, int most_row_lanes) {
  Digits across = {0}, down = {0};
  digits_add(&across, columns, COLUMN, 1);
  digits_add(&down, rows, ROW, 1);
  int run = common_factor(columns, most_run), row_lanes = common_factor(columns / run, most_row_lanes);
  Layout layout = {digits_take(&across, run)};
  layout.lane = digits_take(&across, row_lanes);
  digits_append(&layout.lane, digits_take(&down, lanes / row_lanes));
  layout.wave = digits_take(&down, waves);
  digits_append(&layout.reg, across);
  digits_append(&layout.reg, down);
  return layout;
}

Layout layout_transpose(Layout layout) {
  Digits *parts[] = {&layout.reg, &layout.lane, &layout.wave};
  for (int part = 0; part < COUNT(parts); part++)
    for (Digit *digit = parts[part]->at; digit < parts[part]->at + parts[part]->count; digit++)
      digit->axis = digit->axis == ROW ? COLUMN : digit->axis == COLUMN ? ROW : NOWHERE;
  return layout;
}

Layout layout_deal(Layout layout, int hands) {
  Digits *parts[] = {&layout.reg, &layout.lane, &layout.wave};
  int each = layout_size(&layout, ROW) / hands;
  for (int part = 0; part < COUNT(parts); part++) {
    Digits old = *parts[part];
    parts[part]->count = 0;
    for (const Digit *digit = old.at; digit < old.at + old.count; digit++) {
      if (digit->axis != ROW)
        digits_add(parts[part], digit->size, digit->axis, digit->step);
      for (int step = digit->step; digit->axis == ROW && step < digit->step * digit->size; step *= 2)
        digits_add(parts[part], 2, ROW, step < hands ? step * each : step / hands);
    }
  }
  return layout;
}

Layout layout_reshape(Layout layout, int columns) {
  Digits *parts[] = {&layout.reg, &layout.lane, &layout.wave};
  int width = layout_size(&layout, COLUMN);
  for (int part = 0; part < COUNT(parts); part++) {
    Digits old = *parts[part];
    parts[part]->count = 0;
    for (const Digit *digit = old.at; digit < old.at + old.count; digit++) {
      if (digit->axis == NOWHERE) {
        digits_add(parts[part], digit->size, NOWHERE, 0);
        continue;
      }
      int step = digit->step * (digit->axis == ROW ? width : 1);
      int within = step < columns ? common_factor(digit->size, columns / step) : 1;
      digits_add(parts[part], within, COLUMN, step);
      digits_add(parts[part], digit->size / within, ROW, step * within / columns);
    }
  }
  return layout;
}

int layout_size(const Layout *layout, Direction axis) {
  return digits_size_along(&layout->reg, axis) * digits_size_along(&layout->lane, axis) *
         digits_size_along(&layout->wave, axis);
}

/* Along an axis that shrinks, registers go; lanes and waves number what is left of it, or else hold copies. Lanes
 * become copies before waves do. */
static Layout shrink(Layout layout, Direction axis, int size) {
  Digits *parts[] = {&layout.reg, &layout.lane, &layout.wave};
  int full = layout_size(&layout, axis), step = 1;
  int reach[] = {1, size / common_factor(size, digits_size_along(&layout.wave, axis)), size};
  for (int part = 0; part < COUNT(parts) && size != full; part++) {
    Digits old = *parts[part];
    parts[part]->count = 0;
    for (int i = 0; i < old.count; i++) {
      Digit digit = old.at[i];
      if (digit.axis != axis) {
        digits_add(parts[part], digit.size, digit.axis, digit.step);
      } else if (parts[part] != &layout.reg) {
        int kept = common_factor(digit.size, reach[part] / step);
        digits_add(parts[part], kept, axis, step);
        digits_add(parts[part], digit.size / kept, NOWHERE, 0);
        step *= kept;
      }
    }
  }
  return layout;
}

Layout layout_project(Layout layout, int rows, int columns) {
  return shrink(shrink(layout, ROW, rows), COLUMN, columns);
}

static Digits narrowed(const Digits *digits, int repeats, int columns, bool keeps_copies) {
  Digits found = {0};
  for (const Digit *digit = digits->at; digit < digits->at + digits->count; digit++) {
    if (digit->axis != COLUMN)
      digits_add(&found, digit->size, digit->axis, digit->step);
    for (int step = digit->step; digit->axis == COLUMN && step < digit->step * digit->size; step *= 2) {
      bool moves = step >= repeats && step < repeats * columns;
      digits_add(&found, moves || keeps_copies ? 2 : 1, moves ? COLUMN : NOWHERE, step / repeats);
    }
  }
  return found;
}

Layout layout_in_slot(Builder *b, Op read) {
  Layout layout = layout_of(b, result(read, 0));
  if (!op_is(read, "tile.spread"))
    return layout;
  int repeats = int_attribute(read, "repeats"), columns = columns_of(operand(read, 0));
  return (Layout){narrowed(&layout.reg, repeats, columns, false), narrowed(&layout.lane, repeats, columns, true),
                  narrowed(&layout.wave, repeats, columns, true)};
}

int layout_run(const Layout *layout) {
  Digit first = layout->reg.at[0];
  return layout->reg.count && first.axis == COLUMN && first.step == 1 ? first.size : 1;
}

bool has_layout(Val tile) { return mlirRankedTensorTypeGetEncoding(type_of(tile)).ptr != NULL; }

Layout layout_of(Builder *b, Val tile) {
  if (!has_layout(tile) || !mlirAttributeIsAString(mlirRankedTensorTypeGetEncoding(type_of(tile))))
    ir_fail(b, "a tile has no layout: run tile-assign-layouts first");
  const char *text = text_of(mlirRankedTensorTypeGetEncoding(type_of(tile)));
  return (Layout){parse_digits(b, text, "reg("), parse_digits(b, text, "lane("), parse_digits(b, text, "wave(")};
}

Type with_layout(Builder *b, Val tile, Layout layout) {
  const char *text = ir_format(b, "reg(%s) lane(%s) wave(%s)", digits_text(b, &layout.reg),
                               digits_text(b, &layout.lane), digits_text(b, &layout.wave));
  return mlirRankedTensorTypeGet(2, (int64_t[]){rows_of(tile), columns_of(tile)}, element_of(tile), attr_text(b, text));
}

/* ---- Slots ---- */

int slot_columns(int columns, int element_bytes) {
  return element_bytes == 2 && columns > 32 && columns % 32 == 16 ? columns + 16 : columns;
}

static int padded(const SlotLayout *slot, int elements) {
  int bytes = elements * slot->element_bytes;
  return slot->pad ? bytes + bytes / slot->line * slot->pad : bytes;
}

int slot_offset(const SlotLayout *slot, Point point) { return padded(slot, digits_index(&slot->order, point)); }
int slot_bytes(const SlotLayout *slot) { return padded(slot, digits_size(&slot->order)); }

static void append_along(Digits *digits, const Digits *more, Direction axis) {
  for (const Digit *digit = more->at; digit < more->at + more->count; digit++)
    if (digit->axis == axis)
      digits_add(digits, digit->size, axis, digit->step);
}

static bool points_add_up(const SlotLayout *slot, Point x, Point y) {
  Point sum = {{x.at[ROW] + y.at[ROW], x.at[COLUMN] + y.at[COLUMN]}};
  return slot_offset(slot, sum) == slot_offset(slot, x) + slot_offset(slot, y);
}

/* Rows and columns meet only in the padding, so it is enough to join those that reach farthest into a line. */
bool slot_offsets_add_up(const SlotLayout *slot, const Layout *layout) {
  Point farthest[2] = {0};
  for (Direction axis = ROW; axis <= COLUMN; axis++) {
    Digits threads = {0}, registers = {0};
    append_along(&threads, &layout->lane, axis);
    append_along(&threads, &layout->wave, axis);
    append_along(&registers, &layout->reg, axis);
    int thread_count = digits_size(&threads), register_count = digits_size(&registers), reach = 0;
    for (int thread = 0; thread < thread_count; thread++) {
      Point start = digits_point(&threads, thread);
      int bit = (thread | thread_count) & -(thread | thread_count);
      if (thread && !points_add_up(slot, digits_point(&threads, bit), digits_point(&threads, thread - bit)))
        return false;
      for (int i = 0; i < register_count; i++) {
        Point point = digits_point(&registers, i);
        if (!points_add_up(slot, start, point))
          return false;
        point.at[axis] += start.at[axis];
        int into_line = slot->pad ? slot_offset(slot, point) % (slot->line + slot->pad) : 0;
        farthest[axis] = into_line > reach ? point : farthest[axis];
        reach = into_line > reach ? into_line : reach;
      }
    }
  }
  return points_add_up(slot, farthest[ROW], farthest[COLUMN]);
}

/* Before it has one, a slot's memory space is just "shared". */
bool has_slot_layout(Val value) {
  MlirAttribute space =
      mlirTypeIsAMemRef(type_of(value)) ? mlirMemRefTypeGetMemorySpace(type_of(value)) : (MlirAttribute){0};
  return space.ptr && !(mlirAttributeIsAString(space) && !strcmp(text_of(space), "shared"));
}

SlotLayout slot_layout_of(Builder *b, Val slot_or_ring) {
  MlirAttribute space = mlirMemRefTypeGetMemorySpace(type_of(slot_or_ring));
  const char *text = space.ptr && mlirAttributeIsAString(space) ? text_of(space) : "";
  SlotLayout slot = {parse_digits(b, text, "order("), .element_bytes = bytes_of(element_of(slot_or_ring))};
  char *plus;
  slot.line = (int)strtol(field(b, text, "pad("), &plus, 10);
  slot.pad = slot.line > 0 ? (int)strtol(plus, NULL, 10) : 0;
  slot.swizzle = (int)strtol(field(b, text, "swizzle("), NULL, 10);
  return slot;
}

Type with_slot_layout(Builder *b, Val slot, SlotLayout layout) {
  const char *text = ir_format(b, "shared order(%s) pad(%d+%d) swizzle(%d)", digits_text(b, &layout.order), layout.line,
                               layout.pad, layout.swizzle);
  return mlirMemRefTypeContiguousGet(element_of(slot), 2, (int64_t[]){rows_of(slot), columns_of(slot)},
                                     attr_text(b, text));
}

static int by_offset(const void *x, const void *y, void *offsets) {
  return ((const int *)offsets)[*(const int *)x] - ((const int *)offsets)[*(const int *)y];
}

SlotAccess slot_access(Builder *b, const SlotLayout *slot, const Layout *layout) {
  int count = digits_size(&layout->reg);
  int *registers = NEW(b, int, count), *offsets = NEW(b, int, count);
  for (int i = 0; i < count; i++) {
    registers[i] = i;
    offsets[i] = slot_offset(slot, digits_point(&layout->reg, i));
  }
  qsort_r(registers, (size_t)count, sizeof *registers, by_offset, offsets);
  int run = WIDEST_ACCESS / slot->element_bytes;
  while (run > 1 && (count % run || offsets[registers[run - 1]] != (run - 1) * slot->element_bytes))
    run /= 2;
  return (SlotAccess){registers, count, run};
}
