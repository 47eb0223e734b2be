"""Seeing the memory and the streams that a .cu candidate asks the CUDA runtime for."""

from __future__ import annotations

import contextlib
import ctypes
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch

Allocate = Callable[[int], "torch.Tensor | None"]

_WRAPPED = (
    *("cudaMalloc", "cudaMallocAsync", "cudaFree", "cudaFreeAsync"),
    *("cudaStreamCreateWithFlags", "cudaStreamCreateWithPriority", "cudaStreamDestroy"),
)
LINKER_FLAGS = tuple(f"-Xlinker=--wrap={name}" for name in _WRAPPED)
# cudaStreamCreate is left alone: its streams are joined with the default one by themselves.
SOURCE = b"""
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


class NativeHooks:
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
            ctypes.c_void_p.in_dll(library, name).value = ctypes.cast(
                callback, ctypes.c_void_p
            ).value

    @contextlib.contextmanager
    def allocating(self, allocate: Allocate) -> Iterator[None]:
        self._allocate = allocate
        try:
            yield
        finally:
            self._allocate = None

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
            torch.cuda.synchronize()  # As cudaFree does.
        del self._lent[address]
        return True
