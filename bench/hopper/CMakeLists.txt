add_executable(launch-cost launch_cost.c)
target_link_libraries(launch-cost PRIVATE attnc::attnc ${CMAKE_DL_LIBS})
set_target_properties(launch-cost PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
