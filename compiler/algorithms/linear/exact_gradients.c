/* A sequence's gradients by the recurrence, in f32, for when those of its chunks have cancelled.
 *
 * The state's rows never mix, and a pass each way over them gives every token's residual and dv. Once those are known
 * its channels never mix either, and a pass each way over them gives dq, dk and dg. So each sum stays within a wave.
 * Here q and k are normalised, dout is scaled, and F is the state after a token's decay. */
#include "compiler/algorithms/linear/cancelling.h"
#include "compiler/algorithms/linear/tokens.h"
#include "compiler/ir/functions.h"

enum { BLOCK = 32, PASS_WAVES = 4 };      /* of a state's rows or channels; small ones make a window's passes short */
enum { WAVES = 8 };                       /* for a chunk's results */
enum { RESIDUAL_PART = CORRECTION_PART }; /* of Linear.news, where dv also still lacks its factor of beta */
enum { DG_PART = DK_PART + 1 };           /* of Linear.key_gradients */

/* ---- Between the passes ---- */

typedef struct {
  Val view, row;
} Line;

static Line line_of(const Linear *d, Temporary temporary, int part, Patch patch) {
  Builder *b = d->b;
  Val chunk = patch.first, place = ir_take_digit(b, &chunk, ir_i32(b, d->schedule.keys));
  chunk = ir_add(b, chunk, linear_first_chunk(d, d->sequence));
  Line line = {linear_chunk_block(d, temporary, chunk, patch.block, patch.columns)};
  line.row = ir_plus(b, place, part * d->schedule.keys);
  return line;
}

static Val load_part(const Linear *d, Temporary temporary, int part, Patch patch) {
  Line line = line_of(d, temporary, part, patch);
  return t_load(d->b, line.view, line.row, patch.count, patch.columns);
}

static void store_column(const Linear *d, Temporary temporary, int part, Patch patch, Val column) {
  Line line = line_of(d, temporary, part, patch);
  t_store(d->b, line.view, line.row, t_transpose(d->b, column));
}

static Scope counting_begin(Builder *b, Val count, Val **variables, int changing) {
  return ir_for_begin(b, ir_i32(b, 0), count, variables, changing);
}

static Patch token_block(Val token, Val block) {
  return (Patch){.first = token, .count = 1, .block = block, .columns = BLOCK};
}

static Scope span_begin(Builder *b, Span span, Val **variables, int changing) {
  return ir_for_begin(b, span.first, span.end, variables, changing);
}

static Val mirrored(Builder *b, Span span, Val token) {
  return ir_sub(b, ir_plus(b, ir_add(b, span.first, span.end), -1), token);
}

static Val has_start(Builder *b, Span tokens) { return ir_compare(b, tokens.first, CMP_EQ, ir_i32(b, 0)); }
static Val has_end(const Linear *d, Span tokens) { return ir_compare(d->b, tokens.end, CMP_EQ, d->token_count); }

/* Also at the parts that earlier passes stored. */
static void look_ahead(const Linear *d, Val token, int direction, int news, int key_gradients) {
  Builder *b = d->b;
  int size = d->schedule.keys;
  IR_IF(b, token_enters_chunk(d, token, direction), NULL, 0) {
    Val zero = ir_i32(b, 0), chunk = token_prefetch_chunk(d, token, direction);
    chunk = ir_add(b, chunk, linear_first_chunk(d, d->sequence));
    t_prefetch(b, linear_chunk_view(d, d->news, chunk, 0, news * size), zero, news * size);
    if (key_gradients)
      t_prefetch(b, linear_chunk_view(d, d->key_gradients, chunk, 0, key_gradients * size), zero, key_gradients * size);
  }
}

/* ---- Over the rows ---- */

static void find_residuals(const Linear *d, Span tokens, Val block) {
  Builder *b = d->b;
  Val state = linear_initial_state(d, block, has_start(b, tokens));
  IR_SCOPE(b, loop, span_begin(b, tokens, CHANGING(&state))) {
    token_look_ahead(d, loop.index, 1);
    Val residual = take_token(d, block, loop.index, &state);
    store_column(d, d->news, RESIDUAL_PART, token_block(loop.index, block), residual);
  }
}

static void find_dv(Linear d, Span tokens, Val block) {
  Builder *b = d.b;
  Val always = d.is_reversed = ir_bool(b, true), gradient = linear_initial_state(&d, block, has_end(&d, tokens));
  IR_SCOPE(b, loop, span_begin(b, tokens, CHANGING(&gradient))) {
    Val token = mirrored(b, tokens, loop.index);
    token_look_ahead(&d, token, -1);
    Val found = undo_token(&d, block, token, &gradient);
    store_column(&d, d.news, DV_PART, token_block(token, block), found);
  }
  linear_store_final_state(&d, block, gradient, always, has_start(b, tokens));
}

/* Each block is two tasks, one for each direction. */
static void pass_over_rows(const Linear *d, Span tokens, Val task) {
  Builder *b = d->b;
  Val block = ir_shift_right(b, task, 1), is_reversed = ir_resize(b, task, b->i1);
  IR_IF(b, ir_not(b, is_reversed), NULL, 0)
    find_residuals(d, tokens, block);
  IR_IF(b, is_reversed, NULL, 0)
    find_dv(*d, tokens, block);
}

/* ---- Over the channels ---- */

typedef struct {
  Val q, k, decay;           /* columns */
  Val news, dout, drecalled; /* rows; the last is -dv, and null without the delta term */
} Token;

static Token load_token(const Linear *d, Patch patch) {
  Builder *b = d->b;
  Patch values = {.first = patch.first, .count = 1, .block = ir_i32(b, 0), .columns = d->value_size};
  Token t = {.news = load_part(d, d->news, RESIDUAL_PART, values)};
  t.drecalled = d->has_delta ? load_part(d, d->news, DV_PART, values) : NO_TILE;
  t.dout = linear_has(d, ROLE_DOUT)
               ? token_row(b, linear_token_view(d, linear_input(d, ROLE_DOUT), d->head), patch.first, d->value_size)
               : t_fill(b, ir_f32(b, 0), 1, d->value_size);
  Val beta = linear_strengths(d, patch);
  t.decay = t_transpose(b, MAP(b, ir_exp2(b, x[0]), linear_decays(d, patch)));
  t.q = token_channels(d, ROLE_Q, patch);
  t.k = token_channels(d, ROLE_K, patch);
  t.news = linear_times(b, t.news, beta);
  t.drecalled = d->has_delta ? linear_negated(b, linear_times(b, t.drecalled, beta)) : NO_TILE;
  t.dout = t_scaled(b, t.dout, linear_scalar(d, ROLE_SCALE));
  return t;
}

static Val is_last(Builder *b, Patch patch, Span tokens) {
  return ir_compare(b, ir_plus(b, patch.first, 1), CMP_EQ, tokens.end);
}

/* Stores dq, and the terms of dk and dg that read F. Gives the next state, or for the last token F. */
static Val read_channels(const Linear *d, Patch patch, Span tokens, Val state) {
  Builder *b = d->b;
  look_ahead(d, patch.first, 1, DV_PART + 1, 0);
  Token t = load_token(d, patch);
  state = linear_times(b, state, t.decay);
  Val dq = linear_dots(b, state, t.dout, NO_TILE), dg = linear_times(b, dq, t.q);
  if (d->has_delta) {
    Val dk = linear_dots(b, state, t.drecalled, NO_TILE);
    store_column(d, d->key_gradients, DK_PART, patch, dk);
    dg = linear_add_product(b, dg, dk, t.k);
  }
  store_column(d, d->key_gradients, DG_PART, patch, dg);
  Val own = linear_dots(b, t.news, t.dout, NO_TILE), writes = ir_not(b, is_last(b, patch, tokens));
  store_column(d, d->key_gradients, DQ_PART, patch, linear_add_product(b, dq, t.k, own));
  return linear_add_product(b, state, MAP(b, ir_keep_if(b, writes, x[0]), t.k), t.news);
}

static Val load_column(const Linear *d, int part, Patch patch) {
  return t_transpose(d->b, load_part(d, d->key_gradients, part, patch));
}

/* The paths that cross a gate are those that cross the next, less those that start at its token, plus those that end
 * there. Behind a steep gate, nothing but rounding is left of that difference. */
static void unwrite_channels(const Linear *d, Patch patch, Span tokens, Val *gradient, Val *dg) {
  Builder *b = d->b;
  look_ahead(d, patch.first, -1, DV_PART + 1, DG_PART + 1);
  Val read_dg = load_column(d, DG_PART, patch), read_dk = d->has_delta ? load_column(d, DK_PART, patch) : NO_TILE;
  Token t = load_token(d, patch);
  Val found = linear_dots(b, *gradient, t.news, NO_TILE);
  Val crossing = linear_add_product(b, *dg, linear_negated(b, found), t.k);
  crossing = MAP(b, ir_keep_if(b, ir_compare(b, x[1], CMP_GT, ir_f32(b, 0x1p-24)), x[0]), crossing, t.decay);
  Val is_given = is_last(b, patch, tokens);
  crossing = MAP(b, ir_select(b, is_given, x[1], x[0]), crossing, *dg);
  *dg = linear_plus(b, crossing, read_dg);
  *gradient = linear_add_product(b, *gradient, t.q, t.dout);
  Val dk = linear_add_product(b, found, t.q, linear_dots(b, t.news, t.dout, NO_TILE));
  dk = read_dk.ptr ? linear_plus(b, dk, read_dk) : dk;
  store_column(d, d->key_gradients, DK_PART, patch, dk);
  store_column(d, d->key_gradients, DG_PART, patch, *dg);
  if (d->has_delta)
    *gradient = linear_add_product(b, *gradient, t.k, t.drecalled);
  *gradient = linear_times(b, *gradient, t.decay);
}

static void pass_over_channels(const Linear *d, Span tokens, Val block) {
  Builder *b = d->b;
  Val state = linear_state_channels(d, ROLE_STATE, block, has_start(b, tokens));
  IR_SCOPE(b, loop, span_begin(b, tokens, CHANGING(&state)))
  state = read_channels(d, token_block(loop.index, block), tokens, state);
  t_publish_stores(b);
  Val gradient = linear_state_channels(d, ROLE_DFINAL_STATE, block, has_end(d, tokens)),
      dg = linear_dots(b, gradient, state, NO_TILE);
  IR_SCOPE(b, loop, span_begin(b, tokens, CHANGING(&gradient, &dg)))
  unwrite_channels(d, token_block(mirrored(b, tokens, loop.index), block), tokens, &gradient, &dg);
}

/* ---- Results ---- */

static void finish_values(const Linear *d, Val first) {
  Builder *b = d->b;
  Patch patch = {.first = first, .count = d->schedule.keys, .block = ir_i32(b, 0), .columns = d->value_size};
  Val found = load_part(d, d->news, DV_PART, patch), tensor = linear_gradient(d, ROLE_V);
  Val dv = linear_round(d, linear_times(b, found, linear_strengths(d, patch)), tensor);
  t_store(b, linear_token_view(d, tensor, d->head), first, dv);
  if (linear_has(d, ROLE_BETA))
    linear_differentiate_strengths(d, patch,
                                   linear_dots(b, found, load_part(d, d->news, RESIDUAL_PART, patch), NO_TILE));
}

static void finish_gates(const Linear *d, Val chunk, Val first) {
  Builder *b = d->b;
  int width = d->has_channel_gates ? WIDEST_BLOCK : d->key_size;
  IR_SCOPE(b, block, counting_begin(b, ir_i32(b, d->key_size / width), NULL, 0)) {
    Patch patch = {.first = first, .count = d->schedule.keys, .block = block.index, .columns = width};
    Val dg = load_part(d, d->key_gradients, DG_PART, patch);
    linear_differentiate_decays(d, chunk, patch, d->has_channel_gates ? dg : t_reduce(b, "sum", dg, 1, NO_TILE), WAVES);
  }
}

/* ---- The kernels ---- */

/* A key head's tasks in a sequence are spread over many workgroups, since few heads have any. */
static Formula sharers(const Linear *d, int tasks) {
  enum { WINDOWS_AT_ONCE = 4 };
  int all = tasks * int_attribute(d->op, "group");
  return FORMULA(d->b, "min(_ * _, max(_ * device.units / max(_ * _, 1), 1))", WINDOWS_AT_ONCE, all, WINDOWS_AT_ONCE,
                 d->heads, d->sequences);
}

static Linear begin_sharing(const Linear *whole, const char *name, int tasks, int waves) {
  Linear d = linear_by_key_heads(whole);
  d.is_retaking = true;
  d.is_reversed = NO_TILE;
  linear_begin(&d, name, &(Schedule){.waves = waves}, sharers(&d, tasks), d.sequences);
  linear_find_tokens(&d, t_work(d.b, 2));
  return d;
}

typedef void Pass(const Linear *d, Span tokens, Val task);

/* Each member of the group has so many tasks in each window. */
static void take_tasks(const Linear *whole, const char *name, int tasks, Pass *pass) {
  Linear d = begin_sharing(whole, name, tasks, PASS_WAVES);
  Builder *b = d.b;
  int group = int_attribute(d.op, "group");
  Val first = t_work(b, 1), end = ir_times(b, linear_window_count(&d), tasks * group);
  IR_IF(b, ir_compare(b, first, CMP_LT, end), NULL, 0)
    IR_SCOPE(b, loop, ir_strided_for_begin(b, first, end, t_param(b, b->i32, sharers(&d, tasks)), NULL, 0)) {
      Val index = loop.index, task = ir_take_digit(b, &index, ir_i32(b, tasks));
      Linear member = linear_member(&d, ir_take_digit(b, &index, ir_i32(b, group)));
      member.schedule.rows = BLOCK;
      pass(&member, linear_load_window(&d, index).tokens, task);
    }
}

static void finish_chunk(const Linear *d, Val place) {
  Builder *b = d->b;
  ChunkItem item = {.index = ir_add(b, linear_first_chunk(d, d->sequence), place)};
  item.first = ir_times(b, place, d->schedule.keys);
  MEMBERS(d, NULL, 0) {
    Linear member = linear_member(d, members.index);
    finish_values(&member, item.first);
    finish_gates(&member, item.index, item.first);
  }
  linear_finish_keys(d, item);
}

/* Most windows have one chunk, so each starts at another workgroup. */
static void finish(const Linear *whole) {
  enum { TASKS = 4 };
  Linear d = begin_sharing(whole, "gated_delta_exact_sums", TASKS, WAVES);
  Builder *b = d.b;
  Val count = linear_window_count(&d), step = t_param(b, b->i32, sharers(&d, TASKS));
  IR_IF(b, ir_compare(b, count, CMP_GT, ir_i32(b, 0)), NULL, 0)
    IR_SCOPE(b, windows, counting_begin(b, count, NULL, 0)) {
      Span chunks = linear_load_window(&d, windows.index).chunks;
      Val turn = ir_rem(b, ir_add(b, t_work(b, 1), windows.index), step);
      IR_SCOPE(b, loop, ir_strided_for_begin(b, ir_add(b, chunks.first, turn), chunks.end, step, NULL, 0))
      finish_chunk(&d, loop.index);
    }
}

void linear_retake_gradients(const Linear *whole) {
  take_tasks(whole, "gated_delta_exact_rows", 2 * whole->value_size / BLOCK, pass_over_rows);
  take_tasks(whole, "gated_delta_exact_channels", whole->key_size / BLOCK, pass_over_channels);
  finish(whole);
}
