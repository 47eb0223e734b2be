"""Counts the sessions whose `+-` holds the median of them all. It needs a GPU.

Each of 40 sessions times a softmax of 4096 x 1024, which takes about 8 us on an H200.
"""

import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from readings import ENVIRONMENT, KERNOPT, PYTEST

SESSIONS, LEAST_COVERED, MOST_ERROR, SIDE_BY_SIDE = 40, 36, 0.02, 8
EXAMPLE = Path(__file__).resolve().parents[1] / "examples/curves"
TEST = """
import sys, torch
sys.path.append({example!r})
from triton_softmax import softmax

def test_softmax(kernopt):
    # Without these, each session's tensors would have the same addresses.
    others = [torch.empty(size << 20, dtype=torch.uint8, device="cuda") for size in {sizes}]
    kernopt.case(softmax, inputs=lambda: torch.randn(4096, 1024, device="cuda")).benchmark()
"""


def session(folder: Path) -> tuple[float, float]:
    """Return a session's median and its `+-`."""
    folder.mkdir()
    sizes = random.choices(range(2, 64), k=3)
    (folder / "test_it.py").write_text(TEST.format(example=str(EXAMPLE), sizes=sizes))
    command = [*PYTEST, *KERNOPT, "--kernopt-warm", "--benchmark-json=rows.json"]
    environment = ENVIRONMENT | {"KERNOPT_SERVER_OWNER": str(os.getpid())}
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stdout + done.stderr)
    (row,) = json.loads((folder / "rows.json").read_text())["benchmarks"]
    return 1e6 * row["stats"]["median"], row["extra_info"]["median_error"]


def main() -> bool:
    with tempfile.TemporaryDirectory() as root, ThreadPoolExecutor(SIDE_BY_SIDE) as pool:
        found = list(pool.map(session, (Path(root, str(n)) for n in range(SESSIONS))))
    medians, errors = zip(*found, strict=True)
    common = statistics.median(medians)
    covered = sum(abs(common / median - 1) <= error for median, error in found)
    print(f"medians of {min(medians):.2f} to {max(medians):.2f} us, around {common:.2f}")
    print(f"+- of {min(errors):.1%} to {max(errors):.1%}, around {statistics.median(errors):.1%}")
    print(f"{covered} of {SESSIONS} intervals hold the common median")
    return covered >= LEAST_COVERED and max(errors) <= MOST_ERROR


if __name__ == "__main__":
    sys.exit(0 if main() else "a target is missed")
