/* Moving tiles to and from device memory and shared memory with plain loads and stores. */
#include "compiler/lanes/lowering.h"

#include "mlir-c/Dialect/LLVM.h"

enum { WIDEST_ACCESS = 16 };

/* ---- Views ---- */

void lower_view(Lowering *l, Op op) {
  Val old = result(op, 0);
  View *view = NEW(l->b, View, 1);
  *view = (View){.tensor = definition(operand(op, 0)),
                 .rows = scalar_of(l, operand(op, 1)),
                 .rank = rank_of(operand(op, 0)),
                 .row_axis = int_attribute(op, "row_axis"),
                 .columns = columns_of(old),
                 .element_bytes = bytes_of(element_of(old))};
  view->aligned = has(view->tensor, "aligned") && view->columns * view->element_bytes % WIDEST_ACCESS == 0;
  view->origin = NEW(l->b, Val, view->rank);
  for (int axis = 0; axis < view->rank; axis++)
    view->origin[axis] = scalar_of(l, operand(op, 2 + axis));
  int64_t first;
  if (view->row_axis < view->rank - 1 && !(ir_known(view->origin[view->rank - 1], &first) && !first))
    view->first_column = view->origin[view->rank - 1];
  view->row_mask_words = operand_count(op) - 2 - view->rank;
  view->row_mask = NEW(l->b, Val, view->row_mask_words);
  for (int i = 0; i < view->row_mask_words; i++)
    view->row_mask[i] = scalar_of(l, operand(op, 2 + view->rank + i));
  map_put(l->b, &l->objects, old.ptr, view);
}

Val view_keeps(Lowering *l, const View *view, Val tile_row) {
  return view->row_mask_words ? ir_has_bit(l->b, view->row_mask, view->row_mask_words, tile_row) : ir_bool(l->b, true);
}

const View *view_of(const Lowering *l, Val old_view) { return map_get(&l->objects, old_view.ptr); }

static Formula stride_formula(Lowering *l, const View *view, int axis) {
  return FORMULA(l->b, "_ * _", list_formula(l->b, view->tensor, "strides", axis), view->element_bytes);
}

/* A single row has no stride of its own, and the rows after it must not fall on it. */
Val view_row_bytes(Lowering *l, const View *view, Type type) {
  return kernel_param(l, type,
                      FORMULA(l->b, "_ == 1 ? _ : _", list_formula(l->b, view->tensor, "sizes", view->row_axis),
                              view->columns * view->element_bytes, stride_formula(l, view, view->row_axis)));
}

static Val widen(Builder *b, Val index) {
  int64_t known;
  return ir_known(index, &known) ? ir_int(b, b->i64, known) : VAL(b, "arith.extui", b->i64, IN(index));
}

/* The promised stride fits 32 bits, which makes its product cheaper. */
static Val rows_to_bytes(Lowering *l, const View *view, Val rows) {
  Builder *b = l->b;
  Val stride = view->aligned ? widen(b, view_row_bytes(l, view, b->i32)) : view_row_bytes(l, view, b->i64);
  return ir_mul(b, widen(b, rows), stride);
}

static Val step_along(Lowering *l, const View *view, Val address, int axis, Val index) {
  Builder *b = l->b;
  int64_t known;
  if (ir_known(index, &known) && !known)
    return address;
  Val wide = widen(b, index);
  return ll_offset(b, address, ir_mul(b, wide, kernel_param(l, b->i64, stride_formula(l, view, axis))));
}

/* All ones are NaN in every wider float. */
static uint8_t nan_byte(Builder *b, Type element) {
  return is_fp8_type(element) ? dtype_info(dtype_of(b, element))->nan : 0xff;
}

Val filler_row(Lowering *l, uint8_t byte) {
  Builder *b = l->b;
  const char *name = ir_format(b, "%s_filler_%02x", text_attribute(l->function, "sym_name"), byte);
  MlirAttribute symbol = mlirFlatSymbolRefAttrGet(b->context, ref(name));
  if (!map_get(&l->objects, symbol.ptr)) {
    char *bytes = memset(NEW(b, char, LONGEST_PAGED_ROW), byte, LONGEST_PAGED_ROW);
    Place inside = ir_before(b, l->function);
    OP(b, "llvm.mlir.global", .regions = 1,
       ATTRS({"sym_name", attr_text(b, name)},
             {"global_type", mlirTypeAttrGet(mlirLLVMArrayTypeGet(b->i8, LONGEST_PAGED_ROW))},
             {"constant", attr_flag(b, true)},
             {"value", mlirStringAttrGet(b->context, mlirStringRefCreate(bytes, LONGEST_PAGED_ROW))},
             {"linkage", attr_parse(b, "#llvm.linkage<internal>")}, {"addr_space", attr_i32(b, GLOBAL_SPACE)},
             {"alignment", attr_i64(b, 128)}));
    b->place = inside;
    map_put(b, &l->objects, symbol.ptr, symbol.ptr);
  }
  return VAL(b, "llvm.mlir.addressof", mlirLLVMPointerTypeGet(b->context, GLOBAL_SPACE),
             ATTRS({"global_name", symbol}));
}

/* `page` is null unless the view is of a pool. */
static Val address_of(Lowering *l, const View *view, Val page, Val row) {
  Builder *b = l->b;
  Val address =
      kernel_param(l, mlirLLVMPointerTypeGet(b->context, GLOBAL_SPACE), formula_attribute(b, view->tensor, "address"));
  for (int axis = page.ptr ? 2 : 0; axis < view->rank; axis++)
    address = step_along(l, view, address, axis, view->origin[axis]);
  address = page.ptr ? step_along(l, view, address, 0, page) : address;
  return ll_offset(b, address, rows_to_bytes(l, view, row));
}

static bool reads_table(Builder *b, Op op) { return op_is(op, "tile.element") || ir_find(b, op, "tile.element").count; }

Vals table_reads(Builder *b, Op tensor) {
  int most = 0;
  FOR_EACH_OP(op, body(tensor, 0))
    most += result_count(op);
  Vals reads = {.at = NEW(b, Val, most)};
  FOR_EACH_OP(op, body(tensor, 0))
    for (int i = 0; i < result_count(op) && reads_table(b, op); i++)
      reads.at[reads.count++] = result(op, i);
  return reads;
}

void find_page(Lowering *l, const View *view, Val row) {
  set_scalar(l, argument(body(view->tensor, 0), 0), ir_add(l->b, view->origin[1], row));
  const Val *known = view->looked_up;
  FOR_EACH_OP(op, body(view->tensor, 0)) {
    if (!known || !reads_table(l->b, op))
      lower_op(l, op);
    else
      for (int i = 0; i < result_count(op); i++)
        set_scalar(l, result(op, i), *known++);
  }
}

Val view_address(Lowering *l, const View *view, Val row) {
  Builder *b = l->b;
  if (!is_paged(view->tensor))
    return address_of(l, view, (Val){0}, row);
  find_page(l, view, row);
  Op place = terminator(view->tensor, 0);
  Val page = scalar_of(l, operand(place, 0));
  row = scalar_of(l, operand(place, 1));
  Val address = address_of(l, view, page, row);
  if (operand_count(view->tensor)) {
    View second = *view;
    second.tensor = definition(operand(view->tensor, 0));
    Val other = address_of(l, &second, page, row);
    address = VAL(b, "llvm.select", type_of(address), IN(scalar_of(l, operand(place, 3)), other, address));
  }
  Val filler = filler_row(l, has(view->tensor, "lost_is_nan") ? nan_byte(b, element_of(result(view->tensor, 0))) : 0);
  return VAL(b, "llvm.select", type_of(address), IN(scalar_of(l, operand(place, 2)), filler, address));
}

int view_run(const View *view, const Layout *layout) {
  int run = view->aligned ? WIDEST_ACCESS / view->element_bytes : 1;
  while (layout_run(layout) % run)
    run /= 2;
  return run;
}

/* ---- Device memory ---- */

Val load_aligned(Builder *b, Type type, Val address, int alignment) {
  return VAL(b, "llvm.load", type, IN(address), ATTRS({"alignment", attr_i64(b, alignment)}));
}

static Op store(Builder *b, Val value, Val address, int alignment) {
  return OP(b, "llvm.store", IN(value, address), ATTRS({"alignment", attr_i64(b, alignment)}));
}

bool may_pass_columns(const View *view, const Layout *layout, int index) {
  int reach = digits_point(&layout->lane, digits_size(&layout->lane) - 1).at[COLUMN] +
              digits_point(&layout->wave, digits_size(&layout->wave) - 1).at[COLUMN];
  return view->first_column.ptr || digits_point(&layout->reg, index).at[COLUMN] + reach >= view->columns;
}

Val view_has_column(Builder *b, const View *view, Val column, int later) {
  column = view->first_column.ptr ? ir_add(b, view->first_column, column) : column;
  return ir_compare(b, column, CMP_LT, ir_i32(b, view->columns - later));
}

/* Lists the accesses that one branch guards along with the one at register `first`, and marks them as `taken`. They
 * share a row, and no lane passes the view's last column unless they are a single access. */
static int take_guarded(const View *view, const Layout *layout, int first, int run, bool *taken, int *list) {
  int row = digits_point(&layout->reg, first).at[ROW], count = 0;
  int end = may_pass_columns(view, layout, first) ? first + run : digits_size(&layout->reg);
  for (int i = first; i < end; i += run) {
    if (i == first || (digits_point(&layout->reg, i).at[ROW] == row && !may_pass_columns(view, layout, i))) {
      list[count++] = i;
      taken[i] = true;
    }
  }
  return count;
}

static bool may_pass_rows(const View *view, const Layout *layout, Val first_row) {
  int64_t first, rows;
  int count = digits_size_along(&layout->reg, ROW) * digits_size_along(&layout->lane, ROW) *
              digits_size_along(&layout->wave, ROW);
  return !ir_known(first_row, &first) || !ir_known(view->rows, &rows) || first + count > rows;
}

static Val column_address(Lowering *l, const View *view, Val row, Val column) {
  Val address = view_address(l, view, row);
  return ll_offset(l->b, address, ir_times(l->b, column, view->element_bytes));
}

/* Loads into `loaded`, or else stores `lanes`. */
static void access_guarded(Lowering *l, const View *view, Val first_row, Val wanted, const Lanes *lanes,
                           Lanes *loaded) {
  Builder *b = l->b;
  const Layout *layout = &lanes->layout;
  int run = view_run(view, layout), bytes = view->element_bytes;
  Val thread_row = ir_add(b, first_row, thread_position(l, layout, ROW)), column = thread_position(l, layout, COLUMN);
  /* Within each guard, the whole address would be worked out again. Stores keep theirs there, since ptxas else
   * serialises the products of a sweep. */
  Val first_address = !loaded || is_paged(view->tensor) ? (Val){0} : column_address(l, view, thread_row, column);
  bool *taken = NEW(b, bool, lanes->count);
  int *list = NEW(b, int, lanes->count);
  for (int first = 0; first < lanes->count; first += run) {
    if (taken[first])
      continue;
    int count = take_guarded(view, layout, first, run, taken, list);
    Point start = digits_point(&layout->reg, first);
    Val row = ir_plus(b, thread_row, start.at[ROW]);
    Val inside =
        may_pass_rows(view, layout, first_row) ? ir_and(b, wanted, ir_compare(b, row, CMP_LT, view->rows)) : wanted;
    if (view->row_mask_words)
      inside = ir_and(b, inside, view_keeps(l, view, ir_sub(b, row, first_row)));
    if (may_pass_columns(view, layout, first))
      inside = ir_and(b, inside, view_has_column(b, view, column, start.at[COLUMN]));
    int accesses = loaded ? count : 0;
    Val *values = NEW(b, Val, accesses);
    for (int i = 0; i < accesses; i++)
      values[i] = ll_zero(b, packed_type(l, lanes, run));
    IR_IF(b, inside, ir_variables(b, values, accesses), accesses) {
      Val base = first_address.ptr ? ll_offset(b, first_address, rows_to_bytes(l, view, ir_i32(b, start.at[ROW])))
                                   : column_address(l, view, row, column);
      for (int i = 0; i < count; i++) {
        Val address = ll_offset(b, base, ir_i32(b, digits_point(&layout->reg, list[i]).at[COLUMN] * bytes));
        if (loaded)
          values[i] = load_aligned(b, packed_type(l, lanes, run), address, run * bytes);
        else
          store(b, lanes_pack(l, lanes, NULL, list[i], run), address, run * bytes);
      }
    }
    for (int i = 0; i < accesses; i++)
      lanes_unpack(loaded, NULL, list[i], run, values[i]);
  }
}

void load_guarded(Lowering *l, const View *view, Val row, Val wanted, Lanes *lanes) {
  access_guarded(l, view, row, wanted, lanes, lanes);
}

void store_guarded(Lowering *l, const View *view, Val row, const Lanes *lanes) {
  access_guarded(l, view, row, thread_is_first_copy(l, &lanes->layout), lanes, NULL);
}

void lower_load(Lowering *l, Op op) {
  load_guarded(l, view_of(l, operand(op, 0)), scalar_of(l, operand(op, 1)), ir_bool(l->b, true),
               lanes_for(l, result(op, 0)));
}

void lower_store(Lowering *l, Op op) {
  store_guarded(l, view_of(l, operand(op, 0)), scalar_of(l, operand(op, 1)), lanes_of(l, operand(op, 2)));
}

/* ---- Shared memory ---- */

static int offset_in_slot(const void *slot, Point point) { return slot_offset(slot, point); }

Val slot_thread_offset(Lowering *l, const SlotLayout *slot, const Layout *layout) {
  if (!slot_offsets_add_up(slot, layout))
    refuse_schedule(l->b, "the threads' and registers' offsets in a slot of %d x %d do not add up",
                    digits_size_along(&slot->order, ROW), digits_size_along(&slot->order, COLUMN));
  return thread_sum(l, layout, offset_in_slot, slot);
}

Val slot_address(Lowering *l, const SlotLayout *slot, const Layout *layout, Val start, Val thread_offset, int index) {
  Builder *b = l->b;
  int constant = slot_offset(slot, digits_point(&layout->reg, index));
  if (slot->swizzle) {
    int mixed = constant % (8 * slot->swizzle);
    thread_offset = ir_plus(b, thread_offset, mixed);
    thread_offset =
        ir_xor(b, thread_offset, ir_and(b, ir_shift_right(b, thread_offset, 3), ir_i32(b, slot->swizzle - 16)));
    constant -= mixed;
  }
  return ll_offset(b, ll_offset(b, l->shared, ir_add(b, start, thread_offset)), ir_i32(b, constant));
}

/* Reads into `read`, or else writes `lanes`. */
static void access_slot(Lowering *l, const SlotLayout *slot, Val start, const Lanes *lanes, Lanes *read) {
  Builder *b = l->b;
  SlotAccess access = slot_access(b, slot, &lanes->layout);
  Val offset = slot_thread_offset(l, slot, &lanes->layout);
  int bytes = access.run * slot->element_bytes;
  for (int i = 0; i < access.count; i += access.run) {
    Val address = slot_address(l, slot, &lanes->layout, start, offset, access.registers[i]);
    Op op = read ? definition(load_aligned(b, packed_type(l, lanes, access.run), address, bytes))
                 : store(b, lanes_pack(l, lanes, access.registers, i, access.run), address, bytes);
    if (read)
      lanes_unpack(read, access.registers, i, access.run, result(op, 0));
    if (l->mark_access)
      l->mark_access(l, op);
  }
}

void read_slot(Lowering *l, const SlotLayout *slot, Val start, Lanes *lanes) {
  access_slot(l, slot, start, lanes, lanes);
}

void write_slot(Lowering *l, const SlotLayout *slot, Val start, const Lanes *lanes) {
  IR_IF(l->b, thread_is_first_copy(l, &lanes->layout), NULL, 0)
    access_slot(l, slot, start, lanes, NULL);
}

void lower_read(Lowering *l, Op op) {
  SlotLayout slot = slot_layout_of(l->b, operand(op, 0));
  read_slot(l, &slot, scalar_of(l, operand(op, 0)), lanes_for(l, result(op, 0)));
}

void lower_spread(Lowering *l, Op op) {
  SlotLayout slot = slot_layout_of(l->b, operand(op, 0));
  Lanes *tile = lanes_for(l, result(op, 0)), *narrow = lanes_new(l, layout_in_slot(l->b, op), tile->type);
  read_slot(l, &slot, scalar_of(l, operand(op, 0)), narrow);
  for (int i = 0; i < tile->count; i++) {
    Point point = digits_point(&tile->layout.reg, i);
    point.at[COLUMN] = point.at[COLUMN] / int_attribute(op, "repeats") % columns_of(operand(op, 0));
    tile->at[i] = narrow->at[digits_index(&narrow->layout.reg, point)];
  }
}

void lower_shared_store(Lowering *l, Op op) {
  if (!has(op, "offset"))
    ir_fail(l->b, "a tile.write has no offset: run tile-place-writes first");
  SlotLayout slot = slot_layout_of(l->b, result(op, 0));
  Val start = ir_i32(l->b, int_attribute(op, "offset"));
  write_slot(l, &slot, start, lanes_of(l, operand(op, 0)));
  set_scalar(l, result(op, 0), start);
}
