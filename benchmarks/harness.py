"""Sets our timer beside four others. docs/timing.md has the method.

It needs a GPU that nothing else uses, and nvbench: pip install 'cuda-bench[cu13]'. Name a part to
run only that.
"""

import argparse
import statistics
import sys
from pathlib import Path

import verdicts
from readings import KERNOPT, collect

from pytest_kernopt.core.stats import MARGINS
from pytest_kernopt.core.text import align

TIMERS = str(Path(__file__).resolve().with_name("timers.py"))
OTHERS = ("do_bench", "torch_utils", "pytest_benchmark")
MARGIN = 1 + MARGINS["cupti"]
MOST_OVER_US, MOST_SPREAD = 1, 0.02


def accuracy(timer: str) -> dict[str, float]:
    plugins = KERNOPT if timer == "ours" else ()
    readings = collect(TIMERS, *plugins, "-k", f"test_{timer} and not verdict")
    spins = {each["key"]: each["us"] for each in readings if each["part"] == "spin"}
    repeats = [each["us"] for each in readings if each["part"] == "repeat"]
    seconds = [each["s"] for each in readings if each["part"] == "default"]
    return {
        **{f"us over a {length} us kernel": us - length for length, us in spins.items()},
        "us for the atomic sum": statistics.median(repeats),
        "% spread of ten repeats": 100 * (max(repeats) - min(repeats)) / statistics.median(repeats),
        "s to a reading": statistics.median(seconds),
    }


def wrong_verdicts(timer: str) -> dict[str, float]:
    """The other timers give no verdict, so two medians are set against our margin."""
    if timer == "ours":
        false, missed = verdicts.false_and_missed(verdicts.TRIALS)
    else:
        readings = collect(TIMERS, "-k", f"test_{timer} and verdict")
        before, same, gain = (
            [each["us"] for each in readings if each["key"] == name] for name in verdicts.VERSIONS
        )
        false = sum(max(a / b, b / a) > MARGIN for a, b in zip(before, same, strict=True))
        missed = sum(a / b <= MARGIN for a, b in zip(before, gain, strict=True))
    return {f"false verdicts in {verdicts.TRIALS}": false, f"missed in {verdicts.TRIALS}": missed}


def show(columns: dict[str, dict[str, float]]) -> list[float]:
    """Print a table, and return our own column."""
    rows = [[row, *(f"{each[row]:.4g}" for each in columns.values())] for row in columns["ours"]]
    print(*align([["", *columns], *rows]), sep="\n", flush=True)
    return list(columns["ours"].values())


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", nargs="?", choices=("accuracy", "verdicts"))
    part, met = parser.parse_args().part, []
    if part != "verdicts":
        timers = ("ours", "nvbench", *OTHERS)
        *overs, _, spread_pct, _ = show({timer: accuracy(timer) for timer in timers})
        met += [0 <= each <= MOST_OVER_US for each in overs] + [spread_pct <= 100 * MOST_SPREAD]
    if part != "accuracy":
        false, missed = show({timer: wrong_verdicts(timer) for timer in ("ours", *OTHERS)})
        met.append(verdicts.are_few_enough(false, missed, verdicts.TRIALS))
    return all(met)


if __name__ == "__main__":
    sys.exit(0 if main() else "a target is missed")
