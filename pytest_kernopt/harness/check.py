"""What a check has against a candidate.

A candidate that says it does not support an input gives no wrong result.
"""

from __future__ import annotations

import re

from pytest_kernopt.core.errors import root_cause
from pytest_kernopt.core.settings import Check

_KINDS = (AssertionError, ValueError, NotImplementedError)
# TORCH_CHECK raises a plain RuntimeError.
_WORDS = re.compile(r"contiguous|stride|\balign|support|multiple of|divisible|to be True")


class Violation(BaseException):
    """`check` is None for plain wrong values, a check that cannot be switched off.

    Not an Exception, so that it gets past Triton's handlers and a candidate's own fallback.
    """

    def __init__(self, check: Check | None, what: str, fix: str | None = None) -> None:
        super().__init__(what)
        self.check = check
        self.what = what
        self.fix = fix
        # The GPU faulted, so only a run under compute-sanitizer can give the source line.
        self.is_device_fault = False

    def explained_by(self, check: Check, why: str, fix: str) -> Violation:
        explained = Violation(check, f"{why}\n{self.what}", fix)
        explained.is_device_fault = self.is_device_fault
        return explained

    def message(self, title: str) -> str:
        verdict = f"fails the {self.check} check" if self.check else "is wrong"
        lines = [f"{title} {verdict}: {self.what}"]
        if self.fix:
            lines.append(f"likely fix: {self.fix}")
        if self.check:
            lines.append(f"to go without this check: --kernopt-checks-off={self.check}")
        return "\n".join(lines)


def is_refusal(error: Exception) -> bool:
    cause = root_cause(error)
    return type(cause) in _KINDS or (
        type(cause) is RuntimeError and bool(_WORDS.search(str(cause)))
    )
