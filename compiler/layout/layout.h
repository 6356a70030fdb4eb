/* Where each element of a tile or slot lives.
 *
 * An index (of a register, a lane, a wave or an element in memory) is read as a mixed-radix number, lowest digit first.
 * Each digit moves along one axis of the matrix: "8c1 4r16" says that indices 0 to 7 are columns 0 to 7 of row 0,
 * and indices 8 to 15 the same columns of row 16. A digit such as "2x" moves nowhere, so its values hold copies. Sizes
 * need not be powers of two, and positions add up, which makes an address a lane's part plus a constant. */
#ifndef ATTNC_COMPILER_LAYOUT_LAYOUT_H
#define ATTNC_COMPILER_LAYOUT_LAYOUT_H

#include "compiler/ir/builder.h"

typedef enum { ROW, COLUMN, NOWHERE } Direction;

typedef struct {
  int size;
  Direction axis;
  int step;
} Digit;

typedef struct {
  int count;
  Digit at[24];
} Digits;

typedef struct {
  int at[2]; /* by Direction */
} Point;

void digits_add(Digits *digits, int size, Direction axis, int step);
void digits_append(Digits *digits, Digits more);

/* Removes the lowest digits that make up `count` values, passing over factors that do not divide it. If they run out,
 * the rest are copies. */
Digits digits_take(Digits *digits, int count);
int digits_size(const Digits *digits);
int digits_size_along(const Digits *digits, Direction axis);
Point digits_point(const Digits *digits, int index);
int digits_index(const Digits *digits, Point point);

/* A tile's layout, written "reg(8c1 4c16) lane(32r1 2c8) wave(8r32)". */
typedef struct {
  Digits reg, lane, wave;
} Layout;

/* Distributes `order` over `run` registers, then the lanes, the waves and further registers. */
Layout layout_distribute(Digits order, int run, int lanes, int waves);

/* Runs of up to `most_run` columns, with each row inside one wave. `most_row_lanes` is a power of two. */
Layout layout_by_rows(int rows, int columns, int most_run, int lanes, int waves, int most_row_lanes);

Layout layout_transpose(Layout layout);

/* Of a tile.reshape that gives so many columns. */
Layout layout_reshape(Layout layout, int columns);

/* Of a tile.deal. Dealing the result to as many hands as each has rows undoes it. */
Layout layout_deal(Layout layout, int hands);

/* The layout of a tile that is broadcast against `layout`, or reduced from it. */
Layout layout_project(Layout layout, int rows, int columns);

/* Where in its slot a tile.read or a tile.spread finds each element. No two of its registers are the same. */
Layout layout_in_slot(Builder *b, Op read);

int layout_size(const Layout *layout, Direction axis);

/* How many consecutive registers hold consecutive columns. */
int layout_run(const Layout *layout);

bool has_layout(Val tile);
Layout layout_of(Builder *b, Val tile);
Type with_layout(Builder *b, Val tile, Layout layout);

/* A slot's layout, written "shared order(128c1 64r1) pad(256+16) swizzle(0)": `pad` bytes follow every `line` bytes.
 * A swizzle of 32, 64 or 128 then XORs an offset's bits from 7 up into its 16-byte unit within that many bytes. */
typedef struct {
  Digits order;
  int line, pad, swizzle;
  int element_bytes;
} SlotLayout;

/* The columns that a slot has room for. Rows in whole runs of 64 bytes divide evenly among those who copy them. */
int slot_columns(int columns, int element_bytes);

/* In bytes, before any swizzle. */
int slot_offset(const SlotLayout *slot, Point point);
int slot_bytes(const SlotLayout *slot);

/* Whether each element's offset is its register's plus one for each bit of its lane and wave. A carry breaks that. */
bool slot_offsets_add_up(const SlotLayout *slot, const Layout *layout);

bool has_slot_layout(Val value);
SlotLayout slot_layout_of(Builder *b, Val slot_or_ring);
Type with_slot_layout(Builder *b, Val slot, SlotLayout layout);

/* A lane's registers in the order of their offsets in a slot; each `run` of them is one access. */
typedef struct {
  int *registers;
  int count, run;
} SlotAccess;
SlotAccess slot_access(Builder *b, const SlotLayout *slot, const Layout *layout);

#endif
