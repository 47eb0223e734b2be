"""The lane for machines with no GPU: what runs there, and what is skipped and never passed."""

import shutil
from pathlib import Path

import pytest

pytestmark = pytest.mark.no_worker

KERNELS = """
    import pytest, torch, triton, triton.language as tl
    from triton.language.extra import libdevice

    @triton.jit
    def copy(x, y, size, HOW: tl.constexpr, BLOCK: tl.constexpr):
        tl.static_assert(BLOCK >= 4)
        for start in range(0, size, min(BLOCK, 16) if HOW == "any_block" else 16):
            offsets = start + tl.arange(0, BLOCK)
            values = tl.load(x + offsets, offsets < size)
            if HOW == "libdevice": values = libdevice.j0(values)
            if HOW == "cuda": values += 0 * tl.extra.cuda.num_warps()
            if HOW == "asm":
                values = tl.inline_asm_elementwise("", "=r,r", [values], tl.float32, True, 1)
            if HOW == "atomic": tl.atomic_add(y + offsets, values.to(tl.bfloat16), offsets < size)
            if HOW == "rtz": values = values.to(tl.float16, fp_downcast_rounding="rtz")
            tl.store(y + offsets, values, offsets < size)

    def check(kernopt, how="", dtype=torch.float32, blocks=(16,), programs=1):
        configs = [triton.Config({"BLOCK": block}) for block in blocks]
        tuned = triton.autotune(configs, key=[])(copy)
        def candidate(x):
            device = triton.runtime.driver.active.get_active_torch_device()
            y = torch.zeros(len(x), dtype=dtype, device=device)
            try:
                tuned[(programs,)](x, y, len(x), how)
            except Exception:
                if dtype != torch.bfloat16: raise
                y = x.to(dtype)
            return y
        kernopt.case(candidate, lambda x: x.to(dtype), inputs=lambda: torch.ones(40)).check()
"""


def outcomes(result):
    words = (line.split() for line in result.outlines if "::test_" in line and "%]" in line)
    return {each[0].partition("::test_")[2]: each[1] for each in words}


@pytest.mark.needs_worker
def test_the_interpreter(project):
    project.write(
        "test_triton.py",
        KERNELS
        + """
    def test_loop(kernopt): check(kernopt, dtype=torch.float16)
    def test_good_configurations(kernopt): check(kernopt, "any_block", blocks=(2, 16, 8, 1, 32))
    def test_one_bad_configuration(kernopt): check(kernopt, blocks=(16, 32, 8))
    def test_atomic(kernopt): check(kernopt, "atomic", torch.bfloat16)
    def test_rtz(kernopt): check(kernopt, "rtz")
    def test_libdevice(kernopt): check(kernopt, "libdevice")
    def test_cuda(kernopt): check(kernopt, "cuda")
    def test_asm(kernopt): check(kernopt, "asm")
    def test_hours(kernopt): check(kernopt, programs=10**7)
    def test_driver(kernopt): triton.runtime.driver.active.utils
    def test_stream(kernopt): torch.cuda.current_stream()
    def test_still_works(kernopt): check(kernopt)

    @triton.jit
    def fill(x, value): tl.store(x, value.to(tl.float64))
    @triton.jit
    def fill_exactly(x, value: tl.float64): tl.store(x, value)

    def test_floats(kernopt):
        x = torch.zeros(2, dtype=torch.float64)
        fill[(1,)](x, 0.1), fill_exactly[(1,)](x[1:], 0.1)
        assert x.tolist() == [torch.tensor(0.1).item(), 0.1]
    """,
    )
    result = project.run("-v")
    assert outcomes(result) == {
        **dict.fromkeys(("loop", "good_configurations", "still_works", "floats"), "PASSED"),
        "one_bad_configuration": "FAILED",
        **dict.fromkeys(
            ("atomic", "rtz", "libdevice", "cuda", "asm", "hours", "driver", "stream"), "SKIPPED"
        ),
    }
    result.stdout.fnmatch_lines(
        [
            "  with copy configured as BLOCK: 8, *",
            "NOT RUN: 1 test: Triton's interpreter has no atomics for bfloat16",
            "NOT RUN: 1 test: Triton's interpreter lacks libdevice.j0",
            "NOT RUN: 1 test: Triton's interpreter would not finish by the deadline*",
            "NOT RUN: 1 test: test_*.py, line *, calls CUDA itself: *",
        ]
    )


def test_the_interpreter_computes_as_a_gpu_does(project):
    shutil.copy(Path(__file__).with_name("triton_arithmetic.py"), project.path)
    result = project.run("triton_arithmetic.py")
    assert result.parseoutcomes().keys() == {"passed"}


@pytest.mark.gpu
def test_a_gpu_computes_as_the_interpreter_does(project):
    test_the_interpreter_computes_as_a_gpu_does(project)


def test_code_with_cuda_written_into_it(project):
    project.write(
        "kernels.py",
        """
        import torch
        def tolerant(x):
            assert x.is_cuda
            with torch.cuda.device(x.device):
                torch.cuda.synchronize()
                return torch.nn.Identity().cuda().to("cuda:0")(x) + torch.zeros(1, device=0)
        def strict(x):
            assert x.device.type == "cuda"
        def with_a_cpu_path(x): return None if x.is_cuda else x
        def with_a_stream(x): torch.cuda.current_stream()
        def with_a_bug(x): return torch.empty(-1, device="cuda")
        """,
    )
    project.write(
        "test_cuda.py",
        """
        import torch, kernels

        def on_gpu():
            generator = torch.Generator(device=torch.device("cuda"))
            assert isinstance(generator, torch.Generator)
            return torch.rand(3, device="cuda", generator=generator).pin_memory().cuda()

        def check(kernopt, candidate, inputs=on_gpu):
            kernopt.case(candidate, torch.clone, inputs=inputs).check()

        def test_tolerant(kernopt): check(kernopt, kernels.tolerant)
        def test_cpu_path(kernopt): check(kernopt, kernels.with_a_cpu_path, lambda: torch.ones(1))
        def test_strict(kernopt): check(kernopt, kernels.strict)
        def test_stream(kernopt): check(kernopt, kernels.with_a_stream)
        def test_stream_in_the_problem(kernopt): check(kernopt, abs, torch.cuda.current_stream)
        def test_bug(kernopt): check(kernopt, kernels.with_a_bug)
        def test_own_assertion(kernopt): assert on_gpu().is_cuda and 1 > 2, "on the GPU"
        def test_other_tests_are_left_alone(): assert torch.device("cuda").type == "cuda"
        """,
    )
    for mode in ((), ("--kernopt-no-isolation",)):
        assert outcomes(project.run("-v", *mode)) == {
            **dict.fromkeys(("tolerant", "cpu_path", "other_tests_are_left_alone"), "PASSED"),
            **dict.fromkeys(("strict", "stream", "stream_in_the_problem"), "SKIPPED"),
            **dict.fromkeys(("bug", "own_assertion"), "FAILED"),
        }


def test_requiring_a_gpu_turns_skips_into_failures(project):
    result = project.example("gemm").run("--kernel=gemm_triton.py", "--kernopt-require-gpu")
    result.assert_outcomes(passed=3, failed=2)
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    result.stdout.fnmatch_lines(["--kernopt-require-gpu is given, and *: a benchmark shape*"])
    assert not project.runs()


def test_requiring_a_gpu_fails_a_session_that_skipped_nothing(project):
    result = project.doubling().run("--kernel=double.py", "--kernopt-require-gpu")
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    result.stdout.fnmatch_lines(["NOT ACCEPTED: --kernopt-require-gpu is given, and *"])


@pytest.mark.parametrize(
    "making",
    ["torch.rand(size, size)", "torch.arange(size * size)", "torch.ones(1).repeat(size, size)"],
)
def test_a_shape_that_cannot_fit_is_refused(project, making):
    project.doubling().write("task.yml", "tests: [{size: 2}]\nbenchmarks: [{size: 1e8}]")
    reference = (
        f"import torch\ndef generate_input(size): return {making}\nref_kernel = lambda x: 2 * x"
    )
    project.write("reference.py", reference)
    result = project.run("--kernel=double.py")
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    result.stdout.fnmatch_lines(
        ["the shape does not fit in memory*Use a smaller one*", "*- reproduce -*"], consecutive=True
    )


def test_a_large_benchmark_shape_is_left_to_a_gpu(project):
    project.doubling().write("task.yml", "benchmarks: [{rows: 1e5, columns: 1e5}]")
    result = project.run("--kernel=double.py")
    result.assert_outcomes(skipped=1)
    result.stdout.fnmatch_lines(["NOT RUN: 1 test: a shape for a GPU, with over 64 MiB of inputs"])


@pytest.mark.parametrize(
    "line",
    ["assert data.is_cuda and len(data) == 64", "raise NotImplementedError('the GPU kernel')"],
)
def test_a_failure_that_only_mentions_a_gpu_is_no_skip(project, line):
    project.doubling().write("double.py", f"def custom_kernel(data):\n    {line}")
    project.run("--kernel=double.py").assert_outcomes(failed=3)


def test_an_autotuner_that_is_pinned_to_nothing_tunes_once(project, monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    script = """
        import torch, triton, triton.language as tl
        from pytest_kernopt.backends.triton.autotune import Autotuners

        def do_bench(call, quantiles):
            return print("timed") or [1.0] * 3

        @triton.autotune([triton.Config({"N": n}) for n in (1, 2)], key=[], do_bench=do_bench)
        @triton.jit
        def fill(x, N: tl.constexpr):
            tl.store(x, N)

        autotuners = Autotuners(is_interpreted=False)
        autotuners.install()
        autotuners.pin({})
        for _ in range(3):
            fill[(1,)](torch.zeros(1))
    """
    assert project.pytester.runpython(project.write("pinned.py", script)).outlines == ["timed"] * 2
