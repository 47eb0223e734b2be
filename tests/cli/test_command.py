"""The preflight, `kernopt doctor` and `kernopt init`."""

import json
import shlex
from importlib.metadata import requires

import pytest
from packaging.requirements import Requirement

from pytest_kernopt.backends.nvcc.toolchain import find_nvcc
from pytest_kernopt.core.records import Device
from pytest_kernopt.core.settings import BuildOptions, Settings
from pytest_kernopt.profiling.preflight import Inspection

pytestmark = pytest.mark.no_worker

BACKENDS = [
    "triton",
    pytest.param("cuda", marks=pytest.mark.needs_nvcc),
    pytest.param("cutlass", marks=pytest.mark.needs_cutlass),
]


def statuses(report):
    return {check["name"]: check["status"] for check in report["checks"]}


def init_and_run(project, backend):
    written = json.loads(
        project.kernopt("init", "a b", f"--backend={backend}", "--json").stdout.str()
    )
    assert len(written["files"]) == 3
    return project.run(*shlex.split(written["command"])[1:])


@pytest.mark.parametrize("backend", BACKENDS)
def test_init_writes_a_problem_that_runs(project, backend):
    passed = 3 if backend == "triton" else 0
    init_and_run(project, backend).assert_outcomes(passed=passed, skipped=5 - passed)
    (path,) = project.path.glob("a b/optimize_runs/run_*/preflight_check.json")
    tools = {"triton": ["Triton"], "cuda": ["nvcc"], "cutlass": ["nvcc", "CUTLASS headers"]}
    expected = dict.fromkeys(["kernel", "problem", "torch", *tools[backend]], "ok")
    assert statuses(project.json(path)) == {**expected, "GPU": "warning"}
    assert "Ready" in path.with_suffix(".md").read_text()


@pytest.mark.gpu
@pytest.mark.parametrize("backend", BACKENDS)
def test_init_writes_a_problem_that_runs_on_the_gpu(project, backend):
    init_and_run(project, backend).assert_outcomes(passed=5)


def test_init_overwrites_nothing(project):
    project.write("task.yml", "mine")
    result = project.kernopt("init")
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    result.stderr.fnmatch_lines(["kernopt: task.yml would be overwritten*"])
    assert (project.path / "task.yml").read_text() == "mine"
    assert not (project.path / "kernel.py").exists()


def test_a_failed_preflight_names_all_that_is_missing(project, monkeypatch):
    monkeypatch.setenv("CUTLASS_PATH", "/no/cutlass")
    result = project.example("softmax").run("--kernel=softmax.cu", "--nvcc-bin=/no/nvcc")
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    result.stderr.fnmatch_lines(["*--nvcc-bin names /no/nvcc*", "CUTLASS_PATH is /no/cutlass*"])
    result.stdout.no_fnmatch_line("*collected*")
    report = project.json("optimize_runs/preflight_check.json")
    assert not report["ready"]
    assert statuses(report)["nvcc"] == statuses(report)["CUTLASS headers"] == "failed"
    assert "Not ready" in (project.path / "optimize_runs/preflight_check.md").read_text()


def test_the_doctor_only_warns_of_what_nothing_needs(project, monkeypatch):
    monkeypatch.setenv("CUTLASS_PATH", "/no/cutlass")
    result = project.kernopt("doctor", "--json")
    report = json.loads(result.stdout.str())
    assert (result.ret, report["ready"]) == (0, True)
    assert report == project.json("optimize_runs/preflight_check.json")
    found = statuses(report)
    assert [found[name] for name in ("torch", "CUTLASS headers", "GPU")] == ["ok", *["warning"] * 2]


@pytest.mark.parametrize(
    ("args", "line"),
    [
        ("--require-gpu", "failed * GPU * a GPU is required, and *"),
        ("double.py --ncu --ncu-bin=/no/ncu", "failed * ncu * --ncu-bin names /no/ncu*"),
        ("reference.py", "failed * kernel * fits no format*Found: generate_input, ref_kernel."),
        ("double.py --ref=double.py", "failed * problem * is no reference for double.py*"),
    ],
)
def test_the_doctor_fails_what_is_needed(project, args, line):
    result = project.doubling().kernopt("doctor", *args.split())
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    result.stdout.fnmatch_lines([line, "NOT READY*"])


def test_the_doctor_fails_a_program_that_was_named(project):
    result = project.kernopt("doctor", "--nvcc-bin=/no/nvcc", "--ncu-bin=/no/ncu")
    result.stdout.fnmatch_lines(["failed * nvcc * /no/nvcc*", "failed * ncu * /no/ncu*"])
    assert result.ret == pytest.ExitCode.USAGE_ERROR


@pytest.mark.needs_nvcc
@pytest.mark.parametrize(("capability", "remedy"), [("3.5", "an older"), ("99.0", "a newer")])
def test_an_nvcc_that_cannot_build_for_the_gpu_fails(tmp_path, capability, remedy):
    inspection = Inspection(Settings(build=BuildOptions(nvcc_bin=find_nvcc(None).path)), [])
    inspection.insist_on_what_is_named()
    inspection.check_tools()
    gpu = Device("cuda", "GPU", "2.11", "3.6", False, capability, 1 << 30, None, "99.0")
    inspection.check_device(lambda: gpu, is_required=True)
    (failure,) = (check for check in inspection.report.checks if check.status == "failed")
    assert "cannot build for sm_" in failure.detail
    assert remedy in failure.detail


@pytest.mark.gpu
@pytest.mark.needs_ncu
def test_the_doctor_on_the_gpu(project):
    import torch

    torch.ones(1, device="cuda")  # This process is then one of the others.
    result = project.kernopt("doctor", "--ncu", "--require-gpu", "--json")
    found = statuses(json.loads(result.stdout.str()))
    assert [found[name] for name in ("GPU", "driver", "ncu counters")] == ["ok"] * 3
    assert (result.ret, found["other processes"]) == (0, "warning")


def test_the_doctor_finds_a_syntax_error(project):
    project.doubling().write("double.py", "def custom_kernel(:")
    result = project.kernopt("doctor", "double.py", "--arch=native")
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    result.stdout.fnmatch_lines(["failed * syntax * *double.py, line 1: SyntaxError*"])
    project.kernopt("doctor", "--ref=nope.py").stderr.fnmatch_lines(["*Name the kernel too."])


@pytest.mark.parametrize("version", ["2.8.0", "2.9.1+cu128", "2.11.0a0+eb65b36914.nv26.2"])
def test_the_declared_torch_admits_kernelbenchs_and_ngcs(version):
    (torch,) = (one for one in map(Requirement, requires("pytest-kernopt")) if one.name == "torch")
    assert torch.specifier.contains(version, prereleases=True)
