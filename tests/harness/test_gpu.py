"""The timer, the worker and ncu on a real GPU. Accuracy targets are in benchmarks/."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def _gpu_kernels(project):
    shutil.copy(Path(__file__).parents[1] / "data/gpu_kernels.py", project.path)


def test_each_gpu_fault_fails_exactly_its_own_test(project):
    project.write(
        "test_faults.py",
        """
        import pytest, torch
        from gpu_kernels import *

        def good(kernopt):
            ones = lambda: torch.ones(1000, device="cuda")
            assert kernopt.case(torch.neg, torch.neg, inputs=ones).benchmark().timer == "cupti"

        def test_good_1(kernopt): good(kernopt)
        def test_illegal(kernopt): kernopt.case(illegal_access, inputs=tuple).check()
        def test_good_2(kernopt): good(kernopt)
        @pytest.mark.timeout(5)
        def test_hang(kernopt): kernopt.case(spin, inputs=lambda: 9e6).check()
        def test_good_3(kernopt): good(kernopt)
        def test_assert_never_waited_for(kernopt): spin(1e5); failed_assert()
        def test_good_4(kernopt): good(kernopt)
        """,
    )
    result = project.run()
    result.assert_outcomes(passed=4, failed=3)
    result.stdout.fnmatch_lines(
        [
            "*_ test_illegal _*",
            "*illegal memory access*",
            "*_ test_hang _*",
            "hung: still running after 5 s*",
            "*in test_hang",
            "*_ test_assert_never_waited_for _*",
            "a launch that the test did not wait for faulted*device-side assert*",
            "*Assertion*out of bounds*",
        ]
    )


def test_what_the_timer_counts(project):
    project.write(
        "test_timer.py",
        """
        import time
        import pytest, torch
        from gpu_kernels import spin

        def timed(kernopt, function, reference=None, off=()):
            case = kernopt.case(function, reference, inputs=tuple)
            case.check(off=off)
            return case.benchmark()

        def test_host_time_between_launches_is_not_device_time(kernopt):
            def slow_host():
                spin(100); time.sleep(0.003); spin(100)
            result = timed(kernopt, slow_host)
            assert 200 <= result.median_us < 300 and result.host_us > 3000

        def test_a_side_stream_counts(kernopt):
            side = torch.cuda.Stream()
            def on_side_stream():
                spin(10)
                with torch.cuda.stream(side):
                    spin(500)
            assert 500 <= timed(kernopt, on_side_stream, off="streams").median_us < 700

        def test_torchs_own_sleep_counts(kernopt):
            assert timed(kernopt, lambda: torch.cuda._sleep(1_000_000)).median_us > 300

        def test_the_cache_is_cold(kernopt):
            x = torch.rand(torch.cuda.get_device_properties(0).L2_cache_size // 16, device="cuda")
            y = torch.empty_like(x)
            def twice():
                torch.amax(x.view(4096, -1), 1); torch.amax(x.view(4096, -1), 1)
            def two_buffers():
                torch.amax(x.view(4096, -1), 1); torch.amax(y.view(4096, -1), 1)
            # With no flush both buffers would stay in L2, and the two would take the same time.
            assert timed(kernopt, twice, two_buffers).speedup > 1.05

        def test_waiting_for_the_gpu_is_noted(kernopt):
            assert timed(kernopt, lambda: (spin(50), torch.cuda.synchronize())).median_us >= 50

        def test_a_reference_on_the_cpu_gives_no_speedup(kernopt):
            assert timed(kernopt, lambda: spin(5), lambda: None).timed

        def test_no_launch(kernopt): timed(kernopt, lambda: None)
        """,
    )
    result = project.run("--benchmark-json=out.json")
    result.assert_outcomes(passed=6, failed=1)
    result.stdout.fnmatch_lines_random(
        [
            "*timed calls launched nothing on the GPU*",
            "case * device time * host time * reference * speedup * peak memory*",
            "note: test_waiting_for_the_gpu_is_noted: the call waits for the GPU*",
            "note: *no speedup, as the reference launches nothing on the GPU",
        ]
    )
    saved = project.json("out.json")
    assert saved["machine_info"]["kernopt_device"]["kind"] == "cuda"
    assert saved["benchmarks"][0]["extra_info"]["launches"] == 2


@pytest.mark.parametrize("cupti_is_taken", [False, pytest.param(True, marks=pytest.mark.needs_ncu)])
def test_events_are_labelled(project, cupti_is_taken):
    project.write(
        "test_events.py",
        """
        from gpu_kernels import spin
        def test_events(kernopt):
            result = kernopt.case(spin, inputs=lambda: 200).benchmark()
            assert result.timer == "events" and 200 <= result.median_us < 300
        """,
    )
    if cupti_is_taken:
        ncu = ("ncu", "--clock-control=none", "--profile-from-start=off")
        result = project.pytester.run(*ncu, sys.executable, "-m", "pytest", timeout=300)
        result.stdout.fnmatch_lines(["note: *timed by events, since CUPTI gave no trace*"])
    else:
        result = project.run("--kernopt-timer=events", "--kernopt-gpu=0")
    result.stdout.fnmatch_lines(["*between CUDA events*", "*1 passed*"])


@pytest.mark.needs_ncu
def test_ncu_captures_one_warmed_call_of_the_candidate(project):
    project.example("sum")
    (project.path / "test_sum.py").unlink()
    result = project.run("--kernel=sum_two_pass.py", "--ncu")
    result.assert_outcomes(passed=11)
    result.stdout.fnmatch_lines(["task.yml::test_benchmark?size52428800?", "  sum_blocks * us *%*"])
    result.stdout.fnmatch_lines(
        ["  sum_blocks: dram_bound*", "* at sum_two_pass.py:*", "*?fusion?*"]
    )
    folder = project.runs()[0] / "iter_v0"
    profile = project.json(folder / "benchmark_result.json")["profile"]
    assert [kernel["name"] for kernel in profile] == ["sum_blocks", "reduce_kernel"]
    for name in ("targeted", "full"):
        opened = subprocess.check_output(["ncu", "-i", folder / f"{name}.ncu-rep"], text=True)
        assert "Scheduler Statistics" in opened
        assert "sum_blocks" in (folder / f"{name}_summary.txt").read_text()
        details = (folder / f"{name}_details.txt").read_text()
        assert "Occupancy" in details
        assert ("Section: Source Counters" in details) == (name == "full")


@pytest.mark.needs_ncu
def test_ncu_warm_and_with_the_targeted_sections_alone(project, monkeypatch):
    monkeypatch.setenv("KERNOPT_SERVER_OWNER", str(os.getpid()))
    project.example("sum").write("task.yml", "benchmarks: [{size: 52428800, seed: 1}]")
    (project.path / "test_sum.py").unlink()
    try:
        result = project.run(
            "--kernel=sum.py", "--ncu", "--kernopt-warm", "--kernopt-ncu-set=targeted"
        )
    finally:
        project.kernopt("serve", "--stop")
    result.assert_outcomes(passed=1)
    result.stdout.fnmatch_lines(["  sum_in_order: dram_bound*"])
    result.stdout.no_fnmatch_line("note: it ran cold*")
    folder = project.runs()[0] / "iter_v0"
    assert [path.name for path in folder.glob("*.ncu-rep")] == ["targeted.ncu-rep"]


@pytest.mark.needs_ncu
def test_ncu_in_a_suite(project):
    project.write(
        "test_profiled.py",
        """
        import os, threading
        import pytest, torch, triton, triton.language as tl

        pytestmark = pytest.mark.ncu
        UNDER_NCU = any(name.startswith("NV_COMPUTE_PROFILER") for name in os.environ)
        scores = iter([1.0, 2.0] if UNDER_NCU else [2.0, 1.0])

        @triton.autotune(
            [triton.Config({}, num_warps=warps) for warps in (1, 8)],
            key=[],
            do_bench=lambda call, quantiles: [next(scores)] * 3,
        )
        @triton.jit
        def tuned(x):
            tl.store(x + tl.arange(0, 1024), 1.0)

        def ones(): return torch.ones(1024, device="cuda")

        def test_keeps_the_timed_configuration(kernopt):
            def launch(x): tuned[(1,)](x)
            assert kernopt.case(launch, inputs=ones).benchmark().median_us > 0
            assert tuned.best_config.num_warps == 8

        def test_two_cases(kernopt):
            def from_a_thread(x):
                thread = threading.Thread(target=x.neg_); thread.start(); thread.join()
                return x
            kernopt.case(from_a_thread, torch.neg, inputs=ones, name="thread").check(in_place=0)
            assert kernopt.case(torch.sum, inputs=ones, name="direct")(ones()) == 1024

        def test_only_copies(kernopt): kernopt.case(torch.clone, inputs=ones).benchmark()
        def test_wrong(kernopt): kernopt.case(torch.cos, torch.sin, inputs=ones).check()

        def test_crashes_under_ncu(kernopt):
            kernopt.case(torch.cos, torch.cos, inputs=ones).check()
            if UNDER_NCU: os.abort()

        def test_after_the_crash(kernopt): kernopt.case(torch.cos, torch.cos, inputs=ones).check()
        """,
    )
    result = project.run("--ncu", "--benchmark-json=out.json")
    assert result.ret == pytest.ExitCode.TESTS_FAILED
    result.assert_outcomes(passed=5, failed=1, errors=2)
    result.stdout.fnmatch_lines_random(
        [
            "*ERROR at ncu of test_only_copies*",
            "the full profile is empty: ncu saw no kernel in *test_only_copies*",
            "*ERROR at ncu of test_crashes_under_ncu*",
            "  tuned * us *",
            "test_profiled.py::test_two_cases/thread",
            "test_profiled.py::test_two_cases/direct",
            "test_profiled.py::test_after_the_crash",
        ]
    )
    assert len(project.json("out.json")["benchmarks"]) == 1
    assert len(list(project.path.glob(".pytest_cache/d/kernopt/ncu-*/*.ncu-rep"))) == 2


def test_a_binary_that_the_users_program_would_run_stale_is_told(project, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(project.path / "triton"))
    kernel = """
        import torch, triton, triton.language as tl, config

        @triton.jit
        def scale(x, out, n):
            at = tl.arange(0, 256)
            tl.store(out + at, config.FACTOR * tl.load(x + at, at < n), at < n)

        def custom_kernel(data):
            scale[(1,)](data, out := torch.empty_like(data), data.numel())
            return out
    """
    project.doubling().write("double.py", kernel)
    for factor, status in ((3, 1), (2, 0)):
        project.write("config.py", f"import triton.language as tl\nFACTOR = tl.constexpr({factor})")
        result = project.run("--kernel=double.py", "-k", "test_check")
        assert result.ret == status
        assert ("STALE BINARY" in result.stdout.str()) == (factor == 2)
    result.stdout.fnmatch_lines(["STALE BINARY*config.FACTOR*scale*"])
