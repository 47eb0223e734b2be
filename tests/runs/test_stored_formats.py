"""What a release stored opens whole in every later one. Add archives; never rewrite one.

The one from a GPU lacks its .ncu-rep files, whose format is ncu's, and its card's UUID.
"""

import json
import subprocess
from pathlib import Path

import pytest

from pytest_kernopt.cli.main import main
from pytest_kernopt.core import files
from pytest_kernopt.profiling.preflight import Preflight
from pytest_kernopt.runs.history.records import Evaluation, Manifest
from pytest_kernopt.runs.history.web_log import WebLog

pytestmark = pytest.mark.no_worker

DATA = Path(__file__).parents[1] / "data"
RECORDS = {
    "run_manifest.json": Manifest,
    "benchmark_result.json": Evaluation,
    "preflight_check.json": Preflight,
    "web_searches.json": WebLog,
}


def unpack(project, name):
    subprocess.run(["tar", "-xf", DATA / f"{name}.tar.xz"], cwd=project.path, check=True)
    (run,) = project.runs()
    return run


def holds(new, old):
    """A later release may add keys."""
    if isinstance(old, dict):
        return all(holds(new[key], value) for key, value in old.items())
    if isinstance(old, list):
        return all(holds(*pair) for pair in zip(new, old, strict=True))
    return new == old


@pytest.mark.parametrize("name", ["format_1_cpu", "format_1_gpu"])
def test_every_stored_value_is_read(project, capsys, name):
    run = unpack(project, name)
    paths = list(run.glob("**/*.json"))
    assert len(paths) > 3
    for path in paths:
        record = files.read_record(path, RECORDS[path.name])
        assert holds(json.loads(files.record_text(record)), project.json(path)), path

    assert main(["memory", "--json"]) == 0
    listed = json.loads(capsys.readouterr().out)["entries"]
    (scope,) = project.json("optimize_runs/global_strategy_memory.json")["scopes"]
    assert holds(listed, scope["entries"])
    assert (main(["report"]), capsys.readouterr().err) == (0, "")


def test_a_stored_run_goes_on_with_its_memory(project):
    run = unpack(project, "format_1_cpu")
    project.write("knobs.py", "SECONDS = 0.007\nFACTOR = 2\n")
    result = project.run("--kernel=double.py", "--kernopt-tags=more_sleep", "--warmup=0")
    result.stdout.fnmatch_lines(
        ["note: it repeats a blocked strategy*", "iteration 4 *slower*against iteration 1"]
    )
    assert project.runs() == [run]
    assert project.manifest()["iterations"][4]["comparisons"][0]["why_stored"] is None
