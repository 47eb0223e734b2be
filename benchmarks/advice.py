"""Measures how often the first advice makes a kernel faster. It needs a GPU, ncu and nvcc.

ladders/ladders.yml leads each of several kernels from a naive version to one near its limit. Each
rung does what the rung before it was first advised. Name ladders to run only those.
"""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import yaml
from readings import KERNOPT, PYTEST

from pytest_kernopt.core.records import KernelProfile, TestRecord, from_plain
from pytest_kernopt.runs.history import wording

LADDERS = Path(__file__).with_name("ladders")
LEAST_GAIN, MOST_LEFT_AT_A_STOP, LEAST_SHARE = 1.05, 1.15, 0.9
# One compiles while another is profiled. More would only wait for the GPU.
SIDE_BY_SIDE = 3
TEST = """
@pytest.mark.kernel({file!r})
@pytest.mark.shapes("benchmarks")
{marker}
def test_{number}(kernel):
    kernel.benchmark()
"""
CONFTEST = """
import json, pathlib
from pytest_kernopt.core.records import to_plain
from pytest_kernopt.plugin.terminal import Terminal

def pytest_terminal_summary(config):
    for one in config.pluginmanager.get_plugins():
        if isinstance(one, Terminal):
            found = [test.record for test in one._results.tests()], one.profile
            pathlib.Path("found.json").write_text(json.dumps(to_plain(found)))
"""


class Version(NamedTuple):
    """A kernel's file with its settings, and what its session found."""

    name: str
    time_us: float
    reference_us: float
    profile: list[KernelProfile]

    @property
    def says_stop(self) -> bool:
        return bool(self.profile) and wording.main_kernel(self.profile).at_limit


def write_version(folder: Path, number: int, name: str) -> str:
    """Copy a file with other settings. `name` has the form "file.py BLOCK=64 WARPS=2"."""
    file, *settings = name.split()
    text = (folder / file).read_text()
    for key, value in (setting.split("=") for setting in settings):
        text, count = re.subn(rf"(?m)^((?:constexpr int )?{key} = )\d+", rf"\g<1>{value}", text)
        assert count == 1, f"{file} has no setting {key}"
    (folder / f"v{number}_{file}").write_text(text)
    return f"v{number}_{file}"


def measure(folder: Path, rungs: list[str], others: list[str]) -> list[Version]:
    """Check and time every version in one session, and profile the rungs."""
    names = [*rungs, *others]
    tests = [
        TEST.format(
            file=write_version(folder, number, name),
            number=number,
            marker="@pytest.mark.ncu" if name in rungs else "",
        )
        for number, name in enumerate(names)
    ]
    (folder / "test_rungs.py").write_text("import pytest\n" + "".join(tests))
    (folder / "conftest.py").write_text(CONFTEST)
    command = [*PYTEST, *KERNOPT, "--ncu", "--benchmark-max-time=0.1"]
    environment = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    (folder / "session.txt").write_text(done.stdout + done.stderr)
    if done.returncode:
        sys.exit(done.stdout + done.stderr)
    found = json.loads((folder / "found.json").read_text())
    records, kernels = from_plain(tuple[list[TestRecord], list[KernelProfile]], found)
    return [
        Version(
            name,
            record.cases[0].timing.median_us,
            record.cases[0].reference_timing.median_us,
            [kernel for kernel in kernels if kernel.case == record.name],
        )
        for name, record in zip(names, records, strict=True)
    ]


def score(versions: list[Version], followed: list[str]) -> tuple[list[bool], int]:
    """Print a ladder. Return whether each first advice helped, and how many stops were early.

    A last rung counts as a miss unless it is told to stop, or no known version gains enough.
    """
    best_us = min(min(one.time_us, one.reference_us) for one in versions)
    helped, early_stops = [], 0
    for number, rung in enumerate(versions[: len(followed) + 1]):
        left, changes = rung.time_us / best_us, wording.open_changes(rung.profile, ())
        tag, text = (changes[0].tag, changes[0].text) if changes else ("", "no advice")
        early_stops += rung.says_stop and left > MOST_LEFT_AT_A_STOP
        result = "it is told to stop" if rung.says_stop else "it is near the best"
        if number < len(followed):
            gain = rung.time_us / versions[number + 1].time_us
            helped.append(tag == followed[number] and gain >= LEAST_GAIN)
            result = f"[{followed[number]}] gains {gain:.2f}x{'' if helped[-1] else ': MISS'}"
        elif not rung.says_stop and left >= LEAST_GAIN:
            helped.append(False)
            result = "no rung follows: MISS"
        print(f"  {rung.name}: {rung.time_us:,.1f} us, {left:.2f}x the best; {result}")
        print(f"    try [{tag}]: {text}")
    print(f"  the reference: {versions[0].reference_us:,.1f} us")
    return helped, early_stops


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="LADDER")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="a new folder for the reports")
    options = parser.parse_args()
    ladders = yaml.safe_load((LADDERS / "ladders.yml").read_bytes())
    ladders = {name: ladders[name] for name in options.names or ladders}
    helped, early_stops = [], 0
    with tempfile.TemporaryDirectory() as temporary, ThreadPoolExecutor(SIDE_BY_SIDE) as pool:
        root = Path(shutil.copytree(LADDERS, options.keep or Path(temporary, "ladders")))
        sessions = {}
        for name, ladder in ladders.items():
            rungs = [ladder["start"], *(version for _, version in ladder["steps"])]
            sessions[name] = pool.submit(measure, root / name, rungs, ladder.get("others", []))
        for name, session in sessions.items():
            print(name)
            own, stops = score(session.result(), [tag for tag, _ in ladders[name]["steps"]])
            helped, early_stops = helped + own, early_stops + stops
    print(f"the first advice gains 5% or more on {sum(helped)} of {len(helped)} rungs")
    print(f"{early_stops} rungs are told to stop with over 15% still to be had")
    sys.exit(sum(helped) < LEAST_SHARE * len(helped) or early_stops > 0)


if __name__ == "__main__":
    main()
