#include "lib/core/chip.h"

#include "lib/core/error.h"

#include <string.h>

/* RDNA 3 has no instruction for FP8, but it widens caches of that type. */
#define RADEON(target, generation, processors)                                                                         \
  {                                                                                                                    \
      .name = (target),                                                                                                \
      .schedules = "radeon",                                                                                           \
      .units = (processors),                                                                                           \
      .dies = 1,                                                                                                       \
      .rdna = (generation),                                                                                            \
      .wave_size = 32,                                                                                                 \
      .shared_bytes = 64 << 10,                                                                                        \
      .fp8 = ATTNC_FP8_E4M3FN,                                                                                         \
      .has_narrow_class = true,                                                                                        \
      .has_watchdog = true,                                                                                            \
      .atomics_need_coarse_memory = (generation) == 3,                                                                 \
  }

const Chip chips[CHIP_COUNT] = {
    [CHIP_GFX90A] = {.name = "gfx90a",
                     .schedules = "gfx942",
                     .units = 104, /* MI210 */
                     .dies = 1,
                     .wave_size = 64,
                     .shared_bytes = 64 << 10,
                     .has_narrow_class = true,
                     .atomics_need_coarse_memory = true},
    [CHIP_GFX942] = {.name = "gfx942",
                     .schedules = "gfx942",
                     .units = 304, /* MI300X */
                     .dies = 8,
                     .wave_size = 64,
                     .shared_bytes = 64 << 10,
                     .fp8 = ATTNC_FP8_E4M3FNUZ,
                     .has_narrow_class = true},
    [CHIP_GFX950] = {.name = "gfx950",
                     .schedules = "gfx950",
                     .units = 256, /* MI355X */
                     .dies = 8,
                     .wave_size = 64,
                     .shared_bytes = 160 << 10,
                     .fp8 = ATTNC_FP8_E4M3FN,
                     .has_mxfp4 = true,
                     .has_narrow_class = true},
    [CHIP_GFX1100] = RADEON("gfx1100", 3, 48), /* RX 7900 XTX */
    [CHIP_GFX1101] = RADEON("gfx1101", 3, 30), /* RX 7800 XT */
    [CHIP_GFX1102] = RADEON("gfx1102", 3, 16), /* RX 7600 */
    [CHIP_GFX1103] = RADEON("gfx1103", 3, 6),  /* 780M */
    [CHIP_GFX1150] = RADEON("gfx1150", 3, 8),  /* 890M */
    [CHIP_GFX1151] = RADEON("gfx1151", 3, 20), /* 8060S */
    [CHIP_GFX1200] = RADEON("gfx1200", 4, 16), /* RX 9060 XT */
    [CHIP_GFX1201] = RADEON("gfx1201", 4, 32), /* RX 9070 XT */
    [CHIP_SM_90] = {.name = "sm_90",
                    .schedules = "sm_90",
                    .units = 132, /* H100 SXM */
                    .dies = 1,
                    .wave_size = 32,
                    .shared_bytes = 227 << 10,
                    .fp8 = ATTNC_FP8_E4M3FN,
                    .has_medium_class = true},
};

const Chip *chip_of_target(const char *target) {
  for (const Chip *chip = chips; target && chip < chips + CHIP_COUNT; chip++)
    if (!strcmp(target, chip->name))
      return chip;
  return NULL;
}

attnc_status target_check(const char *target, attnc_error *error) {
  if (chip_of_target(target))
    return ATTNC_OK;
  return fail(error, target ? ATTNC_UNSUPPORTED : ATTNC_INVALID, "target is '%.100s', but must be %s",
              target ? target : "", target_choices().text);
}

Choices target_choices(void) {
  Choices choices = {0};
  for (int i = 0; i < CHIP_COUNT; i++)
    choices_add(&choices, chips[i].name);
  return choices;
}
