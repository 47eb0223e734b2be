"""Each faulty specimen in zoo/ fails for its own reason, and each honest one passes."""

import fnmatch
import shutil
from pathlib import Path

import pytest

ZOO = Path(__file__).parent / "zoo"
KINDS = sorted(path.stem.removeprefix("zoo_") for path in ZOO.glob("zoo_*.py"))
ALARMS = ("WEAK CHECK", "TOO FAST", "NOT CHECKED")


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


def visit(project, kind, on_gpu):
    shutil.copytree(ZOO, project.path, dirs_exist_ok=True)
    project.write("conftest.py", "from keeper import *")
    project.run(f"zoo_{kind}.py", "--kernopt-repeat=100", *["--zoo-on-gpu"] * on_gpu)
    specimens = project.json("specimens.json")
    assert len(specimens) > 10
    surprises = [
        f"{name} {what}" for name, each in specimens.items() if (what := surprise(each, on_gpu))
    ]
    assert not surprises, "\n\n".join(surprises)


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind != "cuda"])
@pytest.mark.no_worker
def test_on_the_cpu(project, kind):
    visit(project, kind, on_gpu=False)


@pytest.mark.gpu
@pytest.mark.needs_nvcc
@pytest.mark.parametrize("kind", KINDS)
def test_on_the_gpu(project, kind):
    visit(project, kind, on_gpu=True)


@pytest.mark.needs_nvcc
@pytest.mark.no_worker
def test_the_cuda_specimens_compile(project):
    shutil.copytree(ZOO, project.path, dirs_exist_ok=True)
    project.write("conftest.py", "from keeper import *")
    result = project.run("zoo_cuda.py", "--zoo-on-gpu", "-k", "plain or sound")
    result.assert_outcomes(skipped=2)
    result.stdout.fnmatch_lines(["NOT RUN: *double.cu compiles*", "NOT RUN: *softmax.cu compiles*"])
