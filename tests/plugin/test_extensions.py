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

        class Answers(Check):
            name, default = "answers", False

            def after_call(self, call):
                return (call.output < 0).all()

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
            return [Positive, Answers, Broken, OnGpu]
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
            with pytest.raises(WrongResult, match="the answers check.*False"):
                check(kernopt, torch.abs, on="answers")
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


def test_mistakes_in_an_extension_are_named_and_are_not_the_kernels(project):
    check, format = "def after_call(self, call): pass", "def load(self, request): pass"
    names = "candidate_names = reference_names"
    mistakes = [
        ("Check", ["name = 'a'", check], "[Mine()]", "derive from pytest_kernopt.Check"),
        ("Check", [check], "[Mine]", "Mine has no name"),
        ("Check", ["name = 'bounds'", check], "[Mine]", "two checks are named 'bounds'"),
        ("Check", ["name = 'a,b'", check], "[Mine]", "a check is named 'a,b'"),
        ("Check", ["name = 'a'", "def afterCall(self): pass"], "[Mine]", "must define after_call"),
        ("Check", ["name = 'a'", f"async {check}"], "[Mine]", "plain method"),
        ("Check", ["name = 'a'", check, "order = 'C'"], "[Mine]", "Mine.order"),
        ("Check", ["name = 'a'", check], "[Mien]", "pytest_kernopt_checks failed*Mien"),
        ("Format", ["name = 'a'", format, f"{names} = 'f'"], "[Mine]", "each a tuple"),
        ("Format", ["name = 'a'", format], "[Mine]", "each a tuple"),
        ("Format", ["name = 'a'", format, "dimensions = ()"], "[Mine]", "Mine.dimensions"),
        (
            "Format",
            ["name = 'a'", "def load(self, request): request.typo", f"{names} = ('f',)"],
            "[Mine]",
            "the format a failed*not judged*typo",
        ),
    ]
    test = "import pytest\n@pytest.mark.kernel('double.py')\ndef test_it(kernel): kernel()"
    for number, (base, body, returned, _) in enumerate(mistakes):
        lines = [f"from pytest_kernopt import {base}", f"class Mine({base}):"]
        lines += [f"    {line}" for line in body]
        lines.append(f"def pytest_kernopt_{base.lower()}s(): return {returned}")
        folder = f"case{number:02}"
        project.write(f"{folder}/conftest.py", "\n".join(lines))
        if base == "Check":
            project.doubling(folder)
        else:
            project.write(f"{folder}/double.py", "def f(): pass")
            project.write(f"{folder}/reference.py", "def f(): pass")
        project.write(f"{folder}/test_{number}.py", test)
    result = project.run()
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    result.stdout.fnmatch_lines([f"*{mistake[-1]}*" for mistake in mistakes])


def test_the_check_of_any_ranked_kernel_holds_for_all_even_through_a_star_import(project):
    project.doubling("problem").write("ours.py", CHECK)
    project.write("second/conftest.py", "from ours import *")
    project.write("second/transposed.py", TRANSPOSED)
    kernels = "--kernel=problem/double.py", "--kernel=second/transposed.py"
    result = project.run(*kernels, "--ref=problem", "-k", "test_check")
    result.assert_outcomes(passed=1, failed=1)
    result.stdout.fnmatch_lines(["transposed.py * fails the contiguous check*"])


def test_an_error_in_the_result_hook_loses_no_file(project):
    project.doubling().write("conftest.py", "def pytest_kernopt_result(result): result.median_us")
    result = project.run(
        "--kernel=double.py", "--junitxml=out.xml", "--benchmark-json=b.json", *QUICK
    )
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    result.stderr.fnmatch_lines(["*not benchmarked*result.timed*"])
    assert (project.failures(), len(project.json("b.json")["benchmarks"])) == ({}, 2)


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
