/* How a kernel of linear attention finds its sequence, its tokens and its chunks. */
#include "compiler/algorithms/linear/linear.h"

#include "compiler/ir/functions.h"

#include <math.h>

/* ---- Kernels ---- */

Linear linear_sequences(Builder *b, Op module, Op op, Val tokens) {
  Val offsets = input_of(op, ROLE_TOKEN_OFFSETS);
  const char *name = tensor_name(b, tokens);
  Formula batch = f_size(b, name, 0), length = f_size(b, name, TOKEN_AXIS);
  return (Linear){.b = b,
                  .module = module,
                  .op = op,
                  .is_packed = offsets.ptr != NULL,
                  .sequences = offsets.ptr ? FORMULA(b, "_ - 1", f_size(b, tensor_name(b, offsets), 0)) : batch,
                  .length = length,
                  .tokens = FORMULA(b, "_ * _", batch, length)};
}

Formula linear_chunk_room(const Linear *d) {
  return d->is_packed ? FORMULA(d->b, "_ / _ + _", d->length, d->schedule.keys, linear_sequence_items(d))
                      : FORMULA(d->b, "ceil_div(_, _) * _", d->length, d->schedule.keys, d->sequences);
}

void linear_begin(Linear *d, const char *name, const Schedule *schedule, Formula second, Formula third) {
  d->scalars = (Map){0};
  begin_kernel(d->b, d->op, name, (Formula[]){d->heads, second, third}, schedule, &d->scalars);
  d->head = t_work(d->b, 0);
}

/* A sweep holds only stages and their indices, so tensors are named at the kernel's start. */
static Val at_entry(Builder *b, Val tensor) {
  Op first = mlirBlockGetFirstOperation(b->entry);
  if (first.ptr != definition(tensor).ptr)
    mlirOperationMoveBefore(definition(tensor), first);
  return tensor;
}

Val linear_input(const Linear *d, Role role) { return at_entry(d->b, tensor_of(d->b, input_of(d->op, role))); }
Val linear_output(const Linear *d, int index) { return at_entry(d->b, tensor_of(d->b, result(d->op, index))); }
Val linear_gradient(const Linear *d, Role role) { return at_entry(d->b, tensor_of(d->b, gradient_of(d->op, role))); }
Val linear_scalar(const Linear *d, Role role) { return mapped(&d->scalars, input_of(d->op, role)); }
Val linear_open(const Linear *d, Temporary temporary) { return at_entry(d->b, t_open(d->b, temporary)); }

/* ---- Sequences and chunks ---- */

Formula linear_sequence_items(const Linear *d) {
  return d->is_packed ? FORMULA(d->b, "max(_, 1)", d->sequences) : d->sequences;
}

Val linear_is_last(const Linear *d) {
  Val next = ir_plus(d->b, d->sequence, 1);
  return ir_compare(d->b, next, CMP_GE, t_param(d->b, d->b->i32, d->sequences));
}

Offset linear_offset(const Linear *d, Val sequence) {
  return checked_offset(d->b, input_of(d->op, ROLE_TOKEN_OFFSETS), sequence, t_param(d->b, d->b->i32, d->length));
}

void linear_find_tokens(Linear *d, Val sequence) {
  Builder *b = d->b;
  Val zero = ir_i32(b, 0);
  d->sequence = sequence;
  if (!d->is_packed) {
    d->batch = sequence;
    d->first_token = zero;
    d->token_count = t_param(b, b->i32, d->length);
    d->is_faulty = ir_bool(b, false);
    return;
  }
  Offset start = linear_offset(d, sequence), end = linear_offset(d, ir_plus(b, sequence, 1));
  d->batch = zero;
  d->first_token = start.row;
  d->token_count = ir_max(b, ir_sub(b, end.row, start.row), zero);
  d->is_faulty = ir_or(b, start.is_faulty, end.is_faulty);
}

Val linear_chunk_count(const Linear *d, Val tokens) {
  return ir_div(d->b, ir_plus(d->b, tokens, d->schedule.keys - 1), ir_i32(d->b, d->schedule.keys));
}

Val linear_first_chunk(const Linear *d, Val sequence) {
  Builder *b = d->b;
  if (d->is_packed)
    return ir_add(b, ir_div(b, linear_offset(d, sequence).row, ir_i32(b, d->schedule.keys)), sequence);
  return ir_mul(b, sequence, linear_chunk_count(d, t_param(b, b->i32, d->length)));
}

Val linear_first_snapshot(const Linear *d) {
  Builder *b = d->b;
  Val count = ir_i32(b, 0);
  if (!d->is_packed)
    return count;
  IR_SCOPE(b, loop, ir_for_begin(b, count, d->sequence, CHANGING(&count))) {
    Linear earlier = *d;
    linear_find_tokens(&earlier, loop.index);
    count = ir_add(b, count, linear_chunk_count(d, earlier.token_count));
  }
  return count;
}

/* The last sequence whose chunks start at or before `chunk`, by bisection. */
static Val sequence_of(const Linear *d, Val chunk) {
  Builder *b = d->b;
  if (!d->is_packed)
    return ir_div(b, chunk, linear_chunk_count(d, t_param(b, b->i32, d->length)));
  Val low = ir_i32(b, 0), high = t_param(b, b->i32, d->sequences);
  Val halvings = t_param(b, b->i32, FORMULA(b, "bit_length(max(_, 1) - 1)", d->sequences));
  IR_SCOPE(b, loop, ir_for_begin(b, low, halvings, CHANGING(&low, &high))) {
    Val middle = ir_shift_right(b, ir_add(b, low, high), 1);
    Val is_before = ir_compare(b, linear_first_chunk(d, middle), CMP_LE, chunk);
    low = ir_select(b, is_before, middle, low);
    high = ir_select(b, is_before, high, middle);
  }
  return low;
}

ChunkItem linear_find_chunk(Linear *d, Val chunk) {
  Builder *b = d->b;
  Val sequence = sequence_of(d, chunk);
  linear_find_tokens(d, sequence);
  Val place = ir_sub(b, chunk, linear_first_chunk(d, sequence));
  Val has_room = ir_compare(b, chunk, CMP_LT, t_param(b, b->i32, d->chunks));
  Val exists = ir_and(b, has_room, ir_compare(b, place, CMP_GE, ir_i32(b, 0)));
  exists = ir_and(b, exists, ir_compare(b, place, CMP_LT, linear_chunk_count(d, d->token_count)));
  return (ChunkItem){
      .index = chunk, .first = ir_times(b, place, d->schedule.keys), .has_room = has_room, .exists = exists};
}

ChunkItem linear_begin_chunks(Linear *d, const char *name, const Schedule *schedule) {
  enum { LONGEST_AXIS = 32768 }; /* CUDA's grids are short along all but axis 0 */
  Builder *b = d->b;
  linear_begin(d, name, schedule, FORMULA(b, "min(_, _)", d->chunks, LONGEST_AXIS),
               FORMULA(b, "ceil_div(_, _)", d->chunks, LONGEST_AXIS));
  Val first = ir_times(b, t_work(b, 2), LONGEST_AXIS);
  return linear_find_chunk(d, ir_add(b, first, t_work(b, 1)));
}

/* ---- Views ---- */

Val linear_key_head(const Linear *d) {
  Builder *b = d->b;
  Formula key_heads = f_size(b, tensor_name(b, input_of(d->op, ROLE_K)), HEAD_AXIS);
  return has(d->op, "tiled") ? ir_rem(b, d->head, t_param(b, b->i32, key_heads))
                             : ir_div(b, d->head, ir_i32(b, int_attribute(d->op, "group")));
}

Linear linear_by_key_heads(const Linear *whole) {
  Linear d = *whole;
  d.heads = f_size(d.b, tensor_name(d.b, input_of(d.op, ROLE_K)), HEAD_AXIS);
  return d;
}

Linear linear_member(const Linear *d, Val index) {
  Builder *b = d->b;
  Linear member = *d;
  member.head = has(d->op, "tiled") ? ir_add(b, d->head, ir_mul(b, index, t_param(b, b->i32, d->heads)))
                                    : ir_add(b, ir_times(b, d->head, int_attribute(d->op, "group")), index);
  return member;
}

Scope linear_members_begin(const Linear *d, Val **variables, int count) {
  return ir_for_begin(d->b, ir_i32(d->b, 0), ir_i32(d->b, int_attribute(d->op, "group")), variables, count);
}

Val linear_token_view(const Linear *d, Val tensor, Val head) {
  return t_view(d->b, tensor, LIST(Val, d->batch, d->first_token, head, ir_i32(d->b, 0)), TOKEN_AXIS, d->token_count);
}

static Val token_block(const Linear *d, Val tensor, Val head, ColumnBlock block) {
  return t_block_view(d->b, tensor, LIST(Val, d->batch, d->first_token, head), TOKEN_AXIS, d->token_count, block);
}

Val linear_channel_view(const Linear *d, Val tensor, Val head, Val block, int width) {
  return token_block(d, tensor, head, (ColumnBlock){block, width, d->key_size});
}

Val linear_key_view(const Linear *d, Role role) {
  Val tensor = linear_input(d, role);
  return linear_token_view(d, tensor, linear_key_head(d));
}

Val linear_value_view(const Linear *d, Val tensor, Val block) {
  return token_block(d, tensor, d->head, (ColumnBlock){block, d->schedule.rows, d->value_size});
}

void linear_prefetch(const Linear *d, Val first, int count, const Role *roles, int role_count) {
  for (const Role *role = roles; role < roles + role_count; role++) {
    if (!linear_has(d, *role))
      continue;
    Val tensor = linear_input(d, *role), head = *role == ROLE_Q || *role == ROLE_K ? linear_key_head(d) : d->head;
    if (rank_of(tensor) == HEAD_AXIS + 1)
      tensor = t_arrange(d->b, tensor, LIST(int, 0, TOKEN_AXIS, HEAD_AXIS, NEW_AXIS));
    t_prefetch(d->b, linear_token_view(d, tensor, head), first, count);
  }
}

Val linear_chunk_view(const Linear *d, Temporary temporary, Val chunk, int first_row, int rows) {
  Builder *b = d->b;
  return t_view(b, linear_open(d, temporary), LIST(Val, chunk, d->head, ir_i32(b, first_row), ir_i32(b, 0)), 2,
                ir_i32(b, rows));
}

Val linear_chunk_block(const Linear *d, Temporary temporary, Val chunk, Val block, int width) {
  Builder *b = d->b;
  int64_t rows = 0;
  f_known(temporary.sizes[2], &rows);
  Val tensor = linear_open(d, temporary), origin[] = {chunk, d->head, ir_i32(b, 0)};
  return t_block_view(b, tensor, origin, COUNT(origin), 2, ir_i32(b, rows),
                      (ColumnBlock){block, width, columns_of(tensor)});
}

Val linear_load_column(const Linear *d, Temporary rows, Val chunk, Val row, int count) {
  Builder *b = d->b;
  Val origin[] = {chunk, d->head, row, ir_i32(b, 0)};
  return t_load(b, t_view(b, linear_open(d, rows), origin, COUNT(origin), 3, ir_i32(b, count)), origin[3], count, 1);
}

void linear_store_rows(const Linear *d, Temporary temporary, Val chunk, int first_row, Val tile) {
  t_store(d->b, linear_chunk_view(d, temporary, chunk, first_row, rows_of(tile)), ir_i32(d->b, 0), tile);
}

Val linear_round(const Linear *d, Val tile, Val tensor) {
  return t_cast(d->b, tile, element_of(tensor), text_attribute(d->op, "rounding"), false);
}

Val linear_transposed(Builder *b, Val tile) { return t_read(b, t_write(b, t_transpose(b, tile))); }

/* ---- Tokens without results ---- */

void linear_fill_output(const Linear *stretch, Val block, Val first, Val value) {
  Builder *b = stretch->b;
  Val out = linear_output(stretch, LINEAR_OUT), view = linear_value_view(stretch, out, block);
  t_store(b, view, first, linear_round(stretch, t_fill(b, value, stretch->schedule.keys, stretch->schedule.rows), out));
}

static void clear_tokens(const Linear *d, Val block, Val begin, Val end, Val is_faulty, TokenFiller *fill) {
  Builder *b = d->b;
  Linear stretch = *d;
  stretch.first_token = begin;
  stretch.token_count = ir_sub(b, end, begin);
  Val value = ir_keep_if(b, is_faulty, ir_f32(b, NAN));
  IR_SCOPE(b, loop, ir_for_begin(b, ir_i32(b, 0), linear_chunk_count(d, stretch.token_count), NULL, 0))
  fill(&stretch, block, ir_times(b, loop.index, d->schedule.keys), value);
}

void linear_clear_unused(const Linear *d, Val block, Val live, TokenFiller *fill) {
  Builder *b = d->b;
  Val zero = ir_i32(b, 0), end = ir_add(b, d->first_token, d->token_count);
  if (linear_may_lack_results(d))
    clear_tokens(d, block, d->first_token, ir_select(b, live, d->first_token, end), d->is_faulty, fill);
  if (!d->is_packed)
    return;
  Val is_last = linear_is_last(d), is_first = ir_compare(b, d->sequence, CMP_EQ, zero);
  clear_tokens(d, block, zero, ir_select(b, is_first, d->first_token, zero), ir_bool(b, false), fill);
  Val last = ir_select(b, is_last, t_param(b, b->i32, d->length), end);
  clear_tokens(d, block, end, last, linear_offset(d, ir_plus(b, d->sequence, 1)).is_faulty, fill);
}
