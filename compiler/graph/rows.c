/* The row-wise nodes of a problem's graph. */
#include "compiler/graph/graph.h"

#include "compiler/ir/scalar.h"
#include "dialect/rows.h"
#include "lib/ops/descales.h"

typedef struct {
  Builder *b;
  const Problem *problem;
} Graph;

/* Null if the problem has no such tensor. */
static Val input(const Graph *g, const char *name) {
  return built_in_tensor(g->problem, name) ? graph_input(g->b, g->problem, name) : (Val){0};
}

/* `side` is q, k or v. */
static Val side_input(const Graph *g, const char *suffix, char side) {
  return input(g, ir_format(g->b, "%c%s", side, suffix));
}

static Type with_columns(Builder *b, Val rows, int columns, Type element) {
  int64_t *shape = NEW(b, int64_t, rank_of(rows));
  for (int axis = 0; axis < rank_of(rows); axis++)
    shape[axis] = axis + 1 < rank_of(rows) ? mlirShapedTypeGetDimSize(type_of(rows), axis) : columns;
  return mlirRankedTensorTypeGet(rank_of(rows), shape, element, (MlirAttribute){0});
}

static Type with_element(Builder *b, Val rows, Type element) {
  return with_columns(b, rows, columns_of(rows), element);
}

static Val token_factors(Builder *b, Val rows, Val epsilon) {
  return VAL(b, "attn.token_factors", with_columns(b, rows, 1, b->f32), IN(rows, epsilon));
}

static Val place(const Graph *g, Val rows, const char *offsets_name) {
  Val offsets = input(g, offsets_name);
  return offsets.ptr ? VAL(g->b, "attn.place", type_of(rows), IN(rows, offsets)) : rows;
}

static Val normalise(const Graph *g, Val rows, char side) {
  Builder *b = g->b;
  Val in[6] = {rows, side_input(g, "_norm_weight", side)};
  if (!in[1].ptr)
    return rows;
  in[2] = graph_scalar(b, b->f32, "norm_eps");
  in[3] = graph_scalar(b, b->f32, "norm_offset");
  in[4] = rank_of(in[1]) == 2 ? token_factors(b, before_row_ops(rows), in[2]) : side_input(g, "_prefix_weight", side);
  if (in[4].ptr && rank_of(in[1]) == 1)
    in[5] = graph_scalar(b, b->i32, "norm_prefix");
  return VAL(b, "attn.rms_norm", type_of(rows), .in = in, .in_count = in[5].ptr ? 6 : in[4].ptr ? 5 : 4);
}

static Val rotate(const Graph *g, Val rows, char side) {
  if (!g->problem->rotary)
    return rows;
  Val cos = input(g, "rotary_cos"), sin = input(g, "rotary_sin"), positions = side_input(g, "_positions", side);
  return VAL(g->b, "attn.rotary", type_of(rows), .in = (Val[]){rows, cos, sin, positions},
             .in_count = positions.ptr ? 4 : 3,
             ATTRS({"interleaved", attr_flag(g->b, g->problem->rotary == ATTNC_ROTARY_INTERLEAVED)}));
}

static Val embed(const Graph *g, Val rows, char side) { return rotate(g, normalise(g, rows, side), side); }

static Val cast(Builder *b, Val rows, Type element) {
  return same_type(element, element_of(rows)) ? rows : VAL(b, "attn.cast", with_element(b, rows, element), IN(rows));
}

static Val quantise(Builder *b, Val rows, Type fp8, Val descale, int group, bool per_page) {
  return VAL(b, "attn.quantise", with_element(b, rows, fp8), IN(rows, descale),
             ATTRS({"group", attr_i32(b, group)}, {"per_page", attr_flag(b, per_page)}));
}

static Type element_named(const Graph *g, const char *name) {
  return mlirShapedTypeGetElementType(graph_type(g->b, g->problem, name));
}

/* ---- Append ---- */

static Val for_cache(const Graph *g, Val rows, char side) {
  if (built_in_tensor(g->problem, ir_format(g->b, "%c_token_descale", side))) /* which the append finds */
    return rows;
  Type element = element_named(g, (char[]){side, '\0'});
  Val per_page = side_input(g, "_page_descale", side),
      descale = per_page.ptr ? per_page : side_input(g, "_descale", side);
  return descale.ptr ? quantise(g->b, rows, element, descale, 1, per_page.ptr) : cast(g->b, rows, element);
}

static Op append(const Graph *g) {
  static const TensorRole found_descales[] = {
      {"k_token_descale", ROLE_K_TOKEN_DESCALE}, {"v_token_descale", ROLE_V_TOKEN_DESCALE}, {0}};
  Builder *b = g->b;
  const Problem *problem = g->problem;
  Val new_k = problem->k_format ? input(g, "k_new") : for_cache(g, embed(g, input(g, "k_new"), 'k'), 'k');
  Val new_v = problem->v_in_k ? new_k : for_cache(g, input(g, "v_new"), 'v');
  Val k = input(g, "k"), v = problem->v_in_k ? k : input(g, "v");
  Op op = OP(b, "attn.append", IN(new_k, k, new_v, v), OUT(type_of(k), type_of(v)),
             ATTRS({"aligned", attribute(definition(k), "aligned")}));
  describe_keys(b, problem, op);
  add_roles(b, problem, op, sequence_roles);
  add_roles(b, problem, op, found_descales);
  graph_output(b, problem, "k", result(op, 0));
  if (!problem->v_in_k)
    graph_output(b, problem, "v", result(op, 1));
  return op;
}

void build_append_graph(Builder *b, const Problem *problem) { append(&(Graph){b, problem}); }

/* ---- Around attention ---- */

static Val narrow(const Graph *g, Val rows) {
  return mlirTypeIsAF32(element_of(rows)) ? cast(g->b, rows, dtype_type(g->b, g->problem->narrow_dtype)) : rows;
}

Factors build_factors(Builder *b, const Problem *problem) {
  Graph g = {b, problem};
  Factors factors = {narrow(&g, embed(&g, input(&g, "q"), 'q'))};
  if (built_in_tensor(problem, "k_new")) {
    Op caches = append(&g);
    return (Factors){factors.q, result(caches, 0), result(caches, 1)};
  }
  factors.k = input(&g, "k");
  if (problem->has_cache || problem->v_in_k) /* its keys are stored with their row ops done */
    return (Factors){factors.q, factors.k, input(&g, "v")};
  if (built_in_tensor(problem, "k_prefix_weight") || (problem->rotary && !built_in_tensor(problem, "k_positions")))
    factors.k = place(&g, factors.k, "cu_seqlens_k");
  factors.k = narrow(&g, embed(&g, factors.k, 'k'));
  factors.v = narrow(&g, input(&g, "v"));
  return factors;
}

Val descaled(Builder *b, const Problem *problem, Val factor, char side) {
  DescaleKind kind;
  const TensorSpec *descale = descale_of(problem, side, &kind);
  if (!descale)
    return factor;
  Type real = with_element(b, factor, b->f32);
  int block = side == 'q' ? problem->q_descale_block : problem->kv_descale_block;
  return VAL(b, "attn.descale", real, IN(factor, graph_input(b, problem, descale->name)),
             ATTRS({"per_page", attr_flag(b, kind == PER_PAGE)}, {"per_token", attr_flag(b, kind == PER_TOKEN)},
                   {"per_block", kind == PER_BLOCK ? attr_i32(b, block) : (MlirAttribute){0}}));
}

Val build_gate(Builder *b, const Problem *problem, Val out) {
  Val gate = input(&(Graph){b, problem}, "out_gate");
  return gate.ptr ? VAL(b, "attn.gate", type_of(out), IN(out, gate)) : out;
}

/* ---- Ops of their own ---- */

void build_merge_graph(Builder *b, const Problem *problem) {
  Val parts[4];
  int count = 0;
  for (int i = 0; i < problem->tensor_count; i++)
    if (!problem->tensors[i].is_output)
      parts[count++] = graph_input(b, problem, problem->tensors[i].name);
  Op merge = OP(b, "attn.merge", .in = parts, .in_count = count,
                OUT(graph_type(b, problem, "out"), graph_type(b, problem, "lse")),
                ATTRS({"rounding", attr_text(b, rounding_names[problem->rounding])}));
  graph_output(b, problem, "out", result(merge, 0));
  graph_output(b, problem, "lse", result(merge, 1));
}

void build_quantise_graph(Builder *b, const Problem *problem) {
  Graph g = {b, problem};
  int group = problem->heads / problem->kv_heads;
  Type fp8 = element_named(&g, "out");
  Val rows = input(&g, "x"), descale = input(&g, "fixed_descale");
  rows = place(&g, rows, "cu_seqlens_q");
  if (!descale.ptr) {
    descale = VAL(b, "attn.find_descale", graph_type(b, problem, "descale"), IN(rows),
                  ATTRS({"group", attr_i32(b, group)}, {"fp8", mlirTypeAttrGet(fp8)}));
    graph_output(b, problem, "descale", descale);
  }
  graph_output(b, problem, "out", quantise(b, rows, fp8, descale, group, false));
}

/* Only the result is rounded. */
void build_gated_norm_graph(Builder *b, const Problem *problem) {
  Graph g = {b, problem};
  Val rows = cast(b, input(&g, "x"), b->f32), weight = input(&g, "weight"), gate = input(&g, "gate");
  Val epsilon = graph_scalar(b, b->f32, "norm_eps"), offset = graph_scalar(b, b->f32, "norm_offset");
  rows = VAL(b, "attn.rms_norm", type_of(rows), IN(rows, weight, epsilon, offset));
  rows = VAL(b, "attn.gate", type_of(rows), IN(rows, gate),
             ATTRS({"activation", attr_text(b, activation_names[problem->activation])}));
  graph_output(b, problem, "out", cast(b, rows, element_named(&g, "out")));
}
