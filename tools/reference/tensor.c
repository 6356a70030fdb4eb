#include "tools/reference/tensor.h"

#include "lib/core/dtype.h"
#include "lib/core/error.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

/* A float of 8 or 16 bits. Codes leave out the sign. */
typedef struct {
  int bits, fraction_bits, bias;
  unsigned largest;  /* the code of the largest finite value */
  unsigned infinity; /* zero if it has none */
  unsigned nan;      /* the sign bit alone, where that pattern stands for NaN and not for minus zero */
} SmallFloat;

static const SmallFloat BF16 = {16, 7, 127, 0x7f7f, 0x7f80, 0x7fc0};
static const SmallFloat FP16 = {16, 10, 15, 0x7bff, 0x7c00, 0x7e00};
static const SmallFloat E4M3FN = {8, 3, 7, 0x7e, 0, 0x7f};
static const SmallFloat E4M3FNUZ = {8, 3, 8, 0x7f, 0, 0x80};
static const SmallFloat E5M2 = {8, 2, 15, 0x7b, 0x7c, 0x7e};

static inline double power_of_two(int exponent) {
  uint64_t bits = (uint64_t)(exponent + 1023) << 52;
  double value;
  memcpy(&value, &bits, sizeof value);
  return value;
}

static inline double decode(const SmallFloat *format, unsigned bits) {
  unsigned sign = 1U << (format->bits - 1), code = bits & (sign - 1), one = 1U << format->fraction_bits;
  if (bits == format->nan || (code > format->largest && code != format->infinity))
    return NAN;
  int exponent = code < one ? 1 : (int)(code >> format->fraction_bits);
  unsigned significand = code < one ? code : one | (code & (one - 1));
  double magnitude =
      code > format->largest ? INFINITY : significand * power_of_two(exponent - format->bias - format->fraction_bits);
  return (1 - 2 * (int)(bits >> (format->bits - 1))) * magnitude;
}

static inline unsigned encode(const SmallFloat *format, double value) {
  if (isnan(value))
    return format->nan;
  unsigned code = isinf(value) && format->infinity ? format->infinity : format->largest;
  double magnitude = fabs(value);
  if (magnitude < decode(format, format->largest)) {
    int exponent = magnitude < power_of_two(1 - format->bias) ? 1 - format->bias : ilogb(magnitude);
    code = (unsigned)lrint(magnitude * power_of_two(format->fraction_bits - exponent)) +
           ((unsigned)(exponent + format->bias - 1) << format->fraction_bits);
  }
  unsigned bits = code | (unsigned)(signbit(value) != 0) << (format->bits - 1);
  return bits == format->nan ? 0 : bits;
}

static inline double element_at(attnc_dtype dtype, const void *data, int64_t index) {
  switch (dtype) {
  case ATTNC_BF16: return decode(&BF16, ((const uint16_t *)data)[index]);
  case ATTNC_FP16: return decode(&FP16, ((const uint16_t *)data)[index]);
  case ATTNC_FP8_E4M3FN: return decode(&E4M3FN, ((const uint8_t *)data)[index]);
  case ATTNC_FP8_E4M3FNUZ: return decode(&E4M3FNUZ, ((const uint8_t *)data)[index]);
  case ATTNC_FP8_E5M2: return decode(&E5M2, ((const uint8_t *)data)[index]);
  case ATTNC_F32: return ((const float *)data)[index];
  case ATTNC_I8: return ((const int8_t *)data)[index];
  case ATTNC_I32: return ((const int32_t *)data)[index];
  case ATTNC_I64: return (double)((const int64_t *)data)[index];
  default: return ((const uint8_t *)data)[index] != 0;
  }
}

static inline void set_element(attnc_dtype dtype, void *data, int64_t index, double value) {
  switch (dtype) {
  case ATTNC_BF16: ((uint16_t *)data)[index] = encode(&BF16, value); break;
  case ATTNC_FP16: ((uint16_t *)data)[index] = encode(&FP16, value); break;
  case ATTNC_FP8_E4M3FN: ((uint8_t *)data)[index] = encode(&E4M3FN, value); break;
  case ATTNC_FP8_E4M3FNUZ: ((uint8_t *)data)[index] = encode(&E4M3FNUZ, value); break;
  case ATTNC_FP8_E5M2: ((uint8_t *)data)[index] = encode(&E5M2, value); break;
  case ATTNC_F32: ((float *)data)[index] = (float)value; break;
  case ATTNC_I8: ((int8_t *)data)[index] = (int8_t)lrint(fmin(fmax(value, -INT8_MAX), INT8_MAX)); break;
  case ATTNC_I32: ((int32_t *)data)[index] = (int32_t)value; break;
  case ATTNC_I64: ((int64_t *)data)[index] = (int64_t)value; break;
  default: ((uint8_t *)data)[index] = value != 0;
  }
}

void tensor_load(const HostTensor *tensor, int64_t first, int64_t count, double *values) {
  for (int64_t i = 0; i < count; i++)
    values[i] = element_at(tensor->dtype, tensor->data, first + i);
}

double element_of(const HostTensor *tensor, int64_t index) {
  double value;
  tensor_load(tensor, index, 1, &value);
  return value;
}

void tensor_store(HostTensor *tensor, int64_t first, int64_t count, const double *values) {
  for (int64_t i = 0; i < count; i++)
    set_element(tensor->dtype, tensor->data, first + i, values[i]);
}

int64_t tensor_elements(const HostTensor *tensor) {
  int64_t elements = 1;
  for (int axis = 0; axis < tensor->rank; axis++)
    elements *= tensor->shape[axis];
  return elements;
}

size_t tensor_bytes(const HostTensor *tensor) { return (size_t)tensor_elements(tensor) * dtype_size(tensor->dtype); }

attnc_status tensor_check_size(const HostTensor *tensor, attnc_error *error) {
  double elements = 1;
  for (int axis = 0; axis < tensor->rank; axis++)
    elements *= fmax((double)tensor->shape[axis], 1);
  if (elements > 0x1p44)
    return fail(error, ATTNC_INVALID, "the shape of %s has %.3g elements, and may have at most 2^44", tensor->name,
                elements);
  return ATTNC_OK;
}

attnc_status tensor_allocate(HostTensor *tensor, attnc_error *error) {
  tensor->data = calloc(tensor_bytes(tensor) + 1, 1);
  if (!tensor->data)
    return fail(error, ATTNC_OUT_OF_MEMORY, "no host memory for the %zu bytes of %s", tensor_bytes(tensor),
                tensor->name);
  return ATTNC_OK;
}

attnc_status tensor_remember(HostTensor *tensor, attnc_error *error) {
  HostTensor copy = *tensor;
  TRY(tensor_allocate(&copy, error));
  tensor->before = memcpy(copy.data, tensor->data, tensor_bytes(tensor));
  return ATTNC_OK;
}

HostTensor tensor_before(const HostTensor *tensor) {
  HostTensor view = *tensor;
  view.data = tensor->before ? tensor->before : tensor->data;
  return view;
}

const HostTensor *tensors_find(const TensorSet *set, const char *name) {
  for (int i = 0; i < set->count; i++)
    if (strcmp(set->items[i].name, name) == 0)
      return &set->items[i];
  return NULL;
}

void tensors_free(TensorSet *set) {
  for (int i = 0; i < set->count; i++) {
    free(set->items[i].data);
    free(set->items[i].before);
  }
  set->count = 0;
}
