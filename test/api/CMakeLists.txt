# These programs hold the runtime statically, so it finds the mock compiler that lies beside them.
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})

# Builds NAME_test.c, which may be in a system's folder, with the further libraries.
function(add_api_test path)
  cmake_path(GET path FILENAME name)
  add_executable(${name}-test ${path}_test.c)
  target_link_libraries(${name}-test PRIVATE ${ARGN})
  add_test(NAME api-${name} COMMAND ${name}-test)
endfunction()

string(TOLOWER ${CMAKE_SYSTEM_NAME} system)
add_library(api-check STATIC check.c ${system}/system.c)
target_link_libraries(api-check PUBLIC attnc-os Threads::Threads)

add_library(mock-driver SHARED mock_driver.c)
set_target_properties(mock-driver PROPERTIES OUTPUT_NAME amdhip64-mock)
target_link_libraries(mock-driver PRIVATE attnc-os)

add_library(mock-compiler MODULE mock_compiler.c)
set_target_properties(mock-compiler PROPERTIES OUTPUT_NAME attnc-compiler)
target_link_libraries(mock-compiler PRIVATE attnc-frontend mock-driver)

add_library(mock-fixture STATIC mock_fixture.c cache_fixture.c)
target_compile_definitions(mock-fixture PUBLIC MOCK_DRIVER_PATH="$<TARGET_FILE:mock-driver>"
                                               MOCK_DRIVER_NAME="$<TARGET_FILE_NAME:mock-driver>")
target_link_libraries(mock-fixture PUBLIC api-check attnc-runtime mock-driver)
add_dependencies(mock-fixture mock-compiler)

foreach(name os problem options recipe cache tuning bundle device plan launch overlap threads)
  add_api_test(${name} mock-fixture)
endforeach()
target_compile_definitions(bundle-test PRIVATE FIRST_RELEASE="${PROJECT_SOURCE_DIR}/test/releases/0.1")
target_link_options(tuning-test PRIVATE -Wl,--wrap=os_file_open)

# These use the shared library as any program would, with the real compiler and the simulator.
if(HAS_LLVM)
  add_library(api-lookup STATIC lookup.c)
  target_link_libraries(api-lookup PUBLIC api-check m)
  add_dependencies(api-lookup attnc-compiler attnc-sim)
  add_api_test(simulator api-lookup attnc::attnc)
  add_api_test(concurrency api-lookup attnc::attnc)
  target_compile_definitions(simulator-test PRIVATE SIMULATOR_PATH="$<TARGET_FILE:attnc-sim>")

  add_api_test(tables api-check attnc-frontend attnc-compiler)
  target_sources(tables-test PRIVATE ${PROJECT_SOURCE_DIR}/tools/attnc/tune/words.c)
endif()

include(${system}/Tests.cmake)
