"""What the manual points at exists: pages, sections, files, make targets and environment variables."""

import functools
import re

import pytest
from manual import PAGES, anchors_of, prose_of

from harness import ROOT, attnc

FOLDERS = "bench|cmake|compiler|dialect|docs|examples|lib|python|runtime|sim|test|tools"
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


@functools.cache
def words_of_the_code():
    files = [path for folder in FOLDERS.split("|") for path in (ROOT / folder).rglob("*")]
    code = [path.read_text() for path in files if path.suffix in (".c", ".h", ".py", ".txt", ".cmake")]
    return set(re.findall(r"\w+", "\n".join([*code, (ROOT / "Makefile").read_text()])))


@each_page
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose_of(page)):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in anchors_of(target), f"{path}#{anchor}"


@each_page
def test_named_files_exist(page):
    for path in re.findall(rf"`((?:{FOLDERS})/[a-z0-9_./*-]*)[` ]", prose_of(page)):
        assert any(ROOT.glob(path)), path


@each_page
def test_named_make_targets_exist(page):
    targets = " ".join(re.findall(r"^\.PHONY:(.*)", (ROOT / "Makefile").read_text(), re.MULTILINE)).split()
    assert set(re.findall(r"`make ([a-z-]+)", prose_of(page))) <= set(targets)


@each_page
def test_named_variables_and_functions_exist(page):
    assert set(re.findall(r"\b(?:ATTNC_[A-Z0-9_]+|attnc_[a-z0-9_]+)\b(?!\*)", page.read_text())) <= words_of_the_code()


def test_the_table_of_keys_is_whole():
    keys = re.findall(r"^  --([a-z0-9-]+)", attnc("run", "--help").stdout.split("\nProblem flags")[1], re.MULTILINE)
    first_cells = re.findall(r"^\| ([^|]*)", (ROOT / "docs" / "problem-files.md").read_text(), re.MULTILINE)
    assert sorted(keys) == sorted(re.findall(r"`([^`]*)`", "".join(first_cells)))


def test_the_readme_lists_every_page():
    listed = re.findall(r"^\| \[[^]]+\]\((docs/[\w-]+\.md)\)", PAGES[0].read_text(), re.MULTILINE)
    assert sorted(ROOT / path for path in listed) == PAGES[1:]
