"""Calls that are judged: the inputs stayed as they were, and the result is right."""

from __future__ import annotations

import math
import weakref
from typing import Any

import torch

from pytest_kernopt.harness.arguments import Arguments, StaticInputs
from pytest_kernopt.harness.candidate import Called, CandidateRunner
from pytest_kernopt.harness.check import Violation
from pytest_kernopt.harness.comparer import Comparer
from pytest_kernopt.harness.reference import (
    OUTPUT,
    CheckOptions,
    InputSet,
    ReferenceResults,
    ReferenceRunner,
    Remarks,
    Result,
)
from pytest_kernopt.harness.tensors import poison as poisons
from pytest_kernopt.harness.tensors.arena import MASK_IT
from pytest_kernopt.harness.tensors.bits import is_plain, same_bits
from pytest_kernopt.harness.tensors.cloning import snapshot, tensors_in
from pytest_kernopt.harness.tensors.compare import EXACT, describe, identical
from pytest_kernopt.harness.tensors.pairing import leaves, pair_up

__tracebackhide__ = True

NON_DETERMINISTIC = "non-deterministic: the result varies from call to call, within tolerance"
_LEAVE_IT = (
    'write to an output or to a copy. If the change is meant, declare it as check(in_place="{}") '
    "or in the reference; under triton.autotune, also pass restore_value"
)


class Trials:
    def __init__(
        self,
        reference: ReferenceRunner,
        caller: CandidateRunner,
        terms: CheckOptions,
        remarks: Remarks,
    ) -> None:
        self.reference = reference
        self.caller = caller
        self.checks = terms.checks
        self.remarks = remarks
        self.answers = ReferenceResults(reference, terms)
        self.judge = Comparer(reference, self.answers, terms)
        # False with no reference, or with one that does not repeat itself.
        self.judges_values = reference.spec.reference is not None
        # The arguments that hold a result, and whose contents the reference does not read.
        self.buffers: dict[str, None] = {}
        # The arguments that a call changes, so that they must be restored for the next.
        self.changed: dict[str, None] = {}
        self.last: Called | None = None
        self.quickest_s = math.inf
        self._in_place = terms.in_place_names(reference.first.arguments)
        self._compared: dict[str, None] = {}
        self._accepted = weakref.WeakKeyDictionary[InputSet, Result]()

    def draw(self, number: int) -> InputSet | None:
        return self.reference.draw(number, self.answers.reads if self.judges_values else bool)

    def run(self, slot: StaticInputs, draw: InputSet, poison: int | None) -> None:
        self.last = None  # Or its output would take up memory during this call.
        called = self.last = self.caller.call(slot.load(draw.arguments), poison, self.buffers)
        self.quickest_s = min(self.quickest_s, called.seconds)
        if "bounds" in self.checks and (name := slot.written_between_elements(draw.arguments)):
            what = f"it writes outside {name}, to memory that this view of a tensor skips"
            raise Violation("bounds", what, f"use the strides of {name}; {MASK_IT}")
        self.judge_call(draw, called)

    def judge_call(self, draw: InputSet, called: Called) -> None:
        changed = called.arguments.changed_from(draw.arguments)
        self.changed.update(dict.fromkeys(changed))
        if self.judges_values:
            # Now, in case the reference writes to the very buffer that was returned.
            is_new = draw not in self._accepted
            returned = snapshot(called.returned) if is_new else called.returned
            self._sort_arguments(draw, called, changed)
            self.verify(draw, returned, called.arguments, is_copy=is_new)

    def verify(
        self,
        draw: InputSet,
        returned: Any,
        arguments: Arguments,
        is_copy: bool = False,
        is_extra: bool = False,
    ) -> None:
        """An `extra` call, such as a timed one, may take a quicker test and adds no note."""
        result, accepted = self.result(draw, returned, arguments), self._accepted.get(draw)
        if accepted is not None:
            varies = is_extra and NON_DETERMINISTIC in self.remarks.notes
            if not varies and identical(result, accepted):
                return
            if is_extra and self.judge.is_plainly_right(draw, result):
                return
        result = {
            name: value if is_copy and name == OUTPUT else snapshot(value)
            for name, value in result.items()
        }
        self.judge.judge(draw, result)
        if accepted is None:
            self._accepted[draw] = result
        elif not is_extra and not identical(result, accepted):  # With dont_care's regions alike.
            self.remarks.note(NON_DETERMINISTIC)

    def result(self, draw: InputSet, returned: Any, arguments: Arguments) -> Result:
        names = self.answers.expected(draw, tuple(self._compared))
        values = {**arguments.by_name, **arguments.mutable}
        return {**{name: values.get(name) for name in names}, OUTPUT: returned}

    def forget_accepted(self) -> None:
        self._accepted.clear()

    def is_stale(self, draw: InputSet, returned: Any, arguments: Arguments) -> bool:
        """Whether a wrong result is the very one that was right for other inputs."""
        result = self.result(draw, returned, arguments)
        return any(identical(result, r) for each, r in self._accepted.items() if each is not draw)

    def count_poison(self, draw: InputSet, called: Called, poison: int) -> dict[str, int]:
        result = self.result(draw, called.returned, called.arguments)
        pairs = pair_up(result, self.answers.expected(draw), convert=False).pairs
        counts = {
            pair.name: poisons.count(pair.actual, poison) - poisons.count(pair.expected, poison)
            for pair in pairs
            if pair.actual.dtype != torch.bool
        }
        return {name: count for name, count in counts.items() if count > 0}

    def _sort_arguments(self, draw: InputSet, called: Called, changed: list[str]) -> None:
        """Tell the buffers for results from the inputs, which must stay as they were."""
        outputs = draw.arguments.inputs.outputs
        results = {*outputs, *self._held_in(called.returned, called.arguments)}
        answer = self.answers.of(draw)
        if answer.returned is None and not outputs:
            results.update(answer.written)
        for name in called.arguments.mutable:
            if name in self._in_place or name in self.buffers:
                continue
            if name in results and name in draw.arguments.tensors and not self.answers.reads(name):
                self.buffers[name] = None
            elif name in answer.written:
                self._sort_written(name, name in changed, name in results, draw)
            elif name in changed and "inputs" in self.checks:
                # Described first, as a reference that is given poison can ruin the GPU.
                violation = Violation(
                    "inputs", _describe_change(name, called, draw), _LEAVE_IT.format(name)
                )
                if self.answers.reads(name):
                    raise violation

    def _sort_written(self, name: str, is_changed: bool, is_result: bool, draw: InputSet) -> None:
        answer, outputs = self.answers.of(draw), draw.arguments.inputs.outputs
        if is_result and (outputs or answer.returned is None):
            return
        written = answer.written[name]
        if any(written is each for each in tensors_in(answer.returned)):
            return
        is_buffer = name in draw.arguments.tensors and not self.answers.reads(name)
        if is_changed:
            self._compared[name] = None
            self.buffers.update({name: None} if is_buffer else {})
        elif not (is_buffer and _holds_the_same(answer.returned, written)):
            self.remarks.warn(
                f"NOT CHECKED: the reference changes {name}, and the candidate does not. "
                "If it must, declare in_place"
            )

    def _held_in(self, returned: Any, arguments: Arguments) -> list[str]:
        plain = (pair.actual for pair in leaves({OUTPUT: returned}).values())
        storages = {each.untyped_storage() for each in plain if is_plain(each)}
        tensors = arguments.tensors.items()
        return [name for name, t in tensors if is_plain(t) and t.untyped_storage() in storages]


def _holds_the_same(returned: Any, buffer: torch.Tensor) -> bool:
    """Whether the reference returns a copy or a view of what it wrote."""
    alike = (each for each in tensors_in(returned) if is_plain(each))
    return any(same_bits(each.flatten(), buffer.flatten()) for each in alike)


def _describe_change(name: str, called: Called, draw: InputSet) -> str:
    now, before = ({name: each.mutable[name]} for each in (called.arguments, draw.arguments))
    pairing = pair_up(now, before, convert=False)
    pairs = (
        pair for pair in pairing.pairs if not identical({"": pair.actual}, {"": pair.expected})
    )
    details = [*pairing.odd_forms, *pairing.misfits, *(describe(each, EXACT) for each in pairs)]
    return "\n".join([f"it changes its input {name}, which the reference does not", *details[:1]])
