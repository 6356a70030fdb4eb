# Static, so that the command runs wherever it is copied.
find_library(JANSSON_ARCHIVE libjansson.a REQUIRED)

add_executable(attnc
  bench.c blocks.c bundle.c cache_data.c compile.c files.c flags.c forward_first.c job.c launcher.c layout.c listings.c
  main.c random.c report.c row_data.c run.c runner.c
  safetensors.c selftest.c simulator.c timing.c trial.c tune.c workload.c)
target_link_libraries(attnc PRIVATE attnc-reference attnc-runtime attnc-frontend ${JANSSON_ARCHIVE})
