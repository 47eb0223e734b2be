"""Four xdist workers on one GPU, against none: python benchmarks/scale_out.py {softmax,gemm}

Eight versions of that example's .cu file are checked and timed, each time with a cold build cache.
A second serial session, with that cache warm, shows how far medians move with no xdist.
"""

import json
import os
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

EXAMPLES = Path(__file__).parents[1] / "examples"
LEAST_SPEEDUP, MOST_SHIFT = 2, 0.02
CONSTANTS = {
    "softmax": [{"kPacks": packs} for packs in range(2, 10)],
    "gemm": [{"kTile": tile, "kSide": side} for tile in (32, 64, 96, 128) for side in (8, 16)],
}
TEST = """
@pytest.mark.kernel("{name}.cu")
def test_{name}(kernel, shape):
    kernel.benchmark() if shape.get("M", shape.get("rows")) >= 1024 else kernel.check()
"""


def session(folder: Path, workers: int, cache: str) -> tuple[float, dict[str, float]]:
    """Its seconds, and each case's median."""
    saved = folder / f"{workers}.json"
    command = [sys.executable, "-m", "pytest", "-q", "-k", "not M4096"]
    began = time.perf_counter()
    subprocess.run(
        [*command, f"-n{workers}", f"--benchmark-json={saved}", "--benchmark-quiet"],
        cwd=folder,
        env=os.environ | {"KERNOPT_CACHE_DIR": str(folder / cache)},
        check=True,
    )
    seconds = time.perf_counter() - began
    rows = json.loads(saved.read_text())["benchmarks"] if saved.exists() else []
    return seconds, {row["name"]: row["stats"]["median"] for row in rows}


def largest_shift(title: str, medians: dict[str, float], serial: dict[str, float]) -> float:
    shifts: dict[str, list[float]] = {}
    for name, median in serial.items():
        shifts.setdefault(name.partition("[")[2][:-1], []).append(medians[name] / median - 1)
    for shape, each in shifts.items():
        print(
            f"{title}, {shape}: {len(each)} medians differ from the serial ones by "
            f"{min(each):+.2%} to {max(each):+.2%}, {statistics.mean(each):+.2%} on average"
        )
    return max(abs(shift) for each in shifts.values() for shift in each)


def main(example: str, folder: Path) -> bool:
    for name in ("reference.py", "task.yml"):
        shutil.copy(EXAMPLES / example / name, folder)
    for number, constants in enumerate(CONSTANTS[example]):
        source = (EXAMPLES / example / f"{example}.cu").read_text()
        for name, value in constants.items():
            source = re.sub(rf"\b{name} = \d+", f"{name} = {value}", source)
        (folder / f"version_{number}.cu").write_text(source)
    tests = (TEST.format(name=path.stem) for path in sorted(folder.glob("*.cu")))
    (folder / "test_versions.py").write_text("import pytest\n" + "".join(tests))
    subprocess.run([sys.executable, "-c", "import torch"], check=True)
    # What is still not in the file system's cache then counts against the workers.
    spread_s, spread = session(folder, 4, "spread_cache")
    serial_s, serial = session(folder, 0, "serial_cache")
    _, again = session(folder, 0, "serial_cache")
    print(
        f"serial {serial_s:.1f} s, -n 4 {spread_s:.1f} s: {serial_s / spread_s:.2f} times as fast"
    )
    if not serial:
        sys.exit("nothing was timed: this needs a GPU")
    shift = largest_shift("-n 4", spread, serial)
    largest_shift("serial again", again, serial)
    return serial_s >= LEAST_SPEEDUP * spread_s and shift <= MOST_SHIFT


if __name__ == "__main__":
    if sys.argv[-1] not in CONSTANTS:
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(0 if main(sys.argv[-1], Path(scratch)) else "a target is missed")
