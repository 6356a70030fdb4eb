"""The Windows build in ATTNC_BUILD_DIR, under Wine, and the Linux build in ATTNC_LINUX_BUILD_DIR beside it."""

import os
import subprocess
from pathlib import Path

from harness import CACHE, COMMAND, ROOT, flags

LINUX_BUILD = Path(os.environ.get("ATTNC_LINUX_BUILD_DIR", ROOT / "build")).resolve()


def run(*command, status=0, env=None, **settings):
    """Gives standard output as bytes, or standard error after a failure."""
    environment = os.environ | {"ATTNC_CACHE_DIR": CACHE.name} | {key: str(value) for key, value in (env or {}).items()}
    done = subprocess.run(list(map(str, command)), capture_output=True, env=environment, **settings)
    assert done.returncode == status, (done.stdout + done.stderr).decode(errors="replace")
    return done.stderr if status else done.stdout


def linux(*words, status=0, env=None, cwd=None, stdin=None, **options):
    return run(LINUX_BUILD / "bin/attnc", *words, *flags(**options), status=status, env=env, cwd=cwd, input=stdin)


def windows(*words, status=0, env=None, cwd=None, stdin=None, **options):
    return run(*COMMAND, *words, *flags(**options), status=status, env=env, cwd=cwd, input=stdin)


def on_drive(path):
    """Wine's drive Z is the root."""
    return "Z:" + str(path).replace("/", "\\")


def awkward_folder(parent):
    """With spaces, letters of several scripts, and more than 260 characters."""
    folder = parent.joinpath(*["Zoë's 模型 🙂 " + "x" * 60] * 4)
    folder.mkdir(parents=True)
    return folder
