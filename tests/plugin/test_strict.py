"""`--kernopt-strict`, and the messages for bad arguments."""

import resource

import pytest

pytestmark = pytest.mark.no_worker

GAPS = """
    import torch

    def case(kernopt, reference=torch.exp, inputs=lambda: torch.randn(64), **tolerance):
        return kernopt.case(torch.exp, reference, inputs=inputs, **tolerance)

    def test_whole(kernopt): case(kernopt).check()
    def test_weak(kernopt): case(kernopt, atol=100).check()
    def test_no_reference(kernopt): case(kernopt, None).check()
    def test_off(kernopt): case(kernopt).check(off="threads")
    def test_nothing(kernopt):
        kernopt.case(lambda x: None, lambda x: None, inputs=lambda: torch.rand(2)).check()
    def test_one_input(kernopt):
        kernopt.case(torch.neg, torch.neg, inputs=lambda: torch.arange(64)).check()
"""


def test_every_gap_fails_its_own_test(project):
    project.write("test_gaps.py", GAPS)
    project.run().assert_outcomes(passed=6)
    project.write("pytest.ini", "[pytest]\nkernopt_strict = true")
    assert project.run("--junitxml=out.xml").ret == pytest.ExitCode.TESTS_FAILED
    gaps = {name: text.splitlines()[1] for name, text in project.failures().items()}
    assert gaps.keys() == {
        "test_weak",
        "test_no_reference",
        "test_off",
        "test_one_input",
        "test_nothing",
    }
    assert gaps["test_weak"].startswith("WEAK CHECK")
    assert "no reference" in gaps["test_no_reference"]
    assert "threads" in gaps["test_off"]
    assert gaps["test_one_input"].startswith("NOT CHECKED: state")


@pytest.mark.needs_worker
def test_the_kernel_is_not_blamed_in_its_run_and_a_passed_over_file_fails_too(project):
    project.doubling().write("double_notes.py", "")
    result = project.run_steadily("--kernel=double*.py", "--kernopt-strict", "--atol=100")
    result.assert_outcomes(failed=4)
    result.stdout.fnmatch_lines(["pytest *--kernopt-strict*", "FAILED kernopt::strict*"])
    assert project.manifest()["iterations"][0]["strategy"]["outcome"] == "positive"


def test_bad_arguments_get_a_message_of_ours(project):
    tests = """
        import numpy, pytest, torch
        from pytest_kernopt import SetupError

        @pytest.mark.parametrize(("name", "value"), [
            ("atol", -1), ("rtol", float("nan")), ("atol", "1e-3"), ("on", None), ("off", 3),
            ("in_place", -3), ("in_place", 1), ("in_place", None), ("in_place", True),
            ("in_place", 0.0), ("in_place", torch.ones(2)), ("in_place", numpy.ones(2)),
            ("dont_care", "x"), ("dont_care", 99), ("dont_care", object()),
        ], ids=lambda value: type(value).__name__)
        def test_check(kernopt, name, value):
            case = kernopt.case(torch.exp, torch.exp, inputs=lambda: torch.randn(4))
            with pytest.raises(SetupError, match=name):
                case.check(**{name: value})

        def test_a_region_of_none_masks_nothing(kernopt):
            case = kernopt.case(torch.sin, torch.exp, inputs=lambda: torch.randn(4), name=128)
            with pytest.raises(AssertionError, match="128 is wrong"):
                case.check(dont_care=lambda x: None)

        def test_case(kernopt):
            with pytest.raises(SetupError, match="atol"):
                kernopt.case(torch.exp, torch.exp, inputs=torch.rand, atol=-1)
            with pytest.raises(SetupError, match="functions"):
                kernopt.case(torch.ones(1), torch.exp, inputs=torch.rand)
    """
    project.write("test_arguments.py", tests)
    project.run().assert_outcomes(passed=17)


@pytest.mark.parametrize(
    "line", ["kernopt_timer = sundial", "kernopt_repeat = 0", "kernopt_strict = maybe"]
)
def test_an_ini_key_is_held_to_its_options_type(project, line):
    project.doubling().write("pytest.ini", f"[pytest]\n{line}")
    result = project.run("--kernel=double.py")
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    key, _, value = line.split()
    result.stderr.fnmatch_lines([f"*{key}*pytest.ini*{value}*"])


@pytest.mark.needs_worker
@pytest.mark.skipif(resource.getrlimit(resource.RLIMIT_NOFILE)[1] < 2048, reason="too few files")
def test_the_controller_works_with_many_files_open(project):
    conftest = """
        import os, resource
        resource.setrlimit(resource.RLIMIT_NOFILE, (2048, 2048))
        FILES = [os.open(os.devnull, os.O_RDONLY) for _ in range(1100)]
    """
    project.doubling().write("conftest.py", conftest)
    project.run("--kernel=double.py", "-k", "test_check").assert_outcomes(passed=1)
