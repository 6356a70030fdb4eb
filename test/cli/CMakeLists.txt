add_library(faulty-hip MODULE faulty_hip.c)
set_target_properties(faulty-hip PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
target_link_libraries(faulty-hip PRIVATE attnc-sim ${CMAKE_DL_LIBS})
target_link_options(faulty-hip PRIVATE -Wl,--no-as-needed)

add_pytest(cli)
