#include "compiler/ir/weight.h"

#include "compiler/ir/tile.h"

/* What a row or a column shares stays in registers until the elements need it, and too many of those spill. */
enum { WEIGHT_OF_SHARED = 20 };

bool is_long_function(Op op) {
  return op_is(op, "math.sin") || op_is(op, "math.cos") || op_is(op, "math.powf") || op_is(op, "math.erf") ||
         op_is(op, "math.tanh");
}

int op_weight(Op op) {
  int64_t divisor;
  if (op_is(op, "arith.divsi") || op_is(op, "arith.remsi"))
    return (ir_known(operand(op, 1), &divisor) ? 4 : 28) * (bits_of(type_of(result(op, 0))) == 64 ? 8 : 1);
  if (op_is(op, "attn.read") || op_is(op, "tile.element"))
    return 8 * operand_count(op);
  if (is_long_function(op))
    return 20;
  return op_is(op, "arith.divf") ? 6 : op_starts(op, "math.") ? 2 : !op_is(op, "arith.constant");
}

int region_weight(Builder *b, MlirBlock block, const Map *arguments) {
  Map sources = {0}; /* value -> a bit for each tile of indices that it depends on, and two for the scores */
  for (int i = 0; i < mlirBlockGetNumArguments(block); i++) {
    Val given = {map_get(arguments, argument(block, i).ptr)};
    bool is_score = mlirTypeIsAF32(type_of(argument(block, i)));
    if (!given.ptr || is_tile(given))
      map_put(b, &sources, argument(block, i).ptr, (const void *)((uintptr_t)(is_score ? 3 : 1) << 2 * i));
  }
  int weight = 0;
  FOR_EACH_OP(op, block) {
    if (!result_count(op))
      continue;
    uintptr_t all = 0;
    for (int i = 0; i < operand_count(op); i++)
      all |= (uintptr_t)map_get(&sources, operand(op, i).ptr);
    map_put(b, &sources, result(op, 0).ptr, (const void *)all);
    /* Of rows and columns, a lane has many of one kind and few of the other. */
    weight += __builtin_popcountll(all) > 1 ? op_weight(op) : (op_weight(op) + 1) / 2;
    for (int i = 0; i < operand_count(op); i++) {
      uintptr_t own = (uintptr_t)map_get(&sources, operand(op, i).ptr);
      bool is_shared = definition(operand(op, i)).ptr && __builtin_popcountll(own) == 1 && own != all;
      weight += is_shared ? WEIGHT_OF_SHARED : 0;
    }
  }
  return weight;
}
