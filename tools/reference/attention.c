/* Softmax attention in fp64, in the textbook's three steps: all scores of a row, their softmax, the weighted sum. */
#include "lib/core/error.h"
#include "tools/reference/dropout.h"
#include "tools/reference/parallel.h"
#include "tools/reference/reference.h"

#include <math.h>
#include <stdlib.h>

/* Queries of one sequence and KV head are taken together, so that each key is converted once for all of them. */
enum { BLOCK_QUERIES = 64 };

/* About ten seconds of one core. It is fixed, so that every machine checks the same rows. */
static const double AFFORDABLE_FLOPS = 0x1p36;

#if defined(__x86_64__)
#define VECTORIZED __attribute__((target_clones("avx2", "default")))
#else
#define VECTORIZED
#endif

typedef struct {
  const Operands *operands;
  Query *queries;
  int64_t query_count;
  int64_t *block_starts; /* indices into `queries`, with the end after the last */
  int64_t block_count;
  Expected *out, *lse;
} Job;

/* One block's work: `weights` is [count][keys], scores at first. */
typedef struct {
  const Operands *operands;
  const Query *queries;
  int64_t count;
  KeyRange ranges[BLOCK_QUERIES], span;
  double *weights, *q, *kv_row;
} Block;

static double *weights_of(const Block *block, int64_t query) {
  return &block->weights[query * (block->span.end - block->span.first)];
}

VECTORIZED static void compute_scores(const Block *block) {
  int width = block->operands->problem->head_dim;
  for (int64_t i = 0; i < block->count; i++)
    load_query(block->operands, &block->queries[i], &block->q[i * width]);
  for (int64_t key = block->span.first; key < block->span.end; key++) {
    load_key(block->operands, block->queries, key, block->kv_row);
    for (int64_t i = 0; i < block->count; i++) {
      double score = -INFINITY;
      if (key >= block->ranges[i].first && key < block->ranges[i].end &&
          pair_is_listed(block->operands, &block->queries[i], key)) {
        double product = 0;
#pragma omp simd reduction(+ : product) simdlen(16)
        for (int d = 0; d < width; d++)
          product += block->q[i * width + d] * block->kv_row[d];
        score = pair_score(block->operands, &block->queries[i], key, product);
      }
      weights_of(block, i)[key - block->span.first] = score;
    }
  }
}

/* A key under a bias such as -10000 counts as hidden. */
static double variance_of(const double *scores, int64_t keys) {
  enum { DEEPEST = 5000 };
  double top = -INFINITY, count = 0, sum = 0, squares = 0;
  for (int64_t key = 0; key < keys; key++)
    top = scores[key] > top ? scores[key] : top;
  for (int64_t key = 0; key < keys; key++) {
    double depth = top - scores[key];
    if (depth < DEEPEST) {
      count++;
      sum += depth;
      squares += depth * depth;
    }
  }
  return count > 0 ? squares / count - (sum / count) * (sum / count) : 0;
}

/* Turns scores into weights, and returns their LSE. */
static double softmax(double *row, int64_t keys, double sink) {
  double top = sink;
  for (int64_t key = 0; key < keys; key++)
    top = row[key] > top ? row[key] : top;
  double sum = sink == -INFINITY ? 0 : exp(sink - top);
  for (int64_t key = 0; key < keys; key++) {
    row[key] = row[key] == -INFINITY ? 0 : exp(row[key] - top);
    sum += row[key];
  }
  if (sum == 0)
    return -INFINITY;
  for (int64_t key = 0; key < keys; key++)
    row[key] /= sum;
  return top + log(sum);
}

static void drop_weights(const Block *block, int64_t query) {
  DropoutRow row = dropout_row(block->operands, &block->queries[query]);
  for (int64_t key = block->span.first; key < block->span.end && (row.threshold || row.factor != 1); key++)
    weights_of(block, query)[key - block->span.first] *= dropout_factor(&row, key);
}

VECTORIZED static void sum_values(const Block *block, double *restrict out) {
  int width = block->operands->problem->v_head_dim;
  for (int64_t key = block->span.first; key < block->span.end; key++) {
    load_value(block->operands, block->queries, key, block->kv_row);
    for (int64_t i = 0; i < block->count; i++) {
      double weight = weights_of(block, i)[key - block->span.first];
      if (weight == 0) /* a hidden key's value may be NaN */
        continue;
      for (int d = 0; d < width; d++)
        out[i * width + d] += weight * block->kv_row[d];
    }
  }
}

static bool attend_block(void *context, int64_t index) {
  const Job *job = context;
  const Problem *problem = job->operands->problem;
  int64_t first = job->block_starts[index];
  Block block = {job->operands, &job->queries[first], job->block_starts[index + 1] - first};
  for (int64_t i = 0; i < block.count; i++) {
    KeyRange range = block.ranges[i] = visible_range(job->operands, &block.queries[i]);
    block.span.first = i == 0 || range.first < block.span.first ? range.first : block.span.first;
    block.span.end = range.end > block.span.end ? range.end : block.span.end;
  }
  int64_t keys = block.span.end - block.span.first;
  block.weights =
      calloc(block.count * (keys + problem->head_dim) + problem->head_dim + problem->v_head_dim, sizeof *block.weights);
  if (!block.weights)
    return false;
  block.q = &block.weights[block.count * keys];
  block.kv_row = &block.q[block.count * problem->head_dim];

  compute_scores(&block);
  for (int64_t i = 0; i < block.count; i++) {
    job->lse->rows[first + i].score_variance = variance_of(weights_of(&block, i), keys);
    double lse = softmax(weights_of(&block, i), keys, sink_score(job->operands, &block.queries[i]));
    drop_weights(&block, i);
    job->lse->values[first + i] = lse;
    job->lse->rows[first + i].index = lse_index(job->operands, &block.queries[i]);
    job->out->rows[first + i].index = query_row(job->operands, &block.queries[i]);
    job->out->rows[first + i].exact = lse == -INFINITY;
  }
  sum_values(&block, &job->out->values[first * problem->v_head_dim]);
  free(block.weights);
  return true;
}

/* Visits every query: a KV head's queries together, in the order of their positions. */
static void for_each_query(const Operands *operands, void (*visit)(const Operands *, const Query *, void *),
                           void *context) {
  int64_t group = operands->heads / operands->kv_heads;
  for (int64_t index = 0; index < operands->sequence_count; index++) {
    Query query = {.sequence = sequence_at(operands, index)};
    for (int64_t kv_head = 0; kv_head < operands->kv_heads; kv_head++)
      for (query.q_idx = 0; query.q_idx < query.sequence.q_room; query.q_idx++)
        for (query.head = kv_head * group; query.head < (kv_head + 1) * group; query.head++)
          visit(operands, &query, context);
  }
}

typedef struct {
  double queries, flops;
} Totals;

static Totals count_totals(const Operands *operands) {
  Totals totals = {0};
  int64_t alike = visibility_varies_by_head(operands) ? 1 : operands->heads;
  double pair_flops = 2.0 * (operands->problem->head_dim + operands->problem->v_head_dim);
  for (int64_t index = 0; index < operands->sequence_count; index++) {
    Query query = {.sequence = sequence_at(operands, index)};
    totals.queries += (double)(query.sequence.q_room * operands->heads);
    for (; query.head < operands->heads; query.head += alike) {
      KeyCount previous = {0};
      for (query.q_idx = 0; query.q_idx < query.sequence.q_len; query.q_idx++)
        totals.flops += pair_flops * (double)(alike * count_visible_keys(operands, &query, &previous));
    }
  }
  return totals;
}

typedef struct {
  double share, phase;
  Query *queries; /* NULL to count only */
  int64_t count;
} Sample;

/* Steps of the golden ratio spread the sample evenly, and fall in with no tile size or head count. */
static void add_to_sample(const Operands *operands, const Query *query, void *context) {
  (void)operands;
  Sample *sample = context;
  sample->phase = fmod(sample->phase + 0.6180339887498949, 1);
  if (sample->phase >= sample->share && query->q_idx != 0 && query->q_idx != query->sequence.q_len - 1)
    return;
  if (sample->queries)
    sample->queries[sample->count] = *query;
  sample->count++;
}

static bool choose_queries(Job *job, int64_t rows) {
  Totals totals = count_totals(job->operands);
  double share = 1;
  if (rows == ROWS_AFFORDABLE && totals.flops > AFFORDABLE_FLOPS)
    share = AFFORDABLE_FLOPS / totals.flops;
  else if (rows > 0 && totals.queries > (double)rows)
    share = (double)rows / totals.queries;

  Sample sample = {.share = share};
  for_each_query(job->operands, add_to_sample, &sample);
  job->query_count = sample.count;
  job->queries = calloc(sample.count + 1, sizeof *job->queries);
  sample = (Sample){.share = share, .queries = job->queries};
  for_each_query(job->operands, add_to_sample, &sample);
  return job->queries != NULL;
}

static bool divide_into_blocks(Job *job) {
  job->block_starts = calloc(job->query_count + 1, sizeof *job->block_starts);
  if (!job->block_starts)
    return false;
  for (int64_t i = 0, start = 0; i < job->query_count; i++) {
    const Query *query = &job->queries[i], *leader = &job->queries[start];
    if (i == 0 || i - start == BLOCK_QUERIES || query->sequence.index != leader->sequence.index ||
        (job->operands->problem->key_run && query->q_idx != leader->q_idx) ||
        kv_head_of(job->operands, query) != kv_head_of(job->operands, leader))
      start = job->block_starts[job->block_count++] = i;
  }
  job->block_starts[job->block_count] = job->query_count;
  return true;
}

static attnc_status compute(const Operands *operands, int64_t rows, Expectation *expectation, attnc_error *error) {
  const Problem *problem = operands->problem;
  Job job = {.operands = operands};
  if (choose_queries(&job, rows) && divide_into_blocks(&job)) {
    job.out = expectation_add(expectation, (Expected){"out", MEASURE_ROWS, accuracy_limit(problem, LIMIT_OUTPUT),
                                                      job.query_count, problem->v_head_dim});
    job.lse =
        expectation_add(expectation, (Expected){"lse", MEASURE_LSE, 1, job.query_count, 1, .compute = problem->compute,
                                                .has_terms = lse_terms(problem_tensor(problem, "lse")) == 2});
  }
  bool done = job.out && job.lse && parallel_for(job.block_count, attend_block, &job);
  free(job.queries);
  free(job.block_starts);
  return done ? ATTNC_OK : fail(error, ATTNC_OUT_OF_MEMORY, "no host memory for the reference: check fewer rows");
}

attnc_status attention_reference(const Problem *problem, const TensorSet *tensors, int64_t rows,
                                 Expectation *expectation, attnc_error *error) {
  Operands operands;
  attnc_status status = operands_bind(problem, tensors, &operands, error);
  if (status == ATTNC_OK)
    status = compute(&operands, rows, expectation, error);
  operands_free(&operands);
  return status;
}

attnc_status attention_check(const Problem *problem, const TensorSet *tensors, attnc_error *error) {
  Operands operands;
  attnc_status status = operands_bind(problem, tensors, &operands, error);
  if (status == ATTNC_OK)
    status = operands_check(&operands, error);
  operands_free(&operands);
  return status;
}

double attention_flops(const Problem *problem, const TensorSet *tensors) {
  Operands operands;
  double flops = operands_bind(problem, tensors, &operands, NULL) == ATTNC_OK ? count_totals(&operands).flops : 0;
  operands_free(&operands);
  return problem->backward ? 2.5 * flops : flops;
}
