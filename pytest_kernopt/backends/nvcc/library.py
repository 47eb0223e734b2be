"""Calling a built `solve` from Python, and seeing the memory and streams that it asks CUDA for."""

from __future__ import annotations

import contextlib
import ctypes
import re
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from pytest_kernopt.backends.nvcc.signature import STREAM, Parameter
from pytest_kernopt.backends.nvidia import driver
from pytest_kernopt.backends.patching import assigned
from pytest_kernopt.core.errors import BuildFailed, CandidateError, SetupError

if TYPE_CHECKING:
    import torch


Allocate = Callable[[int], "torch.Tensor | None"]

# cudaStreamCreate is left alone: its streams are joined with the default one by themselves.
HOOKS_SOURCE = b"""
extern "C" {
void* (*kernopt_allocate)(size_t);
int (*kernopt_release)(void*);
void (*kernopt_note_stream)(void*, int);
cudaError_t __real_cudaMalloc(void**, size_t);
cudaError_t __real_cudaMallocAsync(void**, size_t, cudaStream_t);
cudaError_t __real_cudaFree(void*);
cudaError_t __real_cudaFreeAsync(void*, cudaStream_t);
cudaError_t __real_cudaStreamCreateWithFlags(cudaStream_t*, unsigned);
cudaError_t __real_cudaStreamCreateWithPriority(cudaStream_t*, unsigned, int);
cudaError_t __real_cudaStreamDestroy(cudaStream_t);

cudaError_t __wrap_cudaMalloc(void** _to, size_t _size) {
  if (kernopt_allocate && (*_to = kernopt_allocate(_size))) return cudaSuccess;
  return __real_cudaMalloc(_to, _size);
}
cudaError_t __wrap_cudaMallocAsync(void** _to, size_t _size, cudaStream_t _on) {
  cudaStreamCaptureStatus _status;
  bool _is_ours = kernopt_allocate && !cudaStreamIsCapturing(_on, &_status) && !_status;
  if (_is_ours && (*_to = kernopt_allocate(_size))) return cudaSuccess;
  return __real_cudaMallocAsync(_to, _size, _on);
}
cudaError_t __wrap_cudaFree(void* _at) {
  return kernopt_release && kernopt_release(_at) ? cudaSuccess : __real_cudaFree(_at);
}
cudaError_t __wrap_cudaFreeAsync(void* _at, cudaStream_t _on) {
  return kernopt_release && kernopt_release(_at) ? cudaSuccess : __real_cudaFreeAsync(_at, _on);
}
static cudaError_t kernopt_made(cudaError_t _error, cudaStream_t* _stream) {
  if (!_error && kernopt_note_stream) kernopt_note_stream(*_stream, 1);
  return _error;
}
cudaError_t __wrap_cudaStreamCreateWithFlags(cudaStream_t* _to, unsigned _flags) {
  return kernopt_made(__real_cudaStreamCreateWithFlags(_to, _flags), _to);
}
cudaError_t __wrap_cudaStreamCreateWithPriority(cudaStream_t* _to, unsigned _flags, int _rank) {
  return kernopt_made(__real_cudaStreamCreateWithPriority(_to, _flags, _rank), _to);
}
cudaError_t __wrap_cudaStreamDestroy(cudaStream_t _stream) {
  if (kernopt_note_stream) kernopt_note_stream(_stream, 0);
  return __real_cudaStreamDestroy(_stream);
}
}
"""
_WRAPPED = re.findall(r"__wrap_(\w+)", HOOKS_SOURCE.decode())
LINKER_FLAGS = tuple(f"-Xlinker=--wrap={name}" for name in _WRAPPED)

_SCALAR_TYPES = {"float32": ctypes.c_float, "float64": ctypes.c_double}
# The toolchain or the machine is behind these CUDA errors, so each has a remedy.
_MACHINE_ERRORS = {
    35: "Upgrade the driver, or name an older toolkit with --nvcc-bin.",
    209: "Leave out --arch.",
    222: "Leave out --arch, upgrade the driver, or name an older toolkit with --nvcc-bin.",
}


class NativeHooks:
    """The callbacks of `HOOKS_SOURCE`, which serve a library's cudaMalloc and see its streams."""

    def __init__(self, note_stream: Callable[[int, bool], None]) -> None:
        self._allocate: Allocate | None = None
        self._lent: dict[int, torch.Tensor] = {}
        address, integer = ctypes.c_void_p, ctypes.c_int
        self._callbacks = {
            "kernopt_allocate": ctypes.CFUNCTYPE(address, ctypes.c_size_t)(self._lend),
            "kernopt_release": ctypes.CFUNCTYPE(integer, address)(self._take_back),
            "kernopt_note_stream": ctypes.CFUNCTYPE(None, address, integer)(note_stream),
        }

    def attach(self, library: ctypes.CDLL) -> None:
        for name, callback in self._callbacks.items():
            pointer = ctypes.c_void_p.in_dll(library, name)
            pointer.value = ctypes.cast(callback, ctypes.c_void_p).value

    def allocating(self, allocate: Allocate) -> contextlib.AbstractContextManager[None]:
        """Serve cudaMalloc from `allocate` in a block. Where that returns None, CUDA serves it."""
        return assigned(self, "_allocate", allocate)

    # An error cannot cross the C code. cudaMalloc, or the next wait for the device, meets it too.
    def _lend(self, nbytes: int) -> int | None:
        with contextlib.suppress(RuntimeError):
            if self._allocate and (memory := self._allocate(nbytes)) is not None:
                self._lent[memory.data_ptr()] = memory
                return memory.data_ptr()
        return None

    def _take_back(self, address: int | None) -> bool:
        if address not in self._lent:
            return False
        import torch

        with contextlib.suppress(RuntimeError):
            torch.cuda.synchronize()  # cudaFree waits too.
        del self._lent[address]
        return True


class Solve:
    """A library's `solve`, as a Python function of tensors and numbers."""

    def __init__(
        self, file: str, library: str, parameters: Sequence[Parameter], hooks: NativeHooks
    ) -> None:
        self._file = file
        self._parameters = parameters
        self._names = [parameter.name for parameter in parameters if parameter.dtype != STREAM]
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
        arguments = (_argument(parameter, values) for parameter in self._parameters)
        self._library.solve(*arguments)
        if code := self._library.kernopt_take_error():
            cause = f"{self._library.kernopt_error_text(code).decode()} (CUDA error {code})"
            if code in _MACHINE_ERRORS:
                raise SetupError(f"{self._file} cannot run here: {cause}. {_MACHINE_ERRORS[code]}")
            raise CandidateError(
                f"{self._file}: a launch or a CUDA call in solve failed: {cause}. If it was a "
                "launch, look at its grid, its threads, its registers and its shared memory."
            )


def check_links(file: str, library: str) -> None:
    """Raise if a library has undefined symbols, on a machine with no GPU.

    What is missing of the driver, or of the toolkit's libraries, is not the candidate's fault.
    """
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


def _argument(parameter: Parameter, values: dict[str, Any]) -> Any:
    import torch  # The controller imports this module, and must not import torch.

    if parameter.dtype == STREAM:
        return torch.cuda.current_stream().cuda_stream
    value = values[parameter.name]
    if parameter.is_scalar:
        return value
    if not isinstance(value, torch.Tensor) or not value.is_cuda:
        raise SetupError(f"solve needs a tensor on the GPU for {parameter.name}.")
    return value.data_ptr()
