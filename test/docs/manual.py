"""Reads the manual's pages, and finds their examples."""

import re
import textwrap
from pathlib import Path
from typing import NamedTuple

from harness import ROOT

INDEX = ROOT / "docs" / "README.md"
CHAPTERS = sorted((ROOT / "docs").glob("*/*.md"))
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", INDEX, *CHAPTERS]

BLOCK = re.compile(
    r"^#+ (?P<heading>[^\n]*)|^```(?P<language>\w*)\n(?P<fenced>.*?)^```$|(?<=\n\n)(?P<indented>(?:    [^\n]*\n)+)",
    re.MULTILINE | re.DOTALL,
)
COMMAND = re.compile(
    r"(?:[A-Z_]+=(?:'[^']*'|\S*)\s+)*"
    r"(?P<program>attnc(?= [a-z-])|attnc-opt|cc|cmake|ctest|export|make|pip|python3|\.\S*/\S+)(?!\S)"
)
TORCH_MODULE = re.compile(
    r"import torch|attnc\.(torch|flash_attn|flash_mla|aiter|fla|sageattention|diffusers|transformers)"
)


class Example(NamedTuple):
    page: Path
    line: int
    language: str
    text: str
    needs_torch: bool

    def __str__(self):
        return f"{self.page.relative_to(ROOT)}:{self.line}"


def language_of_indented(text):
    if text.startswith("$ "):
        return "console"
    return "sh" if COMMAND.match(text) else "text"


def examples_of(page):
    """After an example that needs PyTorch, the rest of its section may use its results."""
    source, needs_torch = page.read_text(), False
    for block in BLOCK.finditer(source):
        if block["heading"]:
            needs_torch = False
            continue
        text = block["fenced"] or textwrap.dedent(block["indented"])
        language = block["language"] if block["fenced"] else language_of_indented(text)
        needs_torch |= language == "python" and bool(TORCH_MODULE.search(text))
        if language != "text":
            yield Example(page, source.count("\n", 0, block.start()) + 1, language, text, needs_torch)


def anchors_of(page):
    """As GitHub makes them from the headings."""
    headings = [block["heading"] for block in BLOCK.finditer(page.read_text()) if block["heading"]]
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def prose_of(page):
    return BLOCK.sub(lambda block: block["heading"] or "", page.read_text())
