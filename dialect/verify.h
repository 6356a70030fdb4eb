/* What the verifiers share. Each `verify_<dialect>_<op>` returns NULL, or says what is wrong with the op. ODS has
 * checked the kinds of its operands, results and attributes by then. */
#ifndef ATTNC_DIALECT_VERIFY_H
#define ATTNC_DIALECT_VERIFY_H

#include "dialect/query.h"

#define REQUIRE(condition, fault)                                                                                      \
  do {                                                                                                                 \
    if (!(condition))                                                                                                  \
      return fault;                                                                                                    \
  } while (0)

#define REQUIRE_ROUNDING(op)                                                                                           \
  REQUIRE(is_rounding(text_attribute(op, "rounding")), "must round by nearest-even, nearest-away or truncate")

static inline bool is_rounding(const char *name) {
  return !strcmp(name, "nearest-even") || !strcmp(name, "nearest-away") || !strcmp(name, "truncate");
}

static inline bool same_element(Val a, Val b) { return same_type(element_of(a), element_of(b)); }

#endif
