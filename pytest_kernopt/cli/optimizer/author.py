"""What the loop asks of whoever writes the next version."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from pytest_kernopt.runs.history.receipt import Receipt
from pytest_kernopt.runs.history.records import Tags
from pytest_kernopt.runs.history.stored import StoredRun


@dataclass(frozen=True)
class Draft:
    kernel: Path
    tags: Tags
    description: str
    when_recorded: Callable[[], None] = lambda: None


class Finished(Exception):
    """There is nothing more to try, for the reason given."""


class VoidStep(Exception):
    """A step gave no iteration, for the reason given. The run is as it was."""


class Author(Protocol):
    # How many void steps in a row end the loop.
    patience: int

    def wants_profile(self, run: StoredRun) -> bool:
        """Whether the fastest version, which has no profile, should get one now."""

    def write(self, run: StoredRun, receipt: Receipt, setback: str | None) -> Draft:
        """`setback` is why the last step was void."""
