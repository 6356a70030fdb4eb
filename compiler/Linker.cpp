// LLD as a library, and the parts of LLD and LLVM that the link replaces.
#include "compiler/glue.h"

#include "lld/Common/Driver.h"
#include "llvm/Plugins/PassPlugin.h"
#include "llvm/Support/raw_ostream.h"
#include "llvm/Transforms/Scalar.h"

#include <cstdio>
#include <mutex>

LLD_HAS_DRIVER(elf)

bool glue_link(const char *const *arguments, int count, char *message, size_t capacity) {
  static std::mutex one_at_a_time;
  const std::lock_guard<std::mutex> lock(one_at_a_time);
  std::string text;
  llvm::raw_string_ostream stream(text);
  const lld::Result result = lld::lldMain({arguments, size_t(count)}, stream, stream, {{lld::Gnu, &lld::elf::link}});
  snprintf(message, capacity, "%s", text.c_str());
  return result.retCode == 0;
}

// Debian's LLVM expects Polly, which nothing here runs.
llvm::PassPluginLibraryInfo getPollyPluginInfo() {
  return {LLVM_PLUGIN_API_VERSION, "Polly", "", [](llvm::PassBuilder &) {}};
}

// The link wraps these two: LLD would reset LLVM's options, and install signal handlers to remove its output.
void keep_options() __asm__("__wrap__ZN4llvm2cl25ResetAllOptionOccurrencesEv");
void keep_options() {}
bool keep_signal_handlers() __asm__("__wrap__ZN4llvm3sys18RemoveFileOnSignalENS_9StringRefEPNSt7__cxx1112basic_"
                                    "stringIcSt11char_traitsIcESaIcEEE");
bool keep_signal_handlers() { return false; }

// The AMDGPU backend would sink instructions past branches, out of the order that amd-interleave chose, and has no
// option against it. A harmless pass takes that one's place.
llvm::FunctionPass *keep_order() __asm__("__wrap__ZN4llvm17createSinkingPassEv");
llvm::FunctionPass *keep_order() { return llvm::createDeadCodeEliminationPass(); }
