"""Candidates that build through torch.utils.cpp_extension, and every use of its private API."""

from __future__ import annotations

import contextlib
import importlib
import inspect
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from filelock import FileLock

from pytest_kernopt.backends.patching import wrap
from pytest_kernopt.core import cache
from pytest_kernopt.core.errors import BuildFailed, NeedsGpu
from pytest_kernopt.core.records import Device

__tracebackhide__ = True

_FOLDER_VARIABLE = "TORCH_EXTENSIONS_DIR"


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
