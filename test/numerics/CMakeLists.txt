add_pytest(numerics)
set_property(TEST numerics APPEND PROPERTY ENVIRONMENT ATTNC_TEST_DEVICES=sim:gfx90a,sim:gfx942,sim:gfx950)

# Apart, so that ctest's summary says when no GPU was there.
add_pytest(numerics-gpu)
set_property(TEST numerics-gpu APPEND PROPERTY ENVIRONMENT ATTNC_TEST_DEVICES=gpu)
set_tests_properties(numerics-gpu PROPERTIES SKIP_REGULAR_EXPRESSION "\n[0-9]+ skipped in")
