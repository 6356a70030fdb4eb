/* Orders each stretch of per-lane code around its matrix instructions, and pins that order with scheduling barriers.
 *
 * A wave issues in order, and a matrix instruction hides a few other instructions behind it. So vector work is spread
 * evenly between the matrix instructions, most urgent first, and each LDS read goes a fixed number of them ahead of its
 * use. LLVM still assigns registers, and adds the waits and wait states. */
#include "compiler/passes/passes.h"
#include "compiler/targets/amd/common/amd.h"

#include "mlir-c/Dialect/LLVM.h"

#include <stdlib.h>

typedef enum { MATRIX, READ, TRANSFER, FENCE, WORK } Kind;

enum { BATCH = 8 };
enum { PLAIN = 4, TRANSCENDENTAL = 16 }; /* cycles of vector instructions */

/* Distances, in matrix instructions. */
enum {
  MATRIX_LATENCY = 2, /* until a result is ready without a stall */
  READ_LATENCY = 2,   /* of an LDS read when the LDS is idle */
  BARRIER_LEAD = 6,   /* from a barrier to the first use of a read behind it */
  NEARLY_AS_URGENT = 4,
};

typedef struct Node {
  Op op;
  Kind kind;
  int cost;
  struct Node **needs;
  int need_count;
  int due;  /* the first matrix instruction that needs it */
  int slot; /* the matrix instruction that it follows */
  bool placed, is_load, is_vector, feeds_transfer;
  bool is_late; /* it needs the result of a matrix instruction or a lookup, so placing it early would stall */
} Node;

typedef struct {
  Builder *b;
  const Map *mmas; /* the family's table, by the identifier of each op's name */
  const Schedule *schedule;
  bool hides_work;
  Op end; /* placed ops go before it */
  Node *nodes;
  int count, matrix_count;
  Map node_of;
  Node **queue; /* by due slot; ends with NULL */
  int slot, spent;
  int reads_until;  /* reads that are due by this slot may go now */
  const Node *last; /* that takes an instruction */
} Stretch;

/* ---- The graph ---- */

static bool is_free(Op op) {
  return op_is(op, "llvm.bitcast") || op_is(op, "llvm.extractelement") || op_is(op, "llvm.insertelement") ||
         op_starts(op, "llvm.mlir.") || op_is(op, "arith.constant") || op_is(op, "arith.negf") ||
         op_is(op, "llvm.getelementptr");
}

static bool feeds_only(Op op, const char *name) {
  MlirOpOperand use = mlirValueGetFirstUse(result(op, 0));
  return use.ptr && !mlirOpOperandGetNextUse(use).ptr && op_is(mlirOpOperandGetOwner(use), name);
}

/* Ops that LLVM will fuse into their user, as in v_bfe and v_add3, cost nothing. Pairs become v_perm and v_max3. */
static int cost_of(Op op) {
  if ((op_is(op, "llvm.insertelement") && bits_of(type_of(operand(op, 1))) < 32) || op_is(op, "arith.maxnumf"))
    return PLAIN / 2;
  if (op_is(op, "rocdl.exp2") || op_is(op, "rocdl.log") || op_is(op, "rocdl.rcp"))
    return TRANSCENDENTAL;
  bool fuses = (op_is(op, "arith.shrui") && feeds_only(op, "arith.andi")) ||
               (op_is(op, "arith.addi") && feeds_only(op, "arith.addi"));
  return is_free(op) || fuses ? 0 : PLAIN;
}

/* A load of memory that the kernel never writes, such as a page table. */
static bool is_lookup(Op op) { return op_is(op, "llvm.load") && has(op, "invariant"); }

static bool is_plain_load(Op op) { return op_is(op, "rocdl.raw.ptr.buffer.load"); }

static const Mma *mma_of(const Stretch *s, Op op) { return map_get(s->mmas, mlirOperationGetName(op).ptr); }

static Kind kind_of(const Stretch *s, Op op) {
  if (mma_of(s, op))
    return MATRIX;
  if (is_lookup(op))
    return WORK;
  if (op_starts(op, "rocdl.ds.read") ||
      (op_is(op, "llvm.load") && mlirLLVMPointerTypeGetAddressSpace(type_of(operand(op, 0))) == SHARED_SPACE))
    return READ;
  if (op_is(op, "llvm.load") || op_is(op, "llvm.store") || op_starts(op, "rocdl.raw."))
    return TRANSFER;
  if (op_starts(op, "rocdl.s."))
    return FENCE;
  Ops inner = ir_find(s->b, op, NULL);
  Kind kind = WORK;
  for (int i = 0; i < inner.count; i++) {
    Kind part = region_count(inner.at[i]) ? WORK : kind_of(s, inner.at[i]);
    if (has(op, ATTR_RARE) && part == TRANSFER && is_plain_load(inner.at[i]))
      continue; /* a transfer starts early, and would cut the stretch in two */
    kind = part == WORK ? kind : part == TRANSFER && kind != FENCE ? TRANSFER : FENCE;
  }
  return kind;
}

/* A guess: integer work is scalar, unless it starts from floats or vectors. */
static bool is_vector(const Node *node) {
  if (op_is(node->op, "rocdl.ballot") || region_count(node->op))
    return false;
  for (int i = 0; i < operand_count(node->op); i++)
    if (mlirTypeIsAF32(type_of(operand(node->op, i))) || mlirTypeIsAVector(type_of(operand(node->op, i))))
      return true;
  for (int i = 0; i < node->need_count; i++)
    if (node->needs[i]->is_vector)
      return true;
  return false;
}

/* Besides its operands, an op follows the last fence, a transfer follows the last transfer, and a fence follows all
 * accesses. Between two fences, reads and transfers touch different slots. */
static void link_nodes(Stretch *s) {
  Node *fence = NULL, *transfer = NULL;
  for (Node *node = s->nodes; node < s->nodes + s->count; node++) {
    Vals inputs = ir_inputs(s->b, node->op);
    node->needs = NEW(s->b, Node *, inputs.count + (node->kind == FENCE ? s->count : 2));
    if (node->kind == FENCE)
      for (Node *access = fence ? fence : s->nodes; access < node; access++)
        if (access->kind != WORK && access->kind != MATRIX)
          node->needs[node->need_count++] = access;
    if (fence && (node->kind == READ || node->kind == TRANSFER))
      node->needs[node->need_count++] = fence;
    if (transfer && node->kind == TRANSFER)
      node->needs[node->need_count++] = transfer;
    for (int i = 0; i < inputs.count; i++) {
      Op source = definition(inputs.at[i]);
      Node *need = source.ptr ? (Node *)map_get(&s->node_of, source.ptr) : NULL;
      if (need)
        node->needs[node->need_count++] = need;
    }
    for (int i = 0; i < node->need_count; i++)
      node->is_late |= node->needs[i]->kind == MATRIX || is_lookup(node->needs[i]->op) || node->needs[i]->is_late;
    node->is_vector = is_vector(node);
    node->cost = node->kind != WORK ? 0 : node->is_vector || region_count(node->op) ? cost_of(node->op) : 0;
    fence = node->kind == FENCE ? node : fence;
    transfer = node->kind == TRANSFER ? node : transfer;
  }
}

/* Work that no matrix instruction waits for is due with its operands, which frees their registers soonest. */
static void find_due_slots(Stretch *s) {
  for (Node *node = s->nodes + s->count - 1; node >= s->nodes; node--)
    for (int i = 0; i < node->need_count; i++)
      if (node->needs[i]->kind != MATRIX && node->due < node->needs[i]->due &&
          !(node->kind == FENCE && node->needs[i]->kind == READ))
        node->needs[i]->due = node->due;
  for (Node *node = s->nodes; node < s->nodes + s->count; node++) {
    if (node->kind != WORK || node->due < s->matrix_count || node->is_late || !node->need_count)
      continue;
    node->due = 0;
    for (int i = 0; i < node->need_count; i++)
      node->due = node->needs[i]->due > node->due ? node->needs[i]->due : node->due;
  }
}

/* ---- Placing ---- */

static void hold_order(Builder *b) { OP(b, "rocdl.sched.barrier", ATTRS({"mask", attr_i32(b, 0)})); }

/* LLVM does not count this one, which falls where the vector unit is shut out anyway. */
static void add_hidden_wait_state(Builder *b) {
  ll_assembly(b, "s_nop 0", "", (Type){0}, NULL, 0);
  hold_order(b);
}

static bool is_scalar(const Node *node) {
  return node->kind == WORK && !node->cost && !node->is_vector && !is_free(node->op);
}

static void place(Stretch *s, Node *node) {
  if (node->placed)
    return;
  for (int i = 0; i < node->need_count; i++)
    place(s, node->needs[i]);
  mlirOperationMoveBefore(node->op, s->end);
  node->placed = true;
  node->slot = s->slot;
  s->spent += node->cost;
  if (node->kind != WORK || (s->hides_work && (node->cost || is_scalar(node)))) {
    hold_order(s->b);
    s->last = node;
  }
  if (node->kind == MATRIX && mma_of(s, node->op)->lacks_wait_state)
    add_hidden_wait_state(s->b);
}

/* Whether placing it now would neither stall nor pull along anything that takes vector time. */
static bool is_ready(const Stretch *s, const Node *node) {
  for (int i = 0; i < node->need_count; i++) {
    const Node *need = node->needs[i];
    if (need->placed ? (need->kind == MATRIX && s->hides_work && s->slot < need->slot + MATRIX_LATENCY) ||
                           (need == s->last && need->cost == TRANSCENDENTAL)
                     : need->kind != WORK || (need->cost && node->kind == WORK) || !is_ready(s, need))
      return false;
  }
  return true;
}

static bool follows_fence(const Node *node) {
  for (int i = 0; i < node->need_count; i++)
    if (node->needs[i]->kind == FENCE && !node->needs[i]->placed)
      return true;
  return false;
}

static Node *next_of_kind(const Stretch *s, Kind kind) {
  Node **next = s->queue;
  while (*next && ((*next)->placed || (*next)->kind != kind))
    next++;
  return *next;
}

static Node *first_unplaced(const Stretch *s, Kind kind) {
  for (Node *node = s->nodes; node < s->nodes + s->count; node++)
    if (!node->placed && node->kind == kind)
      return node;
  return NULL;
}

static bool place_read(Stretch *s) {
  Node *read = next_of_kind(s, READ);
  if (!read || read->due > s->reads_until || follows_fence(read))
    return false;
  place(s, read);
  return true;
}

static bool place_scalar(Stretch *s) {
  for (Node *node = s->nodes; node < s->nodes + s->count; node++) {
    if (!node->placed && is_scalar(node) && !node->is_late && is_ready(s, node)) {
      place(s, node);
      return true;
    }
  }
  return false;
}

/* The most urgent vector work; or work nearly as urgent, if that is of the kind asked for. */
static Node *pick_work(const Stretch *s, bool transcendental) {
  Node *first = NULL;
  for (Node **next = s->queue; *next && (!first || (*next)->due <= first->due + NEARLY_AS_URGENT); next++) {
    if ((*next)->placed || !(*next)->cost || !is_ready(s, *next))
      continue;
    if (((*next)->cost == TRANSCENDENTAL) == transcendental)
      return *next;
    first = first ? first : *next;
  }
  return first;
}

/* Places the vector work that is due by a slot, in batches of independent instructions. Those issue back to back, and
 * LLVM pairs them where it can. */
static void place_batches(Stretch *s, int due) {
  for (int count = 1; count;) {
    Node *batch[BATCH];
    count = 0;
    for (Node **next = s->queue; *next && (*next)->due <= due && count < BATCH; next++)
      if (!(*next)->placed && (*next)->cost && is_ready(s, *next))
        batch[count++] = *next;
    for (int i = 0; i < count; i++)
      place(s, batch[i]);
    if (count)
      hold_order(s->b);
  }
}

static bool reads_device_memory(const Stretch *s, const Node *node) {
  Ops inner = ir_find(s->b, node->op, NULL);
  bool reads = is_plain_load(node->op) || is_lookup(node->op);
  for (int i = 0; i < inner.count; i++)
    reads |= is_plain_load(inner.at[i]) || is_lookup(inner.at[i]);
  return reads;
}

/* Without a pipeline, a load is awaited soon after it. So all that have no store or fence before them go together. */
static void place_loads(Stretch *s) {
  for (Node *node = s->nodes; !s->schedule->stage_count && node < s->nodes + s->count; node++) {
    if (node->placed || node->kind == MATRIX || node->kind == READ)
      continue;
    if (node->is_load && !node->is_late) {
      place(s, node);
      hold_order(s->b);
    } else if (node->kind != WORK) {
      return;
    }
  }
}

/* Fills the gap after a matrix instruction. While a transcendental runs, the wave is free to issue reads and scalar
 * work. */
static void fill_gap(Stretch *s, int budget) {
  place_loads(s);
  if (!s->hides_work) {
    while (place_read(s)) {
    }
    for (Node *node = s->nodes; node < s->nodes + s->count && (node->kind != MATRIX || node->placed); node++)
      if (node->kind == TRANSFER && is_ready(s, node))
        place(s, node);
    place_batches(s, s->slot + 1);
    return;
  }
  if (!place_read(s))
    place_scalar(s);
  for (Node *work = pick_work(s, true); work && s->spent + work->cost / 2 <= budget; work = pick_work(s, false)) {
    place(s, work);
    for (int i = 0; work->cost == TRANSCENDENTAL && i < 2; i++)
      if (!place_read(s))
        place_scalar(s);
  }
  while (place_read(s)) {
  }
  Node *transfer = first_unplaced(s, TRANSFER);
  if (transfer && is_ready(s, transfer))
    place(s, transfer);
}

/* A fence goes as late as the reads behind it allow, by when those before it have finished. */
static void place_due_fences(Stretch *s) {
  Node *read = next_of_kind(s, READ), *transfer = first_unplaced(s, TRANSFER);
  Node *waiting = read                                        ? (read->due <= s->slot + BARRIER_LEAD ? read : NULL)
                  : s->slot + BARRIER_LEAD >= s->matrix_count ? transfer
                                                              : NULL;
  for (int i = 0; waiting && i < waiting->need_count; i++)
    if (waiting->needs[i]->kind == FENCE)
      place(s, waiting->needs[i]);
}

/* Loads finish in order, so waiting for a lookup behind one copy would wait for that copy too. */
static void place_lookups(Stretch *s) {
  for (Node *node = s->nodes + s->count - 1; node >= s->nodes; node--)
    for (int i = 0; i < node->need_count; i++)
      node->needs[i]->feeds_transfer |= node->kind == TRANSFER || (node->kind == WORK && node->feeds_transfer);
  for (Node *node = s->nodes; node < s->nodes + s->count; node++)
    if (is_lookup(node->op) && node->feeds_transfer && !node->is_late)
      place(s, node);
}

static int by_due_slot(const void *x, const void *y) {
  const Node *a = *(Node *const *)x, *b = *(Node *const *)y;
  return a->due != b->due ? a->due - b->due : (int)(a - b);
}

static void order_stretch(Stretch *s) {
  link_nodes(s);
  find_due_slots(s);
  s->queue = NEW(s->b, Node *, s->count + 1);
  int total = 0;
  for (int i = 0; i < s->count; i++) {
    s->queue[i] = &s->nodes[i];
    total += s->nodes[i].cost;
  }
  qsort((void *)s->queue, (size_t)s->count, sizeof *s->queue, by_due_slot);

  /* Reads draw ahead gradually, since a burst from every wave would queue in the LDS. The first ones have nothing to
   * hide behind but a share of the vector work. */
  ir_before(s->b, s->end);
  s->slot = -1;
  s->reads_until = READ_LATENCY + 1;
  place_due_fences(s);
  while (place_read(s)) {
  }
  place_lookups(s);
  fill_gap(s, total * READ_LATENCY / (s->matrix_count + READ_LATENCY));
  for (Node *matrix = s->nodes; matrix < s->nodes + s->count; matrix++) {
    if (matrix->kind != MATRIX)
      continue;
    for (int i = 0; i < matrix->need_count; i++)
      place(s, matrix->needs[i]);
    s->slot++;
    place(s, matrix);
    place_due_fences(s);
    int furthest = s->slot + 1 + amd_schedule(s->schedule).lookahead;
    s->reads_until = s->reads_until + 2 < furthest ? s->reads_until + 2 : furthest;
    fill_gap(s, total * (s->slot + 1 + READ_LATENCY) / (s->matrix_count + READ_LATENCY));
  }
  for (int i = 0; i < s->count; i++)
    place(s, &s->nodes[i]);
}

static void set_priority(Builder *b, int priority) {
  OP(b, "rocdl.s.setprio", ATTRS({"priority", mlirIntegerAttrGet(b->i16, priority)}));
}

/* Another wave's run of vector instructions would else keep the matrix instructions from issuing. */
static void favour_products(const Stretch *s) {
  for (const Node *node = s->nodes; node < s->nodes + s->count; node++) {
    if (node->kind == MATRIX && node->slot == 0) {
      ir_before(s->b, node->op);
      set_priority(s->b, 1);
    }
  }
  ir_before(s->b, s->end);
  set_priority(s->b, 0);
}

/* Left alone, the older of a SIMD's waves runs ahead to the barrier, and the other then has no one to fill its gaps.
 * With a priority that falls along the way, whichever is behind goes first. */
static void set_priorities(const Stretch *s) {
  static const int percent_done[] = {90, 70, 40, 0}; /* by priority */
  const Node *barrier = NULL;
  for (const Node *node = s->nodes; node < s->nodes + s->count; node++)
    barrier = op_starts(node->op, "rocdl.s.barrier") ? node : barrier;
  for (int priority = 0; barrier && priority < COUNT(percent_done); priority++) {
    int slot = (barrier->slot + 1 + s->matrix_count * percent_done[priority] / 100) % s->matrix_count;
    for (const Node *node = s->nodes; node < s->nodes + s->count; node++) {
      if (node->kind == MATRIX && node->slot == slot) {
        ir_before(s->b, percent_done[priority] ? node->op : barrier->op);
        set_priority(s->b, priority);
      }
    }
  }
}

/* ---- Stretches ---- */

static bool ends_stretch(const Stretch *blank, Op op) {
  Ops inner = ir_find(blank->b, op, NULL);
  for (int i = 0; i < inner.count; i++)
    if (mma_of(blank, inner.at[i]))
      return true;
  if (amd_schedule(blank->schedule).phased && op_starts(op, "rocdl.s.barrier"))
    return true;
  return op_is(op, "scf.for") || !op_after(op).ptr;
}

static void order_ops(const Stretch *blank, Op first, Op end) {
  Stretch s = *blank;
  s.end = end;
  for (Op op = first; op.ptr != end.ptr; op = op_after(op)) {
    s.count++;
    s.matrix_count += mma_of(&s, op) != NULL;
  }
  if (!s.matrix_count)
    return;
  s.nodes = NEW(s.b, Node, s.count);
  Op op = first;
  for (int i = 0, matrix = 0; i < s.count; i++, op = op_after(op)) {
    Kind kind = kind_of(&s, op);
    s.nodes[i] = (Node){.op = op, .kind = kind, .due = kind == MATRIX ? matrix++ : s.matrix_count};
    s.nodes[i].is_load = reads_device_memory(&s, &s.nodes[i]);
    map_put(s.b, &s.node_of, op.ptr, &s.nodes[i]);
  }
  order_stretch(&s);
  if (amd_schedule(s.schedule).phased)
    favour_products(&s);
  else if (amd_schedule(s.schedule).keep_pace && op_is(mlirOperationGetParentOperation(end), "scf.for"))
    set_priorities(&s);
}

/* `blank` has what all stretches of a function share. */
static void order_block(const Stretch *blank, MlirBlock block) {
  Op first = mlirBlockGetFirstOperation(block);
  FOR_EACH_OP(op, block) {
    if (!ends_stretch(blank, op))
      continue;
    order_ops(blank, first, op);
    first = op_after(op);
    if (op_starts(op, "rocdl.s.barrier")) {
      ir_before(blank->b, first);
      hold_order(blank->b);
    }
    if (region_count(op))
      order_block(blank, body(op, 0));
    /* LLVM would drop an empty way round a sweep, and clear that way's sums before the branch. */
    if (op_is(op, "scf.if") && result_count(op)) {
      ir_before(blank->b, terminator(op, 1));
      hold_order(blank->b);
    }
  }
}

void amd_interleave(Builder *b, Op module) {
  Map mmas = {0};
  for (const Mma *mma = target_of(b, module)->family->mmas; mma->name; mma++)
    map_put(b, &mmas, mlirIdentifierGet(b->context, ref(mma->name)).ptr, mma);
  Ops functions = ir_find(b, module, "llvm.func");
  for (int i = 0; i < functions.count; i++) {
    if (!has(functions.at[i], ATTR_FUNCTION_SCHEDULE)) /* it is no kernel */
      continue;
    Schedule schedule = kernel_schedule(b, functions.at[i]);
    order_block(&(Stretch){.b = b,
                           .mmas = &mmas,
                           .schedule = &schedule,
                           .hides_work = amd_family(target_of(b, module))->hides_vector_work},
                body(functions.at[i], 0));
  }
}
