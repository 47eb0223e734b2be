"""Runs whose times come from a seeded generator, recorded by the real code with no session."""

import random

from pytest_kernopt.core import records
from pytest_kernopt.core.settings import Settings
from pytest_kernopt.core.sources import read_sources
from pytest_kernopt.runs.history.records import Evaluation, Scope, Title
from pytest_kernopt.runs.history.run import Run, SessionResult, Version

MEMORY = "optimize_runs/global_strategy_memory.json"
SCOPE, TITLE = Scope("problem", "shapes", "GPU"), Title("a/reference.py", "size=1")
DEVICE = records.Device("cuda", "GPU", "2", "3", False)


def add(folder, *times_us, source="", fault=None, profile=(), scope=SCOPE, **more):
    """Records a version that takes these times, one for each shape. The rest are settings."""
    noise, drift, names = (
        more.pop(*each) for each in (("noise", 0.002), ("drift", 1), ("names", "abc"))
    )
    in_turns, timer = more.pop("in_turns", True), more.pop("timer", "cupti")
    (kernel := folder / "k.py").write_text(f"# {' '.join(map(str, times_us))}\n{source}")
    sources = read_sources(kernel)
    run = Run(Version(kernel, sources, sources.hash, "triton"), scope, TITLE, Settings(**more))
    rng = random.Random(sources.hash)

    def samples(time_us):
        return tuple(drift * time_us * rng.lognormvariate(0, noise) for _ in range(60))

    other_versions = {
        each.iteration: _times_of(each.path) for each in run.other_versions() if in_turns
    }
    tests = []
    for shape, time_us in enumerate(times_us):
        timing = records.Timing(timer, "cold", samples(time_us), (1.0,), 1, 1, "precision", ())
        paired = (
            records.PairedTiming(n, samples(time_us), samples(old[shape]))
            for n, old in other_versions.items()
        )
        case = records.CaseRecord(
            source_hash=sources.hash, timing=timing, paired_timings=tuple(paired)
        )
        status = "failed" if fault else "passed"
        tests.append(records.TestRecord(f"t.py::{names[shape]}", status, fault, source, (case,)))
    evaluation = Evaluation(
        sources.hash, "triton", True, DEVICE, tuple(tests), tuple(profile), scope.ranking_by
    )
    reports = None
    if profile:
        (reports := folder / "reports").mkdir(exist_ok=True)
        (reports / "full.ncu-rep").write_bytes(b"report")
    return run.add(SessionResult(evaluation, reports=reports))


def _times_of(snapshot):
    return list(map(float, snapshot.read_text().partition("\n")[0].split()[1:]))
