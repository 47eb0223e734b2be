"""Every version in examples/, in Triton's interpreter and on the GPU."""

from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[1] / "examples"
VERSIONS = [
    pytest.param(path.parent.name, path.name, id=path.stem)
    for path in sorted(EXAMPLES.glob("*/*.py"))
    if "def custom_kernel" in path.read_text()
]
# With the number of their shapes.
IN_PLACE = [
    pytest.param("gemm", "gemm.cu", 5, marks=pytest.mark.needs_nvcc),
    pytest.param("gemm", "gemm_cutlass.cu", 5, marks=pytest.mark.needs_cutlass),
    pytest.param("gemm", "gemm_triton.py", 5),
    pytest.param("softmax", "softmax.cu", 6, marks=pytest.mark.needs_cutlass),
]
WRONG = {"sum_autotuned_atomic.py": "state", "conv_unmasked.py": "bounds"}
TEST_SHAPES = {"sum": 5, "conv2d": 3}


@pytest.mark.parametrize(("example", "version"), VERSIONS)
def test_in_the_interpreter(project, example, version):
    # The largest shape takes the interpreter up to a minute, so the earlier versions go without.
    is_earlier = version.startswith("conv_")
    options = ["-k", "not size131"] * is_earlier
    result = project.example(example).run(f"--kernel={version}", *options)
    outcome = "failed" if version in WRONG else "passed"
    counts = {outcome: TEST_SHAPES[example] - is_earlier, "skipped": 6 if example == "sum" else 4}
    result.assert_outcomes(**counts)
    result.stdout.fnmatch_lines(
        ["NOT RUN ON A GPU*", "NOT RUN: * a benchmark shape*", "NOT TIMED*"]
    )
    manifest = project.manifest()
    assert version not in WRONG or f"fails the {WRONG[version]} check" in result.stdout.str()
    expected = "rejected" if version in WRONG else "inconclusive"
    assert manifest["iterations"][0]["strategy"]["outcome"] == expected
    assert manifest["best_iteration"] is None


@pytest.mark.gpu
@pytest.mark.parametrize(("example", "version"), VERSIONS)
def test_on_the_gpu(project, example, version):
    smallest_benchmark = "size1638400 or size128-kernelsize8"
    result = project.example(example).run(
        f"--kernel={version}", "-k", f"test_correct or {smallest_benchmark}"
    )
    outcome = "failed" if version in WRONG else "passed"
    result.assert_outcomes(**{outcome: TEST_SHAPES[example] + 1})
    assert version not in WRONG or f"fails the {WRONG[version]} check" in result.stdout.str()
    expected = "rejected" if version in WRONG else "positive"
    assert project.manifest()["iterations"][0]["strategy"]["outcome"] == expected


@pytest.mark.parametrize(("example", "version", "shapes"), IN_PLACE)
def test_in_place_versions_with_no_gpu(project, example, version, shapes):
    result = project.example(example).run(f"--kernel={version}")
    if version.endswith(".cu"):
        result.assert_outcomes(skipped=shapes)
        result.stdout.fnmatch_lines(["built for sm_90a*", "NOT RUN: *compiles for sm_90a, but*"])
        result.stdout.no_fnmatch_line("  _Z*")
    else:
        result.assert_outcomes(passed=3, skipped=2)
    stored = project.json(project.runs()[0] / "iter_v0/benchmark_result.json")
    assert stored["backend"] == {"gemm.cu": "cuda", "gemm_triton.py": "triton"}.get(
        version, "cutlass"
    )
    assert project.manifest()["iterations"][0]["strategy"]["outcome"] == "inconclusive"


@pytest.mark.gpu
@pytest.mark.parametrize(("example", "version", "shapes"), IN_PLACE)
def test_in_place_versions_on_the_gpu(project, example, version, shapes):
    project.example(example).run(f"--kernel={version}").assert_outcomes(passed=shapes)
    assert project.manifest()["best_iteration"] == 0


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
    result.stdout.fnmatch_lines(
        ["NOT RUN: 1 test: a benchmark shape*", "*runs in Triton's interpreter"]
    )
