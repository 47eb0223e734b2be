"""Getting figures out of the tests of a benchmark, which run in a pytest process of their own."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

_VARIABLE = "BENCHMARK_READINGS"
# The machine's other pytest plugins would add their own time.
PYTEST = [sys.executable, "-m", "pytest", "-q", "-p", "pytest_benchmark.plugin"]
KERNOPT = ["-p", "pytest_kernopt.plugin"]
# Where Python may not keep bytecode, compiling torch's would flatter every ratio.
_BYTECODE = tempfile.TemporaryDirectory()
ENVIRONMENT = os.environ | {
    "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
    "PYTHONDONTWRITEBYTECODE": "",
    "PYTHONPYCACHEPREFIX": os.environ.get("PYTHONPYCACHEPREFIX", _BYTECODE.name),
}


def note(**reading: Any) -> None:
    with open(os.environ[_VARIABLE], "a") as file:
        print(json.dumps(reading), file=file)


def collect(file: str, *arguments: str) -> list[dict[str, Any]]:
    """What the file's tests noted. They must all pass."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "readings")
        command = [*PYTEST, os.path.abspath(file), "--benchmark-quiet", *arguments]
        environment = ENVIRONMENT | {_VARIABLE: str(path)}
        done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
        if done.returncode or not path.exists():
            sys.exit(done.stdout + done.stderr)
        return list(map(json.loads, path.read_text().splitlines()))
