/* The one table of the chips that attnc has code for. compiler/targets/ has what only the compiler needs of each. */
#ifndef ATTNC_LIB_CORE_CHIP_H
#define ATTNC_LIB_CORE_CHIP_H

#include "attnc.h"
#include "lib/text/text.h"

typedef enum {
  CHIP_GFX90A,
  CHIP_GFX942,
  CHIP_GFX950,
  CHIP_GFX1100,
  CHIP_GFX1101,
  CHIP_GFX1102,
  CHIP_GFX1103,
  CHIP_GFX1150,
  CHIP_GFX1151,
  CHIP_GFX1200,
  CHIP_GFX1201,
  CHIP_SM_90,
  CHIP_COUNT
} ChipId;

typedef struct {
  const char *name;      /* of the target */
  const char *schedules; /* its folder in schedules/ */
  int units, dies;       /* compute units or SMs of its usual product, and the dies that they lie on */
  int rdna;              /* a Radeon's generation, or 0. Its units are workgroup processors: pairs of compute units. */
  int wave_size;
  int shared_bytes; /* that one workgroup may have */
  attnc_dtype fp8;  /* zero if it has none */
  bool has_mxfp4;

  /* The size classes that its schedules tell from the long one. */
  bool has_medium_class, has_narrow_class;

  bool has_watchdog;               /* it may drive a desktop, which resets a GPU whose launch takes seconds */
  bool atomics_need_coarse_memory; /* in any other, an atomic addition of f32 does nothing */
} Chip;

extern const Chip chips[CHIP_COUNT];

static inline bool multiplies_fp8(const Chip *chip) { return chip->fp8 && chip->rdna != 3; }

/* NULL for a target that attnc has no code for. */
const Chip *chip_of_target(const char *target);

/* Refuses such a target. */
attnc_status target_check(const char *target, attnc_error *error);

Choices target_choices(void);

#endif
