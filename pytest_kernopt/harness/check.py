"""The base class of checks, and what they report: violations, warnings and notes.

A conftest.py imports this module in the controller too, so it must not import torch.
"""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any, ClassVar, NoReturn

from pytest_kernopt.backends.patching import Feature
from pytest_kernopt.core.errors import root_cause
from pytest_kernopt.core.records import GRADIENT_OF, CaseRecord, Device, Timing

_REFUSAL_WORDS = re.compile(r"contiguous|stride|\balign|support|multiple of|divisible|to be True")


class Violation(BaseException):
    """The failure of a case. `check` is None for plain wrong values, which no switch lets pass.

    It is no Exception, so that it gets past Triton's handlers and a candidate's own fallback.
    """

    def __init__(self, check: str | None, what: str, remedy: str | None = None) -> None:
        super().__init__(what)
        self.check = check
        self.what = what
        self.remedy = remedy
        # The GPU faulted, so only a run under compute-sanitizer can give the source line.
        self.is_device_fault = False
        # The values were compared and differ, so a call under other conditions might pass.
        self.is_mismatch = check is None

    def in_backward_pass(self) -> Violation:
        """Return this violation, which now says where it was found unless it names a gradient."""
        if GRADIENT_OF not in self.what:
            self.what = f"in the backward pass, {self.what}"
        return self

    def message(self, title: str) -> str:
        """Return the text of the failure, for the case with this title."""
        verdict = f"fails the {self.check} check" if self.check else "is wrong"
        lines = [f"{title} {verdict}: {self.what}"]
        if self.remedy:
            lines.append(f"likely fix: {self.remedy}")
        if self.check:
            lines.append(f"to go without this check: --kernopt-checks-off={self.check}")
        return "\n".join(lines)


@dataclass(eq=False)
class Call:
    """One finished call of the candidate, as `Check.after_call` gets it. Do not write to it.

    Args:
        args: The positional arguments, as the candidate left them.
        kwargs: The keyword arguments, as the candidate left them.
        output: What the candidate returned.
        expected: What the reference returned for the same inputs, or None if there is none.
    """

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    output: Any
    expected: Any


@dataclass
class Remarks:
    """What the checks say of a case. The dicts' keys keep the lines in order, without repeats."""

    notes: dict[str, None] = field(default_factory=dict)
    # These make a pass or a time worth less, and so are shown prominently.
    warnings: dict[str, None] = field(default_factory=dict)
    # The checks found these, which go into the fields of the same names in the case's record.
    facts: dict[str, Any] = field(default_factory=dict)

    def note(self, text: str) -> None:
        self.notes[text] = None

    def warn(self, text: str) -> None:
        self.warnings[text] = None

    def not_checked(self, check: str, why: str) -> None:
        """Warn that the check of this name could not do its work."""
        self.warn(f"NOT CHECKED: {check}, as {why}")

    def take_from_backward_pass(self, other: Remarks) -> None:
        """Add what was said of the backward pass, in words that show that."""
        for ours, theirs in ((self.notes, other.notes), (self.warnings, other.warnings)):
            for line in [line for line in theirs if line not in ours]:
                is_clear = "gradient" in line or "backward" in line
                ours[line if is_clear else f"{line} (backward pass)"] = None
        for name, by_key in other.facts.items():
            self.facts[name] = {**self.facts.get(name, {}), **by_key}


class Check:
    """One named way for a case to fail. Return subclasses from `pytest_kernopt_checks`.

    Each case gets a new instance, made with no arguments.

    Attributes:
        name: What failures, `on`, `off` and the options call the check.
        default: Whether it runs without being asked for.
        remedy: The likely fix, which a failure shows.
    """

    name: ClassVar[str]
    default: ClassVar[bool] = True
    remedy: ClassVar[str | None] = None

    def why_unavailable(self, device: Device) -> str | None:
        """Return why this machine cannot run the check, which is then NOT CHECKED, or None.

        Args:
            device: Where kernels run. Its `kind` is "cuda" or "cpu".
        """
        return None

    def after_call(self, call: Call) -> bool | None:
        """Look at a call that `check()` made. To fail it, call `fail`, assert or return False.

        Args:
            call: The call's arguments, its output and the reference's.
        """
        return None

    def fail(self, what: str, remedy: str | None = None) -> NoReturn:
        """Fail the case under this check's name.

        Args:
            what: What is wrong.
            remedy: The likely fix, in place of the class's.
        """
        raise Violation(self.name, what, remedy or self.remedy) from None

    # What follows is for the built-in checks, and may change in any release. The arguments are
    # typed Any, since their modules import this one. CONTRIBUTING.md shows when each step runs.

    # Checks take each step in this order.
    order: ClassVar[int] = 1000
    # If one of these features is broken, the check does what it can and is NOT CHECKED.
    relies_on: ClassVar[tuple[Feature, ...]] = ()
    # If set, the sequence must repeat the first call for this check.
    needs_second_call: ClassVar[bool] = False
    # If set, it also runs on the smaller shapes that another check derives.
    runs_on_derived_shapes: ClassVar[bool] = True
    # If set, it also runs on the backward pass.
    runs_backward: ClassVar[bool] = True

    def is_on(self, switched: bool | None, device: Device) -> bool:
        """Return whether the check runs, given how the user switched it, if at all."""
        return self.default if switched is None else switched

    def explained(self, found: Violation, why: str, remedy: str | None = None) -> Violation:
        """Return a violation that was found by other means as this check's, with `why` above it."""
        explained = Violation(self.name, f"{why}\n{found.what}", remedy or self.remedy)
        explained.is_device_fault = found.is_device_fault
        return explained

    def around_loading(self, problem_modules: Iterable[ModuleType]) -> AbstractContextManager[None]:
        """Watch the candidate being imported or constructed. A violation fails its first call."""
        return contextlib.nullcontext()

    def prepare_runner(self, runner: Any) -> None:
        """Set up the `CandidateRunner`, before any call."""

    def around_calls(self, runner: Any) -> AbstractContextManager[None]:
        """Watch any of the candidate's code: one call, or a series that includes timed calls."""
        return contextlib.nullcontext()

    def around_call(self, runner: Any, call: Any) -> AbstractContextManager[None]:
        """Prepare and watch one `CheckedCall`."""
        return contextlib.nullcontext()

    def prepare_checker(self, checker: Any) -> None:
        """Set up the `Checker`, before its first call."""

    def inspect_inputs(self, checker: Any, call: Any, inputs: Any, static: Any) -> None:
        """Look at what a call did to its arguments, before its result is compared."""

    def before_comparison(self, comparer: Any, inputs: Any, result: Any, expected: Any) -> None:
        """Look at a result before its values are compared."""

    def after_comparison(self, comparer: Any, inputs: Any, pairs: Any) -> None:
        """Look at a result whose values have passed."""

    def probe_gpu(self, checker: Any, allocations: list[str]) -> None:
        """Make calls on a GPU whose results do not matter, such as against guard pages."""

    def make_calls(self, checker: Any) -> None:
        """Make the further calls that the check needs, once the first have passed."""

    def explain_mismatch(self, checker: Any, mismatch: Any) -> Violation | None:
        """Return this check's violation if it can tell the cause of a `Mismatch`."""
        return None

    def before_timing(self, checker: Any, calls: Any) -> None:
        """Set up the `TimedCalls`."""

    def after_timing(self, checker: Any, calls: Any, timing: Timing) -> None:
        """Make further timed calls, once the samples are taken."""

    def review_times(self, checker: Any, record: CaseRecord) -> None:
        """Look at the candidate's and the reference's times."""


def is_refusal(error: Exception) -> bool:
    """Return whether an error is a candidate's way of saying that it does not take an input."""
    cause = root_cause(error)
    if type(cause) is RuntimeError:  # TORCH_CHECK raises a plain one.
        return bool(_REFUSAL_WORDS.search(str(cause)))
    return type(cause) in (AssertionError, ValueError, NotImplementedError)
