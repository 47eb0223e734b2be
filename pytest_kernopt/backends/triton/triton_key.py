"""Remembering the key of Triton's installation, which takes it half a second in every process.

Triton hashes its own sources and compiler before it looks into its cache. Through private API.
"""

from __future__ import annotations

import contextlib
import functools
import os
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType

from pytest_kernopt.core import cache

_NOT_HASHED = ("__pycache__", "include")
_END = "\n"


def remember_key(triton_cache: ModuleType) -> None:
    if (compute := getattr(triton_cache, "triton_key", None)) and triton_cache.__file__:
        package = Path(triton_cache.__file__).parents[1]
        remembered = functools.cache(lambda: stored_key(package, compute))
        for module in (triton_cache, sys.modules.get("triton.runtime.autotuner")):
            if getattr(module, "triton_key", None) is compute:
                vars(module)["triton_key"] = remembered


def stored_key(package: Path, compute: Callable[[], str]) -> str:
    """Computed again once any file of the package has been touched."""
    try:
        path = cache.cache_root() / "triton_key" / cache.digest(_stamps(package))
    except OSError:
        return compute()
    with contextlib.suppress(OSError, ValueError):
        if (text := path.read_text()).endswith(_END):  # Else another process is still writing.
            return text.removesuffix(_END)
    key = compute()
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(key + _END)
    return key


def _stamps(package: Path) -> list[tuple[str, int, int, int]]:
    stamps = []
    for folder, folders, names in os.walk(package, followlinks=True):
        folders[:] = [each for each in folders if each not in _NOT_HASHED]
        for path in (os.path.join(folder, name) for name in names):
            status = os.stat(path)
            stamps.append((path, status.st_size, status.st_mtime_ns, status.st_ctime_ns))
    return sorted(stamps)
