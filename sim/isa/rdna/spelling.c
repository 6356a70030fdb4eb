// RDNA's names of opcodes and registers, in the terms of the shared tables, which are CDNA's.
#include "sim/isa/rdna/rdna.h"

#include <stdio.h>

// The first part of a name that matches is replaced, for each row in turn.
static const char *const respellings[][2] = {
    {"v_dual_", "v_"},
    {"_num_", "_"},
    {"_nc_", "_"},
    {"_not0_", "n1_"},
    {"_not1_", "n2_"},
    {"_dx9_zero_", "_legacy_"},
    {"dot2acc", "dot2c"},
    {"_pk_rtz_", "_pkrtz_"},
    {"_pk_norm_", "_pknorm_"},
    {"cvt_floor_", "cvt_flr_"},
    {"cvt_nearest_", "cvt_rpi_"},
    {"v_add_co_ci_", "v_addc_co_"},
    {"v_sub_co_ci_", "v_subb_co_"},
    {"v_subrev_co_ci_", "v_subbrev_co_"},
    {"v_mad_co_", "v_mad_"},
    {"v_clz_i32_", "v_ffbh_"},
    {"v_ctz_i32_", "v_ffbl_"},
    {"v_cls_", "v_ffbh_"},
    {"s_add_co_ci_", "s_addc_"},
    {"s_sub_co_ci_", "s_subb_"},
    {"s_add_co_", "s_add_"},
    {"s_sub_co_", "s_sub_"},
    {"s_addk_co_", "s_addk_"},
    {"s_clz_i32_u", "s_flbit_i32_b"},
    {"s_ctz_", "s_ff1_"},
    {"s_cls_", "s_flbit_"},
    {"s_waitcnt_depctr", "s_wait_alu"},
};

static bool parse_register(const Kernel *kernel, const char *text, Operand *operand) {
  (void)kernel;
  // As a result, a constant takes nothing. The instruction's own bits say what a message is.
  if (!strcmp(text, "null") || consume(&text, "sendmsg(")) {
    operand->kind = OPERAND_CONSTANT;
    return true;
  }
  if (consume(&text, "ttmp"))
    return parse_register_range(text, OPERAND_SCALAR, TTMP0, operand);
  const char *half = strchr(text, '.');
  if (!half || !consume(&text, "v"))
    return false;
  operand->field = (Field){half[1] == 'h' ? 16 : 0, 16};
  return parse_register_range(text, OPERAND_VECTOR, V0, operand);
}

static bool has_operands(const char *name) {
  static const char *const names[] = {"s_waitcnt", "s_waitcnt_depctr", "s_wait_alu", "s_delay_alu",
                                      "s_version", "global_inv",       "global_wb",  "global_wbinv"};
  return !FIND_ROW(names, name);
}

bool rdna_parse(char *text, char name[MAX_NAME], Syntax *syntax) {
  static const Grammar grammar = {parse_register, has_operands};
  if (!parse_instruction(&grammar, text, syntax))
    return false;
  snprintf(name, MAX_NAME, "%s", syntax->name);
  syntax->name = name;
  for (size_t i = 0; i < COUNT_OF(respellings); i++) {
    char *part = strstr(name, respellings[i][0]), rest[MAX_NAME];
    if (!part)
      continue;
    snprintf(rest, sizeof rest, "%s", part + strlen(respellings[i][0]));
    snprintf(part, name + MAX_NAME - part, "%s%s", respellings[i][1], rest);
  }
  return true;
}
