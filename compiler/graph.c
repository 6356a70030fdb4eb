/* Turns a problem into the attn dialect. No later stage looks at the problem again. */
#include "compiler/graph.h"

#include "compiler/compiler.h"
#include "compiler/ir/scalar.h"
#include "dialect/dialects.h"

static Type element_type(Builder *b, attnc_dtype dtype) {
  static const char *const names[] = {
      [ATTNC_BF16] = "bf16",
      [ATTNC_FP16] = "f16",
      [ATTNC_F32] = "f32",
      [ATTNC_FP8_E4M3FN] = "f8E4M3FN",
      [ATTNC_FP8_E4M3FNUZ] = "f8E4M3FNUZ",
      [ATTNC_I32] = "i32",
      [ATTNC_I64] = "i64",
      [ATTNC_BOOL] = "i8",
  };
  return ir_type(b, names[dtype]);
}

static Type tensor_type(Builder *b, const Problem *problem, const char *name) {
  const TensorSpec *spec = problem_tensor(problem, name);
  int64_t shape[ATTNC_MAX_RANK];
  for (int axis = 0; axis < spec->rank; axis++)
    shape[axis] = spec->axes[axis].extent ? mlirShapedTypeGetDynamicSize() : spec->axes[axis].size;
  return mlirRankedTensorTypeGet(spec->rank, shape, element_type(b, spec->dtype), (MlirAttribute){0});
}

static MlirAttribute aligned(Builder *b, const Problem *problem, const char *name) {
  return attr_flag(b, problem_tensor(problem, name)->is_matrix && !problem->unaligned);
}

static Val input(Builder *b, const Problem *problem, const char *name) {
  return VAL(b, "attn.input", tensor_type(b, problem, name),
             ATTRS({"name", attr_text(b, name)}, {"aligned", aligned(b, problem, name)}));
}

static void output(Builder *b, const Problem *problem, const char *name, Val value) {
  OP(b, "attn.output", IN(value), ATTRS({"name", attr_text(b, name)}, {"aligned", aligned(b, problem, name)}));
}

static void build_causal_mask(Builder *b, Op attention) {
  MlirBlock pair = ir_add_block(b, attention, 0, LIST(Type, b->i32, b->i32, b->i32, b->i32, b->i32, b->i32));
  Place outside = ir_at_end(b, pair);
  Val q_pos = ir_add(b, argument(pair, PAIR_Q_IDX), ir_sub(b, argument(pair, PAIR_KV_LEN), argument(pair, PAIR_Q_LEN)));
  OP(b, "attn.yield", IN(ir_compare(b, argument(pair, PAIR_KV_IDX), CMP_LE, q_pos)));
  b->place = outside;
}

static void build_attention(Builder *b, const Problem *problem) {
  Val q = input(b, problem, "q"), k = input(b, problem, "k"), v = input(b, problem, "v");
  Val scale = VAL(b, "attn.scalar", b->f32, ATTRS({"formula", attr_text(b, "scale")}));
  Op attention = OP(b, "attn.attention", IN(q, k, v, scale), .regions = 2,
                    OUT(tensor_type(b, problem, "out"), tensor_type(b, problem, "lse")),
                    ATTRS({"group", attr_i32(b, problem->heads / problem->kv_heads)},
                          {"rounding", attr_text(b, rounding_names[problem->rounding])}));
  if (problem->causal)
    build_causal_mask(b, attention);
  output(b, problem, "out", result(attention, 0));
  output(b, problem, "lse", result(attention, 1));
}

void build_graph(Builder *b, Op module, const void *data) {
  const CompileRequest *request = data;
  ir_set(module, "attn.target", attr_text(b, request->target));
  if (request->problem->size_class == SIZE_SHORT)
    ir_set(module, "attn.size_class", attr_text(b, "short"));
  if (request->schedule)
    ir_set(module, "attn.schedule", attr_text(b, request->schedule));
  ir_enter(b, ir_add_block(b, OP(b, "attn.graph", .regions = 1), 0, NULL, 0));
  build_attention(b, request->problem);
}
