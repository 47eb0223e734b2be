"""Note which of the rules' counters each chip lacks: python tests/planted/chips.py

It needs ncu and no GPU, and writes tests/data/chips.json. Run it when a rule reads another metric.
"""

import json
import subprocess
from pathlib import Path

from pytest_kernopt.profiling.ncu import metrics

RECORD = Path(__file__).parents[1] / "data/chips.json"
# T4, A100, RTX 30, Orin, Ada, H100, B200, B300, Thor, RTX 50 and GB10.
CHIPS = ("tu104", "ga100", "ga102", "ga10b", "ad102", "gh100")
CHIPS += ("gb100", "gb110", "gb10b", "gb202", "gb20b")
# ncu works these out itself, on any chip.
_NOT_COUNTED = ("launch__", "device__", "memory_", "sm__maximum_warps")


def counters() -> set[str]:
    return {name.partition(".")[0] for name in metrics.NAMES if not name.startswith(_NOT_COUNTED)}


def lacking(chip: str) -> list[str]:
    listed = subprocess.check_output(["ncu", "--query-metrics", f"--chips={chip}"], text=True)
    return sorted(counters() - {line.partition(" ")[0] for line in listed.splitlines()})


def query() -> dict[str, object]:
    return {"counters": sorted(counters()), "lacking": {chip: lacking(chip) for chip in CHIPS}}


if __name__ == "__main__":
    RECORD.write_text(json.dumps(query(), indent=1) + "\n")
