"""Runs the marked tests again under Nsight Compute for `--ncu`, in one process."""

import itertools
import shutil
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import pytest

from pytest_kernopt.backends.languages import backend_names, backend_of
from pytest_kernopt.core.errors import SetupError
from pytest_kernopt.core.files import write_text
from pytest_kernopt.core.records import CaseRecord, Fault, KernelProfile, Record, TestRecord
from pytest_kernopt.core.sources import read_sources
from pytest_kernopt.plugin import markers, reports
from pytest_kernopt.plugin.collection import uses_kernel
from pytest_kernopt.plugin.configuration import settings_of
from pytest_kernopt.plugin.worker import client
from pytest_kernopt.plugin.worker.protocol import Rerun
from pytest_kernopt.plugin.worker.under_ncu import REPORT, NcuWorkers
from pytest_kernopt.profiling.diagnosis import text
from pytest_kernopt.profiling.diagnosis.call import Call
from pytest_kernopt.profiling.diagnosis.diagnose import diagnose_all
from pytest_kernopt.profiling.diagnosis.origin import Source
from pytest_kernopt.profiling.ncu import tool
from pytest_kernopt.profiling.ncu.report import NoLaunches, read_report
from pytest_kernopt.profiling.source_map import SourceMap


class ProfileFailure(Record, frozen=True):
    fault: Fault
    message: str


@dataclass
class Profiler:
    """The ncu pass over some tests, which leaves a `profile` and the tests' `failures`."""

    config: pytest.Config
    workers: NcuWorkers
    tests: Mapping[pytest.Item, TestRecord]
    # This has the earlier iterations' times by their names, for each case's label.
    earlier_us: Mapping[str, Mapping[str, float]]

    def __post_init__(self) -> None:
        self.profile: list[KernelProfile] = []
        self.failures: dict[pytest.Item, ProfileFailure] = {}
        self._timeout_s = settings_of(self.config).tool_timeout_s
        numbers = itertools.count()
        self._reruns = {
            item: Rerun(
                test.cases, {case.key: tool.range_name(next(numbers)) for case in test.cases}
            )
            for item, test in self.tests.items()
        }
        self._ranges = {
            rerun.labels[case.key]: self._source(item, case)
            for item, rerun in self._reruns.items()
            for case in _profiled(rerun.cases)
        }

    def run(self, folder: Path) -> None:
        """Write the profile's files. A test whose profile has failed is left out from then on."""
        pass_name = settings_of(self.config).ncu_set
        while items := [item for item in self._reruns if item not in self.failures]:
            try:
                if not self._profile(items, folder / pass_name):
                    continue
                report = tool.written_report(folder / pass_name)
                kernels = self._export(report) if report else []
            except SetupError as error:
                self.failures = {items[0]: ProfileFailure("setup", str(error))}
                self._reruns = {}
                return
            self.profile = kernels
            for item in items:
                if empty := self._empty_profile(item, kernels):
                    message = f"the {pass_name} profile is empty: {empty}"
                    self.failures.setdefault(item, ProfileFailure("profile_failed", message))
            return

    def _source(self, item: pytest.Item, case: CaseRecord) -> Source:
        """Return what the diagnosis needs to know of a case, beyond its launches."""
        label = case.label(self.tests[item].name)
        call = Call.of(case, self.earlier_us.get(label, {}))
        if not uses_kernel(item) or (candidate := markers.bind(item).candidate) is None:
            return Source(label, call=call)
        sources = read_sources(candidate)
        backend = backend_of(candidate, sources, settings_of(item.config).build.backend)
        known = backend if backend in backend_names() else None
        return Source(label, known, candidate.name, SourceMap(candidate, sources), call)

    def _profile(self, items: list[pytest.Item], stem: Path) -> bool:
        """Run the tests under ncu, and return whether the worker lasted.

        If a test ruined it, the pass must start again without that test.
        """
        worker = self.workers.take()
        try:
            worker.collect(client.files_of(items))
            for item, nextitem in zip(items, [*items[1:], None], strict=True):
                self._profile_test(worker, item, nextitem)
                if not worker.usable:
                    ruined = ProfileFailure("profile_failed", "the test ruined the GPU under ncu.")
                    self.failures.setdefault(item, ruined)
                    break
            else:
                worker.finish(self._timeout_s)
                if written := tool.written_report(worker.process.folder / REPORT):
                    shutil.move(written, stem.with_suffix(written.suffix))
            stdout = worker.process.whole_stdout()
        finally:
            worker.close()
        if fault := tool.machine_fault(stdout):
            raise SetupError(fault)
        return worker.usable

    def _profile_test(
        self, worker: client.Worker, item: pytest.Item, nextitem: pytest.Item | None
    ) -> None:
        rerun = self._reruns[item]
        for report in client.run_in_worker(worker, item, nextitem, self._timeout_s, rerun):
            if report.failed:
                is_setup = reports.detach(report).fault == "setup"
                fault: Fault = "setup" if is_setup else "profile_failed"
                message = f"the test failed under ncu:\n{report.longreprtext}\n{report.capstdout}"
                self.failures.setdefault(item, ProfileFailure(fault, message.rstrip()))

    def _export(self, report: Path) -> list[KernelProfile]:
        """Diagnose the report's kernels, and write its other files beside it.

        The targeted files of a full report come from that report too.
        """
        ncu, names = self.workers.ncu, dict.fromkeys((report.stem, "targeted"))
        with ThreadPoolExecutor() as pool:  # Each reads the whole report, in a process of its own.
            details = {name: pool.submit(tool.export_details, ncu, report, name) for name in names}
            try:
                launches = read_report(report, ncu)
            except NoLaunches:
                return []
        kernels = diagnose_all(launches, ranges=self._ranges)
        ranges = [f"NVTX range {name}: {source.case}" for name, source in self._ranges.items()]
        summary = "\n".join([*text.describe(kernels, whole=True), "", *ranges, ""])
        for name in names:
            write_text(report.with_name(f"{name}_summary.txt"), summary)
            write_text(report.with_name(f"{name}_details.txt"), details[name].result())
            if name != report.stem:
                shutil.copyfile(report, report.with_stem(name))
        return kernels

    def _empty_profile(self, item: pytest.Item, kernels: Sequence[KernelProfile]) -> str | None:
        """Return why the profile holds nothing for one of the test's cases, or None."""
        rerun = self._reruns[item]
        called = [
            self._ranges[rerun.labels[case.key]].case
            for case in _profiled(rerun.cases)
            if case.called
        ]
        if not called:
            return "the test never calls its candidate. Call it, or take off the ncu marker."
        profiled = {kernel.case for kernel in kernels}
        if missing := [label for label in called if label not in profiled]:
            return f"ncu saw no kernel in {missing[0]}. It does not profile copies and fills."
        return None


def _profiled(records: Sequence[CaseRecord]) -> list[CaseRecord]:
    """Leave out the forward call of each case that was benchmarked only in other modes."""
    backward = {record.name for record in records if record.mode != "forward"}
    return [one for one in records if one.timing or one.why_not_timed or one.name not in backward]
