/* What the conditions of a table's rows may ask about a problem. */
#ifndef ATTNC_COMPILER_SCHEDULE_FACTS_H
#define ATTNC_COMPILER_SCHEDULE_FACTS_H

#include "compiler/ir/builder.h"
#include "lib/core/problem.h"
#include "lib/text/conditions.h"

typedef struct {
  Fact at[80];
  int count;
} Facts;

void set_hints(Builder *b, Op module, const SizeFacts *sizes);

/* Those of the size class and the hints, and all of them. */
Facts module_facts(Builder *b, Op module);
Facts facts_of(Builder *b, Op module, Op op);

/* Whether each condition holds. One that names no fact is refused. */
bool facts_meet(Builder *b, const Facts *facts, const char *conditions, const char *place);

#endif
