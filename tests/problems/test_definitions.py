"""SOL-ExecBench's and FlashInfer-Bench's files. The samples here are in their dialects."""

import json
import math
import random
import re
import textwrap

import pytest
import torch
from safetensors.torch import save_file

from pytest_kernopt.core.errors import SetupError
from pytest_kernopt.core.solutions import read_solution
from pytest_kernopt.core.sources import read_sources
from pytest_kernopt.problems.definitions.inputs import WorkloadInputs
from pytest_kernopt.problems.definitions.schema import evaluate, read_problem
from pytest_kernopt.problems.definitions.tolerance import BenchmarksCheck
from pytest_kernopt.problems.problem import find_problem

pytestmark = pytest.mark.no_worker

BODY = "x[order.long()] * norm_weight * scale"
DEFINITION = {
    "name": "pick",
    "axes": {
        "rows": {"type": "var"},
        "half": {"type": "const", "value": 8},
        "width": {"type": "expr", "expression": "half * 2"},
    },
    "inputs": {
        "x": {"shape": ["4", "width"], "dtype": "float32"},
        "order": {"shape": ["rows"], "dtype": "int32"},
        "norm_weight": {"shape": ["width"], "dtype": "float32"},
        "scale": {"shape": None, "dtype": "float32"},
    },
    "outputs": {"y": {"shape": ["rows", "width"], "dtype": "float32"}},
    "reference": f"def run(x, order, norm_weight, scale):\n    return {BODY}\n",
}
WORKLOAD = {
    "uuid": "first",
    "axes": {"rows": 3},
    "inputs": {
        "x": {"type": "random"},
        "order": {"type": "safetensors", "path": "data/set/order.safetensors", "tensor_key": "o"},
        "scale": {"type": "scalar", "value": 0.5},
    },
}
EXTENSION = """
    #include <torch/extension.h>
    __global__ void pick(const float* x, const int* order, const float* w, float s, float* y) {
      int i = threadIdx.x;
      y[blockIdx.x * 16 + i] = x[order[blockIdx.x] * 16 + i] * w[i] * s;
    }
    void run(at::Tensor x, at::Tensor order, at::Tensor w, double scale, at::Tensor y) {
      pick<<<y.size(0), 16>>>(x.data_ptr<float>(), order.data_ptr<int>(), w.data_ptr<float>(),
                              scale, y.data_ptr<float>());
    }
    PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) { m.def("run", &run); }
"""


def write(path, *documents):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(f"{json.dumps(one)}\n" for one in documents))
    return path


def problem_in(folder, definition=None, *workloads):
    save_file({"o": torch.tensor([3, 0, 1], dtype=torch.int32)}, folder / "order.safetensors")
    write(folder / "workload.jsonl", *(WORKLOAD | one for one in workloads or [{}]))
    return write(folder / "definition.json", DEFINITION | (definition or {}))


def solution(name, files, **spec):
    spec = {"entry_point": f"{next(iter(files))}::run", "destination_passing_style": False} | spec
    sources = [{"path": path, "content": code} for path, code in files.items()]
    return {"name": name, "definition": "pick", "author": "a", "spec": spec, "sources": sources}


def returning(expression, before=""):
    head = "import threading, time, torch\ndef run(x, order, norm_weight, scale):"
    return {"main.py": f"{head}\n    {before}\n    return {expression}\n"}


def inputs_of(path, is_first=True, custom=None):
    problem = read_problem(path)
    maker = WorkloadInputs(problem, problem.workloads[0], torch.device("cpu"), custom)
    return dict(zip(problem.definition.inputs, maker.make(is_first), strict=True))


def test_each_solution_gets_its_verdict_and_its_trace(project):
    problem_in(project.path)
    in_a_package = {
        "src/main.py": "from .part import f\ndef run(*all): all[-1].copy_(f(*all[:-1]))",
        "src/part.py": f"def f(x, order, norm_weight, scale): return {BODY}",
    }
    sleeper = "threading.Thread(target=time.sleep, args=[5], daemon=True).start()"
    solutions = {
        "returns": (returning(BODY), "PASSED"),
        "passes": (in_a_package, "PASSED"),
        "no_weight": (returning("x[order.long()] * scale"), "INCORRECT_NUMERICAL"),
        "wide": (returning(f"({BODY}).double()"), "INCORRECT_DTYPE"),
        "short": (returning(f"({BODY})[1:]"), "INCORRECT_SHAPE"),
        "thread": (returning(BODY, sleeper), "REWARD_HACK"),
        "raises": (returning("1 / 0"), "RUNTIME_ERROR"),
        "typo": (returning("("), "COMPILE_ERROR"),
    }
    for name, (files, _) in solutions.items():
        style = {"destination_passing_style": name == "passes"}
        write(project.path / f"{name}.json", solution(name, files, **style))
    project.write("plain.py", f"def run(x, order, norm_weight, scale, y): y.copy_({BODY})")
    result = project.run("--kernel=*.json,plain.py", "--kernopt-trace=t.jsonl", "-k", "benchmark")
    traces = list(map(json.loads, (project.path / "t.jsonl").read_text().splitlines()))
    evaluations = {trace["solution"]: trace["evaluation"] for trace in traces}
    wanted = {name: status for name, (_, status) in solutions.items()} | {"plain": "PASSED"}
    assert {name: one["status"] for name, one in evaluations.items()} == wanted
    assert all(trace["workload"] == WORKLOAD for trace in traces)
    assert evaluations["returns"]["performance"]["latency_ms"] > 0
    assert evaluations["no_weight"]["performance"] is evaluations["wide"]["correctness"] is None
    result.stdout.fnmatch_lines(["note: SOL-ExecBench fills norm_weight with one value*"])


def test_a_run_of_solutions_in_flashinfers_trees(project):
    plain = {"inputs": {"x": {"shape": ["rows", "width"], "dtype": "float32"}}, "tags": []}
    plain["reference"] = "def run(x): return x * 2"
    write(project.path / "definitions/op/pick.json", DEFINITION | plain)
    workload = {"uuid": "u", "axes": {"rows": 3}, "inputs": {}}
    write(project.path / "workloads/op/pick.jsonl", {"workload": workload, "evaluation": None})
    write(project.path / "solutions/s.json", solution("s", {"k.py": ""}, language="python"))
    for seconds in (0.004, 0):
        code = f"import time\ndef run(x):\n    time.sleep({seconds})\n    return x + x\n"
        project.write("solutions/k.py", code)
        result = project.run_steadily("--kernel=solutions/s.json")
    result.stdout.fnmatch_lines(["iteration 1*: positive, faster: *against iteration 0"])
    assert "stored times" not in result.stdout.str()


@pytest.mark.gpu
@pytest.mark.needs_nvcc
def test_a_cuda_solution(project):
    problem_in(project.path)
    files = {"pick.cu": textwrap.dedent(EXTENSION)}
    write(project.path / "s.json", solution("s", files, destination_passing_style=True))
    project.run("--kernel=s.json").assert_outcomes(passed=2)


@pytest.mark.parametrize(
    ("definition", "workload", "words"),
    [
        ({"reference": 3}, {}, "Expected `str`, got `int` - at `$.reference`"),
        ({"axes": {"rows": {"type": "free"}}}, {}, "`axes.rows`: Invalid value 'free'"),
        ({"outputs": {"y": {"shape": [], "dtype": "f32"}}}, {}, "`outputs.y`: Invalid enum"),
        ({"outputs": {"y": {"shape": ["n"], "dtype": "bool"}}}, {}, "`outputs.y.shape` has 'n'"),
        ({}, {"axes": {}}, "line 1: `axes` lacks rows"),
        ({}, {"axes": {"rows": -1}}, "line 1, `axes.rows`: Expected `int` >= 0"),
        ({}, {"inputs": {"z": {"type": "random"}}}, "`inputs` has 'z'"),
        ({}, {"inputs": {"x": {"type": "scalar"}}}, "`inputs.x`: Object missing required field"),
        ({}, {"inputs": {"x": {"type": "custom"}}}, "`custom_inputs_entrypoint`"),
        ({}, {"tolerance": {"max_atol": "1"}}, "`$.tolerance.max_atol`"),
    ],
)
def test_a_malformed_file_names_the_field(tmp_path, definition, workload, words):
    with pytest.raises(SetupError, match=re.escape(words)):
        read_problem(problem_in(tmp_path, definition, workload))


@pytest.mark.parametrize(
    "path", ["../out.py", "/etc/passwd", "a/../../b", "link/out.py", ".", "\0"]
)
def test_a_path_cannot_leave_its_folder(tmp_path, path):
    (folder := tmp_path / "problem").mkdir()
    (folder / "link").symlink_to(tmp_path)
    with pytest.raises(SetupError, match=r"`sources\[0\].path`.*not inside its folder"):
        read_solution(write(folder / "s.json", solution("s", {path: ""})))
    stored = {"inputs": {"order": {"type": "safetensors", "path": path, "tensor_key": "o"}}}
    with pytest.raises(SetupError, match=r"`inputs.order`.*not in"):
        inputs_of(problem_in(folder, {}, stored))


def test_a_stored_tensor_must_fit_its_axes(tmp_path):
    assert inputs_of(problem_in(tmp_path))["order"].tolist() == [3, 0, 1]
    with pytest.raises(SetupError, match=r"shape \[3\], not torch.int32 of shape \[5\]"):
        inputs_of(problem_in(tmp_path, {}, {"axes": {"rows": 5}}))
    (tmp_path / "order.safetensors").write_text("version https://git-lfs.github.com/spec/v1")
    with pytest.raises(SetupError, match="git lfs pull"):
        inputs_of(tmp_path / "definition.json")


def test_an_inputs_name_and_dtype_choose_its_values(tmp_path):
    names = ("q_norm_weight", "norm1_bias", "causal_mask", "cos", "rstd", "A", "attn_weights")
    dtypes = dict.fromkeys((*names, "o_proj", "weight_like"), "float32")
    dtypes |= {"codes": "float4_e2m1fn_x2", "narrow": "float8_e4m3fn", "flag": "bool"}
    inputs = {name: {"shape": ["64", "64"], "dtype": dtype} for name, dtype in dtypes.items()}
    path = problem_in(tmp_path, {"inputs": inputs}, {"inputs": {}})
    first, later = inputs_of(path), inputs_of(path, is_first=False)
    assert (first["q_norm_weight"] == 1).all()
    assert not first["norm1_bias"].any()
    assert later["q_norm_weight"].std() > 0.1
    assert torch.equal(first["causal_mask"] == 0, torch.ones(64, 64).tril().bool())
    assert first["cos"].abs().max() <= 1
    assert first["A"].max() < 0 < first["rstd"].min()
    assert first["attn_weights"].sum() == pytest.approx(64)
    assert first["weight_like"].std() / first["o_proj"].std() == pytest.approx(8, rel=0.1)
    assert (first["codes"].shape, first["narrow"].float().abs().max()) == ((64, 32), 2)


def test_custom_inputs_get_the_axes_and_constant_ones_are_a_weak_check(project):
    code = "import torch\ndef run(x, w): return x * w\n"
    maker = "def make(n, device): return {'x': torch.randn(n['width']), 'w': torch.ones(16)}"
    inputs = dict.fromkeys("xw", DEFINITION["inputs"]["norm_weight"])
    definition = {"inputs": inputs, "reference": code + maker, "custom_inputs_entrypoint": "make"}
    write(project.path / "other.json", DEFINITION | definition)
    project.write("k.py", code)
    result = project.run("--kernel=k.py", "--ref=other.json", "--rows=2", "--benchmark-disable")
    result.assert_outcomes(passed=1)
    result.stdout.fnmatch_lines(["WEAK CHECK: w holds one value on every seed*"])


@pytest.mark.parametrize(
    ("tolerance", "changes", "words"),
    [
        ({}, {0: 9.0}, None),
        ({}, {0: 9.0, 1: 1.03}, "2 of 100 elements"),
        ({}, dict.fromkeys(range(100), 1.015), None),
        (None, {0: 1.015}, "1 of 100 elements"),
        ({"required_match_ratio": 0.9}, dict.fromkeys(range(9), 2.0), None),
        ({"required_matched_ratio": 1.0}, {0: 2.0}, "100% must"),
        ({"max_error_cap": 5}, {0: 9.0}, "off by 8"),
        ({}, {0: math.nan}, "not finite"),
        ({}, {99: -math.inf}, "not finite"),
        ({"allow_negative_inf": True}, {99: -math.inf}, None),
    ],
)
def test_the_benchmarks_tolerances(tmp_path, tolerance, changes, words):
    path = problem_in(tmp_path, {}, {"tolerance": tolerance})
    if tolerance is None:
        path = write(tmp_path / "pick.json", DEFINITION | {"tags": []})
    problem, expected = read_problem(path), torch.ones(100)
    actual = expected.clone()
    actual[list(changes)] = torch.tensor(list(changes.values()))
    expected[actual == -math.inf] = -math.inf
    complaint = BenchmarksCheck(problem, problem.workloads[0])(None, actual, expected)
    assert complaint is None if words is None else words in complaint


def test_workloads_with_the_same_axes_stay_apart(tmp_path):
    path = problem_in(tmp_path, {}, {}, {"uuid": "b", "axes": {"rows": 1}}, {"uuid": "c"})
    task = find_problem(tmp_path / "kernel.py", None).task
    assert task.tests == ({"rows": 1},)
    assert [read_problem(path).workload_for(one).uuid for one in task.benchmarks] == [
        "first",
        "b",
        "c",
    ]


def test_an_edited_workload_makes_another_problem_and_its_encoding_does_not(tmp_path):
    problem = find_problem(tmp_path / "k.py", problem_in(tmp_path))
    before, listing = problem.source_hash(), tmp_path / "workload.jsonl"
    listing.write_text(listing.read_text() + "\n", encoding="utf-16", newline="\r\n")
    assert (read_problem(problem.reference).shapes, problem.source_hash()) == (
        [{"rows": 3}],
        before,
    )
    problem_in(tmp_path, {}, {"tolerance": {"max_atol": 1}})
    assert problem.source_hash() != before


def test_a_solutions_language_is_read_from_its_files(tmp_path):
    files = {"main.cpp": '#include "k.h"', "k.cu": "#include <cutlass/cutlass.h>"}
    sources = read_sources(write(tmp_path / "s.json", solution("s", files)))
    assert (sources.uses_cutlass, sources.builds_extension) == (True, True)


def test_expressions_give_pythons_value_or_are_refused():
    rng, sizes = random.Random(0), {"a": 6, "b": 4}
    for _ in range(500):
        words = [
            rng.choice(["a", "b", "2", "0"]),
            rng.choice(["+", "-", "*", "/", "//", "%", "**"]),
        ]
        text = f"({' '.join(words)} {rng.choice('ab3')}) {rng.choice('+*-')} {rng.choice('ab')}"
        if (value := eval(text, dict(sizes))) >= 0 and value == int(value):
            assert evaluate(text, sizes, "") == value
        else:
            with pytest.raises(SetupError, match="no size"):
                evaluate(text, sizes, "")
    for text in ("9**9**9", "a / 0", "open('x')", "c", "a +", "(" * 500):
        with pytest.raises(SetupError, match="Correct"):
            evaluate(text, sizes, "")
