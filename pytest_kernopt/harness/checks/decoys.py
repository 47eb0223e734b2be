"""Trying wrong answers against the tolerance, to see whether the check could fail at all."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Sequence

import torch

from pytest_kernopt.core.errors import SetupError
from pytest_kernopt.harness.checker import Trials
from pytest_kernopt.harness.reference import InputSet
from pytest_kernopt.harness.tensors import bits, tolerances
from pytest_kernopt.harness.tensors.bits import as_integers, is_inexact, is_plain, subset
from pytest_kernopt.harness.tensors.pairing import Pair, leaves

__tracebackhide__ = True

_INPUTS_TRIED = 4
_TAIL_SHARE = 100
# Fewer elements can all be near zero by chance.
_SHORTEST_TAIL = 8


class Decoys:
    def __init__(self, trials: Trials) -> None:
        self._reference = trials.reference
        self._answers = trials.answers
        self._judge = trials.judge
        self._remarks = trials.remarks
        self._tightened = trials.judge.allowance.tightened
        self._draw = trials.reference.first
        pairs = leaves(self._answers.expected(self._draw)).values()
        self._pairs = [pair for pair in pairs if pair.expected.numel()]

    def try_nan(self) -> None:
        """A check that asks `error > tolerance` passes every NaN."""
        self._judge.own_check_passes_nan = self._judge.uses_own_check and any(
            self._passes(pair, _filled(pair, math.nan))
            for pair in self._pairs
            if is_inexact(pair.expected)
        )

    def try_all(self, others: Sequence[InputSet]) -> None:
        """Report the decoys that pass, and tighten the tolerance where a constant does."""
        answers = [leaves(self._answers.expected(each)) for each in others]
        for pair in self._pairs:
            found = (each[pair.name].expected for each in answers if pair.name in each)
            elsewhere = [each for each in found if each.shape == pair.expected.shape]
            if passing := self._passing(pair, elsewhere) or self._passing_inputs(pair):
                if pair.name in self._tightened and not self._answers.is_repeatable(self._draw):
                    del self._tightened[pair.name]  # Its one draw is no standard.
                held = "; the candidate was also held to a tolerance at the output's scale"
                self._remarks.warn(
                    f"WEAK CHECK: {pair.name} would pass with {' or with '.join(passing)}"
                    + held * (pair.name in self._tightened)
                )

    def _passing(self, pair: Pair, elsewhere: list[torch.Tensor]) -> list[str]:
        expected, passing = pair.expected, []
        values = tolerances.finite_subset(expected)
        mean = values.mean().item() if len(values) else 0.0
        some = subset(expected)
        across_seeds = max((_mean_size(subset(each) - some) for each in elsewhere), default=0)
        varies = bits.varies(expected)
        if not varies and not across_seeds and len(self._pairs) > 1:
            return []  # A flag or a size, beside the outputs that matter.
        spread = _mean_size(values - mean) if varies else across_seeds

        zeros_pass = self._passes(pair, _filled(pair, 0))
        if zeros_pass:
            passing.append("zeros")
        elif (
            varies
            and is_inexact(expected)
            and any(self._passes(pair, _filled(pair, each)) for each in (mean, _midrange(values)))
        ):
            passing.append("a constant")
        elif self._passes_without_tail(pair):
            passing.append("its tail dropped")
        if elsewhere and all(self._passes(pair, each) for each in elsewhere):
            passing.append("another seed's answer")

        is_constant_enough = zeros_pass or "a constant" in passing or (not varies and passing)
        if is_constant_enough and spread and is_inexact(expected):
            self._tightened[pair.name] = tolerances.to_spread(spread, abs(mean), pair.precision)
        return passing

    def _passing_inputs(self, pair: Pair) -> list[str]:
        """A kernel that does nothing passes where the update is small, as an optimiser's is."""
        expected, tensors = pair.expected, self._draw.arguments.tensors
        form = expected.shape, expected.dtype, expected.device
        alike = [
            name
            for name, each in tensors.items()
            if is_plain(each) and (each.shape, each.dtype, each.device) == form
        ]
        for name in alike[:_INPUTS_TRIED] if is_inexact(expected) else ():
            decoy = self._judge.with_decoy(self._draw, pair.name, tensors[name].detach()).actual
            if tolerances.is_rounding_apart(decoy, expected, pair.precision):
                continue
            if self._passes(pair, decoy):
                change = _mean_size(subset(expected) - subset(decoy))
                self._tightened[pair.name] = tolerances.to_change(change, pair.precision)
                return [f"{name} as it was"]
        return []

    def _passes(self, pair: Pair, decoy: torch.Tensor) -> bool:
        return self._judge.would_accept(self._draw, pair.name, decoy)

    def _passes_without_tail(self, pair: Pair) -> bool:
        """The last hundredth of the output; for a reduction, that of its largest input."""
        inputs = {n: t for n, t in self._draw.arguments.tensors.items() if is_plain(t)}
        largest = max(inputs, key=lambda name: inputs[name].numel(), default=None)
        decoy: torch.Tensor | None = None
        if largest is None or inputs[largest].numel() < _TAIL_SHARE * pair.expected.numel():
            decoy = _without_tail(pair.expected)
        elif is_inexact(inputs[largest]):
            arguments = self._draw.arguments.copy({largest: _without_tail(inputs[largest])})
            with contextlib.suppress(SetupError, KeyError):
                decoy = leaves(self._reference.answer(arguments).whole)[pair.name].expected
        if decoy is None or decoy.shape != pair.expected.shape:
            return False
        is_decoy = not tolerances.is_close(self._judge.with_decoy(self._draw, pair.name, decoy))
        return is_decoy and self._passes(pair, decoy)


def _filled(pair: Pair, value: complex) -> torch.Tensor:
    one = torch.tensor(value, dtype=torch.complex128 if type(value) is complex else torch.float64)
    return one.to(pair.expected.device, pair.expected.dtype).expand_as(pair.expected)


def _without_tail(tensor: torch.Tensor) -> torch.Tensor:
    copy = tensor.detach().clone(memory_format=torch.contiguous_format)
    tail = max(copy.numel() // _TAIL_SHARE, min(copy.numel(), _SHORTEST_TAIL))
    as_integers(copy.view(-1))[-tail:] = 0
    return copy.requires_grad_(tensor.requires_grad)


def _midrange(values: torch.Tensor) -> float:
    return float(values.real.min() + values.real.max()) / 2 if len(values) else 0.0


def _mean_size(values: torch.Tensor) -> float:
    finite = values[values.isfinite()]
    return float(finite.abs().mean()) if len(finite) else 0.0
