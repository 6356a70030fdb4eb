// Instructions issue in time order. A SIMD takes one of each kind per turn, and a wave issues one per turn; among
// waves that are ready together the highest priority goes first, then the oldest. Memory is a chain of queues.
#include "sim/model/compute_unit.h"

#include "sim/model/cache.h"

#include <math.h>
#include <string.h>
#include <sys/param.h>

enum { MAX_WAVES = SIMDS * WAVES_PER_SIMD, RING = 64, MAX_GENERATIONS = 4, STEP_BUDGET = 4 << 20 };

// When each operation on a counter completes. They are counted off in order.
typedef struct {
  double done[RING];
  unsigned issued;
} Counter;

typedef struct {
  const Step *next;
  const uint64_t *lines;
  const Instruction *in; // that of `next`
  double ready;          // the wave's next turn; infinite while it waits at a barrier or has ended
  double allowed;        // `ready`, held back by the wave's own counters
  double arrived;        // at the barrier
  double scalar_done;
  Counter memory, lds;
  uint64_t rank; // higher goes first: priority above youth
  Stall waiting_on;
  unsigned slot;
  bool at_barrier;
} Player;

typedef struct {
  double port_free[UNITS];
  double matrix_free;
  Player *chosen; // who issues next, and when
  double chosen_time;
} Simd;

typedef struct {
  unsigned live, arrived;
  uint64_t copy;
  double finished;
} Slot;

typedef struct {
  const Replay *setup;
  const ChipTiming *chip;
  const Instruction *code;
  unsigned waves, players_used;
  Player players[MAX_WAVES];
  Simd simds[SIMDS];
  Slot slots[MAX_WAVES];
  double lds_free, lds_port_free[SIMDS / 2], l1_free, l2_free, memory_free, atomic_free;
  double l2_line_cycles, l2_write_byte_cycles, atomic_byte_cycles, memory_line_cycles, memory_latency, dispatch_cycles;
  Cache l1;
  uint64_t copies, finished, steps;
  bool others_changed; // an issue has woken waves on other SIMDs
  Profile totals;
} ComputeUnit;

static inline double later(double a, double b) { return a > b ? a : b; }

// When at most `outstanding` operations remain.
static inline double drained(const Counter *counter, unsigned outstanding) {
  return counter->issued > outstanding ? counter->done[(counter->issued - outstanding - 1) % RING] : 0;
}

static void count(Counter *counter, double done) {
  counter->done[counter->issued % RING] = later(done, drained(counter, 0));
  counter->issued++;
}

static double next_turn(const ComputeUnit *unit, double time) {
  return ceil(time / unit->chip->issue) * unit->chip->issue;
}

// Looks at the wave's next instruction, which a wait or a full counter may hold back.
static void prepare(const ComputeUnit *unit, Player *player) {
  const Instruction *in = player->in = &unit->code[player->next->instruction];
  double memory = 0, lds = 0;
  if (in->unit == UNIT_WAITCNT) {
    WaitCounts counts = wait_counts(in);
    memory = drained(&player->memory, counts.vector_memory);
    lds = later(drained(&player->lds, counts.lds_and_scalar), counts.lds_and_scalar ? 0 : player->scalar_done);
  } else if (in->unit == UNIT_VMEM) {
    memory = drained(&player->memory, MAX_VMCNT - 1);
  } else if (in->unit == UNIT_LDS) {
    lds = drained(&player->lds, MAX_LGKMCNT - 1);
  }
  bool held = later(memory, lds) > player->ready;
  player->allowed = held ? next_turn(unit, later(memory, lds)) : player->ready;
  player->waiting_on = held ? (memory > lds ? STALL_MEMORY : STALL_LDS) : STALL_OTHER;
}

// Packed f32 and dot instructions use the matrix pipe's multipliers.
static inline bool excludes_matrix(const Instruction *in) {
  return in->unit == UNIT_MFMA || in->traits & DOT || (in->traits & PACKED && in->results[0].count == 2);
}

static inline Unit port_of(const Instruction *in) {
  return in->unit == UNIT_MFMA ? UNIT_VALU : in->unit == UNIT_SMEM ? UNIT_SALU : in->unit;
}

static void choose(ComputeUnit *unit, unsigned index) {
  Simd *simd = &unit->simds[index];
  simd->chosen = NULL;
  simd->chosen_time = INFINITY;
  for (Player *player = unit->players + index; player < unit->players + unit->players_used; player += SIMDS) {
    double time = later(player->allowed, simd->port_free[port_of(player->in)]);
    if (excludes_matrix(player->in))
      time = later(time, simd->matrix_free);
    if (time < simd->chosen_time || (simd->chosen && time == simd->chosen_time && player->rank > simd->chosen->rank)) {
      simd->chosen = player;
      simd->chosen_time = time;
    }
  }
}

static void start_copy(ComputeUnit *unit, unsigned slot, double time) {
  unit->slots[slot] = (Slot){.live = unit->waves, .copy = unit->copies++};
  for (unsigned i = 0; i < unit->waves; i++) {
    const Recording *recording = &unit->setup->recording->waves[i];
    Player *player = &unit->players[slot * unit->waves + i];
    *player = (Player){.next = recording->steps,
                       .lines = recording->lines,
                       .slot = slot,
                       .ready = next_turn(unit, time + unit->dispatch_cycles),
                       .rank = UINT32_MAX - (unit->copies * MAX_GROUP_WAVES + i)};
    prepare(unit, player);
  }
  unit->others_changed = true;
}

static void note(ComputeUnit *unit, const Player *player, const Instruction *in, Stall stall, double ready,
                 double issued, double next_ready) {
  Profile *profile = &unit->totals;
  if (!profile->instructions)
    return;
  unsigned wave = player - unit->players;
  profile->issuing += next_ready - issued;
  profile->stalls[stall] += issued - ready;
  profile->instructions[in - unit->code].issues++;
  profile->instructions[in - unit->code].stall_cycles += issued - ready;
  if (profile->moment_count < MAX_MOMENTS)
    profile->moments[profile->moment_count++] = (Moment){ready, issued, next_ready, wave, in->unit, stall};
}

static void open_barrier(ComputeUnit *unit, unsigned slot, double time) {
  if (!unit->slots[slot].arrived || unit->slots[slot].arrived < unit->slots[slot].live)
    return;
  unit->slots[slot].arrived = 0;
  unit->others_changed = true;
  double resumes = next_turn(unit, time + unit->chip->barrier);
  for (Player *player = unit->players + slot * unit->waves; player < unit->players + (slot + 1) * unit->waves; player++)
    if (player->at_barrier) {
      note(unit, player, player->in, STALL_BARRIER, player->arrived, resumes - unit->chip->issue, resumes);
      player->at_barrier = false;
      player->ready = resumes;
      prepare(unit, player);
    }
}

static void end_wave(ComputeUnit *unit, Player *player, double time) {
  unsigned index = player->slot;
  Slot *slot = &unit->slots[index];
  slot->finished = later(later(slot->finished, time), later(drained(&player->memory, 0), drained(&player->lds, 0)));
  slot->live--;
  open_barrier(unit, index, time);
  if (slot->live)
    return;
  unit->finished++;
  unit->totals.cycles = later(unit->totals.cycles, slot->finished);
  if (unit->setup->refills)
    start_copy(unit, index, slot->finished);
}

// Takes `cycles` of a resource that serves requests in order, and returns when they end.
static inline double occupy(double *free, double time, double cycles) { return *free = later(*free, time) + cycles; }

static void issue_valu(ComputeUnit *unit, Simd *simd, const Instruction *in, double time) {
  const ValuCosts *costs = unit->setup->parameters->valu;
  bool beside_matrix = time < simd->matrix_free;
  double cycles = in->traits & TRANSCENDENTAL                 ? costs->transcendental
                  : in->traits & SIMPLE_F32 && !beside_matrix ? costs->simple_f32
                  : in->traits & LANE_SWAP                    ? 2 * costs->plain
                                                              : costs->plain;
  if (excludes_matrix(in) && time == simd->matrix_free)
    cycles += costs->matrix_drain;
  simd->port_free[UNIT_VALU] = time + cycles;
  unit->totals.valu_busy += cycles;
}

static void issue_matrix(ComputeUnit *unit, Simd *simd, const Instruction *in, double time) {
  double cycles = 4.0 * in->passes;
  simd->matrix_free = time + cycles;
  simd->port_free[UNIT_VALU] = time + (in->traits & F32_MATRIX ? cycles : unit->chip->matrix_blocks_valu);
  unit->totals.matrix_busy += cycles;
}

static void issue_lds(ComputeUnit *unit, Player *player, const Step *step, double time) {
  const Instruction *in = player->in;
  unsigned dwords = 0;
  for (int i = 0; i < in->source_count; i++)
    dwords += in->sources[i].count;
  // Exchanges between lanes cross the banks once, like a write of a dword.
  double cycles = step->lds_cycles ? step->lds_cycles : 2, conflicts = step->lds_cycles - step->conflict_free_cycles;
  double *port = &unit->lds_port_free[(player - unit->players) % SIMDS / 2];
  double sent = occupy(port, time, dwords * unit->chip->lds_port_per_dword) - unit->chip->lds_port_per_dword;
  // The published latency is that of a dword, whose own cycles it includes.
  count(&player->lds, later(occupy(&unit->lds_free, time, cycles), sent) + unit->chip->lds_latency - 2);
  unit->totals.lds_busy += cycles;
  unit->totals.lds_conflicts += conflicts;
  if (unit->totals.instructions)
    unit->totals.instructions[step->instruction].conflict_cycles += conflicts;
}

static void issue_memory(ComputeUnit *unit, Player *player, const Step *step, double time) {
  const Instruction *in = player->in;
  const ChipTiming *chip = unit->chip;
  bool writes = in->traits & (STORES | ATOMIC);
  unsigned bytes = LANES * MAX(in->access.bytes, 4), past_l1 = 0;
  // Each copy stands for a different workgroup, so it gets lines of its own.
  for (unsigned i = 0; i < step->lines; i++)
    past_l1 += writes || !cache_access(&unit->l1, player->lines[i] ^ unit->slots[player->slot].copy << 48);
  player->lines += step->lines;
  double l1_cycles = later(later(bytes / chip->l1_bytes_per_cycle, step->lines), chip->address_cycles);
  double looked_up = occupy(&unit->l1_free, time, l1_cycles), done = looked_up + chip->l1_latency;
  if (past_l1) {
    double miss_rate = unit->setup->miss_rates[step->instruction], missing = past_l1 * miss_rate;
    double l2_cycles =
        writes ? MAX(bytes, past_l1 * LINE_BYTES / 2) * unit->l2_write_byte_cycles : past_l1 * unit->l2_line_cycles;
    done = later(looked_up, occupy(&unit->l2_free, time, l2_cycles)) + chip->l2_latency;
    double fetched = occupy(&unit->memory_free, time, missing * unit->memory_line_cycles);
    if (in->traits & ATOMIC) {
      double cycles = MIN(bytes, past_l1 * LINE_BYTES) * unit->atomic_byte_cycles;
      fetched = later(fetched, occupy(&unit->atomic_free, time, cycles));
    }
    done =
        later(done, fetched + chip->l2_latency) + (writes ? 0 : miss_rate * (unit->memory_latency - chip->l2_latency));
    unit->totals.memory_lines += missing;
  }
  if (in->traits & TO_LDS) {
    double cycles = bytes / (4.0 * chip->lds_writes[0].banks);
    occupy(&unit->lds_free, time, cycles);
    unit->totals.lds_busy += cycles;
  }
  count(&player->memory, done);
  unit->totals.l1_busy += l1_cycles;
  unit->totals.lines += step->lines;
  unit->totals.l1_hits += step->lines - past_l1;
}

static Stall stall_of(const Player *player, const Simd *simd, double time) {
  if (excludes_matrix(player->in) && time == simd->matrix_free)
    return STALL_MATRIX;
  return port_of(player->in) == UNIT_VALU ? STALL_VALU : player->waiting_on;
}

static void issue(ComputeUnit *unit, Simd *simd) {
  Player *player = simd->chosen;
  const Instruction *in = player->in;
  const Step *step = player->next++;
  double time = simd->chosen_time, turn = unit->chip->issue, next_ready = time + turn * wait_states(in);
  Stall stall = stall_of(player, simd, time);
  unit->steps++;
  // The units up to the branch unit are shared by a SIMD's waves. The others are part of each wave.
  if (in->unit <= UNIT_BRANCH)
    simd->port_free[port_of(in)] = time + turn;
  switch ((Unit)in->unit) {
  case UNIT_VALU: issue_valu(unit, simd, in, time); break;
  case UNIT_MFMA: issue_matrix(unit, simd, in, time); break;
  case UNIT_LDS: issue_lds(unit, player, step, time); break;
  case UNIT_VMEM: issue_memory(unit, player, step, time); break;
  case UNIT_SMEM: player->scalar_done = time + unit->chip->scalar_latency; break;
  case UNIT_BRANCH:
    next_ready += player->next->instruction != step->instruction + 1 ? unit->chip->taken_branch : 0;
    break;
  case UNIT_SETPRIO: player->rank = (uint32_t)player->rank | (uint64_t)(in->immediate & 3) << 32; break;
  case UNIT_BARRIER:
    player->at_barrier = true;
    player->arrived = time;
    player->ready = player->allowed = INFINITY;
    unit->slots[player->slot].arrived++;
    open_barrier(unit, player->slot, time);
    return;
  case UNIT_END:
    player->ready = player->allowed = INFINITY;
    end_wave(unit, player, next_ready);
    return;
  default: break;
  }
  note(unit, player, in, stall, player->ready, time, next_ready);
  player->ready = next_ready;
  prepare(unit, player);
}

static void set_rates(ComputeUnit *unit) {
  const ChipTiming *chip = unit->chip;
  const attnc_sim_fit *fit = &unit->setup->parameters->fit;
  unsigned busy = unit->setup->busy_units, busy_on_die = howmany(busy, unit->setup->launch->kernel->chip->dies);
  unit->l2_line_cycles = LINE_BYTES * busy_on_die / chip->l2_bytes_per_cycle;
  unit->l2_write_byte_cycles = busy_on_die / chip->l2_write_bytes_per_cycle;
  unit->memory_line_cycles = LINE_BYTES * busy * fit->gigahertz / chip->memory_bytes_per_nanosecond;
  unit->atomic_byte_cycles = busy * fit->gigahertz / chip->atomic_bytes_per_nanosecond;
  unit->memory_latency = chip->memory_nanoseconds * fit->gigahertz;
  unit->dispatch_cycles = fit->dispatch_microseconds * 1000 * fit->gigahertz;
}

static double run(ComputeUnit *unit) {
  const Replay *setup = unit->setup;
  uint64_t steps_each = recorded_steps(setup->recording), generations = 1;
  // Copies that start together drift apart over a few generations, as they do on the chip.
  if (setup->refills && setup->resident > 1)
    generations = MAX(1, MIN(MAX_GENERATIONS, STEP_BUDGET / (steps_each * setup->resident)));
  for (unsigned slot = 0; slot < setup->resident; slot++)
    start_copy(unit, slot, 0);
  while (unit->finished < generations * setup->resident) {
    for (unsigned i = 0; unit->others_changed && i < SIMDS; i++)
      choose(unit, i);
    unit->others_changed = false;
    unsigned first = 0;
    for (unsigned i = 1; i < SIMDS; i++)
      first = unit->simds[i].chosen_time < unit->simds[first].chosen_time ? i : first;
    issue(unit, &unit->simds[first]);
    choose(unit, first);
  }
  // Copies that are still running count for the part that they have done.
  return unit->totals.cycles * setup->resident * (double)steps_each / (double)unit->steps;
}

double replay(const Replay *setup) {
  ComputeUnit unit = {.setup = setup,
                      .chip = setup->parameters->chip,
                      .code = setup->launch->kernel->instructions,
                      .waves = setup->launch->waves,
                      .players_used = setup->resident * setup->launch->waves,
                      .l1 = cache_create(setup->parameters->chip->l1_bytes),
                      .totals = setup->profile ? *setup->profile : (Profile){0}};
  set_rates(&unit);
  double cycles = unit.l1.sets ? run(&unit) : -1;
  free(unit.l1.sets);
  if (setup->profile)
    *setup->profile = unit.totals;
  return cycles;
}
