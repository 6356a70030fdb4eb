/* Finding, opening and timing devices. */
#include "lib/error.h"
#include "runtime/driver.h"
#include "runtime/library.h"

#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* A family of device names. The simulator is a HIP library that is opened by its own name. */
typedef struct {
  const char *prefix;
  const Driver *driver;
  bool is_simulator;
} Family;

static const Family families[] = {{"hip", &hip_driver}, {"cuda", &cuda_driver}, {"sim", &hip_driver, true}};

attnc_status driver_failure(const Device *device, int result, const char *function, attnc_error *error) {
  enum { OUT_OF_MEMORY = 2 }; /* in both drivers */
  const char *cause = device->driver->explain(device, result);
  return fail(error, result == OUT_OF_MEMORY ? ATTNC_OUT_OF_MEMORY : ATTNC_DRIVER_FAILED, "%s failed with error %d: %s",
              function, result, cause ? cause : "unknown error");
}

static attnc_status open_simulator(void **library, attnc_error *error) {
  return library_open_own("libattnc-sim.so", ATTNC_NO_DEVICE, library, error);
}

attnc_status simulator_function(const char *name, void **function, attnc_error *error) {
  void *library;
  TRY(open_simulator(&library, error));
  *function = dlsym(library, name);
  return *function ? ATTNC_OK : fail(error, ATTNC_NO_DEVICE, "libattnc-sim.so has no function %s", name);
}

static attnc_status bind_functions(Device *device, void *library, attnc_error *error) {
#define FUNCTION_ROW(field, hip_name, cuda_name, result, parameters)                                                   \
  {offsetof(DriverFunctions, field), hip_name, cuda_name},
  static const struct {
    size_t offset;
    const char *hip_name, *cuda_name;
  } rows[] = {DRIVER_FUNCTIONS(FUNCTION_ROW)};
  for (size_t i = 0; i < COUNT_OF(rows); i++) {
    const char *name = device->driver == &hip_driver ? rows[i].hip_name : rows[i].cuda_name;
    const void *call_and_name[] = {name ? dlsym(library, name) : NULL, name};
    if (name && !call_and_name[0])
      return fail(error, ATTNC_NO_DEVICE, "the driver has no %s; attnc needs %s or later", name,
                  device->driver->oldest_release);
    memcpy((char *)&device->api + rows[i].offset, (const void *)call_and_name, sizeof call_and_name);
  }
  return ATTNC_OK;
}

/* Drivers report the lack of a GPU in several ways, so any failure here means that. */
static attnc_status start_driver(const Family *family, Device *device, int *count, attnc_error *error) {
  *device = (Device){.driver = family->driver};
  void *library;
  TRY(family->is_simulator ? open_simulator(&library, error) : family->driver->open_library(&library, error));
  TRY(bind_functions(device, library, error));
  device->info.simulated = family->is_simulator || (family->driver == &hip_driver && dlsym(library, "attnc_sim_reset"));
  attnc_error cause;
  if (DRIVER_CALL(device, &cause, init, 0) || DRIVER_CALL(device, &cause, device_count, count) ||
      DRIVER_CALL(device, &cause, version, &device->info.driver_version))
    return fail(error, ATTNC_NO_DEVICE, "%s", cause.message);
  return *count > 0 ? ATTNC_OK : fail(error, ATTNC_NO_DEVICE, "the driver finds no device");
}

static attnc_status select_device(const Family *family, Device *device, int ordinal, attnc_error *error) {
  DeviceInfo *info = &device->info;
  device->ordinal = ordinal;
  TRY(device->driver->describe(device, error));
  if (family->is_simulator)
    snprintf(info->name, sizeof info->name, "%s:%s", family->prefix, info->target);
  else
    snprintf(info->name, sizeof info->name, "%s:%d", family->prefix, ordinal);
  return ATTNC_OK;
}

int device_list(DeviceInfo devices[MAX_DEVICES], bool with_simulator) {
  int listed = 0;
  for (const Family *family = families; family < families + COUNT_OF(families); family++) {
    Device device;
    int count;
    if ((family->is_simulator && !with_simulator) || start_driver(family, &device, &count, NULL))
      continue;
    for (int ordinal = 0; ordinal < count && listed < MAX_DEVICES; ordinal++)
      if (select_device(family, &device, ordinal, NULL) == ATTNC_OK)
        devices[listed++] = device.info;
  }
  return listed;
}

static attnc_status check_supported(const DeviceInfo *info, attnc_error *error) {
  attnc_error cause;
  if (target_check(info->target, &cause) == ATTNC_OK)
    return ATTNC_OK;
  return fail(error, ATTNC_UNSUPPORTED, "%s (%s) is not an AMD Instinct or NVIDIA Hopper GPU that attnc knows: its %s",
              info->name, info->product, cause.message);
}

/* With no name, takes the family's first device that attnc has code for. */
static attnc_status find_in_family(const Family *family, const char *name, Device *device, attnc_error *error) {
  int count;
  TRY(start_driver(family, device, &count, error));
  Choices present = {0};
  for (int ordinal = 0; ordinal < count; ordinal++) {
    TRY(select_device(family, device, ordinal, error));
    if (name ? same_word(name, device->info.name) : check_supported(&device->info, NULL) == ATTNC_OK)
      return check_supported(&device->info, error);
    choices_add(&present, device->info.name);
  }
  return name ? fail(error, ATTNC_NO_DEVICE, "choose %s", present.text) : check_supported(&device->info, error);
}

static attnc_status find_named(const char *name, Device *device, attnc_error *error) {
  char prefix[8] = "";
  size_t length = strcspn(name, ":");
  if (name[length] && length < sizeof prefix)
    memcpy(prefix, name, length);
  for (const Family *family = families; family < families + COUNT_OF(families); family++) {
    if (!same_word(prefix, family->prefix))
      continue;
    attnc_error cause;
    attnc_status status = find_in_family(family, name, device, &cause);
    if (status == ATTNC_NO_DEVICE)
      return fail(error, status, "there is no device %.100s: %s", name, cause.message);
    return status ? fail(error, status, "%s", cause.message) : status;
  }
  return fail(error, ATTNC_INVALID, "device is '%.100s', but must be hip:N, cuda:N or sim:ARCH", name);
}

static attnc_status find_first_gpu(Device *device, attnc_error *error) {
  attnc_error causes[2]; /* the first two families are the GPUs */
  for (size_t i = 0; i < COUNT_OF(causes); i++)
    if (find_in_family(&families[i], NULL, device, &causes[i]) == ATTNC_OK)
      return ATTNC_OK;
  for (size_t i = 0; i < COUNT_OF(causes); i++)
    if (causes[i].status != ATTNC_NO_DEVICE)
      return fail(error, causes[i].status, "%s", causes[i].message);
  return fail(error, ATTNC_NO_DEVICE, "there is no GPU (HIP: %s; CUDA: %s); the simulator is device sim:gfx942",
              causes[0].message, causes[1].message);
}

attnc_status device_open(const char *name, Device **device, attnc_error *error) {
  *device = NULL;
  Device *opened = malloc(sizeof *opened);
  if (!opened)
    return out_of_memory(error);
  attnc_status status = name ? find_named(name, opened, error) : find_first_gpu(opened, error);
  if (status != ATTNC_OK) {
    free(opened);
    return status;
  }
  status = opened->driver->attach ? opened->driver->attach(opened, error) : ATTNC_OK;
  if (status == ATTNC_OK)
    *device = opened;
  else
    device_close(opened);
  return status;
}

void device_close(Device *device) {
  if (device && device->driver->detach)
    device->driver->detach(device);
  free(device);
}

const DeviceInfo *device_info(const Device *device) { return &device->info; }

attnc_status device_fill(const Device *device, void *memory, uint8_t byte, size_t bytes, attnc_error *error) {
  RETURN_ON_DEVICE(device, error, bytes ? device->driver->fill(device, memory, byte, bytes, error) : ATTNC_OK);
}

/* Tries even if the device cannot be made current, since the alternative is a leak. */
void device_release(const Device *device, int (*release)(void *), void *handle) {
  if (!handle)
    return;
  Previous previous;
  bool entered = device->driver->enter(device, &previous, NULL) == ATTNC_OK;
  driver_check(device, release(handle), "", NULL);
  if (entered)
    device_leave(device, &previous, ATTNC_OK, NULL);
}

/* ---- Timers ---- */

static void release_events(const Device *device, DeviceTimer *timer) {
  device_release(device, device->api.event_destroy.call, timer->start);
  device_release(device, device->api.event_destroy.call, timer->stop);
  timer->start = timer->stop = NULL;
}

static attnc_status record_start(const Device *device, DeviceTimer *timer, attnc_error *error) {
  TRY(device->driver->create_event(device, &timer->start, error));
  TRY(device->driver->create_event(device, &timer->stop, error));
  return DRIVER_CALL(device, error, event_record, timer->start, timer->stream);
}

static attnc_status record_stop(const Device *device, DeviceTimer *timer, float *milliseconds, attnc_error *error) {
  TRY(DRIVER_CALL(device, error, event_record, timer->stop, timer->stream));
  TRY(DRIVER_CALL(device, error, event_wait, timer->stop));
  return DRIVER_CALL(device, error, event_elapsed, milliseconds, timer->start, timer->stop);
}

attnc_status device_timer_start(const Device *device, void *stream, DeviceTimer *timer, attnc_error *error) {
  *timer = (DeviceTimer){.stream = stream};
  Previous previous;
  TRY(device->driver->enter(device, &previous, error));
  attnc_status status = device_leave(device, &previous, record_start(device, timer, error), error);
  if (status != ATTNC_OK)
    release_events(device, timer);
  return status;
}

attnc_status device_timer_stop(const Device *device, DeviceTimer *timer, float *milliseconds, attnc_error *error) {
  Previous previous;
  attnc_status status = device->driver->enter(device, &previous, error);
  if (status == ATTNC_OK)
    status = device_leave(device, &previous, record_stop(device, timer, milliseconds, error), error);
  release_events(device, timer);
  return status;
}
