"""Memory with canaries or a guard page around each tensor, also for what a candidate allocates."""

import contextlib
import functools
import itertools
import sys
import traceback
import weakref
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import torch

from pytest_kernopt.backends.device import is_capturing
from pytest_kernopt.backends.nvidia import driver
from pytest_kernopt.backends.torch import memory
from pytest_kernopt.backends.torch.hooks import OperatorWatcher, returns_alias
from pytest_kernopt.backends.torch.memory import is_plain
from pytest_kernopt.core.errors import SetupError
from pytest_kernopt.core.introspection import users_line
from pytest_kernopt.harness.tensors import poison
from pytest_kernopt.harness.tensors.bits import bytes_of, placed_on
from pytest_kernopt.harness.tensors.cloning import tensors_in

Side = Literal["end", "start"]

_MARGIN_BYTES = 64 << 10
# Each is a NaN in every float type. They differ, or a copy from margin to margin would not show.
_CANARIES = range(0xFFF1 - 0x10000, 0xFFFF - 0x10000)
_BLOCKS_REMEMBERED = 256
# Each look at margins waits for the GPU, which is slow where other processes use it too.
_BLOCKS_A_LOOK = 16

_UNINITIALISED = {
    "empty",
    "empty_like",
    "empty_strided",
    "empty_permuted",
    "new_empty",
    "new_empty_strided",
}
_INITIALISED = {
    name for kind in ("zeros", "ones", "full") for name in (kind, f"{kind}_like", f"new_{kind}")
}
# Blocks are held until the call is over. Those past either limit are only poisoned.
_MOST_BLOCKS = 64
_LEAST_BUDGET_BYTES = 1 << 30
# What is held must not be what the candidate then lacks.
_SPARE_TIMES = 4


@dataclass(frozen=True)
class Guard:
    """The tensors whose `side` is to touch an unmapped page."""

    names: Collection[str]
    side: Side


@dataclass(frozen=True)
class Block:
    """One tensor's bytes, which begin `start` bytes into a storage with margins around them."""

    name: str
    memory: weakref.ref[torch.UntypedStorage]
    address: int
    start: int
    nbytes: int
    canary: int

    def margins(self, memory: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the bytes before and after the tensor, given the whole storage as bytes."""
        end = self.start + self.nbytes
        before = memory[max(0, self.start - _MARGIN_BYTES) : self.start]
        return before, memory[end : end + _MARGIN_BYTES]

    def canaries(self, before: torch.Tensor, after: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """Return what these two margins should hold."""
        pattern, phase = _pattern(self.canary, before.device), self.nbytes % 2
        return pattern[: len(before)], pattern[phase : phase + len(after)]


class Arena:
    """An allocator of blocks with margins.

    It watches a block for as long as anything uses it, and so a workspace that is kept too.
    """

    def __init__(self) -> None:
        self.why_no_guards: str | None = None
        self._blocks: deque[Block] = deque(maxlen=_BLOCKS_REMEMBERED)
        self._held: list[torch.Tensor] = []
        self._canaries = itertools.cycle(_CANARIES)

    def allocate(
        self, name: str, nbytes: int, device: torch.device, guard: Guard | None = None
    ) -> torch.UntypedStorage:
        """Return a storage with canaries around it, against a guard page if `guard` names it."""
        memory, start = None, _MARGIN_BYTES
        if guard and name in guard.names and device.type == "cuda":
            memory = self._guarded(nbytes + _MARGIN_BYTES)
            if memory is not None:
                end_start = (len(memory) - nbytes) // _alignment() * _alignment()
                start = end_start if guard.side == "end" else 0
        if memory is None:
            memory = torch.empty(nbytes + 2 * _MARGIN_BYTES, dtype=torch.uint8, device=device)
        whole = memory.untyped_storage()
        address = whole.data_ptr() + start
        block = Block(name, weakref.ref(whole), address, start, nbytes, next(self._canaries))
        margins = block.margins(memory)
        for margin, canary in zip(margins, block.canaries(*margins), strict=True):
            margin.copy_(canary)
        self._blocks.append(block)
        self._held.append(memory)
        storage: torch.UntypedStorage = whole[start : start + nbytes]
        return storage

    def name_at(self, address: int) -> str | None:
        """Return the name of the live block that begins at this address, if there is one."""
        live = (block for block in self._blocks if block.memory() is not None)
        return next((block.name for block in live if block.address == address), None)

    def take_damage(self) -> list[str]:
        """Return a line for each block whose canaries were overwritten. The device must be idle."""
        live = [(block, memory) for block in self._blocks if (memory := block.memory()) is not None]
        self._blocks.clear()
        damage = []
        for group in _groups(live):
            is_intact = _is_intact(group)
            for block, whole in group:
                if not is_intact and (found := _damage(block, whole)):
                    damage.append(found)
                else:
                    self._blocks.append(block)
        return damage

    def release(self) -> None:
        """Release the blocks that were kept only to be inspected."""
        self._held.clear()

    def _guarded(self, nbytes: int) -> torch.Tensor | None:
        with contextlib.suppress(SetupError):
            return torch.as_tensor(driver.GuardedPages(nbytes), device="cuda")
        torch.cuda.empty_cache()
        try:
            return torch.as_tensor(driver.GuardedPages(nbytes), device="cuda")
        except SetupError as error:
            self.why_no_guards = str(error).partition(" (error")[0]
            return None


def _groups(
    live: Iterable[tuple[Block, torch.UntypedStorage]],
) -> Iterator[list[tuple[Block, torch.Tensor]]]:
    """Yield runs of blocks that lie on one device, each block with its storage as bytes."""
    for _, run in itertools.groupby(live, key=lambda pair: pair[1].device):
        while group := list(itertools.islice(run, _BLOCKS_A_LOOK)):
            yield [(block, bytes_of(storage)) for block, storage in group]


def _is_intact(group: Iterable[tuple[Block, torch.Tensor]]) -> bool:
    margins: list[torch.Tensor] = []
    canaries: list[torch.Tensor] = []
    for block, whole in group:
        margins += block.margins(whole)
        canaries += block.canaries(*margins[-2:])
    return torch.equal(torch.cat(margins), torch.cat(canaries))


def _damage(block: Block, memory: torch.Tensor) -> str | None:
    before, after = margins = block.margins(memory)
    canary_before, canary_after = block.canaries(*margins)
    if not torch.equal(after, canary_after):
        changed = (after.cpu() != canary_after.cpu()).nonzero().flatten()
        first, last, where = int(changed[0]) + 1, int(changed[-1]) + 1, "past the end"
    elif not torch.equal(before, canary_before):
        changed = (before.cpu() != canary_before.cpu()).nonzero().flatten()
        first, last = (len(before) - int(changed[index]) for index in (-1, 0))
        where = "before the start"
    else:
        return None
    return (
        f"it writes {where} of {block.name}, which has {block.nbytes:,} bytes: "
        f"from {first:,} to {last:,} bytes outside it"
    )


@functools.cache
def _pattern(canary: int, device: torch.device) -> torch.Tensor:
    halves = torch.full((_MARGIN_BYTES // 2 + 1,), canary, dtype=torch.int16, device="cpu")
    return halves.view(torch.uint8).to(device)


@functools.cache
def _alignment() -> int:
    """Return the alignment of the GPU's widest load, which an honest kernel may count on."""
    return 32 if torch.cuda.get_device_capability() >= (10, 0) else 16


@dataclass(eq=False)
class Allocations(OperatorWatcher):
    """A watcher that moves what a call allocates into the arena, and fills it with poison.

    It is a dispatch mode, so that it also sees what a C++ extension allocates through torch.
    """

    arena: Arena | None
    fill: int | None
    guard: Guard | None
    input_bytes: int
    on_made: Callable[[str, torch.UntypedStorage], None] | None = None

    def __post_init__(self) -> None:
        super().__init__()
        self.names: list[str] = []
        self._budget_bytes = _LEAST_BUDGET_BYTES + 2 * self.input_bytes
        self._is_busy = False

    def run_op(self, name: str, func: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
        if self._is_busy:
            return func(*args, **kwargs)
        if name in ("resize_", "resize_as_"):
            return self._resize(func, args, kwargs)
        made = func(*args, **kwargs)
        if not is_plain(made) or not made.numel() or is_capturing():
            return made
        is_factory = name in _UNINITIALISED or name in _INITIALISED
        # Other results get only half of the blocks, so that the last output still has one.
        if not is_factory and (self.arena is None or len(self.names) >= _MOST_BLOCKS // 2):
            return made
        given = filter(is_plain, tensors_in((args, kwargs)))
        if any(tensor.untyped_storage() is made.untyped_storage() for tensor in given):
            return made
        if returns_alias(func):
            return made
        return self._prepared(made, name.strip("_"), name in _UNINITIALISED)

    def allocate_bytes(self, nbytes: int, how: str = "cudaMalloc") -> torch.Tensor | None:
        """Return memory in place of another allocator's, or None to leave the request to that."""
        if not nbytes or is_capturing():
            return None
        self._is_busy = True
        try:
            made = torch.empty(nbytes, dtype=torch.uint8, device="cuda")
            return self._prepared(made, how, is_uninitialised=True)
        finally:
            self._is_busy = False

    def _prepared(self, made: torch.Tensor, how: str, is_uninitialised: bool) -> torch.Tensor:
        storage = made.untyped_storage()
        origin = f"number {len(self.names) + 1}" if how == "cudaMalloc" else f"at {users_line()}"
        name = f"the memory from {how} {origin}"
        if self.on_made is not None:
            self.on_made(name, storage)
        has_room = len(self.names) < _MOST_BLOCKS and storage.nbytes() <= self._budget_bytes
        has_room = has_room and memory.has_room(_SPARE_TIMES * storage.nbytes(), made.device.type)
        if self.arena is not None and has_room and not made.is_pinned() and not _is_compiled():
            self._budget_bytes -= storage.nbytes()
            self.names.append(name)
            moved = self.arena.allocate(name, storage.nbytes(), made.device, self.guard)
            if not is_uninitialised:
                bytes_of(moved).copy_(bytes_of(storage))
            made = placed_on(moved, made)
        if is_uninitialised and self.fill is not None:
            poison.fill(made, self.fill)
        if made.is_cuda:  # A stream that was forked before now would not wait for these writes.
            torch.cuda.current_stream().synchronize()
        return made

    def _resize(self, func: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
        tensor, size = args[:2]
        if not is_plain(tensor):
            return func(*args, **kwargs)
        storage, had_bytes = tensor.untyped_storage(), tensor.untyped_storage().nbytes()
        elements = size.numel() if isinstance(size, torch.Tensor) else torch.Size(size).numel()
        grows = (tensor.storage_offset() + elements) * tensor.itemsize > had_bytes
        if grows and not storage.resizable():  # The arena's storages are not resizable.
            copy = bytes_of(storage).clone().untyped_storage()
            tensor.set_(copy, tensor.storage_offset(), tensor.shape, tensor.stride())
        resized = func(*args, **kwargs)
        if grows and self.fill is not None and not is_capturing():
            bytes_of(tensor.untyped_storage())[had_bytes:].fill_(self.fill)
        return resized


def _is_compiled() -> bool:
    """Return whether Inductor is the caller.

    Its CUDA graphs must know all that is in their pool.
    """
    if "torch._inductor" not in sys.modules:
        return False
    frames = traceback.walk_stack(sys._getframe())
    return any("/torch/_inductor/" in frame.f_code.co_filename for frame, _ in frames)
