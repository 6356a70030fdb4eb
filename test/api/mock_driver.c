/* HIP's and CUDA's entry points over host memory. It records launches, and refuses what the real drivers document that
 * they refuse. */
#include "lib/os/memory.h"
#include "test/api/mock.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

MOCK_API Mock *mock_of_thread(void) {
  static _Thread_local Mock own;
  return &own;
}

enum { INVALID_VALUE = 1, NO_DEVICE = 100, INVALID_CONTEXT = 201, INVALID_PTX = 218, INJECTED = 999 };

static int outcome(void) { return ++mock.calls == mock.failing_call ? mock.hip_last_error = INJECTED : 0; }

#define MAY_FAIL()                                                                                                     \
  if (outcome())                                                                                                       \
  return INJECTED

#define IN_CONTEXT(call) return mock.cuda_context ? (call) : INVALID_CONTEXT

static void disturb_capture(void) {
  enum { RELAXED = 2 };
  mock.capture_invalidated |= mock.capturing && mock.capture_mode != RELAXED;
}

static int acquire(void **handle, size_t bytes) {
  *handle = (void *)INJECTED; /* no driver promises to leave it alone */
  MAY_FAIL();
  *handle = os_aligned_allocate(256, (bytes + 255) / 256 * 256);
  memset(*handle, 0, bytes);
  mock.live++;
  return 0;
}

/* A release that reports failure has still released. */
static int release(void *handle) {
  os_aligned_free(handle);
  mock.live--;
  mock.release_failed |= mock.calls + 1 == mock.failing_call;
  return outcome();
}

static int acquire_on_device(void **handle, size_t bytes) {
  disturb_capture();
  return acquire(handle, bytes);
}

static int release_on_device(void *handle) {
  disturb_capture();
  return release(handle);
}

static int give(int *result, int value) {
  MAY_FAIL();
  *result = value;
  return 0;
}

static int copy(void *to, const void *from, size_t bytes) {
  MAY_FAIL();
  memcpy(to, from, bytes);
  return 0;
}

static int fill(void *memory, int byte, size_t bytes) {
  MAY_FAIL();
  memset(memory, byte, bytes);
  return 0;
}

static int wait_for(void *handle) {
  (void)handle;
  mock.capture_invalidated |= mock.capturing;
  mock.waits++;
  return outcome();
}

typedef struct {
  char name[64];
  int max_shared;
} Function;

typedef struct {
  int count;
  Function functions[16];
} Module;

static int record(const Function *function, MockLaunch launch, void **pointers, void **extra) {
  MAY_FAIL();
  snprintf(launch.kernel, sizeof launch.kernel, "%s", function->name);
  if (extra) {
    if (extra[0] != (void *)1 || extra[2] != (void *)2 || extra[4] != (void *)3)
      return INVALID_VALUE;
    launch.size = *(size_t *)extra[3];
    memcpy(launch.arguments, extra[1], launch.size);
  }
  for (int i = 0; pointers && mock.cuda_argument_sizes[i]; i++) {
    memcpy(launch.arguments + launch.size, pointers[i], mock.cuda_argument_sizes[i]);
    launch.size += mock.cuda_argument_sizes[i];
  }
  mock.launches[mock.launch_count++ % MOCK_HISTORY] = launch;
  return 0;
}

/* ---- HIP ---- */

MOCK_API int hipInit(unsigned flags) { return flags ? INVALID_VALUE : outcome(); }
MOCK_API int hipDriverGetVersion(int *version) { return give(version, mock.hip_version); }
MOCK_API int hipGetDevice(int *device) { return give(device, mock.hip_device); }
MOCK_API int hipSetDevice(int device) { return give(&mock.hip_device, device); }
MOCK_API int hipMalloc(void **memory, size_t bytes) { return acquire_on_device(memory, bytes); }
MOCK_API int hipFree(void *memory) { return release_on_device(memory); }
MOCK_API int hipMemset(void *memory, int byte, size_t bytes) { return fill(memory, byte, bytes); }
MOCK_API int hipModuleUnload(void *module) { return release_on_device(module); }
MOCK_API int hipStreamSynchronize(void *stream) { return wait_for(stream); }
MOCK_API int hipEventCreate(void **event) { return acquire(event, 1); }
MOCK_API int hipEventSynchronize(void *event) { return wait_for(event); }
MOCK_API int hipEventDestroy(void *event) { return release(event); }
MOCK_API const char *hipGetErrorString(int error) { return error == INJECTED ? "injected fault" : "refused"; }
MOCK_API int hipHostUnregister(void *host) { return host ? outcome() : INVALID_VALUE; }

MOCK_API int hipHostRegister(void *host, size_t bytes, unsigned flags) {
  return host && bytes && !flags ? outcome() : INVALID_VALUE;
}

MOCK_API int hipMemcpy(void *to, const void *from, size_t bytes, int kind) {
  return kind == 1 || kind == 2 ? copy(to, from, bytes) : INVALID_VALUE;
}

MOCK_API int hipGetLastError(void) {
  int error = mock.hip_last_error;
  mock.hip_last_error = 0;
  return error;
}

MOCK_API int hipGetDeviceCount(int *count) {
  int found = 0;
  while (found < MOCK_DEVICES && mock.hip_architectures[found])
    found++;
  return found ? give(count, found) : NO_DEVICE;
}

MOCK_API int hipGetDevicePropertiesR0600(char *properties, int device) {
  MAY_FAIL();
  memset(properties, 0, 1472);
  snprintf(properties, 256, "Mock AMD");
  memcpy(properties + 288, &(size_t){(size_t)1 << 36}, sizeof(size_t));
  memcpy(properties + 336, (int[]){INT32_MAX, 65536, 65536}, 3 * sizeof(int));
  memcpy(properties + 388, &(int){mock.hip_units ? mock.hip_units : MOCK_UNITS}, sizeof(int));
  snprintf(properties + 1160, 256, "%s:sramecc+:xnack-", mock.hip_architectures[device]);
  return 0;
}

MOCK_API int hipDeviceGetAttribute(int *value, int attribute, int device) {
  (void)device;
  if (attribute == 10018 && mock.hip_dies)
    return give(value, mock.hip_dies);
  return mock.hip_last_error = INVALID_VALUE;
}

MOCK_API int hipModuleLoadData(void **module, const void *image) {
  snprintf(mock.loaded_image, sizeof mock.loaded_image, "%s", (const char *)image);
  return (uintptr_t)image % 8 ? INVALID_VALUE : acquire_on_device(module, sizeof(Module));
}

MOCK_API int hipModuleGetFunction(void **function, void *handle, const char *name) {
  MAY_FAIL();
  Module *module = handle;
  Function *found = &module->functions[module->count++];
  snprintf(found->name, sizeof found->name, "%s", name);
  found->max_shared = 48 << 10;
  *function = found;
  return 0;
}

MOCK_API int hipModuleLaunchKernel(void *function, unsigned x, unsigned y, unsigned z, unsigned block_x,
                                   unsigned block_y, unsigned block_z, unsigned shared, void *stream, void **pointers,
                                   void **extra) {
  MockLaunch launch = {"", {x, y, z}, block_x * block_y * block_z, shared, 0, stream, mock.hip_device};
  return record(function, launch, pointers, extra);
}

MOCK_API int hipStreamIsCapturing(void *stream, int *status) { return give(status, stream && mock.capturing); }

MOCK_API int hipThreadExchangeStreamCaptureMode(int *mode) {
  int previous = mock.capture_mode;
  mock.capture_mode = *mode;
  *mode = previous;
  return 0;
}

/* Writes hipPointerAttribute_t by its header's offsets. */
MOCK_API int hipPointerGetAttributes(int *attributes, const void *memory) {
  enum { DEVICE_MEMORY = 2 };
  bool is_special = memory == mock.special_memory.address;
  attributes[0] = is_special ? mock.special_memory.type : DEVICE_MEMORY;
  attributes[6] = is_special && mock.special_memory.is_managed;
  attributes[7] = is_special ? (int)mock.special_memory.flags : 0;
  return outcome();
}

MOCK_API int hipEventRecord(void *event, void *stream) {
  (void)stream;
  return event ? outcome() : INVALID_VALUE;
}

MOCK_API int hipEventElapsedTime(float *milliseconds, void *start, void *stop) {
  *milliseconds = 1.5F;
  return start != stop ? outcome() : INVALID_VALUE;
}

/* ---- CUDA ---- */

static int context_device(void) { return mock.cuda_context >= MOCK_OWN_CONTEXT ? 0 : (int)mock.cuda_context - 1; }

MOCK_API int cuInit(unsigned flags) { return mock.cuda_capabilities[0] ? hipInit(flags) : NO_DEVICE; }
MOCK_API int cuDriverGetVersion(int *version) { return give(version, mock.cuda_version); }
MOCK_API int cuDeviceGet(int *device, int ordinal) { return give(device, ordinal); }
MOCK_API int cuCtxGetDevice(int *device) { IN_CONTEXT(give(device, context_device())); }
MOCK_API int cuCtxGetCurrent(void **context) { return copy((void *)context, &mock.cuda_context, sizeof(void *)); }
MOCK_API int cuDevicePrimaryCtxRelease_v2(int device) { return device < MOCK_DEVICES ? release(NULL) : INVALID_VALUE; }
MOCK_API int cuMemAlloc_v2(void **memory, size_t bytes) { IN_CONTEXT(hipMalloc(memory, bytes)); }
MOCK_API int cuMemFree_v2(void *memory) { IN_CONTEXT(hipFree(memory)); }
MOCK_API int cuMemFreeHost(void *memory) { return cuMemFree_v2(memory); }
MOCK_API int cuMemcpyHtoD_v2(void *to, const void *from, size_t bytes) { IN_CONTEXT(copy(to, from, bytes)); }
MOCK_API int cuMemcpyDtoH_v2(void *to, const void *from, size_t bytes) { IN_CONTEXT(copy(to, from, bytes)); }
MOCK_API int cuMemsetD8_v2(void *memory, unsigned char byte, size_t bytes) { IN_CONTEXT(fill(memory, byte, bytes)); }
MOCK_API int cuLibraryUnload(void *library) { return hipModuleUnload(library); }
MOCK_API int cuThreadExchangeStreamCaptureMode(int *mode) { return hipThreadExchangeStreamCaptureMode(mode); }
MOCK_API int cuStreamSynchronize(void *stream) { IN_CONTEXT(wait_for(stream)); }
MOCK_API int cuStreamIsCapturing(void *stream, int *status) { IN_CONTEXT(hipStreamIsCapturing(stream, status)); }
MOCK_API int cuEventCreate(void **event, unsigned flags) { IN_CONTEXT(flags ? INVALID_VALUE : acquire(event, 1)); }
MOCK_API int cuEventRecord(void *event, void *stream) { IN_CONTEXT(hipEventRecord(event, stream)); }
MOCK_API int cuEventSynchronize(void *event) { return wait_for(event); }
MOCK_API int cuEventElapsedTime(float *time, void *start, void *stop) { return hipEventElapsedTime(time, start, stop); }
MOCK_API int cuEventDestroy_v2(void *event) { return release(event); }

MOCK_API int cuCtxSetCurrent(void *context) {
  if (context && (intptr_t)context == mock.destroyed_context)
    return INVALID_CONTEXT;
  return copy(&mock.cuda_context, (void *)&context, sizeof context);
}

MOCK_API int cuStreamGetGreenCtx(void *stream, void **green) {
  *green = mock.cuda_context == MOCK_GREEN_CONTEXT ? &mock : NULL;
  IN_CONTEXT(stream ? INVALID_VALUE : outcome());
}

/* The memory starts as anything but zeros. */
MOCK_API int cuMemHostAlloc(void **memory, size_t bytes, unsigned flags) {
  int result = flags > 7 ? INVALID_VALUE : cuMemAlloc_v2(memory, bytes);
  if (!result)
    memset(*memory, 0xff, bytes);
  return result;
}

MOCK_API int cuGetErrorString(int error, const char **text) {
  *text = hipGetErrorString(error);
  return 0;
}

MOCK_API int cuDeviceGetCount(int *count) {
  int found = 0;
  while (found < MOCK_DEVICES && mock.cuda_capabilities[found])
    found++;
  return give(count, found);
}

MOCK_API int cuDeviceGetName(char *name, int size, int device) {
  snprintf(name, size, "Mock NVIDIA %d", mock.cuda_capabilities[device]);
  return outcome();
}

MOCK_API int cuDeviceTotalMem_v2(size_t *bytes, int device) {
  *bytes = (size_t)(device + 1) << 36;
  return outcome();
}

MOCK_API int cuDeviceGetAttribute(int *value, int attribute, int device) {
  switch (attribute) {
  case 5: return give(value, INT32_MAX);
  case 6:
  case 7: return give(value, 65535);
  case 16: return give(value, MOCK_UNITS);
  case 75: return give(value, mock.cuda_capabilities[device] / 10);
  case 76: return give(value, mock.cuda_capabilities[device] % 10);
  default: return INVALID_VALUE;
  }
}

MOCK_API int cuDevicePrimaryCtxRetain(void **context, int device) {
  MAY_FAIL();
  *context = (void *)((intptr_t)device + 1);
  mock.live++;
  return 0;
}

MOCK_API int cuLibraryLoadData(void **library, const void *image, const int *jit_options, void **jit_values,
                               unsigned jit_count, const int *options, void **values, unsigned count) {
  bool has_options = jit_options || jit_values || jit_count || options || values || count;
  return has_options ? INVALID_VALUE : hipModuleLoadData(library, image);
}

MOCK_API int cuLibraryGetKernel(void **kernel, void *library, const char *name) {
  return hipModuleGetFunction(kernel, library, name);
}

MOCK_API int cuKernelSetAttribute(int attribute, int value, void *kernel, int device) {
  return attribute == 8 && device == context_device() ? give(&((Function *)kernel)->max_shared, value) : INVALID_VALUE;
}

/* The function would belong to this context alone, so a launch of it must not pass. */
MOCK_API int cuKernelGetFunction(void **function, void *kernel) {
  *function = NULL;
  IN_CONTEXT(kernel ? outcome() : INVALID_VALUE);
}

/* A job of the PTX assembler is its output's text. */
enum { JOB_BYTES = 256 };

MOCK_API int nvPTXCompilerCreate(void **job, size_t size, const char *ptx) {
  int result = acquire(job, JOB_BYTES);
  if (!result)
    snprintf(*job, JOB_BYTES, "assembled %.*s", (int)size, ptx);
  return result;
}

MOCK_API int nvPTXCompilerCompile(void *job, int count, const char *const *options) {
  if (count != 1 || strcmp(options[0], "--gpu-name=sm_90a") != 0 || mock.reject_ptx) {
    snprintf(job, JOB_BYTES, "line 1: mock syntax error");
    return INVALID_PTX;
  }
  mock.assemblies++;
  return outcome();
}

MOCK_API int nvPTXCompilerGetCompiledProgramSize(void *job, size_t *size) {
  *size = strlen(job);
  return outcome();
}

MOCK_API int nvPTXCompilerGetCompiledProgram(void *job, void *bytes) {
  memcpy(bytes, job, strlen(job));
  return outcome();
}

MOCK_API int nvPTXCompilerGetErrorLogSize(void *job, size_t *size) {
  return nvPTXCompilerGetCompiledProgramSize(job, size);
}

MOCK_API int nvPTXCompilerGetErrorLog(void *job, void *bytes) { return nvPTXCompilerGetCompiledProgram(job, bytes); }
MOCK_API int nvPTXCompilerDestroy(void **job) { return release(*job); }

static int record_cuda(Function *function, MockLaunch launch, void **pointers, void **extra) {
  bool valid = (int)launch.shared_bytes <= function->max_shared && !(launch.cluster && launch.grid[0] % launch.cluster);
  launch.context = mock.cuda_context;
  IN_CONTEXT(valid ? record(function, launch, pointers, extra) : INVALID_VALUE);
}

MOCK_API int cuLaunchKernel(void *function, unsigned x, unsigned y, unsigned z, unsigned block_x, unsigned block_y,
                            unsigned block_z, unsigned shared, void *stream, void **pointers, void **extra) {
  MockLaunch launch = {"", {x, y, z}, block_x * block_y * block_z, shared, 0, stream, context_device()};
  return record_cuda(function, launch, pointers, extra);
}

/* Reads CUlaunchConfig and CUlaunchAttribute by cuda.h's offsets, so that the runtime's own structs are checked. */
MOCK_API int cuLaunchKernelEx(const unsigned *config, void *function, void **pointers, void **extra) {
  void *stream;
  const unsigned *attribute;
  memcpy((void *)&stream, config + 8, sizeof stream);
  memcpy((void *)&attribute, config + 10, sizeof attribute);
  enum { CLUSTER = 4, STARTS_EARLY = 6, ATTRIBUTE_WORDS = 18 };
  unsigned cluster = 0, starts_early = 0;
  for (unsigned i = 0; i < config[12]; i++, attribute += ATTRIBUTE_WORDS) {
    if (attribute[0] == CLUSTER && attribute[3] == 1 && attribute[4] == 1)
      cluster = attribute[2];
    else if (attribute[0] == STARTS_EARLY)
      starts_early = attribute[2];
    else
      return INVALID_VALUE;
  }
  MockLaunch launch = {.grid = {config[0], config[1], config[2]},
                       .block = config[3] * config[4] * config[5],
                       .shared_bytes = config[6],
                       .cluster = cluster,
                       .starts_early = starts_early,
                       .stream = stream,
                       .device = context_device()};
  return record_cuda(function, launch, pointers, extra);
}

MOCK_API int cuTensorMapEncodeTiled(void *bytes, int type, uint32_t rank, void *address, const uint64_t *sizes,
                                    const uint64_t *strides, const uint32_t *box, const uint32_t *steps, int interleave,
                                    int swizzle, int promotion, int fill_kind) {
  MockMap map = {type, (int)rank, swizzle, fill_kind, address};
  bool valid = (uintptr_t)bytes % 64 == 0 && address && (uintptr_t)address % 16 == 0 && !interleave && promotion < 4;
  for (uint32_t axis = 0; axis < rank; axis++) {
    map.sizes[axis] = (uint32_t)sizes[axis];
    map.box[axis] = box[axis];
    valid &= sizes[axis] && box[axis] && box[axis] <= 256 && steps[axis] == 1;
    if (axis) {
      map.strides[axis - 1] = strides[axis - 1];
      valid &= strides[axis - 1] % 16 == 0 && strides[axis - 1] < (uint64_t)1 << 40;
    }
  }
  IN_CONTEXT(valid ? copy(bytes, &map, sizeof map) : INVALID_VALUE);
}
