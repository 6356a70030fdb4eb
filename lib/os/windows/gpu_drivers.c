#include "lib/os/gpu_drivers.h"

#include "lib/os/environment.h"

#include <stdio.h>

const char *os_cuda_library(void) { return "nvcuda.dll"; }

/* It lies in the driver's private store, where only the driver looks for it. */
const char *os_ptx_assembler_library(void) { return NULL; }

const char os_hip_library_stem[] = "amdhip64";

/* The display driver puts its own into System32. A relative HIP_PATH would lead to the current folder. */
bool os_hip_library(int index, char name[OS_PATH_SIZE]) {
  static const int releases[] = {7, 6};
  const char *sdk = os_variable("HIP_PATH");
  bool in_sdk = index >= 2;
  if (index >= (sdk && os_path_is_absolute(sdk) ? 4 : 2))
    return false;
  snprintf(name, OS_PATH_SIZE, "%s%s%s_%d.dll", in_sdk ? sdk : "", in_sdk ? "\\bin\\" : "", os_hip_library_stem,
           releases[index % 2]);
  return true;
}

void os_hip_places(char words[OS_PATH_SIZE]) {
  snprintf(words, OS_PATH_SIZE, "of release 6 or 7 in System32, where AMD's driver puts it, or in %%HIP_PATH%%\\bin");
}

const char *os_hip_diagnosis(void) { return NULL; }
