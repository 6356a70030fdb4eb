# Finds LLVM, MLIR and LLD 22, and links them statically and hidden.

find_program(LLVM_CONFIG llvm-config-22 REQUIRED)
execute_process(COMMAND ${LLVM_CONFIG} --prefix OUTPUT_VARIABLE LLVM_PREFIX OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(MLIR REQUIRED CONFIG HINTS ${LLVM_PREFIX}/lib/cmake/mlir)
find_package(LLD REQUIRED CONFIG HINTS ${LLVM_PREFIX}/lib/cmake/lld)

find_library(ZLIB_ARCHIVE libz.a REQUIRED)
find_library(ZSTD_ARCHIVE libzstd.a REQUIRED)

# Links `target` with the archives that the given LLVM, MLIR and LLD targets need. Linking the imported targets
# themselves would pull in libLLVM.so, which may clash with a host program's own LLVM. The C++ library is
# static too, so that the result loads on older systems.
function(link_llvm_statically target)
  set(todo ${ARGN})
  set(seen "")
  set(archives "")
  while(todo)
    list(POP_FRONT todo name)
    string(REGEX REPLACE "^\\$<LINK_ONLY:(.*)>$" "\\1" name "${name}")
    if(name IN_LIST seen OR NOT TARGET ${name} OR NOT name MATCHES "^(LLVM|MLIR|lld)")
      continue()
    endif()
    list(APPEND seen ${name})
    get_target_property(type ${name} TYPE)
    get_target_property(needs ${name} INTERFACE_LINK_LIBRARIES)
    if(type STREQUAL STATIC_LIBRARY)
      list(APPEND archives $<TARGET_FILE:${name}>)
      if(needs)
        list(APPEND todo ${needs})
      endif()
    endif()
  endwhile()
  target_include_directories(${target} SYSTEM PRIVATE ${LLVM_INCLUDE_DIRS})
  target_sources(${target} PRIVATE ${PROJECT_SOURCE_DIR}/cmake/arc4random.c)
  target_link_libraries(${target} PRIVATE ${archives} ${ZLIB_ARCHIVE} ${ZSTD_ARCHIVE})
  target_link_options(${target} PRIVATE -static-libstdc++ -Wl,--exclude-libs,ALL -Wl,--as-needed -Wl,-z,defs)
  set_target_properties(${target} PROPERTIES LINKER_LANGUAGE CXX)
endfunction()
