"""What a test or a problem declares about the comparison of results."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from pytest_kernopt.core.errors import SetupError, problem_at_fault
from pytest_kernopt.core.introspection import OUR_FOLDER, file_of
from pytest_kernopt.core.settings import Tolerance, VariationPlan, is_gradient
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
    # These judge the gradients of their names.
    gradient_compares: Mapping[str, Callable[..., Any]] = field(default_factory=dict)
    # The plan is the whole test's, so the case's name comes with it.
    variations: VariationPlan = field(default_factory=VariationPlan)
    case: str = ""
    # These checks were switched on by their own names, and not only as one of "all".
    named: Collection[str] = ()
    # If set, the backward pass is to be timed, so there must be one.
    needs_backward: bool = False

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

    def dont_care_regions(self, arguments: Arguments) -> Mapping[str, Any]:
        """Return the regions that do not matter, by output and by gradient."""
        if (regions := self.dont_care) is None:
            return {}
        if callable(regions):
            with problem_at_fault("dont_care"):
                regions = as_result(arguments.inputs.bound_to(regions)())
        if isinstance(regions, Mapping):
            return regions
        outputs = arguments.inputs.outputs
        return {outputs[0] if outputs else OUTPUT: regions}

    def mask_dont_care(
        self, arguments: Arguments, pairs: Sequence[Pair], is_whole: bool = True
    ) -> None:
        """Give the actual tensors the expected values in the regions that do not matter.

        With `is_whole`, the pairs are all the outputs, so a region for any other is an error.
        """
        by_name = {pair.name: pair for pair in pairs}
        for pair in pairs:  # Autograd gives NaN for 0 times infinity, where a kernel may do better.
            if is_gradient(pair.name) and not (is_finite := pair.expected.isfinite()).all():
                _mask_region(pair, ~is_finite)
        for name, region in self.dont_care_regions(arguments).items():
            if name in by_name:
                _mask_region(by_name[name], region)
            elif is_whole and not is_gradient(name) and not arguments.incoming:
                raise SetupError(
                    f"dont_care is for {name!r:.60}, and the outputs are: {', '.join(by_name)}. "
                    "Make it a dict by those names."
                )


def comparisons_in(given: Any) -> tuple[Callable[..., Any] | None, dict[str, Callable[..., Any]]]:
    """Return a user's `compare` as the function for the output, and those for gradients."""
    by_name = dict(given) if isinstance(given, Mapping) else {OUTPUT: given}
    by_name = {name: compare for name, compare in by_name.items() if compare is not None}
    for key, compare in by_name.items():
        if key != OUTPUT and not is_gradient(key):
            raise SetupError(
                f'compare is given for {key!r:.60}. Its keys are "{OUTPUT}", for all that is '
                'returned, and names such as "gradient of x".'
            )
        if not callable(compare):
            raise SetupError(
                f"compare is {compare!r:.60}. Give a function of (actual, expected, *inputs), "
                "such as pytest_kernopt.compare.ties()."
            )
        is_ours = (file_of(compare) or "").startswith(OUR_FOLDER)
        if is_ours and (name := getattr(compare, "__name__", "compare")) != "compare":
            raise SetupError(f"compare.{name} makes a comparison. Call it: compare.{name}(...).")
    return by_name.pop(OUTPUT, None), by_name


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
