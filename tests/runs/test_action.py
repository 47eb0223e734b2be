"""action.yml and the workflows: linted, and run as GitHub's runner would run them."""

import os
import random
import re
import shutil
import subprocess
import sys
from pathlib import Path
from urllib.parse import unquote

import pytest
import yaml
from markdown_it import MarkdownIt

from pytest_kernopt.core.text import Table
from pytest_kernopt.runs import github
from pytest_kernopt.runs.github import Digest, Remark, locate

ROOT = Path(__file__).parents[2]
ACTION = yaml.safe_load((ROOT / "action.yml").read_text())
HOSTILE = '$(touch hacked) `touch hacked` "; touch hacked; <img src=x> | ::error::no'


class Runner:
    """Runs the action's shell steps, and plays the cache and the upload with folders."""

    def __init__(self, project, temp):
        self.project, self.temp, self.saved = project, temp / "runner", temp / "saved"

    def run(self, **given):
        shutil.rmtree(self.temp, ignore_errors=True)
        self.temp.mkdir()
        inputs = {name: each["default"] for name, each in ACTION["inputs"].items()}
        inputs |= {"python": sys.executable, "install": "false", "require-gpu": "false", **given}
        self.values = {f"inputs.{name}": value for name, value in inputs.items()}
        self.values["runner.temp"], self.log, self.status = str(self.temp), "", 0
        for step in ACTION["runs"]["steps"]:
            if step.get("if") != "inputs.install == 'true'" or inputs["install"] == "true":
                self._script(step) if "run" in step else self._use(step)
        self.summary = (self.temp / "summary").read_text()
        return self

    def obeyed(self):
        """The commands in the log, each with its properties and its message."""
        found, token = [], None
        for line in self.log.splitlines():
            if token is not None:
                token = None if line == f"::{token}::" else token
            elif command := re.fullmatch(r"\s*::([\w-]+) ?(.*?)::(.*)", line):
                name, listed, message = command.groups()
                if name == "stop-commands":
                    token = message
                else:
                    pairs = (each.split("=", 1) for each in listed.split(","))
                    found.append((name, {k: unquote(v) for k, v in pairs}, unquote(message)))
        assert token is None
        return found

    def _fill(self, text):
        return re.sub(r"\$\{\{ (.*?) \}\}", lambda found: self.values[found[1]], text)

    def _use(self, step):
        path = Path(self._fill(step["with"]["path"]))
        if "cache/restore" in step["uses"] and self.saved.exists():
            shutil.copytree(self.saved, path, symlinks=True)
        elif "cache/save" in step["uses"]:
            shutil.copytree(path, self.saved, symlinks=True, dirs_exist_ok=True)
        elif "upload-artifact" in step["uses"]:
            self.artifact = path

    def _script(self, step):
        assert "${{" not in step["run"]
        (output := self.temp / "output").write_text("")
        variables = {
            **{name: value for name, value in os.environ.items() if name != "KERNOPT_CACHE_DIR"},
            **{name: self._fill(value) for name, value in step["env"].items()},
            "GITHUB_ACTIONS": "true",
            "GITHUB_ACTION_PATH": str(self.project.path / "action"),
            "GITHUB_WORKSPACE": str(self.project.path),
            "GITHUB_OUTPUT": str(output),
            "GITHUB_STEP_SUMMARY": str(self.temp / "summary"),
            "RUNNER_TEMP": str(self.temp),
        }
        done = subprocess.run(
            ["bash", "--noprofile", "--norc", "-eo", "pipefail", "-c", step["run"]],
            cwd=self.project.path / self._fill(step.get("working-directory", ".")),
            env=variables,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        self.log, self.status = self.log + done.stdout, self.status or done.returncode
        for name, _, value in (line.partition("=") for line in output.read_text().splitlines()):
            self.values[f"steps.{step['id']}.outputs.{name}"] = value


@pytest.fixture
def runner(project, tmp_path):
    return Runner(project, tmp_path)


def html_of(text):
    return MarkdownIt("commonmark").enable("table").render(text)


def test_a_regression_and_then_a_wrong_kernel(project, runner):
    project.doubling("my kernels").sleeper("my kernels/double.py", 0.003)
    project.commit()
    project.sleeper("my kernels/double.py", 0.009)
    inputs = {"kernel": "double.py\n", "working-directory": "my kernels"}
    runner.run(**inputs, baseline="git:HEAD", args="--benchmark-max-time=0.05 -k 'rows8 or check'")
    assert runner.status == 1
    (_, place, message), (level, _, caveat) = runner.obeyed()
    assert (place["file"], place["line"]) == ("my kernels/double.py", "3")
    assert re.match(r"regressed by [\d.]+%, over the limit of 5%.*\nits time", message)
    assert (level, caveat.partition(":")[0]) == ("warning", "NOT RUN ON A GPU")
    assert runner.summary.startswith("## kernopt failed\n\n`double.py on cpu`: 1 failed, 1 passed")
    assert "<td><code>REGRESSED</code></td>" in html_of(runner.summary)
    assert {path.name for path in runner.artifact.iterdir()} == {
        "run",
        "benchmarks.json",
        "junit.xml",
    }

    project.write("my kernels/double.py", "def custom_kernel(data):\n    pass\n    return 1 / 0")
    runner.run(**inputs, args="--kernopt-tags=division")
    (_, place, message), _ = runner.obeyed()
    assert (place["line"], message) == ("3", "ZeroDivisionError: division by zero")
    assert place["title"].endswith(" and 2 others")
    memory = (runner.saved / "global_strategy_memory.json").read_text()
    assert re.search("baseline.*division", memory, re.DOTALL)


def test_inputs_and_test_names_stay_text(project, runner):
    project.write("pytest.ini", "[pytest]\nfilterwarnings = error")
    project.write(
        "test_names.py",
        f"""
        import pytest, torch
        def wrong(x): return x
        @pytest.mark.parametrize("name", [{HOSTILE!r}])
        def test_name(kernopt, name):
            print("\\n::add-mask::printed")
            name = "\\n::error::" + name
            kernopt.case(wrong, torch.neg, inputs=lambda: torch.rand(3), name=name).check()
        """,
    )
    runner.run()
    assert runner.status == 1
    (_, place, message), _ = runner.obeyed()
    assert place == {
        "title": f"test_names.py::test_name[{HOSTILE}]",
        "file": "test_names.py",
        "line": "2",
    }
    assert "<img" not in html_of(runner.summary)

    hostile = f"{HOSTILE}\n::error::no"
    runner.run(
        kernel=hostile,
        baseline=hostile,
        args="'$(touch hacked)' `id`",
        **{"max-regression": hostile},
    )
    assert runner.status == 4
    ((_, place, message),) = runner.obeyed()
    assert place["title"].startswith("kernopt could not judge")
    assert "$(touch hacked)" in message
    assert "<img" not in html_of(runner.summary)
    assert not (project.path / "hacked").exists()


@pytest.mark.install
def test_it_installs_itself(project, runner, monkeypatch, tmp_path):
    for name in ("pytest_kernopt", "setup.cfg", "pyproject.toml", "README.md"):
        (project.path / "action").mkdir(exist_ok=True)
        (shutil.copytree if name == "pytest_kernopt" else shutil.copy)(
            ROOT / name, project.path / "action" / name
        )
    monkeypatch.setenv("PIP_NO_DEPS", "1")
    monkeypatch.setenv("PIP_TARGET", str(tmp_path / "site"))
    project.write("tests/test_plain.py", "def test_plain(): assert True")
    runner.run(install="true", args="tests")
    assert (runner.status, runner.summary.splitlines()[0]) == (0, "## kernopt passed")
    assert (tmp_path / "site/pytest_kernopt/runs/github.py").is_file()


@pytest.mark.skipif(not shutil.which("actionlint"), reason="needs actionlint on PATH")
def test_actionlint_finds_nothing(project):
    shutil.copy(ROOT / "action.yml", project.path)
    workflows = shutil.copytree(ROOT / ".github/workflows", project.path / ".github/workflows")
    shutil.copy(ROOT / "examples/github/kernels.yml", workflows)
    project.write(".github/actionlint.yaml", "self-hosted-runner: {labels: [gpu]}")
    # It reads no action's steps, so they are shown to it as a workflow's.
    inputs = {name: {"type": "string"} for name in ACTION["inputs"]}
    job = {"runs-on": "ubuntu-latest", "steps": ACTION["runs"]["steps"]}
    steps = {"on": {"workflow_call": {"inputs": inputs}}, "jobs": {"action": job}}
    (workflows / "steps.yml").write_text(yaml.safe_dump(steps))
    project.commit()
    linted = subprocess.run(["actionlint"], capture_output=True, text=True)
    assert (linted.returncode, linted.stdout) == (0, "")


def test_any_text_is_one_command_and_comes_back_whole(runner, tmp_path):
    rng, runner.log = random.Random(5), ""
    for _ in range(300):
        text = (
            "x"
            + "".join(rng.choices(["%", "%0A", ":", "::", ",", "=", "\n", "é", "y"], k=12))
            + "x"
        )
        runner.log = github.annotation(
            "error", Remark("t", text, str(tmp_path / text), 2), tmp_path
        )
        assert runner.obeyed() == [("error", {"title": "t", "file": text, "line": "2"}, text)]
    assert "file=" not in github.annotation("error", Remark("t", "m", "/elsewhere.py", 1), tmp_path)


def test_a_huge_session_keeps_its_verdict_within_githubs_limits(tmp_path):
    rows = [("\N{SNOWMAN}" * 999,) * 5 + ("ok",)] * 3000 + [("last",) * 5 + ("REGRESSED",)]
    gate = Table(tuple(rows), (*["NO BASELINE: x"] * 3000, "GATE FAILED"))
    failures = tuple(Remark(str(number), "m" * 99_999) for number in range(500))
    digest = Digest("t", {"failed": 500}, (gate,), failures, (), True)
    text = github.render_summary(1, digest, "")
    assert len(text.encode()) < 1 << 20
    assert "GATE FAILED" in text
    assert "REGRESSED" in text
    assert len(github.annotations_of(digest, tmp_path)) == 20


@pytest.mark.parametrize(
    ("message", "line"),
    [
        ("k.cu(4): warning #177-D: unused\nk.cu(9): error: expected a ';'", 9),
        ("reads past x, at k.cu:12", 12),
        ('  File "/a/k.cu", line 7, in f', 7),
        ("wrong at other_k.cu:5", 3),
    ],
)
def test_a_failure_finds_its_line(tmp_path, message, line):
    (kernel := tmp_path / "k.cu").write_text('// void solve(\n\nextern "C" void solve() {}')
    assert locate([str(kernel)], message, "") == (kernel, line)
