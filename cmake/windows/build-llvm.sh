#!/bin/sh
# Cross-builds for Windows the parts of LLVM, MLIR and LLD that attnc links. Run it again to resume.
# Usage: build-llvm.sh SOURCE FOLDER [ninja's options]
#
# LLVM's own build would take half a day on two cores. This one compiles only the files that a link for Linux takes
# from Debian's archives, precompiles their common headers, and optimises only those in hot-sources.txt.
set -eu
export LC_ALL=C
[ $# -ge 2 ] && [ -f "$1/llvm/CMakeLists.txt" ] ||
  { echo "Usage: $0 SOURCE FOLDER, where SOURCE holds LLVM 22's llvm, mlir and lld folders." >&2; exit 2; }
here=$(cd "$(dirname "$0")" && pwd)
source=$(cd "$1" && pwd)
debian=$(llvm-config-22 --prefix)
gcc=$(echo /usr/lib/gcc/x86_64-w64-mingw32/*-posix)
mkdir -p "$2"
cd "$2"
shift 2
case "$source$PWD" in *[\ :\$]*) echo 'The two folders must have no space, colon or $ in their paths.' >&2; exit 2 ;; esac

# LLVM's own build gives the configuration headers, the list of sources and the tables that Debian does not install.
[ -f configured/build.ninja ] || cmake -G Ninja -S "$source/llvm" -B configured --toolchain "$here/Toolchain.cmake" \
  --log-level=WARNING -DCMAKE_BUILD_TYPE=Release -DLLVM_HOST_TRIPLE=x86_64-w64-mingw32 \
  -DLLVM_ENABLE_PROJECTS='mlir;lld' -DLLVM_TARGETS_TO_BUILD='AMDGPU;NVPTX' -DLLVM_NATIVE_TOOL_DIR="$debian/bin" \
  -DLLVM_TABLEGEN="$debian/bin/llvm-tblgen" -DLLVM_HEADERS_TABLEGEN="$debian/bin/llvm-tblgen" \
  -DMLIR_TABLEGEN="$debian/bin/mlir-tblgen" -DLLVM_ENABLE_ZLIB=OFF -DLLVM_ENABLE_ZSTD=OFF -DLLVM_ENABLE_LIBXML2=OFF \
  -DLLVM_INCLUDE_TESTS=OFF -DLLVM_INCLUDE_BENCHMARKS=OFF -DLLVM_INCLUDE_EXAMPLES=OFF -DLLVM_INCLUDE_DOCS=OFF \
  -DLLVM_DISABLE_ASSEMBLY_FILES=ON -DLLVM_APPEND_VC_REV=OFF
version=$(sed -n 's/^#define LLVM_VERSION_STRING "\(.*\)"/\1/p' configured/include/llvm/Config/llvm-config.h)
[ "$version" = "$(llvm-config-22 --version)" ] ||
  { echo "The source is of LLVM $version, but LLVM $(llvm-config-22 --version) is installed." >&2; exit 2; }
ninja -C configured "$@" AMDGPUCommonTableGen NVPTXCommonTableGen ELFOptionsTableGen MLIRArithCanonicalizationIncGen \
  llvm_vcsrevision_h
touch -a configured/tools/lld/Common/VCSVersion.inc # which names no revision, and whose own rule builds all of LLVM

# What attnc calls: the C functions that its source names, and these.
{
  grep -rhoE --include='*.c' '\b(mlir|LLVM)[A-Z][A-Za-z0-9_]+' "$here/../../compiler" "$here/../../dialect" \
    "$here/../../sim" | sed 's/^/--undefined=/'
  for name in SCFToControlFlow ArithToLLVMConversion ConvertMathToLLVM ConvertControlFlowToLLVM ConvertNVVMToLLVM \
    CSE LoopInvariantCodeMotion; do
    echo "--undefined-glob=_ZN4mlir*create${name}PassEv"
  done
  for name in Builtin LLVM ROCDL NVVM; do
    echo "--undefined-glob=_ZN4mlir*register${name}DialectTranslationE*"
  done
  echo '--undefined-glob=_ZN3lld7lldMainE* --undefined-glob=_ZN3lld3elf4linkE* --undefined-glob=_ZN4llvm7msgpack8Document*'
  echo --undefined=_ZN4llvm3sys11MemoryFenceEv # which LLVM's call_once uses on Windows alone
} | sort -u >roots.txt
archives=$(ls "$debian"/lib/libLLVM*.a "$debian"/lib/libMLIR*.a "$debian"/lib/liblldELF.a "$debian"/lib/liblldCommon.a |
  grep -vE "libLLVM($(llvm-config-22 --targets-built | sed -E 's/(AMDGPU|NVPTX) //g; s/ /|/g'))[A-Z]")
ld.lld-22 -shared -o /dev/null --gc-sections --allow-multiple-definition @roots.txt $archives --why-extract=linked.txt

mkdir -p headers
awk -v source="$source" -v debian="$debian" -v gcc="$gcc" -v vendor="$(ld.lld-22 --version | sed 's/ *LLD .*//')" \
  -f "$here/llvm-rules.awk" "$here/hot-sources.txt" linked.txt configured/build.ninja >build.ninja
for header in headers/*.new; do
  sort "$header" -o "$header"
  cmp -s "$header" "${header%.new}" && rm "$header" || mv "$header" "${header%.new}"
done
ninja "$@"
