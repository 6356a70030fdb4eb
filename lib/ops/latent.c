#include "lib/ops/latent.h"

#include "lib/core/error.h"
#include "lib/core/row_format.h"
#include "lib/ops/descales.h"
#include "lib/ops/kv_cache.h"
#include "lib/ops/steps.h"

enum { MAX_KEY_RUN = 4096 };

static bool is_packed(const Request *request) {
  return request_names(request, "cu_seqlens_q") || request_names(request, "cu_seqlens_k");
}

static bool has_extra(const Request *request) {
  return request_names(request, "extra_k") || request_names(request, "extra_key_slots");
}

bool lists_slots(const Request *request) { return request_names(request, "key_slots"); }

static bool lists_indices(const Request *request) {
  return request_names(request, "key_indices") ||
         (request->problem.gather && !lists_slots(request) && !has_extra(request));
}

static bool has_list(const Request *request) { return lists_indices(request) || lists_slots(request); }

bool gathers(const Request *request) { return has_list(request) || has_extra(request); }

#define BY_PACKING(name, applies)                                                                                      \
  static bool name##_dense(const Request *request) { return applies(request) && !is_packed(request); }                 \
  static bool name##_packed(const Request *request) { return applies(request) && is_packed(request); }

static bool splits_q(const Request *request) { return request->problem.v_in_k && request_names(request, "q_rope"); }

BY_PACKING(rope, splits_q)
BY_PACKING(indices, lists_indices)
BY_PACKING(slots, lists_slots)
BY_PACKING(list, has_list)
BY_PACKING(extra, has_extra)

#define LIST_ROWS(name, length, kind)                                                                                  \
  {name, {"batch", "seq_q", length}, NULL, DTYPE_BIT(ATTNC_I32), ATTNC_I32, .applies = kind##_dense},                  \
      {name, {"batch", "seq_q", "kv_heads", length}, NULL, DTYPE_BIT(ATTNC_I32), ATTNC_I32, .applies = kind##_dense},  \
      {name, {"total_q", length}, NULL, DTYPE_BIT(ATTNC_I32), ATTNC_I32, .applies = kind##_packed}, {                  \
    name, {"total_q", "kv_heads", length}, NULL, DTYPE_BIT(ATTNC_I32), ATTNC_I32, .applies = kind##_packed             \
  }

#define COUNT_ROWS(name, kind)                                                                                         \
  {name, {"batch", "seq_q"}, NULL, INDEX_TYPES, ATTNC_I32, TENSOR_WHEN_NAMED, kind##_dense}, {                         \
    name, {"total_q"}, NULL, INDEX_TYPES, ATTNC_I32, TENSOR_WHEN_NAMED, kind##_packed                                  \
  }

const TensorRow latent_rows[] = {
    {"q_rope", {"batch", "seq_q", "heads", "rope_dim"}, "seq_q", HALF_TYPES | FP8_TYPES, .applies = rope_dense},
    {"q_rope", {"total_q", "heads", "rope_dim"}, "total_q", HALF_TYPES | FP8_TYPES, .applies = rope_packed},
    LIST_ROWS("key_indices", "listed_keys", indices),
    LIST_ROWS("key_slots", "listed_keys", slots),
    COUNT_ROWS("key_counts", list),
    {"extra_k",
     {"extra_pages", "extra_page_size", "kv_heads", "head_dim"},
     "extra_page_size",
     HALF_TYPES | QUANTISED_TYPES,
     .applies = has_extra},
    LIST_ROWS("extra_key_slots", "extra_listed_keys", extra),
    COUNT_ROWS("extra_key_counts", extra),
    {.next = attention_step_rows},
};

/* ---- Values in the keys ---- */

static attnc_status check_sizes(const Request *request, const Problem *problem, attnc_error *error) {
  const RowFormat *format = row_format(request->problem.k_format);
  if (format && !request->problem.v_in_k)
    return fail(error, ATTNC_INVALID, "k_format is %s, which holds the values too: set v_in_k",
                k_format_names[request->problem.k_format]);
  if (!request->problem.v_in_k || problem->head_dim < 1) {
    TRY(check_head_size("head_dim", problem->head_dim, error));
    return check_head_size("v_head_dim", problem->v_head_dim, error);
  }
  if (format && (problem->head_dim != format->head_dim || problem->v_head_dim != format->v_head_dim))
    return fail(error, ATTNC_INVALID, "k_format %s has head_dim %d and v_head_dim %d, but they are %d and %d",
                k_format_names[request->problem.k_format], format->head_dim, format->v_head_dim, problem->head_dim,
                problem->v_head_dim);
  TRY(check_head_size("v_head_dim", problem->v_head_dim, error));
  int rope = problem->head_dim - problem->v_head_dim, least = request_names(request, "q_rope");
  if (rope < least || rope > MAX_ROPE_SIZE)
    return fail(error, rope < least ? ATTNC_INVALID : ATTNC_UNSUPPORTED,
                "head_dim is %d, but with v_in_k%s it must exceed v_head_dim, which is %d, by %d to %d",
                problem->head_dim, least ? " and q_rope" : "", problem->v_head_dim, least, MAX_ROPE_SIZE);
  return ATTNC_OK;
}

/* Gives a tensor that type, unless the caller has chosen one. */
static void set_usual_dtype(Request *request, const char *name, attnc_dtype dtype) {
  attnc_operand *operand = (attnc_operand *)request_operand(request, name);
  if (!operand && request->problem.operand_count < MAX_TENSORS) {
    operand = &request->operands[request->problem.operand_count++];
    *operand = (attnc_operand){ATTNC_SIZE(attnc_operand), .name = name};
  }
  if (operand && !operand->dtype)
    operand->dtype = dtype;
}

static void share_dtype(Request *request, const char *name, const char *leader) {
  if (request_names(request, leader))
    set_usual_dtype(request, name, request_operand(request, leader)->dtype);
}

static attnc_status check_same_dtype(const Problem *problem, const char *name, const char *leader, attnc_error *error) {
  const TensorSpec *tensor = built_in_tensor(problem, name), *first = built_in_tensor(problem, leader);
  if (tensor && tensor->dtype != first->dtype)
    return fail(error, ATTNC_UNSUPPORTED, "%s is %s and %s is %s, but they must have one dtype", leader,
                attnc_dtype_name(first->dtype), name, attnc_dtype_name(tensor->dtype));
  return ATTNC_OK;
}

static attnc_status apply_format(const Request *request, Problem *problem, attnc_error *error) {
  const char *name = k_format_names[problem->k_format];
  const TensorSpec *q = built_in_tensor(problem, "q");
  if (q && !uses_pages(request))
    return fail(error, ATTNC_INVALID, "k_format is %s, which needs a paged cache", name);
  if (q && (problem->kv_heads != 1 || factor_dtype(problem, "q") != ATTNC_BF16))
    return fail(error, ATTNC_UNSUPPORTED, "k_format is %s, which needs one KV head and q in bf16", name);
  if (descale_of(problem, 'k', &(DescaleKind){0}))
    return fail(error, ATTNC_INVALID, "k_format is %s, whose rows hold their own scales, but k has a descale", name);
  for (const char *const *pool = (const char *[]){"k", "extra_k", NULL}; *pool; pool++) {
    TensorSpec *tensor = (TensorSpec *)built_in_tensor(problem, *pool);
    if (!tensor)
      continue;
    if (!dtype_is_fp8(tensor->dtype))
      return fail(error, ATTNC_INVALID, "k_format is %s, so the bytes of %s must be given as FP8, and not as %s", name,
                  *pool, attnc_dtype_name(tensor->dtype));
    tensor->axes[2] = (Axis){.size = 1};
    tensor->axes[3].size = row_format(problem->k_format)->bytes;
    tensor->is_matrix = false;
    tensor->is_formatted = true;
  }
  return ATTNC_OK;
}

attnc_status add_keys_and_steps(Problem *problem, const Request *request, const TensorRow *rows, attnc_error *error) {
  TRY(check_sizes(request, problem, error));
  problem->v_in_k = request->problem.v_in_k;
  problem->k_format = request->problem.k_format;
  Request typed = *request;
  if (problem->k_format)
    set_usual_dtype(&typed, "k", ATTNC_FP8);
  if (has_extra(request) && problem->op == ATTNC_OP_ATTENTION)
    share_dtype(&typed, "extra_k", "k");
  if (splits_q(request))
    share_dtype(&typed, "q_rope", "q");
  TRY(add_tensors_and_steps(problem, &typed, rows, error));
  TRY(check_same_dtype(problem, "extra_k", "k", error));
  if (!problem->v_in_k)
    return ATTNC_OK;
  if (has_norm_or_rotary(problem))
    return fail(error, ATTNC_UNSUPPORTED,
                "a norm or rotary step is not offered with v_in_k, whose values it would change");
  if (problem_tensor(problem, "k")->dtype == ATTNC_F32)
    return fail(error, ATTNC_UNSUPPORTED, "the dtype of k is f32, but with v_in_k it must have 16 bits or 8");
  TRY(check_same_dtype(problem, "q_rope", "q", error));
  if (built_in_tensor(problem, "q_rope")) {
    TensorSpec *q = (TensorSpec *)problem_tensor(problem, "q");
    q->axes[q->rank - 1].size = problem->v_head_dim;
  }
  return problem->k_format ? apply_format(request, problem, error) : ATTNC_OK;
}

/* ---- Gathered keys ---- */

static const char *first_named(const Request *request, const char *const *names) {
  while (*names && !request_names(request, *names))
    names++;
  return *names;
}

/* A slot has no position in a sequence. */
static attnc_status check_slots(const Request *request, attnc_error *error) {
  static const char *const of_sequences[] = {"key_indices",       "block_table",   "kv_indptr",       "kv_page_indices",
                                             "kv_last_page_lens", "cache_seqlens", "cache_batch_idx", NULL};
  const attnc_problem *given = &request->problem;
  const char *clash = given->score ? "score" : request_names(request, "alibi_slopes") ? "alibi_slopes" : NULL;
  if (!clash && lists_slots(request))
    clash = given->causal       ? "causal"
            : given->has_window ? "window"
            : appends(request)  ? "append"
                                : first_named(request, of_sequences);
  if (clash)
    return fail(error, ATTNC_INVALID, "%s does not go with %s, whose keys have no positions", clash,
                lists_slots(request) ? "key_slots" : "extra_key_slots");
  return ATTNC_OK;
}

attnc_status resolve_gather(const Request *request, Problem *problem, attnc_error *error) {
  static const char *const by_pair[] = {"key_mask", "mask", "bias", NULL};
  const attnc_problem *given = &request->problem;
  if (given->gather < 0 || given->key_run < 0 || given->key_run > MAX_KEY_RUN)
    return fail(error, ATTNC_INVALID, "gather is %d and key_run is %d, but they must be from 0 up, key_run to %d",
                given->gather, given->key_run, MAX_KEY_RUN);
  if (given->key_run && !has_list(request))
    return fail(error, ATTNC_INVALID, "key_run is %d, but there is neither key_indices nor key_slots", given->key_run);
  if (!gathers(request))
    return ATTNC_OK;
  const char *other = given->mask ? "mask" : first_named(request, by_pair);
  if (other)
    return fail(error, ATTNC_UNSUPPORTED, "%s is not offered with gathered keys", other);
  if (has_extra(request) && (!given->v_in_k || !uses_pages(request)))
    return fail(error, ATTNC_UNSUPPORTED, "extra_k needs v_in_k and a paged k");
  if (has_extra(request) || lists_slots(request))
    TRY(check_slots(request, error));
  problem->key_run = given->key_run ? given->key_run : 1;
  problem->gather = given->gather;
  return ATTNC_OK;
}

void append_latent_key(const Problem *problem, Text *key) {
  if (problem->v_in_k)
    text_append(key, " v-in-k");
  if (problem->k_format)
    text_append(key, " k-format=%s", k_format_names[problem->k_format]);
  if (problem->key_run > 1)
    text_append(key, " key-run=%d", problem->key_run);
}
