"""`--kernopt-baseline=git:REF`: running each timed test again, against that commit's code.

It has a worker of its own, so that the old code can neither crash a test nor stand in for the
code that is being checked.
"""

from __future__ import annotations

import shutil
import statistics
import tempfile
from collections.abc import Sequence
from pathlib import Path

import pytest

from pytest_kernopt.base import speedup
from pytest_kernopt.base.records import CaseRecord
from pytest_kernopt.base.text import one_line
from pytest_kernopt.gate.checkout import Commit, lay_out
from pytest_kernopt.gate.saved import marks_of
from pytest_kernopt.gate.verdicts import Measured
from pytest_kernopt.isolation.protocol import Capture
from pytest_kernopt.isolation.worker import Worker
from pytest_kernopt.loop.comparing import MARGINS
from pytest_kernopt.pytest_side import remote, reports
from pytest_kernopt.pytest_side.configuration import settings_of

_MAX_REASON = 300


class CommitDuels:
    def __init__(
        self,
        config: pytest.Config,
        sys_path: Sequence[str],
        commit: Commit,
        items: Sequence[pytest.Item],
    ) -> None:
        self.name = commit.name
        self._config = config
        self._sys_path = sys_path
        self._files = remote.files_of(items)
        self._scratch = Path(tempfile.mkdtemp(prefix="kernopt-commit-"))
        self._worker: Worker | None = remote.start_worker(config, sys_path)
        config.add_cleanup(self.stop)
        self._checkout = lay_out(commit, self._scratch)

    def compare(
        self, item: pytest.Item, cases: tuple[CaseRecord, ...]
    ) -> dict[str, Measured | str]:
        if not (timed := [case.name for case in cases if case.timing]):
            return {}
        worker = self._worker = self._worker or remote.start_worker(self._config, self._sys_path)
        try:
            worker.collect(self._files)
            capture = Capture(cases, tool="duel", checkout=self._checkout)
            timeout_s = settings_of(self._config).tool_timeout_s
            ran = list(remote.run_in_worker(worker, item, None, timeout_s, capture))
        finally:
            if not worker.usable:
                self._stop_worker()
        failures = (reports.message_of(each).partition("\n")[0] for each in ran if not each.passed)
        why_not = f"timing it in turns failed: {next(failures, 'the test went another way')}"
        again = {case.name: case for case in reports.findings_of(ran[-1]).cases}
        return {name: _measured(again.get(name), why_not) for name in timed}

    def stop(self) -> None:
        self._stop_worker()
        shutil.rmtree(self._scratch, ignore_errors=True)

    def _stop_worker(self) -> None:
        worker, self._worker = self._worker, None
        if worker is not None:
            worker.close()


def _measured(case: CaseRecord | None, why_not: str) -> Measured | str:
    if case is None or case.timing is None or not case.duels:
        return one_line((case.why_not_timed if case else None) or why_not, _MAX_REASON)
    (duel,) = case.duels
    medians = map(statistics.median, (duel.rival_us, duel.candidate_us))
    ratio = speedup.of_pairs(duel.candidate_us, duel.rival_us)
    margin, doubts = MARGINS[case.timing.timer], marks_of(case.timing.notes)
    return Measured(next(medians), next(medians), ratio, margin, doubts=doubts)
