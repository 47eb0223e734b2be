"""What a large suite pays for each case: python benchmarks/many_cases.py

The candidate takes microseconds, so all of a test's time is overhead. Each figure is the mean over
a session of 2,000 cases, but for its first 200, less that of the same assertion in plain pytest.

compared  a case that is compared with its reference, which the target is for
timed     the same, and 10 samples of each side
checked   with the default checks, which call it 28 times; 300 cases
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

FEW, MANY = 200, 2000
TARGET_MS = 10
SAMPLES = 10
SUITE = """
import os, pytest, torch

def values():
    return torch.rand(64, device="cuda" if torch.cuda.is_available() else "cpu")

@pytest.mark.parametrize("number", range(int(os.environ["CASES"])))
class TestMany:
    def test_plain(self, number):
        x = values()
        torch.testing.assert_close(x + x, 2 * x)

    @pytest.fixture
    def case(self, kernopt):
        return kernopt.case(lambda x: x + x, lambda x: 2 * x, inputs=values)

    def test_compared(self, case, number):
        case.check(off="all")

    def test_timed(self, case, number):
        case.check(off="all")
        case.benchmark()

    def test_checked(self, case, number):
        case.check()
"""
# Each process notes when it ran its first and its last test, and what memory it gained between.
CONFTEST = """
import json, os, time
from pathlib import Path

marks = []

def pytest_runtest_logfinish():
    with open("/proc/self/statm") as file:
        now = time.perf_counter(), int(file.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    marks[min(len(marks), int(os.environ["SKIPPED"]) - 1) + 1 :] = [now]

def pytest_sessionfinish(session):
    role = "worker" if session.config.option.no_summary else "controller"
    Path(f"{role}.json").write_text(json.dumps(marks[-2:]))
"""


def per_case(folder: Path, test: str, count: int = MANY) -> dict[str, tuple[float, float]]:
    """Each process's milliseconds and KiB."""
    for stale in folder.glob("*.json"):
        stale.unlink()
    command = [
        "env",
        f"CASES={count}",
        f"SKIPPED={FEW}",
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-p",
        "no:randomly",
    ]
    command += ["-k", test, "--kernopt-warmup=0", f"--kernopt-repeat={SAMPLES}"]
    subprocess.run(command, cwd=folder, check=True, stdout=subprocess.DEVNULL)
    found = {}
    for path in folder.glob("*.json"):
        (began, held), (ended, holds) = json.loads(path.read_text())
        found[path.stem] = (
            1000 * (ended - began) / (count - FEW),
            (holds - held) / 1024 / (count - FEW),
        )
    return found


def main(folder: Path) -> bool:
    (folder / "test_many.py").write_text(SUITE)
    (folder / "conftest.py").write_text(CONFTEST)
    plain_ms, plain_kib = per_case(folder, "test_plain")["controller"]
    print(f"plain pytest: {plain_ms:.1f} ms and {plain_kib:.1f} KiB a test")
    added_ms = {}
    for test, count in (("compared", MANY), ("timed", MANY), ("checked", 300)):
        found = per_case(folder, f"test_{test}", count)
        (ms, kib), (_, worker_kib) = found["controller"], found["worker"]
        added_ms[test] = ms - plain_ms
        print(
            f"{test}: {ms - plain_ms:+.1f} ms, {ms / plain_ms:.1f} times plain; "
            f"{kib:.1f} KiB in the controller, {worker_kib:.1f} KiB in the worker"
        )
    return added_ms["compared"] <= TARGET_MS


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(0 if main(Path(scratch)) else "the target is missed")
