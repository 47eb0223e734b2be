"""What a large memory adds to recording an iteration: python benchmarks/recording.py [ENTRIES]

The time is from opening the run to the last file written, for 6 shapes of 200 samples. The target
is a ratio to the least that a JSON file of that size costs: parsing it and writing it back once.
"""

import json
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from pytest_kernopt.core import files, records
from pytest_kernopt.core.settings import Settings
from pytest_kernopt.core.sources import read_sources
from pytest_kernopt.core.stats import Speedup
from pytest_kernopt.runs.history import layout
from pytest_kernopt.runs.history.memory import OUTCOMES, Entry, Evidence, Memory, Topic
from pytest_kernopt.runs.history.records import Evaluation, Scope, Title
from pytest_kernopt.runs.history.run import Run, SessionResult, Version

MOST_TIMES_THE_FLOOR, ROUNDS = 1.5, 15
SCOPE, TITLE = Scope("problem", "shapes", "GPU"), Title("reference.py", "size=1")


def fill(path: Path, entries: int) -> None:
    """All in the run's own scope, which is the worst case."""
    gain = Speedup.around(1.234567891, 0.002)
    with Memory(path).editing() as memory:
        for number in range(entries):
            evidence = Evidence(
                *("0" * 16, "run_20260101_000000", number, files.timestamp(), OUTCOMES[number % 3]),
                *("faster", f"faster: {gain} against iteration 1", 103.123456789, gain),
            )
            entry = Entry.of((f"block={number}", "wider_loads"), 1, (evidence,))
            memory.append(Topic.of(SCOPE, TITLE, "triton"), entry)


def record(folder: Path, number: int) -> None:
    (kernel := folder / "k.py").write_text(f"# {number}")
    sources = read_sources(kernel)
    version = Version(kernel, sources, sources.hash, "triton")
    run = Run(version, SCOPE, TITLE, Settings(tags=f"idea_{number}"))
    samples = tuple(100 + each / 199 for each in range(200))
    timing = records.Timing("cupti", "cold", samples, samples, 1, 1, "precision", ())
    duels = tuple(
        records.PairedTiming(each.iteration, samples, samples) for each in run.other_versions()
    )
    case = records.CaseRecord(source_hash=sources.hash, timing=timing, paired_timings=duels)
    tests = tuple(records.TestRecord(f"t.py::{n}", "passed", None, "", (case,)) for n in range(6))
    device = records.Device("cuda", "GPU", "2", "3", False)
    assert not run.add(
        SessionResult(Evaluation(sources.hash, "triton", True, device, tests))
    ).warnings


def rewrite(path: Path) -> None:
    files.write_text(path.with_name("copy"), json.dumps(json.loads(path.read_bytes())))


def seconds(work: Callable[..., None], *arguments: object) -> float:
    began = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - began


if __name__ == "__main__":
    count = int(sys.argv[1]) if len(sys.argv) > 1 else 10_000
    with tempfile.TemporaryDirectory() as first, tempfile.TemporaryDirectory() as second:
        fill(stored := Path(second, layout.RUNS, layout.MEMORY), count)
        rounds = [
            (
                seconds(record, Path(first), n),
                seconds(record, Path(second), n),
                seconds(rewrite, stored),
            )
            for n in range(ROUNDS)
        ]
        megabytes = stored.stat().st_size / 1e6
    empty, full, floor = map(statistics.median, zip(*rounds, strict=True))
    print(f"recording: {empty:.3f} s; with {count:,} entries ({megabytes:.1f} MB), {full:.3f} s")
    print(
        f"that adds {(full - empty) / floor:.2f}x the {floor:.3f} s of parsing and rewriting them"
    )
    sys.exit(0 if full - empty <= MOST_TIMES_THE_FLOOR * floor else "the target is missed")
