"""The Python contracts, and telling them apart."""

import os
import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from pytest_kernopt.core.sources import unbound_names
from pytest_kernopt.problems import models

pytestmark = pytest.mark.no_worker

SETUP = """
    import torch

    def setup(*, seed=None, **dims):
        torch.manual_seed(seed)
        x = torch.randn(dims["rows"], dims.get("cols", 4), device="cuda")
        inputs = {"x": x, "y": torch.zeros_like(x), "alpha": 2.0, "seed": seed}
        return {"inputs": inputs, "outputs": ["y"]}

    def run_kernel(x, y, alpha, seed):
        print("seed", seed)
        y.copy_(x * alpha * ERROR)

    ERROR = 1.00005
"""
MODEL = """
    import torch
    from torch import nn

    class Model(nn.Module):
        def __init__(self, width):
            super().__init__()
            self.first, self.second = nn.Linear(width, width), nn.Linear(width, width)
            self.norm, self.dropout = nn.BatchNorm1d(width), nn.Dropout(0.5)

        def forward(self, x, rows, scale):
            return self.dropout(self.norm(self.second(self.first(x).relu())))[rows] * scale

    batch_size, width = 1 << 30, 8
    input_shape = (batch_size, width)

    def get_inputs():
        return [torch.rand(input_shape), torch.randint(0, batch_size, (3,)), 0.5]

    def get_init_inputs():
        return [width]
"""
MODEL_NEW = """
    from torch import nn
    import torch.nn.functional as F

    class ModelNew(nn.Module):
        def __init__(self, width):
            super().__init__()
            {layers}

        def forward(self, x, rows, scale):
            x = F.batch_norm({body}, None, None, training=True)
            return F.dropout(x, 0.5)[rows] * scale
"""


def test_setup_and_run_kernel(project):
    project.write("k.py", SETUP)
    project.write("ref.py", "def reference(x, y, alpha, **rest): y.copy_(x.mul_(alpha))")
    command = ("--kernel=k.py", "--ref=ref.py", "--rows=1_000", "--benchmark-json=out.json")
    result = project.run(*command, "--backend=cuda", "--seed=7", "--warmup=2", "--repeat=9")
    result.assert_outcomes(passed=1)
    result.stdout.fnmatch_lines_random(["seed 7", "NOT CHECKED: the reference changes x, and the*"])
    assert project.json("out.json")["benchmarks"][0]["stats"]["rounds"] == 9

    project.write("ref.py", "atol = 0\nrtol = 1e-5\ndef reference(x, y): y.copy_(x * 2)")
    result = project.run(*command)
    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines(["k.py on rows1000 is wrong: * in y (float32, shape ?1000, 4?)"])


def test_both_sides_can_be_called_by_name(project):
    project.write("k.py", SETUP)
    project.write("reference.py", "def reference(x, y, **rest): y.copy_(x * 2)")
    project.write(
        "test_k.py",
        """
        import pytest, torch
        @pytest.mark.kernel("k.py")
        @pytest.mark.shapes(rows=2)
        def test_direct(kernel, reference):
            x, ours, theirs = torch.ones(2), torch.zeros(2), torch.zeros(2)
            kernel(x=x, y=ours, alpha=2.0, seed=0)
            reference(x=x, y=theirs)
            assert ours.round().tolist() == theirs.tolist() == [2, 2]
        """,
    )
    project.run().assert_outcomes(passed=1)


@pytest.mark.parametrize(
    ("args", "change", "reference", "message"),
    [
        ("--row=1", None, "y.copy_(x)", "*--row is neither*dimensions are: seed, rows, cols."),
        ("", None, "y.copy_(x)", "setup in k.py needs rows. Give each dimension*"),
        ("--rows=1", None, "return 2 * x", "the reference wrote to no output (y)*"),
        ("--rows=1", ('["y"]', "[]"), "y.copy_(x)", "setup in k.py lists no outputs*"),
        ("--rows=1", ('["y"]', '["alpha"]'), "y.copy_(x)", "*lists the output 'alpha', which*"),
        ("--rows=1e12", None, "y.copy_(x)", "the shape does not fit in memory*14,901.2 GiB*"),
        (
            "--rows=1",
            ("def setup", "def prepare"),
            "pass",
            "*k.py fits no format*custom_kernel*setup*ModelNew*.cu*solve*: prepare, run_kernel.",
        ),
    ],
    ids=range(7),
)
def test_what_is_not_the_kernels_fault(project, args, change, reference, message):
    project.write("k.py", SETUP.replace(*change) if change else SETUP)
    project.write("reference.py", f"def reference(x, y, **rest): {reference}")
    result = project.run("--kernel=k.py", *args.split())
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    pytest.LineMatcher(result.outlines + result.errlines).fnmatch_lines([message])
    assert not project.runs()


def test_the_reference_decides_between_contracts_and_hidden_names(project):
    project.doubling().write("both.py", SETUP + "    def custom_kernel(data): return data * 2")
    project.write("starred.py", "from both import *")
    project.write("in place/ref.py", "def reference(x, y): y.copy_(x * 2)")
    project.run("--kernel=both.py").assert_outcomes(passed=3)
    project.run("--kernel=starred.py").assert_outcomes(passed=3)
    (project.path / "task.yml").unlink()
    project.run("--kernel=both.py", "--ref=in place/ref.py", "--rows=2").assert_outcomes(passed=1)


@pytest.mark.parametrize(
    ("layers", "body", "outcome", "note"),
    [
        (
            "self.a, self.b = nn.Linear(width, width), nn.Linear(width, width)",
            "self.b(self.a(x).relu())",
            "passed",
            None,
        ),
        (
            "self.second, self.first = nn.Linear(width, width), nn.Linear(width, width)",
            "self.second(self.first(x).relu())",
            "passed",
            "the seed gave ModelNew other weights, so Model's were copied: second.weight*",
        ),
        (
            "self.first, self.second = nn.Linear(width, width), nn.Linear(width, width); "
            "self.first.weight.data = self.first.weight.data.t().contiguous()",
            "self.second((x @ self.first.weight + self.first.bias).relu())",
            "passed",
            "ModelNew keeps its own values of first.weight",
        ),
        (
            "self.first, self.second = nn.Linear(width, width), nn.Linear(width, width); "
            "self.first.weight.data = self.first.weight.data.t().contiguous(); nn.Linear(2, 2)",
            "self.second((x @ self.first.weight + self.first.bias).relu())",
            "passed",
            "ModelNew keeps its own values of first.weight",
        ),
        (
            "self.a = nn.Linear(width, width)",
            "self.a(x)",
            "failed",
            "ModelNew draws other random numbers than Model, and has no first.weight*",
        ),
    ],
    ids=["renamed", "reordered", "transposed", "draws-more", "wrong"],
)
def test_kernelbench_weights(project, layers, body, outcome, note):
    project.write("level2/7_Linear ReLU.py", MODEL)
    project.write("new.py", MODEL_NEW.format(layers=layers, body=body))
    result = project.run("--kernel=new.py", "--ref=level2/7_Linear ReLU.py", "--batch_size=16")
    result.assert_outcomes(**{outcome: 1})
    if note:
        result.stdout.fnmatch_lines([f"note: {note}"])
    else:
        result.stdout.no_fnmatch_line("note: *weight*")


def test_kernelbench_dimensions_reach_an_edited_copy_of_the_problem(project):
    project.write("problem.py", MODEL)
    copy = MODEL.replace("Model", "ModelNew").replace("first(x)", "first(x.view(input_shape))")
    project.write("new.py", copy)
    for reference in (["--ref=problem.py"], []):
        project.run("--kernel=new.py", *reference, "--batch_size=16").assert_outcomes(passed=1)


def test_kernelbench_candidates_have_the_references_names_and_the_asked_dtype(project):
    project.write(
        "problem.py",
        """
        import torch
        rows = 4
        dtype = torch.float32
        class Model(torch.nn.Module):
            def __init__(self):
                super().__init__()
                self.scale = torch.nn.Parameter(torch.rand(8))
            def forward(self, x, order): return x[order] * self.scale
        def get_inputs(): return [torch.rand(rows, 8, dtype=dtype), torch.randperm(rows)]
        def get_init_inputs(): return []
        """,
    )
    project.write(
        "new.py",
        """
        class ModelNew(Model):
            def forward(self, x, order):
                assert (x.dtype, self.scale.dtype) == (torch.bfloat16,) * 2
                return self.scale * x.index_select(0, order).view(rows, 8)
        """,
    )
    project.write("task.yml", "tests: [{rows: 3}, {rows: 5}]")
    command = ("--kernel=new.py", "--ref=problem.py")
    result = project.run(*command, "--kernopt-dtype=bf16")
    result.assert_outcomes(passed=2)
    result.stdout.fnmatch_lines(["PASSED *rows3-dtype*bf16*"])
    plain = (project.path / "problem.py").read_text().replace("dtype = torch.float32", "")
    project.write("problem.py", plain.replace(", dtype=dtype", ""))
    project.run(*command, "--dtype=bfloat16", "-k", "rows3").assert_outcomes(passed=1)
    refused = project.run(*command, "--dtype=int4")
    assert refused.ret == pytest.ExitCode.USAGE_ERROR
    refused.stdout.fnmatch_lines(["*the dtype is 'int4'. Give float16, bfloat16, float32*"])


def test_only_the_names_that_a_file_lacks_are_inherited():
    source = b"import a\nb = 1\nclass C(D):\n def f(self, e): return a, b, e, g.h, __name__, C"
    assert unbound_names(source) == {"D", "g"}
    assert unbound_names(b"def (") == set()


def test_kernelbench_in_a_suite(project):
    project.write("problem.py", MODEL)
    project.write("new.py", "from problem import Model as ModelNew")
    project.write(
        "test_model.py",
        """
        import pytest, torch
        pytestmark = pytest.mark.kernel("new.py", ref="problem.py")

        @pytest.mark.shapes(batch_size=[4, 5])
        def test_small(kernel, reference, shape):
            inputs = reference.get_inputs()
            assert len(inputs[0]) == shape["batch_size"]
            assert kernel(*inputs).shape == reference(*inputs).shape == (3, 8)

        def test_as_published(kernel): kernel.check()
        """,
    )
    result = project.run()
    result.assert_outcomes(passed=2, skipped=1)
    result.stdout.fnmatch_lines(["NOT RUN: 1 test: a shape for a GPU*"])


def write_task(project, name, factor, answer, more=""):
    """A GPU MODE folder, whose utils.py is not the one that it lists."""
    project.write(f"{name}/shared/helpers.py", f"from task import input_t\nFACTOR = {factor}")
    project.write(f"{name}/op/utils.py", "raise ImportError('not listed')")
    project.write(f"{name}/op/task.py", f"input_t = {name!r}")
    project.write(
        f"{name}/op/problem.py",
        f"""
        import torch
        from utils import FACTOR

        def generate_input(size, seed):
            generator = torch.Generator(device="cuda").manual_seed(seed)
            return torch.rand(size, device="cuda", generator=generator)

        def ref_kernel(data):
            import utils
            assert utils.input_t == {name!r}
            return data * FACTOR

        def check_implementation(data, output):
            good = torch.equal(output, ref_kernel(data))
            return {answer}
        """,
    )
    project.write(
        f"{name}/op/task.yml",
        f"""
        files:
          - {{"name": "submission.py", "source": "@SUBMISSION@"}}
          - {{"name": "task.py", "source": "task.py"}}
          - {{"name": "utils.py", "source": "../shared/helpers.py"}}
          - {{"name": "reference.py", "source": "problem.py"}}
          - {{"name": "eval.py", "source": "../eval.py"}}
        lang: "py"
        tests: [{{size: 3, seed: 1}}]
        benchmarks: [{{size: 4, seed: 2}}, {{size: 5, seed: 3}}]
        {more}
        """,
    )
    for folder, result in (("correct", "data * utils.FACTOR"), ("wrong", "data")):
        project.write(
            f"{name}/op/solutions/{folder}/k.py",
            f"""
            from task import input_t
            def custom_kernel(data):
                import utils
                assert input_t == {name!r}
                return {result}
            """,
        )


def test_two_task_folders_in_one_session(project):
    write_task(project, "one", 2, "good, 'Maximum error: 0.0'")
    write_task(project, "two", 3, "'' if good else 'mismatch'")
    tests = (
        f'@pytest.mark.kernel("{task}/op/solutions/{folder}/k.py")\n'
        f"def test_{task}_{folder}(kernel): kernel.check()"
        for folder in ("correct", "wrong")
        for task in ("one", "two")
    )
    project.write("test_tasks.py", "\n".join(["import pytest", *tests]))
    result = project.run("test_tasks.py")
    result.assert_outcomes(passed=6, failed=6)
    result.stdout.no_fnmatch_line("FAILED *_correct*")
    assert result.stdout.str().count("is wrong: check_implementation") >= 6


@pytest.mark.parametrize(
    ("more", "outcome"),
    [("", "positive"), ("ranking_by: geom", "negative"), ("ranking_by: mean", "positive")],
)
def test_ranking_by(project, more, outcome):
    write_task(project, "one", 2, "good", more)
    for milliseconds in ({4: 1, 5: 80}, {4: 20, 5: 20}):
        project.write(
            "one/op/k.py",
            f"""
            import time
            def custom_kernel(data):
                time.sleep({milliseconds}.get(len(data), 0) / 1000)
                return data * 2
            """,
        )
        quick = ("--warmup=0", "--repeat=11", "--kernopt-checks-off=all")
        project.run("--kernel=one/op/k.py", *quick).assert_outcomes(passed=3)
    (manifest,) = project.path.glob("one/op/optimize_runs/run_*/run_manifest.json")
    assert project.json(manifest)["iterations"][1]["strategy"]["outcome"] == outcome


@pytest.mark.needs_worker
def test_a_tasks_timeouts(project):
    write_task(project, "one", 2, "good", "test_timeout: 2\n        benchmark_timeout: 60")
    project.write(
        "one/op/k.py",
        """
        import time
        slept = []
        def custom_kernel(data):
            slept.append(time.sleep(0 if slept else 3))
            return data * 2
        """,
    )
    result = project.run("--kernel=one/op/k.py")
    result.assert_outcomes(failed=1, passed=2)
    result.stdout.fnmatch_lines(["hung: still running after 2 s*"])


def test_load_inline_gets_past_the_lock_of_a_killed_build(project, monkeypatch):
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(project.path / "extensions"))
    project.doubling().write("extensions/factor/lock", "")
    candidate = """
        import ctypes
        from torch.utils.cpp_extension import load_inline
        library = load_inline("factor", 'extern "C" int factor() { return 2; }', CUDA
                              is_python_module=False, no_implicit_headers=True)
        def custom_kernel(data): return data * ctypes.CDLL(library).factor()
    """
    project.write("k.py", candidate.replace("CUDA", ""))
    project.run("--kernel=k.py", "--kernopt-build-timeout=100").assert_outcomes(passed=3)

    project.write("k.py", candidate.replace("CUDA", "").replace("return 2", "return two"))
    result = project.run("--kernel=k.py")
    result.stdout.fnmatch_lines(["*error: *two* was not declared*", "k.py did not build in an*"])

    project.write("k.py", candidate.replace("CUDA", "'__global__ void kernel() {}',"))
    result = project.run("--kernel=k.py")
    result.stdout.fnmatch_lines(["NOT RUN: 3 tests: the CUDA extension factor is built only*"])


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "gbk"])
def test_python_files_as_people_save_them(project, encoding):
    project.doubling("mes données")
    path = project.path / "mes données/double.py"
    path.write_text(f"{path.read_text()}\n\n# 两倍, размер", encoding, newline="\r\n")
    result = project.run(f"--kernel={os.path.relpath(path)}")
    if encoding == "utf-8-sig":
        result.assert_outcomes(passed=3)
    else:
        result.stderr.fnmatch_lines(["*double.py is not UTF-8 text*Save it as UTF-8."])


def test_both_models_get_the_same_numbers_from_python_and_numpy():
    class Model(torch.nn.Module):
        def __init__(self, scale):
            super().__init__()
            self.drawn = scale, np.random.rand()

    problem = SimpleNamespace(get_init_inputs=lambda: [random.random()])
    old, new, other = (
        models.construct_model(problem, Model, seed, "cpu", None).model.drawn for seed in (1, 1, 2)
    )
    assert old == new != other


def test_a_parameter_made_before_a_layer_and_not_after_it_is_copied():
    class Model(torch.nn.Module):
        def __init__(self, shift_first):
            super().__init__()
            makers = {
                "layer": lambda: torch.nn.Linear(16, 16),
                "shift": lambda: torch.nn.Parameter(torch.rand(16)),
            }
            for name in sorted(makers, reverse=shift_first):
                setattr(self, name, makers[name]())

    old, new = (models.construct(Model, [first], seed=1) for first in (False, True))
    assert "copied" in models.equalise(old, new)[0]
    torch.testing.assert_close(new.model.state_dict(), old.model.state_dict(), atol=0, rtol=0)
