"""Finds the native libraries that a repository's own build made, outside any session.

Both sides of the gate would load the same build of such a library, and tie whatever has changed.
"""

import importlib.metadata
import json
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from urllib.parse import unquote, urlparse

from pytest_kernopt.core import cache

NATIVE_FILE = re.compile(
    r"\.(cuh?|cc?|[ch](pp|xx)|hh?|inl|pyx|rs|cmake)$|(^|/)(setup\.py|CMakeLists\.txt|Makefile)$"
)
_IN_PACKAGES = re.compile(r"/(?:site|dist)-packages/(?:[^/]+\.egg/)?([^.]+)")
# Triton builds these as it runs, in a cache that may lie in the repository.
_TRITONS = ("__triton_launcher", "cuda_utils")


def loaded_libraries() -> frozenset[str]:
    """Return the shared libraries of this process, however they were loaded."""
    maps = Path("/proc/self/maps")
    text = maps.read_text(errors="surrogateescape") if maps.exists() else ""
    return frozenset(re.findall(r" (/.*\.so[.\d]*)$", text, re.MULTILINE))


def built_from(root: Path, libraries: Collection[str]) -> Iterator[str]:
    """Yield the libraries that lie in the repository, were installed from it, or that it names."""
    root, installed = root.resolve(), set(_installed_from(root.resolve()))
    setup = (root / "setup.py").read_text(errors="replace") if (root / "setup.py").is_file() else ""
    for library in sorted(libraries):
        path = Path(library)
        if in_packages := _IN_PACKAGES.search(library):
            module = re.escape(in_packages[1].replace("/", "."))
            if path in installed or re.search(rf"""["']{module}["']""", setup):
                yield library
        elif path.is_relative_to(root) and not _is_not_the_projects(path, root):
            yield library


def _is_not_the_projects(library: Path, root: Path) -> bool:
    # An environment in the repository holds Python's own libraries.
    folders = (one for one in library.parents if one.is_relative_to(root))
    in_environment = any(
        (folder / mark).exists() for folder in folders for mark in ("pyvenv.cfg", "conda-meta")
    )
    is_cached = library.is_relative_to(cache.cache_root().resolve())
    return in_environment or is_cached or library.name.startswith(_TRITONS)


def _installed_from(root: Path) -> Iterator[Path]:
    """Yield the files of each distribution that pip installed from a folder of the repository."""
    for distribution in importlib.metadata.distributions():
        url = urlparse(json.loads(distribution.read_text("direct_url.json") or "{}").get("url", ""))
        if url.scheme == "file" and Path(unquote(url.path)).resolve().is_relative_to(root):
            yield from (Path(file.locate()).resolve() for file in distribution.files or ())
