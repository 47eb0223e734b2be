"""Candidates that build through torch.utils.cpp_extension, and every use of its private API.

The streams that have been made in this process, as far as they can be known.
"""

from __future__ import annotations

import contextlib
import importlib
import inspect
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock

from pytest_kernopt.backends.patching import wrap
from pytest_kernopt.core import cache
from pytest_kernopt.core.errors import BuildFailed, NeedsGpu
from pytest_kernopt.core.records import Device

__tracebackhide__ = True

_FOLDER_VARIABLE = "TORCH_EXTENSIONS_DIR"

# Streams share a few hardware queues, so holding many would hold the caller's too.
_MOST_RECENT = 4


class Extensions:
    def __init__(
        self, device: Device, building: Callable[[], contextlib.AbstractContextManager[object]]
    ) -> None:
        self._device = device
        self._building = building
        self._user_chose_folder = _FOLDER_VARIABLE in os.environ
        self._installed = False

    def prepare_for(self, candidate: Path) -> None:
        """Give it a folder of its own, as torch would mix up two extensions of one name."""
        if not self._user_chose_folder:
            key = cache.digest(candidate, self._device.torch_version, sys.version)
            os.environ[_FOLDER_VARIABLE] = str(cache.cache_root() / "extensions" / key)
        if not self._installed:  # Only now, as the import is slow.
            self._installed = True
            wrap(
                importlib.import_module("torch.utils.cpp_extension"), "_jit_compile", self._compile
            )

    def _compile(self, jit_compile: Any, /, *args: Any, **kwargs: Any) -> Any:
        given = inspect.signature(jit_compile).bind(*args, **kwargs).arguments
        has_cuda = given["with_cuda"] or any(str(each).endswith(".cu") for each in given["sources"])
        if has_cuda and self._device.kind != "cuda":
            raise NeedsGpu(f"the CUDA extension {given['name']} is built only where there is a GPU")
        folder = Path(given["build_directory"])
        # torch's lock is a plain file, which a killed build leaves for later ones to wait on.
        with self._building(), FileLock(folder / "kernopt.lock"):
            (folder / "lock").unlink(missing_ok=True)
            try:
                return jit_compile(*args, **kwargs)
            except RuntimeError as error:
                if str(error).startswith("Error building extension"):
                    raise BuildFailed(str(error)) from None
                raise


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
