"""A preflight's findings, and their two files."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from pytest_kernopt.core import markdown
from pytest_kernopt.core.files import lock, timestamp, write_record, write_text

NAME = "preflight_check"


@dataclass(frozen=True)
class Check:
    name: str
    status: Literal["ok", "warning", "failed"]
    # What was found, and if that is not well, the remedy.
    detail: str


@dataclass(frozen=True)
class Preflight:
    checked_at: str
    ready: bool
    checks: tuple[Check, ...]

    @classmethod
    def of(cls, checks: Sequence[Check]) -> Preflight:
        return cls(timestamp(), all(check.status != "failed" for check in checks), tuple(checks))

    def lines(self) -> list[str]:
        width = max(len(check.name) for check in self.checks)
        return [
            f"{check.status:8} {check.name:{width}}  {check.detail}".replace("\n", "\n    ")
            for check in self.checks
        ]

    def write(self, folder: Path) -> None:
        verdict = f"{'Ready' if self.ready else 'Not ready'}, at {self.checked_at}."
        text = markdown.document("# Preflight", verdict, *markdown.section("Checks", self.lines()))
        with lock(folder / f"{NAME}.json"):
            write_record(folder / f"{NAME}.json", self)
            write_text(folder / f"{NAME}.md", text)
