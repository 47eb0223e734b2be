"""Testing each address that Triton's interpreter is about to use, through its private API."""

from __future__ import annotations

import contextlib
import gc
import importlib
import inspect
import linecache
import sys
import types
from collections.abc import Callable
from pathlib import Path
from types import FrameType
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

import numpy as np
import torch

from pytest_kernopt.backends.patching import Feature, assigned
from pytest_kernopt.backends.torch.memory import is_plain
from pytest_kernopt.backends.triton.interpreter import MODULE
from pytest_kernopt.core.introspection import OUR_FOLDER

if TYPE_CHECKING:
    import triton.language as tl


ADDRESSES = Feature("Triton", "testing the addresses of an interpreted kernel")
Fail = Callable[[str], NoReturn]

# Each row has a builder's method, what it does, and its first parameters, with any mask last.
_ACCESSES = (
    ("create_masked_load", "reads", ("ptrs", "mask")),
    ("create_masked_store", "writes", ("ptrs", "value", "mask")),
    ("create_atomic_rmw", "writes", ("rmwOp", "ptr", "val", "mask")),
    ("create_atomic_cas", "writes", ("ptr",)),
)


class _Extent(NamedTuple):
    name: str
    start: int
    end: int


class InterpretedBounds:
    """The patches that find an interpreted kernel's accesses outside its tensors.

    `name_at` gives the user's name for the tensor that starts at an address, if it has one.
    """

    def __init__(self, name_at: Callable[[int], str | None]) -> None:
        self._name_at = name_at
        self._fail: Fail | None = None
        self._extents: list[_Extent] = []
        self._makes_pointers = False
        self._methods_seen: set[str] = set()

    def install(self) -> None:
        self._triton_folder = str(Path(inspect.getfile(importlib.import_module("triton"))).parent)
        builder = f"{MODULE}:InterpreterBuilder"
        ADDRESSES.wrap(f"{MODULE}:GridExecutor._init_args_hst", self._note_arguments)
        ADDRESSES.wrap(f"{builder}.create_int_to_ptr", self._note_cast)
        for method, verb, parameters in _ACCESSES:
            tester = self._tester(method, verb, parameters)
            ADDRESSES.wrap(f"{builder}.{method}", tester, "self", *parameters)
        if not ADDRESSES.why_broken:
            self._try_the_patches()

    def reporting_to(self, fail: Fail | None) -> contextlib.AbstractContextManager[None]:
        """Call `fail` with a description of any stray access in the block. None tests nothing."""
        return assigned(self, "_fail", fail)

    def _try_the_patches(self) -> None:
        """Run a kernel with every kind of access, since a name can outlive its use."""
        namespace = {"tl": importlib.import_module("triton.language"), "__name__": __name__}
        function = types.FunctionType(_access_in_every_way.__code__, namespace)
        try:
            kernel = importlib.import_module(MODULE).InterpretedFunction(function)
            kernel[(1,)](torch.zeros(1, dtype=torch.int32, device="cpu"))
        except Exception as error:
            ADDRESSES.note_fault(f"does not interpret a test kernel ({error!r:.200})")
            return
        unseen = [method for method, _, _ in _ACCESSES if method not in self._methods_seen]
        for method in unseen if self._extents else ["_init_args_hst"]:
            ADDRESSES.note_fault(f"no longer calls its interpreter's {method}")

    def _tester(self, method: str, verb: str, parameters: tuple[str, ...]) -> Any:
        pointers_at = parameters.index("ptr" if "ptr" in parameters else "ptrs")

        def test(access: Any, builder: Any, /, *args: Any, **kwargs: Any) -> Any:
            self._methods_seen.add(method)
            if self._fail is not None:
                addresses = args[pointers_at].data
                if parameters[-1] == "mask":
                    mask = args[len(parameters) - 1].data
                    addresses = addresses[np.broadcast_to(mask, addresses.shape) != 0]
                width = max(1, args[pointers_at].get_element_ty().primitive_bitwidth // 8)
                if addresses.size and len(stray := self._outside(addresses.ravel(), width)):
                    self._fail(self._describe(verb, stray, width, builder.grid_idx))
            return access(builder, *args, **kwargs)

        return test

    def _note_arguments(self, to_host: Any, executor: Any, args: Any, kwargs: Any) -> Any:
        host_args, host_kwargs = to_host(executor, args, kwargs)
        named = [*zip(executor.arg_names, host_args, strict=False), *host_kwargs.items()]
        self._extents = [extent for name, value in named for extent in _extents(name, value)]
        self._makes_pointers = False
        return host_args, host_kwargs

    def _note_cast(self, cast: Any, /, *args: Any, **kwargs: Any) -> Any:
        self._makes_pointers = True
        return cast(*args, **kwargs)

    def _outside(self, addresses: Any, width: int) -> Any:
        """Return those of the addresses at which `width` bytes lie in no known tensor."""
        low, high = int(addresses.min()), int(addresses.max()) + width
        if any(extent.start <= low and high <= extent.end for extent in self._extents):
            return ()
        stray = _not_within(addresses, width, self._extents)
        # A kernel may read its pointers from a table of addresses, as a grouped GEMM does.
        if len(stray) and self._makes_pointers:
            alive = (value for value in gc.get_objects() if type(value) is torch.Tensor)
            for extent in _extents("a tensor", tuple(alive)):
                if len(_not_within(stray, width, [extent])) < len(stray):
                    self._extents.append(extent)
            return _not_within(stray, width, self._extents)
        return stray

    def _describe(self, verb: str, stray: Any, width: int, program: tuple[int, ...]) -> str:
        address, where = int(stray[0]), "at an address that is in no tensor"
        if self._extents:
            near = min(
                self._extents, key=lambda extent: max(extent.start - address, address - extent.end)
            )
            side = "before the start" if address < near.start else "past the end"
            known_as = self._name_at(near.start)
            name = f"{near.name} ({known_as})" if known_as not in (None, near.name) else near.name
            where = (
                f"{side} of {name}: element {(address - near.start) // width:,}, "
                f"where there are {(near.end - near.start) // width:,}"
            )
        frame = self._kernels_frame()
        file, line = frame.f_code.co_filename, frame.f_lineno
        return (
            f"{frame.f_code.co_name} {verb} {where}\n"
            f"  {Path(file).name}:{line}: {linecache.getline(file, line).strip()}\n"
            f"  in program {list(program)}, with {len(stray):,} such addresses in that access"
        )

    def _kernels_frame(self) -> FrameType:
        frame, libraries = sys._getframe(1), (OUR_FOLDER, self._triton_folder)
        while frame.f_back and frame.f_code.co_filename.startswith(libraries):
            frame = frame.f_back
        return frame


def _access_in_every_way(pointer):  # type: ignore[no-untyped-def]
    tl.store(pointer, tl.load(pointer))
    tl.atomic_add(pointer, 1)
    tl.atomic_cas(pointer, 0, 1)


def _extents(name: str, value: Any) -> list[_Extent]:
    if isinstance(value, tuple):
        return [extent for part in value for extent in _extents(name, part)]
    if not isinstance(value, torch.Tensor):  # A descriptor or a reinterpretation has a base.
        return _extents(name, value.base) if getattr(value, "base", None) is not None else []
    if not is_plain(value):
        return []
    storage = value.untyped_storage()
    return [_Extent(name, storage.data_ptr(), storage.data_ptr() + storage.nbytes())]


def _not_within(addresses: Any, width: int, extents: list[_Extent]) -> Any:
    for extent in extents:
        addresses = addresses[(addresses < extent.start) | (addresses > max(0, extent.end - width))]
    return addresses
