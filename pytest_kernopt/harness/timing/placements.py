"""Copies of a call's tensors at several addresses, and the plan by which samples use them.

Where its tensors lie moves a short kernel's time by a few percent, so one place says too little.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from pytest_kernopt.backends.torch import memory
from pytest_kernopt.core.records import Cache
from pytest_kernopt.core.stats import placement_of
from pytest_kernopt.harness.arguments import Arguments, StaticInputs
from pytest_kernopt.harness.spec import as_result
from pytest_kernopt.harness.tensors.bits import bytes_of
from pytest_kernopt.harness.tensors.cloning import tensors_in
from pytest_kernopt.harness.timing.measure import ONE_CALL, Action, Plan, Timer

_PLACEMENTS = 8
# Eight copies of larger tensors would take too much of a GPU's memory.
_MOST_SPREAD_BYTES = 512 << 20
# A series moves this many times L2's size before it is timed, and this many while it is.
_LEAD_IN_TIMES_L2, _TIMED_TIMES_L2 = 2, 4
# Longer series would fill the driver's queue of launches.
_MOST_CALLS = 32


def plan_for(cache: Cache, nbytes: int, l2_bytes: int, has_room: Callable[[int], bool]) -> Plan:
    """Return how to sample on a GPU a call whose arguments and results have this many bytes."""
    if cache == "steady":
        lead_in, timed = (
            min(_MOST_CALLS, math.ceil(times * l2_bytes / max(1, nbytes)))
            for times in (_LEAD_IN_TIMES_L2, _TIMED_TIMES_L2)
        )
        return Plan(lead_in=lead_in, timed=timed)
    is_worth_it = 0 < nbytes <= _MOST_SPREAD_BYTES and has_room(4 * _PLACEMENTS * nbytes)
    return Plan(_PLACEMENTS if is_worth_it else 1, reads_ahead=cache == "warm")


class _Placement:
    """One copy of the inputs, and the arguments whose values it holds."""

    arguments: Arguments

    def __init__(self, like: Arguments) -> None:
        self.static = StaticInputs(like)
        self.source: Arguments | None = None
        self.reloaders: dict[Arguments, Callable[[], Arguments]] = {}
        # While its last outputs are kept, torch gives the other placements other memory.
        self.outputs: set[torch.UntypedStorage] = set()


class Placements:
    """The memory on which calls are timed. It has one placement until `use` gives it a plan."""

    def __init__(self, like: Arguments) -> None:
        self.plan = ONE_CALL
        # These are the arguments and the results of the last sample's calls.
        self.arguments: list[Arguments] = []
        self.results: list[Any] = []
        self._like = like
        self._placements = [_Placement(like)]
        self._first = 0
        # It is None until a call has been reviewed.
        self._are_only_read: bool | None = None

    def fits(self, arguments: Arguments) -> bool:
        return self._placements[0].static.fits(arguments)

    def plan_of(self, timer: Timer) -> Plan:
        """Return the timer's plan for a call like the last."""
        storages = {*self.arguments[-1].storages().values(), *_storages(self.results[-1:])}
        return timer.plan(sum(storage.nbytes() for storage in storages))

    def use(self, plan: Plan) -> None:
        """Follow this plan from the next sample on, and hold the memory that it needs."""
        count = max(plan.placements, plan.calls)
        with memory.shortage_as_too_large(f"holding {count} copies of the inputs to time on"):
            while len(self._placements) < count:
                self._placements.append(_Placement(self._like))
        del self._placements[count:]
        self._placements[0].outputs.clear()
        self.plan, self._first = plan, 0

    def move_to(self, sample: int) -> None:
        """Go to the placement of the sample with this number."""
        if (wanted := placement_of(sample, self.plan.placements)) != self._first:
            self._placements[self._first].outputs = _storages(self.results)
            self._placements[wanted].outputs.clear()
            self._first = wanted

    def load(self, source: Arguments, is_intact: bool = False) -> None:
        """Give each of the next sample's calls a copy of these arguments.

        A placement whose tensors are known to be intact gets only the values, if it lacks them.
        """
        self.results.clear()  # They are freed only now, so that this is not timed.
        places = range(self._first, self._first + self.plan.calls)
        self.arguments = [self._loaded(place, source, is_intact) for place in places]

    def review(self, source: Arguments) -> None:
        """See whether the last call changed its copy of these. While none has, `load` is quick."""
        if self._are_only_read is not False:
            last = self.arguments[-1]
            self._are_only_read = not (
                source.requires_grad or last.is_rearranged(source) or last.changed_from(source)
            )

    def bind(self, function: Callable[..., Any], seed: Action) -> Action:
        """Return a function that makes the sample's next call, and keeps its result."""
        if self.plan.reads_ahead:
            for storage in self.arguments[0].storages().values():
                bytes_of(storage).any()
        calls = []
        for arguments in self.arguments:
            seed()
            calls.append(arguments.inputs.bound_to(function))
        return _keeping(calls, seed, self.results)

    def _loaded(self, place: int, source: Arguments, is_intact: bool) -> Arguments:
        placement = self._placements[place]
        if not is_intact and not self._are_only_read:
            placement.arguments = placement.static.load(source)
        elif not is_intact or placement.source is not source:
            if source not in placement.reloaders:
                placement.reloaders[source] = placement.static.reloader(source)
            placement.arguments = placement.reloaders[source]()
        placement.source = source
        return placement.arguments


def _keeping(calls: Sequence[Action], seed: Action, results: list[Any]) -> Action:
    def call_again() -> None:
        results[:] = [calls[0]()]

    def call_next() -> None:
        seed()
        results.append(next(series)())

    series = itertools.cycle(calls)
    return call_again if len(calls) == 1 else call_next


def _storages(results: Iterable[Any]) -> set[torch.UntypedStorage]:
    tensors = tensors_in([as_result(returned) for returned in results])
    return {tensor.untyped_storage() for tensor in tensors if memory.is_plain(tensor)}
