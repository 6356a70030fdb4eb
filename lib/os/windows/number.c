#include "lib/os/number.h"

#include <locale.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* Windows' strtod_l knows no hexadecimal, and rounds badly. MinGW's strtod is right but follows the locale, so it gets
 * a copy with the locale's own point. */
double os_read_real(const char *text, const char **end) {
  char copy[1024], *stop;
  snprintf(copy, sizeof copy, "%.*s", (int)strspn(text, " \t\n\v\f\r+-.0123456789abcdefinptxyABCDEFINPTXY"), text);
  char *point = strchr(copy, '.');
  if (point)
    *point = *localeconv()->decimal_point;
  double value = strtod(copy, &stop);
  *end = text + (stop - copy);
  return value;
}
