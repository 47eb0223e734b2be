"""What a controller and xdist's coordinator have in common: the ledger, and the exit code."""

from __future__ import annotations

import pytest

from pytest_kernopt.plugin import xdist
from pytest_kernopt.plugin.ledger import Ledger
from pytest_kernopt.plugin.terminal import Terminal


class Leader:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._ledger = Ledger(config)
        self._terminal = Terminal(config, self._ledger)
        self._lacks_counters = False
        config.pluginmanager.register(self._ledger)
        config.pluginmanager.register(self._terminal)
        if config.option.kernopt_digest and not xdist.is_node(config):
            from pytest_kernopt.plugin.digest import DigestWriter

            config.pluginmanager.register(DigestWriter(config, self._ledger, self._terminal))

    def _blame_the_machine(self, session: pytest.Session, ran_to_the_end: bool) -> None:
        has_passed = session.exitstatus == pytest.ExitCode.OK
        if (self._ledger.setup_failed and ran_to_the_end) or (self._lacks_counters and has_passed):
            session.exitstatus = pytest.ExitCode.USAGE_ERROR
