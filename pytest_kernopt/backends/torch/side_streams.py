"""The streams that have been made in this process, as far as they can be known."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

__tracebackhide__ = True

# Streams share a few hardware queues, so holding many would hold the caller's too.
_MOST_RECENT = 4


class SideStreams:
    def __init__(self) -> None:
        self._handles: dict[int, None] = {}
        self._on_new: Callable[[int], None] | None = None

    def install(self) -> None:
        make: Any = torch.cuda.Stream.__new__

        def make_and_note(kind: Any, /, *args: Any, **kwargs: Any) -> Any:
            stream = make(kind, *args, **kwargs)
            if "stream_id" not in kwargs:  # With one, it only stands for an existing stream.
                self.note(stream.cuda_stream, is_alive=True)
            return stream

        torch.cuda.Stream.__new__ = staticmethod(make_and_note)  # type: ignore[assignment,method-assign]

    def note(self, handle: int, is_alive: bool) -> None:
        self._handles.pop(handle, None)
        if is_alive:
            self._handles[handle] = None
            if self._on_new is not None:
                self._on_new(handle)

    @contextlib.contextmanager
    def each(self, action: Callable[[int], None]) -> Iterator[None]:
        """Do this to the latest streams now, and to each that the block makes."""
        for handle in list(self._handles)[-_MOST_RECENT:]:
            action(handle)
        self._on_new = action
        try:
            yield
        finally:
            self._on_new = None
