# The libraries that attnc takes from Debian, and how its own are linked. windows/Windows.cmake offers the same.

include(cmake/Llvm.cmake)
set(HAS_LLVM ON)

# Static, so that the command runs wherever it is copied.
find_library(JANSSON libjansson.a REQUIRED)
find_path(XXHASH_INCLUDE_DIR xxhash.h REQUIRED)

# Hides every symbol of `target` but those that the version script `map` names. Further files declare them.
function(export_only target map)
  target_link_options(${target} PRIVATE -Wl,--version-script=${CMAKE_CURRENT_SOURCE_DIR}/${map})
  set_property(TARGET ${target} APPEND PROPERTY LINK_DEPENDS ${CMAKE_CURRENT_SOURCE_DIR}/${map})
endfunction()
