cmake_minimum_required(VERSION 3.25)

# Debian's MLIR derives trait ids from clang's spelling of __PRETTY_FUNCTION__, so g++ builds a dialect that misbehaves.
if(NOT DEFINED CMAKE_C_COMPILER AND NOT DEFINED ENV{CC})
  set(CMAKE_C_COMPILER clang-22)
endif()
if(NOT DEFINED CMAKE_CXX_COMPILER)
  set(CMAKE_CXX_COMPILER clang++-22)
endif()

project(attnc VERSION 0.1.0 LANGUAGES C CXX)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
endif()
set(CMAKE_C_STANDARD 17)
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_C_VISIBILITY_PRESET hidden)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)
add_compile_definitions(_GNU_SOURCE)
add_compile_options(-Wall -Wextra -Wno-missing-field-initializers -ffunction-sections -fdata-sections)
add_link_options(-fuse-ld=lld -Wl,--gc-sections)
include_directories(${PROJECT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/lib/include)

include(cmake/Llvm.cmake)
find_package(Threads REQUIRED)
enable_testing()

# build/lib is for the finished libraries.
add_subdirectory(lib frontend)
add_subdirectory(sim)
add_subdirectory(runtime)
add_subdirectory(tools)
add_subdirectory(test)
