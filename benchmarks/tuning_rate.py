"""Measures how many settings a minute the tuner tries, and how near the best its choice is.

The default kernel is a Triton matmul in float16 with 162 settings, which needs a GPU. The tuner
starts with empty caches. The best is that of a sweep under xdist, which times each setting in full.
"""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from statistics import geometric_mean

from edit_to_verdict import KERNOPT, lock_shares

from pytest_kernopt.backends.nvidia.driver import visible_uuids
from pytest_kernopt.runs.tuning.space import Space

REFERENCE = """
import torch

def generate_input(size, seed):
    return tuple(torch.randn(size, size, device="cuda", dtype=torch.float16) for _ in range(2))

def ref_kernel(data):
    return data[0] @ data[1]
"""
TASK = "tests: [{size: 256, seed: 1}]\nbenchmarks: [{size: 4096, seed: 2}]\n"
KERNEL = """
import torch, triton, triton.language as tl

TILE_M = 32  # tune: 32, 64, 128
TILE_N = 64  # tune: 64, 128, 256
DEPTH = 32  # tune: 16, 32, 64
WARPS = 4  # tune: 4, 8
STAGES = 2  # tune: 2, 3, 4

@triton.jit
def multiply(a, b, c, size, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr):
    rows = (tl.program_id(0) * M + tl.arange(0, M))[:, None]
    columns = (tl.program_id(1) * N + tl.arange(0, N))[None, :]
    sums = tl.zeros((M, N), tl.float32)
    for start in range(0, size, K):
        depths = start + tl.arange(0, K)
        left = tl.load(a + rows * size + depths[None, :])
        sums = tl.dot(left, tl.load(b + depths[:, None] * size + columns), sums)
    tl.store(c + rows * size + columns, sums.to(tl.float16))

def custom_kernel(data):
    a, b = data
    c, size = torch.empty_like(a), len(a)
    grid = size // TILE_M, size // TILE_N
    multiply[grid](a, b, c, size, TILE_M, TILE_N, DEPTH, num_warps=WARPS, num_stages=STAGES)
    return c
"""
# Each stage begins when the tuner's progress first has this.
STAGES = {"the first version": "", "the screening": "screening the", "the finalists": "came first"}
WATCH_S = 0.1


@dataclass
class Stage:
    """The time that a stage takes, and how much of it the cores and the GPU's lock are in use."""

    seconds: float = 0
    core_s: float = 0
    alone_s: float = 0

    def watch(self) -> None:
        began, busy_s = time.monotonic(), busy_core_s()
        alone = lock_shares(time.monotonic() + WATCH_S)["WRITE"] if visible_uuids() else 0
        time.sleep(max(0, began + WATCH_S - time.monotonic()))
        seconds = time.monotonic() - began
        self.seconds += seconds
        self.core_s += busy_core_s() - busy_s
        self.alone_s += alone * seconds

    def __str__(self) -> str:
        cores, alone = self.core_s / self.seconds, self.alone_s / self.seconds
        return f"{self.seconds:.1f} s, {cores:.1f} cores busy, the GPU held alone for {alone:.0%}"


def busy_core_s() -> float:
    user, nice, system = map(int, Path("/proc/stat").read_text().split()[1:4])
    return (user + nice + system) / os.sysconf("SC_CLK_TCK")


def write_problem(folder: Path, given: Path | None) -> Path:
    if given is not None:
        shutil.copytree(given.parent, folder, ignore=shutil.ignore_patterns("optimize_runs"))
        return folder / given.name
    folder.mkdir()
    for name, text in {"reference.py": REFERENCE, "task.yml": TASK, "kernel.py": KERNEL}.items():
        (folder / name).write_text(text)
    return folder / "kernel.py"


def tune(kernel: Path, count: int) -> tuple[dict[str, Stage], str]:
    """Return the stages of the whole command, and the setting that it chooses."""
    command = [*KERNOPT, "optimize", str(kernel), "--no-ncu", "--json"]
    name, stages = next(iter(STAGES)), defaultdict(Stage)
    output, progress = kernel.with_name("result.json"), kernel.with_name("progress.txt")
    with output.open("wb") as stdout, progress.open("wb") as stderr:
        tuner = subprocess.Popen(
            [*command, f"--kernopt-max-settings={count}"],
            cwd=kernel.parent,
            stdout=stdout,
            stderr=stderr,
        )
    while tuner.poll() is None:
        stages[name].watch()
        name = [stage for stage, sign in STAGES.items() if sign in progress.read_text()][-1]
    if tuner.returncode:
        sys.exit(progress.read_text())
    best = Space(Path(json.loads(output.read_text())["best_kernel_path"]))
    return stages, best.label(best.own)


def sweep_in_full(kernel: Path, count: int) -> dict[str, float]:
    """Return the time of each setting that passes."""
    rows, medians = kernel.with_name("rows.json"), defaultdict(list)
    command = [sys.executable, "-m", "pytest", f"--kernel={kernel}", "--kernopt-sweep", "-nauto"]
    options = [
        f"--kernopt-max-settings={count}",
        f"--benchmark-json={rows}",
        "--benchmark-max-time=0.1",
        "--kernopt-checks-off=all",
    ]
    done = subprocess.run([*command, *options], cwd=kernel.parent, capture_output=True, text=True)
    for row in json.loads(rows.read_text())["benchmarks"]:
        medians[row["params"]["kernel"]].append(row["stats"]["median"])
    ranked = re.findall(r"^(\S+=\S+) +\d+=? ", done.stdout, re.MULTILINE)
    return {label: geometric_mean(medians[label]) for label in ranked if label in medians}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kernel", nargs="?", type=Path, help="another kernel with marks")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        os.environ.update(TRITON_CACHE_DIR=f"{name}/triton", KERNOPT_CACHE_DIR=f"{name}/kernopt")
        kernel = write_problem(Path(name, "problem"), options.kernel and options.kernel.resolve())
        count = Space(kernel).size
        began = time.monotonic()
        stages, chosen = tune(kernel, count)
        seconds = time.monotonic() - began
        print(f"{count} settings in {seconds:.0f} s: {60 * count / seconds:.0f} a minute")
        print(*(f"  {name}: {stage}" for name, stage in stages.items()), sep="\n", flush=True)
        times = sweep_in_full(kernel, count)
    best = min(times, key=times.__getitem__)
    print(f"the tuner's {chosen} takes {times[chosen] / times[best]:.3f} times as long as {best}")


if __name__ == "__main__":
    main()
