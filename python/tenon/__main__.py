"""Hands the process over to the tenon command."""

import os
import signal
import sys

from ._files import native_folder


def main() -> None:
    # Python ignores these, and the command would inherit that.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    os.environ.setdefault("TENON_PYTHON", sys.executable)
    os.execv(native_folder() / "tenon", ["tenon", *sys.argv[1:]])


if __name__ == "__main__":
    main()
