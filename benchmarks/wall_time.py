"""What the plugin costs in wall time: python benchmarks/wall_time.py {session,idle}

session  the whole sum example, against importing torch and making one CUDA call (needs a GPU)
idle     a project that does not use the plugin, with and without it
"""

import operator
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

PYTEST = [sys.executable, "-m", "pytest", "-q"]


def take_turns(commands: list[list[str]], folder: str, rounds: int) -> list[list[float]]:
    """Each command's seconds, after a first round that warms the caches."""
    times: list[list[float]] = [[] for _ in commands]
    for _ in range(1 + rounds):
        for command, taken in zip(commands, times, strict=True):
            start = time.perf_counter()
            subprocess.run(command, cwd=folder, check=True, stdout=subprocess.DEVNULL)
            taken.append(time.perf_counter() - start)
    return [taken[1:] for taken in times]


def session(folder: str) -> bool:
    example = Path(__file__).parents[1] / "examples/sum"
    shutil.copytree(example, folder, dirs_exist_ok=True)
    floor = [sys.executable, "-c", "import torch; torch.zeros(1, device='cuda')"]
    checked = [*PYTEST, "--kernel=sum.py"]
    times = take_turns([floor, [*checked, "--kernopt-checks-off=all"], checked], folder, rounds=3)
    floor_s, plain_s, checked_s = map(statistics.median, times)
    print(f"torch and one CUDA call: {floor_s:.2f} s")
    for what, seconds in (("with the checks off", plain_s), ("with the default checks", checked_s)):
        print(f"sum {what}: {seconds:.2f} s, {seconds / floor_s:.2f} times")
    return plain_s <= 2 * floor_s  # The checks have their own target, in check_cost.py.


def idle(folder: str) -> bool:
    Path(folder, "test_plain.py").write_text("def test_plain():\n    assert 1 + 1 == 2\n")
    without = [*PYTEST, "-p", "no:pytest_kernopt.plugin"]
    without_s, with_s = take_turns([without, PYTEST], folder, rounds=100)
    # Neighbouring runs share the machine's mood, which shifts by more than the plugin adds.
    added_ms = 1000 * statistics.median(map(operator.sub, with_s, without_s))
    print(f"pytest takes {statistics.median(without_s):.2f} s; the plugin adds {added_ms:.0f} ms")
    return added_ms < 30


if __name__ == "__main__":
    benchmark = {"session": session, "idle": idle}.get(sys.argv[-1])
    if benchmark is None:
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(0 if benchmark(scratch) else "the target is missed")
