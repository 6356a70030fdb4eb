/* What the producer's threads do to a slot where TMA cannot. */
#include "compiler/targets/nvidia/hopper/hopper.h"

#include "mlir-c/Dialect/LLVM.h"

static void store_chunk(Builder *b, Val chunk, Val address) {
  OP(b, "llvm.store", IN(chunk, address), ATTRS({"alignment", attr_i64(b, CHUNK_BYTES)}));
}

static Scope begin_strided_loop(Builder *b, Val first, Val last, int step) {
  return ir_strided_for_begin(b, first, last, ir_i32(b, step), NULL, 0);
}

/* ---- Hiding rows ---- */

/* A swizzle keeps each chunk in its row, and a panel's rows follow each other. */
void zero_rows_from(Lowering *l, const SlotLayout *slot, Val start, Val first_row) {
  Builder *b = l->b;
  int panel_bytes = digits_size_along(&slot->order, ROW) * panel_width(slot);
  Val first = ir_times(b, first_row, panel_width(slot));
  first = ir_add(b, first, ir_times(b, l->lane, CHUNK_BYTES));
  IR_SCOPE(b, loop, begin_strided_loop(b, first, ir_i32(b, panel_bytes), WARP_SIZE * CHUNK_BYTES))
  for (int panel = 0; panel < slot_bytes(slot); panel += panel_bytes) {
    Val address = shared_at(l, ir_plus(b, ir_add(b, start, loop.index), panel));
    store_chunk(b, ll_zero(b, ir_vector_type(b->i32, 4)), address);
  }
}

void zero_masked_rows(Lowering *l, const View *view, const SlotLayout *slot, Val start) {
  Builder *b = l->b;
  int panel_bytes = digits_size_along(&slot->order, ROW) * panel_width(slot);
  Val first = ir_times(b, l->lane, CHUNK_BYTES);
  IR_SCOPE(b, loop, begin_strided_loop(b, first, ir_i32(b, panel_bytes), WARP_SIZE * CHUNK_BYTES)) {
    Val kept = view_keeps(l, view, ir_div(b, loop.index, ir_i32(b, panel_width(slot))));
    IR_IF(b, ir_not(b, kept), NULL, 0)
      for (int panel = 0; panel < slot_bytes(slot); panel += panel_bytes) {
        Val address = shared_at(l, ir_plus(b, ir_add(b, start, loop.index), panel));
        store_chunk(b, ll_zero(b, ir_vector_type(b->i32, 4)), address);
      }
  }
}

/* ---- Loading ---- */

static void copy_elements(Lowering *l, const View *view, Val column, Val source, Val destination) {
  Builder *b = l->b;
  int bytes = view->element_bytes, count = CHUNK_BYTES / bytes;
  Type type = mlirIntegerTypeGet(b->context, 8 * (unsigned)bytes);
  Val elements[CHUNK_BYTES];
  for (int i = 0; i < count; i++) {
    elements[i] = ir_int(b, type, 0);
    Val inside = view->columns % count ? view_has_column(b, view, column, i) : ir_bool(b, true);
    IR_IF(b, inside, CHANGING(&elements[i]))
      elements[i] = VAL(b, "llvm.load", type, IN(ll_offset(b, source, ir_i32(b, i * bytes))));
  }
  store_chunk(b, ll_vector(b, elements, count), destination);
}

/* Each row is one word, such as a descale. */
static bool has_single_words(const View *view) {
  return is_paged(view->tensor) && !view->aligned && view->columns == 1 && view->element_bytes == 4;
}

bool copies_in_background(const View *view) { return view->aligned || has_single_words(view); }

/* A hidden row's source is then a row of zeros, which spares each copy a test. */
static bool has_filler(const View *view) { return copies_in_background(view) && is_paged(view->tensor); }

/* A bulk prefetch takes a uniform address, so its lanes would go one at a time. */
static void prefetch_row(Lowering *l, const View *view, Val address, Val is_wanted) {
  enum { LINE_BYTES = 128 };
  Builder *b = l->b;
  for (int offset = 0; offset < view->columns * view->element_bytes; offset += LINE_BYTES)
    ll_assembly(b, ir_format(b, "@$1 prefetch.global.L2 [$0+%d];", offset), "l,b", (Type){0},
                LIST(Val, address, is_wanted));
}

void hopper_lower_prefetch(Lowering *l, Op op) {
  Builder *b = l->b;
  const View *view = view_of(l, operand(op, 0));
  int rows = int_attribute(op, "rows"), threads = WARP_SIZE * l->schedule.waves;
  Val thread = ir_add(b, ir_times(b, l->wave, WARP_SIZE), l->lane);
  for (int first = 0; first < rows; first += threads) {
    Val own = ir_plus(b, thread, first), row = ir_add(b, scalar_of(l, operand(op, 1)), own);
    Val is_wanted = ir_compare(b, own, CMP_LT, ir_i32(b, rows));
    is_wanted = ir_and(b, is_wanted, ir_is_below(b, row, view->rows));
    prefetch_row(l, view, VAL(b, "llvm.ptrtoint", b->i64, IN(view_address(l, view, row))), is_wanted);
  }
}

RowSources find_sources(Lowering *l, const View *view, Val first_row, const SlotLayout *slot) {
  Builder *b = l->b;
  RowSources sources = {.rows = digits_size_along(&slot->order, ROW) / copying_warps(l)};
  sources.first_row = copying_warps(l) > 1 ? ir_times(b, producer_warp(l), sources.rows) : ir_i32(b, 0);
  for (int i = 0; i * WARP_SIZE < sources.rows; i++) {
    Val own = ir_min(b, ir_plus(b, l->lane, i * WARP_SIZE), ir_i32(b, sources.rows - 1));
    Val slot_row = ir_add(b, sources.first_row, own), row = ir_add(b, first_row, slot_row);
    Val inside = ir_compare(b, row, CMP_LT, view->rows);
    inside = ir_and(b, inside, view_keeps(l, view, slot_row));
    Val address = VAL(b, "llvm.ptrtoint", b->i64, IN(view_address(l, view, row)));
    Val nowhere = has_filler(view) ? VAL(b, "llvm.ptrtoint", b->i64, IN(filler_row(l, 0))) : ir_int(b, b->i64, 0);
    sources.addresses[i] = ir_select(b, inside, address, nowhere);
    if (hopper_schedule(l).prefetch && has_filler(view))
      prefetch_row(l, view, sources.addresses[i],
                   ir_compare(b, l->lane, CMP_LT, ir_i32(b, sources.rows - i * WARP_SIZE)));
  }
  return sources;
}

static Val read_address(Builder *b, Val address, Val lane) {
  Val words = ll_bitcast(b, address, ir_vector_type(b->i32, 2)), halves[2];
  for (int i = 0; i < 2; i++)
    halves[i] = read_lane(b, VAL(b, "llvm.extractelement", b->i32, IN(words, ir_i32(b, i))), lane);
  return ll_bitcast(b, ll_vector(b, halves, 2), b->i64);
}

/* A chunk goes by cp.async if its address allows that, and else element by element. */
static void copy_chunk(Lowering *l, const View *view, const SlotLayout *slot, Val row_address, Val first_column,
                       int later_columns, Val destination) {
  Builder *b = l->b;
  Val source = VAL(b, "llvm.inttoptr", mlirLLVMPointerTypeGet(b->context, GLOBAL_SPACE), IN(row_address));
  source = ll_offset(b, source, ir_times(b, first_column, view->element_bytes));
  source = ll_offset(b, source, ir_i32(b, later_columns * view->element_bytes));
  Val column = ir_plus(b, first_column, later_columns);
  Val inside = has_filler(view) ? ir_bool(b, true) : ir_compare(b, row_address, CMP_NE, ir_int(b, b->i64, 0));
  if (view->first_column.ptr || view->columns < digits_size_along(&slot->order, COLUMN))
    inside = ir_and(b, inside, view_has_column(b, view, column, 0));
  int64_t always;
  if (view->aligned && ir_known(inside, &always)) {
    NVVM_DO(b, "cp.async.cg.shared.global.16", destination, source);
    return;
  }
  if (view->aligned) { /* what it does not read, it fills with zeros */
    Val bytes = ir_select(b, inside, ir_i32(b, CHUNK_BYTES), ir_i32(b, 0));
    NVVM_DO(b, "cp.async.cg.shared.global.16.s", destination, source, bytes);
    return;
  }
  Val excess = ir_and(b, VAL(b, "llvm.ptrtoint", b->i32, IN(source)), ir_i32(b, CHUNK_BYTES - 1));
  bool has_whole_chunks = view->columns * view->element_bytes % CHUNK_BYTES == 0;
  Val whole = has_whole_chunks ? ir_compare(b, excess, CMP_EQ, ir_i32(b, 0)) : ir_bool(b, false);
  IR_IF(b, ir_not(b, inside), NULL, 0)
    store_chunk(b, ll_zero(b, ir_vector_type(b->i32, 4)), destination);
  IR_IF(b, ir_and(b, inside, whole), NULL, 0)
    NVVM_DO(b, "cp.async.cg.shared.global.16", destination, source);
  IR_IF(b, ir_and(b, inside, ir_not(b, whole)), NULL, 0)
    copy_elements(l, view, column, source, destination);
}

static Val swizzled(Builder *b, const SlotLayout *slot, Val offset) {
  return ir_xor(b, offset, ir_and(b, ir_shift_right(b, offset, 3), ir_i32(b, slot->swizzle - CHUNK_BYTES)));
}

/* A warp's lanes cover a few rows of one panel at a time. `first` and `later` add up to the first of those rows among
 * the warp's; `later` is a multiple of 8, so that it leaves the swizzle alone and becomes part of the instruction. */
static void load_rows(Lowering *l, const View *view, const RowSources *sources, const SlotLayout *slot, Val start,
                      Val first, int later) {
  Builder *b = l->b;
  int row_lanes = slot->swizzle / CHUNK_BYTES, panel_bytes = digits_size_along(&slot->order, ROW) * slot->swizzle;
  Val row = ir_add(b, first, ir_div(b, l->lane, ir_i32(b, row_lanes))),
      chunk = ir_rem(b, l->lane, ir_i32(b, row_lanes));
  Val address = read_address(b, sources->addresses[later / WARP_SIZE], ir_plus(b, row, later % WARP_SIZE));
  Val offset = ir_times(b, ir_add(b, sources->first_row, row), slot->swizzle);
  offset = ir_add(b, start, swizzled(b, slot, ir_add(b, offset, ir_times(b, chunk, CHUNK_BYTES))));
  bool is_ragged = sources->rows % (WARP_SIZE / row_lanes);
  IR_IF(b, is_ragged ? ir_compare(b, row, CMP_LT, ir_i32(b, sources->rows - later)) : ir_bool(b, true), NULL, 0)
    for (int panel = 0; panel < slot_bytes(slot) / panel_bytes; panel++) {
      Val column = ir_times(b, chunk, CHUNK_BYTES / view->element_bytes);
      Val destination = shared_at(l, offset);
      destination = ll_offset(b, destination, ir_i32(b, panel * panel_bytes + later * slot->swizzle));
      copy_chunk(l, view, slot, address, column, panel * panel_columns(slot), destination);
    }
}

/* Each lane copies its own row's word, and leaves the slot's other columns alone. */
static void load_words(Lowering *l, const RowSources *sources, const SlotLayout *slot, Val start) {
  Builder *b = l->b;
  for (int first = 0; first < sources->rows; first += WARP_SIZE) {
    Val source = sources->addresses[first / WARP_SIZE], row = ir_plus(b, l->lane, first);
    source = VAL(b, "llvm.inttoptr", mlirLLVMPointerTypeGet(b->context, GLOBAL_SPACE), IN(source));
    Val offset = swizzled(b, slot, ir_times(b, ir_add(b, sources->first_row, row), slot->swizzle));
    Val destination = shared_at(l, ir_add(b, start, offset));
    bool is_ragged = sources->rows - first < WARP_SIZE;
    IR_IF(b, is_ragged ? ir_compare(b, row, CMP_LT, ir_i32(b, sources->rows)) : ir_bool(b, true), NULL, 0)
      NVVM_DO(b, "cp.async.ca.shared.global.4", destination, source);
  }
}

/* An unaligned copy is too long to repeat. */
void load_by_threads(Lowering *l, const View *view, const RowSources *sources, const SlotLayout *slot, Val start) {
  Builder *b = l->b;
  if (has_single_words(view)) {
    load_words(l, sources, slot, start);
    return;
  }
  int at_once = WARP_SIZE * CHUNK_BYTES / slot->swizzle;
  for (int first = 0; first < sources->rows; first += view->aligned ? at_once : WARP_SIZE) {
    if (view->aligned) {
      load_rows(l, view, sources, slot, start, ir_i32(b, first % 8), first / 8 * 8);
      continue;
    }
    Val rows = ir_i32(b, sources->rows - first < WARP_SIZE ? sources->rows - first : WARP_SIZE);
    IR_SCOPE(b, loop, begin_strided_loop(b, ir_i32(b, 0), rows, at_once))
    load_rows(l, view, sources, slot, start, loop.index, first);
  }
}

/* ---- Transposing FP8 ---- */

/* Read transposed as 16-bit elements, 8 rows leave lane 4g + t with columns 2g and 2g + 1 of rows 2t and 2t + 1. With
 * the next 8 rows that makes a word of each column. Lanes from 16 on write the odd column first, which avoids bank
 * conflicts. A warp takes 32 rows at a time. */
void transpose_slot(Lowering *l, const SlotLayout *slot, Val from, Val to) {
  enum { EVEN_BYTES = 0x6420, ODD_BYTES = 0x7531, STRIP = 32 };
  Builder *b = l->b;
  int rows = digits_size_along(&slot->order, ROW), columns = digits_size_along(&slot->order, COLUMN);
  SlotLayout turned = panelled_slot(b, columns, rows, 1);
  Layout reads = {0}, writes = {0};
  digits_add(&reads.reg, columns / CHUNK_BYTES, COLUMN, CHUNK_BYTES);
  digits_add(&writes.reg, columns / CHUNK_BYTES, ROW, CHUNK_BYTES);
  Val one = ir_i32(b, 1), width = ir_i32(b, turned.swizzle), upper = ir_shift_right(b, l->lane, 4);
  Val selector = ir_plus(b, ir_times(b, upper, ODD_BYTES - EVEN_BYTES), EVEN_BYTES);
  Val selectors[] = {selector, ir_xor(b, selector, ir_i32(b, EVEN_BYTES ^ ODD_BYTES))};
  Val quarter = ir_shift_right(b, l->lane, 2),
      is_odd = ir_and(b, ir_xor(b, quarter, ir_shift_right(b, l->lane, 3)), one);
  Val turned_row = ir_add(b, ir_times(b, ir_and(b, l->lane, ir_i32(b, 7)), 2), is_odd);

  Val first = ir_times(b, ir_plus(b, producer_warp(l), TRANSPOSING_WARPS - GROUP_WARPS), STRIP);
  IR_SCOPE(b, strip, begin_strided_loop(b, first, ir_i32(b, rows), TRANSPOSING_WARPS * STRIP)) {
    Val source = ir_times(b, ir_add(b, strip.index, l->lane), slot->swizzle);
    Val column = ir_add(b, strip.index, ir_times(b, upper, CHUNK_BYTES));
    Val line = ir_add(b, ir_times(b, ir_div(b, column, width), columns), turned_row);
    Val destination = ir_times(b, line, turned.swizzle);
    destination = ir_add(b, destination, ir_rem(b, column, width));
    for (int i = 0; i < columns / CHUNK_BYTES; i++) {
      Val words = NVVM(b, "ldmatrix.sync.aligned.m8n8.x4.trans.b16", struct_of(b, b->i32, 4),
                       slot_address(l, slot, &reads, from, source, i));
      Val arguments[5] = {slot_address(l, &turned, &writes, to, destination, i)};
      for (int word = 0; word < 4; word++) {
        Val low = struct_member(b, words, b->i32, word & 2), high = struct_member(b, words, b->i32, word | 1);
        arguments[1 + word] = NVVM(b, "prmt", b->i32, low, high, selectors[word % 2]);
      }
      nvvm_call(b, "stmatrix.sync.aligned.m8n8.x4.b16", (Type){0}, arguments, COUNT(arguments));
    }
  }
}
