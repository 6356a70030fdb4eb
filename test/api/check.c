#include "test/api/check.h"

#include <fcntl.h>
#include <ftw.h>
#include <glob.h>
#include <malloc.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

attnc_error error;
char scratch_folder[64], cache_folder[80];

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
  snprintf(scratch_folder, sizeof scratch_folder, "/tmp/attnc-test-XXXXXX");
  if (!mkdtemp(scratch_folder))
    return -1;
  snprintf(cache_folder, sizeof cache_folder, "%s/some/cache", scratch_folder);
  return setenv("ATTNC_CACHE_DIR", cache_folder, 1) || setenv("ATTNC_SIM_STRICT", "1", 1);
}

static int remove_one(const char *path, const struct stat *status, int kind, struct FTW *walk) {
  (void)status, (void)kind, (void)walk;
  return remove(path);
}

int scratch_teardown(void **state) {
  (void)state;
  return nftw(scratch_folder, remove_one, 16, FTW_DEPTH | FTW_PHYS);
}

size_t cache_files(const char *pattern, char first[256]) {
  char path[256];
  snprintf(path, sizeof path, "%s/%s", cache_folder, pattern);
  glob_t found;
  size_t count = glob(path, 0, NULL, &found) == 0 ? found.gl_pathc : 0;
  if (count && first)
    snprintf(first, 256, "%s", found.gl_pathv[0]);
  globfree(&found);
  return count;
}

void write_file(const char *path, const void *bytes, size_t size) {
  int file = open(path, O_WRONLY | O_CREAT | O_TRUNC, 0600);
  assert_int_equal(write(file, bytes, size), size);
  close(file);
}

size_t read_file(const char *path, char *bytes, size_t capacity) {
  int file = open(path, O_RDONLY);
  ssize_t size = file < 0 ? -1 : read(file, bytes, capacity - 1);
  close(file);
  assert_true(size >= 0);
  bytes[size < 0 ? 0 : size] = '\0';
  return size;
}

static int saved_stderr, captured;

void capture_begin(void) {
  saved_stderr = dup(STDERR_FILENO);
  captured = memfd_create("captured", 0);
  assert_int_equal(dup2(captured, STDERR_FILENO), STDERR_FILENO);
}

const char *capture_end(void) {
  static char text[8192];
  dup2(saved_stderr, STDERR_FILENO);
  ssize_t size = pread(captured, text, sizeof text - 1, 0);
  text[size < 0 ? 0 : size] = '\0';
  close(saved_stderr);
  close(captured);
  return text;
}

void in_processes(int count, bool (*work)(int index)) {
  for (int index = 0; index < count; index++)
    if (fork() == 0)
      _exit(!work(index));
  for (int index = 0; index < count; index++) {
    int status = -1;
    wait(&status);
    assert_int_equal(status, 0);
  }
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

__attribute__((weak)) size_t __sanitizer_get_current_allocated_bytes(void); // NOLINT(bugprone-reserved-identifier)

int64_t heap_bytes(void) {
  if (__sanitizer_get_current_allocated_bytes)
    return (int64_t)__sanitizer_get_current_allocated_bytes();
  struct mallinfo2 heap = mallinfo2();
  return (int64_t)(heap.uordblks + heap.hblkhd);
}

int open_files(void) {
  glob_t found;
  int count = glob("/proc/self/fd/*", 0, NULL, &found) == 0 ? (int)found.gl_pathc : 0;
  globfree(&found);
  assert_true(count > 0);
  return count;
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
