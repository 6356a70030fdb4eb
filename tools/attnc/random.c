#include "tools/attnc/random.h"

#include "lib/error.h"
#include "tools/reference/parallel.h"

#include <math.h>
#include <string.h>
#define XXH_INLINE_ALL
#include <xxhash.h>

enum { CHUNK = 4096 };

/* One element to make. The workload's earlier tensors already have their data, and all have their shapes. */
typedef struct {
  const Workload *workload;
  const HostTensor *tensor;
  int64_t index;
  uint64_t bits;
} Draw;

typedef double Maker(const Draw *draw);

/* Box and Muller's transform. */
static double normal(const Draw *draw) {
  float radius = (float)((draw->bits >> 32) + 1) * 0x1p-32F, turn = (float)(uint32_t)draw->bits * 0x1p-32F;
  return sqrtf(-2 * logf(radius)) * cosf(2 * (float)M_PI * turn);
}

/* Scores with a deviation of 3 let a few keys carry each row. With flat rows, averaging V would pass the check. */
static double peaked_query(const Draw *draw) { return 3 * normal(draw); }

/* Floats that have no row here are standard normal. */
static const struct {
  const char *tensor;
  Maker *make;
} MAKERS[] = {
    {"q", peaked_query},
};

typedef struct {
  const Workload *workload;
  HostTensor *tensor;
  Maker *make;
  uint64_t stream;
} Filling;

static bool fill_chunk(void *context, int64_t chunk) {
  const Filling *filling = context;
  int64_t first = chunk * CHUNK, left = tensor_elements(filling->tensor) - first, count = left < CHUNK ? left : CHUNK;
  double values[CHUNK];
  for (int64_t index = first; index < first + count; index++)
    values[index - first] = filling->make(&(Draw){filling->workload, filling->tensor, index,
                                                  XXH3_64bits_withSeed(&index, sizeof index, filling->stream)});
  tensor_store(filling->tensor, first, count, values);
  return true;
}

static void fill(const Workload *workload, HostTensor *tensor, Maker *make, int64_t seed) {
  Filling filling = {workload, tensor, make, XXH3_64bits_withSeed(tensor->name, strlen(tensor->name), seed)};
  parallel_for((tensor_elements(tensor) + CHUNK - 1) / CHUNK, fill_chunk, &filling);
}

void random_normal(HostTensor *tensor, int64_t seed) { fill(NULL, tensor, normal, seed); }

attnc_status random_input(const Workload *workload, HostTensor *tensor, int64_t seed, attnc_error *error) {
  bool is_float = tensor->dtype != ATTNC_I32 && tensor->dtype != ATTNC_I64 && tensor->dtype != ATTNC_BOOL;
  Maker *make = is_float ? normal : NULL;
  for (size_t i = 0; i < COUNT_OF(MAKERS); i++)
    if (strcmp(MAKERS[i].tensor, tensor->name) == 0)
      make = MAKERS[i].make;
  if (!make)
    return fail(error, ATTNC_INVALID, "random data makes no sense for %s: pass it with --input", tensor->name);
  fill(workload, tensor, make, seed);
  return ATTNC_OK;
}
