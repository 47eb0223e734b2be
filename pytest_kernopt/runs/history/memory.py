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
from pytest_kernopt.core.records import Record, from_plain, to_plain
from pytest_kernopt.core.stats import Speedup
from pytest_kernopt.runs.history.records import Outcome, Scope, Tags, Title

_EVIDENCE_KEPT = 5
# A proposal shows this many entries of each kind.
_SHOWN = 20
OUTCOMES = ("positive", "negative", "rejected")


@dataclass(frozen=True)
class Topic:
    """The conditions under which an entry holds. The user and the file call it the entry's scope.

    Unlike a run's scope, it does not depend on which tests were selected.
    """

    problem: str
    backend: str
    shapes: str
    device: str
    # This says what else differs from the problem's own terms, such as a tolerance.
    terms: str
    title: Title = dataclasses.field(compare=False)

    @classmethod
    def of(cls, scope: Scope, title: Title, backend: str) -> Topic:
        usual = Scope(scope.problem, scope.shapes, scope.device, scope.tests)
        unusual = (
            f"{name}: {value}"
            for name, value in asdict(scope).items()
            if value != getattr(usual, name)
        )
        return cls(scope.problem, backend, scope.shapes, scope.device, "; ".join(unusual), title)

    def __str__(self) -> str:
        parts = (self.title.problem, self.backend, self.title.shapes, self.device, self.terms)
        return ", ".join(filter(None, parts))


class Evidence(Record, frozen=True):
    """How a strategy fared in one iteration."""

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
    """What is known of one strategy under one topic."""

    tags: Tags
    outcome: Outcome
    times_tried: int
    # Only the latest few are kept, oldest first.
    evidence: tuple[Evidence, ...]

    @classmethod
    def of(cls, tags: Tags, times_tried: int, evidence: tuple[Evidence, ...]) -> Entry:
        """Make an entry that keeps the latest evidence, and takes its outcome from that."""
        entry = cls(tags, evidence[-1].outcome, times_tried, evidence[-_EVIDENCE_KEPT:])
        return entry.replace(outcome=entry.decisive.outcome)

    @property
    def decisive(self) -> Evidence:
        """The evidence that decides the outcome, which is normally the latest.

        Being a baseline says nothing of speed, so it leaves an earlier negative outcome standing.
        """
        others = [trial for trial in self.evidence if trial.reason != "baseline"]
        return others[-1] if others and others[-1].outcome == "negative" else self.evidence[-1]

    @property
    def is_blocked(self) -> bool:
        return self.outcome != "positive"


class Lessons(Record, frozen=True):
    """A topic's latest entries of each kind, newest first.

    Hints are strategies that helped on other shapes or GPUs. `left_out` counts the older entries.
    """

    preferred: tuple[Entry, ...] = ()
    blocked: tuple[Entry, ...] = ()
    hints: tuple[tuple[Topic, Entry], ...] = ()
    left_out: int = 0


class _AnyObject(msgspec.Struct, gc=False):
    """A JSON object whose keys are not read."""


class _EntryOutline(msgspec.Struct, gc=False):
    """What every entry must have for the memory to be searched.

    Tuples and `gc=False` keep the garbage collector from scanning thousands of these.
    """

    tags: tuple[str, ...]
    outcome: Literal["positive", "negative", "rejected"]
    evidence: Annotated[tuple[_AnyObject, ...], msgspec.Meta(min_length=1)]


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
    """The strategy memory in one file. Changes are saved only if they are made in `editing`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._topics: dict[Topic, list[dict[str, Any]]] = {}
        self._parsed_from: bytes | None = None
        self._read()

    @contextlib.contextmanager
    def editing(self) -> Iterator[Memory]:
        """Lock the file and read it again, and write it when the block ends."""
        # Replacing a link would part it from the file that others share.
        path = self.path.resolve()
        with files.lock(path):
            self._read()
            self._parsed_from = None
            yield self
            self._write(path)

    def entries(self) -> Iterator[tuple[Topic, Entry]]:
        for topic, entries in self._topics.items():
            yield from ((topic, self._entry(entry)) for entry in entries)

    def find(self, topic: Topic, tags: Tags) -> Entry | None:
        place = self._place(topic, tags)
        return None if place is None else self._entry(self._topics[topic][place])

    def blocked_tags(self, topic: Topic) -> set[Tags]:
        entries = self._topics.get(topic, ())
        return {tuple(entry["tags"]) for entry in entries if entry["outcome"] != "positive"}

    def lessons(self, topic: Topic) -> Lessons:
        own = self._topics.get(topic, [])[::-1]
        preferred = [entry for entry in own if entry["outcome"] == "positive"]
        blocked = [entry for entry in own if entry["outcome"] != "positive"]
        hints = [
            (other, entry)
            for other, entries in reversed(self._topics.items())
            if other != topic and (other.problem, other.backend) == (topic.problem, topic.backend)
            for entry in reversed(entries)
            if entry["outcome"] == "positive" and entry["evidence"][-1].get("reason") != "baseline"
        ]
        if hints:
            tried = {tuple(entry["tags"]) for entry in own}
            hints = [(other, entry) for other, entry in hints if tuple(entry["tags"]) not in tried]
        return Lessons(
            preferred=tuple(map(self._entry, preferred[:_SHOWN])),
            blocked=tuple(map(self._entry, blocked[:_SHOWN])),
            hints=tuple((other, self._entry(entry)) for other, entry in hints[:_SHOWN]),
            left_out=sum(len(kind[_SHOWN:]) for kind in (preferred, blocked, hints)),
        )

    def enter(self, topic: Topic, tags: Tags, new: Evidence) -> None:
        """Add evidence to a strategy's entry, which becomes the topic's newest.

        An iteration that is measured again corrects its evidence, and adds none.
        """
        old = self.find(topic, tags)
        earlier, times_tried = (old.evidence, old.times_tried) if old else ((), 0)
        known = {(trial.run_id, trial.iteration): trial for trial in earlier}
        if (new.run_id, new.iteration) not in known:
            times_tried += 1
        known[new.run_id, new.iteration] = new
        if (place := self._place(topic, tags)) is not None:
            del self._topics[topic][place]
        self.append(topic, Entry.of(tags, times_tried, tuple(known.values())))

    def append(self, topic: Topic, entry: Entry) -> None:
        """Add the entry of a strategy that the topic lacks."""
        # Six digits say all that was measured, and are quicker to read and write than seventeen.
        text = json.dumps(to_plain(entry))
        data = json.loads(text, parse_float=lambda digits: float(f"{float(digits):g}"))
        self._topics.setdefault(topic, []).append(data)

    def forget(self, matches: Callable[[Topic, Entry], bool]) -> list[tuple[Topic, Entry]]:
        """Remove the entries that match, and return them."""
        forgotten = [(topic, entry) for topic, entry in self.entries() if matches(topic, entry)]
        for topic, entries in self._topics.items():
            entries[:] = [entry for entry in entries if not matches(topic, self._entry(entry))]
        return forgotten

    def _read(self) -> None:
        """Read the file, and parse it only if its bytes have changed, which is far quicker."""
        content = files.read_limited(self.path, files.MAX_BYTES) if self.path.exists() else None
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
        return next((place for place, entry in enumerate(entries) if entry["tags"] == wanted), None)

    def _entry(self, data: dict[str, Any]) -> Entry:
        with files.reporting_damage(self.path, f"the entry {','.join(data['tags'])}: "):
            return from_plain(Entry, data)

    def _write(self, path: Path) -> None:
        topics = self._topics.items()
        scopes = [{**to_plain(topic), "entries": entries} for topic, entries in topics if entries]
        data = {"format_version": files.FORMAT_VERSION, "scopes": scopes}
        # Each entry gets a line, for the sake of diffs. Python's quick encoder cannot indent.
        text = json.dumps(data, ensure_ascii=False, check_circular=False)
        files.write_text(path, text.replace('{"tags": ', '\n{"tags": ') + "\n")
