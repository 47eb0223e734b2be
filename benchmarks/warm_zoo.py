"""Runs the zoo cold, then in random order through one warm server, and compares the verdicts.

With no GPU, it leaves out the specimens that need one. Name kinds to run only those.
"""

import argparse
import json
import os
import random
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ZOO = Path(__file__).parents[1] / "tests/zoo"
PYTEST = (sys.executable, "-m", "pytest", "-q", "-p", "pytest_kernopt.plugin", "-p", "benchmark")
HAS_GPU = "import sys, torch; sys.exit(not torch.cuda.is_available())"


def verdicts(folder: Path, *arguments: str) -> dict[str, tuple[str, list[str]]]:
    """Return each specimen's outcome, with the check that it failed."""
    command = [*PYTEST, "--kernopt-repeat=100", "--benchmark-max-time=0.05", *arguments]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    if done.returncode > 1 or "it ran cold" in done.stdout:
        sys.exit(f"{done.stdout}{done.stderr}")
    specimens = json.loads((folder / "specimens.json").read_text())
    return {
        name: (one["outcome"], re.findall(r"fails the \S+ check|is wrong", one["said"])[:1])
        for name, one in specimens.items()
    }


def main() -> None:
    on_gpu = subprocess.run([sys.executable, "-c", HAS_GPU]).returncode == 0
    every = {path.stem.removeprefix("zoo_") for path in ZOO.glob("zoo_*.py")}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", default=sorted(every if on_gpu else every - {"cuda"}))
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    where, shuffler = ["--zoo-on-gpu"] if on_gpu else [], random.Random(options.seed)
    os.environ.update(PYTEST_DISABLE_PLUGIN_AUTOLOAD="1", KERNOPT_SERVER_OWNER=str(os.getpid()))
    count, differing = 0, []
    with tempfile.TemporaryDirectory() as name:
        folder = Path(shutil.copytree(ZOO, Path(name, "zoo")))
        (folder / "conftest.py").write_text("from keeper import *")
        for kind in shuffler.sample(options.kinds, len(options.kinds)):
            cold = verdicts(folder, f"zoo_{kind}.py", *where)
            shuffled = shuffler.sample(list(cold), len(cold))
            warm = verdicts(folder, "--kernopt-warm", *shuffled, *where)
            count += sum(outcome != "skipped" for outcome, _ in cold.values())
            differing += [
                f"{one}: {cold[one]}, {warm[one]}" for one in cold if cold[one] != warm[one]
            ]
    print(*differing, f"{len(differing)} of {count} verdicts differ when warm", sep="\n")
    sys.exit(bool(differing))


if __name__ == "__main__":
    main()
