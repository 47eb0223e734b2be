"""Times the wait from an edit to its verdict, against the cost of starting torch and CUDA.

Each edit changes a constant of a Triton RMS norm, so that it is compiled anew. A session checks two
test shapes and a benchmark shape, times the last against the best so far, and records the result.
No other pytest plugin is loaded. It needs a GPU. Name parts to run only those.
"""

import argparse
import itertools
import json
import os
import random
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from pytest_kernopt.backends.lock import lock_of
from pytest_kernopt.backends.nvidia.driver import visible_uuids

REFERENCE = """
import torch

def generate_input(rows, columns, seed):
    x, weight = torch.randn(rows, columns, device="cuda"), torch.randn(columns, device="cuda")
    return x.bfloat16(), weight.bfloat16()

def ref_kernel(data):
    x, weight = data[0].float(), data[1].float()
    return (x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6) * weight).bfloat16()
"""
TASK = """
tests: [{rows: 16, columns: 2560, seed: 1}, {rows: 64, columns: 4096, seed: 2}]
benchmarks: [{rows: 4096, columns: 4096, seed: 3}]
"""
KERNEL = """
import torch, triton, triton.language as tl

@triton.jit
def normalise(x, weight, y, columns, BLOCK: tl.constexpr):
    at, start = tl.arange(0, BLOCK), tl.program_id(0) * columns
    values = tl.load(x + start + at, at < columns, 0.0).to(tl.float32)
    scale = tl.rsqrt(tl.sum(values * values) / columns + {epsilon!r})
    tl.store(y + start + at, values * scale * tl.load(weight + at, at < columns), at < columns)

def custom_kernel(data):
    x, weight = data
    y = torch.empty_like(x)
    normalise[(len(x),)](x, weight, y, x.shape[1], 4096, num_warps=8)
    return y
"""
SUM = Path(__file__).parents[1] / "examples/sum"
PYTEST = (sys.executable, "-m", "pytest", "-v", "-p", "pytest_kernopt.plugin", "-p", "benchmark")
KERNOPT = (sys.executable, "-m", "pytest_kernopt")
START = "import torch; torch.zeros(1, device='cuda'); torch.cuda.synchronize()"
WARM = "--kernopt-warm"
# Each stage of a session begins when the output first has this.
STAGES = {
    "starting pytest": rb"",
    "collecting, and waiting for the worker": rb"collecting",
    "the test shapes": rb"::test_(check|correct)",
    "the benchmark shapes": rb"::test_(benchmark|speed)",
    "ncu": rb"\nncu: ",
    "timing in turns, and the record": rb"timing it in turns",
    "the summary, and exiting": rb"--- benchmark",
}
Seconds = dict[str, float]


def seconds_of(*command: str, folder: Path | None = None) -> Seconds:
    """Run a command. Return the time that it takes in all, and that of each stage that it shows."""
    began, output, starts = time.perf_counter(), b"", {}
    with subprocess.Popen(
        command, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    ) as process:
        starts[next(iter(STAGES))] = began
        while chunk := process.stdout.read1():
            output += chunk
            for stage, sign in STAGES.items():
                if stage not in starts and re.search(sign, output):
                    starts[stage] = time.perf_counter()
    times = [*starts.values(), time.perf_counter()]
    if process.returncode or b"it ran cold" in output:
        sys.exit(f"{' '.join(command)}\n{output.decode()}")
    spans = (end - start for start, end in itertools.pairwise(times))
    return {"all": times[-1] - began, **dict(zip(starts, spans, strict=True))}


def medians(sessions: list[Seconds]) -> Seconds:
    stages = dict.fromkeys(stage for session in sessions for stage in session)
    return {stage: statistics.median(one.get(stage, 0) for one in sessions) for stage in stages}


def profile(seconds: Seconds) -> str:
    return "\n".join(f"  {seconds[stage]:.2f} s: {stage}" for stage in STAGES if stage in seconds)


def new_problem(folder: Path) -> Path:
    folder.mkdir()
    (folder / "reference.py").write_text(REFERENCE)
    (folder / "task.yml").write_text(TASK)
    return folder


def edit_and_wait(folder: Path, *options: str) -> Seconds:
    (folder / "kernel.py").write_text(KERNEL.format(epsilon=1e-6 * (1 + random.random() / 100)))
    return seconds_of(*PYTEST, "--kernel=kernel.py", *options, folder=folder)


def wait_for_servers() -> None:
    """Wait as an author who thinks would, until each server has replaced its last worker."""
    while True:
        status = subprocess.check_output([*KERNOPT, "serve", "--status", "--json"])
        if not any(one["starting"] or one["busy"] for one in json.loads(status)["servers"]):
            return


def median_of(measure: Callable[[], Seconds], count: int) -> Seconds:
    """Return the median times. A first session, which fills the caches, does not count."""
    times = []
    for _ in range(count + 1):
        wait_for_servers()
        times.append(measure())
    return medians(times[1:])


def authors(root: Path, count: int, seconds: float) -> str:
    """Have several authors edit at once. Their versions are equally fast, so each should tie."""
    folders = [new_problem(root / f"author{number}") for number in range(count)]

    def work(folder: Path) -> list[Seconds]:
        sessions = []
        while time.monotonic() < until:
            sessions.append(edit_and_wait(folder, WARM))
        return sessions

    with ThreadPoolExecutor(count) as pool:
        list(pool.map(lambda folder: edit_and_wait(folder, WARM), folders))
        began = time.monotonic()
        until = began + seconds
        own_sessions = pool.map(work, folders)
        shares = lock_shares(until)
        sessions = [session for own in own_sessions for session in own]
    verdicts = len(sessions)
    manifests = (
        json.loads(path.read_text()) for path in root.glob("author*/*/*/run_manifest.json")
    )
    reasons = [one["strategy"]["reason"] for run in manifests for one in run["iterations"]]
    false = sum(reason in ("faster", "slower", "lower_mean") for reason in reasons)
    rate = 60 * verdicts / (time.monotonic() - began)
    lines = [
        f"{count} authors: {rate:.0f} verdicts a minute; {false} of {verdicts} are false",
        profile(medians(sessions)),
        f"  the GPU was held alone for {shares['WRITE']:.0%} of the time, "
        f"and shared for {shares['READ']:.0%}",
    ]
    if alone := medians_us(root, "norm"):
        ratios = [each / statistics.median(alone) for each in medians_us(root, "author*")]
        lines.append(
            f"  their times are {statistics.median(ratios):.3f} times those taken alone, "
            f"from {min(ratios):.3f} to {max(ratios):.3f}"
        )
    return "\n".join(lines)


def lock_shares(until: float) -> dict[str, float]:
    """Sample the mode in which the GPU's lock is held, as Linux lists it."""
    inode = os.stat(lock_of(visible_uuids()[0]).path).st_ino
    holders, seen = re.compile(rf"(READ|WRITE) +\d+ \S+:{inode} [01] 1$", re.MULTILINE), []
    while time.monotonic() < until:
        seen.append(next(iter(holders.findall(Path("/proc/locks").read_text())), None))
        time.sleep(0.01)
    return {mode: seen.count(mode) / len(seen) for mode in ("READ", "WRITE")}


def medians_us(root: Path, folders: str) -> list[float]:
    paths = root.glob(f"{folders}/*/*/run_manifest.json")
    return [
        one["median_us"] for path in paths for one in json.loads(path.read_text())["iterations"]
    ]


def main() -> None:
    parts = ("warm", "cold", "sum", "ncu", "authors")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="|".join(parts), default=parts)
    parser.add_argument("--repeat", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=60, help="how long the authors work")
    options = parser.parse_args()
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    os.environ.update(PYTEST_DISABLE_PLUGIN_AUTOLOAD="1", KERNOPT_SERVER_OWNER=str(os.getpid()))
    os.environ["PYTHONUNBUFFERED"] = "1"
    with tempfile.TemporaryDirectory() as name:
        root = Path(name)
        norm, total = new_problem(root / "norm"), shutil.copytree(SUM, root / "sum")
        start = median_of(lambda: seconds_of(sys.executable, "-c", START), min(3, options.repeat))
        start_s = start["all"]
        print(f"starting torch and CUDA: {start_s:.2f} s", flush=True)
        on_sum = (*PYTEST, "--kernel=sum.py", WARM)
        measures = {
            "cold": lambda: edit_and_wait(norm),
            "warm": lambda: edit_and_wait(norm, WARM),
            "sum": lambda: seconds_of(*on_sum, folder=total),
            "ncu": lambda: seconds_of(*on_sum, "--ncu", folder=total),
        }
        for part in filter(options.parts.__contains__, measures):
            taken = median_of(measures[part], options.repeat)
            print(f"{part}: {taken['all']:.2f} s, {taken['all'] / start_s:.2f} times that")
            print(profile(taken), flush=True)
        if "authors" in options.parts:
            print(authors(root, 8, options.seconds), flush=True)


if __name__ == "__main__":
    main()
