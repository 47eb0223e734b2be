"""After the tests have passed: running the timed ones again, against earlier iterations.

A session with several kernels, as the evaluations that their standings are made of.
"""

from collections.abc import Callable, Sequence

import pytest

from pytest_kernopt.core.errors import SetupError
from pytest_kernopt.core.records import TestRecord
from pytest_kernopt.core.settings import OtherVersion
from pytest_kernopt.core.text import one_line
from pytest_kernopt.plugin import reports
from pytest_kernopt.plugin.configuration import settings_of
from pytest_kernopt.plugin.results import ResultCollector, SessionResults
from pytest_kernopt.plugin.stages.recording import Plan
from pytest_kernopt.plugin.worker import client
from pytest_kernopt.plugin.worker.client import Worker
from pytest_kernopt.plugin.worker.protocol import Capture
from pytest_kernopt.runs.history import standings
from pytest_kernopt.runs.history.assessment import WhyNotPaired
from pytest_kernopt.runs.history.records import Evaluation

_MAX_REASON = 300


def is_timed(test: TestRecord) -> bool:
    return test.status == "passed" and any(case.timing and case.source_hash for case in test.cases)


def run_paired_timings(
    writer: ResultCollector,
    items: Sequence[pytest.Item],
    other_versions: Sequence[OtherVersion],
    get_worker: Callable[[], Worker],
) -> WhyNotPaired | None:
    """Adds the duels to the results's records. No failure here fails a test."""
    worker, finished = get_worker(), writer.finished()
    try:
        worker.collect(client.files_of(items))
    except SetupError as error:
        return WhyNotPaired(one_line(str(error), _MAX_REASON))
    for item, nextitem in zip(items, [*items[1:], None], strict=True):
        test, timeout_s = finished[item].record, settings_of(item.config).tool_timeout_s
        capture = Capture(test.cases, tool="paired", other_versions=tuple(other_versions))
        ran = list(client.run_in_worker(worker, item, nextitem, timeout_s, capture))
        for report in (each for each in ran if not each.passed):
            why = one_line(reports.message_of(report).partition("\n")[0], _MAX_REASON)
            fault = reports.attachment_of(report).fault
            if fault in ("crashed", "hung") or (fault != "setup" and not worker.usable):
                return WhyNotPaired(
                    f"when it was timed again, in {test.name}: {why}", casts_doubt=True
                )
            return WhyNotPaired(
                why if fault == "setup" else f"{test.name} did not run again: {why}"
            )
        again = {case.name: case.paired_timings for case in reports.attachment_of(ran[-1]).cases}
        cases = (case.replace(paired_timings=again.get(case.name, ())) for case in test.cases)
        writer.amend(item, test.replace(cases=tuple(cases)))
    return None


def evaluations_by_kernel(
    config: pytest.Config, plan: Plan, results: SessionResults
) -> dict[str, Evaluation]:
    assert results.device is not None
    tests: dict[str, list[TestRecord]] = {label: [] for label in settings_of(config).kernels}
    for entry in filter(None, map(results.at, plan.positions)):
        if entry.kernel in tests:
            tests[entry.kernel].append(entry.record.replace(name=entry.name_alone))
    return {
        label: Evaluation(
            "", "", plan.has_reference, results.device, tuple(each), (), plan.scope.ranking_by
        )
        for label, each in tests.items()
    }


def fastest_and_others(
    config: pytest.Config, plan: Plan, results: SessionResults
) -> tuple[OtherVersion | None, list[str]]:
    """The one that looks fastest, and the others that can be ranked against it."""
    settings, by_label = settings_of(config), evaluations_by_kernel(config, plan, results)
    if not (labels := standings.by_own_times(by_label)):
        return None, []
    fastest = by_label[labels[0]]
    source_hash = next(iter(fastest.ranked_cases().values())).source_hash or ""
    choices = tuple(fastest.autotune_choices().items())
    label, *others = labels
    path = settings.kernels[label]
    return OtherVersion(standings.ANCHOR, path, source_hash, settings.build, choices, label), others
