"""Backward passes in a session: declarations, modes, runs, the gate and the tools."""

import pytest

pytestmark = pytest.mark.no_worker

QUICK = "--kernopt-checks-off=state,values,decoys"
SCALING = """
    import time, torch

    class Scaling(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight):
            time.sleep({forward_s})
            ctx.save_for_backward(x, weight)
            return x * weight

        @staticmethod
        def backward(ctx, dy):
            time.sleep({backward_s})
            x, weight = ctx.saved_tensors
            workspace = torch.empty({workspace}, dtype=torch.uint8, device=x.device)
            return dy * weight, {factor} * (dy * x).sum(0)

    class {name}(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.randn(32))
        def forward(self, x):
            return Scaling.apply(x, self.weight)

    def get_inputs(): return [torch.randn(8, 32)]
    def get_init_inputs(): return []
"""
EVERY_MODE = """
    import pytest
    @pytest.mark.kernel("scale.py")
    @pytest.mark.ncu
    def test_it(kernel):
        for mode in ("forward", "backward", "both"):
            kernel.benchmark(mode=mode)
"""


def scaling(project, file="scale.py", **changes):
    usual = {"name": "ModelNew", "forward_s": 0, "backward_s": 0, "workspace": 0, "factor": 1}
    project.write("reference.py", SCALING.format_map({**usual, "name": "Model"}))
    project.write(file, SCALING.format_map({**usual, **changes}))
    return project


def rows(project, file="out.json"):
    return {row["extra_info"]["mode"]: row for row in project.json(file)["benchmarks"]}


def test_what_a_test_can_declare_and_read(project):
    scaling(project, factor=1.05).write(
        "test_declaring.py",
        """
        import numpy, pytest, torch
        from pytest_kernopt import SetupError, WrongResult
        from scale import Scaling

        W = "gradient of weight"
        def reference(x, weight): return x * weight
        def case(kernopt, candidate=Scaling.apply, reference=reference, requires_grad=True):
            make = lambda *shape: torch.randn(shape, requires_grad=requires_grad)
            return kernopt.case(candidate, reference, inputs=lambda: (make(8, 32), make(32)))
        def near(actual, expected, x, weight):
            assert (actual - expected).norm() < 0.06 * expected.norm()

        @pytest.mark.parametrize("declared", [
            {"rtol": {W: 0.06}}, {"atol": {W: 10}}, {"rtol": 0.06}, {"compare": {W: near}},
            {"dont_care": {W: ...}}, {"dont_care": lambda x, weight: {W: numpy.s_[:]}},
            {"off": "gradients"},
        ])
        def test_allowed(kernopt, declared):
            case(kernopt).check(**declared)

        @pytest.mark.parametrize("declared", [
            {}, {"rtol": {W: 0.01}}, {"rtol": {"gradient of x": 0.06}}, {"compare": near},
            {"compare": {W: lambda actual, expected: False}}, {"dont_care": {W: numpy.s_[1:]}},
            {"rtol": 0.06, "atol": {W: 1e-5}},
        ])
        def test_not_allowed(kernopt, declared):
            with pytest.raises(WrongResult, match=f"(?s)the gradients check.*{W}"):
                case(kernopt).check(**declared)

        @pytest.mark.parametrize("declared", [
            {"atol": {"gradient of w": 1}}, {"dont_care": {"gradient of w": ...}},
            {"compare": {"gradient of w": near}},
        ])
        def test_a_misspelt_name(kernopt, declared):
            with pytest.raises(SetupError, match=f"'gradient of w'.*gradient of x, {W}"):
                case(kernopt).check(**declared)

        def test_all_does_not_demand_it(kernopt):
            case(kernopt, requires_grad=False).check(on="all", off="huge,huge-stride,values,state")
            with pytest.raises(WrongResult, match=W):
                case(kernopt, requires_grad=False).check(on="gradients")

        def test_timing_demands_it(kernopt):
            wrong = case(kernopt, requires_grad=False)
            assert wrong.benchmark().mode == "forward"
            with pytest.raises(WrongResult, match=W):
                wrong.benchmark(mode="backward")
            detached = case(kernopt, lambda x, weight: (x * weight).detach())
            detached.check()
            with pytest.raises(WrongResult, match="not differentiable"):
                detached.benchmark(mode="both")
            with pytest.raises(SetupError, match='"backward"'):
                case(kernopt).benchmark(mode="bwd")

        def test_timing_with_no_comparison(kernopt):
            unchecked = case(kernopt)
            unchecked.check(off="gradients")
            assert unchecked.benchmark(mode="backward").median_us > 0
            assert case(kernopt, reference=None).benchmark(mode="both").median_us > 0

        def test_a_reference_with_no_backward(kernopt):
            def zeta(x, weight): return torch.special.zeta(x.abs() + 2, weight.abs() + 1)
            assert "cannot be differentiated" in case(kernopt, zeta, zeta).benchmark().warnings[-1]
            with pytest.raises(SetupError, match="dont_care"):
                case(kernopt, zeta, zeta).check(on="gradients")
            case(kernopt, zeta, zeta).check(on="gradients", dont_care={"gradient of x": ...})

        def test_another_right_answer(kernopt):
            def drop(x, weight): return torch.dropout(x * weight, 0.5, True)
            def own(x, weight): return drop(x.flip(0), weight).flip(0)
            dropout = case(kernopt, own, drop)
            dropout.check(compare=lambda actual, expected: True)
            assert "another right answer" in dropout.benchmark().warnings[-1]

        def test_parameters_of_other_names(kernopt):
            layer = torch.nn.Linear(4, 4)
            inputs = lambda: torch.randn(3, 4, requires_grad=True)
            renamed = kernopt.case(torch.nn.Sequential(layer), layer, inputs=inputs)
            assert "values of the reference's weight" in renamed.benchmark().warnings[-1]
            with pytest.raises(WrongResult, match="reference's weight, bias"):
                renamed.check(on="gradients")
            frozen = torch.nn.Module()
            frozen.forward = lambda x: x @ layer.weight.data.T + layer.bias.data
            without = kernopt.case(frozen, layer, inputs=inputs)
            without.check()
            with pytest.raises(WrongResult, match="reference's weight, bias"):
                without.benchmark(mode="backward")

        def test_the_memory_of_each_mode(kernopt):
            size = 4 * 5000
            chain = kernopt.case(
                lambda x: x.sin().exp(), lambda x: x.sin().repeat(2)[:5000].exp(),
                inputs=lambda: torch.randn(5000, requires_grad=True),
            )
            forward = chain.benchmark()
            assert (forward.peak_bytes, forward.reference_peak_bytes) == (2 * size, 3 * size)
            # The output, the gradient of the sine, the cosine and the result.
            assert chain.benchmark(mode="backward").peak_bytes == 4 * size
            assert chain.benchmark(mode="both").peak_bytes == 4 * size
        """,
    )
    project.run(QUICK, "--kernopt-repeat=3", "--kernopt-warmup=0").assert_outcomes(passed=24)


def test_a_projects_own_check_keeps_the_name(project):
    scaling(project, factor=2).write(
        "conftest.py",
        """
        from pytest_kernopt import Check
        class Own(Check):
            name = "gradients"
            def after_call(self, call): self.fail("it is the project's")
        def pytest_kernopt_checks(): return [Own]
        """,
    )
    project.run("--kernel=scale.py").stdout.fnmatch_lines(["*gradients check: it is the project's"])


def test_each_mode_has_its_row_its_time_and_its_gate(project):
    scaling(project, forward_s=0.012, backward_s=0.004).write("test_it.py", EVERY_MODE)
    result = project.run_steadily(QUICK, "--benchmark-json=out.json")
    result.stdout.fnmatch_lines(
        ["*peak memory*", "test_it*  1.00 KiB *", "test_it* (backward) *", "test_it* (both) *"]
    )
    result.stdout.fnmatch_lines(["1 case matched the reference", "1 case matched *gradients too"])
    times = {mode: row["stats"]["min"] for mode, row in rows(project).items()}
    assert 0.004 < times["backward"] < 0.012 < times["forward"] < 0.016 < times["both"]
    assert len({row["group"] for row in rows(project).values()}) == 3

    scaling(project, forward_s=0.012, backward_s=0.001, workspace=1 << 20)
    gate = (QUICK, "--kernopt-baseline=out.json", "--kernopt-max-regression=200%")
    result = project.run_steadily(*gate, "--kernopt-max-memory-regression=10%")
    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines(
        ["*peak memory grew by 1.00 MiB*(backward) takes*", "GATE FAILED: 2 of 3 cases*"]
    )


@pytest.mark.needs_worker
def test_a_commit_is_timed_in_each_mode(project):
    marked = EVERY_MODE.replace("mark.ncu", 'mark.max_regression("60%", memory="0%")')
    scaling(project, forward_s=0.008, backward_s=0.001).write("test_it.py", marked)
    project.commit()
    scaling(project, forward_s=0.008, backward_s=0.004, workspace=1 << 20)
    result = project.run_steadily(QUICK, "--kernopt-baseline=git:HEAD")
    result.stdout.fnmatch_lines(
        ["*regressed by *(backward) takes*", "*peak memory grew*(both) takes*", "*2 of 3 cases*"]
    )


@pytest.mark.needs_worker
def test_a_run_keeps_to_its_mode(project):
    scaling(project, forward_s=0.001, backward_s=0.006)
    backward = (QUICK, "--kernel=scale.py", "--kernopt-mode=backward")
    assert project.run_steadily(*backward).ret == 0
    scaling(project, forward_s=0.008, backward_s=0.002)
    assert project.run_steadily(*backward, "--kernopt-tags=saved").ret == 0
    manifest = project.manifest()
    assert manifest["scope"]["mode"] == "backward"
    (comparison,) = manifest["iterations"][1]["comparisons"]
    assert comparison["why_stored"] is None
    assert [name[-10:] for name in comparison["cases"]] == ["(backward)"]
    assert manifest["iterations"][1]["strategy"]["reason"] == "faster"

    project.has_worker = False
    result = project.run(QUICK, "--kernel=scale.py", f"--run-dir={project.runs()[0]}")
    result.stderr.fnmatch_lines(["*differs in its mode*"])


def test_only_a_module_is_told_of_its_unchecked_parameters(project):
    project.write(
        "test_it.py",
        """
        import torch
        layer = torch.nn.Linear(8, 8)
        def wraps(x): return x * torch.nn.Parameter(torch.full((8,), 2.0))
        def test_module(kernopt): kernopt.case(layer, layer, inputs=lambda: torch.randn(8)).check()
        def test_wraps(kernopt): kernopt.case(wraps, wraps, inputs=lambda: torch.randn(8)).check()
        """,
    )
    for test, is_told in (("test_module", True), ("test_wraps", False)):
        result = project.run(QUICK, "-k", test)
        result.assert_outcomes(passed=1)
        assert ("parameters' gradients are checked only" in result.stdout.str()) == is_told


def test_the_command_line_checks_a_models_parameters(project):
    result = scaling(project, factor=-1).run(
        "--kernel=scale.py", "--kernopt-checks-on=gradients", QUICK
    )
    result.stdout.fnmatch_lines(
        ["*fails the gradients check: *gradient of weight*", "*L2 error against float64: 200%*"]
    )
    assert project.manifest()["iterations"][0]["strategy"]["reason"] == "wrong_result"


@pytest.mark.gpu
@pytest.mark.needs_ncu
def test_ncu_sees_only_the_kernels_of_each_mode(project):
    project.example("rmsnorm").write(
        "test_rmsnorm.py", EVERY_MODE.replace("scale.py", "rmsnorm.py")
    )
    project.write("task.yml", "benchmarks: [{rows: 512, columns: 1024, seed: 1}]")
    result = project.run("--kernel=rmsnorm.py", "--ncu", "--benchmark-json=out.json")
    result.assert_outcomes(passed=1)
    seen = {}
    for kernel in project.json(project.runs()[0] / "iter_v0/benchmark_result.json")["profile"]:
        seen.setdefault(kernel["case"].partition(" ")[2], set()).add(kernel["name"])
    assert seen == {
        "": {"normalise"},
        "(backward)": {"differentiate", "add_up"},
        "(both)": {"normalise", "differentiate", "add_up"},
    }
    found = {mode: row["extra_info"] for mode, row in rows(project).items()}
    assert [found[mode]["launches"] for mode in ("forward", "backward", "both")] == [1, 2, 3]
    assert found["forward"]["peak_bytes"] == 512 * (2 * 1024 + 4)
    assert found["both"]["peak_bytes"] == found["backward"]["peak_bytes"] > 2 * 512 * 2 * 1024


@pytest.mark.gpu
def test_the_sanitizer_sees_the_backward_pass(project):
    project.example("rmsnorm").write("task.yml", "tests: [{rows: 3, columns: 100, seed: 1}]")
    masked = "tl.load(dy + row * columns + at, inside, 0.0)"
    source = (project.path / "rmsnorm.py").read_text()
    project.write(
        "rmsnorm.py",
        source.replace(
            masked, "tl.where(inside, tl.load(dy + row * columns + at, volatile=True), 0.0)"
        ),
    )
    result = project.run(
        "-k", "correct", "--kernopt-sanitize", "--kernopt-checks-off=bounds,poison,state,values"
    )
    result.stdout.fnmatch_lines(
        ["*memcheck finds*", "*differentiate*the incoming gradient of output*"]
    )
