"""Calling a `compare` function, and the steps that the shipped ones share."""

import inspect
from collections.abc import Callable
from typing import Any

import torch

from pytest_kernopt.core.errors import SetupError
from pytest_kernopt.core.settings import Tolerance
from pytest_kernopt.harness.spec import Inputs
from pytest_kernopt.harness.tensors import accuracy, tolerances
from pytest_kernopt.harness.tensors.compare import agree, describe
from pytest_kernopt.harness.tensors.pairing import OUTPUT, OutputMap, Pair, pair_up

Comparison = Callable[..., None]


def complaint_of(
    compare: Callable[..., Any], result: OutputMap, expected: OutputMap, inputs: Inputs
) -> str | None:
    """Return what a `compare` function has against a result, or None if it passes."""
    sides = [_as_given(side, expected) for side in (result, expected)]
    try:
        if _takes_only_results(compare):
            answer = compare(*sides)
        else:
            answer = compare(*sides, *inputs.args, **inputs.kwargs)
    except AssertionError as failed:
        return str(failed) or "an assertion failed"
    if getattr(answer, "shape", None) == ():
        answer = answer.item()
    if answer is not None and not isinstance(answer, bool):
        raise SetupError(
            f"compare returned {answer!r:.200}. It must assert, or return True or False."
        )
    return "it returned False" if answer is False else None


def _as_given(side: OutputMap, expected: OutputMap) -> Any:
    """Return what was returned, or else the one argument with a result, or a dict of several."""
    if OUTPUT in expected:
        return side[OUTPUT]
    written = {name: side[name] for name in expected}
    return next(iter(written.values())) if len(written) == 1 else written


def _takes_only_results(compare: Callable[..., Any]) -> bool:
    if not inspect.isfunction(compare):
        return False
    parameters = inspect.signature(compare).parameters.values()
    takes_more = any(one.kind in (one.VAR_POSITIONAL, one.VAR_KEYWORD) for one in parameters)
    return not takes_more and sum(one.kind < one.KEYWORD_ONLY for one in parameters) == 2


def pairs_of(actual: Any, expected: Any) -> list[Pair]:
    """Pair the tensors of two results, or raise AssertionError if their forms differ."""
    pairing = pair_up({OUTPUT: actual}, {OUTPUT: expected}, convert=True)
    if faults := pairing.misfits + pairing.unequal:
        raise AssertionError("\n".join(faults))
    return pairing.pairs


def tolerance_for(pair: Pair, declared: Tolerance) -> Tolerance:
    """Return the declared tolerance, with its gaps filled by the default at the output's scale."""
    return declared.of(pair.name).over(tolerances.at_scale(pair.expected, pair.precision))


def require_close(pair: Pair, declared: Tolerance) -> None:
    """Raise AssertionError unless the pair agrees: in each element, and by default as a whole."""
    tolerance = tolerance_for(pair, declared)
    if not agree(pair.actual, pair.expected, tolerance):
        raise AssertionError(describe(pair, tolerance, f"{tolerance:.3g}"))
    if accuracy.suits(pair) and not declared.of(pair.name).given:
        measure = accuracy.Accuracy(pair, {})
        if finding := measure.finding(measure.sample(pair.actual)):
            raise AssertionError(f"each element of {pair.name} is within tolerance, but {finding}")


def first_index(wrong: torch.Tensor) -> tuple[int, ...]:
    """Return the index of a mask's first True element."""
    return tuple(wrong.nonzero()[0].tolist())
