"""Carrying pytest-cov's measurement into the worker."""

from __future__ import annotations

import sys
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any


def current_options() -> dict[str, Any] | None:
    """What the worker needs to write data that this process's coverage will combine."""
    coverage = sys.modules.get("coverage")
    running = coverage.Coverage.current() if coverage else None
    if running is None:
        return None
    options = {name: running.get_option(f"run:{name}") for name in ("branch", "source")}
    data_file = str(Path(running.get_option("run:data_file")).absolute())
    return {**options, "data_file": data_file, "config_file": running.config.config_file or True}


def start(options: dict[str, Any] | None) -> Callable[[], object]:
    """Start measuring. Returns what to call after each test, so that a crash loses only one."""
    if options is None:
        return lambda: None
    import coverage

    # With a suffix of its own choosing, coverage names the file for its contents at the first save.
    # If that equals another file's name, all that is saved later is dropped as a duplicate.
    running = coverage.Coverage(data_suffix=f"kernopt-{uuid.uuid4().hex}", **options)
    running.start()
    running.set_option("run:disable_warnings", ["module-not-imported", "no-data-collected"])
    return running.save
