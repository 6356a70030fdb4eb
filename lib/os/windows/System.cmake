target_link_libraries(attnc-os PUBLIC bcrypt ntdll)

target_sources(attnc-os-program INTERFACE ${CMAKE_CURRENT_LIST_DIR}/link/program.c)
target_link_options(attnc-os-program INTERFACE -municode -Wl,--stack,8388608) # the stack is as large as on Linux
