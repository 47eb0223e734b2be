"""Standing in front of another package's function."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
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


@contextlib.contextmanager
def wrapped(owner: object, name: str, around: Callable[..., Any]) -> Iterator[None]:
    """As `wrap`, for the length of a block."""
    original = getattr(owner, name, None)
    wrap(owner, name, around)
    try:
        yield
    finally:
        if original is not None:
            setattr(owner, name, original)
