/* Element types. attnc_dtype_name gives their names. */
#ifndef ATTNC_LIB_DTYPE_H
#define ATTNC_LIB_DTYPE_H

#include "attnc.h"
#include "lib/text.h"

/* A set of types. */
typedef uint32_t DtypeSet;
#define DTYPE_BIT(dtype) ((DtypeSet)1 << (dtype))
#define ALL_DTYPES (~(DtypeSet)0)

/* In bytes; zero if there is no such type. */
int dtype_size(attnc_dtype dtype);

/* Also takes PyTorch's names, such as "bfloat16". ATTNC_DTYPE_DEFAULT if there is no such type. */
attnc_dtype dtype_from_name(const char *name);

Choices dtype_choices(DtypeSet set);

#endif
