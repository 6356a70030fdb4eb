"""The `attnc` command, which a wheel keeps beside its libraries."""

import os
import signal
import sys

from ._native import library_folder


def main() -> None:
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and a program would inherit that
        signal.signal(number, signal.SIG_DFL)
    os.execv(library_folder().parent / "bin" / "attnc", ["attnc", *sys.argv[1:]])


if __name__ == "__main__":
    main()
