"""Calls on the GPU whose results do not matter: against guard pages, and with streams held."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator

import torch

from pytest_kernopt.harness.arguments import Arguments, StaticInputs
from pytest_kernopt.harness.checker import Trials
from pytest_kernopt.harness.checks import streams
from pytest_kernopt.harness.reference import InputSet
from pytest_kernopt.harness.spec import Inputs
from pytest_kernopt.harness.tensors import poison
from pytest_kernopt.harness.tensors.arena import Guard, Side
from pytest_kernopt.harness.tensors.bits import is_plain

__tracebackhide__ = True

_SIDES: tuple[Side, ...] = ("end", "start")
# A fault does not say where it was. While calls are cheap, each has only one tensor to blame.
_SINGLY_FOR_S = 0.15
_MAPPING_S = 0.005


def against_guard_pages(
    trials: Trials, draw: InputSet, allocations: list[str], call_s: float
) -> None:
    caller, arena = trials.caller, trials.reference.runtime.arena
    weights = _weights_of(trials.reference.spec.candidate_model)
    storages = {**draw.arguments.storages(), **weights.storages()}
    on_gpu = [name for name, each in storages.items() if each.device.type == "cuda"]
    names = list(dict.fromkeys([*on_gpu, *allocations]))
    affordable = max(1, int(_SINGLY_FOR_S / len(_SIDES) / (call_s + _MAPPING_S)))
    groups = [*([name] for name in names[: affordable - 1]), names[affordable - 1 :]]
    arena.why_no_guards = None
    for side in _SIDES:
        for group in filter(None, groups):
            guard = Guard(group, side)
            with _moved(weights, caller.slot(weights, guard)):
                # No poison for indices to be made of, as that fault is another check's.
                arguments = caller.slot(draw.arguments, guard).load(draw.arguments)
                caller.call(arguments, poison.ZERO, guard=guard)
                del arguments
    if arena.why_no_guards:
        trials.remarks.not_checked("bounds", f"reads need guard pages, and {arena.why_no_guards}")


def with_streams_held(trials: Trials, slot: StaticInputs, draw: InputSet, call_s: float) -> None:
    runtime, candidate = trials.reference.runtime, trials.reference.spec.candidate

    def next_call() -> Callable[[], object]:
        return slot.load(draw.arguments).inputs.bound_to(candidate)

    with trials.caller.running():
        traced = streams.check_joined(next_call, runtime.helpers, runtime.side_streams, call_s)
    if not traced:
        trials.remarks.not_checked("streams", "CUPTI gave no trace")


def _weights_of(model: torch.nn.Module | None) -> Arguments:
    if model is None or "torch._inductor.cudagraph_trees" in sys.modules:  # It keeps addresses.
        return Arguments(Inputs(), ())
    named = [*model.named_parameters(), *model.named_buffers()]
    return Arguments(Inputs(kwargs={f"self.{n}": each for n, each in named if is_plain(each)}), ())


@contextlib.contextmanager
def _moved(weights: Arguments, slot: StaticInputs) -> Iterator[None]:
    homes = {name: tensor.data for name, tensor in weights.tensors.items()}
    for name, copy in slot.load(weights).tensors.items():
        weights.tensors[name].data = copy.data
    try:
        yield
    finally:
        for name, home in homes.items():
            weights.tensors[name].data = home
