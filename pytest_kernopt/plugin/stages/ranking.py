"""A session with several kernels, as the evaluations that their standings are made of."""

from __future__ import annotations

import dataclasses

import pytest

from pytest_kernopt.core.records import TestRecord
from pytest_kernopt.core.settings import Rival
from pytest_kernopt.plugin.configuration import settings_of
from pytest_kernopt.plugin.ledger import Ledger
from pytest_kernopt.plugin.stages.plan import Plan
from pytest_kernopt.runs.history import standings
from pytest_kernopt.runs.history.records import Evaluation


def evaluations(config: pytest.Config, plan: Plan, ledger: Ledger) -> dict[str, Evaluation]:
    assert ledger.device is not None
    tests: dict[str, list[TestRecord]] = {label: [] for label in settings_of(config).kernels}
    for entry in filter(None, map(ledger.at, plan.positions)):
        if entry.kernel in tests:
            tests[entry.kernel].append(dataclasses.replace(entry.record, name=entry.name_alone))
    return {
        label: Evaluation(
            "", "", plan.has_reference, ledger.device, tuple(each), (), plan.scope.ranking_by
        )
        for label, each in tests.items()
    }


def contenders(config: pytest.Config, plan: Plan, ledger: Ledger) -> tuple[Rival | None, list[str]]:
    """The one that looks fastest, and the others that can be ranked against it."""
    settings, by_label = settings_of(config), evaluations(config, plan, ledger)
    if not (labels := standings.by_own_times(by_label)):
        return None, []
    fastest = by_label[labels[0]]
    source_hash = next(iter(fastest.ranked_cases().values())).source_hash or ""
    choices = tuple(fastest.autotune_choices().items())
    label, *others = labels
    path = settings.kernels[label]
    return Rival(standings.ANCHOR, path, source_hash, settings.build, choices, label), others
