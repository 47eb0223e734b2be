"""List, explain and forget strategies, or import cuda-optimized-skill's."""

import argparse
import itertools
import json
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from pytest_kernopt.backends.nvidia import nvml
from pytest_kernopt.core.errors import SetupError
from pytest_kernopt.core.records import to_plain
from pytest_kernopt.core.text import format_us, printable
from pytest_kernopt.runs.history import layout, memory_import, wording
from pytest_kernopt.runs.history.memory import OUTCOMES, Entry, Memory, Topic
from pytest_kernopt.runs.history.records import parse_tags

Found = Sequence[tuple[Topic, Entry]]


def declare(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("action", nargs="?", choices=("list", "explain", "forget", "import"), default="list")
    add("subject", nargs="?", metavar="TAGS|FILE", help="tags as in a,b; to import, the file")
    add("--memory", type=Path, metavar="FILE", help="default: in the nearest optimize_runs")
    add("--scope", default="", metavar="TEXT", help="only scopes whose heading has this text")
    add("--outcome", choices=OUTCOMES, help="only entries with this outcome")
    add("--all", action="store_true", help="forget: whatever their tags")
    add("--ref", type=Path, action="append", default=[], help="import: a reference that has moved")
    add("--device", metavar="NAME", help="import: the GPU model (default: this machine's)")


def run(options: argparse.Namespace) -> bool:
    if options.action == "import":
        return _import(options)
    path = _find_memory(options.memory)
    if options.action == "forget":
        found = _forget(path, options)
    else:
        matches = _filter(options)
        found = [(topic, entry) for topic, entry in Memory(path).entries() if matches(topic, entry)]
    if options.json:
        entries = [
            {"scope": to_plain(topic), "blocked": entry.is_blocked, **to_plain(entry)}
            for topic, entry in found
        ]
        print(json.dumps({"memory": str(path), "entries": entries}, indent=1))
        return True
    count = f"{len(found):,} {'entry' if len(found) == 1 else 'entries'}"
    total = f"forgot {count} of {path}" if options.action == "forget" else f"{count} in {path}"
    _print([*_lines(found, with_evidence=options.action == "explain"), total])
    return True


def _find_memory(path: Path | None) -> Path:
    nearest = (folder / layout.MEMORY for folder in layout.nearest_runs_folders())
    if found := next(filter(Path.is_file, [path] if path else nearest), None):
        return found
    raise SetupError(
        f"there is no {path or f'{layout.RUNS}/{layout.MEMORY} in or above this folder'}. "
        "Go to the kernel's folder, or name the file with --memory."
    )


def _filter(options: argparse.Namespace) -> Callable[[Topic, Entry], bool]:
    tags = parse_tags(options.subject or "")
    is_exact = options.action == "forget" and not options.all  # Forgetting `a` must spare `a,b`.
    return lambda topic, entry: (
        (entry.tags == tags if is_exact else set(tags).issubset(entry.tags))
        and options.scope.casefold() in str(topic).casefold()
        and options.outcome in (None, entry.outcome)
    )


def _forget(path: Path, options: argparse.Namespace) -> Found:
    if not options.subject and not options.all:
        raise SetupError("say what to forget: a strategy's tags, as in a,b, or --all.")
    with Memory(path).editing() as memory:
        if not (found := memory.forget(_filter(options))):
            raise SetupError(f"no entry of {path} matches. `kernopt memory list` shows them.")
    return found


def _import(options: argparse.Namespace) -> bool:
    if not options.subject:
        raise SetupError("name the global_strategy_memory.json to import.")
    for reference in options.ref:
        if not reference.is_file():
            raise SetupError(f"the reference {reference} does not exist. Check the path.")
    device = options.device or nvml.only_model()
    imported = memory_import.read(Path(options.subject), options.ref, device)
    path = options.memory or Path(layout.RUNS, layout.MEMORY)
    with Memory(path).editing() as memory:
        known = {(topic, entry.tags) for topic, entry in memory.entries()}
        new = [(key[0], entry) for key, entry in imported.entries.items() if key not in known]
        for topic, entry in new:
            memory.append(topic, entry)
    imported.left_out["the memory has them already"] = len(imported.entries) - len(new)
    left_out = {why: count for why, count in imported.left_out.items() if count > 0}
    if options.json:
        result = {"memory": str(path), "imported": len(new), "left_out": left_out}
        print(json.dumps({**result, "device": device}, indent=1))
        return True
    lines = [*_lines(new, with_evidence=False), f"imported {len(new):,} into {path}"]
    lines += [f"left out {count:,}: {why}" for why, count in left_out.items()]
    if new and device is None:
        lines.append("note: with no GPU model they are only hints. Name one with --device")
    _print(lines)
    return True


def _lines(found: Found, with_evidence: bool) -> Iterable[str]:
    for topic, entries in itertools.groupby(found, key=lambda pair: pair[0]):
        yield str(topic)
        for _, entry in entries:
            standing = "blocked" if entry.is_blocked else "preferred"
            yield f"  {standing:9}  {wording.lesson(entry)}"
            for trial in entry.evidence if with_evidence else ():
                median = f", {format_us(trial.median_us)}" if trial.median_us else ""
                place = f"{trial.at} {trial.run}, iteration {trial.iteration}{median}"
                yield f"    {place}: {trial.outcome}, {trial.explanation}"
            if with_evidence and entry.is_blocked:
                yield "    a gain lifts the block, and so does `kernopt memory forget`"
        yield ""


def _print(lines: Iterable[str]) -> None:
    print(*map(printable, lines), sep="\n")
