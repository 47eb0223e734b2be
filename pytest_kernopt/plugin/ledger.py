"""The session's finished kernel tests, wherever they ran, and their rows in pytest-benchmark."""

from __future__ import annotations

from collections.abc import Generator
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import pytest

from pytest_kernopt.core.plain import to_plain
from pytest_kernopt.core.records import CaseRecord, Device, TestRecord
from pytest_kernopt.plugin import benchmarks, options, xdist
from pytest_kernopt.runs.gate.verdicts import CaseVerdict

Value = TypeVar("Value")


@dataclass(frozen=True)
class Entry:
    """One finished kernel test. It holds no item, since xdist's coordinator has none."""

    # In the collection, which is the same on every node.
    position: int
    nodeid: str
    record: TestRecord
    device: Device
    rows: tuple[benchmarks.Row, ...]
    stdout: str
    stderr: str
    # Where --kernel names several: this test's, and the record's name without it.
    kernel: str | None
    name_alone: str
    # Where its candidates are written, from rootdir: a kernel's FILE, or a function's FILE:LINE.
    places: tuple[str, ...]
    verdicts: tuple[CaseVerdict, ...]
    # The node, where each runs every test.
    node: str = ""


class Ledger:
    def __init__(self, config: pytest.Config) -> None:
        self.device: Device | None = None
        self.setup_failed = False
        self._config = config
        self._entries: dict[tuple[int, str], Entry] = {}
        self._values: dict[str, Any] = {}

    def enter(self, entry: Entry) -> None:
        """In place of any earlier entry of that test."""
        cases = tuple(map(self._compact, entry.record.cases))
        record, device = replace(entry.record, cases=cases), self._one_of(entry.device)
        self._entries[entry.position, entry.node] = replace(entry, record=record, device=device)
        self.device = self.device or device

    def at(self, position: int) -> Entry | None:
        return self._entries.get((position, ""))

    def entries(self) -> list[Entry]:
        return [self._entries[key] for key in sorted(self._entries)]

    def device_names(self) -> list[str]:
        return sorted({entry.device.name for entry in self._entries.values()})

    def incomparable(self) -> list[str]:
        rows = (row for entry in self.entries() for row in entry.rows)
        found = (benchmarks.incomparable(self._config, row) for row in rows)
        return list(dict.fromkeys(filter(None, found)))

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_sessionfinish(self) -> Generator[None]:
        """Only now, as a test can still fail under ncu. pytest-benchmark saves in this hook."""
        config, is_node = self._config, xdist.is_node(self._config)
        for entry in () if is_node else self.entries():
            for row in entry.rows:
                benchmarks.add_row(config, row)
        # The action always asks for a file, and pytest-benchmark warns if it would be empty.
        if is_node or (config.option.kernopt_digest and not benchmarks.has_rows(config)):
            benchmarks.save_nothing(config)
        return (yield)

    @pytest.hookimpl(optionalhook=True)
    def pytest_benchmark_update_json(self, output_json: dict[str, Any]) -> None:
        if self.device is not None:
            output_json["machine_info"][options.MACHINE_INFO_KEY] = to_plain(self.device)

    def _compact(self, case: CaseRecord) -> CaseRecord:
        """Most of a record is the same for every case, and would else be kept anew for each."""
        alike = (
            "reference_flags",
            "candidate_flags",
            "tolerances",
            "checks_off",
            "autotune_choices",
        )
        return replace(case, **{name: self._one_of(getattr(case, name)) for name in alike})

    def _one_of(self, value: Value) -> Value:
        kept: Value = self._values.setdefault(repr(value), value)
        return kept
