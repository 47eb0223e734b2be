"""The calls of one check, in order. docs/checks.md lists them."""

from __future__ import annotations

import contextlib
import itertools
import time
from collections.abc import Iterator

from pytest_kernopt.backends.device import still_works
from pytest_kernopt.backends.torch import memory
from pytest_kernopt.backends.triton.autotune import Configurations
from pytest_kernopt.core.errors import (
    NOT_JUDGED,
    KernoptError,
    NeedsGpu,
    SetupError,
    TooLarge,
    describe_error,
)
from pytest_kernopt.core.settings import Check
from pytest_kernopt.harness import probes
from pytest_kernopt.harness.arguments import StaticInputs
from pytest_kernopt.harness.check import Violation, is_refusal
from pytest_kernopt.harness.checker import Trials
from pytest_kernopt.harness.checks.decoys import Decoys
from pytest_kernopt.harness.culprit import explained
from pytest_kernopt.harness.reference import InputSet
from pytest_kernopt.harness.tensors import poison as poisons

__tracebackhide__ = True

_OTHER_SEEDS = 2
# A fault that shows once in several calls gets its chance, where calls are quick.
_LEAST_REPEATS, _MOST_REPEATS, _QUICK_CALL_S = 8, 24, 0.02
_REPEATS_FOR_S = {"cuda": 0.03, "cpu": 0.25}
# A further draw takes its inputs, two results, and a reference's working memory.
_ROOM_FOR_A_DRAW = 8


class Examination:
    def __init__(self, trials: Trials) -> None:
        self.trials = trials
        self.first = trials.reference.first
        self.others: list[InputSet] = []
        self._checks = trials.checks
        self._device = trials.reference.runtime.device
        self._probed = False

    def run(self) -> None:
        """Raises a Violation."""
        with memory.shortage_as_too_large("copying the inputs"):
            slot = self.trials.caller.slot(self.first.arguments)
        try:
            self._run(slot)
        finally:
            self.trials.last = None

    def trial(self, slot: StaticInputs, draw: InputSet, poison: int, call: str | None) -> None:
        """`call` says which one this is, unless it is the first."""
        trials = self.trials
        try:
            trials.run(slot, draw, poison)
        except Violation as violation:
            if violation.check is not None:
                raise
            assert trials.last is not None
            if draw.is_made_up and not trials.is_stale(
                draw, trials.last.returned, trials.last.arguments
            ):
                self.others.remove(draw)
            elif call is not None and not trials.judge.can_judge_again(draw):
                trials.judges_values = False
                trials.remarks.not_checked("state", "the reference does not repeat its own result")
            else:
                raise self._explained(violation, slot, draw, poison, call) from None
        except Exception as error:
            if not (draw.is_made_up and is_refusal(error)):
                raise
            self.others.remove(draw)

    @contextlib.contextmanager
    def optional(self, check: Check, call: str) -> Iterator[None]:
        """Around work after the first call. What we lack for it is not the candidate's fault."""
        try:
            with memory.shortage_as_too_large(call):
                yield
        except TooLarge:
            self.trials.remarks.not_checked(check, f"there is no memory for {call}")
        except NeedsGpu as reason:
            self.trials.remarks.not_checked(check, str(reason))
        except KernoptError:
            raise
        except Exception as error:
            if not still_works(self._device):
                raise
            what = f"it is right at first, and fails on {call}: {describe_error(error)}"
            raise Violation(check, what, "see what the call has in common with the error") from None

    def _run(self, slot: StaticInputs) -> None:
        trials, checks = self.trials, self._checks
        self.trial(slot, self.first, poisons.NAN, None)
        if "state" in checks or "poison" in checks:
            self._later("state", slot, self.first, poisons.HUGE, "its second call")
        self._probe(slot)
        if "state" in checks or "timed" in checks or "decoys" in checks:
            with self.optional("state", "another seed's inputs"):
                self._draw_others()
        if trials.judges_values:
            with self.optional("decoys", "the decoys"):
                self._try_decoys(slot)
        if "state" in checks and trials.judges_values:
            with trials.caller.noticing_tampering():
                self._vary_values_and_addresses(slot)
        elif "poison" in checks and trials.buffers:
            self._later("poison", slot, self.first, poisons.NAN, "its third call")
        wants_configs = self._device.interpreter and "configs" not in checks.off
        if wants_configs or "configs" in checks:
            self._each_configuration(slot)

    def _later(
        self, check: Check, slot: StaticInputs, draw: InputSet, poison: int, call: str
    ) -> None:
        with self.optional(check, call):
            self.trial(slot if slot.fits(draw.arguments) else self._slot(draw), draw, poison, call)

    def _slot(self, draw: InputSet) -> StaticInputs:
        return self.trials.caller.slot(draw.arguments)

    def _probe(self, slot: StaticInputs) -> None:
        if self._probed or self._device.kind != "cuda" or self.trials.last is None:
            return
        self._probed = True
        allocations, call_s = self.trials.last.allocations, self.trials.quickest_s
        self.trials.last = None
        with self.trials.caller.noticing_tampering():
            if "streams" in self._checks:
                with self.optional("streams", "a call with its streams held"):
                    probes.with_streams_held(self.trials, slot, self.first, call_s)
            if "bounds" in self._checks:
                with self.optional("bounds", "inputs that lie against guard pages"):
                    probes.against_guard_pages(self.trials, self.first, allocations, call_s)

    def _draw_others(self) -> None:
        why = "the inputs are the same for every seed"
        needed = _ROOM_FOR_A_DRAW * self.first.arguments.nbytes
        for number in range(1, 1 + _OTHER_SEEDS):
            if self.others and not memory.has_room(needed, self._device.kind):
                break
            try:
                if draw := self.trials.draw(number):
                    if self.trials.judges_values:
                        self.trials.answers.of(draw)
                    self.others.append(draw)
            except SetupError as error:
                if isinstance(error, TooLarge) or not still_works(self._device):
                    raise
                why = "with another seed " + str(error).partition("\n")[0].replace(NOT_JUDGED, "")
        if not self.others and self.first.arguments.nbytes and self.trials.judges_values:
            self.trials.remarks.not_checked("state", why)

    def _try_decoys(self, slot: StaticInputs) -> None:
        trials, judge = self.trials, self.trials.judge
        decoys = Decoys(trials)
        if "outputs" in self._checks:
            decoys.try_nan()
        if "decoys" in self._checks:
            decoys.try_all([each for each in self.others if not each.is_made_up])
        if judge.allowance.tightened or judge.own_check_passes_nan:
            trials.forget_accepted()
            self.trial(slot, self.first, poisons.NAN, None)

    def _vary_values_and_addresses(self, slot: StaticInputs) -> None:
        last = self.others[-1] if self.others else self.first
        if self.others:
            call = "new values at the same addresses"
            self._later("state", slot, self.others[0], poisons.NAN, call)
        if last is self.first or last in self.others:
            call = "inputs at new addresses"
            with self.optional("state", call):
                # Not the values that were last at the old addresses.
                draw = last if len(self.others) > 1 else self.first
                self.trial(self._slot(draw), draw, poisons.HUGE_NEGATIVE, call)

        until = time.perf_counter() + _REPEATS_FOR_S[self._device.kind]
        for number, poison in zip(range(_MOST_REPEATS), itertools.cycle(poisons.POISONS)):
            call_s = self.trials.quickest_s
            is_owed = number < _LEAST_REPEATS and call_s < _QUICK_CALL_S
            if not is_owed and time.perf_counter() + call_s > until:
                break
            draws = [self.first, *self.others]
            self._later("state", slot, draws[number % len(draws)], poison, "a later call")

    def _each_configuration(self, slot: StaticInputs) -> None:
        if not self.trials.reference.runtime.triton.has_tuned() or not self.trials.judges_values:
            return
        configurations, number = Configurations(), 0
        while number < configurations.count:
            try:
                with self.optional("configs", "another configuration"), configurations.turn(number):
                    self._probed = False
                    self.trials.run(slot, self.first, poisons.NAN)
                    self._probe(slot)
            except Violation as violation:
                violation.what += "".join(f"\n  with {each}" for each in configurations.forced)
                if violation.check is None:
                    why, fix = "a configuration that did not win is wrong", "correct or remove it"
                    raise violation.explained_by("configs", why, fix) from None
                raise
            number += 1

    def _explained(
        self,
        violation: Violation,
        slot: StaticInputs,
        draw: InputSet,
        poison: int,
        call: str | None,
    ) -> Violation:
        """A stray read or an unjoined stream, which raise here, go before other causes."""
        with (
            contextlib.suppress(NeedsGpu, TooLarge),
            memory.shortage_as_too_large("finding the cause"),
        ):
            violation = explained(violation, self.trials, slot, draw, poison, call)
            self._probe(slot)
        return violation
