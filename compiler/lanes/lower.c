/* The walk over a kernel, its control flow, and its part of the launch recipe. */
#include "compiler/ir/weight.h"
#include "compiler/lanes/lowering.h"
#include "compiler/passes/passes.h"

#include "mlir-c/Dialect/LLVM.h"

/* ---- Arguments and resources ---- */

Val kernel_argument(Lowering *l, Type type, const char *line) {
  for (int i = 0; i < l->param_count; i++)
    if (!strcmp(l->params[i].line, line))
      return l->params[i].value;
  if (l->param_count == MOST_PARAMS)
    ir_fail(l->b, "a kernel takes at most %d arguments", MOST_PARAMS);
  l->params[l->param_count].line = line;
  return l->params[l->param_count++].value = mlirBlockAddArgument(body(l->function, 0), type, l->b->location);
}

Val kernel_param(Lowering *l, Type type, Formula formula) {
  const char *name = mlirTypeIsAF32(type)               ? "f32"
                     : mlirTypeIsALLVMPointerType(type) ? "ptr"
                     : is_integer(type, 64)             ? "i64"
                                                        : "i32";
  return kernel_argument(l, type, ir_format(l->b, "%s %s", name, f_text(l->b, formula)));
}

Val formula_value(Lowering *l, Type type, Formula formula) {
  int64_t value;
  return mlirTypeIsAInteger(type) && f_known(formula, &value) ? ir_int(l->b, type, value)
                                                              : kernel_param(l, type, formula);
}

void keep_state(Lowering *l, Val *variable) {
  if (l->state_count == MOST_STATE)
    refuse_schedule(l->b, "its copies need too many registers");
  l->state[l->state_count++] = variable;
}

int reserve_shared(Lowering *l, int bytes, int alignment) {
  int offset = (l->shared_bytes + alignment - 1) / alignment * alignment;
  l->shared_bytes = offset + bytes;
  if (l->shared_bytes > l->target->chip->shared_bytes)
    refuse_schedule(l->b, "it needs at least %d bytes of shared memory, and %s has %d", l->shared_bytes,
                    l->target->chip->name, l->target->chip->shared_bytes);
  return offset;
}

/* ---- Control flow ---- */

static bool is_wanted(const Lowering *l, const void *op_or_value) {
  return !l->wanted || map_get(l->wanted, op_or_value);
}

/* Whether a variable of a loop or branch holds a product on some path. */
static bool holds_product(Val value, int depth) {
  Op op = definition(value);
  if (op_is(op, "tile.mma"))
    return true;
  int index = op.ptr ? (int)mlirOpResultGetResultNumber(value) : (int)mlirBlockArgumentGetArgNumber(value) - 1;
  op = op.ptr ? op : mlirBlockGetParentOperation(mlirBlockArgumentGetOwner(value));
  for (int region = 0; depth && op_starts(op, "scf.") && region < region_count(op); region++)
    if (holds_product(operand(terminator(op, region), index), depth - 1))
      return true;
  return false;
}

/* How many elements of a tile variable travel as one value. */
static int carried_width(const Lowering *l, Val variable, const Lanes *lanes) {
  if (bits_of(lanes->type) == 32)
    return holds_product(variable, 4) ? l->accumulator_width : 1;
  int per_word = 32 / bits_of(lanes->type);
  return per_word <= 4 && lanes->count % per_word == 0 ? per_word : 1;
}

/* The new values of an scf op's variables, and of the family's state if the op works on a ring. */
typedef struct {
  Op op;
  Val *values;
  int count;
  int state_count;
} Variables;

static bool works_on_ring(Builder *b, Op op) {
  Vals inputs = ir_inputs(b, op);
  for (int i = 0; i < inputs.count; i++)
    if (op_is(definition(inputs.at[i]), "tile.ring"))
      return true;
  return false;
}

/* Reads the variables from the operands of `from`, starting at `first`. */
static Variables flatten(Lowering *l, Op op, Op from, int first) {
  Variables flat = {op, .state_count = works_on_ring(l->b, op) ? l->state_count : 0};
  int most = flat.state_count;
  for (int i = 0; i < result_count(op); i++)
    most +=
        is_tile(result(op, i)) && is_wanted(l, result(op, i).ptr) ? lanes_of(l, operand(from, first + i))->count : 1;
  flat.values = NEW(l->b, Val, most);
  for (int i = 0; i < result_count(op); i++) {
    Val old = operand(from, first + i);
    if (!is_wanted(l, result(op, i).ptr))
      continue;
    if (!is_tile(old)) {
      flat.values[flat.count++] = scalar_of(l, old);
      continue;
    }
    const Lanes *lanes = lanes_of(l, old);
    const int *order = word_order(l->b, lanes);
    for (int at = 0, width = carried_width(l, result(op, i), lanes); at < lanes->count; at += width)
      flat.values[flat.count++] = lanes_pack(l, lanes, order, at, width);
  }
  for (int i = 0; i < flat.state_count; i++)
    flat.values[flat.count++] = *l->state[i];
  return flat;
}

/* Names the variables by the arguments of `block` after the first, or else by the op's results. */
static void unflatten(Lowering *l, const Variables *flat, MlirBlock block) {
  const Val *next = flat->values;
  for (int i = 0; i < result_count(flat->op); i++) {
    Val old = block.ptr ? argument(block, 1 + i) : result(flat->op, i);
    if (!is_wanted(l, result(flat->op, i).ptr))
      continue;
    if (!is_tile(old)) {
      set_scalar(l, old, *next++);
      continue;
    }
    Lanes *lanes = lanes_for(l, old);
    const int *order = word_order(l->b, lanes);
    for (int at = 0, width = carried_width(l, result(flat->op, i), lanes); at < lanes->count; at += width)
      lanes_unpack(lanes, order, at, width, *next++);
  }
  for (int i = 0; i < flat->state_count; i++)
    *l->state[i] = *next++;
}

static void lower_body(Lowering *l, Variables *flat) {
  lower_block(l, body(flat->op, 0));
  Variables end = flatten(l, flat->op, terminator(flat->op, 0), 0);
  memcpy(flat->values, end.values, sizeof(Val) * (size_t)flat->count);
}

static void lower_for(Lowering *l, Op op) {
  Builder *b = l->b;
  Variables flat = flatten(l, op, op, 3);
  Val first = scalar_of(l, operand(op, 0)), last = scalar_of(l, operand(op, 1));
  IR_SCOPE(b, loop,
           ir_strided_for_begin(b, first, last, scalar_of(l, operand(op, 2)), ir_variables(b, flat.values, flat.count),
                                flat.count)) {
    set_scalar(l, argument(body(op, 0), 0), loop.index);
    unflatten(l, &flat, body(op, 0));
    if (l->begin_item && has(op, ATTR_ITEMS))
      l->begin_item(l);
    lower_body(l, &flat);
  }
  unflatten(l, &flat, (MlirBlock){0});
}

static void lower_if(Lowering *l, Op op) {
  Builder *b = l->b;
  Op unchanged = body(op, 1).ptr ? terminator(op, 1) : op;
  if (body(op, 1).ptr && mlirBlockGetFirstOperation(body(op, 1)).ptr != unchanged.ptr)
    ir_fail(b, "the else branch of an scf.if over tiles may only yield");
  Variables flat = flatten(l, op, unchanged, 0);
  IR_IF(b, scalar_of(l, operand(op, 0)), ir_variables(b, flat.values, flat.count), flat.count) {
    if (branch.op.ptr && has(op, ATTR_RARE))
      ir_set(branch.op, ATTR_RARE, attribute(op, ATTR_RARE));
    lower_body(l, &flat);
  }
  unflatten(l, &flat, (MlirBlock){0});
}

/* ---- The walk ---- */

static void lower_starts_late(Lowering *l, Op op) { set_scalar(l, result(op, 0), ir_bool(l->b, false)); }

static void lower_extract(Lowering *l, Op op) {
  set_scalar(l, result(op, 0), lanes_get(l, lanes_of(l, operand(op, 0)), 0));
}

static void lower_uniform(Lowering *l, Op op) { set_scalar(l, result(op, 0), scalar_of(l, operand(op, 0))); }

static void lower_param(Lowering *l, Op op) {
  set_scalar(l, result(op, 0), kernel_param(l, type_of(result(op, 0)), formula_attribute(l->b, op, "formula")));
}

static void lower_round(Lowering *l, Op op) { set_scalar(l, result(op, 0), kernel_argument(l, l->b->i32, "round")); }

static void lower_slice_start(Lowering *l, Op op) {
  set_scalar(l, result(op, 0), kernel_argument(l, l->b->i32, "slice-start"));
}

static void lower_constant(Lowering *l, Op op) {
  set_scalar(l, result(op, 0), ir_constant(l->b, type_of(result(op, 0)), attribute(op, "value")));
}

static void lower_limit(Lowering *l, Op op) {
  Val x = scalar_of(l, operand(op, 0)), low = scalar_of(l, operand(op, 1)), high = scalar_of(l, operand(op, 2));
  set_scalar(l, result(op, 0), ir_clamp(l->b, x, low, high));
}

static void lower_nothing(Lowering *l, Op op) { (void)l, (void)op; }

static const OpLowering shared_lowerings[] = {
    {"arith.constant", lower_constant},
    {"math.clampf", lower_limit},
    {"scf.for", lower_for},
    {"scf.if", lower_if},
    {"scf.yield", lower_nothing},
    {"tile.yield", lower_nothing},
    {"tile.param", lower_param},
    {"tile.round", lower_round},
    {"tile.slice_start", lower_slice_start},
    {"tile.starts_late", lower_starts_late},
    {"tile.uniform", lower_uniform},
    {"tile.extract", lower_extract},
    {"tile.tensor", lower_nothing},
    {"tile.view", lower_view},
    {"tile.load", lower_load},
    {"tile.prefetch", lower_nothing},
    {"tile.store", lower_store},
    {"tile.read", lower_read},
    {"tile.spread", lower_spread},
    {"tile.write", lower_shared_store},
    {"tile.transpose", lower_relabelling},
    {"tile.reshape", lower_relabelling},
    {"tile.deal", lower_relabelling},
    {"tile.map", lower_map},
    {"tile.iota", lower_iota},
    {"tile.bit", lower_bit},
    {"tile.element", lower_element},
    {"tile.reduce", lower_reduce},
    {"tile.scan", lower_scan},
    {"tile.count", lower_count},
    {"tile.cast", lower_cast},
    {"tile.gather", lower_gather},
    {"tile.strip", lower_strip},
    {"tile.scatter", lower_scatter},
    {"tile.accumulate", lower_accumulate},
    {"tile.swap", lower_swap},
    {"arith.cmpi", lower_comparison},
    {"arith.select", lower_select},
    {"arith.andi", lower_and},
    {"arith.extf", lower_extension},
    {"arith.divsi", lower_signed_division},
    {"arith.remsi", lower_signed_division},
    {"arith.divui", lower_unsigned_division},
    {"arith.remui", lower_unsigned_division},
    {0},
};

static const OpLowering *find_lowering(const OpLowering *table, const char *name) {
  while (table->name && strcmp(table->name, name) != 0)
    table++;
  return table->name ? table : NULL;
}

void lower_plain_op(Lowering *l, Op op) {
  const OpLowering *lowering = find_lowering(l->target->family->lowerings, op_name(op));
  lowering = lowering ? lowering : find_lowering(shared_lowerings, op_name(op));
  if (lowering)
    lowering->lower(l, op);
  else if (is_long_function(op))
    lower_long_function(l, op);
  else if (op_starts(op, "arith.") || op_starts(op, "math."))
    ir_clone(l->b, op, &l->values);
  else
    ir_fail(l->b, "%s has no lowering for %s", l->target->chip->name, op_name(op));
}

void lower_op(Lowering *l, Op op) {
  if (!is_wanted(l, op.ptr))
    return;
  if (l->before_op)
    l->before_op(l, op);
  lower_plain_op(l, op);
}

void lower_block(Lowering *l, MlirBlock block) {
  FOR_EACH_OP(op, block)
    lower_op(l, op);
}

static MlirAttribute function_type(Builder *b, const Type *arguments, int count) {
  return mlirTypeAttrGet(mlirLLVMFunctionTypeGet(mlirLLVMVoidTypeGet(b->context), count, arguments, false));
}

/* Gives the kernel's lines of the recipe. */
static const char *lower_kernel(Builder *b, const Target *target, Op kernel, const Map *written, Map *functions) {
  Lowering *l = NEW(b, Lowering, 1);
  *l = (Lowering){.b = b,
                  .target = target,
                  .schedule = kernel_schedule(b, kernel),
                  .written = written,
                  .functions = functions,
                  .accumulator_width = 1};
  ir_before(b, kernel);
  l->function = OP(b, "llvm.func", .regions = 1,
                   ATTRS({"sym_name", attribute(kernel, "sym_name")}, {"function_type", function_type(b, NULL, 0)},
                         {ATTR_FUNCTION_SCHEDULE, attribute(kernel, "schedule")}));
  ir_enter(b, ir_add_block(b, l->function, 0, NULL, 0));
  if (has(kernel, "written_bytes"))
    reserve_shared(l, int_attribute(kernel, "written_bytes"), 1); /* so writes start at offset 0 */
  target->family->lower_kernel(l, kernel);
  OP(b, "llvm.return");

  const char *recipe =
      ir_format(b, "kernel %s\n%sgrid %s; %s; %s\n", text_attribute(kernel, "sym_name"), l->launch,
                list_text(kernel, "grid", 0), list_text(kernel, "grid", 1), list_text(kernel, "grid", 2));
  if (has(kernel, "rounds"))
    recipe = ir_format(b, "%srounds %s\n", recipe, text_attribute(kernel, "rounds"));
  if (has(kernel, "slice"))
    recipe = ir_format(b, "%sslice %s\n", recipe, text_attribute(kernel, "slice"));
  Type *types = NEW(b, Type, l->param_count);
  for (int i = 0; i < l->param_count; i++) {
    types[i] = type_of(l->params[i].value);
    recipe = ir_format(b, "%sarg %s\n", recipe, l->params[i].line);
  }
  ir_set(l->function, "function_type", function_type(b, types, l->param_count));
  mlirOperationDestroy(kernel);
  return recipe;
}

static Map find_written(Builder *b, Op module) {
  Map written = {0};
  Ops ops = ir_find(b, module, NULL);
  for (const Op *op = ops.at; op < ops.at + ops.count; op++) {
    if (!op_is(*op, "tile.scatter") && !op_is(*op, "tile.store") && !op_is(*op, "tile.accumulate"))
      continue;
    Op target = definition(operand(*op, 0));
    MlirAttribute address = attribute(op_is(target, "tile.view") ? definition(operand(target, 0)) : target, "address");
    map_put(b, &written, address.ptr, address.ptr);
  }
  return written;
}

void tile_to_lanes(Builder *b, Op module) {
  const char *workspace = text_attribute(module, ATTR_WORKSPACE);
  const char *recipe = "attnc-recipe 1\n", **definitions = f_definitions(b, module);
  for (int i = 0; definitions[i]; i++)
    recipe = ir_format(b, "%sdefine d%d %s\n", recipe, i, definitions[i]);
  recipe = ir_format(b, "%sworkspace %s\n", recipe, workspace ? workspace : "0");
  Ops kernels = ir_find(b, module, "tile.kernel");
  Map written = find_written(b, module), functions = {0};
  for (int i = 0; i < kernels.count; i++)
    recipe = ir_format(b, "%s%s", recipe, lower_kernel(b, target_of(b, module), kernels.at[i], &written, &functions));
  ir_set(module, ATTR_RECIPE, attr_text(b, recipe));
}
