"""The few CUDA driver calls that torch does not offer."""

from __future__ import annotations

import contextlib
import ctypes
import functools

from pytest_kernopt.base.errors import SetupError

_EMPTY_KERNEL = b".version 7.0\n.target sm_70\n.address_size 64\n.visible .entry nothing() {ret;}"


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


def export_symbols() -> None:
    """Let a library that calls the driver, as TMA kernels do, load without -lcuda."""
    ctypes.CDLL("libcuda.so.1", ctypes.RTLD_GLOBAL)


def start_context() -> None:
    """Create the context that torch will use. A failure is left for torch to find and explain."""
    with contextlib.suppress(OSError, SetupError):
        _primary_context()


def launch_nothing() -> None:
    """Run an empty kernel, with no torch."""
    _call("cuCtxSetCurrent", _primary_context())
    PtxModule(_EMPTY_KERNEL).launch("nothing", 1, 1, 0)
    _call("cuCtxSynchronize")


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


def _primary_context() -> ctypes.c_void_p:
    device, context = ctypes.c_int(), ctypes.c_void_p()
    _call("cuInit", 0)
    _call("cuDeviceGet", ctypes.byref(device), 0)
    _call("cuDevicePrimaryCtxRetain", ctypes.byref(context), device)
    return context


def _call(name: str, *arguments: object) -> None:
    status = getattr(_library(), name)(*arguments)
    if status != 0:
        text = ctypes.c_char_p()
        _library().cuGetErrorString(status, ctypes.byref(text))
        raise SetupError(
            f"the CUDA driver failed in {name}: {(text.value or b'').decode()} (error {status}). "
            "Check the driver's installation with nvidia-smi."
        )
