add_library(cmocka STATIC ${ATTNC_SOURCES}/cmocka/src/cmocka.c)
target_include_directories(cmocka SYSTEM PUBLIC ${ATTNC_SOURCES}/cmocka/include)
target_compile_definitions(cmocka PRIVATE HAVE_INTTYPES_H HAVE_SIGNAL_H HAVE_STRINGS_H HAVE_STRUCT_TIMESPEC)
target_compile_options(cmocka PRIVATE -w)
target_link_libraries(api-check PUBLIC cmocka)
target_link_options(api-check INTERFACE -Wl,--wrap=main,--stack,8388608)
target_compile_definitions(device-test PRIVATE SYSTEM_LIBRARY="version.dll")

export_only(mock-driver "" mock_driver.c)
export_only(mock-compiler "" ${PROJECT_SOURCE_DIR}/compiler/driver/compiler.h)

add_api_test(windows/folders mock-fixture)
add_api_test(windows/libraries mock-fixture)
target_compile_definitions(libraries-test PRIVATE MOCK_COMPILER_PATH="$<TARGET_FILE:mock-compiler>")
if(HAS_LLVM)
  add_api_test(windows/host api-lookup attnc::attnc)
  set_tests_properties(api-simulator api-concurrency api-tables api-host PROPERTIES
                       ENVIRONMENT WINEPATH=${PROJECT_BINARY_DIR}/lib)
endif()
