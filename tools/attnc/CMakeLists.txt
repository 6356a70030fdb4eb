# All but main, for the fuzz targets too.
file(GLOB sources CONFIGURE_DEPENDS */*.c)
add_library(attnc-command STATIC flags.c outputs.c ${sources})
target_link_libraries(attnc-command PUBLIC attnc-reference attnc-runtime attnc-frontend ${JANSSON})

add_executable(attnc main.c)
target_link_libraries(attnc PRIVATE attnc-command attnc-os-program)
