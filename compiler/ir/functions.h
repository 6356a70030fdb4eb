/* The maths of expressions, from the few operations that every target has. */
#ifndef ATTNC_COMPILER_IR_FUNCTIONS_H
#define ATTNC_COMPILER_IR_FUNCTIONS_H

#include "compiler/ir/scalar.h"

Val ir_abs(Builder *b, Val x);

/* What the f32 op of this name, such as "math.tanh", gives for these operands. Null if targets lower the op itself. */
Val ir_expand(Builder *b, const char *name, const Val *operands);

#endif
