add_library(attnc-reference STATIC
  accuracy.c attention.c block_sparse.c descales.c dropout.c evaluate.c gather.c gated_delta.c gated_delta_check.c
  gated_delta_gradients.c gradients.c indexer.c kv_cache.c linear_layer.c
  operands.c parallel.c reference.c row_formats.c row_ops.c step_gradients.c steps.c tensor.c traffic.c)
target_compile_options(attnc-reference PRIVATE -fopenmp-simd) # only for the pragma that lets a sum be reordered
target_link_libraries(attnc-reference PUBLIC attnc-frontend m)
