/* Gives each op that lacks one a schedule: the target's rows that fit it, then the module's `attn.schedule`. */
#include "compiler/passes/passes.h"
#include "compiler/target.h"
#include "dialect/gated_delta.h"

static bool describes(Builder *b, const char *when, const char *traits) {
  for (char *rest = when ? ir_format(b, "%s", when) : NULL; rest;)
    if (!strstr(traits, ir_format(b, " %s ", strsep(&rest, " "))))
      return false;
  return true;
}

static const char *traits_of(Builder *b, Op module, Op attention) {
  const char *size_class = text_attribute(module, "attn.size_class");
  return ir_format(b, " %s %s %s ", size_class ? size_class : "long",
                   region_count(attention) && (body(attention, 0).ptr || body(attention, 1).ptr) ? "masked" : "full",
                   has(definition(operand(attention, 1)), "aligned") ? "aligned" : "unaligned");
}

static void choose(Builder *b, Op module, Op op) {
  int q_columns = columns_of(operand(op, 0)), v_columns = is_delta_op(op) ? 0 : columns_of(operand(op, 2));
  int head_dim = q_columns > v_columns ? q_columns : v_columns;
  const char *traits = traits_of(b, module, op), *change = text_attribute(module, "attn.schedule"), *text = "";
  for (const ScheduleRow *row = target_of(b, module)->schedules; row->op; row++)
    if (op_is(op, row->op) && head_dim >= row->least_head_dim &&
        (!row->most_head_dim || head_dim <= row->most_head_dim) && describes(b, row->when, traits))
      text = ir_format(b, "%s %s", text, row->schedule);
  Schedule schedule = schedule_parse(b, ir_format(b, "%s %s", text, change ? change : ""));
  ir_set(op, "schedule", attr_text(b, schedule_text(b, &schedule)));
}

void choose_schedules(Builder *b, Op module) {
  Ops ops = ir_find(b, module, NULL);
  for (int i = 0; i < ops.count; i++)
    if ((op_is(ops.at[i], "attn.attention") || is_delta_op(ops.at[i])) && !has(ops.at[i], "schedule"))
      choose(b, module, ops.at[i]);
}
