#ifndef ATTNC_TEST_API_FALLIBLE_HEAP_H
#define ATTNC_TEST_API_FALLIBLE_HEAP_H

#include <stdbool.h>

/* If it is set, it decides each allocation of the fallible libraries. */
__attribute__((visibility("default"))) extern bool (*allocation_fails)(void);

#endif
