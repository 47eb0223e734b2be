"""A candidate that says it does not support an input gives no wrong result."""

from __future__ import annotations

import re

from pytest_kernopt.core.errors import root_cause

_KINDS = (AssertionError, ValueError, NotImplementedError)
# TORCH_CHECK raises a plain RuntimeError.
_WORDS = re.compile(r"contiguous|stride|\balign|support|multiple of|divisible|to be True")


def is_refusal(error: Exception) -> bool:
    cause = root_cause(error)
    return type(cause) in _KINDS or (
        type(cause) is RuntimeError and bool(_WORDS.search(str(cause)))
    )
