#include "dialect/verify.h"

static bool same_shape(Val a, Val b) { return rows_of(a) == rows_of(b) && columns_of(a) == columns_of(b); }

const char *verify_tile_kernel(Op op) {
  REQUIRE(list_length(op, "grid") == 3, "needs three formulas in its grid");
  return verify_contents(op);
}

const char *verify_tile_tensor(Op op) {
  int rank = rank_of(result(op, 0));
  REQUIRE(list_length(op, "sizes") == rank && list_length(op, "strides") == rank,
          "needs a size and a stride for each axis");
  MlirBlock pages = body(op, 0);
  REQUIRE(!pages.ptr || (rank > 2 && mlirBlockGetNumArguments(pages) == 1 && op_is(terminator(op, 0), "tile.yield") &&
                         operand_count(terminator(op, 0)) == 3 + operand_count(op)),
          "needs three axes for pages, and a region that maps one index to two and a flag");
  REQUIRE(!operand_count(op) || (pages.ptr && op_is(definition(operand(op, 0)), "tile.tensor") &&
                                 same_type(type_of(operand(op, 0)), type_of(result(op, 0)))),
          "needs pages for a second pool, which is a tile.tensor of the same type");
  return NULL;
}

const char *verify_tile_view(Op op) {
  Val tensor = operand(op, 0), view = result(op, 0);
  int rank = rank_of(tensor), row_axis = int_attribute(op, "row_axis");
  REQUIRE(op_is(definition(tensor), "tile.tensor"), "must look into a tile.tensor");
  REQUIRE(operand_count(op) == 2 + rank + (has(op, "mask_words") ? int_attribute(op, "mask_words") : 0),
          "needs an origin on each of the tensor's axes");
  REQUIRE(row_axis >= 0 && row_axis < rank, "needs one of the tensor's axes as its row axis");
  REQUIRE(same_element(tensor, view), "must keep the tensor's element type");
  REQUIRE(columns_of(view) > 0 && columns_of(view) == (row_axis == rank - 1 ? 1 : columns_of(tensor)),
          "needs the tensor's last axis, of a fixed size, as its columns, or else one column");
  return NULL;
}

const char *verify_tile_element(Op op) {
  REQUIRE(op_is(definition(operand(op, 0)), "tile.tensor"), "must look into a tile.tensor");
  return verify_element(op);
}

const char *verify_tile_strip(Op op) {
  Val tensor = operand(op, 0), strip = result(op, 0);
  int rank = rank_of(tensor);
  REQUIRE(op_is(definition(tensor), "tile.tensor") && same_element(tensor, strip),
          "must look into a tile.tensor of its own element type");
  REQUIRE(rank && operand_count(op) == 1 + rank && !is_tile(operand(op, rank)),
          "needs an index on each of the tensor's axes, with a scalar last");
  for (int axis = 1; axis < rank; axis++)
    REQUIRE(!is_tile(operand(op, axis)) ||
                (columns_of(operand(op, axis)) == 1 && rows_of(operand(op, axis)) == rows_of(strip)),
            "needs one index for each row");
  return NULL;
}

static bool may_start_at_later_column(Val view) {
  Op op = definition(view);
  return op_is(op, "tile.view") && !op_is(definition(operand(op, 1 + rank_of(operand(op, 0)))), "arith.constant");
}

static const char *verify_copy(Val view, Val matrix) {
  REQUIRE(same_element(view, matrix), "must keep the view's element type");
  REQUIRE(columns_of(matrix) >= columns_of(view) || may_start_at_later_column(view),
          "must cover all the view's columns");
  return NULL;
}

const char *verify_tile_load(Op op) { return verify_copy(operand(op, 0), result(op, 0)); }
const char *verify_tile_fetch(Op op) { return verify_copy(operand(op, 0), result(op, 0)); }
const char *verify_tile_store(Op op) { return verify_copy(operand(op, 0), operand(op, 2)); }

const char *verify_tile_accumulate(Op op) {
  Val view = operand(op, 0), tile = operand(op, 2);
  REQUIRE(mlirTypeIsAF32(element_of(tile)) && same_element(view, tile) && columns_of(view) <= columns_of(tile),
          "needs a view and a tile of f32, with all the view's columns");
  return NULL;
}

static const char *verify_indexing(Op op, int first_index, Val tile) {
  Val tensor = operand(op, 0);
  int run = int_attribute(op, "run");
  REQUIRE(op_is(definition(tensor), "tile.tensor"), "must look into a tile.tensor");
  REQUIRE(operand_count(op) == first_index + rank_of(tensor), "needs an index on each of the tensor's axes");
  REQUIRE(same_element(tensor, tile), "must keep the tensor's element type");
  REQUIRE(run > 0 && !(run & (run - 1)) && columns_of(tile) % run == 0,
          "needs a run that is a power of two and divides the columns");
  for (int i = first_index; i < operand_count(op); i++) {
    Val index = operand(op, i);
    for (int axis = 0; is_tile(index) && axis < 2; axis++)
      REQUIRE(is_integer(element_of(index), 32) &&
                  (size_of(index, axis) == 1 || size_of(index, axis) == size_of(tile, axis)),
              "needs indices of i32 that broadcast to the tile's shape");
  }
  return NULL;
}

const char *verify_tile_gather(Op op) { return verify_indexing(op, 1, result(op, 0)); }

const char *verify_tile_scatter(Op op) {
  REQUIRE(!has(op, "adds") || (mlirTypeIsAF32(element_of(operand(op, 1))) && int_attribute(op, "run") == 1),
          "adds only f32, with a run of 1");
  return verify_indexing(op, 2, operand(op, 1));
}

const char *verify_tile_swap(Op op) {
  Val from = operand(op, 0), to = result(op, 0);
  REQUIRE(same_shape(from, to) && same_element(from, to) && columns_of(to) % 2 == 0,
          "must keep the tile's shape and element type, with an even number of columns");
  return NULL;
}

const char *verify_tile_read(Op op) {
  Val slot = operand(op, 0), tile = result(op, 0);
  REQUIRE(same_shape(slot, tile) && same_element(slot, tile), "must keep the slot's shape and element type");
  return NULL;
}

const char *verify_tile_spread(Op op) {
  Val slot = operand(op, 0), tile = result(op, 0);
  int period = columns_of(slot) * int_attribute(op, "repeats"), columns = columns_of(tile);
  REQUIRE(rows_of(slot) == rows_of(tile) && same_element(slot, tile), "must keep the slot's rows and element type");
  REQUIRE(!(columns & (columns - 1)) && !(period & (period - 1)), "needs widths that are powers of two");
  return NULL;
}

const char *verify_tile_write(Op op) {
  Val tile = operand(op, 0), slot = result(op, 0);
  REQUIRE(same_shape(slot, tile) && same_element(slot, tile), "must keep the tile's shape and element type");
  return NULL;
}

const char *verify_tile_transpose(Op op) {
  Val from = operand(op, 0), to = result(op, 0);
  REQUIRE(rows_of(from) == columns_of(to) && columns_of(from) == rows_of(to) && same_element(from, to),
          "must swap the tile's sizes and keep its element type");
  return NULL;
}

const char *verify_tile_reshape(Op op) {
  Val from = operand(op, 0), to = result(op, 0);
  REQUIRE(rows_of(from) * columns_of(from) == rows_of(to) * columns_of(to) && same_element(from, to),
          "must keep the tile's elements");
  REQUIRE(__builtin_popcount((unsigned)(columns_of(from) * columns_of(to))) == 1,
          "needs widths that are powers of two");
  return NULL;
}

const char *verify_tile_deal(Op op) {
  Val from = operand(op, 0), to = result(op, 0);
  REQUIRE(rows_of(from) == rows_of(to) && columns_of(from) == columns_of(to) && same_element(from, to),
          "must keep the tile's shape and elements");
  REQUIRE(__builtin_popcount((unsigned)rows_of(from)) == 1 && rows_of(from) % int_attribute(op, "hands") == 0,
          "needs a power of two of rows, and as many for each hand");
  return NULL;
}

static const char *verify_scales(Op op) {
  REQUIRE(operand_count(op) <= 5 && is_stored_bool(element_of(operand(op, 0))) && has(op, "transposed") &&
              !has(op, "left_transposed"),
          "can have scales only for factors of i8, of which the second is transposed");
  for (int i = 0; i < 2; i++) {
    Val scales = operand(op, 2 + i);
    REQUIRE(rows_of(scales) == rows_of(operand(op, i)) && columns_of(scales) == 2 && is_integer(element_of(scales), 32),
            "needs two i32 of scales for each row of a factor");
  }
  return NULL;
}

const char *verify_tile_mma(Op op) {
  Val a = operand(op, 0), b = operand(op, 1), product = result(op, 0);
  bool transposed = has(op, "transposed"), left_transposed = has(op, "left_transposed");
  REQUIRE(same_element(a, b), "needs factors of one element type");
  int spare = size_of(a, !left_transposed) - size_of(b, transposed);
  REQUIRE(!spare || (spare > 0 && !is_tile(a) && !left_transposed), "needs factors that agree on the contracted axis");
  REQUIRE(rows_of(product) == size_of(a, left_transposed) && columns_of(product) == size_of(b, !transposed) &&
              (is_int8_type(element_of(a)) ? is_integer(element_of(product), 32) : mlirTypeIsAF32(element_of(product))),
          "must give an f32 tile of the product's shape, or i32 for si8");
  REQUIRE(transposed || !has(op, "permuted"), "can be permuted only if it is transposed");
  if (operand_count(op) > 3)
    VERIFY(verify_scales(op));
  REQUIRE(operand_count(op) % 2 == 0 || same_type(type_of(operand(op, operand_count(op) - 1)), type_of(product)),
          "needs an addend of the result's type");
  return NULL;
}

const char *verify_tile_map(Op op) {
  Val mapped = result(op, 0);
  MlirBlock block = body(op, 0);
  REQUIRE(mlirBlockGetNumArguments(block) == operand_count(op), "needs one argument for each tile");
  for (int i = 0; i < operand_count(op); i++) {
    Val tile = operand(op, i);
    REQUIRE(same_type(type_of(argument(block, i)), element_of(tile)), "needs arguments of its tiles' element types");
    for (int axis = 0; axis < 2; axis++)
      REQUIRE(size_of(tile, axis) == 1 || size_of(tile, axis) == size_of(mapped, axis),
              "needs tiles that broadcast to the result's shape");
  }
  Op yield = mlirBlockGetTerminator(block);
  REQUIRE(op_is(yield, "tile.yield") && operand_count(yield) == 1 &&
              same_type(type_of(operand(yield, 0)), element_of(mapped)),
          "must yield the result's element type");
  return NULL;
}

const char *verify_tile_iota(Op op) {
  Val tile = result(op, 0);
  REQUIRE((rows_of(tile) == 1 || columns_of(tile) == 1) && is_integer(element_of(tile), 32),
          "must give a single row or column of i32");
  return NULL;
}

static bool is_number(Type type) { return mlirTypeIsAFloat(type) || is_int8_type(type); }

const char *verify_tile_cast(Op op) {
  Val from = operand(op, 0), to = result(op, 0);
  REQUIRE(same_shape(from, to), "must keep the tile's shape");
  REQUIRE(is_number(element_of(from)) && is_number(element_of(to)) &&
              mlirTypeIsAF32(element_of(from)) != mlirTypeIsAF32(element_of(to)),
          "must go between f32 and another floating-point type, or si8");
  REQUIRE(!has(op, "as_bits") || is_fp8_type(element_of(to)), "can give only FP8 as bits");
  REQUIRE_ROUNDING(op);
  return NULL;
}

const char *verify_tile_reduce(Op op) {
  Val tile = operand(op, 0), reduced = result(op, 0);
  const char *kind = text_attribute(op, "kind");
  REQUIRE(!strcmp(kind, "sum") || !strcmp(kind, "max"), "must take a sum or a max");
  bool sums_bytes = is_fp8_type(element_of(tile)) && !strcmp(kind, "sum") && columns_of(reduced) == 1;
  REQUIRE(sums_bytes
              ? mlirTypeIsAF32(element_of(reduced))
              : (mlirTypeIsAF32(element_of(tile)) || is_integer(element_of(tile), 32)) && same_element(tile, reduced),
          "works on f32 or i32");
  REQUIRE(rows_of(tile) == rows_of(reduced) && columns_of(tile) % columns_of(reduced) == 0,
          "must keep the rows and divide the columns");
  REQUIRE(operand_count(op) == 1 || same_type(type_of(operand(op, 1)), type_of(reduced)),
          "needs a start of the result's type");
  return NULL;
}

const char *verify_tile_scan(Op op) {
  Val tile = operand(op, 0), before = result(op, 0), sums = result(op, 1);
  REQUIRE(is_integer(element_of(tile), 32) && same_element(tile, before) && same_element(tile, sums), "works on i32");
  REQUIRE(same_shape(tile, before) && rows_of(sums) == rows_of(tile) && columns_of(sums) == 1,
          "must give a tile of the same shape, and a column");
  return NULL;
}

const char *verify_tile_count(Op op) {
  Val slot = operand(op, 0);
  int bins = int_attribute(op, "bins");
  REQUIRE(op_is(definition(slot), "tile.write"), "must count in the slot of a tile.write");
  REQUIRE(is_integer(element_of(slot), 32) && same_element(slot, operand(op, 1)), "works on i32");
  REQUIRE(bins > 0 && bins <= rows_of(slot) * columns_of(slot), "needs an element of the slot for each bin");
  return NULL;
}

const char *verify_tile_extract(Op op) {
  Val tile = operand(op, 0);
  REQUIRE(rows_of(tile) == 1 && columns_of(tile) == 1 && same_type(element_of(tile), type_of(result(op, 0))),
          "needs a tile of one element, of the result's type");
  return NULL;
}

const char *verify_tile_any(Op op) {
  Type element = element_of(operand(op, 0));
  REQUIRE(has(op, "beyond") ? mlirTypeIsAF32(element) : is_integer(element, 1),
          "needs a tile of i1, or of f32 with a limit");
  return NULL;
}
