add_pytest(sim)
if(ATTNC_SANITIZE MATCHES address) # Python loads the simulator itself, and frees little at its end
  set_property(TEST sim APPEND PROPERTY ENVIRONMENT LD_PRELOAD=${ADDRESS_RUNTIME}:libstdc++.so.6 ASAN_OPTIONS=detect_leaks=0)
endif()
