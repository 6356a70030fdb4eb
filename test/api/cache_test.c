/* The disk cache under damage and races. Each system's folder has the tests of its hostile folders. */
#include "test/api/cache_fixture.h"

#include <string.h>

TEST(every_truncation_and_flipped_bit_is_a_miss) {
  assert_ok(store("a"));
  const char *path = path_of("a", ".kernel");
  char bytes[256];
  size_t size = read_file(path, bytes, sizeof bytes);
  for (size_t length = 0; length <= size + 1; length++) {
    write_file(path, bytes, length);
    assert_int_equal(hits("a"), length == size);
  }
  for (size_t bit = 0; bit < 8 * size; bit++) {
    bytes[bit / 8] ^= 1 << bit % 8;
    write_file(path, bytes, size);
    assert_false(hits("a"));
    bytes[bit / 8] ^= 1 << bit % 8;
  }
  assert_ok(store("a"));
  assert_true(hits("a"));
}

TEST(another_key_under_the_same_name_is_a_miss) {
  assert_ok(store("a"));
  char path[256];
  cache_files("*", path);
  assert_true(move_file(path, path_of("b", ".kernel")));
  assert_false(hits("b"));
}

static bool race(int index) {
  for (int round = 0; round < 64; round++) {
    char key[] = {(char)('a' + (index + round) % 8), '\0'};
    hits(key);
    if (store(key) != ATTNC_OK || !hits(key))
      return false;
  }
  return true;
}

TEST(racing_processes_all_succeed) {
  in_processes_sharing(8, race, &cache, sizeof cache);
  assert_int_equal(cache_files("*", NULL), 8);
}

TEST(the_least_recently_used_goes_first) {
  static const char *const keys[] = {"a", "b", "c"};
  for (int i = 0; i < 3; i++) {
    assert_ok(store(keys[i]));
    set_age(path_of(keys[i], ".kernel"), 100 - i);
  }
  cache.max_bytes = 3 * (int64_t)read_file(path_of("a", ".kernel"), (char[256]){0}, 256);
  assert_true(hits("a"));
  assert_ok(store("d"));
  assert_true(hits("a") && !hits("b") && hits("c") && hits("d"));
  cache.max_bytes = 0;
  assert_fails(store("e"), ATTNC_IO_FAILED, "ATTNC_CACHE_MAX_MB");
}

TEST(the_newest_entry_stays_though_other_machines_clocks_run_ahead) {
  assert_ok(store("a"));
  set_age(path_of("a", ".kernel"), -3600);
  cache.max_bytes = (int64_t)read_file(path_of("a", ".kernel"), (char[256]){0}, 256);
  assert_ok(store("b"));
  assert_true(hits("b") && !hits("a"));
}

static bool race_to_fill(int index) {
  bool stored = true;
  for (int round = 'a'; round <= 'z'; round++) {
    char key[] = {(char)('a' + index), (char)round, '\0'};
    stored &= store(key) == ATTNC_OK;
    hits(key); /* it may be gone already, but never wrong */
  }
  return stored;
}

TEST(racing_processes_keep_to_the_size_limit) {
  assert_ok(store("ab"));
  cache.max_bytes = 12 * (int64_t)read_file(path_of("ab", ".kernel"), (char[256]){0}, 256);
  in_processes_sharing(8, race_to_fill, &cache, sizeof cache);
  assert_in_range(cache_files("*", NULL), 1, 12);
}

static void note_key(const CacheListing *listing, void *keys) {
  ((char *)keys)[strlen(keys)] = *(listing->key ? listing->key : "?");
}

TEST(listing_and_clearing_touch_only_entries) {
  char keys[8] = "";
  assert_ok(cache_list(&cache, note_key, keys, &error));
  assert_ok(store("a"));
  assert_ok(store("b"));
  set_age(path_of("b", ".kernel"), 10);
  write_file(path_of("c", ".kernel"), "damaged", 7);
  set_age(path_of("c", ".kernel"), 20);
  write_file(path_of("a", ".tuning"), "", 0);
  write_file(path_of("a", ".kernel.bak"), "", 0);
  assert_ok(cache_list(&cache, note_key, keys, &error));
  assert_string_equal(keys, "ab?");
  int removed;
  int64_t bytes;
  assert_ok(cache_clear(&cache, &removed, &bytes, &error));
  assert_true(removed == 3 && bytes > 7);
  assert_int_equal(cache_files("*", NULL), 2);
}

int main(void) {
  const struct CMUnitTest tests[] = {
      CACHE_TEST(every_truncation_and_flipped_bit_is_a_miss),
      CACHE_TEST(another_key_under_the_same_name_is_a_miss),
      CACHE_TEST(racing_processes_all_succeed),
      CACHE_TEST(the_least_recently_used_goes_first),
      CACHE_TEST(the_newest_entry_stays_though_other_machines_clocks_run_ahead),
      CACHE_TEST(racing_processes_keep_to_the_size_limit),
      CACHE_TEST(listing_and_clearing_touch_only_entries),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
