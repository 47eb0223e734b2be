"""Finding out why a result was wrong, by calling again with one thing changed."""

from __future__ import annotations

from pytest_kernopt.harness.arguments import StaticInputs
from pytest_kernopt.harness.check import Violation
from pytest_kernopt.harness.checker import Trials
from pytest_kernopt.harness.reference import InputSet
from pytest_kernopt.harness.tensors import poison as poisons

__tracebackhide__ = True

RECOMPUTE = "compute the result in every call; an address, a shape or an id says nothing of values"
_WRITE_IT = (
    "store to every element: look at the grid and the masks. Declare dont_care for a region that "
    "may stay unwritten"
)
_CLEAR_IT = (
    "clear the buffer, the workspace or the shared memory before it is read or added to. "
    "Declare in_place for a buffer whose contents are an input"
)
_FIRST_CALL = (
    "under triton.autotune every trial runs the kernel: pass reset_to_zero for an output that is "
    "added to, and restore_value for one that is changed in place"
)
_RACE = "look for a missing barrier or atomic, and for a counter or workspace that is never reset"
_VALUES = (
    "look for an error that the first seed's values happened to hide, or for something that is "
    "kept from an earlier call"
)
# Each side of a comparison is repeated, so that a race is not taken for something else.
_REPEATS = 2


def explained(
    violation: Violation,
    trials: Trials,
    slot: StaticInputs,
    draw: InputSet,
    poison: int,
    call: str | None,
) -> Violation:
    """`violation` is of wrong values in the last trial. `call` says which, unless the first."""
    last = trials.last
    assert last is not None
    if trials.is_stale(draw, last.returned, last.arguments):
        why = f"on {call} it returns the result of earlier inputs"
        return violation.explained_by("state", why, RECOMPUTE)

    def passes(fill: int | None) -> bool:
        try:
            trials.run(slot, draw, fill)
        except Violation as again:
            if again.check not in (None, "decoys"):
                raise
            return False
        return True

    del last
    if passes(poison):
        if call is None:
            why = "its first call is wrong, and the next one is right"
            return violation.explained_by("state", why, _FIRST_CALL)
        why = f"it is only sometimes wrong: on {call}, and not when that is repeated"
        return violation.explained_by("state", why, _RACE)
    if "poison" in trials.checks:
        assert trials.last is not None
        left = trials.count_poison(draw, trials.last, poison)
        if all(passes(poisons.ZERO) for _ in range(_REPEATS)) and not passes(poison):
            why = "it is right only where the memory that it has not written holds zeros"
            return violation.explained_by("poison", why, f"{_CLEAR_IT}; or {_WRITE_IT}")
        assert trials.last is not None
        # Poison does not come and go with what the memory held, unless nothing overwrites it.
        unwritten = left.keys() - trials.count_poison(draw, trials.last, poison).keys()
        # The first call had the problem's buffers as they were. If that fails now, it has changed.
        if unwritten and (call is None or not trials.buffers or passes(None)):
            name = min(unwritten)
            why = f"{left[name]:,} elements of {name} are never written, or come from such memory"
            return violation.explained_by("poison", why, _WRITE_IT)
    if call is None:
        return violation
    why = f"it is right at first, and wrong on {call}"
    if draw is trials.reference.first:
        return violation.explained_by("state", why, _RACE)
    slot = trials.caller.slot(draw.arguments)
    if passes(poison):
        return violation.explained_by("state", f"{why}, though not at other addresses", RECOMPUTE)
    return violation.explained_by("state", f"{why} (the seed plus {draw.number})", _VALUES)
