"""The bridge to pytest-benchmark, which holds every use of its private API."""

import os
from collections.abc import Generator
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import pytest

from pytest_kernopt.core.records import CaseRecord, Device, Record, plain_value, to_plain
from pytest_kernopt.core.settings import Sampling, Settings
from pytest_kernopt.core.stats import relative_error
from pytest_kernopt.plugin import internals
from pytest_kernopt.plugin.configuration import settings_of
from pytest_kernopt.plugin.options import is_kernel_test
from pytest_kernopt.runs.comparison import cases as compared
from pytest_kernopt.runs.tables import case_notes


class Row(Record, frozen=True):
    """A row of pytest-benchmark's table, as plain data that can cross processes."""

    name: str
    fullname: str
    group: Any
    param: str | None
    params: dict[str, Any] | None
    extra_info: dict[str, Any]
    timer: str
    iterations: int
    samples_s: tuple[float, ...]


class KeptByBenchmarkOnly:
    """A plugin that keeps kernel tests selected under `--benchmark-only`.

    That option keeps the tests that name the `benchmark` fixture, so ours name it meanwhile.
    """

    @pytest.hookimpl(wrapper=True)
    def pytest_collection_modifyitems(self, items: list[Any]) -> Generator[None]:
        kernel_tests = list(filter(is_kernel_test, items))
        for item in kernel_tests:
            item.fixturenames = [*item.fixturenames, "benchmark"]
        try:
            return (yield)
        finally:
            for item in kernel_tests:
                item.fixturenames.pop()


def why_not_timed(config: pytest.Config) -> str | None:
    """Return why nothing is timed in this session, or None if cases are timed."""
    if _session(config) is None:
        return "pytest-benchmark is not loaded"
    if settings_of(config).under_ncu:
        return "ncu would distort the times"
    return "benchmarks are switched off" if _is_switched_off(config) else None


def ignore_xdist(config: pytest.Config) -> None:
    """Undo pytest-benchmark's switching off under xdist.

    It takes a node's worker for a node, but the worker times under its device's lock.
    """
    if (session := _session(config)) is not None and not _is_switched_off(config):
        session.disabled = False


def json_path(config: pytest.Config) -> Path | None:
    """Return the file that `--benchmark-json` names, if any."""
    given = config.getoption("benchmark_json", None)  # Before 5.3 it is an open file.
    name = given if isinstance(given, Path) else getattr(given, "name", None)
    return Path(os.path.abspath(config.invocation_params.dir / name)) if name else None


def has_rows(config: pytest.Config) -> bool:
    return bool(getattr(_session(config), "benchmarks", None))


def save_nothing(config: pytest.Config) -> None:
    """Keep pytest-benchmark from writing any file in this session."""
    if (session := _session(config)) is not None:
        session.json = session.save = session.autosave = None


def sampling_for(item: pytest.Item, settings: Settings) -> Sampling:
    """Return how to sample a test, within the limits of pytest-benchmark's options and marker."""
    options = {**getattr(_session(item.config), "options", {}), **_marker_options(item)}
    return settings.sampling or Sampling(
        warmup=settings.warmup,
        repeat=settings.repeat,
        min_samples=int(options.get("min_rounds", Sampling.min_samples)),
        max_time_s=float(options.get("max_time", Sampling.max_time_s)),
    )


def case_row(item: pytest.Item, case: CaseRecord, device: Device) -> Row:
    """Return the row for a case that was timed."""
    timing, reference = case.timing, case.reference_timing
    assert timing is not None
    callspec = getattr(item, "callspec", None)
    group = plain_value(_marker_options(item).get("group"))
    if case.mode != "forward":  # pytest-benchmark compares the rows of a group with each other.
        group = case.mode if group is None else f"{group} ({case.mode})"
    return Row(
        name=case.label(item.name),
        fullname=case.label(internals.test_id(item)),
        group=group,
        param=callspec.id if callspec else None,
        # The dimensions stand alone too, for --benchmark-group-by=param:size.
        params={**case.shape, **plain_value(callspec.params)} if callspec else None,
        extra_info={
            "device": device.name,
            "mode": case.mode,
            "timer": timing.timer,
            "cache": timing.cache,
            "checked": case.checked,
            "median_error": relative_error(timing.samples_us, timing.placements),
            "gpu_state": to_plain(timing.gpu_state),
            "speedup": case.speedup,
            "reference_median_us": reference.median_us if reference else None,
            "host_median_us": timing.host_us,
            "host_min_us": min(timing.host_samples_us),
            "host_max_us": max(timing.host_samples_us),
            "peak_bytes": case.peak_bytes,
            "reference_peak_bytes": case.reference_peak_bytes,
            "launches": timing.launches,
            "notes": case_notes(case),
            **compared.extra_info(case),
        },
        timer=timing.timer,
        iterations=1,
        samples_s=tuple(sample / 1e6 for sample in timing.samples_us),
    )


def take_rows(config: pytest.Config) -> list[Row]:
    """Remove and return what a plain `benchmark` fixture recorded in this process."""
    entries = getattr(_session(config), "benchmarks", [])
    rows = [
        Row(
            entry.name,
            entry.fullname,
            plain_value(entry.group),
            entry.param,
            plain_value(entry.params),
            plain_value(entry.extra_info),
            timer=entry.as_dict(stats=False)["options"]["timer"],
            iterations=entry.iterations,
            samples_s=tuple(entry.stats.data),
        )
        for entry in entries
        if entry and not entry.has_error
    ]
    entries.clear()
    return rows


def add_row(config: pytest.Config, row: Row) -> None:
    """Add a row to pytest-benchmark's session, as if its own fixture had measured it."""
    from pytest_benchmark.fixture import BenchmarkFixture

    session = _session(config)
    fixture: Any = BenchmarkFixture(
        SimpleNamespace(name=row.name, nodeid=row.fullname, _nodeid=row.fullname),
        add_stats=session.benchmarks.append,
        logger=session.logger,
        warner=None,
        disabled=False,
        **{**session.options, "group": row.group, "timer": SimpleNamespace(target=row.timer)},
    )
    fixture.param, fixture.params, fixture.extra_info = row.param, row.params, row.extra_info
    fixture._make_stats(row.iterations).stats.data.extend(row.samples_s)


def incomparable(config: pytest.Config, row: Row) -> str | None:
    """Return why `--benchmark-compare` should not be believed for this row, or None."""
    for saved_rows in (getattr(_session(config), "compared_mapping", None) or {}).values():
        saved = saved_rows.get(row.fullname, {}).get("extra_info", {})
        for key in ("device", "timer", "cache"):
            if key in saved and saved[key] != row.extra_info.get(key):
                now = row.extra_info.get(key)
                return f"NOT COMPARABLE: the saved run's {key} is {saved[key]}; this one's is {now}"
    return None


def _is_switched_off(config: pytest.Config) -> bool:
    """Return whether the user switched benchmarks off. xdist also sets the session's `disabled`."""
    option = config.option
    return bool(_session(config).skip or (option.benchmark_disable and not option.benchmark_enable))


def _session(config: pytest.Config) -> Any:
    return getattr(config, "_benchmarksession", None)


def _marker_options(item: pytest.Item) -> dict[str, Any]:
    marker = item.get_closest_marker("benchmark")
    return dict(marker.kwargs) if marker else {}
