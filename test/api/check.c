#include "test/api/check.h"

#include "lib/os/file.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>

attnc_error error;
char scratch_folder[96], cache_folder[112];

void check_contains(const char *text, const char *part, const char *file, int line) {
  if (strstr(text, part))
    return;
  print_error("expected \"%s\" in:\n%s\n", part, text);
  _fail(file, line);
}

void check_status(attnc_status status, attnc_status expected, const char *text, const char *file, int line) {
  if (status != expected || (status && error.status != status)) {
    print_error("expected %s, got %s: %s\n", attnc_status_name(expected), attnc_status_name(status),
                status ? error.message : "");
    _fail(file, line);
  }
  check_contains(error.message, text, file, line);
  error = (attnc_error){0};
}

int scratch_setup(void **state) {
  (void)state;
  static const char *const settings[] = {"ATTNC_LOG",         "ATTNC_TIME_KERNELS", "ATTNC_CACHE_MAX_MB",
                                         "ATTNC_SIM_DEVICES", "ATTNC_HIP_LIBRARY",  "ATTNC_CUDA_LIBRARY",
                                         "ATTNC_BUNDLES",     "ATTNC_NO_COMPILE"};
  for (size_t i = 0; i < sizeof settings / sizeof *settings; i++)
    unsetenv(settings[i]);
  if (!make_scratch_folder())
    return -1;
  snprintf(cache_folder, sizeof cache_folder, "%s/some/cache", scratch_folder);
  return setenv("ATTNC_CACHE_DIR", cache_folder, 1) || setenv("ATTNC_SIM_STRICT", "1", 1);
}

void write_file(const char *path, const void *bytes, size_t size) {
  FILE *file = open_private(path);
  assert_non_null(file);
  assert_int_equal(fwrite(bytes, 1, size, file), size);
  assert_int_equal(fclose(file), 0);
}

size_t read_file(const char *path, char *bytes, size_t capacity) {
  FILE *file = os_stream_open(path, "rb");
  assert_non_null(file);
  size_t size = fread(bytes, 1, capacity - 1, file);
  fclose(file);
  bytes[size] = '\0';
  return size;
}

typedef struct {
  pthread_t thread;
  pthread_barrier_t *start;
  bool (*work)(int index);
  int index;
  bool succeeded;
} Worker;

static void *run_worker(void *argument) {
  Worker *worker = argument;
  pthread_barrier_wait(worker->start);
  worker->succeeded = worker->work(worker->index);
  return NULL;
}

void in_threads(int count, bool (*work)(int index)) {
  Worker workers[count];
  pthread_barrier_t start;
  pthread_barrier_init(&start, NULL, count);
  for (int i = 0; i < count; i++) {
    workers[i] = (Worker){.start = &start, work, i};
    assert_int_equal(pthread_create(&workers[i].thread, NULL, run_worker, &workers[i]), 0);
  }
  int successes = 0;
  for (int i = 0; i < count; i++)
    successes += pthread_join(workers[i].thread, NULL) == 0 && workers[i].succeeded;
  pthread_barrier_destroy(&start);
  assert_int_equal(successes, count);
}

bool is_long_run(void) { return getenv("ATTNC_TEST_LONG"); }

attnc_args attention_args(Sizes sizes, attnc_tensor tensors[ATTENTION_TENSORS]) {
  static const char *const names[] = {"q", "k", "v", "out", "lse"};
  for (int i = 0; i < ATTENTION_TENSORS; i++) {
    bool is_key = i == K || i == V;
    attnc_tensor *tensor = &tensors[i];
    *tensor = (attnc_tensor){ATTNC_SIZE(attnc_tensor), .name = names[i], .rank = 4, .strided = true,
                             .shape = {sizes.batch, is_key ? sizes.seq_k : sizes.seq_q,
                                       is_key ? sizes.kv_heads : sizes.heads, sizes.head_dim}};
    if (i == LSE) {
      tensor->rank = 3;
      tensor->shape[1] = sizes.heads;
      tensor->shape[2] = sizes.seq_q;
    }
    int64_t stride = 1;
    for (int axis = tensor->rank - 1; axis >= 0; axis--) {
      tensor->strides[axis] = stride;
      stride *= tensor->shape[axis];
    }
  }
  return (attnc_args){ATTNC_SIZE(attnc_args), .tensor_count = ATTENTION_TENSORS, .tensors = tensors};
}
