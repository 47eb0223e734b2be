"""What a session leaves for `kernopt github` to show."""

from __future__ import annotations

from dataclasses import dataclass

from pytest_kernopt.core.formatting import Table


@dataclass(frozen=True)
class Remark:
    title: str
    message: str
    # An absolute path.
    file: str | None = None
    line: int | None = None


@dataclass(frozen=True)
class Digest:
    title: str
    # Of tests, by pytest's word for their outcome.
    counts: dict[str, int]
    blocks: tuple[Table, ...]
    failures: tuple[Remark, ...]
    bottlenecks: tuple[Remark, ...]
    ran_on_gpu: bool
