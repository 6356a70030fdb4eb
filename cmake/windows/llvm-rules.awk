# Writes build-llvm.sh's rules for ninja, from hot-sources.txt, LLD's list of what it linked, and LLVM's own rules.

# The files of a group share a precompiled header.
function group_of(path) {
  if (path ~ /^mlir/) return "mlir"
  if (path ~ /^lld/) return "lld"
  if (path ~ /^llvm\/lib\/Target\/AMDGPU\/[^\/]*$/) return "amdgpu"
  if (path ~ /^llvm\/lib\/(CodeGen|Target\/NVPTX\/[^\/]*$)/) return "codegen"
  if (path ~ /^llvm\/lib\/(Transforms|Passes|LTO|Frontend)/) return "transforms"
  if (path ~ /^llvm\/lib\/(IR|Analysis|SandboxIR|Bitcode|AsmParser|Linker)/) return "ir"
  if (path ~ /^llvm\/lib\/(Support|Demangle|TargetParser)/) return "support"
  return "objects"
}

function count_includes(file, group,    line, word) {
  files[group]++
  while ((getline line < file) > 0) {
    split(line, word)
    if (word[1] != "#include") continue
    is_private = word[2] ~ /^"([A-Z]|Utils\/|MCTargetDesc\/).*\.h"$/ && group ~ /^(amdgpu|lld)$/
    if (is_private || word[2] ~ /^("(llvm|mlir|lld)\/.*\.h"|<[a-z_]+>)$/) uses[group, word[2]]++
  }
  close(file)
}

function folders(path,    folder) {
  folder = path
  sub(/\/[^\/]*$/, "", folder)
  if (match(folder, /^(llvm\/lib\/Target\/[A-Z]+|lld\/ELF)/)) folder = substr(folder, 1, RLENGTH)
  return "-I" source "/" folder " -Iconfigured/" (folder ~ /^llvm/ ? substr(folder, 6) : "tools/" folder)
}

BEGIN {
  print "flags = --target=x86_64-w64-mingw32 -w -DNDEBUG -D_FILE_OFFSET_BITS=64 -ffunction-sections -fdata-sections $"
  print "  -DBLAKE3_NO_AVX2 -DBLAKE3_NO_AVX512 -DBLAKE3_NO_SSE2 -DBLAKE3_NO_SSE41 $"
  # LLD signs each code object, and they must equal those of Linux.
  print "  '-DLLD_VENDOR=\"" vendor "\"' $"
  print "  -Iconfigured/include -Iconfigured/tools/mlir/include -Iconfigured/tools/lld/include $"
  print "  -I" source "/llvm/include -I" source "/mlir/include -I" source "/lld/include $"
  print "  -I" source "/third-party/siphash/include -idirafter " debian "/include"
  print "cxx = clang++-22 $flags -std=c++17 -fno-exceptions -funwind-tables -fno-rtti $"
  print "  -isystem " gcc "/include/c++ -isystem " gcc "/include/c++/x86_64-w64-mingw32"
  print "rule header\n  command = $cxx $level $folders -x c++-header -fpch-instantiate-templates $in -o $out"
  # In a few files a name clashes with one in the header.
  print "rule cpp\n  command = $cxx $level $folders -include-pch $header -Wfatal-errors -c $in -o $out 2>/dev/null || $"
  print "    $cxx $level $folders -c $in -o $out\n  description = $out"
  print "rule c\n  command = clang-22 $flags -O2 -c $in -o $out\n  description = $out"
  print "rule archive\n  command = rm -f $out && llvm-ar-22 qcs $out @$out.rsp\n  description = $out"
  print "  rspfile = $out.rsp\n  rspfile_content = $in"
}

FILENAME ~ /hot-sources/ && !/^#/ { for (i = 2; i <= NF; i++) hot[$1 "/" $i ".cpp"] }

FILENAME ~ /linked/ && split($2, part, /\/lib\/lib|\.a\(|\.o\)/) == 4 { linked[part[2] "/" part[3]] }

FILENAME ~ /ninja/ && $1 == "build" && $2 ~ /\.obj:$/ && index($4, source "/") == 1 {
  library = $2
  sub(/.*CMakeFiles\/(obj\.)?/, "", library)
  sub(/(Blake3)?\.dir\/.*/, "", library)
  path = substr($4, length(source) + 2)
  name = library "/" part[split(path, part, "/")]
  if (!(name in linked)) next
  object = "objects/" path ".obj"
  level = name in hot ? "-O2" : "-O0"
  objects[level] = objects[level] " " object
  if (path ~ /\.c$/) { print "build " object ": c " $4; next }
  group = group_of(path)
  count_includes($4, group)
  header = "headers/" group level ".pch"
  if (!(header in made)) {
    made[header]
    print "build " header ": header headers/" group ".h\n  level = " level
    print "  folders = " folders(group == "amdgpu" ? "llvm/lib/Target/AMDGPU/" : "lld/ELF/")
  }
  print "build " object ": cpp " $4 " || " header "\n  level = " level "\n  header = " header "\n  folders = " folders(path)
}

END {
  for (key in uses) {
    split(key, part, SUBSEP)
    if (uses[key] >= 4 && uses[key] * 30 >= files[part[1]]) print "#include " part[2] > ("headers/" part[1] ".h.new")
  }
  print "build libllvm-hot.a: archive" objects["-O2"]
  print "build libllvm-cold.a: archive" objects["-O0"]
}
