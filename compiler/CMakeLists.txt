# The passes, which attnc-opt shares.
file(GLOB_RECURSE pass_sources CONFIGURE_DEPENDS algorithms/*.c ir/*.c lanes/*.c layout/*.c passes/*.c schedule/*.c
     targets/*.c)
file(GLOB graph_sources CONFIGURE_DEPENDS graph/*.c)
add_library(attnc-passes OBJECT ${pass_sources} driver/Registration.cpp)
target_link_libraries(attnc-passes PUBLIC attnc-dialects attnc-frontend)
set(MLIR_C_LIBRARIES IR Transforms Conversion Arith ControlFlow LLVM Math NVVM ROCDL SCF)
list(TRANSFORM MLIR_C_LIBRARIES PREPEND MLIRCAPI)
set(MLIR_C_LIBRARIES ${MLIR_C_LIBRARIES} PARENT_SCOPE)

# LLD initialises every target that LLVM was built with. Empty functions keep the unused ones out of the library.
set(stubs "")
foreach(target IN LISTS LLVM_TARGETS_TO_BUILD)
  if(NOT target MATCHES "^(AMDGPU|NVPTX)$")
    foreach(part Target TargetInfo TargetMC AsmPrinter AsmParser)
      string(APPEND stubs "void LLVMInitialize${target}${part}(void) {}\n")
    endforeach()
  endif()
endforeach()
file(CONFIGURE OUTPUT unused_targets.c CONTENT "${stubs}")

# These files replace functions of LLVM, LLD and libc, each under the name that the linker's --wrap looks for.
set(replacements driver/Linker.cpp targets/amd/common/Sinking.cpp)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${replacements})
set(wraps "")
foreach(source IN LISTS replacements)
  file(READ ${source} text)
  string(REGEX MATCHALL "__wrap_[A-Za-z0-9_]+" names "${text}")
  list(APPEND wraps ${names})
endforeach()
list(TRANSFORM wraps REPLACE "^__wrap_" "-Wl,--wrap=")

add_library(attnc-compiler SHARED
  driver/compiler.c driver/emit.c targets/amd/common/WaitStates.cpp ${replacements}
  ${graph_sources}
  ${CMAKE_CURRENT_BINARY_DIR}/unused_targets.c)
target_link_libraries(attnc-compiler PRIVATE attnc-passes attnc-dialects attnc-frontend)
link_llvm_statically(attnc-compiler ${MLIR_C_LIBRARIES} MLIRCAPITarget lldELF LLVMAMDGPUCodeGen LLVMAMDGPUAsmParser
                     LLVMNVPTXCodeGen LLVMPasses LLVMLTO LLVMDTLTO LLVMOption LLVMIRReader LLVMFrontendOpenMP
                     LLVMDebugInfoDWARF)
target_link_options(attnc-compiler PRIVATE ${wraps} "$<$<PLATFORM_ID:Linux>:LINKER:-z,nodelete>")
export_only(attnc-compiler driver/exports.map driver/compiler.h)
