"""The `inputs` check: a change to an argument that the reference only reads."""

from pytest_kernopt.harness.arguments import StaticInputs
from pytest_kernopt.harness.candidate import CheckedCall
from pytest_kernopt.harness.check import Check
from pytest_kernopt.harness.checker import Checker
from pytest_kernopt.harness.reference import InputSet
from pytest_kernopt.harness.tensors.bits import same_bits
from pytest_kernopt.harness.tensors.compare import EXACT, describe
from pytest_kernopt.harness.tensors.pairing import pair_up


class UnchangedInputs(Check):
    name = "inputs"
    order = 30
    runs_backward = False
    remedy = (
        "write to an output or to a copy. If the change is meant, declare it as "
        'check(in_place="{}") or in the reference; under triton.autotune, also pass restore_value'
    )

    def inspect_inputs(
        self, checker: Checker, call: CheckedCall, inputs: InputSet, static: StaticInputs
    ) -> None:
        for name in call.changed_inputs:
            # This comes first, since `reads` gives the reference NaN, which can fault the GPU.
            what = _describe_change(name, call, inputs)
            if checker.reference_results.reads(name):
                self.fail(what, self.remedy.format(name))


def _describe_change(name: str, call: CheckedCall, inputs: InputSet) -> str:
    now, before = call.arguments.mutable[name], inputs.arguments.mutable[name]
    pairing = pair_up({name: now}, {name: before}, convert=False)
    changed = (pair for pair in pairing.pairs if not same_bits(pair.actual, pair.expected))
    details = [*pairing.odd_forms, *pairing.misfits, *(describe(pair, EXACT) for pair in changed)]
    return "\n".join([f"it changes its input {name}, which the reference does not", *details[:1]])
