# Static, so that the command runs wherever it is copied.
find_library(JANSSON_ARCHIVE libjansson.a REQUIRED)

# All but main, for the fuzz targets too.
add_library(attnc-command STATIC
  bench.c blocks.c bundle.c cache_data.c compile.c files.c flags.c forward_first.c job.c launcher.c layout.c listings.c
  ptx_summary.c random.c report.c row_data.c run.c runner.c safetensors.c selftest.c simulator.c timing.c trial.c
  tune.c workload.c)
target_link_libraries(attnc-command PUBLIC attnc-reference attnc-runtime attnc-frontend ${JANSSON_ARCHIVE})

add_executable(attnc main.c)
target_link_libraries(attnc PRIVATE attnc-command)
