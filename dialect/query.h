/* Short names for reading IR through the MLIR C API. */
#ifndef ATTNC_DIALECT_QUERY_H
#define ATTNC_DIALECT_QUERY_H

#include "mlir-c/BuiltinAttributes.h"
#include "mlir-c/BuiltinTypes.h"
#include "mlir-c/IR.h"

#include <string.h>

typedef MlirValue Val;
typedef MlirOperation Op;
typedef MlirType Type;

/* The body may move or erase `op`. */
#define FOR_EACH_OP(op, block)                                                                                         \
  for (Op op = mlirBlockGetFirstOperation(block), op##_next = op_after(op); (op).ptr;                                  \
       (op) = op##_next, op##_next = op_after(op))

static inline MlirStringRef ref(const char *text) { return mlirStringRefCreateFromCString(text); }
static inline bool same(Val a, Val b) { return a.ptr == b.ptr; }
static inline bool same_type(Type a, Type b) { return a.ptr == b.ptr; }

/* Identifiers and string attributes end in a zero byte, but the empty string has no bytes at all. */
static inline const char *op_name(Op op) { return mlirIdentifierStr(mlirOperationGetName(op)).data; }
static inline const char *text_of(MlirAttribute string) {
  MlirStringRef text = mlirStringAttrGetValue(string);
  return text.length ? text.data : "";
}

static inline bool op_is(Op op, const char *name) { return op.ptr && strcmp(op_name(op), name) == 0; }
static inline bool op_starts(Op op, const char *prefix) { return strncmp(op_name(op), prefix, strlen(prefix)) == 0; }
static inline Op op_after(Op op) { return op.ptr ? mlirOperationGetNextInBlock(op) : op; }
static inline int operand_count(Op op) { return (int)mlirOperationGetNumOperands(op); }
static inline int result_count(Op op) { return (int)mlirOperationGetNumResults(op); }
static inline int region_count(Op op) { return (int)mlirOperationGetNumRegions(op); }
static inline Val operand(Op op, int index) { return mlirOperationGetOperand(op, index); }
static inline Val result(Op op, int index) { return mlirOperationGetResult(op, index); }
static inline Val argument(MlirBlock block, int index) { return mlirBlockGetArgument(block, index); }
static inline MlirBlock body(Op op, int region) { return mlirRegionGetFirstBlock(mlirOperationGetRegion(op, region)); }
static inline Op terminator(Op op, int region) { return mlirBlockGetTerminator(body(op, region)); }
static inline bool is_used(Val value) { return !mlirOpOperandIsNull(mlirValueGetFirstUse(value)); }

/* Null for a block's argument. */
static inline Op definition(Val value) { return mlirValueIsAOpResult(value) ? mlirOpResultGetOwner(value) : (Op){0}; }

/* The op of `block` that is `op` or holds it. */
static inline Op ancestor_in(MlirBlock block, Op op) {
  while (mlirOperationGetBlock(op).ptr != block.ptr)
    op = mlirOperationGetParentOperation(op);
  return op;
}

static inline MlirAttribute attribute(Op op, const char *name) {
  return mlirOperationGetAttributeByName(op, ref(name));
}
static inline bool has(Op op, const char *name) { return attribute(op, name).ptr != NULL; }
static inline int int_attribute(Op op, const char *name) {
  return (int)mlirIntegerAttrGetValueInt(attribute(op, name));
}
static inline int list_length(Op op, const char *name) { return (int)mlirArrayAttrGetNumElements(attribute(op, name)); }

static inline const char *list_text(Op op, const char *name, int index) {
  return text_of(mlirArrayAttrGetElement(attribute(op, name), index));
}

/* NULL if the op has no such string. */
static inline const char *text_attribute(Op op, const char *name) {
  MlirAttribute value = attribute(op, name);
  return value.ptr && mlirAttributeIsAString(value) ? text_of(value) : NULL;
}

static inline bool is_paged(Op tensor) { return body(tensor, 0).ptr != NULL; }

static inline Type type_of(Val value) { return mlirValueGetType(value); }
static inline Type element_of(Val value) { return mlirShapedTypeGetElementType(type_of(value)); }
static inline int rank_of(Val value) { return (int)mlirShapedTypeGetRank(type_of(value)); }
static inline bool is_tile(Val value) { return mlirTypeIsARankedTensor(type_of(value)); }

/* -1 if only known at launch. A negative axis counts from the end. */
static inline int size_of(Val value, int axis) {
  int64_t size = mlirShapedTypeGetDimSize(type_of(value), axis < 0 ? rank_of(value) + axis : axis);
  return size < 0 ? -1 : (int)size;
}
static inline int rows_of(Val value) { return size_of(value, -2); }
static inline int columns_of(Val value) { return size_of(value, -1); }

static inline int bits_of(Type scalar) {
  return (int)(mlirTypeIsAInteger(scalar) ? mlirIntegerTypeGetWidth(scalar) : mlirFloatTypeGetWidth(scalar));
}
static inline int bytes_of(Type scalar) { return (bits_of(scalar) + 7) / 8; }
static inline bool is_integer(Type type, int bits) { return mlirTypeIsAInteger(type) && bits_of(type) == bits; }
static inline bool is_fp8_type(Type type) { return mlirTypeIsAFloat(type) && bits_of(type) == 8; }
static inline bool is_int8_type(Type type) { return is_integer(type, 8) && mlirIntegerTypeIsSigned(type); }
static inline bool is_quantised_type(Type type) { return is_fp8_type(type) || is_int8_type(type); }

/* Whether a tensor's element is a bool, which memory holds as a byte without a sign. */
static inline bool is_stored_bool(Type element) { return is_integer(element, 8) && !is_int8_type(element); }

#endif
