#include "tools/attnc/data/cache_data.h"

#include "runtime/launch/binding.h"
#include "tools/reference/row_formats.h"

#include <math.h>
#include <string.h>
#define XXH_INLINE_ALL
#include <xxhash.h>

enum { USUAL_PAGE_SIZE = 16, SPARE_PAGES = 3, SPARE_SEQUENCES = 1, USUAL_LIST = 64, DISTINCT_SLOTS = 4096 };

int64_t cache_extent(const Sizes *sizes, const Problem *problem, const char *extent) {
  int64_t page = problem->page_size ? problem->page_size : USUAL_PAGE_SIZE, each = (sizes->seq_k + page - 1) / page;
  int64_t held = sizes->lengths ? 0 : sizes->batch * each;
  for (int64_t i = 0; sizes->lengths && i < sizes->lengths->count; i++)
    held += (sizes->lengths->sequences[i].keys + page - 1) / page;
  const struct {
    const char *extent;
    int64_t size;
  } extents[] = {
      {"page_size", page},
      {"max_pages", each},
      {"listed_pages", held},
      {"pages", held + SPARE_PAGES},
      {"extra_pages", held + SPARE_PAGES},
      {"extra_page_size", page + 2},
      {"listed_keys", problem->gather ? problem->gather : USUAL_LIST},
      {"extra_listed_keys", problem->gather ? problem->gather : USUAL_LIST},
      {"cache_batch", sizes->batch + SPARE_SEQUENCES},
  };
  for (size_t i = 0; i < COUNT_OF(extents); i++)
    if (!strcmp(extents[i].extent, extent))
      return extents[i].size;
  return UNKNOWN_SIZE;
}

static const HostTensor *named(const Draw *draw, const char *name) { return workload_built_in(draw->workload, name); }

/* Steps of a prime larger than any pool visit no page twice. */
int64_t scattered_page(const Workload *workload, int64_t number) {
  return (number + 1) * 2147483659 % workload_built_in(workload, "k")->shape[0];
}

static double page(const Draw *draw) { return (double)scattered_page(draw->workload, draw->index); }

static int64_t pages_each(const Draw *draw) {
  const HostTensor *offsets = named(draw, "kv_indptr"), *table = named(draw, "block_table");
  if (offsets)
    return offsets->shape[0] > 1 ? named(draw, "kv_page_indices")->shape[0] / (offsets->shape[0] - 1) : 0;
  return table ? table->shape[1] : 1;
}

static double first_page(const Draw *draw) { return (double)(draw->index * pages_each(draw)); }
static double last_page(const Draw *draw) {
  return ceil(random_uniform_value(draw) * (double)named(draw, "k")->shape[1]);
}

/* From half of the room to all of it. */
static double length(const Draw *draw) {
  return round((double)(pages_each(draw) * named(draw, "k")->shape[1]) * (1 + random_uniform_value(draw)) / 2);
}

static double key_end(const Draw *draw) {
  const HostTensor *k = named(draw, "k");
  return round((double)(pages_each(draw) * k->shape[k->rank - 3]) * random_uniform_value(draw));
}

/* Near 1, so that normal values keep their size. */
static double descale(const Draw *draw) { return exp2(random_uniform_value(draw) - 0.5); }
static double small_descale(const Draw *draw) { return descale(draw) / 16; }

/* No list names an entry twice. */
static double entry_below(const Draw *draw, int64_t count) {
  int64_t width = draw->tensor->shape[draw->tensor->rank - 1], index = draw->index % width;
  if (count < 1 || index >= count)
    return -1;
  return (double)((index + draw->index / width % count * 977) % count * 2147483659 % count);
}

static double key_index(const Draw *draw) {
  const HostTensor *k = named(draw, "k"), *offsets = named(draw, "cu_seqlens_k");
  int64_t keys = offsets ? k->shape[0] / (offsets->shape[0] - 1) : pages_each(draw) * k->shape[1];
  return entry_below(draw, keys / draw->workload->problem.key_run);
}

static double key_slot(const Draw *draw) {
  bool is_extra = *draw->tensor->name == 'e';
  const HostTensor *pool = named(draw, is_extra ? "extra_k" : "k");
  return entry_below(draw, pool->shape[0] * pool->shape[1] / (is_extra ? 1 : draw->workload->problem.key_run));
}

static double key_count(const Draw *draw) {
  int length = draw->workload->problem.gather;
  return round((length ? length : USUAL_LIST) * (1 + random_uniform_value(draw)) / 2);
}

/* The groups differ in size, so that a wrong scale shows. A large pool repeats its first pages. */
void fill_formatted(const Problem *problem, HostTensor *pool, uint64_t seed) {
  const RowFormat *format = row_format(problem->k_format);
  int64_t size = pool->shape[1], distinct = size ? DISTINCT_SLOTS / size + 1 : 0, bytes = size * format->bytes;
  for (int64_t slot = 0; slot < size * (distinct < pool->shape[0] ? distinct : pool->shape[0]); slot++) {
    double row[MAX_ROW_SIZE];
    for (int64_t column = 0, index = slot * MAX_ROW_SIZE; column < format->head_dim; column++, index++)
      row[column] = ldexp(random_normal_value(&(Draw){.bits = XXH3_64bits_withSeed(&index, sizeof index, seed)}),
                          (int)((slot + column / format->group) % 3) - 1);
    formatted_store(format, pool, slot, row);
  }
  for (int64_t page = distinct; size && page < pool->shape[0]; page++)
    memcpy((char *)pool->data + page * bytes, (char *)pool->data + page % distinct * bytes, bytes);
}

Maker *cache_maker(const Problem *problem, const char *tensor) {
  static const struct {
    const char *tensor;
    Maker *make;
  } makers[] = {
      {"block_table", page},          {"kv_page_indices", page},  {"cache_batch_idx", page},
      {"kv_indptr", first_page},      {"cache_seqlens", length},  {"kv_last_page_lens", last_page},
      {"out_descale", small_descale}, {"key_indices", key_index}, {"key_slots", key_slot},
      {"extra_key_slots", key_slot},  {"key_counts", key_count},  {"extra_key_counts", key_count},
      {"k_scales", descale},          {"key_ends", key_end},
  };
  for (size_t i = 0; i < COUNT_OF(makers) && (problem->op == ATTNC_OP_ATTENTION || problem->op == ATTNC_OP_INDEXER);
       i++)
    if (!strcmp(makers[i].tensor, tensor))
      return makers[i].make;
  return NULL;
}
