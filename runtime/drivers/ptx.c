/* Turning PTX into machine code with the assembler that comes with the CUDA driver.
 *
 * cuModuleLoadData uses the same library but keeps the result to itself. cuLinkComplete returns it, but assembles
 * relocatable code, in which setmaxnreg is ignored: the kernels then spill, and run at half their speed. */
#include "lib/core/error.h"
#include "lib/os/gpu_drivers.h"
#include "lib/os/library.h"
#include "runtime/drivers/driver.h"

#include <stdlib.h>

/* nvPTXCompiler.h's functions. */
typedef struct {
  int (*create)(void **job, size_t size, const char *ptx);
  int (*compile)(void *job, int option_count, const char *const *options);
  int (*destroy)(void **job);
  struct Output {
    int (*size)(void *job, size_t *size);
    int (*read)(void *job, void *bytes);
  } program, errors;
} Assembler;

static attnc_status open_assembler(Assembler *assembler, attnc_error *error) {
  const struct {
    const char *name;
    void *function;
  } rows[] = {
      {"nvPTXCompilerCreate", (void *)&assembler->create},
      {"nvPTXCompilerCompile", (void *)&assembler->compile},
      {"nvPTXCompilerDestroy", (void *)&assembler->destroy},
      {"nvPTXCompilerGetCompiledProgramSize", (void *)&assembler->program.size},
      {"nvPTXCompilerGetCompiledProgram", (void *)&assembler->program.read},
      {"nvPTXCompilerGetErrorLogSize", (void *)&assembler->errors.size},
      {"nvPTXCompilerGetErrorLog", (void *)&assembler->errors.read},
  };
  OsLibraryFault fault;
  void *library = os_library_open(os_ptx_assembler_library(), &fault);
  if (!library)
    return fail(error, ATTNC_DRIVER_FAILED, "the driver's PTX assembler cannot be used: %s", fault.text);
  for (size_t i = 0; i < COUNT_OF(rows); i++) {
    void *function = os_library_symbol(library, rows[i].name);
    if (!function)
      return fail(error, ATTNC_DRIVER_FAILED, "the driver's PTX assembler has no %s", rows[i].name);
    *(void **)rows[i].function = function;
  }
  return ATTNC_OK;
}

/* The bytes end in an extra zero, and are for the caller to free. */
static attnc_status take_output(const struct Output *output, void *job, char **bytes, size_t *size,
                                attnc_error *error) {
  int result = output->size(job, size);
  *bytes = result ? NULL : calloc(*size + 1, 1);
  if (!result && !*bytes)
    return out_of_memory(error);
  result = result ? result : output->read(job, *bytes);
  return result ? fail(error, ATTNC_DRIVER_FAILED, "the driver's PTX assembler failed with error %d", result)
                : ATTNC_OK;
}

static attnc_status run_job(const Assembler *assembler, void *job, char **output, size_t *size, attnc_error *error) {
  int result = assembler->compile(job, 1, (const char *[]){"--gpu-name=sm_90a"});
  TRY(take_output(result ? &assembler->errors : &assembler->program, job, output, size, error));
  return result ? fail(error, ATTNC_DRIVER_FAILED, "the driver's PTX assembler failed with error %d: %.800s", result,
                       *output)
                : ATTNC_OK;
}

attnc_status ptx_assemble(const Device *device, char **code, size_t *size, attnc_error *error) {
  (void)device;
  if (!os_ptx_assembler_library())
    return ATTNC_OK; /* the driver assembles the PTX as it loads it */
  Assembler assembler;
  TRY(open_assembler(&assembler, error));
  void *job;
  int result = assembler.create(&job, *size, *code);
  if (result)
    return fail(error, ATTNC_DRIVER_FAILED, "the driver's PTX assembler failed to start with error %d", result);
  char *output = NULL;
  attnc_status status = run_job(&assembler, job, &output, size, error);
  assembler.destroy(&job);
  free(*code);
  *code = output;
  return status;
}
