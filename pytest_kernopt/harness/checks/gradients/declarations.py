"""What a test's tolerance, `dont_care` and `compare` mean for the gradients."""

from pytest_kernopt.core.errors import SetupError
from pytest_kernopt.core.records import GRADIENT_OF, BackwardPlan
from pytest_kernopt.core.settings import Tolerance, is_gradient
from pytest_kernopt.core.text import first_names
from pytest_kernopt.harness.checker import Checker
from pytest_kernopt.harness.tensors import tolerances
from pytest_kernopt.harness.tensors.bits import is_inexact
from pytest_kernopt.harness.tensors.pairing import leaves
from pytest_kernopt.harness.whole_errors import ANOTHER_ANSWER

# An output that an own check passes tells, by its error, what precision the problem allows.
_TIMES_OUTPUTS_ERROR = 8
_NAMES_SHOWN = 12


def _declared(forward: Checker) -> Tolerance:
    return forward.options.tolerance.over(forward.runner.spec.tolerance)


def gradients_named(forward: Checker) -> dict[str, str]:
    """Return each gradient that the test addresses, with the argument that does."""
    options = forward.options
    keys = {
        "atol or rtol": dict(_declared(forward).by_output),
        "dont_care": options.dont_care_regions(forward.first.arguments),
        "compare": options.gradient_compares,
    }
    return {name: where for where, names in keys.items() for name in filter(is_gradient, names)}


def left_out(forward: Checker, plan: BackwardPlan) -> list[str]:
    """Return the inputs and parameters whose whole gradient does not matter.

    Raise SetupError if the test addresses a gradient that the plan lacks.
    """
    known, arguments = plan.gradients, forward.first.arguments
    for name, where in gradients_named(forward).items():
        # Whether an input requires grad may be a parameter of the test.
        if name not in known and name.removeprefix(GRADIENT_OF) not in arguments.tensors:
            raise SetupError(
                f"{where} is given for {name!r:.60}, and the gradients are: "
                f"{first_names(known, _NAMES_SHOWN) or 'none'}. Use those names."
            )
    regions = forward.options.dont_care_regions(arguments)
    return [name.removeprefix(GRADIENT_OF) for name in known if regions.get(name) is Ellipsis]


def is_another_answer(forward: Checker, plan: BackwardPlan) -> bool:
    """Return whether the output is one of several right ones, and no `compare` allows for that."""
    has_compares = forward.options.gradient_compares.keys() >= set(plan.gradients)
    if not forward.compares_values or has_compares:
        return False
    return any(
        tolerances.distance(pair.actual, pair.expected) > ANOTHER_ANSWER
        if is_inexact(pair.expected)
        else bool((pair.actual != pair.expected).any())
        for pair in forward.first_pairing().pairs
        if forward.comparer.is_for_own_check(pair.name)
    )


def tolerance_of(forward: Checker, checker: Checker) -> Tolerance:
    """Return the gradients' declared tolerances.

    One that is declared for the outputs carries over in proportion, where it allows more than the
    default. It never tightens, since a gradient is a longer sum than its output.
    """
    own = {name: one for name, one in _declared(forward).by_output if is_gradient(name)}
    share, rtol = _allowed_of_outputs(forward)
    by_name, results = {}, checker.reference_results
    for name, pair in leaves(results.expected(checker.first)).items():
        default = tolerances.at_scale(pair.expected, pair.precision)
        atol = share * tolerances.scale_of(pair.expected)
        if name in own:
            by_name[name] = own[name].over(default)
        elif atol > (default.atol or 0) or rtol > (default.rtol or 0):
            looser = Tolerance(max(atol, default.atol or 0), max(rtol, default.rtol or 0))
            if (exact := results.exact(checker.first, pair)) is None:
                by_name[name] = looser
            elif not tolerances.is_zero_but_for_rounding(pair.expected, exact):
                by_name[name] = tolerances.widened_for(pair, looser, exact) or looser
    results.forget_float64()
    return Tolerance(by_output=tuple(by_name.items()))


def _allowed_of_outputs(forward: Checker) -> tuple[float, float]:
    """Return the outputs' loosest declaration: an atol as a share of their size, and an rtol."""
    share = rtol = 0.0
    for pair in forward.first_pairing().pairs:
        if not is_inexact(pair.expected) or not (scale := tolerances.scale_of(pair.expected)):
            continue
        if forward.comparer.is_for_own_check(pair.name):
            allowed = _TIMES_OUTPUTS_ERROR * min(
                tolerances.distance(pair.actual, pair.expected), ANOTHER_ANSWER
            )
            share, rtol = max(share, allowed), max(rtol, allowed)
        else:
            declared = forward.comparer.tolerances.declared.of(pair.name)
            share, rtol = max(share, (declared.atol or 0) / scale), max(rtol, declared.rtol or 0)
    return share, rtol
