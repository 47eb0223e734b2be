"""`kernopt capture` and `kernopt swap` on real programs, and the problems that come of them."""

import json
import shlex
import statistics
import sys

import pytest

from pytest_kernopt.cli.main import main

pytestmark = pytest.mark.no_worker

# The fixture's quicker Python has started already, and so would not be watched.
PYTHON = sys.executable
LAYERS = """
    import time, torch

    def pick(table, rows, mask, *, scale=0.5, kind=torch.float32):
        return (table[rows] * scale + mask).softmax(-1).to(kind)

    class Norm(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.weight, self.pause = torch.nn.Parameter(torch.ones(16)), 0.002

        def forward(self, x):
            time.sleep(self.pause)
            return x * x.square().mean(-1, keepdim=True).rsqrt() * self.weight
"""
TRAIN = """
    import os, sys, torch
    from layers import Norm, pick

    SHIFT = 0.25

    def shifted(x): return x + SHIFT

    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(16, 16), Norm(), torch.nn.SiLU())
    table, mask = torch.randn(50, 32)[:, ::2], (torch.arange(16) > 9) * -1e9
    for step in range(20):
        rows = torch.randint(50, (6 if step % 5 else 3,))
        loss = model(shifted(pick(table, rows, mask.expand(len(rows), 16)))).square().sum()
        loss.backward()
    print(f"loss {loss.item():.6f} {torch.rand(()).item():.6f}", flush=True)
    if "crash" in sys.argv:
        os.kill(os.getpid(), 9)
    sys.exit(int(os.environ.get("STATUS", 0)))
"""
FAST_NORM = """
    import torch

    class Norm(torch.nn.Module):
        def forward(self, x):
            return torch.nn.functional.rms_norm(x, [16], {weight}, 0)
"""
NOTES_THE_LOCK = """
    import os, re
    held = re.findall(rf"(READ|WRITE) +{os.getppid()} \\S+ 1 1$", open("/proc/locks").read(), re.M)
    with open("modes", "a") as modes:
        print(*held, file=modes)
"""


@pytest.fixture
def program(project):
    project.write("layers.py", LAYERS)
    project.write("train.py", TRAIN)
    return project


def watch(capfd, *arguments, program_gets=()):
    capfd.readouterr()
    status = main([*arguments, "--", PYTHON, "train.py", *program_gets])
    return status, *capfd.readouterr()


def test_from_a_ranking_to_a_faster_program(program, capfd, monkeypatch):
    alone = program.pytester.run(PYTHON, "train.py").stdout.str()
    monkeypatch.setenv("STATUS", "3")
    status, out, err = watch(capfd, "capture", "--json")
    assert (status, err.strip()) == (3, alone)
    profile = json.loads(out)
    norms = [row for row in profile["modules"] if row["name"] == "Norm"]
    assert [(row["shape"], row["calls"]) for row in norms] == [("6x16", 16), ("3x16", 3)]
    assert 0.3 < norms[0]["share"] < 1
    assert 0.9 < norms[0]["most_saved_us"] / norms[0]["time_us"] < 1
    ops = {row["name"] for row in profile["ops"]}
    assert ("aten::linear" in ops, "aten::as_strided" in ops) == (True, False)

    monkeypatch.delenv("STATUS")
    assert main(shlex.split(norms[0]["command"])[1:]) == 0
    assert capfd.readouterr().out.strip() == alone
    program.write("fast.py", FAST_NORM.format(weight="self.weight"))
    program.write("no_weight.py", FAST_NORM.format(weight="None"))
    kernels = "--kernel=norm_problem/mine.py,fast.py,no_weight.py"
    result = program.run(kernels, "--ref=norm_problem", "-k", "check")
    result.assert_outcomes(passed=4, failed=2, deselected=6)
    result.stdout.fnmatch_lines(["4 cases matched the reference's gradients too"])

    program.write("fast.py", FAST_NORM.format(weight="self.weight") + NOTES_THE_LOCK)
    before = sorted(program.path.rglob("*.py*"))
    status, out, _ = watch(capfd, "swap", "layers:Norm=fast.py", "--json")
    assert (program.path / "modes").read_text().split() == ["READ", *["WRITE"] * 5]
    swapped = json.loads(out)
    assert (status, sorted(program.path.rglob("*.py*"))) == (0, before)
    errors = {error["name"]: error["relative"] for error in swapped["errors"]}
    assert errors.keys() == {"output", "gradient of weight", "gradient of x"}
    assert max(errors.values()) < 1e-5
    assert (
        swapped["times"]["calls"]["speedup"]["value"]
        > swapped["times"]["program"]["speedup"]["value"]
        > 1
    )


def test_a_crash_keeps_the_calls_of_a_function_that_was_imported_by_name(program, capfd):
    status, _, err = watch(capfd, "capture", "layers:pick", "--output=p", program_gets=["crash"])
    assert (status, err.splitlines()[0]) == (137, "recorded 20 calls of layers:pick")
    mine = (program.path / "p/mine.py").read_text()
    assert "def pick(table, rows, mask, *, scale=0.5, kind=torch.float32):" in mine
    first, second = program.json("p/calls.json")["calls"]
    assert [(one["count"], len(one["samples"])) for one in (first, second)] == [(16, 2), (4, 1)]
    assert [one["strides"] for one in first["samples"][0]["args"]] == [[32, 2], [1], [0, 1]]
    program.write(
        "p/slow.py",
        """
        import time, layers
        def pick(table, rows, mask, **others):
            time.sleep(0.01 if len(rows) == 3 else 0.001)
            return layers.pick(table, rows, mask, **others)
        """,
    )
    assert program.run("--kernel=p/slow.py", "-k", "benchmark", "--kernopt-strict").ret == 0
    (run,) = program.path.glob("p/optimize_runs/run_*")
    (iteration,) = json.loads((run / "run_manifest.json").read_text())["iterations"]
    cases = json.loads((run / "iter_v0/benchmark_result.json").read_text())["tests"]
    rare, usual = (statistics.median(test["cases"][0]["timing"]["samples_us"]) for test in cases)
    assert iteration["median_us"] == pytest.approx(0.2 * rare + 0.8 * usual)


@pytest.mark.parametrize("target", ["train.py:shifted", "aten::silu", "aten::linear"])
def test_a_function_of_the_script_and_an_op(program, capfd, target):
    status, _, err = watch(capfd, "capture", target, "--output=p", "--max-size=1K")
    assert status == 0
    assert "recorded 20 calls" in err
    assert sum(path.stat().st_size for path in program.path.glob("p/values/*")) <= 1024
    result = program.run("--kernel=p/mine.py", "-k", "check")
    result.assert_outcomes(passed=2, deselected=2)
    result.stdout.no_fnmatch_line("loss *")


def test_a_custom_ops_problem_imports_what_defines_it(program, capfd):
    program.write(
        "own_ops.py",
        """
        import torch
        library = torch.library.Library("own", "DEF")
        library.define("twice(Tensor x) -> Tensor")
        library.impl("twice", lambda x: x + x, "CompositeExplicitAutograd")
        """,
    )
    program.write("train.py", "import torch, own_ops; torch.ops.own.twice(torch.randn(9))")
    assert watch(capfd, "capture", "own::twice", "--output=p")[0] == 0
    program.run("--kernel=p/mine.py", "-k", "check").assert_outcomes(passed=1, deselected=1)


def test_a_wrong_candidate_is_not_timed(program, capfd):
    program.write("wrong.py", "def silu(x): return x.relu()")
    status, out, _ = watch(capfd, "swap", "aten::silu=wrong.py")
    assert (status, "WRONG: output is off by" in out, "NOT TIMED" in out) == (1, True, True)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("capture python train.py", "The program comes after --"),
        ("capture layers.pick --output=p -- x", "names no function"),
        ("capture layers:pick -- x", "needs --output"),
        ("capture layers:pick --output=. -- x", "would be overwritten"),
        ("capture layers:pick --output=p --max-size=lots -- x", "--max-size is 'lots'"),
        ("capture layers:pick --output=p -- ./missing", "cannot be run"),
        ("capture json:loads --output=p -- PYTHON -c 'import json'", "never called json:loads"),
        ("capture json:laods --output=p -- PYTHON -c 'import json'", "json:laods is nothing"),
        ("capture -- PYTHON -I -c pass", "leave out -I"),
        ("swap layers:pick=train.py --runs=2 -- x", "--runs is 2"),
        ("swap layers:other=layers.py -- x", "must define other"),
        ("swap layers:pick=layers.py -- PYTHON -c 1/0", "exits with 1 by itself"),
    ],
)
def test_a_mistake_is_named_and_leaves_nothing(program, capfd, arguments, words):
    assert main(shlex.split(arguments.replace("PYTHON", PYTHON))) == 4
    assert words in capfd.readouterr().err
    assert not (program.path / "p").exists()


@pytest.mark.gpu
def test_a_transformers_norm_on_the_gpu(project, capfd):
    pytest.importorskip("transformers")
    project.example("transformer")
    target = "transformers.models.llama.modeling_llama:LlamaRMSNorm"
    profile = json.loads(watch(capfd, "capture", "--json")[1])
    assert 0.05 < next(row for row in profile["modules"] if target in row["command"])["share"] < 0.5
    assert watch(capfd, "capture", target, "--output=p")[0] == 0
    assert project.run("--kernel=triton_norm.py", "--ref=p", "--kernopt-mode=both").ret == 0
    status, out, _ = watch(capfd, "swap", f"{target}=triton_norm.py", "--json")
    assert (status, json.loads(out)["times"]["program"]["speedup"]["low"] > 1) == (0, True)
