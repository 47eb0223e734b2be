"""The end of a session, in the process that the user started: the iteration, ranks and gate."""

from __future__ import annotations

import shutil
from collections.abc import Callable
from pathlib import Path

import pytest

from pytest_kernopt.core.errors import SetupError
from pytest_kernopt.plugin.configuration import settings_of
from pytest_kernopt.plugin.ledger import Ledger
from pytest_kernopt.plugin.stages import gating, ranking
from pytest_kernopt.plugin.stages.plan import Plan
from pytest_kernopt.plugin.stages.recording import Recording, Unfinished
from pytest_kernopt.plugin.stages.share import Share
from pytest_kernopt.plugin.terminal import Terminal
from pytest_kernopt.runs.history import standings
from pytest_kernopt.runs.history.assessment import NoDuel

_ONLY_KERNEL_CASES = "only a `kernel` case can be timed in turns"


class Closing:
    def __init__(self, session: pytest.Session, ledger: Ledger, terminal: Terminal) -> None:
        self._session = session
        self._settings = settings_of(session.config)
        self._ledger = ledger
        self._terminal = terminal

    def conclude(
        self, share: Share, reports: Path | None, open_recording: Callable[[Plan], Recording]
    ) -> None:
        settings, lines = self._settings, self._terminal.closing_lines
        if settings.ncu and not share.is_profiled and not share.lacks_counters:
            lines.append("NOT PROFILED: no test marked ncu passed, or the session stopped early")
        if share.plan is not None and (entries := self._ledger.entries()):
            if len(self._ledger.device_names()) > 1 or entries[0].node:
                why = "the tests ran on several GPU models, or on every node"
                lines.append(f"NOT {'RANKED' if settings.kernels else 'RECORDED'}: {why}")
            elif settings.kernels:
                by_label = ranking.evaluations(self._session.config, share.plan, self._ledger)
                why = share.no_duel.reason if share.no_duel else "the session stopped early"
                self._terminal.standings = standings.table(by_label, why)
            else:
                reports = self._record(share, share.plan, reports, open_recording) or reports
        lines += [f"NOT CHECKED: {name} fits no contract" for name in settings.passed_over]
        if settings.why_not_recorded:
            lines.append(f"NOT RECORDED: {settings.why_not_recorded}")
        if share.profile:
            self._terminal.show_profile(share.profile, reports)

    def close_gate(self) -> None:
        if self._settings.baseline is not None:
            self._terminal.gate = gating.close(self._session, self._ledger)

    def _record(
        self,
        share: Share,
        plan: Plan,
        reports: Path | None,
        open_recording: Callable[[Plan], Recording],
    ) -> Path | None:
        """The iteration's folder, to which the reports have moved."""
        lines = self._terminal.closing_lines
        if self._ledger.setup_failed:
            lines.append("NOT RECORDED: the fault is not the kernel's")
            return None
        no_duel = share.no_duel or (NoDuel(_ONLY_KERNEL_CASES) if share.rivals else NoDuel())
        try:
            recording = open_recording(plan)
            folder, announcement = recording.finish(
                share.preflight, no_duel, share.profile, reports
            )
        except (SetupError, OSError) as error:
            # As after a regression under -x, whose exit code must stay.
            is_excused = isinstance(error, Unfinished) and self._session.testsfailed
            self._ledger.setup_failed = not is_excused
            remedy = ". Make room, or name a writable --run-dir."
            lines.append(f"NOT RECORDED: {error}{remedy if isinstance(error, OSError) else ''}")
            return None
        lines += announcement
        if reports is not None:
            shutil.rmtree(reports)
        return folder
