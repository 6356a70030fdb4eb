# `cmake --install`. The folders are fixed, since the command looks for attnc's libraries in ../lib.

include(CMakePackageConfigHelpers)

install(TARGETS attnc-shared EXPORT attnc LIBRARY DESTINATION lib)
install(TARGETS attnc attnc-compiler attnc-sim RUNTIME DESTINATION bin LIBRARY DESTINATION lib)
install(FILES lib/include/attnc.h sim/attnc_sim.h DESTINATION include)

install(EXPORT attnc NAMESPACE attnc:: FILE attncConfig.cmake DESTINATION lib/cmake/attnc)
write_basic_package_version_file(attncConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/attncConfigVersion.cmake DESTINATION lib/cmake/attnc)

configure_file(cmake/attnc.pc.in attnc.pc @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/attnc.pc DESTINATION lib/pkgconfig)
