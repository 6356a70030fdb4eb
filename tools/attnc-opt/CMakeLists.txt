add_executable(attnc-opt Main.cpp)
target_link_libraries(attnc-opt PRIVATE attnc-passes attnc-dialects)
link_llvm_statically(attnc-opt ${MLIR_C_LIBRARIES} MLIRCAPITarget MLIROptLib LLVMPasses LLVMIRReader LLVMFrontendOpenMP)
