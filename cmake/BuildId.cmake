# Run as a script: writes OUTPUT, whose ATTNC_BUILD_ID is a hash of SALT and of the files that LIST names under ROOT.

file(STRINGS ${LIST} sources)
set(digests ${SALT})
foreach(source IN LISTS sources)
  file(SHA256 ${ROOT}/${source} digest)
  string(APPEND digests " ${source} ${digest}")
endforeach()
string(SHA256 id "${digests}")
string(SUBSTRING ${id} 0 20 id)
file(WRITE ${OUTPUT} "#define ATTNC_BUILD_ID \"${id}\"\n")
