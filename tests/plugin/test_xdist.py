"""Under pytest-xdist a session gives what it gives without."""

import contextlib
import itertools
import shutil
import subprocess
import sys

import pytest

from pytest_kernopt.backends.nvcc import toolchain
from pytest_kernopt.plugin.stages.ending import add_ncu_files

SOCKET_SERVER = """
import execnet.script.socketserver as server, execnet.gateway_base as base, socket
listener = socket.create_server(("127.0.0.1", 0))
print(listener.getsockname()[1], flush=True)
server.execmodel = base.get_execmodel("thread")
server.startserver(listener)
"""


@contextlib.contextmanager
def socket_workers(folders):
    with contextlib.ExitStack() as servers:
        specs = []
        for folder in folders:
            command = [sys.executable, "-u", "-c", SOCKET_SERVER]
            server = servers.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE))
            servers.callback(server.kill)
            specs.append(f"--tx=socket=127.0.0.1:{int(server.stdout.readline())}//chdir={folder}")
        yield ["--dist=load", *specs]


def test_the_table_the_json_the_verdicts_and_the_memory_reach_the_coordinator(project, tmp_path):
    project.doubling().sleeper("double.py", 0.012)
    project.write("pytest.ini", "[pytest]\nkernopt_checks_off = all")
    project.run("--kernel=double.py", "--benchmark-json=serial.json")

    project.sleeper("double.py", 0.004)
    options = ("--kernel=double.py", "--benchmark-json=out.json")
    with socket_workers([project.path] * 2) as hosts:
        result = project.run(*options, "--kernopt-tags=less", *hosts)
    result.assert_outcomes(passed=3)
    result.stdout.fnmatch_lines(
        ["*benchmark: 2 tests*", "3 cases matched the reference", "iteration 1 ?less?: positive*"]
    )
    serial, spread = (project.json(name) for name in ("serial.json", "out.json"))
    assert spread["machine_info"]["kernopt_device"] == serial["machine_info"]["kernopt_device"]
    for ours, theirs in zip(serial["benchmarks"], spread["benchmarks"], strict=True):
        assert all(ours[key] == theirs[key] for key in ("fullname", "params", "options"))
        assert len(theirs["stats"]["data"]) >= 5
    first, second = project.manifest()["iterations"]
    assert (second["comparisons"][0]["why_stored"], second["arguments"]) == (
        None,
        first["arguments"],
    )

    project.sleeper("double.py", 0.001, factor=3)
    result = project.run("--kernel=double.py", "--kernopt-tags=triple", "-n1", "-x")
    result.stdout.fnmatch_lines(["iteration 2 ?triple?: rejected, wrong result*"])
    (scope,) = project.json("optimize_runs/global_strategy_memory.json")["scopes"]
    assert [entry["tags"] for entry in scope["entries"]] == [["baseline"], ["less"], ["triple"]]

    project.sleeper("double.py", 0.001)
    elsewhere = shutil.copytree(
        project.path, tmp_path / "host", ignore=lambda *_: ["optimize_runs"]
    )
    with socket_workers([elsewhere]) as hosts:
        project.run("--kernel=double.py", *hosts).assert_outcomes(passed=3)
    (comparison,) = project.manifest()["iterations"][3]["comparisons"]
    assert comparison["why_stored"] == "the xdist workers do not all see this run's folder"


def test_nothing_else_runs_while_a_case_is_timed(project):
    project.write(
        "test_turns.py",
        """
        import os, time, pytest, torch

        def work(kind):
            began = time.monotonic()
            time.sleep(0.004)
            with open("spans", "a") as file:
                print(began, time.monotonic(), os.environ["PYTEST_XDIST_WORKER"], kind, file=file)

        @pytest.mark.parametrize("number", range(4))
        class TestBoth:
            def test_kernel(self, kernopt, number):
                kind = "checked"
                def candidate(x): return work(kind) or -x
                case = kernopt.case(candidate, torch.neg, inputs=lambda: torch.rand(4))
                case.check()
                kind = "timed"
                case.benchmark()

            def test_other(self, number):
                for _ in range(50): work("other")

        @pytest.mark.xdist_group("a@b")
        def test_grouped(kernopt, benchmark): benchmark.pedantic(abs, (1,))
        """,
    )
    result = project.run("-n2", "--dist=loadgroup", "--benchmark-json=out.json")
    result.assert_outcomes(passed=9)
    assert len(project.json("out.json")["benchmarks"]) == 5
    spans = [line.split() for line in (project.path / "spans").read_text().splitlines()]
    assert len({worker for _, _, worker, _ in spans}) == 2
    overlapping = {
        (one[3], other[3])
        for one, other in itertools.permutations(spans, 2)
        if float(one[0]) < float(other[0]) < float(one[1])
    }
    assert overlapping
    assert not any("timed" in kinds for kinds in overlapping)


def test_a_nodes_refusal_is_one_message_and_exit_code_4(project):
    result = project.doubling().run("--kernel=double.py", "--size=3", "-n2")
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    assert result.stderr.str().count("--size is neither an option nor a dimension") == 1
    result.stdout.no_fnmatch_line("INTERNALERROR*")


@pytest.mark.needs_nvcc
def test_nodes_build_different_files_at_once_and_each_only_once(project, monkeypatch):
    monkeypatch.setenv("KERNOPT_CACHE_DIR", str(project.path / "kept"))
    nvcc = project.write(
        "nvcc",
        f"""
        #!/bin/sh
        case $1 in *.cu)
            echo "$1" >> {project.path}/begun
            for _ in $(seq 600); do
                [ "$(wc -l < {project.path}/begun)" -ge 2 ] && break; sleep 0.1
            done
            wc -l < {project.path}/begun >> {project.path}/seen
        esac
        exec {toolchain.find_nvcc(None).path} "$@"
        """,
    )
    nvcc.chmod(0o755)
    for name in "ab":
        project.write(
            f"{name}.cu", f'// {name}\nextern "C" void solve(float* x, float* y, int n) {{}}'
        )
    project.write(
        "test_builds.py",
        """
        import pytest
        pytestmark = pytest.mark.shapes(n=list(range(1, 9)))
        @pytest.mark.kernel("a.cu")
        def test_a(kernel): kernel.check()
        @pytest.mark.kernel("b.cu")
        def test_b(kernel): kernel.check()
        """,
    )
    project.run("-n2", f"--kernopt-nvcc-bin={nvcc}").assert_outcomes(skipped=16)
    assert (project.path / "seen").read_text().split() == ["2", "2"]
    project.run("--collect-only").stdout.fnmatch_lines(["*= 16 tests collected*"])


def test_several_nodes_reports_are_all_kept(tmp_path):
    for node in (b"a", b"b", b"c"):
        add_ncu_files(tmp_path, {"full.ncu-rep": node, "../full_summary.txt": node})
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {
        "full.ncu-rep": b"a",
        "full_2.ncu-rep": b"b",
        "full_3.ncu-rep": b"c",
        "full_summary.txt": b"abc",
    }


@pytest.mark.needs_worker
def test_a_workers_warning_reaches_the_summary(project):
    project.write(
        "test_warns.py",
        """
        import warnings
        class Own(Warning): pass
        def test_warns(kernopt): warnings.warn("look", Own)
        """,
    )
    result = project.run("-n1")
    result.assert_outcomes(passed=1, warnings=1)
    result.stdout.fnmatch_lines(["*Own: look"])
