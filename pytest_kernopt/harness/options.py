"""What a test or a problem declares about the comparison of results."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from pytest_kernopt.core.errors import SetupError, problem_at_fault
from pytest_kernopt.core.introspection import OUR_FOLDER, file_of
from pytest_kernopt.core.settings import Tolerance, VariationPlan
from pytest_kernopt.harness.arguments import Arguments
from pytest_kernopt.harness.spec import as_result
from pytest_kernopt.harness.tensors.bits import as_integers
from pytest_kernopt.harness.tensors.pairing import OUTPUT, Pair


@dataclass(frozen=True)
class CheckOptions:
    """What a test or a problem declares about the comparison, as `Case.check` takes it."""

    tolerance: Tolerance
    # The arguments of these names or positions are both read and written.
    in_place: Any = ()
    # This is an index or a mask, a dict of them by output, or a function that gives either.
    dont_care: Any = None
    # This judges a result in place of the tolerance.
    compare: Callable[..., Any] | None = None
    # The plan is the whole test's, so the case's name comes with it.
    variations: VariationPlan = field(default_factory=VariationPlan)
    case: str = ""

    def __post_init__(self) -> None:
        if self.compare is not None and not callable(self.compare):
            raise SetupError(
                f"compare is {self.compare!r:.60}. Give a function of (actual, expected, *inputs), "
                "such as pytest_kernopt.compare.ties()."
            )
        is_ours = (file_of(self.compare) or "").startswith(OUR_FOLDER)
        if is_ours and (name := getattr(self.compare, "__name__", "compare")) != "compare":
            raise SetupError(f"compare.{name} makes a comparison. Call it: compare.{name}(...).")

    def in_place_names(self, arguments: Arguments) -> list[str]:
        """Return the names of all that `in_place` stands for among these arguments."""
        given, names = self.in_place, []
        for entry in given if isinstance(given, (tuple, list, set)) else [given]:
            if type(entry) is int and -len(arguments.by_name) <= entry < len(arguments.by_name):
                entry = list(arguments.by_name)[entry]
            whole, parts = str(entry), (f"{entry}[", f"{entry}.")
            found = [name for name in arguments.mutable if name == whole or name.startswith(parts)]
            if not found:
                raise SetupError(
                    f"in_place names {entry!r:.60}, and the inputs are: "
                    f"{', '.join(arguments.mutable) or 'none'}. Give such a name, or an argument's "
                    "position, or a list of them."
                )
            names += found
        return names

    def mask_dont_care(
        self, arguments: Arguments, pairs: Sequence[Pair], is_whole: bool = True
    ) -> None:
        """Give the actual tensors the expected values in the regions that do not matter.

        With `is_whole`, the pairs are all the outputs, so a region for any other is an error.
        """
        if self.dont_care is None:
            return
        regions, by_name = self.dont_care, {pair.name: pair for pair in pairs}
        if callable(regions):
            with problem_at_fault("dont_care"):
                regions = as_result(arguments.inputs.bound_to(regions)())
        if not isinstance(regions, Mapping):
            outputs = arguments.inputs.outputs
            regions = {outputs[0] if outputs else OUTPUT: regions}
        for name, region in regions.items():
            if name in by_name:
                _mask_region(by_name[name], region)
            elif is_whole:
                raise SetupError(
                    f"dont_care is for {name!r:.60}, and the outputs are: {', '.join(by_name)}. "
                    "Make it a dict by those names."
                )


def _mask_region(pair: Pair, region: Any) -> None:
    if region is None:  # As an index, it would select every element.
        return
    actual, expected = pair.actual, pair.expected
    if expected.dtype != actual.dtype:
        expected = expected.to(actual.dtype)
    elif expected.itemsize == 1:  # torch cannot index fp8.
        actual, expected = as_integers(actual), as_integers(expected)
    try:
        region = region.to(actual.device) if isinstance(region, torch.Tensor) else region
        actual[region] = expected[region]
    except (IndexError, TypeError, RuntimeError) as error:
        raise SetupError(
            f"dont_care does not index {pair.name}, of shape {list(actual.shape)}: {error}. "
            "Give a mask, or an index such as numpy.s_[:, 10:]."
        ) from None
