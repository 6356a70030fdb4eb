// Bit patterns of the floating-point formats.
#ifndef SIM_CORE_FLOATS_H
#define SIM_CORE_FLOATS_H

#include <math.h>
#include <stdbool.h>
#include <stdint.h>

#define REINTERPRET(From, To, value)                                                                                   \
  (((union {                                                                                                           \
     From from;                                                                                                        \
     To to;                                                                                                            \
   }){.from = (value)})                                                                                                \
       .to)

static inline float as_float(uint32_t bits) { return REINTERPRET(uint32_t, float, bits); }
static inline uint32_t float_bits(float value) { return REINTERPRET(float, uint32_t, value); }
static inline double as_double(uint64_t bits) { return REINTERPRET(uint64_t, double, bits); }
static inline uint64_t double_bits(double value) { return REINTERPRET(double, uint64_t, value); }
static inline float from_half(uint32_t bits) { return REINTERPRET(uint16_t, _Float16, bits); }
static inline uint32_t half_bits(float value) { return REINTERPRET(_Float16, uint16_t, (_Float16)value); }
static inline float from_bfloat(uint32_t bits) { return as_float(bits << 16); }

// Drops the low `shift` bits, rounding to nearest even.
static inline uint32_t shift_rounded(uint32_t bits, unsigned shift) {
  return (bits + (1u << (shift - 1)) - 1 + (bits >> shift & 1)) >> shift;
}

static inline uint32_t bfloat_bits(float value) {
  return isnan(value) ? float_bits(value) >> 16 | 0x40 : shift_rounded(float_bits(value), 16);
}

static inline uint32_t flush_denormal(uint32_t bits) { return bits & 0x7f800000 ? bits : bits & 0x80000000; }

// Flushes both halves of a dword, in the 16-bit format whose exponent has these bits.
enum { HALF_EXPONENT = 0x7c00, BFLOAT_EXPONENT = 0x7f80 };
static inline uint32_t flush_halves(uint32_t bits, uint32_t exponent) {
  return bits & ((bits & exponent ? 0xffff : 0x8000) | (bits >> 16 & exponent ? 0xffff0000 : 0x80000000));
}

static inline bool is_signalling(uint64_t bits, unsigned exponent_bits, unsigned mantissa_bits) {
  uint64_t quiet = 1ull << (mantissa_bits - 1), exponent = ((1ull << exponent_bits) - 1) << mantissa_bits;
  return (bits & (exponent | quiet)) == exponent && bits & (quiet - 1);
}

// The first five are in the order of the format field of the f8f6f4 MFMAs.
typedef enum { E4M3, E5M2, E2M3, E3M2, E2M1, E4M3_FNUZ, E5M2_FNUZ, SMALL_FORMATS } SmallFormat;

typedef struct {
  unsigned bits, mantissa_bits, bias;
  unsigned largest; // code of the largest finite magnitude
  bool has_infinity;
  bool unsigned_zero; // the code of -0 is the only NaN
  float values[256];
} SmallFloat;

extern SmallFloat small_floats[SMALL_FORMATS];
void small_floats_initialise(void);

// Rounds to nearest even into a small format. Too large a value gives infinity or NaN unless `saturate`, which formats
// under 8 bits need. They have no NaN either, and give their largest value for it.
static inline uint32_t small_float_bits(const SmallFloat *format, float value, bool saturate) {
  uint32_t sign_bit = 1u << (format->bits - 1);
  uint32_t sign = signbit(value) ? sign_bit : 0, magnitude = float_bits(value) & 0x7fffffff;
  uint32_t mantissa_bits = format->mantissa_bits, bias = format->bias, largest = format->largest;
  bool denormal = magnitude < (128 - bias) << 23;
  float quanta = (denormal ? as_float(magnitude) : 0) * as_float((126 + bias + mantissa_bits) << 23);
  uint32_t code = denormal ? (uint32_t)(int32_t)rintf(quanta)
                           : shift_rounded(magnitude, 23 - mantissa_bits) - ((127 - bias) << mantissa_bits);
  code = code <= largest ? code : largest + !saturate;
  if (format->unsigned_zero)
    return isnan(value) ? sign_bit : code ? code | sign : 0;
  return (isnan(value) ? sign_bit - 1 : code) | sign;
}

#endif
