"""What follows the tests: the duels, the ncu passes, and recording the iteration."""

from __future__ import annotations

import shutil
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

import pytest

from pytest_kernopt import tables
from pytest_kernopt.base.errors import SetupError
from pytest_kernopt.base.profiles import KernelProfile
from pytest_kernopt.base.records import Device
from pytest_kernopt.isolation.worker import Worker
from pytest_kernopt.ncu import tool
from pytest_kernopt.preflight.report import Preflight
from pytest_kernopt.pytest_side import markers, reports
from pytest_kernopt.pytest_side.collection import uses_kernel
from pytest_kernopt.pytest_side.configuration import is_distributed, settings_of
from pytest_kernopt.pytest_side.ledger import Ledger
from pytest_kernopt.pytest_side.profiling import Profiler
from pytest_kernopt.pytest_side.recording import Recording
from pytest_kernopt.pytest_side.terminal import Terminal


class Conclusion:
    """Made before the tests run, so that what would stop it is refused before any work."""

    def __init__(
        self,
        config: pytest.Config,
        items: Sequence[pytest.Item],
        device: Device,
        preflight: Preflight,
        ledger: Ledger,
        terminal: Terminal,
    ) -> None:
        self._config = config
        self._ledger = ledger
        self._terminal = terminal
        self._folder: Path | None = None
        self._kernels: list[KernelProfile] = []
        self._recording: Recording | None = None
        settings, candidates = settings_of(config), list(filter(uses_kernel, items))
        if settings.kernel and settings.record and candidates and not is_distributed(config):
            self._recording = Recording(config, candidates, device, preflight, ledger)

    def duel(self, get_worker: Callable[[], Worker]) -> None:
        if self._recording is not None:
            self._recording.duel(get_worker, self._terminal.progress)

    def profile(self, ncu: str, sys_path: Sequence[str]) -> None:
        passed = {
            item: test
            for item, test in self._ledger.tests.items()
            if test.status == "passed" and markers.wants_profile(item)
        }
        if not passed:
            self._terminal.closing_lines.append("NOT PROFILED: no test marked ncu passed")
            return
        cache = getattr(self._config, "cache", None)
        keep_in = cache.mkdir("kernopt") if cache and self._recording is None else None
        self._folder = Path(tempfile.mkdtemp(prefix="ncu-", dir=keep_in))
        profiler = Profiler(self._config, sys_path, ncu, passed)
        for pass_name in tool.PASSES:
            self._terminal.progress(f"ncu: {pass_name} pass, {tables.plural(len(passed), 'test')} ")
            profiler.run_pass(pass_name, self._folder)
        self._kernels = profiler.kernels
        for item, failure in profiler.failures.items():
            report = reports.make_report(item, "teardown", failure.message, failure.fault)
            report.when = reports.NCU_PHASE  # type: ignore[assignment]
            self._ledger.log_afterwards(item, report)

    def finish(self) -> None:
        if self._recording is not None and self._ledger.tests:
            self._terminal.closing_lines += self._record(self._recording)
        if self._kernels:
            self._terminal.show_profile(self._kernels, self._folder)

    def _record(self, recording: Recording) -> list[str]:
        if self._ledger.setup_failed:
            return ["NOT RECORDED: the fault is not the kernel's"]
        try:
            folder, announcement = recording.finish(self._kernels, self._folder)
        except (SetupError, OSError) as error:
            self._ledger.setup_failed = True
            remedy = ". Make room, or name a writable --run-dir."
            return [f"NOT RECORDED: {error}{remedy if isinstance(error, OSError) else ''}"]
        if self._folder is not None:
            shutil.rmtree(self._folder)
        self._folder = folder
        return announcement
