"""Runs tests again under compute-sanitizer: on request, and to locate a stray access."""

import json
import os
import tempfile
import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import pytest

from pytest_kernopt.backends.nvcc.build import COPY_NAME
from pytest_kernopt.core.errors import SetupError
from pytest_kernopt.core.sources import read_sources
from pytest_kernopt.plugin import internals, markers, reports
from pytest_kernopt.plugin.collection import uses_kernel
from pytest_kernopt.plugin.configuration import settings_of
from pytest_kernopt.plugin.worker import client
from pytest_kernopt.plugin.worker.protocol import Rerun
from pytest_kernopt.profiling import sanitizer
from pytest_kernopt.profiling.source_map import SourceMap

# Each costs a start of torch, and a function's other shapes would only repeat the answer.
_FUNCTIONS_LOCATED = 3
_MAX_LOG_BYTES = 4 << 20
_QUIET_S = 0.1


class _Tool:
    """One of the sanitizer's tools, with its own worker."""

    def __init__(self, name: str, config: pytest.Config, sys_path: Sequence[str]) -> None:
        self.name = name
        folder = Path(internals.new_temp_folder(config, f"kernopt-{name}") or tempfile.mkdtemp())
        self._log, self._tensors = folder / "log", folder / "tensors"
        self._read_up_to = 0
        self.must_restart = False
        program = sanitizer.find_sanitizer(settings_of(config).sanitizer_bin)
        command = sanitizer.command(program, name, self._log)
        self.worker = client.start_worker(config, sys_path, command, may_be_warm=False)

    def run(
        self, item: pytest.Item, files: Sequence[str], attachment: reports.Attachment
    ) -> list[str]:
        """Return lines on the errors that the tool finds. Raise SetupError if it could not look."""
        self._tensors.write_bytes(b"")
        self.worker.collect(files)
        labels = {case.key: str(self._tensors) for case in attachment.cases}
        rerun = Rerun(attachment.cases, labels, "sanitizer")
        timeout_s = settings_of(item.config).tool_timeout_s
        ran = list(client.run_in_worker(self.worker, item, None, timeout_s, rerun))
        log = self._new_in_log()
        # The limit on reports is for the whole process, where it would hide a later test's.
        self.must_restart = sanitizer.has_reports(log)
        if errors := sanitizer.errors_in(log, self.name):
            listed = self._tensors.read_text("utf-8").splitlines()
            candidate = markers.bind(item).candidate if uses_kernel(item) else None
            names = _own_names(candidate, errors) if candidate else {}
            extents = [sanitizer.Extent(*json.loads(line)) for line in listed]
            return sanitizer.describe(errors, extents, names)
        failures = [sanitizer.tool_failure(log)]
        failures += [reports.message_of(report) for report in ran if report.failed]
        if why := next(filter(None, failures), None):
            raise SetupError(f"the test could not run under {self.name}: {why}")
        return []

    def _new_in_log(self) -> str:
        """Return the log's new text once it has stopped growing, as another process writes it."""
        size = -1
        while (new_size := self._log.stat().st_size if self._log.exists() else 0) != size:
            size = new_size
            time.sleep(_QUIET_S)
        if not size:
            return ""
        with self._log.open("rb") as file:
            file.seek(self._read_up_to, os.SEEK_SET)
            self._read_up_to = size
            return file.read(_MAX_LOG_BYTES).decode("utf-8", "replace")


def _own_names(candidate: Path, errors: Sequence[sanitizer.Error]) -> dict[str, str]:
    """Return the user's file name for each copy's name that the sanitizer may report."""
    source_map, names = SourceMap(candidate, read_sources(candidate)), {COPY_NAME: candidate.name}
    for error in errors:
        own = source_map.own_files(error.kernel, error.places)
        names |= {Path(other).name: file.name for other, file in own.items()}
    return names


class Sanitizing:
    """The sanitizer's workers, and the changes that their findings make to tests' reports."""

    def __init__(self, config: pytest.Config, sys_path: Sequence[str]) -> None:
        self.files: Sequence[str] = ()  # Each tool's worker collects these.
        self._config = config
        self._sys_path = sys_path
        self._is_asked_for = settings_of(config).sanitize
        self._tools: dict[str, _Tool] = {}
        self._located: set[str] = set()

    def amend_reports(
        self, item: pytest.Item, ran: Iterable[pytest.TestReport]
    ) -> Iterator[pytest.TestReport]:
        """Yield a test's reports. If it is to run again, they wait from its call's report on."""
        held = yield from reports.holding_back(ran, lambda report: self._is_to_rerun(item, report))
        if held:
            attachment = reports.attachment_of(held[-1])
            if held[0].failed:
                held[0] = self._with_location(item, held[0], attachment)
            elif any(case.called for case in attachment.cases):
                held[0] = self._verdict(item, held, attachment)
        yield from held

    def stop(self) -> None:
        while self._tools:
            self._tools.popitem()[1].worker.close()

    def _is_to_rerun(self, item: pytest.Item, report: pytest.TestReport) -> bool:
        if report.when != "call" or type(report) is not pytest.TestReport:
            return False
        if not report.failed:
            return report.passed and self._is_asked_for
        is_new = item.nodeid.partition("[")[0] not in self._located
        may_locate = self._is_asked_for or (is_new and len(self._located) < _FUNCTIONS_LOCATED)
        return may_locate and reports.attachment_of(report).is_stray_access

    def _with_location(
        self, item: pytest.Item, report: pytest.TestReport, attachment: reports.Attachment
    ) -> pytest.TestReport:
        """Return the report of a stray access, with the source line if memcheck finds it."""
        self._located.add(item.nodeid.partition("[")[0])
        try:
            found = self._errors(item, attachment, ["memcheck"])
        except SetupError:
            return report  # The verdict stands without a source line.
        finally:
            if not self._is_asked_for:
                self.stop()
        if not found:
            return report
        what, _, rest = reports.message_of(report).partition("\n")
        return reports.failed_instead(item, report, "\n".join([what, *found, rest]), "wrong_result")

    def _verdict(
        self, item: pytest.Item, held: list[pytest.TestReport], attachment: reports.Attachment
    ) -> pytest.TestReport:
        """Return the call's report of a test that passed, or a failed one if a tool objects."""
        shape = markers.shape_param(item)
        names = ["memcheck"] if shape is not None and shape.is_benchmark else list(sanitizer.TOOLS)
        try:
            found = self._errors(item, attachment, names)
        except SetupError as error:
            return reports.failed_instead(item, held[0], str(error), "setup")
        if found:
            return reports.failed_instead(item, held[0], "\n".join(found), "wrong_result")
        cases = tuple(case.replace(sanitized_by=tuple(names)) for case in attachment.cases)
        reports.attach(held[-1], attachment.replace(cases=cases))
        return held[0]

    def _errors(
        self, item: pytest.Item, attachment: reports.Attachment, names: list[str]
    ) -> list[str]:
        """Run the test under each named tool, and return the lines of the first that objects."""
        for name in names:  # All start at once, so that they import torch side by side.
            if name not in self._tools:
                self._tools[name] = _Tool(name, self._config, self._sys_path)
        for name in names:
            self._tools[name].worker.device()  # None may still be starting while a test is timed.
        for name in names:
            try:
                if lines := self._tools[name].run(item, self.files, attachment):
                    return [f"compute-sanitizer's {name} finds:", *lines]
            finally:
                if self._tools[name].must_restart or not self._tools[name].worker.usable:
                    self._tools.pop(name).worker.close()
        return []
