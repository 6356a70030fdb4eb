"""What needs no LLVM: the DLL's interface, and the command's ways with paths, pipes and Linux's files."""

import re
import shutil
from pathlib import Path

import pytest
from both import awkward_folder, linux, on_drive, run, windows

from harness import BUILD, EXAMPLES, ROOT, normal_qkv, save

HEADER = ROOT / "lib/include/attnc.h"
MSVC = ["clang-22", "--target=x86_64-pc-windows-msvc", "-ffreestanding", f"-I{HEADER.parent}"]
SYSTEM_DLLS = {"advapi32", "bcrypt", "kernel32", "msvcrt", "ntdll", "ole32", "shell32", "ws2_32"}


def names(option, path):
    return set(re.findall(r"Name: (\S+)", run("llvm-readobj-22", option, path).decode()))


@pytest.mark.parametrize("path", [BUILD / "bin/attnc.exe", *sorted(BUILD.glob("lib/*.dll"))], ids=lambda x: x.name)
def test_it_needs_only_windows_own_libraries(path):
    needed = {name.lower().removesuffix(".dll") for name in names("--coff-imports", path)}
    assert "kernel32" in needed and needed <= SYSTEM_DLLS


def test_the_dll_exports_the_headers_functions_and_no_other():
    declared = re.findall(r"\b(attnc_\w+)\(", run(*MSVC, "-E", "-P", HEADER).decode())
    assert names("--coff-exports", BUILD / "lib/attnc.dll") == set(declared) > {"attnc_plan_launch"}


@pytest.mark.parametrize("header", [HEADER, ROOT / "sim/attnc_sim.h"], ids=lambda path: path.name)
def test_msvc_sees_plain_c_with_the_layout_of_linux(header):
    assert b"__attribute__" not in run(*MSVC, "-E", "-P", header)
    dump = ["-fsyntax-only", "-Xclang", "-fdump-record-layouts-complete", header]
    theirs, ours = (
        [
            re.findall(r"(\d+) \| .* (\w+)$|sizeof=(\d+)", record, re.MULTILINE)[1:]
            for record in run(*compiler, *dump).decode().split("*** Dumping")
            if "attnc" in record
        ]
        for compiler in (MSVC, ["clang-22", "-ffreestanding"])
    )
    assert ours and theirs == ours


def test_a_program_for_msvcs_abi_links_and_runs(tmp_path):
    run(*MSVC, "-c", Path(__file__).with_name("msvc_program.c"), "-o", tmp_path / "program.obj")
    libraries = [BUILD / "lib/attnc.lib", "/usr/x86_64-w64-mingw32/lib/libkernel32.a"]
    run("lld-link-22", "-entry:start", "-subsystem:console", "-nodefaultlib", "program.obj", *libraries, cwd=tmp_path)
    shutil.copy(BUILD / "lib/attnc.dll", tmp_path)
    run("wine", tmp_path / "program.exe")


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    path = awkward_folder(tmp_path_factory.mktemp("bundle")) / "kernels.bundle"
    linux("compile", EXAMPLES / "llama.attn", target="gfx1100,sm_90", output=path)
    return path


def test_a_bundle_from_linux_is_read_under_any_path(bundle):
    assert windows("inspect", on_drive(bundle)) == linux("inspect", bundle)


def test_a_pipe_changes_no_byte():
    code = (
        linux("compile", target="sm_90", head_dim=64, emit="asm") + b"// \x1a\r\n.visible .entry late()\n{\nret;\n}\n"
    )
    summary = windows("inspect", "-", stdin=code)
    assert b"late" in summary and summary == linux("inspect", "-", stdin=code)


def test_results_from_linux_pass_its_check(tmp_path):
    folder = awkward_folder(tmp_path)
    given, results = save(folder / "in.safetensors", normal_qkv(20, 30, head_dim=64)), folder / "out.safetensors"
    linux("run", device="sim:gfx1100", causal=True, input=given, output=results)
    verdict = windows("check", causal=True, input=[on_drive(given), on_drive(results)])
    assert b"passed" in verdict and verdict == linux("check", causal=True, input=[given, results])


def test_an_output_does_not_replace_the_file_on_standard_input(tmp_path):
    (tmp_path / "problem").write_text("head-dim = 64\n")
    line = f"{on_drive(BUILD / 'bin/attnc.exe')} compile - --target gfx942 -o problem < problem"
    assert b"would replace" in run("wine", "cmd", "/c", line, cwd=tmp_path, status=2)
    assert (tmp_path / "problem").read_text() == "head-dim = 64\n"


def test_a_message_names_a_file_in_utf8():
    assert "C:\\nowhere\\模型 é.attn: No such file" in windows("inspect", "C:\\nowhere\\模型 é.attn", status=2).decode()


def test_the_cache_is_in_the_users_local_folder():
    assert windows("cache", env={"ATTNC_CACHE_DIR": ""}).endswith(b"\\AppData\\Local/attnc\n")
