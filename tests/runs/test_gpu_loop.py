"""Whole runs on a real GPU. How often a verdict is wrong is measured in benchmarks/."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.gpu


def strategies(project, key):
    return [each["strategy"][key] for each in project.manifest()["iterations"]]


def summary(project):
    return (project.runs()[-1] / "final_summary.md").read_text()


def edit(path, *replacements):
    text = path.read_text()
    for old, new in replacements:
        assert old in text
        text = text.replace(old, new)
    path.write_text(text)


def test_each_iteration_is_judged_against_the_best(project):
    shutil.copy(Path(__file__).parents[1] / "data/gpu_kernels.py", project.path)
    project.write("task.yml", "benchmarks: [{size: 1}]")
    for microseconds in (148, 102, 145, 101.5):
        project.write(
            "spins.py",
            f"""
            import torch, gpu_kernels
            def generate_input(size): return torch.zeros(size, device="cuda")
            def custom_kernel(data):
                gpu_kernels.spin({microseconds})
                return data
            """,
        )
        assert project.run("--kernel=spins.py", "--benchmark-max-time=1").ret == 0
    print(summary(project))
    assert strategies(project, "outcome") == ["positive", "positive", "negative", "negative"]
    assert project.manifest()["best_iteration"] == 1


@pytest.mark.needs_ncu
def test_the_tuner_takes_a_triton_kernel_to_the_hardwares_limit(project):
    project.kernopt("init")
    kernel = project.path / "kernel.py"
    edit(kernel, ("BLOCK = 1024", "BLOCK = 32"), ("WARPS = 4", "WARPS = 1"))
    result = json.loads(project.kernopt("optimize", "kernel.py", "--json").stdout.str())
    assert result["speedup"]["low"] > 2
    assert "at the hardware's limit" in result["stopped_because"]
    assert "BLOCK = 32 " in kernel.read_text()

    run, text = project.runs()[0], summary(project)
    print(text)
    assert f"Full report: `iter_v{result['best_iteration']}/full.ncu-rep`" in text
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    for command in re.findall(r"^\(cd .*", text, re.MULTILINE):
        subprocess.run(command, shell=True, check=True, env=os.environ | {"PATH": path})
    for name in ("targeted", "full"):
        report = run / f"iter_v{result['best_iteration']}_{name}.ncu-rep"
        kernels = json.loads(project.kernopt("analyze", report, "--json").stdout.str())["kernels"]
        assert [each["name"] for each in kernels] == ["add"]


@pytest.mark.needs_nvcc
def test_the_tuner_improves_a_cuda_kernel_with_no_profile(project):
    kernel = project.example("gemm").path / "gemm.cu"
    edit(kernel, ("kTile = 64", "kTile = 32"), ("kSide = 16", "kSide = 32"))
    options = ("--max-iterations=5", "--no-ncu", "--apply", "--json", "-k", "M1024 or M129")
    result = json.loads(project.kernopt("optimize", "gemm.cu", *options).stdout.str())
    print(summary(project))
    assert result["speedup"]["low"] > 1.2
    assert kernel.read_bytes() == Path(result["best_kernel_path"]).read_bytes()
