/* Assertions and fixtures that the API's tests share. */
#ifndef ATTNC_TEST_API_CHECK_H
#define ATTNC_TEST_API_CHECK_H

#include "attnc.h"

#include <setjmp.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>

#include <cmocka.h>
#undef fail /* lib/core/error.h has its own */

#define TEST(name) static void name(__attribute__((unused)) void **state)

/* Tests pass this to the calls that they check. */
extern attnc_error error;

#define assert_ok(call) check_status(call, ATTNC_OK, "", __FILE__, __LINE__)
#define assert_fails(call, status, text) check_status(call, status, text, __FILE__, __LINE__)
#define assert_contains(text, part) check_contains(text, part, __FILE__, __LINE__)
void check_status(attnc_status status, attnc_status expected, const char *text, const char *file, int line);
void check_contains(const char *text, const char *part, const char *file, int line);

/* A fresh folder for each test. ATTNC_CACHE_DIR is `cache_folder`, which lies in it and does not exist yet. */
extern char scratch_folder[96], cache_folder[112];
int scratch_setup(void **state);
int scratch_teardown(void **state);
#define SCRATCH_TEST(name) cmocka_unit_test_setup_teardown(name, scratch_setup, scratch_teardown)

void write_file(const char *path, const void *bytes, size_t size);
size_t read_file(const char *path, char *bytes, size_t capacity);

/* Runs `work` on `count` threads that start together, and requires each to return true. */
void in_threads(int count, bool (*work)(int index));

/* Whether ATTNC_TEST_LONG asks for the full counts, as `make test-long` does. */
bool is_long_run(void);

/* q, k, v, out and lse, contiguous but with their strides written out. */
enum { Q, K, V, OUT, LSE, ATTENTION_TENSORS };
typedef struct {
  int64_t batch, seq_q, seq_k, heads, kv_heads, head_dim;
} Sizes;
attnc_args attention_args(Sizes sizes, attnc_tensor tensors[ATTENTION_TENSORS]);

/* ---- Each system's own, in linux/system.c and windows/system.c ---- */

bool make_scratch_folder(void);

/* The number of files in the cache's folder that match a pattern, and the path of the first. */
size_t cache_files(const char *pattern, char first[256]);

/* For writing, by this user alone. */
FILE *open_private(const char *path);
bool move_file(const char *from, const char *to);
bool remove_file(const char *path); /* or an empty folder */
void let_others_write(const char *path, bool allowed);
void set_age(const char *path, int seconds);

/* What is written to standard error between the two calls. */
void capture_begin(void);
const char *capture_end(void);

/* Runs `work` in `count` processes at once, and requires each to return true. On Windows, a process starts with
 * nothing of this one's but its environment and a copy of `state`, which has static storage. */
void in_processes_sharing(int count, bool (*work)(int index), void *state, size_t size);
#define in_processes(count, work) in_processes_sharing(count, work, NULL, 0)

/* The bytes that the process has from malloc, on Linux. The tests that use it turn off glibc's own cache of freed
 * blocks. */
int64_t heap_bytes(void);

int open_files(void);

/* The name of a locale with a decimal comma. */
extern const char comma_locale[];

#ifdef _WIN32
int setenv(const char *name, const char *value, int replaces);
int unsetenv(const char *name);
#endif

#endif
