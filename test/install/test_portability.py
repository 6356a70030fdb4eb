"""Only lib/os calls the operating system."""

import re

import pytest

from harness import ROOT

HEADERS = r"<(dirent|dlfcn|fcntl|link|locale|pthread|sched|signal|unistd|windows|sys/(?!param)\w+)\.h>"
# These come with the standard's own headers.
CALLS = r"\b(aligned_alloc|basename|clock_gettime|fopen|mkstemp|open_memstream|realpath|(secure_get|get|set)env)\("


@pytest.mark.parametrize("folder", ["compiler", "dialect", "examples", "lib", "runtime", "sim", "tools"])
def test_no_other_folder_calls_the_operating_system(folder):
    sources = [path for path in (ROOT / folder).rglob("*") if path.suffix in (".c", ".cpp", ".h")]
    portable = [path for path in sources if ROOT / "lib" / "os" not in path.parents[1:]]
    found = {path: match[0] for path in portable if (match := re.search(f"{HEADERS}|{CALLS}", path.read_text()))}
    assert portable and not found
