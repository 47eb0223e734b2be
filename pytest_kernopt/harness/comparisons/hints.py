"""Telling whether a mismatch may be another right answer, and which comparison would pass it."""

from collections.abc import Iterator
from typing import NamedTuple

from pytest_kernopt.core.errors import SetupError
from pytest_kernopt.harness.comparisons.calling import Comparison, complaint_of
from pytest_kernopt.harness.comparisons.distribution import distribution
from pytest_kernopt.harness.comparisons.quantised import quantised
from pytest_kernopt.harness.comparisons.ties import ties
from pytest_kernopt.harness.spec import Inputs
from pytest_kernopt.harness.tensors.pairing import OutputMap

_USE = "pass compare=compare.{} to check(), after `from pytest_kernopt import compare`"
_AXES = (-1, 0, 1, 2, None)


class Hint(NamedTuple):
    cause: str
    remedy: str


def hint_for(
    result: OutputMap, expected: OutputMap, inputs: Inputs, is_random: bool
) -> Hint | None:
    """Return a hint if the reference `is_random`, or if a shipped comparison passes the result."""

    def complaint(compare: Comparison) -> str | None:
        try:
            return complaint_of(compare, result, expected, inputs)
        except (SetupError, RuntimeError) as error:  # It is not for results of this kind.
            return str(error)

    if is_random:
        cause = "the reference's result is random, so other random numbers give other values"
        said = complaint(distribution())
        verdict = f"But {said}" if said else "Their distribution is the reference's"
        return Hint(f"{cause}. {verdict}", _USE.format("distribution()"))
    for cause, call, compare in _comparisons():
        if complaint(compare) is None:
            return Hint(cause, f"if that is allowed, {_USE.format(call)}")
    return None


def _comparisons() -> Iterator[tuple[str, str, Comparison]]:
    """Yield what a comparison's pass would mean, its source text, and the comparison."""
    for ordered in (True, False):
        cause = "ties explain it: where the indices differ, their scores are equal"
        if not ordered:
            cause = "it picks the same scores, in another order and with other ties"
        for axis in _AXES:
            words = [] if axis == -1 else [f"dim={axis}"]
            words += [] if ordered else ["ordered=False"]
            yield cause, f"ties({', '.join(words)})", ties(axis, ordered=ordered)
    cause = "as quantised codes they are a step apart at most, and not mostly to one side"
    yield cause, "quantised()", quantised()
