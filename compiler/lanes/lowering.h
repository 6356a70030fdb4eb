/* Lowering a kernel to the code of one lane. The old kernel is walked and a new function is built: a tile becomes the
 * list of its elements that the lane holds, and a slot its offset in shared memory. */
#ifndef ATTNC_COMPILER_LANES_LOWERING_H
#define ATTNC_COMPILER_LANES_LOWERING_H

#include "compiler/ir/formula.h"
#include "compiler/ir/scalar.h"
#include "compiler/targets/target.h"

enum { GLOBAL_SPACE = 1, SHARED_SPACE = 3, MOST_PARAMS = 256, MOST_STATE = 128 };

/* Where an element is: `base` itself plus `offset`, or item `index` of the vector `base`. Elements narrower than 32
 * bits are kept as integers, in vectors of i32 words. Nothing is extracted until needed, so whole vectors pass through.
 */
typedef struct {
  Val base;
  bool in_vector;
  int index, offset;
} Element;

/* One lane's share of a tile, by register. */
typedef struct {
  Layout layout;
  Type type; /* of an element, as stored */
  int count;
  Element *at;
} Lanes;

/* A tile.view, with its operands lowered. */
typedef struct {
  Op tensor;
  Val *origin;
  Val rows;
  int rank, row_axis, columns, element_bytes;
  Val first_column; /* null for 0 */
  bool aligned;
  Val *row_mask; /* a bit for each row of a tile that is kept */
  int row_mask_words;
  const Val *looked_up; /* NULL, or what table_reads gave earlier for the row that is asked for */
} View;

struct Lowering {
  Builder *b;
  const Target *target;
  Schedule schedule;
  Op function;
  Map values;         /* old scalars and slots -> new values */
  Map objects;        /* old tiles, views and rings -> Lanes, View and the family's ring */
  const Map *written; /* the address attributes of the tensors that any kernel of the module writes */
  Map *functions;     /* those that the module's kernels call, by what they compute */

  /* The family's lower_kernel sets these. */
  MlirAttribute function_settings; /* LLVM's attributes for a function that the kernel calls; may be null */
  Val lane, wave;
  Val shared;            /* the start of shared memory */
  int accumulator_width; /* how many of a product's elements should stay in one vector across loops and branches */
  bool rounds_bf16;      /* the chip converts to bf16, to nearest even */
  bool splits_maxima;    /* a row's maximum is taken in two independent chains */
  bool pairs_sums;       /* a row's sum has a chain for its odd columns, so that two additions issue as one */
  bool starts_early;     /* the kernel may start before the earlier ones have finished, and then waits for them */
  const char *launch;    /* the recipe's lines from `block` up to `grid` */
  void (*begin_item)(Lowering *);      /* if set, runs at the top of the loop over work items */
  void (*mark_access)(Lowering *, Op); /* if set, sees each load and store of shared memory */
  void (*before_op)(Lowering *, Op);   /* if set, sees each old op before it is lowered */
  const Map *wanted;                   /* if set, the only ops, and variables of loops and branches, to lower */
  void *family_data;

  int shared_bytes;
  int param_count, state_count;
  struct {
    const char *line;
    Val value;
  } params[MOST_PARAMS];
  Val *state[MOST_STATE];
};

static inline int wave_size(const Lowering *l) { return l->target->chip->wave_size; }

/* ---- lower.c ---- */

void lower_op(Lowering *l, Op op);
void lower_plain_op(Lowering *l, Op op); /* without `wanted` and `before_op` */
void lower_block(Lowering *l, MlirBlock block);
static inline Val scalar_of(const Lowering *l, Val old) { return mapped(&l->values, old); }
static inline void set_scalar(Lowering *l, Val old, Val value) { map_value(l->b, &l->values, old, value); }

/* A kernel argument; `line` follows "arg " in the recipe. The same line gives the same argument. */
Val kernel_argument(Lowering *l, Type type, const char *line);
Val kernel_param(Lowering *l, Type type, Formula formula);
Val formula_value(Lowering *l, Type type, Formula formula); /* the same, or a constant */

/* Threads a variable through every loop and branch that works on a ring. */
void keep_state(Lowering *l, Val *variable);

/* The offset of a new piece of shared memory. */
int reserve_shared(Lowering *l, int bytes, int alignment);

/* ---- elements.c ---- */

Lanes *lanes_new(Lowering *l, Layout layout, Type element);
Lanes *lanes_for(Lowering *l, Val old_tile); /* empty, for the caller to fill */
const Lanes *lanes_of(const Lowering *l, Val old_tile);
Val lanes_get(Lowering *l, const Lanes *lanes, int index);
/* The word that a narrow element is packed in, or null. */
Val lanes_word(Lowering *l, const Lanes *lanes, int index);
void lanes_set(Lanes *lanes, int index, Val value);

/* An order in which a word of bytes holds one row, where a lane has pairs of columns in two rows. Otherwise NULL. */
const int *word_order(Builder *b, const Lanes *lanes);

/* `count` registers from `first` on as one value, and back. With `order`, they are order[first] and so on. */
Type packed_type(Lowering *l, const Lanes *lanes, int count);
Val lanes_pack(Lowering *l, const Lanes *lanes, const int *order, int first, int count);
void lanes_unpack(Lanes *lanes, const int *order, int first, int count, Val packed);

Val ll_bitcast(Builder *b, Val value, Type type);
Val ll_zero(Builder *b, Type type);
Val ll_poison(Builder *b, Type type);
Val ll_vector(Builder *b, const Val *items, int count);
Val ll_offset(Builder *b, Val pointer, Val bytes);
/* Inline assembly that LLVM keeps in its place. A null type gives no result. */
Op ll_assembly(Builder *b, const char *text, const char *constraints, Type type, Val *inputs, int count);
Val ll_intrinsic(Builder *b, const char *name, Type type, const Val *arguments, int count);

/* The sum, over the digits of this lane's and wave's number, of each digit times `weight` of the place it moves to. */
typedef int (*Weight)(const void *data, Point point);
Val thread_sum(Lowering *l, const Layout *layout, Weight weight, const void *data);
Val thread_position(Lowering *l, const Layout *layout, Direction axis);

/* Whether this lane holds the first copy of its elements. */
Val thread_is_first_copy(Lowering *l, const Layout *layout);

/* ---- arithmetic.c ---- */

void lower_map(Lowering *l, Op op);
void lower_iota(Lowering *l, Op op);
void lower_bit(Lowering *l, Op op);
void lower_relabelling(Lowering *l, Op op);
void lower_reduce(Lowering *l, Op op);
void lower_cast(Lowering *l, Op op);
void lower_extension(Lowering *l, Op op);
void lower_long_function(Lowering *l, Op op);

/* Whether any of this lane's flags of a tile.any is set. */
Val lane_any(Lowering *l, Op op);

/* ---- scan.c ---- */

void lower_scan(Lowering *l, Op op);

/* ---- roll.c ---- */

/* Fills `mapped_tile` from the map's operands, whose elements must be plain values. */
void roll_map(Lowering *l, Op op, Lanes *const *tiles, Lanes *mapped_tile);

/* ---- outline.c ---- */

/* One element of a map whose arguments are set. LLVM must not know that `never` is false. */
Val call_map(Lowering *l, Op map, Val never);

/* ---- divide.c ---- */

void lower_unsigned_division(Lowering *l, Op op);
void lower_signed_division(Lowering *l, Op op);

/* ---- fold.c ---- */

void lower_comparison(Lowering *l, Op op);
void lower_select(Lowering *l, Op op);
void lower_and(Lowering *l, Op op);

/* 0 <= index < size */
Val is_index_within(Builder *b, Val index, Val size);

/* ---- fp8.c ---- */

/* It also widens int8. */
void convert_fp8(Lowering *l, Op cast, const Lanes *from, Lanes *to);

/* A word of e4m3fn or e5m2, without an instruction for that. */
Val narrow_by_hand(Builder *b, attnc_dtype dtype, const Val values[4]);

/* ---- gather.c ---- */

void lower_gather(Lowering *l, Op op);
void lower_scatter(Lowering *l, Op op);
void lower_swap(Lowering *l, Op op);

/* ---- atomic.c ---- */

void add_atomically(Lowering *l, Val value, Val address);
void lower_accumulate(Lowering *l, Op op);
void lower_count(Lowering *l, Op op);

/* A Weight: the bytes from the start of a tile.accumulate's rows of this View. */
int accumulated_offset(const void *view, Point point);

/* ---- element.c ---- */

void lower_element(Lowering *l, Op op);
void lower_strip(Lowering *l, Op op);

/* ---- memory.c ---- */

void lower_view(Lowering *l, Op op);
const View *view_of(const Lowering *l, Val old_view);

/* The address of a constant row of that byte, which stands in for a row that a paged view lacks. */
enum { LONGEST_PAGED_ROW = 1024 }; /* bytes */
Val filler_row(Lowering *l, uint8_t byte);

Val view_address(Lowering *l, const View *view, Val row);

/* The old values that a pool's region reads from memory, and lowering that region for a row. */
Vals table_reads(Builder *b, Op tensor);
void find_page(Lowering *l, const View *view, Val row);
Val view_row_bytes(Lowering *l, const View *view, Type type);

/* Whether the view's row mask, if it has one, keeps this row of the tile. */
Val view_keeps(Lowering *l, const View *view, Val tile_row);

/* How many registers of a layout one access to the view can move. */
int view_run(const View *view, const Layout *layout);

/* Whether register `index` lies beyond the view's columns in some lane. */
bool may_pass_columns(const View *view, const Layout *layout, int index);
/* Whether the view has the column that lies `later` columns after `column`. */
Val view_has_column(Builder *b, const View *view, Val column, int later);

Val load_aligned(Builder *b, Type type, Val address, int alignment);

/* With plain pointers and a branch for each row: slow, but right for any alignment and stride. */
void load_guarded(Lowering *l, const View *view, Val row, Val wanted, Lanes *lanes);
void store_guarded(Lowering *l, const View *view, Val row, const Lanes *lanes);
void lower_load(Lowering *l, Op op);
void lower_store(Lowering *l, Op op);

/* The address of register `index` in the slot that starts at `start`. */
Val slot_thread_offset(Lowering *l, const SlotLayout *slot, const Layout *layout);
Val slot_address(Lowering *l, const SlotLayout *slot, const Layout *layout, Val start, Val thread_offset, int index);

void read_slot(Lowering *l, const SlotLayout *slot, Val start, Lanes *lanes);
void write_slot(Lowering *l, const SlotLayout *slot, Val start, const Lanes *lanes);
void lower_read(Lowering *l, Op op);
void lower_spread(Lowering *l, Op op);
void lower_shared_store(Lowering *l, Op op);

#endif
