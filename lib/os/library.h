/* Shared libraries. One that is opened stays until the process ends, and its symbols bind nothing else. */
#ifndef ATTNC_LIB_OS_LIBRARY_H
#define ATTNC_LIB_OS_LIBRARY_H

#include "lib/os/path.h"

typedef struct {
  bool missing;   /* there is no such file, as against one that cannot be loaded */
  char text[900]; /* the library's name, and the cause */
} OsLibraryFault;

/* Takes a path, or a bare name for the system's search. Gives NULL after a failure. */
void *os_library_open(const char *name, OsLibraryFault *fault);

/* Looks in the library and, on Linux, in those that it links. Gives NULL if none has the symbol. */
void *os_library_symbol(void *library, const char *name);

void os_library_path(void *library, char path[OS_PATH_SIZE]);

/* Visits the path of each library that the process has loaded. */
void os_libraries_visit(void (*visit)(const char *path, void *data), void *data);

/* What the name of one of the project's libraries has before and after it, as a file. */
extern const char os_library_prefix[], os_library_suffix[];

/* The absolute folder of the library or program that holds this code. */
bool os_own_folder(char folder[OS_PATH_SIZE]);

#endif
