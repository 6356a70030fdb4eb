/* MinGW's header, and what glibc's has besides. libc.c defines those functions. */
#ifndef ATTNC_LIB_OS_WINDOWS_STDLIB_H
#define ATTNC_LIB_OS_WINDOWS_STDLIB_H

#include_next <stdlib.h>

void qsort_r(void *items, size_t count, size_t size, int (*compare)(const void *, const void *, void *), void *data);
void *reallocarray(void *items, size_t count, size_t size);

#endif
