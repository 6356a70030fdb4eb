file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.c)
add_library(attnc-runtime STATIC ${sources})
target_include_directories(attnc-runtime SYSTEM PRIVATE ${XXHASH_INCLUDE_DIR})
target_link_libraries(attnc-runtime PUBLIC attnc-frontend)

# libattnc.so. The target `attnc` is the command.
add_library(attnc-shared SHARED $<TARGET_OBJECTS:attnc-runtime> $<TARGET_OBJECTS:attnc-frontend>)
add_library(attnc::attnc ALIAS attnc-shared)
set_target_properties(attnc-shared PROPERTIES
  OUTPUT_NAME attnc
  EXPORT_NAME attnc
  VERSION ${PROJECT_VERSION}
  SOVERSION 0 # for good, since programs built against one release run with all later ones
  LINKER_LANGUAGE C)
target_link_libraries(attnc-shared PRIVATE attnc-os m)
export_only(attnc-shared exports.map ${PROJECT_SOURCE_DIR}/lib/include/attnc.h)
target_include_directories(attnc-shared INTERFACE $<INSTALL_INTERFACE:include>)
