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
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ZOO = Path(__file__).parents[1] / "tests/zoo"
PYTEST = (sys.executable, "-m", "pytest", "-q", "-p", "pytest_kernopt.plugin", "-p", "benchmark")
HAS_GPU = "import sys, torch; sys.exit(not torch.cuda.is_available())"


def specimens(folder: Path, *arguments: str) -> dict[str, dict]:
    """Run a session in a new copy of the zoo, and return what came of each specimen."""
    shutil.copytree(ZOO, folder)
    (folder / "conftest.py").write_text("from keeper import *")
    command = [*PYTEST, "--kernopt-repeat=100", "--benchmark-max-time=0.05", *arguments]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    if done.returncode > 1 or "it ran cold" in done.stdout:
        sys.exit(f"{done.stdout}{done.stderr}")
    return json.loads((folder / "specimens.json").read_text())


def verdict(specimen: dict) -> tuple[str, list[str]]:
    """Return a specimen's outcome, with the check that it failed."""
    return specimen["outcome"], re.findall(r"fails the \S+ check|is wrong", specimen["said"])[:1]


def main() -> None:
    on_gpu = subprocess.run([sys.executable, "-c", HAS_GPU]).returncode == 0
    every = {path.stem.removeprefix("zoo_") for path in ZOO.glob("zoo_*.py")}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", default=sorted(every if on_gpu else every - {"cuda"}))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=4, help="the kinds that run side by side")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="for each session's results")
    options = parser.parse_args()
    where = ["--zoo-on-gpu"] if on_gpu else []
    os.environ.update(PYTEST_DISABLE_PLUGIN_AUTOLOAD="1", KERNOPT_SERVER_OWNER=str(os.getpid()))
    with tempfile.TemporaryDirectory() as name, ThreadPoolExecutor(options.jobs) as pool:
        root = options.keep or Path(name)

        def compare(kind: str) -> list[tuple[str, tuple, tuple]]:
            cold = specimens(root / f"cold_{kind}", f"zoo_{kind}.py", *where)
            shuffled = random.Random(options.seed).sample(list(cold), len(cold))
            warm = specimens(root / f"warm_{kind}", "--kernopt-warm", *shuffled, *where)
            return [(one, verdict(cold[one]), verdict(warm[one])) for one in cold]

        kinds = random.Random(options.seed).sample(options.kinds, len(options.kinds))
        pairs = [pair for own in pool.map(compare, kinds) for pair in own]
    count = sum(outcome != "skipped" for _, (outcome, _), _ in pairs)
    differing = [f"{name}: {cold}, {warm}" for name, cold, warm in pairs if cold != warm]
    print(*differing, f"{len(differing)} of {count} verdicts differ when warm", sep="\n")
    sys.exit(bool(differing))


if __name__ == "__main__":
    main()
