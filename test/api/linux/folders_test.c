/* The disk cache in hostile folders, on a full disk, and with killed writers. */
#include "test/api/cache_fixture.h"

#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

/* The linker sends the cache's writes here. */
static enum { WRITE_WHOLE, WRITE_NOTHING, WRITE_PART, DIE_BEFORE, DIE_DURING, DIE_AFTER } next_write;

// NOLINTBEGIN(bugprone-reserved-identifier)
ssize_t __real_writev(int file, const struct iovec *parts, int count);
ssize_t __wrap_writev(int file, const struct iovec *parts, int count) {
  bool nothing = next_write == WRITE_NOTHING || next_write == DIE_BEFORE;
  bool part = next_write == WRITE_PART || next_write == DIE_DURING;
  errno = ENOSPC;
  ssize_t written = nothing ? -1 : __real_writev(file, parts, part ? 2 : count);
  if (next_write >= DIE_BEFORE)
    raise(SIGKILL);
  return written;
}
// NOLINTEND(bugprone-reserved-identifier)

static int setup(void **state) {
  next_write = WRITE_WHOLE;
  return cache_setup(state);
}
#define FOLDER_TEST(name) cmocka_unit_test_setup_teardown(name, setup, scratch_teardown)

TEST(an_entry_comes_back_from_a_private_folder) {
  assert_false(hits("a"));
  assert_int_equal(access(cache_folder, F_OK), -1);
  mode_t mask = umask(0);
  assert_ok(store("a"));
  umask(mask);
  assert_true(hits("a") && !hits("b"));
  struct stat status;
  assert_int_equal(stat(cache_folder, &status), 0);
  assert_int_equal(status.st_mode & 0777, 0700);
  assert_int_equal(cache_files("*", NULL), 1);
}

TEST(a_pipe_or_folder_in_place_of_an_entry_is_a_miss) {
  assert_ok(store("a"));
  assert_int_equal(mkfifo(path_of("pipe", ".kernel"), 0600), 0);
  assert_int_equal(mkdir(path_of("folder", ".kernel"), 0700), 0);
  assert_false(hits("pipe") || hits("folder"));
  assert_fails(store("folder"), ATTNC_IO_FAILED, "Is a directory");
  assert_int_equal(cache_files("*.attnc-tmp", NULL), 0);
}

TEST(what_others_can_write_is_not_trusted) {
  assert_ok(store("a"));
  for (mode_t others = S_IWOTH; others <= S_IWGRP; others <<= 3) {
    chmod(cache_folder, 0700 | others);
    assert_false(hits("a"));
    assert_fails(store("b"), ATTNC_IO_FAILED, "not trusted");
    chmod(cache_folder, 0755);
    chmod(path_of("a", ".kernel"), 0600 | others);
    assert_false(hits("a"));
    chmod(path_of("a", ".kernel"), 0444);
    assert_true(hits("a"));
  }
  if (chown(cache_folder, 12345, -1) == 0)
    assert_false(hits("a"));
}

static bool use_read_only(int index) {
  (void)index;
  const uid_t nobody = 65534; /* root could write anyway */
  return (geteuid() != 0 || seteuid(nobody) == 0) && hits("a") && store("b") == ATTNC_IO_FAILED;
}

TEST(a_read_only_folder_still_hits) {
  mode_t mask = umask(022);
  assert_ok(store("a"));
  umask(mask);
  chmod(scratch_folder, 0755);
  chmod(dirname(strdupa(cache_folder)), 0755);
  chmod(cache_folder, 0555);
  in_processes(1, use_read_only);
  chmod(cache_folder, 0700);
}

static bool store_past_the_file_limit(int index) {
  (void)index;
  return setrlimit(RLIMIT_FSIZE, &(struct rlimit){0, 0}) == 0 && store("a") == ATTNC_IO_FAILED;
}

TEST(a_full_disk_leaves_the_old_entry_and_no_litter) {
  assert_ok(store("a"));
  for (next_write = WRITE_NOTHING; next_write <= WRITE_PART; next_write++)
    assert_fails(store("a"), ATTNC_IO_FAILED, "No space left");
  next_write = WRITE_WHOLE;
  in_processes(1, store_past_the_file_limit);
  assert_true(hits("a"));
  assert_int_equal(cache_files("*", NULL), 1);
}

TEST(a_folder_that_cannot_exist_is_only_a_miss) {
  assert_ok(cache_locate("/dev/null/cache", &cache, &error));
  assert_fails(store("a"), ATTNC_IO_FAILED, "cannot create /dev/null/cache");
  assert_false(hits("a"));
}

TEST(a_killed_writer_blocks_nobody_and_is_cleaned_up) {
  for (next_write = DIE_BEFORE; next_write <= DIE_AFTER; next_write++) {
    if (fork() == 0)
      _exit(store("a"));
    int status = 0;
    wait(&status);
    assert_true(WIFSIGNALED(status) && !hits("a"));
  }
  next_write = WRITE_WHOLE;
  char path[256];
  assert_int_equal(cache_files("*.attnc-tmp", path), 3);
  set_age(path, 2 * 3600);
  snprintf(path, sizeof path, "%s/%032d.tmp", cache_folder, 0); /* as other programs name theirs */
  write_file(path, "mine", 4);
  set_age(path, 2 * 3600);
  assert_ok(store("a"));
  assert_true(hits("a") && cache_files("*.tmp", NULL) == 1);
  assert_int_equal(cache_files("*.attnc-tmp", NULL), 2);
}

TEST(the_environment_names_the_folder_and_its_size) {
  setenv("HOME", "/home/a", 1);
  setenv("XDG_CACHE_HOME", "/caches", 1);
  assert_string_equal(located("/given"), "/given");
  assert_string_equal(located(NULL), cache_folder);
  setenv("ATTNC_CACHE_DIR", "~/kernels", 1);
  assert_string_equal(located(NULL), "/home/a/kernels");
  setenv("ATTNC_CACHE_DIR", "", 1);
  assert_string_equal(located(NULL), "/caches/attnc");
  setenv("XDG_CACHE_HOME", "relative", 1);
  assert_string_equal(located(NULL), "/home/a/.cache/attnc");
  assert_int_equal(*located("relative"), '/');
  unsetenv("HOME");
  assert_string_equal(located(NULL), "");
  assert_fails(store("a"), ATTNC_IO_FAILED, "set ATTNC_CACHE_DIR");
  setenv("ATTNC_CACHE_MAX_MB", "3", 1);
  located(NULL);
  assert_int_equal(cache.max_bytes, 3 << 20);
  setenv("ATTNC_CACHE_MAX_MB", "2G", 1);
  assert_fails(cache_locate(NULL, &cache, &error), ATTNC_INVALID, "ATTNC_CACHE_MAX_MB is '2G'");
}

int main(void) {
  const struct CMUnitTest tests[] = {
      FOLDER_TEST(an_entry_comes_back_from_a_private_folder),
      FOLDER_TEST(a_pipe_or_folder_in_place_of_an_entry_is_a_miss),
      FOLDER_TEST(what_others_can_write_is_not_trusted),
      FOLDER_TEST(a_read_only_folder_still_hits),
      FOLDER_TEST(a_full_disk_leaves_the_old_entry_and_no_litter),
      FOLDER_TEST(a_folder_that_cannot_exist_is_only_a_miss),
      FOLDER_TEST(a_killed_writer_blocks_nobody_and_is_cleaned_up),
      FOLDER_TEST(the_environment_names_the_folder_and_its_size),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
