# `cmake --install` adds this to the unpacked wheel of the Python package.
if(NOT HAS_LLVM)
  return()
endif()

install(TARGETS attnc RUNTIME DESTINATION attnc/bin)
install(TARGETS attnc-shared attnc-compiler attnc-sim RUNTIME DESTINATION attnc/lib)

# The notices come from the very packages whose code is linked in, with the licences that they refer to.
set(licences attnc-${PROJECT_VERSION}.dist-info/licenses)
foreach(package llvm-22-dev libmlir-22-dev liblld-22-dev libjansson-dev libxxhash-dev mingw-w64-common gcc-mingw-w64-base)
  file(REAL_PATH /usr/share/doc/${package}/copyright notice)
  install(FILES ${notice} DESTINATION ${licences} RENAME ${package}.txt)
endforeach()
install(FILES /usr/share/common-licenses/Apache-2.0 /usr/share/common-licenses/GPL-3 DESTINATION ${licences})
