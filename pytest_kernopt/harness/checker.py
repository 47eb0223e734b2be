"""The sequence of calls that `Case.check` makes, and what the checks share.

The sequence knows the steps of `Check`, and no check by its name.
"""

from __future__ import annotations

import contextlib
import functools
import math
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from pytest_kernopt.backends.device import still_works
from pytest_kernopt.backends.torch import memory
from pytest_kernopt.backends.torch.memory import is_plain
from pytest_kernopt.core.errors import (
    NOT_JUDGED,
    KernoptError,
    NeedsGpu,
    SetupError,
    TooLarge,
    describe_error,
    problem_at_fault,
)
from pytest_kernopt.harness.arguments import Arguments, StaticInputs
from pytest_kernopt.harness.candidate import CandidateRunner, CheckedCall
from pytest_kernopt.harness.check import Call, Check, Violation, is_refusal
from pytest_kernopt.harness.comparer import Comparer
from pytest_kernopt.harness.reference import (
    OUTPUT,
    CheckOptions,
    InputSet,
    ReferenceResults,
    Remarks,
    Result,
)
from pytest_kernopt.harness.tensors import poison
from pytest_kernopt.harness.tensors.bits import same_bits
from pytest_kernopt.harness.tensors.cloning import snapshot, tensors_in
from pytest_kernopt.harness.tensors.compare import identical
from pytest_kernopt.harness.tensors.pairing import leaves

NON_DETERMINISTIC = "non-deterministic: the result varies from call to call, within tolerance"
_OTHER_SEEDS = 2
# Another seed takes its inputs, two results, and a reference's working memory.
_ROOM_FOR_A_SEED = 8


@dataclass
class Mismatch:
    """A call that gave wrong values, whose cause the checks may look for by calling again."""

    checker: Checker
    violation: Violation
    static: StaticInputs
    draw: InputSet
    fill: int
    # Which call it was, in words, or None for the first.
    call: str | None
    # Whether the result is the very one that was right for other inputs.
    is_stale: bool

    def passes(self, fill: int | None) -> bool:
        """Call again with this fill, and return whether the values are right."""
        try:
            self.checker.call(self.static, self.draw, fill)
        except Violation as again:
            if not again.is_mismatch:
                raise
            return False
        return True

    @functools.cached_property
    def passes_when_repeated(self) -> bool:
        return self.passes(self.fill)


class Checker:
    """Checks one case. `run` leads the sequence, and the checks use the other methods."""

    static: StaticInputs

    def __init__(self, runner: CandidateRunner, terms: CheckOptions, remarks: Remarks) -> None:
        self.runner = runner
        self.reference = runner.reference
        self.runtime = runner.runtime
        self.checks = runner.checks
        self.terms = terms
        self.remarks = remarks
        self.answers = ReferenceResults(self.reference, terms)
        self.comparer = Comparer(self.reference, self.answers, terms, self.checks)
        self.first = self.reference.first
        # The inputs of other seeds, once `make_other_inputs` has been called.
        self.others: list[InputSet] = []
        # This is False with no reference, or with one that does not repeat itself.
        self.compares_values = runner.spec.reference is not None
        # The arguments that hold a result, and whose contents the reference does not read.
        self.buffers: dict[str, None] = {}
        # The arguments that a call changes, so that they must be restored for the next.
        self.changed: dict[str, None] = {}
        self.last: CheckedCall | None = None
        self.quickest_s = math.inf
        self._in_place = terms.in_place_names(self.first.arguments)
        self._compared: dict[str, None] = {}
        self._accepted = weakref.WeakKeyDictionary[InputSet, Result]()
        self._has_probed = self._has_made_others = False
        self._why_no_others: str | None = None

    def run(self) -> None:
        """Make every call of the sequence. Raise a Violation at the first that fails."""
        for check in self.checks:
            check.prepare_checker(self)
        with memory.shortage_as_too_large("copying the inputs"):
            self.static = self.runner.static_inputs(self.first.arguments)
        try:
            self.call_and_explain(self.static, self.first, poison.NAN)
            if repeating := [check for check in self.checks if check.needs_second_call]:
                self.later_call(repeating[0], self.first, poison.HUGE, "its second call")
            self.probe_gpu()
            for check in self.checks:
                check.make_calls(self)
        finally:
            self.last = None
            del self.static

    def call(self, static: StaticInputs, draw: InputSet, fill: int | None) -> None:
        """Call the candidate on these inputs, and raise a Violation unless all is well."""
        self.last = None  # Or its output would take up memory during this call.
        call = self.last = self.runner.call(static.load(draw.arguments), fill, self.buffers)
        self.quickest_s = min(self.quickest_s, call.seconds)
        changed = call.arguments.changed_from(draw.arguments)
        self.changed.update(dict.fromkeys(changed))
        is_new = self.compares_values and draw not in self._accepted
        # It is copied now, in case the reference writes to the very buffer that was returned.
        returned = snapshot(call.returned) if is_new else call.returned
        if self.compares_values:
            self._sort_arguments(draw, call, changed)
        for check in self.checks:
            check.inspect_inputs(self, call, draw, static)
        try:
            if self.compares_values:
                self.verify(draw, returned, call.arguments, is_copy=is_new)
        except Violation as violation:
            if violation.is_mismatch:  # A check may name the cause, or trip over the bad output.
                with contextlib.suppress(SetupError):
                    self._show_to_checks(call, draw)
            raise
        self._show_to_checks(call, draw)

    def call_and_explain(
        self,
        static: StaticInputs,
        draw: InputSet,
        fill: int,
        check: Check | None = None,
        description: str | None = None,
    ) -> None:
        """Call, and look for the cause of wrong values. A later call names its check and itself."""
        try:
            self.call(static, draw, fill)
        except Violation as violation:
            if violation.check is not None or not still_works(self.runtime.device):
                raise
            assert self.last is not None
            is_stale = self.is_stale(draw, self.last.returned, self.last.arguments)
            if draw.is_made_up and not is_stale:
                self.others.remove(draw)
            elif check is not None and not self.comparer.can_compare_again(draw):
                self.compares_values = False
                self.remarks.not_checked(check.name, "the reference does not repeat its own result")
            else:
                mismatch = Mismatch(self, violation, static, draw, fill, description, is_stale)
                raise self._explained(mismatch) from None
        except Exception as error:
            if not (draw.is_made_up and is_refusal(error)):
                raise
            self.others.remove(draw)

    def later_call(
        self, check: Check, draw: InputSet, fill: int, description: str, moved: bool = False
    ) -> None:
        """Make a further call for a check, at the first call's addresses unless it is `moved`."""
        with self.optional(check, description):
            stays = not moved and self.static.fits(draw.arguments)
            static = self.static if stays else self.runner.static_inputs(draw.arguments)
            self.call_and_explain(static, draw, fill, check, description)

    def compare_again(self) -> None:
        """Repeat the first call, after a check has made the comparison stricter."""
        self._accepted.clear()
        self.call_and_explain(self.static, self.first, poison.NAN)

    @contextlib.contextmanager
    def optional(self, check: Check, description: str) -> Iterator[None]:
        """Enter this around work after the first call. What we lack for it is NOT CHECKED."""
        try:
            with memory.shortage_as_too_large(description):
                yield
        except TooLarge:
            self.remarks.not_checked(check.name, f"there is no memory for {description}")
        except NeedsGpu as reason:
            self.remarks.not_checked(check.name, str(reason))
        except KernoptError:
            raise
        except Exception as error:
            if not still_works(self.runtime.device):
                raise
            what = f"it is right at first, and fails on {description}: {describe_error(error)}"
            check.fail(what, "see what the call has in common with the error")

    def probe_gpu(self, again: bool = False) -> None:
        """Have the checks make their probing calls, unless they already have."""
        if (self._has_probed and not again) or self.runtime.device.kind != "cuda" or not self.last:
            return
        self._has_probed, allocations, self.last = True, self.last.allocations, None
        with self.runner.series():
            for check in self.checks:
                check.probe_gpu(self, allocations)

    def new_inputs(self, number: int) -> InputSet | None:
        return self.reference.draw(number, self.answers.reads if self.compares_values else bool)

    def make_other_inputs(self, check: Check, are_needed: bool = True) -> None:
        """Fill `others`. If none can be had, the first check that needs them is NOT CHECKED."""
        if not self._has_made_others:
            self._has_made_others = True
            with self.optional(check, "another seed's inputs"):
                self._why_no_others = self._try_other_seeds()
        if are_needed and self._why_no_others:
            self.remarks.not_checked(check.name, self._why_no_others)
            self._why_no_others = None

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
            if is_extra and self.comparer.is_plainly_right(draw, result):
                return
        result = {
            name: value if is_copy and name == OUTPUT else snapshot(value)
            for name, value in result.items()
        }
        self.comparer.compare(draw, result)
        if accepted is None:
            self._accepted[draw] = result
        elif not is_extra and not identical(result, accepted):  # With dont_care's regions alike.
            self.remarks.note(NON_DETERMINISTIC)

    def result(self, draw: InputSet, returned: Any, arguments: Arguments) -> Result:
        names = self.answers.expected(draw, tuple(self._compared))
        values = {**arguments.by_name, **arguments.mutable}
        return {**{name: values.get(name) for name in names}, OUTPUT: returned}

    def is_stale(self, draw: InputSet, returned: Any, arguments: Arguments) -> bool:
        """Whether a wrong result is the very one that was right for other inputs."""
        result = self.result(draw, returned, arguments)
        return any(identical(result, r) for each, r in self._accepted.items() if each is not draw)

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

    def _try_other_seeds(self) -> str | None:
        """Return why there are no other inputs to compare on, if there are none."""
        why, device = "the inputs are the same for every seed", self.runtime.device
        needed = _ROOM_FOR_A_SEED * self.first.arguments.nbytes
        for number in range(1, 1 + _OTHER_SEEDS):
            if self.others and not memory.has_room(needed, device.kind):
                break
            try:
                with memory.shortage_as_too_large("another seed's inputs"):
                    if draw := self.new_inputs(number):
                        if self.compares_values:
                            self.answers.of(draw)
                        self.others.append(draw)
            except TooLarge:
                return "there is no memory for another seed's inputs"
            except SetupError as error:
                if not still_works(device):
                    raise
                why = "with another seed " + str(error).partition("\n")[0].replace(NOT_JUDGED, "")
        return why if not self.others and needed and self.compares_values else None

    def _show_to_checks(self, call: CheckedCall, draw: InputSet) -> None:
        inputs = call.arguments.inputs
        expected = self.answers.of(draw).returned if self.compares_values else None
        shown = Call(inputs.args, inputs.kwargs, call.returned, expected)
        for check in self.checks:
            if type(check).after_call is not Check.after_call:
                with problem_at_fault(f"the {check.name} check"):
                    try:
                        check.after_call(shown)
                    except AssertionError as failed:
                        check.fail(str(failed) or "an assertion failed")

    def _explained(self, mismatch: Mismatch) -> Violation:
        """Ask the checks for the cause. A probe's violation, raised here, goes before others."""
        violation = mismatch.violation
        with (
            contextlib.suppress(NeedsGpu, TooLarge),
            memory.shortage_as_too_large("finding the cause"),
        ):
            # The later a check stands, the more particular the causes that it knows.
            causes = (check.explain_mismatch(self, mismatch) for check in reversed(self.checks))
            violation = next(filter(None, causes), violation)
            if violation.check is None and mismatch.call:
                violation.what = (
                    f"it is right at first, but not on {mismatch.call}\n{violation.what}"
                )
            self.probe_gpu()
        return violation

    def _sort_arguments(self, draw: InputSet, call: CheckedCall, changed: list[str]) -> None:
        """Tell the buffers for results from the inputs, which must stay as they were."""
        outputs = draw.arguments.inputs.outputs
        results = {*outputs, *self._held_in(call.returned, call.arguments)}
        answer = self.answers.of(draw)
        if answer.returned is None and not outputs:
            results.update(answer.written)
        for name in call.arguments.mutable:
            if name in self._in_place or name in self.buffers:
                continue
            if name in results and name in draw.arguments.tensors and not self.answers.reads(name):
                self.buffers[name] = None
            elif name in answer.written:
                self._sort_written(name, name in changed, name in results, draw)
            elif name in changed:
                call.changed_inputs.append(name)


def _holds_the_same(returned: Any, buffer: torch.Tensor) -> bool:
    """Whether the reference returns a copy or a view of what it wrote."""
    alike = (each for each in tensors_in(returned) if is_plain(each))
    return any(same_bits(each.flatten(), buffer.flatten()) for each in alike)
