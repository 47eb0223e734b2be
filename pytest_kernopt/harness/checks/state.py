"""The `state` check: a result that depends on earlier calls, on addresses or on chance."""

import itertools

from pytest_kernopt.harness.check import Check, Violation
from pytest_kernopt.harness.checker import Checker, Mismatch
from pytest_kernopt.harness.tensors import poison

# A fault that shows once in several calls gets its chance, where calls are quick.
_LEAST_REPEATS, _MOST_REPEATS, _QUICK_CALL_S = 8, 24, 0.02
_REPEATS_FOR_S = {"cuda": 0.03, "cpu": 0.25}
_FIRST_CALL = (
    "under triton.autotune every trial runs the kernel: pass reset_to_zero for an output that is "
    "added to, and restore_value for one that is changed in place"
)
_RACE = "look for a missing barrier or atomic, and for a counter or workspace that is never reset"
_VALUES = (
    "look for an error that the first seed's values happened to hide, or for something that is "
    "kept from an earlier call"
)


class State(Check):
    name = "state"
    order = 60
    remedy = "compute the result in every call; an address, a shape or an id says nothing of values"
    needs_second_call = True
    runs_on_derived_shapes = False

    def make_calls(self, checker: Checker) -> None:
        checker.make_other_inputs(self)
        if checker.compares_values:
            with checker.runner.series():
                self._vary_values_and_addresses(checker)
                self._repeat(checker)

    def explain_mismatch(self, checker: Checker, mismatch: Mismatch) -> Violation | None:
        found, call = mismatch.violation, mismatch.call
        if mismatch.is_stale:
            return self.explained(found, f"on {call} it returns the result of earlier inputs")
        if mismatch.passes_when_repeated:
            if call is None:
                why = "its first call is wrong, and the next one is right"
                return self.explained(found, why, _FIRST_CALL)
            why = f"it is only sometimes wrong: on {call}, and not when that is repeated"
            return self.explained(found, why, _RACE)
        if call is None:
            return None
        why = f"it is right at first, and wrong on {call}"
        if mismatch.inputs is checker.first:
            return self.explained(found, why, _RACE)
        mismatch.static = checker.runner.static_inputs(mismatch.inputs.arguments)
        if mismatch.passes(mismatch.fill):
            return self.explained(found, f"{why}, though not at other addresses")
        return self.explained(found, f"{why} (the seed plus {mismatch.inputs.number})", _VALUES)

    def _vary_values_and_addresses(self, checker: Checker) -> None:
        others = checker.others
        last = others[-1] if others else checker.first
        if others:
            checker.later_call(self, others[0], poison.NAN, "new values at the same addresses")
        if last is checker.first or last in others:
            # These are not the values that were last at the old addresses.
            inputs = last if len(others) > 1 else checker.first
            call = "inputs at new addresses"
            checker.later_call(self, inputs, poison.HUGE_NEGATIVE, call, moved=True)

    def _repeat(self, checker: Checker) -> None:
        until = checker.runtime.access.clock() + _REPEATS_FOR_S[checker.runtime.device.kind]
        for number, fill in zip(range(_MOST_REPEATS), itertools.cycle(poison.POISONS)):
            is_owed = number < _LEAST_REPEATS and checker.quickest_s < _QUICK_CALL_S
            if not is_owed and checker.runtime.access.clock() + checker.quickest_s > until:
                break
            input_sets = [checker.first, *checker.others]
            checker.later_call(self, input_sets[number % len(input_sets)], fill, "a later call")
