"""What was built or stored with each release must still run. If one of these fails, mend the code."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from freeze import HEADERS, build_program

from harness import BUILD, check, find_device

RELEASES = sorted(Path(__file__).resolve().parent.glob("[0-9]*"))


def each(name, pattern):
    paths = [path for release in RELEASES for path in sorted(release.glob(pattern))]
    assert paths
    return pytest.mark.parametrize(name, paths, ids=lambda path: str(path.relative_to(RELEASES[0].parent)))


def clang(*arguments):
    return subprocess.run(["clang-22", "-xc", *arguments], check=True, capture_output=True, text=True).stdout


def interface(header):
    """The macros, types, functions and constants by name, and each struct's list of fields."""
    macros = re.findall(r"^#define (ATTNC_\w+)(.*)$", clang("-E", "-dM", header), re.MULTILINE)
    named, structs = {name: text for name, text in macros if name != "ATTNC_VERSION"}, {}
    nodes = json.loads(clang("-fsyntax-only", "-Xclang", "-ast-dump=json", header))["inner"]
    for node, following in zip(nodes, [*nodes[1:], {}], strict=True):
        if node["kind"] == "EnumDecl":
            named |= {item["name"]: item["inner"][0]["value"] for item in node["inner"] if "name" in item}
        elif node["kind"] == "RecordDecl" and following.get("name", "").startswith("attnc_"):
            fields = [field for field in node.get("inner", []) if field["kind"] == "FieldDecl"]
            structs[following["name"]] = [(field["name"], field["type"]["qualType"]) for field in fields]
        elif node.get("name", "").startswith("attnc_"):
            named[node["name"]] = node["type"]["qualType"]
    return named, structs


@each("header", "*.h")
def test_the_header_has_only_grown(header):
    (current,) = [path for path in HEADERS if path.name == header.name]
    (old_names, old_structs), (names, structs) = interface(header), interface(current)
    assert old_structs and {name: names.get(name) for name in old_names} == old_names
    for name, old_fields in old_structs.items():
        may_grow = name != "attnc_error" and old_fields[:1] == [("struct_size", "uint32_t")]
        fields = structs[name][: len(old_fields)] if may_grow else structs[name]
        for (old_name, old_type), (new_name, new_type) in zip(old_fields, fields, strict=True):
            assert new_type == old_type and old_name in (new_name, "reserved"), name


def test_no_struct_has_padding():
    """A later field there would read whatever an old program's stack held."""
    clang(
        "-fsyntax-only",
        "-Wpadded",
        "-Werror",
        "-Xclang",
        "-fdump-record-layouts-complete",
        "-Wno-system-headers",
        *HEADERS,
    )


def run_program(program, release, device, cache):
    environment = os.environ | {"LD_LIBRARY_PATH": str(BUILD / "lib"), "ATTNC_CACHE_DIR": str(cache)}
    command = [program, find_device(device), release / "targets.bundle"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "done\n", "")


@each("program", "program")
@pytest.mark.parametrize("device", ["sim:gfx90a", "sim:gfx942", "sim:gfx950", "gpu"])
def test_the_program_runs_as_it_was_built(program, device, tmp_path):
    run_program(program, program.parent, device, tmp_path)


@each("source", "program.c")
def test_the_program_builds_with_todays_header(source, tmp_path):
    for path in (source, *HEADERS):
        shutil.copy(path, tmp_path)
    build_program(tmp_path / source.name, tmp_path / "program")
    run_program(tmp_path / "program", source.parent, "sim:gfx942", tmp_path / "cache")


@each("problem", "problems/*.attn")
def test_a_problem_compiles_and_means_what_its_bundled_code_computes(problem):
    bundle = {"ATTNC_BUNDLES": problem.parents[1] / "problems.bundle"}
    assert not check("sim:gfx942", problem, no_hints=False)["plan"]["from_bundle"]
    assert check("sim:gfx942", problem, no_hints=False, env=bundle | {"ATTNC_NO_COMPILE": 1})["plan"]["from_bundle"]


@each("result", "tuning/*.tuning")
def test_a_tuning_result_is_used(result, tmp_path):
    name, target, _ = result.name.split(".")
    (tmp_path / "tuning").mkdir(mode=0o700)
    Path(shutil.copy(result, tmp_path / "tuning")).chmod(0o600)
    problem = result.parents[1] / "problems" / f"{name}.attn"
    assert check(f"sim:{target}", problem, no_hints=False, env={"ATTNC_CACHE_DIR": tmp_path})["plan"]["tuned"]
