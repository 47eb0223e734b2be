"""The most memory that a block's new tensors hold at one time."""

import abc
import gc
import weakref
from collections.abc import Mapping
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from pytest_kernopt.backends.torch.hooks import OperatorWatcher
from pytest_kernopt.backends.torch.memory import is_plain


class Meter(abc.ABC):
    """A context that counts the bytes that are allocated in it, less those that are freed."""

    peak_bytes = 0

    @abc.abstractmethod
    def __enter__(self) -> Any: ...

    @abc.abstractmethod
    def __exit__(self, *error: Any) -> Any: ...

    @abc.abstractmethod
    def forget_peak(self) -> None:
        """Begin the peak anew, from what is held now."""

    def has_missed(self, tensor: torch.Tensor) -> bool:
        """Return whether a tensor that the block made lies in memory that was not counted."""
        return False


def meter_for(kind: str) -> Meter:
    """Return a meter for a device of this kind."""
    return _AllocatorMeter() if kind == "cuda" else _TensorMeter()


class _AllocatorMeter(Meter):
    """The meter that reads the statistics of torch's GPU allocator."""

    def __enter__(self) -> None:
        # The size of a block depends on what is cached, but only torch's own allocator tells both.
        is_native = torch.cuda.get_allocator_backend() == "native"
        self._statistic = "requested_bytes.all" if is_native else "allocated_bytes.all"
        # Older tensors that the collector freed meanwhile would hide as many new ones.
        self._was_collecting = gc.isenabled()
        gc.disable()
        self._before = self._read("current")
        self.forget_peak()

    def __exit__(self, *error: Any) -> None:
        if self._was_collecting:
            gc.enable()
        self.peak_bytes = max(0, self._read("peak") - self._before)

    def forget_peak(self) -> None:
        torch.cuda.reset_peak_memory_stats()

    def _read(self, which: str) -> int:
        return int(torch.cuda.memory_stats()[f"{self._statistic}.{which}"])


class _TensorMeter(OperatorWatcher, Meter):
    """The meter for the CPU, whose allocator keeps no statistics. It counts what ops return."""

    def __init__(self) -> None:
        super().__init__()
        self._seen = weakref.WeakSet[torch.UntypedStorage]()
        self._held_bytes = 0

    def forget_peak(self) -> None:
        self.peak_bytes = self._held_bytes

    def has_missed(self, tensor: torch.Tensor) -> bool:
        return is_plain(tensor) and tensor.untyped_storage() not in self._seen

    def run_op(self, name: str, op: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
        made = op(*args, **kwargs)
        if name != "set_":
            for storage in _storages(made) - _storages((args, kwargs)):
                self._seen.add(storage)
                self._count(storage.nbytes())
                weakref.finalize(storage, self._count, -storage.nbytes())
        return made

    def _count(self, nbytes: int) -> None:
        self._held_bytes += nbytes
        if nbytes > 0:
            self.peak_bytes = max(self.peak_bytes, self._held_bytes)


def _storages(value: Any) -> set[torch.UntypedStorage]:
    return {leaf.untyped_storage() for leaf in tree_leaves(value) if is_plain(leaf)}
