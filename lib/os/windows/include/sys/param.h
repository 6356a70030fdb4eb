/* MinGW's header lacks the macros for integers. */
#ifndef ATTNC_LIB_OS_WINDOWS_SYS_PARAM_H
#define ATTNC_LIB_OS_WINDOWS_SYS_PARAM_H

#include <limits.h>

#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define howmany(x, unit) (((x) + (unit) - 1) / (unit))
#define roundup(x, unit) (howmany(x, unit) * (unit))
#define powerof2(x) (((x) & ((x) - 1)) == 0)

#endif
