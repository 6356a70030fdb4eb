/* MinGW's header, and what glibc's has besides. libc.c defines those functions. */
#ifndef ATTNC_LIB_OS_WINDOWS_STRING_H
#define ATTNC_LIB_OS_WINDOWS_STRING_H

#include_next <string.h>

void *memmem(const void *bytes, size_t size, const void *part, size_t part_size);
char *stpcpy(char *to, const char *from);
char *strndup(const char *text, size_t most);
char *strsep(char **rest, const char *separators);

#endif
