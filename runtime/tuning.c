#include "runtime/tuning.h"

#include "lib/error.h"
#include "runtime/folder.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_TUNING_BYTES = 1 << 20 };

/* The text of a result up to its schedule. The file's name is a hash of it. */
static attnc_status write_heading(const Problem *problem, const char *target, Text *heading, char name[FILE_NAME_SIZE],
                                  attnc_error *error) {
  text_append(heading, "attnc-tuning 1\nproblem ");
  problem_key(problem, heading);
  text_append(heading, "\ntarget %s\n", target);
  if (heading->failed)
    return out_of_memory(error);
  file_name_of(heading->data, ".tuning", name);
  return ATTNC_OK;
}

static attnc_status store(const Cache *cache, Text *text, const char *name, const char *schedule, attnc_error *error) {
  text_append(text, "schedule %.*s\n", (int)strcspn(schedule, "\r\n"), schedule);
  if (text->failed)
    return out_of_memory(error);
  Folder folder;
  TRY(folder_open(cache->folder, true, &folder, error));
  attnc_status status = folder_publish(&folder, name, &(struct iovec){text->data, text->size}, 1, true, error);
  folder_close(&folder);
  return status;
}

attnc_status tuning_store(const Cache *cache, const Problem *problem, const char *target, const char *schedule,
                          char path[PATH_MAX], attnc_error *error) {
  Text text = {0};
  char name[FILE_NAME_SIZE];
  attnc_status status = write_heading(problem, target, &text, name, error);
  if (status == ATTNC_OK)
    status = store(cache, &text, name, schedule, error);
  if (status == ATTNC_OK && path)
    snprintf(path, PATH_MAX, "%.*s/%s", PATH_MAX - FILE_NAME_SIZE - 1, cache->folder, name);
  free(text.data);
  return status;
}

/* Passes over blank lines and comments, since people edit these files and copy them between machines. */
static char *next_line(char **rest) {
  char *line;
  do
    line = text_cut(rest, '\n');
  while (line && (!*line || *line == '#'));
  return line;
}

/* NULL unless the text starts with the heading. */
static const char *find_schedule(char *text, char *heading) {
  if (!strncmp(text, "\ufeff", strlen("\ufeff")))
    text += strlen("\ufeff");
  char *line = next_line(&text);
  for (const char *expected; (expected = next_line(&heading)); line = next_line(&text))
    if (!line || strcmp(line, expected) != 0)
      return NULL;
  return line && !strcmp(text_cut(&line, ' '), "schedule") && line ? text_trim(line) : NULL;
}

attnc_status tuning_load(const Cache *cache, const Problem *problem, const char *target, char **schedule,
                         attnc_error *error) {
  *schedule = NULL;
  Text heading = {0};
  char name[FILE_NAME_SIZE];
  attnc_status status = write_heading(problem, target, &heading, name, error);
  Folder folder;
  if (status == ATTNC_OK && folder_open(cache->folder, false, &folder, NULL) == ATTNC_OK) {
    size_t size;
    char *text = folder_read(&folder, name, MAX_TUNING_BYTES, &size);
    const char *found = text ? find_schedule(text, heading.data) : NULL;
    if (found)
      *schedule = memmove(text, found, strlen(found) + 1);
    else
      free(text);
    folder_close(&folder);
  }
  free(heading.data);
  return status;
}
