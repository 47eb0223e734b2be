"""What every contract boils down to, so that checks, timer and profiler know none of them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any

from pytest_kernopt.core.records import Build
from pytest_kernopt.core.settings import Tolerance
from pytest_kernopt.harness.check import Violation


@dataclass(frozen=True)
class Inputs:
    """The arguments of one call."""

    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    # The keyword arguments that hold the result, where it is not returned.
    outputs: tuple[str, ...] = ()

    @classmethod
    def of(cls, made: Any) -> Inputs:
        """Return the arguments that a user's function made: several in a tuple or list, or one."""
        return cls(tuple(made) if type(made) in (tuple, list) else (made,))

    def bound_to(self, function: Callable[..., Any]) -> Callable[[], Any]:
        return functools.partial(function, *self.args, **self.kwargs)


@dataclass(frozen=True)
class CaseSpec:
    candidate: Callable[..., Any]
    reference: Callable[..., Any] | None
    # Given 0 for the shape's own seed, or a higher number for another.
    make_inputs: Callable[[int], Inputs]
    tolerance: Tolerance
    # The problem's own check: given inputs and an output, its complaint or None.
    verify: Callable[[Inputs, Any], str | None] | None = None
    # Where each side's imports are looked for, the last place first.
    candidate_places: tuple[Path, ...] = ()
    problem_places: tuple[Path, ...] = ()
    source_hash: str | None = None
    # Given to torch before each side's checked call, so that both draw the same dropout masks.
    call_seed: int | None = None
    # Whether the shape was chosen with a GPU in mind, although it is no benchmark shape.
    is_for_gpu: bool = False
    build: Build | None = None
    notes: tuple[str, ...] = ()
    # What the problem declares, in the forms that `Case.check` takes.
    in_place: Any = ()
    dont_care: Any = None
    # The candidate's torch.nn.Module, if it is one.
    candidate_model: Any = None
    # Whether `make_inputs` may return tensors that the test holds too.
    may_share_inputs: bool = False
    shape: Mapping[str, Any] = field(default_factory=dict)
    reshape: Callable[[dict[str, Any]], CaseSpec] | None = None
    candidate_modules: tuple[ModuleType, ...] = ()
    problem_modules: tuple[ModuleType, ...] = ()
    # The precision flags that each side set when it was loaded.
    problem_flags: Mapping[str, Any] = field(default_factory=dict)
    candidate_flags: Mapping[str, Any] = field(default_factory=dict)
    # What the checks had against the candidate while it was loaded.
    load_violations: tuple[Violation, ...] = ()
