"""Cases that are slow to make are kept under the build folder."""

import fcntl
import hashlib
import shutil
from pathlib import Path

import ml_dtypes
import onnx

from support import BUILD


def cached(name, make, *sources):
    """The folder that `make` filled. Other packages, or a change to a source file, make it anew."""
    digest = hashlib.sha256(b"".join(Path(source).read_bytes() for source in sources)).hexdigest()
    parent = BUILD / "conformance"
    folder = parent / f"{name}-{onnx.__version__}-{ml_dtypes.__version__}-{digest[:8]}"
    parent.mkdir(parents=True, exist_ok=True)
    with open(parent / f"{name}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not folder.exists():
            for stale in parent.glob(f"{name}-*/"):
                shutil.rmtree(stale)
            draft = parent / f"{name}-draft"
            draft.mkdir()
            make(draft)
            draft.rename(folder)
    return folder
