#include "lib/options.h"

#include "lib/dtype.h"
#include "lib/error.h"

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

static attnc_status set_count(attnc_options *options, const OptionSpec *spec, const char *value, attnc_error *error) {
  int64_t count;
  TRY(read_integer(spec, value, 1, MAX_EXTENT, &count, error));
  *(int32_t *)field(options, spec) = (int32_t)count;
  return ATTNC_OK;
}

static attnc_status set_size(attnc_options *options, const OptionSpec *spec, const char *value, attnc_error *error) {
  int64_t size;
  TRY(read_integer(spec, value, 0, MAX_EXTENT, &size, error));
  *(int64_t *)field(options, spec) = size;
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

static attnc_status set_dtype(attnc_options *options, const OptionSpec *spec, const char *value, attnc_error *error) {
  return read_dtype(spec, value, field(options, spec), error);
}

static attnc_status set_scale(attnc_options *options, const OptionSpec *spec, const char *value, attnc_error *error) {
  TRY(set_real(options, spec, value, error));
  options->problem.has_scale = true;
  return ATTNC_OK;
}

static attnc_status set_operand(attnc_options *options, const OptionSpec *spec, const char *value, attnc_error *error) {
  char copy[2 * MAX_NAME], *rest = copy;
  bool fits = snprintf(copy, sizeof copy, "%s", value) < (int)sizeof copy;
  const char *name = text_cut(&rest, ':'), *type = text_cut(&rest, ':'), *rank_text = text_cut(&rest, ':');
  int64_t rank = 0;
  if (!fits || !*name || rest || (rank_text && (!parse_integer(rank_text, &rank) || rank < 0 || rank > ATTNC_MAX_RANK)))
    return refuse(spec, value, "NAME, NAME:TYPE or NAME:TYPE:RANK, such as out:f32", error);
  attnc_dtype dtype = ATTNC_DTYPE_DEFAULT;
  if (type)
    TRY(read_dtype(spec, type, &dtype, error));
  return options_set_operand(options, name, dtype, (int)rank, error);
}

#define FIELD(name) offsetof(attnc_problem, name)

const OptionSpec option_table[] = {
    {"op", "OP", "what to compute: attention (default)", set_word, FIELD(op), op_names},
    {"dtype", "TYPE", "type of q, k, v and out: bf16 (default) or fp16", set_dtype, FIELD(dtype)},
    {"operand", "NAME[:TYPE[:RANK]]", "give one tensor a type of its own, as in out:f32, or turn an optional one on",
     set_operand, .repeats = true},
    {"heads", "N", "query heads (default: kv-heads, or 1)", set_count, FIELD(heads)},
    {"kv-heads", "N", "key and value heads, a divisor of heads (default: heads)", set_count, FIELD(kv_heads)},
    {"head-dim", "N", "size of a query or key head: 64, 128 or 256", set_count, FIELD(head_dim)},
    {"v-head-dim", "N", "size of a value head (default: head-dim)", set_count, FIELD(v_head_dim)},
    {"causal", NULL, "hide later keys, with the last query seeing the last key", set_switch, FIELD(causal)},
    {"scale", "X", "factor of the scores (default: 1 / sqrt(head-dim))", set_scale, FIELD(scale)},
    {"round", "MODE", "how f32 becomes bf16: nearest-even (default), nearest-away or truncate", set_word,
     FIELD(rounding), rounding_names},
    {"unaligned", NULL, "a slower plan for rows that do not start at multiples of 16 bytes", set_switch,
     FIELD(unaligned)},
    {"batch", "N", "batch size; to a plan it is only a hint", set_size, FIELD(batch)},
    {"seq-q", "N", "query length; to a plan it is only a hint", set_size, FIELD(seq_q)},
    {"seq-k", "N", "key length; to a plan it is only a hint", set_size, FIELD(seq_k)},
    {0},
};
_Static_assert(COUNT_OF(option_table) <= MAX_OPTIONS, "raise MAX_OPTIONS");

const OptionSpec *option_find(const char *key) {
  for (const OptionSpec *spec = option_table; spec->key; spec++)
    if (same_word(key, spec->key))
      return spec;
  return NULL;
}

const char *option_nearest(const char *key) {
  const char *nearest = option_table[0].key;
  for (const OptionSpec *spec = option_table; spec->key; spec++)
    if (word_distance(key, spec->key) < word_distance(key, nearest))
      nearest = spec->key;
  return nearest;
}

bool options_given(const attnc_options *options, const char *key) {
  const OptionSpec *spec = option_find(key);
  return spec && options->given[spec - option_table];
}

attnc_status options_set_operand(attnc_options *options, const char *name, attnc_dtype dtype, int rank,
                                 attnc_error *error) {
  attnc_problem *problem = &options->problem;
  uint32_t index = 0;
  while (index < problem->operand_count && !same_word(options->operand_names[index], name))
    index++;
  if (strlen(name) >= MAX_NAME)
    return fail(error, ATTNC_INVALID, "the tensor name '%.200s' is longer than %d characters", name, MAX_NAME - 1);
  if (index == MAX_TENSORS)
    return fail(error, ATTNC_INVALID, "a problem takes at most %d operands", MAX_TENSORS);
  snprintf(options->operand_names[index], MAX_NAME, "%s", name);
  options->operands[index] =
      (attnc_operand){ATTNC_SIZE(attnc_operand), .name = options->operand_names[index], .dtype = dtype, .rank = rank};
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

void attnc_options_destroy(attnc_options *options) { free(options); }

attnc_status attnc_options_set(attnc_options *options, const char *key, const char *value, attnc_error *error) {
  TRY(require_pointer(options, "options", error));
  TRY(require_pointer(key, "key", error));
  const OptionSpec *spec = option_find(key);
  if (!spec)
    return fail(error, ATTNC_INVALID, "unknown key '%.200s'; the nearest valid key is '%s'", key, option_nearest(key));
  if (!value && spec->value)
    return fail(error, ATTNC_INVALID, "%s needs a value: %s", spec->key, spec->help);
  TRY(spec->set(options, spec, value ? value : "true", error));
  options->given[spec - option_table] = true;
  return ATTNC_OK;
}

const attnc_problem *attnc_options_problem(const attnc_options *options) { return options ? &options->problem : NULL; }
