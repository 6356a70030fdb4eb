# `make test` fills .venv with the Python packages that the tests need.
if(EXISTS ${PROJECT_SOURCE_DIR}/.venv/bin/python3)
  set(Python3_EXECUTABLE ${PROJECT_SOURCE_DIR}/.venv/bin/python3)
endif()
find_package(Python3 3.11 REQUIRED COMPONENTS Interpreter)

# Registers one pytest run over the current folder, or over the one file of it that a second argument names.
function(add_pytest name)
  add_test(NAME ${name} COMMAND ${Python3_EXECUTABLE} -m pytest -q ${CMAKE_CURRENT_SOURCE_DIR}/${ARGN})
  set_tests_properties(${name} PROPERTIES ENVIRONMENT "ATTNC_BUILD_DIR=${PROJECT_BINARY_DIR};ATTNC_SIM_STRICT=1")
endfunction()

file(GLOB suites CONFIGURE_DEPENDS */CMakeLists.txt)
foreach(suite ${suites})
  cmake_path(GET suite PARENT_PATH folder)
  add_subdirectory(${folder})
endforeach()
