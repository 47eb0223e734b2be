"""The strategy memory: how each strategy last fared, across runs."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from pytest_kernopt.loop.files import lock, read_record, write_record
from pytest_kernopt.loop.records import Iteration, Scope, Strategy, is_remembered


@dataclass(frozen=True)
class Entry:
    scope: Scope
    backend: str
    strategy: Strategy
    times_tried: int
    run: str
    iteration: int
    median_us: float | None


@dataclass(frozen=True)
class Memory:
    entries: tuple[Entry, ...] = ()


def read_memory(path: Path) -> Memory:
    return read_record(path, Memory) if path.exists() else Memory()


def remember(path: Path, scope: Scope, backend: str, run: str, iteration: Iteration) -> list[Entry]:
    """Enter the iteration's strategy. Returns all that is known for this scope and backend."""
    strategy = iteration.strategy
    with lock(path):
        entries = {(e.scope, e.backend, e.strategy.tags): e for e in read_memory(path).entries}
        if is_remembered(strategy):
            key = (scope, backend, strategy.tags)
            times_tried = entries[key].times_tried + 1 if key in entries else 1
            entries[key] = Entry(
                scope, backend, strategy, times_tried, run, iteration.iteration, iteration.median_us
            )
        write_record(path, Memory(tuple(entries.values())))
    return [entry for key, entry in entries.items() if key[:2] == (scope, backend)]
