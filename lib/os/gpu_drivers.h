/* Where this system keeps the GPU vendors' libraries. */
#ifndef ATTNC_LIB_OS_GPU_DRIVERS_H
#define ATTNC_LIB_OS_GPU_DRIVERS_H

#include "lib/os/path.h"

/* For os_library_open. */
const char *os_cuda_library(void);
const char *os_ptx_assembler_library(void); /* NULL where only the driver can open it */

/* What the file name of every HIP runtime starts with. */
extern const char os_hip_library_stem[];

/* The places to try for an installed HIP runtime, counted from 0. False past the last. */
bool os_hip_library(int index, char name[OS_PATH_SIZE]);

/* Those places in words. */
void os_hip_places(char words[OS_PATH_SIZE]);

/* What the system shows of why HIP finds no GPU, or NULL. */
const char *os_hip_diagnosis(void);

#endif
