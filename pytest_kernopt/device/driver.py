"""The few CUDA driver calls that torch does not offer."""

from __future__ import annotations

import contextlib
import ctypes
import functools

from pytest_kernopt.base.errors import SetupError


@functools.cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def is_installed() -> bool:
    """Whether there is an NVIDIA driver. Loading it does not initialise CUDA."""
    try:
        _library()
    except OSError:
        return False
    return True


def start_context() -> None:
    """Create the context that torch will use. A failure is left for torch to find and explain."""
    device, context = ctypes.c_int(), ctypes.c_void_p()
    with contextlib.suppress(OSError, SetupError):
        _call("cuInit", 0)
        _call("cuDeviceGet", ctypes.byref(device), 0)
        _call("cuDevicePrimaryCtxRetain", ctypes.byref(context), device)


def cuda_version() -> str:
    version = ctypes.c_int()
    _call("cuDriverGetVersion", ctypes.byref(version))
    return f"{version.value // 1000}.{version.value % 1000 // 10}"


class PtxModule:
    """PTX kernels with 64-bit parameters, loaded into the current context."""

    def __init__(self, ptx: bytes) -> None:
        self._module = ctypes.c_void_p()
        self._functions: dict[str, ctypes.c_void_p] = {}
        _call("cuModuleLoadData", ctypes.byref(self._module), ptx)

    def launch(self, name: str, blocks: int, threads: int, stream: int, *arguments: int) -> None:
        if name not in self._functions:
            function = ctypes.c_void_p()
            _call("cuModuleGetFunction", ctypes.byref(function), self._module, name.encode())
            self._functions[name] = function
        values = [ctypes.c_uint64(argument) for argument in arguments]
        pointers = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
        geometry = (blocks, 1, 1, threads, 1, 1, 0)
        function = self._functions[name]
        _call("cuLaunchKernel", function, *geometry, ctypes.c_void_p(stream), pointers, None)


def _call(name: str, *arguments: object) -> None:
    status = getattr(_library(), name)(*arguments)
    if status != 0:
        text = ctypes.c_char_p()
        _library().cuGetErrorString(status, ctypes.byref(text))
        raise SetupError(
            f"the CUDA driver failed in {name}: {(text.value or b'').decode()} (error {status}). "
            "Check the driver's installation with nvidia-smi."
        )
