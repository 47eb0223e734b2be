"""Every version in examples/, in Triton's interpreter and on the GPU."""

import json
import re
from pathlib import Path

import pytest

pytestmark = pytest.mark.no_worker

EXAMPLES = Path(__file__).parents[1] / "examples"
WRONG = {"sum_autotuned_atomic.py": "state", "conv_unmasked.py": "bounds"}
GEMMS = [
    pytest.param("gemm.cu", "cuda", marks=pytest.mark.needs_nvcc),
    pytest.param("gemm_cutlass.cu", "cutlass", marks=pytest.mark.needs_cutlass),
    pytest.param("gemm_triton.py", "triton"),
]


def replayed(project, example, *options):
    """The versions' names, and the result of the command in the example's README."""
    project.example(example)
    (command,) = re.findall("^kernopt replay .*", (project.path / "README.md").read_text(), re.M)
    arguments = command.split()[1:]
    versions = [each.partition(":")[0] for each in arguments[1:] if each[0] != "-"]
    assert sorted(versions) == sorted(
        path.name for path in (EXAMPLES / example).glob(f"{example.removesuffix('2d')}*")
    )
    done = project.kernopt(*arguments, "--json", *options)
    assert done.ret == 0
    for version in WRONG.keys() & versions:
        done.stderr.fnmatch_lines([f"  {version} on * fails the {WRONG[version]} check*"])
    return versions, json.loads(done.stdout.str())


@pytest.mark.parametrize(
    ("example", "options"),
    [
        ("sum", ()),
        ("rmsnorm", ("--kernopt-checks-off=state,values",)),
        # conv.py has over 600 programs even here, which take the interpreter seconds a call.
        ("conv2d", ("-k", "size13-", "--kernopt-checks-off=state,timed,poison,values,decoys")),
        pytest.param("softmax", ("-k", "rows3"), marks=pytest.mark.needs_cutlass),
    ],
)
def test_the_versions_with_no_gpu(project, example, options):
    versions, result = replayed(project, example, *options)
    assert [each["outcome"] for each in result["iterations"]] == [
        "rejected" if version in WRONG else "inconclusive" for version in versions
    ]
    assert result["best_iteration"] is None
    shapes_run = {"sum": 5, "conv2d": 1, "softmax": 0, "rmsnorm": 2}[example]
    for number, version in enumerate(versions):
        tests = project.json(f"{result['run_dir']}/iter_v{number}/benchmark_result.json")["tests"]
        ran = [each["status"] for each in tests if each["status"] != "skipped"]
        assert ran == ["failed" if version in WRONG else "passed"] * shapes_run


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("example", "options"),
    [
        pytest.param("sum", ("--ncu",), marks=pytest.mark.needs_ncu),
        ("rmsnorm", ()),
        ("conv2d", ("-k", "not size256", "--benchmark-max-time=0.3")),
        pytest.param("softmax", (), marks=pytest.mark.needs_cutlass),
    ],
)
def test_each_version_beats_the_one_before(project, example, options):
    versions, result = replayed(project, example, "-x", *options)
    summary = (project.runs()[0] / "final_summary.md").read_text()
    print(summary)
    assert [each["reason"] for each in result["iterations"]][1:] == [
        "wrong_result" if version in WRONG else "faster" for version in versions[1:]
    ]
    iterations, best = project.manifest()["iterations"], len(versions) - 1
    assert all(c["why_stored"] is None for each in iterations for c in each["comparisons"])
    assert f"`iter_v{best}/{versions[best].replace('.', f'_v{best}.')}`" in summary
    for each in result["iterations"]:
        is_blocked = f"{each['tags'][0]}: " in summary.partition("## Blocked")[2]
        assert is_blocked == (each["outcome"] == "rejected")


@pytest.mark.parametrize(("version", "backend"), GEMMS)
def test_gemm_with_no_gpu(project, version, backend):
    result = project.example("gemm").run(f"--kernel={version}")
    if version.endswith(".cu"):
        result.assert_outcomes(skipped=5)
        result.stdout.fnmatch_lines(["built for sm_90a*", "NOT RUN: *compiles for sm_90a, but*"])
        result.stdout.no_fnmatch_line("  _Z*")
    else:
        result.assert_outcomes(passed=3, skipped=2)
        result.stdout.fnmatch_lines(
            ["NOT RUN ON A GPU*", "NOT RUN: * a benchmark shape*", "NOT TIMED*"]
        )
    assert project.json(project.runs()[0] / "iter_v0/benchmark_result.json")["backend"] == backend
    assert project.manifest()["iterations"][0]["strategy"]["outcome"] == "inconclusive"


@pytest.mark.gpu
@pytest.mark.parametrize(("version", "backend"), GEMMS)
def test_gemm_on_the_gpu(project, version, backend):
    project.example("gemm").run(f"--kernel={version}").assert_outcomes(passed=5)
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


def test_the_sum_of_a_vector_that_takes_fewer_programs(project):
    project.example("sum").write("task.yml", "tests: [{size: 270000, seed: 1}]")
    project.run("--kernel=sum.py", "-k", "correct", "--kernopt-checks-off=state").assert_outcomes(
        passed=1
    )
