"""Makes a release's fixtures with the build in hand, from its folder's program.c and problems/.

Run it as `PYTHONPATH=test .venv/bin/python3 test/releases/freeze.py 0.2`, and never again once that release is out.
"""

import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from harness import BUILD, ROOT, attnc

HEADERS = [ROOT / "lib" / "include" / "attnc.h", ROOT / "sim" / "attnc_sim.h"]
TUNED = {"dense": "gfx942", "gated-delta": "gfx950"}


def build_program(source, output):
    flags = ["-std=c99", "-O1", "-s", f"-L{BUILD}/lib", "-lattnc", "-lm"]
    subprocess.run(["clang-22", source, *flags, "-o", output], check=True)


def check_coverage(release, problems):
    functions = re.findall(r"^ATTNC_API .*?(attnc_\w+)\(", HEADERS[0].read_text(), re.MULTILINE)
    unused = [name for name in functions if f"{name}(" not in (release / "program.c").read_text()]
    keys = re.findall(r'^    \{"([a-z0-9-]+)", ', (ROOT / "lib" / "text" / "options.c").read_text(), re.MULTILINE)
    text = "".join(path.read_text() for path in problems)
    unused += [key for key in keys if not re.search(rf"^(--)?{key}\b", text, re.MULTILINE)]
    if unused:
        sys.exit(f"No fixture uses {', '.join(unused)}.")


def freeze(release):
    problems = sorted((release / "problems").glob("*.attn"))
    check_coverage(release, problems)
    for header in HEADERS:
        shutil.copy(header, release)
    build_program(release / "program.c", release / "program")
    attnc("compile", *problems, target="gfx942", output=release / "problems.bundle")
    dense = release / "problems" / "dense.attn"
    attnc("compile", dense, target="gfx90a,gfx942,gfx950,sm_90", output=release / "targets.bundle")
    shutil.rmtree(release / "tuning", ignore_errors=True)
    (release / "tuning").mkdir()
    for name, target in TUNED.items():
        with tempfile.TemporaryDirectory() as cache:
            attnc("tune", release / "problems" / f"{name}.attn", device=f"sim:{target}", env={"ATTNC_CACHE_DIR": cache})
            (result,) = Path(cache).glob("tuning/*")
            shutil.copy(result, release / "tuning" / f"{name}.{target}.tuning")


if __name__ == "__main__":
    freeze(Path(__file__).resolve().parent / sys.argv[1])
