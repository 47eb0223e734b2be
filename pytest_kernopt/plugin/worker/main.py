"""The worker: a second pytest, on the same command line, that runs the tests it is sent."""

from __future__ import annotations

import contextlib
import ctypes
import faulthandler
import functools
import gc
import logging
import os
import signal
import sys
import threading
import warnings
from collections.abc import Callable, Generator, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

import pytest

from pytest_kernopt.backends import line_info
from pytest_kernopt.backends.device import open_device, still_works
from pytest_kernopt.backends.nvcc.build import build_ahead
from pytest_kernopt.core.errors import SetupError
from pytest_kernopt.core.records import Stage, plain_value
from pytest_kernopt.core.settings import VariationPlan
from pytest_kernopt.plugin import benchmarks, internals, options, reports
from pytest_kernopt.plugin.collection import KernelCollection
from pytest_kernopt.plugin.configuration import SWEPT, replace_settings, settings_of
from pytest_kernopt.plugin.extensions import check_defaults
from pytest_kernopt.plugin.kernel_files import split_at_separator
from pytest_kernopt.plugin.worker import client, preparing, protocol, screening

if TYPE_CHECKING:
    from pytest_kernopt.harness.runtime import Runtime


_OWN_ARGS = (
    "-p",
    "pytest_kernopt.plugin",
    "--capture=no",  # Output goes straight to the controller's files, so a crash loses none.
    "-W",
    "ignore:Module already imported:pytest.PytestAssertRewriteWarning",
)

# Selection, reports and stored results are the controller's business.
_CONTROLLER_OPTIONS: dict[str, object] = {
    **dict.fromkeys(("xmlpath", "htmlpath", "report_log", "pastebin", "debug")),
    **dict.fromkeys(("benchmark_json", "benchmark_save", "benchmark_autosave")),
    **dict.fromkeys(("lf", "failedfirst", "newfirst", "stepwise", "stepwise_skip"), False),
    **dict.fromkeys(("pyargs", "json_report", "benchmark_only", "distload", "looponfail"), False),
    "benchmark_compare": [],
    "benchmark_compare_fail": None,
    "benchmark_histogram": [],
    "no_header": True,
    "no_summary": True,
    "keyword": "",
    "markexpr": "",
    "deselect": None,
    "maxfail": 0,
    "numprocesses": 0,
    "dist": "no",
    "tx": [],
    "log_file": os.devnull,
}
_CACHE_WRITERS = ("lfplugin", "nfplugin", "stepwiseplugin")
_CONNECT_S = 30


class Link:
    """The worker's end of the pipes and files that it shares with the controller."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        # A parent that is killed as it starts us never opens the pipes, and leaves no reaper.
        signal.alarm(_CONNECT_S)
        self._requests = os.open(folder / protocol.REQUESTS, os.O_RDONLY)
        self._replies = os.open(folder / protocol.REPLIES, os.O_WRONLY)
        signal.alarm(0)
        self._stack = os.open(folder / protocol.STACK, os.O_WRONLY | os.O_APPEND)
        self._stage_file = os.open(folder / protocol.STAGE, os.O_WRONLY)
        self._received = bytearray()
        self._sending = threading.RLock()
        self._stages: list[Stage] = ["test"]
        self._libc = ctypes.CDLL(None)
        self._pid = os.getpid()
        self.exit: Callable[[int], NoReturn] = os._exit
        os._exit = self._exit_with_stack
        self._unbuffer_c_stdout()
        self.catch_stacks()

    def catch_stacks(self) -> None:
        """Write the stack on a crash, and when the controller asks."""
        faulthandler.disable()
        faulthandler.enable(self._stack)
        faulthandler.register(protocol.STACK_SIGNAL, self._stack)

    def send(self, message: object) -> None:
        unsent = memoryview(protocol.encode(message))
        with self._sending:
            while unsent:
                unsent = unsent[os.write(self._replies, unsent) :]

    def receive(self) -> object:
        """Wait for the controller's next message. A closed pipe counts as `Stop`."""
        while (message := protocol.take_message(self._received)) is None:
            if not (data := os.read(self._requests, 1 << 16)):
                return protocol.Stop()
            self._received += data
        return message

    def output_sizes(self) -> tuple[int, int]:
        stdout, stderr = (self._folder / name for name in (protocol.STDOUT, protocol.STDERR))
        return stdout.stat().st_size, stderr.stat().st_size

    @contextlib.contextmanager
    def stage(self, stage: Stage) -> Iterator[None]:
        """Note the stage that the worker is in, so that a crash or a hang is blamed rightly."""
        with self._sending:
            self._stages.append(stage)
            self._announce(self._stages[-2])
        try:
            yield
        finally:
            if stage == "build":
                self.catch_stacks()  # LLVM puts in its own crash handlers.
            with self._sending:
                self._announce(self._stages.pop())

    def _announce(self, left: Stage) -> None:
        stage = self._stages[-1]
        os.pwrite(self._stage_file, f"{stage:16}".encode(), 0)
        if stage in protocol.OFF_THE_CLOCK or left in protocol.OFF_THE_CLOCK:
            self.send(protocol.StageEntered(stage))

    def _unbuffer_c_stdout(self) -> None:
        """Keep what printf writes just before a crash from being lost."""
        if sys.platform == "linux":
            unbuffered = 2
            self._libc.setvbuf(ctypes.c_void_p.in_dll(self._libc, "stdout"), None, unbuffered, 0)

    def _exit_with_stack(self, status: int) -> NoReturn:
        if os.getpid() == self._pid:
            faulthandler.dump_traceback(self._stack, all_threads=False)
        self.exit(status)


def main(folder: str) -> None:
    """Open the device and run pytest. `folder` holds the pipes to the controller."""
    gc.disable()  # Importing torch makes many objects and little garbage.
    link = Link(Path(folder))
    first = link.receive()
    assert isinstance(first, (protocol.Start, protocol.Prepare))
    preparing.keep_threads_from_spinning()
    try:
        # This must come before any conftest.py can import Triton.
        device = open_device(first.gpu, lambda: link.stage("waiting"))
        # It imports torch, which must wait until the device is chosen.
        from pytest_kernopt.harness.runtime import Runtime

        runtime = Runtime(device, link.stage)
    except SetupError as error:
        link.send(protocol.Refused(str(error)))
        return
    start = first if isinstance(first, protocol.Start) else _prepare(link, first, runtime)
    runtime.wanted_timer, runtime.wanted_cache = start.timer, start.cache
    if start.under_tool:
        line_info.switch_on()
    link.send(protocol.Ready(device))
    gc.freeze()  # Otherwise every full collection would walk torch's objects again.
    gc.enable()
    # pytest would capture this logger's hundreds of empty lines from each torch.compile.
    logging.getLogger("torch.__trace").disabled = "TORCH_TRACE" not in os.environ

    sys.path[:] = start.sys_path or sys.path
    args, paths = split_at_separator(start.args)
    pytest.main([*args, *_OWN_ARGS, *start.extra_args, *paths], [WorkerRole(link, start, runtime)])
    if start.under_tool:
        return
    if start is not first:
        Path(folder, protocol.STOPPED).touch()
        link.send(protocol.Stopped())
        link.receive()  # Its keeper kills it, once that disturbs no timing.
    link.exit(0)  # Unloading torch is slow, and a candidate's threads may never end.


def _prepare(link: Link, request: protocol.Prepare, runtime: Runtime) -> protocol.Start:
    """Warm up, wait for a session, and return its first message."""
    from pytest_kernopt.harness.warm_up import warm_up

    preparing.import_libraries()
    warm_up(runtime, request.under_tool)
    link.send(protocol.Ready(runtime.device))
    if isinstance(resume := link.receive(), protocol.Resume):
        link.send(protocol.Resumed(preparing.resume(resume, request.began_ns)))
        if isinstance(start := link.receive(), protocol.Start):
            return start
    link.exit(0)


class WorkerRole:
    """The plugin that has the worker's pytest collect and run what the controller asks for."""

    __name__ = options.ROLE

    def __init__(self, link: Link, start: protocol.Start, runtime: Runtime) -> None:
        from pytest_kernopt.plugin.worker.execution import Execution

        self._link = link
        self._start = start
        self._runtime = runtime
        self._execution = Execution(runtime, start.why_not_timed, is_worker=True)
        self._save_coverage = client.start_coverage(start.coverage)
        self._collection_errors: list[tuple[str, str]] = []
        self._execution.exchange = self._exchange
        runtime.on_trial = lambda trial: link.send(protocol.Trying(trial))

    @pytest.hookimpl(wrapper=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> Generator[None, object, object]:
        self._config = config
        config.stash[SWEPT] = self._start.swept
        for name, value in {**_CONTROLLER_OPTIONS, **self._start.options}.items():
            is_kept = self._start.screens and name in screening.SELECTING_OPTIONS
            if hasattr(config.option, name) and not is_kept:
                setattr(config.option, name, value)
        return (yield)

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionstart(self) -> None:
        config, plugins = self._config, self._config.pluginmanager
        internals.silence_terminal(config)
        benchmarks.ignore_xdist(config)
        self._link.catch_stacks()  # pytest's own faulthandler has just taken them over.
        for name in filter(plugins.has_plugin, _CACHE_WRITERS):
            plugins.unregister(name=name)
        plugins.register(self._execution, options.EXECUTION)
        if home := settings_of(config).home:
            plugins.register(collection := KernelCollection(config, home))
            if self._start.screens:
                replace_settings(config, kernels={})  # Each test then serves every setting.
                collection.find_tests(config)

    @pytest.hookimpl(wrapper=True)
    def pytest_collection(self) -> Generator[None, object, object]:
        request = self._link.receive()
        if not isinstance(request, protocol.Collect):
            pytest.exit("stopped")
        self._config.args = list(request.files) or self._config.args
        # Importing a test file may use the device.
        with self._runtime.access.lock.shared(), internals.allowing_any_path():
            return (yield)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed:
            file = self._config.rootpath / report.nodeid.partition("::")[0]
            self._collection_errors.append((os.path.normpath(file), report.longreprtext))

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        items = {client.key_of(item): item for item in session.items}
        try:
            defaults = check_defaults(session.items, settings_of(self._config))
        except SetupError as error:
            self._link.send(protocol.Refused(str(error)))
            return True
        errors = tuple(self._collection_errors)
        self._link.send(protocol.Collected(frozenset(items), errors, defaults))
        screens = functools.cache(
            lambda: screening.ScreeningRequests(self._config, session.items, self._runtime)
        )
        while True:
            request = self._link.receive()
            if isinstance(request, protocol.Build):
                self._build(request)
            elif isinstance(request, protocol.UseKernel):
                screens().use(request)
            elif isinstance(request, protocol.AskSurvey):
                self._link.send(screens().survey())
            elif not isinstance(request, protocol.RunTest):
                return True
            elif request.test in items:
                nextitem = items.get(request.next_test) if request.next_test else None
                self._run(items[request.test], nextitem, request)
            else:
                self._refuse_unknown(request.test)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        data = self._config.hook.pytest_report_to_serializable(config=self._config, report=report)
        self._link.send(protocol.Report(plain_value(data), self._link.output_sizes()))
        reports.discard_attachment(report)  # pytest keeps every report.

    def pytest_warning_recorded(self, warning_message: warnings.WarningMessage, when: str) -> None:
        if when == "runtest":
            text, category = str(warning_message.message), warning_message.category.__name__
            place = warning_message.filename, warning_message.lineno
            self._link.send(protocol.Warned(text, category, *place))

    def pytest_internalerror(self, excrepr: object) -> None:
        self._link.send(protocol.Refused(f"pytest failed in the worker process:\n{excrepr}"))

    @pytest.hookimpl(optionalhook=True, tryfirst=True)
    def pytest_timeout_set_timer(self, settings: object) -> bool | None:
        """Leave pytest-timeout's deadline to the controller, unless it is for the body alone."""
        return None if getattr(settings, "func_only", False) else True

    def _run(
        self, item: pytest.Item, nextitem: pytest.Item | None, request: protocol.RunTest
    ) -> None:
        self._execution.rerun, self._execution.timeout_s = request.rerun, request.timeout_s
        self._execution.plan_variations = lambda item: request.variations or VariationPlan()
        try:
            item.config.hook.pytest_runtest_protocol(item=item, nextitem=nextitem)
        except pytest.exit.Exception as exit_:
            self._link.send(protocol.ExitRequested(exit_.msg, exit_.returncode))
        self._save_coverage()
        is_sound = still_works(self._runtime.device) and not self._runtime.is_spoiled
        self._link.send(protocol.Finished(is_sound))

    def _exchange(self, message: object) -> object:
        self._link.send(message)
        return self._link.receive()

    def _build(self, request: protocol.Build) -> None:
        for path in request.files:
            with self._link.stage("build"):
                build_ahead(path, settings_of(self._config).build, self._runtime.device)
        self._link.send(protocol.Finished(device_works=True))

    def _refuse_unknown(self, test: protocol.TestKey) -> None:
        reason = (
            f"the worker process did not collect {test[1]}. A test's id must be the same in every "
            "process: keep random values, addresses and times out of it."
        )
        errors = [text for _, text in self._collection_errors]
        self._link.send(protocol.Refused("\n".join([reason, *errors])))
