/* Orders each stretch of per-lane code around its matrix instructions, and pins that order with scheduling barriers.
 *
 * A wave issues in order, and a matrix instruction hides a few other instructions behind it. So vector work is spread
 * evenly between the matrix instructions, most urgent first, and each LDS read goes a fixed number of them ahead of its
 * use. LLVM still assigns registers, and adds the waits and wait states. */
#include "compiler/amd/amd.h"
#include "compiler/passes/passes.h"

#include "mlir-c/Dialect/LLVM.h"

#include <stdlib.h>

typedef enum { MATRIX, READ, TRANSFER, FENCE, WORK } Kind;

enum {
  MATRIX_LATENCY = 2, /* matrix instructions after which a result is ready without a stall */
  READ_LATENCY = 2,
};

typedef struct Node {
  Op op;
  Kind kind;
  int cost;
  struct Node **needs;
  int need_count;
  int due;  /* the first matrix instruction that needs it */
  int slot; /* the matrix instruction that it follows */
  bool placed, after_matrix, is_vector;
} Node;

typedef struct {
  Builder *b;
  int lookahead;
  Op end; /* placed ops go before it */
  Node *nodes;
  int count, matrix_count;
  Map node_of;
  int slot, last_read_slot, spent;
} Stretch;

/* ---- The graph ---- */

static bool is_free(Op op) {
  return op_is(op, "llvm.bitcast") || op_is(op, "llvm.extractelement") || op_is(op, "llvm.insertelement") ||
         op_starts(op, "llvm.mlir.") || op_is(op, "arith.constant") || op_is(op, "arith.negf") ||
         op_is(op, "llvm.getelementptr");
}

/* In quarters of the time that an ordinary vector instruction takes. */
static int cost_of(Op op) {
  if (op_is(op, "llvm.insertelement") && bits_of(type_of(operand(op, 1))) < 32)
    return 2;
  if (op_is(op, "arith.maxnumf"))
    return 2; /* pairs become v_max3 */
  if (op_is(op, "rocdl.exp2") || op_is(op, "rocdl.log") || op_is(op, "rocdl.rcp"))
    return 16;
  return is_free(op) ? 0 : 4;
}

static Kind kind_of(Builder *b, Op op) {
  if (op_starts(op, "rocdl.mfma"))
    return MATRIX;
  if (op_starts(op, "rocdl.ds.read") ||
      (op_is(op, "llvm.load") && mlirLLVMPointerTypeGetAddressSpace(type_of(operand(op, 0))) == SHARED_SPACE))
    return READ;
  if (op_is(op, "llvm.load") || op_is(op, "llvm.store") || op_starts(op, "rocdl.raw."))
    return TRANSFER;
  if (op_starts(op, "rocdl.s."))
    return FENCE;
  Ops inner = ir_find(b, op, NULL);
  Kind kind = WORK;
  for (int i = 0; i < inner.count; i++) {
    Kind part = region_count(inner.at[i]) ? WORK : kind_of(b, inner.at[i]);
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
      node->after_matrix |= node->needs[i]->kind == MATRIX || node->needs[i]->after_matrix;
    node->is_vector = is_vector(node);
    node->cost = node->kind != WORK ? 0 : node->is_vector ? cost_of(node->op) : !is_free(node->op);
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
    if (node->kind != WORK || node->due < s->matrix_count || node->after_matrix || !node->need_count)
      continue;
    node->due = 0;
    for (int i = 0; i < node->need_count; i++)
      node->due = node->needs[i]->due > node->due ? node->needs[i]->due : node->due;
  }
}

/* ---- Placing ---- */

static void place(Stretch *s, Node *node) {
  if (node->placed)
    return;
  for (int i = 0; i < node->need_count; i++)
    place(s, node->needs[i]);
  mlirOperationMoveBefore(node->op, s->end);
  node->placed = true;
  node->slot = s->slot;
  s->spent += node->cost;
  if (node->kind == READ)
    s->last_read_slot = s->slot;
}

/* Whether placing it now would neither stall nor pull along anything but work. */
static bool is_ready(const Stretch *s, const Node *node) {
  for (int i = 0; i < node->need_count; i++) {
    const Node *need = node->needs[i];
    if (need->placed ? need->kind == MATRIX && s->slot < need->slot + MATRIX_LATENCY
                     : need->kind != WORK || !is_ready(s, need))
      return false;
  }
  return true;
}

static bool has_placed_needs(const Stretch *s, const Node *node) {
  for (int i = 0; i < node->need_count; i++)
    if (!node->needs[i]->placed)
      return false;
  return is_ready(s, node);
}

/* A fence waits for the reads before it, so it gives them time to finish unless the reads behind it are overdue. */
static void place_reads(Stretch *s, Node **queue, int next) {
  for (; *queue && (*queue)->due <= next + s->lookahead; queue++) {
    Node *read = *queue;
    if (read->placed || read->kind != READ)
      continue;
    if (!is_ready(s, read) && read->due > next + 1 && s->slot < s->last_read_slot + READ_LATENCY)
      return;
    place(s, read);
  }
}

static void place_transfer(Stretch *s) {
  for (Node *node = s->nodes; node < s->nodes + s->count; node++) {
    if (node->kind == TRANSFER && !node->placed) {
      if (is_ready(s, node))
        place(s, node);
      return;
    }
  }
}

static void place_work(Stretch *s, Node **queue, int budget) {
  for (; *queue; queue++) {
    Node *node = *queue;
    if (node->placed || node->kind != WORK || !has_placed_needs(s, node))
      continue;
    if (node->cost && s->spent + node->cost / 2 > budget)
      return;
    place(s, node);
  }
}

static int by_due_slot(const void *x, const void *y) {
  const Node *a = *(Node *const *)x, *b = *(Node *const *)y;
  return a->due != b->due ? a->due - b->due : (int)(a - b);
}

static void hold_order(Builder *b) { OP(b, "rocdl.sched.barrier", ATTRS({"mask", attr_i32(b, 0)})); }

static void order_stretch(Stretch *s) {
  link_nodes(s);
  find_due_slots(s);
  Node **queue = NEW(s->b, Node *, s->count + 1);
  int total = 0;
  for (int i = 0; i < s->count; i++) {
    queue[i] = &s->nodes[i];
    total += s->nodes[i].cost;
  }
  qsort((void *)queue, (size_t)s->count, sizeof *queue, by_due_slot);

  /* The first reads have nothing ahead of them, so a share of the work covers their wait. */
  ir_before(s->b, s->end);
  s->slot = -1;
  s->last_read_slot = -1 - READ_LATENCY;
  for (Node *matrix = s->nodes; matrix <= s->nodes + s->count; matrix++) {
    bool done = matrix == s->nodes + s->count;
    if (!done && matrix->kind != MATRIX)
      continue;
    place_reads(s, queue, s->slot + 1);
    place_transfer(s);
    place_work(s, queue, total * (s->slot + 1 + READ_LATENCY) / (s->matrix_count + READ_LATENCY));
    if (done)
      break;
    for (int i = 0; i < matrix->need_count; i++)
      place(s, matrix->needs[i]);
    hold_order(s->b);
    s->slot++;
    place(s, matrix);
    hold_order(s->b);
  }
  for (int i = 0; i < s->count; i++)
    place(s, &s->nodes[i]);
}

/* ---- Stretches ---- */

static bool ends_stretch(Builder *b, Op op) {
  Ops inner = ir_find(b, op, NULL);
  for (int i = 0; i < inner.count; i++)
    if (op_starts(inner.at[i], "rocdl.mfma"))
      return true;
  return op_is(op, "scf.for") || !op_after(op).ptr;
}

static void order_ops(Builder *b, int lookahead, Op first, Op end) {
  Stretch s = {b, lookahead, end};
  for (Op op = first; op.ptr != end.ptr; op = op_after(op)) {
    s.count++;
    s.matrix_count += op_starts(op, "rocdl.mfma");
  }
  if (!s.matrix_count)
    return;
  s.nodes = NEW(b, Node, s.count);
  Op op = first;
  for (int i = 0, matrix = 0; i < s.count; i++, op = op_after(op)) {
    Kind kind = kind_of(b, op);
    s.nodes[i] = (Node){op, kind, .due = kind == MATRIX ? matrix++ : s.matrix_count};
    map_put(b, &s.node_of, op.ptr, &s.nodes[i]);
  }
  order_stretch(&s);
}

static void order_block(Builder *b, int lookahead, MlirBlock block) {
  Op first = mlirBlockGetFirstOperation(block);
  FOR_EACH_OP(op, block) {
    if (!ends_stretch(b, op))
      continue;
    order_ops(b, lookahead, first, op);
    first = op_after(op);
    if (region_count(op))
      order_block(b, lookahead, body(op, 0));
  }
}

void amd_interleave(Builder *b, Op module) {
  Ops functions = ir_find(b, module, "llvm.func");
  for (int i = 0; i < functions.count; i++)
    order_block(b, schedule_of(b, functions.at[i]).lookahead, body(functions.at[i], 0));
}
