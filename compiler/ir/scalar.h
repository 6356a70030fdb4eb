/* Scalar arithmetic on integers or floats, picked by the operands' type. Integer constants are folded. */
#ifndef ATTNC_COMPILER_IR_SCALAR_H
#define ATTNC_COMPILER_IR_SCALAR_H

#include "compiler/ir/builder.h"

Val ir_constant(Builder *b, Type type, MlirAttribute value);
Val ir_int(Builder *b, Type type, int64_t value);
Val ir_i32(Builder *b, int64_t value);
Val ir_f32(Builder *b, double value);
Val ir_bool(Builder *b, bool value);

/* Whether `value` is an integer constant, and which. */
bool ir_known(Val value, int64_t *constant);

Val ir_add(Builder *b, Val x, Val y);
Val ir_sub(Builder *b, Val x, Val y);
Val ir_mul(Builder *b, Val x, Val y);
Val ir_min(Builder *b, Val x, Val y);
Val ir_max(Builder *b, Val x, Val y);
Val ir_clamp(Builder *b, Val x, Val low, Val high);
Val ir_and(Builder *b, Val x, Val y);
Val ir_or(Builder *b, Val x, Val y);
Val ir_xor(Builder *b, Val x, Val y);
Val ir_not(Builder *b, Val flag);
Val ir_fma(Builder *b, Val x, Val y, Val addend);
Val ir_negate(Builder *b, Val x);
Val ir_to_f32(Builder *b, Val integer);
Val ir_to_i32(Builder *b, Val real); /* toward zero */

/* Integers must not be negative. */
Val ir_div(Builder *b, Val x, Val y);
Val ir_rem(Builder *b, Val x, Val y);
Val ir_shift_right(Builder *b, Val x, int bits);
/* Gives the remainder, and leaves the quotient in `number`. */
Val ir_take_digit(Builder *b, Val *number, Val base);

/* With a constant of x's integer type. */
Val ir_plus(Builder *b, Val x, int64_t constant);
Val ir_times(Builder *b, Val x, int64_t constant);
Val ir_scaled(Builder *b, Val x, double factor);

/* Within about one unit in the last place; denormals may count as zero. */
Val ir_exp2(Builder *b, Val x);
Val ir_log2(Builder *b, Val x);

/* Numbered as arith.cmpi's signed predicates. With a NaN, only CMP_NE holds. */
typedef enum { CMP_EQ, CMP_NE, CMP_LT, CMP_LE, CMP_GT, CMP_GE } Comparison;

/* Of integers, taken as unsigned. */
Val ir_is_below(Builder *b, Val x, Val y);
Val ir_compare(Builder *b, Val x, Comparison comparison, Val y);
Val ir_select(Builder *b, Val condition, Val yes, Val no);

/* A bit of some i32 words, counted from the lowest of the first: as the sign of an i32, or as an i1. */
Val ir_bit_as_sign(Builder *b, const Val *words, int count, Val bit);
Val ir_has_bit(Builder *b, const Val *words, int count, Val bit);

/* An i32 with the bits below `count` set, which may be any number. */
Val ir_low_bits(Builder *b, Val count);

/* Sign-extends or truncates an integer. */
Val ir_resize(Builder *b, Val x, Type type);

#endif
