# The interpreter's loops over lanes need AVX2, FMA and F16C. hipInit, built without them, checks the processor.
file(GLOB instruction_sets CONFIGURE_DEPENDS isa/*/*.c)
add_library(attnc-sim-interpreter OBJECT ${instruction_sets}
            checks/hazards.c checks/races.c checks/undefined.c checks/waits.c core/execute.c core/indexing.c
            core/workgroup.c model/compute_unit.c model/recording.c model/scoreboard.c model/sketch.c)
target_compile_options(attnc-sim-interpreter PRIVATE -O3 -ffp-contract=off -fno-math-errno -fno-strict-aliasing)
if(CMAKE_SYSTEM_PROCESSOR STREQUAL x86_64)
  target_compile_options(attnc-sim-interpreter PRIVATE -march=x86-64-v3)
endif()

add_library(attnc-sim SHARED chips.c
            core/fault.c core/floats.c core/kernel.c core/launch.c core/memory.c core/status.c
            hip/extensions.c hip/hip.c hip/launch.c loader/disassemble.c loader/metadata.cpp loader/module.c
            model/instinct.c model/model.c model/radeon.c model/sharing.c model/survey.c model/traffic.c
            reports/inspection.c reports/profile.c reports/trace.c)
target_link_libraries(attnc-sim PRIVATE attnc-sim-interpreter attnc-os ${JANSSON} m)
link_llvm_statically(attnc-sim LLVMAMDGPUDisassembler LLVMAMDGPUDesc LLVMAMDGPUInfo LLVMMCDisassembler LLVMBinaryFormat)
# Its own calls to HIP entry points must not bind to a real HIP library in the same process, and it stays loaded
# for the sake of its thread-exit handler.
target_link_options(attnc-sim PRIVATE "$<$<PLATFORM_ID:Linux>:LINKER:-Bsymbolic,-z,nodelete>")
export_only(attnc-sim exports.map attnc_sim.h hip/hip.c)
