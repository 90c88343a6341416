"""Where the library and the command are."""

import os
from pathlib import Path


def native_folder() -> Path:
    """The package's own folder when it is installed, and the build's in a checkout."""
    package = Path(__file__).resolve().parent
    build = package.parents[1] / os.environ.get("TENON_BUILD", "build")
    for folder in (package, build):
        if (folder / "libtenon_python.so").exists():
            return folder
    raise ImportError(
        f"Tenon's library is in neither {package} nor {build}: "
        "install the package with pip, or run make in its checkout"
    )
