"""`cmake --install`, and the C example built against the installed copy."""

import os
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
EXAMPLE = ROOT / "examples" / "embed.c"
ANSWER = "query 10 gives 5.0, and query 199 gives 99.5\n"


def output(*command, **environment):
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    """Moved after it is installed, as a package would be."""
    folder = tmp_path_factory.mktemp("install")
    output("cmake", "--install", os.environ.get("ATTNC_BUILD_DIR", ROOT / "build"), "--prefix", folder / "staged")
    yield (folder / "staged").rename(folder / "final")
    shutil.rmtree(folder)


def test_the_example_builds_with_the_cmake_package(prefix, tmp_path):
    (tmp_path / "CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.16)\nproject(embed C)\nfind_package(attnc 0.1 REQUIRED)\n"
        f'add_executable(embed "{EXAMPLE}")\ntarget_link_libraries(embed attnc::attnc)\n'
    )
    output("cmake", "-S", tmp_path, "-B", tmp_path, "-G", "Ninja", f"-DCMAKE_PREFIX_PATH={prefix}", CC="clang-22")
    output("cmake", "--build", tmp_path)
    assert output(tmp_path / "embed", ATTNC_CACHE_DIR=str(tmp_path / "cache")) == ANSWER


def test_the_example_builds_with_pkg_config(prefix, tmp_path):
    flags = output("pkg-config", "--cflags", "--libs", "attnc", PKG_CONFIG_PATH=str(prefix / "lib" / "pkgconfig"))
    strict = ["-std=c99", "-Wall", "-Wextra", "-pedantic", "-Werror"]
    output("clang-22", *strict, EXAMPLE, *shlex.split(flags), "-o", tmp_path / "embed")
    environment = {"LD_LIBRARY_PATH": str(prefix / "lib"), "ATTNC_CACHE_DIR": str(tmp_path / "cache")}
    assert output(tmp_path / "embed", "sim:gfx950", **environment) == ANSWER


def test_the_command_finds_the_installed_libraries(prefix, tmp_path):
    link = tmp_path / "attnc"
    link.symlink_to(prefix / "bin" / "attnc")
    problem = ["--head-dim", "64", "--seq-q", "16", "--seq-k", "16"]
    output(link, "run", *problem, "--device", "sim:gfx942", "--check", ATTNC_CACHE_DIR=str(tmp_path / "cache"))


def test_the_header_is_cpp_too(prefix):
    output("clang++-22", "-xc++", "-fsyntax-only", "-Wall", "-pedantic", "-Werror", prefix / "include" / "attnc.h")


def test_the_header_names_the_release(prefix):
    release = output("pkg-config", "--modversion", "attnc", PKG_CONFIG_PATH=str(prefix / "lib" / "pkgconfig"))
    major, minor, patch = map(int, release.split("."))
    assert f"#define ATTNC_VERSION {10000 * major + 100 * minor + patch}\n" in (prefix / "include/attnc.h").read_text()


def test_the_library_exports_the_header_and_needs_only_libc(prefix):
    library = prefix / "lib" / "libattnc.so"
    exported = output("llvm-nm-22", "--dynamic", "--defined-only", "--just-symbol-name", library).split()
    declared = re.findall(r"^ATTNC_API .*?(attnc_\w+)\(", (prefix / "include" / "attnc.h").read_text(), re.MULTILINE)
    assert sorted(name.split("@@")[0] for name in exported) == sorted(declared)
    dynamic = output("llvm-readelf-22", "--dynamic", library)
    assert re.findall(r"soname: \[(.*)\]", dynamic) == ["libattnc.so.0"]
    assert set(re.findall(r"Shared library: \[(.*)\]", dynamic)) == {"libc.so.6", "libm.so.6"}


@pytest.mark.parametrize("name", ["bin/attnc", "lib/libattnc.so", "lib/libattnc-compiler.so", "lib/libattnc-sim.so"])
def test_everything_loads_on_ubuntu_22_04(prefix, name):
    text = output("llvm-readelf-22", "--dynamic", "--version-info", prefix / name)
    needed = set(re.findall(r"Shared library: \[(.*)\]", text))
    assert needed <= {"libc.so.6", "libm.so.6", "libgcc_s.so.1", "ld-linux-x86-64.so.2"}
    assert max(int(minor) for minor in re.findall(r"Name: GLIBC_2\.(\d+)", text)) <= 35
    assert all(int(major) <= 12 for major in re.findall(r"Name: GCC_(\d+)", text)) and "GLIBC_ABI" not in text
