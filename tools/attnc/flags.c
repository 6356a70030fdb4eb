/* The commands' own flags, parsing a command line, and help. The problem's flags come from lib/text/options.h. */
#include "lib/core/error.h"
#include "runtime/storage/bundle.h"
#include "tools/attnc/command.h"
#include "tools/attnc/device/layout.h"
#include "tools/attnc/formats/code.h"
#include "tools/attnc/formats/ptx_summary.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_CODE_OBJECT = 256 << 20, HELP_COLUMN = 26, HELP_WIDTH = 100 };

typedef struct {
  const char *name, *value;
  enum { SWITCH, TEXT, NUMBER, PATHS } kind;
  unsigned offset;
  unsigned commands;
  const char *help;
  int64_t least, most; /* of a number; zero for the most that 32 bits hold */
} Flag;

#define FIELD(name) offsetof(Invocation, name)
#define IN(command) (1U << (command))

static const Flag FLAGS[] = {
    {"target", "TARGET", TEXT, FIELD(target), IN(COMPILE) | IN(INSPECT),
     "gfx90a (MI200), gfx942 (MI300), gfx950 (MI350), gfx1100 to gfx1103, gfx1150, gfx1151, gfx1200, gfx1201 (Radeon) "
     "or sm_90 (Hopper); for a bundle, a list with commas"},
    {"emit", "STAGE", TEXT, FIELD(emit), IN(COMPILE),
     "attn, tile, llvm, asm, object (the default) or bundle; recipe for the launch recipe; schedules for the ones to "
     "tune"},
    {"output", "FILE", TEXT, FIELD(output), IN(COMPILE), "where to write (-o for short); - is standard output"},
    {"device", "DEVICE", TEXT, FIELD(device), IN(RUN) | IN(BENCH) | IN(TUNE) | IN(SELFTEST),
     "hip:N, cuda:N, sim:ARCH or auto (the default: a GPU, else the simulator)"},
    {"device", "DEVICE", TEXT, FIELD(device), IN(CHECK),
     "run each --compute of attention on hip:N, cuda:N, sim:ARCH or auto, and give its error and time"},
    {"input", "FILE", PATHS, FIELD(inputs), IN(COMPILE) | IN(RUN) | IN(CHECK) | IN(BENCH) | IN(INSPECT),
     "a safetensors file, which gives tensors, their types and their sizes; may be repeated"},
    {"output", "FILE", TEXT, FIELD(output), IN(RUN), "write the outputs to a safetensors file (-o for short)"},
    {"check", NULL, SWITCH, FIELD(check), IN(RUN), "compare the outputs with an fp64 reference"},
    {"check-rows", "N|all", TEXT, FIELD(check_rows), IN(RUN) | IN(CHECK),
     "check about N rows (default: all, or a sample where that would take more than a few seconds)"},
    {"data-seed", "N", NUMBER, FIELD(data_seed), IN(RUN) | IN(BENCH), "the seed of the random inputs (default 0)"},
    {"repeat", "N", NUMBER, FIELD(repeat), IN(RUN), "launch N times, and fail unless all give the same bits", 1},
    {"layout", "[TENSOR=]NAME,...", TEXT, FIELD(layout), IN(RUN) | IN(BENCH),
     "how tensors lie in device memory; see below"},
    {"schedule", "TEXT", TEXT, FIELD(schedule), IN(COMPILE) | IN(RUN) | IN(BENCH) | IN(INSPECT),
     "use this line of `attnc compile --emit schedules`, and leave the cache alone"},
    {"no-hints", NULL, SWITCH, FIELD(no_hints), IN(RUN) | IN(BENCH),
     "take the plan that a caller gets without size hints, which is the one for long sequences"},
    {"reuse-lists", NULL, SWITCH, FIELD(reuse_lists), IN(BENCH),
     "build the lists of blocks and work beforehand, and leave that out of the time"},
    {"profile", NULL, SWITCH, FIELD(profile), IN(BENCH), "simulator: say where the cycles go"},
    {"annotate", NULL, SWITCH, FIELD(annotate), IN(BENCH), "simulator: list the code with each instruction's stalls"},
    {"trace", "FILE", TEXT, FIELD(trace), IN(BENCH), "simulator: write a timeline of each wave, for Perfetto"},
    {"valu-costs", "SET", TEXT, FIELD(valu_costs), IN(BENCH) | IN(TUNE),
     "simulator: the costs of vector instructions, llvm (the default) or microbenchmark"},
    {"no-dispatch-delay", NULL, SWITCH, FIELD(no_dispatch_delay), IN(BENCH),
     "simulator: leave out the fitted delay before each workgroup"},
    {"budget", "N", NUMBER, FIELD(budget), IN(TUNE), "time about N schedules at most (default 60)", 1, 1 << 20},
    {"tables", "FOLDER", TEXT, FIELD(tables), IN(TUNE),
     "instead of tuning a problem, rewrite the device's tables in this copy of attnc's schedules/"},
    {"rows", "TEXT,...", TEXT, FIELD(rows), IN(TUNE),
     "only the rows of the tables whose names hold one of these texts"},
    {"lds", "BYTES", NUMBER, FIELD(lds), IN(INSPECT), "the shared memory that a launch of the code object adds", 0,
     1 << 20},
    {"sample", "N", NUMBER, FIELD(sample), IN(INSPECT), "draw the blocks of this sample of the batch (default 0)"},
    {"head", "N", NUMBER, FIELD(head), IN(INSPECT), "draw the blocks of this query head (default 0)"},
    {"quick", NULL, SWITCH, FIELD(quick), IN(SELFTEST), "check small problems only, and time nothing"},
    {"json", NULL, SWITCH, FIELD(json), IN(RUN) | IN(CHECK) | IN(BENCH) | IN(DEVICES), "print JSON"},
};

static bool takes_problem(CommandId command) { return commands[command]->takes >= TAKES_PROBLEM; }

attnc_status choose_word(const char *what, const char *word, const char *const *words, int *index, attnc_error *error) {
  Choices choices = {0};
  for (*index = 0; words[*index]; ++*index) {
    if (!word || same_word(word, words[*index]))
      return ATTNC_OK;
    choices_add(&choices, words[*index]);
  }
  return fail(error, ATTNC_INVALID, "%s must be %s, not \"%s\"", what, choices.text, word);
}

attnc_status choose_chip(const char *word, const Chip **chip, attnc_error *error) {
  for (*chip = chips; *chip < chips + CHIP_COUNT; ++*chip)
    if (!word || same_word(word, (*chip)->name))
      return ATTNC_OK;
  return fail(error, ATTNC_INVALID, "--target must be %s, not \"%s\"", target_choices().text, word);
}

static const Flag *find_flag(unsigned command_set, const char *name) {
  for (const Flag *flag = FLAGS; flag < FLAGS + COUNT_OF(FLAGS); flag++)
    if (flag->commands & command_set && same_word(flag->name, name))
      return flag;
  return NULL;
}

static attnc_status unknown_flag(CommandId command, const char *name, attnc_error *error) {
  const char *own = commands[command]->name, *nearest = takes_problem(command) ? option_nearest(name) : "help";
  if (same_word(name, "target") && find_flag(IN(command), "device"))
    return fail(error, ATTNC_INVALID, "`attnc %s` takes no --target, but a device, as in --device sim:gfx950", own);
  if (same_word(name, "device") && find_flag(IN(command), "target"))
    return fail(error, ATTNC_INVALID, "`attnc %s` takes no --device, but a target, as in --target gfx950", own);
  if (find_flag(~0U, name) || option_find(name))
    return fail(error, ATTNC_INVALID, "`attnc %s` takes no --%s; `attnc %s --help` lists its flags", own, name, own);
  for (const Flag *flag = FLAGS; flag < FLAGS + COUNT_OF(FLAGS); flag++)
    if (flag->commands & IN(command) && word_distance(name, flag->name) < word_distance(name, nearest))
      nearest = flag->name;
  return fail(error, ATTNC_INVALID, "unknown flag --%s; the nearest is --%s, and `attnc %s --help` lists them all",
              name, nearest, own);
}

static attnc_status set_flag(const Flag *flag, const char *value, Invocation *invocation, attnc_error *error) {
  void *field = (char *)invocation + flag->offset;
  if (flag->kind == SWITCH) {
    if (value)
      return fail(error, ATTNC_INVALID, "--%s takes no value", flag->name);
    *(bool *)field = true;
  } else if (flag->kind == TEXT) {
    if (field == &invocation->target && invocation->target)
      return fail(error, ATTNC_INVALID, "--target is given twice; a bundle's targets are one list with commas");
    *(const char **)field = value;
  } else if (flag->kind == NUMBER) {
    int64_t *number = field;
    long long most = flag->most ? flag->most : UINT32_MAX;
    if (!parse_integer(value, number) || *number < flag->least || *number > most)
      return fail(error, ATTNC_INVALID, "--%s must be a whole number from %lld to %lld, not \"%s\"", flag->name,
                  (long long)flag->least, most, value);
  } else {
    PathList *list = field;
    if (list->count == MAX_INPUTS)
      return fail(error, ATTNC_INVALID, "--%s may be given at most %d times", flag->name, MAX_INPUTS);
    list->paths[list->count++] = value;
  }
  return ATTNC_OK;
}

/* One flag with its value, or one word. */
typedef struct {
  const Flag *flag;
  const OptionSpec *option;
  const char *value;
} Argument;

static attnc_status next_argument(CommandId command, char ***rest, Argument *argument, attnc_error *error) {
  const char *word = *(*rest)++;
  *argument = (Argument){.value = word};
  if (strcmp(word, "-") == 0)
    argument->value = os_standard_input;
  if (argument->value[0] != '-')
    return ATTNC_OK;
  word = strcmp(word, "-o") == 0 ? "output" : word + strspn(word, "-");
  char name[MAX_NAME];
  size_t length = strcspn(word, "=");
  snprintf(name, sizeof name, "%.*s", (int)length, word);
  argument->flag = find_flag(IN(command), name);
  argument->option = takes_problem(command) && !argument->flag ? option_find(name) : NULL;
  if (!argument->flag && !argument->option)
    return unknown_flag(command, name, error);

  argument->value = word[length] ? &word[length + 1] : NULL;
  const char *wanted = argument->flag ? argument->flag->value : argument->option->value;
  bool is_spelt_out = argument->option && **rest && (same_word(**rest, "true") || same_word(**rest, "false"));
  if (argument->value || (!wanted && !is_spelt_out))
    return ATTNC_OK;
  if (!**rest || strncmp(**rest, "--", 2) == 0)
    return fail(error, ATTNC_INVALID, "--%s needs a value: %s", name, wanted);
  argument->value = *(*rest)++;
  return ATTNC_OK;
}

static attnc_status set_word(CommandId command, const char *word, int wanted, Invocation *invocation,
                             attnc_error *error) {
  if (commands[command]->takes == TAKES_NOTHING || (invocation->word_count && command != COMPILE))
    return fail(error, ATTNC_INVALID, "\"%s\" is one argument too many: attnc %s %s", word, commands[command]->name,
                commands[command]->usage);
  if (invocation->word_count++ == wanted)
    invocation->word = word;
  return ATTNC_OK;
}

static attnc_status load_file(CommandId command, Invocation *invocation, attnc_error *error) {
  const char *path = invocation->word, *extension = strrchr(path, '.');
  if (extension && strcmp(extension, ".safetensors") == 0)
    return fail(error, ATTNC_INVALID, "%s is no problem file: tensors come with --input", path);
  bool may_be_code = commands[command]->takes == TAKES_PROBLEM_OR_CODE;
  char *data;
  size_t size;
  TRY(read_file(path, may_be_code ? MAX_CODE_OBJECT : MAX_PROBLEM_FILE, &data, &size, error));
  bool is_code = is_bundle(data, size) || is_ptx((Bytes){data, size}) || is_code_object((Bytes){data, size});
  if (may_be_code && is_code) {
    invocation->code = data;
    invocation->code_size = size;
    return ATTNC_OK;
  }
  attnc_status status = is_code ? fail(error, ATTNC_INVALID,
                                       "%s is compiled code, and no problem file; `attnc inspect` shows it, and "
                                       "ATTNC_BUNDLES names bundles to run from",
                                       path)
                                : attnc_options_parse(invocation->options, data, size, path, error);
  free(data);
  return status;
}

static bool has_lengths_flag(CommandId command, char **arguments) {
  for (Argument argument; *arguments && next_argument(command, &arguments, &argument, NULL) == ATTNC_OK;)
    if (argument.option == option_find("lengths"))
      return true;
  return false;
}

/* The file comes first wherever it stands, so that flags replace its keys. */
static attnc_status parse_problem(CommandId command, char **arguments, Invocation *invocation, attnc_error *error) {
  TRY(attnc_options_create(&invocation->options, error));
  if (invocation->word)
    TRY(load_file(command, invocation, error));
  if (has_lengths_flag(command, arguments))
    options_forget_sizes(invocation->options);
  for (Argument argument; *arguments;) {
    TRY(next_argument(command, &arguments, &argument, error));
    if (argument.option && invocation->code)
      return fail(error, ATTNC_INVALID, "--%s describes a problem, but %s is a code object", argument.option->key,
                  invocation->word);
    if (argument.option)
      TRY(attnc_options_set(invocation->options, argument.option->key, argument.value, error));
  }
  return ATTNC_OK;
}

attnc_status invocation_of_word(const Invocation *whole, int index, Invocation *invocation, attnc_error *error) {
  CommandId command = whole->command;
  char **arguments = whole->arguments;
  *invocation = (Invocation){command, arguments, .repeat = 1};
  for (char **rest = arguments; *rest;) {
    Argument argument;
    TRY(next_argument(command, &rest, &argument, error));
    if (argument.flag)
      TRY(set_flag(argument.flag, argument.value, invocation, error));
    else if (!argument.option)
      TRY(set_word(command, argument.value, index, invocation, error));
  }
  return takes_problem(command) ? parse_problem(command, arguments, invocation, error) : ATTNC_OK;
}

attnc_status invocation_parse(CommandId command, char **arguments, Invocation *invocation, attnc_error *error) {
  return invocation_of_word(&(Invocation){command, arguments}, 0, invocation, error);
}

attnc_status invocation_visit_inputs(const Invocation *invocation, PathVisit *visit, void *data, attnc_error *error) {
  for (char **rest = invocation->arguments; *rest;) {
    Argument argument;
    TRY(next_argument(invocation->command, &rest, &argument, error));
    if (argument.flag ? argument.flag->kind == PATHS : !argument.option)
      TRY(visit(argument.value, data, error));
  }
  return find_flag(IN(invocation->command), "device") ? bundle_paths_visit(visit, data, error) : ATTNC_OK;
}

void invocation_free(Invocation *invocation) {
  attnc_options_destroy(invocation->options);
  free(invocation->code);
}

static void print_help_row(const char *dashes, const char *name, const char *value, const char *help) {
  int column = printf("  %s%s %s", dashes, name, value ? value : "");
  if (column >= HELP_COLUMN) {
    putchar('\n');
    column = 0;
  }
  while (*help) {
    int length = (int)strlen(help);
    if (length > HELP_WIDTH - HELP_COLUMN)
      for (length = HELP_WIDTH - HELP_COLUMN; length > 1 && help[length] != ' ';)
        length--;
    printf("%*s%.*s\n", HELP_COLUMN - column, "", length, help);
    help += length + (help[length] == ' ');
    column = 0;
  }
}

void print_command_help(CommandId command) {
  printf("Usage: attnc %s %s\n\n%s\n", commands[command]->name, commands[command]->usage, commands[command]->details);
  bool first = true;
  for (const Flag *flag = FLAGS; flag < FLAGS + COUNT_OF(FLAGS); flag++)
    if (flag->commands & IN(command)) {
      fputs(first ? "\nFlags:\n" : "", stdout);
      print_help_row("--", flag->name, flag->value, flag->help);
      first = false;
    }
  if (takes_problem(command)) {
    puts("\nProblem flags, which are also the keys of a .attn file, and replace its values:");
    for (const OptionSpec *option = option_table; option->key; option++)
      print_help_row("--", option->key, option->value, option->help);
  }
  if (find_flag(IN(command), "layout")) {
    puts("\nLayouts:");
    for (const Layout *layout = layout_table; layout->name; layout++)
      print_help_row("", layout->name, NULL, layout->help);
  }
}
