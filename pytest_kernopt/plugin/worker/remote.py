"""Running a pytest item in a worker, and turning what comes back into reports."""

from __future__ import annotations

import contextlib
import sys
import threading
import time
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path

import pytest

from pytest_kernopt.plugin import benchmarks, internals, reports, xdist
from pytest_kernopt.plugin.configuration import settings_of
from pytest_kernopt.plugin.worker import coverage, protocol
from pytest_kernopt.plugin.worker.client import Worker, WorkerLost
from pytest_kernopt.plugin.worker.process import WorkerProcess

_WORKER_MODULE = "pytest_kernopt.plugin.worker.main"
_QUIET_WAIT_S = 3.0
_HAS_TOLD_OF_WAIT = pytest.StashKey[bool]()


def start_worker(
    config: pytest.Config, sys_path: Sequence[str], tool: Sequence[str] = ()
) -> Worker:
    """Returns at once; the worker imports torch meanwhile. `tool` is a command to run it under."""
    start = start_message(config, under_tool=bool(tool))
    return launch(config, sys_path, start, config.invocation_params.dir, tool)


def start_message(config: pytest.Config, under_tool: bool = False) -> protocol.Start:
    settings = settings_of(config)
    options = {
        "basetemp": internals.new_temp_folder(config, "kernopt-worker"),
        "randomly_seed": config.getoption("randomly_seed", None),
    }
    if under_tool:
        options.update(benchmark_disable=True, benchmark_enable=False)
    return protocol.Start(
        args=tuple(map(str, config.invocation_params.args)),
        extra_args=("--no-cov",) if config.getoption("cov_source", None) else (),
        options=options,
        # With no isolation this process has already hidden the other GPUs from its children.
        gpu=settings.gpu if settings.isolate else None,
        timer=settings.timer,
        why_not_timed=benchmarks.why_not_timed(config),
        under_tool=under_tool,
        coverage=None if under_tool else coverage.current_options(),
        swept=settings.kernels if config.option.kernopt_sweep else {},
    )


def launch(
    config: pytest.Config,
    sys_path: Sequence[str],
    start: protocol.Start,
    cwd: Path,
    tool: Sequence[str] = (),
    environment: dict[str, str] | None = None,
) -> Worker:
    process = WorkerProcess(_WORKER_MODULE, sys_path, cwd, tool, environment)
    return Worker(
        process, start, settings_of(config).build_timeout_s, lambda: telling_of_wait(config)
    )


@contextlib.contextmanager
def telling_of_wait(config: pytest.Config) -> Iterator[None]:
    """Say so, once, if it lasts. An xdist node says nothing: it waits for its fellows anyway."""
    reporter = config.pluginmanager.get_plugin("terminalreporter")
    if reporter is None or xdist.is_node(config) or _HAS_TOLD_OF_WAIT in config.stash:
        yield
        return

    def tell() -> None:
        config.stash[_HAS_TOLD_OF_WAIT] = True
        reporter.write(
            "\nkernopt: waiting for another session that is using the device ", flush=True
        )

    timer = threading.Timer(_QUIET_WAIT_S, tell)
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


def files_of(items: Sequence[pytest.Item]) -> list[str]:
    """What a worker must collect to find these items."""
    files = (next(n for n in item.listchain() if isinstance(n, pytest.File)) for item in items)
    return list(dict.fromkeys(str(file.path) for file in files))


def run_in_worker(
    worker: Worker,
    item: pytest.Item,
    nextitem: pytest.Item | None,
    timeout_s: float,
    capture: protocol.Capture | None = None,
) -> Iterator[pytest.TestReport]:
    """The item's reports, down to its teardown's, whatever becomes of the worker."""
    config = item.config
    request = protocol.RunTest(
        key_of(item), key_of(nextitem) if nextitem else None, timeout_s, capture
    )
    output = _Output(config)
    phase: reports.Phase = "setup"
    phase_began = time.monotonic()
    try:
        for message in worker.run(request):
            if isinstance(message, protocol.Report):
                report = config.hook.pytest_report_from_serializable(
                    config=config,
                    data={**message.data, "nodeid": item.nodeid},  # xdist may have added a group.
                )
                output.add(report, worker.process.take_output(message.output_sizes))
                if type(report) is pytest.TestReport:  # Not a subtest's.
                    phase, phase_began = _phase_after(report), time.monotonic()
                yield report
            elif isinstance(message, protocol.Warned) and capture is None:
                _warn(item, message)
            elif isinstance(message, protocol.ExitRequested):
                pytest.exit(message.reason, message.returncode)
    except WorkerLost as lost:
        report = reports.make_report(item, phase, str(lost), lost.fault)
        report.duration = time.monotonic() - phase_began
        output.add(report, worker.process.take_output())
        if lost.fault != "setup" and (why := internals.expected_failure_reason(item)) is not None:
            report.outcome, report.wasxfail = "skipped", why
        yield report
        if report.when != "teardown":
            report = reports.make_report(item, "teardown")
            output.add(report, ("", ""))
            yield report


class _Output:
    """What a test printed, as the sections that pytest's capture would have made."""

    def __init__(self, config: pytest.Config) -> None:
        self._mode = config.getoption("capture", "no")
        self._sections: list[tuple[str, str]] = []

    def add(self, report: pytest.TestReport, printed: tuple[str, str]) -> None:
        for name, text in zip(("stdout", "stderr"), printed, strict=True):
            if text and self._mode in ("no", "tee-sys"):
                getattr(sys, name).write(text)
            if text and self._mode != "no":
                self._sections.append((f"Captured {name} {report.when}", text))
        report.sections = [*self._sections, *report.sections]


def key_of(item: pytest.Item) -> protocol.TestKey:
    return str(item.path), reports.name_in_file(item)


def _phase_after(report: pytest.TestReport) -> reports.Phase:
    if getattr(report, "outcome", None) == "rerun":
        return "setup"
    return "call" if report.when == "setup" and report.passed else "teardown"


def _warn(item: pytest.Item, warned: protocol.Warned) -> None:
    """The worker's filters have had their say, so this only gets the warning into the summary."""
    category = type(warned.category, (Warning,), {})
    message = warnings.WarningMessage(
        category(warned.text), category, warned.filename, warned.lineno
    )
    item.ihook.pytest_warning_recorded.call_historic(
        kwargs={
            "warning_message": message,
            "when": "runtest",
            "nodeid": item.nodeid,
            "location": None,
        }
    )
