"""Giving what a candidate allocates poison and margins. The one user of torch's dispatch modes."""

from __future__ import annotations

import sys
import traceback
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from pytest_kernopt.backends.device import is_capturing
from pytest_kernopt.backends.torch import memory
from pytest_kernopt.core.introspection import users_line
from pytest_kernopt.harness.tensors import poison as poisons
from pytest_kernopt.harness.tensors.arena import Arena, Guard
from pytest_kernopt.harness.tensors.bits import bytes_of, is_plain, placed_on
from pytest_kernopt.harness.tensors.cloning import tensors_in

__tracebackhide__ = True

_UNINITIALISED = {
    *("empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided")
}
_INITIALISED = {
    *(name for kind in ("zeros", "ones", "full") for name in (kind, f"{kind}_like", f"new_{kind}")),
}
# Blocks are held until the call is over. Those past either limit are only poisoned.
_MOST_BLOCKS = 64
_LEAST_BUDGET_BYTES = 1 << 30
# What is held must not be what the candidate then lacks.
_SPARE_TIMES = 4


class Allocations(TorchDispatchMode):
    """A dispatch mode, so that it also sees what a C++ extension allocates through torch."""

    supports_higher_order_operators = True

    def __init__(
        self,
        arena: Arena | None,
        poison: int | None,
        guard: Guard | None,
        input_bytes: int,
        on_made: Callable[[str, torch.UntypedStorage], None] | None = None,
    ) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.names: list[str] = []
        self._arena = arena
        self._poison = poison
        self._guard = guard
        self._on_made = on_made
        self._budget_bytes = _LEAST_BUDGET_BYTES + 2 * input_bytes
        self._is_busy = False

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Or torch would import its compiler, which takes seconds."""
        return False

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Or torch.compile would give up, and the checked code would not be the timed code."""
        return True

    def __torch_dispatch__(
        self,
        func: Any,
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if self._is_busy or not isinstance(func, torch._ops.OpOverload):
            return func(*args, **kwargs)
        if func.namespace not in ("aten", "prim", "prims", "profiler"):
            return self._inside_custom_op(func, args, kwargs)
        name = func.overloadpacket.__name__
        if name in ("resize_", "resize_as_"):
            return self._resize(func, args, kwargs)
        made = func(*args, **kwargs)
        if not is_plain(made) or not made.numel() or is_capturing():
            return made
        is_factory = name in _UNINITIALISED or name in _INITIALISED
        # Other results get only half of the blocks, so that the last output still has one.
        if not is_factory and (self._arena is None or len(self.names) >= _MOST_BLOCKS // 2):
            return made
        given = (each for each in tensors_in((args, kwargs)) if is_plain(each))
        if any(each.untyped_storage() is made.untyped_storage() for each in given):
            return made
        if func._schema.returns[0].alias_info is not None:
            return made
        return self._prepared(made, name.strip("_"), name in _UNINITIALISED)

    def allocate_bytes(self, nbytes: int) -> torch.Tensor | None:
        """For cudaMalloc."""
        if not nbytes or is_capturing():
            return None
        self._is_busy = True
        try:
            made = torch.empty(nbytes, dtype=torch.uint8, device="cuda")
            return self._prepared(made, "cudaMalloc", is_uninitialised=True)
        finally:
            self._is_busy = False

    def _prepared(self, made: torch.Tensor, how: str, is_uninitialised: bool) -> torch.Tensor:
        storage = made.untyped_storage()
        origin = f"number {len(self.names) + 1}" if how == "cudaMalloc" else f"at {users_line()}"
        name = f"the memory from {how} {origin}"
        if self._on_made is not None:
            self._on_made(name, storage)
        has_room = len(self.names) < _MOST_BLOCKS and storage.nbytes() <= self._budget_bytes
        has_room = has_room and memory.has_room(_SPARE_TIMES * storage.nbytes(), made.device.type)
        if self._arena is not None and has_room and not made.is_pinned() and not _is_compiled():
            self._budget_bytes -= storage.nbytes()
            self.names.append(name)
            moved = self._arena.allocate(name, storage.nbytes(), made.device, self._guard)
            if not is_uninitialised:
                bytes_of(moved).copy_(bytes_of(storage))
            made = placed_on(moved, made)
        if is_uninitialised and self._poison is not None:
            poisons.fill(made, self._poison)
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
        if grows and not storage.resizable():  # As the arena's are not.
            copy = bytes_of(storage).clone().untyped_storage()
            tensor.set_(copy, tensor.storage_offset(), tensor.shape, tensor.stride())
        resized = func(*args, **kwargs)
        if grows and self._poison is not None and not is_capturing():
            bytes_of(tensor.untyped_storage())[had_bytes:].fill_(self._poison)
        return resized

    def _inside_custom_op(self, func: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
        """torch switches a mode off while it handles an op, which would hide the op's own body."""
        tensors = tensors_in((args, kwargs))
        if not tensors or not all(map(is_plain, tensors)):
            return func(*args, **kwargs)
        keys = torch._C.DispatchKey
        key = keys.CUDA if any(each.is_cuda for each in tensors) else keys.CPU
        with self:
            return func.redispatch(torch._C.DispatchKeySet(key), *args, **kwargs)


def _is_compiled() -> bool:
    """Inductor's CUDA graphs insist on knowing all that is in their pool of memory."""
    if "torch._inductor" not in sys.modules:
        return False
    frames = traceback.walk_stack(sys._getframe())
    return any("/torch/_inductor/" in frame.f_code.co_filename for frame, _ in frames)
