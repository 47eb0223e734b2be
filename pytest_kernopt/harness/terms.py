"""What a test or a problem declares about a check, and what the check has to say besides."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from pytest_kernopt.core.blame import problem_at_fault
from pytest_kernopt.core.check_names import Check, Checks
from pytest_kernopt.core.errors import SetupError
from pytest_kernopt.core.settings import Tolerance
from pytest_kernopt.harness.arguments import Arguments
from pytest_kernopt.harness.reference import OUTPUT
from pytest_kernopt.harness.tensors.bits import as_integers
from pytest_kernopt.harness.tensors.pairing import Pair

__tracebackhide__ = True


@dataclass(frozen=True)
class Terms:
    tolerance: Tolerance
    checks: Checks
    # Names or positions of the arguments that are both read and written.
    in_place: Any = ()
    # An index or a mask; a dict of them by output; or a function of the inputs that gives either.
    dont_care: Any = None

    def in_place_names(self, arguments: Arguments) -> list[str]:
        given, names = self.in_place, []
        for each in given if isinstance(given, (tuple, list, set)) else [given]:
            if type(each) is int and each < len(arguments.by_name):
                each = list(arguments.by_name)[each]
            parts = (f"{each}[", f"{each}.")
            if not (found := [n for n in arguments.mutable if n == each or n.startswith(parts)]):
                raise SetupError(
                    f"in_place names {each!r:.60}, and the inputs are: "
                    f"{', '.join(arguments.mutable) or 'none'}. Use one of those names."
                )
            names += found
        return names

    def blot_out(self, arguments: Arguments, pairs: Sequence[Pair], is_whole: bool = True) -> None:
        """Give the actual tensors the expected values in the regions that do not matter."""
        if self.dont_care is None:
            return
        regions, by_name = self.dont_care, {pair.name: pair for pair in pairs}
        if callable(regions):
            with problem_at_fault("dont_care"):
                regions = arguments.inputs.bound_to(regions)()
        if not isinstance(regions, Mapping):
            regions = {(*arguments.inputs.outputs, OUTPUT)[0]: regions}
        for name, region in regions.items():
            if name in by_name:
                _blot_out(by_name[name], region)
            elif is_whole:
                raise SetupError(
                    f"dont_care is for {name!r:.60}, and the outputs are: {', '.join(by_name)}. "
                    "Make it a dict by those names."
                )


@dataclass
class Remarks:
    """Ordered sets of lines."""

    notes: dict[str, None] = field(default_factory=dict)
    # What makes a pass or a time worth less, and so is shown prominently.
    warnings: dict[str, None] = field(default_factory=dict)

    def note(self, text: str) -> None:
        self.notes[text] = None

    def warn(self, text: str) -> None:
        self.warnings[text] = None

    def not_checked(self, check: Check, why: str) -> None:
        self.warn(f"NOT CHECKED: {check}, as {why}")


def _blot_out(pair: Pair, region: Any) -> None:
    expected = pair.expected
    if expected.dtype != pair.actual.dtype:
        actual, expected = pair.actual, expected.to(pair.actual.dtype)
    elif expected.itemsize == 1:  # torch cannot index fp8.
        actual, expected = as_integers(pair.actual), as_integers(expected)
    else:
        actual = pair.actual
    try:
        region = region.to(actual.device) if isinstance(region, torch.Tensor) else region
        actual[region] = expected[region]
    except (IndexError, TypeError, RuntimeError) as error:
        raise SetupError(
            f"dont_care does not index {pair.name}, of shape {list(actual.shape)}: {error}. "
            "Give a mask, or an index such as numpy.s_[:, 10:]."
        ) from None
