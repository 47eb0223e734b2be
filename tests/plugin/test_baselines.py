"""Baselines and throughput in real sessions, with the files that show them."""

import csv
import re
from pathlib import Path
from xml.etree import ElementTree

import pytest

from pytest_kernopt.cli.main import main
from pytest_kernopt.core.files import read_record
from pytest_kernopt.runs.github import Digest, render_summary

pytestmark = pytest.mark.no_worker

QUICK = ("--kernopt-checks-off=state,timed,decoys,values", "--kernopt-warmup=0")
CASES = """
    import time, pytest, torch
    from pytest_kernopt import SetupError

    def slow(seconds, factor=1):
        return lambda a, b: time.sleep(seconds) or factor * (a @ b)

    def operands(n):
        return lambda: (torch.rand(n, 8), torch.rand(8, 4))

    @pytest.mark.parametrize("n", [2, 16])
    def test_product(kernopt, n):
        baselines = {
            "slower": slow(0.006), "=faster": slow(0.001), "wrong": slow(0, 2), "raises": lambda: 0
        }
        case = kernopt.case(slow(0.002), slow(0.004), inputs=operands(n), baselines=baselines)
        result = case.benchmark()
        speedups = result.speedups
        assert sorted(speedups, key=speedups.get) == ["=faster", "reference", "slower"]
        assert result.tflops == pytest.approx(2 * n * 8 * 4 / result.median_us / 1e6)
        assert result.gb_per_s == pytest.approx(4 * (12 * n + 32) / result.median_us / 1e3)

    def test_declared(kernopt):
        inputs = lambda: torch.rand(3)
        result = kernopt.case(torch.neg, inputs=inputs, flops=2e6, bytes=1000).benchmark()
        with torch.inference_mode():
            square = lambda a: torch.nn.functional.linear(a, a) @ a
            counted = kernopt.case(square, square, inputs=lambda: torch.rand(4, 4)).benchmark()
        assert counted.tflops * counted.median_us * 1e6 == pytest.approx(256)
        assert 2 / result.tflops == pytest.approx(result.median_us) == 1 / result.gb_per_s
        for bad in ({"flops": 0}, {"bytes": "1"}, {"baselines": [abs]}, {"baselines": {"": abs}}):
            with pytest.raises(SetupError, match="Give|must be"):
                kernopt.case(torch.neg, inputs=inputs, **bad)

    def test_awkward_baselines(kernopt):
        calls, layer = [], torch.nn.Linear(4, 4)
        baselines = {
            "in_place": torch.relu_,
            "slow": lambda x: calls.append(time.sleep(0.3)) or x.relu(),
        }
        inputs = lambda: torch.randn(2, 4)
        case = kernopt.case(torch.relu, torch.relu, inputs=inputs, baselines=baselines)
        assert (case.benchmark().speedups.keys(), len(calls) < 10) == ({"slow", "reference"}, True)
        baselines = {"renamed": torch.nn.Sequential(layer), "same": lambda x: layer(x)}
        case = kernopt.case(layer, layer, inputs=inputs, baselines=baselines)
        assert case.benchmark("backward").speedups.keys() == {"same", "reference"}

    def test_backward(kernopt):
        forgets_b = lambda a, b: a @ b.detach() + 0 * b.sum()
        inputs = lambda: [one.requires_grad_() for one in operands(2)()]
        baselines = {"mm": torch.mm, "forgets": forgets_b}
        case = kernopt.case(torch.matmul, torch.matmul, inputs=inputs, baselines=baselines)
        assert case.benchmark("forward").speedups.keys() == {"mm", "forgets", "reference"}
        result = case.benchmark("backward")
        assert result.speedups.keys() == {"mm", "reference"}
        assert result.tflops == pytest.approx(2 * 128 / result.median_us / 1e6)
"""


def test_baselines_are_checked_timed_and_written(project):
    project.write("test_cases.py", CASES)
    files = ("--kernopt-csv=out/t.csv", "--kernopt-plot=out/t.svg", "--benchmark-json=rows.json")
    result = project.run(*QUICK, *files, "--kernopt-digest=digest.json")
    result.assert_outcomes(passed=5)
    result.stdout.fnmatch_lines(
        [
            "test_product: 0.* against the strongest baseline, =faster; * mean of 2 cases",
            "case * candidate * =faster * reference * slower * wrong*",
            "test_product?16? * ms * ms, 0.* to *, WRONG*",
            "case * speedup * TFLOP/s * GB/s *",
            "note: test_product?2?: the baseline wrong is WRONG: *",
            "note: test_product?2?: the baseline raises was not timed: it failed: TypeError*",
            "wrote out/t.csv",
        ]
    )
    rows = list(csv.DictReader((project.path / "out/t.csv").open(newline="")))
    own = {row["implementation"]: row for row in rows if row["n"] == "16"}
    assert list(own) == ["candidate", "slower", "'=faster", "wrong", "reference"]
    assert 1 < float(own["slower"]["speedup_low"]) <= float(own["slower"]["speedup"]) < 3.5
    drawn = "".join(ElementTree.parse(project.path / "out/t.svg").getroot().itertext())
    assert all(word in drawn for word in ("=faster", "wrong (wrong)", "TFLOP/s", "test_product"))
    summary = render_summary(0, read_record(project.path / "digest.json", Digest), "")
    assert ("🟧 `slower`" in summary, summary.count("```mermaid")) == (True, 1)
    assert main(["report", "rows.json"]) == 0
    page = (project.path / "rows.html").read_text()
    assert ("against the strongest baseline, =faster" in page, page.count("<img")) == (True, 1)


def test_a_references_file_declares_them_in_each_format(project):
    project.doubling().write(
        "more.py",
        """
        from reference import *
        baselines = {"added": lambda data: data + data, "reference": ref_kernel, "other": None}
        def flops(rows, columns): return rows * columns
        def bytes(tensor): return tensor.nbytes
        """,
    )
    project.write(
        "in_place.py",
        """
        import torch
        def setup(n):
            return {"inputs": {"x": torch.rand(n), "y": torch.empty(n), "n": n}, "outputs": ["y"]}
        def run_kernel(x, y, n): y.copy_(-x)
        def reference(x, y): y.copy_(-x)
        baselines = {"out": lambda y, x: torch.neg(x, out=y), "idle": lambda: None}
        baselines["built in"] = torch.neg
        """,
    )
    model = """
        import torch
        class Model(torch.nn.Linear): pass
        class ModelNew(torch.nn.Linear): pass
        def get_inputs(): return [torch.rand(2, 8)]
        def get_init_inputs(): return [8, 4]
        baselines = {"linear": torch.nn.Linear, "unmade": torch.nn.Conv2d}
        """
    project.write("models/model.py", model)
    project.write(
        "test_formats.py",
        """
        import pytest

        @pytest.mark.kernel("double.py", ref="more.py")
        @pytest.mark.shapes(rows=5, columns=3)
        def test_gpu_mode(kernel):
            result = kernel.benchmark()
            assert result.speedups.keys() == {"added", "reference"}
            assert result.tflops * result.median_us * 1e6 == pytest.approx(15)
            assert result.gb_per_s * result.median_us * 1e3 == pytest.approx(120)

        @pytest.mark.kernel("in_place.py", ref="in_place.py")
        @pytest.mark.shapes(n=5)
        def test_in_place(kernel):
            assert kernel.benchmark().speedups.keys() == {"out", "reference"}

        @pytest.mark.kernel("models/model.py", ref="models/model.py")
        @pytest.mark.parametrize("mode", ["forward", "both"])
        def test_models(kernel, mode):
            assert kernel.benchmark(mode).speedups.keys() == {"linear", "reference"}
        """,
    )
    result = project.run(*QUICK, "test_formats.py")
    result.assert_outcomes(passed=4)
    result.stdout.fnmatch_lines(["note: the reference's `bytes` is not used *tensor*"])


def test_the_reference_is_compiled_for_each_of_ten_shapes(project):
    project.write(
        "test_compiled.py",
        """
        import pytest, torch

        sizes = []
        def backend(graph, inputs):
            sizes.append(len(inputs[0]))
            return graph
        torch.compiler.set_stance(force_backend=backend)
        def twice(x): return 2 * x

        @pytest.mark.parametrize("n", range(2, 12))
        def test_twice(kernopt, n):
            case = kernopt.case(lambda x: x + x, twice, inputs=lambda: torch.rand(n))
            assert "torch.compile" in case.benchmark().speedups
            assert sizes == list(range(2, n + 1))
        """,
    )
    options = ("--kernopt-compile", "--kernopt-repeat=5", "--benchmark-max-time=0.001")
    project.run("--kernopt-checks-off=all", *options).assert_outcomes(passed=10)


def test_the_manuals_example_and_a_file_that_cannot_be_the_output(project):
    page = (Path(__file__).parents[2] / "docs/baselines.md").read_text()
    project.write("test_page.py", re.search(r"(?s)```python\n(.*?)```", page)[1])
    result = project.run("--kernopt-csv", "test_page.py")
    result.stderr.fnmatch_lines(["*--kernopt-csv is *test_page.py. Name a .csv file."])
    project.run(*QUICK, "--kernopt-plot=t.png", "-n1").assert_outcomes(passed=3)
    assert (project.path / "t.png").read_bytes().startswith(b"\x89PNG")
