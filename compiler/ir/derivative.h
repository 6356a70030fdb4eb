/* Differentiates scalar code. */
#ifndef ATTNC_COMPILER_IR_DERIVATIVE_H
#define ATTNC_COMPILER_IR_DERIVATIVE_H

#include "compiler/ir/scalar.h"

/* Builds the derivative of `value` by `variable`, which are f32, after the ops that compute them. Comparisons,
 * integers and rounding count as constants. */
Val ir_derivative(Builder *b, Val value, Val variable);

/* Whether it is the f32 constant 1. */
bool ir_is_one(Val value);

#endif
