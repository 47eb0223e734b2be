"""Memory with canaries on both sides of each tensor, or a guard page on one."""

from __future__ import annotations

import functools
import itertools
import weakref
from collections import deque
from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal

import torch

from pytest_kernopt.backends.nvidia import pages
from pytest_kernopt.core.errors import SetupError
from pytest_kernopt.harness.check import Violation
from pytest_kernopt.harness.tensors.bits import bytes_of

__tracebackhide__ = True

Side = Literal["end", "start"]

MASK_IT = (
    "mask every load and store, or test the index, against the tensor's size; "
    "then look at the grid, the strides, and offsets that overflow 32 bits"
)
_MARGIN_BYTES = 64 << 10
# Each is a NaN in every float type. They differ, or a copy from margin to margin would not show.
_CANARIES = range(0xFFF1 - 0x10000, 0xFFFF - 0x10000)
_BLOCKS_REMEMBERED = 256


@dataclass(frozen=True)
class Guard:
    """The tensors whose `side` is to touch an unmapped page."""

    names: Collection[str]
    side: Side


@dataclass(frozen=True)
class Block:
    name: str
    memory: weakref.ref[torch.UntypedStorage]
    address: int
    start: int
    nbytes: int
    canary: int

    def margins(self, memory: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        end = self.start + self.nbytes
        before = memory[max(0, self.start - _MARGIN_BYTES) : self.start]
        return before, memory[end : end + _MARGIN_BYTES]

    def canaries(self, before: torch.Tensor, after: torch.Tensor) -> tuple[torch.Tensor, ...]:
        pattern, phase = _pattern(self.canary, before.device), self.nbytes % 2
        return pattern[: len(before)], pattern[phase : phase + len(after)]


class Arena:
    """It watches a block for as long as anything uses it, so a kept workspace too."""

    def __init__(self) -> None:
        self.why_no_guards: str | None = None
        self._blocks: deque[Block] = deque(maxlen=_BLOCKS_REMEMBERED)
        self._held: list[torch.Tensor] = []
        self._canaries = itertools.cycle(_CANARIES)

    def allocate(
        self, name: str, nbytes: int, device: torch.device, guard: Guard | None = None
    ) -> torch.UntypedStorage:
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
        live = (each for each in self._blocks if each.memory() is not None)
        return next((each.name for each in live if each.address == address), None)

    def inspect(self) -> None:
        """Raise if a canary was overwritten. The device must be idle."""
        live = [(each, memory) for each in self._blocks if (memory := each.memory()) is not None]
        self._blocks.clear()
        damage = []
        for block, memory in live:
            if found := _damage(block, bytes_of(memory)):
                damage.append(found)
            else:
                self._blocks.append(block)
        if damage:
            raise Violation("bounds", "\n".join(damage), MASK_IT)

    def let_go(self) -> None:
        """Of the blocks that were kept only to be inspected."""
        self._held.clear()

    def _guarded(self, nbytes: int) -> torch.Tensor | None:
        for is_last_try in (False, True):
            try:
                return pages.between_guards(nbytes)
            except SetupError as error:
                if is_last_try:
                    self.why_no_guards = str(error).partition(" (error")[0]
                else:
                    torch.cuda.empty_cache()
        return None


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
    """That of the GPU's widest load, which an honest kernel may count on."""
    return 32 if torch.cuda.get_device_capability() >= (10, 0) else 16
