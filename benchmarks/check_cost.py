"""What the default checks cost on the sum example: python benchmarks/check_cost.py (needs a GPU)

One session checks and times every shape with all checks off, with the defaults but for the
numeric ones, and with the defaults, in turns.
"""

import collections
import json
import shutil
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

MOST_ADDED_S, MOST_FOR_NUMERICS_S, MOST_SHIFT = 0.3, 0.1, 0.02
# Fixed, or the luck of the stopping rule would drown the difference.
COUNTS = ("--kernopt-warmup=40", "--kernopt-repeat=160")
TEST = """
import json, time
import pytest

@pytest.mark.kernel("sum_atomic.py")
@pytest.mark.parametrize("off", ["all", "tolerance,values", ""])
@pytest.mark.parametrize("turn", range(8))
def test_cost(kernel, shape, turn, off):
    began = time.perf_counter()
    kernel.check(off=off)
    result = kernel.benchmark() if shape["size"] > 1e6 else None
    figures = [time.perf_counter() - began]
    figures += [result.median_us, result.host_us] if result else []
    with open("figures", "a") as file:
        print(json.dumps([shape["size"], off, turn, figures]), file=file)
"""


def measure(folder: Path) -> dict[int, dict[str, list[float]]]:
    """By size and by what is off, the medians of the seconds, device time and host time."""
    shutil.copytree(Path(__file__).parents[1] / "examples/sum", folder, dirs_exist_ok=True)
    (folder / "test_cost.py").write_text(TEST)
    command = [sys.executable, "-m", "pytest", "-q", "test_cost.py", *COUNTS]
    subprocess.run(command, cwd=folder, check=True, stdout=subprocess.DEVNULL)
    turns = collections.defaultdict(lambda: collections.defaultdict(list))
    for size, off, turn, figures in map(json.loads, (folder / "figures").read_text().splitlines()):
        if turn:  # The first one compiles.
            turns[size][off].append(figures)
    return {
        size: {off: [*map(statistics.median, zip(*rows, strict=True))] for off, rows in by.items()}
        for size, by in turns.items()
    }


def report(size: int, by_off: dict[str, list[float]]) -> bool:
    without, checked = by_off["all"], by_off[""]
    added_s, shift = checked[0] - without[0], 0.0
    numerics_s = checked[0] - by_off["tolerance,values"][0]
    line = f"{size:>10,}: {added_s:+.3f} s, of which tolerance and values {numerics_s:+.3f} s"
    if len(checked) > 1:
        shift = checked[1] / without[1] - 1
        line += f"; device {without[1]:.2f} to {checked[1]:.2f} us ({shift:+.2%})"
        line += f"; host {without[2]:.1f} to {checked[2]:.1f} us"
    print(line)
    return added_s <= MOST_ADDED_S and numerics_s <= MOST_FOR_NUMERICS_S and abs(shift) < MOST_SHIFT


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        met = [report(size, by) for size, by in measure(Path(scratch)).items()]
    sys.exit(0 if all(met) else "a target is missed")
