#include "runtime/tuning.h"

#include "lib/error.h"
#include "runtime/folder.h"
#include "runtime/log.h"
#include "runtime/stored_problem.h"

#include <stdlib.h>
#include <string.h>

#define HEADING "attnc-tuning 1"
#define SUFFIX ".tuning"

enum { MAX_TUNING_BYTES = 1 << 20 };

/* A folder of their own spares each plan a walk through the cache's entries. */
static attnc_status open_results(const Cache *cache, bool create, char path[PATH_MAX], Folder *folder,
                                 attnc_error *error) {
  stpcpy(stpcpy(path, cache->folder), *cache->folder ? "/tuning" : "");
  return folder_open(path, create, folder, error);
}

/* Tuning the same problem again replaces its file. */
static attnc_status usual_name(const char *key, const char *target, char name[FILE_NAME_SIZE], attnc_error *error) {
  Text text = {0};
  text_append(&text, "%s\n%s", key, target);
  if (!text.failed)
    file_name_of(text.data, SUFFIX, name);
  free(text.data);
  return text.failed ? out_of_memory(error) : ATTNC_OK;
}

/* ---- Writing ---- */

static attnc_status publish(const Cache *cache, const char *name, const Text *body, char path[PATH_MAX],
                            attnc_error *error) {
  char hash[FILE_NAME_SIZE], head[sizeof HEADING + sizeof "check \n" + FILE_NAME_SIZE];
  file_name_of(body->data, "", hash);
  struct iovec parts[] = {{head, snprintf(head, sizeof head, HEADING "\ncheck %s\n", hash)}, {body->data, body->size}};
  Folder folder;
  TRY(open_results(cache, true, path, &folder, error));
  attnc_status status = folder_publish(&folder, name, parts, COUNT_OF(parts), true, error);
  folder_close(&folder);
  stpcpy(stpcpy(path + strlen(path), "/"), name);
  return status;
}

attnc_status tuning_store(const Cache *cache, const attnc_problem *problem, const char *target, const char *schedule,
                          char path[PATH_MAX], attnc_error *error) {
  Text body = {0};
  ProblemKeys keys = {0};
  char name[FILE_NAME_SIZE];
  text_append(&body, "target %s\nschedule %.*s\n", target, (int)strcspn(schedule, "\r\n"), schedule);
  size_t source = body.size;
  attnc_status status = stored_problem_write(problem, target, &body, error);
  status = status ? status : keys_of_source(body.data + source, target, &keys, error);
  status = status ? status : usual_name(keys.key.data, target, name, error);
  status = status ? status : publish(cache, name, &body, path ? path : (char[PATH_MAX]){0}, error);
  keys_free(&keys);
  free(body.data);
  return status;
}

/* ---- Reading ---- */

typedef struct {
  const char *target, *schedule, *source;
} Result;

/* Drops what copying a file between machines, or annotating it, adds. There must be room for one more line end. */
static void keep_plain_lines(char *text) {
  char *end = text, *rest = text + (strncmp(text, "\ufeff", strlen("\ufeff")) ? 0 : strlen("\ufeff"));
  for (char *line; (line = text_cut(&rest, '\n'));) {
    line = text_cut(&line, '#');
    size_t length = strlen(line);
    memmove(end, line, length);
    end += length;
    if (length)
      *end++ = '\n';
  }
  *end = '\0';
}

/* Takes the next line if it starts with `keyword`, and gives the rest of that line. */
static const char *take_line(char **rest, const char *keyword) {
  size_t length = strlen(keyword);
  if (!*rest || strncmp(*rest, keyword, length) != 0 || !strchr(" \t\n", (*rest)[length]))
    return NULL;
  return text_trim(text_cut(rest, '\n') + length);
}

static attnc_status parse(char *text, Result *result, attnc_error *error) {
  keep_plain_lines(text);
  const char *after_heading = take_line(&text, HEADING), *check = take_line(&text, "check");
  if (!after_heading || *after_heading)
    return fail(error, ATTNC_INVALID, "it does not start with '" HEADING "'");
  char hash[FILE_NAME_SIZE];
  file_name_of(text ? text : "", "", hash);
  if (check && strcmp(check, hash) != 0)
    return fail(error, ATTNC_INVALID, "it is damaged; if you edited it, delete its 'check' line");
  result->target = take_line(&text, "target");
  result->schedule = take_line(&text, "schedule");
  result->source = text;
  if (!result->target || !result->schedule || !result->source)
    return fail(error, ATTNC_INVALID, "expected a 'target' line, a 'schedule' line and then a problem");
  return ATTNC_OK;
}

typedef struct {
  const Cache *cache;
  Folder folder;
  const char *key, *target;
  char *schedule; /* once it is found */
} Search;

static attnc_status try_text(Search *search, char *text, attnc_error *error) {
  Result result;
  TRY(parse(text, &result, error));
  if (strcmp(result.target, search->target) != 0)
    return ATTNC_OK;
  ProblemKeys keys;
  attnc_status status = keys_of_source(result.source, result.target, &keys, error);
  if (status == ATTNC_OK && !strcmp(keys.key.data, search->key)) {
    search->schedule = strdup(result.schedule);
    status = search->schedule ? ATTNC_OK : out_of_memory(error);
  }
  keys_free(&keys);
  return status;
}

static attnc_status try_file(const char *name, void *data, attnc_error *error) {
  Search *search = data;
  const char *suffix = strrchr(name, '.');
  if (search->schedule || !suffix || strcmp(suffix, SUFFIX) != 0)
    return ATTNC_OK;
  char *text;
  size_t size;
  attnc_error cause;
  attnc_status status = folder_read(&search->folder, name, MAX_TUNING_BYTES, &text, &size, &cause);
  if (text)
    status = try_text(search, text, &cause);
  free(text);
  if (status == ATTNC_OUT_OF_MEMORY)
    return out_of_memory(error);
  if (status != ATTNC_OK)
    LOG(search->cache, "ignoring %s/%s: %s", search->folder.path, name, cause.message);
  return ATTNC_OK;
}

/* A file has another name if a person gave it one, or a release that spelt keys differently. */
static attnc_status search_folder(Search *search, const Problem *problem, attnc_error *error) {
  Text key = {0};
  char name[FILE_NAME_SIZE];
  problem_key(problem, &key);
  search->key = key.data;
  attnc_status status = key.failed ? out_of_memory(error) : usual_name(key.data, search->target, name, error);
  status = status ? status : try_file(name, search, error);
  if (status == ATTNC_OK && !search->schedule)
    status = folder_visit(&search->folder, try_file, search, error);
  free(key.data);
  return status;
}

attnc_status tuning_load(const Cache *cache, const Problem *problem, const char *target, char **schedule,
                         attnc_error *error) {
  Search search = {cache, .target = target};
  char path[PATH_MAX];
  attnc_error cause;
  attnc_status status = open_results(cache, false, path, &search.folder, &cause);
  if (search.folder.descriptor >= 0)
    status = search_folder(&search, problem, &cause);
  folder_close(&search.folder);
  *schedule = search.schedule;
  if (status == ATTNC_OUT_OF_MEMORY)
    return out_of_memory(error);
  if (status != ATTNC_OK)
    LOG(cache, "ignoring tuning results: %s", cause.message);
  return ATTNC_OK;
}
