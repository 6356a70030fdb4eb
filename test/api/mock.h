/* Stand-ins for both GPU drivers and the compiler. Tests steer them, and read what they saw, through `mock`.
 * Each thread has its own, so that no lock of theirs hides a race of the runtime's. */
#ifndef ATTNC_TEST_API_MOCK_H
#define ATTNC_TEST_API_MOCK_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define MOCK_API __attribute__((visibility("default")))

enum { MOCK_DEVICES = 3, MOCK_UNITS = 100, MOCK_HISTORY = 8 };

typedef struct {
  char kernel[64];
  unsigned grid[3], block, shared_bytes, cluster;
  void *stream;
  int device;
  intptr_t context;
  size_t size;
  unsigned char arguments[1024]; /* from CUDA: one after another, with the sizes in `cuda_argument_sizes` */
  bool starts_early;
} MockLaunch;

/* What the mock writes into a tensor map's 128 bytes. */
typedef struct {
  int type, rank, swizzle, fill;
  void *address;
  uint32_t sizes[5], box[5];
  uint64_t strides[4];
} MockMap;

typedef struct {
  /* Set by tests. */
  const char *recipe, *build_id;
  const char *hip_architectures[MOCK_DEVICES]; /* ends at the first NULL */
  int cuda_capabilities[MOCK_DEVICES];         /* such as 90; ends at the first zero */
  int hip_version, cuda_version;
  int hip_units, hip_dies; /* zero for MOCK_UNITS, and for a HIP that knows of no dies */
  struct {
    const void *address; /* any other is plain device memory */
    int type, is_managed;
    unsigned flags;
  } special_memory;
  intptr_t destroyed_context;
  size_t cuda_argument_sizes[16];
  bool capturing, reject_ptx, compiler_lacks_memory;
  int failing_call; /* the driver call with this number fails */
  /* Current on the thread. CUDA's context n + 1 is device n's primary one, and those named below are on device 0. */
  int hip_device, capture_mode;
  intptr_t cuda_context;
  /* Seen. */
  int calls, compiles, assemblies, waits, launch_count;
  int live; /* allocations, modules, events, assembler jobs and holds on a primary context */
  int hip_last_error;
  bool release_failed, capture_invalidated;
  char schedule[64], loaded_image[256];
  MockLaunch launches[MOCK_HISTORY];
} Mock;

enum { MOCK_OWN_CONTEXT = 1000, MOCK_OTHER_CONTEXT, MOCK_GREEN_CONTEXT };

/* A DLL cannot export a thread's variable. */
MOCK_API Mock *mock_of_thread(void);
#undef mock /* cmocka has its own */
#define mock (*mock_of_thread())

#endif
