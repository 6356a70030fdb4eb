# What the wheel adds to the Python package. A wheel cannot hold links, so the library is stored under its soname.

set_property(TARGET attnc-shared PROPERTY VERSION 0)
install(TARGETS attnc attnc-shared attnc-compiler attnc-sim
        RUNTIME DESTINATION attnc/bin
        LIBRARY DESTINATION attnc/lib NAMELINK_SKIP)

# The notices come from the very packages whose code is linked in, with the licences that they refer to.
foreach(package llvm-22-dev libmlir-22-dev liblld-22-dev libjansson-dev libxxhash-dev libzstd-dev zlib1g-dev libstdc++6)
  file(REAL_PATH /usr/share/doc/${package}/copyright notice)
  install(FILES ${notice} DESTINATION ${SKBUILD_METADATA_DIR}/licenses RENAME ${package}.txt)
endforeach()
install(FILES /usr/share/common-licenses/Apache-2.0 /usr/share/common-licenses/GPL-3
        DESTINATION ${SKBUILD_METADATA_DIR}/licenses)
