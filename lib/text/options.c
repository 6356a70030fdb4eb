#include "lib/text/options.h"

#include "lib/core/dtype.h"
#include "lib/core/error.h"
#include "lib/core/row_format.h"
#include "lib/text/expr.h"

#include <errno.h>
#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static void *field(attnc_options *options, const OptionSpec *spec) { return (char *)&options->problem + spec->offset; }

static attnc_status refuse(const OptionSpec *spec, const char *value, const char *accepted, attnc_error *error) {
  return fail(error, ATTNC_INVALID, "%s is '%.200s', but must be %s", spec->key, value, accepted);
}

static attnc_status read_integer(const OptionSpec *spec, const char *value, int64_t least, int64_t most,
                                 int64_t *number, attnc_error *error) {
  if (parse_integer(value, number) && *number >= least && *number <= most)
    return ATTNC_OK;
  char accepted[80];
  snprintf(accepted, sizeof accepted, "a whole number from %" PRId64 " to %" PRId64, least, most);
  return refuse(spec, value, accepted, error);
}

static attnc_status read_dtype(const OptionSpec *spec, const char *value, attnc_dtype *dtype, attnc_error *error) {
  attnc_dtype named = dtype_from_name(value);
  if (!named)
    return fail(error, ATTNC_INVALID, "%s: '%.200s' is not a type; the types are %s", spec->key, value,
                dtype_choices(ALL_DTYPES).text);
  *dtype = named;
  return ATTNC_OK;
}

static attnc_status read_count(const OptionSpec *spec, const char *value, int least, int32_t *count,
                               attnc_error *error) {
  int64_t number;
  TRY(read_integer(spec, value, least, MAX_EXTENT, &number, error));
  *count = (int32_t)number;
  return ATTNC_OK;
}

static attnc_status set_count(attnc_options *options, const OptionSpec *spec, const char *value, attnc_error *error) {
  return read_count(spec, value, 1, field(options, spec), error);
}

static attnc_status set_size(attnc_options *options, const OptionSpec *spec, const char *value, attnc_error *error) {
  int64_t size;
  TRY(read_integer(spec, value, 0, MAX_EXTENT, &size, error));
  *(int64_t *)field(options, spec) = size;
  return ATTNC_OK;
}

static attnc_status set_bits(attnc_options *options, const OptionSpec *spec, const char *value, attnc_error *error) {
  char *end;
  errno = 0;
  uint64_t bits = strtoull(value, &end, 10);
  if (end == value || end[strspn(end, " \t")] || errno || strchr(value, '-'))
    return refuse(spec, value, "a whole number from 0 to 2^64 - 1", error);
  *(uint64_t *)field(options, spec) = bits;
  return ATTNC_OK;
}

static attnc_status set_real(attnc_options *options, const OptionSpec *spec, const char *value, attnc_error *error) {
  double real;
  if (!parse_real(value, &real) || !isfinite(real))
    return refuse(spec, value, "a finite number, such as 0.125", error);
  *(double *)field(options, spec) = real;
  return ATTNC_OK;
}

static attnc_status set_switch(attnc_options *options, const OptionSpec *spec, const char *value, attnc_error *error) {
  static const char *const off_and_on[] = {"false", "true", "no", "yes", "off", "on", "0", "1"};
  for (size_t i = 0; i < COUNT_OF(off_and_on); i++)
    if (same_word(value, off_and_on[i])) {
      *(int32_t *)field(options, spec) = (int32_t)i % 2;
      return ATTNC_OK;
    }
  return refuse(spec, value, "true or false", error);
}

static attnc_status set_word(attnc_options *options, const OptionSpec *spec, const char *value, attnc_error *error) {
  Choices choices = {0};
  for (int32_t i = 0; spec->words[i]; i++) {
    if (same_word(value, spec->words[i])) {
      *(int32_t *)field(options, spec) = i;
      return ATTNC_OK;
    }
    choices_add(&choices, spec->words[i]);
  }
  return refuse(spec, value, choices.text, error);
}

static attnc_status set_op(attnc_options *options, const OptionSpec *spec, const char *value, attnc_error *error) {
  return set_word(options, spec, same_word(value, "quantize") ? op_names[ATTNC_OP_QUANTISE] : value, error);
}

static attnc_status set_dtype(attnc_options *options, const OptionSpec *spec, const char *value, attnc_error *error) {
  return read_dtype(spec, value, field(options, spec), error);
}

static attnc_status set_scale(attnc_options *options, const OptionSpec *spec, const char *value, attnc_error *error) {
  TRY(set_real(options, spec, value, error));
  options->problem.has_scale = true;
  return ATTNC_OK;
}

static attnc_status set_window(attnc_options *options, const OptionSpec *spec, const char *value, attnc_error *error) {
  char copy[MAX_NAME], *rest = copy;
  bool fits = snprintf(copy, sizeof copy, "%s", value) < (int)sizeof copy;
  int64_t sides[2];
  for (int i = 0; i < 2; i++) {
    const char *side = text_cut(&rest, ',');
    if (!fits || !side || (i && rest) || !parse_integer(side, &sides[i]) || sides[i] < -1 || sides[i] > INT32_MAX)
      return refuse(spec, value, "LEFT,RIGHT, each a count of keys or -1 for no bound, such as 127,0", error);
  }
  options->problem.has_window = true;
  options->problem.window_left = (int32_t)sides[0];
  options->problem.window_right = (int32_t)sides[1];
  return ATTNC_OK;
}

static attnc_status set_tokens(attnc_options *options, const OptionSpec *spec, const char *value, attnc_error *error) {
  return read_count(spec, value, 0, field(options, spec), error);
}

static attnc_status copy_expression(const OptionSpec *spec, const char *value, char source[MAX_EXPRESSION],
                                    attnc_error *error) {
  if (strlen(value) >= MAX_EXPRESSION)
    return fail(error, ATTNC_INVALID, "%s is longer than %d characters", spec->key, MAX_EXPRESSION - 1);
  Expr *expr;
  TRY(expr_parse_with_lets(spec->key, value, &expr, error));
  free(expr);
  memmove(source, value, strlen(value) + 1);
  return ATTNC_OK;
}

static attnc_status set_expression(attnc_options *options, const OptionSpec *spec, const char *value,
                                   attnc_error *error) {
  char *source = spec->offset == offsetof(attnc_problem, score) ? options->score : options->mask;
  TRY(copy_expression(spec, value, source, error));
  *(const char **)field(options, spec) = source;
  return ATTNC_OK;
}

static attnc_status set_fill(attnc_options *options, const OptionSpec *spec, const char *value, attnc_error *error) {
  char name[MAX_NAME];
  int length = (int)strcspn(value, ": \t"), index = 0;
  const char *colon = value + length + strspn(value + length, " \t");
  if (!length || length >= MAX_NAME || *colon != ':')
    return refuse(spec, value, "NAME:EXPR, such as key_mask: i1 < 40", error);
  snprintf(name, sizeof name, "%.*s", length, value);
  while (index < options->fill_count && !same_word(options->fills[index].name, name))
    index++;
  if (index == MAX_FILLS)
    return fail(error, ATTNC_INVALID, "a problem takes at most %d fills", MAX_FILLS);
  TRY(copy_expression(spec, colon + 1, options->fills[index].source, error));
  memcpy(options->fills[index].name, name, sizeof name);
  options->fill_count += index == options->fill_count;
  return ATTNC_OK;
}

static attnc_status set_lengths(attnc_options *options, const OptionSpec *spec, const char *value, attnc_error *error) {
  (void)spec;
  return lengths_parse(value, &options->lengths, error);
}

static attnc_status set_kept_blocks(attnc_options *options, const OptionSpec *spec, const char *value,
                                    attnc_error *error) {
  double share;
  if (!parse_real(value, &share) || !(share >= 0 && share <= 1))
    return refuse(spec, value, "a number from 0 to 1, such as 0.1", error);
  options->kept_blocks = share;
  return ATTNC_OK;
}

static attnc_status set_pad_slot(attnc_options *options, const OptionSpec *spec, const char *value,
                                 attnc_error *error) {
  int64_t slot;
  TRY(read_integer(spec, value, INT32_MIN, INT32_MAX, &slot, error));
  options->problem.has_pad_slot = true;
  options->problem.pad_slot = (int32_t)slot;
  return ATTNC_OK;
}

/* The caller's own tensors have no usual type or rank, so they need all three parts. */
static attnc_status set_operand(attnc_options *options, const OptionSpec *spec, const char *value, attnc_error *error) {
  bool is_own = !strcmp(spec->key, "tensor");
  char copy[2 * MAX_NAME], *rest = copy;
  bool fits = snprintf(copy, sizeof copy, "%s", value) < (int)sizeof copy;
  const char *name = text_cut(&rest, ':'), *type = text_cut(&rest, ':'), *rank_text = text_cut(&rest, ':');
  int64_t rank = 0;
  if (!fits || !*name || rest || (rank_text ? !parse_integer(rank_text, &rank) : is_own) || rank < 0 ||
      rank > ATTNC_MAX_RANK)
    return refuse(spec, value,
                  is_own ? "NAME:TYPE:RANK, such as doc:i32:2" : "NAME, NAME:TYPE or NAME:TYPE:RANK, such as out:f32",
                  error);
  attnc_operand operand = {
      .kind = is_own ? ATTNC_OPERAND_TENSOR : ATTNC_OPERAND_BUILT_IN, .name = name, .rank = (int32_t)rank};
  if (type)
    TRY(read_dtype(spec, type, &operand.dtype, error));
  return options_set_operand(options, operand, error);
}

static attnc_status set_scalar(attnc_options *options, const OptionSpec *spec, const char *value, attnc_error *error) {
  char copy[3 * MAX_NAME], *number = copy;
  bool fits = snprintf(copy, sizeof copy, "%s", value) < (int)sizeof copy;
  char *rest = text_cut(&number, '=');
  attnc_operand operand = {.kind = ATTNC_OPERAND_SCALAR, .name = text_cut(&rest, ':')};
  if (!fits || !*operand.name || (number && !parse_real(text_trim(number), &operand.value)))
    return refuse(spec, value, "NAME[:TYPE][=VALUE], such as gain=0.5 or prefix:i32=77", error);
  if (rest)
    TRY(read_dtype(spec, text_trim(rest), &operand.dtype, error));
  return options_set_operand(options, operand, error);
}

#define FIELD(name) offsetof(attnc_problem, name)

const OptionSpec option_table[] = {
    {"op", "OP",
     "what to compute: attention (default), gated-delta, gated-delta-scan, causal-conv, gated-norm, indexer, merge, "
     "quantise or append",
     set_op, FIELD(op), op_names},
    {"dtype", "TYPE", "type of q, k, v and out: bf16 (default), fp16, or fp8 with a bf16 out", set_dtype, FIELD(dtype)},
    {"operand", "NAME[:TYPE[:RANK]]", "give one tensor a type of its own, as in out:f32, or turn an optional one on",
     set_operand, .repeats = true},
    {"heads", "N", "query heads (default: kv-heads, or 1)", set_count, FIELD(heads)},
    {"kv-heads", "N", "key and value heads, a divisor of heads (default: heads)", set_count, FIELD(kv_heads)},
    {"head-dim", "N", "size of a query or key head, from 1 to 512", set_count, FIELD(head_dim)},
    {"v-head-dim", "N", "size of a value head (default: head-dim)", set_count, FIELD(v_head_dim)},
    {"causal", NULL, "hide later keys, with the last query seeing the last key", set_switch, FIELD(causal)},
    {"scale", "X", "factor of the scores (default: 1 / sqrt(head-dim))", set_scale, FIELD(scale)},
    {"window", "LEFT,RIGHT", "see only this many keys before and after the query's own; -1 is no bound", set_window,
     FIELD(has_window)},
    {"sink-tokens", "N", "keep the first N keys visible to the left of the window", set_tokens, FIELD(sink_tokens)},
    {"softcap", "X", "turn scores into X tanh(score / X)", set_real, FIELD(softcap)},
    {"score", "EXPR", "a pair's new score, as in 'score + table[h, q_pos - kv_idx]'", set_expression, FIELD(score)},
    {"mask", "EXPR", "whether a query sees a key, as in 'kv_idx <= q_pos || kv_idx < 16'", set_expression, FIELD(mask)},
    {"tensor", "NAME:TYPE:RANK", "declare a tensor of your own for expressions", set_operand, .repeats = true},
    {"scalar", "NAME[:TYPE][=VALUE]", "declare a number for expressions: f32 (default) or i32, and 0 unless given",
     set_scalar, .repeats = true},
    {"fill", "NAME:EXPR", "for the command, make a tensor from its indices i0, i1 and so on, in place of random data",
     set_fill, .repeats = true},
    {"q-block-size", "N", "see only the blocks in kv_block_indices, with a list for each N queries (default: 128)",
     set_count, FIELD(q_block_size)},
    {"kv-block-size", "N", "the keys of a listed block (default: q-block-size)", set_count, FIELD(kv_block_size)},
    {"mask-bits", NULL, "with full_block_indices, first store the mask as a bit for each pair", set_switch,
     FIELD(mask_bits)},
    {"kept-blocks", "X", "for the command, the share of the blocks that random lists keep (default: 0.25)",
     set_kept_blocks},
    {"q-descale-block", "N", "the queries that share each element of q_block_descale", set_count,
     FIELD(q_descale_block)},
    {"kv-descale-block", "N", "the keys that share each element of k_block_descale and v_block_descale", set_count,
     FIELD(kv_descale_block)},
    {"qk-rmsnorm", NULL, "normalise q and k by their root mean square, with a weight for each column", set_switch,
     FIELD(qk_rmsnorm)},
    {"norm-across-heads", NULL, "one norm spans all the heads of a token, and has a weight for each head and column",
     set_switch, FIELD(norm_across_heads)},
    {"norm-prefix", "N", "give the first N tokens, such as the text before an image, norm weights of their own",
     set_tokens, FIELD(norm_prefix)},
    {"norm-eps", "X", "is added to the mean square (default: 1e-6)", set_real, FIELD(norm_eps)},
    {"norm-offset", "X", "is added to each norm weight: 1 for weights centred on zero", set_real, FIELD(norm_offset)},
    {"rotary", "PAIRS", "rotary embedding of q and k: none (default), halves or interleaved", set_word, FIELD(rotary),
     rotary_names},
    {"rotary-dim", "N", "the columns that rotary turns (default: head-dim)", set_count, FIELD(rotary_dim)},
    {"out-gate", NULL, "multiply the output by the sigmoid of a gate", set_switch, FIELD(out_gate)},
    {"parts", "N", "merge N parts along one axis, and not two tensors; a plan takes any number", set_count,
     FIELD(parts)},
    {"backward", NULL, "compute the gradients from dout, and for attention from its out and lse", set_switch,
     FIELD(backward)},
    {"deterministic", NULL, "make gradients that have the same bits on every run", set_switch, FIELD(deterministic)},
    {"batch-invariant", NULL, "give a request the same bits in any batch, cache or chunks", set_switch,
     FIELD(batch_invariant)},
    {"delta-from", "SOURCE", "auto (default), out (inexact without out_residual), or inputs (slower)", set_word,
     FIELD(delta_from), delta_source_names},
    {"dropout", "X", "the share of the softmax's weights to drop, from 0 (default) to 1", set_real, FIELD(dropout)},
    {"dropout-seed", "N", "picks dropout's pattern (default: 0)", set_bits, FIELD(dropout_seed)},
    {"dropout-offset", "N", "picks one of the seed's patterns (default: 0)", set_bits, FIELD(dropout_offset)},
    {"round", "MODE", "how f32 becomes bf16: nearest-even (default), nearest-away or truncate", set_word,
     FIELD(rounding), rounding_names},
    {"compute", "TYPE", "quantise inside attention, for speed: fp8, int8 or mxfp4 (default: native)", set_word,
     FIELD(compute), compute_names},
    {"unaligned", NULL, "a slower plan for rows that do not start at multiples of 16 bytes", set_switch,
     FIELD(unaligned)},
    {"batch", "N", "batch size; to a plan it is only a hint", set_size, FIELD(batch)},
    {"seq-q", "N", "query length; to a plan it is only a hint", set_size, FIELD(seq_q)},
    {"page-size", "N", "make k and v a paged cache; to a plan the size is only a hint", set_count, FIELD(page_size)},
    {"v-in-k", NULL, "there is no v: a key's first v-head-dim columns are its value, as in MLA", set_switch,
     FIELD(v_in_k)},
    {"k-format", "NAME", "how a cache holds a token: plain (default), deepseek-v3.2 or deepseek-v4", set_word,
     FIELD(k_format), k_format_names},
    {"gather", "N", "give each query a list of keys; to a plan the length is only a hint", set_count, FIELD(gather)},
    {"key-run", "N", "how many keys in a row an entry of such a list names (default: 1)", set_count, FIELD(key_run)},
    {"append", NULL, "first write new keys and values to the end of each sequence in the cache", set_switch,
     FIELD(append)},
    {"seq-k", "N", "key length; to a plan it is only a hint", set_size, FIELD(seq_k)},
    {"lengths", "[Nx]Q[:K],...", "each sequence's queries and keys, as in 63x1:8192,2048:6144; packs them if need be",
     set_lengths},
    {"v-heads", "N", "gated delta: value heads, a multiple of heads (default: heads)", set_count, FIELD(v_heads)},
    {"tiled-heads", NULL, "gated delta: value head h reads key head h % heads", set_switch, FIELD(tiled_heads)},
    {"qk-l2norm", NULL, "gated delta: scale each row of q and k to unit length", set_switch, FIELD(qk_l2norm)},
    {"beta-activation", "NAME", "gated delta: none (default), sigmoid or double-sigmoid", set_word,
     FIELD(beta_activation), beta_activation_names},
    {"state-v-first", NULL, "gated delta: states are V x K, and not K x V", set_switch, FIELD(state_v_first)},
    {"g-base2", NULL, "gated delta scan: g is a log to base 2", set_switch, FIELD(g_base2)},
    {"pad-slot", "N", "gated delta: a slot that marks padding, as negative ones do", set_pad_slot, FIELD(has_pad_slot)},
    {"gate-floor", "X", "gated delta: g becomes X sigmoid(exp(A_log) (g + dt_bias)), for a negative X", set_real,
     FIELD(gate_floor)},
    {"update", "NAME", "gated delta: delta (default), or add for GLA and Mamba-2", set_word, FIELD(update),
     update_names},
    {"activation", "NAME", "causal conv and gated norm: silu (default), sigmoid or none", set_word, FIELD(activation),
     activation_names},
    {"channels", "N", "causal conv: the size of a token", set_count, FIELD(channels)},
    {"conv-width", "N", "causal conv: the inputs that an output sees, from 2 to 8 (default: 4)", set_count,
     FIELD(conv_width)},
    {"top-k", "N", "indexer: how many keys each query gets", set_tokens, FIELD(top_k)},
    {"workspace-limit", "BYTES", "indexer: above this the queries take turns (default: 256 MiB)", set_bits,
     FIELD(workspace_limit)},
    {0},
};
_Static_assert(COUNT_OF(option_table) <= MAX_OPTIONS, "raise MAX_OPTIONS");

const OptionSpec *option_find(const char *key) {
  for (const OptionSpec *spec = option_table; spec->key; spec++)
    if (same_word(key, spec->key))
      return spec;
  return NULL;
}

/* A slip of the hand comes first, and then other libraries' longer names, such as num_heads. */
const char *option_nearest(const char *key) {
  enum { SLIP = 2 };
  const char *nearest = option_table[0].key, *inside = "";
  for (const OptionSpec *spec = option_table; spec->key; spec++) {
    if (word_distance(key, spec->key) < word_distance(key, nearest))
      nearest = spec->key;
    if (has_part(key, spec->key) && strlen(spec->key) > strlen(inside))
      inside = spec->key;
  }
  return *inside && word_distance(key, nearest) > SLIP ? inside : nearest;
}

bool options_given(const attnc_options *options, const char *key) {
  const OptionSpec *spec = option_find(key);
  return spec && options->given[spec - option_table];
}

void options_forget_sizes(attnc_options *options) {
  for (const OptionSpec *spec = option_table; spec->key; spec++)
    if (spec->set == set_size) {
      *(int64_t *)field(options, spec) = 0;
      options->given[spec - option_table] = false;
    }
}

attnc_status options_set_operand(attnc_options *options, attnc_operand operand, attnc_error *error) {
  const char *name = operand.name;
  attnc_problem *problem = &options->problem;
  uint32_t index = 0;
  while (index < problem->operand_count && !same_word(options->operand_names[index], name))
    index++;
  if (strlen(name) >= MAX_NAME)
    return fail(error, ATTNC_INVALID, "the tensor name '%.200s' is longer than %d characters", name, MAX_NAME - 1);
  if (index == MAX_TENSORS)
    return fail(error, ATTNC_INVALID, "a problem takes at most %d operands", MAX_TENSORS);
  snprintf(options->operand_names[index], MAX_NAME, "%s", name);
  operand.struct_size = sizeof operand;
  operand.name = options->operand_names[index];
  options->operands[index] = operand;
  problem->operands = options->operands;
  problem->operand_count += index == problem->operand_count;
  return ATTNC_OK;
}

attnc_status attnc_options_create(attnc_options **options, attnc_error *error) {
  TRY(require_pointer(options, "the pointer that receives the options", error));
  *options = calloc(1, sizeof **options);
  if (!*options)
    return out_of_memory(error);
  (*options)->problem.struct_size = sizeof(attnc_problem);
  return ATTNC_OK;
}

void attnc_options_destroy(attnc_options *options) {
  if (options)
    free(options->lengths.sequences);
  free(options);
}

/* It is done anew after each key, so that their order does not matter. */
static attnc_status follow_lengths(attnc_options *options, attnc_error *error) {
  attnc_problem *problem = &options->problem;
  const char *offsets = lengths_missing_offsets(&options->lengths, problem);
  if (offsets)
    TRY(options_set_operand(options, (attnc_operand){.name = offsets}, error));
  options->implies_offsets = offsets;
  SequenceLengths hints = lengths_hints(&options->lengths, problem);
  problem->batch = options_given(options, "batch") ? problem->batch : options->lengths.count;
  problem->seq_q = options_given(options, "seq-q") ? problem->seq_q : hints.queries;
  problem->seq_k = options_given(options, "seq-k") ? problem->seq_k : hints.keys;
  return ATTNC_OK;
}

attnc_status attnc_options_set(attnc_options *options, const char *key, const char *value, attnc_error *error) {
  TRY(require_pointer(options, "options", error));
  TRY(require_pointer(key, "key", error));
  const OptionSpec *spec = option_find(key);
  if (!spec)
    return fail(error, ATTNC_INVALID, "unknown key '%.200s'; the nearest valid key is '%s'", key, option_nearest(key));
  if (!value && spec->value)
    return fail(error, ATTNC_INVALID, "%s needs a value: %s", spec->key, spec->help);
  options->problem.operand_count -= options->implies_offsets;
  options->implies_offsets = false;
  attnc_status status = spec->set(options, spec, value ? value : "true", error);
  options->given[spec - option_table] |= status == ATTNC_OK;
  if (options->lengths.count)
    TRY(follow_lengths(options, error));
  return status;
}

const attnc_problem *attnc_options_problem(const attnc_options *options) { return options ? &options->problem : NULL; }

/* ---- Writing: each setter's inverse ---- */

static void write_operand(const attnc_operand *operand, Text *text) {
  bool is_own = operand->kind != ATTNC_OPERAND_BUILT_IN, is_scalar = operand->kind == ATTNC_OPERAND_SCALAR;
  text_append(text, "%s = %s", is_scalar ? "scalar" : is_own ? "tensor" : "operand", operand->name);
  if (is_own || operand->dtype)
    text_append(text, ":%s", attnc_dtype_name(operand->dtype ? operand->dtype : ATTNC_F32));
  if (is_scalar)
    text_append(text, "=%.17g", operand->value);
  else if (is_own || (operand->dtype && operand->rank))
    text_append(text, ":%d", operand->rank);
  text_append(text, "\n");
}

static void write_expression(const char *key, const char *source, Text *text) {
  static const char blanks[] = " \t\r\n";
  text_append(text, "%s =", key);
  for (; *(source += strspn(source, blanks)); source += strcspn(source, blanks))
    text_append(text, " %.*s", (int)strcspn(source, blanks), source);
  text_append(text, "\n");
}

static void write_int32(const attnc_problem *problem, const OptionSpec *spec, int32_t value, Text *text) {
  if (spec->set == set_window)
    text_append(text, "%s = %d,%d\n", spec->key, problem->window_left, problem->window_right);
  else if (spec->words || spec->set == set_dtype)
    text_append(text, "%s = %s\n", spec->key, spec->words ? spec->words[value] : attnc_dtype_name(value));
  else if (spec->set == set_switch)
    text_append(text, "%s = true\n", spec->key);
  else
    text_append(text, "%s = %d\n", spec->key, spec->set == set_pad_slot ? problem->pad_slot : value);
}

void options_write(const attnc_problem *problem, Text *text) {
  for (const OptionSpec *spec = option_table; spec->key; spec++) {
    const void *at = (const char *)problem + spec->offset;
    if (spec->set == set_expression) {
      if (*(const char *const *)at)
        write_expression(spec->key, *(const char *const *)at, text);
    } else if (spec->set == set_real || spec->set == set_scale) {
      if (spec->set == set_scale ? problem->has_scale : *(const double *)at != 0)
        text_append(text, "%s = %.17g\n", spec->key, *(const double *)at);
    } else if (spec->set == set_size || spec->set == set_bits) {
      if (*(const uint64_t *)at)
        text_append(text, "%s = %" PRIu64 "\n", spec->key, *(const uint64_t *)at);
    } else if (!spec->repeats && spec->offset && *(const int32_t *)at) {
      write_int32(problem, spec, *(const int32_t *)at, text);
    }
  }
  for (uint32_t i = 0; i < problem->operand_count; i++)
    write_operand(&problem->operands[i], text);
}
