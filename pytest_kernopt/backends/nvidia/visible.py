"""The GPUs that CUDA would show this process, found without starting CUDA in it."""

from __future__ import annotations

import functools
import subprocess
import sys
from pathlib import Path

from pytest_kernopt.backends.nvidia import driver

_TIMEOUT_S = 120


def without_torch(statement: str) -> list[str]:
    """The command that runs a statement on `driver` in a bare interpreter."""
    script = f"import sys; sys.path.insert(0, sys.argv[1]); import {driver.__name__} as driver"
    return [
        sys.executable,
        "-I",
        "-S",
        "-c",
        f"{script}; {statement}",
        str(Path(__file__).parents[3]),
    ]


@functools.cache
def visible_uuids() -> tuple[str, ...]:
    """In CUDA's order, which NVML does not know. A failure is left for the worker to explain."""
    if not driver.is_installed():
        return ()
    try:
        command = without_torch("print(*driver.uuids())")
        done = subprocess.run(command, capture_output=True, text=True, timeout=_TIMEOUT_S)
    except subprocess.TimeoutExpired:
        return ()
    return tuple(done.stdout.split())
