/* What the files of the CDNA family share. */
#ifndef ATTNC_COMPILER_TARGETS_AMD_CDNA_CDNA_H
#define ATTNC_COMPILER_TARGETS_AMD_CDNA_CDNA_H

#include "compiler/targets/amd/common/amd.h"

/* Target.extensions */
enum { DEEP_MFMA = 1, BYTE_MFMA = 2 };

extern const Family cdna_family;
extern const Mma cdna_mmas[];

void cdna_add_subnormals(Lowering *l, Op op, Val *sums, int count);

#endif
