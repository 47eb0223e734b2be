"""What a worker does for a screening, in which the same tests run on one setting after another."""

import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING

import pytest

from pytest_kernopt.core.settings import DEFAULT_TIMEOUT_S, Sampling
from pytest_kernopt.plugin import internals, markers
from pytest_kernopt.plugin.collection import uses_kernel
from pytest_kernopt.plugin.configuration import replace_settings, settings_of
from pytest_kernopt.plugin.extensions import check_defaults
from pytest_kernopt.plugin.worker import client, protocol

if TYPE_CHECKING:
    from pytest_kernopt.harness.runtime import Runtime

# A screening's worker selects its tests itself, since the controller has not yet collected.
SELECTING_OPTIONS = ("keyword", "markexpr", "deselect", "pyargs")
# These cost little, and without them a right result could look wrong, or a wrong one right.
_BRIEF_CHECKS = ("flags", "outputs", "poison", "tolerance")
_BRIEF_SAMPLING = Sampling(min_samples=3, max_time_s=0.05, is_rough=True)


class ScreeningRequests:
    """The answers to a screening's requests."""

    def __init__(
        self, config: pytest.Config, items: Sequence[pytest.Item], runtime: "Runtime"
    ) -> None:
        self._config = config
        self._runtime = runtime
        self._settings = settings_of(config)
        # A crash in a test that is expected to fail says nothing of a setting.
        self._items = [
            item
            for item in sorted(filter(uses_kernel, items), key=markers.place_in_task)
            if internals.expected_failure_reason(item) is None
        ]
        names = check_defaults(items, self._settings).keys() - {*_BRIEF_CHECKS}
        self._brief_checks = self._settings.checks.switched(off=sorted(names))

    def use(self, request: protocol.UseKernel) -> None:
        settings = self._settings
        # A count that the user has fixed holds here too.
        brief = dataclasses.replace(_BRIEF_SAMPLING, warmup=settings.warmup, repeat=settings.repeat)
        checks = settings.checks if request.with_all_checks else self._brief_checks
        replace_settings(self._config, kernel=request.path, checks=checks, sampling=brief)

    def survey(self) -> protocol.Survey:
        from pytest_kernopt.backends.torch import memory

        rankings = {markers.bind(item).problem.task.ranking_by for item in self._items}
        return protocol.Survey(
            timeouts_s={client.key_of(item): self._timeout_s(item) for item in self._items},
            ranking_by=rankings.pop() if len(rankings) == 1 else "geom",
            room_for_workers=memory.room_for_processes(self._runtime.device.kind),
            autotune_lists=self._runtime.autotuners.listed,
        )

    def _timeout_s(self, item: pytest.Item) -> float:
        shape = markers.shape_param(item) or markers.ShapeParam()
        return self._settings.timeout_s or shape.timeout_s or DEFAULT_TIMEOUT_S
