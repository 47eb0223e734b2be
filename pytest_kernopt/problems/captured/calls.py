"""The record of a program's calls, which is stored as calls.json."""

from pathlib import Path
from typing import Any

from pytest_kernopt.core.files import read_record
from pytest_kernopt.core.records import Record
from pytest_kernopt.core.sources import read_outline

CALLS = "calls.json"
# A problem keeps what it needs of the program's own script in this module.
SCRIPT = "captured_script"


class Sample(Record, frozen=True):
    """One call's arguments, as values.py encodes them. Its tensors' values are in `file`."""

    args: list[Any]
    kwargs: dict[str, Any]
    file: str | None


class CapturedCall(Record, frozen=True):
    """The calls whose arguments have the same shapes, strides and dtypes."""

    label: str
    count: int
    nbytes: int
    device: str
    is_grad_enabled: bool
    autocast: str | None
    samples: list[Sample]
    # This is the module that got the first sample, whose file has its weights too.
    module: Any = None


class Capture(Record, frozen=True):
    """All that was recorded of a function, a module's class or an op."""

    # A candidate defines this name.
    name: str
    calls: list[CapturedCall]


def is_captured(reference: Path) -> bool:
    """Return whether `kernopt capture` wrote this reference."""
    return reference.with_name(CALLS).is_file() and read_outline(reference).defines("original")


def read_capture(reference: Path) -> Capture:
    return read_record(reference.with_name(CALLS), Capture)
