/* Random data for quantised tensors and their descales. */
#ifndef ATTNC_TOOLS_ATTNC_DATA_DESCALE_DATA_H
#define ATTNC_TOOLS_ATTNC_DATA_DESCALE_DATA_H

#include "tools/attnc/data/random.h"

/* UNKNOWN_SIZE unless the extent counts blocks of descales. */
int64_t descale_extent(const Sizes *sizes, const Problem *problem, const char *extent);

/* NULL for a tensor that this file knows nothing of. */
Maker *descale_maker(const Problem *problem, const char *tensor);

#endif
