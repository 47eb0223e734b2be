"""The strategy memory: how each strategy has fared, across runs.

Entries stay plain data until one is shown: making records of 10,000 would take most of a second.
"""

from __future__ import annotations

import contextlib
import dataclasses
import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec.structs import asdict

from pytest_kernopt.core import files
from pytest_kernopt.core.files import read_limited
from pytest_kernopt.core.records import Record, from_plain, to_plain
from pytest_kernopt.core.stats import Speedup
from pytest_kernopt.runs.history.records import Outcome, Scope, Tags, Title

_EVIDENCE_KEPT = 5
# Of each kind, in a proposal.
_SHOWN = 20
OUTCOMES = ("positive", "negative", "rejected")


@dataclass(frozen=True)
class Topic:
    """What a lesson holds for. Which tests were selected is no part of it, unlike in a run.

    To the user, and in the file, it is the entry's scope.
    """

    problem: str
    backend: str
    shapes: str
    device: str
    # What else differs from the problem's own terms, such as a tolerance.
    terms: str
    title: Title = dataclasses.field(compare=False)

    @classmethod
    def of(cls, scope: Scope, title: Title, backend: str) -> Topic:
        usual = Scope(scope.problem, scope.shapes, scope.device, scope.tests)
        odd = (
            f"{name}: {value}"
            for name, value in asdict(scope).items()
            if value != getattr(usual, name)
        )
        return cls(scope.problem, backend, scope.shapes, scope.device, "; ".join(odd), title)

    def __str__(self) -> str:
        parts = (self.title.problem, self.backend, self.title.shapes, self.device, self.terms)
        return ", ".join(filter(None, parts))


class Evidence(Record, frozen=True):
    run_id: str
    run: str
    iteration: int
    at: str
    outcome: Outcome
    reason: str
    explanation: str
    median_us: float | None
    speedup: Speedup | None


class Entry(Record, frozen=True):
    tags: Tags
    outcome: Outcome
    times_tried: int
    # The latest few, oldest first.
    evidence: tuple[Evidence, ...]

    @classmethod
    def of(cls, tags: Tags, times_tried: int, evidence: tuple[Evidence, ...]) -> Entry:
        entry = cls(tags, evidence[-1].outcome, times_tried, evidence[-_EVIDENCE_KEPT:])
        return entry.replace(outcome=entry.decisive.outcome)

    @property
    def decisive(self) -> Evidence:
        """The latest. Being a baseline says nothing of speed, so it leaves a negative standing."""
        others = [each for each in self.evidence if each.reason != "baseline"]
        return others[-1] if others and others[-1].outcome == "negative" else self.evidence[-1]

    @property
    def is_blocked(self) -> bool:
        return self.outcome != "positive"


class Lessons(Record, frozen=True):
    """The latest entries of each kind, newest first. Hints helped on other shapes or GPUs."""

    preferred: tuple[Entry, ...] = ()
    blocked: tuple[Entry, ...] = ()
    hints: tuple[tuple[Topic, Entry], ...] = ()
    left_out: int = 0


class _EntryOutline(msgspec.Struct):
    """What every entry must have for the memory to be searched."""

    tags: list[str]
    outcome: Literal["positive", "negative", "rejected"]
    evidence: Annotated[list[dict[str, Any]], msgspec.Meta(min_length=1)]


class _ScopeOutline(msgspec.Struct):
    problem: str
    backend: str
    shapes: str
    device: str
    terms: str
    title: Title
    entries: list[_EntryOutline]


class _Outline(msgspec.Struct):
    scopes: list[_ScopeOutline]


class Memory:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._topics: dict[Topic, list[dict[str, Any]]] = {}
        self._parsed_from: bytes | None = None
        self._read()

    @contextlib.contextmanager
    def editing(self) -> Iterator[Memory]:
        path = (
            self.path.resolve()
        )  # Replacing a link would part it from the file that others share.
        with files.lock(path):
            self._read()
            self._parsed_from = None
            yield self
            self._write(path)

    def entries(self) -> Iterator[tuple[Topic, Entry]]:
        for topic, entries in self._topics.items():
            yield from ((topic, self._entry(each)) for each in entries)

    def find(self, topic: Topic, tags: Tags) -> Entry | None:
        place = self._place(topic, tags)
        return None if place is None else self._entry(self._topics[topic][place])

    def blocked_tags(self, topic: Topic) -> set[Tags]:
        entries = self._topics.get(topic, ())
        return {tuple(each["tags"]) for each in entries if each["outcome"] != "positive"}

    def lessons(self, topic: Topic) -> Lessons:
        own = self._topics.get(topic, [])[::-1]
        preferred = [each for each in own if each["outcome"] == "positive"]
        blocked = [each for each in own if each["outcome"] != "positive"]
        hints = [
            (other, each)
            for other, entries in reversed(self._topics.items())
            if other != topic and (other.problem, other.backend) == (topic.problem, topic.backend)
            for each in reversed(entries)
            if each["outcome"] == "positive" and each["evidence"][-1].get("reason") != "baseline"
        ]
        if hints:
            tried = {tuple(each["tags"]) for each in own}
            hints = [(other, each) for other, each in hints if tuple(each["tags"]) not in tried]
        return Lessons(
            preferred=tuple(map(self._entry, preferred[:_SHOWN])),
            blocked=tuple(map(self._entry, blocked[:_SHOWN])),
            hints=tuple((other, self._entry(each)) for other, each in hints[:_SHOWN]),
            left_out=sum(len(each[_SHOWN:]) for each in (preferred, blocked, hints)),
        )

    def enter(self, topic: Topic, tags: Tags, new: Evidence) -> None:
        """An iteration that is measured again corrects its evidence, and adds none."""
        old = self.find(topic, tags)
        known = {(each.run_id, each.iteration): each for each in (old.evidence if old else ())}
        times_tried = (old.times_tried if old else 0) + ((new.run_id, new.iteration) not in known)
        known[new.run_id, new.iteration] = new
        if (place := self._place(topic, tags)) is not None:
            del self._topics[topic][place]
        self.append(topic, Entry.of(tags, times_tried, tuple(known.values())))

    def append(self, topic: Topic, entry: Entry) -> None:
        """For a strategy that the topic lacks."""
        # Six digits say all that was measured, and are quicker to read and write than seventeen.
        data = json.loads(json.dumps(to_plain(entry)), parse_float=lambda x: float(f"{float(x):g}"))
        self._topics.setdefault(topic, []).append(data)

    def forget(self, matches: Callable[[Topic, Entry], bool]) -> list[tuple[Topic, Entry]]:
        forgotten = [each for each in self.entries() if matches(*each)]
        for topic, entries in self._topics.items():
            entries[:] = [each for each in entries if not matches(topic, self._entry(each))]
        return forgotten

    def _read(self) -> None:
        """Comparing the bytes is far quicker than parsing them again."""
        content = read_limited(self.path, files.MAX_BYTES) if self.path.exists() else None
        if content is not None and content == self._parsed_from:
            return
        topics: dict[Topic, list[dict[str, Any]]] = {}
        data = {"scopes": []} if content is None else files.parse_versioned(self.path, content)
        with files.reporting_damage(self.path):
            from_plain(_Outline, data)
        for scope in data["scopes"]:
            topics.setdefault(from_plain(Topic, scope), []).extend(scope["entries"])
        self._topics, self._parsed_from = topics, content

    def _place(self, topic: Topic, tags: Tags) -> int | None:
        wanted, entries = list(tags), self._topics.get(topic, ())
        return next((place for place, each in enumerate(entries) if each["tags"] == wanted), None)

    def _entry(self, data: dict[str, Any]) -> Entry:
        with files.reporting_damage(self.path, f"the entry {','.join(data['tags'])}: "):
            return from_plain(Entry, data)

    def _write(self, path: Path) -> None:
        scopes = [{**to_plain(t), "entries": each} for t, each in self._topics.items() if each]
        data = {"format_version": files.FORMAT_VERSION, "scopes": scopes}
        # A line for each entry, for diffs. Python's quick encoder cannot indent.
        text = json.dumps(data, ensure_ascii=False, check_circular=False)
        files.write_text(path, text.replace('{"tags": ', '\n{"tags": ') + "\n")
