"""Times KernelBench models against themselves. No interval may leave out 1. It needs a GPU."""

import argparse
import csv
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from readings import ENVIRONMENT, KERNOPT, PYTEST

SIDE_BY_SIDE = 6


def holds_one(reference: Path) -> bool:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "same.py").write_text("class ModelNew(Model):\n    pass\n")
        shutil.copy(reference, Path(folder, "problem.py"))
        options = ("--kernel=same.py", "--ref=problem.py", "--kernopt-csv=times.csv")
        command = [*PYTEST, *KERNOPT, *options]
        done = subprocess.run(command, cwd=folder, env=ENVIRONMENT, capture_output=True, text=True)
        if done.returncode:
            print(f"{reference.stem}: {done.stdout[-2000:]}{done.stderr}", flush=True)
            return False
        *_, row = csv.DictReader(Path(folder, "times.csv").read_text().splitlines())
    low, high = row["speedup_low"], row["speedup_high"]
    shown = (
        f"{row['speedup']} ({low} to {high})" if low else "no interval, so no speedup is claimed"
    )
    print(f"{reference.stem}: {row['median_us']} us, {shown}", flush=True)
    return not low or float(low) <= 1 <= float(high)


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("problems", nargs="+", type=Path, help="files of KernelBench's problems")
    with ThreadPoolExecutor(SIDE_BY_SIDE) as pool:
        held = list(pool.map(holds_one, parser.parse_args().problems))
    print(f"{sum(held)} of {len(held)} hold 1, or claim no speedup")
    return all(held)


if __name__ == "__main__":
    sys.exit(0 if main() else "a target is missed")
