"""The folder that holds what was built, and its limit. All of it can be made again."""

import contextlib
import hashlib
import os
import re
import shutil
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from pytest_kernopt.core.errors import SetupError

VARIABLE, LIMIT_VARIABLE = "KERNOPT_CACHE_DIR", "KERNOPT_CACHE_LIMIT"
# Each of these folders holds entries, which are folders that are named by a digest.
KINDS = CUDA_BUILDS, EXTENSIONS, SWEEPS, UNPACKED = "cuda", "extensions", "sweeps", "unpacked"
# Each of nvcc's builds has this link to its source's folder.
SOURCE_LINK = "origin"
DEFAULT_LIMIT_BYTES = 5 << 30

# A session may still need an entry that it has used this lately.
_IN_USE_FOR_S = 3600.0
_TRIMS_EVERY_S = 600.0
_TRIMMED = "trimmed"
_ENTRY_NAME = re.compile(r"[0-9a-f]{16}(\.removed)?")
_SIZE = re.compile(r"\s*([0-9]{1,15}(?:\.[0-9]{1,9})?)\s*(?:([KMGT])I?B?|B)\s*", re.IGNORECASE)


class Entry(NamedTuple):
    """One build, the copies of one sweep, or the code of one JSON file."""

    path: Path
    nbytes: int
    used_at: float


def cache_root() -> Path:
    """Return the cache's folder, which may not exist yet."""
    if named := os.environ.get(VARIABLE):
        return Path(os.path.abspath(os.path.expanduser(named)))
    caches = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(os.path.abspath(caches), "pytest-kernopt")


def digest(*parts: object) -> str:
    """Return a short hash of the parts' reprs."""
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:16]


def entry(kind: str, key: str) -> Path:
    """Return an entry's folder, which may not exist yet, and note that it is used now."""
    path = cache_root() / kind / key
    with contextlib.suppress(OSError):
        os.utime(path)
    return path


def limit_bytes() -> int:
    """Return the size to which the cache is trimmed."""
    text = os.environ.get(LIMIT_VARIABLE)
    return parse_size(text, LIMIT_VARIABLE) if text else DEFAULT_LIMIT_BYTES


def parse_size(text: str, name: str) -> int:
    """Return the bytes in a size such as 500M. `name` is the setting that gave it."""
    if (found := _SIZE.fullmatch(text)) is None:
        raise SetupError(f"{name} is {text!r:.60}. Give a size, as in 500M or 20G.")
    return int(float(found[1]) * 1024 ** "BKMGT".index((found[2] or "B").upper()))


def entries() -> list[Entry]:
    """Return the cache's entries. Whatever else lies in its folder is not ours to count."""
    found = []
    for path in (path for kind in KINDS for path in (cache_root() / kind).glob("*")):
        with contextlib.suppress(OSError):  # Another session may be removing it.
            if _ENTRY_NAME.fullmatch(path.name) and path.is_dir() and not path.is_symlink():
                found.append(Entry(path, _size(path), path.stat().st_mtime))
    return found


def to_evict(present: Sequence[Entry], limit: int, now: float) -> list[Entry]:
    """Return the least recently used entries, as many as bring the rest within the limit."""
    excess, chosen = sum(one.nbytes for one in present) - limit, []
    for one in sorted(present, key=lambda one: one.used_at):
        if excess <= 0 or now - one.used_at < _IN_USE_FOR_S:
            break
        chosen.append(one)
        excess -= one.nbytes
    return chosen


def remove(chosen: Iterable[Entry]) -> None:
    for one in chosen:
        with contextlib.suppress(FileNotFoundError):
            # Under its own name, half of an entry could be taken for a whole one.
            removed = one.path.with_suffix(".removed")
            if removed != one.path:
                shutil.rmtree(removed, ignore_errors=True)
                one.path.rename(removed)
            shutil.rmtree(removed)


def trim(limit: int) -> None:
    """Bring the cache within the limit, unless that was done in the last minutes."""
    stamp, now = cache_root() / _TRIMMED, time.time()
    with contextlib.suppress(OSError):  # The cache may be missing, or read-only.
        if not stamp.exists() or abs(now - stamp.stat().st_mtime) > _TRIMS_EVERY_S:
            stamp.touch()
            remove(to_evict(entries(), limit, now))


def _size(folder: Path) -> int:
    walk = os.walk(folder)
    return sum(Path(parent, name).lstat().st_size for parent, _, names in walk for name in names)
