/* Files and folders. A function that returns an int gives 0, or else a value of errno. */
#ifndef ATTNC_LIB_OS_FILE_H
#define ATTNC_LIB_OS_FILE_H

#include "lib/os/path.h"

#include <stdint.h>
#include <stdio.h>
#include <time.h>

/* An open file or folder. */
typedef intptr_t OsHandle;

/* As a folder, the working one. */
#define OS_NO_HANDLE ((OsHandle) - 1)

typedef struct {
  bool is_regular;
  bool is_trusted; /* only this user and the administrator can write it */
  int64_t size;
  struct timespec modified;
  uint64_t volume, id; /* which together tell one file from every other */
  uint64_t revision;   /* changes with any write to its contents, owner or permissions */
} OsFileInfo;

/* What a message says of who may write a file or folder that is to be trusted. */
extern const char os_trust_advice[];

typedef struct {
  const void *data;
  size_t size;
} OsBytes;

/* Each takes a path from `folder`, and follows links. */
int os_file_info(OsHandle folder, const char *path, OsFileInfo *info);
int os_file_touch(OsHandle folder, const char *path);
/* For reading. It waits for no pipe's writer. */
int os_file_open(OsHandle folder, const char *path, OsHandle *file, OsFileInfo *info);

int os_file_remove(OsHandle folder, const char *path);

/* `*count` is less than `size` only at the file's end. */
int os_file_read(OsHandle file, void *bytes, size_t size, size_t *count);

/* The mapping is read-only, and outlasts the handle. */
int os_file_map(OsHandle file, size_t size, const void **bytes);
void os_file_unmap(const void *bytes, size_t size);

/* Also takes OS_NO_HANDLE. */
void os_close(OsHandle handle);

/* Like fopen, for any path. */
FILE *os_stream_open(const char *path, const char *mode);
bool os_stream_is_terminal(FILE *stream);

/* A stream that gathers text in memory. Closing it gives the text for free(), or NULL if any was lost. */
typedef struct {
  FILE *stream;
  char *text;
  size_t size;
} OsTextStream;

bool os_text_stream_open(OsTextStream *text);
char *os_text_stream_close(OsTextStream *text);

/* Makes each missing level, for this user alone. */
int os_folder_create(const char *path);
int os_folder_open(const char *path, OsHandle *folder, OsFileInfo *info);

/* Visits each name in the order of its bytes, until a visit returns false. */
int os_folder_visit(OsHandle folder, bool (*visit)(const char *name, void *data), void *data);

/* Writes a new file `draft`, and then puts it in the place of `name` at one stroke, even if that is being read. A
 * failure leaves no draft, and raises no signal. `durable` waits for the disk in between. */
int os_file_publish(OsHandle folder, const char *draft, const char *name, const OsBytes *parts, int count,
                    bool durable);

#endif
