#include "tools/attnc/formats/safetensors.h"

#include "lib/core/dtype.h"
#include "lib/core/error.h"
#include "tools/attnc/formats/files.h"

#include <jansson.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_HEADER = 4 << 20, WIDEST_ELEMENT = 8 };

static const char *const TYPE_NAMES[] = {
    [ATTNC_BF16] = "BF16",
    [ATTNC_FP16] = "F16",
    [ATTNC_F32] = "F32",
    [ATTNC_FP8_E4M3FN] = "F8_E4M3",
    [ATTNC_FP8_E4M3FNUZ] = "F8_E4M3FNUZ",
    [ATTNC_I32] = "I32",
    [ATTNC_I64] = "I64",
    [ATTNC_BOOL] = "BOOL",
    [ATTNC_I8] = "I8",
    [ATTNC_FP8_E5M2] = "F8_E5M2",
};

static attnc_status read_type(const char *name, HostTensor *tensor, attnc_error *error) {
  Choices choices = {0};
  for (size_t dtype = 0; dtype < COUNT_OF(TYPE_NAMES); dtype++) {
    if (!TYPE_NAMES[dtype])
      continue;
    if (strcmp(name, TYPE_NAMES[dtype]) == 0) {
      tensor->dtype = (attnc_dtype)dtype;
      return ATTNC_OK;
    }
    choices_add(&choices, TYPE_NAMES[dtype]);
  }
  return fail(error, ATTNC_INVALID, "its dtype is %.32s, and must be %s", name, choices.text);
}

static attnc_status read_shape(const json_t *shape, HostTensor *tensor, attnc_error *error) {
  if (!json_is_array(shape) || json_array_size(shape) > ATTNC_MAX_RANK)
    return fail(error, ATTNC_INVALID, "its shape must be a list of at most %d sizes", ATTNC_MAX_RANK);
  tensor->rank = (int)json_array_size(shape);
  for (int axis = 0; axis < tensor->rank; axis++) {
    const json_t *size = json_array_get(shape, axis);
    tensor->shape[axis] = json_integer_value(size);
    if (!json_is_integer(size) || tensor->shape[axis] < 0)
      return fail(error, ATTNC_INVALID, "its shape must hold whole numbers of at least 0");
  }
  return tensor_check_size(tensor, error);
}

typedef struct {
  json_int_t begin, end;
  const char *owner;
} Part;

/* The bytes after the header, and the parts of them that tensors have taken. */
typedef struct {
  const char *bytes;
  size_t size;
  int count;
  Part taken[MAX_TENSORS];
} Data;

static attnc_status take_part(Data *data, json_int_t begin, json_int_t end, const char *owner, attnc_error *error) {
  if ((size_t)end > data->size)
    return fail(error, ATTNC_INVALID, "the file is cut short: the data ends after %zu bytes, and needs %lld",
                data->size, end);
  for (int i = 0; i < data->count; i++)
    if (begin < end && begin < data->taken[i].end && data->taken[i].begin < end)
      return fail(error, ATTNC_INVALID, "its data_offsets overlap those of %s", data->taken[i].owner);
  if (begin < end)
    data->taken[data->count++] = (Part){begin, end, owner};
  return ATTNC_OK;
}

static attnc_status read_tensor(json_t *entry, Data *data, HostTensor *tensor, attnc_error *error) {
  const char *type;
  json_t *shape;
  json_int_t begin, end;
  json_error_t cause;
  if (json_unpack_ex(entry, &cause, 0, "{s:s, s:o, s:[II!]}", "dtype", &type, "shape", &shape, "data_offsets", &begin,
                     &end) != 0)
    return fail(error, ATTNC_INVALID, "it needs a dtype, a shape and two data_offsets: %s", cause.text);
  TRY(read_type(type, tensor, error));
  TRY(read_shape(shape, tensor, error));
  if (begin < 0 || end < begin || (size_t)(end - begin) != tensor_bytes(tensor))
    return fail(error, ATTNC_INVALID, "its data_offsets are %lld to %lld, but its type and shape need %zu bytes", begin,
                end, tensor_bytes(tensor));
  TRY(take_part(data, begin, end, tensor->name, error));
  TRY(tensor_allocate(tensor, error));
  memcpy(tensor->data, data->bytes + begin, tensor_bytes(tensor));
  return ATTNC_OK;
}

static attnc_status read_tensors(json_t *header, Data *data, TensorSet *set, attnc_error *error) {
  if (!json_is_object(header))
    return fail(error, ATTNC_INVALID, "the header must be a JSON object");
  for (void *at = json_object_iter(header); at; at = json_object_iter_next(header, at)) {
    const char *name = json_object_iter_key(at);
    if (strcmp(name, "__metadata__") == 0)
      continue;
    if (strlen(name) >= MAX_NAME)
      return fail(error, ATTNC_INVALID, "the name %.*s... is longer than %d bytes", MAX_NAME, name, MAX_NAME - 1);
    if (tensors_find(set, name))
      return fail(error, ATTNC_INVALID, "tensor %s is in an earlier input file too", name);
    if (set->count == MAX_TENSORS)
      return fail(error, ATTNC_INVALID, "a problem takes at most %d tensors", MAX_TENSORS);
    HostTensor *tensor = &set->items[set->count++];
    *tensor = (HostTensor){0};
    snprintf(tensor->name, sizeof tensor->name, "%s", name);
    attnc_status status = read_tensor(json_object_iter_value(at), data, tensor, error);
    if (status != ATTNC_OK)
      return fail(error, status, "tensor %s: %s", name, error->message);
  }
  return ATTNC_OK;
}

static attnc_status read_image(const char *image, size_t size, TensorSet *set, attnc_error *error) {
  uint64_t header_size;
  memcpy(&header_size, image, sizeof header_size);
  image += sizeof header_size;
  size -= sizeof header_size;
  if (header_size > size && memcmp(&header_size, "version ", sizeof header_size) == 0)
    return fail(error, ATTNC_INVALID, "this is a Git LFS pointer; `git lfs pull` fetches the file itself");
  if (header_size > size)
    return fail(error, ATTNC_INVALID, "not a safetensors file, or cut short: a header of %llu bytes cannot fit in %zu",
                (unsigned long long)header_size, size);
  if (header_size > MAX_HEADER)
    return fail(error, ATTNC_INVALID, "the header is larger than the limit of %d bytes", MAX_HEADER);
  json_error_t cause;
  json_t *header = json_loadb(image, header_size, JSON_REJECT_DUPLICATES | JSON_ALLOW_NUL, &cause);
  if (!header)
    return fail(error, ATTNC_INVALID, "not a safetensors file: its header is not valid JSON: %s", cause.text);
  attnc_status status = read_tensors(header, &(Data){image + header_size, size - header_size}, set, error);
  json_decref(header);
  return status;
}

static attnc_status read_mapped(OsHandle file, const OsFileInfo *info, TensorSet *set, attnc_error *error) {
  if (!info->is_regular)
    return fail(error, ATTNC_INVALID, "an input must be a regular file");
  if ((size_t)info->size < sizeof(uint64_t))
    return fail(error, ATTNC_INVALID, "not a safetensors file: it has only %lld bytes", (long long)info->size);
  const void *image;
  int cause = os_file_map(file, info->size, &image);
  if (cause)
    return fail(error, ATTNC_IO_FAILED, "%s", strerror(cause));
  attnc_status status = read_image(image, info->size, set, error);
  os_file_unmap(image, info->size);
  return status;
}

attnc_status safetensors_read(const char *path, TensorSet *set, attnc_error *error) {
  OsHandle file;
  OsFileInfo info;
  int cause = os_file_open(OS_NO_HANDLE, path, &file, &info);
  if (cause)
    return fail(error, ATTNC_INVALID, "cannot read %s: %s", path, strerror(cause));
  attnc_status status = read_mapped(file, &info, set, error);
  os_close(file);
  return status == ATTNC_OK ? status : fail(error, status, "%s: %s", path, error->message);
}

static json_t *describe(const HostTensor *tensor, size_t offset) {
  json_t *shape = json_array();
  for (int axis = 0; axis < tensor->rank; axis++)
    json_array_append_new(shape, json_integer(tensor->shape[axis]));
  return json_pack("{s:s, s:o, s:[II]}", "dtype", TYPE_NAMES[tensor->dtype], "shape", shape, "data_offsets",
                   (json_int_t)offset, (json_int_t)offset + (json_int_t)tensor_bytes(tensor));
}

attnc_status safetensors_write(const char *path, const HostTensor *const *tensors, int count, attnc_error *error) {
  enum { SIZE, HEADER, PADDING, FIRST_TENSOR };
  Bytes pieces[FIRST_TENSOR + MAX_TENSORS];
  int piece_count = FIRST_TENSOR;
  size_t offset = 0;
  json_t *header = json_object();
  bool complete = true;
  /* Wide types first, so that each tensor is aligned for a reader that maps the file. */
  for (int width = WIDEST_ELEMENT; width > 0; width /= 2)
    for (int i = 0; i < count; i++)
      if (dtype_size(tensors[i]->dtype) == width) {
        complete &= json_object_set_new(header, tensors[i]->name, describe(tensors[i], offset)) == 0;
        pieces[piece_count++] = (Bytes){tensors[i]->data, tensor_bytes(tensors[i])};
        offset += tensor_bytes(tensors[i]);
      }
  char *text = complete ? json_dumps(header, JSON_COMPACT) : NULL;
  json_decref(header);
  if (!text)
    return out_of_memory(error);
  pieces[HEADER] = (Bytes){text, strlen(text)};
  pieces[PADDING] = (Bytes){"       ", -strlen(text) % WIDEST_ELEMENT};
  uint64_t header_size = pieces[HEADER].size + pieces[PADDING].size;
  pieces[SIZE] = (Bytes){&header_size, sizeof header_size};
  attnc_status status = write_file(path, pieces, piece_count, error);
  free(text);
  return status;
}
