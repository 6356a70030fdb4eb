#include "lib/os/memory.h"

#include "lib/os/windows/win32.h"

#include <malloc.h>

/* Untouched pages take no memory, but Windows grants no more than memory and the page file could hold. */
void *os_pages_allocate(size_t size) { return VirtualAlloc(NULL, size, MEM_RESERVE | MEM_COMMIT, PAGE_READWRITE); }

void os_pages_free(void *pages, size_t size) {
  (void)size;
  VirtualFree(pages, 0, MEM_RELEASE);
}

/* Windows maps nothing over pages that are in use. */
size_t os_pages_repeat(void *pages, size_t period, size_t size) {
  (void)pages, (void)size;
  return period;
}

void *os_aligned_allocate(size_t alignment, size_t size) { return _aligned_malloc(size, alignment); }
void os_aligned_free(void *memory) { _aligned_free(memory); }
