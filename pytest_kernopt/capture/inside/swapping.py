"""Calling a candidate in a target's place, and comparing the two on the program's own calls."""

import collections
import contextlib
import functools
import importlib.util
import math
import sys
from collections.abc import Callable, Hashable, Iterator
from pathlib import Path
from typing import Any

import torch

from pytest_kernopt.backends.device import is_capturing
from pytest_kernopt.backends.patching import assigned
from pytest_kernopt.backends.torch.modules import keeping_statistics
from pytest_kernopt.capture import plan as plans
from pytest_kernopt.capture.inside.signatures import kind_of
from pytest_kernopt.capture.inside.targets import Handler, Intercepted
from pytest_kernopt.capture.plan import MOST_KINDS, CallError, Plan
from pytest_kernopt.core.records import GRADIENT_OF
from pytest_kernopt.harness.arguments import Arguments, parameter_names
from pytest_kernopt.harness.backward import random_incoming
from pytest_kernopt.harness.spec import Inputs
from pytest_kernopt.harness.tensors.bits import chunks, widen
from pytest_kernopt.harness.tensors.cloning import clone, named_tensors
from pytest_kernopt.harness.tensors.pairing import OUTPUT, pair_up


def handler_for(plan: Plan) -> Handler:
    assert plan.target is not None
    plan.own_file(plans.SWAPPED).touch()
    candidate = _load(Path(plan.candidate), plan.target.name) if plan.candidate else None
    if plan.task == "compare":
        return _Comparison(plan, candidate)

    def timed(call: Intercepted) -> Any:
        function = call.original if candidate is None else _in_its_place(candidate, call)
        with torch.profiler.record_function(plans.TARGET_RANGE):
            return function(*call.args, **call.kwargs)

    return timed


def _load(path: Path, name: str) -> Any:
    """Import the candidate. It writes no bytecode, and draws none of the program's numbers."""
    spec = importlib.util.spec_from_file_location("kernopt_candidate", path)
    assert spec is not None
    assert spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.append(str(path.parent))
    with assigned(sys, "dont_write_bytecode", True), _forked_random_state():
        spec.loader.exec_module(module)
    return getattr(module, name)


def _in_its_place(candidate: Any, call: Intercepted) -> Callable[..., Any]:
    """Return the candidate, or for a module the forward of one that shares the module's state."""
    function: Callable[..., Any] = candidate
    if call.module is not None:
        twin = object.__new__(candidate)
        twin.__dict__ = vars(call.module)
        function = functools.partial(candidate.forward, twin)
    return function


def _forked_random_state() -> contextlib.AbstractContextManager[Any]:
    devices = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
    return torch.random.fork_rng(devices)


class _Comparison:
    """The handler that compares the 1st, 2nd, 4th, 8th and so on of each kind of call."""

    def __init__(self, plan: Plan, candidate: Any) -> None:
        self._plan, self._candidate = plan, candidate
        self._counts = collections.Counter[Hashable]()
        self._number = 0

    def __call__(self, call: Intercepted) -> Any:
        kind, ours = kind_of(call), _in_its_place(self._candidate, call)
        kind = kind if kind in self._counts or len(self._counts) < MOST_KINDS else None
        self._number += 1
        if not is_capturing():
            self._counts[kind] += 1
            if self._counts[kind].bit_count() == 1:
                expected, actual = _results(call.original, call), _results(ours, call)
                for error in _errors(actual, expected, self._number):
                    plans.append(self._plan.own_file(plans.ERRORS), error)
        return ours(*call.args, **call.kwargs)


def _results(function: Callable[..., Any], call: Intercepted) -> dict[str, Any]:
    """Return a call's output, its arguments afterwards and its gradients. It leaves no trace."""
    inputs = clone(Inputs(call.args, call.kwargs))
    given = Arguments(inputs, parameter_names(call.original)).tensors
    weights = dict(call.module.named_parameters()) if call.module is not None else {}
    leaves = {name: one for name, one in (weights | given).items() if one.requires_grad}
    # These hooks keep the extra call from a checkpoint's count of what is saved.
    unwatched = torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda saved: saved)
    with _forked_random_state(), keeping_statistics(call.module), unwatched:
        # An op may write to an argument, which a leaf would not allow.
        inputs = clone(
            inputs, {id(one): one.clone() if one.requires_grad else one for one in given.values()}
        )
        results = {OUTPUT: function(*inputs.args, **inputs.kwargs)}
        outputs = {name: one for name, one in named_tensors(results).items() if one.requires_grad}
        if outputs and leaves and call.home is not None:
            incoming = list(random_incoming(outputs, 0).values())
            found = torch.autograd.grad(
                list(outputs.values()), list(leaves.values()), incoming, materialize_grads=True
            )
            results |= {GRADIENT_OF + name: one for name, one in zip(leaves, found, strict=True)}
    after = Arguments(inputs, parameter_names(call.original)).tensors
    return results | {f"{name} after the call": one for name, one in after.items()}


def _errors(actual: dict[str, Any], expected: dict[str, Any], number: int) -> Iterator[CallError]:
    for name, theirs in expected.items():
        if name not in actual:
            yield CallError(name, number, math.inf, math.inf, f"there is no {name}")
            continue
        pairing = pair_up({name: actual[name]}, {name: theirs}, convert=False)
        for misfit in (*pairing.misfits, *pairing.odd_forms, *pairing.unequal):
            yield CallError(name, number, math.inf, math.inf, misfit)
        for pair in pairing.pairs:
            relative, largest = _distance(pair.actual.detach(), pair.expected.detach())
            if relative or not name.endswith(" after the call"):
                yield CallError(pair.name, number, relative, largest)


def _distance(actual: torch.Tensor, expected: torch.Tensor) -> tuple[float, float]:
    """Return the difference's share of the L2 norm, and its largest element. NaN equals NaN."""
    squares = size = largest = 0.0
    for ours, theirs in chunks(actual, expected) if expected.numel() else ():
        ours, theirs = widen(ours), widen(theirs)
        is_same = (ours == theirs) | (ours.isnan() & theirs.isnan())
        gaps = (ours - theirs).abs().nan_to_num(math.inf, math.inf).masked_fill(is_same, 0).double()
        squares, largest = squares + float(gaps.square().sum()), max(largest, float(gaps.max()))
        size += float(theirs.abs().nan_to_num(0, 0).double().square().sum())
    return (math.sqrt(squares / size) if size else math.inf if squares else 0.0), largest
