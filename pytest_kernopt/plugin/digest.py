"""Leaves the session's digest for `kernopt github`."""

from __future__ import annotations

import functools
import os
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import pytest

from pytest_kernopt.core.files import write_record
from pytest_kernopt.core.introspection import is_users
from pytest_kernopt.plugin import reports
from pytest_kernopt.plugin.configuration import from_root
from pytest_kernopt.plugin.ledger import Entry, Ledger
from pytest_kernopt.plugin.terminal import Terminal
from pytest_kernopt.runs.digest import Digest, Remark
from pytest_kernopt.runs.locating import locate, split_place

Report = pytest.TestReport | pytest.CollectReport


class DigestWriter:
    def __init__(self, config: pytest.Config, ledger: Ledger, terminal: Terminal) -> None:
        self._config = config
        self._absolute = functools.partial(from_root, config)
        self._ledger = ledger
        self._terminal = terminal
        self._failed: list[Report] = []
        self._outcomes: dict[str, str] = {}

    def pytest_runtest_logreport(self, report: Report) -> None:
        if report.failed:
            self._failed.append(report)
        if self._outcomes.get(report.nodeid) != "failed" and (
            report.when == "call" or not report.passed
        ):
            self._outcomes[report.nodeid] = report.outcome

    pytest_collectreport = pytest_runtest_logreport

    @pytest.hookimpl(trylast=True)
    def pytest_sessionfinish(self) -> None:
        entries = {entry.nodeid: entry for entry in self._ledger.entries()}
        digest = Digest(
            title=self._terminal.title(),
            counts=dict(sorted(Counter(self._outcomes.values()).items())),
            blocks=tuple(self._terminal.blocks()),
            failures=tuple(self._failure(each, entries.get(each.nodeid)) for each in self._failed),
            bottlenecks=tuple(dict.fromkeys(self._bottlenecks())),
            ran_on_gpu=not any(entry.device.why_not_on_gpu for entry in entries.values()),
        )
        write_record(Path(self._config.option.kernopt_digest), digest)

    def _failure(self, report: Report, entry: Entry | None) -> Remark:
        message = reports.message_of(report)
        test_file = self._absolute(report.nodeid.partition("::")[0])
        crash = getattr(report.longrepr, "reprcrash", None)
        crashed_in = self._absolute(crash.path) if crash and is_users(crash.path) else None
        file: str | None = test_file if os.path.isfile(test_file) else None
        line = None
        is_kernels = entry is not None and entry.places and entry.record.fault != "setup"
        if crash and crashed_in and (crashed_in != test_file or not is_kernels):
            file, line = crashed_in, crash.lineno
        elif entry is not None and is_kernels:
            path, line = locate(
                list(map(self._absolute, entry.places)), message, report.longreprtext
            )
            file = str(path)
        return Remark(report.nodeid, message, file, line)

    def _bottlenecks(self) -> Iterator[Remark]:
        places = (place for entry in self._ledger.entries() for place in entry.places)
        files = {path.name: path for path, _ in map(split_place, map(self._absolute, places))}
        for kernel in self._terminal.profile:
            for finding in kernel.findings[:1]:
                advice = [finding.evidence, *(f"try: {each.text}" for each in finding.changes[:1])]
                hot = [each for each in finding.lines if Path(each.file).name in files]
                place = (str(files[Path(hot[0].file).name]), hot[0].line) if hot else (None, None)
                yield Remark(f"{kernel.name}: {finding.id}", "\n".join(advice), *place)
