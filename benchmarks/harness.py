"""pytest-kernopt beside three other timers: python benchmarks/harness.py (needs a GPU and ncu)

It takes minutes, and nothing else should use the GPU. docs/timing.md has the method.
"""

import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import verdicts
from readings import ENVIRONMENT, KERNOPT, PYTEST, collect

from pytest_kernopt.backends.nvidia.driver import visible_uuids
from pytest_kernopt.core.stats import MARGINS
from pytest_kernopt.core.text import align

HERE = Path(__file__).resolve().parent
TIMERS = str(HERE / "timers.py")
OTHERS = ("do_bench", "torch_utils", "pytest_benchmark")
MARGIN, ROUNDS = 1 + MARGINS["cupti"], 3
MOST_OVER_US, MOST_SPREAD, MOST_TIMES_FLOOR = 1, 0.02, 1.5


def seconds_of(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def accuracy(readings: list[dict]) -> dict[str, float]:
    spins = {each["key"]: each["us"] for each in readings if each["part"] == "spin"}
    repeats = [each["us"] for each in readings if each["part"] == "repeat"]
    return {
        **{f"us over a {length} us kernel": us - length for length, us in spins.items()},
        "us for the atomic sum": statistics.median(repeats),
        "% spread of ten repeats": 100 * (max(repeats) - min(repeats)) / statistics.median(repeats),
    }


def verdicts_by_medians(readings: list[dict]) -> tuple[int, int]:
    """These timers give no verdict, so two medians are set against our margin."""
    before, same, gain = (
        [each["us"] for each in readings if each["key"] == name] for name in verdicts.VERSIONS
    )
    false = sum(max(a / b, b / a) > MARGIN for a, b in zip(before, same, strict=True))
    return false, sum(a / b <= MARGIN for a, b in zip(before, gain, strict=True))


def column(timer: str) -> dict[str, float]:
    if timer == "ours":
        readings = collect(TIMERS, *KERNOPT, "-k", "test_ours and (spin or repeat)")
        false, missed = verdicts.false_and_missed(verdicts.TRIALS)
    else:
        readings = collect(TIMERS, "-k", f"test_{timer} and not problem")
        false, missed = verdicts_by_medians(readings)
    trials = f"in {verdicts.TRIALS}"
    return accuracy(readings) | {f"false verdicts {trials}": false, f"missed {trials}": missed}


def wall_times(folder: str) -> dict[str, float]:
    shutil.copytree(HERE.parent / "examples/sum", folder, dirs_exist_ok=True)

    def session(*command: str) -> Callable[[], object]:
        return lambda: subprocess.run(
            command, cwd=folder, env=ENVIRONMENT, check=True, stdout=subprocess.DEVNULL
        )

    ours = (*PYTEST, *KERNOPT, "--kernel=sum.py")
    in_turns = {
        "floor": session(sys.executable, "-c", "import torch; torch.zeros(1, device='cuda')"),
        "ours": session(*ours),
    }
    in_turns["ours"]()  # It warms the caches.
    rounds = [{name: seconds_of(each) for name, each in in_turns.items()} for _ in range(ROUNDS)]
    seconds = {name: statistics.median(each[name] for each in rounds) for name in in_turns}
    for timer in OTHERS:
        only = f"test_{timer} and problem"
        seconds[timer] = seconds_of(lambda only=only: collect(TIMERS, "-k", only))
    return seconds | {"ours with --ncu": seconds_of(session(*ours, "--ncu"))}


def main() -> bool:
    if not visible_uuids():
        sys.exit("this needs a GPU")
    columns = {timer: column(timer) for timer in ("ours", *OTHERS)}
    ours = columns["ours"]
    rows = [[row, *(f"{each[row]:.4g}" for each in columns.values())] for row in ours]
    print(*align([["", *columns], *rows]), sep="\n", flush=True)

    with tempfile.TemporaryDirectory() as folder:
        seconds = wall_times(folder)
    for name, each in seconds.items():
        print(f"{name}: {each:.2f} s, {each / seconds['floor']:.2f} times the floor")

    *overs, _, spread_pct, false, missed = ours.values()
    return (
        all(0 <= each <= MOST_OVER_US for each in overs)
        and spread_pct <= 100 * MOST_SPREAD
        and verdicts.are_few_enough(false, missed, verdicts.TRIALS)
        and seconds["ours"] <= MOST_TIMES_FLOOR * seconds["floor"]
    )


if __name__ == "__main__":
    sys.exit(0 if main() else "a target is missed")
