"""How often a verdict is wrong: python benchmarks/verdicts.py [TRIALS] (needs a GPU)

Three versions make a run: a kernel, the same kernel again, and one with 2% less to do. Each trial
is a shape of its own, whose comparison is judged alone.
"""

import collections
import json
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from pytest_kernopt.core.stats import of_means
from pytest_kernopt.runs.history.layout import StoredRun
from pytest_kernopt.runs.history.records import Comparison
from pytest_kernopt.runs.history.verdicts import judge

MOST_FALSE, MOST_MISSED = 0.01, 0.05
VERSIONS = {"the baseline": 102, "the same kernel": 102, "2% less work": 100}
# They shorten only the timing that comes before the comparison.
QUICK = ("--kernopt-checks-off=all", "--repeat=5", "--warmup=0")
KERNEL = Path(__file__).with_name("verdict_kernel.py")
TRIALS = 100


def shapes(trials: int) -> list[dict]:
    kinds = ("stream", "compute")
    return [{"kind": kinds[trial % 2], "scale": 160 + 2 * trial} for trial in range(trials)]


def sessions(folder: Path, trials: int) -> Iterator[StoredRun]:
    """The run after each version but the first."""
    (folder / "task.yml").write_text(json.dumps({"benchmarks": shapes(trials)}))
    for name, work in VERSIONS.items():
        source = KERNEL.read_text().replace("\nWORK = 102", f"\nWORK = {work}  # {name}")
        (folder / "kernel.py").write_text(source)
        command = [sys.executable, "-m", "pytest", "-q", "--kernel=kernel.py", "--run-dir=run"]
        done = subprocess.run([*command, *QUICK], cwd=folder, capture_output=True, text=True)
        if done.returncode:
            sys.exit(done.stdout + done.stderr)
        if name != "the baseline":
            yield StoredRun.read(folder / "run")


def verdicts(run: StoredRun) -> collections.Counter[str]:
    iteration = run.iterations[-1]
    (whole,) = iteration.comparisons
    assert whole.why_stored is None, whole.why_stored
    cases = run.evaluation(iteration).ranked_cases()
    reasons: collections.Counter[str] = collections.Counter()
    for label, speedup in whole.cases.items():
        (duel,) = cases[label].paired_timings
        means = of_means(duel.other_us, duel.candidate_us)
        reasons[judge(Comparison(0, speedup, {}, whole.margin, means)).reason] += 1
    values = [each.value for each in whole.cases.values()]
    medians = [case.timing.median_us for case in cases.values()]
    pairs = statistics.median(len(case.paired_timings[0].other_us) for case in cases.values())
    print(f"{list(VERSIONS)[iteration.iteration]}: {dict(reasons)}")
    print(f"  {min(values):.4f}x to {max(values):.4f}x, from {pairs:.0f} pairs in the median trial")
    print(f"  kernels of {min(medians):.0f} to {max(medians):.0f} us; overall {whole.speedup}")
    return reasons


def false_and_missed(trials: int) -> tuple[int, int]:
    with tempfile.TemporaryDirectory() as scratch:
        same, gain = map(verdicts, sessions(Path(scratch), trials))
    return same["faster"] + same["lower_mean"] + same["slower"], trials - gain["faster"]


def are_few_enough(false: float, missed: float, trials: int) -> bool:
    return false <= MOST_FALSE * trials and missed <= MOST_MISSED * trials


if __name__ == "__main__":
    count = int(sys.argv[1]) if len(sys.argv) > 1 else TRIALS
    false, missed = false_and_missed(count)
    sys.exit(0 if are_few_enough(false, missed, count) else "a target is missed")
