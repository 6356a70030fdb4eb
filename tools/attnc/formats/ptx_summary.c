#include "tools/attnc/formats/ptx_summary.h"

#include "lib/core/error.h"
#include "lib/text/text.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* An instruction counts under the first that it starts with. */
static const struct {
  const char *start, *label;
} KINDS[] = {
    {"wgmma.mma_async", "wgmma"},
    {"mma.", "mma"},
    {"cp.async.bulk.tensor", "TMA"},
    {"cp.reduce.async", "TMA additions"},
    {"cp.async.c", "cp.async"},
    {"ld.global", "global loads"},
    {"st.global", "global stores"},
    {"ld.shared", "shared loads"},
    {"st.shared", "shared stores"},
    {"ldmatrix", "ldmatrix"},
    {"stmatrix", "stmatrix"},
    {"atom.", "atom"},
    {"red.", "red"},
    {"ex2.", "ex2"},
    {"mbarrier.", "mbarrier"},
    {"bra", "branches"},
};

typedef struct {
  const char *name;
  long threads, least_registers, most_registers;
  long instructions, of_kind[COUNT_OF(KINDS)];
} Entry;

bool is_ptx(Bytes code) {
  return code.size && memmem(code.data, code.size, ".version ", strlen(".version ")) &&
         memmem(code.data, code.size, "\n.target sm_", strlen("\n.target sm_"));
}

/* What follows `start`, or NULL if the text does not start with it. */
static const char *after(const char *text, const char *start) {
  return strncmp(text, start, strlen(start)) == 0 ? text + strlen(start) : NULL;
}

static void read_line(const char *line, Entry *entry) {
  if (after(line, ".maxntid") || after(line, ".reqntid")) {
    entry->threads = strtol(line + strlen(".maxntid"), NULL, 10);
    return;
  }
  if (*line == '@') { /* a predicate */
    line += strcspn(line, " \t");
    line += strspn(line, " \t");
  }
  if (*line < 'a' || *line > 'z' || strchr(line, ':') == line + strlen(line) - 1)
    return;
  entry->instructions++;
  if (after(line, "setmaxnreg."))
    *(after(line, "setmaxnreg.dec") ? &entry->least_registers : &entry->most_registers) =
        strtol(line + strcspn(line, " \t"), NULL, 10);
  size_t kind = 0;
  while (kind < COUNT_OF(KINDS) && !after(line, KINDS[kind].start))
    kind++;
  if (kind < COUNT_OF(KINDS))
    entry->of_kind[kind]++;
}

/* The number on one of the kernel's lines in the recipe, or zero. */
static long recipe_number(const char *recipe, const char *kernel, const char *keyword) {
  bool is_ours = false;
  for (const char *line = recipe; line && (line = strchr(line, '\n'));) {
    const char *name = after(++line, "kernel ");
    if (name)
      is_ours = after(name, kernel) && name[strlen(kernel)] == '\n';
    if (is_ours && after(line, keyword))
      return strtol(after(line, keyword), NULL, 10);
  }
  return 0;
}

static void print_entry(const Entry *entry, const char *target, const char *recipe, int64_t shared_bytes) {
  printf("%s (%s)", entry->name, target);
  if (entry->threads)
    printf(", up to %ld threads", entry->threads);
  if (recipe_number(recipe, entry->name, "cluster "))
    printf(", in clusters of %ld", recipe_number(recipe, entry->name, "cluster "));
  if (entry->most_registers)
    printf("\n  registers   up to %ld in a thread that computes, %ld in one that copies", entry->most_registers,
           entry->least_registers);
  if (recipe || shared_bytes)
    printf("\n  shared      %ld bytes at launch",
           recipe ? recipe_number(recipe, entry->name, "shared ") : (long)shared_bytes);
  printf("\n  PTX         %ld instructions, all paths", entry->instructions);
  const char *separator = ":";
  for (size_t kind = 0; kind < COUNT_OF(KINDS); kind++)
    if (entry->of_kind[kind]) {
      printf("%s %ld %s", separator, entry->of_kind[kind], KINDS[kind].label);
      separator = ",";
    }
  putchar('\n');
}

attnc_status summarise_ptx(Bytes code, const char *recipe, int64_t shared_bytes, attnc_error *error) {
  char *text = strndup(code.data, code.size);
  if (!text)
    return out_of_memory(error);
  const char *target = "PTX";
  Entry entry = {0};
  for (char *rest = text, *line; (line = text_cut(&rest, '\n'));) {
    char *name = *line == '.' ? strstr(line, ".entry ") : NULL;
    if (name && entry.name)
      print_entry(&entry, target, recipe, shared_bytes);
    if (name) {
      name += strlen(".entry ");
      entry = (Entry){text_cut(&name, '(')};
    } else if (after(line, ".target ")) {
      target = after(line, ".target ");
    } else {
      read_line(line, &entry);
    }
  }
  if (entry.name)
    print_entry(&entry, target, recipe, shared_bytes);
  puts("The driver decides the registers used, and any spills. `ptxas -v` shows them.");
  free(text);
  return ATTNC_OK;
}
