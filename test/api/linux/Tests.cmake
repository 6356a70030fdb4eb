find_library(CMOCKA_LIBRARY cmocka REQUIRED)
target_link_libraries(api-check PUBLIC ${CMOCKA_LIBRARY})
target_compile_definitions(device-test PRIVATE SYSTEM_LIBRARY="libm.so.6")

# The mock is CUDA's PTX assembler too. An old-style run path makes programs find it before a real one.
target_link_options(mock-driver INTERFACE -Wl,--disable-new-dtags)
add_custom_command(TARGET mock-driver POST_BUILD
  COMMAND ${CMAKE_COMMAND} -E create_symlink $<TARGET_FILE_NAME:mock-driver> libnvidia-ptxjitcompiler.so.1)

add_api_test(linux/crash mock-fixture)
add_api_test(linux/fault mock-fixture)
target_link_options(fault-test PRIVATE -Wl,--wrap=malloc,--wrap=calloc,--wrap=realloc,--wrap=strdup,--wrap=free
                    -Wl,--wrap=fsync)
add_api_test(linux/folders mock-fixture)
target_link_options(folders-test PRIVATE -Wl,--wrap=writev)

# A locale with a decimal comma. The test that needs it is skipped where glibc's locale sources are not installed.
if(EXISTS /usr/share/i18n/locales/de_DE)
  add_custom_command(OUTPUT comma/LC_NUMERIC COMMAND localedef -i de_DE -f ISO-8859-1 ./comma)
  target_sources(options-test PRIVATE comma/LC_NUMERIC)
  set_tests_properties(api-options PROPERTIES ENVIRONMENT LOCPATH=${CMAKE_CURRENT_BINARY_DIR})
endif()

add_api_test(linux/host api-lookup attnc::attnc)
set_tests_properties(api-host PROPERTIES ENVIRONMENT LOCPATH=${CMAKE_CURRENT_BINARY_DIR})

set(EXACT_HEAP GLIBC_TUNABLES=glibc.malloc.tcache_count=0)
add_api_test(linux/memory api-lookup attnc::attnc)
set_tests_properties(api-memory PROPERTIES ENVIRONMENT ${EXACT_HEAP})
add_subdirectory(fallible)
