add_subdirectory(reference)
add_subdirectory(attnc)
add_subdirectory(attnc-opt)
