"""The diagnosis of fresh profiles, and what stands in for it where counters are denied."""

import json
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.gpu

SPILLING = """
    #include <cuda_runtime.h>
    namespace own {
    __global__ void pick(const float* x, float* y, int n) {
        int i = blockIdx.x * blockDim.x + threadIdx.x;
        if (i >= n) return;
        float table[128];
        for (int j = 0; j < 128; ++j) table[j] = x[i] * j;
        y[i] = table[n % 3 + 1];
    }
    }
    extern "C" void solve(const float* x, float* y, int n) {
        own::pick<<<(n + 255) / 256, 256>>>(x, y, n);
    }
"""
REFERENCE = "def reference(x, y, n): y.copy_(x * (n % 3 + 1))"


@pytest.mark.needs_ncu
@pytest.mark.needs_nvcc
def test_each_planted_cause_is_the_first_finding(project):
    record = Path(__file__).parents[1] / "planted/record.py"
    assert project.pytester.run(sys.executable, record, "out", timeout=500).ret == 0
    for name in ("cuda", "triton"):
        printed = project.kernopt("analyze", f"out/{name}.ncu-rep", "--json").stdout.str()
        kernels = json.loads(printed)["kernels"]
        found = {each["name"]: each["bottleneck"] for each in kernels if not each["is_library"]}
        assert len(found) > 8
        assert found == {each: each.partition("__")[0] for each in found}
        assert {each["backend"] for each in kernels if not each["is_library"]} == {name}


@pytest.mark.needs_ncu
@pytest.mark.needs_nvcc
def test_ncu_prints_the_diagnosis_and_saves_it(project):
    project.write("pick.cu", SPILLING)
    project.write("ref.py", REFERENCE)
    result = project.run("--kernel=pick.cu", "--ref=ref.py", "--n=1048576", "--ncu")
    result.assert_outcomes(passed=1)
    expected = ["*pick: local_memory", "*at pick.cu:7 *table?j? = *", "*try ?avoid_local_memory?*"]
    result.stdout.fnmatch_lines([*expected, "*roofline: * GB/s*"])
    assert result.stdout.str().count("try [avoid_local_memory]") == 1
    folder = project.runs()[0] / "iter_v0"
    assert "pick: local_memory" in (folder / "optimization_proposal.md").read_text()
    saved = project.json(folder / "benchmark_result.json")
    (kernel,), (traced,) = saved["profile"], saved["tests"][0]["cases"][0]["footprint"]["launches"]
    assert (traced["registers"], traced["local_bytes"]) == (kernel["registers"], 512)
    assert traced["max_occupancy_pct"] >= kernel["occupancy_pct"] > 50
    project.kernopt("docs", "--run-dir", folder.parent).stdout.fnmatch_lines(["?cuda/avoid_local*"])


def test_denied_counters_are_explained_and_the_other_figures_given(project):
    project.doubling().write(
        "spilling.py",
        """
        import torch, triton, triton.language as tl

        @triton.jit
        def scaled(x, y, n):
            at = tl.arange(0, 4096)
            values = tl.load(x + at, mask=at < n, other=0)
            tl.store(y + at, 2 * values + 0 * tl.max(values), mask=at < n)

        def custom_kernel(data):
            result = torch.zeros_like(data)
            scaled[(1,)](data, result, data.numel(), num_warps=1, maxnreg=32)
            return result
        """,
    )
    ncu = project.write(
        "denied-ncu",
        """
        #!/bin/sh
        while [ "${1#--}" != "$1" ]; do shift; done
        echo "==ERROR== ERR_NVGPUCTRPERM - The user does not have permission"
        exec "$@"
        """,
    )
    ncu.chmod(0o755)
    result = project.run("--kernel=spilling.py", "--ncu", f"--ncu-bin={ncu}")
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    result.assert_outcomes(passed=3)
    result.stdout.fnmatch_lines(
        [
            "kernopt: going on without a profile.*may not read the GPU's counters*",
            "*, with no counters",
            "  scaled * us * 1 * 32 * 32 * B * B *% * grid",
            "  bandwidth: * of * GB/s*",
            "NOT PROFILED: *",
            "iteration 0 ?baseline?: positive*",
        ]
    )
    saved = project.json(project.runs()[0] / "iter_v0/benchmark_result.json")
    footprint = saved["tests"][-1]["cases"][0]["footprint"]
    assert footprint["bytes"] == 2 * 16 * 16 * 4
    local = {each["name"]: each["local_bytes"] for each in footprint["launches"]}
    assert local.pop("scaled") > 0
    assert local == {"vectorized_elementwise_kernel": None}


def test_the_bytes_behind_the_bandwidth(project):
    project.write(
        "test_bytes.py",
        """
        import pytest, torch
        pytestmark = pytest.mark.ncu
        def million(): return torch.rand(1000, 1000, device="cuda")

        def test_in_place(kernopt):
            case = kernopt.case(torch.Tensor.neg_, torch.neg, inputs=million)
            case.check(in_place=0)
            case.benchmark()

        def test_views(kernopt):
            kernopt.case(torch.add, torch.add, inputs=lambda: million().chunk(2)).benchmark()

        def test_weights(kernopt):
            layer = torch.nn.Linear(1000, 1000, bias=False, device="cuda")
            kernopt.case(layer, inputs=lambda: torch.rand(10, 1000, device="cuda")).benchmark()
        """,
    )
    result = project.run()
    result.assert_outcomes(passed=3)
    result.stdout.fnmatch_lines(
        [f"  bandwidth: * its {each} MB*" for each in ("8.00", "6.00", "4.08")]
    )


@pytest.mark.needs_ncu
def test_a_kernel_from_tritons_cache_is_shown_in_its_own_file(project, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(project.path / "triton"))
    project.example("sum").run("--kernel=sum.py", "-k", "52428800", "--kernopt-no-record")
    (project.path / "sum.py").rename(project.path / "renamed.py")
    result = project.run("--kernel=renamed.py", "-k", "52428800", "--ncu")
    result.stdout.fnmatch_lines(["*at renamed.py:* loaded = tl.load(*"])
