/* The kernel in which a workgroup takes a block of a state's rows through the tokens, one at a time. */
#include "compiler/algorithms/linear/tokens.h"

void linear_decode(Linear *d) {
  Builder *b = d->b;
  linear_begin(d, "gated_delta_recur", &d->kernel, f_int(b, d->value_size / d->schedule.rows),
               linear_sequence_items(d));
  linear_find_tokens(d, t_work(b, 2));
  Val zero = ir_i32(b, 0), block = t_work(b, 1), live = linear_check_slots(d);
  Val state = linear_initial_state(d, block, live);
  IR_SCOPE(b, loop, ir_for_begin(b, zero, ir_select(b, live, d->token_count, zero), CHANGING(&state)))
  decode_token(d, block, loop.index, loop.index, &state);
  linear_store_final_state(d, block, state, live, ir_bool(b, true));
  linear_clear_unused(d, block, live, linear_fill_output);
}
