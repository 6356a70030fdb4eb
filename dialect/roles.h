/* Roles name the optional operands and results of an op. Its attribute `roles` has one for each of its last operands,
 * and `gradients` says whose gradient each of its last results is. roles.c declares what each may be. */
#ifndef ATTNC_DIALECT_ROLES_H
#define ATTNC_DIALECT_ROLES_H

#include "dialect/query.h"

typedef enum {
  /* Sequences */
  ROLE_Q_OFFSETS,
  ROLE_KV_OFFSETS,
  ROLE_Q_LENS,
  ROLE_KV_LENS,
  /* Caches */
  ROLE_CACHE_ROWS,
  ROLE_BLOCK_TABLE,
  ROLE_PAGE_OFFSETS,
  ROLE_PAGE_LIST,
  ROLE_LAST_PAGE_LENS,
  ROLE_SLOTS,
  /* Latent and gathered attention */
  ROLE_Q_ROPE,
  ROLE_KEY_INDICES,
  ROLE_KEY_SLOTS,
  ROLE_KEY_COUNTS,
  ROLE_EXTRA_K,
  ROLE_EXTRA_SLOTS,
  ROLE_EXTRA_COUNTS,
  /* Quantised tensors */
  ROLE_Q_DESCALE,
  ROLE_K_DESCALE,
  ROLE_V_DESCALE,
  ROLE_OUT_DESCALE,
  ROLE_K_PAGE_DESCALE,
  ROLE_V_PAGE_DESCALE,
  ROLE_Q_TOKEN_DESCALE,
  ROLE_K_TOKEN_DESCALE,
  ROLE_V_TOKEN_DESCALE,
  ROLE_Q_BLOCK_DESCALE,
  ROLE_K_BLOCK_DESCALE,
  ROLE_V_BLOCK_DESCALE,
  ROLE_Q_BLOCK_OFFSETS,
  ROLE_KV_BLOCK_OFFSETS,
  /* Attention and its gradients */
  ROLE_LISTED_BLOCKS,
  ROLE_LIST_LENS,
  ROLE_FULL_BLOCKS,
  ROLE_FULL_LENS,
  ROLE_BLOCK_LENS,
  ROLE_SINKS,
  ROLE_DROPOUT_STATE,
  ROLE_OUT,
  ROLE_OUT_RESIDUAL,
  ROLE_OUT_GATE,
  ROLE_LSE,
  ROLE_DOUT,
  ROLE_DLSE,
  ROLE_BIAS,
  ROLE_WEIGHT,
  ROLE_PREFIX_WEIGHT,
  /* Linear attention */
  ROLE_Q,
  ROLE_K,
  ROLE_V,
  ROLE_W,
  ROLE_G,
  ROLE_BETA,
  ROLE_SCALE,
  ROLE_A_LOG,
  ROLE_DT_BIAS,
  ROLE_TOKEN_OFFSETS,
  ROLE_STATE,
  ROLE_READ_SLOTS,
  ROLE_WRITE_SLOTS,
  ROLE_FROM_ZERO,
  ROLE_PAD_SLOT,
  ROLE_GATE_FLOOR,
  ROLE_CHECKPOINT_OFFSETS,
  ROLE_CHECKPOINT_SLOTS,
  ROLE_DFINAL_STATE,
  ROLE_X,
  ROLE_TAPS,
  ROLE_TAP_BIAS,
  ROLE_ACCEPTED,
  /* The indexer */
  ROLE_K_SCALES,
  ROLE_KEY_ENDS,
  ROLE_COUNT
} Role;

const char *role_name(Role role);

/* ROLE_COUNT if no role has that name. */
Role role_named(const char *name);

/* Each is null if the op has none. */
Val input_of(Op op, Role role);
Val gradient_of(Op op, Role role);

static inline bool has_input(Op op, Role role) { return input_of(op, role).ptr != NULL; }

static inline int role_count(Op op, const char *list) { return has(op, list) ? list_length(op, list) : 0; }

/* Of an attn.attention_grad: an input's place among the learned ones, or -1; the gradient of the one at a place; and
 * where their reads start among what the score yields. */
int learned_index(Op op, Val input);
static inline Val learned_result(Op op, int index) { return result(op, 3 - has(op, "v_in_k") + index); }
static inline int first_learned_yield(Op op) { return gradient_of(op, ROLE_BIAS).ptr ? 3 : 2; }

#endif
