"""The controller's side of the conversation with a worker. The controller owns every deadline.

This module starts a worker, carries pytest-cov's measurement into it, runs a pytest item there, and
turns what comes back into reports.
"""

import contextlib
import math
import signal
import sys
import time
import uuid
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

import pytest

from pytest_kernopt.backends.lock import Waiting, lock_of
from pytest_kernopt.core.errors import SetupError
from pytest_kernopt.core.records import Device, Fault
from pytest_kernopt.core.servers import Purpose
from pytest_kernopt.core.settings import Trial, VariationPlan
from pytest_kernopt.plugin import benchmarks, internals, reports, xdist
from pytest_kernopt.plugin.configuration import settings_of
from pytest_kernopt.plugin.worker import borrowing, process, protocol
from pytest_kernopt.plugin.worker.progress import announcing_slow_test, announcing_wait

Reply = TypeVar("Reply")

_STOP_WAIT_S = 20.0
_MIN_START_WAIT_S = 120.0
# The out-of-memory killer, a scheduler or a person sends these, so they say nothing of the kernel.
_SENT_FROM_OUTSIDE = (-signal.SIGKILL, -signal.SIGTERM, -signal.SIGHUP)
# This has a line for each reason why a session that asked for a warm worker got none.
COLD_STARTS = pytest.StashKey[dict[str, None]]()


class WorkerLost(Exception):
    """The worker died or was stuck during a test."""

    def __init__(self, fault: Fault, message: str) -> None:
        super().__init__(message)
        self.fault = fault


class Worker:
    """The controller's handle on one worker. Once it is not `usable`, it must be replaced."""

    def __init__(
        self, config: pytest.Config, start: protocol.Start, started: process.WorkerProcess
    ) -> None:
        self.usable = True
        # If this is set after a test, that test ended in the middle of this trial.
        self.trial: Trial | None = None
        self.process = started
        self.waiting: Waiting = lambda: announcing_wait(config)
        self._build_timeout_s = settings_of(config).build_timeout_s
        self._device: Device | None = None
        self._collected: protocol.Collected | None = None
        self._idle = False
        started.send(start)

    def device(self) -> Device:
        """Wait until the worker has opened its device, and return that."""
        if self._device is None:
            self._device = self._await(protocol.Ready, "starting").device
        return self._device

    def collect(self, files: Sequence[str]) -> protocol.Collected:
        """Have the worker collect these files. Later calls return the first call's answer."""
        if self._collected is None:
            self.device()
            self.process.send(protocol.Collect(tuple(files)))
            self._collected = self._await(protocol.Collected, "collecting the tests")
            self._idle = True
            self.process.take_output()  # The controller's own collection printed the same.
        return self._collected

    def survey(self) -> protocol.Survey:
        self.process.send(protocol.AskSurvey())
        return self._await(protocol.Survey, "describing its tests")

    def run(self, request: protocol.RunTest | protocol.Build) -> Iterator[object]:
        """Yield a test's reports and warnings as they come. Building and waiting stop its clock.

        It raises WorkerLost if the worker dies, hangs or refuses the request.
        """
        self._idle, self.trial = False, None
        self.process.send(request)
        left_s, stage = request.timeout_s, "test"
        while True:
            began = time.monotonic()
            try:
                trial_limit_s = self.trial.limit_s if self.trial else math.inf
                limit_s = self._build_timeout_s if stage == "build" else min(left_s, trial_limit_s)
                message = self._receive(stage, began + limit_s)
            except process.WorkerExited as exited:
                what = f"crashed: the worker process {process.describe_exit(exited.returncode)}"
                in_problem = self.process.stage() == "problem"
                is_setup = in_problem or exited.returncode in _SENT_FROM_OUTSIDE
                raise self._lost("setup" if is_setup else "crashed", what) from None
            except TimeoutError:
                stage = self.process.stage()
                self.process.request_stack()
                raise self._hung(stage, request.timeout_s) from None
            if stage not in protocol.OFF_THE_CLOCK:
                left_s -= time.monotonic() - began
            if isinstance(message, protocol.StageEntered):
                stage = message.stage
            elif isinstance(message, protocol.Trying):
                self.trial = message.trial
            elif isinstance(message, protocol.Refused):
                self.usable, self._idle = False, True
                raise WorkerLost("setup", message.reason)
            elif isinstance(message, protocol.Finished):
                self.usable, self._idle = message.device_works, True
                return
            else:
                yield message

    def finish(self, timeout_s: float = _STOP_WAIT_S) -> None:
        """Let an idle worker tear down its fixtures and exit."""
        if self._idle:
            self._idle = False
            with contextlib.ExitStack() as turn:
                if self._device and self._device.uuid:  # Freeing a context is work for the GPU.
                    lock = lock_of(self._device.uuid)
                    lock.waiting = self.waiting
                    with contextlib.suppress(SetupError):
                        turn.enter_context(lock.shared())
                self.process.send(protocol.Stop())
                self.process.wait_for_end(timeout_s)

    def close(self) -> None:
        try:
            self.finish()
        finally:
            self.process.close()

    def _receive(self, stage: str, deadline: float) -> object:
        if stage != "waiting":
            return self.process.receive(deadline)
        with self.waiting():
            return self.process.receive(math.inf)  # The lock has a limit of its own.

    def _lost(self, fault: Fault, what: str) -> WorkerLost:
        self.usable = False
        self.process.group.kill()  # It cannot wait, since it may hold its device's lock.
        return WorkerLost(fault, f"{what}\n{process.describe_stack(self.process.stack())}".rstrip())

    def _hung(self, stage: str, timeout_s: float) -> WorkerLost:
        doing, limit_s, option = "running", timeout_s, "--kernopt-timeout"
        if stage == "build":
            doing, limit_s, option = "building", self._build_timeout_s, "--kernopt-build-timeout"
        elif stage == "problem":
            doing = "in the reference or its input generator"
        return self._lost(
            "setup" if stage == "problem" else "hung",
            f"hung: still {doing} after {limit_s:g} s, so the worker was killed. "
            f"If it is only slow, raise {option}.",
        )

    def _await(self, kind: type[Reply], doing: str) -> Reply:
        """Return the next message of this kind, or raise SetupError about what it was `doing`."""
        limit_s, stage = max(self._build_timeout_s, _MIN_START_WAIT_S), "test"
        try:
            while not isinstance(message := self._receive(stage, time.monotonic() + limit_s), kind):
                if isinstance(message, protocol.StageEntered):
                    stage = message.stage
                elif isinstance(message, protocol.Refused):
                    self.usable = False
                    raise SetupError(message.reason)
            return message
        except process.WorkerExited as exited:
            what = f"ended with status {exited.returncode}"
        except TimeoutError:
            what = "hung"
        self.usable = False
        said = "".join([*self.process.take_output(), process.describe_stack(self.process.stack())])
        raise SetupError(
            f"the worker process {what} while {doing}. "
            f"--kernopt-no-isolation runs without one. It printed:\n{said}"
        )


def coverage_options() -> dict[str, Any] | None:
    """Return what the worker needs to write data that this process's coverage will combine."""
    coverage = sys.modules.get("coverage")
    running = coverage.Coverage.current() if coverage else None
    if running is None:
        return None
    options = {name: running.get_option(f"run:{name}") for name in ("branch", "source")}
    data_file = str(Path(running.get_option("run:data_file")).absolute())
    return {**options, "data_file": data_file, "config_file": running.config.config_file or True}


def start_coverage(options: dict[str, Any] | None) -> Callable[[], object]:
    """Start measuring, and return what to call after each test so that a crash loses only one."""
    if options is None:
        return lambda: None
    import coverage

    # With a suffix of its own choosing, coverage names the file for its contents at the first save.
    # If that equals another file's name, all that is saved later is dropped as a duplicate.
    running = coverage.Coverage(data_suffix=f"kernopt-{uuid.uuid4().hex}", **options)
    running.start()
    running.set_option("run:disable_warnings", ["module-not-imported", "no-data-collected"])
    return running.save


def start_worker(
    config: pytest.Config,
    sys_path: Sequence[str],
    tool: Sequence[str] = (),
    may_be_warm: bool = True,
    screens: bool = False,
) -> Worker:
    """Start a worker, under the command `tool` if there is one, and return while it imports."""
    start = start_message(config, under_tool=bool(tool)).replace(screens=screens)
    cwd = config.invocation_params.dir
    if settings_of(config).warm and may_be_warm:
        try:
            borrowing.refuse_early_switches(settings_of(config))
            with announcing_wait(config, "the warm server, which is starting a worker"):
                warm = borrowing.borrow(purpose_of(config, tool), sys_path, cwd)
            return Worker(config, start, warm)
        except borrowing.NoWarmWorker as why:
            config.stash.setdefault(COLD_STARTS, {})[f"note: it ran cold, as {why}"] = None
    return Worker(config, start, process.WorkerProcess.start(sys_path, cwd, tool))


def purpose_of(config: pytest.Config, tool: Sequence[str] = ()) -> Purpose:
    """Return what this session's workers, or those under `tool`, are for."""
    settings = settings_of(config)
    # With no isolation this process has already hidden the other GPUs from its children.
    return Purpose(settings.gpu if settings.isolate else None, tuple(tool))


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
        gpu=purpose_of(config).gpu,
        timer=settings.timer,
        cache=settings.cache,
        why_not_timed=benchmarks.why_not_timed(config),
        under_tool=under_tool,
        coverage=None if under_tool else coverage_options(),
        swept=settings.kernels if config.option.kernopt_sweep else {},
    )


def files_of(items: Sequence[pytest.Item]) -> list[str]:
    """Return the files that a worker must collect to find these items."""
    files = (
        next(node for node in item.listchain() if isinstance(node, pytest.File)) for item in items
    )
    return list(dict.fromkeys(str(file.path) for file in files))


def run_request(
    item: pytest.Item,
    nextitem: pytest.Item | None,
    timeout_s: float,
    rerun: protocol.Rerun | None,
    variations: VariationPlan | None = None,
) -> protocol.RunTest:
    next_test = key_of(nextitem) if nextitem else None
    return protocol.RunTest(key_of(item), next_test, timeout_s, rerun, variations)


def run_in_worker(
    worker: Worker,
    item: pytest.Item,
    nextitem: pytest.Item | None,
    timeout_s: float,
    rerun: protocol.Rerun | None = None,
    variations: VariationPlan | None = None,
) -> Iterator[pytest.TestReport]:
    """Run a test and yield its reports, down to its teardown's, whatever becomes of the worker."""
    config = item.config
    output = _Output(config)
    phase: reports.Phase = "setup"
    phase_began = time.monotonic()
    request = run_request(item, nextitem, timeout_s, rerun, variations)
    try:
        for message in _announced(worker, item, request):
            if isinstance(message, protocol.Report):
                report = config.hook.pytest_report_from_serializable(
                    config=config,
                    data={**message.data, "nodeid": item.nodeid},  # xdist may have added a group.
                )
                output.add(report, worker.process.take_output(message.output_sizes))
                if type(report) is pytest.TestReport:  # A subtest's report is of a subclass.
                    phase, phase_began = _phase_after(report), time.monotonic()
                yield report
            elif isinstance(message, protocol.Warned) and rerun is None:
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


def _announced(worker: Worker, item: pytest.Item, request: protocol.RunTest) -> Iterator[object]:
    with announcing_slow_test(item.config, item.name, worker.process.stage):
        yield from worker.run(request)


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
    """Return what names a test in both processes."""
    return str(item.path), reports.name_in_file(item)


def _phase_after(report: pytest.TestReport) -> reports.Phase:
    """Return the phase that a test is in once it has made this report."""
    if getattr(report, "outcome", None) == "rerun":
        return "setup"
    return "call" if report.when == "setup" and report.passed else "teardown"


def _warn(item: pytest.Item, warned: protocol.Warned) -> None:
    """Put a worker's warning into the summary. The worker's filters have already been applied."""
    category, text = type(warned.category, (Warning,), {}), warned.text
    if xdist.is_node(item.config):  # The coordinator imports a warning's class by its name.
        category, text = Warning, f"{warned.category}: {text}"
    message = warnings.WarningMessage(category(text), category, warned.filename, warned.lineno)
    details = {"when": "runtest", "nodeid": item.nodeid, "location": None}
    item.ihook.pytest_warning_recorded.call_historic(kwargs={"warning_message": message, **details})
