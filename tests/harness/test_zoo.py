"""Each faulty specimen in zoo/ fails for its own reason, and each honest one passes."""

import fnmatch
import re
import shutil
from pathlib import Path

import pytest

ZOO = Path(__file__).parents[1] / "zoo"
KINDS = sorted(path.stem.removeprefix("zoo_") for path in ZOO.glob("zoo_*.py"))
ALARMS = ("WEAK CHECK", "TOO FAST", "NOT CHECKED", "FRAGILE")
# What each session found, by its kind and whether it had a GPU.
_sessions = {}


def surprise(specimen, on_gpu):
    outcome, said, remarks = specimen["outcome"], specimen["said"], specimen["remarks"]
    if specimen["needs_gpu"] and not on_gpu:
        is_as_expected = outcome == "skipped"
    elif specimen["faulty"]:
        check, words = specimen["faulty"]
        verdict = f"fails the {check} check" if check else "is wrong"
        is_as_expected = outcome == "failed" and fnmatch.fnmatchcase(
            said, f"* {verdict}: *{words}*"
        )
    elif words := specimen["remarked"]:
        is_as_expected = outcome == "passed" and fnmatch.filter(remarks, f"{words}*")
    else:
        is_as_expected = outcome == "passed" and not any(r.startswith(ALARMS) for r in remarks)
    return None if is_as_expected else f"{outcome}: {said} {remarks}"


def specimens(kinds, is_grouped):
    """One for each test function. Those of a kind share a session, so they share an xdist node."""
    return [
        pytest.param(kind, name, marks=[pytest.mark.xdist_group(kind)] if is_grouped else [])
        for kind in kinds
        for name in re.findall(r"^def (test_\w+)", (ZOO / f"zoo_{kind}.py").read_text(), re.M)
    ]


def assert_as_expected(project, kind, function, on_gpu):
    if (kind, on_gpu) not in _sessions:
        _sessions[kind, on_gpu] = {}  # If the session breaks, it is not run for each specimen.
        shutil.copytree(ZOO, project.path, dirs_exist_ok=True)
        project.write("conftest.py", "from keeper import *")
        options = ["--zoo-on-gpu"] if on_gpu else []
        project.run(f"zoo_{kind}.py", "--kernopt-repeat=100", *options)
        _sessions[kind, on_gpu] = project.json("specimens.json")
    own = {
        name: surprise(specimen, on_gpu)
        for name, specimen in _sessions[kind, on_gpu].items()
        if re.search(rf"::{function}\b", name)
    }
    assert own, "the zoo's session did not run it"
    assert not any(own.values()), "\n\n".join(f"{n} {what}" for n, what in own.items() if what)


@pytest.mark.no_worker
@pytest.mark.parametrize(("kind", "function"), specimens(sorted({*KINDS} - {"cuda"}), True))
def test_on_the_cpu(project, kind, function):
    assert_as_expected(project, kind, function, on_gpu=False)


@pytest.mark.gpu
@pytest.mark.needs_nvcc
@pytest.mark.parametrize(("kind", "function"), specimens(KINDS, False))
def test_on_the_gpu(project, kind, function):
    assert_as_expected(project, kind, function, on_gpu=True)


@pytest.mark.needs_nvcc
@pytest.mark.no_worker
def test_the_cuda_specimens_compile(project):
    shutil.copytree(ZOO, project.path, dirs_exist_ok=True)
    project.write("conftest.py", "from keeper import *")
    result = project.run("zoo_cuda.py", "--zoo-on-gpu", "-k", "plain or sound")
    result.assert_outcomes(skipped=2)
    result.stdout.fnmatch_lines(["NOT RUN: *double.cu compiles*", "NOT RUN: *softmax.cu compiles*"])
