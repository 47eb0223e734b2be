"""Standing in front of another package's function."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

__tracebackhide__ = True


def wrap(owner: object, name: str, around: Callable[..., Any]) -> None:
    """`around` gets the original, then the call's arguments. A name that is gone is left so."""
    original = getattr(owner, name, None)
    if original is None:
        return

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return around(original, *args, **kwargs)

    setattr(owner, name, wrapper)
