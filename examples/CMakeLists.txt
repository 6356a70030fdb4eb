add_executable(embed embed.c)
target_link_libraries(embed PRIVATE attnc::attnc)
set_target_properties(embed PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
