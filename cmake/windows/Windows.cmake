# What Linux.cmake offers, for a cross-build with Toolchain.cmake. Everything is linked statically.

set(ATTNC_SOURCES "" CACHE PATH "Holds the source of jansson and cmocka, as get-source.sh unpacks it")
set(ATTNC_LLVM "" CACHE PATH "The folder that build-llvm.sh filled. Without it, no compiler or simulator is built")

foreach(kind SHARED_LIBRARY SHARED_MODULE IMPORT_LIBRARY)
  set(CMAKE_${kind}_PREFIX "")
endforeach()
set(CMAKE_IMPORT_LIBRARY_SUFFIX .lib)
add_compile_definitions(_FILE_OFFSET_BITS=64 _WIN32_WINNT=0x0A00)
add_compile_options($<$<COMPILE_LANGUAGE:C>:-isystem${PROJECT_SOURCE_DIR}/lib/os/windows/include>
                    "$<$<COMPILE_LANGUAGE:CXX>:-fno-rtti;-fno-exceptions>")

# ---- Libraries ----

# These two headers depend on no system, but lie among Linux's own.
set(XXHASH_INCLUDE_DIR ${PROJECT_BINARY_DIR}/borrowed)
configure_file(/usr/include/xxhash.h ${XXHASH_INCLUDE_DIR}/xxhash.h COPYONLY)
configure_file(/usr/include/elf.h ${XXHASH_INCLUDE_DIR}/elf.h COPYONLY)
file(CONFIGURE OUTPUT ${XXHASH_INCLUDE_DIR}/bits/auxv.h CONTENT "")
include_directories(SYSTEM ${XXHASH_INCLUDE_DIR})

block()
  set(json_inline inline)
  foreach(feature long_long localeconv atomic_builtins sync_builtins)
    set(json_have_${feature} 1)
  endforeach()
  configure_file(${ATTNC_SOURCES}/jansson/src/jansson_config.h.in ${XXHASH_INCLUDE_DIR}/jansson_config.h @ONLY)
  file(CONFIGURE OUTPUT ${XXHASH_INCLUDE_DIR}/jansson_private_config.h CONTENT "#define HAVE_STDINT_H 1\n")
  file(GLOB sources ${ATTNC_SOURCES}/jansson/src/*.c)
  add_library(jansson STATIC ${sources})
endblock()
target_include_directories(jansson SYSTEM PUBLIC ${ATTNC_SOURCES}/jansson/src)
target_compile_definitions(jansson PRIVATE HAVE_CONFIG_H)
target_compile_options(jansson PRIVATE -w)
set(JANSSON jansson)

# ---- Exports ----

# A DLL exports the functions that the further files mark with a macro such as ATTNC_API.
function(export_only target map)
  set(list "EXPORTS\n")
  foreach(source ${ARGN})
    file(READ ${source} text)
    string(REGEX MATCHALL "\n[A-Z_]+_API [^(;]+" declarations "${text}")
    list(TRANSFORM declarations REPLACE ".*[ *\n]" "")
    list(JOIN declarations "\n" names)
    string(APPEND list "${names}\n")
  endforeach()
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${ARGN})
  file(CONFIGURE OUTPUT ${target}.def CONTENT "${list}")
  target_sources(${target} PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/${target}.def)
  set_target_properties(${target} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${CMAKE_LIBRARY_OUTPUT_DIRECTORY}
                                             ARCHIVE_OUTPUT_DIRECTORY ${CMAKE_LIBRARY_OUTPUT_DIRECTORY})
endfunction()

# ---- LLVM ----

find_program(LLVM_CONFIG llvm-config-22 REQUIRED)
execute_process(COMMAND ${LLVM_CONFIG} --prefix OUTPUT_VARIABLE LLVM_PREFIX OUTPUT_STRIP_TRAILING_WHITESPACE)
execute_process(COMMAND ${LLVM_CONFIG} --version OUTPUT_VARIABLE LLVM_PACKAGE_VERSION OUTPUT_STRIP_TRAILING_WHITESPACE)
set(LLVM_INCLUDE_DIRS ${ATTNC_LLVM}/configured/include ${LLVM_PREFIX}/include)
set(HAS_LLVM ${ATTNC_LLVM})

# Of the copies of an inline function, the linker keeps the first that it meets. So the compiler takes in all the
# optimised files before any other.
function(link_llvm_statically target)
  set(hot ${ATTNC_LLVM}/libllvm-hot.a)
  if(lldELF IN_LIST ARGN)
    set(hot -Wl,--whole-archive ${hot} -Wl,--no-whole-archive)
    target_sources(${target} PRIVATE ${PROJECT_SOURCE_DIR}/lib/os/windows/link/replacements.c)
    target_link_options(${target} PRIVATE -Wl,--wrap=atexit,--wrap=_ZN4llvm16FileOutputBuffer6createENS_9StringRefEyj)
  endif()
  target_sources(${target} PRIVATE ${PROJECT_SOURCE_DIR}/lib/os/windows/link/once.c)
  target_include_directories(${target} SYSTEM PRIVATE ${LLVM_INCLUDE_DIRS})
  target_link_libraries(${target} PRIVATE ${hot} ${ATTNC_LLVM}/libllvm-cold.a ole32 uuid ws2_32 ntdll)
  set_target_properties(${target} PROPERTIES LINKER_LANGUAGE CXX)
endfunction()
