/* Turns a problem into the attn dialect. No later stage looks at the problem again. */
#include "compiler/graph/graph.h"

#include "compiler/driver/compiler.h"
#include "compiler/graph/expressions.h"
#include "compiler/ir/scalar.h"
#include "compiler/schedule/facts.h"
#include "lib/core/row_format.h"

Type graph_type(Builder *b, const Problem *problem, const char *name) {
  const TensorSpec *spec = problem_tensor(problem, name);
  int64_t shape[ATTNC_MAX_RANK];
  for (int axis = 0; axis < spec->rank; axis++)
    shape[axis] = spec->axes[axis].extent || spec->axes[axis].size == ANY_SIZE ? mlirShapedTypeGetDynamicSize()
                                                                               : spec->axes[axis].size;
  return mlirRankedTensorTypeGet(spec->rank, shape, dtype_type(b, spec->dtype), (MlirAttribute){0});
}

static MlirAttribute aligned(Builder *b, const Problem *problem, const char *name) {
  return attr_flag(b, problem_tensor(problem, name)->is_matrix && !problem->unaligned);
}

Val graph_input(Builder *b, const Problem *problem, const char *name) {
  return VAL(b, "attn.input", graph_type(b, problem, name),
             ATTRS({"name", attr_text(b, name)}, {"aligned", aligned(b, problem, name)}));
}

Val graph_scalar(Builder *b, Type type, const char *formula) {
  return VAL(b, "attn.scalar", type, ATTRS({"formula", attr_text(b, formula)}));
}

void graph_output(Builder *b, const Problem *problem, const char *name, Val value) {
  OP(b, "attn.output", IN(value), ATTRS({"name", attr_text(b, name)}, {"aligned", aligned(b, problem, name)}));
}

const TensorRole sequence_roles[] = {
    {"cu_seqlens_q", ROLE_Q_OFFSETS},
    {"cu_seqlens_k", ROLE_KV_OFFSETS},
    {"seqlens_q", ROLE_Q_LENS},
    {"seqlens_k", ROLE_KV_LENS},
    {"cache_seqlens", ROLE_KV_LENS},
    {"cache_batch_idx", ROLE_CACHE_ROWS},
    {"block_table", ROLE_BLOCK_TABLE},
    {"kv_indptr", ROLE_PAGE_OFFSETS},
    {"kv_page_indices", ROLE_PAGE_LIST},
    {"kv_last_page_lens", ROLE_LAST_PAGE_LENS},
    {"slots", ROLE_SLOTS},
    {0},
};

void add_roles(Builder *b, const Problem *problem, Op op, const TensorRole *roles) {
  Place outside = ir_before(b, op);
  for (const TensorRole *role = roles; role->tensor; role++)
    if (built_in_tensor(problem, role->tensor))
      ir_add_input(b, op, role->role, graph_input(b, problem, role->tensor));
  b->place = outside;
}

void describe_keys(Builder *b, const Problem *problem, Op op) {
  if (problem->v_in_k)
    ir_set(op, "v_in_k", attr_flag(b, true));
  if (problem->k_format)
    ir_set(op, "k_format", attr_text(b, k_format_names[problem->k_format]));
}

/* Hints say which size does most of the work, but a packed batch over a cache may hold anything. */
static const char *tile_sizes(const Problem *problem) {
  enum { FULL_TILE = 64 }; /* with more heads than this, one token fills the largest tile of latent attention */
  if (problem->backward || problem->q_block_size || problem->compute)
    return NULL;
  if (problem->key_run || (problem->v_in_k && problem->heads / problem->kv_heads > FULL_TILE))
    return "small";
  if (problem->size_class == SIZE_DECODE)
    return problem->has_cache && built_in_tensor(problem, "cu_seqlens_q") ? "small,large" : "small";
  return problem->has_cache || problem->batch_invariant || problem->v_in_k ? "large,small" : NULL;
}

static void add_listed_blocks(Builder *b, const Problem *problem, Op attention) {
  static const TensorRole roles[] = {{"kv_block_indices", ROLE_LISTED_BLOCKS}, {"kv_block_counts", ROLE_LIST_LENS},
                                     {"full_block_indices", ROLE_FULL_BLOCKS}, {"full_block_counts", ROLE_FULL_LENS},
                                     {"kv_block_lens", ROLE_BLOCK_LENS},       {0}};
  add_roles(b, problem, attention, roles);
  ir_set(attention, "q_block", attr_i32(b, problem->q_block_size));
  ir_set(attention, "kv_block", attr_i32(b, problem->kv_block_size));
  if (problem->mask_bits)
    ir_set(attention, "mask_bits", attr_flag(b, true));
}

static void build_attention(Builder *b, const Problem *problem) {
  static const TensorRole other_roles[] = {
      {"sinks", ROLE_SINKS},
      {"dropout_state", ROLE_DROPOUT_STATE},
      {"out_descale", ROLE_OUT_DESCALE},
      {"cu_blocks_q", ROLE_Q_BLOCK_OFFSETS},
      {"cu_blocks_k", ROLE_KV_BLOCK_OFFSETS},
      {"q_rope", ROLE_Q_ROPE},
      {"key_indices", ROLE_KEY_INDICES},
      {"key_slots", ROLE_KEY_SLOTS},
      {"key_counts", ROLE_KEY_COUNTS},
      {"extra_k", ROLE_EXTRA_K},
      {"extra_key_slots", ROLE_EXTRA_SLOTS},
      {"extra_key_counts", ROLE_EXTRA_COUNTS},
      {0},
  };
  Factors factors = build_factors(b, problem);
  Val q = descaled(b, problem, factors.q, 'q'), k = descaled(b, problem, factors.k, 'k');
  Val v = problem->v_in_k ? k : descaled(b, problem, factors.v, 'v');
  Val scale = graph_scalar(b, b->f32, "scale");
  Op attention = OP(b, "attn.attention", IN(q, k, v, scale), .regions = 3,
                    OUT(graph_type(b, problem, "out"), graph_type(b, problem, "lse")),
                    ATTRS({"group", attr_i32(b, problem->heads / problem->kv_heads)},
                          {"rounding", attr_text(b, rounding_names[problem->rounding])},
                          {"batch_invariant", attr_flag(b, problem->batch_invariant)}));
  describe_keys(b, problem, attention);
  if (problem->compute)
    ir_set(attention, "compute", attr_text(b, compute_names[problem->compute]));
  if (problem->key_run)
    ir_set(attention, "key_run", attr_i32(b, problem->key_run));
  if (tile_sizes(problem))
    ir_set(attention, "tiles", attr_text(b, tile_sizes(problem)));
  add_roles(b, problem, attention, sequence_roles);
  add_roles(b, problem, attention, other_roles);
  if (problem->q_block_size)
    add_listed_blocks(b, problem, attention);
  if (built_in_scalar(problem, "reuse_block_lists"))
    ir_set(attention, "reuse_lists", attr_text(b, "reuse_block_lists"));
  build_expressions(b, problem, attention);
  build_dropout(b, problem, attention);
  Val out = build_gate(b, problem, result(attention, 0));
  graph_output(b, problem, "out", out);
  if (built_in_tensor(problem, "out_residual"))
    graph_output(b, problem, "out_residual", VAL(b, "attn.residual", graph_type(b, problem, "out_residual"), IN(out)));
  graph_output(b, problem, "lse", result(attention, 1));
  if (problem->backward)
    build_gradients(b, problem);
}

void build_graph(Builder *b, Op module, const void *data) {
  const CompileRequest *request = data;
  ir_set(module, ATTR_TARGET, attr_text(b, request->target));
  if (request->problem->size_class != SIZE_LONG)
    ir_set(module, ATTR_SIZE_CLASS, attr_text(b, size_class_names[request->problem->size_class]));
  set_hints(b, module, &request->problem->sizes);
  if (request->schedule && *request->schedule)
    ir_set(module, ATTR_SCHEDULE_CHANGES, attr_text(b, request->schedule));
  if (built_in_scalar(request->problem, "only_block_lists"))
    ir_set(module, ATTR_ONLY_LISTS, attr_text(b, "only_block_lists"));
  ir_enter(b, ir_add_block(b, OP(b, "attn.graph", .regions = 1), 0, NULL, 0));
  static void (*const builders[])(Builder *, const Problem *) = {
      [ATTNC_OP_ATTENTION] = build_attention,           [ATTNC_OP_MERGE] = build_merge_graph,
      [ATTNC_OP_QUANTISE] = build_quantise_graph,       [ATTNC_OP_APPEND] = build_append_graph,
      [ATTNC_OP_GATED_DELTA] = build_gated_delta_graph, [ATTNC_OP_GATED_DELTA_SCAN] = build_gated_delta_graph,
      [ATTNC_OP_INDEXER] = build_indexer_graph,         [ATTNC_OP_CAUSAL_CONV] = build_causal_conv_graph,
      [ATTNC_OP_GATED_NORM] = build_gated_norm_graph,
  };
  builders[request->problem->op](b, request->problem);
}
