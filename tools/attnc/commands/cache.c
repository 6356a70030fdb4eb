/* attnc cache. */
#include "runtime/storage/cache.h"
#include "lib/core/error.h"
#include "tools/attnc/command.h"

#include <stdio.h>
#include <string.h>

typedef struct {
  int entries;
  int64_t bytes;
} Usage;

static void print_entry(const CacheListing *listing, void *user) {
  Usage *usage = user;
  usage->entries++;
  usage->bytes += listing->bytes;
  char when[32];
  strftime(when, sizeof when, "%Y-%m-%d %H:%M:%S", localtime(&listing->last_used.tv_sec));
  printf("%s  %.1f KiB, last used %s%s\n", listing->file, (double)listing->bytes / 1024, when,
         listing->key ? "" : ", damaged");
  for (const char *line = listing->key; line && *line;) {
    int length = (int)strcspn(line, "\n");
    printf("  %.*s\n", length, line);
    line += length + (line[length] == '\n');
  }
}

static attnc_status cache(const Invocation *invocation, attnc_error *error) {
  enum { LIST, CLEAR };
  int action;
  TRY(choose_word("the action", invocation->word, (const char *const[]){"list", "clear", NULL}, &action, error));
  Cache cache;
  TRY(cache_locate(NULL, &cache, error));
  Usage usage = {0};
  TRY(action == CLEAR ? cache_clear(&cache, &usage.entries, &usage.bytes, error)
                      : cache_list(&cache, print_entry, &usage, error));
  printf("%s%d %s, %.1f KiB, in %s\n", action == CLEAR ? "removed " : "", usage.entries,
         usage.entries == 1 ? "entry" : "entries", (double)usage.bytes / 1024, cache.folder);
  return ATTNC_OK;
}

const Command cache_command = {
    "cache",
    "[list|clear]",
    "list or clear the compiled kernels on disk",
    "The cache is in $ATTNC_CACHE_DIR, else $XDG_CACHE_HOME/attnc, else ~/.cache/attnc; on Windows, in\n"
    "%ATTNC_CACHE_DIR%, else %LOCALAPPDATA%\\attnc. `list` (the default) shows the most recently used entry\n"
    "first. `clear` removes every entry, and keeps tuning results.",
    TAKES_WORD,
    cache,
};
