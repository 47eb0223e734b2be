"""`--kernel` with several files."""

import functools

import pytest

from pytest_kernopt.core.errors import SetupError
from pytest_kernopt.plugin import kernel_files
from pytest_kernopt.plugin.kernel_files import gather_kernels
from pytest_kernopt.problems.format import fits_a_format
from pytest_kernopt.problems.formats import built_in_formats

FITS = functools.partial(fits_a_format, [format() for format in built_in_formats()])
TEST_FILES = ["test_*.py"]


def test_they_are_ranked_with_ties_and_without_the_wrong_one(project):
    project.doubling("p").sleeper("p/double.py", 0.015)
    project.sleeper("p/quick.py", 0.004)
    project.sleeper("p/quick-too.py", 0.004)
    project.sleeper("p/wrong.py", 0, factor=3)
    project.write("p/helper.py", "BLOCK = 1")
    project.write("pytest.ini", "[pytest]\nkernopt_checks_off = all")
    result = project.run("--kernel=p/*.py", "--benchmark-json=out.json")
    result.assert_outcomes(passed=9, failed=3)
    result.stdout.fnmatch_lines(
        [
            "pytest --kernel=p/wrong.py --kernopt-no-record 'p/*::test_check?rows3-columns5?'",
            "*kernopt: 4 kernels on cpu*",
            "NOT CHECKED: p/helper.py fits no format",
            "kernel * rank  geometric mean * time over the first's",
            "quick*.py * 1= *",
            "quick*.py * 1= *",
            "double.py * 3 * ms * ?.???x (*)",
            "timed in turns; *",
            "NOT RANKED: wrong.py: wrong result in task.yml::test_check?rows3-columns5?",
        ]
    )
    assert project.json("out.json")["benchmarks"][0]["params"]["kernel"] == "double.py"
    assert not (project.path / "p/optimize_runs").exists()

    result = project.run_steadily("--kernel", "p/double.py", "p/quick.py", "p/reference.py", "-n1")
    result.stdout.fnmatch_lines(["quick.py * 1 *", "double.py * 2 *", "timed one after another*"])


def test_every_way_to_name_them(project):
    project.doubling()
    for name in ("b.py", "c,[d].py", "test_b.py", "optimize_runs/run_1/iter_v0/b_v0.py"):
        project.sleeper(name, 0)

    def named(*values):
        return [
            path.name for path in kernel_files.named_by(values, project.path, TEST_FILES, FITS)[0]
        ]

    assert named("double.py", "b.py", "./b.py") == named("double.py, b.py") == ["double.py", "b.py"]
    assert named("c,[d].py") == ["c,[d].py"]
    assert named("**/*.py") == ["b.py", "c,[d].py", "double.py"]
    assert named("optimize_runs/*/*/*.py") == ["b_v0.py"]
    for value, said in (
        ("x*.py", "matches no file"),
        ("ref*", "none of them a kernel"),
        (",", "no file"),
    ):
        with pytest.raises(SetupError, match=said):
            named(value)
    with pytest.raises(SetupError, match="the limit is 100"):
        named(*(f"{number}.py" for number in range(101)))

    shells = ["--kernopt-kernel", "b.py", "double.py", "reference.py", "test_b.py", "-x"]
    assert gather_kernels(shells, TEST_FILES, FITS) == [
        "--kernopt-kernel=b.py",
        "--kernopt-kernel=double.py",
        "test_b.py",
        "-x",
    ]
    for one in (
        ["--kernopt-kernel", "b.py", "test_b.py"],
        ["--kernopt-kernel=b.py", "reference.py"],
    ):
        assert gather_kernels(one, TEST_FILES, FITS) == one


def test_what_cannot_be_ranked_together_is_refused(project):
    first, second = (project.doubling(name).path / name / "double.py" for name in "ab")
    with pytest.raises(SetupError, match="different problems"):
        kernel_files.check_together([first, second], None)
    kernel_files.check_together([first, second], first.parent)
    assert list(kernel_files.labelled([first, second])) == ["a/double.py", "b/double.py"]
    for path in (first, second):
        path.write_text(f"from torch.library import custom_op\n{path.read_text()}")
    with pytest.raises(SetupError, match="both register torch operators"):
        kernel_files.check_together([first, second], first.parent)


@pytest.mark.no_worker
def test_each_keeps_its_own_autotuners_choice(project):
    project.doubling().write("task.yml", "tests: [{rows: 1, columns: 4, seed: 1}]")
    for block in (4, 8):
        project.write(
            f"block{block}.py",
            f"""
            import torch, triton, triton.language as tl

            @triton.autotune([triton.Config(dict(BLOCK={block}))] * 2, key=[])
            @triton.jit
            def twice(x, y, BLOCK: tl.constexpr):
                at = tl.arange(0, BLOCK)
                tl.store(y + at, 2 * tl.load(x + at, at < 4), at < 4)

            def custom_kernel(data):
                twice[(1,)](data, result := torch.empty_like(data))
                return result
            """,
        )
    project.write(
        "test_choice.py",
        """
        import pytest
        from pytest_kernopt.harness.case import records_of

        @pytest.mark.parametrize("turn", range(2))
        def test_choice(kernel, request, turn):
            kernel.check(off="state")
            (choice,) = records_of(kernel)[0].autotune_choices.values()
            assert f"block{choice.removeprefix('BLOCK: ')[0]}.py" in request.node.name
        """,
    )
    project.run("--kernel=block*.py").assert_outcomes(passed=4)
