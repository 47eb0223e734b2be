"""Converts cuda-optimized-skill's global_strategy_memory.json to entries of our memory."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pytest_kernopt.core import files
from pytest_kernopt.core.errors import SetupError
from pytest_kernopt.core.records import from_plain
from pytest_kernopt.core.stats import STORED_MARGINS
from pytest_kernopt.problems import shapes
from pytest_kernopt.problems.problem import Problem, Task, find_problem, problem_hash, problem_title
from pytest_kernopt.runs.history.memory import Entry, Evidence, Topic
from pytest_kernopt.runs.history.records import Tags, Title, parse_tags, shapes_hash
from pytest_kernopt.runs.history.verdicts import BASELINE, Verdict

_PLACEHOLDERS = {"unlabeled_strategy", "fill_me_tag"}
_MARGIN = STORED_MARGINS["events"]


@dataclass
class Imported:
    """The entries that a file gave, and the reasons why the rest of it gave none."""

    entries: dict[tuple[Topic, Tags], Entry] = field(default_factory=dict)
    # This counts the records that were left out, by the reason.
    left_out: Counter[str] = field(default_factory=Counter)


class _LeftOut(Exception):
    """A record cannot be imported. The message says why."""


def read(path: Path, references: Sequence[Path], device: str | None) -> Imported:
    """Convert the file at `path`. `references` stand in, by file name, for any that moved."""
    imported = Imported()
    with files.reporting_damage(path):
        text = files.read_text(path, files.MAX_BYTES)
        data = json.loads(text) if text.lstrip().startswith("{") else None
        if not isinstance(data, dict) or data.get("version") != 1 or "scopes" not in data:
            raise SetupError(
                f"{path} is not cuda-optimized-skill's strategy memory, version 1. "
                "Name its global_strategy_memory.json."
            )
        at = from_plain(str, data.get("updated_at") or "")
        for scope in data["scopes"].values():
            records = sorted(_records(scope), key=lambda record: record["last_iteration"])
            try:
                topic = _topic(scope["meta"], references, device)
            except (_LeftOut, SetupError) as why:
                imported.left_out[str(why)] += len(records)
                continue
            for record in records:
                try:
                    _add(imported, topic, record, at)
                except (_LeftOut, SetupError) as why:
                    imported.left_out[str(why)] += 1
    return imported


def _records(scope: dict[str, Any]) -> Iterator[dict[str, Any]]:
    for outcome in ("rejected", "negative", "positive"):
        yield from scope.get(outcome, {}).values()


def _topic(meta: dict[str, Any], references: Sequence[Path], device: str | None) -> Topic:
    problem = Problem(None, None, Task())
    if written := meta["reference_file"]:
        name = written.replace("\\", "/").rpartition("/")[2]
        places = (Path(written), *(path for path in references if path.name == name))
        if (reference := next(filter(Path.is_file, places), None)) is None:
            raise _LeftOut(f"their reference {written} is not there; name it with --ref")
        problem = find_problem(Path(meta["source_file"]), reference.absolute())
    dims = (argument.removeprefix("--").partition("=") for argument in meta["dims_args"])
    shape = {name: shapes.parse_number(value) for name, _, value in dims}
    return Topic(
        problem=problem_hash([problem]),
        backend=from_plain(str, meta["backend"]),
        shapes=shapes_hash([shape]),
        device=device or f"an unknown GPU ({meta.get('arch') or 'any arch'})",
        terms="",
        title=Title(problem_title([problem]), shapes.describe([shape])),
    )


def _add(imported: Imported, topic: Topic, record: dict[str, Any], at: str) -> None:
    tags = parse_tags(",".join(from_plain(list, record["tags"])))
    if not set(tags) - _PLACEHOLDERS:
        raise _LeftOut("they have no tags")
    times = record.get("evidence") or {}
    before, after = (times.get(f"{side}_median_ms") for side in ("baseline", "current"))
    verdict = _verdict(record["last_reason"], before / after if before and after else None)
    if tags == ("baseline",) and verdict != BASELINE:
        raise _LeftOut("a baseline that failed says nothing of other baselines")
    number = from_plain(int, record["last_iteration"])
    median_us = 1000.0 * after if after else None
    evidence = Evidence("imported", "imported", number, at, *verdict, median_us, speedup=None)
    old = imported.entries.get((topic, tags))
    earlier, times_tried = (old.evidence, old.times_tried) if old else ((), 0)
    times_tried += from_plain(int, record["count"])
    imported.entries[topic, tags] = Entry.of(tags, times_tried, (*earlier, evidence))


def _verdict(reason: str, speedup: float | None) -> Verdict:
    figure = f"{speedup or 0:.3f}x against the iteration before, with no interval"
    if reason == "baseline_seed":
        return BASELINE
    if reason == "faster_than_previous" and speedup:
        if speedup <= 1 + _MARGIN:
            raise _LeftOut(f"a gain under {_MARGIN:.0%} between two processes may be noise")
        return Verdict("positive", "faster", f"faster: {figure}")
    if reason == "slower_or_equal_to_previous" and speedup:
        return Verdict("negative", "no_gain", f"no gain: {figure}")
    if reason == "correctness_failed":
        return Verdict("rejected", "wrong_result", "wrong result")
    if reason == "benchmark_failed":
        return Verdict("rejected", "failed", "it was wrong, crashed or did not build")
    raise _LeftOut(f"{reason} may be no fault of the strategy")
