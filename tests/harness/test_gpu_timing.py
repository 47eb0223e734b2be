"""The cache modes, placements and calls that wait, on the GPU."""

import pytest

pytestmark = pytest.mark.gpu

TESTS = """
    import pytest, torch

    def small():
        l2_bytes = torch.cuda.get_device_properties(0).L2_cache_size
        return torch.randn(l2_bytes // 16, device="cuda")

    def test_reads(kernopt):
        def largest(x): return x.view(2048, -1).amax(1)
        kernopt.case(largest, largest, inputs=small, baselines={"same": largest}).benchmark()

    def test_in_place(kernopt):
        case = kernopt.case(lambda x: x.add_(1), lambda x: x.add_(1), inputs=small)
        case.check(in_place="x")
        case.benchmark()

    def test_backward(kernopt):
        def drop(x): return torch.nn.functional.dropout(x.sin())
        kernopt.case(drop, drop, inputs=lambda: small().requires_grad_()).benchmark(mode="backward")

    def test_remembers(kernopt):
        results = {}
        def cached(x):
            if (key := x[0].item()) not in results:
                results[key] = x.sin()
            return results[key].clone()
        kernopt.case(cached, torch.sin, inputs=small).benchmark()
"""


def test_each_mode_times_checks_and_is_compared_with_no_other(project):
    project.write("test_modes.py", TESTS)
    times = {}
    for mode in ("cold", "warm", "steady"):
        result = project.run(
            f"--kernopt-cache={mode}", f"--benchmark-json={mode}.json", "--benchmark-max-time=0.05"
        )
        result.assert_outcomes(passed=3, failed=1)
        result.stdout.fnmatch_lines(["*test_remembers*"])
        rows = {row["name"]: row for row in project.json(f"{mode}.json")["benchmarks"]}
        assert rows["test_reads"]["extra_info"]["cache"] == mode
        assert rows["test_reads"]["extra_info"]["launches"] == 1
        same = rows["test_reads"]["extra_info"]["comparison"]["implementations"][1]
        assert same["speedup"] == pytest.approx(1, abs=0.05)
        times[mode] = rows["test_reads"]["stats"]["median"]
    assert times["warm"] < 0.95 * min(times["cold"], times["steady"])


def test_versions_are_timed_in_turns_in_steady_series(project):
    project.write(
        "reference.py",
        """
        import torch
        def generate_input(size): return torch.randn(size, device="cuda")
        def ref_kernel(data): return 4 * data
        """,
    )
    project.write("task.yml", "benchmarks: [{size: 4000000}]")
    for body in ("2 * (2 * data)", "4 * data"):
        project.write("kernel.py", f"def custom_kernel(data): return {body}")
        assert (
            project.run(
                "--kernel=kernel.py", "--kernopt-cache=steady", "--benchmark-max-time=0.05"
            ).ret
            == 0
        )
    manifest = project.manifest()
    assert manifest["scope"]["cache"] == "steady"
    assert manifest["iterations"][1]["comparisons"][0]["why_stored"] is None
    assert manifest["iterations"][1]["strategy"]["reason"] == "faster"


def test_what_made_a_call_wait_and_what_flatters_one(project):
    project.write(
        "test_notes.py",
        """
        import time, torch

        def inputs(): return torch.randn(4096, 4096, device="cuda", dtype=torch.bfloat16)

        def normalised(x):
            largest = x.max().item()
            return x / largest

        class Scaled(torch.autograd.Function):
            forward = staticmethod(lambda context, x: x + 0)

            @staticmethod
            def backward(context, gradient):
                assert gradient.isfinite().any()
                return gradient + 0

        def test_forward(kernopt): kernopt.case(normalised, inputs=inputs).benchmark()

        def test_backward(kernopt):
            case = kernopt.case(Scaled.apply, torch.clone, inputs=lambda: inputs().requires_grad_())
            case.benchmark(mode="backward")

        def test_copy(kernopt): kernopt.case(torch.neg, torch.neg, inputs=inputs).benchmark()

        def test_too_slow_to_call_again(kernopt):
            case = kernopt.case(lambda x: time.sleep(0.11) or -x, inputs=inputs)
            case.check(off="all")
            assert case.benchmark().host_us > 100_000
        """,
    )
    result = project.run("--benchmark-max-time=0.05")
    result.assert_outcomes(passed=4)
    result.stdout.fnmatch_lines(
        [
            "note: test_forward: its kernels take * of its *",
            "note: test_forward: it first waits * at test_notes.py:*: largest = x.max().item()",
            "note: test_backward (backward): it first waits * assert gradient.isfinite().any()",
            "note: test_copy and 1 more: writes that are still in L2 *",
        ]
    )
    result.stdout.no_fnmatch_line("TOO FAST*")
