# -DATTNC_SANITIZE=address,undefined or =thread, as `make sanitize` gives. The C++ glue is left out, since LLVM's
# headers change their allocators under a sanitizer and would no longer match its archives.

set(ATTNC_SANITIZE "" CACHE STRING "Sanitizers for the C code")
if(ATTNC_SANITIZE)
  execute_process(COMMAND ${CMAKE_C_COMPILER} -print-file-name=libclang_rt.asan-x86_64.so
                  OUTPUT_VARIABLE ADDRESS_RUNTIME OUTPUT_STRIP_TRAILING_WHITESPACE)
  cmake_path(GET ADDRESS_RUNTIME PARENT_PATH runtime_folder)
  # One table of driver functions serves every vendor's own names for handles and errors, so their types go unchecked.
  set(flags -fsanitize=${ATTNC_SANITIZE} -fno-sanitize=function -fno-omit-frame-pointer -gline-tables-only
            -Wno-pass-failed)
  add_compile_options("$<$<COMPILE_LANGUAGE:C>:${flags}>")
  add_link_options(-fsanitize=${ATTNC_SANITIZE} -shared-libsan -Wl,-rpath,${runtime_folder})
endif()
