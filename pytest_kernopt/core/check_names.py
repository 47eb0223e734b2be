"""The checks by name, and which of them are on. docs/checks.md describes each."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, get_args

from pytest_kernopt.core.errors import SetupError

DefaultCheck = Literal[
    "bounds",
    "poison",
    "inputs",
    "outputs",
    "state",
    "timed",
    "streams",
    "threads",
    "tampering",
    "floor",
    "tolerance",
    "flags",
    "decoys",
]
RequestedCheck = Literal["configs", "strided", "offset", "huge-stride", "ragged"]
Check = DefaultCheck | RequestedCheck
Names = str | Iterable[str]

BY_DEFAULT: tuple[str, ...] = get_args(DefaultCheck)
ON_REQUEST: tuple[str, ...] = get_args(RequestedCheck)


@dataclass(frozen=True)
class Checks:
    """What was switched on and off by name. Off wins."""

    on: frozenset[str] = frozenset()
    off: frozenset[str] = frozenset()

    def __contains__(self, check: Check) -> bool:
        return check not in self.off and (check in BY_DEFAULT or check in self.on)

    def switched(self, on: Names = (), off: Names = ()) -> Checks:
        added, removed = _parse(on), _parse(off)
        return Checks(self.on | added, self.off - added | removed)


def _parse(names: Names) -> frozenset[str]:
    words = names.replace(",", " ").split() if isinstance(names, str) else list(names)
    for word in words:
        if word != "all" and word not in (*BY_DEFAULT, *ON_REQUEST):
            raise SetupError(
                f"there is no check named {word!r:.60}. On by default: {', '.join(BY_DEFAULT)}. "
                f"On request: {', '.join(ON_REQUEST)}."
            )
    return frozenset((*BY_DEFAULT, *ON_REQUEST) if "all" in words else words)
