"""The warm server: what a session sees of it, and what is left when something is killed."""

import json
import os
import shutil
import signal
import stat
import subprocess
import sys
import time
from pathlib import Path

import pytest

from pytest_kernopt.core import servers
from pytest_kernopt.core.errors import SetupError
from pytest_kernopt.plugin.worker import preparing, process

QUICK = ("--kernopt-warm", "--kernopt-checks-off=all", "--kernopt-repeat=5", "--kernopt-warmup=0")
COLD = "note: it ran cold*"
WAITS = """
    import os, pathlib, time
    def custom_kernel(data):
        pathlib.Path("pids").write_text(f"{os.getpid()} {os.getppid()}\\n")
        while not os.path.exists("go"):
            time.sleep(0.01)
        return 2 * data
"""
_earlier = set()


def until(condition):
    deadline = time.monotonic() + 60
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return found


def statuses(command=servers.STATUS):
    return [status for server in servers.all_servers() if (status := server.ask(command))]


def family():
    """The processes that have this test's folder for locks, other than the test's own."""
    mark, found = f"KERNOPT_LOCK_DIR={os.environ['KERNOPT_LOCK_DIR']}\0".encode(), []
    for path in Path("/proc").glob("[0-9]*/environ"):
        try:
            found += [path.parent.name] if mark in path.read_bytes() else []
        except OSError:
            continue
    return set(found) - _earlier


@pytest.fixture
def warm(project):
    _earlier.update(family())  # The preloaded Python may have been started for this test.
    project.doubling().write("task.yml", "benchmarks: [{rows: 2, columns: 2, seed: 1}]")
    yield project
    statuses(servers.STOP)
    until(lambda: not family())


def test_each_session_starts_clean_and_sees_every_edit(warm, monkeypatch):
    warm.write(
        "test_it.py",
        """
        import os, pathlib, pytest, torch, helper
        SEED = torch.initial_seed()

        def test_it(kernel):
            print("seen", helper.VALUE, os.environ["PYTEST_OWN"], hasattr(torch, "trace_of_us"))
            torch.trace_of_us = True
            pathlib.Path(f"seed{SEED}").touch()
            kernel.check()
        """,
    )
    for value in (1, 22):
        warm.write("helper.py", f"VALUE = {value}")
        monkeypatch.setenv("PYTEST_OWN", f"own{value}")
        result = warm.run("--kernel=double.py", *QUICK)
        result.stdout.fnmatch_lines([f"seen {value} own{value} False", "*1 passed*"])
        result.stdout.no_fnmatch_line(COLD)
    assert len(list(warm.path.glob("seed*"))) == 2
    reference = warm.path / "reference.py"
    reference.write_text(reference.read_text().replace("* 2", "* 2.5"))
    warm.run("--kernel=double.py", *QUICK).assert_outcomes(failed=1)
    warm.write("double.py", "import ctypes\ndef custom_kernel(data): ctypes.string_at(0)")
    warm.run("--kernel=double.py", *QUICK).stdout.fnmatch_lines(
        ["crashed: *SIGSEGV*", "*double.py*"]
    )

    (status,) = json.loads(warm.kernopt("serve", "--status", "--json").stdout.str())["servers"]
    assert (status["served"], status["device"]) == (4, "cpu")
    sockets = [path for path in servers.folder().iterdir() if path.is_socket()]
    assert [stat.S_IMODE(path.stat().st_mode) for path in sockets] == [0o600, 0o600]
    warm.kernopt("serve", "--stop").stdout.fnmatch_lines(["stopped 1 server"])
    assert not any(path.exists() for path in sockets)


def test_a_stale_or_killed_server_leaves_the_session_cold(warm, monkeypatch):
    packages = warm.write("site-packages/old.py", "").parent
    monkeypatch.syspath_prepend(packages)
    monkeypatch.setenv("PYTHONPATH", str(packages))
    session = ("--kernel=double.py", "--kernopt-no-record", *QUICK)
    warm.run(*session).stdout.no_fnmatch_line(COLD)
    warm.write("site-packages/new.py", "")
    warm.run(*session).stdout.fnmatch_lines(
        [f"{COLD}stale*site-packages has changed*", "*1 passed*"]
    )

    (status,) = statuses()
    os.kill(status.pid, signal.SIGKILL)
    until(lambda: not family())
    warm.run(*session).stdout.fnmatch_lines([f"{COLD}was killed*", "*1 passed*"])
    warm.run(*session).stdout.no_fnmatch_line(COLD)


@pytest.mark.parametrize("victim", ["server", "keeper", "worker", "client"])
def test_killing_a_process_in_mid_session(warm, victim):
    warm.write("double.py", WAITS)
    command = [sys.executable, "-m", "pytest", "--kernel=double.py", *QUICK]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as client:
        said = warm.path / "pids"
        worker, keeper = until(lambda: said.exists() and said.read_text().split())
        pids = {
            "server": statuses()[0].pid,
            "keeper": keeper,
            "worker": worker,
            "client": client.pid,
        }
        os.kill(int(pids[victim]), signal.SIGKILL)
        if victim != "server":
            until(lambda: not os.path.exists(f"/proc/{worker}/cwd"))
        (warm.path / "go").touch()
    # As with a cold worker, a kill from outside is no verdict on the kernel.
    assert client.returncode == {"server": 0, "client": -signal.SIGKILL}.get(victim, 4)
    if victim != "server":
        warm.run("--kernel=double.py", *QUICK).stdout.no_fnmatch_line(COLD)
    assert [one["strategy"]["reason"] for one in warm.manifest()["iterations"]] == ["baseline"]


@pytest.mark.slow
def test_a_worker_ends_if_its_parent_died_before_it_could_be_watched():
    start = "from pytest_kernopt.plugin.worker import main; main._CONNECT_S = 1; main.main(%r)"
    folder = process.new_folder()
    ended = subprocess.run([sys.executable, "-c", start % str(folder)], timeout=60)
    shutil.rmtree(folder)
    assert ended.returncode == -signal.SIGALRM


def test_it_ends_when_idle_and_is_never_started_unasked(warm):
    warm.run("--kernel=double.py", *QUICK[1:]).assert_outcomes(passed=1)
    assert servers.all_servers() == []
    warm.kernopt("serve", "--idle=2").stdout.fnmatch_lines(["process *", "* cpu  *2  *0 *"])
    until(lambda: not family())
    assert servers.all_servers() == []


def test_only_passing_variables_may_differ(tmp_path, monkeypatch):
    monkeypatch.setenv("KERNOPT_LOCK_DIR", str(tmp_path))
    usual = servers.Server.suited_to(servers.Purpose())
    monkeypatch.setenv("OLDPWD", "/elsewhere")
    assert servers.Server.suited_to(servers.Purpose(idle_s=1)) == usual
    assert servers.Server.suited_to(servers.Purpose(gpu=1)) != usual
    monkeypatch.setenv("ANY_LIBRARYS_SWITCH", "1")
    assert servers.Server.suited_to(servers.Purpose()) != usual


def test_a_relative_path_in_a_variable_ties_a_server_to_its_folder(tmp_path, monkeypatch):
    def server_in(name):
        (tmp_path / name / "lib").mkdir(parents=True, exist_ok=True)
        monkeypatch.chdir(tmp_path / name)
        return servers.Server.suited_to(servers.Purpose())

    monkeypatch.setenv("KERNOPT_LOCK_DIR", str(tmp_path))
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    assert server_in("one") == server_in("other")
    monkeypatch.setenv("PYTHONPATH", f"{tmp_path}:lib")
    assert server_in("one") != server_in("other")


def test_a_new_module_that_hides_an_imported_one(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    began_ns = tmp_path.stat().st_ctime_ns
    (tmp_path / "helper.py").touch()
    assert preparing._hidden_module(sys.path, began_ns) is None
    (tmp_path / "pluggy.py").touch()
    assert preparing._hidden_module(sys.path, began_ns) == f"{tmp_path} has a pluggy of its own"


def test_a_kernel_that_switches_triton_runs_cold(warm):
    warm.write("switch.py", 'import os\nos.environ["TRITON_DEBUG"] = "1"')
    warm.write("double.py", "import switch\ndef custom_kernel(data): return 2 * data")
    result = warm.run("--kernel=double.py", *QUICK)
    result.stdout.fnmatch_lines([f"{COLD}switch.py names TRITON_DEBUG*", "*1 passed*"])
    assert servers.all_servers() == []


def test_servers_do_not_pile_up(warm, monkeypatch):
    for number in range(4):
        monkeypatch.setenv("DIFFERS_EACH_TIME", str(number))
        warm.run("--kernel=double.py", *QUICK).stdout.no_fnmatch_line(COLD)
    assert len(statuses()) == 3
    for unused in ("a", "b"):
        monkeypatch.setenv("DIFFERS_EACH_TIME", unused)
        assert warm.kernopt("serve").ret == 0
    assert len(statuses()) == 3
    for idle_s in (5, servers.DEFAULT_IDLE_S):
        warm.kernopt("serve", f"--idle={idle_s}").stderr.fnmatch_lines(["--idle is not applied: *"])


def test_a_slow_test_says_where_its_time_goes(project):
    project.doubling().write("task.yml", "tests: [{rows: 2, columns: 2, seed: 1}]")
    project.write(
        "conftest.py",
        "from pytest_kernopt.plugin.worker import progress\nprogress._QUIET_TEST_S = 2.5",
    )
    slowly = """
import time
quickly = generate_input
def generate_input(rows, columns, seed): return time.sleep(3) or quickly(rows, columns, seed)
"""
    reference = project.path / "reference.py"
    reference.write_text(reference.read_text() + slowly)
    result = project.run("--kernel=double.py", *QUICK[1:])
    result.stdout.fnmatch_lines(["kernopt: test_* has run for ? s: ? s in the reference or its*"])


def test_a_folder_that_others_can_enter_is_refused(tmp_path, monkeypatch):
    monkeypatch.setenv("KERNOPT_LOCK_DIR", str(tmp_path))
    servers.folder().chmod(0o755)
    with pytest.raises(SetupError, match="others could use"):
        servers.folder()
