/* The HIP driver, for AMD GPUs and the simulator alike. */
#include "lib/error.h"
#include "runtime/driver.h"

#include <dlfcn.h>
#include <limits.h>
#include <link.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* The fields of hipDeviceProp_tR0600 that attnc reads. */
typedef struct {
  char name[256];
  char unused_a[32];
  size_t memory_bytes;
  char unused_b[40];
  int max_grid[3];
  char unused_c[40];
  int units;
  char unused_d[768];
  char architecture[256];
  char unused_e[56];
} HipProperties;
_Static_assert(sizeof(HipProperties) == 1472 && offsetof(HipProperties, memory_bytes) == 288 &&
                   offsetof(HipProperties, max_grid) == 336 && offsetof(HipProperties, units) == 388 &&
                   offsetof(HipProperties, architecture) == 1160,
               "HIP's layout");

static int note_loaded_runtime(struct dl_phdr_info *library, size_t size, void *path) {
  (void)size;
  if (strncmp(basename(library->dlpi_name), "libamdhip64", strlen("libamdhip64")) != 0)
    return 0;
  snprintf(path, PATH_MAX, "%s", library->dlpi_name);
  return 1;
}

/* A runtime that the process has loaded comes first: a second copy would not know its memory or its streams. */
static attnc_status open_library(void **library, attnc_error *error) {
  const char *named = secure_getenv("ATTNC_HIP_LIBRARY"), *rocm = secure_getenv("ROCM_PATH");
  if (named && *named) {
    *library = dlopen(named, RTLD_NOW | RTLD_LOCAL);
    return *library ? ATTNC_OK : fail(error, ATTNC_NO_DEVICE, "cannot open ATTNC_HIP_LIBRARY: %s", dlerror());
  }
  char loaded[PATH_MAX] = "", installed[PATH_MAX];
  dl_iterate_phdr(note_loaded_runtime, loaded);
  snprintf(installed, sizeof installed, "%s/lib/libamdhip64.so", rocm && *rocm ? rocm : "/opt/rocm");
  const char *paths[] = {loaded, "libamdhip64.so.7", "libamdhip64.so.6", installed};
  Choices tried = {0};
  for (size_t i = *loaded ? 0 : 1; i < COUNT_OF(paths); i++) {
    *library = dlopen(paths[i], RTLD_NOW | RTLD_LOCAL);
    if (*library)
      return ATTNC_OK;
    choices_add(&tried, paths[i]);
  }
  return fail(error, ATTNC_NO_DEVICE, "cannot open %s", tried.text);
}

/* HIP keeps an error until someone takes it, and the host program must not find ours. */
static const char *explain(const Device *device, int result) {
  const char *text = device->api.hip_error_text.call(result);
  device->api.hip_take_error.call();
  return text;
}

static attnc_status describe(Device *device, attnc_error *error) {
  HipProperties properties = {0};
  TRY(DRIVER_CALL(device, error, hip_properties, &properties, device->ordinal));
  DeviceInfo *info = &device->info;
  snprintf(info->product, sizeof info->product, "%.255s", properties.name);
  /* Features follow the name, as in "gfx942:sramecc+:xnack-". */
  snprintf(info->target, sizeof info->target, "%.*s", (int)strcspn(properties.architecture, ":"),
           properties.architecture);
  info->memory_bytes = (int64_t)properties.memory_bytes;
  info->units = properties.units;
  for (int axis = 0; axis < 3; axis++)
    info->max_grid[axis] = properties.max_grid[axis];
  info->max_grid_items = UINT32_MAX;
  return ATTNC_OK;
}

static attnc_status enter(const Device *device, Previous *previous, attnc_error *error) {
  TRY(DRIVER_CALL(device, error, hip_get_device, &previous->ordinal));
  previous->changed = previous->ordinal != device->ordinal;
  return previous->changed ? DRIVER_CALL(device, error, hip_set_device, device->ordinal) : ATTNC_OK;
}

static attnc_status restore(const Device *device, const Previous *previous, attnc_error *error) {
  return DRIVER_CALL(device, error, hip_set_device, previous->ordinal);
}

static attnc_status copy(const Device *device, void *to, const void *from, size_t bytes, bool to_device,
                         attnc_error *error) {
  enum { HOST_TO_DEVICE = 1, DEVICE_TO_HOST = 2 };
  return DRIVER_CALL(device, error, hip_copy, to, from, bytes, to_device ? HOST_TO_DEVICE : DEVICE_TO_HOST);
}

static attnc_status fill(const Device *device, void *memory, uint8_t byte, size_t bytes, attnc_error *error) {
  return DRIVER_CALL(device, error, hip_fill, memory, byte, bytes);
}

static attnc_status create_event(const Device *device, void **event, attnc_error *error) {
  return DRIVER_CREATE(device, error, hip_event_create, event);
}

static attnc_status prepare(const Device *device, const RecipeKernel *kernel, void *function, attnc_error *error) {
  (void)function;
  bool needs_cuda = kernel->cluster > 1;
  for (int i = 0; i < kernel->argument_count; i++)
    needs_cuda |= kernel->arguments[i].kind == ARGUMENT_TENSOR_MAP;
  if (needs_cuda)
    return fail(error, ATTNC_COMPILE_FAILED, "kernel %s needs a cluster or a tensor map, which %s lacks", kernel->name,
                device->info.target);
  return ATTNC_OK;
}

static attnc_status launch(const Device *device, const KernelLaunch *launch, void *stream, attnc_error *error) {
  enum { BUFFER_POINTER = 1, BUFFER_SIZE = 2, END = 3 };
  const RecipeKernel *kernel = launch->kernel;
  size_t bytes = kernel->argument_bytes;
  void *extra[] = {(void *)BUFFER_POINTER, launch->arguments, (void *)BUFFER_SIZE, &bytes, (void *)END};
  return DRIVER_CALL(device, error, launch, launch->function, launch->grid[0], launch->grid[1], launch->grid[2],
                     kernel->block, 1, 1, kernel->shared_bytes, stream, NULL, extra);
}

const Driver hip_driver = {
    .oldest_release = "ROCm 6.0",
    .open_library = open_library,
    .explain = explain,
    .describe = describe,
    .enter = enter,
    .restore = restore,
    .copy = copy,
    .fill = fill,
    .create_event = create_event,
    .prepare = prepare,
    .launch = launch,
};
