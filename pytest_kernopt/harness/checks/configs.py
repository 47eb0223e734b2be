"""The `configs` check: each configuration of an autotuned Triton kernel, not only the winner."""

from pytest_kernopt.backends.triton.autotune import AUTOTUNING, ForcedConfiguration
from pytest_kernopt.core.records import Device
from pytest_kernopt.harness.check import Check, Violation
from pytest_kernopt.harness.checker import Checker
from pytest_kernopt.harness.tensors import poison


class Configs(Check):
    name = "configs"
    order = 140
    default = False
    remedy = "correct or remove it"
    relies_on = (AUTOTUNING,)

    def is_on(self, switched: bool | None, device: Device) -> bool:
        """Run unasked in the interpreter, which cannot tell which configuration would win."""
        return device.interpreter if switched is None else switched

    def make_calls(self, checker: Checker) -> None:
        autotuners, number, count = checker.runtime.autotuners, 0, 1
        while number < count and autotuners.have_tuned() and checker.compares_values:
            policy = ForcedConfiguration(number)
            try:
                with checker.optional(self, "another configuration"), autotuners.following(policy):
                    checker.call(checker.static, checker.first, poison.NAN)
                    checker.probe_gpu(again=True)
            except Violation as violation:
                violation.what += "".join(f"\n  with {forced}" for forced in policy.forced)
                if violation.check is None:
                    why = "a configuration that did not win is wrong"
                    raise self.explained(violation, why) from None
                raise
            number, count = number + 1, max(count, policy.count)
