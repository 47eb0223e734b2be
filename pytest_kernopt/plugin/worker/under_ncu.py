"""The workers that run under ncu. The first is started while the tests still run."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import pytest

from pytest_kernopt.backends.nvidia import nvml
from pytest_kernopt.plugin.configuration import settings_of
from pytest_kernopt.plugin.worker import borrowing, client, protocol
from pytest_kernopt.profiling.ncu import tool

# ncu writes its report under this name in the worker's folder, as the worker ends.
REPORT = "report.ncu-rep"


@dataclass
class NcuWorkers:
    """The source of one session's workers under the program `ncu`."""

    config: pytest.Config
    sys_path: Sequence[str]
    ncu: str

    def __post_init__(self) -> None:
        self._settings = settings_of(self.config)
        report = Path(protocol.FOLDER, REPORT)
        self._command = tool.profile_command(self.ncu, self._settings.ncu_set, report)
        self._purpose = client.purpose_of(self.config, self._command)
        self._ahead: client.Worker | None = None

    def are_warm(self) -> bool:
        """Return whether their server runs. It is started only once ncu has read a counter."""
        return self._settings.warm and borrowing.is_running(self._purpose)

    def start_ahead(self) -> None:
        if not self.are_warm() and nvml.has_exclusive_gpu():
            return
        if self._settings.warm:
            borrowing.start_ahead(self._purpose, self.sys_path)
        else:
            self._ahead = self.take()
            self.config.add_cleanup(self._close_unused)

    def take(self) -> client.Worker:
        """Return a worker, which the caller must close."""
        ahead, self._ahead = self._ahead, None
        return ahead or client.start_worker(self.config, self.sys_path, self._command)

    def _close_unused(self) -> None:
        if self._ahead is not None:
            self._ahead.close()
