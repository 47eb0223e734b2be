"""The errors of a case's outputs as a whole, with the runs of the reference that they take."""

import weakref
from dataclasses import dataclass, field

import numpy as np

from pytest_kernopt.backends.torch.memory import is_plain
from pytest_kernopt.core.settings import is_gradient
from pytest_kernopt.harness.check import Remarks
from pytest_kernopt.harness.reference import InputSet
from pytest_kernopt.harness.reference_results import ReferenceResults
from pytest_kernopt.harness.tensors import accuracy, tolerances
from pytest_kernopt.harness.tensors.accuracy import Accuracy
from pytest_kernopt.harness.tensors.pairing import Pair, leaves

# A result further from the reference's than this is no rounding of it.
ANOTHER_ANSWER = 0.1
# The inputs move by as much as a kernel rounds, so that some draw tips what that has tipped.
_JUMP_DRAWS, _LEAST_JUMP_JITTER = 8, 4e-6
# A smooth function moves by less than this many times the jitter.
_TIMES_SMOOTH = 10
_TIMES_JUMP = 1.5
# A gradient that is further off than this as a whole could hide a fault among its jumps.
_DOUBTFUL = 0.02


@dataclass
class _Output:
    """What is known of one output on one set of inputs. It holds samples, which are small."""

    accuracy: Accuracy
    # This is the latest result's.
    actual: np.ndarray
    has_tried_float64: bool = False
    jittered: list[np.ndarray] | None = None
    # These are of the draws in which a gradient jumped, and its largest jump.
    jumped: list[np.ndarray] = field(default_factory=list)
    jump: float = 0.0
    has_needed_jump: bool = False


def accuracy_of(results: ReferenceResults, inputs: InputSet, pair: Pair) -> Accuracy:
    """Return the measure for one of the reference's outputs on these inputs."""
    tensors = inputs.arguments.tensors.items()
    plain = {name: tensor for name, tensor in tensors if is_plain(tensor)}
    return Accuracy(pair, plain, results.of(inputs).written.keys())


class WholeErrors:
    """The measuring and judging of one case's outputs. The first inputs' figures go on record."""

    def __init__(self, results: ReferenceResults, remarks: Remarks) -> None:
        self.results = results
        self._first = results.reference.first
        self._outputs = weakref.WeakKeyDictionary[InputSet, dict[str, _Output]]()
        self._have_jumps = weakref.WeakSet[InputSet]()
        self._remarks = remarks
        remarks.facts["errors"] = {}

    def measure(self, inputs: InputSet, pair: Pair) -> None:
        """Take the sample of a result, which the other methods then speak of."""
        output = self._output(inputs, pair)
        output.actual = output.accuracy.sample(pair.actual)
        self._record(inputs, pair.name)

    def is_another_answer(self, inputs: InputSet, pair: Pair) -> bool:
        """Return whether the result is too far from the reference's to be a rounding of it."""
        output = self._outputs[inputs][pair.name]
        errors = output.accuracy.errors(output.actual)
        return errors is None or errors.difference > ANOTHER_ANSWER

    def has_exact(self, inputs: InputSet, pair: Pair) -> bool:
        """Return whether the reference's own error is known."""
        return self._with_float64(inputs, pair).accuracy.exact is not None

    def finding(self, inputs: InputSet, pair: Pair) -> str | None:
        """Return what is wrong with the result as a whole. The dearer runs are made only then."""
        output = self._outputs[inputs][pair.name]
        measure, actual = output.accuracy, output.actual
        if not np.isfinite(actual).all() or measure.is_plainly_right(actual):
            return None
        if self._with_float64(inputs, pair).jittered is None and not measure.finding(actual):
            return None
        if output.jittered is None:
            output.jittered = []
            if pair.expected.itemsize > 1:
                jitter = self.results.jitter(accuracy.rounding_size(pair.precision))
                moved = self.results.jittered(inputs, jitter)
                if (part := self.results.part_of(moved, inputs, pair)) is not None:
                    output.jittered.append(measure.sample(part))
        if (finding := measure.finding(actual, output.jittered)) and self.jump(inputs, pair):
            return measure.finding(actual, output.jittered + output.jumped)
        return finding

    def jump(self, inputs: InputSet, pair: Pair) -> float:
        """Return the atol for a gradient that jumps when the inputs move by a rounding, or 0.

        A kink such as ReLU's does that, and either side of it is right.
        """
        if not is_gradient(pair.name) or not accuracy.suits(pair):
            return 0.0
        self.measure(inputs, pair)
        output = self._output(inputs, pair)
        if output.accuracy.errors(output.actual) is None:
            return 0.0
        if inputs not in self._have_jumps:
            self._have_jumps.add(inputs)
            self._find_jumps(inputs)
        output.has_needed_jump = bool(output.jump)
        return _TIMES_JUMP * output.jump

    def tell_of_jumps(self, inputs: InputSet, pair: Pair) -> None:
        """Say so if a gradient has passed only since the reference's jumps."""
        output = self._output(inputs, pair)
        if not output.has_needed_jump or not (errors := output.accuracy.errors(output.actual)):
            return
        why = "the reference's jumps when the inputs move by a rounding, as at a kink or a tie"
        if errors.difference > _DOUBTFUL:
            self._remarks.warn(
                f"WEAK CHECK: {pair.name} is over {_DOUBTFUL:.0%} off, and passes as {why}"
            )
        else:
            self._remarks.note(f"the {pair.name} passes as {why}")

    def _find_jumps(self, inputs: InputSet) -> None:
        results = self.results
        pairs = list(filter(accuracy.suits, leaves(results.expected(inputs)).values()))
        rounding = max(accuracy.rounding_size(pair.precision) for pair in pairs)
        size = max(rounding, _LEAST_JUMP_JITTER)
        jitter, unmoved = results.jitter(size), results.in_float64(inputs) or results.of(inputs)
        for _ in range(_JUMP_DRAWS):
            moved = results.jittered(inputs, jitter)
            for pair in pairs:
                before, after = (results.part_of(run, inputs, pair) for run in (unmoved, moved))
                if before is None or after is None:
                    continue
                smooth = _TIMES_SMOOTH * max(size, accuracy.rounding_size(after.dtype))
                largest = float(before.abs().nan_to_num(posinf=0).max())
                if (jump := tolerances.atol_for(before, after, 1, 0)) > smooth * largest:
                    output = self._output(inputs, pair)
                    output.jump = max(output.jump, jump)
                    output.jumped.append(output.accuracy.sample(after))

    def lines(self, inputs: InputSet, pair: Pair) -> list[str]:
        """Return a line with both sides' errors for a result that fails, if it has such errors."""
        if not accuracy.suits(pair):
            return []
        self.measure(inputs, pair)
        output = self._with_float64(inputs, pair)
        self._record(inputs, pair.name, has_failed=True)
        errors = output.accuracy.errors(output.actual)
        # The sample may have missed the few elements that are wrong.
        return [accuracy.describe_errors(errors)] if errors and errors.difference else []

    def complete_record(self) -> None:
        """Add the errors against float64 to the figures on record."""
        pairs = leaves(
            self.results.expected(self._first, tuple(self.results.of(self._first).whole))
        )
        for name in self._outputs.get(self._first, {}):
            self._with_float64(self._first, pairs[name])
        self.results.forget_float64()

    def _output(self, inputs: InputSet, pair: Pair) -> _Output:
        outputs = self._outputs.setdefault(inputs, {})
        if pair.name not in outputs:
            outputs[pair.name] = _Output(accuracy_of(self.results, inputs, pair), np.empty(0))
        return outputs[pair.name]

    def _with_float64(self, inputs: InputSet, pair: Pair) -> _Output:
        output = self._outputs[inputs][pair.name]
        if not output.has_tried_float64 and output.accuracy.exact is None:
            output.has_tried_float64 = True
            output.accuracy.use_exact(self.results.exact(inputs, pair))
            self._record(inputs, pair.name)
        return output

    def _record(self, inputs: InputSet, name: str, has_failed: bool = False) -> None:
        output = self._outputs[inputs][name]
        is_wanted = len(output.actual) and (inputs is self._first or has_failed)
        if is_wanted and (errors := output.accuracy.errors(output.actual)):
            self._remarks.facts["errors"] = {**self._remarks.facts["errors"], name: errors}
