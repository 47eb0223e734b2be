"""The worker: a second pytest, on the same command line, that runs the tests it is sent."""

from __future__ import annotations

import gc
import logging
import os
import sys
import warnings
from collections.abc import Generator
from pathlib import Path
from typing import TYPE_CHECKING

import pytest

from pytest_kernopt.backends.device import open_device, still_works
from pytest_kernopt.backends.nvcc.build import build_ahead
from pytest_kernopt.core.errors import SetupError
from pytest_kernopt.core.plain import to_plain
from pytest_kernopt.plugin import benchmarks, internals, options, reports
from pytest_kernopt.plugin.collection import KernelCollection
from pytest_kernopt.plugin.configuration import SWEPT, settings_of
from pytest_kernopt.plugin.short_forms import split_at_separator
from pytest_kernopt.plugin.worker import coverage, protocol
from pytest_kernopt.plugin.worker.link import Link

if TYPE_CHECKING:
    from pytest_kernopt.harness.runtime import Runtime

_OWN_ARGS = (
    *("-p", "pytest_kernopt.plugin"),
    # Straight to the controller's files, so that a crash loses none of it.
    "--capture=no",
    *("-W", "ignore:Module already imported:pytest.PytestAssertRewriteWarning"),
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


def main(folder: str) -> None:
    gc.disable()  # Importing torch makes many objects and little garbage.
    link = Link(Path(folder))
    start = link.receive()
    assert isinstance(start, protocol.Start)
    try:
        # Before any conftest.py can import Triton.
        device = open_device(start.gpu, lambda: link.stage("waiting"))
        # It imports torch, which must wait until the device is chosen.
        from pytest_kernopt.harness.runtime import Runtime

        runtime = Runtime(device, start.timer, link.stage)
    except SetupError as error:
        link.send(protocol.Refused(str(error)))
        return
    link.send(protocol.Ready(device))
    gc.freeze()  # Or every full collection walks torch's objects again.
    gc.enable()
    # pytest would capture this logger's hundreds of empty lines from each torch.compile.
    logging.getLogger("torch.__trace").disabled = "TORCH_TRACE" not in os.environ

    sys.path[:] = start.sys_path or sys.path
    args, paths = split_at_separator(start.args)
    pytest.main([*args, *_OWN_ARGS, *start.extra_args, *paths], [WorkerRole(link, start, runtime)])
    if not start.under_tool:
        link.exit(0)  # Unloading torch is slow, and a candidate's threads may never end.


class WorkerRole:
    __name__ = options.ROLE

    def __init__(self, link: Link, start: protocol.Start, runtime: Runtime) -> None:
        from pytest_kernopt.plugin.worker.execution import Execution

        self._link = link
        self._start = start
        self._runtime = runtime
        self._execution = Execution(runtime, start.why_not_timed, is_worker=True)
        self._save_coverage = coverage.start(start.coverage)
        self._collection_errors: list[tuple[str, str]] = []
        self._execution.exchange = self._exchange

    @pytest.hookimpl(wrapper=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> Generator[None, object, object]:
        self._config = config
        config.stash[SWEPT] = self._start.swept
        for name, value in {**_CONTROLLER_OPTIONS, **self._start.options}.items():
            if hasattr(config.option, name):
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
            plugins.register(KernelCollection(config, home))

    @pytest.hookimpl(wrapper=True)
    def pytest_collection(self) -> Generator[None, object, object]:
        request = self._link.receive()
        if not isinstance(request, protocol.Collect):
            pytest.exit("stopped")
        self._config.args = list(request.files)
        with self._runtime.turns.lock.shared():  # A test file may use the device as it is imported.
            return (yield)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed:
            file = self._config.rootpath / report.nodeid.partition("::")[0]
            self._collection_errors.append((os.path.normpath(file), report.longreprtext))

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        items = {(str(item.path), reports.name_in_file(item)): item for item in session.items}
        self._link.send(protocol.Collected(frozenset(items), tuple(self._collection_errors)))
        while isinstance(request := self._link.receive(), (protocol.RunTest, protocol.Build)):
            if isinstance(request, protocol.Build):
                self._build(request)
            elif request.test in items:
                nextitem = items.get(request.next_test) if request.next_test else None
                self._run(items[request.test], nextitem, request)
            else:
                self._refuse_unknown(request.test)
        return True

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        data = self._config.hook.pytest_report_to_serializable(config=self._config, report=report)
        self._link.send(protocol.Report(to_plain(data), self._link.output_sizes()))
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
        """The controller keeps pytest-timeout's deadline, unless it is for the body alone."""
        return None if getattr(settings, "func_only", False) else True

    def _run(
        self, item: pytest.Item, nextitem: pytest.Item | None, request: protocol.RunTest
    ) -> None:
        self._execution.capture, self._execution.timeout_s = request.capture, request.timeout_s
        try:
            item.config.hook.pytest_runtest_protocol(item=item, nextitem=nextitem)
        except pytest.exit.Exception as exit_:
            self._link.send(protocol.ExitRequested(exit_.msg, exit_.returncode))
        self._save_coverage()
        self._link.send(protocol.Finished(still_works(self._runtime.device)))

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
        self._link.send(
            protocol.Refused("\n".join([reason, *(text for _, text in self._collection_errors)]))
        )
