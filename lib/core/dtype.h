/* The one table of element types. */
#ifndef ATTNC_LIB_CORE_DTYPE_H
#define ATTNC_LIB_CORE_DTYPE_H

#include "attnc.h"
#include "lib/text/text.h"

/* A set of types. */
typedef uint32_t DtypeSet;
#define DTYPE_BIT(dtype) ((DtypeSet)1 << (dtype))
#define HALF_TYPES (DTYPE_BIT(ATTNC_BF16) | DTYPE_BIT(ATTNC_FP16))
#define F32_TYPE DTYPE_BIT(ATTNC_F32)
#define FP8_TYPES (DTYPE_BIT(ATTNC_FP8_E4M3FN) | DTYPE_BIT(ATTNC_FP8_E4M3FNUZ))
#define QUANTISED_TYPES (FP8_TYPES | DTYPE_BIT(ATTNC_FP8_E5M2) | DTYPE_BIT(ATTNC_I8))
#define INDEX_TYPES (DTYPE_BIT(ATTNC_I32) | DTYPE_BIT(ATTNC_I64))
#define ALL_DTYPES (~(DtypeSet)0)

typedef struct {
  const char *name;
  const char *other_names[2];
  const char *mlir_name; /* of the type that stores it */
  int bits;

  /* Of a type that values are quantised to. */
  uint8_t nan;
  double largest; /* finite value */
} DtypeInfo;

enum { DTYPE_END = ATTNC_FP8_E5M2 + 1 };

/* All zeros if there is no such type. */
const DtypeInfo *dtype_info(attnc_dtype dtype);

/* In bytes. */
static inline int dtype_size(attnc_dtype dtype) { return dtype_info(dtype)->bits / 8; }

/* Either encoding of e4m3, or the target's own. */
static inline bool dtype_is_fp8(attnc_dtype dtype) { return dtype == ATTNC_FP8 || FP8_TYPES & DTYPE_BIT(dtype); }

static inline bool dtype_is_quantised(attnc_dtype dtype) {
  return dtype == ATTNC_FP8 || QUANTISED_TYPES & DTYPE_BIT(dtype);
}

/* Also takes PyTorch's names, such as "bfloat16". ATTNC_DTYPE_DEFAULT if there is no such type. */
attnc_dtype dtype_from_name(const char *name);

Choices dtype_choices(DtypeSet set);

#endif
