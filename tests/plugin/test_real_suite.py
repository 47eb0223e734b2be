"""Beside the plugins and options that kernel repositories use, all at once."""

import os
import shutil
import subprocess
import sys
from importlib import metadata

import pytest

SUITE = """
    import os, pytest, torch
    from library import negate

    @pytest.mark.parametrize("size", [3, 4, 5])
    def test_function(kernopt, size):
        print(f"size {size}")
        candidate = torch.abs if size == 4 and not os.path.exists("mended") else negate
        kernopt.case(candidate, torch.neg, inputs=lambda: torch.rand(size)).benchmark()

    @pytest.mark.kernel("../kernels/double.py")
    def test_file(kernel): kernel.benchmark()
"""


def test_coverage_has_what_the_worker_ran_after_its_first_test(project):
    """coverage 7.16 takes a file for a duplicate by its first contents; 7.18 does not."""
    project.write("library.py", "def negate(x):\n    return -x")
    project.write(
        "test_two.py",
        """
        from library import negate
        def test_only_imports(kernopt): assert kernopt.device
        def test_calls(kernopt): assert negate(1) == -1
        """,
    )
    project.run("--cov=library").stdout.fnmatch_lines(["library.py * 100%"])


def test_random_order_coverage_timeouts_importlib_and_warnings_as_errors(project, monkeypatch):
    monkeypatch.setenv("PYTEST_ADDOPTS", "-p no:anyio")
    project.doubling("kernels").write("library.py", "def negate(x):\n    return -x")
    project.write(
        "pytest.ini", "[pytest]\npythonpath = .\ntimeout = 120\nkernopt_checks_off = state"
    )
    for folder in ("one", "two"):
        project.write(f"{folder}/test_same_name.py", SUITE)
    options = ("-W", "error", "--import-mode=importlib", "--cov=library", "--cov-fail-under=100")
    result = project.run(*options, "-s", "-k", "not rows16", "--benchmark-json=out.json")
    result.assert_outcomes(passed=8, failed=2, deselected=2)
    result.stdout.fnmatch_lines(["Using --randomly-seed=*", "*size 5", "library.py * 100%"])
    assert len({row["fullname"] for row in project.json("out.json")["benchmarks"]}) == 8

    project.write("mended", "")
    warns_of_xdist = metadata.version("pytest-benchmark") < "5.3"
    excuse = ["-W", "ignore:Benchmarks are automatically disabled"] * warns_of_xdist
    result = project.run(*options, *excuse, "--lf", "-x", "-n1")
    assert result.ret == 0
    result.assert_outcomes(passed=2)
    result.stdout.fnmatch_lines(["*kernopt: kernel tests on cpu*", "2 cases matched the reference"])


@pytest.mark.no_worker
def test_a_kernel_under_xdist_with_warnings_as_errors(project):
    project.doubling().run("--kernel=double.py", "-n1", "-W", "error").assert_outcomes(passed=3)


@pytest.mark.cold
def test_a_read_only_checkout(project):
    command = [sys.executable, "-m", "pytest", "--kernel=double.py", "--kernopt-baseline=git:HEAD"]
    if os.geteuid() == 0:
        if not shutil.which("setpriv"):
            pytest.skip("root can write anywhere, and there is no setpriv to take that away")
        command[:0] = ["setpriv", "--bounding-set=-dac_override", "--inh-caps=-dac_override"]
    project.doubling().sleeper("double.py", 0.004)
    project.commit()
    before = sorted(project.path.rglob("*"))
    subprocess.run(["chmod", "-R", "a-w", "."], check=True)
    try:
        options = ["--kernopt-max-regression=50%", "--benchmark-max-time=0.05"]
        result = subprocess.run([*command, *options], capture_output=True, text=True)
    finally:
        subprocess.run(["chmod", "-R", "u+w", "."], check=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "is read-only. To keep a run, name a --run-dir" in result.stdout
    assert "gate passed: 2 cases compared" in result.stdout
    assert sorted(project.path.rglob("*")) == before
