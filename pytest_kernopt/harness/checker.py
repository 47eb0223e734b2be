"""The sequence of calls that `Case.check` makes, and what the checks share.

The sequence knows the steps of `Check`, and no check by its name.
"""

from __future__ import annotations

import contextlib
import functools
import math
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from pytest_kernopt.backends.device import still_works
from pytest_kernopt.backends.torch import memory
from pytest_kernopt.backends.torch.memory import is_plain
from pytest_kernopt.core import errors
from pytest_kernopt.harness.arguments import Arguments, StaticInputs
from pytest_kernopt.harness.candidate import CandidateRunner, CheckedCall
from pytest_kernopt.harness.check import Call, Check, Remarks, Violation, is_refusal
from pytest_kernopt.harness.comparer import Comparer
from pytest_kernopt.harness.comparisons.hints import hint_for
from pytest_kernopt.harness.options import CheckOptions
from pytest_kernopt.harness.reference import InputSet, ReferenceRunner
from pytest_kernopt.harness.reference_results import ReferenceResults
from pytest_kernopt.harness.spec import CaseSpec
from pytest_kernopt.harness.tensors import poison
from pytest_kernopt.harness.tensors.bits import same_bits
from pytest_kernopt.harness.tensors.cloning import snapshot, tensors_in
from pytest_kernopt.harness.tensors.compare import identical
from pytest_kernopt.harness.tensors.pairing import OUTPUT, OutputMap, Pairing, leaves

NON_DETERMINISTIC = "non-deterministic: the result varies from call to call, within tolerance"
NOT_REPEATABLE = "the reference does not repeat its own result"
_OTHER_SEEDS = 2
# Another seed takes its inputs, two results, and a reference's working memory.
_ROOM_FOR_A_SEED = 8


@dataclass
class Mismatch:
    """A call that gave wrong values, whose cause the checks may look for by calling again."""

    checker: Checker
    violation: Violation
    static: StaticInputs
    inputs: InputSet
    fill: int
    # This says which call it was, in words, or is None for the first.
    call: str | None
    # If set, the result is the very one that was right for other inputs.
    is_stale: bool

    def passes(self, fill: int | None) -> bool:
        """Call again with this fill, and return whether the values are right."""
        try:
            self.checker.call(self.static, self.inputs, fill)
        except Violation as again:
            if not again.is_mismatch or not still_works(self.checker.runtime.device):
                raise
            return False
        return True

    @functools.cached_property
    def passes_when_repeated(self) -> bool:
        """Whether the same call, made once more, gives the right values."""
        return self.passes(self.fill)


class Checker:
    """The checking of one case. `run` leads the sequence, and the checks use the other methods."""

    static: StaticInputs

    def __init__(self, runner: CandidateRunner, options: CheckOptions, remarks: Remarks) -> None:
        self.runner = runner
        self.reference = runner.reference
        self.runtime = runner.runtime
        self.checks = runner.checks
        self.options = options
        self.remarks = remarks
        self.reference_results = ReferenceResults(self.reference, options)
        self.comparer = Comparer(self.reference_results, self.checks)
        self.first = self.reference.first
        # `make_other_inputs` puts the inputs of other seeds here.
        self.others: list[InputSet] = []
        # This is False with no reference, or with one that does not repeat itself.
        self.compares_values = runner.spec.reference is not None
        # These arguments hold a result, and the reference does not read their contents.
        self.buffers: dict[str, None] = {}
        # A call changes these arguments, so they must be restored for the next.
        self.changed: dict[str, None] = {}
        # This is the checker of the case's backward pass, once that has passed.
        self.backward: Checker | None = None
        # If set, the candidate lacks some of the reference's gradients, which was only a warning.
        self.lacks_gradients = False
        # On a derived shape, this is the checker of the case's own.
        self.parent: Checker | None = None
        # A check sets this to verify more of a call than its result. It takes `verify`'s arguments.
        self.verify_more: Callable[[InputSet, Any, Arguments], None] | None = None
        self.is_backward = runner.spec.forward is not None
        self.last: CheckedCall | None = None
        self.quickest_s = math.inf
        self._in_place = options.in_place_names(self.first.arguments)
        self._compared: dict[str, None] = {}
        self._accepted = weakref.WeakKeyDictionary[InputSet, OutputMap]()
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
            if self.compares_values and not self.reference_results.expected(self.first):
                self.remarks.not_checked("the values", "neither side returns or changes anything")
            if repeating := [check for check in self.checks if check.needs_second_call]:
                self.later_call(repeating[0], self.first, poison.HUGE, "its second call")
            self.probe_gpu()
            for check in self.checks:
                check.make_calls(self)
        finally:
            self.last = None
            del self.static

    def call(
        self,
        static: StaticInputs,
        inputs: InputSet,
        fill: int | None,
        function: Callable[..., Any] | None = None,
    ) -> None:
        """Call the candidate on these inputs, and raise a Violation unless all is well.

        `function` is another way of calling it, whose result may differ in its last bits.
        """
        self.last = None  # Otherwise its output would take up memory during this call.
        arguments = static.load(inputs.arguments)
        call = self.last = self.runner.call(arguments, fill, self.buffers, function=function)
        self.quickest_s = min(self.quickest_s, call.seconds)
        changed = call.arguments.changed_from(inputs.arguments)
        self.changed.update(dict.fromkeys(changed))
        is_new = self.compares_values and inputs not in self._accepted
        # It is copied now, in case the reference writes to the very buffer that was returned.
        returned = snapshot(call.returned) if is_new else call.returned
        if self.compares_values and not self.is_backward:  # That may write to any of them.
            self._sort_arguments(inputs, call, changed)
        for check in self.checks:
            check.inspect_inputs(self, call, inputs, static)
        try:
            if self.compares_values:
                self.verify(inputs, returned, call.arguments, is_new, function is not None)
        except Violation as violation:
            if violation.is_mismatch:  # A check may name the cause, or trip over the bad output.
                with contextlib.suppress(errors.SetupError):
                    self._show_to_checks(call, inputs)
            raise
        self._show_to_checks(call, inputs)

    def call_and_explain(
        self,
        static: StaticInputs,
        inputs: InputSet,
        fill: int,
        check: Check | None = None,
        description: str | None = None,
    ) -> None:
        """Make a call, and if its values are wrong, have the checks look for the cause.

        For any call but the first, `check` asked for it and `description` says which one it is.
        """
        try:
            self.call(static, inputs, fill)
        except Violation as violation:
            if violation.check is not None or not still_works(self.runtime.device):
                raise
            assert self.last is not None
            is_stale = self.is_stale(inputs, self.last.returned, self.last.arguments)
            if inputs.is_made_up and not is_stale:
                self.others.remove(inputs)
            elif check is not None and not self.comparer.can_compare_again(inputs):
                self.stop_comparing(check, NOT_REPEATABLE)
            else:
                mismatch = Mismatch(self, violation, static, inputs, fill, description, is_stale)
                raise self._explained(mismatch) from None
        except Exception as error:
            if not (inputs.is_made_up and is_refusal(error)):
                raise
            self.others.remove(inputs)

    def later_call(
        self, check: Check, inputs: InputSet, fill: int, description: str, moved: bool = False
    ) -> None:
        """Make a further call for a check, at the first call's addresses unless it is `moved`."""
        with self.optional(check, description):
            stays = not moved and self.static.fits(inputs.arguments)
            static = self.static if stays else self.runner.static_inputs(inputs.arguments)
            self.call_and_explain(static, inputs, fill, check, description)

    def compare_again(self) -> None:
        """Repeat the first call, after a check has made the comparison stricter."""
        self._accepted.clear()
        self.call_and_explain(self.static, self.first, poison.NAN)

    def stop_comparing(self, check: Check, why: str) -> None:
        """Compare no more values, and say that this check is therefore NOT CHECKED."""
        self.compares_values = False
        self.remarks.not_checked(check.name, why)

    @contextlib.contextmanager
    def optional(self, check: Check, description: str) -> Iterator[None]:
        """Run a check's further work. If memory or a GPU is lacking, the check is NOT CHECKED.

        An exception from the candidate fails the check, since its first call has passed.
        """
        try:
            with memory.shortage_as_too_large(description):
                yield
        except errors.TooLarge:
            self.remarks.not_checked(check.name, f"there is no memory for {description}")
        except errors.NeedsGpu as reason:
            self.remarks.not_checked(check.name, str(reason))
        except errors.KernoptError:
            raise
        except Exception as error:
            if not still_works(self.runtime.device):
                raise
            said = errors.describe_error(error)
            what = f"it is right at first, and fails on {description}: {said}"
            check.fail(what, "see what the call has in common with the error")

    def probe_gpu(self, again: bool = False) -> None:
        """Have the checks make their probing calls, unless they already have."""
        if (self._has_probed and not again) or self.runtime.device.kind != "cuda" or not self.last:
            return
        self._has_probed = True
        allocations, self.last = self.last.allocations, None
        with self.runner.series():
            for check in self.checks:
                check.probe_gpu(self, allocations)

    def on_another_shape(self, spec: CaseSpec) -> Checker:
        """Return a checker for a derived shape. Raise SetupError if the reference cannot run it."""
        reference = ReferenceRunner(spec, self.runtime, on_benchmark_shape=False)
        checks = [type(check)() for check in self.checks if check.runs_on_derived_shapes]
        runner = CandidateRunner(reference, checks, self.runner.watch_interpreter)
        checker = Checker(runner, self.options, Remarks())
        checker.parent = self
        if spec.reference is not None:
            checker.reference_results.of(checker.first)
        return checker

    def new_inputs(self, number: int) -> InputSet | None:
        """Return the inputs of the seed plus `number`, or None if no other inputs can be made."""
        is_read = self.reference_results.reads if self.compares_values else lambda name: True
        return self.reference.other_inputs(number, is_read)

    def make_other_inputs(self, check: Check, are_needed: bool = True) -> None:
        """Fill `others`. If none can be had, the first check that needs them is NOT CHECKED."""
        if not self._has_made_others:
            self._has_made_others = True
            with self.optional(check, "another seed's inputs"):
                self._why_no_others = self._try_other_seeds()
        if are_needed and self._why_no_others:
            self.remarks.not_checked(check.name, self._why_no_others)
            self._why_no_others = None

    def drop_refused_inputs(self, check: Check) -> None:
        """Drop the made-up inputs that the candidate refuses, before a check relies on them."""
        untried = [one for one in self.others if one.is_made_up and one not in self._accepted]
        for inputs in untried:
            with self.optional(check, "scaled inputs"):
                arguments = self.runner.static_inputs(inputs.arguments).load(inputs.arguments)
                try:
                    self.runner.call(arguments, poison.NAN, self.buffers)
                except Exception as error:
                    if not is_refusal(error):
                        raise
                    self.others.remove(inputs)

    def verify(
        self,
        inputs: InputSet,
        returned: Any,
        arguments: Arguments,
        is_copy: bool = False,
        is_extra: bool = False,
    ) -> None:
        """Raise a Violation unless a call's result is right.

        `is_copy` says that `returned` may be kept and written to. A call that `is_extra`, such as a
        timed one, may take a quicker test and adds no note.
        """
        result, accepted = self.result(inputs, returned, arguments), self._accepted.get(inputs)
        if accepted is not None:
            varies = is_extra and NON_DETERMINISTIC in self.remarks.notes
            if not varies and identical(result, accepted):
                return
            if is_extra and self.comparer.is_plainly_right(inputs, result):
                return
        result = {
            name: value if is_copy and name == OUTPUT else snapshot(value)
            for name, value in result.items()
        }
        self.comparer.compare(inputs, result)
        if accepted is None:
            self._accepted[inputs] = result
        elif not is_extra and not identical(result, accepted):  # dont_care's regions now agree.
            self.remarks.note(NON_DETERMINISTIC)

    def result(self, inputs: InputSet, returned: Any, arguments: Arguments) -> OutputMap:
        """Return what is compared of a call: what it returned, and the arguments with results."""
        names = self.reference_results.expected(inputs, tuple(self._compared))
        values = {**arguments.by_name, **arguments.mutable}
        return {**{name: values.get(name) for name in names}, OUTPUT: returned}

    def verify_extra(
        self, check: Check, inputs: InputSet, returned: Any, arguments: Arguments
    ) -> Violation | None:
        """Return what is wrong with the result of a check's own call, if it can be held to one."""
        try:
            self.verify(inputs, returned, arguments, is_extra=True)
            if self.verify_more is not None:
                self.verify_more(inputs, returned, arguments)
        except Violation as violation:
            if inputs.is_made_up and not self.is_stale(inputs, returned, arguments):
                return None
            if self.comparer.can_compare_again(inputs):
                return violation
            self.stop_comparing(check, NOT_REPEATABLE)
        return None

    def accepted(self, inputs: InputSet) -> OutputMap:
        """Return the first result that passed on these inputs. It is empty if none has."""
        return self._accepted.get(inputs, {})

    def first_pairing(self) -> Pairing:
        """Pair the result that passed on the first inputs with the reference's."""
        accepted = self.accepted(self.first)
        expected = self.reference_results.expected(self.first, tuple(accepted))
        return self.comparer.pair(self.first, accepted, expected, convert=True)

    def is_stale(self, inputs: InputSet, returned: Any, arguments: Arguments) -> bool:
        """Return whether a wrong result is the very one that was right for other inputs."""
        result = self.result(inputs, returned, arguments)
        earlier = (accepted for other, accepted in self._accepted.items() if other is not inputs)
        return any(identical(result, accepted) for accepted in earlier)

    def _sort_arguments(self, inputs: InputSet, call: CheckedCall, changed: list[str]) -> None:
        """Tell the buffers for results from the inputs, which must stay as they were."""
        results = {*inputs.outputs, *self._held_in(call.returned, call.arguments)}
        theirs = self.reference_results.of(inputs)
        if theirs.returned is None and not inputs.outputs:
            results.update(theirs.written)
        for name in call.arguments.mutable:
            if name in self._in_place or name in self.buffers:
                continue
            if name in results and self._is_unread_tensor(inputs, name):
                self.buffers[name] = None
            elif name in theirs.written:
                self._sort_written(name, name in changed, name in results, inputs)
            elif name in changed:
                call.changed_inputs.append(name)

    def _sort_written(self, name: str, is_changed: bool, is_result: bool, inputs: InputSet) -> None:
        """Decide whether an argument that the reference writes to is compared, and is a buffer."""
        theirs = self.reference_results.of(inputs)
        if is_result and (inputs.outputs or theirs.returned is None):
            return
        written = theirs.written[name]
        if any(written is tensor for tensor in tensors_in(theirs.returned)):
            return
        is_buffer = self._is_unread_tensor(inputs, name)
        if is_changed:
            self._compared[name] = None
            if is_buffer:
                self.buffers[name] = None
        elif not (is_buffer and _holds_the_same(theirs.returned, written)):
            self.remarks.warn(
                f"NOT CHECKED: the reference changes {name}, and the candidate does not. "
                "If it must, declare in_place"
            )

    def _is_unread_tensor(self, inputs: InputSet, name: str) -> bool:
        return name in inputs.arguments.tensors and not self.reference_results.reads(name)

    def _held_in(self, returned: Any, arguments: Arguments) -> list[str]:
        """Return the names of the arguments that share memory with what was returned."""
        outputs = (pair.actual for pair in leaves({OUTPUT: returned}).values())
        storages = {output.untyped_storage() for output in outputs if is_plain(output)}
        plain = {name: tensor for name, tensor in arguments.tensors.items() if is_plain(tensor)}
        return [name for name, tensor in plain.items() if tensor.untyped_storage() in storages]

    def _try_other_seeds(self) -> str | None:
        """Fill `others`, and return why there are no other inputs to compare on, if so."""
        why, device = "the inputs are the same for every seed", self.runtime.device
        needed = _ROOM_FOR_A_SEED * self.first.arguments.nbytes
        for number in range(1, 1 + _OTHER_SEEDS):
            if self.others and not memory.has_room(needed, device.kind):
                break
            try:
                with memory.shortage_as_too_large("another seed's inputs"):
                    if inputs := self.new_inputs(number):
                        if self.compares_values:
                            self.reference_results.of(inputs)
                        self.others.append(inputs)
            except errors.TooLarge:
                return "there is no memory for another seed's inputs"
            except errors.SetupError as error:
                if not still_works(device):
                    raise
                first_line = str(error).partition("\n")[0]
                why = "with another seed " + first_line.replace(errors.NOT_JUDGED, "")
        return why if not self.others and needed and self.compares_values else None

    def _show_to_checks(self, call: CheckedCall, inputs: InputSet) -> None:
        """Run the public step, `after_call`, of the checks that have one."""
        if self.is_backward:
            return
        given = call.arguments.inputs
        expected = self.reference_results.of(inputs).returned if self.compares_values else None
        shown = Call(given.args, given.kwargs, call.returned, expected)
        for check in self.checks:
            if type(check).after_call is not Check.after_call:
                with errors.problem_at_fault(f"the {check.name} check"):
                    try:
                        returned = check.after_call(shown)
                    except AssertionError as failed:
                        check.fail(str(failed) or "an assertion failed")
                    if returned is not None and not returned:
                        check.fail(f"its after_call returned {returned!r}")

    def _explained(self, mismatch: Mismatch) -> Violation:
        """Ask the checks for the cause. A probe's violation, raised here, goes before others."""
        violation = mismatch.violation
        with (
            contextlib.suppress(errors.NeedsGpu, errors.TooLarge),
            memory.shortage_as_too_large("finding the cause"),
            # Otherwise a read of uncleared shared memory would come and go, as a race does.
            self.runtime.access.keeping_shared_memory(),
        ):
            # The later a check stands, the more particular the causes that it knows.
            causes = (check.explain_mismatch(self, mismatch) for check in reversed(self.checks))
            violation = next(filter(None, causes), violation)
            if violation.check is None and not self.comparer.uses_own_check:
                self._point_to_a_comparison(mismatch)
            if violation.check is None and mismatch.call:
                why = f"it is right at first, but not on {mismatch.call}"
                violation.what = f"{why}\n{violation.what}"
            self.probe_gpu()
        return violation

    def _point_to_a_comparison(self, mismatch: Mismatch) -> None:
        """Say so if the result may be one of several right answers, and name the comparison."""
        if self.last is None or self.is_backward:
            return
        inputs = mismatch.inputs
        result = self.result(inputs, self.last.returned, self.last.arguments)
        expected = self.reference_results.expected(inputs, tuple(result))
        with contextlib.suppress(errors.SetupError):
            is_random = self.reference_results.is_random(inputs)
            if hint := hint_for(result, expected, inputs.arguments.inputs, is_random):
                mismatch.violation.what += f"\n  {hint.cause}"
                mismatch.violation.remedy = hint.remedy


def _holds_the_same(returned: Any, buffer: torch.Tensor) -> bool:
    """Return whether the reference returns a copy or a view of what it wrote."""
    tensors = filter(is_plain, tensors_in(returned))
    return any(same_bits(tensor.flatten(), buffer.flatten()) for tensor in tensors)
