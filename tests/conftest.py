import json
import os
import shutil
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path
from xml.etree import ElementTree

import preloaded
import pytest
import torch

from pytest_kernopt.backends.nvcc import toolchain
from pytest_kernopt.core.errors import SetupError

EXAMPLES = Path(__file__).parents[1] / "examples"

REFERENCE = """
    import torch

    def generate_input(rows, columns, seed):
        device = "cuda" if torch.cuda.is_available() else "cpu"
        generator = torch.Generator(device).manual_seed(seed)
        return torch.rand(rows, columns, device=device, generator=generator) + 1

    def ref_kernel(data):
        return data * 2
"""
TASK = """
    tests:
      - {rows: 3, columns: 5, seed: 1}
    benchmarks:
      - {rows: 8, columns: 16, seed: 2}
      - {rows: 16, columns: 16, seed: 3}
"""
CANDIDATE = """
    def custom_kernel(data):
        return data + data
"""


_STARTS_PROCESS = {"subprocess.Popen", "os.fork", "os.system", "os.posix_spawn"}
_NEEDS_PROCESS = {"gpu", "install", "needs_nvcc", "needs_cutlass", "needs_ncu"}
_quick_tests_processes = None


def _note_process(event, arguments):
    if _quick_tests_processes is not None and event in _STARTS_PROCESS:
        _quick_tests_processes.append(arguments[:2])


sys.addaudithook(_note_process)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """Keep the quick tier, `-m "not slow"`, free of subprocesses."""
    global _quick_tests_processes
    started = _quick_tests_processes = None if item.get_closest_marker("slow") else []
    try:
        result = yield
    finally:
        _quick_tests_processes = None
    assert not started, f"mark this test `slow`, since it starts a process: {started[0]}"
    return result


def pytest_itemcollected(item):
    markers = {marker.name for marker in item.iter_markers()}
    if "pytester" in item.fixturenames or markers & _NEEDS_PROCESS:
        item.add_marker(pytest.mark.slow)
    if item.get_closest_marker("gpu") and item.config.pluginmanager.has_plugin("xdist"):
        item.add_marker(pytest.mark.xdist_group("gpu"))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs an NVIDIA GPU")
    if item.get_closest_marker("needs_ncu") and not shutil.which("ncu"):
        pytest.skip("needs ncu on PATH")
    try:
        if item.get_closest_marker("needs_nvcc") or item.get_closest_marker("needs_cutlass"):
            toolchain.find_nvcc(None)
        if item.get_closest_marker("needs_cutlass"):
            toolchain.find_cutlass()
    except SetupError as error:
        # In CI, a skip would hide that nothing was compiled.
        (pytest.fail if os.environ.get("KERNOPT_TESTS_MUST_COMPILE") else pytest.skip)(str(error))


# Enough that a few spikes do not widen a median's interval.
STEADY = ("--kernopt-warmup=0", "--kernopt-repeat=21")


class Project:
    """A user's folder, with pytest run on it in a real subprocess."""

    def __init__(self, pytester, has_worker):
        self.has_worker = has_worker
        self.path = pytester.path
        self.pytester = pytester

    def write(self, name, text):
        path = self.path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text).lstrip("\n"), encoding="utf-8")
        return path

    def doubling(self, folder="."):
        """A problem, and a correct candidate double.py."""
        self.write(f"{folder}/reference.py", REFERENCE)
        self.write(f"{folder}/task.yml", TASK)
        self.write(f"{folder}/double.py", CANDIDATE)
        return self

    def sleeper(self, name, seconds, factor=2):
        """A candidate for the doubling problem whose time is known."""
        body = f"def custom_kernel(data):\n    time.sleep({seconds})\n    return data * {factor}\n"
        return self.write(name, f"import time\n\n{body}")

    def example(self, name):
        ignore = shutil.ignore_patterns("optimize_runs", ".*", "__pycache__")
        shutil.copytree(EXAMPLES / name, self.path, dirs_exist_ok=True, ignore=ignore)
        return self

    def run(self, *args):
        isolation = () if self.has_worker else ("--kernopt-no-isolation",)
        args = (*isolation, "--benchmark-max-time=0.05", "-rA", *args)
        return self.pytester.runpytest_subprocess(*args, timeout=500)

    def run_steadily(self, *args):
        return self.run(*STEADY, *args)

    def commit(self, branch="main"):
        name = ("-c", "user.name=test", "-c", "user.email=test@example.com")
        for command in (
            ("init", "-qb", branch),
            ("add", "-A"),
            (*name, "commit", "-qm", "a version"),
        ):
            subprocess.run(["git", *command], cwd=self.path, check=True)

    def failures(self, junit="out.xml"):
        cases = ElementTree.parse(self.path / junit).iter("testcase")
        return {each.get("name"): f.get("message") for each in cases for f in each.iter("failure")}

    def kernopt(self, *args):
        return self.pytester.run(sys.executable, "-m", "pytest_kernopt", *args, timeout=500)

    def json(self, name):
        return json.loads((self.path / name).read_text(encoding="utf-8"))

    def runs(self):
        return sorted(self.path.glob("optimize_runs/run_*"))

    def manifest(self):
        return self.json(self.runs()[-1] / "run_manifest.json")


@pytest.fixture(scope="session")
def preloaded_python():
    # The folder is not pytest's, since a socket's path must be short.
    with tempfile.TemporaryDirectory() as folder, preloaded.serving(Path(folder)) as program:
        yield program


@pytest.fixture
def project(pytester, monkeypatch, request, tmp_path_factory):
    for name in ("PYTEST_XDIST_WORKER", "PYTEST_XDIST_WORKER_COUNT", "TRITON_INTERPRET"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("COLUMNS", "200")
    # anyio comes with mcp, and is slow to load.
    monkeypatch.setenv("PYTEST_ADDOPTS", "-p no:anyio -p no:randomly")
    # Tests run side by side, where each one's pool of threads would spin against the others'.
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path_factory.getbasetemp() / "triton"))
    monkeypatch.setenv("KERNOPT_CACHE_DIR", str(tmp_path_factory.getbasetemp() / "builds"))
    if not request.node.get_closest_marker("gpu"):
        # Or tests that run side by side would take turns on the CPU.
        monkeypatch.setenv("KERNOPT_LOCK_DIR", str(tmp_path_factory.mktemp("locks")))
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    marked = {each.name for each in request.node.iter_markers()}
    if not marked & {"gpu", "cold"}:
        monkeypatch.setattr(sys, "executable", request.getfixturevalue("preloaded_python"))
    return Project(pytester, "no_worker" not in marked or bool(marked & {"gpu", "needs_worker"}))
