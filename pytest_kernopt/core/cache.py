"""The folder that holds what was built. All of it can be made again."""

import hashlib
import os
from pathlib import Path

VARIABLE = "KERNOPT_CACHE_DIR"
# These name the folder of nvcc's builds, and the link in each build to its source's folder.
CUDA_BUILDS, SOURCE_LINK = "cuda", "origin"


def cache_root() -> Path:
    """Return the cache's folder, which may not exist yet."""
    if named := os.environ.get(VARIABLE):
        return Path(os.path.abspath(os.path.expanduser(named)))
    caches = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(os.path.abspath(caches), "pytest-kernopt")


def digest(*parts: object) -> str:
    """Return a short hash of the parts' reprs."""
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:16]
