"""What the plugin adds to a project that does not use it: python benchmarks/idle_cost.py"""

import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

MOST_ADDED_MS, PAIRS = 30, 100


def seconds(folder: str, *options: str) -> float:
    began = time.perf_counter()
    command = [sys.executable, "-m", "pytest", "-q", *options]
    subprocess.run(command, cwd=folder, check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - began


def main(folder: str) -> bool:
    Path(folder, "test_plain.py").write_text("def test_plain():\n    assert 1 + 1 == 2\n")
    seconds(folder)  # It warms the caches.
    off = ("-p", "no:pytest_kernopt.plugin")
    pairs = [(seconds(folder, *off), seconds(folder)) for _ in range(PAIRS)]
    # Neighbouring runs share the machine's mood, which shifts by more than the plugin adds.
    added_ms = 1000 * statistics.median(with_s - without_s for without_s, with_s in pairs)
    plain_s = statistics.median(without_s for without_s, _ in pairs)
    print(f"pytest takes {plain_s:.2f} s; the plugin adds {added_ms:.0f} ms")
    return added_ms < MOST_ADDED_MS


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(0 if main(scratch) else "the target is missed")
