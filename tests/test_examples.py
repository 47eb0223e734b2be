"""Every version in examples/, in Triton's interpreter and on the GPU."""

from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[1] / "examples"
VERSIONS = [
    pytest.param(path.parent.name, path.name, id=path.stem)
    for path in sorted(EXAMPLES.glob("*/*.py"))
    if "def custom_kernel" in path.read_text()
]
WRONG = "sum_autotuned_atomic.py"
TEST_SHAPES = {"sum": 5, "conv2d": 3}


@pytest.mark.parametrize(("example", "version"), VERSIONS)
def test_in_the_interpreter(project, example, version):
    result = project.example(example).run(f"--kernel={version}")
    outcome = "failed" if version == WRONG else "passed"
    result.assert_outcomes(**{outcome: TEST_SHAPES[example]}, skipped=6 if example == "sum" else 4)
    result.stdout.fnmatch_lines(["NOT RUN ON A GPU*", "NOT RUN: * benchmark shapes*", "NOT TIMED*"])
    manifest = project.manifest()
    expected = "rejected" if version == WRONG else "inconclusive"
    assert manifest["iterations"][0]["strategy"]["outcome"] == expected
    assert manifest["best_iteration"] is None


@pytest.mark.gpu
@pytest.mark.parametrize(("example", "version"), VERSIONS)
def test_on_the_gpu(project, example, version):
    smallest_benchmark = "size1638400 or size128-kernelsize8"
    result = project.example(example).run(
        f"--kernel={version}", "-k", f"test_correct or {smallest_benchmark}"
    )
    outcome = "failed" if version == WRONG else "passed"
    result.assert_outcomes(**{outcome: TEST_SHAPES[example] + 1})
    expected = "rejected" if version == WRONG else "positive"
    assert project.manifest()["iterations"][0]["strategy"]["outcome"] == expected


def test_an_interpreted_function_is_never_timed(project):
    project.example("sum").write(
        "test_function.py",
        """
        import torch

        def imports_late(values):
            from sum_two_pass import custom_kernel
            return custom_kernel((values, torch.zeros(())))

        def test_function(kernopt):
            case = kernopt.case(imports_late, torch.sum, inputs=lambda: torch.rand(100))
            assert not case.benchmark().timed
        """,
    )
    project.run("test_function.py").assert_outcomes(passed=1)


def test_an_interpreted_reference_gives_no_speedup(project):
    project.example("sum")
    with (project.path / "reference.py").open("a") as file:
        file.write("from sum import custom_kernel as ref_kernel")
    project.write("plain.py", "def custom_kernel(data): return data[0].sum()")
    project.write(
        "test_sum.py",
        """
        import pytest
        @pytest.mark.shapes(size=100)
        def test_small(kernel): assert kernel.benchmark().speedup > 1
        @pytest.mark.shapes("benchmarks")
        def test_large(kernel): kernel.check()
        """,
    )
    result = project.run("--kernel=plain.py", "-k", "small or 1638400")
    result.assert_outcomes(skipped=2)
    result.stdout.fnmatch_lines(["NOT RUN: 1 benchmark shape*", "*runs in Triton's interpreter"])
