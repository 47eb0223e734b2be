"""What a controller does with its tests once they have run: the duels and the ncu passes."""

from __future__ import annotations

import contextlib
import dataclasses
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

import pytest

from pytest_kernopt.core.errors import SetupError
from pytest_kernopt.core.formatting import plural
from pytest_kernopt.plugin import markers, reports, xdist
from pytest_kernopt.plugin.collection import uses_kernel
from pytest_kernopt.plugin.configuration import settings_of
from pytest_kernopt.plugin.ledger import Ledger
from pytest_kernopt.plugin.results import EntryWriter
from pytest_kernopt.plugin.stages import ranking
from pytest_kernopt.plugin.stages.paired_timing import is_timed, run_duels
from pytest_kernopt.plugin.stages.plan import Plan, make_plan
from pytest_kernopt.plugin.stages.profiling import Profiler
from pytest_kernopt.plugin.stages.recording import Recording, read_version
from pytest_kernopt.plugin.stages.share import Share, identify
from pytest_kernopt.plugin.worker.client import Worker
from pytest_kernopt.profiling.ncu import tool
from pytest_kernopt.profiling.report import Preflight
from pytest_kernopt.runs.history.assessment import NoDuel


def new_reports_folder(config: pytest.Config, stays: bool) -> Path:
    cache = getattr(config, "cache", None)
    with contextlib.suppress(OSError):  # The checkout may be read-only.
        if cache and stays:
            return Path(tempfile.mkdtemp(prefix="ncu-", dir=cache.mkdir("kernopt")))
    return Path(tempfile.mkdtemp(prefix="ncu-"))


class Conclusion:
    """Made before the tests run, so that what would stop it is refused before any work."""

    def __init__(
        self,
        config: pytest.Config,
        preflight: Preflight,
        ledger: Ledger,
        writer: EntryWriter,
        progress: Callable[[str], None],
    ) -> None:
        self.reports_folder: Path | None = None
        # Of tests that had passed, and are yet to be logged.
        self.late_failures: list[pytest.TestReport] = []
        self._recording: Recording | None = None
        self._config = config
        self._ledger = ledger
        self._writer = writer
        self._progress = progress
        settings, items, plan = (
            settings_of(config),
            list(filter(uses_kernel, writer.positions)),
            None,
        )
        if settings.kernel and items and (settings.record or settings.kernels):
            assert ledger.device is not None
            plan = make_plan(config, items, writer.positions, ledger.device)
            if settings.record:
                self._recording = Recording(config, plan, read_version(settings), ledger)
        self.share = Share(preflight, plan)

    def open_recording(self, plan: Plan) -> Recording:
        assert self._recording is not None
        return self._recording

    def duel(self, get_worker: Callable[[], Worker]) -> None:
        finished = self._writer.finished()
        timed = [item for item in finished if uses_kernel(item) and is_timed(finished[item].record)]
        if self._recording is not None and self._recording.needs_duels():
            no_duel = self._duel_with_iterations(self._recording, timed, get_worker)
        elif self.share.plan and settings_of(self._config).kernels:
            no_duel = self._duel_with_fastest(timed, get_worker)
        else:
            return
        self.share = dataclasses.replace(self.share, no_duel=no_duel)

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
        self.share = dataclasses.replace(self.share, is_profiled=True, profile=profile)
        for item, failure in profiler.failures.items():
            report = reports.make_report(item, "teardown", failure.message, failure.fault)
            report.when = reports.NCU_PHASE  # type: ignore[assignment]
            self._writer.note_afterwards(item, report)
            self.late_failures.append(report)

    def _duel_with_iterations(
        self, recording: Recording, timed: list[pytest.Item], get_worker: Callable[[], Worker]
    ) -> NoDuel | None:
        try:
            rivals = recording.rivals()
        except SetupError as error:
            return NoDuel(str(error))
        self.share = dataclasses.replace(self.share, rivals=identify(rivals))
        if not rivals or not timed:
            return None
        numbers = " and ".join(str(rival.iteration) for rival in rivals)
        self._progress(f"timing it in turns with iteration {numbers} ")
        return run_duels(self._writer, timed, rivals, get_worker)

    def _duel_with_fastest(
        self, timed: list[pytest.Item], get_worker: Callable[[], Worker]
    ) -> NoDuel | None:
        if xdist.is_node(self._config):
            return NoDuel("no xdist worker knows which is the fastest")
        assert self.share.plan is not None
        fastest, others = ranking.contenders(self._config, self.share.plan, self._ledger)
        items = [i for i in timed if (kernel := markers.kernel_param(i)) and kernel.label in others]
        if fastest is None or not items:
            return None
        self._progress(f"timing the others in turns with {fastest.title} ")
        return run_duels(self._writer, items, [fastest], get_worker)
