// libattnc-sim.so: a simulated AMD GPU (CDNA 2 to 4, RDNA 3 to 4) behind HIP's entry points.
//
// The library exports these HIP functions with HIP's own signatures:
//   hipInit, hipDriverGetVersion, hipRuntimeGetVersion, hipGetDeviceCount, hipGetDevice, hipSetDevice,
//   hipGetDevicePropertiesR0600, hipMalloc, hipFree, hipHostRegister, hipHostUnregister, hipMemcpy, hipMemcpyAsync,
//   hipMemset, hipMemsetAsync, hipModuleLoadData, hipModuleUnload, hipModuleGetFunction, hipModuleLaunchKernel,
//   hipStreamCreate, hipStreamDestroy, hipStreamSynchronize, hipStreamIsCapturing, hipDeviceSynchronize,
//   hipEventCreate, hipEventRecord, hipEventSynchronize, hipEventElapsedTime, hipEventDestroy, hipGetErrorString and
//   hipGetLastError.
//
// ATTNC_SIM_DEVICES lists the devices (default: gfx942, gfx950, gfx90a, then every Radeon). Device pointers are host
// pointers. A launch has finished when it returns. After a failure, hipGetErrorString of the returned code gives the
// whole message on that thread, and the library stays usable. It never prints, exits or installs a signal handler.
//
// A launch is also put through the timing model while a recorded event exists, so hipEventElapsedTime gives modelled
// time. gfx90a has no timing model: there hipEventElapsedTime fails with hipErrorNotSupported.
//
// The functions below are the simulator's own. Those that return int return a hipError_t. Settings, profiles and
// warnings belong to the calling thread, and returned text stays valid until that thread's next attnc_sim_ call.
#ifndef ATTNC_SIM_H
#define ATTNC_SIM_H

#include <stddef.h>

#ifdef __cplusplus
extern "C" {
#endif

#ifdef _WIN32
#define ATTNC_SIM_API
#else
#define ATTNC_SIM_API __attribute__((visibility("default")))
#endif

typedef enum {
  // Every workgroup runs, with every check. The default.
  ATTNC_SIM_EXECUTE = 0,
  // Launches are only timed: a sample of workgroups runs and writes nothing. A launch that is short, or that has a few
  // workgroups and multiplies no matrices, also runs whole.
  ATTNC_SIM_MODEL_ONLY = 1,
  // The same, but every launch that multiplies no matrices also runs whole.
  ATTNC_SIM_MODEL_PRODUCTS = 2,
} attnc_sim_mode;

// Published costs of vector ALU instructions disagree, so the timing model has both sets.
typedef enum {
  // LLVM's scheduling model: 4 cycles, transcendentals 16. The default.
  ATTNC_SIM_VALU_LLVM = 0,
  // A gfx950 microbenchmark: cheaper simple operations and transcendentals.
  ATTNC_SIM_VALU_MICROBENCHMARK = 1,
} attnc_sim_valu_costs;

// The timing model's only fitted parameters.
typedef struct {
  double gigahertz;             // the clock that the chip sustains with every compute unit busy
  double launch_microseconds;   // added to each launch
  double dispatch_microseconds; // from one workgroup's end to the start of the one that takes its place
  double idle_boost;            // idle units leave power over: the clock is divided by the busy share to this power
} attnc_sim_fit;

ATTNC_SIM_API int attnc_sim_set_mode(attnc_sim_mode mode);
ATTNC_SIM_API int attnc_sim_set_valu_costs(attnc_sim_valu_costs costs);
// For calibration. NULL brings back the shipped values.
ATTNC_SIM_API int attnc_sim_set_fit(const attnc_sim_fit *fit);
// 0 leaves out the fit's dispatch delay, and anything else brings it back.
ATTNC_SIM_API void attnc_sim_set_dispatch_delay(int on);

// The fitted clock is that of kernels whose matrix cores are only so busy. This gives the milliseconds by which the
// launches timed since attnc_sim_reset grow if the clock falls for busier ones, as it rises for idle compute units.
ATTNC_SIM_API double attnc_sim_power_charge(void);

// Fills `size` bytes of device memory with repeats of their first `period` bytes. If that is a megabyte or more, in
// whole pages, the repeats take no time and no host memory until they are written.
ATTNC_SIM_API int attnc_sim_repeat(void *memory, size_t period, size_t size);

// Forgets the profiles, traces, charges and warnings gathered so far.
ATTNC_SIM_API void attnc_sim_reset(void);

// Where the cycles went in the latest timed launch of each kernel, as lines of text. Empty if nothing was timed.
ATTNC_SIM_API const char *attnc_sim_profile(void);

// The same launches instruction by instruction: issue count and stall cycles beside the disassembly.
ATTNC_SIM_API const char *attnc_sim_annotated_code(void);

// Writes a per-wave timeline of one compute unit for the same launches, as JSON that Perfetto opens.
ATTNC_SIM_API int attnc_sim_write_trace(const char *path);

// One line for each instruction that broke a rule that shipped kernels are known to break unharmed. Empty if none did.
// With ATTNC_SIM_STRICT=1 in the environment, each of these is a fault instead.
ATTNC_SIM_API const char *attnc_sim_warnings(void);

// Describes each kernel of a code object without running it: registers, LDS, scratch, occupancy and the instruction
// mix of its hot loop, as lines of text. `dynamic_lds` is the shared memory that a launch would add, in bytes.
ATTNC_SIM_API int attnc_sim_inspect(const void *image, size_t size, unsigned dynamic_lds, const char **report);

#ifdef __cplusplus
}
#endif

#endif
