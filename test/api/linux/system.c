#include "test/api/check.h"

#include <fcntl.h>
#include <ftw.h>
#include <glob.h>
#include <malloc.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

const char comma_locale[] = "comma";

bool make_scratch_folder(void) {
  snprintf(scratch_folder, sizeof scratch_folder, "/tmp/attnc-test-XXXXXX");
  return mkdtemp(scratch_folder);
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

FILE *open_private(const char *path) {
  int file = open(path, O_WRONLY | O_CREAT | O_TRUNC, 0600);
  return file < 0 ? NULL : fdopen(file, "w");
}

bool move_file(const char *from, const char *to) { return rename(from, to) == 0; }
bool remove_file(const char *path) { return remove(path) == 0; }
void let_others_write(const char *path, bool allowed) { assert_int_equal(chmod(path, allowed ? 0777 : 0700), 0); }

void set_age(const char *path, int seconds) {
  struct timespec then = {time(NULL) - seconds};
  assert_int_equal(utimensat(AT_FDCWD, path, (struct timespec[]){then, then}, 0), 0);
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

void in_processes_sharing(int count, bool (*work)(int index), void *state, size_t size) {
  (void)state, (void)size;
  for (int index = 0; index < count; index++)
    if (fork() == 0)
      _exit(!work(index));
  for (int index = 0; index < count; index++) {
    int status = -1;
    wait(&status);
    assert_int_equal(status, 0);
  }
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
