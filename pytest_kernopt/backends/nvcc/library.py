"""A built solve, as a Python function of tensors and numbers."""

from __future__ import annotations

import ctypes
import re
from collections.abc import Sequence
from typing import Any

import torch

from pytest_kernopt.backends.nvcc.hooks import NativeHooks
from pytest_kernopt.backends.nvcc.signature import STREAM, Parameter
from pytest_kernopt.backends.nvidia import driver
from pytest_kernopt.core.errors import BuildFailed, CandidateError, SetupError

__tracebackhide__ = True

_SCALAR_TYPES = {"float32": ctypes.c_float, "float64": ctypes.c_double}
# The CUDA errors that the toolchain or the machine is behind, and their remedies.
_MACHINE_ERRORS = {
    35: "Upgrade the driver, or name an older toolkit with --nvcc-bin.",
    209: "Leave out --arch.",
    222: "Leave out --arch, upgrade the driver, or name an older toolkit with --nvcc-bin.",
}


class Solve:
    def __init__(
        self, file: str, library: str, parameters: Sequence[Parameter], hooks: NativeHooks
    ) -> None:
        self._file = file
        self._parameters = parameters
        self._names = [each.name for each in parameters if each.dtype != STREAM]
        driver.export_symbols()
        self._library = _load(file, library)
        hooks.attach(self._library)
        self._library.solve.restype = None
        self._library.solve.argtypes = list(map(_c_type, parameters))
        self._library.kernopt_error_text.restype = ctypes.c_char_p

    def __call__(self, /, *args: Any, **kwargs: Any) -> None:
        values = dict(zip(self._names, args, strict=False), **kwargs)
        if len(args) + len(kwargs) != len(self._names) or values.keys() != set(self._names):
            raise SetupError(f"solve takes {', '.join(self._names)}. Pass each of them once.")
        self._library.solve(*(_argument(each, values.get(each.name)) for each in self._parameters))
        if code := self._library.kernopt_take_error():
            said = f"{self._library.kernopt_error_text(code).decode()} (CUDA error {code})"
            if code in _MACHINE_ERRORS:
                raise SetupError(f"{self._file} cannot run here: {said}. {_MACHINE_ERRORS[code]}")
            raise CandidateError(
                f"{self._file}: a launch or a CUDA call in solve failed: {said}. If it was a "
                "launch, look at its grid, its threads, its registers and its shared memory."
            )


def check_links(file: str, library: str) -> None:
    """With no GPU. What is missing of the driver, or of the toolkit's libraries, is no fault."""
    try:
        _load(file, library)
    except BuildFailed as error:
        if re.search(r"undefined symbol: (?!cu[A-Z])", str(error)):
            raise


def _load(file: str, library: str) -> ctypes.CDLL:
    try:
        loaded = ctypes.CDLL(library)
    except OSError as error:
        raise BuildFailed(
            f"{file} was built but does not load: {str(error).removeprefix(f'{library}: ')}. "
            "If it needs a library, name that, as in --kernopt-nvcc-flags=-lcublas."
        ) from None
    if not hasattr(loaded, "solve"):
        raise SetupError(f'{file} does not export solve. Declare it extern "C", and not static.')
    return loaded


def _c_type(parameter: Parameter) -> Any:
    if not parameter.is_scalar:
        return ctypes.c_void_p
    return _SCALAR_TYPES.get(parameter.dtype) or getattr(ctypes, f"c_{parameter.dtype}")


def _argument(parameter: Parameter, value: Any) -> Any:
    if parameter.dtype == STREAM:
        return torch.cuda.current_stream().cuda_stream
    if parameter.is_scalar:
        return value
    if not isinstance(value, torch.Tensor) or not value.is_cuda:
        raise SetupError(f"solve needs a tensor on the GPU for {parameter.name}.")
    return value.data_ptr()
