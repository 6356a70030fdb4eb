"""What the manual points at exists: pages, sections, files, make targets and environment variables."""

import functools
import re

import pytest
from manual import CHAPTERS, INDEX, PAGES, anchors_of, prose_of

from harness import ROOT, attnc

FOLDERS = "bench|cmake|compiler|dialect|docs|examples|lib|python|runtime|sim|test|tools"
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


@functools.cache
def texts_of_the_code():
    """Without the frozen releases, which name the pages of their own time."""
    files = [path for folder in FOLDERS.split("|") for path in (ROOT / folder).rglob("*")]
    files = [path for path in files if not path.is_relative_to(ROOT / "test" / "releases")]
    code = [path for path in files if path.suffix in (".c", ".h", ".py", ".txt", ".cmake", ".td", ".attn")]
    return [path.read_text() for path in [*code, ROOT / "Makefile"]]


@functools.cache
def words_of_the_code():
    return set(re.findall(r"\w+", "\n".join(texts_of_the_code())))


def first_cells_of(page):
    """The names in the first column of the page's tables."""
    return re.findall(r"`([^`]*)`", "".join(re.findall(r"^\| ([^|]*)", page.read_text(), re.MULTILINE)))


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
    rules = (ROOT / "Makefile").read_text() + (ROOT / "cmake/windows/windows.mk").read_text()
    targets = " ".join(re.findall(r"^\.PHONY:(.*)", rules, re.MULTILINE)).split()
    assert set(re.findall(r"`make ([a-z-]+)", prose_of(page))) <= set(targets)


@each_page
def test_named_variables_and_functions_exist(page):
    assert set(re.findall(r"\b(?:ATTNC_[A-Z0-9_]+|attnc_[a-z0-9_]+)\b(?!\*)", page.read_text())) <= words_of_the_code()


def test_the_table_of_keys_is_whole():
    keys = re.findall(r"^  --([a-z0-9-]+)", attnc("run", "--help").stdout.split("\nProblem flags")[1], re.MULTILINE)
    assert sorted(keys) == sorted(first_cells_of(ROOT / "docs" / "reference" / "problem-files.md"))


@pytest.mark.parametrize(
    "problem",
    [{}, {"backward": True}, {"op": "gated-delta"}, {"op": "gated-delta-scan"}, {"op": "indexer", "top_k": 8}],
)
def test_each_schedule_key_is_explained_once(problem):
    explained = first_cells_of(ROOT / "docs" / "internals" / "schedules.md")
    for target in ("gfx942", "sm_90"):
        schedules = attnc("compile", head_dim=128, target=target, emit="schedules", **problem).stdout
        assert {explained.count(key) for key in re.findall(r"(\w+)=", schedules)} == {1}


def test_the_index_lists_every_page():
    listed = re.findall(r"^[|-] \[[^]]+\]\(([\w/-]+\.md)\)", INDEX.read_text(), re.MULTILINE)
    assert sorted(INDEX.parent / path for path in listed) == CHAPTERS
    assert list(INDEX.parent.glob("*.md")) == [INDEX]


def test_the_pages_that_the_code_names_exist():
    named = {page for text in texts_of_the_code() for page in re.findall(r"\bdocs/[\w/-]+\.md\b", text)}
    assert named and [page for page in named if not (ROOT / page).exists()] == []
