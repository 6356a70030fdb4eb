"""The `attnc` command, which a wheel keeps beside its libraries."""

import os
import signal
import subprocess
import sys

from ._hip import installed_runtime
from ._native import library_folder


def main() -> None:
    if not os.environ.get("ATTNC_HIP_LIBRARY") and (runtime := installed_runtime()):
        os.environ["ATTNC_HIP_LIBRARY"] = str(runtime)
    programs = library_folder().parent / "bin"
    if sys.platform == "win32":  # where exec would return to the shell at once
        signal.signal(signal.SIGINT, lambda *_: None)  # the command gets Ctrl+C itself
        sys.exit(subprocess.call([programs / "attnc.exe", *sys.argv[1:]]))
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and a program would inherit that
        signal.signal(number, signal.SIG_DFL)
    os.execv(programs / "attnc", ["attnc", *sys.argv[1:]])


if __name__ == "__main__":
    main()
