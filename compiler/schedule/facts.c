#include "compiler/schedule/facts.h"

#include "compiler/algorithms/algorithms.h"
#include "compiler/algorithms/common/dropout.h"
#include "compiler/algorithms/common/key_rows.h"
#include "compiler/algorithms/forward/forward.h"
#include "compiler/algorithms/masks/blocks.h"
#include "compiler/algorithms/rows/rows.h"
#include "compiler/ir/derivative.h"
#include "compiler/ir/scalar.h"
#include "compiler/ir/weight.h"
#include "compiler/targets/target.h"
#include "dialect/dialects.h"
#include "dialect/gated_delta.h"

static void add(Builder *b, Facts *facts, const char *name, int64_t value) {
  if (facts->count == COUNT(facts->at))
    ir_fail(b, "there is no room for the fact '%s'", name);
  facts->at[facts->count++] = (Fact){name, value};
}

/* The bytes of all the elements whose reads follow from a value. */
static int bytes_read_after(Builder *b, Val value, Map *visited) {
  if (map_get(visited, value.ptr))
    return 0;
  map_value(b, visited, value, value);
  int bytes = op_is(definition(value), "attn.read") ? bytes_of(element_of(operand(definition(value), 0))) : 0;
  for (MlirOpOperand use = mlirValueGetFirstUse(value); use.ptr; use = mlirOpOperandGetNextUse(use))
    if (result_count(mlirOpOperandGetOwner(use)))
      bytes += bytes_read_after(b, result(mlirOpOperandGetOwner(use), 0), visited);
  return bytes;
}

static bool is_long(Builder *b, Op op, int region) {
  return has_region(op, region) && region_weight(b, body(op, region), &(Map){0}) > LONG_REGION;
}

static bool is_cached(Builder *b, Op op) {
  Val lengths = input_of(op, ROLE_KV_LENS);
  return has_pages(op) || has_input(op, ROLE_CACHE_ROWS) || has_input(op, ROLE_KEY_SLOTS) ||
         (lengths.ptr && !strcmp(tensor_name(b, lengths), "cache_seqlens"));
}

static void add_attention(Builder *b, Facts *facts, const Chip *chip, Op op) {
  enum { WEIGHT_OF_DROPOUT = 12 };
  Val q = operand(op, 0), k = operand(op, 1), v = operand(op, 2);
  bool has_span = has_region(op, SPAN_REGION), has_lists = has_region(op, MASK_REGION);
  bool is_scored = has_region(op, SCORE_REGION), has_byte_keys = is_quantised_type(element_of(k));
  int64_t begin = 0;
  bool is_windowed = has_span && (!ir_known(operand(terminator(op, SPAN_REGION), 0), &begin) || begin);
  int head = columns_of(v) > columns_of(k) ? columns_of(v) : columns_of(k);
  add(b, facts, "head", format_of(op) ? format_of(op)->head_dim : head);
  add(b, facts, "group", int_attribute(op, "group"));
  add(b, facts, "q_width", padded_width(columns_of(k)));
  add(b, facts, "v_width", padded_width(columns_of(v)));
  add(b, facts, "fused", is_row_op(definition(q)));
  add(b, facts, "dropout", has(op, "dropout"));
  const char *compute = has(op, "compute") ? text_attribute(op, "compute") : "";
  bool has_fp8_weights = *compute && multiplies_fp8(chip);
  add(b, facts, "compute", *compute != '\0');
  add(b, facts, "int8", !strcmp(compute, "int8"));
  add(b, facts, "mxfp4", !strcmp(compute, "mxfp4"));
  add(b, facts, "fp8", has_fp8_weights || (is_quantised_type(element_of(q)) && is_fp8_type(element_of(v))));
  add(b, facts, "fp8_cache", has_byte_keys && !is_quantised_type(element_of(q)));
  add(b, facts, "int8_inputs", is_int8_type(element_of(q)));
  add(b, facts, "e5m2_cache", mlirTypeIsAFloat8E5M2(element_of(k)));
  add(b, facts, "key_descales", count_key_descales(op));
  add(b, facts, "cached", is_cached(b, op));
  add(b, facts, "invariant", has(op, "batch_invariant"));
  add(b, facts, "latent", has(op, "v_in_k"));
  add(b, facts, "formatted", has(op, "k_format"));
  add(b, facts, "gathered", has(op, "key_run"));
  add(b, facts, "paged", has_pages(op) || has(op, "key_run"));
  add(b, facts, "uniform", !has_pages(op) && !has(op, "key_run") && !has_byte_keys && columns_of(k) == columns_of(v));
  add(b, facts, "span", has_span);
  add(b, facts, "lists", has_lists);
  add(b, facts, "masked", has_span || has_lists);
  add(b, facts, "windowed", is_windowed);
  add(b, facts, "scored", is_scored);
  Op yield = is_scored ? terminator(op, SCORE_REGION) : (Op){0};
  add(b, facts, "additive", yield.ptr && operand_count(yield) > 1 && ir_is_one(operand(yield, 1)));
  add(b, facts, "biased",
      is_scored ? bytes_read_after(b, argument(body(op, SCORE_REGION), PAIR_KV_IDX), &(Map){0}) : 0);
  add(b, facts, "plain",
      !*compute && !is_windowed && !is_scored && !has_lists && !has_byte_keys && !role_count(op, "roles"));
  int score_weight = is_scored ? region_weight(b, body(op, SCORE_REGION), &(Map){0}) : 0;
  add(b, facts, "extra_work", score_weight + (has_dropout(op) ? WEIGHT_OF_DROPOUT : 0));
  add(b, facts, "sparse", is_sparse(op));
  add(b, facts, "q_block", is_sparse(op) ? listed_block(op, QUERIES) & -listed_block(op, QUERIES) : 0);
  add(b, facts, "kv_block", is_sparse(op) ? listed_block(op, KEYS) & -listed_block(op, KEYS) : 0);
  add(b, facts, "full_blocks", has_full_blocks(op));
  add(b, facts, "mask_bits", has(op, "mask_bits"));
  add(b, facts, "packed", is_packed(op));
  add(b, facts, "lean",
      !*compute && !is_scored && !has_byte_keys && !has_dropout(op) && (!has_lists || can_scan_mask(b, op)));
  add(b, facts, "heavy", is_long(b, op, SCORE_REGION) || (is_long(b, op, MASK_REGION) && !has(op, "mask_bits")));
}

static void add_linear(Builder *b, Facts *facts, Op op) {
  add(b, facts, "head", columns_of(input_of(op, ROLE_K)));
  add(b, facts, "delta", !has(op, "no_delta"));
  add(b, facts, "channel_gates", has_channel_gates(op));
  add(b, facts, "fp16", mlirTypeIsAF16(element_of(input_of(op, ROLE_K))));
}

static void add_indexer(Builder *b, Facts *facts, Op op) {
  Val q = operand(op, 0);
  add(b, facts, "head", columns_of(q));
  add(b, facts, "group", rows_of(q));
  add(b, facts, "fp8", is_fp8_type(element_of(q)));
  add(b, facts, "paged", has_pages(op));
}

void set_hints(Builder *b, Op module, const SizeFacts *sizes) {
  const char *text = "";
  for (Hint hint = 0; hint < HINTS; hint++)
    if (sizes->hints[hint] != UNHINTED)
      text = ir_format(b, "%s%s%s=%d", text, *text ? " " : "", hint_names[hint], sizes->hints[hint]);
  if (*text)
    ir_set(module, ATTR_HINTS, attr_text(b, text));
}

static void add_hints(Builder *b, Facts *facts, const char *text) {
  Fact *hints = facts->at + facts->count;
  for (Hint hint = 0; hint < HINTS; hint++)
    add(b, facts, hint_names[hint], UNHINTED);
  for (char *rest = text ? ir_format(b, "%s", text) : NULL; rest;) {
    char *value = strsep(&rest, " ");
    const char *name = strsep(&value, "=");
    Hint hint = 0;
    while (hint < HINTS && strcmp(name, hint_names[hint]) != 0)
      hint++;
    if (hint == HINTS || !value || !parse_integer(value, &hints[hint].value))
      ir_fail(b, "'%s' is no hint with a number", name);
  }
}

Facts module_facts(Builder *b, Op module) {
  Facts facts = {0};
  const char *name = has(module, ATTR_SIZE_CLASS) ? text_attribute(module, ATTR_SIZE_CLASS) : "long";
  bool is_known = false;
  for (SizeClass size_class = 0; size_class < SIZE_CLASSES; size_class++) {
    bool is_it = !strcmp(name, size_class_names[size_class]);
    add(b, &facts, size_class_names[size_class], is_it);
    is_known |= is_it;
  }
  if (!is_known)
    ir_fail(b, "there is no size class '%s'", name);
  add_hints(b, &facts, text_attribute(module, ATTR_HINTS));
  return facts;
}

Facts facts_of(Builder *b, Op module, Op op) {
  Facts facts = module_facts(b, module);
  Val k = is_linear_op(op) ? input_of(op, ROLE_K) : operand(op, 1);
  add(b, &facts, "all", true);
  add(b, &facts, "rdna", target_of(b, module)->chip->rdna);
  bool has_odd_rows = is_linear_op(op) && columns_of(k) * bytes_of(element_of(k)) % ROW_ALIGNMENT;
  add(b, &facts, "aligned",
      (has(definition(k), "aligned") && !has_odd_rows) || has(op, "k_format") || has(op, "compute"));
  add(b, &facts, "deterministic", has(op, "deterministic"));
  if (is_linear_op(op))
    add_linear(b, &facts, op);
  else if (op_is(op, "attn.indexer"))
    add_indexer(b, &facts, op);
  else
    add_attention(b, &facts, target_of(b, module)->chip, op);
  return facts;
}

bool facts_meet(Builder *b, const Facts *facts, const char *conditions, const char *place) {
  bool are_met = true;
  for (Condition condition; next_condition(&conditions, facts->at, facts->count, &condition);) {
    if (!condition.fact)
      ir_fail_with(b, ATTNC_INVALID, "%s: there is no condition '%.*s'", place, condition.length, condition.word);
    are_met &= condition.holds;
  }
  return are_met;
}
