"""Testing each address that Triton's interpreter is about to use. Through its private API."""

from __future__ import annotations

import contextlib
import gc
import importlib
import inspect
import linecache
import sys
from collections.abc import Iterator
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

import numpy as np
import torch

from pytest_kernopt.backends.patching import wrap
from pytest_kernopt.core.introspection import OUR_FOLDER
from pytest_kernopt.harness.check import Violation
from pytest_kernopt.harness.tensors.arena import MASK_IT, Arena
from pytest_kernopt.harness.tensors.bits import is_plain

__tracebackhide__ = True

# The builder's method, what it does, and where its pointers and mask are among its arguments.
_ACCESSES = (
    ("create_masked_load", "reads", 0, 1),
    ("create_masked_store", "writes", 0, 2),
    ("create_atomic_rmw", "writes", 1, 3),
    ("create_atomic_cas", "writes", 0, None),
)


class _Extent(NamedTuple):
    name: str
    start: int
    end: int


class InterpretedBounds:
    def __init__(self, arena: Arena) -> None:
        self._arena = arena
        self._is_on = False
        self._extents: list[_Extent] = []
        self._makes_pointers = False

    def install(self) -> None:
        interpreter = importlib.import_module("triton.runtime.interpreter")
        self._triton_folder = str(Path(inspect.getfile(interpreter)).parents[1])
        wrap(interpreter.GridExecutor, "_init_args_hst", self._note_arguments)
        wrap(interpreter.InterpreterBuilder, "create_int_to_ptr", self._note_cast)
        for method, verb, pointers_at, mask_at in _ACCESSES:
            wrap(interpreter.InterpreterBuilder, method, self._tester(verb, pointers_at, mask_at))

    @contextlib.contextmanager
    def switched(self, is_on: bool) -> Iterator[None]:
        before, self._is_on = self._is_on, is_on
        try:
            yield
        finally:
            self._is_on = before

    def _note_arguments(self, to_host: Any, executor: Any, args: Any, kwargs: Any) -> Any:
        host_args, host_kwargs = to_host(executor, args, kwargs)
        named = [*zip(executor.arg_names, host_args, strict=False), *host_kwargs.items()]
        self._extents = [extent for name, value in named for extent in _extents(name, value)]
        self._makes_pointers = False
        return host_args, host_kwargs

    def _note_cast(self, cast: Any, /, *args: Any, **kwargs: Any) -> Any:
        self._makes_pointers = True
        return cast(*args, **kwargs)

    def _tester(self, verb: str, pointers_at: int, mask_at: int | None) -> Any:
        def test(access: Any, builder: Any, /, *args: Any, **kwargs: Any) -> Any:
            if self._is_on:
                addresses = args[pointers_at].data
                if mask_at is not None:
                    addresses = addresses[np.broadcast_to(args[mask_at].data, addresses.shape) != 0]
                width = max(1, args[pointers_at].get_element_ty().primitive_bitwidth // 8)
                if addresses.size and len(stray := self._outside(addresses.ravel(), width)):
                    raise self._violation(verb, stray, width, builder.grid_idx)
            return access(builder, *args, **kwargs)

        return test

    def _outside(self, addresses: Any, width: int) -> Any:
        low, high = int(addresses.min()), int(addresses.max()) + width
        if any(each.start <= low and high <= each.end for each in self._extents):
            return ()
        stray = _not_within(addresses, width, self._extents)
        if len(stray) and self._makes_pointers:  # From a table of addresses, as in a grouped GEMM.
            alive = (each for each in gc.get_objects() if type(each) is torch.Tensor)
            extents = [extent for each in alive for extent in _extents("a tensor", each)]
            self._extents += [
                e for e in extents if len(_not_within(stray, width, [e])) < len(stray)
            ]
            return _not_within(stray, width, self._extents)
        return stray

    def _violation(self, verb: str, stray: Any, width: int, program: tuple[int, ...]) -> Violation:
        address, where = int(stray[0]), "at an address that is in no tensor"
        if self._extents:
            near = min(
                self._extents, key=lambda each: max(each.start - address, address - each.end)
            )
            side = "before the start" if address < near.start else "past the end"
            known_as = self._arena.name_at(near.start)
            name = f"{near.name} ({known_as})" if known_as not in (None, near.name) else near.name
            where = (
                f"{side} of {name}: element {(address - near.start) // width:,}, "
                f"where there are {(near.end - near.start) // width:,}"
            )
        frame = self._kernels_frame()
        file, line = frame.f_code.co_filename, frame.f_lineno
        return Violation(
            "bounds",
            f"{frame.f_code.co_name} {verb} {where}\n"
            f"  {Path(file).name}:{line}: {linecache.getline(file, line).strip()}\n"
            f"  in program {list(program)}, with {len(stray):,} such addresses in that access",
            MASK_IT,
        )

    def _kernels_frame(self) -> FrameType:
        frame = sys._getframe(1)
        while frame.f_back and frame.f_code.co_filename.startswith(
            (OUR_FOLDER, self._triton_folder)
        ):
            frame = frame.f_back
        return frame


def _extents(name: str, value: Any) -> list[_Extent]:
    if isinstance(value, tuple):
        return [each for part in value for each in _extents(name, part)]
    if not isinstance(value, torch.Tensor):  # A descriptor, or a tensor under another dtype.
        return _extents(name, value.base) if getattr(value, "base", None) is not None else []
    if not is_plain(value):
        return []
    storage = value.untyped_storage()
    return [_Extent(name, storage.data_ptr(), storage.data_ptr() + storage.nbytes())]


def _not_within(addresses: Any, width: int, extents: list[_Extent]) -> Any:
    for each in extents:
        addresses = addresses[(addresses < each.start) | (addresses > max(0, each.end - width))]
    return addresses
