"""Checks, formats and results through the hooks. The examples are read from docs/extending.md."""

import re
from pathlib import Path

import pytest

pytestmark = pytest.mark.no_worker

PAGE = (Path(__file__).parents[2] / "docs/extending.md").read_text()
CHECK, FORMAT, RESULTS = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)
FAILURE = re.search(r"```text\n(.*?)```", PAGE, re.DOTALL)[1].splitlines()
TRANSPOSED = "def custom_kernel(data):\n    return (data + data).T.contiguous().T\n"
FORWARD_REFERENCE = """
    import torch

    def make_inputs(size, device):
        return torch.randn(size, device=device), torch.randn(size, device=device)

    def expected(x, y):
        return x + y
"""
QUICK = ("--kernopt-warmup=0", "--kernopt-repeat=5")


def forward_problem(project, folder):
    project.write(f"{folder}/conftest.py", FORMAT)
    project.write(f"{folder}/reference.py", FORWARD_REFERENCE)
    project.write(f"{folder}/task.yml", "tests: [{size: 5, seed: 1}]\nbenchmarks: [{size: 64}]")
    project.write(f"{folder}/mine.py", "def forward(x, y):\n    return y + x\n")
    project.write(f"{folder}/mine_wrong.py", "def forward(x, y):\n    return y - x\n")


@pytest.mark.parametrize("example", [CHECK, FORMAT], ids=["check", "format"])
def test_the_examples_are_short_and_import_nothing_private(example):
    assert len(example.splitlines()) < 30
    assert re.findall(r"pytest_kernopt\.|\._", example) == []


@pytest.mark.needs_worker
def test_the_check_fails_a_kernel_by_its_name_and_can_be_switched_off(project):
    project.doubling("kernels").write("kernels/conftest.py", CHECK)
    project.write("kernels/double.py", TRANSPOSED)
    arguments = "--kernel=kernels/double.py", "-k", "test_check"
    result = project.run(*arguments)
    result.assert_outcomes(failed=1)
    assert [line for line in FAILURE if line not in result.stdout.str()] == []
    result = project.run(*arguments, "--kernopt-checks-off=contiguous")
    result.assert_outcomes(passed=1)
    result.stdout.fnmatch_lines(["NOT CHECKED: switched off: contiguous"])
    result = project.run(*arguments, "--kernopt-checks-off=contigous")
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    result.stderr.fnmatch_lines(["*'contigous'*bounds*contiguous*ragged*"])


def test_what_a_check_can_say_and_where_it_applies(project):
    conftest = """
        from pytest_kernopt import Check

        class Positive(Check):
            name, default = "positive", False

            def after_call(self, call):
                assert call.expected.equal(call.args[0].abs())
                assert (call.output >= 0).all(), "an element is negative"

        class Broken(Check):
            name, default = "broken", False

            def after_call(self, call):
                return 1 / 0

        class OnGpu(Check):
            name, default = "on-gpu", False

            def why_unavailable(self, device):
                return None if device.kind == "cuda" else "it needs a GPU"

            def after_call(self, call):
                self.fail("it ran")

        def pytest_kernopt_checks(config):
            return [Positive, Broken, OnGpu]
    """
    common = """
        import pytest, torch
        from pytest_kernopt import SetupError, WrongResult

        def check(kernopt, candidate, **options):
            kernopt.case(candidate, torch.abs, inputs=lambda: torch.randn(64)).check(**options)
    """
    inside = """
        def test_it(kernopt):
            check(kernopt, torch.abs, on="positive,on-gpu")
            with pytest.raises(WrongResult, match="the positive check: an element is negative"):
                check(kernopt, torch.clone, on="positive")
            with pytest.raises(WrongResult, match="is wrong"):
                check(kernopt, torch.clone)
            with pytest.raises(WrongResult, match="the outputs check"):
                check(kernopt, lambda x: None, on="positive")
            with pytest.raises(SetupError, match="the broken check.*ZeroDivisionError"):
                check(kernopt, torch.abs, on="broken")
            with pytest.raises(WrongResult, match="is wrong"):
                check(kernopt, torch.clone, on="broken")
    """
    outside = """
        def test_it(kernopt):
            with pytest.raises(SetupError, match="no check named 'positive'"):
                check(kernopt, torch.abs, on="positive")
    """
    project.write("ours/conftest.py", conftest)
    project.write("ours/test_inside.py", common + inside)
    project.write("theirs/test_outside.py", common + outside)
    result = project.run()
    result.assert_outcomes(passed=2)
    result.stdout.fnmatch_lines(["NOT CHECKED: on-gpu, as it needs a GPU*"])


def test_what_a_hook_must_not_return(project):
    faults = {
        "[Check()]": "classes that derive from pytest_kernopt.Check",
        "[Check]": "Check has no name",
        "[type('Mine', (Check,), {'name': 'bounds'})]": "two checks are named 'bounds'",
        "[type('Mine', (Check,), {'name': 'a,b'})]": "a check is named 'a,b'",
    }
    for number, returned in enumerate(faults):
        hook = f"from pytest_kernopt import Check\ndef pytest_kernopt_checks(): return {returned}"
        project.write(f"case{number}/conftest.py", hook)
        project.write(f"case{number}/test_{number}.py", "def test_it(kernopt): pass")
    result = project.run()
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    result.stdout.fnmatch_lines([f"*{words}*" for words in faults.values()])


@pytest.mark.needs_worker
def test_the_format_is_checked_timed_and_ranked(project):
    forward_problem(project, "kernels")
    result = project.run("--kernel=kernels/mine*.py", *QUICK)
    result.assert_outcomes(passed=2, failed=2)
    result.stdout.fnmatch_lines(["*mine_wrong.py on size5 is wrong*", "mine.py * 1 *"])


def test_the_format_makes_an_iteration_and_the_command_knows_it(project):
    forward_problem(project, ".")
    assert project.run("--kernel=mine.py", *QUICK).ret == 0
    assert project.manifest()["iterations"][0]["strategy"]["outcome"] == "positive"
    assert project.kernopt("doctor", "mine.py").ret == 0
    (project.path / "conftest.py").unlink()
    result = project.run("--kernel=mine.py")
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    result.stderr.fnmatch_lines(["*mine.py fits no format*Found: forward*"])


@pytest.mark.needs_worker
def test_each_result_reaches_the_hook_once_under_xdist(project):
    project.doubling().write("conftest.py", RESULTS)
    project.run("--kernel=double.py", "-n2", *QUICK).assert_outcomes(passed=3)
    rows = [line.rsplit(",", 1) for line in (project.path / "times.csv").read_text().splitlines()]
    stored = project.json(project.runs()[0] / "iter_v0/benchmark_result.json")["tests"][1:]
    medians = [sorted(test["cases"][0]["timing"]["samples_us"])[2] for test in stored]
    assert [(name, float(time)) for name, time in rows] == [
        (test["name"], median) for test, median in zip(stored, medians, strict=True)
    ]
