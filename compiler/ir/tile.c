#include "compiler/ir/tile.h"

Type t_tile_type(Type element, int rows, int columns) {
  return mlirRankedTensorTypeGet(2, (int64_t[]){rows, columns}, element, (MlirAttribute){0});
}

Op t_find_kernel(Op module, const char *name) {
  FOR_EACH_OP(op, body(module, 0))
    if (op_is(op, "tile.kernel") && !strcmp(text_attribute(op, "sym_name"), name))
      return op;
  return (Op){0};
}

Op t_kernel(Builder *b, Op module, const char *name, const Formula grid[3], const char *schedule) {
  while (t_find_kernel(module, name).ptr)
    name = ir_format(b, "%s_2", name);
  ir_at_end(b, body(module, 0));
  Op kernel = OP(b, "tile.kernel", .regions = 1,
                 ATTRS({"sym_name", attr_text(b, name)}, {"grid", attr_formulas(b, grid, 3)},
                       {"schedule", attr_text(b, schedule)}));
  ir_enter(b, ir_add_block(b, kernel, 0, NULL, 0));
  return kernel;
}

Op t_last_kernel(Op module) {
  Op last = {0};
  FOR_EACH_OP(op, body(module, 0))
    last = op_is(op, "tile.kernel") ? op : last;
  return last;
}

void t_guard_kernels(Builder *b, Op module, Op last, Formula condition) {
  FOR_EACH_OP(op, body(module, 0)) {
    if (!op_is(op, "tile.kernel") || (last.ptr && !mlirOperationIsBeforeInBlock(last, op)))
      continue;
    Formula grid[] = {list_formula(b, op, "grid", 0), list_formula(b, op, "grid", 1),
                      FORMULA(b, "_ ? _ : 0", condition, list_formula(b, op, "grid", 2))};
    ir_set(op, "grid", attr_formulas(b, grid, COUNT(grid)));
  }
}

Val t_work(Builder *b, int axis) { return VAL(b, "tile.work", b->i32, ATTRS({"axis", attr_i32(b, axis)})); }

void t_item_count(Builder *b, Val count, Formula workers) {
  OP(b, "tile.item_count", IN(count), ATTRS({"workers", attr_formula(b, workers)}));
}

Val t_param(Builder *b, Type type, Formula formula) {
  return VAL(b, "tile.param", type, ATTRS({"formula", attr_formula(b, formula)}));
}

static Val tensor(Builder *b, Type element, int rank, const int64_t *shape, Formula address, Formula *sizes,
                  Formula *strides, bool aligned) {
  return VAL(b, "tile.tensor", mlirMemRefTypeContiguousGet(element, rank, shape, (MlirAttribute){0}), .regions = 1,
             ATTRS({"address", attr_formula(b, address)}, {"sizes", attr_formulas(b, sizes, rank)},
                   {"strides", attr_formulas(b, strides, rank)}, {"aligned", attr_flag(b, aligned)}));
}

Val t_tensor(Builder *b, Op named, Val like) {
  const char *name = text_attribute(named, "name");
  int rank = rank_of(like);
  Formula *sizes = NEW(b, Formula, rank), *strides = NEW(b, Formula, rank);
  int64_t *shape = NEW(b, int64_t, rank);
  for (int axis = 0; axis < rank; axis++) {
    sizes[axis] = f_size(b, name, axis);
    strides[axis] = f_stride(b, name, axis);
    shape[axis] = mlirShapedTypeGetDimSize(type_of(like), axis);
  }
  return tensor(b, element_of(like), rank, shape, f_address(b, name), sizes, strides, has(named, "aligned"));
}

Formula t_workspace(Builder *b, Op module) {
  Formula used = formula_attribute(b, module, ATTR_WORKSPACE);
  return used ? f_define(b, module, used) : NULL;
}

void t_set_workspace(Builder *b, Op module, Formula bytes) { ir_set(module, ATTR_WORKSPACE, attr_formula(b, bytes)); }

Temporary t_temporary_within(Builder *b, Op module, Type element, const Formula *sizes, int rank, Formula most) {
  Formula used = t_workspace(b, module), bytes = f_int(b, bytes_of(element));
  Temporary temporary = {.element = element, .rank = rank, .sizes = NEW(b, Formula, rank)};
  temporary.address = used ? FORMULA(b, "workspace.data + _", used) : f_address(b, "workspace");
  for (int axis = 0; axis < rank; axis++) {
    temporary.sizes[axis] = sizes[axis];
    bytes = FORMULA(b, "_ * _", bytes, sizes[axis]);
  }
  bytes = FORMULA(b, "ceil_div(_, 256) * 256", most ? FORMULA(b, "_ * _", bytes_of(element), most) : bytes);
  t_set_workspace(b, module, used ? FORMULA(b, "_ + _", used, bytes) : bytes);
  return temporary;
}

Temporary t_temporary(Builder *b, Op module, Type element, const Formula *sizes, int rank) {
  return t_temporary_within(b, module, element, sizes, rank, NULL);
}

Val t_open(Builder *b, Temporary temporary) {
  int last = temporary.rank - 1;
  Formula *strides = NEW(b, Formula, temporary.rank);
  int64_t *shape = NEW(b, int64_t, temporary.rank);
  shape[last] = mlirShapedTypeGetDynamicSize();
  bool is_fixed = f_known(temporary.sizes[last], &shape[last]);
  strides[last] = f_int(b, 1);
  for (int axis = last - 1; axis >= 0; axis--) {
    shape[axis] = mlirShapedTypeGetDynamicSize();
    Formula inner = temporary.sizes[axis + 1];
    strides[axis] = axis + 1 == last ? inner : FORMULA(b, "_ * _", strides[axis + 1], inner);
  }
  bool aligned = is_fixed && shape[last] * bytes_of(temporary.element) % 16 == 0;
  return tensor(b, temporary.element, temporary.rank, shape, temporary.address, temporary.sizes, strides, aligned);
}

/* The last axis as two: `count` stretches of `width` columns, which start `step` apart. */
static Val fold_columns(Builder *b, Val whole, int count, int width, int step) {
  Op op = definition(whole);
  int rank = rank_of(whole) + 1;
  Formula *sizes = NEW(b, Formula, rank), *strides = NEW(b, Formula, rank);
  int64_t *shape = NEW(b, int64_t, rank);
  for (int axis = 0; axis < rank - 2; axis++) {
    sizes[axis] = list_formula(b, op, "sizes", axis);
    strides[axis] = list_formula(b, op, "strides", axis);
    shape[axis] = mlirShapedTypeGetDimSize(type_of(whole), axis);
  }
  for (int axis = rank - 2; axis < rank; axis++) {
    shape[axis] = axis == rank - 1 ? width : count;
    sizes[axis] = f_int(b, (int)shape[axis]);
    strides[axis] = f_int(b, axis == rank - 1 ? 1 : step);
  }
  bool aligned = has(op, "aligned") && step * bytes_of(element_of(whole)) % 16 == 0;
  return tensor(b, element_of(whole), rank, shape, formula_attribute(b, op, "address"), sizes, strides, aligned);
}

Val t_both_ends(Builder *b, Val whole, int width) {
  return fold_columns(b, whole, 2, width, columns_of(whole) - width);
}

Val t_split_columns(Builder *b, Val whole, int columns) {
  Place inside = ir_before(b, definition(whole));
  Val split = fold_columns(b, whole, columns_of(whole) / columns, columns, columns);
  b->place = inside;
  return split;
}

Val t_columns(Builder *b, Val whole, TensorPart part) {
  Op op = definition(whole);
  int rank = rank_of(whole), bytes = bytes_of(part.element), stored = bytes_of(element_of(whole));
  Formula *sizes = NEW(b, Formula, rank), *strides = NEW(b, Formula, rank);
  int64_t *shape = NEW(b, int64_t, rank);
  for (int axis = 0; axis < rank; axis++) {
    bool is_last = axis == rank - 1;
    shape[axis] = is_last ? part.columns : mlirShapedTypeGetDimSize(type_of(whole), axis);
    sizes[axis] = is_last ? f_int(b, part.columns) : list_formula(b, op, "sizes", axis);
    strides[axis] = is_last ? f_int(b, 1) : list_formula(b, op, "strides", axis);
    if (!is_last && bytes != stored)
      strides[axis] = FORMULA(b, "_ * _ / _", strides[axis], stored, bytes);
  }
  if (part.row_bytes)
    strides[rank - 3] = f_int(b, part.row_bytes / bytes);
  Formula address = formula_attribute(b, op, "address");
  address = f_is(part.offset, 0) ? address : FORMULA(b, "_ + _", address, part.offset);
  return tensor(b, part.element, rank, shape, address, sizes, strides, part.is_aligned);
}

Val t_one_page(Builder *b, Val rows) {
  Op op = definition(rows);
  int rank = 1 + rank_of(rows);
  Formula *sizes = NEW(b, Formula, rank), *strides = NEW(b, Formula, rank);
  int64_t *shape = NEW(b, int64_t, rank);
  sizes[0] = f_int(b, shape[0] = 1);
  strides[0] = f_int(b, 0);
  for (int axis = 1; axis < rank; axis++) {
    sizes[axis] = list_formula(b, op, "sizes", axis - 1);
    strides[axis] = list_formula(b, op, "strides", axis - 1);
    shape[axis] = mlirShapedTypeGetDimSize(type_of(rows), axis - 1);
  }
  return tensor(b, element_of(rows), rank, shape, formula_attribute(b, op, "address"), sizes, strides,
                has(op, "aligned"));
}

Val t_arrange(Builder *b, Val whole, const int *axes, int rank) {
  Op op = definition(whole);
  Formula *sizes = NEW(b, Formula, rank), *strides = NEW(b, Formula, rank);
  int64_t *shape = NEW(b, int64_t, rank);
  for (int i = 0; i < rank; i++) {
    bool is_new = axes[i] == NEW_AXIS;
    sizes[i] = is_new ? f_int(b, 1) : list_formula(b, op, "sizes", axes[i]);
    strides[i] = is_new ? f_int(b, 0) : list_formula(b, op, "strides", axes[i]);
    shape[i] = is_new ? 1 : mlirShapedTypeGetDimSize(type_of(whole), axes[i]);
  }
  return tensor(b, element_of(whole), rank, shape, formula_attribute(b, op, "address"), sizes, strides, false);
}

Formula t_size_formula(Builder *b, Val tensor, int axis) { return list_formula(b, definition(tensor), "sizes", axis); }

Val t_view(Builder *b, Val tensor, const Val *origin, int rank, int row_axis, Val rows) {
  Val *in = NEW(b, Val, 2 + rank);
  in[0] = tensor;
  in[1] = rows;
  memcpy(in + 2, origin, sizeof *origin * (size_t)rank);
  int64_t shape[] = {mlirShapedTypeGetDynamicSize(), row_axis == rank - 1 ? 1 : columns_of(tensor)};
  return VAL(b, "tile.view", mlirMemRefTypeContiguousGet(element_of(tensor), 2, shape, (MlirAttribute){0}), .in = in,
             .in_count = 2 + rank, ATTRS({"row_axis", attr_i32(b, row_axis)}));
}

/* Without padding the blocks become an axis, which spares each access the test of its column. */
Val t_block_view(Builder *b, Val tensor, const Val *origin, int count, int row_axis, Val rows, ColumnBlock block) {
  Val *place = memcpy(NEW(b, Val, count + 2), origin, sizeof *origin * (size_t)count);
  bool is_even = columns_of(tensor) == block.padded;
  place[count] = is_even ? block.index : ir_times(b, block.index, block.width);
  place[count + 1] = ir_i32(b, 0);
  return t_view(b, is_even ? t_split_columns(b, tensor, block.width) : tensor, place, count + 1 + is_even, row_axis,
                rows);
}

Val t_narrow_view(Builder *b, Val view, Val rows, const Val *row_mask, int words) {
  Op whole = definition(view);
  int count = operand_count(whole);
  Val *in = NEW(b, Val, count + words);
  for (int i = 0; i < count + words; i++)
    in[i] = i == 1 ? rows : i < count ? operand(whole, i) : row_mask[i - count];
  return VAL(b, "tile.view", type_of(view), .in = in, .in_count = count + words,
             ATTRS({"row_axis", attribute(whole, "row_axis")},
                   {"mask_words", words ? attr_i32(b, words) : (MlirAttribute){0}}));
}

Val t_element(Builder *b, Val tensor, const Val *indices, int rank) {
  Val *in = NEW(b, Val, 1 + rank);
  in[0] = tensor;
  memcpy(in + 1, indices, sizeof *indices * (size_t)rank);
  Type stored = element_of(tensor), type = mlirTypeIsAFloat(stored) ? b->f32 : is_stored_bool(stored) ? b->i1 : stored;
  return VAL(b, "tile.element", type, .in = in, .in_count = 1 + rank);
}

Val t_load(Builder *b, Val view, Val row, int rows, int columns) {
  return VAL(b, "tile.load", t_tile_type(element_of(view), rows, columns), IN(view, row));
}

Val t_load_accumulated(Builder *b, Val view, Val row, int rows, int columns, bool transposed) {
  return VAL(b, "tile.load", t_tile_type(element_of(view), rows, columns), IN(view, row),
             ATTRS({"accumulated", attr_flag(b, true)}, {"transposed", attr_flag(b, transposed)}));
}

static Type slot_type(Builder *b, Type element, int rows, int columns) {
  return mlirMemRefTypeContiguousGet(element, 2, (int64_t[]){rows, columns}, attr_text(b, "shared"));
}

Val t_fetch(Builder *b, Val view, Val row, int rows, int columns) {
  return VAL(b, "tile.fetch", slot_type(b, element_of(view), rows, columns), IN(view, row));
}

void t_prefetch(Builder *b, Val view, Val row, int rows) {
  OP(b, "tile.prefetch", IN(view, row), ATTRS({"rows", attr_i32(b, rows)}));
}

Val t_write(Builder *b, Val tile) {
  return VAL(b, "tile.write", slot_type(b, element_of(tile), rows_of(tile), columns_of(tile)), IN(tile));
}

Val t_spread(Builder *b, Val slot, int repeats, int columns) {
  return VAL(b, "tile.spread", t_tile_type(element_of(slot), rows_of(slot), columns), IN(slot),
             ATTRS({"repeats", attr_i32(b, repeats)}));
}

Val t_read(Builder *b, Val slot) {
  return VAL(b, "tile.read", t_tile_type(element_of(slot), rows_of(slot), columns_of(slot)), IN(slot));
}

void t_store(Builder *b, Val view, Val row, Val tile) { OP(b, "tile.store", IN(view, row, tile)); }

void t_publish_stores(Builder *b) { OP(b, "tile.barrier", ATTRS({"stores", attr_flag(b, true)})); }

void t_accumulate(Builder *b, Val view, Val row, Val tile) { OP(b, "tile.accumulate", IN(view, row, tile)); }

static Op indexed(Builder *b, const char *name, OpSpec spec, const Val *indices, int rank, int run) {
  Val *in = NEW(b, Val, spec.in_count + rank);
  memcpy(in, spec.in, sizeof *in * (size_t)spec.in_count);
  memcpy(in + spec.in_count, indices, sizeof *in * (size_t)rank);
  return OP(b, name, .in = in, .in_count = spec.in_count + rank, .out = spec.out, .out_count = spec.out_count,
            ATTRS({"run", attr_i32(b, run)}));
}

Val t_gather(Builder *b, Val tensor, const Val *indices, int rank, int run) {
  int shape[] = {1, 1};
  for (int i = 0; i < rank; i++)
    for (int axis = 0; is_tile(indices[i]) && axis < 2; axis++)
      shape[axis] = size_of(indices[i], axis) > 1 ? size_of(indices[i], axis) : shape[axis];
  Type type = t_tile_type(element_of(tensor), shape[0], shape[1]);
  return result(indexed(b, "tile.gather", (OpSpec){IN(tensor), OUT(type)}, indices, rank, run), 0);
}

void t_scatter(Builder *b, Val tensor, const Val *indices, int rank, int run, Val tile) {
  indexed(b, "tile.scatter", (OpSpec){IN(tensor, tile)}, indices, rank, run);
}

void t_scatter_add(Builder *b, Val tensor, const Val *indices, int rank, Val tile) {
  ir_set(indexed(b, "tile.scatter", (OpSpec){IN(tensor, tile)}, indices, rank, 1), "adds", attr_flag(b, true));
}

static Val mma(Builder *b, Val left, Val right, Val addend, bool left_transposed, bool transposed) {
  Type sums = is_int8_type(element_of(left)) ? b->i32 : b->f32;
  return VAL(b, "tile.mma", t_tile_type(sums, size_of(left, left_transposed), size_of(right, !transposed)),
             .in = (Val[]){left, right, addend}, .in_count = addend.ptr ? 3 : 2,
             ATTRS({"transposed", attr_flag(b, transposed)}, {"left_transposed", attr_flag(b, left_transposed)}));
}

Val t_mma(Builder *b, Val left, Val right, Val addend) { return mma(b, left, right, addend, false, false); }
Val t_mma_transposed(Builder *b, Val left, Val right, Val addend) { return mma(b, left, right, addend, false, true); }
Val t_transposed_mma(Builder *b, Val left, Val right, Val addend) { return mma(b, left, right, addend, true, false); }

Val t_scaled_mma(Builder *b, Val left, Val left_scales, Val right, Val right_scales, Val addend) {
  return VAL(b, "tile.mma", t_tile_type(b->f32, rows_of(left), rows_of(right)),
             .in = (Val[]){left, right, left_scales, right_scales, addend}, .in_count = addend.ptr ? 5 : 4,
             ATTRS({"transposed", attr_flag(b, true)}));
}

Val t_shareable(Builder *b, Val product, int exchange) {
  ir_set(definition(product), "exchange", attr_i32(b, exchange));
  return product;
}

Val t_transpose(Builder *b, Val tile) {
  return VAL(b, "tile.transpose", t_tile_type(element_of(tile), columns_of(tile), rows_of(tile)), IN(tile));
}

Val t_reshape(Builder *b, Val tile, int columns) {
  int rows = rows_of(tile) * columns_of(tile) / columns;
  return VAL(b, "tile.reshape", t_tile_type(element_of(tile), rows, columns), IN(tile));
}

Val t_blocks(Builder *b, Val tile, int columns) {
  Val pieces = t_reshape(b, tile, columns);
  pieces = VAL(b, "tile.deal", type_of(pieces), IN(pieces), ATTRS({"hands", attr_i32(b, columns_of(tile) / columns)}));
  return t_reshape(b, pieces, rows_of(tile) * columns);
}

Val t_swap(Builder *b, Val tile) { return VAL(b, "tile.swap", type_of(tile), IN(tile)); }
Val t_widen(Builder *b, Val tile) { return t_cast(b, tile, b->f32, "nearest-even", false); }
Val t_iota(Builder *b, int rows, int columns) { return VAL(b, "tile.iota", t_tile_type(b->i32, rows, columns)); }

Val indices_from(Builder *b, Val first, int rows, int columns) {
  return MAP(b, ir_add(b, first, x[0]), t_iota(b, rows, columns));
}

Val t_cast(Builder *b, Val tile, Type element, const char *rounding, bool ignore_nan) {
  if (same_type(element, element_of(tile)))
    return tile;
  return VAL(b, "tile.cast", t_tile_type(element, rows_of(tile), columns_of(tile)), IN(tile),
             ATTRS({"rounding", attr_text(b, rounding)}, {"ignore_nan", attr_flag(b, ignore_nan)}));
}

Val t_reduce(Builder *b, const char *kind, Val tile, int columns, Val start) {
  Type element = is_fp8_type(element_of(tile)) ? b->f32 : element_of(tile);
  return VAL(b, "tile.reduce", t_tile_type(element, rows_of(tile), columns), .in = (Val[]){tile, start},
             .in_count = start.ptr ? 2 : 1, ATTRS({"kind", attr_text(b, kind)}));
}

Val t_sum_products(Builder *b, Val products, int columns, Val start) {
  Val sums = t_reduce(b, "sum", products, columns, start);
  ir_set(definition(sums), "fused", attr_flag(b, true));
  return sums;
}

Val t_reduce_down(Builder *b, const char *kind, Val tile) {
  return t_transpose(b, t_reduce(b, kind, t_transpose(b, tile), 1, NO_TILE));
}

Val t_reduce_column(Builder *b, const char *kind, Val column) {
  return t_reduce(b, kind, t_read(b, t_write(b, t_transpose(b, column))), 1, NO_TILE);
}

Val t_reduce_rows(Builder *b, const char *kind, Val tile, int waves) {
  Val shares = t_write(b, t_reduce(b, kind, t_transpose(b, tile), waves, NO_TILE));
  return t_transpose(b, t_reduce(b, kind, t_read(b, shares), 1, NO_TILE));
}

Val t_scan(Builder *b, Val tile, Val *sums) {
  Op scan = OP(b, "tile.scan", IN(tile), OUT(type_of(tile), t_tile_type(b->i32, rows_of(tile), 1)));
  *sums = result(scan, 1);
  return result(scan, 0);
}

void t_count(Builder *b, Val slot, Val tile, int bins) {
  OP(b, "tile.count", IN(slot, tile), ATTRS({"bins", attr_i32(b, bins)}));
}

Val t_extract(Builder *b, Val tile) { return VAL(b, "tile.extract", element_of(tile), IN(tile)); }

static Val offset_below(Builder *b, Val index, Val count, Val offset) {
  Val is_within = ir_is_below(b, index, count);
  return ir_select(b, is_within, ir_add(b, index, offset), ir_i32(b, -1));
}

Val t_offset_below(Builder *b, Val indices, Val count, Val offset) {
  return MAP(b, offset_below(b, x[0], count, offset), indices);
}

Val t_scaled(Builder *b, Val tile, Val factor) { return factor.ptr ? MAP(b, ir_mul(b, x[0], factor), tile) : tile; }

Val t_any(Builder *b, Val flags) { return VAL(b, "tile.any", b->i1, IN(flags)); }

Val t_bit(Builder *b) { return VAL(b, "tile.bit", b->i32); }
Val t_ballot(Builder *b, Val flag) { return VAL(b, "tile.ballot", b->i32, IN(flag)); }

Val t_any_beyond(Builder *b, Val tile, double limit) {
  return VAL(b, "tile.any", b->i1, IN(tile), ATTRS({"beyond", mlirFloatAttrDoubleGet(b->context, b->f32, limit)}));
}

static MapScope open_map(Builder *b, const Val *tiles, int count, int rows, int columns) {
  MapScope scope = {
      OP(b, "tile.map", OUT(t_tile_type(b->f32, rows, columns)), .in = tiles, .in_count = count, .regions = 1)};
  scope.x = NEW(b, Val, count);
  MlirBlock block = ir_add_block(b, scope.op, 0, NULL, 0);
  for (int i = 0; i < count; i++)
    scope.x[i] = mlirBlockAddArgument(block, element_of(tiles[i]), b->location);
  scope.outside = ir_at_end(b, block);
  return scope;
}

MapScope t_map_begin(Builder *b, const Val *tiles, int count) {
  int rows = 1, columns = 1;
  for (int i = 0; i < count; i++) {
    rows = rows_of(tiles[i]) > rows ? rows_of(tiles[i]) : rows;
    columns = columns_of(tiles[i]) > columns ? columns_of(tiles[i]) : columns;
  }
  return open_map(b, tiles, count, rows, columns);
}

Val t_map_end(Builder *b, MapScope *scope, Val element) {
  OP(b, "tile.yield", IN(element));
  b->place = scope->outside;
  Val tile = result(scope->op, 0);
  mlirValueSetType(tile, t_tile_type(type_of(element), rows_of(tile), columns_of(tile)));
  return tile;
}

Val t_fill(Builder *b, Val scalar, int rows, int columns) {
  MapScope scope = open_map(b, NULL, 0, rows, columns);
  return t_map_end(b, &scope, scalar);
}

Scope t_sweep_begin(Builder *b, Val first, Val last, Val **variables, int count) {
  Scope scope = ir_for_begin(b, first, last, variables, count);
  ir_set(scope.op, ATTR_SWEEP, attr_flag(b, true));
  b->stage_block = b->place.block;
  return scope;
}

void t_stage(Builder *b, const char *name) { b->stage = name; }

Scope t_when_begin(Builder *b, Val condition, Val **variables, int count) {
  Scope scope = ir_if_begin(b, condition, variables, count);
  if (scope.op.ptr)
    ir_set(scope.op, ATTR_RARE, attr_flag(b, true));
  return scope;
}
