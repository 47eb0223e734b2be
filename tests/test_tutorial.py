"""The three versions in docs/tutorial.md get the verdicts that the page shows."""

import re
import shlex
from pathlib import Path

import pytest

PAGE = (Path(__file__).parents[1] / "docs/tutorial.md").read_text()


def blocks(language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGE, re.DOTALL | re.MULTILINE)


def follow(project, left_out=None):
    """Yield the result of each of the page's commands."""
    reference, wrong, fast = blocks("python")
    before, after = (line[1:] for line in blocks("diff")[0].splitlines())
    project.write("reference.py", reference)
    project.write("task.yml", blocks("yaml")[0])
    versions = wrong, wrong.replace(before, after), fast
    for source, console in zip(versions, blocks("console"), strict=True):
        project.write("norm.py", source)
        arguments = shlex.split(console.splitlines()[0])[2:]
        yield project.run(*(word for word in arguments if word != left_out))


@pytest.mark.no_worker
def test_with_no_gpu(project):
    wrong, right, fast = follow(project, left_out="--ncu")
    wrong.assert_outcomes(failed=1, passed=1, skipped=1)
    wrong.stdout.fnmatch_lines(["*columns100 fails the bounds check*"])
    right.assert_outcomes(passed=2, skipped=1)
    fast.assert_outcomes(passed=2, skipped=1)


@pytest.mark.gpu
@pytest.mark.needs_ncu
def test_on_a_gpu(project):
    wrong, right, fast = follow(project)
    wrong.stdout.fnmatch_lines(["*columns100 fails the bounds check*"])
    assert (right.ret, fast.ret) == (0, 0)
    reasons = [iteration["strategy"]["reason"] for iteration in project.manifest()["iterations"]]
    assert reasons == ["wrong_result", "baseline", "faster"]
