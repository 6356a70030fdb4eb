#include "tools/reference/dropout.h"

#include <math.h>
#include <string.h>

static void philox4x32(uint64_t seed, uint32_t counter[4]) {
  uint32_t key[] = {(uint32_t)seed, (uint32_t)(seed >> 32)};
  for (int round = 0; round < 10; round++, key[0] += 0x9e3779b9, key[1] += 0xbb67ae85) {
    uint64_t a = (uint64_t)counter[0] * 0xd2511f53, b = (uint64_t)counter[2] * 0xcd9e8d57;
    uint32_t next[] = {(b >> 32) ^ counter[1] ^ key[0], (uint32_t)b, (a >> 32) ^ counter[3] ^ key[1], (uint32_t)a};
    memcpy(counter, next, sizeof next);
  }
}

DropoutRow dropout_row(const Operands *operands, const Query *query) {
  const Problem *problem = operands->problem;
  if (!built_in_scalar(problem, "dropout"))
    return (DropoutRow){.factor = 1};
  uint64_t state[2] = {0};
  if (built_in_tensor(problem, "dropout_state"))
    memcpy(state, tensors_find(operands->tensors, "dropout_state")->data, sizeof state);
  uint64_t offset = state[1] + (uint64_t)built_in_scalar(problem, "dropout_offset")->integer;
  uint32_t words[] = {(uint32_t)offset, offset >> 32, (uint32_t)query->sequence.index, (uint32_t)query->head};
  philox4x32(state[0] + (uint64_t)built_in_scalar(problem, "dropout_seed")->integer, words);
  double rate = (float)built_in_scalar(problem, "dropout")->real;
  uint32_t q_idx = (uint32_t)query->q_idx;
  return (DropoutRow){words[0] + q_idx * 0x9e3779b9, words[1] + q_idx, (uint32_t)fmin(rate * 0x1p24, 0x1p24 - 1) << 8,
                      rate < 1 ? 1 / (1 - rate) : 0};
}

double dropout_factor(const DropoutRow *row, int64_t kv_idx) {
  uint32_t x = row->start + (uint32_t)kv_idx;
  x = (x ^ x >> 16) * 0x21f0aaad + row->salt;
  x = (x ^ x >> 15) * 0x735a2d97;
  return x >= row->threshold ? row->factor : 0;
}
