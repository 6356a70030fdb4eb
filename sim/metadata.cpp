// LLVM's MessagePack reader has no C entry.
#include "sim/metadata.h"

#include <llvm/BinaryFormat/MsgPackDocument.h>

using llvm::msgpack::DocNode;

static DocNode field(DocNode map, const char *key) { return map.isMap() ? map.getMap()[key] : DocNode(); }
static bool is(DocNode node, llvm::msgpack::Type type) { return !node.isEmpty() && node.getKind() == type; }
static unsigned number(DocNode node) { return is(node, llvm::msgpack::Type::UInt) ? node.getUInt() : 0; }
static llvm::StringRef text(DocNode node) { return is(node, llvm::msgpack::Type::String) ? node.getString() : ""; }

bool metadata_read(const char *note, size_t size, const char *symbol, Metadata *metadata) {
  llvm::msgpack::Document document;
  if (!document.readFromBlob({note, size}, false))
    return false;
  DocNode kernels = field(document.getRoot(), "amdhsa.kernels");
  if (!is(kernels, llvm::msgpack::Type::Array))
    return false;
  for (DocNode kernel : kernels.getArray()) {
    if (text(field(kernel, ".symbol")) != symbol)
      continue;
    auto count = [&](const char *key) { return number(field(kernel, key)); };
    *metadata = {count(".kernarg_segment_size"), count(".max_flat_workgroup_size"),
                 count(".sgpr_count"),           count(".vgpr_count"),
                 count(".agpr_count"),           count(".sgpr_spill_count"),
                 count(".vgpr_spill_count")};
    DocNode arguments = field(kernel, ".args");
    if (!is(arguments, llvm::msgpack::Type::Array))
      return true;
    for (DocNode source : arguments.getArray()) {
      if (metadata->argument_count == MAX_ARGUMENTS)
        return false;
      Argument &argument = metadata->arguments[metadata->argument_count++];
      argument = {"", number(field(source, ".offset")), number(field(source, ".size"))};
      text(field(source, ".value_kind")).str().copy(argument.kind, sizeof argument.kind - 1);
    }
    return true;
  }
  return false;
}
