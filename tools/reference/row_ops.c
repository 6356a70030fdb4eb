/* Merge, quantise and append in fp64. They are cheap, so every row is checked. */
#include "lib/core/dtype.h"
#include "lib/core/error.h"
#include "lib/ops/steps.h"
#include "tools/reference/operands.h"
#include "tools/reference/steps.h"

#include <float.h>
#include <math.h>
#include <stdlib.h>

/* For results that only f32 arithmetic parts from the reference. */
static const double F32_LIMIT = 1e-5;

/* Attention widens caches of these types exactly, so they have a limit only as an append's result. */
static const double INT8_LIMIT = 1e-2, E5M2_LIMIT = 1e-1;

double no_flops(const Problem *problem, const TensorSet *tensors) {
  (void)problem, (void)tensors;
  return 0;
}

Expected *expect_whole(Expectation *expectation, const HostTensor *output, Measure measure, double limit) {
  int64_t width = measure == MEASURE_LSE ? 1 : width_of(output), rows = width ? tensor_elements(output) / width : 0;
  Expected *expected = expectation_add(expectation, (Expected){output->name, measure, limit, rows, width ? width : 1});
  for (int64_t row = 0; expected && row < rows; row++)
    expected->rows[row].index = row;
  return expected;
}

double output_limit(const Problem *problem, const HostTensor *output) {
  if (output->dtype == ATTNC_I8 || output->dtype == ATTNC_FP8_E5M2)
    return output->dtype == ATTNC_I8 ? INT8_LIMIT : E5M2_LIMIT;
  return fmax(dtype_limit(output->dtype, problem->rounding, LIMIT_OUTPUT), F32_LIMIT);
}

/* ---- Merge ---- */

/* Where a part's output and LSE start, as flat indices. */
typedef struct {
  const HostTensor *out, *lse;
  int64_t first_row;
} Part;

static Part part_at(const TensorSet *tensors, int64_t index, int64_t rows) {
  if (tensors_find(tensors, "out_parts"))
    return (Part){tensors_find(tensors, "out_parts"), tensors_find(tensors, "lse_parts"), index * rows};
  return (Part){tensors_find(tensors, index ? "out_b" : "out_a"), tensors_find(tensors, index ? "lse_b" : "lse_a")};
}

/* Less `top`, which comes off the first of two terms before the second is added. */
static double part_lse(Part part, int64_t index, double top) {
  int64_t terms = part.lse->rank - part.out->rank + 2, first = (part.first_row + index) * terms;
  double lse = element_of(part.lse, first) - top + (terms == 2 ? element_of(part.lse, first + 1) : 0);
  return lse == INFINITY ? -INFINITY : lse;
}

static void merge_row(const TensorSet *tensors, int64_t row, int64_t lse_at, Expected *out, Expected *lse) {
  const HostTensor *stacked = tensors_find(tensors, "out_parts");
  int64_t parts = stacked ? stacked->shape[0] : 2;
  double top = -DBL_MAX, sum = 0, *merged = &out->values[row * out->width];
  for (int64_t i = 0; i < parts; i++)
    top = fmax(top, part_lse(part_at(tensors, i, out->row_count), lse_at, 0));
  for (int64_t i = 0; i < parts; i++) {
    Part part = part_at(tensors, i, out->row_count);
    double weight = exp(part_lse(part, lse_at, top));
    sum += weight;
    for (int64_t d = 0; weight != 0 && d < out->width; d++)
      merged[d] += weight * element_of(part.out, (part.first_row + row) * out->width + d);
  }
  for (int64_t d = 0; sum != 0 && d < out->width; d++)
    merged[d] /= sum;
  out->rows[row].exact = sum == 0;
  lse->values[lse_at] = top + log(sum);
}

attnc_status merge_reference(const Problem *problem, const TensorSet *tensors, int64_t rows, Expectation *expectation,
                             attnc_error *error) {
  (void)rows;
  const HostTensor *result = tensors_find(tensors, "out");
  Expected *out = expect_whole(expectation, result, MEASURE_ROWS, output_limit(problem, result));
  Expected *lse = expect_whole(expectation, tensors_find(tensors, "lse"), MEASURE_LSE, 1);
  if (!out || !lse)
    return out_of_memory(error);
  lse->has_terms = lse_terms(problem_tensor(problem, "lse")) == 2;
  lse->row_count = out->row_count;
  int64_t length = result->shape[result->rank - 3], heads = result->shape[result->rank - 2];
  for (int64_t row = 0; row < out->row_count; row++) {
    int64_t head = row % heads, token = row / heads % length, sample = row / heads / length;
    merge_row(tensors, row, (sample * heads + head) * length + token, out, lse);
  }
  return ATTNC_OK;
}

/* ---- Quantise ---- */

static void quantise_values(attnc_dtype dtype, double descale, double *values, int64_t count) {
  for (int64_t d = 0; d < count; d++) {
    values[d] = descale == 0 ? 0 : values[d] / descale;
    values[d] = isinf(values[d]) ? copysign(DBL_MAX, values[d]) : values[d]; /* which saturates even in e5m2 */
  }
  round_values(dtype, values, count);
}

/* Which descale a row of x has, or -1 if it is in no sequence. */
static int64_t descale_index(const TensorSet *tensors, const HostTensor *descale, int64_t row) {
  const HostTensor *x = tensors_find(tensors, "x"), *offsets = tensors_find(tensors, "cu_seqlens_q");
  if (descale->rank == 1)
    return 0;
  int64_t heads = x->shape[x->rank - 2], token = row / heads, sample = offsets ? -1 : token / x->shape[1];
  while (offsets && sample + 1 < offsets->shape[0] && element_of(offsets, sample + 1) <= (double)token)
    sample++;
  bool inside = sample >= 0 && sample < descale->shape[0];
  return inside ? sample * descale->shape[1] + row % heads / (heads / descale->shape[1]) : -1;
}

static void find_descales(const TensorSet *tensors, const HostTensor *descale, attnc_dtype fp8, double *descales) {
  const HostTensor *x = tensors_find(tensors, "x");
  int64_t width = width_of(x);
  for (int64_t row = 0; row < tensor_elements(x) / width; row++) {
    int64_t index = descale_index(tensors, descale, row);
    for (int64_t d = 0; index >= 0 && d < width; d++) {
      double size = fabs(element_of(x, row * width + d));
      descales[index] = isfinite(size) ? fmax(descales[index], size) : descales[index];
    }
  }
  double largest = INFINITY;
  round_values(fp8, &largest, 1);
  for (int64_t i = 0; i < tensor_elements(descale); i++)
    descales[i] = descales[i] == 0 ? 1 : fmax(descales[i] / largest, FLT_MIN);
}

attnc_status quantise_reference(const Problem *problem, const TensorSet *tensors, int64_t rows,
                                Expectation *expectation, attnc_error *error) {
  (void)rows;
  const HostTensor *result = tensors_find(tensors, "out"), *fixed = tensors_find(tensors, "fixed_descale");
  const HostTensor *descale = fixed ? fixed : tensors_find(tensors, "descale");
  Expected *out = expect_whole(expectation, result, MEASURE_ROWS, output_limit(problem, result));
  Expected *found = fixed ? NULL : expect_whole(expectation, descale, MEASURE_ROWS, F32_LIMIT);
  if (!out || (!fixed && !found))
    return out_of_memory(error);
  if (found)
    find_descales(tensors, descale, result->dtype, found->values);
  tensor_load(tensors_find(tensors, "x"), 0, out->row_count * out->width, out->values);
  for (int64_t row = 0; row < out->row_count; row++) {
    int64_t index = descale_index(tensors, descale, row);
    double divisor = index < 0 ? 0 : found ? found->values[index] : element_of(descale, index);
    quantise_values(result->dtype, divisor, &out->values[row * out->width], out->width);
  }
  return ATTNC_OK;
}

attnc_status quantise_check(const Problem *problem, const TensorSet *tensors, attnc_error *error) {
  (void)problem;
  const HostTensor *offsets = tensors_find(tensors, "cu_seqlens_q");
  double least = 0, rows = (double)tensors_find(tensors, "x")->shape[0];
  for (int64_t i = 0; offsets && i < offsets->shape[0]; least = element_of(offsets, i++))
    if (element_of(offsets, i) < least || element_of(offsets, i) > rows)
      return fail(error, ATTNC_INVALID, "element %lld of cu_seqlens_q is %.0f, but must be from %.0f to x's %.0f rows",
                  (long long)i, element_of(offsets, i), least, rows);
  return ATTNC_OK;
}

/* ---- Append ---- */

/* Where a new token goes. */
typedef struct {
  int64_t slot; /* counted through the pages; negative for nowhere */
  int64_t sample, place;
} Destination;

static double new_descale(const Problem *problem, const TensorSet *tensors, char side, int64_t page, int64_t sample,
                          int64_t head) {
  const HostTensor *per_page = side_tensor(problem, tensors, side, "_page_descale");
  const HostTensor *descale = per_page ? per_page : side_tensor(problem, tensors, side, "_descale");
  if (!descale)
    return 1;
  return element_of(descale, descale->rank == 1 ? 0 : (per_page ? page : sample) * descale->shape[1] + head);
}

static double descale_of_row(attnc_dtype dtype, const double *values, int64_t count) {
  double peak = 0;
  for (int64_t d = 0; d < count; d++) {
    if (isnan(values[d]) && dtype == ATTNC_I8)
      return NAN;
    peak = isfinite(values[d]) ? fmax(peak, fabs(values[d])) : peak;
  }
  return fmax(peak / dtype_info(dtype)->largest, LEAST_DESCALE);
}

/* Each descale is a row of its own, and so far untouched. A norm or rotary may round a row's peak either way. */
static Expected *expect_descales(const Problem *problem, const HostTensor *descales, const HostTensor *new_rows,
                                 Expectation *expectation) {
  const char *name = *descales->name == 'k' ? "k_token_descale" : "v_token_descale";
  double limit = has_norm_or_rotary(problem) ? output_limit(problem, new_rows) : F32_LIMIT;
  Expected *expected =
      expectation_add(expectation, (Expected){name, MEASURE_ROWS, limit, tensor_elements(descales), 1});
  if (!expected)
    return NULL;
  HostTensor before = tensor_before(descales);
  tensor_load(&before, 0, expected->row_count, expected->values);
  for (int64_t row = 0; row < expected->row_count; row++)
    expected->rows[row] = (ExpectedRow){row, .exact = true, .untouched = true};
  return expected;
}

/* The rows that no token goes to must keep their values. They also count as no row for the error of the others. */
static attnc_status expect_cache(const Problem *problem, const TensorSet *tensors, char side,
                                 const Destination *destinations, Expectation *expectation, attnc_error *error) {
  const HostTensor *cache = side_tensor(problem, tensors, side, ""),
                   *new_rows = side_tensor(problem, tensors, side, "_new");
  const RowFormat *format = row_format(problem->k_format);
  HostTensor decoded = *cache;
  decoded.shape[3] = width_of(new_rows);
  Expected *expected = expect_whole(expectation, &decoded, MEASURE_ROWS, output_limit(problem, cache));
  const HostTensor *descales = side_tensor(problem, tensors, side, "_token_descale");
  Expected *found = descales ? expect_descales(problem, descales, new_rows, expectation) : NULL;
  if (!expected || (descales && !found))
    return out_of_memory(error);
  expected->name = side == 'k' ? "k" : "v"; /* which outlasts a copy of the set */
  HostTensor before = tensor_before(cache);
  expected->format = format;
  for (int64_t slot = 0; format && slot < expected->row_count; slot++)
    formatted_load(format, &before, slot, &expected->values[slot * expected->width]);
  if (!format)
    tensor_load(&before, 0, tensor_elements(cache), expected->values);
  for (int64_t row = 0; row < expected->row_count; row++)
    expected->rows[row].exact = expected->rows[row].untouched = true;
  int64_t heads = cache->shape[2], width = expected->width;
  for (int64_t row = 0; row < tensor_elements(new_rows) / width; row++) {
    Destination to = destinations[row / heads];
    if (to.slot < 0 || to.slot >= cache->shape[0] * cache->shape[1])
      continue;
    int64_t at = to.slot * heads + row % heads;
    double *values = &expected->values[at * width];
    expected->rows[at] = (ExpectedRow){at};
    embed_row(problem, tensors, side, new_rows, row, to.place, values);
    if (format) /* any scales will do that keep the values */
      continue;
    double descale = found ? descale_of_row(cache->dtype, values, width)
                           : new_descale(problem, tensors, side, to.slot / cache->shape[1], to.sample, row % heads);
    if (found) {
      found->rows[at] = (ExpectedRow){at};
      found->values[at] = descale;
    }
    if (dtype_is_quantised(cache->dtype))
      quantise_values(cache->dtype, descale, values, width);
    round_values(cache->dtype, values, width);
  }
  return ATTNC_OK;
}

static int64_t new_token_count(const TensorSet *tensors) {
  const HostTensor *rows = tensors_find(tensors, "k_new");
  return rows->rank == 3 ? rows->shape[0] : rows->shape[0] * rows->shape[1];
}

static attnc_status end_of_sequence(const Operands *operands, int64_t index, Destination *destinations,
                                    attnc_error *error) {
  const HostTensor *rows = tensors_find(operands->tensors, "k_new");
  Sequence sequence = sequence_at(operands, index);
  int64_t first = rows->rank == 3 ? sequence.q_start : index * rows->shape[1];
  int64_t count =
      rows->rank == 3 || (operands->q_lens && sequence.q_len < rows->shape[1]) ? sequence.q_len : rows->shape[1];
  for (int64_t i = 0, place = sequence.kv_len - count; destinations && i < count; i++, place++)
    destinations[first + i] = (Destination){place < 0 ? -1 : cached_token(operands, index, place), index, place};
  if (!destinations && count > sequence.kv_len)
    return fail(error, ATTNC_INVALID,
                "sequence %lld has %lld new tokens, but its length in the cache, which must include them, is %lld",
                (long long)index, (long long)count, (long long)sequence.kv_len);
  return ATTNC_OK;
}

/* Without `destinations`, it refuses tokens that have none. */
static attnc_status ends_of_sequences(const Problem *problem, const TensorSet *tensors, Destination *destinations,
                                      attnc_error *error) {
  Operands operands;
  attnc_status status = operands_bind(problem, tensors, &operands, error);
  for (int64_t index = 0; status == ATTNC_OK && index < operands.sequence_count; index++)
    status = end_of_sequence(&operands, index, destinations, error);
  operands_free(&operands);
  return status;
}

attnc_status check_new_tokens(const Problem *problem, const TensorSet *tensors, attnc_error *error) {
  TRY(attention_check(problem, tensors, error));
  return ends_of_sequences(problem, tensors, NULL, error);
}

static attnc_status expect_caches(const Problem *problem, const TensorSet *tensors, Destination *destinations,
                                  Expectation *expectation, attnc_error *error) {
  const HostTensor *slots = problem->op == ATTNC_OP_APPEND ? tensors_find(tensors, "slots") : NULL;
  for (int64_t token = 0; token < new_token_count(tensors); token++)
    destinations[token].slot = slots ? (int64_t)element_of(slots, token) : -1;
  if (!slots)
    TRY(ends_of_sequences(problem, tensors, destinations, error));
  TRY(expect_cache(problem, tensors, 'k', destinations, expectation, error));
  return problem->v_in_k ? ATTNC_OK : expect_cache(problem, tensors, 'v', destinations, expectation, error);
}

attnc_status append_reference(const Problem *problem, const TensorSet *tensors, int64_t rows, Expectation *expectation,
                              attnc_error *error) {
  (void)rows;
  Destination *destinations = calloc(new_token_count(tensors) + 1, sizeof *destinations);
  attnc_status status =
      destinations ? expect_caches(problem, tensors, destinations, expectation, error) : out_of_memory(error);
  free(destinations);
  return status;
}
