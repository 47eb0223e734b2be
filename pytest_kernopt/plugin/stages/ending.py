"""What a controller does with its tests once they have run: the duels and the ncu passes.

What one controller has found out after its tests, and putting several controllers' together.

The end of a session, in the process that the user started: the iteration, ranks and gate.
"""

import contextlib
import shutil
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import pytest

from pytest_kernopt.core.errors import SetupError
from pytest_kernopt.core.records import KernelProfile, Record
from pytest_kernopt.core.settings import OtherVersion
from pytest_kernopt.core.text import plural
from pytest_kernopt.plugin import markers, reports, xdist
from pytest_kernopt.plugin.collection import uses_kernel
from pytest_kernopt.plugin.configuration import settings_of
from pytest_kernopt.plugin.reports import fail_as_a_test
from pytest_kernopt.plugin.results import ResultCollector, SessionResults
from pytest_kernopt.plugin.stages import gating, paired_timing
from pytest_kernopt.plugin.stages.paired_timing import is_timed, run_paired_timings
from pytest_kernopt.plugin.stages.profiling import Profiler
from pytest_kernopt.plugin.stages.recording import (
    Plan,
    Recording,
    Unfinished,
    make_plan,
    read_version,
)
from pytest_kernopt.plugin.terminal import Terminal
from pytest_kernopt.plugin.worker.client import Worker
from pytest_kernopt.problems.format import FITS_NONE
from pytest_kernopt.profiling.ncu import tool
from pytest_kernopt.profiling.preflight import Preflight
from pytest_kernopt.runs.history import standings
from pytest_kernopt.runs.history.assessment import WhyNotPaired
from pytest_kernopt.runs.tables import STRICT

_ONLY_KERNEL_CASES = "only a `kernel` case can be timed in turns"


class ControllerReport(Record, frozen=True):
    preflight: Preflight
    plan: Plan | None
    lacks_counters: bool = False
    # As `identify` gives them. None if it had nothing to time in turns.
    other_versions: tuple[str, ...] | None = None
    why_not_paired: WhyNotPaired | None = None
    # Whether any test got as far as ncu.
    is_profiled: bool = False
    profile: tuple[KernelProfile, ...] = ()


def identify(other_versions: Sequence[OtherVersion]) -> tuple[str, ...]:
    return tuple(
        f"{other_version.iteration} {other_version.source_hash}" for other_version in other_versions
    )


def merged(shares: Sequence[ControllerReport]) -> ControllerReport:
    doubts = sorted(
        filter(None, (s.why_not_paired for s in shares)), key=lambda each: not each.casts_doubt
    )
    return shares[0].replace(
        lacks_counters=any(share.lacks_counters for share in shares),
        other_versions=next(
            (share.other_versions for share in shares if share.other_versions), None
        ),
        why_not_paired=next(iter(doubts), None),
        is_profiled=any(share.is_profiled for share in shares),
        profile=tuple(kernel for share in shares for kernel in share.profile),
    )


def add_reports(folder: Path, files: Mapping[str, bytes]) -> None:
    """Texts are joined. ncu's own files cannot be, so a second full.ncu-rep is full_2.ncu-rep."""
    for name, content in files.items():
        path = folder / Path(name).name
        if path.suffix != ".txt":
            taken = sum(1 for _ in folder.glob(f"{path.stem}*{path.suffix}"))
            path = path.with_stem(f"{path.stem}_{taken + 1}") if taken else path
        with path.open("ab") as file:
            file.write(content)


def new_reports_folder(config: pytest.Config, stays: bool) -> Path:
    cache = getattr(config, "cache", None)
    with contextlib.suppress(OSError):  # The checkout may be read-only.
        if cache and stays:
            return Path(tempfile.mkdtemp(prefix="ncu-", dir=cache.mkdir("kernopt")))
    return Path(tempfile.mkdtemp(prefix="ncu-"))


class FollowUp:
    """Made before the tests run, so that what would stop it is refused before any work."""

    def __init__(
        self,
        config: pytest.Config,
        preflight: Preflight,
        results: SessionResults,
        writer: ResultCollector,
        progress: Callable[[str], None],
    ) -> None:
        self.reports_folder: Path | None = None
        # Of tests that had passed, and are yet to be logged.
        self.late_failures: list[pytest.TestReport] = []
        self._recording: Recording | None = None
        self._config = config
        self._results = results
        self._writer = writer
        self._progress = progress
        settings, items, plan = (
            settings_of(config),
            list(filter(uses_kernel, writer.positions)),
            None,
        )
        if settings.kernel and items and (settings.record or settings.kernels):
            assert results.device is not None
            plan = make_plan(config, items, writer.positions, results.device)
            if settings.record:
                self._recording = Recording(config, plan, read_version(settings), results)
        self.share = ControllerReport(preflight, plan)

    def open_recording(self, plan: Plan) -> Recording:
        assert self._recording is not None
        return self._recording

    def time_in_pairs(self, get_worker: Callable[[], Worker]) -> None:
        finished = self._writer.finished()
        timed = [item for item in finished if uses_kernel(item) and is_timed(finished[item].record)]
        if self._recording is not None and self._recording.needs_paired_timing():
            why_not_paired = self._pair_with_iterations(self._recording, timed, get_worker)
        elif self.share.plan and settings_of(self._config).kernels:
            why_not_paired = self._pair_with_fastest(timed, get_worker)
        else:
            return
        self.share = self.share.replace(why_not_paired=why_not_paired)

    def profile(self, ncu: str, sys_path: Sequence[str]) -> None:
        passed = {
            item: entry.record
            for item, entry in self._writer.finished().items()
            if entry.record.status == "passed" and markers.wants_profile(item)
        }
        if not passed:
            return
        stays = self._recording is None and not xdist.is_node(self._config)
        self.reports_folder = new_reports_folder(self._config, stays)
        profiler = Profiler(self._config, sys_path, ncu, passed)
        for pass_name in tool.PASSES:
            self._progress(f"ncu: {pass_name} pass, {plural(len(passed), 'test')} ")
            profiler.run_pass(pass_name, self.reports_folder)
        profile = tuple(profiler.profile)
        self.share = self.share.replace(is_profiled=True, profile=profile)
        for item, failure in profiler.failures.items():
            report = reports.make_report(item, "teardown", failure.message, failure.fault)
            report.when = reports.NCU_PHASE  # type: ignore[assignment]
            self._writer.note_afterwards(item, report)
            self.late_failures.append(report)

    def _pair_with_iterations(
        self, recording: Recording, timed: list[pytest.Item], get_worker: Callable[[], Worker]
    ) -> WhyNotPaired | None:
        try:
            other_versions = recording.other_versions()
        except SetupError as error:
            return WhyNotPaired(str(error))
        self.share = self.share.replace(other_versions=identify(other_versions))
        if not other_versions or not timed:
            return None
        numbers = " and ".join(str(other_version.iteration) for other_version in other_versions)
        self._progress(f"timing it in turns with iteration {numbers} ")
        return run_paired_timings(self._writer, timed, other_versions, get_worker)

    def _pair_with_fastest(
        self, timed: list[pytest.Item], get_worker: Callable[[], Worker]
    ) -> WhyNotPaired | None:
        if xdist.is_node(self._config):
            return WhyNotPaired("no xdist worker knows which is the fastest")
        assert self.share.plan is not None
        fastest, others = paired_timing.fastest_and_others(
            self._config, self.share.plan, self._results
        )
        items = [i for i in timed if (kernel := markers.kernel_param(i)) and kernel.label in others]
        if fastest is None or not items:
            return None
        self._progress(f"timing the others in turns with {fastest.title} ")
        return run_paired_timings(self._writer, items, [fastest], get_worker)


class SessionEnd:
    def __init__(
        self, session: pytest.Session, results: SessionResults, terminal: Terminal
    ) -> None:
        self._session = session
        self._settings = settings_of(session.config)
        self._results = results
        self._terminal = terminal

    def conclude(
        self,
        share: ControllerReport,
        reports: Path | None,
        open_recording: Callable[[Plan], Recording],
    ) -> None:
        settings, lines = self._settings, self._terminal.closing_lines
        if settings.ncu and not share.is_profiled and not share.lacks_counters:
            lines.append("NOT PROFILED: no test marked ncu passed, or the session stopped early")
        if share.plan is not None and (entries := self._results.entries()):
            if len(self._results.device_names()) > 1 or entries[0].node:
                why = "the tests ran on several GPU models, or on every node"
                lines.append(f"NOT {'RANKED' if settings.kernels else 'RECORDED'}: {why}")
            elif settings.kernels:
                by_label = paired_timing.evaluations_by_kernel(
                    self._session.config, share.plan, self._results
                )
                why = (
                    share.why_not_paired.reason
                    if share.why_not_paired
                    else "the session stopped early"
                )
                self._terminal.standings = standings.table(by_label, why)
            else:
                reports = self._record(share, share.plan, reports, open_recording) or reports
        unchecked = [f"NOT CHECKED: {name} {FITS_NONE}" for name in settings.passed_over]
        lines += unchecked
        if unchecked and settings.strict:
            failure = "\n".join([STRICT, *unchecked])
            fail_as_a_test(self._session.config, "kernopt::strict", failure)
        if settings.why_not_recorded:
            lines.append(f"NOT RECORDED: {settings.why_not_recorded}")
        if share.profile:
            self._terminal.show_profile(share.profile, reports)

    def close_gate(self) -> None:
        if self._settings.baseline is not None:
            self._terminal.gate = gating.close(self._session, self._results)

    def _record(
        self,
        share: ControllerReport,
        plan: Plan,
        reports: Path | None,
        open_recording: Callable[[Plan], Recording],
    ) -> Path | None:
        """The iteration's folder, to which the reports have moved."""
        lines = self._terminal.closing_lines
        if self._results.setup_failed:
            lines.append("NOT RECORDED: the fault is not the kernel's")
            return None
        why_not_paired = share.why_not_paired or (
            WhyNotPaired(_ONLY_KERNEL_CASES) if share.other_versions else WhyNotPaired()
        )
        try:
            recording = open_recording(plan)
            folder, announcement = recording.finish(
                share.preflight, why_not_paired, share.profile, reports
            )
        except (SetupError, OSError) as error:
            # As after a regression under -x, whose exit code must stay.
            is_excused = isinstance(error, Unfinished) and self._session.testsfailed
            self._results.setup_failed = not is_excused
            remedy = ". Make room, or name a writable --run-dir."
            lines.append(f"NOT RECORDED: {error}{remedy if isinstance(error, OSError) else ''}")
            return None
        lines += announcement
        if reports is not None:
            shutil.rmtree(reports)
        return folder
