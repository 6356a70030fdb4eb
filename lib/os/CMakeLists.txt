# The headers here are the same on every system, and the folder of the system's name implements them.
string(TOLOWER ${CMAKE_SYSTEM_NAME} system)
file(GLOB sources CONFIGURE_DEPENDS ${system}/*.c)
add_library(attnc-os STATIC ${sources})
# What a program needs before its `main`.
add_library(attnc-os-program INTERFACE)
target_link_libraries(attnc-os-program INTERFACE attnc-os)
include(${system}/System.cmake)
