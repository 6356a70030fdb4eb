add_test(NAME lit COMMAND ${Python3_EXECUTABLE} ${LLVM_PREFIX}/bin/lit -sv --no-progress-bar
                          -Dbuild=${PROJECT_BINARY_DIR} -Dllvm=${LLVM_PREFIX}/bin ${CMAKE_CURRENT_SOURCE_DIR})
