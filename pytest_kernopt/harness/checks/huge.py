"""The `huge` check: dense inputs of more than 2**31 elements, where 32-bit offsets wrap."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator

import torch

from pytest_kernopt.backends.device import still_works
from pytest_kernopt.backends.torch import memory
from pytest_kernopt.backends.torch.memory import is_plain
from pytest_kernopt.core import errors
from pytest_kernopt.harness.arguments import Arguments
from pytest_kernopt.harness.check import Check, Violation, is_refusal
from pytest_kernopt.harness.checker import Checker
from pytest_kernopt.harness.spec import CaseSpec, Inputs

# The last rows begin past 2**31, and do not only end there.
_ELEMENTS = 2**31 + 2**26
# The size is reached in steps of this factor, whose times tell whether the next is too slow.
_STEP, _MOST_STEPS = 16, 3
_SLOWEST_S = 20.0
# On the host, running out of memory would end the process, so this many copies must fit.
_COPIES_ON_THE_HOST, _COPIES_IF_INTERPRETED = 8, 3
_ONLY_ADDRESSES = "Triton's interpreter ran only the first and last programs, to test addresses"

# Such a function makes the problem this many times larger.
Grow = Callable[[int], CaseSpec]


class _CannotGrow(errors.KernoptError):
    """The problem cannot be made that large in this way, for the reason given."""


class Huge(Check):
    name = "huge"
    order = 210
    default = False
    remedy = "compute offsets in 64 bits: widen the program's index before it is multiplied"
    runs_on_derived_shapes = False
    runs_backward = False

    def prepare_checker(self, checker: Checker) -> None:
        self._launches_before = checker.runtime.interpreter.launches

    def make_calls(self, checker: Checker) -> None:
        checker.last, why = None, "no input could be made larger"
        self._is_interpreted = checker.runtime.interpreter.launches > self._launches_before
        if _largest(checker.first.arguments) >= _ELEMENTS:
            return
        for words, grow in _ways_to_grow(checker):
            try:
                with checker.optional(self, "inputs of more than 2**31 elements"):
                    self._check_grown(checker, words, grow)
                return
            except _CannotGrow as reason:
                why = str(reason) or why
            finally:
                memory.free_garbage(checker.runtime.device.kind)
        checker.remarks.not_checked(self.name, why)

    def _check_grown(self, checker: Checker, words: str, grow: Grow) -> None:
        before = checker.first.arguments
        doubled = self._doubled(checker, words, grow)
        power = round(math.log2(_largest(doubled) / _largest(before)))
        if power < 1:
            raise _CannotGrow
        times = math.ceil((_ELEMENTS / _largest(before)) ** (1 / power))
        if checker.runtime.device.kind == "cpu":
            copies = _COPIES_IF_INTERPRETED if self._is_interpreted else _COPIES_ON_THE_HOST
            added = (doubled.nbytes - before.nbytes) / (2**power - 1) * times**power
            memory.check_room(int(added), "cpu", copies)
        if self._is_interpreted:
            with checker.runtime.interpreter.running_only_the_ends():
                self._run(checker, dataclasses.replace(grow(times), reference=None), words)
            checker.remarks.not_checked(self.name, _ONLY_ADDRESSES)
            return
        seconds = math.inf
        for steps_left in range(_MOST_STEPS, -1, -1):
            if (smaller := math.ceil(times / _STEP ** (steps_left / power))) > 2 or not steps_left:
                earlier, seconds = seconds, self._run(checker, grow(smaller), words)
                if steps_left and seconds * max(_STEP, seconds / earlier) > _SLOWEST_S:
                    raise _CannotGrow(f"a call of that size would take over {_SLOWEST_S:g} s")

    def _doubled(self, checker: Checker, words: str, grow: Grow) -> Arguments:
        """Return the inputs at twice the size. A fault there shows that the way is not valid."""
        try:
            doubled = checker.on_another_shape(grow(2))
            doubled.run()
        except (Exception, Violation) as error:
            if not still_works(checker.runtime.device):
                raise
            said = str(error).partition("\n")[0].replace(errors.NOT_JUDGED, "")
            raise _CannotGrow(f"it does not run right with {words}: {said:.150}") from None
        return doubled.first.arguments

    def _run(self, checker: Checker, spec: CaseSpec, words: str) -> float:
        """Check a larger problem, and return how long a call of each side takes together."""
        why = f"it fails with {words}"
        try:
            larger = checker.on_another_shape(spec)
            why += f", on {_largest(larger.first.arguments):,} elements"
            with memory.shortage_as_too_large(words):
                larger.run()
        except errors.TooLarge:
            raise
        except errors.SetupError as error:
            if not still_works(checker.runtime.device):
                raise
            said = str(error).partition("\n")[0].replace(errors.NOT_JUDGED, "")
            raise _CannotGrow(f"with {words}, {said}") from None
        except Violation as violation:
            raise self.explained(violation, why) from None
        except Exception as error:
            if is_refusal(error):
                raise _CannotGrow(f"the candidate refuses {words}") from None
            self.fail(f"{why}: {errors.describe_error(error)}")
        return larger.quickest_s + (larger.reference.quickest_s if spec.reference else 0.0)


def _largest(arguments: Arguments) -> int:
    dense = (one for one in arguments.tensors.values() if is_plain(one) and 0 not in one.stride())
    return max((tensor.numel() for tensor in dense), default=0)


def _ways_to_grow(checker: Checker) -> Iterator[tuple[str, Grow]]:
    """Yield a phrase and a function for each way to grow, those along the first axis first."""
    spec, arguments = checker.runner.spec, checker.first.arguments
    tensors = {name: one for name, one in arguments.tensors.items() if is_plain(one) and one.ndim}
    if not _largest(arguments) or not tensors:
        return
    shape = max(tensors.values(), key=torch.Tensor.numel).shape
    if spec.reshape is not None:
        sizes = {name: size for name, size in spec.shape.items() if type(size) is int}
        for name in sorted(
            sizes.keys() - {"seed"}, key=lambda name: (sizes[name] != shape[0], name)
        ):
            yield f"a larger {name}", functools.partial(_reshaped, spec, name)
    # With no names for the axes, another input's first one may have the same size by chance.
    groups = (
        tuple(name for name, one in tensors.items() if len(one) == shape[0]),
        tuple(name for name, one in tensors.items() if one.shape == shape),
        next((name,) for name, one in tensors.items() if one.shape == shape),
    )
    for names in dict.fromkeys(groups):
        words = f"{', '.join(names)} repeated along the first axis"
        yield words, functools.partial(_repeated, spec, arguments, names)


def _reshaped(spec: CaseSpec, dimension: str, times: int) -> CaseSpec:
    assert spec.reshape is not None
    return spec.reshape({**spec.shape, dimension: spec.shape[dimension] * times})


def _repeated(spec: CaseSpec, arguments: Arguments, names: tuple[str, ...], times: int) -> CaseSpec:
    def make_inputs(number: int) -> Inputs:
        tensors = {name: arguments.tensors[name] for name in names}
        return arguments.copy(
            {
                name: one.detach()
                .repeat(times, *[1] * (one.ndim - 1))
                .requires_grad_(one.requires_grad)
                for name, one in tensors.items()
            }
        ).inputs

    return dataclasses.replace(spec, make_inputs=make_inputs, may_share_inputs=False)
