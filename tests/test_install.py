"""A wheel and a git URL, each installed outside the checkout, run the main job."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.cold

ROOT = Path(__file__).parents[1]
PACKAGED = ("setup.cfg", "pyproject.toml", "README.md", "LICENSE")


def call(*command, cwd=None):
    subprocess.run(list(map(str, command)), cwd=cwd, check=True)


@pytest.mark.install
@pytest.mark.parametrize("route", ["wheel", "git"])
def test_an_installed_copy_runs_the_sum_example(project, tmp_path, monkeypatch, route):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT / "pytest_kernopt", source / "pytest_kernopt")
    for name in PACKAGED:
        shutil.copy(ROOT / name, source)
    if route == "wheel":
        call(sys.executable, "-m", "build", source)
        (requirement,) = source.glob("dist/*.whl")
    else:
        author = ("-c", "user.name=test", "-c", "user.email=test@example.invalid")
        for command in (["init", "-q"], ["add", "."], [*author, "commit", "-qm", "Add all"]):
            call("git", *command, cwd=source)
        requirement = f"git+{source.as_uri()}"
    call(sys.executable, "-m", "pip", "install", "--no-deps", "--target", site, requirement)
    assert (site / "pytest_kernopt/py.typed").exists()
    assert (site / "pytest_kernopt/backends/nvidia/helper_kernels.ptx").exists()

    monkeypatch.setenv("PYTHONPATH", str(site))
    project.example("sum").write(
        "conftest.py",
        f"import pytest_kernopt\nassert pytest_kernopt.__file__.startswith({str(site)!r})",
    )
    project.run("--kernel=sum.py", "-k", "size1023").assert_outcomes(passed=1)
    assert project.manifest()["iterations"][0]["kernel_path"] == "iter_v0/sum_v0.py"
    report = ROOT / "tests/data/planted_triton.csv"
    project.kernopt("analyze", report).stdout.fnmatch_lines(["*try ?num_warps?*"])
    project.kernopt("docs", "cutlass/stream_k").stdout.fnmatch_lines(["## Risks"])
    project.kernopt("skills").stdout.fnmatch_lines(["wrote */kernel-benchmark/SKILL.md"])
    assert (site / "pytest_kernopt/runs/report.html").exists()
