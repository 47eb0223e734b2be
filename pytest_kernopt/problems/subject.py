"""What every contract boils down to, so that checks, timer and profiler know none of them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pytest_kernopt.base.settings import Tolerance

Inputs = tuple[Any, ...]


@dataclass(frozen=True)
class Subject:
    candidate: Callable[..., Any]
    reference: Callable[..., Any] | None
    make_inputs: Callable[[], Inputs]
    tolerance: Tolerance
    # The problem's own check: given inputs and an output, its complaint or None.
    verify: Callable[[Inputs, Any], str | None] | None = None
    # Where each side's imports are looked for, the last folder first.
    candidate_folders: tuple[Path, ...] = ()
    problem_folders: tuple[Path, ...] = ()
    source_hash: str | None = None
    defines_triton_kernels: bool = False
