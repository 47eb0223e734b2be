"""Writes a session's results to the file of `--kernopt-trace`."""

import functools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest

from pytest_kernopt.core import files
from pytest_kernopt.core.errors import SetupError
from pytest_kernopt.core.solutions import read_solution
from pytest_kernopt.core.text import plural
from pytest_kernopt.plugin.configuration import display_path, settings_of
from pytest_kernopt.plugin.results import SessionResults
from pytest_kernopt.runs.traces import problem_to_trace, trace_of


def write_traces(config: pytest.Config, results: SessionResults) -> Iterator[str]:
    """Write a trace for each kernel and workload, and yield a line for the summary."""
    settings = settings_of(config)
    if settings.trace is None or settings.kernel is None:
        return
    shown = display_path(config, settings.trace)
    try:
        problem = problem_to_trace(settings.home, settings.ref, settings.trace)
        traces: dict[tuple[Path, str], dict[str, Any]] = {}
        name_of = functools.cache(_solutions_name)
        # A workload may have several tests, and the first that fails decides.
        for test in sorted(results.tests(), key=lambda test: test.record.status != "failed"):
            kernel = settings.kernels[test.kernel] if test.kernel else settings.kernel
            if trace := trace_of(problem, name_of(kernel), test.shape, test.record, test.device):
                traces.setdefault((kernel, trace["workload"]["uuid"]), trace)
        if not traces:
            yield f"NOT WRITTEN: {shown}, as no workload failed or was timed"
            return
        files.write_text(settings.trace, "".join(f"{json.dumps(one)}\n" for one in traces.values()))
    except (SetupError, OSError) as error:
        results.setup_failed = True
        yield f"NOT WRITTEN: {shown}: {error}"
    else:
        yield f"wrote {plural(len(traces), 'trace')} to {shown}"


def _solutions_name(kernel: Path) -> str:
    return read_solution(kernel).name if kernel.suffix == ".json" else kernel.stem
