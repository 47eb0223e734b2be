"""What the reference makes of each draw, and what can be learned of it by running it again."""

from __future__ import annotations

import weakref
from collections.abc import Mapping
from typing import Any

import torch

from pytest_kernopt.core.errors import SetupError
from pytest_kernopt.harness.reference import OUTPUT, Answer, Draw, Referee
from pytest_kernopt.harness.tensors import poison, tolerances
from pytest_kernopt.harness.tensors.bits import is_inexact, is_plain, writable
from pytest_kernopt.harness.tensors.compare import count_non_finite
from pytest_kernopt.harness.tensors.pairing import Pair, leaves, pair_up
from pytest_kernopt.harness.terms import Terms

__tracebackhide__ = True

Result = Mapping[str, Any]


class Answers:
    def __init__(self, referee: Referee, terms: Terms) -> None:
        self._referee = referee
        self._terms = terms
        self._answers = weakref.WeakKeyDictionary[Draw, Answer]()
        self._is_read: dict[str, bool] = {}

    def of(self, draw: Draw) -> Answer:
        if draw not in self._answers:
            self._answers[draw] = self._referee.answer(draw.arguments)
        return self._answers[draw]

    def expected(self, draw: Draw, also: tuple[str, ...] = ()) -> Result:
        """What is compared: the returned value, and the arguments that are results."""
        answer, outputs = self.of(draw), draw.arguments.inputs.outputs
        if outputs and outputs == answer.untouched_outputs:
            raise SetupError(
                f"the reference wrote to no output ({', '.join(outputs)}), so there is "
                f"nothing to compare with. It must write in place, as in "
                f"{outputs[0]}.copy_(...); what it returns is ignored."
            )
        if answer.returned is None and not outputs:
            return answer.written
        names = (*outputs, *self._terms.in_place_names(draw.arguments), *also)
        written = {name: answer.written[name] for name in names if name in answer.written}
        return written if outputs else {OUTPUT: answer.returned, **written}

    def exact(self, draw: Draw, pair: Pair) -> torch.Tensor | None:
        """The reference's float64 result. Not kept, as it is large and seldom needed."""
        if (answer := self._referee.answer_in_float64(draw.arguments)) is None:
            return None
        exact = leaves(answer.whole).get(pair.name)
        if exact is None or exact.expected.shape != pair.expected.shape:
            return None
        is_wider = exact.expected.itemsize > pair.expected.itemsize or (
            pair.precision != pair.expected.dtype
        )
        if not is_wider:
            return None
        values = exact.expected.to(pair.expected.device)
        self._terms.blot_out(draw.arguments, [pair._replace(actual=values)], is_whole=False)
        return values

    def reads(self, name: str) -> bool:
        """Whether the reference's result depends on what an argument holds."""
        if name not in self._is_read:
            self._is_read[name] = self._changes_with(name, self._referee.first)
        return self._is_read[name]

    def is_repeatable(self, draw: Draw) -> bool:
        """False for a reference that keeps a state or draws random numbers."""
        return self._is_like_the_answer(draw, self._referee.answer(draw.arguments))

    def _changes_with(self, name: str, draw: Draw) -> bool:
        if not is_plain(draw.arguments.tensors.get(name)):
            return True
        try:
            # Ordinary values first: on NaN a reference can assert, or never converge.
            for change in (_shift, _spoil):
                changed = draw.arguments.copy()
                change(changed.tensors[name].detach())
                answer = self._referee.answer(changed)
                if not self._is_like_the_answer(draw, answer):
                    # A reference that differs from itself tells only by the NaN that it passes on.
                    pairs = pair_up(answer.whole, self.expected(draw), convert=False).pairs
                    if any(map(count_non_finite, pairs)) or self.is_repeatable(draw):
                        return True
        except (SetupError, KeyError):
            return True
        return False

    def _is_like_the_answer(self, draw: Draw, other: Answer) -> bool:
        expected = self.expected(draw, tuple(self.of(draw).written))
        if not expected.keys() <= other.whole.keys():
            return False
        pairing = pair_up(other.whole, expected, convert=False)
        self._terms.blot_out(draw.arguments, pairing.pairs, is_whole=False)
        return pairing.has_same_form and all(map(tolerances.is_close, pairing.pairs))


def _shift(tensor: torch.Tensor) -> None:
    """To other values that are still valid indices, or still probabilities."""
    if is_inexact(tensor) and tensor.itemsize > 1 and 0 not in tensor.stride():
        tensor.nan_to_num_().mul_(0.5).add_(0.25)
    else:
        writable(tensor).fill_(0 if writable(tensor).any() else 1)


def _spoil(tensor: torch.Tensor) -> None:
    if is_inexact(tensor):
        poison.fill(tensor, poison.NAN)
