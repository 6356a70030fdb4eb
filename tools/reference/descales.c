/* What the stored values of a quantised tensor stand for. */
#include "lib/core/error.h"
#include "tools/reference/operands.h"

void descales_bind(Operands *operands) {
  const Problem *problem = operands->problem;
  for (Descaled which = Q_DESCALE; which < OUT_DESCALE; which++) {
    Descale *descale = &operands->descales[which];
    const TensorSpec *spec = descale_of(problem, (problem->v_in_k ? "qkk" : "qkv")[which], &descale->kind);
    descale->values = spec ? built_in(operands, spec->name) : NULL;
    if (descale->kind != PER_BLOCK)
      continue;
    descale->offsets = built_in(operands, which == Q_DESCALE ? "cu_blocks_q" : "cu_blocks_k");
    descale->block = which == Q_DESCALE ? problem->q_descale_block : problem->kv_descale_block;
  }
  operands->descales[OUT_DESCALE].values = built_in(operands, "out_descale");
}

attnc_status descales_check(const Operands *operands, const Sequence *sequence, attnc_error *error) {
  for (Descaled which = Q_DESCALE; which < OUT_DESCALE; which++) {
    const Descale *descale = &operands->descales[which];
    int64_t length = which == Q_DESCALE ? sequence->q_len : sequence->kv_len;
    if (!descale->offsets || !length)
      continue;
    double first = element_of(descale->offsets, sequence->index),
           end = element_of(descale->offsets, sequence->index + 1);
    int64_t needed = (length + descale->block - 1) / descale->block, all = descale->values->shape[1];
    if (first < 0 || end > (double)all || end - first < (double)needed)
      return fail(error, ATTNC_INVALID,
                  "%s gives sequence %lld the blocks from %.0f to %.0f, but it needs %lld of the %lld in %s",
                  descale->offsets->name, (long long)sequence->index, first, end, (long long)needed, (long long)all,
                  descale->values->name);
  }
  return ATTNC_OK;
}

/* `token` is counted through the tensor's samples or pages, and `index` within its sequence. */
static int64_t place_of(const Descale *descale, const HostTensor *stored, int64_t sequence, int64_t token,
                        int64_t index, int64_t head) {
  int64_t heads = stored->shape[stored->rank - 2], blocks = descale->values->shape[descale->values->rank - 1];
  if (descale->kind == PER_TOKEN)
    return token * heads + head;
  if (descale->offsets)
    return head * blocks + (int64_t)element_of(descale->offsets, sequence) + index / descale->block;
  int64_t row = token / stored->shape[1] * heads + head;
  return descale->kind == PER_PAGE ? row : row * blocks + index / descale->block;
}

double descale_at(const Operands *operands, Descaled which, const Query *query, int64_t kv_idx) {
  const Descale *descale = &operands->descales[which];
  int64_t sequence = query->sequence.index, kv_head = kv_head_of(operands, query);
  if (!descale->values)
    return 1;
  if (descale->kind == PER_SEQUENCE)
    return tensor_element(descale->values, (int64_t[]){sequence, kv_head});
  if (which != Q_DESCALE)
    return element_of(descale->values,
                      place_of(descale, operands->k, sequence, key_token(operands, query, kv_idx), kv_idx, kv_head));
  if (query->q_idx >= query->sequence.q_len)
    return 0;
  int64_t token = query->sequence.q_start + query->q_idx;
  return element_of(descale->values, place_of(descale, operands->q, sequence, token, query->q_idx, query->head));
}
