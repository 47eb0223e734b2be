"""How often a verdict is wrong: python benchmarks/verdicts.py [TRIALS] (needs a GPU)

Three versions make a run: a kernel, the same kernel again, and one with 2% less to do. Each trial
is a shape of its own, whose comparison is judged alone. Half stream memory, and half compute.
"""

import collections
import json
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from pytest_kernopt.base.speedup import of_means
from pytest_kernopt.loop.judge import judge
from pytest_kernopt.loop.records import Comparison
from pytest_kernopt.loop.stored import StoredRun

MOST_FALSE, LEAST_FOUND = 0.01, 0.95
VERSIONS = {"the baseline": 102, "the same kernel": 102, "2% less work": 100}
# They shorten only the timing that comes before the comparison.
QUICK = ("--kernopt-checks-off=all", "--repeat=5", "--warmup=0")
KERNEL = """
# {name}
import torch, triton, triton.language as tl

@triton.jit
def stream(x, y):
    offsets = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    tl.store(y + offsets, 2 * tl.load(x + offsets))

@triton.jit
def compute(x, y, steps):
    offsets = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    value = tl.load(x + offsets)
    for _ in range(steps):
        for _ in tl.static_range(16):
            value = value * 0.5 + 1
    tl.store(y + offsets, value)

def generate_input(kind, scale):
    x = torch.rand(1024 * (102 * scale if kind == "stream" else 1024), device="cuda")
    return x, torch.zeros_like(x), kind, scale

def custom_kernel(data):
    x, y, kind, scale = data
    if kind == "stream":
        stream[({work} * scale,)](x, y)
    else:
        compute[(1024,)](x, y, {work} * (1 + scale % 3))
    return y
"""


def sessions(folder: Path, trials: int) -> Iterator[StoredRun]:
    """The run after each version but the first."""
    kinds = ("stream", "compute")
    shapes = [{"kind": kinds[trial % 2], "scale": 160 + 2 * trial} for trial in range(trials)]
    (folder / "task.yml").write_text(json.dumps({"benchmarks": shapes}))
    for name, work in VERSIONS.items():
        (folder / "kernel.py").write_text(KERNEL.format(name=name, work=work))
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
        (duel,) = cases[label].duels
        means = of_means(duel.rival_us, duel.candidate_us)
        reasons[judge(Comparison(0, speedup, {}, whole.margin, means)).reason] += 1
    values = [each.value for each in whole.cases.values()]
    medians = [case.timing.median_us for case in cases.values()]
    pairs = statistics.median(len(case.duels[0].rival_us) for case in cases.values())
    print(f"{list(VERSIONS)[iteration.iteration]}: {dict(reasons)}")
    print(f"  {min(values):.4f}x to {max(values):.4f}x, from {pairs:.0f} pairs in the median trial")
    print(f"  kernels of {min(medians):.0f} to {max(medians):.0f} us; overall {whole.speedup}")
    return reasons


if __name__ == "__main__":
    count = int(sys.argv[1]) if len(sys.argv) > 1 else 100
    with tempfile.TemporaryDirectory() as scratch:
        same, gain = map(verdicts, sessions(Path(scratch), count))
    false = same["faster"] + same["lower_mean"] + same["slower"]
    met = false <= MOST_FALSE * count and gain["faster"] >= LEAST_FOUND * count
    sys.exit(0 if met else "a target is missed")
