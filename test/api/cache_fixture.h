/* A cache in a fresh folder, whose entries all hold the same code. */
#ifndef ATTNC_TEST_API_CACHE_FIXTURE_H
#define ATTNC_TEST_API_CACHE_FIXTURE_H

#include "runtime/storage/cache.h"
#include "test/api/check.h"

extern Cache cache;

int cache_setup(void **state);
#define CACHE_TEST(name) cmocka_unit_test_setup_teardown(name, cache_setup, scratch_teardown)

attnc_status store(const char *key);

/* A hit must hold exactly what was stored. */
bool hits(const char *key);

const char *path_of(const char *key, const char *suffix);

/* Moves the cache to where `folder` and the environment put it, and gives that place. */
const char *located(const char *folder);

#endif
