"""Telling whether tensors fit in memory, and refusing those that cannot before the system does."""

import contextlib
import gc
import math
import re
import resource
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from pytest_kernopt.core.errors import NeedsGpu, TooLarge
from pytest_kernopt.core.records import Device

# A check keeps the inputs as they were made, the candidate's copy and the reference's.
COPIES = 3
# Up to here nothing is looked up, and a CPU gets through a benchmark shape in good time.
_SMALL_BYTES = 64 << 20
# A CUDA context and torch's GPU code take about this much.
_CONTEXT_BYTES = 1 << 30
_WORTH_COLLECTING_BYTES = 4 << 30
_MORE_THAN_ANY_GPU_BYTES = 1 << 40
_NO_MEMORY = re.compile("can't allocate memory|size calculation overflowed")
_REMEDY = "Use a smaller one, or a machine with more free memory."
# These hold a container's limit and its use, under cgroup 2 and cgroup 1.
_CONTAINER_FILES = (
    ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory.stat"),
    ("/sys/fs/cgroup/memory/memory.limit_in_bytes", "/sys/fs/cgroup/memory/memory.stat"),
)

_BY_SIZE = {torch.empty, torch.zeros, torch.ones, torch.rand, torch.randn, torch.full}
_OF_INTEGERS = {torch.randint, torch.randperm, torch.arange}


class SizeLimit(TorchFunctionMode):
    """A mode that raises for a new tensor that is too large, before it is allocated.

    A shape that `is_for_gpu` is skipped where there is none, unless it is small. `before_large`
    gets the size of each tensor for the GPU that is not.
    """

    def __init__(
        self, device: Device, before_large: Callable[[int], None], is_for_gpu: bool = False
    ) -> None:
        super().__init__()
        self._before_large = before_large
        self._device = device
        self._is_for_gpu = is_for_gpu

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if func in _BY_SIZE or func in _OF_INTEGERS:
            default = torch.int64 if func in _OF_INTEGERS else torch.get_default_dtype()
            nbytes = _elements(func, args, kwargs) * (kwargs.get("dtype") or default).itemsize
            if nbytes > _SMALL_BYTES:
                device = torch.device(kwargs.get("device") or torch.get_default_device())
                # It may be a temporary, so only the one copy that is made of it is certain.
                self._admit(nbytes, device.type, copies=2)
        return func(*args, **kwargs)

    def admit_copies(self, tensors: Iterable[torch.Tensor]) -> None:
        """Raise unless there is room for the copies that a check makes of these inputs."""
        # A subclass that wraps other tensors has no storage to ask about.
        plain = (tensor for tensor in tensors if type(tensor) is torch.Tensor)
        storages = {tensor.untyped_storage() for tensor in plain if tensor.layout == torch.strided}
        for kind in {storage.device.type for storage in storages}:
            nbytes = sum(storage.nbytes() for storage in storages if storage.device.type == kind)
            self._admit(nbytes, kind, COPIES - 1)

    def _admit(self, nbytes: int, kind: str, copies: int) -> None:
        if nbytes <= _SMALL_BYTES or kind not in ("cpu", "cuda"):
            return
        if self._device.kind == "cpu":
            kind = "cpu"
            if self._is_for_gpu and nbytes < _MORE_THAN_ANY_GPU_BYTES:
                raise NeedsGpu(f"a shape for a GPU, with over {_SMALL_BYTES >> 20} MiB of inputs")
        if kind == "cuda":
            self._before_large(nbytes)
        check_room(nbytes, kind, copies)


def free_garbage(kind: str) -> None:
    """Collect earlier tests' tensors if they take much room. The collector cannot tell that."""
    if kind == "cuda" and torch.cuda.memory_allocated() > _WORTH_COLLECTING_BYTES:
        gc.collect()


def has_room(nbytes: int, kind: str) -> bool:
    """Return whether this many bytes are free on a device of this kind."""
    return nbytes <= _SMALL_BYTES or nbytes <= _free_bytes(kind)


def room_for_processes(kind: str) -> int:
    """Return how many more processes fit, if each comes to take as much memory as this one has."""
    host_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    room = _free_bytes("cpu") / host_bytes
    if kind == "cuda":
        needed = torch.cuda.max_memory_reserved() + _CONTEXT_BYTES
        room = min(room, _free_bytes(kind) / needed - 1)  # This one will want its share again.
    return int(max(0, min(room, sys.maxsize)))


def check_room(nbytes: int, kind: str, copies: int = COPIES) -> None:
    """Raise TooLarge unless the copies of inputs of this size fit on a device of this kind."""
    if nbytes * copies <= _free_bytes(kind):
        return
    gc.collect()  # Earlier cases' tensors may be waiting for it.
    if nbytes * copies > (free := _free_bytes(kind)):
        raise TooLarge(
            f"the shape does not fit in memory: its inputs take at least {_gib(nbytes)}, a check "
            f"keeps {COPIES} copies of them, and "
            f"{'the GPU' if kind == 'cuda' else 'the host'} has {_gib(free)} free. {_REMEDY}"
        )


def check_plausible(nbytes: int) -> None:
    """Raise TooLarge for inputs that no GPU could hold. It serves a machine that has none."""
    if nbytes >= _MORE_THAN_ANY_GPU_BYTES:
        raise TooLarge(
            f"the shape does not fit in memory: its inputs take {_gib(nbytes)}, "
            f"which no GPU has. {_REMEDY}"
        )


@contextlib.contextmanager
def shortage_as_too_large(doing: str) -> Iterator[None]:
    """Turn running out of memory in the block into TooLarge, which says what it was `doing`."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        is_shortage = isinstance(error, (MemoryError, torch.OutOfMemoryError))
        if not is_shortage and not _NO_MEMORY.search(str(error)):
            raise
        raise TooLarge(
            f"the shape does not fit in memory, which ran out in {doing}. {_REMEDY}"
        ) from None


def _elements(func: object, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> int:
    """Return how many elements a call of a factory function makes, or 0 if that is not plain."""
    sequences = (argument for argument in args if isinstance(argument, (tuple, list)))
    sizes = kwargs.get("size") or next(sequences, args)
    if not sizes or not all(isinstance(size, int) for size in sizes):
        return 0
    if func is torch.arange:
        start, end, step = (0, sizes[0], 1) if len(sizes) == 1 else (*sizes, 1)[:3]
        return int((end - start) // (kwargs.get("step", step) or 1))
    return int(math.prod(sizes))


def _free_bytes(kind: str) -> float:
    if kind == "cuda":
        cached = torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
        # Where the GPU shares the host's memory, CUDA counts the page cache as used.
        is_shared = torch.cuda.get_device_properties(torch.cuda.current_device()).is_integrated
        return cached + (_free_bytes("cpu") if is_shared else torch.cuda.mem_get_info()[0])
    available = _number_in("/proc/meminfo", r"MemAvailable:\s*(\d+)") * 1024
    for limit, statistics in _CONTAINER_FILES:
        used = _number_in(statistics, r"(?m)^(?:anon|total_rss) (\d+)")
        available = min(available, _number_in(limit, r"(\d+)") - (used if used < math.inf else 0))
    return available


def _number_in(path: str, pattern: str) -> float:
    with contextlib.suppress(OSError):
        if found := re.search(pattern, Path(path).read_text()):
            return int(found[1])
    return math.inf


def _gib(nbytes: float) -> str:
    return f"{nbytes / 2**30:,.1f} GiB" if nbytes < 2**90 else "more bytes than can be addressed"


def is_plain(value: Any) -> bool:
    """Return whether this is a tensor whose storage, offset and strides tell all its values."""
    return (
        type(value) in (torch.Tensor, torch.nn.Parameter)
        and value.layout == torch.strided
        and not (value.is_quantized or value.is_nested or value.is_meta)
        and not (value.is_conj() or value.is_neg())
    )
